//! Stops the retries of a statement that keeps running into Snowflake's time limit. Each try costs
//! that much warehouse time.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use piste_model::{Error, Result};

use super::reply::{Reply, TIMED_OUT};

const MAX_TIMEOUTS: u32 = 3;
/// So many words name a statement's verb and table. The rest may differ between tries.
const WORDS_IN_KEY: usize = 3;

/// How often in a row each statement has timed out. Each try has a new session, so the process
/// keeps this.
static TIMEOUTS: Mutex<BTreeMap<String, u32>> = Mutex::new(BTreeMap::new());

/// Takes in a statement's reply, and fails if that is one timeout too many.
pub(super) fn note_reply(sql: &str, reply: &Reply) -> Result<()> {
    let key = sql.split(' ').take(WORDS_IN_KEY).collect::<Vec<_>>().join(" ");
    let mut timeouts = TIMEOUTS.lock().unwrap_or_else(PoisonError::into_inner);
    let earlier = timeouts.remove(&key).unwrap_or(0);
    if !reply.has_code(&TIMED_OUT) {
        return Ok(());
    }
    if earlier + 1 < MAX_TIMEOUTS {
        timeouts.insert(key, earlier + 1);
        return Ok(());
    }
    Err(Error::config(format!(
        "{key} has reached Snowflake's time limit {MAX_TIMEOUTS} times in a row. Raise \
         STATEMENT_TIMEOUT_IN_SECONDS for the user and the warehouse, or use a larger warehouse"
    )))
}
