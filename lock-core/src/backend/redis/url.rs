//! Parses the scheme, credentials and hosts of a Redis URL. No error repeats a possible password.

use redis::{ConnectionInfo, IntoConnectionInfo};
use url::{Url, form_urlencoded};

use crate::backend::BackendUrl;
use crate::backend::url::{ENCODE_PASSWORD_HINT, UNKNOWN_SCHEME_ERROR, describe_missing_feature};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Topology {
    Standalone,
    Sentinel { primary_name: String },
    Cluster,
}

/// Returns at least one seed, each with the credentials and database of the data nodes. Removes the
/// parameters that it has consumed.
pub(super) fn parse_seeds(url: &mut BackendUrl) -> Result<(Topology, Vec<ConnectionInfo>), String> {
    match url.scheme.split_once('+').unwrap_or((&url.scheme, "")) {
        ("unix", "") | ("redis" | "valkey", "unix") => {
            let own_parameters = url
                .parameters
                .extract_if(.., |(name, _)| ["db", "user", "pass"].contains(&&**name));
            let own_parameters = own_parameters.map(|(name, value)| match &*name {
                "db" => (name, value.trim().into()),
                _ => (name, value),
            });
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(own_parameters)
                .finish();
            Ok((
                Topology::Standalone,
                vec![parse_server(&format!("unix://{}?{query}", url.location))?],
            ))
        }
        (
            base @ ("redis" | "rediss" | "valkey" | "valkeys"),
            suffix @ ("" | "sentinel" | "cluster"),
        ) => {
            require_feature("tls", matches!(base, "rediss" | "valkeys"), cfg!(feature = "tls"))?;
            require_feature("sentinel", suffix == "sentinel", cfg!(feature = "sentinel"))?;
            require_feature("cluster", suffix == "cluster", cfg!(feature = "cluster"))?;
            parse_hosts(base, suffix, &url.location)
        }
        _ => Err(UNKNOWN_SCHEME_ERROR.into()),
    }
}

fn require_feature(feature: &str, is_needed: bool, is_enabled: bool) -> Result<(), String> {
    if is_needed && !is_enabled {
        return Err(describe_missing_feature(feature));
    }
    Ok(())
}

fn parse_hosts(
    scheme: &str,
    suffix: &str,
    location: &str,
) -> Result<(Topology, Vec<ConnectionInfo>), String> {
    let (authority, path) = location.split_once('/').unwrap_or((location, ""));
    if path.contains('@') {
        return Err(format!("the URL has an @ after its host: {ENCODE_PASSWORD_HINT}"));
    }
    let (credentials, hosts) =
        authority.split_at(authority.rfind('@').map_or(0, |index| index + 1));
    let path = path.trim().trim_end_matches('/');
    let (topology, database) = match (suffix, path.split_once('/').unwrap_or((path, ""))) {
        ("sentinel", ("", _)) => {
            return Err(
                "the URL lacks the name of the primary: redis+sentinel://host:port,host:port/name"
                    .into(),
            );
        }
        ("sentinel", (name, database)) => {
            (Topology::Sentinel { primary_name: name.into() }, database)
        }
        ("cluster", ("" | "0", "")) => (Topology::Cluster, ""),
        ("cluster", _) => {
            return Err("a cluster has only database 0: end the URL after its hosts".into());
        }
        _ if hosts.contains(',') => {
            return Err(
                "several hosts need redis+cluster://, redis+sentinel:// or Locks::quorum".into()
            );
        }
        _ => (Topology::Standalone, path),
    };
    let mut seeds: Vec<ConnectionInfo> = Vec::new();
    for host in hosts.to_ascii_lowercase().split(',').map(str::trim) {
        let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
        let default_port = if suffix == "sentinel" && !has_port { ":26379" } else { "" };
        let seed =
            parse_server(&format!("{scheme}://{credentials}{host}{default_port}/{database}"))?;
        // A sentinel that is listed twice must not count twice.
        if seeds.iter().all(|earlier| earlier.addr() != seed.addr()) {
            seeds.push(seed);
        }
    }
    Ok((topology, seeds))
}

fn parse_server(url: &str) -> Result<ConnectionInfo, String> {
    let url = Url::parse(url).map_err(|error| format!("the URL is not valid: {error}"))?;
    let info =
        url.into_connection_info().map_err(|error| format!("the URL is not valid: {error}"))?;
    let settings = info.redis_settings();
    if settings.username().is_some() && settings.password().is_none() {
        return Err(
            "the URL has a user and no password: write user:password@host, or :password@host"
                .into(),
        );
    }
    Ok(info)
}
