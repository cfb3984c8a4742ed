//! libpq's `sslmode`, on rustls.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::backend::Settings;

#[derive(Debug)]
struct Verifier {
    /// `None` accepts any certificate.
    roots: Option<RootCertStore>,
    should_verify_name: bool,
    /// Replaces the host.
    server_name: Option<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

pub(super) fn configure_tls(
    ssl_mode: Option<&str>,
    has_system_roots: bool,
    is_insecure: bool,
    settings: &Settings,
) -> Result<(SslMode, MakeRustlsConnect), String> {
    let has_roots = has_system_roots || settings.ca_cert.is_some();
    let needs_name = has_system_roots || settings.tls_server_name.is_some();
    let default_mode = match has_roots || needs_name || is_insecure {
        true => "verify-full",
        false => "prefer",
    };
    let (mode, should_verify_chain, should_verify_name) = match ssl_mode.unwrap_or(default_mode) {
        "disable" => (SslMode::Disable, false, false),
        "allow" | "prefer" => (SslMode::Prefer, has_roots || needs_name, needs_name),
        "require" => (SslMode::Require, has_roots || needs_name, needs_name),
        // Anyone can get a certificate from the system's authorities, so only its name proves anything.
        "verify-ca" => (SslMode::Require, true, needs_name || !has_roots),
        "verify-full" => (SslMode::Require, true, true),
        _ => {
            return Err("`sslmode` must be disable, allow, prefer, require, verify-ca or \
                        verify-full"
                .into());
        }
    };
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let parse_name = |name: &String| ServerName::try_from(name.trim().to_owned());
    let verifier = Verifier {
        roots: (should_verify_chain && !is_insecure).then(|| load_roots(settings)).transpose()?,
        should_verify_name,
        server_name: (settings.tls_server_name.as_ref().map(parse_name).transpose())
            .map_err(|_| "`tls_server_name` is not a host name or an IP address")?,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match (&settings.client_cert, &settings.client_key) {
        (None, None) => builder.with_no_client_auth(),
        (Some(certificate), Some(key)) => {
            let key = PrivateKeyDer::from_pem_slice(key)
                .map_err(|_| "`sslkey` (`client_key`) is not an unencrypted private key in PEM")?;
            let chain = parse_certificates("`sslcert` (`client_cert`)", certificate)?;
            (builder.with_client_auth_cert(chain, key))
                .map_err(|error| format!("the client certificate is unusable: {error}"))?
        }
        _ => return Err("set both `sslcert` and `sslkey` (`client_cert`, `client_key`)".into()),
    };
    // `sslnegotiation=direct` requires it.
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok((mode, MakeRustlsConnect::new(config)))
}

fn load_roots(settings: &Settings) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &settings.ca_cert {
        Some(pem) => parse_certificates("`sslrootcert` (`ca_cert`)", pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    Ok(roots)
}

fn parse_certificates(name: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let certificates = certificates.ok().filter(|certificates| !certificates.is_empty());
    certificates.ok_or_else(|| format!("{name} is not a certificate in PEM"))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer,
        intermediates: &[CertificateDer],
        host: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let certificate = ParsedCertificate::try_from(end_entity)?;
            let algorithms = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &certificate,
                roots,
                intermediates,
                now,
                algorithms,
            )?;
            if self.should_verify_name {
                verify_server_name(&certificate, self.server_name.as_ref().unwrap_or(host))?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
