//! `reload` has a capture load tables again.

use piste_home::{Home, Process, RequestKind};
use piste_model::{Error, Result, TableName};
use piste_ops::output::{Output, block_on};
use piste_rules::Masks;

use crate::parameters::Parameters;
use crate::request::{no_table_matches, print_requested};
use crate::tables::{capture_state, captured_tables, source_tables};

pub fn run(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&["process", "id", "table", "option", "apply", "name"])?;
    let tables = parameters.take_required_tables()?;
    let option = parameters.take_parsed("option")?;
    let apply = parameters.take_number("apply")?;
    let (home, process) = &parameters.take_capture(home, stored_capture_of(home, apply))?;
    let process = *process;
    if let Some(apply) = apply {
        require_reader(home, process, apply)?;
    }

    let mut names = captured_tables(&capture_state(home, process.id)?, &tables.masks, |_| true);
    if names.is_empty() {
        names = selected_in_source(home, process, &tables.masks)?;
    }
    if names.is_empty() {
        return Err(no_table_matches(&tables.text, process, "captured or selects"));
    }
    home.request(process, RequestKind::reload(tables.text, option, apply))?;
    print_requested(home, process, "reload", &names, output)
}

/// The name of the capture that one of the home's applies reads from its own store, if it does.
fn stored_capture_of(home: &Home, apply: Option<u32>) -> Option<String> {
    let settings = home.settings(Process::apply(apply?)).ok()?;
    settings.capture_name().filter(|_| settings.is_given("trailstore")).map(str::to_owned)
}

/// Refuses an apply that reads another capture.
fn require_reader(home: &Home, capture: Process, apply: u32) -> Result<()> {
    let capture_name = home.apply_config(apply)?.capture_name;
    if home.capture_named(&capture_name)? != capture.id {
        return Err(Error::config(format!("apply: apply {apply} does not read {capture}")));
    }
    Ok(())
}

/// The source's tables that both the capture and the masks select. None if it is out of reach.
fn selected_in_source(home: &Home, capture: Process, masks: &Masks) -> Result<Vec<TableName>> {
    let config = home.capture_config(capture.id)?;
    let tables = block_on(source_tables(&config)).unwrap_or_default();
    let names = tables.into_iter().map(|table| table.listed.name);
    Ok(names.filter(|name| masks.matches(name)).collect())
}
