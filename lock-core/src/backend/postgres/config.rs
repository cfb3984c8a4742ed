//! Turns a libpq URL and the client's settings into the configuration of each host.

use std::time::Duration;

use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;
use url::form_urlencoded;

use super::{errors, tls};
use crate::backend::settings::is_ignored_libpq_parameter;
use crate::backend::url::ENCODE_PASSWORD_HINT;
use crate::backend::{BackendUrl, Settings};
use crate::model::CredentialsProvider;

/// With the longest key, a name must fit in the 8,000 bytes of a notification, in base64.
const MAX_PREFIX_BYTES: usize = 1024;

const DEFAULT_PORT: u16 = 5432;

pub(super) struct PostgresConfig {
    /// Never empty.
    pub(super) hosts: Vec<HostConfig>,
    pub(super) tls: MakeRustlsConnect,
    pub(super) credentials_provider: Option<CredentialsProvider>,
    pub(super) prefix: String,
    pub(super) replica_acks: Option<usize>,
    pub(super) response_timeout: Duration,
}

pub(super) struct HostConfig {
    /// For error messages.
    pub(super) address: String,
    pub(super) config: Config,
}

/// The parameters of a URL, grouped by what interprets them.
#[derive(Default)]
struct Parameters {
    settings: Vec<(String, String)>,
    addresses: Vec<(String, String)>,
    session: Vec<(String, String)>,
    ssl_mode: Option<String>,
    has_system_roots: bool,
}

impl PostgresConfig {
    pub(super) fn new(url: BackendUrl, settings: &Settings) -> Result<PostgresConfig, String> {
        let parameters = Parameters::group(url.parameters)?;
        let settings = settings.merge_parameters(&parameters.settings)?;
        let redis_settings = [
            ("allow_eviction", settings.allow_eviction.is_some()),
            ("sentinel_username", settings.sentinel_username.is_some()),
            ("sentinel_password", settings.sentinel_password.is_some()),
        ];
        if let Some((name, _)) = redis_settings.iter().find(|(_, is_set)| *is_set) {
            return Err(format!("PostgreSQL does not support `{name}`, which is for Redis"));
        }
        let prefix = settings.prefix.clone().unwrap_or_else(|| "lock:".into());
        if prefix.len() > MAX_PREFIX_BYTES {
            let length = prefix.len();
            return Err(format!("on PostgreSQL, `prefix` has at most 1,024 bytes, not {length}"));
        }
        let (ssl_mode, tls) = tls::configure_tls(
            parameters.ssl_mode.as_deref(),
            parameters.has_system_roots,
            url.is_insecure,
            &settings,
        )?;
        Ok(PostgresConfig {
            hosts: parse_hosts(&url.location, &parameters, ssl_mode)?,
            tls,
            prefix,
            replica_acks: settings.replica_acks,
            response_timeout: settings.get_response_timeout(),
            credentials_provider: settings.credentials_provider,
        })
    }
}

impl Parameters {
    fn group(parameters: Vec<(String, String)>) -> Result<Parameters, String> {
        let mut groups = Parameters::default();
        for (name, value) in parameters {
            let keyword = value.trim().to_ascii_lowercase();
            match &*name {
                "sslmode" => groups.ssl_mode = Some(keyword),
                "sslrootcert" if keyword == "system" => groups.has_system_roots = true,
                "sslrootcert" => groups.settings.push(("ca_cert".into(), value)),
                "sslcert" => groups.settings.push(("client_cert".into(), value)),
                "sslkey" => groups.settings.push(("client_key".into(), value)),
                "host" | "hostaddr" | "port" => (groups.addresses)
                    .extend(value.split(',').map(|item| (name.clone(), item.trim().into()))),
                "user" | "password" | "dbname" | "options" | "application_name" => {
                    groups.session.push((name, value));
                }
                "connect_timeout"
                | "tcp_user_timeout"
                | "keepalives"
                | "keepalives_idle"
                | "keepalives_interval"
                | "channel_binding"
                | "sslnegotiation" => {
                    groups.session.push((name, keyword));
                }
                "keepalives_count" => groups.session.push(("keepalives_retries".into(), keyword)),
                "target_session_attrs" if ["any", "read-write", "primary"].contains(&&*keyword) => {
                }
                "target_session_attrs" => {
                    return Err("locks need the primary: `target_session_attrs` must be \
                                read-write, primary or any"
                        .into());
                }
                "gssencmode" if keyword != "require" => {}
                "prefix"
                | "replica_acks"
                | "response_timeout_ms"
                | "tls_server_name"
                | "ca_cert"
                | "client_cert"
                | "client_key"
                | "allow_eviction"
                | "sentinel_username"
                | "sentinel_password" => groups.settings.push((name, value)),
                _ if is_ignored_libpq_parameter(&name) => {}
                _ => return Err(format!("the PostgreSQL backend has no URL parameter {name:?}")),
            }
        }
        Ok(groups)
    }
}

/// tokio-postgres can try several hosts itself, but never gets past one that hangs.
fn parse_hosts(
    location: &str,
    parameters: &Parameters,
    ssl_mode: SslMode,
) -> Result<Vec<HostConfig>, String> {
    let (credentials, rest) = location.rsplit_once('@').unwrap_or(("", location));
    let (host_list, database) = rest.split_once('/').unwrap_or((rest, ""));
    let credentials = match credentials {
        "" => String::new(),
        _ => format!("{}@", credentials.replace('@', "%40")),
    };
    let mut base = parse_url(&format!("{credentials}/{database}"), &parameters.session)?;
    base.target_session_attrs(TargetSessionAttrs::ReadWrite);
    if base.get_application_name().is_none() {
        base.application_name("lock-core");
    }

    // As in libpq, a parameter overrides the part before the path.
    let authority = parse_url(&host_list.replace(' ', ""), &[])?;
    let overrides = parse_url("", &parameters.addresses)?;
    let hosts = select_nonempty(overrides.get_hosts(), authority.get_hosts());
    let ports = select_nonempty(overrides.get_ports(), authority.get_ports());
    let ip_addresses = overrides.get_hostaddrs();
    let host_count = hosts.len().max(ip_addresses.len());
    if host_count == 0 || hosts.contains(&Host::Tcp(String::new())) {
        return Err("the URL has no host: write postgres://user@host/database, or for a socket \
                    postgres:///database?host=/var/run/postgresql"
            .into());
    }
    let is_complete = |count| count == 0 || count == host_count;
    if !is_complete(hosts.len())
        || !is_complete(ip_addresses.len())
        || !(is_complete(ports.len()) || ports.len() == 1)
    {
        return Err("`host`, `hostaddr` and `port` have different numbers of values".into());
    }
    let configure_host = |index: usize| {
        let mut config = base.clone();
        let port = ports.get(index).or(ports.first()).copied().unwrap_or(DEFAULT_PORT);
        config.port(port).ssl_mode(ssl_mode);
        if let Some(ip_address) = ip_addresses.get(index) {
            config.hostaddr(*ip_address);
        }
        let host = hosts.get(index).cloned();
        let name = match host.unwrap_or_else(|| Host::Tcp(ip_addresses[index].to_string())) {
            Host::Tcp(name) => {
                config.host(&name);
                name
            }
            #[cfg(unix)]
            Host::Unix(path) => {
                config.host_path(&path).ssl_mode(SslMode::Disable);
                path.display().to_string()
            }
        };
        HostConfig { address: format!("{name}:{port}"), config }
    };
    Ok((0..host_count).map(configure_host).collect())
}

fn select_nonempty<'a, T>(preferred: &'a [T], fallback: &'a [T]) -> &'a [T] {
    if preferred.is_empty() { fallback } else { preferred }
}

fn parse_url(location: &str, parameters: &[(String, String)]) -> Result<Config, String> {
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
    // The error names a parameter, and never its value.
    format!("postgres://{location}?{}", query.replace('+', "%20"))
        .parse()
        .map_err(|error| format!("{}; {ENCODE_PASSWORD_HINT}", errors::describe_error(&error)))
}
