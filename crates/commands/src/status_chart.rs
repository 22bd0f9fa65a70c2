//! Draws the lag and the rate of each process over time, for `status --watch`.

use std::collections::{BTreeMap, VecDeque};

use piste_home::Process;
use piste_ops::ProcessStatus;
use piste_ops::output::table;

use crate::status_text::format_seconds;

const MAX_SAMPLES: usize = 40;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// The recent samples of each process.
#[derive(Default)]
pub(crate) struct Charts(BTreeMap<Process, ProcessCharts>);

#[derive(Default)]
struct ProcessCharts {
    lag: Series,
    rate: Series,
}

impl Charts {
    /// Adds a sample of each process, and returns their charts as a table.
    pub(crate) fn add_and_draw(&mut self, processes: &[ProcessStatus]) -> String {
        let mut rows = Vec::new();
        for status in processes {
            let ProcessCharts { lag, rate } = self.0.entry(status.process).or_default();
            lag.add(status.lag_seconds.unwrap_or(0.0));
            rate.add(status.rows_per_second.unwrap_or(0.0));
            rows.push([
                status.process.to_string(),
                lag.sparkline(),
                format_seconds(lag.peak()),
                rate.sparkline(),
                format!("{:.0}", rate.peak()),
            ]);
        }
        table(["PROCESS", "LAG OVER TIME", "PEAK", "ROWS/S OVER TIME", "PEAK"], rows)
    }
}

/// The recent samples of one quantity, oldest first.
#[derive(Default)]
struct Series(VecDeque<f64>);

impl Series {
    fn add(&mut self, value: f64) {
        self.0.push_back(value);
        if self.0.len() > MAX_SAMPLES {
            self.0.pop_front();
        }
    }

    fn peak(&self) -> f64 {
        self.0.iter().copied().fold(0.0, f64::max)
    }

    /// A bar for each sample, as high as its share of the peak.
    fn sparkline(&self) -> String {
        let peak = self.peak();
        let highest = BARS.len() - 1;
        let bar = |value: &f64| {
            let share = if peak > 0.0 { value / peak } else { 0.0 };
            let height = (share * highest as f64).ceil() as usize;
            BARS[height.min(highest)]
        };
        self.0.iter().map(bar).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_scaled_to_the_peak_and_only_zero_is_lowest() {
        assert_eq!(Series([0.0, 0.1, 35.0, 70.0].into()).sparkline(), "▁▂▅█");
        assert_eq!(Series([0.0, 0.0].into()).sparkline(), "▁▁");
    }
}
