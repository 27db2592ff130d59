//! Follows a function: one in SQL like a view, and any other by the names in its source.

use std::rc::Rc;

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::types::{Oid, Type};

use super::builtins::{parses_a_date, runs_sql, searches_text, why_unsettled};
use super::error::{Stop, unless_refused};
use super::facts::Facts;
use super::inspector::Inspector;
use super::reach::{Reach, Reader, Via};
use super::source::{Name, Source, only_query};
use crate::changes::Objects;
use crate::dependencies::catalog::Function;
use crate::dependencies::tree::Node;
use crate::postgres::{FIRST_USER_OID, lexer, type_by_oid};

impl Reach<'_> {
    /// It `is_called` by a node of the tree that has these `facts`, and not for an operator, a cast or an aggregate.
    pub(super) async fn visit_function(
        &mut self,
        oid: Oid,
        function: &Function,
        is_called: bool,
        facts: &Facts,
        via: &Via,
    ) -> Result<(), Stop> {
        let name = &function.name;
        let reader = Reader { name: format!("{name}()"), takes_watches: function.language != "sql" };
        if oid < FIRST_USER_OID {
            self.facts.parses_text |= parses_a_date(name);
            self.objects.oids.extend(searches_text(name).then_some(Objects::TEXT_SEARCH));
            match (why_unsettled(function), &via.function) {
                _ if runs_sql(name) => {
                    self.doubts
                        .push(format!("{name}() runs dynamic SQL; list all that it can read with `@reads`"));
                    let mut source = Source::default();
                    facts.texts.iter().for_each(|text| source.add_words(text));
                    self.follow_names(&source, "", Via { reader: Some(reader), ..via.clone() }).await?;
                }
                // Where there is no tree, the source has been judged instead.
                _ if name == "current_setting" && !facts.reads_a_setting => {}
                (Some(why), None) => self.unsettled.push(format!("{name}() {why}")),
                (Some(why), Some(caller)) => {
                    self.doubts.push(format!("{caller}() calls {name}(), which {why}"))
                }
                (None, _) => {}
            }
            return Ok(());
        }

        let mut inside = Via {
            function: Some(name.clone()),
            definer: function.definer.or(via.definer),
            is_in_a_view: false,
            is_owners: false,
            ..via.clone()
        };
        if let Some(path) = &function.search_path {
            inside.schemas.extend(lexer::code(path).filter_map(|schema| schema.name()));
            inside.has_other_path = true;
        }
        // Its text would be parsed under its caller's path.
        let has_known_path = !via.has_other_path || function.search_path.is_some() || function.is_parsed;
        let may_be_walked = is_called && via.reader.is_none() && has_known_path && function.language == "sql";
        let may_be_walked = may_be_walked && self.inspector.resolves_alike(function, inside.definer).await?;
        let body = if may_be_walked { self.inspector.body(oid, function).await? } else { None };
        let unseen = Via { reader: Some(reader), ..inside.clone() };
        if !self.visited.insert((oid, if body.is_some() { inside.clone() } else { unseen.clone() })) {
            return Ok(());
        }

        let source = Source::of(function);
        self.objects.oids.insert(oid);
        self.objects.roles.extend(function.definer);
        self.takes_an_order |= source.takes_an_order;
        self.facts.parses_text |= source.names_a_date_type;
        if function.volatility == 'v' {
            self.unsettled.push(format!("{name}() is volatile; declare it STABLE if it only reads"));
        } else if source.is_unsettled {
            self.unsettled.push(format!("{name}() uses the clock, chance or a setting"));
        } else if source.is_dynamic {
            let what =
                if function.language == "plpgsql" { "runs dynamic SQL" } else { "cannot be looked into" };
            self.doubts.push(format!(
                "{name}() {what}; list all that it can read with `@reads`, or say `@reads nothing`"
            ));
        }
        self.pending.push((
            Facts { functions: function.parts.iter().copied().collect(), ..Facts::default() },
            inside.clone(),
        ));
        let Some(body) = body else {
            return self.follow_names(&source, &function.source, unseen).await;
        };
        self.pending.push((Facts::of(Some(std::slice::from_ref(&*body))), inside.clone()));
        self.catalog.bodies.insert(oid, body);
        if function.search_path.is_some() || inside.definer.is_some() {
            self.objects.names.extend(
                source.names.iter().filter(|it| it.is_called || it.may_be_a_table).map(|it| it.name.clone()),
            );
        }
        // A default is not in the body.
        self.follow_names(&Source::of_defaults(function), &function.defaults, unseen).await
    }

    /// Follows the names in a DO block or a procedure.
    pub(super) async fn follow_block(&mut self, text: &str) -> Result<(), Stop> {
        let reader = Reader { name: "a procedure".into(), takes_watches: false };
        self.follow_names(&Source::of_block(text), text, Via { reader: Some(reader), ..Via::default() })
            .await?;
        self.follow_statement(Facts::default()).await
    }

    /// Takes each name for every table, view and function that it could stand for.
    async fn follow_names(&mut self, source: &Source, text: &str, mut via: Via) -> Result<(), Stop> {
        if source.names.is_empty() {
            return Ok(());
        }
        self.objects.oids.insert(Objects::ANY_OPERATOR);
        via.has_any_path |= source.sets_the_search_path;
        let mut names: Vec<&str> = source.names.iter().map(|it| it.name.as_str()).collect();
        names.dedup();
        let values = [(&names as _, Type::TEXT_ARRAY), (&text as _, Type::TEXT)];
        let rows = self.inspector.ask(include_str!("../../sql/catalog/names.sql"), &values).await?;
        let mut facts = Facts::default();
        for row in rows.iter() {
            let (name, kind, object, schema, is_a_role): (&str, &str, Oid, &str, bool) =
                (row.get(0), row.get(1), row.get(2), row.get(3), row.get(4));
            let is_on_the_path = via.schemas.iter().chain(&self.inspector.search_path).any(|it| it == schema)
                || is_a_role
                || via.has_any_path && schema != "information_schema";
            let is_meant = |it: &Name| {
                let is_here = it.qualifier.as_ref().map_or(is_on_the_path, |qualifier| qualifier == schema);
                it.name == name
                    && (is_here && (kind == "r" || it.is_called) || kind == "a" && it.qualifier.is_some())
            };
            if kind == "t" {
                facts.types.insert(object);
            } else if kind == "o" || source.names.iter().any(is_meant) {
                if kind == "r" { &mut facts.relations } else { &mut facts.functions }.insert(object);
                let is_used =
                    kind == "r" && source.names.iter().any(|it| is_meant(it) && it.is_in_a_table_list);
                facts.direct.extend(is_used.then_some(object));
            }
        }
        let is_builtin = |name: &str| {
            rows.iter().any(|row| row.get::<_, &str>(0) == name && row.get::<_, Oid>(2) < FIRST_USER_OID)
        };
        let may_appear =
            source.names.iter().filter(|it| (it.is_called || it.may_be_a_table) && !is_builtin(&it.name));
        self.objects.names.extend(may_appear.map(|it| it.name.clone()));
        self.pending.push((facts, via));
        Ok(())
    }
}

impl Inspector {
    /// Whether the function's names mean to this role what they mean to the `definer` that it runs as.
    async fn resolves_alike(&self, function: &Function, definer: Option<Oid>) -> Result<bool, Stop> {
        const DIFFERING_SCHEMAS: &str = "select from pg_namespace n, pg_roles r, lower(coalesce($2, current_setting('search_path'))) as path \
             where r.oid = $1 and rolname <> current_user and (strpos(path, '$user') > 0 and nspname in (rolname, current_user) \
               or strpos(path, lower(replace(nspname, '\"', '\"\"'))) > 0 \
                 and has_schema_privilege(n.oid, 'usage') <> has_schema_privilege(r.oid, n.oid, 'usage'))";
        let Some(definer) = definer.filter(|_| !function.is_parsed) else { return Ok(true) };
        Ok(self
            .ask(DIFFERING_SCHEMAS, &[(&definer, Type::OID), (&function.search_path, Type::TEXT)])
            .await?
            .is_empty())
    }

    /// The tree of a function in SQL. The arguments stand in a FROM item before the body, where a name
    /// means what it means in the function: a column first, and else an argument.
    async fn body(&self, oid: Oid, function: &Function) -> Result<Option<Rc<Node>>, Stop> {
        let parse = async {
            let Some(query) = only_query(function).filter(|_| !function.is_polymorphic) else {
                return Ok(None);
            };
            let named = (1..).zip(&function.arguments).filter(|(_, (name, _))| !name.is_empty());
            let arguments: Vec<String> =
                named.map(|(place, (name, _))| format!("${place} as {}", escape_identifier(name))).collect();
            let (arguments, name) = (arguments.join(", "), escape_identifier(&function.name));
            let sql = format!(
                "select larder_body.* from (select {arguments}) as {name}, lateral (\n{query}\n) as larder_body"
            );
            let types: Vec<Type> = function.arguments.iter().map(|&(_, kind)| type_by_oid(kind)).collect();
            let path = function.search_path.as_deref().filter(|_| !function.is_parsed);
            let parsed = unless_refused(self.parse_under(path, &sql, &types).await)?;
            // In the function, a FROM item's whole row comes before an argument.
            let is_argument =
                |alias: &str| function.arguments.iter().any(|(name, _)| *name == alias.replace('\\', ""));
            let hides_an_argument =
                |body: &Node| body.nth("rtable", 2).is_none_or(|it| has_alias(it, &is_argument));
            Ok(parsed.and_then(|(_, tree)| tree?.pop()).filter(|body| !hides_an_argument(body)).map(Rc::new))
        };
        self.bodies.get(oid, parse).await
    }
}

/// Whether the text itself, as opposed to a view or a policy, has a FROM item of such a name.
fn has_alias(node: &Node, is_wanted: &impl Fn(&str) -> bool) -> bool {
    let is_written = |field: &str| field != "securityQuals" && (field != "subquery" || node.view().is_none());
    let mut children =
        node.fields().filter(|(field, _)| is_written(field)).flat_map(|(_, value)| value.nodes());
    node.word("aliasname").is_some_and(is_wanted) || children.any(|child| has_alias(child, is_wanted))
}
