//! Sorts recorded statements by their first words.

use crate::postgres::lexer::Token;

#[derive(Debug, PartialEq)]
pub enum Kind {
    Query,
    /// It neither reads nor writes a table.
    Harmless,
    Write,
    Unknown,
}

pub fn kind(tokens: &[Token<'_>]) -> Kind {
    let has = |words: &[&str]| tokens.iter().take(4).any(|token| token.is(words));
    match tokens {
        [] => Kind::Harmless,
        // Django sets the time zone of each new connection like this.
        [_, call, _, name, _, _, _, _, _] if call.is(&["set_config"]) && name.is(&["'TimeZone'"]) => {
            Kind::Harmless
        }
        [first, ..] if first.is(&["select", "with", "values", "table", "("]) => Kind::Query,
        [first, ..] if first.is(&["insert", "update", "delete", "merge", "truncate"]) => Kind::Write,
        [first, ..]
            if first.is(&[
                "abort",
                "begin",
                "commit",
                "end",
                "release",
                "rollback",
                "savepoint",
                "start",
            ]) && !has(&["prepared"]) =>
        {
            Kind::Harmless
        }
        [first, ..]
            if first.is(&["set"])
                && !has(&["role", "authorization", "snapshot", "standard_conforming_strings"]) =>
        {
            Kind::Harmless
        }
        _ => Kind::Unknown,
    }
}
