//! Keeps a process's lag, rate and use of disk over time, for the dashboard's charts.
//!
//! A sample is a line of JSON. A full file becomes the old one, so two hold at least a day.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use chrono::Utc;
use piste_home::{Home, Process, ProcessKind};
use piste_model::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::lag::{apply_lag, capture_lag, first_commit_after};
use crate::retention::bytes_of;
use crate::slot::latest_slot_status;
use crate::state::read_state;
use crate::worker::Worker;

const INTERVAL: Duration = Duration::from_secs(10);
/// A day of the longest lines.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The figures of one process at one time. Those that it does not have are left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// In seconds since 1970.
    pub time: i64,
    #[serde(rename = "lag", default, skip_serializing_if = "Option::is_none")]
    pub lag_seconds: Option<f64>,
    #[serde(rename = "rate", default, skip_serializing_if = "Option::is_none")]
    pub rows_per_second: Option<u64>,
    #[serde(rename = "trail", default, skip_serializing_if = "Option::is_none")]
    pub trail_bytes: Option<u64>,
    /// The log that the source keeps for the replication slot.
    #[serde(rename = "retained", default, skip_serializing_if = "Option::is_none")]
    pub retained_bytes: Option<u64>,
}

/// The old file and the current one. Their names have the version of their format.
fn files(home: &Home, process: Process) -> [PathBuf; 2] {
    ["samples-v1.old.jsonl", "samples-v1.jsonl"]
        .map(|name| home.state_directory(process).join(name))
}

impl Sample {
    /// The figures now. It costs much less than the whole status. `None` if the process has none.
    pub fn take(home: &Home, process: Process) -> Result<Option<Self>> {
        let capture = match process.kind {
            ProcessKind::Capture => process.id,
            ProcessKind::Apply => {
                home.capture_named(home.settings(process)?.capture_name().unwrap_or_default())?
            }
            ProcessKind::Merge => return Ok(None),
        };
        let trail = home.trail(capture);
        let Some(end) = trail.end()? else { return Ok(None) };
        let newest = trail.newest_point(&end)?;
        let (_, report) = read_state(home, process)?;
        let rate = if home.is_running(process)? { report.rows_per_second } else { 0 };
        let mut sample =
            Self { time: Utc::now().timestamp(), rows_per_second: Some(rate), ..Self::default() };
        if process.kind == ProcessKind::Capture {
            sample.lag_seconds = capture_lag(home, capture, newest.as_ref())?;
            sample.trail_bytes = Some(bytes_of(&trail, &trail.segments(&end)?)?);
            sample.retained_bytes =
                latest_slot_status(home, process, &report)?.map(|slot| slot.retained_bytes);
        } else {
            let applied =
                home.checkpoint_in(process.id, end.trail)?.unwrap_or_default().applied_through();
            let oldest_unapplied = first_commit_after(&trail, &end, applied)?;
            sample.lag_seconds = apply_lag(home, capture, newest.as_ref(), oldest_unapplied)?.total;
        }
        Ok(Some(sample))
    }

    /// The stored samples, oldest first. A line that a crash has cut short is passed over.
    pub fn read_all(home: &Home, process: Process) -> Result<Vec<Self>> {
        let mut samples = Vec::new();
        for path in files(home, process) {
            let bytes = match fs::read(&path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                read => read.map_err(|cause| Error::file("read", &path, &cause))?,
            };
            let lines = bytes.split(|&byte| byte == b'\n');
            samples.extend(lines.filter_map(|line| serde_json::from_slice::<Self>(line).ok()));
        }
        Ok(samples)
    }

    fn store(&self, home: &Home, process: Process) -> Result<()> {
        let [old, current] = files(home, process);
        let line = serde_json::to_string(self).map_err(Error::internal)? + "\n";
        append(&current, &old, &line).map_err(|cause| Error::file("write", &current, &cause))
    }
}

fn append(current: &Path, old: &Path, line: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().create(true).append(true).mode(0o600).open(current)?;
    piste_machine::give_to_folder_owner(&file, current)?;
    file.write_all(line.as_bytes())?;
    if file.metadata()?.len() >= MAX_FILE_BYTES {
        fs::rename(current, old)?;
    }
    Ok(())
}

/// Takes a sample, stores it and returns it. If that fails, the charts have a gap and nothing else.
pub fn record_sample(home: &Home, process: Process) -> Option<Sample> {
    let log = |error: &Error| tracing::debug!("{process} has no sample for the dashboard: {error}");
    let sample = Sample::take(home, process).inspect_err(log).ok()??;
    // The estimate of disk space needs the sample most when it cannot be stored.
    let _ = sample.store(home, process).inspect_err(log);
    Some(sample)
}

/// Records a worker's samples until the runtime shuts down.
pub(crate) async fn keep_recording(worker: Worker) {
    let Worker { process, reporter, .. } = &worker;
    let process = *process;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let home = worker.view();
        let Ok(sample) = tokio::task::spawn_blocking(move || record_sample(&home, process)).await
        else {
            return;
        };
        if let Some(bytes) = sample.and_then(|sample| sample.trail_bytes) {
            reporter.note_trail_bytes(Instant::now(), bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY_OF_SAMPLES: i64 = 86_400 / INTERVAL.as_secs() as i64;

    fn home_with_state(process: Process) -> (tempfile::TempDir, Home) {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::locate(Some(folder.path().into())).unwrap();
        fs::create_dir_all(home.state_directory(process)).unwrap();
        (folder, home)
    }

    #[test]
    fn a_day_of_samples_is_kept_in_bounded_space() {
        let process = Process::capture(1);
        let (_folder, home) = home_with_state(process);
        let large = Sample {
            time: 0,
            lag_seconds: Some(1_234_567.891),
            rows_per_second: Some(10_000_000),
            trail_bytes: Some(1 << 44),
            retained_bytes: Some(1 << 44),
        };
        let mut rotations = 0;
        for time in 1_800_000_000..1_800_000_000 + 3 * DAY_OF_SAMPLES {
            Sample { time, ..large.clone() }.store(&home, process).unwrap();
            let [old, current] = files(&home, process);
            if !current.exists() {
                rotations += 1;
                assert!(old.metadata().unwrap().len() < MAX_FILE_BYTES + 200);
                assert!(Sample::read_all(&home, process).unwrap().len() as i64 >= DAY_OF_SAMPLES);
            }
        }
        assert_eq!(rotations, 2);
    }

    #[test]
    fn version_1_is_read_past_a_line_that_was_cut_short() {
        let process = Process::capture(1);
        let (_folder, home) = home_with_state(process);
        let fixture = include_str!("../../../tests/fixtures/dashboard-v1/samples-v1.jsonl");
        fs::write(&files(&home, process)[1], fixture).unwrap();
        let samples = Sample::read_all(&home, process).unwrap();
        let first = Sample {
            time: 1_798_761_600,
            lag_seconds: Some(1.5),
            rows_per_second: Some(200),
            trail_bytes: Some(4096),
            retained_bytes: Some(512),
        };
        assert_eq!(samples, [first, Sample { time: 1_798_761_630, ..Sample::default() }]);
    }
}
