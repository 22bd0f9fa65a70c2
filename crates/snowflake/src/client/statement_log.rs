//! Notes when each of an apply's statements ran, for `piste report`.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use chrono::{DateTime, Utc};
use piste_model::SentStatement;

/// How the statements start that need a warehouse. An apply's queries that need one always come
/// just before or between these.
const WRITING_VERBS: [&str; 6] = ["INSERT ", "UPDATE ", "DELETE ", "MERGE ", "COPY ", "TRUNCATE "];
/// Snowflake's default, which stands in until the warehouse's own is known.
const DEFAULT_AUTO_SUSPEND: Duration = Duration::from_secs(600);

/// The statements of all the sessions of one apply.
#[derive(Default)]
pub(crate) struct StatementLog {
    sent: Mutex<Vec<SentStatement>>,
    /// The warehouse's idle time before it suspends, once that is known. `None` if it never does.
    pub(crate) auto_suspend: OnceLock<Option<Duration>>,
}

impl StatementLog {
    /// Notes a statement that has just ended.
    pub(super) fn note(&self, sql: &str, started: DateTime<Utc>) {
        self.lock().push(SentStatement {
            started,
            ended: Utc::now(),
            needs_warehouse: WRITING_VERBS.iter().any(|verb| sql.starts_with(verb)),
            auto_suspend: *self.auto_suspend.get().unwrap_or(&Some(DEFAULT_AUTO_SUSPEND)),
        });
    }

    /// Takes out the statements so far, in the order in which they started.
    pub(crate) fn take(&self) -> Vec<SentStatement> {
        let mut sent = std::mem::take(&mut *self.lock());
        sent.sort_by_key(|statement| statement.started);
        sent
    }

    fn lock(&self) -> MutexGuard<'_, Vec<SentStatement>> {
        self.sent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
