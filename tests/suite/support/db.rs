use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

/// Another application's connection to the database.
pub struct Db {
    client: Client,
    runtime: Runtime,
}

impl Db {
    pub fn try_connect(url: &str) -> Result<Self, tokio_postgres::Error> {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let (client, connection) = runtime.block_on(tokio_postgres::connect(url, NoTls))?;
        runtime.spawn(connection);
        Ok(Self { client, runtime })
    }

    pub fn connect(url: &str) -> Self {
        Self::try_connect(url).unwrap()
    }

    /// The first column of the last row, or nothing.
    pub fn try_run(&self, sql: &str) -> Result<String, tokio_postgres::Error> {
        let run =
            async { tokio::time::timeout(Duration::from_secs(60), self.client.simple_query(sql)).await };
        let first_column = |message: &SimpleQueryMessage| match message {
            SimpleQueryMessage::Row(row) => row.try_get(0).ok().flatten().map(str::to_owned),
            _ => None,
        };
        Ok(self.runtime.block_on(run).expect(sql)?.iter().rev().find_map(first_column).unwrap_or_default())
    }

    #[track_caller]
    pub fn run(&self, sql: &str) -> String {
        self.try_run(sql).unwrap_or_else(|error| panic!("{sql}: {error:?}"))
    }

    #[track_caller]
    pub fn number(&self, sql: &str) -> i64 {
        self.run(sql).parse().unwrap()
    }

    /// What a route with this query should answer.
    #[track_caller]
    pub fn rows(&self, query: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(&format!("select coalesce(json_agg(q.*), '[]') from ({query}) q")))
            .unwrap()
    }
}
