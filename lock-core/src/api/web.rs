//! [`LockError`] as an HTTP response, for the features `axum` and `actix-web`.
//!
//! A response contains only what the HTTP client can act on. It names no key, holder or address.

use crate::{ErrorKind, LockError};

/// The response, independent of the framework.
struct ErrorResponse {
    status: u16,
    /// The value of `Retry-After`, in seconds, if the body did not run and a retry can succeed.
    retry_after: Option<&'static str>,
    text: &'static str,
}

impl ErrorResponse {
    fn new(error: &LockError) -> Self {
        let (status, retry_after, text) = match error.kind() {
            ErrorKind::Busy => (409, Some("1"), "The resource is busy. Try again."),
            ErrorKind::Unavailable => (503, Some("2"), "The service is unavailable. Try again."),
            _ if error.is_invalid_key() => (400, None, "The request is not valid."),
            _ => (500, None, "Internal server error."),
        };
        Self { status, retry_after, text }
    }

    /// The response replaces the error, so this is the last chance to record its cause.
    fn log_and_build(error: &LockError) -> Self {
        if error.kind() != ErrorKind::Busy && !error.is_invalid_key() {
            tracing::error!(target: "lock_core", key = error.key(), %error, "request failed");
        }
        Self::new(error)
    }
}

#[cfg(feature = "axum")]
mod for_axum {
    use axum_core::response::{AppendHeaders, IntoResponse, Response};
    use http::StatusCode;
    use http::header::RETRY_AFTER;

    use super::{ErrorResponse, LockError};

    fn get_status_code(response: &ErrorResponse) -> StatusCode {
        StatusCode::from_u16(response.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    /// 409 for `Busy` and 503 for `Unavailable`, both with `Retry-After`; 400 for an invalid
    /// key; 500 otherwise.
    impl IntoResponse for LockError {
        fn into_response(self) -> Response {
            let response = ErrorResponse::log_and_build(&self);
            let headers = AppendHeaders(response.retry_after.map(|after| (RETRY_AFTER, after)));
            (get_status_code(&response), headers, response.text).into_response()
        }
    }

    /// For handlers that return `Result<_, Response>`.
    impl From<LockError> for Response {
        fn from(error: LockError) -> Self {
            error.into_response()
        }
    }

    /// For handlers that return `Result<_, StatusCode>`, which cannot carry `Retry-After`.
    impl From<LockError> for StatusCode {
        fn from(error: LockError) -> Self {
            get_status_code(&ErrorResponse::log_and_build(&error))
        }
    }

    /// For handlers that return `Result<_, (StatusCode, String)>`, which cannot carry
    /// `Retry-After`.
    impl From<LockError> for (StatusCode, String) {
        fn from(error: LockError) -> Self {
            let response = ErrorResponse::log_and_build(&error);
            (get_status_code(&response), response.text.to_owned())
        }
    }
}

#[cfg(feature = "actix-web")]
mod for_actix {
    use actix_web::http::StatusCode;
    use actix_web::http::header::{ContentType, RETRY_AFTER};
    use actix_web::{HttpResponse, ResponseError};

    use super::{ErrorResponse, LockError};

    /// 409 for `Busy` and 503 for `Unavailable`, both with `Retry-After`; 400 for an invalid
    /// key; 500 otherwise.
    impl ResponseError for LockError {
        fn status_code(&self) -> StatusCode {
            StatusCode::from_u16(ErrorResponse::new(self).status)
                .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
        }

        fn error_response(&self) -> HttpResponse {
            let response = ErrorResponse::log_and_build(self);
            let mut builder = HttpResponse::build(self.status_code());
            if let Some(after) = response.retry_after {
                builder.insert_header((RETRY_AFTER, after));
            }
            builder.content_type(ContentType::plaintext()).body(response.text)
        }
    }
}
