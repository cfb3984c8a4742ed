//! Splits a URL into the parts that all backends share. No error repeats text that could be a password.

use std::borrow::Cow;

use url::form_urlencoded;

use super::settings::is_known_parameter;

pub(crate) const ENCODE_PASSWORD_HINT: &str =
    "percent-encode the @, /, ?, #, & and % in a password (%40, %2F, %3F, %23, %26, %25)";

pub(crate) const UNKNOWN_SCHEME_ERROR: &str = "the URL must start with redis://, rediss://, \
    valkey://, unix://, redis+sentinel://, redis+cluster://, postgres://, zookeeper:// or memory://";

pub(crate) fn describe_missing_feature(feature: &str) -> String {
    format!(
        "this URL needs the `{feature}` feature of lock-core: add features = [\"{feature}\"] in Cargo.toml"
    )
}

pub(crate) struct BackendUrl {
    /// In lower case.
    pub(crate) scheme: String,
    /// The text between `://` and `?`: credentials, hosts and path.
    pub(crate) location: String,
    /// The names are in lower case.
    pub(crate) parameters: Vec<(String, String)>,
    /// The URL ends in `#insecure`.
    pub(crate) is_insecure: bool,
}

impl BackendUrl {
    pub(crate) fn parse(url: &str) -> Result<BackendUrl, String> {
        let url = BackendUrl::remove_quotes(url);
        let (scheme, rest) = url.split_once("://").ok_or_else(|| explain_missing_scheme(url))?;
        let (rest, fragment) =
            rest.split_once('#').map_or((rest, None), |(rest, fragment)| (rest, Some(fragment)));
        if fragment.is_some_and(|fragment| !fragment.eq_ignore_ascii_case("insecure")) {
            return Err(format!(
                "the URL has a # other than a final #insecure: {ENCODE_PASSWORD_HINT}"
            ));
        }
        // Parsed as one URL, the others would become part of `prefix`, and nothing would be excluded.
        if rest.contains("://") {
            return Err("the value has several URLs: pass them separately, or separate them with \
                        spaces in an environment variable"
                .into());
        }
        let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
        let parameters = parse_parameters(query)?;
        let after_credentials = location.rsplit('@').next().unwrap_or(location);
        let lacks_value =
            |parameter: &str| !parameter.trim().is_empty() && !parameter.contains('=');
        if after_credentials.contains(['=', '&'])
            || query.contains('?')
            || query.split('&').any(lacks_value)
        {
            return Err(format!(
                "write parameters as ?name=value&name=value, and {ENCODE_PASSWORD_HINT}"
            ));
        }
        let names =
            || parameters.iter().map(|(name, _)| name).filter(|name| is_known_parameter(name));
        if let Some(name) = names().find(|name| names().filter(|other| other == name).count() > 1) {
            return Err(format!("the URL sets `{name}` twice"));
        }
        Ok(BackendUrl {
            scheme: scheme.to_ascii_lowercase(),
            location: location.trim().into(),
            parameters,
            is_insecure: fragment.is_some(),
        })
    }

    /// Some env file readers keep the quotes around a value.
    pub(crate) fn remove_quotes(text: &str) -> &str {
        let text = text.trim();
        let unquote = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
        unquote('"').or_else(|| unquote('\'')).map_or(text, str::trim)
    }
}

fn explain_missing_scheme(text: &str) -> String {
    if text.contains(',') && text.contains('=') {
        "the value is a connection string, not a URL: write host:6380,password=secret,ssl=True as \
         rediss://:secret@host:6380, or with redis:// if it has no ssl=True"
            .into()
    } else {
        format!(
            "the value has no scheme: write host:6379 as redis://host:6379; {UNKNOWN_SCHEME_ERROR}"
        )
    }
}

fn parse_parameters(query: &str) -> Result<Vec<(String, String)>, String> {
    let normalize = |(name, value): (Cow<str>, Cow<str>)| {
        (name.trim().to_ascii_lowercase(), value.into_owned())
    };
    // A `+` is literal, as it is in the password before the host.
    let query = query.replace('+', "%2B");
    let parameters: Vec<_> = form_urlencoded::parse(query.as_bytes()).map(normalize).collect();
    // The rest of a password with an unencoded `?` would appear here.
    let has_stray_at_sign = |(name, value): &(String, String)| {
        name.contains('@') || (value.contains('@') && !is_known_parameter(name))
    };
    if parameters.iter().any(has_stray_at_sign) {
        return Err(format!("the URL has an @ after its ?: {ENCODE_PASSWORD_HINT}"));
    }
    // So would the rest of one with an unencoded `&`.
    let mut after_password = parameters
        .iter()
        .skip_while(|(name, _)| !["pass", "password", "sentinel_password"].contains(&&**name));
    if after_password.any(|(name, _)| !is_known_parameter(name)) {
        return Err(format!(
            "the URL has an unknown parameter after a password: {ENCODE_PASSWORD_HINT}"
        ));
    }
    Ok(parameters)
}
