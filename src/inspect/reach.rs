//! Finds everything that a statement reaches: through views, policies, types, operators and functions.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use tokio_postgres::types::Oid;

use super::error::Stop;
use super::facts::Facts;
use super::inspector::Inspector;
use crate::changes::Objects;
use crate::dependencies::catalog::{Catalog, Member, Table};
use crate::dependencies::tree::read_stored;
use crate::postgres::FIRST_USER_OID;

/// Code that cannot be looked into, and so may read all of each table that it names.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Reader {
    pub name: String,
    /// Whether `@watch` may narrow what it reads.
    pub takes_watches: bool,
}

/// How something was reached.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Via {
    pub reader: Option<Reader>,
    /// The innermost of the user's functions.
    pub function: Option<String>,
    /// The schemas that functions have put on the search path.
    pub schemas: BTreeSet<String>,
    pub has_other_path: bool,
    pub has_any_path: bool,
    /// The role that it runs as, if that is a function's owner.
    pub definer: Option<Oid>,
    /// Whether it is inside a view, whose owner's policies apply.
    pub is_in_a_view: bool,
    /// Whether that view reads with its owner's rights.
    pub is_owners: bool,
}

pub struct Reach<'a> {
    pub inspector: &'a Inspector,
    pub catalog: Catalog,
    /// Of all of it together.
    pub facts: Facts,
    pub objects: Objects,
    /// The tables that are read out of sight.
    pub unseen: BTreeMap<Oid, Reader>,
    /// The tables that are in a tree which can be walked.
    pub seen: BTreeSet<Oid>,
    /// Why the answer can change with no write to a table.
    pub unsettled: Vec<String>,
    /// Why it may, unless `@reads` is the author's word that it does not.
    pub doubts: Vec<String>,
    /// The tables whose row security does not hold for the role, and that it uses with its own rights.
    pub bypassed: BTreeSet<String>,
    pub takes_an_order: bool,
    pub pending: Vec<(Facts, Via)>,
    pub visited: HashSet<(Oid, Via)>,
}

impl<'a> Reach<'a> {
    pub fn new(inspector: &'a Inspector) -> Self {
        let (facts, objects, unseen, seen, unsettled, doubts, takes_an_order, pending, visited) =
            Default::default();
        let catalog = inspector.empty_catalog();
        Self {
            inspector,
            catalog,
            facts,
            objects,
            unseen,
            seen,
            unsettled,
            doubts,
            bypassed: BTreeSet::new(),
            takes_an_order,
            pending,
            visited,
        }
    }

    pub async fn follow_statement(&mut self, facts: Facts) -> Result<(), Stop> {
        self.follow(facts, Via::default()).await
    }

    pub async fn follow(&mut self, facts: Facts, via: Via) -> Result<(), Stop> {
        self.pending.push((facts, via));
        while let Some((facts, via)) = self.pending.pop() {
            let inspector = self.inspector;
            let (tables, types, operators, mut functions) = futures_util::try_join!(
                inspector.tables(facts.relations.iter().copied()),
                inspector.types(facts.types.iter().copied()),
                inspector.operators(facts.operators.iter().copied()),
                inspector.functions(facts.functions.iter().copied()),
            )?;
            self.facts.is_strange |=
                tables.len() < facts.relations.len() || functions.len() < facts.functions.len();
            let behind = operators
                .iter()
                .map(|(_, it)| it.function)
                .chain(types.iter().flat_map(|(_, it)| it.json_casts.clone()));
            let elements = types.iter().map(|(_, it)| it.element).filter(|&element| element != 0);
            let (behind, elements) =
                futures_util::try_join!(inspector.functions(behind), inspector.types(elements))?;
            self.objects.oids.extend(&facts.relations);
            self.objects.oids.extend(facts.functions.iter().chain(&facts.operators));
            // Renaming an enum's label or a composite's field changes the JSON.
            self.objects.oids.extend(types.iter().flat_map(|(_, it)| &it.parts));
            tables.iter().for_each(|(oid, table)| self.visit_table(*oid, table, &via));
            let is_direct = |oid: &Oid| facts.direct.contains(oid) && via.definer.is_none() && !via.is_owners;
            let bypassed =
                tables.iter().filter(|(oid, it)| it.has_row_security && !it.hides_rows && is_direct(oid));
            self.bypassed.extend(bypassed.map(|(_, table)| table.name.clone()));
            self.catalog.tables.extend(tables);
            self.catalog.types.extend(types.into_iter().chain(elements));
            self.catalog.operators.extend(operators);

            let called = functions.len();
            functions.extend(behind);
            for (place, (oid, function)) in functions.into_iter().enumerate() {
                self.visit_function(
                    oid,
                    &function,
                    place < called && facts.calls.contains(&oid),
                    &facts,
                    &via,
                )
                .await?;
                self.catalog.functions.insert(oid, function);
            }
            self.facts.absorb(facts);
        }
        Ok(())
    }

    fn visit_table(&mut self, oid: Oid, table: &Table, via: &Via) {
        if !self.visited.insert((oid, via.clone())) {
            return;
        }
        self.objects.roles.extend(&table.roles);
        self.objects.members.extend(table.members[1..].iter().map(|member| member.oid));
        self.unsettled.extend(self.catalog.spread.get(&oid).map(|how| format!("{} is {how}", table.name)));
        self.unsettled.extend(table.members.iter().find_map(why_unwatchable));
        if via.reader.is_some() {
            let types = table.columns.iter().map(|column| column.kind).filter(|&kind| kind >= FIRST_USER_OID);
            self.pending.push((Facts { types: types.collect(), ..Facts::default() }, via.clone()));
        }
        let mut follow =
            |tree: &str, via: Via| self.pending.push((Facts::of(read_stored(tree).as_deref()), via));
        // A tree from Postgres has its views and the serving role's policies in it already.
        let has_other_policies = match via.definer {
            Some(owner) => !table.exempt.contains(&owner),
            None => via.reader.is_some() && table.hides_rows,
        };
        for policy in table.policies.iter().filter(|_| has_other_policies || via.is_in_a_view) {
            let reader = Reader { name: format!("a policy of {}", table.name), takes_watches: false };
            follow(policy, Via { reader: Some(reader), ..via.clone() });
        }
        match (&via.reader, &table.definition) {
            (Some(_), Some(view)) => {
                follow(view, Via { is_in_a_view: true, is_owners: !table.is_invoker, ..via.clone() })
            }
            _ if !table.is_watchable() => {}
            (Some(reader), None) => {
                self.unseen.entry(oid).or_insert(reader.clone()).takes_watches &= reader.takes_watches
            }
            (None, _) => drop(self.seen.insert(oid)),
        }
    }

    /// The names of the built-in functions that it calls.
    pub fn builtins(&self) -> HashMap<Oid, String> {
        let builtins = self.catalog.functions.iter().filter(|&(&oid, _)| oid < FIRST_USER_OID);
        builtins.map(|(&oid, function)| (oid, function.name.clone())).collect()
    }

    /// Why the answer can change with no write to a table that is known.
    pub fn unwatchable(&self, has_reads: bool) -> Vec<String> {
        let mut told = HashSet::new();
        let doubts = self.doubts.iter().filter(|_| !has_reads && self.unsettled.is_empty());
        self.unsettled.iter().chain(doubts).filter(|&reason| told.insert(reason)).cloned().collect()
    }

    /// Whether its answer may depend on the request's claims.
    pub fn may_read_claims(&self) -> bool {
        !self.unsettled.is_empty()
            || !self.doubts.is_empty()
            || !self.facts.is_understood()
            || self.catalog.functions.values().any(|function| function.name == "current_setting")
    }

    /// Whether planning may fold a function that is called IMMUTABLE and is not.
    pub fn would_freeze(&self) -> bool {
        let own = || {
            self.catalog.functions.iter().filter(|&(&oid, it)| oid >= FIRST_USER_OID && !it.source.is_empty())
        };
        let is_constant = !self.may_read_claims()
            && own().all(|(_, it)| it.volatility == 'i')
            && self
                .visited
                .iter()
                .all(|(oid, via)| via.function.is_none() || !self.catalog.tables.contains_key(oid));
        own().any(|(_, it)| it.volatility == 'i') && !is_constant
    }
}

fn why_unwatchable(member: &Member) -> Option<String> {
    let what = match member.kind {
        'm' => "a materialized view",
        'f' => "a foreign table",
        'S' => "a sequence",
        'v' => return None,
        _ if member.oid < FIRST_USER_OID => "a system catalog",
        'r' | 'p' => return None,
        _ => "a kind of relation that this release does not know",
    };
    Some(format!("{} is {what}", member.name))
}
