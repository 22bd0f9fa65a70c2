use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use piste_home::Snowflake;
use piste_model::{Error, ErrorClass, ErrorScope, Result};
use reqwest::header::{ACCEPT, AUTHORIZATION};
use reqwest::{Client, StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use uuid::Uuid;

use super::{Answer, Pages, endpoint, http, login};
use crate::names::typed_name;
use crate::sql;

const RUNNING: [&str; 2] = ["333333", "333334"];
const TOKEN_EXPIRED: &str = "390112";
const SESSION_GONE: [&str; 5] = ["390104", "390111", "390113", "390114", "390115"];
pub(crate) const NO_SUCH_OBJECT: [&str; 2] = ["002003", "002043"];
const NO_USABLE_WAREHOUSE: [&str; 3] = ["000606", "090064", "090073"];
const LOGIN_RETRIES: u32 = 1;
const LONGEST_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(900);
const POLL_PAUSE: Duration = Duration::from_millis(50);

/// Every reply has this form, and failures too come with HTTP 200.
#[derive(Debug, Deserialize)]
pub(crate) struct Reply {
    success: bool,
    code: Option<String>,
    message: Option<String>,
    #[serde(default)]
    data: Value,
}

impl Reply {
    pub(crate) fn has_code(&self, codes: &[&str]) -> bool {
        self.code.as_deref().is_some_and(|code| codes.contains(&code))
    }

    fn text(&self, field: &str) -> String {
        self.data[field].as_str().unwrap_or_default().to_owned()
    }
}

impl From<Reply> for Error {
    fn from(reply: Reply) -> Self {
        let state = reply.text("sqlState");
        let class = match state.get(..2) {
            _ if reply.has_code(&SESSION_GONE) || reply.has_code(&[TOKEN_EXPIRED]) => {
                ErrorClass::Transient
            }
            _ if reply.has_code(&NO_SUCH_OBJECT) || reply.has_code(&NO_USABLE_WAREHOUSE) => {
                ErrorClass::Config
            }
            _ if state == "42501" => ErrorClass::Config,
            // Connection, transaction, cancelled or timed out, and internal.
            Some("08" | "25" | "40" | "57" | "XX") => ErrorClass::Transient,
            _ => ErrorClass::Data,
        };
        let scope = match state.get(..2) {
            _ if reply.has_code(&NO_SUCH_OBJECT) => ErrorScope::Table,
            Some("22" | "23") => ErrorScope::Row,
            _ => ErrorScope::Process,
        };
        let (message, code) = (reply.message.unwrap_or_default(), reply.code.unwrap_or_default());
        Self::new(class, format!("{message} (Snowflake error {code})")).within(scope)
    }
}

#[derive(Clone)]
struct Tokens {
    session: String,
    master: String,
}

struct Connection {
    http: Client,
    base: Url,
    tokens: Mutex<Tokens>,
}

/// One login. Its transaction and temporary tables end with it.
pub struct Session {
    connection: Arc<Connection>,
    sequence: AtomicU64,
    /// The statement that is running, so that `close` can cancel it.
    running: Mutex<Option<Uuid>>,
    /// In a rehearsal: the statements that were not run.
    withheld: Option<Mutex<Vec<String>>>,
    _heartbeat: JoinSet<()>,
}

struct Request<'a> {
    path: &'a str,
    id: Uuid,
    /// Without one, the request is a GET.
    body: Option<&'a Value>,
    accept: &'a str,
    retries: u32,
}

impl<'a> Request<'a> {
    fn post(path: &'a str, body: &'a Value) -> Self {
        Self {
            path,
            id: Uuid::new_v4(),
            body: Some(body),
            accept: "application/snowflake",
            retries: http::RETRIES,
        }
    }
}

impl Session {
    pub async fn login(settings: &Snowflake) -> Result<Self> {
        let tokens = Mutex::new(Tokens { session: String::new(), master: String::new() });
        let connection = Connection {
            http: http::client(&settings.tls)?,
            base: endpoint::base_url(settings)?,
            tokens,
        };
        let reply = connection
            .login(settings)
            .await
            .map_err(|error| error.context("cannot log in to Snowflake"))?;
        *connection.tokens.lock().await =
            Tokens { session: reply.text("token"), master: reply.text("masterToken") };
        let connection = Arc::new(connection);
        let validity = reply.data["masterValidityInSeconds"].as_u64().map(Duration::from_secs);
        let interval =
            validity.map_or(Duration::MAX, |v| v / 4).clamp(POLL_PAUSE, LONGEST_HEARTBEAT_INTERVAL);
        let mut heartbeat = JoinSet::new();
        heartbeat.spawn(connection.clone().keep_alive(interval));
        let session = Self {
            connection,
            sequence: AtomicU64::new(1),
            running: Mutex::default(),
            withheld: None,
            _heartbeat: heartbeat,
        };
        if let Err(error) = check_context(settings, &reply.data["sessionInfo"]) {
            session.close().await;
            return Err(error);
        }
        Ok(session)
    }

    /// From now on only statements that read are run.
    #[must_use]
    pub fn rehearsing(self) -> Self {
        Self { withheld: Some(Mutex::default()), ..self }
    }

    /// `None` unless this is a rehearsal.
    pub async fn withheld(&self) -> Option<Vec<String>> {
        Some(self.withheld.as_ref()?.lock().await.clone())
    }

    /// A statement that commits by itself leaves no lock behind if its client dies.
    pub async fn set_autocommit(&self, on: bool) -> Result<()> {
        self.run(&format!("ALTER SESSION SET AUTOCOMMIT = {on}")).await.map(drop)
    }

    pub(crate) fn http(&self) -> &Client {
        &self.connection.http
    }

    pub async fn run(&self, sql: &str) -> Result<Answer> {
        self.try_run(sql).await?.map_err(Error::from)
    }

    /// `None` if Snowflake says that the object does not exist, or not for this role.
    pub async fn run_if_exists(&self, sql: &str) -> Result<Option<Answer>> {
        match self.try_run(sql).await? {
            Err(refusal) if refusal.has_code(&NO_SUCH_OBJECT) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    /// The inner error is Snowflake's refusal of the statement.
    pub(crate) async fn try_run(&self, sql: &str) -> Result<Result<Answer, Reply>> {
        if let Some(withheld) = &self.withheld
            && !["SHOW ", "DESCRIBE ", "SELECT "].iter().any(|verb| sql.starts_with(verb))
        {
            withheld.lock().await.push(sql.to_owned());
            return Ok(Ok(Answer::default()));
        }
        let reply = self.query(sql, "application/snowflake").await?;
        if !reply.success {
            return Ok(Err(reply));
        }
        Answer::read(reply.data, self.http()).await.map(Ok)
    }

    /// For a result that may not fit in memory.
    pub(crate) async fn pages(&self, sql: &str) -> Result<Pages> {
        let reply = self.query(sql, "application/snowflake").await?;
        if reply.success { Pages::new(reply.data, self.http()) } else { Err(reply.into()) }
    }

    /// Runs a PUT statement, which moves no bytes but says where to send them.
    pub(crate) async fn put(&self, sql: &str) -> Result<Value> {
        let reply = self.query(sql, "application/json").await?;
        if reply.success { Ok(reply.data) } else { Err(reply.into()) }
    }

    async fn query(&self, sql: &str, accept: &str) -> Result<Reply> {
        piste_connector::trace_statement(sql);
        let sequence = self.sequence.fetch_add(1, Ordering::Relaxed);
        let body = json!({ "sqlText": sql, "asyncExec": false, "sequenceId": sequence });
        let request = Request { accept, ..Request::post("/queries/v1/query-request", &body) };
        *self.running.lock().await = Some(request.id);
        let mut reply = self.connection.call(&request).await?;
        let mut path = String::new();
        while reply.has_code(&RUNNING) {
            path = reply.data["getResultUrl"].as_str().map_or(path, str::to_owned);
            tokio::time::sleep(POLL_PAUSE).await;
            reply = self
                .connection
                .call(&Request { path: &path, id: Uuid::new_v4(), body: None, ..request })
                .await?;
        }
        *self.running.lock().await = None;
        Ok(reply)
    }

    /// Cancels what is running, rolls back and logs out, as far as Snowflake can be reached.
    pub async fn close(&self) {
        let running = self.running.lock().await.take();
        let rollback = json!({ "sqlText": "ROLLBACK", "asyncExec": false, "sequenceId": self.sequence.load(Ordering::Relaxed) });
        let steps = [
            running.map(|id| ("/queries/v1/abort-request", json!({ "requestId": id }))),
            Some(("/queries/v1/query-request", rollback)),
            Some(("/session?delete=true", json!({}))),
        ];
        for (path, body) in steps.into_iter().flatten() {
            if self
                .connection
                .call(&Request { retries: 0, ..Request::post(path, &body) })
                .await
                .is_err()
            {
                return;
            }
        }
    }
}

/// A login succeeds even if the database or warehouse is unknown; the session just has none.
fn check_context(settings: &Snowflake, info: &Value) -> Result<()> {
    let lacks =
        |field: &str| info.get(field).is_some_and(|name| name.as_str().is_none_or(str::is_empty));
    let unusable = |parameter: &str, name: &str| {
        Error::config(format!(
            "{parameter}: {name} does not exist in Snowflake, or this role lacks USAGE on it"
        ))
    };
    match &settings.warehouse {
        _ if lacks("databaseName") => Err(unusable("dbname", &settings.database)),
        Some(warehouse) if lacks("warehouseName") => Err(unusable("warehouse", warehouse)),
        None if lacks("warehouseName") => Err(Error::config(format!(
            "warehouse is not set, and user {} has no default",
            settings.user
        ))),
        _ => Ok(()),
    }
}

impl Connection {
    async fn login(&self, settings: &Snowflake) -> Result<Reply> {
        let mut url = self.url("/session/v1/login-request")?;
        let context = [
            ("databaseName", Some(&settings.database)),
            ("warehouse", settings.warehouse.as_ref()),
            ("roleName", settings.role.as_ref()),
        ];
        for (parameter, name) in context {
            url.query_pairs_mut()
                .extend_pairs(name.map(|name| (parameter, sql::name(&typed_name(name)))));
        }
        let body = login::body(settings)?;
        let request = Request { retries: LOGIN_RETRIES, ..Request::post(url.as_str(), &body) };
        let reply = self.send(&request, None).await?;
        // Trying a rejected login again could lock the user out.
        if reply.success {
            Ok(reply)
        } else {
            Err(Error::config(Error::from(reply)).advice(login::advice(settings)))
        }
    }

    /// Sends a request with the session's token, which it renews if that has expired.
    async fn call(&self, request: &Request<'_>) -> Result<Reply> {
        let used = self.tokens.lock().await.session.clone();
        let reply = self.send(request, Some(&used)).await?;
        if !reply.has_code(&[TOKEN_EXPIRED]) {
            return Ok(reply);
        }
        let mut tokens = self.tokens.lock().await;
        // Another request may have renewed it meanwhile.
        if tokens.session == used {
            let body = json!({ "oldSessionToken": used, "requestType": "RENEW" });
            let renewal = self
                .send(&Request::post("/session/token-request", &body), Some(&tokens.master))
                .await?;
            if !renewal.success {
                return Err(Error::transient(Error::from(renewal)));
            }
            *tokens = Tokens {
                session: renewal.text("sessionToken"),
                master: renewal.text("masterToken"),
            };
        }
        let renewed = tokens.session.clone();
        drop(tokens);
        self.send(request, Some(&renewed)).await
    }

    fn url(&self, path: &str) -> Result<Url> {
        let url = self.base.join(path).ok().filter(|url| url.origin() == self.base.origin());
        url.ok_or_else(|| Error::transient("Snowflake gave an address on another host"))
    }

    /// Retries keep the request's id, by which Snowflake runs a statement only once.
    async fn send(&self, request: &Request<'_>, token: Option<&str>) -> Result<Reply> {
        let build = |attempt| {
            let url = self.url(request.path)?;
            let mut builder = match request.body {
                Some(body) => self.http.post(url).json(body),
                None => self.http.get(url),
            };
            builder = builder.query(&[("requestId", request.id), ("request_guid", Uuid::new_v4())]);
            if attempt > 0 {
                builder =
                    builder.query(&[("retry", "true"), ("retryCount", &format!("{attempt}"))]);
            }
            if let Some(token) = token {
                builder = builder.header(AUTHORIZATION, format!("Snowflake Token=\"{token}\""));
            }
            Ok(builder.header(ACCEPT, request.accept))
        };
        let (status, body) = http::send(request.retries, build).await?;
        serde_json::from_slice(&body).map_err(|_| {
            let problem =
                format!("{} answered {status} with no reply of Snowflake's", self.base.authority());
            match token {
                None if status != StatusCode::OK => {
                    Error::config(problem).advice("Check account, region and url")
                }
                _ => Error::transient(problem),
            }
        })
    }

    /// Keeps an idle session from lapsing. It needs no warehouse.
    async fn keep_alive(self: Arc<Self>, interval: Duration) {
        loop {
            tokio::time::sleep(interval).await;
            // A session that is lost shows at its next statement.
            let _ = self
                .call(&Request { retries: 0, ..Request::post("/session/heartbeat", &json!({})) })
                .await;
        }
    }
}
