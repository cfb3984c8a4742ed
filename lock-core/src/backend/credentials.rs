//! Calls the application's credentials provider.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::timeout;

use crate::model::{BackendError, BackendErrorKind, Credentials, CredentialsProvider};

pub(crate) async fn fetch_credentials(
    provider: Option<&CredentialsProvider>,
    response_timeout: Duration,
) -> Result<Option<Credentials>, BackendError> {
    let Some(provider) = provider else { return Ok(None) };
    // A panic would otherwise end the driver, and with it all renewals.
    let fetch = AssertUnwindSafe(async { provider().await }).catch_unwind();
    let max_wait = response_timeout / 2;
    let cause = match timeout(max_wait, fetch).await {
        Ok(Ok(Ok(credentials))) => return Ok(Some(credentials)),
        Ok(Ok(Err(error))) => format!("failed: {error}"),
        Ok(Err(_)) => "panicked".into(),
        Err(_) => format!("did not complete within {max_wait:?} (response_timeout / 2)"),
    };
    Err(BackendError::new(BackendErrorKind::Unreachable, format!("credentials_provider {cause}")))
}
