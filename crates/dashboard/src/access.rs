//! Decides whether a request is answered. No I/O.

use std::net::{IpAddr, SocketAddr};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::http::uri::Authority;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// Who may see the dashboard.
#[derive(Clone, Default)]
pub struct Access {
    /// If present, each request has to bring it.
    pub token: Option<String>,
    /// The names under which it may be reached, besides `localhost` and addresses.
    pub host_names: Vec<String>,
    /// `/metrics` is served to anyone.
    pub has_open_metrics: bool,
}

/// Why a request is not answered.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The server can be reached from other hosts, and has no token to ask for.
    NoTokenIsSet,
    /// A page of another site may have pointed its own name at this address.
    UnknownHost,
    WrongToken,
}

/// The parts of a request that decide its access.
pub(crate) struct Credentials<'a> {
    pub(crate) path: &'a str,
    pub(crate) host: &'a str,
    pub(crate) authorization: &'a str,
}

impl Access {
    /// Whether a server at this address would need a token, and has none.
    pub fn lacks_token_for(&self, address: SocketAddr) -> bool {
        self.token.is_none() && !address.ip().is_loopback()
    }

    pub(crate) fn check(
        &self,
        address: SocketAddr,
        request: &Credentials<'_>,
    ) -> Result<(), Refusal> {
        if self.has_open_metrics && request.path == "/metrics" {
            Ok(())
        } else if self.lacks_token_for(address) {
            Err(Refusal::NoTokenIsSet)
        } else if !self.knows_host(request.host) {
            Err(Refusal::UnknownHost)
        } else if self.token.as_ref().is_some_and(|token| !brings(request.authorization, token)) {
            Err(Refusal::WrongToken)
        } else {
            Ok(())
        }
    }

    fn knows_host(&self, header: &str) -> bool {
        let Some(authority) = header.parse::<Authority>().ok().filter(|_| !header.contains('@'))
        else {
            return false;
        };
        let host = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
        let mut names = self.host_names.iter().map(|name| name.trim()).chain(["localhost"]);
        host.parse::<IpAddr>().is_ok() || names.any(|name| name.eq_ignore_ascii_case(host))
    }
}

/// Whether the header has the token: as a bearer's, or as the password of any user.
fn brings(authorization: &str, token: &str) -> bool {
    let is_token = |given: &[u8]| verify_slices_are_equal(given, token.as_bytes()).is_ok();
    let (scheme, value) = authorization.split_once(' ').unwrap_or_default();
    match scheme.to_lowercase().as_str() {
        "bearer" => is_token(value.trim().as_bytes()),
        "basic" => {
            let login = BASE64_STANDARD.decode(value.trim()).unwrap_or_default();
            login.splitn(2, |&byte| byte == b':').nth(1).is_some_and(is_token)
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(
        access: &Access,
        address: &str,
        path: &str,
        host: &str,
        authorization: &str,
    ) -> Result<(), Refusal> {
        access.check(address.parse().unwrap(), &Credentials { path, host, authorization })
    }

    #[test]
    fn only_addresses_and_known_names_are_hosts() {
        let access = Access { host_names: vec!["Ops.Example".into()], ..Access::default() };
        for host in ["localhost:1", "127.0.0.1", "[::1]:9", "ops.example.:80"] {
            assert_eq!(check(&access, "127.0.0.1:1", "/", host, ""), Ok(()), "{host}");
        }
        for host in ["", "other.example", "localhost.other.example", "other.example@localhost"] {
            assert_eq!(
                check(&access, "127.0.0.1:1", "/", host, ""),
                Err(Refusal::UnknownHost),
                "{host}"
            );
        }
    }

    #[test]
    fn beyond_loopback_only_open_metrics_need_no_token() {
        let mut access = Access { has_open_metrics: true, ..Access::default() };
        assert_eq!(check(&access, "0.0.0.0:1", "/metrics", "any.example", ""), Ok(()));
        assert_eq!(
            check(&access, "0.0.0.0:1", "/api/status", "localhost", ""),
            Err(Refusal::NoTokenIsSet)
        );
        access.token = Some("se:cret".into());
        let basic = format!("Basic {}", BASE64_STANDARD.encode("anyone:se:cret"));
        for header in ["Bearer se:cret", &basic] {
            assert_eq!(check(&access, "0.0.0.0:1", "/", "localhost", header), Ok(()));
        }
        for header in ["", "Bearer se:cre", "Basic se:cret", "se:cret"] {
            assert_eq!(
                check(&access, "0.0.0.0:1", "/", "localhost", header),
                Err(Refusal::WrongToken)
            );
        }
    }
}
