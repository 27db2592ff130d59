//! Walks a query tree, and notes each occurrence of a table with the columns that are used of it.
//! A subquery's column counts only if something uses it, so a wide view costs nothing.

use std::collections::{BTreeSet, HashMap, HashSet};

use tokio_postgres::types::Oid;

use super::catalog::Catalog;
use super::graph::Occurrence;
use super::tree::{Node, entry};

/// A statement with more subqueries and calls than this depends on whole tables.
const MOST_LEVELS: usize = 2000;
const MOST_OCCURRENCES: usize = 400;
const DEEPEST_CALL: usize = 8;
const EXISTS: &str = "0";
const UNION: &str = "1";

/// One query, in one place. A function's body has a level for each call.
pub struct Level<'a> {
    pub query: &'a Node,
    pub context: Context<'a>,
    /// What it is called in an explanation.
    pub name: String,
    /// Whether it is a CTE that several places read.
    pub is_shared: bool,
    parent: Option<usize>,
    items: HashMap<usize, Item>,
    used_outputs: BTreeSet<usize>,
}

/// What a level has from those around it.
#[derive(Clone, Default)]
pub struct Context<'a> {
    /// The level and the call that give the function's arguments, if they are known.
    pub call: Option<(usize, &'a Node)>,
    pub functions: Vec<Oid>,
    /// Whether the role or a setting may differ from the request's.
    pub has_other_settings: bool,
    pub has_other_claims: bool,
    is_definer: bool,
    in_policy_of: Vec<usize>,
}

/// What an entry of a range table turned out to be.
#[derive(Clone, Copy)]
pub enum Item {
    Table(usize),
    /// A level whose outputs are its columns.
    Query(usize),
    Other,
}

pub struct Walk<'a> {
    pub catalog: &'a Catalog,
    /// The names of the statement's parameters.
    pub parameters: &'a [String],
    pub is_recorded: bool,
    pub levels: Vec<Level<'a>>,
    pub occurrences: Vec<Occurrence>,
    /// How many conditions have been bound.
    pub conditions: usize,
    /// The level of a subquery, CTE or call, by the level and the node that it stands at.
    nested: HashMap<(usize, *const Node), Option<usize>>,
    /// The functions that have a level which stands for any call.
    called_anyhow: HashSet<Oid>,
}

/// `None` if the tree is too large, or not as expected. It `is_recorded` if another program ran it.
pub fn occurrences(
    query: &Node,
    catalog: &Catalog,
    parameters: &[String],
    is_recorded: bool,
) -> Option<Vec<Occurrence>> {
    let (levels, occurrences, nested, called_anyhow) = Default::default();
    let mut walk =
        Walk { catalog, parameters, is_recorded, levels, occurrences, conditions: 0, nested, called_anyhow };
    let context =
        Context { has_other_settings: is_recorded, has_other_claims: is_recorded, ..Context::default() };
    let top = walk.add_level(query, None, context, "the statement".into());
    walk.enter(top)?;
    walk.use_outputs(top)?;
    Some(walk.occurrences).filter(|found| found.len() <= MOST_OCCURRENCES)
}

/// The levels up, the range table index and the column of a VAR.
pub fn variable(node: &Node) -> Option<(usize, usize, i16)> {
    Some((
        node.number("varlevelsup").filter(|_| node.kind == "VAR")?,
        node.number("varno")?,
        node.number("varattno")?,
    ))
}

/// The range table indexes under a join or a set operation.
pub fn indexes(tree: &Node) -> Vec<usize> {
    let under = ["fromlist", "larg", "rarg"].iter().flat_map(|field| tree.list(field)).flat_map(indexes);
    tree.number("rtindex").into_iter().chain(under).collect()
}

impl<'a> Walk<'a> {
    fn add_level(
        &mut self,
        query: &'a Node,
        parent: Option<usize>,
        context: Context<'a>,
        name: String,
    ) -> usize {
        let (items, used_outputs) = Default::default();
        self.levels.push(Level { query, context, name, is_shared: false, parent, items, used_outputs });
        self.levels.len() - 1
    }

    pub fn above(&self, level: usize, levels_up: usize) -> Option<usize> {
        (0..levels_up).try_fold(level, |level, _| self.levels[level].parent)
    }

    pub fn entry(&self, level: usize, index: usize) -> Option<&'a Node> {
        self.levels[level].query.nth("rtable", index)
    }

    /// What a join's or a grouping's column stands for.
    pub fn alias(&self, level: usize, index: usize, column: i16) -> Option<&'a Node> {
        let (entry, place) = (self.entry(level, index)?, column.try_into().ok()?);
        entry.nth("joinaliasvars", place).or_else(|| entry.nth("groupexprs", place))
    }

    /// Notes all that decides which rows the level gives.
    fn enter(&mut self, level: usize) -> Option<()> {
        let (query, first) =
            (self.levels.get(level).filter(|_| level < MOST_LEVELS)?.query, self.occurrences.len());
        for index in
            ["jointree", "setOperations"].iter().flat_map(|field| query.list(field)).flat_map(indexes)
        {
            self.item(level, index)?;
        }
        let read_here = first..self.occurrences.len();
        for (field, value) in query.fields() {
            if !["rtable", "targetList", "cteList"].contains(&field) {
                value.nodes().into_iter().try_for_each(|node| self.use_expression(level, node))?;
            }
        }
        let drops_duplicates = |node: &Node| {
            node.kind == "SETOPERATIONSTMT" && !(node.is("op", UNION) && node.is("all", "true"))
        };
        let uses_all = query.is("hasTargetSRFs", "true")
            || query.child("setOperations").is_some_and(|tree| tree.descendants().any(drops_duplicates));
        for (place, target) in (1..).zip(query.list("targetList")) {
            if uses_all || !target.is("ressortgroupref", "0") {
                self.use_output(level, place)?;
            }
        }
        self.bind_join(level, query.child("jointree")?)?;
        if self.may_stop_early(level) {
            self.occurrences[read_here].iter_mut().for_each(|occurrence| occurrence.stops_early = true);
        }
        Some(())
    }

    /// For an item that has been walked.
    pub fn item_of(&self, level: usize, index: usize) -> Item {
        self.levels[level].items.get(&index).copied().unwrap_or(Item::Other)
    }

    pub fn item(&mut self, level: usize, index: usize) -> Option<Item> {
        if let Some(&item) = self.levels[level].items.get(&index) {
            return Some(item);
        }
        let entry = self.entry(level, index)?;
        let item = match entry.number("rtekind")? {
            entry::RELATION => return self.table(level, index, entry),
            entry::SUBQUERY => {
                Item::Query(self.subquery(level, entry.child("subquery")?, self.view_name(entry))?)
            }
            entry::CTE if entry.is("self_reference", "true") => Item::Other,
            entry::CTE => {
                self.cte(self.above(level, entry.number("ctelevelsup")?)?, entry.word("ctename")?)?
            }
            entry::JOIN | entry::GROUP => Item::Other,
            entry::FUNCTION if let Some(body) = self.function_as_table(level, entry) => Item::Query(body),
            _ => self.use_expression(level, entry).map(|()| Item::Other)?,
        };
        self.levels[level].items.insert(index, item);
        Some(item)
    }

    fn table(&mut self, level: usize, index: usize, entry: &'a Node) -> Option<Item> {
        let (Level { query, context, .. }, table) = (&self.levels[level], entry.number("relid")?);
        if !self.catalog.tables.get(&table)?.is_watchable() {
            return Some(Item::Other);
        }
        let rights =
            entry.number("perminfoindex").and_then(|place| query.nth("rteperminfos", place)).unwrap_or(entry);
        let (is_current_role, is_definer) = (rights.is("checkAsUser", "0"), context.is_definer);
        let (occurrence, in_policy_of) = (self.occurrences.len(), context.in_policy_of.clone());
        self.occurrences.push(Occurrence {
            is_read_as_caller: is_current_role && !is_definer,
            in_policy_of,
            ..Occurrence::new(table)
        });
        self.levels[level].items.insert(index, Item::Table(occurrence));
        self.use_expression_in(level, entry, "tablesample")?;
        if !is_current_role || !is_definer {
            self.levels[level].context.in_policy_of.push(occurrence);
            self.use_expression_in(level, entry, "securityQuals")?;
            entry.list("securityQuals").into_iter().for_each(|policy| self.bind_all(level, policy));
            self.levels[level].context.in_policy_of.pop();
        } else if !self.catalog.tables[&table].policies.is_empty() {
            // The tree has the caller's policies. The owner's may read any column.
            self.occurrences[occurrence].columns.insert(0);
        }
        Some(Item::Table(occurrence))
    }

    fn view_name(&self, entry: &Node) -> Option<String> {
        Some(format!("the view {}", self.catalog.tables.get(&entry.view()?)?.name))
    }

    pub fn subquery(&mut self, level: usize, query: &'a Node, name: Option<String>) -> Option<usize> {
        if let Some(&known) = self.nested.get(&(level, query)) {
            return known;
        }
        let Level { context, name: around, .. } = &self.levels[level];
        let name = name.unwrap_or_else(|| if level == 0 { "a subquery".into() } else { around.clone() });
        let inner = self.add_level(query, Some(level), context.clone(), name);
        self.nested.insert((level, query), Some(inner));
        self.enter(inner).map(|()| inner)
    }

    fn cte(&mut self, level: usize, name: &str) -> Option<Item> {
        let cte = self.levels[level].query.list("cteList").into_iter().find(|cte| cte.is("ctename", name))?;
        let inner = self.subquery(
            level,
            cte.child("ctequery")?,
            Some(format!("the CTE {}", name.replace('\\', ""))),
        )?;
        self.levels[inner].is_shared = !cte.is("cterefcount", "1") || cte.is("cterecursive", "true");
        if cte.is("cterecursive", "true") {
            self.use_outputs(inner)?;
        }
        Some(Item::Query(inner))
    }

    /// The level of a call's body, if it is followed and its arguments are known.
    pub fn body(&mut self, level: usize, call: &'a Node) -> Option<Option<usize>> {
        let oid = call.number::<Oid>("funcid").filter(|_| call.kind == "FUNCEXPR");
        let Some((oid, body)) = oid.and_then(|oid| Some((oid, &**self.catalog.bodies.get(&oid)?))) else {
            return Some(None);
        };
        if let Some(&known) = self.nested.get(&(level, call)) {
            return Some(known);
        }
        let (function, mut context) = (self.catalog.functions.get(&oid)?, self.levels[level].context.clone());
        let is_too_deep = context.functions.contains(&oid) || context.functions.len() >= DEEPEST_CALL;
        if is_too_deep && !self.called_anyhow.insert(oid) {
            return Some(None);
        }
        // The collation of its arguments becomes that of its parameters.
        let has_plain_arguments =
            !call.number("inputcollid").is_some_and(|it| self.catalog.loose_collations.contains(&it));
        context.call = Some((level, call)).filter(|_| has_plain_arguments && !is_too_deep);
        context.functions.push(oid);
        context.is_definer |= function.definer.is_some();
        context.has_other_settings |= function.definer.is_some() || function.has_settings;
        context.has_other_claims |= function.sets_claims;
        let inner = self.add_level(body, None, context, format!("{}()", function.name));
        self.nested.insert((level, call), Some(inner).filter(|_| !is_too_deep));
        self.enter(inner)?;
        if is_too_deep { self.use_outputs(inner).map(|()| None) } else { Some(Some(inner)) }
    }

    /// The body of a function in FROM, if the function's rows and columns are just those of its body.
    fn function_as_table(&mut self, level: usize, entry: &'a Node) -> Option<usize> {
        let ([function], true) = (&entry.list("functions")[..], entry.is("funcordinality", "false")) else {
            return None;
        };
        let call = function.child("funcexpr").filter(|call| call.is("funcretset", "true"))?;
        let columns = self.catalog.bodies.get(&call.number("funcid")?)?.list("targetList").len();
        function.number("funccolcount").filter(|&count: &usize| count == columns)?;
        self.use_expression_in(level, call, "args")?;
        self.body(level, call)?
    }

    fn use_expression_in(&mut self, level: usize, node: &'a Node, field: &str) -> Option<()> {
        node.list(field).into_iter().try_for_each(|child| self.use_expression(level, child))
    }

    fn use_expression(&mut self, level: usize, node: &'a Node) -> Option<()> {
        if node.kind == "VAR" {
            let (levels_up, index, column) = variable(node)?;
            return self.use_column(self.above(level, levels_up)?, index, column);
        } else if node.kind == "SUBLINK" {
            let inner = self.subquery(level, node.child("subselect")?, None)?;
            self.use_expression_in(level, node, "testexpr")?;
            return if node.is("subLinkType", EXISTS) { Some(()) } else { self.use_outputs(inner) };
        } else if let Some(body) = self.body(level, node)? {
            self.use_outputs(body)?;
        }
        node.fields()
            .flat_map(|(_, value)| value.nodes())
            .try_for_each(|child| self.use_expression(level, child))
    }

    fn use_column(&mut self, level: usize, index: usize, column: i16) -> Option<()> {
        match self.item(level, index)? {
            Item::Table(occurrence) => drop(self.occurrences[occurrence].columns.insert(column)),
            Item::Query(inner) if column > 0 => self.use_output(inner, column.try_into().ok()?)?,
            Item::Query(inner) => self.use_outputs(inner)?,
            Item::Other if column == 0 => {
                self.use_expression_in(level, self.entry(level, index)?, "joinaliasvars")?
            }
            Item::Other => self
                .alias(level, index, column)
                .into_iter()
                .try_for_each(|it| self.use_expression(level, it))?,
        }
        Some(())
    }

    fn use_outputs(&mut self, level: usize) -> Option<()> {
        (1..=self.levels[level].query.list("targetList").len())
            .try_for_each(|place| self.use_output(level, place))
    }

    fn use_output(&mut self, level: usize, place: usize) -> Option<()> {
        let query = self.levels[level].query;
        match query.child("setOperations") {
            _ if !self.levels[level].used_outputs.insert(place) => Some(()),
            Some(tree) => {
                indexes(tree).into_iter().try_for_each(|arm| self.use_column(level, arm, place as i16))
            }
            None => self.use_expression(level, query.nth("targetList", place)?.child("expr")?),
        }
    }
}
