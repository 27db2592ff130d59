//! Whenever Postgres's answer changes, the entry must have been invalidated. Statements and writes are
//! random, and everything between them is real: the inspection, the triggers, the feed and the marks.
//!
//! `DIFFERENTIAL_WRITES` and `DIFFERENTIAL_SEED` choose a longer or another run.

mod generate;

use std::sync::Arc;

use actix::System;
use actix_web::http::Method;
use bytes::Bytes;
use futures_util::future::join_all;

use self::generate::{Generator, TABLES};
use crate::body::Encoding;
use crate::cache::Load;
use crate::changes::Dependency;
use crate::clock::Moment;
use crate::compare::{Difference, Leeway, compare};
use crate::dependencies::Rule;
use crate::endpoint::{Definition, Endpoint, Input, Policy, needed_triggers};
use crate::engine::Engine;
use crate::eventually;
use crate::inspect::Declaration;
use crate::install::Installation;
use crate::local::Postgres;
use crate::postgres::{Connector, Session, Text};
use crate::settings::Settings;

struct Stage {
    engine: Engine,
    owner: Session,
}

#[derive(Debug, Default)]
struct Tally {
    statements: usize,
    writes: usize,
    /// Checks of an entry after a write: it was kept, it was rightly dropped, or it was dropped in vain.
    kept: usize,
    changed: usize,
    dropped_in_vain: usize,
    ended_epochs: usize,
    missed: Vec<String>,
}

struct Cached {
    json: Bytes,
    dependencies: Arc<[Dependency]>,
    stamp: i64,
}

fn on_stage(story: impl AsyncFnOnce(Stage)) {
    let folder = tempfile::tempdir().unwrap();
    let server = Postgres::start(folder.path(), &["fsync=off", "jit=off"]).unwrap();
    System::new().block_on(async {
        let mut settings =
            Settings::new(format!("postgres://app:secret@127.0.0.1:{}/postgres", server.port()));
        settings.query_timeout_ms = 600_000;
        let engine = Engine::start(settings, false).await.unwrap();
        let owner = Connector::new("", Some(&server.url())).unwrap().session(None).await.unwrap();
        owner.batch_execute(include_str!("schema.sql")).await.unwrap();
        Installation::new(Some("app"), false).run(&owner).await.unwrap();
        eventually(|| engine.feed.epoch().is_some_and(|epoch| epoch.id.is_some())).await;
        story(Stage { engine, owner }).await;
    });
}

impl Stage {
    /// With triggers that log no more than they need.
    async fn endpoints(&self, generator: &mut Generator, count: usize) -> Vec<Endpoint> {
        let planner = &self.engine.planner;
        let declare = |_| {
            let declaration = Declaration {
                sql: Some(generator.statement()),
                parameters: (1..=5).map(|number| format!("p{number}")).collect(),
                wants_cache: true,
                ignored_rule: generator.focus,
                ..Declaration::default()
            };
            planner.declare(Definition {
                method: Method::GET,
                pattern: "random".into(),
                policy: Policy::default(),
                declaration,
            })
        };
        let mut endpoints: Vec<Endpoint> = (0..count).map(declare).collect();
        planner.adopt(&endpoints).await.unwrap();
        endpoints.retain(|endpoint| endpoint.plan().is_some());
        let mut installation = Installation::new(Some("app"), true);
        for endpoint in &endpoints {
            installation.extend(needed_triggers(
                endpoint.definition(),
                &endpoint.plan().as_ref().unwrap().inspection,
            ));
        }
        installation.run(&self.owner).await.unwrap();
        self.see_writes().await;
        eventually(|| planner.is_up_to_date()).await;
        endpoints
    }

    async fn see_writes(&self) {
        let now = Moment::now();
        while !self.engine.feed.catch_up(now, Moment::now()).await {}
    }

    async fn load(&self, endpoint: &Endpoint, values: &[Text]) -> Cached {
        let (plan, sql) = (endpoint.plan().clone().unwrap(), endpoint.definition().declaration.sql.as_ref());
        assert!(plan.caching.is_cached(), "{sql:?}: {}", plan.caching);
        let stamp = self.engine.feed.epoch().unwrap().position();
        let load =
            Load { asked: Moment::now(), encoding: Encoding::Identity, is_audit: true, starting: &|| () };
        let loaded = endpoint
            .statement_source(&Input::new(&Default::default(), load.asked, &plan, None, values))
            .load(load)
            .await
            .unwrap_or_else(|error| panic!("{sql:?}: {error:?}"));
        Cached { json: loaded.body.unwrap().plain(), dependencies: loaded.basis.dependencies, stamp }
    }

    /// Checks one entry of each endpoint after each write. Their values change now and then.
    async fn check(
        &self,
        endpoints: &[Endpoint],
        generator: &mut Generator,
        writes: usize,
        tally: &mut Tally,
    ) {
        let epoch = self.engine.feed.epoch().unwrap();
        // Mostly those that are named. The others may be read through a view, a policy or a function.
        let words =
            endpoints.iter().flat_map(|it| it.definition().declaration.sql.as_ref().unwrap().split(' '));
        let words = words.flat_map(|word| [word, if word == "guarded" { "members" } else { "" }]);
        let tables: Vec<&str> = words.filter(|word| TABLES.contains(word)).chain(TABLES).collect();
        let (mut values, mut entries) = (Vec::new(), Vec::new());
        for step in 0..writes {
            if step % 25 == 0 {
                values = endpoints.iter().map(|_| generator.values().map(Text)).collect();
                entries =
                    join_all(endpoints.iter().zip(&values).map(|(it, values)| self.load(it, values))).await;
            }
            let write = generator.write(&tables);
            // A write may break the primary key.
            let _ = self.owner.batch_execute(&write).await;
            self.see_writes().await;
            let current =
                join_all(endpoints.iter().zip(&values).map(|(it, values)| self.load(it, values))).await;
            for (index, (entry, now)) in entries.iter_mut().zip(current).enumerate() {
                let is_same =
                    compare([Some(&entry.json), Some(&now.json)], &Leeway::default()) == Difference::None;
                // As in the cache, an epoch's end drops every entry.
                let is_kept = epoch.unchanged_until(&entry.dependencies, entry.stamp).is_ok()
                    && epoch.ended_at().is_none();
                match (is_kept, is_same) {
                    (true, true) => {
                        tally.kept += 1;
                        continue;
                    }
                    (false, true) => tally.dropped_in_vain += 1,
                    (false, false) => tally.changed += 1,
                    (true, false) => {
                        let sql = endpoints[index].definition().declaration.sql.as_ref().unwrap();
                        let plan = endpoints[index].plan().clone().unwrap();
                        tally.missed.push(format!(
                            "{sql}\nwith {:?}\nafter {write}\nwas {:?} on {:?}\nis {:?} on {:?}\n{}",
                            values[index],
                            entry.json,
                            entry.dependencies,
                            now.json,
                            now.dependencies,
                            plan.caching
                        ));
                    }
                }
                *entry = now;
            }
        }
        tally.ended_epochs += usize::from(epoch.ended_at().is_some());
        tally.statements += endpoints.len();
        tally.writes += writes;
    }
}

#[test]
fn no_change_to_an_answer_is_missed() {
    let number =
        |name: &str, default: usize| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    on_stage(async |stage| {
        let (mut generator, mut tally) =
            (Generator::new(number("DIFFERENTIAL_SEED", 1) as u64, None), Tally::default());
        while tally.writes < number("DIFFERENTIAL_WRITES", 4000) && tally.missed.is_empty() {
            // Few statements at a time leave columns that the triggers skip.
            let count = generator.rng.usize(2..24);
            for some in stage.endpoints(&mut generator, count).await.chunks(3) {
                stage.check(some, &mut generator, 100, &mut tally).await;
            }
            stage.owner.batch_execute("select larder.prune('2s')").await.unwrap();
            stage
                .owner
                .batch_execute("vacuum a, b, p, guarded, members, larder.larder_changes")
                .await
                .unwrap();
        }
        println!("{tally:?}");
        assert!(tally.missed.is_empty(), "{}", tally.missed[0]);
        assert!(tally.changed > tally.writes / 40 && tally.kept > tally.dropped_in_vain * 2);
    });
}

/// The other rules are about cost, or are stricter than they have to be.
#[test]
fn a_change_is_missed_when_any_one_rule_is_removed() {
    use Rule::*;
    on_stage(async |stage| {
        for rule in [
            Limit, DistinctOn, Window, GroupBy, SharedCte, OuterJoin, FullJoin, Negation, Or, OuterRow,
            Types, Collation, HiddenRows, Policy,
        ] {
            let (mut generator, mut tally) = (Generator::new(1, Some(rule)), Tally::default());
            while tally.missed.is_empty() {
                assert!(tally.writes < 5000, "nothing needs {rule:?}");
                let endpoints = stage.endpoints(&mut generator, 16).await;
                stage.check(&endpoints, &mut generator, 100, &mut tally).await;
            }
            println!("{rule:?}: {} missed in {} writes", tally.missed.len(), tally.writes);
        }
    });
}
