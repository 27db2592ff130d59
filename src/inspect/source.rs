//! What a function's source shows without being parsed.

use std::collections::BTreeSet;

use crate::dependencies::catalog::Function;
use crate::dependencies::claims::begins_with_such_a_call;
use crate::postgres::lexer::{self, Kind, Token};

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

const BEFORE_TABLES: &[&str] = &["from", "into", "join", "table", "truncate", "update", "using"];
const AFTER_TABLES: &[&str] =
    &[";", "by", "having", "loop", "returning", "select", "set", "then", "values", "where"];

#[derive(Default)]
pub struct Source {
    pub names: BTreeSet<Name>,
    pub is_unsettled: bool,
    pub takes_an_order: bool,
    pub names_a_date_type: bool,
    /// Whether it builds statements as text.
    pub is_dynamic: bool,
    pub sets_the_search_path: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub name: String,
    /// What stands before it with a dot between.
    pub qualifier: Option<String>,
    pub is_called: bool,
    /// Whether it stands where the name of a table can.
    pub may_be_a_table: bool,
    /// Whether it stands where a statement names the tables that it uses, and so is hardly a column.
    pub is_in_a_table_list: bool,
}

impl Source {
    pub fn of(function: &Function) -> Self {
        Self::read(
            &function.language,
            function.volatility,
            &format!("{};\n{}", function.defaults, function.source),
        )
    }

    /// For a DO block or a procedure.
    pub fn of_block(text: &str) -> Self {
        Self::read("plpgsql", 'v', text)
    }

    pub fn of_defaults(function: &Function) -> Self {
        Self::read(&function.language, function.volatility, &function.defaults)
    }

    fn read(language: &str, volatility: char, text: &str) -> Self {
        let tokens: Vec<Token<'_>> = lexer::code(text).collect();
        let mut source = Self {
            is_dynamic: match language {
                "sql" => false,
                "plpgsql" => tokens.iter().any(|token| token.is(&["execute"])),
                // Its queries, if it has any, are text or out of sight.
                _ => volatility != 'i',
            },
            sets_the_search_path: text.contains("search_path"),
            ..Self::default()
        };
        // One for each open bracket.
        let (mut outer_lists, mut is_in_a_table_list) = (Vec::new(), false);
        for (index, token) in tokens.iter().enumerate() {
            if token.is(&["("]) {
                outer_lists.push(is_in_a_table_list);
                is_in_a_table_list &=
                    tokens[..index].last().is_some_and(|it| it.is(&["from", "join", ",", "("]));
            } else if token.is(&[")"]) {
                is_in_a_table_list = outer_lists.pop().unwrap_or_default();
            }
            is_in_a_table_list = token.is(BEFORE_TABLES) || is_in_a_table_list && !token.is(AFTER_TABLES);
            let (before, is_called) =
                (&tokens[..index], tokens.get(index + 1).is_some_and(|next| next.is(&["("])));
            source.is_unsettled |= token.is(UNSETTLED_WORDS)
                || is_called && token.is(UNSETTLED_CALLS) && !begins_with_such_a_call(&tokens[index..])
                || token.is(&["show"])
                    && before.last().is_none_or(|it| it.is(&[";", "begin", "else", "loop", "then"]))
                || token.kind == Kind::String && lexer::names_the_clock(token.contents());
            source.takes_an_order |= token.is(ORDERED_WORDS);
            source.names_a_date_type |= token.is(&["date", "time", "timestamp", "timestamptz", "timetz"]);
            let qualifier = match before {
                [.., qualifier, dot] if dot.is(&["."]) => Some(qualifier.name().unwrap_or_default()),
                _ => None,
            };
            let may_be_a_table =
                before.last().is_some_and(|it| it.is(&["from", "join", "table", "only", ",", ".", "("]));
            source.names.extend(token.name().map(|name| Name {
                name,
                qualifier,
                is_called,
                may_be_a_table,
                is_in_a_table_list,
            }));
        }
        let runs_sql = |name: &Name| name.is_called && super::builtins::runs_sql(&name.name);
        if source.is_dynamic || source.names.iter().any(runs_sql) || !["sql", "plpgsql"].contains(&language) {
            source.add_words(text);
        }
        source
    }

    /// For text that may hold SQL in any form. Its names can be in any schema.
    pub fn add_words(&mut self, text: &str) {
        self.sets_the_search_path = true;
        let mut rest = text;
        while let Some(start) = rest.find(|it: char| it.is_alphabetic() || it == '_') {
            let length = rest[start..].find(|it: char| !it.is_alphanumeric() && !"_$".contains(it));
            let word;
            (word, rest) = rest[start..].split_at(length.unwrap_or(rest.len() - start));
            let is_called = rest.trim_start().starts_with('(');
            let spelt = |name: String| Name {
                name,
                qualifier: None,
                is_called,
                may_be_a_table: false,
                is_in_a_table_list: true,
            };
            self.names.extend([word.to_owned(), word.to_ascii_lowercase()].map(spelt));
        }
    }
}

/// The one query that is the body of a function in SQL.
pub fn only_query(function: &Function) -> Option<String> {
    let all: Vec<Token<'_>> = lexer::code(&function.source).collect();
    let (lead, tokens) = match &all[..] {
        [first, rest @ ..] if function.is_parsed && first.is(&["return"]) => ("select ", rest),
        [_begin, _atomic, rest @ .., _end] if function.is_parsed => ("", rest),
        all => ("", all),
    };
    let mut statements = tokens.split(|token| token.is(&[";"])).filter(|tokens| !tokens.is_empty());
    let (only, None) = (statements.next()?, statements.next()) else { return None };
    Some(format!("{lead}{}", &function.source[only[0].start..only[only.len() - 1].end()]))
}
