//! `resume` lifts the suspension of an apply's tables, or lets it write to a promoted target again.

use piste_home::{Flag, Home, ProcessKind, RequestKind};
use piste_model::Result;
use piste_ops::Stores;
use piste_ops::output::Output;
use serde_json::json;

use crate::hosts::view_of_own_apply;
use crate::parameters::{ALL_TABLES, Parameters};
use crate::request::{no_table_matches, print_requested};
use crate::results::json_about;
use crate::store_checks::set_promoted;

pub fn run(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&["process", "id", "table"])?;
    let tables = parameters.take_tables()?;
    let process = parameters.take_prepared(home, ProcessKind::Apply)?;
    if tables.is_none() && Stores::new(home).view_of(process)?.has_flag(process, Flag::Promoted) {
        set_promoted(home, process, false)?;
        let text = format!("{process} may write to its promoted target again");
        return output.result(&json_about(process, json!({ "tables": [] })), text);
    }

    let home = &view_of_own_apply(home, process)?;
    let checkpoint = home.checkpoint(process.id)?.unwrap_or_default();
    let mut names = Vec::new();
    for (_, suspension) in checkpoint.suspended() {
        if tables.as_ref().is_none_or(|tables| tables.masks.matches(&suspension.name)) {
            names.push(suspension.name.clone());
        }
    }
    let masks = tables.map_or(ALL_TABLES.to_owned(), |tables| tables.text);
    if names.is_empty() {
        return Err(no_table_matches(&masks, process, "suspended"));
    }
    home.request(process, RequestKind::Resume { tables: masks })?;
    print_requested(home, process, "resume", &names, output)
}
