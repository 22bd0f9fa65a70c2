//! `/api/history`: the processes' samples, in steps of equal length.

use chrono::Utc;
use piste_home::{Home, Process, ProcessKind};
use piste_model::Result;
use piste_ops::Sample;
use serde::{Deserialize, Serialize};

/// How far back the charts go.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Range {
    #[default]
    Hour,
    Day,
}

impl Range {
    /// The seconds of one step, which holds at least one sample of a running worker, and their count.
    fn steps(self) -> (i64, i64) {
        match self {
            Self::Hour => (15, 240),
            Self::Day => (300, 288),
        }
    }
}

#[derive(Serialize)]
pub(crate) struct History {
    step_seconds: i64,
    /// The start of each step, in seconds since 1970.
    times: Vec<i64>,
    processes: Vec<Series>,
}

/// One process's figures, with a value for each step that has a sample.
#[derive(Debug, PartialEq, Serialize)]
struct Series {
    #[serde(flatten)]
    process: Process,
    /// The rate is a step's mean, and each other figure its highest.
    lag_seconds: Vec<Option<f64>>,
    rows_per_second: Vec<Option<f64>>,
    trail_bytes: Vec<Option<u64>>,
    retained_bytes: Vec<Option<u64>>,
}

impl History {
    pub(crate) fn read(home: &Home, range: Range) -> Result<Self> {
        let (step_seconds, count) = range.steps();
        let last = Utc::now().timestamp() / step_seconds;
        let times: Vec<_> = (last + 1 - count..=last).map(|step| step * step_seconds).collect();
        let mut processes = Vec::new();
        for process in
            home.processes()?.into_iter().filter(|process| process.kind != ProcessKind::Merge)
        {
            let mut samples = Sample::read_all(home, process)?;
            // What keeps it from being taken is among the overview's problems.
            samples.extend(Sample::take(home, process).ok().flatten());
            processes.push(Series::of(process, &samples, &times, step_seconds));
        }
        Ok(Self { step_seconds, times, processes })
    }
}

impl Series {
    fn of(process: Process, samples: &[Sample], times: &[i64], step_seconds: i64) -> Self {
        let mut steps: Vec<Vec<&Sample>> = vec![Vec::new(); times.len()];
        for sample in samples {
            if let Ok(index) = times.binary_search(&(sample.time / step_seconds * step_seconds)) {
                steps[index].push(sample);
            }
        }
        let highest = |figure: fn(&Sample) -> Option<u64>| {
            steps.iter().map(|step| step.iter().copied().filter_map(figure).max()).collect()
        };
        let highest_lag = |step: &Vec<&Sample>| {
            step.iter().filter_map(|sample| sample.lag_seconds).reduce(f64::max)
        };
        let mean_rate = |step: &Vec<&Sample>| {
            let rates = step.iter().filter_map(|sample| Some(sample.rows_per_second? as f64));
            rates.reduce(|sum, rate| sum + rate).map(|sum| sum / step.len() as f64)
        };
        Self {
            process,
            lag_seconds: steps.iter().map(highest_lag).collect(),
            rows_per_second: steps.iter().map(mean_rate).collect(),
            trail_bytes: highest(|sample| sample.trail_bytes),
            retained_bytes: highest(|sample| sample.retained_bytes),
        }
    }
}

#[cfg(test)]
#[test]
fn a_step_has_its_highest_lag_and_its_mean_rate() {
    let sample = |time, lag, rate| Sample {
        time,
        lag_seconds: Some(lag),
        rows_per_second: Some(rate),
        ..Sample::default()
    };
    let samples =
        [sample(99, 50.0, 50), sample(100, 3.0, 10), sample(109, 1.0, 20), sample(125, 0.0, 0)];
    let series = Series::of(Process::apply(1), &samples, &[100, 110, 120], 10);
    assert_eq!(series.lag_seconds, [Some(3.0), None, Some(0.0)]);
    assert_eq!(series.rows_per_second, [Some(15.0), None, Some(0.0)]);
    assert_eq!(series.trail_bytes, [None; 3]);
}
