//! The outlines of a query's columns, and of those of its FROM items.

use std::cell::Cell;
use std::collections::HashMap;

use tokio_postgres::types::{Oid, Type};

use super::{Form, Outline};
use crate::dependencies::catalog::Catalog;
use crate::dependencies::tree::{Node, Value, entry};
use crate::dependencies::{indexes, variable};

const SELECT: &str = "1";
const MERGE: &str = "5";
/// Past these the rest is unknown, so that neither recursion nor a huge tree holds up a start.
const MOST_STEPS: usize = 20_000;
const DEEPEST: usize = 24;

/// What all of one statement shares.
pub struct Known<'a> {
    pub catalog: &'a Catalog,
    /// The user's own.
    types: &'a HashMap<Oid, Type>,
    steps: Cell<usize>,
}

/// One query, inside those that its columns can refer to.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub known: &'a Known<'a>,
    pub query: &'a Node,
    around: Option<&'a Scope<'a>>,
    depth: usize,
}

/// One for each of the `columns` that Postgres says the statement has.
pub fn columns(
    queries: &[Node],
    columns: &[(String, Type)],
    catalog: &Catalog,
    types: &HashMap<Oid, Type>,
) -> Vec<(String, Outline)> {
    let known = &Known { catalog, types, steps: Cell::new(0) };
    let outline = |(place, (name, kind)): (usize, &(String, Type))| {
        let proved = match queries {
            [query] => Scope { known, query, around: None, depth: 0 }.output(place),
            _ => None,
        };
        let outline = proved.map_or_else(|| Outline::of(kind), |it| it.cast(kind));
        (name.clone(), if known.has_own_json(kind.oid()) { Outline::UNKNOWN } else { outline })
    };
    (1..).zip(columns).map(outline).collect()
}

impl Known<'_> {
    pub fn kind(&self, oid: Oid) -> Option<Type> {
        Type::from_oid(oid).or_else(|| self.types.get(&oid).cloned())
    }

    /// As hstore and PostGIS have, by a cast.
    pub fn has_own_json(&self, oid: Oid) -> bool {
        self.catalog.types.get(&oid).is_some_and(|it| !it.json_casts.is_empty())
    }

    pub fn take_step(&self) -> Option<()> {
        (self.steps.replace(self.steps.get() + 1) < MOST_STEPS).then_some(())
    }
}

impl<'a> Scope<'a> {
    pub fn inner(&'a self, query: &'a Node) -> Option<Self> {
        (self.depth < DEEPEST).then_some(Self { query, around: Some(self), depth: self.depth + 1, ..*self })
    }

    fn above(&'a self, levels: usize) -> Option<&'a Self> {
        (0..levels).try_fold(self, |scope, _| scope.around)
    }

    fn outputs(&self) -> Vec<&'a Node> {
        let list = if self.query.is("commandType", SELECT) { "targetList" } else { "returningList" };
        self.query.list(list).into_iter().filter(|it| it.is("resjunk", "false")).collect()
    }

    /// Of the column at this place, counted from 1.
    pub fn output(&self, place: usize) -> Option<Outline> {
        if let Some(operation) = self.query.child("setOperations") {
            let arms = indexes(operation).into_iter().map(|arm| self.column(arm, place));
            let all = arms.reduce(|a, b| Some(a?.or(b?)))??;
            let kind = operation.get("colTypes").items().get(place)?.number()?;
            return Some(all.cast(&self.known.kind(kind)?));
        }
        let expression = self.outputs().get(place.checked_sub(1)?)?.child("expr")?;
        // The shorter of two sets is padded with nulls.
        let sets = |node: &Node| node.descendants().filter(|it| it.is("funcretset", "true")).count();
        let is_padded =
            sets(expression) > 0 && self.query.list("targetList").into_iter().map(sets).sum::<usize>() > 1;
        Some(
            self.expression(expression).or_null_if(
                is_padded || self.query.has("groupingSets") || self.query.is("commandType", MERGE),
            ),
        )
    }

    /// All of its columns, with no names.
    pub fn row(&self) -> Option<Outline> {
        let fields = (1..=self.outputs().len()).map(|place| Some((String::new(), self.output(place)?)));
        Some(Outline::new(Form::Object(fields.collect::<Option<_>>()?), false))
    }

    /// Whether it gives one row whatever the tables hold.
    pub fn has_one_row(&self) -> bool {
        let query = self.query;
        let is_bare = query.child("jointree").is_some_and(|it| !it.has("fromlist") && !it.has("quals"));
        let can_drop_it =
            ["groupClause", "groupingSets", "havingQual", "limitCount", "limitOffset", "setOperations"];
        (is_bare || query.is("hasAggs", "true"))
            && query.is("hasTargetSRFs", "false")
            && !can_drop_it.iter().any(|field| query.has(field))
    }

    pub fn variable(&self, node: &Node) -> Option<Outline> {
        let (levels_up, index, number) = variable(node)?;
        let scope = self.above(levels_up)?;
        let outline = match usize::try_from(number).ok()? {
            0 => scope.whole_row(index)?,
            place => scope.column(index, place)?,
        };
        // OLD and NEW in RETURNING have no row after an insert or a delete.
        let may_be_missing = node.word("varreturningtype").is_some_and(|it| it != "0")
            || scope.query.has("groupingSets")
            || scope.query.child("jointree").is_some_and(|tree| is_on_an_outer_side(tree, index));
        Some(outline.or_null_if(may_be_missing))
    }

    fn whole_row(&self, index: usize) -> Option<Outline> {
        let entry = self.query.nth("rtable", index)?;
        let names = (1..).zip(names(entry.child("eref")?.get("colnames")));
        // A dropped column has no name.
        let fields = names.filter(|(_, name)| !name.is_empty());
        let fields =
            fields.map(|(place, name)| (name, self.column(index, place).unwrap_or(Outline::UNKNOWN)));
        Some(Outline::new(Form::Object(fields.collect()), false))
    }

    fn column(&self, index: usize, place: usize) -> Option<Outline> {
        self.known.take_step()?;
        let entry = self.query.nth("rtable", index)?;
        match entry.number("rtekind")? {
            entry::RELATION => {
                let column =
                    self.known.catalog.tables.get(&entry.number("relid")?)?.column(place.try_into().ok()?)?;
                Some(Outline::new(self.typed(column.kind).form, !column.is_never_null))
            }
            entry::SUBQUERY => self.inner(entry.child("subquery")?)?.output(place),
            entry::JOIN => Some(self.expression(entry.nth("joinaliasvars", place)?)),
            entry::GROUP => Some(self.expression(entry.nth("groupexprs", place)?)),
            entry::CTE if entry.is("self_reference", "false") => {
                let owner = self.above(entry.number("ctelevelsup")?)?;
                let list = owner.query.list("cteList");
                let cte = list.into_iter().find(|it| it.word("ctename") == entry.word("ctename"))?;
                Scope { depth: self.depth, ..*owner }.inner(cte.child("ctequery")?)?.output(place)
            }
            entry::FUNCTION if entry.is("funcordinality", "false") => {
                let [function] = entry.list("functions")[..] else { return None };
                let call = function.child("funcexpr")?;
                let is_a_row = function.number("funccolcount") != Some(1);
                match self.expression(call) {
                    Outline { form: Form::Object(fields), is_nullable } if is_a_row => {
                        Some(fields.into_iter().nth(place - 1)?.1.or_null_if(is_nullable))
                    }
                    _ => None,
                }
            }
            _ => None,
        }
    }
}

/// Whether an outer join can give nulls for the FROM item.
fn is_on_an_outer_side(join: &Node, index: usize) -> bool {
    let outer_sides: &[&str] = match join.word("jointype") {
        None | Some("0") => &[],
        Some("1") => &["rarg"],
        Some("3") => &["larg"],
        Some(_) => &["larg", "rarg"],
    };
    outer_sides.iter().flat_map(|side| join.list(side)).any(|side| indexes(side).contains(&index))
        || ["fromlist", "larg", "rarg"]
            .iter()
            .flat_map(|it| join.list(it))
            .any(|it| is_on_an_outer_side(it, index))
}

/// Each is printed in quotes, with a backslash before what would end a word.
pub fn names(list: &Value) -> impl Iterator<Item = String> {
    list.items().iter().map(|item| {
        let Value::Word(word) = item else { return String::new() };
        let mut characters = word.get(1..word.len() - 1).unwrap_or_default().chars();
        std::iter::from_fn(|| {
            characters.next().and_then(|it| if it == '\\' { characters.next() } else { Some(it) })
        })
        .collect()
    })
}
