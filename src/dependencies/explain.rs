//! Says in the user's terms which rows of an occurrence matter, and what would narrow them.

use std::collections::BTreeSet;

use super::choose::{Choice, Choices};
use super::graph::{Obstacle, Rule, Source};

/// The rows, and any advice.
pub fn rows(choices: &Choices<'_>, index: usize) -> (String, Option<String>) {
    if let Some(choice) = &choices.chosen[index] {
        return (bound(choices, index, choice), None);
    }
    let occurrence = &choices.occurrences[index];
    let obstacle = occurrence
        .bindings
        .iter()
        .filter_map(|it| choices.try_binding(index, it)?.err())
        .min_by_key(|it| it.0 == Rule::OuterRow);
    let joined =
        occurrence.bindings.iter().filter(|it| it.obstacles.is_empty()).flat_map(|it| &it.arms).find_map(
            |arm| match arm.source {
                Source::Column(other, _) => Some(&choices.table(other).name),
                _ => None,
            },
        );
    let (reason, advice) = match (obstacle, &occurrence.reader, joined) {
        (Some(obstacle), ..) => of_obstacle(&obstacle),
        (_, Some(reader), _) => (
            format!("because {reader} reads it"),
            "use a function in SQL with one statement, or add `@watch`".into(),
        ),
        (.., Some(other)) => (
            format!("because it is joined to any row of {other}"),
            "compare a column of either with a parameter, by `=`".into(),
        ),
        _ => (
            "because no column of it must equal a value".into(),
            "compare one with a parameter, by `=` or `= any`".into(),
        ),
    };
    (format!("any row, {reason}"), Some(advice))
}

fn bound(choices: &Choices<'_>, index: usize, choice: &Choice) -> String {
    let (mut tests, mut chains) = (Vec::new(), BTreeSet::new());
    for arm in &choice.arms {
        let column = &choices.column(index, arm.column).name;
        match &arm.source {
            Source::One(value) => tests.push(format!("{column} = {}", value.shown)),
            Source::Many(value) => tests.push(format!("{column} = any({})", value.shown)),
            Source::Column(other, number) => {
                chains.insert(format!(
                    "{}.{}",
                    choices.table(*other).name,
                    choices.column(*other, *number).name
                ));
            }
        }
    }
    let parts = [
        ("rows where", tests),
        ("rows reached through", Vec::from_iter(chains)),
        ("any row if", choice.unless.iter().map(|it| it.shown.clone()).collect()),
    ];
    let parts = parts
        .into_iter()
        .filter(|(_, items)| !items.is_empty())
        .map(|(lead, items)| format!("{lead} {}", items.join(" or ")));
    parts.collect::<Vec<_>>().join(", or ")
}

fn of_obstacle(Obstacle(rule, name): &Obstacle) -> (String, String) {
    let inside =
        |what: &str| (format!("because of {what} in {name}"), format!("put the condition inside {name}"));
    let (reason, advice) = match rule {
        Rule::Limit => return inside("LIMIT"),
        Rule::DistinctOn => return inside("DISTINCT ON"),
        Rule::Window => return inside("a window"),
        Rule::SetFunction => return inside("a set-returning function"),
        Rule::GroupingSets => return inside("grouping sets"),
        Rule::GroupBy => return inside("an aggregate"),
        Rule::SharedCte => ("because {} is recursive or used twice", "put the condition inside {}"),
        Rule::OuterJoin | Rule::FullJoin => (
            "because an outer join keeps its rows",
            "compare a column of it with a value in WHERE, or make the join an inner one",
        ),
        Rule::Negation => {
            ("because of NOT", "add a condition that must be true; for NOT IN, write NOT EXISTS")
        }
        Rule::Or => ("because only some arms of an OR narrow it", "write a UNION, with a part for each arm"),
        Rule::OuterRow => {
            ("because only a subquery compares it with a value", "repeat that condition outside")
        }
        Rule::Types => (
            "because {} is compared as another type, or as one with no hash",
            "compare {} with a value of its own type",
        ),
        Rule::Collation => (
            "because {} is compared under a nondeterministic collation",
            "compare a column with another collation",
        ),
        Rule::Rights => {
            ("because this role may not read {} itself", "grant it select on the joined columns of {}")
        }
        Rule::HiddenRows => (
            "because {} is read past this role's row security",
            "compare one of its own columns with a value",
        ),
        Rule::Policy => {
            ("because the policy of {} reads it", "compare one of its columns with the caller, in the policy")
        }
        Rule::NoIndex => ("because following the join would scan a table", "create index on {}"),
    };
    (reason.replace("{}", name), advice.replace("{}", name))
}
