//! Judges whether the functions that a statement calls give the same answer for the same tables.

use std::collections::BTreeSet;

use tokio_postgres::types::{Oid, Type};

use super::tree::Tree;
use super::{Finding, Inspector, Stop, Subject};
use crate::postgres::FIRST_USER_OID;
use crate::postgres::lexer::{self, Kind};

/// Built-in functions that are STABLE only because of settings or types, both of which are part
/// of the key. Those that end in `_` are prefixes. Any other STABLE built-in may read the clock
/// or the catalog.
const SETTLED: &str = "anytextcat array_to_json array_to_string concat concat_ws convert convert_from convert_to \
    current_database current_schema current_schemas current_user date date_ enum_ extract format generate_series \
    in_range interval_pl_timestamptz json_ jsonb_ length make_timestamptz money numeric overlaps phraseto_tsquery \
    plainto_tsquery quote_literal quote_nullable row_to_json session_user textanycat time timestamp timestamp_ \
    timestamptz timestamptz_ timezone to_char to_date to_json to_jsonb to_number to_timestamp to_tsquery \
    to_tsvector ts_headline ts_match_ websearch_to_tsquery xml xml_is_well_formed";

/// Words in a function's source that make its answer depend on more than tables.
const UNSETTLED: &[&str] = &[
    "now",
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
    "clock_timestamp",
    "statement_timestamp",
    "transaction_timestamp",
    "random",
    "gen_random_uuid",
    "current_setting",
];

/// The functions $1, those behind the operators $2, and the user's functions named $3, each
/// aggregate with its parts.
const FUNCTIONS: &str = "with called (oid) as ( \
       select unnest($1) union select oprcode::oid from pg_operator where oid = any($2) \
       union select oid from pg_proc where proname = any($3::name[]) and oid >= 16384) \
     select p.oid, p.proname::text, p.provolatile::text, p.pronargs, l.lanname in ('c', 'internal'), \
       case when p.oid >= 16384 then coalesce(pg_get_function_sqlbody(p.oid), p.prosrc) else '' end \
     from pg_proc p join pg_language l on l.oid = p.prolang \
     where p.oid = any(array(select oid from called union \
       select unnest(array[aggtransfn, aggfinalfn])::oid from pg_aggregate \
       where aggfnoid >= 16384 and aggfnoid in (select oid from called)))";

const TABLES_NAMED: &str = "select distinct relname::text from pg_class \
     where relname = any($1::name[]) and oid >= 16384 and relkind in ('r', 'p', 'v', 'm', 'f') order by 1";

impl Inspector {
    /// Returns whether none of the functions can write or change a setting.
    pub(super) async fn judge_functions(
        &mut self,
        tree: &Tree,
        subject: &Subject,
        finding: &mut Finding,
    ) -> Result<bool, Stop> {
        let mut called =
            (Vec::from_iter(tree.functions.clone()), Vec::from_iter(tree.operators.clone()), Vec::new());
        let mut judged = BTreeSet::new();
        let mut self_contained = true;
        // Postgres does not record what a function calls, so later rounds follow the names in its source.
        while !(called.0.is_empty() && called.1.is_empty() && called.2.is_empty()) {
            let values = [
                (&called.0 as _, Type::OID_ARRAY),
                (&called.1 as _, Type::OID_ARRAY),
                (&called.2 as _, Type::TEXT_ARRAY),
            ];
            let rows = self.ask(FUNCTIONS, &values).await?;
            called = Default::default();
            for row in rows.iter().filter(|row| judged.insert(row.get::<_, Oid>(0))) {
                let (oid, name, volatility): (Oid, &str, &str) = (row.get(0), row.get(1), row.get(2));
                let (arguments, is_compiled, source): (i16, bool, &str) =
                    (row.get(3), row.get(4), row.get(5));
                let is_builtin = oid < FIRST_USER_OID;
                let words = if is_compiled { Vec::new() } else { words(source) };
                let tables = self.tables_named(&words).await?;
                finding.objects.insert(oid);
                self_contained &= volatility == "i" && tables.is_empty() || is_builtin && volatility == "s";

                let doubt = match volatility {
                    "v" if is_builtin => Some(format!("{name}() is volatile")),
                    "v" => Some(format!("{name}() is volatile; declare it STABLE if it only reads")),
                    "s" if is_builtin && !is_settled(name, arguments) => {
                        Some(format!("{name}() depends on more than tables"))
                    }
                    _ if words.iter().any(|word| UNSETTLED.contains(&word.as_str())) => {
                        Some(format!("{name}() uses the clock, chance or a setting"))
                    }
                    _ if is_builtin || subject.reads.is_some() || volatility == "i" && tables.is_empty() => {
                        None
                    }
                    _ => {
                        let guess = if tables.is_empty() { "nothing".to_owned() } else { tables.join(", ") };
                        Some(format!("{name}() may read tables; list them, such as `-- @reads {guess}`"))
                    }
                };
                finding.unwatchable.extend(doubt);
                called.2.extend(words);
            }
        }
        Ok(self_contained)
    }

    async fn tables_named(&mut self, words: &[String]) -> Result<Vec<String>, Stop> {
        if words.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self
            .ask(TABLES_NAMED, &[(&words, Type::TEXT_ARRAY)])
            .await?
            .iter()
            .map(|row| row.get(0))
            .collect())
    }
}

fn is_settled(name: &str, arguments: i16) -> bool {
    // With one argument, age() counts from today.
    name == "age" && arguments == 2
        || SETTLED
            .split(' ')
            .any(|settled| settled == name || settled.ends_with('_') && name.starts_with(settled))
}

/// The names in a function's source.
fn words(source: &str) -> Vec<String> {
    let name = |token: lexer::Token<'_>| match token.kind {
        Kind::Word => Some(token.text.to_ascii_lowercase()),
        Kind::QuotedName => Some(token.text.trim_matches('"').to_owned()),
        Kind::String if !token.text.contains(' ') && lexer::names_the_clock(token.text) => {
            Some("now".to_owned())
        }
        _ => None,
    };
    lexer::code(source).filter_map(name).collect::<BTreeSet<_>>().into_iter().collect()
}
