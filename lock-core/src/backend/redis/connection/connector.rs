//! Opens authenticated sockets, and keeps them authenticated while tokens expire.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, RedisConnectionInfo, RedisFuture, cmd,
};
use tokio::time::sleep;

use super::Connection;
use crate::backend::fetch_credentials;
use crate::backend::redis::errors;
use crate::model::{BackendError, BackendErrorKind, Credentials, CredentialsProvider};
use crate::runtime::{ApplicationRuntime, BackgroundTask};
use crate::telemetry;

/// Limits the calls to a provider that fails, or that returns a token which is about to expire.
const MIN_REAUTHENTICATION_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) struct Connector {
    pub(crate) response_timeout: Duration,
    pub(crate) credentials_provider: Option<CredentialsProvider>,
    pub(crate) tls_server_name: Option<String>,
}

impl Connector {
    /// With a `runtime`, the socket belongs to it, and the caller must enforce a timeout.
    pub(super) async fn connect(
        self,
        mut info: ConnectionInfo,
        config: AsyncConnectionConfig,
        runtime: Option<Arc<ApplicationRuntime>>,
    ) -> Result<Connection, BackendError> {
        let credentials = self.fetch_credentials().await?;
        if let Some(credentials) = &credentials {
            let settings = replace_credentials(info.redis_settings(), credentials);
            info = info.set_redis_settings(settings);
        }
        let connection_timeout = runtime.is_none().then_some(self.response_timeout);
        let mut config =
            config.set_connection_timeout(connection_timeout).set_response_timeout(None);
        let mut address = info.addr().clone();
        if let (ConnectionAddr::TcpTls { host, .. }, Some(server_name)) =
            (&mut address, &self.tls_server_name)
        {
            // redis-rs verifies the host that it resolves.
            config = config
                .set_dns_resolver(FixedHostResolver(std::mem::replace(host, server_name.clone())));
        }
        let client = redis::Client::open(info.clone().set_addr(address));
        let connect =
            async move { client?.get_multiplexed_async_connection_with_config(&config).await };
        let socket = match runtime {
            Some(runtime) => runtime.open_socket(connect).await.ok_or_else(|| {
                BackendError::new(BackendErrorKind::Unreachable, "the runtime cannot open a socket")
            })?,
            None => connect.await,
        };
        let socket = socket.map_err(|error| errors::classify_connect_error(&info, &error))?;
        let lifetime = credentials.and_then(|credentials| credentials.expires_in);
        let task = lifetime.map(|lifetime| {
            BackgroundTask::spawn(self.reauthenticate_periodically(socket.clone(), lifetime))
        });
        Ok(Connection::new(socket, task))
    }

    async fn fetch_credentials(&self) -> Result<Option<Credentials>, BackendError> {
        fetch_credentials(self.credentials_provider.as_ref(), self.response_timeout).await
    }

    async fn reauthenticate_periodically(
        self,
        mut socket: MultiplexedConnection,
        mut lifetime: Duration,
    ) {
        let mut is_failing = false;
        loop {
            sleep((lifetime / 4 * 3).max(MIN_REAUTHENTICATION_INTERVAL)).await;
            match self.reauthenticate(&mut socket).await {
                Ok(Some(new_lifetime)) => (lifetime, is_failing) = (new_lifetime, false),
                Ok(None) => return,
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!(target: telemetry::TARGET, cause = &*error.message, "reauthentication failed");
                    }
                    lifetime /= 4;
                }
            }
        }
    }

    /// Returns the lifetime of the new credentials, or `None` if there is no need to repeat this.
    async fn reauthenticate(
        &self,
        socket: &mut MultiplexedConnection,
    ) -> Result<Option<Duration>, BackendError> {
        let Some(credentials) = self.fetch_credentials().await? else { return Ok(None) };
        let mut command = cmd("AUTH");
        command.arg(&credentials.username).arg(&credentials.password);
        match command.exec_async(socket).await {
            Ok(()) => Ok(credentials.expires_in),
            // The next request replaces the connection.
            Err(error) if error.is_io_error() => Ok(None),
            Err(error) => {
                Err(errors::remove_password(errors::classify_reply(&error), &credentials.password))
            }
        }
    }
}

fn replace_credentials(
    settings: &RedisConnectionInfo,
    credentials: &Credentials,
) -> RedisConnectionInfo {
    let replaced = RedisConnectionInfo::default().set_skip_set_lib_name().set_db(settings.db());
    let replaced = replaced.set_protocol(settings.protocol()).set_password(&credentials.password);
    match &credentials.username {
        Some(username) => replaced.set_username(username),
        None => replaced,
    }
}

/// Resolves every name to the addresses of one host.
struct FixedHostResolver(String);

impl AsyncDNSResolver for FixedHostResolver {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((&*self.0, port)).await?) as _) })
    }
}
