//! Measures how fast a quantity changes, such as the count of rows or the free disk space.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MIN_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

struct Sample {
    time: Instant,
    value: u64,
}

/// The recent samples of a quantity, oldest first.
#[derive(Default)]
pub(crate) struct Trend {
    samples: VecDeque<Sample>,
}

impl Trend {
    /// Adds a sample unless the last one is very recent, and drops those older than `window`.
    pub(crate) fn record(&mut self, now: Instant, value: u64, window: Duration) {
        if self.samples.back().is_none_or(|last| now - last.time >= MIN_SAMPLE_INTERVAL) {
            self.samples.push_back(Sample { time: now, value });
        }
        while self.samples.front().is_some_and(|first| now - first.time > window) {
            self.samples.pop_front();
        }
    }

    /// The change per second from the first sample to the last. `None` until there are two.
    pub(crate) fn slope(&self) -> Option<f64> {
        let first = self.samples.front()?;
        let last = self.samples.back()?;
        if last.time <= first.time {
            return None;
        }
        let change = last.value as f64 - first.value as f64;
        Some(change / (last.time - first.time).as_secs_f64())
    }

    /// The slope, once the samples cover at least `span`. A short burst is then no trend.
    pub(crate) fn slope_over(&self, span: Duration) -> Option<f64> {
        let covered = self.samples.back()?.time - self.samples.front()?.time;
        if covered < span { None } else { self.slope() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The trend within ten seconds, after samples given as (milliseconds, value).
    fn trend_of(samples: &[(u64, u64)]) -> Trend {
        let start = Instant::now();
        let mut trend = Trend::default();
        for &(milliseconds, value) in samples {
            let now = start + Duration::from_millis(milliseconds);
            trend.record(now, value, Duration::from_secs(10));
        }
        trend
    }

    fn slope_after(samples: &[(u64, u64)]) -> Option<f64> {
        trend_of(samples).slope()
    }

    #[test]
    fn a_short_burst_is_no_trend() {
        let span = Duration::from_secs(5);
        assert_eq!(trend_of(&[(0, 100), (1000, 50)]).slope_over(span), None);
        assert_eq!(trend_of(&[(0, 100), (1000, 50), (5000, 50)]).slope_over(span), Some(-10.0));
    }

    #[test]
    fn samples_within_a_second_give_no_slope() {
        assert_eq!(slope_after(&[(0, 5), (900, 50)]), None);
    }

    #[test]
    fn a_falling_quantity_has_a_negative_slope() {
        assert_eq!(slope_after(&[(0, 100), (2000, 90), (4000, 60)]), Some(-10.0));
    }

    #[test]
    fn samples_before_the_window_do_not_count() {
        assert_eq!(slope_after(&[(0, 0), (8000, 1000), (12_000, 1008)]), Some(2.0));
    }
}
