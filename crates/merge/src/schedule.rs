//! Works out when a table's task runs.

use crate::settings::SourceSettings;

/// The value of a task's SCHEDULE, as a string literal.
///
/// Without `merge_schedule_step` it is a plain interval. With one it is a cron expression, and the
/// table in each `slot` starts that many minutes after the table in the slot before.
pub(crate) fn task_schedule(settings: &SourceSettings, slot: u32) -> String {
    let interval_minutes = settings.merge_interval_minutes();
    if settings.merge_schedule_step == 0 {
        return format!("'{interval_minutes} MINUTES'");
    }
    let delay_minutes = u64::from(slot) * u64::from(settings.merge_schedule_step);
    let first_run = delay_minutes % u64::from(interval_minutes);
    let minute = first_run % 60;
    let first_hour = first_run / 60;
    // The settings allow a step only if the interval is in hours, and divides a day.
    let interval_hours = settings.merge_schedule_time as usize;
    let hours: Vec<_> =
        (first_hour..24).step_by(interval_hours).map(|hour| hour.to_string()).collect();
    format!("'USING CRON {minute} {} * * * UTC'", hours.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::ScheduleUnit;

    fn every(time: u32, unit: ScheduleUnit, step: u32) -> SourceSettings {
        SourceSettings {
            merge_schedule_time: time,
            merge_schedule_type: unit,
            merge_schedule_step: step,
            ..SourceSettings::default()
        }
    }

    #[test]
    fn without_a_step_every_slot_has_the_same_interval() {
        assert_eq!(task_schedule(&every(5, ScheduleUnit::Minutes, 0), 0), "'5 MINUTES'");
        assert_eq!(task_schedule(&every(2, ScheduleUnit::Hours, 0), 3), "'120 MINUTES'");
    }

    #[test]
    fn a_step_delays_each_slot_further() {
        let settings = every(6, ScheduleUnit::Hours, 50);
        assert_eq!(task_schedule(&settings, 0), "'USING CRON 0 0,6,12,18 * * * UTC'");
        assert_eq!(task_schedule(&settings, 1), "'USING CRON 50 0,6,12,18 * * * UTC'");
        assert_eq!(task_schedule(&settings, 2), "'USING CRON 40 1,7,13,19 * * * UTC'");
    }

    #[test]
    fn a_delay_beyond_the_interval_wraps_round() {
        let settings = every(6, ScheduleUnit::Hours, 50);
        assert_eq!(task_schedule(&settings, 8), "'USING CRON 40 0,6,12,18 * * * UTC'");
    }
}
