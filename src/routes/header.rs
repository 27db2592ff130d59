//! The comments at the top of a route file: its method and path, its description and its directives.

use std::ops::Range;

use actix_web::http::Method;

use super::diagnostic::Complaint;
use super::directives::Directives;
use super::path::normalize_segment;
use crate::postgres::lexer::{self, Kind, Token};

pub const METHODS: [Method; 5] = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];

/// The router takes no more.
const MOST_VARIABLES: usize = 25;

#[derive(Default)]
pub struct Header {
    pub route: Option<RouteLine>,
    has_bad_route: bool,
    pub description: Vec<String>,
    pub directives: Directives,
}

pub struct RouteLine {
    pub method: Method,
    pub path: String,
    pub shape: String,
    pub variables: Vec<(String, Range<usize>)>,
    pub span: Range<usize>,
}

impl Header {
    /// Adds what is wrong to `complaints`.
    pub fn read(text: &str, complaints: &mut Vec<Complaint>) -> Self {
        let mut header = Self::default();
        let mut in_header = true;
        for token in lexer::tokens(text) {
            in_header &= token.kind == Kind::Comment;
            complaints.extend(lost_requirement(&token));
            let Some(line) =
                token.text.strip_prefix("--").map(|line| line.trim_start_matches('-').trim_start())
            else {
                continue;
            };
            let span = token.end() - line.len()
                ..token.start + token.text.trim_end().len().max(token.text.len() - line.len());
            let is_struck_out = token.text.starts_with("---");
            let taken = match line.starts_with('@') {
                is_directive if is_struck_out && (is_directive || in_header && header.is_route(line)) => {
                    header.has_bad_route |= !is_directive;
                    Err(Complaint::new(
                        span,
                        "this line has extra dashes, so it may or may not be struck out",
                    )
                    .help("begin it with exactly two dashes, or delete it"))
                }
                true if in_header => header.directives.take(line.trim_end(), span),
                true => Err(Complaint::new(span, "this directive is below the start of the statement")
                    .help("move it above the SQL")),
                false if in_header => header.take_line(line.trim_end(), span),
                false => Ok(()),
            };
            complaints.extend(taken.err());
        }
        if header.route.is_none() && !header.has_bad_route {
            let start = text.len() - text.trim_start().len();
            let first = start..start + text[start..].lines().next().unwrap_or_default().len();
            complaints.push(
                Complaint::new(first, "the file does not say which route it is")
                    .help("begin it with a line like `-- GET /v1/kitchens/{id}`"),
            );
        }
        header
    }

    /// The first line that is a word and a path names the route.
    fn is_route(&self, line: &str) -> bool {
        let words: Vec<&str> = line.split_whitespace().collect();
        self.route.is_none() && !self.has_bad_route && matches!(words[..], [_, path] if path.starts_with('/'))
    }

    /// The lines after the route describe it.
    fn take_line(&mut self, line: &str, span: Range<usize>) -> Result<(), Complaint> {
        if let Some((method, path)) = line.split_once(char::is_whitespace).filter(|_| self.is_route(line)) {
            let route = RouteLine::parse(method, path.trim_start(), span);
            self.has_bad_route = route.is_err();
            self.route = Some(route?);
        } else if self.route.is_some() {
            self.description.push(line.to_owned());
        }
        Ok(())
    }
}

impl RouteLine {
    fn parse(word: &str, path: &str, span: Range<usize>) -> Result<Self, Complaint> {
        let Some(method) = METHODS.into_iter().find(|method| word.eq_ignore_ascii_case(method.as_str()))
        else {
            return Err(Complaint::new(
                span.start..span.start + word.len(),
                format!("`{word}` is not a method that a route can have"),
            )
            .help("use GET, POST, PUT, PATCH or DELETE; a GET route also answers HEAD"));
        };
        let (mut shape, mut variables) = (String::new(), Vec::<(String, Range<usize>)>::new());
        let mut start = span.end - path.len();
        for segment in path[1..].split('/') {
            let place = start + 1..start + 1 + segment.len();
            start = place.end;
            let is_new_name = |name: &&str| {
                name.starts_with(|first: char| !first.is_ascii_digit())
                    && name.chars().all(|character| character.is_alphanumeric() || character == '_')
                    && variables.iter().all(|(known, _)| known != name)
            };
            match segment.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).filter(is_new_name) {
                Some(_) if variables.len() == MOST_VARIABLES => {
                    return Err(Complaint::new(
                        place,
                        format!("a path may have {MOST_VARIABLES} parameters"),
                    )
                    .help("take the others from the query string"));
                }
                Some(name) => {
                    shape.push_str(&format!("/{{p{}}}", variables.len()));
                    variables.push((name.to_owned(), place));
                }
                None if segment.contains(['{', '}', '?', '#'])
                    || segment.starts_with([':', '*'])
                    || [".", ".."].contains(&normalize_segment(segment).as_str()) =>
                {
                    return Err(Complaint::new(place, "this part of the path cannot be read")
                        .help("a parameter is a whole segment with a name of its own, like `/{id}`; query parameters are not listed"));
                }
                None => shape.extend(["/", &normalize_segment(segment)]),
            }
        }
        Ok(Self { method, path: path.to_owned(), shape, variables, span })
    }
}

/// A `@require` that is not where directives are read would leave its route open to any token.
fn lost_requirement(token: &Token<'_>) -> Option<Complaint> {
    let text = token.text.to_ascii_lowercase();
    let line = text.strip_prefix("--").map_or("", |line| line.trim_start_matches('-').trim_start());
    let lacks_its_sign = matches!(line.split_whitespace().collect::<Vec<_>>()[..], ["require", _, "=", _]);
    let is_buried = text
        .match_indices("@require ")
        .any(|(at, _)| !text[..at].ends_with('`') && text.len() - at != line.len());
    (token.kind == Kind::Comment && (lacks_its_sign || is_buried)).then(|| {
        Complaint::new(token.start..token.end(), "this looks like `@require`, but would have no effect")
            .help("give it a line of its own, like `-- @require role = staff`")
    })
}
