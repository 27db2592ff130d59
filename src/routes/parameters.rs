//! Turns the `:name` parameters of a route's SQL into Postgres's `$1`, `$2` and so on.

use std::ops::Range;

use super::diagnostic::Complaint;
use crate::postgres::lexer::{self, Kind, Token};

/// Statements that would break the transaction or the session that requests share.
const FORBIDDEN: &[&str] = &[
    "abort",
    "begin",
    "close",
    "commit",
    "copy",
    "deallocate",
    "declare",
    "discard",
    "end",
    "execute",
    "fetch",
    "listen",
    "move",
    "prepare",
    "release",
    "reset",
    "rollback",
    "savepoint",
    "set",
    "start",
    "unlisten",
];

/// Far below what Postgres takes, and far above what a person writes.
const MOST_PARAMETERS: usize = 2000;

pub struct Sql {
    /// The statement with numbered parameters, and no final semicolon.
    pub text: String,
    /// Each parameter's name and first place in the file.
    pub parameters: Vec<(String, Range<usize>)>,
    /// Pairs of offsets, in `text` and in the file, from which on the two run alike.
    anchors: Vec<(usize, usize)>,
}

impl Sql {
    /// For a file that must have no statement.
    pub fn none(file: &str) -> Result<Self, Complaint> {
        match lexer::code(file).find(|token| !token.is(&[";"])) {
            None => Ok(Self { text: String::new(), parameters: Vec::new(), anchors: vec![(0, 0)] }),
            Some(first) => Err(Complaint::new(
                first.start..first.end(),
                "the app answers this route, so it has no statement",
            )
            .help("remove the SQL, or `@upstream`")),
        }
    }

    /// `file` is the whole route file; what comes before the statement is comments.
    pub fn read(file: &str) -> Result<Self, Complaint> {
        let tokens = statement(file)?;
        let start = tokens[0].start;
        let mut sql = Self { text: String::new(), parameters: Vec::new(), anchors: vec![(0, start)] };
        let mut copied = start;
        // For each open bracket, whether it is a subscript, where a colon makes a slice.
        let mut brackets: Vec<bool> = Vec::new();
        for (index, token) in tokens.iter().enumerate() {
            let previous = index.checked_sub(1).map(|index| &tokens[index]);
            let next =
                tokens.get(index + 1).filter(|next| next.start == token.end() && next.kind == Kind::Word);
            let next_is_number =
                next.is_some_and(|next| next.text.starts_with(|character: char| character.is_ascii_digit()));
            match token.text {
                "(" => brackets.push(false),
                "[" => brackets
                    .push(previous.is_some_and(|before| ends_a_value(before) && !before.is(&["array"]))),
                ")" | "]" => drop(brackets.pop()),
                "$" if next_is_number => {
                    let span = token.start..next.map_or(token.end(), Token::end);
                    return Err(Complaint::new(span, "parameters are written by name")
                        .help("write `:id` instead of `$1`"));
                }
                ":" if next.is_some() && !next_is_number => {
                    // `a[1:n]` is a slice, and so is `json_object('k':v)` not a parameter.
                    let follows_a_value = previous.is_some_and(|before| {
                        let is_tight = before.end() == token.start;
                        brackets.last() == Some(&true)
                            && ends_a_value(before)
                            && (is_tight || !before.is(OPERATOR_WORDS))
                            || before.kind == Kind::String && is_tight
                    });
                    if !follows_a_value {
                        let span = token.start..name_end(&tokens[index + 1..]);
                        sql.text.push_str(&file[copied..span.start]);
                        copied = span.end;
                        sql.add_parameter(&file[span.start + 1..span.end], span)?;
                    }
                }
                _ => {}
            }
        }
        sql.text.push_str(&file[copied..tokens[tokens.len() - 1].end()]);
        Ok(sql)
    }

    fn add_parameter(&mut self, name: &str, span: Range<usize>) -> Result<(), Complaint> {
        let known = self.parameters.iter().position(|(known, _)| known == name);
        let index = known.unwrap_or(self.parameters.len());
        if index == MOST_PARAMETERS {
            return Err(Complaint::new(span, format!("a statement may have {MOST_PARAMETERS} parameters"))
                .help("pass an array, or the whole `:body`"));
        }
        // The space keeps `limit:n` from becoming the one word `limit$1`.
        if self.text.ends_with(|character: char| character.is_alphanumeric() || character == '_') {
            self.text.push(' ');
        }
        self.anchors.push((self.text.len(), span.start));
        self.text.push_str(&format!("${}", index + 1));
        self.anchors.push((self.text.len(), span.end));
        if known.is_none() {
            self.parameters.push((name.to_owned(), span));
        }
        Ok(())
    }

    /// The place in `file` of what stands at a position that Postgres reports, in characters from 1.
    pub fn place(&self, file: &str, position: usize) -> Range<usize> {
        let offset = self
            .text
            .char_indices()
            .nth(position.saturating_sub(1))
            .map_or(self.text.len(), |(offset, _)| offset);
        let (in_text, in_file) =
            self.anchors[self.anchors.partition_point(|&(anchor, _)| anchor <= offset) - 1];
        let start = file.floor_char_boundary(in_file + offset - in_text);
        let tokens: Vec<Token<'_>> = lexer::tokens(&file[start..]).take(8).collect();
        let length = match tokens.as_slice() {
            [colon, name @ ..] if colon.is(&[":"]) && !name.is_empty() => name_end(name),
            [table, dot, column, ..] if dot.is(&["."]) && table.start == 0 => column.end(),
            [first, ..] if first.start == 0 => first.end(),
            _ => 0,
        };
        start..start + length
    }
}

/// Words after which a value begins, although they look like names.
const OPERATOR_WORDS: &[&str] =
    &["and", "or", "not", "case", "when", "then", "else", "between", "like", "ilike", "from"];

fn ends_a_value(token: &Token<'_>) -> bool {
    token.kind != Kind::Symbol || token.is(&[")", "]"])
}

/// Where the name that begins with `tokens[0]` ends. Only claims and fields of the body have dots.
fn name_end(tokens: &[Token<'_>]) -> usize {
    let mut end = tokens[0].end();
    if ["auth", "body"].contains(&tokens[0].text) {
        for [dot, word] in tokens[1..].as_chunks::<2>().0 {
            if !(dot.is(&["."])
                && dot.start == end
                && word.start == dot.end()
                && matches!(word.kind, Kind::Word | Kind::QuotedName))
            {
                break;
            }
            end = word.end();
        }
    }
    end
}

/// The tokens of the file's one statement.
fn statement(file: &str) -> Result<Vec<Token<'_>>, Complaint> {
    let mut tokens: Vec<Token<'_>> = lexer::code(file).collect();
    while tokens.pop_if(|token| token.is(&[";"])).is_some() {}
    let whole = |token: &Token<'_>| token.start..token.end();
    if let Some(unclosed) = tokens.last().filter(|token| token.kind == Kind::Unclosed) {
        return Err(Complaint::new(whole(unclosed), "this quote or comment is never closed"));
    }
    let hidden = |token: &Token<'_>| {
        let is_hidden = |character: char| {
            character == '\0'
                || token.kind == Kind::Word && (character.is_whitespace() || character == '\u{200b}')
        };
        token
            .text
            .char_indices()
            .find(|&(_, character)| is_hidden(character))
            .map(|(at, character)| (token.start + at, character))
    };
    if let Some((at, character)) = lexer::tokens(file)
        .filter(|token| token.start >= tokens.first().map_or(0, |first| first.start))
        .find_map(|token| hidden(&token))
    {
        let message =
            format!("the invisible character U+{:04X} is not white space in SQL", u32::from(character));
        return Err(
            Complaint::new(at..at + character.len_utf8(), message).help("replace it with an ordinary space")
        );
    }
    if let Some(semicolon) = tokens.iter().position(|token| token.is(&[";"])) {
        return Err(Complaint::new(
            whole(&tokens[semicolon + 1]),
            "a route has one statement, and this is a second",
        )
        .help("join them with WITH, or put them in a function"));
    }
    match tokens.first() {
        None => {
            Err(Complaint::new(file.trim_end().len()..file.trim_end().len(), "the file has no SQL statement"))
        }
        Some(first) if first.is(FORBIDDEN) => {
            Err(Complaint::new(whole(first), "this kind of statement cannot be a route")
                .help("each request is one transaction, on a connection that others use next"))
        }
        Some(_) => Ok(tokens),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_real_parameters_are_replaced() {
        for (written, sent) in [
            ("select :a, :b::int, :a;;", "select $1, $2::int, $1"),
            (
                "select ':a', \":a\", $$:a$$, e'\\':a' /* :a */ -- :a\n, :é",
                "select ':a', \":a\", $$:a$$, e'\\':a' /* :a */ -- :a\n, $1",
            ),
            ("select a[1:n], a[i : n], a[f(i):n], a[:2]", "select a[1:n], a[i : n], a[f(i):n], a[:2]"),
            (
                "select a[:i], a[:i : :j], a[1 + :i], array[:i, :j]",
                "select a[$1], a[$1 : $2], a[1 + $1], array[$1, $2]",
            ),
            (
                "select f(x := :a), json_object('k':v) limit:n",
                "select f(x := $1), json_object('k':v) limit $2",
            ),
            ("select :auth.app.role, :auth.\"https://x/y\"", "select $1, $2"),
            ("select :body.a.\"b c\"::int, :body, (:home).city", "select $1::int, $2, ($3).city"),
        ] {
            assert_eq!(Sql::read(written).unwrap().text, sent);
        }
    }

    #[test]
    fn a_position_from_postgres_leads_back_to_the_file() {
        let file = "-- GET /é\nselect 'é', :long_name, k.oops";
        let sql = Sql::read(file).unwrap();
        assert_eq!(&file[sql.place(file, 13)], ":long_name");
        assert_eq!(&file[sql.place(file, 17)], "k.oops");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_is_read_or_refused_with_a_place_inside_it(file in "([:.;'\\[\\]$é1 \n]|auth|--|x){0,20}", position in 0..30usize) {
            let span = Sql::read(&file).map_or_else(|complaint| complaint.span, |sql| sql.place(&file, position));
            prop_assert!(file.get(span).is_some());
        }
    }
}
