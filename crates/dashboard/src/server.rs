//! Serves the page, its JSON and the metrics over HTTP.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use axum::extract::{Query, Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use piste_home::Home;
use piste_model::{Error, Result};
use piste_ops::{Stores, metrics};
use serde::Deserialize;

use crate::access::{Access, Credentials, Refusal};
use crate::history::{History, Range};
use crate::overview::Overview;
use crate::tables::Tables;

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The page's files: each one's path, type and content.
const FILES: [(&str, &str, &str); 11] = [
    ("/", HTML, include_str!("../page/index.html")),
    ("/style.css", CSS, include_str!("../page/style.css")),
    ("/main.js", SCRIPT, include_str!("../page/main.js")),
    ("/dom.js", SCRIPT, include_str!("../page/dom.js")),
    ("/format.js", SCRIPT, include_str!("../page/format.js")),
    ("/overview.js", SCRIPT, include_str!("../page/overview.js")),
    ("/charts.js", SCRIPT, include_str!("../page/charts.js")),
    ("/tables.js", SCRIPT, include_str!("../page/tables.js")),
    ("/uplot/uPlot.iife.min.js", SCRIPT, include_str!("../page/uplot/uPlot.iife.min.js")),
    ("/uplot/uPlot.min.css", CSS, include_str!("../page/uplot/uPlot.min.css")),
    ("/uplot/LICENSE", "text/plain; charset=utf-8", include_str!("../page/uplot/LICENSE")),
];

/// They keep the page from reaching any other host, and any other site from using the page.
const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

/// So many requests read the home at a time, however many pages are open.
const MAX_READERS: usize = 2;

struct Site {
    stores: Stores,
    access: Access,
    address: SocketAddr,
}

/// Serves on a thread of its own. Returns the address that it listens on.
pub fn serve(home: &Home, address: SocketAddr, mut access: Access) -> Result<SocketAddr> {
    let cannot_listen =
        |cause| Error::config(format!("--listen: cannot listen on {address}: {cause}"));
    let listener = TcpListener::bind(address).map_err(cannot_listen)?;
    listener.set_nonblocking(true).map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;
    if !address.ip().is_loopback() {
        access.host_names.push(rustix::system::uname().nodename().to_string_lossy().into_owned());
    }
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime =
        builder.enable_all().max_blocking_threads(MAX_READERS).build().map_err(Error::transient)?;
    let router = router(Arc::new(Site { stores: Stores::new(home), access, address }));
    std::thread::spawn(move || {
        let serving =
            async { axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await };
        if let Err(cause) = runtime.block_on(serving) {
            tracing::error!("the dashboard has stopped: {cause}");
        }
    });
    Ok(address)
}

/// The address for a browser on this machine.
pub fn url_of(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}/")
}

#[derive(Deserialize)]
struct HistoryQuery {
    #[serde(default)]
    range: Range,
}

fn router(site: Arc<Site>) -> Router {
    let all_status = |stores: &Stores| stores.status(|_| true, None);
    let metrics = move |stores: &Stores| {
        let text = metrics::text(&all_status(stores)?.processes)?;
        Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text))
    };
    let history = |site, Query(HistoryQuery { range })| {
        answer(site, move |stores| History::read(stores.home(), range).map(Json))
    };
    let mut router = Router::new()
        .route(
            "/api/status",
            get(move |site| answer(site, move |stores| all_status(stores).map(Json))),
        )
        .route("/api/overview", get(|site| answer(site, |stores| Overview::read(stores).map(Json))))
        .route("/api/tables", get(|site| answer(site, |stores| Tables::read(stores).map(Json))))
        .route("/api/history", get(history))
        .route("/metrics", get(move |site| answer(site, metrics)));
    for (path, content_type, content) in FILES {
        router = router
            .route(path, get(async move || ([(header::CONTENT_TYPE, content_type)], content)));
    }
    let not_found = async || {
        (StatusCode::NOT_FOUND, "The dashboard is at /, and the metrics are at /metrics\n")
    };
    router
        .fallback(not_found)
        .layer(middleware::from_fn_with_state(site.clone(), guard))
        .with_state(site)
}

/// Answers with what `read` makes of the home's files, and of those in its stores.
async fn answer<R: IntoResponse>(
    State(site): State<Arc<Site>>,
    read: impl FnOnce(&Stores) -> Result<R> + Send + 'static,
) -> Response {
    let reading =
        tokio::task::spawn_blocking(move || read(&site.stores).map(IntoResponse::into_response));
    let outcome = reading.await.map_err(Error::internal).flatten();
    outcome.unwrap_or_else(|error| {
        (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response()
    })
}

async fn guard(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    let mut response = match check(&site, &request) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refuse(&refusal),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn check(site: &Site, request: &Request) -> Result<(), Refusal> {
    let text_of = |name| {
        request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    };
    let credentials = Credentials {
        path: request.uri().path(),
        host: text_of(header::HOST),
        authorization: text_of(header::AUTHORIZATION),
    };
    site.access.check(site.address, &credentials)
}

fn refuse(refusal: &Refusal) -> Response {
    match refusal {
        Refusal::NoTokenIsSet => {
            let text = "Beyond loopback the dashboard needs --token. The metrics are at /metrics\n";
            (StatusCode::FORBIDDEN, text).into_response()
        }
        Refusal::UnknownHost => {
            let text = "Use the server's address, or allow this name with --allow-host\n";
            (StatusCode::FORBIDDEN, text).into_response()
        }
        Refusal::WrongToken => {
            let challenge =
                [(header::WWW_AUTHENTICATE, "Basic realm=\"piste\", charset=\"UTF-8\"")];
            let text = "Give the token as the password, with any user name\n";
            (StatusCode::UNAUTHORIZED, challenge, text).into_response()
        }
    }
}
