//! Progress bars, which share stderr with the log.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::{
    HumanCount, HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle,
};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

const BAR_TEMPLATE: &str = "{msg:40} {bar:30} {human_pos}/{human_len} rows {eta}";
/// How often progress is logged when there is no terminal to draw a bar on.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Writes log lines to stderr without tearing the bars that are drawn there.
pub(crate) struct StderrAboveBars;

impl Write for StderrAboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A closed stderr is no reason to stop replicating.
        let _ = BARS.suspend(|| io::stderr().write_all(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The progress of reading one table: a bar on a terminal, and otherwise a log line now and then.
pub struct LoadBar {
    bar: ProgressBar,
    /// The rows that an earlier run has read.
    rows_before: u64,
    logged_at: Instant,
}

impl LoadBar {
    /// Shows a bar labelled with the verb and the table, of which `rows` are read already.
    pub fn new(verb: &str, table: String, rows: u64) -> Self {
        let style = ProgressStyle::with_template(BAR_TEMPLATE)
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = BARS
            .add(ProgressBar::no_length())
            .with_message(format!("{verb} {table}"))
            .with_position(rows)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Self { bar, rows_before: rows, logged_at: Instant::now() }
    }

    /// Sets the estimate of how many rows the table has.
    pub fn expect_rows(&self, rows: u64) {
        self.bar.set_length(rows);
    }

    pub fn add_rows(&mut self, rows: u64) {
        self.bar.inc(rows);
        if BARS.is_hidden() && self.logged_at.elapsed() > LOG_INTERVAL {
            self.logged_at = Instant::now();
            let done = HumanCount(self.bar.position());
            let expected = HumanCount(self.bar.length().unwrap_or(0));
            let left = match self.time_left() {
                Some(time) => format!(", about {} left", HumanDuration(time)),
                None => String::new(),
            };
            tracing::info!("{}: {done} of about {expected} rows{left}", self.bar.message());
        }
    }

    /// How long the rest takes at the rate so far. `None` before the first rows, and once the table
    /// has had more rows than its estimate.
    pub fn time_left(&self) -> Option<Duration> {
        let read = self.bar.position() - self.rows_before;
        let rest = self.bar.length()?.checked_sub(self.bar.position())?;
        let seconds = self.bar.elapsed().as_secs_f64() * rest as f64 / read as f64;
        Duration::try_from_secs_f64(seconds).ok()
    }
}

impl Drop for LoadBar {
    fn drop(&mut self) {
        BARS.remove(&self.bar);
    }
}
