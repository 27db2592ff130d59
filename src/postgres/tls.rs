//! TLS to Postgres, checking exactly as much as `sslmode` asks for.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;
use x509_cert::Certificate;
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::{Decode, Encode};

use super::url::Keywords;

pub fn connector(keywords: &Keywords) -> Result<MakeRustlsConnect> {
    let provider = crypto::aws_lc_rs::default_provider();
    let trusted = trusted_certificates(keywords)?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let verifier = Verifier {
        trusted,
        roots,
        check_name: keywords.ssl_mode() == "verify-full",
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match keywords.get("sslcert") {
        Some(certificate) => {
            let key = keywords.get("sslkey").context("sslcert needs sslkey")?;
            builder.with_client_auth_cert(
                read_certificates(certificate.into()).context("cannot read sslcert")?,
                PrivateKeyDer::from_pem_file(key).context("cannot read sslkey")?,
            )?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(MakeRustlsConnect::new(config))
}

/// Empty when the server's certificate is not checked. As in libpq, a root file that exists is
/// used in every mode.
fn trusted_certificates(keywords: &Keywords) -> Result<Vec<CertificateDer<'static>>> {
    let verifies = keywords.ssl_mode().starts_with("verify");
    let certificates = match keywords.get("sslrootcert") {
        Some("system") => {
            ensure!(keywords.ssl_mode() == "verify-full", "sslrootcert=system needs sslmode=verify-full");
            rustls_native_certs::load_native_certs().certs
        }
        named => {
            let default = || env::home_dir().unwrap_or_default().join(".postgresql/root.crt");
            let path = named.map_or_else(default, PathBuf::from);
            if !verifies && !path.exists() {
                return Ok(Vec::new());
            }
            read_certificates(path.clone()).with_context(|| {
                format!(
                    "cannot read {}; set sslrootcert to your authority's file, or to `system`",
                    path.display()
                )
            })?
        }
    };
    ensure!(!certificates.is_empty(), "sslrootcert holds no certificate");
    Ok(certificates)
}

fn read_certificates(path: PathBuf) -> Result<Vec<CertificateDer<'static>>> {
    Ok(CertificateDer::pem_file_iter(path)?.collect::<Result<_, _>>()?)
}

#[derive(Debug)]
struct Verifier {
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.trusted.is_empty() {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(leaf)?;
        let fields = decode(leaf)?.tbs_certificate;
        // The Postgres manual makes a self-signed certificate its own authority, which the rules
        // of the web refuse.
        if !self.trusted.contains(leaf) {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        } else if fields.validity.not_after.to_unix_duration().as_secs() < now.as_secs() {
            return Err(CertificateError::Expired.into());
        }
        // libpq takes the common name when there are no alternative names.
        let has_alternatives =
            fields.extensions.iter().flatten().any(|field| field.extn_id == rfc5280::ID_CE_SUBJECT_ALT_NAME);
        let has_common_name = fields.subject.0.iter().flat_map(|part| part.0.iter()).any(|part| {
            part.oid == rfc4519::CN && part.value.value().eq_ignore_ascii_case(name.to_str().as_bytes())
        });
        if self.check_name && (has_alternatives || !has_common_name) {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    /// By the bare key, so that `require` also works with an X.509 version 1 certificate.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = decode(certificate)?.tbs_certificate.subject_public_key_info;
        let key = key.to_der().map_err(|_| CertificateError::BadEncoding)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn decode(certificate: &CertificateDer<'_>) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}
