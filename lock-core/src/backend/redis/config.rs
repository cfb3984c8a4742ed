//! How to reach one Redis deployment, and what to require of it.

use std::time::Duration;

use redis::io::tcp::TcpSettings;
use redis::{ConnectionAddr, ConnectionInfo, RedisConnectionInfo};

use super::connection::Connector;
use super::url::{self, Topology};
use crate::backend::{BackendUrl, Settings};

pub(super) struct RedisConfig {
    pub(super) topology: Topology,
    /// The server, the sentinels or some cluster nodes, each with its credentials.
    pub(super) seeds: Vec<ConnectionInfo>,
    /// The credentials and database of the data nodes.
    node_settings: RedisConnectionInfo,
    /// For data nodes.
    pub(super) connector: Connector,
    pub(super) prefix: String,
    pub(super) allow_eviction: bool,
    pub(super) replica_acks: Option<usize>,
    pub(super) response_timeout: Duration,
}

impl RedisConfig {
    pub(super) fn new(mut url: BackendUrl, settings: &Settings) -> Result<RedisConfig, String> {
        let (topology, seeds) = url::parse_seeds(&mut url)?;
        let settings = settings.merge_parameters(&url.parameters)?;
        let node_settings = seeds[0].redis_settings().clone().set_skip_set_lib_name();
        let sentinel_settings = build_sentinel_settings(&settings, &topology)?;
        let seed_settings = sentinel_settings.unwrap_or_else(|| node_settings.clone());
        let configure_seed = |seed: ConnectionInfo| {
            let seed = seed.set_tcp_settings(TcpSettings::default().set_nodelay(true));
            configure_tls(
                seed.set_redis_settings(seed_settings.clone()),
                &settings,
                url.is_insecure,
            )
        };
        Ok(RedisConfig {
            seeds: seeds.into_iter().map(configure_seed).collect::<Result<_, _>>()?,
            topology,
            node_settings,
            connector: Connector {
                response_timeout: settings.get_response_timeout(),
                credentials_provider: settings.credentials_provider.clone(),
                tls_server_name: settings.tls_server_name.as_deref().map(|name| name.trim().into()),
            },
            response_timeout: settings.get_response_timeout(),
            prefix: settings.prefix.unwrap_or_else(|| "lock:".into()),
            allow_eviction: settings.allow_eviction.unwrap_or(false),
            replica_acks: settings.replica_acks,
        })
    }

    /// For a data node that `source` has announced. An empty `host` means the host of `source`.
    pub(super) fn build_node_info(
        &self,
        source: &ConnectionInfo,
        host: &str,
        port: u16,
    ) -> ConnectionInfo {
        let mut address = source.addr().clone();
        if let ConnectionAddr::Tcp(node_host, node_port)
        | ConnectionAddr::TcpTls { host: node_host, port: node_port, .. } = &mut address
        {
            *node_port = port;
            if !host.is_empty() {
                *node_host = host.into();
            }
        }
        source.clone().set_addr(address).set_redis_settings(self.node_settings.clone())
    }

    pub(super) fn is_same_server(&self, other: &RedisConfig) -> bool {
        self.topology == other.topology && self.seeds[0].addr() == other.seeds[0].addr()
    }
}

fn build_sentinel_settings(
    settings: &Settings,
    topology: &Topology,
) -> Result<Option<RedisConnectionInfo>, String> {
    let anonymous = RedisConnectionInfo::default().set_skip_set_lib_name();
    let is_sentinel = matches!(topology, Topology::Sentinel { .. });
    match (&settings.sentinel_username, &settings.sentinel_password) {
        (None, None) => Ok(is_sentinel.then_some(anonymous)),
        _ if !is_sentinel => {
            Err("`sentinel_username` and `sentinel_password` need a redis+sentinel:// URL".into())
        }
        (None, Some(password)) => Ok(Some(anonymous.set_password(password))),
        (Some(user), Some(password)) => {
            Ok(Some(anonymous.set_username(user).set_password(password)))
        }
        (Some(_), None) => Err("`sentinel_username` needs `sentinel_password`".into()),
    }
}

fn configure_tls(
    seed: ConnectionInfo,
    settings: &Settings,
    is_insecure: bool,
) -> Result<ConnectionInfo, String> {
    let Settings { ca_cert, client_cert, client_key, tls_server_name, .. } = settings;
    #[cfg(feature = "tls")]
    if let mut address @ ConnectionAddr::TcpTls { .. } = seed.addr().clone() {
        if let ConnectionAddr::TcpTls { insecure, .. } = &mut address {
            *insecure = is_insecure;
        }
        if let Some(name) = tls_server_name
            && rustls::pki_types::ServerName::try_from(name.trim()).is_err()
        {
            return Err(format!(
                "`tls_server_name` must be a host name or an IP address, not {name:?}"
            ));
        }
        // Without a process-wide provider, rustls may panic. One that is already installed stays.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        // rustls would parse it as an empty list, and then report the server's certificate as invalid.
        if ca_cert
            .as_ref()
            .is_some_and(|pem| !String::from_utf8_lossy(pem).contains("BEGIN CERTIFICATE"))
        {
            return Err("`ca_cert` contains no PEM certificate".into());
        }
        let client_tls = match (client_cert.clone(), client_key.clone()) {
            (Some(client_cert), Some(client_key)) => {
                Some(redis::ClientTlsConfig { client_cert, client_key })
            }
            (None, None) => None,
            _ => return Err("`client_cert` and `client_key` must be set together".into()),
        };
        let certificates = redis::TlsCertificates { client_tls, root_cert: ca_cert.clone() };
        let client = redis::Client::build_with_tls(seed.set_addr(address), certificates);
        let client =
            client.map_err(|error| format!("the TLS certificates are not valid PEM: {error}"))?;
        return Ok(client.get_connection_info().clone());
    }
    if ca_cert.is_some()
        || client_cert.is_some()
        || client_key.is_some()
        || tls_server_name.is_some()
        || is_insecure
    {
        return Err("certificates, `tls_server_name` and #insecure need a TLS URL, which starts with rediss".into());
    }
    Ok(seed)
}
