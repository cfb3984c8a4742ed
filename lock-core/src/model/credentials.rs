//! Credentials that change while a client runs.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

pub(crate) type CredentialsProvider = Arc<
    dyn Fn() -> BoxFuture<'static, Result<Credentials, Box<dyn Error + Send + Sync>>> + Send + Sync,
>;

/// What a [credentials provider](crate::Builder::credentials_provider) returns.
#[derive(Clone)]
pub struct Credentials {
    pub(crate) username: Option<String>,
    pub(crate) password: String,
    pub(crate) expires_in: Option<Duration>,
}

impl Credentials {
    /// A user name, with its password or token.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Credentials {
        Credentials { username: Some(username.into()), ..Credentials::from_password(password) }
    }

    /// The password of the server's default user.
    pub fn from_password(password: impl Into<String>) -> Credentials {
        Credentials { username: None, password: password.into(), expires_in: None }
    }

    /// How long a token is still valid. After three quarters of that time, each Redis connection that
    /// uses it calls the provider again and reauthenticates.
    #[must_use]
    pub fn expires_in(self, lifetime: Duration) -> Credentials {
        Credentials { expires_in: Some(lifetime), ..self }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}
