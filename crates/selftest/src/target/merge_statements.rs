//! Tries the statements that the merge controller relies on, where a merge could go wrong in a way
//! that its rows do not show.

use piste_model::{Error, Result};
use piste_snowflake::sql::identifier;

use crate::context::Context;
use crate::report::Check;
use crate::session::Session;

pub(super) fn run(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    checks.push(Check::of("statements.consume_stream", consume_stream(context)));
    checks.push(Check::of("statements.show_in_transaction", show_in_transaction(context)));
    checks.push(Check::of("statements.alter_task", alter_task(context)));
    Ok(())
}

/// Creates a scratch table with one column, and returns its quoted name.
fn create_table(context: &Context, session: &mut Session<'_>, name: &str) -> Result<String> {
    let table = context.quoted_table(name)?;
    session.run(&format!("CREATE TABLE {table} (ID NUMBER(9,0))"))?;
    Ok(table)
}

/// An INSERT that selects none of a stream's rows empties the stream, and not before the COMMIT.
/// Otherwise each merge would read all rows again, or would miss them.
fn consume_stream(context: &Context) -> Result<()> {
    let mut session = Session::open(context)?;
    let table = create_table(context, &mut session, "consumed")?;
    let sink = create_table(context, &mut session, "consumed_sink")?;
    let stream = context.quoted_table("consumed_stream")?;
    session.run(&format!("CREATE STREAM {stream} ON TABLE {table} APPEND_ONLY = TRUE"))?;
    session.run(&format!("INSERT INTO {table} VALUES (1), (2)"))?;

    session.run("BEGIN TRANSACTION")?;
    session.run(&format!("INSERT INTO {sink} (ID) SELECT 0 FROM {stream} WHERE 0 = 1"))?;
    let before = session.count(&stream)?;
    session.run("COMMIT")?;
    let after = session.count(&stream)?;
    if (before, after) != (2, 0) {
        return Err(Error::data(format!(
            "after an INSERT of none of its 2 rows, a stream has {before} until the COMMIT and \
             {after} after it"
        )));
    }
    Ok(())
}

/// SHOW does not commit, as DDL would. A merge runs it between consuming its stream and merging.
fn show_in_transaction(context: &Context) -> Result<()> {
    let mut session = Session::open(context)?;
    let table = create_table(context, &mut session, "shown")?;
    let schema = context.database()?.quote_name(&context.schema());

    session.run("BEGIN TRANSACTION")?;
    session.run(&format!("INSERT INTO {table} VALUES (1)"))?;
    session.run(&format!("SHOW STREAMS LIKE 'SHOWN' IN SCHEMA {schema}"))?;
    let before = session.count(&table)?;
    session.run("ROLLBACK")?;
    let after = session.count(&table)?;
    if (before, after) != (1, 0) {
        return Err(Error::data("SHOW has ended the transaction in which it ran"));
    }
    Ok(())
}

/// CREATE OR ALTER TASK gives a task that exists its new statement. This task is never resumed.
fn alter_task(context: &Context) -> Result<()> {
    let mut session = Session::open(context)?;
    let table = create_table(context, &mut session, "altered")?;
    let task = context.quoted_table("altered_task")?;
    let warehouse = identifier(&session.value("SELECT CURRENT_WAREHOUSE()")?.unwrap_or_default());
    for version in [1, 2] {
        session.run(&format!(
            "CREATE OR ALTER TASK {task} WAREHOUSE = {warehouse} SCHEDULE = '60 MINUTES' \
             AUTOCOMMIT = TRUE AS INSERT INTO {table} VALUES ({version})"
        ))?;
    }
    super::merge::execute_task(&mut session, &task)?;
    if session.value(&format!("SELECT MAX(ID) FROM {table}"))?.as_deref() != Some("2") {
        return Err(Error::data("a task has not run the statement that CREATE OR ALTER gave it"));
    }
    Ok(())
}
