//! Sets up a program's log, on stderr or in a rotated file.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Mutex;

use file_rotate::compression::Compression;
use file_rotate::suffix::AppendCount;
use file_rotate::{ContentLimit, FileRotate};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

use crate::progress::StderrAboveBars;

/// How many rotated log files are kept beside the current one.
const OLD_LOGS: usize = 5;
/// The lowest `debuglevel` that logs SQL with row values.
const DEBUG_LEVEL_WITH_VALUES: u8 = 14;

/// How each line of the log is written.
#[derive(Clone, Copy, Default)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// A log file, and the size at which it is rotated.
pub(crate) struct LogFile {
    pub(crate) path: PathBuf,
    pub(crate) max_bytes: usize,
}

/// What a program that keeps running logs, and where.
#[derive(Default)]
pub(crate) struct LogSettings {
    pub(crate) debug_level: u8,
    pub(crate) format: LogFormat,
    /// Without a file, the log goes to stderr.
    pub(crate) file: Option<LogFile>,
}

/// Sets up the log and TLS for a command that ends by itself. It logs plain lines on stderr.
pub fn start_command() {
    let layer = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(|| StderrAboveBars)
        .without_time()
        .with_level(false);
    install(0, layer.boxed());
}

/// Sets up the log and TLS for a command that keeps running. Each line has a time and a level.
pub fn start_service(format: LogFormat) {
    start_worker(LogSettings { format, ..LogSettings::default() });
}

/// Sets up the log and TLS for a worker. A panic goes to the log too.
pub(crate) fn start_worker(settings: LogSettings) {
    let writer = match settings.file {
        Some(file) => rotating_writer(file),
        None => BoxMakeWriter::new(|| StderrAboveBars),
    };
    let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
    let layer = match settings.format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    install(settings.debug_level, layer);
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
}

fn rotating_writer(file: LogFile) -> BoxMakeWriter {
    let mut options = OpenOptions::new();
    options.read(true).create(true).append(true).mode(0o600);
    let rotating = FileRotate::new(
        file.path,
        AppendCount::new(OLD_LOGS),
        ContentLimit::BytesSurpassed(file.max_bytes),
        Compression::None,
        Some(options),
    );
    BoxMakeWriter::new(Mutex::new(rotating))
}

/// Installs what is global to the process: the logger, and rustls's cryptography.
fn install(debug_level: u8, layer: Box<dyn Layer<Registry> + Send + Sync>) {
    // With more than one provider compiled in, rustls panics unless one is chosen.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let level = match debug_level {
        0 => Level::INFO,
        1..=7 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let values_level = if debug_level >= DEBUG_LEVEL_WITH_VALUES { level } else { Level::INFO };
    // Drivers log statements and addresses; only piste's own lines are known to hold no secret.
    let own_lines =
        Targets::new().with_target("piste", level).with_target("piste_values", values_level);
    tracing_subscriber::registry().with(layer).with(own_lines).init();
}
