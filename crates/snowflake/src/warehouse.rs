//! The warehouse time that an apply is billed for: an estimate, and the setting that it depends on.

use std::time::Duration;

use piste_model::Result;

use crate::client::{SnowflakeSession, StatementLog};

/// The least that a warehouse runs, and is billed for, once it is woken.
const MIN_AWAKE: Duration = Duration::from_secs(60);

/// For how many hours a day steady changes keep a warehouse awake, if it suspends after a minute.
pub fn hours_awake_per_day(flush_interval: Duration) -> f64 {
    let share_awake = MIN_AWAKE.div_duration_f64(flush_interval.max(MIN_AWAKE));
    24.0 * share_awake
}

/// Tells the log after how long the session's warehouse suspends, unless it knows. That needs no
/// warehouse. If Snowflake does not say, the log goes by the default.
pub(crate) async fn read_auto_suspend(
    session: &SnowflakeSession,
    log: &StatementLog,
) -> Result<()> {
    if log.auto_suspend.get().is_some() {
        return Ok(());
    }
    let Ok(warehouses) = session.try_query("SHOW WAREHOUSES").await? else { return Ok(()) };
    if let Some(current) = warehouses.rows().find(|row| row.get("is_current") == Some("Y")) {
        // Both NULL and 0 mean never.
        let seconds = current.number("auto_suspend").ok().filter(|&seconds| seconds > 0);
        log.auto_suspend.get_or_init(|| seconds.map(Duration::from_secs));
    }
    Ok(())
}
