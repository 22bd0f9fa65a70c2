//! HTTP with retries. Proxies come from `HTTPS_PROXY` and `NO_PROXY`.

use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use piste_home::Tls;
use piste_model::{Error, Result};
use reqwest::{Certificate, Client, RequestBuilder, StatusCode};

const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(16);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a request may take. Snowflake answers a running query within 45 seconds, with an
/// address to poll.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// How often a request is usually sent again after a transient error.
pub(crate) const RETRIES: u32 = 6;

/// A response that has been read to its end.
pub(crate) struct HttpResponse {
    pub(crate) status: StatusCode,
    pub(crate) body: Bytes,
    /// Present if another host has answered than the one that was asked.
    pub(crate) redirect: Option<Redirect>,
}

/// The hosts at the two ends of a redirect. The second gets no `Authorization` header.
pub(crate) struct Redirect {
    pub(crate) from: String,
    pub(crate) to: String,
}

/// Builds a client that checks certificates as the `tls` setting says.
pub(super) fn client(tls: &Tls) -> Result<Client> {
    let builder = Client::builder()
        .user_agent(concat!("piste/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(REQUEST_TIMEOUT);
    let builder = match tls {
        Tls::Verify { authorities: Some(path) } => builder.tls_certs_merge(read_authorities(path)?),
        Tls::Trust => builder.tls_danger_accept_invalid_certs(true),
        Tls::Verify { authorities: None } | Tls::Off => builder,
    };
    builder.build().map_err(|cause| Error::config(root_cause(&cause)))
}

fn read_authorities(path: &Path) -> Result<Vec<Certificate>> {
    let pem = std::fs::read(path).map_err(|cause| Error::file("read tlsca", path, &cause))?;
    match Certificate::from_pem_bundle(&pem) {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(Error::config(format!("tlsca: {} holds no PEM certificate", path.display()))),
    }
}

/// Sends a request, and again after each transient error, up to `retries` times.
/// `build` makes the request anew for each attempt, whose number it is given, from zero.
pub(crate) async fn send(
    retries: u32,
    build: impl Fn(u32) -> Result<RequestBuilder>,
) -> Result<HttpResponse> {
    let mut attempt = 0;
    loop {
        let error = match send_once(build(attempt)?).await {
            Err(error) if error.is_transient() && attempt < retries => error,
            outcome => return outcome,
        };
        let pause = backoff(attempt);
        tracing::warn!("{error} (sending again in {:.1} s)", pause.as_secs_f64());
        tokio::time::sleep(pause).await;
        attempt += 1;
    }
}

/// The pause after a failed attempt. It doubles each time, less a random part of up to half.
fn backoff(attempt: u32) -> Duration {
    let longest = (MIN_BACKOFF * (1 << attempt)).min(MAX_BACKOFF);
    let jitter = 0.5 + fastrand::f64() / 2.0;
    longest.mul_f64(jitter)
}

async fn send_once(request: RequestBuilder) -> Result<HttpResponse> {
    let (client, request) = request.build_split();
    let request = request.map_err(transport_error)?;
    let asked_host = request.url().host_str().unwrap_or_default().to_owned();
    let response = client.execute(request).await.map_err(transport_error)?;
    let host = response.url().host_str().unwrap_or_default().to_owned();
    let status = response.status();
    let is_transient = status.is_server_error()
        || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS);
    if is_transient {
        return Err(Error::transient(format!("{host} answered {status}")));
    }
    let body = response.bytes().await.map_err(transport_error)?;
    let redirect = (host != asked_host).then_some(Redirect { from: asked_host, to: host });
    Ok(HttpResponse { status, body, redirect })
}

/// The error for a request that got no answer.
fn transport_error(cause: reqwest::Error) -> Error {
    // Only the host is named, since the rest of an address may hold a signature.
    let host = cause.url().and_then(|url| url.host_str()).unwrap_or("the server").to_owned();
    let message = format!("no answer from {host}: {}", root_cause(&cause.without_url()));
    // The TLS error is found by its text: it lies inside I/O errors, which hide it from `source`.
    if message.contains("invalid peer certificate") {
        return Error::config(message).advice(
            "Name a PEM file with its authority's certificate in tlsca, \
             or skip the check with tls=trust",
        );
    }
    Error::transient(message)
}

/// The message of an error's innermost cause, which says the most.
fn root_cause(mut error: &(dyn std::error::Error + 'static)) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}
