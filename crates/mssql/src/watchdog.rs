//! Tells a statement that is working from a connection that is lost. The server is silent in both
//! cases.

use std::time::Duration;

use futures_util::future::BoxFuture;
use piste_model::{Error, Result};

use crate::errors::unless_refused;
use crate::server::Server;

/// Watches the statements of one session, whose driver has no timeout of its own.
#[derive(Clone)]
pub(crate) struct Watchdog {
    pub(crate) server: Server,
    pub(crate) session_id: i32,
    /// The silence after which it asks the server.
    pub(crate) interval: Duration,
}

impl Watchdog {
    /// Returns once the session's statement counts as lost.
    fn until_lost(&self) -> BoxFuture<'_, Error> {
        Box::pin(async {
            loop {
                tokio::time::sleep(self.interval).await;
                match self.may_be_working().await {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(error) => return error,
                }
            }
            // The statement may have ended just before the question.
            tokio::time::sleep(self.interval).await;
            Error::transient("connection failed: the server was silent for iotimeout")
        })
    }

    /// Asks over a new connection. A login that may not see other sessions learns only that the
    /// server answers, and leaves it to TCP's keepalive to find a broken connection.
    async fn may_be_working(&self) -> Result<bool> {
        let sql = "SELECT HAS_PERMS_BY_NAME(NULL, NULL, N'VIEW SERVER STATE'), \
                   (SELECT COUNT(*) FROM sys.dm_exec_requests WHERE session_id = @P1)";
        let row = self.server.connect().await?.row(sql, &[&self.session_id]).await;
        let Some(row) = unless_refused(row)? else { return Ok(true) };
        Ok(row.optional::<i32>(0)? != Some(1) || row.get::<i32>(1)? > 0)
    }
}

/// Runs a request to its end, unless the watchdog, if there is one, finds it lost.
pub(crate) async fn watch<T>(
    watchdog: Option<&Watchdog>,
    request: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Some(watchdog) = watchdog else { return request.await };
    tokio::select! {
        biased;
        outcome = request => outcome,
        error = watchdog.until_lost() => Err(error),
    }
}
