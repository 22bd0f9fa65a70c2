//! The time for which an apply's statements keep a warehouse awake, by Snowflake's billing rule.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

/// The least that a warehouse is billed for once it is woken.
const MIN_AWAKE: TimeDelta = TimeDelta::seconds(60);

/// A statement that was sent to a target which bills for it.
#[derive(Clone, Copy, Debug)]
pub struct SentStatement {
    pub started: DateTime<Utc>,
    pub ended: DateTime<Utc>,
    pub needs_warehouse: bool,
    /// The idle time after which the warehouse suspends. `None` if it never does.
    pub auto_suspend: Option<Duration>,
}

/// What an apply has used since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct WarehouseUse {
    pub statements: u64,
    /// Those of the statements that have changed rows.
    pub warehouse_statements: u64,
    /// How often such a statement has come after the warehouse could suspend.
    pub wakes: u64,
    /// The time awake before the last wake.
    earlier_milliseconds: i64,
    /// When it was last woken, and when it suspends unless more comes.
    last_period: Option<(DateTime<Utc>, DateTime<Utc>)>,
    /// `None` if it never suspends, or has not been used.
    pub auto_suspend_seconds: Option<u64>,
}

impl WarehouseUse {
    pub fn add(&mut self, statement: SentStatement) {
        self.statements += 1;
        if !statement.needs_warehouse {
            return;
        }
        self.warehouse_statements += 1;
        let never_suspends = statement.auto_suspend.is_none();
        self.auto_suspend_seconds = statement.auto_suspend.map(|idle| idle.as_secs());
        let (woken, suspends) = match self.last_period {
            Some((woken, suspends)) if never_suspends || statement.started <= suspends => {
                (woken, suspends)
            }
            _ => {
                self.earlier_milliseconds += self.last_billed().num_milliseconds();
                self.wakes += 1;
                (statement.started, statement.started)
            }
        };
        let idle_until = statement.ended + statement.auto_suspend.unwrap_or_default();
        self.last_period = Some((woken, suspends.max(idle_until)));
    }

    /// The billed time, with the idle time after the last statement.
    pub fn awake_seconds(&self) -> f64 {
        (self.earlier_milliseconds + self.last_billed().num_milliseconds()) as f64 / 1000.0
    }

    fn last_billed(&self) -> TimeDelta {
        self.last_period
            .map_or(TimeDelta::zero(), |(woken, suspends)| (suspends - woken).max(MIN_AWAKE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The use by statements that take two seconds and start at these seconds.
    fn use_by(starts: &[i64], auto_suspend: Option<u64>) -> (u64, f64) {
        let mut total = WarehouseUse::default();
        for &start in starts {
            let started = DateTime::UNIX_EPOCH + TimeDelta::seconds(start);
            total.add(SentStatement {
                started,
                ended: started + TimeDelta::seconds(2),
                needs_warehouse: true,
                auto_suspend: auto_suspend.map(Duration::from_secs),
            });
        }
        (total.wakes, total.awake_seconds())
    }

    #[test]
    fn idle_time_counts_until_the_warehouse_suspends_and_each_wake_for_a_minute() {
        assert_eq!(use_by(&[], Some(60)), (0, 0.0));
        assert_eq!(use_by(&[0, 1, 30], Some(60)), (1, 92.0));
        assert_eq!(use_by(&[0, 300], Some(60)), (2, 124.0));
        assert_eq!(use_by(&[0, 300], Some(600)), (1, 902.0));
        assert_eq!(use_by(&[0, 30], Some(5)), (2, 120.0));
        assert_eq!(use_by(&[0, 3000], None), (1, 3002.0));
    }
}
