//! The settings of a `zookeeper://[user:password@]host[:port],…[/chroot]` URL.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use url::Url;

use super::paths::Layout;
use crate::backend::url::ENCODE_PASSWORD_HINT;
use crate::backend::{BackendUrl, Settings};

const DEFAULT_PORT: u16 = 2181;

pub(super) struct Config {
    /// `host:port,host:port`.
    pub(super) hosts: String,
    /// `user:password`, for the `digest` scheme.
    pub(super) credentials: Option<Vec<u8>>,
    pub(super) layout: Layout,
    pub(super) response_timeout: Duration,
}

impl Config {
    pub(super) fn parse(url: &BackendUrl, settings: &Settings) -> Result<Config, String> {
        let is_supported = |name: &str| ["prefix", "response_timeout_ms"].contains(&name);
        if let Some((name, _)) = url.parameters.iter().find(|(name, _)| !is_supported(name)) {
            return Err(describe_unsupported_setting(name));
        }
        let settings = settings.merge_parameters(&url.parameters)?;
        let unsupported_settings = [
            ("allow_eviction", settings.allow_eviction.is_some()),
            ("replica_acks", settings.replica_acks.is_some()),
            ("credentials_provider", settings.credentials_provider.is_some()),
            ("tls_server_name", settings.tls_server_name.is_some()),
            ("ca_cert", settings.ca_cert.is_some()),
            ("client_cert", settings.client_cert.is_some()),
            ("#insecure", url.is_insecure),
        ];
        if let Some((name, _)) = unsupported_settings.iter().find(|(_, is_set)| *is_set) {
            return Err(describe_unsupported_setting(name));
        }

        let (authority, chroot) = url.location.split_once('/').unwrap_or((&url.location, ""));
        if chroot.contains('@') {
            return Err(format!("the URL has an @ in its path: {ENCODE_PASSWORD_HINT}"));
        }
        let (credentials, hosts) = match authority.rsplit_once('@') {
            Some((credentials, _)) if !credentials.contains(':') => {
                return Err("write ZooKeeper credentials as user:password@ before the hosts".into());
            }
            Some((credentials, hosts)) => (Some(percent_decode_str(credentials).collect()), hosts),
            None => (None, authority),
        };
        let hosts: Vec<String> = hosts.split(',').map(parse_host).collect::<Result<_, _>>()?;
        let chroot = percent_decode_str(chroot).decode_utf8();
        let chroot = chroot.map_err(|_| "the path of the URL is not UTF-8")?;
        Ok(Config {
            hosts: hosts.join(","),
            credentials,
            layout: Layout::new(&chroot, settings.prefix.as_deref().unwrap_or("lock:")),
            response_timeout: settings.get_response_timeout(),
        })
    }
}

fn describe_unsupported_setting(name: &str) -> String {
    format!(
        "ZooKeeper does not support the setting `{}`: it takes only `prefix` and `response_timeout_ms`",
        name.escape_debug()
    )
}

/// The error omits `text`, which may be part of a password.
fn parse_host(text: &str) -> Result<String, String> {
    let url = Url::parse(&format!("zookeeper://{}", text.trim())).ok();
    let address = url.as_ref().and_then(|url| Some((url.host()?, url.port())));
    let (host, port) = address.ok_or_else(|| {
        format!(
            "write the servers as zookeeper://host:port,host:port/chroot, and {ENCODE_PASSWORD_HINT}"
        )
    })?;
    Ok(format!("{host}:{}", port.unwrap_or(DEFAULT_PORT)))
}
