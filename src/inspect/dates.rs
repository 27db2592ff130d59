//! Finds the fields of JSON that a statement reads as dates, so that one with two meanings can be refused.

use std::collections::HashMap;

use tokio_postgres::types::{Oid, Type};

use super::error::Stop;
use super::facts::texts;
use super::inspector::Inspector;
use crate::dependencies::tree::{Node, Value};
use crate::postgres::holds_a_date;

const DATE_COLUMNS: &str = "select attname::text from pg_type r join pg_attribute on attrelid = r.typrelid \
     join pg_type t on t.oid = atttypid where r.oid = any($1) and t.typcategory = 'D'";

/// Whether the node turns text into a date or a time.
pub fn parses_a_date(node: &Node) -> bool {
    node.kind == "COERCEVIAIO" && node.number("resulttype").is_some_and(is_date)
}

fn is_date(kind: Oid) -> bool {
    Type::from_oid(kind).is_some_and(|kind| holds_a_date(&kind))
}

impl Inspector {
    pub(super) async fn date_fields(
        &self,
        queries: &[Node],
        builtins: &HashMap<Oid, String>,
    ) -> Result<Vec<String>, Stop> {
        let (mut fields, mut records) = (Vec::new(), Vec::<Oid>::new());
        for node in queries.iter().flat_map(Node::descendants) {
            if parses_a_date(node) {
                fields.extend(node.descendants().filter(|it| it.kind == "CONST").flat_map(texts));
            } else if node
                .number("funcid")
                .and_then(|it| builtins.get(&it))
                .is_some_and(|name| name.contains("_record"))
            {
                records.extend(node.number::<Oid>("funcresulttype"));
            }
            // The first item only says that it is a list of OIDs.
            for (name, kind) in
                node.get("funccolnames").items().iter().zip(node.get("funccoltypes").items().iter().skip(1))
            {
                if let (Value::Word(name), true) = (name, kind.number().is_some_and(is_date)) {
                    fields.push(name.trim_matches('"').replace('\\', ""));
                }
            }
        }
        if !records.is_empty() {
            fields.extend(
                self.ask(DATE_COLUMNS, &[(&records, Type::OID_ARRAY)]).await?.iter().map(|row| row.get(0)),
            );
        }
        Ok(fields)
    }
}
