//! A private CA, with one certificate for the servers and one for the clients.

use std::path::PathBuf;

use crate::process::TempDirectory;

/// PEM files in a temporary directory: `ca.crt`, `server.crt`, `server.key`, `client.crt` and
/// `client.key`.
#[derive(Debug)]
pub struct Certificates {
    dir: TempDirectory,
}

impl Certificates {
    /// Generates a CA and its certificates. The server certificate is valid only for `127.0.0.1`
    /// and `redis.test`.
    #[cfg(feature = "tls")]
    pub fn generate() -> Self {
        let dir = TempDirectory::new();
        let certificates = Self { dir };
        certificates.write_files().expect("cannot generate the certificates");
        certificates
    }

    #[cfg(feature = "tls")]
    fn write_files(&self) -> Result<(), Box<dyn std::error::Error>> {
        use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        (params.distinguished_name).push(DnType::CommonName, "Test CA");
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        std::fs::write(self.path("ca.crt"), ca.pem())?;

        for (role, names) in [("server", &["127.0.0.1", "redis.test"][..]), ("client", &["client"])]
        {
            let key = KeyPair::generate()?;
            let certificate =
                CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>())?
                    .signed_by(&key, &ca)?;
            std::fs::write(self.path(&format!("{role}.crt")), certificate.pem())?;
            std::fs::write(self.path(&format!("{role}.key")), key.serialize_pem())?;
        }
        Ok(())
    }

    /// The path of `file`.
    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    pub(super) fn build_url_parameters(&self) -> String {
        let dir = self.dir.path().display();
        format!("ca_cert={dir}/ca.crt&client_cert={dir}/client.crt&client_key={dir}/client.key")
    }

    pub(super) fn build_server_args(&self, port: u16) -> Vec<String> {
        let file = |name| self.path(name).display().to_string();
        [
            ("--port", "0".to_owned()),
            ("--tls-port", port.to_string()),
            ("--tls-ca-cert-file", file("ca.crt")),
            ("--tls-cert-file", file("server.crt")),
            ("--tls-key-file", file("server.key")),
            ("--tls-replication", "yes".to_owned()),
            ("--tls-cluster", "yes".to_owned()),
        ]
        .into_iter()
        .flat_map(|(flag, value)| [flag.to_owned(), value])
        .collect()
    }
}
