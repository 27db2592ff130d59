//! The `-- @name value` lines of a route file.

use std::ops::Range;
use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::http::header::HeaderName;

use super::diagnostic::{Complaint, closest};
use crate::endpoint::Policy;
use crate::http::HeaderTemplate;
use crate::postgres::lexer::{self, Kind, Token};

/// Each directive, with an example of it.
const DIRECTIVES: [(&str, &str); 18] = [
    ("public", "@public"),
    ("optional-token", "@optional-token"),
    ("role", "@role reporter"),
    ("row-security", "@row-security bypass"),
    ("header", "@header Location: /v1/orders/{id}"),
    ("token", "@token user.token` or `@token user.token 7d"),
    ("require", "@require role = staff"),
    ("one", "@one` or `@one 409"),
    ("status", "@status 201"),
    ("param", "@param limit = 50"),
    ("max-age", "@max-age 30"),
    ("cache", "@cache on` or `@cache off"),
    ("watch", "@watch menu_items.kitchen_id = :id"),
    ("reads", "@reads rental, inventory` or `@reads nothing"),
    ("fresh-within", "@fresh-within 60s"),
    ("stale-if-error", "@stale-if-error 300"),
    ("upstream", "@upstream 60s"),
    ("vary", "@vary X-Tenant"),
];
const REPEATABLE: [&str; 6] = ["header", "vary", "require", "param", "watch", "reads"];

/// A claim that a token must have.
#[derive(Clone, Debug, PartialEq)]
pub struct Requirement {
    pub claim: String,
    pub value: String,
}

const TOKEN_LIFE: Duration = Duration::from_secs(86_400);

/// The field of the answer that takes a token.
pub struct TokenField {
    pub path: Vec<String>,
    pub life: Duration,
}

/// Something from a directive, with the place of that directive.
pub type Located<T> = (T, Range<usize>);

pub struct WatchLine {
    pub table: String,
    pub column: String,
    pub parameter: String,
}

#[derive(Default)]
pub struct Directives {
    pub policy: Policy,
    pub requirements: Vec<Requirement>,
    pub role: Option<String>,
    pub token: Option<TokenField>,
    /// A name and its default, where `None` is null.
    pub defaults: Vec<Located<(String, Option<String>)>>,
    pub watches: Vec<Located<WatchLine>>,
    pub reads: Option<Vec<Located<String>>>,
    seen: Vec<Located<&'static str>>,
}

impl Directives {
    /// Takes one line, which begins with `@` and stands at `span`.
    pub fn take(&mut self, line: &str, span: Range<usize>) -> Result<(), Complaint> {
        let (written, argument) = line[1..].split_once(char::is_whitespace).unwrap_or((&line[1..], ""));
        let name = written.to_ascii_lowercase();
        let Some(&(name, example)) = DIRECTIVES.iter().find(|(known, _)| *known == name) else {
            let known = DIRECTIVES.map(|(known, _)| known);
            let help = match closest(&name, known) {
                Some(meant) => format!("did you mean `@{meant}`?"),
                None => format!("the directives are @{}", known.join(", @")),
            };
            let word = span.start..span.start + 1 + written.len();
            return Err(Complaint::new(word, format!("there is no directive `@{written}`")).help(help));
        };
        if self.place_of(name).is_some() && !REPEATABLE.contains(&name) {
            return Err(Complaint::new(span, format!("`@{name}` is given twice")).help("keep one"));
        }
        let comment = lexer::tokens(argument).find(|token| {
            token.text.starts_with("--")
                && (token.start == 0 || argument[..token.start].ends_with([' ', '\t']))
        });
        let argument = argument[..comment.map_or(argument.len(), |comment| comment.start)].trim();
        self.apply(name, argument, &span).ok_or_else(|| {
            Complaint::new(span.clone(), format!("`@{name}` cannot be read"))
                .help(format!("write it like `{example}`"))
        })?;
        self.seen.push((name, span));
        Ok(())
    }

    pub fn place_of(&self, name: &str) -> Option<Range<usize>> {
        self.places_of(name).next()
    }

    fn places_of(&self, name: &str) -> impl Iterator<Item = Range<usize>> {
        self.seen.iter().filter(move |(seen, _)| *seen == name).map(|(_, span)| span.clone())
    }

    /// The names of those that were given, each with its place.
    pub fn all(&self) -> &[Located<&'static str>] {
        &self.seen
    }

    pub fn headers(&self) -> impl Iterator<Item = Located<&HeaderTemplate>> {
        self.policy.headers.iter().zip(self.places_of("header"))
    }

    fn apply(&mut self, name: &str, argument: &str, span: &Range<usize>) -> Option<()> {
        let policy = &mut self.policy;
        let status = |range: Range<u16>| {
            argument.parse::<StatusCode>().ok().filter(|status| range.contains(&status.as_u16()))
        };
        let sides = || {
            argument
                .split_once('=')
                .map(|(left, right)| (left.trim(), right.trim()))
                .filter(|(left, right)| !left.is_empty() && !right.is_empty())
        };
        match name {
            "public" => policy.is_public = argument.is_empty().then_some(true)?,
            "optional-token" => policy.has_optional_token = argument.is_empty().then_some(true)?,
            "row-security" => policy.may_bypass = argument.eq_ignore_ascii_case("bypass").then_some(true)?,
            "header" => policy.headers.push(HeaderTemplate::parse(argument)?),
            "upstream" => policy.upstream = Some(duration(argument).filter(|life| !life.is_zero())?),
            "vary" => policy.vary.extend(
                argument
                    .split(',')
                    .map(|name| name.trim().parse().ok())
                    .collect::<Option<Vec<HeaderName>>>()?,
            ),
            "role" => {
                let [name] = lexer::tokens(argument).collect::<Vec<_>>()[..] else { return None };
                self.role = Some(name.name()?);
            }
            "token" => {
                let (path, life) = argument.split_once(char::is_whitespace).unwrap_or((argument, ""));
                let tokens: Vec<Token<'_>> = lexer::tokens(path).collect();
                let path = qualified_name(&tokens)?.iter().step_by(2).map(Token::unquoted).collect();
                let life = if life.is_empty() { TOKEN_LIFE } else { duration(life.trim())? };
                self.token = Some(TokenField { path, life });
            }
            "one" => {
                policy.one = Some(if argument.is_empty() { StatusCode::NOT_FOUND } else { status(400..500)? })
            }
            "status" => policy.status = Some(status(200..205).or(status(301..304)).or(status(307..309))?),
            "max-age" => {
                policy.max_age = Some(
                    duration(argument).filter(|age| age.subsec_millis() == 0)?.as_secs().try_into().ok()?,
                )
            }
            "fresh-within" => policy.fresh_within = Some(duration(argument)?),
            "stale-if-error" => policy.stale_if_error = Some(duration(argument)?),
            "cache" => {
                policy.cache =
                    Some(["off", "on"].iter().position(|word| argument.eq_ignore_ascii_case(word))? == 1)
            }
            "require" => {
                // `==` or a list would be taken for one odd value, which no token has.
                let (claim, value) = sides()
                    .filter(|(_, value)| *value != unquote(value) || !value.contains(['=', ',', ' ']))?;
                self.requirements.push(Requirement { claim: unquote(claim), value: unquote(value) });
            }
            "param" => {
                let (name, value) = sides()?;
                let default = (!value.eq_ignore_ascii_case("null")).then(|| unquote(value));
                self.defaults.push(((name.trim_start_matches(':').to_owned(), default), span.clone()));
            }
            "watch" => {
                let (column, parameter) = argument.rsplit_once('=')?;
                let tokens: Vec<Token<'_>> = lexer::tokens(column).collect();
                let [table @ .., _, column] = qualified_name(&tokens)? else { return None };
                let parameter = parameter.trim().strip_prefix(':')?.to_owned();
                self.watches.push((
                    WatchLine { table: join(table), column: column.text.to_owned(), parameter },
                    span.clone(),
                ));
            }
            _ => {
                let reads = self.reads.get_or_insert_default();
                let tokens: Vec<Token<'_>> = lexer::tokens(argument).collect();
                for name in tokens
                    .split(|token| token.is(&[","]))
                    .filter(|_| !argument.eq_ignore_ascii_case("nothing"))
                {
                    reads.push((join(qualified_name(name)?), span.clone()));
                }
            }
        }
        Some(())
    }
}

/// The tokens, if they are names with dots between.
fn qualified_name<'a, 'b>(tokens: &'a [Token<'b>]) -> Option<&'a [Token<'b>]> {
    let fits = |(index, token): (usize, &Token<'_>)| {
        if index % 2 == 0 { matches!(token.kind, Kind::Word | Kind::QuotedName) } else { token.is(&["."]) }
    };
    (tokens.len() % 2 == 1 && tokens.iter().enumerate().all(fits)).then_some(tokens)
}

fn join(tokens: &[Token<'_>]) -> String {
    tokens.iter().map(|token| token.text).collect()
}

fn unquote(text: &str) -> String {
    for quote in ["'", "\""] {
        if let Some(inner) = text.strip_prefix(quote).and_then(|rest| rest.strip_suffix(quote)) {
            return inner.replace(&quote.repeat(2), quote);
        }
    }
    text.to_owned()
}

/// A whole number of seconds, or of another unit.
fn duration(text: &str) -> Option<Duration> {
    let (number, unit) =
        text.split_at(text.find(|character: char| !character.is_ascii_digit()).unwrap_or(text.len()));
    let millis = match unit.trim().to_ascii_lowercase().as_str() {
        "ms" => 1,
        "" | "s" => 1000,
        "m" | "min" => 60_000,
        "h" => 3_600_000,
        "d" => 86_400_000,
        _ => return None,
    };
    Some(Duration::from_millis(u64::from(number.parse::<u32>().ok()?) * millis))
}
