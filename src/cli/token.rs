//! `larder token`.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::value::to_raw_value;

use crate::server::{Claims, TokenSettings, sign};

#[derive(Args)]
pub struct Options {
    /// The caller's id
    #[arg(long)]
    sub: String,

    /// Another claim. A value that is JSON, such as 5 or ["a","b"], keeps its type
    #[arg(long, value_name = "NAME=VALUE")]
    claim: Vec<String>,

    /// How long it is valid
    #[arg(long, value_name = "SECONDS", default_value_t = 86_400)]
    expires_in: u32,

    #[command(flatten)]
    settings: TokenSettings,
}

pub fn run(Options { sub, claim, expires_in, settings }: Options) -> Result<()> {
    let mut claims = Claims::from([("sub".to_owned(), to_raw_value(&sub)?)]);
    for pair in claim {
        let (name, value) =
            pair.split_once('=').with_context(|| format!("--claim {pair} is not NAME=VALUE"))?;
        claims.insert(name.to_owned(), serde_json::from_str(value).or_else(|_| to_raw_value(value))?);
    }
    println!("{}", sign(&settings, claims, Duration::from_secs(expires_in.into()))?);
    Ok(())
}
