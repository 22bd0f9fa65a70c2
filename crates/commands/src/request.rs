//! What the commands share that ask a worker to do something to some tables.

use piste_home::{Home, Process};
use piste_model::{Error, Result, TableName};
use piste_ops::output::Output;
use serde_json::json;

use crate::results::json_about;

pub(crate) fn names_of(tables: &[TableName]) -> Vec<String> {
    tables.iter().map(ToString::to_string).collect()
}

/// The error for masks that match none of the tables that the process has, say, `captured`.
pub(crate) fn no_table_matches(masks: &str, process: Process, participle: &str) -> Error {
    Error::config(format!("table: {masks} matches no table that {process} has {participle}"))
}

/// Says that the process has been asked to `verb` these tables, and when it will.
pub(crate) fn print_requested(
    home: &Home,
    process: Process,
    verb: &str,
    tables: &[TableName],
    output: &mut Output,
) -> Result<()> {
    let names = names_of(tables);
    let remote = home.elsewhere(process).map(|record| format!("{process} on {}", record.host));
    let label = remote.unwrap_or_else(|| process.to_string());
    let when = if home.is_running(process)? { "now" } else { "when it next starts" };
    let text = format!("Asked {label} to {verb} {} {when}", names.join(", "));
    output.result(&json_about(process, json!({ "tables": names })), text)
}
