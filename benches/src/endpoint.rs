//! A running backend, and the URL that reaches it through latency proxies.

use std::any::Any;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lock_test_support::{Deployment, PostgresServer, Server, wait_until};

use crate::job::QUORUM_SEPARATOR;
use crate::latency_proxy::LatencyProxy;

pub(crate) struct Endpoint {
    pub(crate) url: String,
    /// The product and its version.
    pub(crate) server_name: String,
    proxies: Vec<LatencyProxy>,
    /// Stops the servers on drop.
    fixture: Box<dyn Any>,
}

impl Endpoint {
    /// Replaces each of `ports` in `url` with a proxy's. Without a `delay`, there are no proxies.
    pub(crate) fn new(
        fixture: impl Any,
        server_name: String,
        mut url: String,
        ports: &[u16],
        delay: Option<Duration>,
    ) -> Result<Self> {
        let mut proxies = Vec::new();
        if let Some(delay) = delay {
            for &port in ports {
                let proxy = LatencyProxy::start(port, delay)?;
                let address = format!("127.0.0.1:{port}");
                ensure!(url.contains(&address), "the URL of {server_name} has no {address}");
                url = url.replace(&address, &format!("127.0.0.1:{}", proxy.port));
                proxies.push(proxy);
            }
        }
        Ok(Self { url, server_name, proxies, fixture: Box::new(fixture) })
    }

    pub(crate) fn from_redis(deployment: Deployment, delay: Option<Duration>) -> Result<Self> {
        let info: redis::InfoDict = deployment.nodes()[0].try_query(&["INFO"])?;
        let server_name = match info.get::<String>("valkey_version") {
            Some(version) => format!("Valkey {version}"),
            None => format!("Redis {}", info.get::<String>("redis_version").unwrap_or_default()),
        };
        let url = deployment.urls().join(QUORUM_SEPARATOR);
        // Clients do not connect to replicas.
        let ports: Vec<_> = deployment.find_primaries().into_iter().map(Server::port).collect();
        let endpoint = Self::new(deployment, server_name, url, &ports, delay)?;
        if info.get("cluster_enabled") == Some(1) {
            endpoint.announce_proxy_ports()?;
        }
        Ok(endpoint)
    }

    /// Cluster clients connect to the ports in the slot map, which would bypass the proxies.
    fn announce_proxy_ports(&self) -> Result<()> {
        let nodes = self.get_redis_nodes();
        for (node, proxy) in nodes.iter().zip(&self.proxies) {
            let port = proxy.port.to_string();
            node.try_query::<()>(&["CONFIG", "SET", "cluster-announce-port", &port])?;
        }
        wait_until("every node announces the proxies' ports", || {
            nodes.iter().all(|node| {
                let members: String = node.query(&["CLUSTER", "NODES"]);
                self.proxies.iter().all(|proxy| members.contains(&format!(":{}@", proxy.port)))
            })
        });
        Ok(())
    }

    /// Empty for another backend.
    pub(crate) fn get_redis_nodes(&self) -> &[Server] {
        self.fixture.downcast_ref().map_or(&[], Deployment::nodes)
    }

    pub(crate) fn get_postgres_server(&self) -> Option<&PostgresServer> {
        self.fixture.downcast_ref()
    }

    /// Also returns the CPU seconds that all nodes spent during `run`, if the backend is Redis.
    pub(crate) fn measure_cpu<T>(
        &self,
        run: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Option<f64>)> {
        let nodes = self.get_redis_nodes();
        let read_total = || nodes.iter().map(read_cpu_seconds).sum::<Result<f64>>();
        let (before, value, after) = (read_total()?, run()?, read_total()?);
        Ok((value, (!nodes.is_empty()).then_some(after - before)))
    }
}

/// Returns the user and system CPU time.
pub(crate) fn read_cpu_seconds(server: &Server) -> Result<f64> {
    let get_field = read_info(server, "cpu")?;
    Ok(get_field("used_cpu_user")? + get_field("used_cpu_sys")?)
}

/// Returns a function that looks up the numeric fields of an `INFO` section.
pub(crate) fn read_info(
    server: &Server,
    section: &str,
) -> Result<impl Fn(&str) -> Result<f64> + use<>> {
    let info: redis::InfoDict = server.try_query(&["INFO", section])?;
    Ok(move |field: &str| info.get(field).with_context(|| format!("no {field} in INFO")))
}
