//! Finds a server's port and opens a TCP connection to it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures_util::future::select_ok;
use piste_home::Browser;
use piste_model::{Error, Result};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UdpSocket, lookup_host};
use tokio::time::timeout;

/// After this much silence, the system starts to check that the server is still there.
const KEEPALIVE_TIME: Duration = Duration::from_secs(30);
/// A datagram may be lost, so the browser is asked this often, and given this long each time.
const BROWSER_TRIES: usize = 3;
const BROWSER_TIMEOUT: Duration = Duration::from_secs(1);
// The first bytes of the messages of the SQL Server Resolution Protocol.
const INSTANCE_REQUEST: u8 = 4;
const RESPONSE: u8 = 5;

/// Connects to whichever of the host's addresses answers first. Of those of an availability
/// group's listener, all but one never answer.
pub(crate) async fn connect(host: &str, port: u16, limit: Duration) -> io::Result<TcpStream> {
    let connecting = async {
        first_success(lookup_host((host, port)).await?.collect(), TcpStream::connect).await
    };
    let no_answer = |_| io::Error::other(format!("no answer within {} s", limit.as_secs()));
    let socket = timeout(limit, connecting).await.map_err(no_answer)??;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_TIME))?;
    Ok(socket)
}

/// Tries all addresses at once. If all fail, it returns the last error.
async fn first_success<T, F: Future<Output = io::Result<T>>>(
    addresses: Vec<SocketAddr>,
    attempt: impl Fn(SocketAddr) -> F,
) -> io::Result<T> {
    if addresses.is_empty() {
        return Err(io::Error::other("the name has no address"));
    }
    let attempts = addresses.into_iter().map(|address| Box::pin(attempt(address)));
    let (first, _others) = select_ok(attempts).await?;
    Ok(first)
}

/// Asks SQL Server Browser for a named instance's port, which may change at each restart.
pub(crate) async fn instance_port(host: &str, browser: &Browser) -> Result<u16> {
    let Browser { instance, port } = browser;
    let asking = async {
        let addresses = lookup_host((host, *port)).await?.collect();
        first_success(addresses, |address| ask_browser(address, instance)).await
    };
    // The service does not answer for an instance that it does not know.
    let answer = asking.await.map_err(|cause| {
        Error::transient(format!("SQL Server Browser on UDP port {port} gave no answer: {cause}"))
            .advice(
                "Check the instance's name and that the service runs, or give the instance's port",
            )
    })?;
    parse_port(&answer).ok_or_else(|| {
        Error::config("the instance takes no TCP connections")
            .advice("Enable TCP/IP for it in SQL Server Configuration Manager")
    })
}

async fn ask_browser(address: SocketAddr, instance: &str) -> io::Result<Vec<u8>> {
    let own: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((own, 0)).await?;
    socket.connect(address).await?;
    let request = [&[INSTANCE_REQUEST], instance.as_bytes(), &[0]].concat();
    let mut answer = vec![0; 4096];
    for _ in 0..BROWSER_TRIES {
        socket.send(&request).await?;
        if let Ok(received) = timeout(BROWSER_TIMEOUT, socket.recv(&mut answer)).await {
            answer.truncate(received?);
            return Ok(answer);
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// After its type and two bytes of length, an answer has `name;value;` for each property.
fn parse_port(answer: &[u8]) -> Option<u16> {
    let [RESPONSE, _, _, properties @ ..] = answer else { return None };
    let properties = String::from_utf8_lossy(properties);
    let words: Vec<_> = properties.split(';').collect();
    let tcp = words.chunks_exact(2).find(|pair| pair[0].eq_ignore_ascii_case("tcp"))?;
    tcp[1].parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instance_named_tcp_is_not_taken_for_the_protocol() {
        let answer = b"\x05\x40\x00ServerName;DB;InstanceName;tcp;Version;16.0;tcp;50123;;";
        assert_eq!(parse_port(answer), Some(50123));
        assert_eq!(parse_port(b"\x05\x10\x00ServerName;DB;np;pipe;;"), None);
    }

    #[tokio::test]
    async fn an_address_that_never_answers_does_not_hide_a_later_one() {
        let addresses: Vec<SocketAddr> =
            [1, 2, 3].map(|port| (Ipv4Addr::LOCALHOST, port).into()).into();
        let attempt = |address: SocketAddr| async move {
            match address.port() {
                1 => std::future::pending().await,
                2 => Err(io::ErrorKind::ConnectionRefused.into()),
                port => Ok(port),
            }
        };
        assert_eq!(first_success(addresses, attempt).await.unwrap(), 3);
    }
}
