//! Connection strings with libpq's meaning. No error repeats a value, which may be a password.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{Uid, User};
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};

use super::passfile;
use crate::url::{self, split_host};

/// The keywords that Larder acts on, and the variable that gives each a default.
const KEYWORDS: [(&str, &str); 16] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("dbname", "PGDATABASE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
];

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(PartialEq)]
pub struct Keywords(BTreeMap<String, String>);

impl Keywords {
    /// Reads a URL or a `keyword=value` list. `environment` looks up libpq's variables.
    pub fn parse(text: &str, environment: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut pairs = match text.split_once("://") {
            Some(("postgres" | "postgresql", rest)) => from_url(rest)?,
            Some((scheme, _)) if !scheme.contains('=') => bail!("it must start with postgres://"),
            _ => from_list(text)?,
        };
        pairs.retain(|_, value| !value.is_empty());
        if pairs.remove("ssl").is_some_and(|value| value == "true") {
            pairs.entry("sslmode".into()).or_insert("require".into());
        }
        for (key, value) in &pairs {
            // Other keywords tune libpq or belong to other clients. These would be unsafe to ignore.
            let known = KEYWORDS.iter().any(|(keyword, _)| keyword == key);
            let harmless = matches!(key.as_str(), "sslsni" | "sslcompression" | "ssl_min_protocol_version");
            let unsupported = key.starts_with("ssl") && !known && !harmless
                || matches!(key.as_str(), "service" | "require_auth" | "requirepeer")
                || key == "gssencmode" && value == "require";
            ensure!(!unsupported, "the parameter `{key}` is not supported");
        }
        for (keyword, variable) in KEYWORDS {
            if let Some(value) = environment(variable).filter(|value| !value.is_empty()) {
                pairs.entry(keyword.into()).or_insert(value);
            }
        }
        if let Some(home) = environment("HOME") {
            pairs.entry("passfile".into()).or_insert(format!("{home}/.pgpass"));
        }
        Ok(Self(pairs))
    }

    pub fn get(&self, keyword: &str) -> Option<&str> {
        self.0.get(keyword).map(String::as_str)
    }

    pub fn ssl_mode(&self) -> &str {
        let system_roots = self.get("sslrootcert") == Some("system");
        self.get("sslmode").unwrap_or(if system_roots { "verify-full" } else { "prefer" })
    }

    pub fn connect_timeout(&self) -> Result<Duration> {
        let seconds = self.get("connect_timeout").map(str::parse::<u32>).transpose();
        Ok(match seconds.ok().context("connect_timeout must be a number of seconds")? {
            None | Some(0) => DEFAULT_CONNECT_TIMEOUT,
            Some(seconds) => Duration::from_secs(seconds.into()),
        })
    }

    /// For each host, the ways to reach it, in the order that libpq tries them.
    pub fn hosts(&self) -> Result<Vec<Vec<Config>>> {
        let modes: &[SslMode] = match self.ssl_mode() {
            "disable" => &[SslMode::Disable],
            "allow" => &[SslMode::Disable, SslMode::Require],
            "prefer" => &[SslMode::Prefer, SslMode::Disable],
            "require" | "verify-ca" | "verify-full" => &[SslMode::Require],
            _ => bail!("sslmode must be disable, allow, prefer, require, verify-ca or verify-full"),
        };
        let list =
            |keyword: &str| -> Vec<&str> { self.get(keyword).map_or(vec![], |all| all.split(',').collect()) };
        let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
        let count = names.len().max(addresses.len()).max(1);
        ensure!(ports.len() <= 1 || ports.len() == count, "it has {count} hosts and {} ports", ports.len());

        let shared = self.shared_config()?;
        let passwords = self
            .get("passfile")
            .filter(|_| self.get("password").is_none())
            .map(passfile::read)
            .unwrap_or_default();
        let account =
            User::from_uid(Uid::effective()).ok().flatten().map(|account| account.name).unwrap_or_default();
        let user = self.get("user").unwrap_or(&account);
        (0..count)
            .map(|index| {
                let mut config = shared.clone();
                let address = addresses.get(index).copied();
                let name = names.get(index).copied().filter(|name| !name.is_empty()).or(address);
                let name = name.unwrap_or(default_socket_folder());
                config.host(name);
                if let Some(address) = address {
                    config.hostaddr(address.parse().context("hostaddr must be an IP address")?);
                }
                let port = ports.get(index).or(ports.first()).filter(|port| !port.is_empty());
                config.port(port.map_or(Ok(5432), |port| port.parse()).context("a port is not a number")?);
                let host = if name == default_socket_folder() { "localhost" } else { name };
                let wanted = [host, port.unwrap_or(&"5432"), self.get("dbname").unwrap_or(user), user];
                passfile::password(&passwords, wanted).map(|password| config.password(password));
                let modes = if name.starts_with('/') { &[SslMode::Disable] } else { modes };
                Ok(modes.iter().map(|&mode| config.clone().ssl_mode(mode).clone()).collect())
            })
            .collect()
    }

    fn shared_config(&self) -> Result<Config> {
        let mut config = Config::new();
        config.application_name(self.get("application_name").unwrap_or("larder"));
        config.keepalives_idle(Duration::from_secs(30)).keepalives_interval(Duration::from_secs(10));
        self.get("user").map(|user| config.user(user));
        self.get("password").map(|password| config.password(password));
        self.get("dbname").map(|name| config.dbname(name));
        self.get("options").map(|options| config.options(options));
        config.channel_binding(match self.get("channel_binding") {
            Some("disable") => ChannelBinding::Disable,
            Some("prefer") | None => ChannelBinding::Prefer,
            Some("require") => ChannelBinding::Require,
            Some(_) => bail!("channel_binding must be disable, prefer or require"),
        });
        if self.get("sslnegotiation") == Some("direct") {
            config.ssl_negotiation(SslNegotiation::Direct);
        }
        Ok(config)
    }
}

fn default_socket_folder() -> &'static str {
    const DEBIAN: &str = "/var/run/postgresql";
    if Path::new(DEBIAN).is_dir() { DEBIAN } else { "/tmp" }
}

fn from_url(rest: &str) -> Result<BTreeMap<String, String>> {
    let decode = |text: &str| url::decode(text).map(String::from);
    let mut pairs = BTreeMap::new();
    let authority = &rest[..rest.find('/').unwrap_or(rest.len())];
    let rest = match authority.rfind('@') {
        Some(at) => {
            let (user, password) = rest[..at].split_once(':').unwrap_or((&rest[..at], ""));
            pairs.insert("user".into(), decode(user)?);
            pairs.insert("password".into(), decode(password)?);
            &rest[at + 1..]
        }
        None => rest,
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
    // Otherwise part of the password would be taken for a host, and show up in the log.
    ensure!(
        !database.contains('@'),
        "write a / in the password as %2F, and an @ in the database name as %40"
    );
    pairs.insert("dbname".into(), decode(database)?);

    let (names, ports): (Vec<&str>, Vec<&str>) =
        hosts.split(',').map(split_host).map(|(name, port)| (name, port.unwrap_or_default())).unzip();
    pairs.insert("host".into(), decode(&names.join(","))?);
    pairs.insert("port".into(), ports.join(","));
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').context("a parameter has no `=`")?;
        pairs.insert(decode(key)?, decode(value)?);
    }
    Ok(pairs)
}

fn from_list(text: &str) -> Result<BTreeMap<String, String>> {
    let mut pairs = BTreeMap::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (key, after) =
            rest.split_once('=').context("it is neither a postgres:// URL nor keyword=value pairs")?;
        let after = after.trim_start();
        let quoted = after.starts_with('\'');
        let mut characters = after[usize::from(quoted)..].chars();
        let mut value = String::new();
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some('\'') if quoted => break,
                Some(character) if quoted || !character.is_whitespace() => value.push(character),
                None if quoted => bail!("a quote is not closed"),
                _ => break,
            }
        }
        pairs.insert(key.trim().to_owned(), value);
        rest = characters.as_str().trim_start();
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    fn parse(text: &str) -> Result<Keywords> {
        Keywords::parse(text, |_| None)
    }

    #[test]
    fn several_hosts_keep_their_own_ports() {
        let hosts =
            parse("postgresql://u@a:1,[::1]:2,b/db?sslmode=require&pgbouncer=true").unwrap().hosts().unwrap();
        let ports: Vec<_> = hosts.iter().map(|ways| (ways.len(), ways[0].get_ports()[0])).collect();
        assert_eq!(ports, [(1, 1), (1, 2), (1, 5432)]);
        assert_eq!(hosts[1][0].get_hosts(), [tokio_postgres::config::Host::Tcp("::1".into())]);
    }

    #[test]
    fn variables_fill_only_what_the_url_leaves_out() {
        let keywords = Keywords::parse("postgres://me@h/db", |name| Some(name.to_owned())).unwrap();
        assert_eq!((keywords.get("user"), keywords.get("password")), (Some("me"), Some("PGPASSWORD")));
    }

    #[test]
    fn a_misspelt_security_setting_is_refused() {
        assert!(parse("postgres://h/db?sslmod=require").is_err());
        assert!(parse("postgres://h/db?sslmode=on").unwrap().hosts().is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_password_survives_both_forms(password in "\\PC{1,20}") {
            let url = format!("postgres://u:{}@h:5/d", utf8_percent_encode(&password, NON_ALPHANUMERIC));
            let quoted = password.replace('\\', "\\\\").replace('\'', "\\'");
            let list = format!("user=u password = '{quoted}' host=h port=5 dbname=d");
            prop_assert!(parse(&url).unwrap() == parse(&list).unwrap());
            let keywords = parse(&url).unwrap();
            prop_assert_eq!(keywords.get("password"), Some(password.as_str()));
        }

        #[test]
        fn errors_never_repeat_the_password(before in "[/@:%,\\[]{0,4}", after in "[/@:%,\\[]{0,4}") {
            let url = format!("postgres://u:{before}hunter2{after}@h/d");
            if let Err(error) = parse(&url).and_then(|keywords| keywords.hosts()) {
                let message = format!("{error:#}");
                prop_assert!(!message.contains("hunter2"));
            }
        }
    }
}
