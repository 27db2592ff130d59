//! `REDIS_URL`, and pools for the servers that it leads to. No error repeats any of the URL.

use std::cell::Cell;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use deadpool_redis::{Manager, Pool};
use redis::io::AsyncDNSResolver;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, RedisFuture,
    TlsCertificates,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::url::{decode, split_host};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

#[derive(Debug, PartialEq)]
pub enum Mode {
    Single,
    Sentinel { master: String },
    Cluster,
}

pub struct Target {
    pub mode: Mode,
    /// The server, the sentinels, or some of the cluster's nodes.
    pub seeds: Vec<Address>,
    pub login: RedisConnectionInfo,
    pub sentinel_login: RedisConnectionInfo,
    /// Nodes announce IP addresses, which their certificates often lack. Then a certificate must have
    /// the URL's first host instead.
    pub verifies_first_host: Cell<bool>,
    tls: Option<TlsCertificates>,
}

/// Resolves any name to one address.
struct Always(IpAddr);

impl AsyncDNSResolver for Always {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new([SocketAddr::new(self.0, port)].into_iter()) as _) })
    }
}

impl Target {
    pub fn parse(url: &str, ca_file: Option<&Path>) -> Result<Self> {
        const SCHEMES: &str =
            "it must start with redis://, redis+sentinel:// or redis+cluster:// (rediss for TLS)";
        let (scheme, rest) = url.split_once("://").context(SCHEMES)?;
        let scheme = scheme.to_ascii_lowercase();
        let (transport, layout) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let tls = match transport {
            "redis" | "valkey" => None,
            "rediss" | "valkeys" => Some(certificates(ca_file)?),
            _ => bail!(SCHEMES),
        };
        // At the last @, so that a password works whether or not it was escaped.
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = credentials.split_once(':').unwrap_or(("", credentials));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut path = rest.split('/');
        let hosts = path.next().unwrap_or_default();
        let mut path = path.filter(|part| !part.is_empty());

        let (mode, default_port) = match layout {
            "" => (Mode::Single, 6379),
            "cluster" => (Mode::Cluster, 6379),
            "sentinel" => (
                Mode::Sentinel { master: decode(path.next().context("it needs /master-name")?)?.into() },
                26379,
            ),
            _ => bail!(SCHEMES),
        };
        let seeds = hosts.split(',').map(|host| address(host, default_port)).collect::<Result<Vec<_>>>()?;
        ensure!(
            seeds.len() == 1 || mode != Mode::Single,
            "several hosts need redis+sentinel:// or redis+cluster://"
        );

        let (mut database, mut sentinel_user, mut sentinel_password) = (path.next().unwrap_or("0"), "", "");
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("db", value)) => database = value,
                Some(("sentinel_username", value)) => sentinel_user = value,
                Some(("sentinel_password", value)) => sentinel_password = value,
                _ => bail!("its only parameters are db, sentinel_username and sentinel_password"),
            }
        }
        let database: u16 = database.parse().context("the database is not a number")?;
        ensure!(database == 0 || mode != Mode::Cluster, "a cluster has only database 0");
        Ok(Self {
            mode,
            seeds,
            login: login(user, password)?.set_db(database.into()),
            sentinel_login: login(sentinel_user, sentinel_password)?,
            verifies_first_host: false.into(),
            tls,
        })
    }

    /// A pool for one server. It has no timeouts of its own: each caller sets one for the whole call.
    pub fn pool(&self, address: &Address, login: &RedisConnectionInfo) -> Pool {
        let announced = address.host.parse().ok().filter(|_| self.verifies_first_host.get());
        let (host, port) = (announced.map_or(&address.host, |_| &self.seeds[0].host).clone(), address.port);
        let address = match self.tls {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        };
        let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(30));
        let build = || -> Result<Pool> {
            let mut info = address
                .into_connection_info()?
                .set_redis_settings(login.clone())
                .set_tcp_settings(TcpSettings::default().set_nodelay(true).set_keepalive(keepalive));
            if let Some(certificates) = &self.tls {
                info = Client::build_with_tls(info, certificates.clone())?.get_connection_info().clone();
            }
            let mut config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None)
                .set_pipeline_buffer_size(1024);
            if let Some(announced) = announced {
                config = config.set_dns_resolver(Always(announced));
            }
            Ok(Pool::builder(Manager::new_with_config(info, config)?).build()?)
        };
        build().expect("the address and the certificates were checked when the URL was read")
    }
}

fn certificates(ca_file: Option<&Path>) -> Result<TlsCertificates> {
    let root_cert = ca_file.map(std::fs::read).transpose().context("cannot read LARDER_REDIS_CA_FILE")?;
    if let Some(pem) = &root_cert {
        let mut roots = rustls::RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(pem) {
            let certificate = certificate.context("LARDER_REDIS_CA_FILE is not PEM")?;
            roots.add(certificate).context("LARDER_REDIS_CA_FILE has a bad certificate")?;
        }
        ensure!(!roots.is_empty(), "LARDER_REDIS_CA_FILE holds no certificate");
    }
    Ok(TlsCertificates { client_tls: None, root_cert })
}

fn address(text: &str, default_port: u16) -> Result<Address> {
    let (host, port) = split_host(text);
    let port = port.map_or(Ok(default_port), str::parse).context("a port is not a number")?;
    ensure!(!host.is_empty(), "it has no host");
    Ok(Address { host: host.to_owned(), port })
}

fn login(user: &str, password: &str) -> Result<RedisConnectionInfo> {
    let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
    if !user.is_empty() {
        login = login.set_username(decode(user)?);
    }
    if !user.is_empty() || !password.is_empty() {
        login = login.set_password(decode(password)?);
    }
    Ok(login)
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_sentinel_url_has_a_master_a_database_and_two_logins() {
        let target =
            Target::parse("redis+sentinel://app:pw@a,[::1]:7/main/3?sentinel_password=s", None).unwrap();
        assert_eq!(target.mode, Mode::Sentinel { master: "main".into() });
        assert_eq!(target.seeds.iter().map(Address::to_string).collect::<Vec<_>>(), ["a:26379", "::1:7"]);
        assert_eq!((target.login.username(), target.login.db()), (Some("app"), 3));
        assert_eq!(target.sentinel_login.password(), Some("s"));
    }

    #[test]
    fn bad_urls_are_refused() {
        for url in [
            "localhost",
            "http://h",
            "redis://",
            "redis://a,b",
            "redis://h/x",
            "redis+sentinel://h",
            "redis+cluster://h/1",
        ] {
            assert!(Target::parse(url, None).is_err(), "{url}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_password_works_escaped_or_not(password in "[^%\\pC]{1,20}") {
            for written in [password.clone(), utf8_percent_encode(&password, NON_ALPHANUMERIC).to_string()] {
                let target = Target::parse(&format!("redis://:{written}@h:1/2"), None).unwrap();
                prop_assert_eq!(target.login.password(), Some(password.as_str()));
            }
        }
    }
}
