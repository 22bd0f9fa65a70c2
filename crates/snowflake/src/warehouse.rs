//! An estimate of the warehouse time that an apply is billed for.

use std::time::Duration;

/// The least that a warehouse runs, and is billed for, once it is woken.
const MIN_AWAKE: Duration = Duration::from_secs(60);

/// For how many hours a day steady changes keep a warehouse awake, if it suspends after a minute.
pub fn hours_awake_per_day(flush_interval: Duration) -> f64 {
    let share_awake = MIN_AWAKE.div_duration_f64(flush_interval.max(MIN_AWAKE));
    24.0 * share_awake
}
