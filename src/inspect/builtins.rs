//! What is known about built-in functions, by name.

use crate::dependencies::catalog::Function;

/// Built-in functions that are STABLE only because of settings or types, both of which are part
/// of the key. Those that end in `_` are prefixes. Any other STABLE built-in may read the clock
/// or the catalog.
const SETTLED: &str = "anytextcat array_to_json array_to_string concat concat_ws convert convert_from convert_to \
    current_database current_schema current_schemas current_user date date_ enum_ extract format generate_series \
    in_range interval_pl_timestamptz json_ jsonb_ length make_timestamptz money numeric overlaps phraseto_tsquery \
    plainto_tsquery quote_literal quote_nullable row_to_json session_user textanycat time timestamp timestamp_ \
    timestamptz timestamptz_ timezone to_char to_date to_json to_jsonb to_number to_timestamp to_tsquery \
    to_tsvector ts_headline ts_match_ websearch_to_tsquery xml xml_is_well_formed";

/// Why the function's answer can change with no write to a table, if it can.
pub fn why_unsettled(function: &Function) -> Option<&'static str> {
    let name = function.name.as_str();
    // With one argument, age() counts from today.
    let is_settled = name == "age" && function.arguments.len() == 2
        || SETTLED
            .split(' ')
            .any(|settled| settled == name || settled.ends_with('_') && name.starts_with(settled));
    match function.volatility {
        'v' => Some("is volatile"),
        's' if !is_settled => Some("depends on more than tables"),
        _ => None,
    }
}

/// Whether it runs a query, or reads a table, that it is given as a value.
pub fn runs_sql(name: &str) -> bool {
    name.contains("_to_xml") || ["ts_stat", "ts_rewrite"].contains(&name)
}

pub fn parses_a_date(name: &str) -> bool {
    name.contains("_record") || name.ends_with("_in")
}

pub fn searches_text(name: &str) -> bool {
    name.contains("to_ts") || name.starts_with("ts_")
}
