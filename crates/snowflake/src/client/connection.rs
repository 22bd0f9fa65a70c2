//! Sends requests to Snowflake on behalf of one login, and renews its token when that expires.

use std::sync::Arc;
use std::time::Duration;

use piste_home::Snowflake;
use piste_model::{Error, Result};
use reqwest::header::{ACCEPT, AUTHORIZATION};
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use uuid::Uuid;

use super::reply::{Reply, TOKEN_EXPIRED};
use super::{endpoint, http, login};
use crate::names::quote_setting;

/// The media type that most requests accept.
pub(super) const SNOWFLAKE_MEDIA_TYPE: &str = "application/snowflake";
/// The pause before the one retry of a login.
const LOGIN_PAUSE: Duration = Duration::from_millis(750);

/// One call of Snowflake's API.
pub(super) struct Request<'a> {
    pub(super) path: &'a str,
    /// Retries keep this id, by which Snowflake runs a statement only once.
    pub(super) id: Uuid,
    /// Without a body, the request is a GET.
    pub(super) body: Option<&'a Value>,
    pub(super) accept: &'a str,
    pub(super) retries: u32,
}

impl<'a> Request<'a> {
    pub(super) fn post(path: &'a str, body: &'a Value) -> Self {
        Self {
            path,
            id: Uuid::new_v4(),
            body: Some(body),
            accept: SNOWFLAKE_MEDIA_TYPE,
            retries: http::RETRIES,
        }
    }

    /// A POST that is not worth a retry.
    pub(super) fn post_once(path: &'a str, body: &'a Value) -> Self {
        Self { retries: 0, ..Self::post(path, body) }
    }
}

/// The credentials that a login is given. Both are empty before it.
#[derive(Default)]
struct Tokens {
    /// Goes with each request, and soon expires.
    session: String,
    /// Renews the session token.
    master: String,
}

/// The HTTP client and tokens of one login, which its statements and its heartbeat share.
pub(super) struct ApiConnection {
    pub(super) http: Client,
    base_url: Url,
    tokens: Mutex<Tokens>,
}

impl ApiConnection {
    /// Sets up the client. Nothing is sent yet.
    pub(super) fn new(settings: &Snowflake) -> Result<Self> {
        Ok(Self {
            http: http::client(&settings.tls)?,
            base_url: endpoint::base_url(settings)?,
            tokens: Mutex::default(),
        })
    }

    /// Logs in and keeps the tokens. The reply describes the new session.
    pub(super) async fn login(&self, settings: &Snowflake) -> Result<Reply> {
        let mut url = self.url("/session/v1/login-request")?;
        url.query_pairs_mut().append_pair("databaseName", &quote_setting(&settings.database));
        if let Some(warehouse) = &settings.warehouse {
            url.query_pairs_mut().append_pair("warehouse", &quote_setting(warehouse));
        }
        if let Some(role) = &settings.role {
            url.query_pairs_mut().append_pair("roleName", &quote_setting(role));
        }
        // Each attempt has its own body, since a signed token lasts less long than a request may.
        let attempt = async || {
            self.send(&Request::post_once(url.as_str(), &login::body(settings)?), None).await
        };
        let reply = match attempt().await {
            Err(error) if error.is_transient() => {
                tracing::warn!("{error} (logging in again)");
                tokio::time::sleep(LOGIN_PAUSE).await;
                attempt().await?
            }
            outcome => outcome?,
        };
        if !reply.success {
            // Never transient: trying a rejected login again could lock the user out.
            let advice = login::advice(settings, &reply);
            return Err(Error::config(Error::from(reply)).advice(advice));
        }
        *self.tokens.lock().await = Tokens {
            session: reply.text("token").to_owned(),
            master: reply.text("masterToken").to_owned(),
        };
        Ok(reply)
    }

    /// Sends a request with the session token. If that has expired, renews it and sends again.
    pub(super) async fn call(&self, request: &Request<'_>) -> Result<Reply> {
        let token = self.tokens.lock().await.session.clone();
        let reply = self.send(request, Some(&token)).await?;
        if !reply.has_code(&TOKEN_EXPIRED) {
            return Ok(reply);
        }
        let renewed_token = self.renew_token(&token).await?;
        self.send(request, Some(&renewed_token)).await
    }

    /// Returns a session token in place of one that has expired.
    async fn renew_token(&self, expired_token: &str) -> Result<String> {
        let mut tokens = self.tokens.lock().await;
        // Another request may have renewed it meanwhile.
        if tokens.session == expired_token {
            let body = json!({ "oldSessionToken": expired_token, "requestType": "RENEW" });
            let request = Request::post("/session/token-request", &body);
            let reply = self.send(&request, Some(&tokens.master)).await?;
            if !reply.success {
                return Err(Error::transient(Error::from(reply)));
            }
            *tokens = Tokens {
                session: reply.text("sessionToken").to_owned(),
                master: reply.text("masterToken").to_owned(),
            };
        }
        Ok(tokens.session.clone())
    }

    /// Sends heartbeats for ever, so that an idle session does not lapse. They need no warehouse.
    pub(super) async fn keep_alive(self: Arc<Self>, interval: Duration) {
        loop {
            tokio::time::sleep(interval).await;
            // A failure is ignored: a session that is lost shows at its next statement.
            let _ = self.call(&Request::post_once("/session/heartbeat", &json!({}))).await;
        }
    }

    /// Resolves a path, and refuses one that leads to another host.
    fn url(&self, path: &str) -> Result<Url> {
        match self.base_url.join(path) {
            Ok(url) if url.origin() == self.base_url.origin() => Ok(url),
            _ => Err(Error::transient("Snowflake gave an address on another host")),
        }
    }

    /// Sends a request, with retries, and parses the reply. Only a login has no token.
    async fn send(&self, request: &Request<'_>, token: Option<&str>) -> Result<Reply> {
        let build = |attempt| self.build_attempt(request, token, attempt);
        let response = http::send(request.retries, build).await?;
        if let Ok(reply) = serde_json::from_slice(&response.body) {
            return Ok(reply);
        }
        let host = self.base_url.authority();
        let problem = format!("{host} answered {} with no reply of Snowflake's", response.status);
        let is_login = token.is_none();
        if is_login && response.status != StatusCode::OK {
            return Err(Error::config(problem).advice("Check account, region and url"));
        }
        Err(Error::transient(problem))
    }

    fn build_attempt(
        &self,
        request: &Request<'_>,
        token: Option<&str>,
        attempt: u32,
    ) -> Result<RequestBuilder> {
        let url = self.url(request.path)?;
        let mut builder = match request.body {
            Some(body) => self.http.post(url).json(body),
            None => self.http.get(url),
        };
        builder = builder.query(&[("requestId", request.id), ("request_guid", Uuid::new_v4())]);
        if attempt > 0 {
            builder = builder.query(&[("retry", "true"), ("retryCount", &attempt.to_string())]);
        }
        if let Some(token) = token {
            builder = builder.header(AUTHORIZATION, format!("Snowflake Token=\"{token}\""));
        }
        Ok(builder.header(ACCEPT, request.accept))
    }
}
