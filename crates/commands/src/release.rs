//! `release begin` disables the capture of some tables for a migration, and `release end` enables
//! it again.

use piste_home::{Home, Process, RequestKind};
use piste_model::{Result, TableName};
use piste_ops::control;
use piste_ops::output::Output;
use piste_trail::{Definition, Pause};
use serde_json::json;

use crate::parameters::{Parameters, TableMasks};
use crate::request::{names_of, no_table_matches, print_requested};
use crate::results::json_about;
use crate::tables::{capture_state, captured_tables};

/// Has the capture read the tables' last changes and let go of them, and waits for that.
pub fn begin(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let (view, process, tables) = parse(home, parameters)?;
    let home = &view;
    let captured = captured_tables(&capture_state(home, process.id)?, &tables.masks, |_| true);
    if captured.is_empty() {
        return Err(no_table_matches(&tables.text, process, "captured"));
    }
    control::request_and_wait(home, process, RequestKind::Release { tables: tables.text.clone() })?;
    let names = names_of(&captured);
    let text = format!(
        "Released {}. After the migration, run piste release end id={} 'table={}'",
        names.join(", "),
        process.id,
        tables.text
    );
    output.result(&json_about(process, json!({ "tables": names })), text)
}

/// Asks for a reload of the released tables, which also enables their capture again.
pub fn end(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let (view, process, tables) = parse(home, parameters)?;
    let home = &view;
    let is_released = |table: &Definition| table.metadata.pause == Some(Pause::Released);
    let released = captured_tables(&capture_state(home, process.id)?, &tables.masks, is_released);
    if released.is_empty() {
        return Err(no_table_matches(&tables.text, process, "released"));
    }
    let masks: Vec<_> = released.iter().map(TableName::mask).collect();
    let reload = RequestKind::reload(masks.join(","), None, None);
    home.request(process, reload)?;
    print_requested(home, process, "restore and reload", &released, output)
}

fn parse(home: &Home, mut parameters: Parameters) -> Result<(Home, Process, TableMasks)> {
    parameters.allow_only(&["process", "id", "table", "name"])?;
    let tables = parameters.take_required_tables()?;
    let (view, process) = parameters.take_capture(home, None)?;
    Ok((view, process, tables))
}
