//! The settings of a client, from its builder and its URL parameters.

use std::str::FromStr;
use std::time::Duration;

use super::DEFAULT_RESPONSE_TIMEOUT;
use crate::model::CredentialsProvider;

const PARAMETER_NAMES: [&str; 10] = [
    "prefix",
    "allow_eviction",
    "replica_acks",
    "response_timeout_ms",
    "tls_server_name",
    "ca_cert",
    "client_cert",
    "client_key",
    "sentinel_username",
    "sentinel_password",
];

/// Parameters of other Redis clients, with which an application often shares its URL. None of them
/// selects a server, a database, credentials or TLS verification.
const IGNORED_PARAMETER_NAMES: &str = "protocol family name client_name clientname connection_name \
    connectionname timeout connect_timeout connecttimeout dial_timeout read_timeout write_timeout \
    socket_timeout socket_connect_timeout socket_keepalive keepalive health_check_interval \
    retry_on_timeout max_retries maxretriesperrequest min_retry_backoff max_retry_backoff \
    max_connections pool_size pool_timeout min_idle_conns max_idle_conns conn_max_idle_time \
    conn_max_lifetime decode_responses encoding lazyconnect enablereadycheck";

/// Those that may follow `password` in a PostgreSQL URL, or contain an @.
const LIBPQ_PARAMETER_NAMES: &str = "password host hostaddr port dbname options application_name \
    sslmode sslrootcert sslcert sslkey sslnegotiation channel_binding target_session_attrs \
    tcp_user_timeout keepalives keepalives_idle keepalives_interval keepalives_count gssencmode";

/// Like [`IGNORED_PARAMETER_NAMES`], for libpq and other PostgreSQL clients.
const IGNORED_LIBPQ_PARAMETER_NAMES: &str = "client_encoding fallback_application_name \
    sslcompression sslsni load_balance_hosts pgbouncer schema currentschema search_path \
    connection_limit pool_timeout pool_max_conns pool_min_conns statement_cache_size \
    statement-cache-capacity preparethreshold timezone";

pub(super) fn is_ignored_libpq_parameter(name: &str) -> bool {
    IGNORED_LIBPQ_PARAMETER_NAMES.split(' ').any(|ignored| ignored == name)
}

fn is_ignored_parameter(name: &str) -> bool {
    IGNORED_PARAMETER_NAMES.split(' ').any(|ignored| ignored == name)
}

pub(super) fn is_known_parameter(name: &str) -> bool {
    PARAMETER_NAMES.contains(&name)
        || ["user", "pass", "db"].contains(&name)
        || is_ignored_parameter(name)
        || is_ignored_libpq_parameter(name)
        || LIBPQ_PARAMETER_NAMES.split(' ').any(|known| known == name)
}

/// `None` selects the URL parameter, and then the default.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(crate) prefix: Option<String>,
    pub(crate) allow_eviction: Option<bool>,
    pub(crate) replica_acks: Option<usize>,
    pub(crate) response_timeout: Option<Duration>,
    pub(crate) credentials_provider: Option<CredentialsProvider>,
    pub(crate) tls_server_name: Option<String>,
    pub(crate) ca_cert: Option<Vec<u8>>,
    pub(crate) client_cert: Option<Vec<u8>>,
    pub(crate) client_key: Option<Vec<u8>>,
    pub(crate) sentinel_username: Option<String>,
    pub(crate) sentinel_password: Option<String>,
}

impl Settings {
    /// Fills the unset fields from URL parameters, and validates the result.
    pub(crate) fn merge_parameters(
        &self,
        parameters: &[(String, String)],
    ) -> Result<Settings, String> {
        let mut settings = self.clone();
        for (name, value) in parameters {
            settings.merge_parameter(name, value)?;
        }
        let timeout = settings.get_response_timeout();
        if !(50..=60_000).contains(&timeout.as_millis()) {
            return Err(format!("response_timeout must be from 50 ms to 60 s, not {timeout:?}"));
        }
        Ok(settings)
    }

    pub(crate) fn get_response_timeout(&self) -> Duration {
        self.response_timeout.unwrap_or(DEFAULT_RESPONSE_TIMEOUT)
    }

    fn merge_parameter(&mut self, name: &str, value: &str) -> Result<(), String> {
        fn set_if_unset<T>(setting: &mut Option<T>, value: T) {
            setting.get_or_insert(value);
        }
        // The value may be PEM text with a private key, so the error omits it.
        let read_file = || {
            std::fs::read(value.trim())
                .map_err(|error| format!("`{name}` must be the path of a readable file: {error}"))
        };
        match name {
            "prefix" => set_if_unset(&mut self.prefix, value.trim().into()),
            "allow_eviction" => set_if_unset(&mut self.allow_eviction, parse_flag(name, value)?),
            "replica_acks" => set_if_unset(&mut self.replica_acks, parse_number(name, value)?),
            "response_timeout_ms" => set_if_unset(
                &mut self.response_timeout,
                Duration::from_millis(parse_number(name, value)?),
            ),
            "tls_server_name" => set_if_unset(&mut self.tls_server_name, value.into()),
            "ca_cert" => set_if_unset(&mut self.ca_cert, read_file()?),
            "client_cert" => set_if_unset(&mut self.client_cert, read_file()?),
            "client_key" => set_if_unset(&mut self.client_key, read_file()?),
            "sentinel_username" => set_if_unset(&mut self.sentinel_username, value.into()),
            "sentinel_password" => set_if_unset(&mut self.sentinel_password, value.into()),
            _ if is_ignored_parameter(name) => {}
            "db" => return Err("write the database in the URL's path, as in redis://host/2".into()),
            _ => {
                let expected = PARAMETER_NAMES.join(", ");
                return Err(format!("unknown URL parameter {name:?}: expected one of {expected}"));
            }
        }
        Ok(())
    }
}

// These errors omit the value: it may be the rest of a password with an unencoded `?`.

fn parse_flag(name: &str, value: &str) -> Result<bool, String> {
    match value.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("write `{name}=true` or `{name}=false`")),
    }
}

fn parse_number<T: FromStr>(name: &str, value: &str) -> Result<T, String> {
    value.trim().parse().map_err(|_| format!("`{name}` must be a non-negative integer"))
}
