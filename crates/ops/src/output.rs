//! Prints a command's result on stdout, as text or as JSON, and decides its exit code.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Stdout, Write};
use std::process::ExitCode;

use comfy_table::{Table, presets};
use piste_model::{Error, Result};
use serde::Serialize;

/// A command's buffered stdout.
pub struct Output {
    /// Results are printed as JSON.
    pub json: bool,
    /// The result is "different" or "unhealthy", so the exit code is 1.
    pub negative: bool,
    stdout: BufWriter<Stdout>,
    /// The reader has closed the pipe, as `head` does. That is no failure.
    pipe_closed: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, negative: false, stdout: BufWriter::new(io::stdout()), pipe_closed: false }
    }

    /// Prints `value` if JSON was asked for, and otherwise `text`.
    pub fn result(&mut self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if self.json { self.json_line(value) } else { self.line(text) }
    }

    pub fn json_line(&mut self, value: &impl Serialize) -> Result<()> {
        self.line(serde_json::to_string(value).map_err(Error::internal)?)
    }

    pub fn line(&mut self, text: impl Display) -> Result<()> {
        writeln!(self.stdout, "{text}").map_err(|cause| self.write_failed(&cause))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.stdout.flush().map_err(|cause| self.write_failed(&cause))
    }

    /// Ends a command: says what went wrong, if anything did, and gives the exit code.
    pub fn conclude(mut self, program: &str, outcome: Result<()>) -> ExitCode {
        let flushed = self.flush();
        if let Err(error) = outcome.and(flushed)
            && !self.pipe_closed
        {
            tracing::error!("{program}: {error}");
            return error.class.exit_code().into();
        }
        if self.negative { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }

    fn write_failed(&mut self, cause: &io::Error) -> Error {
        self.pipe_closed = cause.kind() == ErrorKind::BrokenPipe;
        Error::transient(format!("cannot write the result: {cause}"))
    }
}

/// Lays rows out in aligned columns under a header.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// Runs a command's asynchronous work to its end, on a runtime of its own.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Runtime::new().map_err(Error::transient)?.block_on(work)
}
