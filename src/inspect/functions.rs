//! Judges whether the functions that a statement calls give the same answer for the same tables.

use std::collections::{BTreeSet, HashMap};

use std::sync::LazyLock;

use tokio_postgres::types::{Oid, Type};

use super::facts::Facts;
use super::{Declaration, Inspection, Inspector, Stop};
use crate::compare::Picks;
use crate::postgres::FIRST_USER_OID;
use crate::postgres::lexer::{self, Kind, Token};

/// Built-in functions that are STABLE only because of settings or types, both of which are part
/// of the key. Those that end in `_` are prefixes. Any other STABLE built-in may read the clock
/// or the catalog.
const SETTLED: &str = "anytextcat array_to_json array_to_string concat concat_ws convert convert_from convert_to \
    current_database current_schema current_schemas current_user date date_ enum_ extract format generate_series \
    in_range interval_pl_timestamptz json_ jsonb_ length make_timestamptz money numeric overlaps phraseto_tsquery \
    plainto_tsquery quote_literal quote_nullable row_to_json session_user textanycat time timestamp timestamp_ \
    timestamptz timestamptz_ timezone to_char to_date to_json to_jsonb to_number to_timestamp to_tsquery \
    to_tsvector ts_headline ts_match_ websearch_to_tsquery xml xml_is_well_formed";

/// What makes a function's answer depend on more than tables, when its source has it.
const UNSETTLED_CALLS: &[&str] = &[
    "age",
    "clock_timestamp",
    "current_setting",
    "gen_random_uuid",
    "now",
    "random",
    "statement_timestamp",
    "timeofday",
    "transaction_timestamp",
];
const UNSETTLED_WORDS: &[&str] =
    &["current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"];

/// What lets the order of rows decide a function's result.
const ORDERED_WORDS: &[&str] =
    &["array_to_string", "distinct", "fetch", "limit", "offset", "over", "string_agg"];

/// Whether the function `p` is known to leave nothing in the session. What a user's function is
/// declared as proves nothing, unless an extension wrote it in C.
pub const IS_CONTAINED: &str = "case when p.oid >= 16384 then p.provolatile = 'i' and p.prolang = 13 \
       when p.provolatile = 'v' then p.proname in ('clock_timestamp', 'gen_random_uuid', 'random', 'uuidv4', 'uuidv7') \
       else p.proname !~ '_to_xml' end";

/// The functions $1, those behind the operators $2, the user's functions named $3, and those that
/// turn the types $4 into JSON, each aggregate with its parts.
static FUNCTIONS: LazyLock<String> = LazyLock::new(|| {
    format!(
        "with called (oid) as ( \
           select unnest($1) union select oprcode::oid from pg_operator where oid = any($2) \
           union select oid from pg_proc where proname = any($3::name[]) and oid >= 16384 \
           union select castfunc from pg_cast where castsource = any($4) and casttarget = 'json'::regtype) \
         select p.oid, p.proname::text, p.provolatile::text, p.pronargs, \
           case when p.oid < 16384 or l.lanname in ('c', 'internal') then '' else \
             concat(pg_get_expr(p.proargdefaults, 0), '; ', coalesce(pg_get_function_sqlbody(p.oid), p.prosrc)) end, \
           {IS_CONTAINED} \
         from pg_proc p join pg_language l on l.oid = p.prolang \
         where p.oid = any(array(select oid from called union \
           select unnest(array[aggtransfn, aggfinalfn])::oid from pg_aggregate \
           where aggfnoid >= 16384 and aggfnoid in (select oid from called)))"
    )
});

/// The relations that the names $1 stand for, each a name or a schema and a name.
const RELATIONS: &str = "select distinct c.oid::regclass::text from unnest($1) as written, parse_ident(written) as parts \
     join pg_class c on c.relname = parts[cardinality(parts)]::name join pg_namespace n on n.oid = c.relnamespace \
     where c.relkind in ('r', 'p', 'v', 'm', 'f') \
       and case cardinality(parts) when 1 then pg_table_is_visible(c.oid) else n.nspname = parts[1]::name end order by 1";

impl Inspector {
    /// Adds to `facts` what the functions plainly read. Returns the names of the built-in ones.
    pub(super) async fn judge_functions(
        &mut self,
        facts: &mut Facts,
        declaration: &Declaration,
        inspection: &mut Inspection,
    ) -> Result<HashMap<Oid, String>, Stop> {
        let (mut judged, mut names, mut builtins) =
            (BTreeSet::new(), BTreeSet::<String>::new(), HashMap::new());
        let (mut may_be_folded, mut is_constant) = (false, true);
        // Postgres does not record what a function uses, so each round follows the names in the sources.
        loop {
            let (functions, operators) =
                (Vec::from_iter(facts.functions.clone()), Vec::from_iter(facts.operators.clone()));
            let (called, types) = (Vec::from_iter(names.clone()), Vec::from_iter(facts.user_types.clone()));
            let values = [
                (&functions as _, Type::OID_ARRAY),
                (&operators as _, Type::OID_ARRAY),
                (&called as _, Type::TEXT_ARRAY),
                (&types as _, Type::OID_ARRAY),
            ];
            let rows = self.ask(&FUNCTIONS, &values).await?;
            let new: Vec<_> = rows.iter().filter(|row| judged.insert(row.get::<_, Oid>(0))).collect();
            if new.is_empty() {
                inspection.would_freeze = may_be_folded && !is_constant;
                return Ok(builtins);
            }
            for row in new {
                let (oid, name, volatility, arguments): (Oid, &str, &str, i16) =
                    (row.get(0), row.get(1), row.get(2), row.get(3));
                let (is_builtin, source) = (oid < FIRST_USER_OID, Source::read(row.get(4)));
                let relations = self.find_relations(&source.relations).await?;
                let is_pure = volatility == "i" && relations.is_empty() && !source.is_unsettled;
                may_be_folded |= volatility == "i" && !is_builtin;
                inspection.objects.insert(oid);
                is_constant &= is_pure || is_builtin && volatility == "s";
                inspection.is_contained &= row.get::<_, bool>(5);
                if source.takes_an_order {
                    inspection.leeway.picks = Picks::Anything;
                }
                facts.parses_text |= source.names_a_date_type || is_builtin && parses_a_date(name);
                builtins.extend(is_builtin.then(|| (oid, name.to_owned())));

                inspection.unwatchable.extend(match volatility {
                    "v" if is_builtin => Some(format!("{name}() is volatile")),
                    "v" => Some(format!("{name}() is volatile; declare it STABLE if it only reads")),
                    "s" if is_builtin && !is_settled(name, arguments) => {
                        Some(format!("{name}() depends on more than tables"))
                    }
                    _ if source.is_unsettled => Some(format!("{name}() uses the clock, chance or a setting")),
                    _ if is_builtin || is_pure || declaration.reads.is_some() => None,
                    _ => {
                        let guess =
                            if relations.is_empty() { "nothing".to_owned() } else { relations.join(", ") };
                        Some(format!("{name}() may read tables; list them, such as `-- @reads {guess}`"))
                    }
                });
                names.extend(source.calls);
                // A `@reads` line goes out of date when its function is replaced, so it is topped up.
                for relation in relations.iter().filter(|_| declaration.reads.is_some()) {
                    if let Ok((_, tree)) = self.parse(&format!("select * from {relation}"), &[]).await {
                        let known = facts.relations.len();
                        facts.add(tree.as_deref());
                        let added = facts.relations.split_off(known);
                        let new: Vec<Oid> =
                            added.into_iter().filter(|it| !facts.relations.contains(it)).collect();
                        facts.relations.extend(new);
                    }
                }
            }
        }
    }

    async fn find_relations(&mut self, names: &[String]) -> Result<Vec<String>, Stop> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.ask(RELATIONS, &[(&names, Type::TEXT_ARRAY)]).await?.iter().map(|row| row.get(0)).collect())
    }
}

fn is_settled(name: &str, arguments: i16) -> bool {
    // With one argument, age() counts from today.
    name == "age" && arguments == 2
        || SETTLED
            .split(' ')
            .any(|settled| settled == name || settled.ends_with('_') && name.starts_with(settled))
}

fn parses_a_date(builtin: &str) -> bool {
    builtin.contains("_record") || builtin.ends_with("_in")
}

/// What a function's source shows without being parsed.
#[derive(Debug, Default, PartialEq)]
struct Source {
    calls: Vec<String>,
    /// What follows FROM or JOIN, as it is written.
    relations: Vec<String>,
    is_unsettled: bool,
    takes_an_order: bool,
    names_a_date_type: bool,
}

impl Source {
    fn read(text: &str) -> Self {
        let tokens: Vec<Token<'_>> = lexer::code(text).collect();
        let is_name = |token: &Token<'_>| token.name().is_some_and(|name| !name.is_empty());
        let mut source = Self::default();
        for (index, token) in tokens.iter().enumerate() {
            source.is_unsettled |= token.is(UNSETTLED_WORDS)
                || token.kind == Kind::String && lexer::names_the_clock(token.contents());
            source.takes_an_order |= token.is(ORDERED_WORDS);
            source.names_a_date_type |= token.is(&["date", "time", "timestamp", "timestamptz", "timetz"]);
            match &tokens[index + 1..] {
                [schema, dot, name, ..]
                    if token.is(&["from", "join"]) && dot.is(&["."]) && is_name(schema) && is_name(name) =>
                {
                    source.relations.push(format!("{}.{}", schema.text, name.text));
                }
                [name, ..] if token.is(&["from", "join"]) && is_name(name) => {
                    source.relations.push(name.text.to_owned())
                }
                [open, ..] if open.is(&["("]) && is_name(token) => {
                    source.is_unsettled |= token.is(UNSETTLED_CALLS);
                    source.calls.extend(token.name());
                }
                _ => {}
            }
        }
        source
    }
}
