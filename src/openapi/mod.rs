//! An OpenAPI 3.1 document, made from the route files and what Postgres says about them.

mod request;
mod responses;
mod schema;

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::inspect::Inspection;
use crate::routes::RouteFile;

/// A route that comes twice is described by its first inspection.
pub fn describe<'a>(routes: impl Iterator<Item = (&'a RouteFile, &'a Inspection)>, server: &str) -> Value {
    let (mut paths, mut ids) = (json!({}), HashSet::new());
    for (file, inspection) in routes {
        let method = file.method.as_str().to_lowercase();
        let words = file.path.split(|it: char| !it.is_alphanumeric()).filter(|word| !word.is_empty());
        let mut id = words.fold(method.clone(), |id, word| format!("{id}_{word}"));
        if paths[&file.path][&method].is_null() {
            while !ids.insert(id.clone()) {
                id.push('_');
            }
            paths[&file.path][&method] = operation(&id, file, inspection);
        }
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Larder", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": server}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}},
            "schemas": {"Problem": responses::problem()},
        },
    })
}

fn operation(id: &str, file: &RouteFile, inspection: &Inspection) -> Value {
    let (policy, (summary, mut description)) = (&file.directives.policy, split(&file.description));
    for need in &file.directives.requirements {
        description.push_str(&format!("\n\nThe token's `{}` must be `{}`.", need.claim, need.value));
    }
    let security = match () {
        () if policy.is_public => json!([]),
        () if policy.has_optional_token || policy.upstream.is_some() => json!([{}, {"token": []}]),
        () => json!([{"token": []}]),
    };
    let mut operation = json!({
        "operationId": id,
        "summary": summary,
        "description": without_html(description.trim()),
        "security": security,
        "parameters": request::parameters(file, inspection),
        "responses": responses::responses(file, inspection),
    });
    if let Some(body) = request::body(file, inspection) {
        operation["requestBody"] = body;
    }
    operation
}

/// A description is Markdown, in which `List<Item>` would lose its second half.
fn without_html(text: &str) -> String {
    let part =
        |(index, part): (usize, &str)| if index % 2 == 0 { part.replace('<', "&lt;") } else { part.into() };
    Vec::from_iter(text.split('`').enumerate().map(part)).join("`")
}

/// The summary, which ends with the first line that ends a sentence or a paragraph, and the rest. Wrapped lines are joined.
fn split(text: &str) -> (String, String) {
    let lines: Vec<&str> = text.lines().collect();
    let ends_a_sentence =
        |line: &str| line.ends_with(['.', '!', '?']) && !["e.g.", "i.e."].iter().any(|it| line.ends_with(it));
    let last = lines.iter().position(|line| line.is_empty() || ends_a_sentence(line));
    let (first, rest) = lines.split_at(last.map_or(lines.len(), |last| last + 1));
    let join = |lines: &[&str]| {
        let piece = |line: &&str| match *line {
            "" => "\n\n".into(),
            item if item.starts_with("- ") => format!("\n{item}"),
            line => format!(" {line}"),
        };
        lines.iter().map(piece).collect::<String>().replace("\n ", "\n").trim().to_owned()
    };
    (join(first), join(rest))
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_sentence_is_cut() {
        for (text, summary, rest) in [
            ("", "", ""),
            ("A menu, with\nits items.\nIt is\nsorted.", "A menu, with its items.", "It is sorted."),
            ("A menu\n\nOne.\n\nTwo:\n- a\n- b", "A menu", "One.\n\nTwo:\n- a\n- b"),
        ] {
            assert_eq!(super::split(text), (summary.into(), rest.into()));
        }
    }
}
