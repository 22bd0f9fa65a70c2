//! Parses the values of flags such as `--max-lag 5m` and `--listen 9464`.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

/// Parses seconds, or a time with units such as `5m`.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = piste_home::parse_seconds(text.trim());
    match seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
        Some(duration) if !duration.is_zero() => Ok(duration),
        _ => Err("write a time above zero, such as 90s or 5m".to_owned()),
    }
}

/// Parses an address and a port, or a port alone, which is then on loopback.
pub(crate) fn parse_listen_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    if let Ok(port) = text.trim_start_matches("localhost").trim_start_matches(':').parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    text.parse()
        .map_err(|_| "write a port, or an address and a port such as 0.0.0.0:9464".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_above_zero_and_a_capital_m_is_minutes() {
        assert_eq!(parse_duration(" 1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_duration("5M"), Ok(Duration::from_secs(300)));
        for text in ["0", "0s", "-1", "nan", "soon"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_port_alone_is_on_loopback() {
        for text in ["9464", ":9464", "localhost:9464"] {
            assert_eq!(parse_listen_address(text).unwrap().to_string(), "127.0.0.1:9464");
        }
        assert_eq!(parse_listen_address("[::1]:80").unwrap().to_string(), "[::1]:80");
    }
}
