//! Splits SQL by Postgres's lexical rules, far enough to tell code from strings and comments.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A keyword, a number, or a name without quotes.
    Word,
    QuotedName,
    String,
    Comment,
    /// `::`, `:=`, or any other single character.
    Symbol,
    /// A string, name or comment that runs to the end of the text.
    Unclosed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub start: usize,
}

impl<'a> Token<'a> {
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// Whether it is one of these keywords or symbols, in any letter case.
    pub fn is(&self, any: &[&str]) -> bool {
        any.iter().any(|text| self.text.eq_ignore_ascii_case(text))
    }

    /// What stands between the quotes of a quoted name. Any other token is as it was written.
    pub fn unquoted(&self) -> String {
        match self.kind {
            Kind::QuotedName => self.text[1..self.text.len() - 1].replace("\"\"", "\""),
            _ => self.text.to_owned(),
        }
    }

    /// What stands between the quotes of a string, with its escapes as they were written.
    pub fn contents(&self) -> &'a str {
        let quote = match self.text.strip_prefix('$') {
            Some(rest) => rest.find('$').map_or(0, |tag| tag + 2),
            None => 1,
        };
        let opening = quote + usize::from(self.text.starts_with(['e', 'E']));
        self.text.get(opening..self.text.len().saturating_sub(quote)).unwrap_or_default()
    }

    /// The name that Postgres takes it for, if it can be one.
    pub fn name(&self) -> Option<String> {
        match self.kind {
            Kind::QuotedName => Some(self.unquoted()),
            Kind::Word if !self.text.starts_with(|first: char| first.is_ascii_digit()) => {
                Some(self.text.to_ascii_lowercase())
            }
            _ => None,
        }
    }
}

/// Every token, without white space.
pub fn tokens(sql: &str) -> impl Iterator<Item = Token<'_>> {
    let mut position = 0;
    std::iter::from_fn(move || {
        let rest = sql[position..].trim_start_matches(|c: char| c.is_ascii_whitespace());
        let start = sql.len() - rest.len();
        let (kind, length) = scan(rest, rest.chars().next()?);
        let (kind, length) = length.map_or((Kind::Unclosed, rest.len()), |length| (kind, length));
        position = start + length;
        Some(Token { kind, text: &rest[..length], start })
    })
}

/// Every token, without comments.
pub fn code(sql: &str) -> impl Iterator<Item = Token<'_>> {
    tokens(sql).filter(|token| token.kind != Kind::Comment)
}

pub const CLOCK_WORDS: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];

/// Whether Postgres, reading `text` as a date or time, might take the clock's value.
pub fn names_the_clock(text: &str) -> bool {
    let words = || text.split(|character: char| !character.is_ascii_alphabetic());
    let is_clock = |word: &str| CLOCK_WORDS.iter().any(|clock| word.eq_ignore_ascii_case(clock));
    // A longer word makes it a sentence, unless it can be a zone, an array or an object.
    let can_be_a_date =
        words().all(|word| is_clock(word) || word.len() <= 4) || text.contains(['/', '{', '(', '[']);
    can_be_a_date && words().any(is_clock)
}

fn is_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_' || !character.is_ascii()
}

/// The kind and length of the token that begins `rest`. No length means that it is not closed.
fn scan(rest: &str, first: char) -> (Kind, Option<usize>) {
    let word_end = |from: usize, also: char| {
        rest[from..].find(|c: char| !is_word(c) && c != also).map_or(rest.len(), |length| from + length)
    };
    match rest.as_bytes() {
        [b'-', b'-', ..] => (Kind::Comment, Some(rest.find(['\n', '\r']).unwrap_or(rest.len()))),
        [b'/', b'*', ..] => (Kind::Comment, block_comment(rest.as_bytes())),
        [b'\'', ..] => (Kind::String, quoted(rest.as_bytes(), 0, false)),
        [b'e' | b'E', b'\'', ..] => (Kind::String, quoted(rest.as_bytes(), 1, true)),
        [b'"', ..] => (Kind::QuotedName, quoted(rest.as_bytes(), 0, false)),
        [b':', b':' | b'=', ..] => (Kind::Symbol, Some(2)),
        [b'$', next, ..] if !next.is_ascii_digit() && rest[word_end(1, '_')..].starts_with('$') => {
            let (tag, body) = rest.split_at(word_end(1, '_') + 1);
            (Kind::String, body.find(tag).map(|length| length + 2 * tag.len()))
        }
        _ if is_word(first) => (Kind::Word, Some(word_end(0, '$'))),
        _ => (Kind::Symbol, Some(1)),
    }
}

fn quoted(bytes: &[u8], opening: usize, backslash_escapes: bool) -> Option<usize> {
    let quote = bytes[opening];
    let mut index = opening + 1;
    loop {
        index += match *bytes.get(index)? {
            b'\\' if backslash_escapes => 2,
            byte if byte != quote => 1,
            _ if bytes.get(index + 1) == Some(&quote) => 2,
            _ => return Some(index + 1),
        };
    }
}

fn block_comment(bytes: &[u8]) -> Option<usize> {
    let (mut index, mut depth) = (2, 1);
    while depth > 0 {
        (index, depth) = match bytes.get(index..index + 2)? {
            b"/*" => (index + 2, depth + 1),
            b"*/" => (index + 2, depth - 1),
            _ => (index + 1, depth),
        };
    }
    Some(index)
}

#[cfg(test)]
mod tests {
    use postgres_protocol::escape::{escape_identifier, escape_literal};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn quoting_and_nesting_follow_postgres() {
        let sql = r#"a$1 'x''y' e'\'' "q""" $t$ $$ $t$ /* /* */ */ ::é $1"#;
        let texts: Vec<_> = tokens(sql).map(|token| token.text).collect();
        assert_eq!(
            texts,
            ["a$1", "'x''y'", r"e'\''", r#""q""""#, "$t$ $$ $t$", "/* /* */ */", "::", "é", "$", "1"]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_character_is_lost(sql in "[-a1eé$'\"/*:\\\\ \n]{0,40}") {
            let joined: String = tokens(&sql).map(|token| token.text).collect();
            prop_assert_eq!(joined.replace([' ', '\n'], ""), sql.replace([' ', '\n'], ""));
        }

        #[test]
        fn quoted_text_is_one_token(text in "\\PC{0,20}") {
            for (quoted, kind) in [(escape_literal(&text), Kind::String), (escape_identifier(&text), Kind::QuotedName)] {
                prop_assert_eq!(tokens(&quoted).map(|token| token.kind).collect::<Vec<_>>(), [kind]);
            }
        }
    }
}
