//! Random statements and writes for `schema.sql`. A statement's answer is the same in any order of rows.

use fastrand::Rng;

use crate::dependencies::Rule;

const COLUMNS: [&str; 8] = ["id", "x", "y", "v", "t", "n", "d", "c"];
const NUMBERS: [&str; 4] = ["id", "x", "y", "v"];
pub const TABLES: [&str; 5] = ["a", "b", "p", "guarded", "members"];
/// Every statement takes these.
const PARAMETERS: &str = "$1::int, $2::bigint, $3::text, $4::int[], $5::int";

pub struct Generator {
    pub rng: Rng,
    /// The rule whose construct should come up often.
    pub focus: Option<Rule>,
    aliases: usize,
}

impl Generator {
    pub fn new(seed: u64, focus: Option<Rule>) -> Self {
        Self { rng: Rng::with_seed(seed), focus, aliases: 0 }
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())]
    }

    /// A number below `count`, and often the one that `cases` gives for the focus.
    fn case(&mut self, count: u8, cases: &[(Rule, u8)]) -> u8 {
        let focused: Vec<u8> = cases.iter().filter(|it| Some(it.0) == self.focus).map(|it| it.1).collect();
        if !focused.is_empty() && self.rng.bool() { self.pick(&focused) } else { self.rng.u8(..count) }
    }

    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("r{}", self.aliases)
    }

    fn number(&mut self, aliases: &[String]) -> String {
        format!("{}.{}", aliases[self.rng.usize(..aliases.len())], self.pick(&NUMBERS))
    }

    fn value(&mut self) -> &'static str {
        self.pick(&["$1", "$1", "$2", "$2", "1", "($1 + 1)", "chosen()", "(select $2)"])
    }

    pub fn values(&mut self) -> [Option<String>; 5] {
        let mut number = || self.rng.u8(..3);
        let array = format!("{{{},{}}}", number(), number());
        let optional = Some(number().to_string()).filter(|_| number() > 0);
        [
            Some(number().to_string()),
            Some(number().to_string()),
            Some(["a", "b", "A"][number() as usize].into()),
            Some(array),
            optional,
        ]
    }

    pub fn statement(&mut self) -> String {
        let depth = if self.focus.is_some() { 1 } else { self.rng.u8(1..3) };
        let (from, aliases) = self.from(depth, &[]);
        let outputs: Vec<String> =
            (0..self.rng.u8(1..4)).map(|place| format!("{} as o{place}", self.output(&aliases))).collect();
        let outputs = if self.rng.u8(..8) == 0 { "count(*)".into() } else { outputs.join(", ") };
        format!("with given as (select {PARAMETERS}) select {outputs} from {from}")
    }

    fn output(&mut self, aliases: &[String]) -> String {
        let alias = &aliases[self.rng.usize(..aliases.len())];
        match self.case(14, &[(Rule::Window, 4), (Rule::OuterRow, 0)]) {
            0 => format!("(select sum({}) from {})", self.pick(&NUMBERS), self.single(0, aliases).0),
            1 => format!("total({alias}.x)"),
            2 => format!("{alias}.{}", self.pick(&COLUMNS[..7])),
            3 if self.rng.u8(..4) == 0 => format!("counted({alias}.y)"),
            4 => format!("{alias}.v"),
            _ => self.number(aliases),
        }
    }

    /// One FROM item and a WHERE, and the item's alias.
    fn single(&mut self, depth: u8, outer: &[String]) -> (String, [String; 1]) {
        let (relation, own) = (self.relation(depth), [self.alias()]);
        (format!("{relation} {} where {}", own[0], self.condition(depth, &own, outer)), own)
    }

    /// Some joined items and a WHERE, and their aliases.
    fn from(&mut self, depth: u8, outer: &[String]) -> (String, Vec<String>) {
        let mut aliases = vec![self.alias()];
        let mut from = format!("{} {}", self.relation(depth), aliases[0]);
        for _ in 0..self.case(3, &[(Rule::OuterJoin, 1), (Rule::FullJoin, 1), (Rule::HiddenRows, 1)]) {
            let own = [self.alias()];
            let kind = self.case(7, &[(Rule::OuterJoin, 0), (Rule::OuterJoin, 1), (Rule::FullJoin, 2)]);
            let relation = match self.rng.u8(..6) {
                0 if kind == 0 || kind > 2 => format!("lateral ({})", self.subquery(0, &aliases)),
                1 if kind == 0 || kind > 2 => {
                    format!("{}({})", self.pick(&["rows_of", "as_owner"]), self.number(&aliases))
                }
                _ => self.relation(depth.saturating_sub(1)),
            };
            let mut on = format!("{} = {}", self.number(&aliases), self.number(&own));
            aliases.extend(own.clone());
            if self.rng.u8(..3) == 0 {
                on = format!("{on} and {} = {}", self.number(&aliases), self.value());
            }
            from = format!(
                "{from} {} join {relation} {} on {on}",
                ["left", "right", "full"].get(kind as usize).unwrap_or(&""),
                own[0]
            );
        }
        (format!("{from} where {}", self.condition(depth, &aliases, outer)), aliases)
    }

    fn relation(&mut self, depth: u8) -> String {
        let wants_a_subquery = [Rule::Limit, Rule::DistinctOn, Rule::Window, Rule::GroupBy, Rule::SharedCte]
            .map(|rule| (rule, 0));
        match self.case(12, &[&wants_a_subquery[..], &[(Rule::HiddenRows, 4), (Rule::Policy, 5)]].concat()) {
            0..4 if depth > 0 => format!("({})", self.subquery(depth - 1, &[])),
            4 => "all_guarded".into(),
            5 => "guarded".into(),
            6 => self.pick(&["joined", "latest", "p1", "rows_of($2)"]).into(),
            _ => self.pick(&TABLES[..3]).into(),
        }
    }

    /// It has [`COLUMNS`].
    fn subquery(&mut self, depth: u8, outer: &[String]) -> String {
        let (from, aliases) = match self.rng.u8(..3) {
            0 if outer.is_empty() => {
                let alias = self.alias();
                (format!("{} {alias}", self.relation(depth)), vec![alias])
            }
            1 if self.focus.is_none() => self.from(depth, outer),
            _ => Some(self.single(depth, outer)).map(|(from, own)| (from, own.to_vec())).unwrap(),
        };
        let columns = COLUMNS.map(|name| format!("{}.{name}", aliases[self.rng.usize(..aliases.len())]));
        let [id, x, y, v, t, n, d, c] = &columns;
        // Equal values of `n` and `c` can look different, so whatever chooses among equals leaves them out.
        let (all, rest) = (columns.join(", "), format!("{t}, null::numeric as n, {d}, null::text as c"));
        let (order, plain) =
            (format!("{v}, {id}, {x}, {y}, {t}, {d}"), format!("{id}, {x}, {y}, {v}, {rest}"));
        let cases = [
            (Rule::Limit, 0),
            (Rule::DistinctOn, 1),
            (Rule::Window, 2),
            (Rule::GroupBy, 3),
            (Rule::SharedCte, 4),
        ];
        let aggregates = format!(
            "max({id}) as id, {x}, min({y}) as y, sum({v})::int as v, max({t}) as t, 1 as n, max({d}) as d, null::text as c"
        );
        match self.case(14, &cases) {
            0 => {
                format!("select {plain} from {from} order by {order} {}", self.pick(&["limit 2", "offset 1"]))
            }
            1 => format!("select distinct on ({v}) {plain} from {from} order by {order}"),
            2 => format!(
                "select {id}, {x}, {y}, (count(*) over () + rank() over (order by {v}))::int as v, {rest} from {from}"
            ),
            3 => format!("select {aggregates} from {from} group by {x}"),
            4 => format!(
                "with s as (select {all} from {from}) select s.* from s where s.v <= (select count(*) % 4 from s)"
            ),
            5 => format!("with s as materialized (select {all} from {from}) table s"),
            6 => format!("select {aggregates} from {from} group by rollup ({x})"),
            7 => format!("select distinct {plain} from {from}"),
            8 => format!("select {id}, {x}, {y}, generate_series(1, {v}) as v, {rest} from {from}"),
            9 | 10 => {
                let (operation, other) = (
                    self.pick(&["union", "union all", "intersect", "except", "except all"]),
                    self.relation(0),
                );
                format!(
                    "select {plain} from {from} {operation} select id, x, y, v, t, null::numeric, d, null::text from {other}"
                )
            }
            11 => format!(
                "with recursive s (k, depth) as (select {id}::bigint, 0 from {from} union select b.x, depth + 1 from s join b on b.id = s.k where depth < 2) \
                 select a.id, k as x, y, v, t, n, d, c from s join a on a.id = s.k"
            ),
            _ => format!("select {id}, {x}, {y}, {v}, {t}, {n}, {d}, {c} from {from}"),
        }
    }

    fn condition(&mut self, depth: u8, own: &[String], outer: &[String]) -> String {
        let mut parts = vec![self.test(depth, own, outer)];
        if !outer.is_empty() && self.rng.u8(..4) > 0 {
            parts.push(format!("{} = {}", self.number(own), self.number(outer)));
        } else if self.rng.u8(..3) == 0 {
            parts.push(self.test(depth, own, outer));
        }
        parts.join(" and ")
    }

    fn test(&mut self, depth: u8, own: &[String], outer: &[String]) -> String {
        let (column, alias) = (self.number(own), &own[self.rng.usize(..own.len())]);
        let cases = [
            (Rule::Or, 0),
            (Rule::Negation, 1),
            (Rule::Negation, 3),
            (Rule::OuterRow, 4),
            (Rule::OuterRow, 5),
            (Rule::Types, 6),
            (Rule::Collation, 7),
            (Rule::OuterJoin, 8),
            (Rule::FullJoin, 8),
        ];
        match self.case(26, &cases) {
            0 => format!("({column} = {} or {})", self.value(), self.test(0, own, outer)),
            1 => format!("not ({})", self.test(depth, own, outer)),
            kind @ (2 | 3) if depth > 0 => {
                let (from, inner) = self.single(depth - 1, &[]);
                format!(
                    "{column} {} in (select {} from {from})",
                    if kind == 3 { "not" } else { "" },
                    self.number(&inner)
                )
            }
            4 if depth > 0 => {
                let (negation, output) = self.pick(&[("", ""), ("", ""), ("not", ""), ("", "count(*)")]);
                format!("{negation} exists (select {output} from {})", self.single(depth - 1, own).0)
            }
            5 if !outer.is_empty() => format!("{} = {}", self.number(outer), self.value()),
            6 => format!(
                "{alias}.{}",
                self.pick(&[
                    "n = $1",
                    "d = date '2027-01-01' + $1",
                    "d = (date '2027-01-01' + $1)::timestamp"
                ])
            ),
            7 => format!("{alias}.c = $3"),
            8 => self.pick(&["true", "$1 < 9"]).into(),
            9 => format!("{alias}.t = {}", self.pick(&["$3", "lower($3)", "'a'"])),
            10 => format!("{column} = any($4)"),
            11 => format!("{column} in ($1, 2)"),
            12 => format!("($5 is null or {column} = $5)"),
            13 => format!("{column} = coalesce($5, {column})"),
            14 => format!("({column} = $1 or {} = $2)", self.number(own)),
            15 => format!("{column} {}", self.pick(&["> $1", "is null", "<> 1", "is not distinct from $5"])),
            16 if depth > 0 => {
                format!("{column} = any(array(select x from {}))", self.single(depth - 1, &[]).0)
            }
            17 => format!("{column} = (select max(x) from b where id = $1)"),
            _ => format!("{column} = {}", self.value()),
        }
    }

    fn cell(&mut self, column: &str) -> String {
        let number = self.rng.u8(..3);
        match column {
            "id" => self.rng.u8(..5).to_string(),
            _ if self.rng.u8(..8) == 0 => "null".into(),
            "t" | "c" => format!("'{}'", ["a", "A", "b"][number as usize]),
            "n" => format!("{number}{}", self.pick(&["", ".0"])),
            "d" => format!("'2027-01-0{}'", number + 1),
            _ => number.to_string(),
        }
    }

    /// Tables stay at about six rows.
    pub fn write(&mut self, tables: &[&str]) -> String {
        let (table, id) = (self.pick(tables), self.cell("id"));
        match self.rng.u8(..12) {
            0..3 => {
                let cells = COLUMNS.map(|column| self.cell(column)).join(", ");
                format!(
                    "insert into {table} ({}) select {cells} where (select count(*) < 8 from {table})",
                    COLUMNS.join(", ")
                )
            }
            3 => format!("delete from {table} where id = {id}"),
            4 => format!("{}; {}", self.write(tables), self.write(tables)),
            kind => {
                let (column, other) = (self.pick(&COLUMNS), self.pick(&["w", "w", "id", "x", "y", "v"]));
                let other = if other == column { "w" } else { other };
                let filter = if kind == 5 { "x" } else { "id" };
                format!(
                    "update {table} set {column} = {}, {other} = {} where {filter} = {id}",
                    self.cell(column),
                    self.cell(other)
                )
            }
        }
    }
}
