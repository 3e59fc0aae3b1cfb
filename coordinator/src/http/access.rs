//! Who may use the server, and who may change the cluster.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use ring::digest::{SHA256, digest};

use super::error::ApiError;
use crate::scheduler::ClientId;

/// Only digests are kept, and comparing those doesn't tell by its time how much of a guess was right.
#[derive(Default)]
pub struct Keys(Vec<Vec<u8>>);

impl Keys {
    pub fn new(keys: &[String]) -> Self {
        Self(keys.iter().map(|key| digest(&SHA256, key.as_bytes()).as_ref().to_vec()).collect())
    }

    /// The index of the key that the headers carry.
    fn find(&self, headers: &HeaderMap) -> Option<usize> {
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key.trim_ascii());
        let mut given = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        given.find_map(|key| self.0.iter().position(|known| known == digest(&SHA256, key).as_ref()))
    }
}

#[derive(Default)]
pub struct Access {
    /// With none, a client needs no key.
    pub api_keys: Keys,
    /// These also change the cluster.
    pub admin_keys: Keys,
    /// The web pages that may call the server from a browser. `*` is all.
    pub origins: Vec<String>,
    /// The names that a server with no API key answers to, beside `localhost` and IP addresses. `*` is all.
    pub hosts: Vec<String>,
    /// Whether only this machine can connect.
    pub is_loopback: bool,
}

impl Access {
    /// The client that sent the request. A probe needs no key.
    pub(crate) fn admit(&self, request: &Request, is_probe: bool) -> Result<ClientId, ApiError> {
        let headers = request.headers();
        let api_keys = self.api_keys.0.len();
        let admin = || self.admin_keys.find(headers).map(|index| api_keys.max(1) + index);
        match self.api_keys.find(headers).or_else(admin) {
            Some(index) => Ok(ClientId(index)),
            None if api_keys == 0 => self.check_site(request).map(|()| ClientId::default()),
            None if is_probe => Ok(ClientId::default()),
            None => {
                let message = "send one of this server's API keys as `Authorization: Bearer KEY` or `x-api-key: KEY`";
                Err(ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"))
            }
        }
    }

    /// On a private server with no keys at all, the only client is its operator.
    pub(super) fn check_admin(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let is_private = self.is_loopback && self.api_keys.0.is_empty();
        let message = match self.admin_keys.find(headers) {
            Some(_) => return Ok(()),
            None if !self.admin_keys.0.is_empty() => "changing the cluster needs this server's admin key (--admin-key)",
            None if is_private => return Ok(()),
            None => "changing the cluster needs an admin key, and this server has none; serve with --admin-key",
        };
        Err(ApiError::new(StatusCode::FORBIDDEN, message).code("admin_key_required"))
    }

    /// Any web page can make a browser post here, and the request then has that page's `Origin`. A page can also
    /// point its own name at this address (DNS rebinding), and the request then has that name as its `Host`.
    fn check_site(&self, request: &Request) -> Result<(), ApiError> {
        let text = |name| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let refusal = |code, message: String| Err(ApiError::new(StatusCode::FORBIDDEN, message).code(code));
        // HTTP/2 has the host in the URI.
        let host = request.uri().authority().map(|authority| authority.as_str().into()).or(text(header::HOST));
        if let Some(host) = host.as_deref().filter(|host| !self.answers_to(host)) {
            let advice = "serve with --allowed-hosts, or with --api-key";
            return refusal("host_not_allowed", format!("this server doesn't answer to the host {host:?}; {advice}"));
        }
        let is_own = |origin: &str| {
            let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
            authority.zip(host.as_deref()).is_some_and(|(authority, host)| authority.eq_ignore_ascii_case(host))
        };
        match text(header::ORIGIN) {
            Some(origin) if !is_own(&origin) && !lists(&self.origins, &origin) => refusal(
                "origin_not_allowed",
                format!("pages from {origin:?} may not call this server; serve with --allowed-origins"),
            ),
            _ => Ok(()),
        }
    }

    fn answers_to(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        // No DNS server has a say in where these lead.
        let is_fixed = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name == "localhost"
            || name.ends_with(".localhost");
        is_fixed || lists(&self.hosts, &name)
    }
}

fn lists(allowed: &[String], text: &str) -> bool {
    allowed.iter().any(|entry| entry == "*" || entry.eq_ignore_ascii_case(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_is_open_to_a_network_lets_nobody_change_the_cluster() {
        let may = |is_loopback| Access { is_loopback, ..Access::default() }.check_admin(&HeaderMap::new()).is_ok();
        assert_eq!([true, false].map(may), [true, false]);
    }

    #[test]
    fn the_host_of_an_http2_request_is_in_its_uri() {
        let admits = |uri: &str| {
            Access::default().admit(&Request::builder().uri(uri).body(Default::default()).unwrap(), false).is_ok()
        };
        assert_eq!(["http://localhost:1/", "http://rebound.example:1/"].map(admits), [true, false]);
    }
}
