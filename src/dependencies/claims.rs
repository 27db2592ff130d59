//! Recognises where a statement reads the request's claims. Those are in the key, unlike other settings.

use tokio_postgres::types::Oid;

use super::catalog::Function;
use super::tree::{Node, Value};
use crate::postgres::lexer::{self, Kind, Token};

/// Its two forms.
const CURRENT_SETTING: [Oid; 2] = [2077, 3294];
/// Larder sets one of these. Helpers also try the others that PostgREST has or had, and find them empty.
const PREFIX: &str = "request.";
/// Enough for `auth.uid()` and its kind, and nothing that a role or a search path can change.
const PLAIN_WORDS: &str = "as atomic begin bigint cast coalesce current_setting end false int int4 int8 integer json jsonb \
    null nullif pg_catalog return select text true uuid";

/// `None` unless the node is a call of `current_setting`.
pub fn is_of_the_request(call: &Node) -> Option<bool> {
    call.number("funcid").filter(|oid| CURRENT_SETTING.contains(oid))?;
    let name = call.nth("args", 1)?.get("constvalue");
    Some(
        matches!(name, Value::Bytes(bytes) if bytes.get(4..).is_some_and(|text| text.starts_with(PREFIX.as_bytes()))),
    )
}

/// The same for source text that begins with a function's name.
pub fn begins_with_such_a_call(tokens: &[Token<'_>]) -> bool {
    matches!(tokens, [function, _, name, after, ..] if function.is(&["current_setting"])
        && name.kind == Kind::String && name.contents().starts_with(PREFIX) && after.is(&[",", ")", "::"]))
}

/// Whether it gives the same for the same claims, whoever calls it.
pub fn reads_only_claims(function: &Function) -> bool {
    let tokens: Vec<Token<'_>> = lexer::code(&function.source).collect();
    let is_plain = |at: usize| match &tokens[at..] {
        [token, ..] if token.is(&["current_setting"]) => begins_with_such_a_call(&tokens[at..]),
        [token, ..] => token.name().is_none_or(|name| PLAIN_WORDS.split(' ').any(|word| word == name)),
        [] => true,
    };
    function.language == "sql"
        && !function.source.is_empty()
        && function.arguments.is_empty()
        && (0..tokens.len()).all(is_plain)
}
