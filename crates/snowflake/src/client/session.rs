//! Runs statements in one session of Snowflake's.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use chrono::Utc;
use futures_util::future::try_join_all;
use piste_home::Snowflake;
use piste_model::{Error, Result};
use reqwest::Client;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use uuid::Uuid;

use super::connection::{ApiConnection, Request, SNOWFLAKE_MEDIA_TYPE};
use super::reply::{NO_SUCH_OBJECT, Reply, STILL_RUNNING};
use super::result_set::{ResultPages, ResultSet};
use super::statement_log::StatementLog;
use super::timeouts;

const QUERY_PATH: &str = "/queries/v1/query-request";
const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(900);
/// The pause before asking again for the result of a statement that is still running.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How the statements start that a dry run still sends.
const READ_ONLY_VERBS: [&str; 3] = ["SHOW ", "DESCRIBE ", "SELECT "];

/// One login to Snowflake. Its transaction and temporary tables end with it.
pub struct SnowflakeSession {
    connection: Arc<ApiConnection>,
    /// The number of the next statement, which the protocol asks for.
    sequence: AtomicU64,
    /// The request ids of the statements that have been sent and not seen to end.
    running_requests: Mutex<HashSet<Uuid>>,
    log: Option<Arc<StatementLog>>,
    /// Present in a dry run: the statements that were not sent.
    skipped_statements: Option<Mutex<Vec<String>>>,
    /// Dropping this stops the heartbeat.
    _heartbeat: JoinSet<()>,
}

impl SnowflakeSession {
    pub async fn login(settings: &Snowflake) -> Result<Self> {
        let connection = Arc::new(ApiConnection::new(settings)?);
        let login = connection.login(settings).await;
        let reply = login.map_err(|error| error.context("cannot log in to Snowflake"))?;

        let mut heartbeat = JoinSet::new();
        heartbeat.spawn(connection.clone().keep_alive(heartbeat_interval(&reply)));
        let session = Self {
            connection,
            sequence: AtomicU64::new(1),
            running_requests: Mutex::default(),
            log: None,
            skipped_statements: None,
            _heartbeat: heartbeat,
        };
        if let Err(error) = check_database_and_warehouse(settings, &reply.data["sessionInfo"]) {
            session.close().await;
            return Err(error);
        }
        Ok(session)
    }

    /// Logs in, and notes each of the session's statements in `log`.
    pub(crate) async fn login_with_log(
        settings: &Snowflake,
        log: &Arc<StatementLog>,
    ) -> Result<Self> {
        let mut session = Self::login(settings).await?;
        session.log = Some(log.clone());
        Ok(session)
    }

    /// Whether a statement may still be running, since its request has failed or was dropped.
    pub(crate) async fn has_unfinished_statement(&self) -> bool {
        !self.running_requests.lock().await.is_empty()
    }

    /// From now on runs only the statements that read, and collects the others.
    pub fn start_dry_run(&mut self) {
        self.skipped_statements = Some(Mutex::default());
    }

    /// The statements that a dry run has not sent. `None` if this is no dry run.
    pub async fn skipped_statements(&self) -> Option<Vec<String>> {
        let skipped = self.skipped_statements.as_ref()?;
        Some(skipped.lock().await.clone())
    }

    /// Sets whether each statement commits by itself. One that does leaves no lock behind if its
    /// client dies.
    pub async fn set_autocommit(&self, enabled: bool) -> Result<()> {
        self.execute(&format!("ALTER SESSION SET AUTOCOMMIT = {enabled}")).await
    }

    /// The session's HTTP client, for transfers to and from cloud storage. It adds no token.
    pub(crate) fn http(&self) -> &Client {
        &self.connection.http
    }

    /// Runs a statement whose result is of no interest.
    pub async fn execute(&self, sql: &str) -> Result<()> {
        self.query(sql).await?;
        Ok(())
    }

    /// Runs a statement and reads its whole result.
    pub async fn query(&self, sql: &str) -> Result<ResultSet> {
        self.try_query(sql).await?.map_err(Error::from)
    }

    /// Runs a statement. `None` if Snowflake says that an object in it does not exist, or not for
    /// this role.
    pub async fn query_if_exists(&self, sql: &str) -> Result<Option<ResultSet>> {
        match self.try_query(sql).await? {
            Ok(result) => Ok(Some(result)),
            Err(refusal) if refusal.has_code(&NO_SUCH_OBJECT) => Ok(None),
            Err(refusal) => Err(refusal.into()),
        }
    }

    /// Runs a statement that may be refused. The outer error is a failure to reach Snowflake or to
    /// read its result, and the inner one is its refusal.
    pub(crate) async fn try_query(&self, sql: &str) -> Result<Result<ResultSet, Reply>> {
        if let Some(skipped) = &self.skipped_statements
            && !READ_ONLY_VERBS.iter().any(|verb| sql.starts_with(verb))
        {
            skipped.lock().await.push(sql.to_owned());
            return Ok(Ok(ResultSet::default()));
        }
        let reply = self.send_and_wait(sql, SNOWFLAKE_MEDIA_TYPE).await?;
        if !reply.success {
            return Ok(Err(reply));
        }
        let result = ResultSet::read(reply.data, self.http()).await?;
        Ok(Ok(result))
    }

    /// Runs a query whose result may not fit in memory.
    pub(crate) async fn query_pages(&self, sql: &str) -> Result<ResultPages> {
        let reply = self.send_and_wait(sql, SNOWFLAKE_MEDIA_TYPE).await?;
        if !reply.success {
            return Err(reply.into());
        }
        ResultPages::new(reply.data, self.http())
    }

    /// Runs a PUT statement, which moves no bytes. Its result says where to send them.
    pub(crate) async fn request_upload(&self, put_statement: &str) -> Result<Value> {
        let reply = self.send_and_wait(put_statement, "application/json").await?;
        if !reply.success {
            return Err(reply.into());
        }
        Ok(reply.data)
    }

    /// Sends a statement, and polls until it has ended.
    async fn send_and_wait(&self, sql: &str, accept: &str) -> Result<Reply> {
        piste_connector::trace_statement(sql);
        let body = query_body(sql, self.sequence.fetch_add(1, Ordering::Relaxed));
        let request = Request { accept, ..Request::post(QUERY_PATH, &body) };
        self.running_requests.lock().await.insert(request.id);
        let started = Utc::now();

        let mut reply = self.connection.call(&request).await?;
        let mut result_path = String::new();
        while reply.has_code(&STILL_RUNNING) {
            if let Some(path) = reply.data["getResultUrl"].as_str() {
                result_path = path.to_owned();
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            let poll = Request { path: &result_path, id: Uuid::new_v4(), body: None, ..request };
            reply = self.connection.call(&poll).await?;
        }
        self.running_requests.lock().await.remove(&request.id);
        if let Some(log) = &self.log {
            log.note(sql, started);
        }
        timeouts::note_reply(sql, &reply)?;
        Ok(reply)
    }

    /// Cancels what is running, rolls back and logs out, as far as Snowflake can be reached.
    pub async fn close(&self) {
        let _ = self.try_close().await;
    }

    async fn try_close(&self) -> Result<()> {
        let running_requests = std::mem::take(&mut *self.running_requests.lock().await);
        try_join_all(running_requests.into_iter().map(|id| self.cancel(id))).await?;
        let rollback = query_body("ROLLBACK", self.sequence.load(Ordering::Relaxed));
        self.connection.call(&Request::post_once(QUERY_PATH, &rollback)).await?;
        self.connection.call(&Request::post_once("/session?delete=true", &json!({}))).await?;
        Ok(())
    }

    async fn cancel(&self, request: Uuid) -> Result<Reply> {
        let abort = json!({ "requestId": request });
        self.connection.call(&Request::post_once("/queries/v1/abort-request", &abort)).await
    }
}

fn query_body(sql: &str, sequence: u64) -> Value {
    json!({ "sqlText": sql, "asyncExec": false, "sequenceId": sequence })
}

/// A quarter of the time for which the login's master token is valid, within limits.
fn heartbeat_interval(login: &Reply) -> Duration {
    let Some(seconds) = login.data["masterValidityInSeconds"].as_u64() else {
        return MAX_HEARTBEAT_INTERVAL;
    };
    (Duration::from_secs(seconds) / 4).clamp(MIN_HEARTBEAT_INTERVAL, MAX_HEARTBEAT_INTERVAL)
}

/// Fails if the new session has no database or no warehouse. A login succeeds even if they are
/// unknown, and just leaves them unset.
fn check_database_and_warehouse(settings: &Snowflake, session_info: &Value) -> Result<()> {
    let is_unset = |field: &str| {
        session_info.get(field).is_some_and(|name| name.as_str().is_none_or(str::is_empty))
    };
    let unusable = |parameter: &str, name: &str| {
        Error::config(format!(
            "{parameter}: {name} does not exist in Snowflake, or this role lacks USAGE on it"
        ))
    };
    if is_unset("databaseName") {
        return Err(unusable("dbname", &settings.database));
    }
    if !is_unset("warehouseName") {
        return Ok(());
    }
    let user = &settings.user;
    Err(match &settings.warehouse {
        Some(warehouse) => unusable("warehouse", warehouse),
        None => Error::config(format!("warehouse is not set, and user {user} has no default")),
    })
}
