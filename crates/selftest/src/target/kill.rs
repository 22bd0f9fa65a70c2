//! Kills an apply in the middle of a transaction, and starts it again.
//!
//! The transaction changes two tables, and the self-test holds a lock on the second. So once the
//! apply has sent its statement for that one, it is sure to have begun and not to have committed.

use piste_home::{ProcessKind, SNOWFLAKE};
use piste_model::Result;

use super::case::Change::{Insert, Update};
use super::case::{self, Case, keyless_table, plain_table};
use super::pipeline::Pipeline;
use crate::context::Context;
use crate::report::Check;
use crate::row::row;
use crate::session::Session;

const LOCKED_TABLE: &str = "kill_locked";

pub(super) fn run(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    // At this level the apply logs each statement as it sends it.
    let mut parameters = vec![("debuglevel", "14")];
    if context.dbtype() != SNOWFLAKE {
        parameters.push(("locktimeout", "120"));
    }
    let mut pipeline = Pipeline::new(context, "kill", &parameters)?;
    let cases = case::place(cases(), &context.schema(), "kill");
    pipeline.trail.write_first_loads(&cases)?;
    pipeline.apply()?;
    pipeline.trail.write_changes(&cases)?;

    let mut lock_holder = Session::open(context)?;
    let note = context.database()?.quote_name("note");
    lock_holder.run("BEGIN TRANSACTION")?;
    lock_holder
        .run(&format!("UPDATE {} SET {note} = 'held'", context.quoted_table(LOCKED_TABLE)?))?;
    let apply = pipeline.home.start(ProcessKind::Apply, &["--once"])?;
    apply.kill_when(context, "its statement for the locked table", |apply| {
        Ok(apply.output()?.lines().any(updates_locked_table))
    })?;
    lock_holder.run("ROLLBACK")?;

    let unchanged = |case: &Case| case.clone().expecting(case.first_rows.clone());
    let unchanged: Vec<_> = cases.iter().map(unchanged).collect();
    checks.push(Check::of("kill.shows_no_part", pipeline.verify_all(&unchanged)));
    let restarted = pipeline.apply().and_then(|()| pipeline.verify_all(&cases));
    checks.push(Check::of("kill.applies_once", restarted));
    Ok(())
}

/// The first table has no key, so a row that is applied twice shows.
fn cases() -> Vec<Case> {
    vec![
        Case::new("kill", keyless_table("first"), vec![row![1, "old"]])
            .with_changes(vec![Insert(row![2, "new"])])
            .expecting(vec![row![1, "old"], row![2, "new"]]),
        Case::new("kill", plain_table("locked"), vec![row![1, "old"]])
            .with_changes(vec![Update(row![1, "new"])])
            .expecting(vec![row![1, "new"]]),
    ]
}

/// Whether a line of the log is an UPDATE of the locked table, or a MERGE that has one.
fn updates_locked_table(line: &str) -> bool {
    line.contains("UPDATE ") && line.to_lowercase().contains(LOCKED_TABLE)
}
