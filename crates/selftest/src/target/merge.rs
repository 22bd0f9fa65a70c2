//! Has an apply fill a staging table, and checks each of the merge controller's objects for it.

use piste_home::{Connection, ProcessKind};
use piste_model::{Error, Result, TableName};

use super::case::Change::Insert;
use super::case::{self, Case, Event, Redefinition, text_column};
use super::pipeline::Pipeline;
use super::row_cases::unchanged_values;
use super::second_role::SecondRole;
use crate::context::Context;
use crate::report::Check;
use crate::row::{Row, row};
use crate::session::Session;

pub(super) fn run(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let Connection::Snowflake(settings) = &context.connection else {
        return Err(Error::internal("only Snowflake has a merge controller"));
    };
    let schema = context.staging_schema();
    let mut pipeline = Pipeline::new(context, "merge", &[("applymode", "staging")])?;
    pipeline.home.prepare(ProcessKind::Merge, &[])?;
    let command = |pipeline: &Pipeline<'_>, name| {
        pipeline.home.run(ProcessKind::Merge, &[name, &settings.database, &schema]).map(drop)
    };
    let cases = case::place(vec![unchanged_values()], &schema, "staged");
    let case = &cases[0];

    pipeline.trail.write_first_loads(&cases)?;
    pipeline.apply()?;
    command(&pipeline, "register-source")?;
    command(&pipeline, "deploy")?;
    checks.push(Check::of("merge.deploy", verify(&pipeline, case, "merge", &case.first_rows)));
    let reader = grant_to_second_role(context, case);

    pipeline.trail.write_changes(&cases)?;
    pipeline.apply()?;
    checks.push(Check::of("merge.view", verify(&pipeline, case, "view", &case.expected)));

    let task = quoted_object(context, case, "task")?;
    let merged = execute_task(&mut Session::open(context)?, &task)
        .and_then(|()| verify(&pipeline, case, "merge", &case.expected))
        .and_then(|()| verify(&pipeline, case, "view", &case.expected));
    checks.push(Check::of("merge.task", merged));

    let altered = with_added_column(case);
    pipeline.trail.write_changes(std::slice::from_ref(&altered))?;
    pipeline.apply()?;
    let merged = command(&pipeline, "merge")
        .and_then(|()| verify(&pipeline, &altered, "merge", &altered.expected))
        .and_then(|()| verify(&pipeline, &altered, "view", &altered.expected));
    checks.push(Check::of("merge.schema_change", merged));

    if let Some(reader) = reader.transpose() {
        let kept = reader.and_then(|mut reader| verify_grants(context, &mut reader, &altered));
        checks.push(Check::of("merge.second_role", kept));
    }

    pipeline.trail.write_changes(&[with_replaced_column(&altered)])?;
    pipeline.apply()?;
    checks.push(Check::of("merge.outdated_view", require_failing_view(context, case)));
    // This reads the DDL of a view that fails, to see whether it has policies.
    checks.push(Check::of("merge.renewed_view", command(&pipeline, "merge")));
    Ok(())
}

/// Lets the second role read the view and watch the task. `None` if there is no such role.
fn grant_to_second_role<'a>(context: &'a Context, case: &Case) -> Result<Option<SecondRole<'a>>> {
    let Some(mut role) = SecondRole::admit(context, &context.staging_schema())? else {
        return Ok(None);
    };
    role.grant("SELECT", "VIEW", &quoted_object(context, case, "view")?)?;
    role.grant("MONITOR", "TASK", &quoted_object(context, case, "task")?)?;
    Ok(Some(role))
}

/// Fails unless those grants still serve, after the view was replaced and the task altered.
fn verify_grants(context: &Context, role: &mut SecondRole<'_>, case: &Case) -> Result<()> {
    let view = quoted_object(context, case, "view")?;
    role.require_rows(&view, &quoted_object(context, case, "merge")?, case.expected.len())?;
    role.require_grant("MONITOR", "TASK", &quoted_object(context, case, "task")?)
}

/// A view that is built for a column which has been replaced must give no rows.
fn require_failing_view(context: &Context, case: &Case) -> Result<()> {
    let select = format!("SELECT * FROM {}", quoted_object(context, case, "view")?);
    match Session::open(context)?.refusal_of(&select)? {
        Some(_) => Ok(()),
        None => {
            Err(Error::data("the view shows a dropped column's values under a new column's name"))
        }
    }
}

/// The name of one of the staging table's merge objects, which ends with its `kind`.
fn object_name(case: &Case, kind: &str) -> TableName {
    let TableName { schema, table } = &case.table.name;
    TableName::new(schema, format!("{table}_{kind}"))
}

fn quoted_object(context: &Context, case: &Case, kind: &str) -> Result<String> {
    Ok(context.database()?.quote_table(&object_name(case, kind)))
}

/// Fails unless the merge table or the view has these rows.
fn verify(pipeline: &Pipeline<'_>, case: &Case, kind: &str, rows: &[Row]) -> Result<()> {
    let mut object = case.last_table().clone();
    object.name = object_name(case, kind);
    pipeline.verify_all(&[Case::new(case.check, object, rows.to_vec())])
}

/// Has Snowflake run a task now, as it would on its schedule, and waits for the run's end.
pub(super) fn execute_task(session: &mut Session<'_>, task: &str) -> Result<()> {
    let outcome = session.run(&format!("EXECUTE TASK {task} AWAIT"));
    outcome.map_err(|error| error.config_advice("Grant this role EXECUTE TASK on the account"))
}

/// Goes on from the end of a case: a column with a default is added, and a row is inserted.
fn with_added_column(case: &Case) -> Case {
    let mut table = case.table.clone();
    table.version += 1;
    table.columns.push(text_column(4, "added", 10));
    let inserted = row![6, "new", "sixth", "given"];
    let filled = |old: &Row| [old.clone(), row!["default"]].concat();
    let expected = case.expected.iter().map(filled).chain([inserted.clone()]).collect();
    let new = Redefinition { fill: Some((4, "default")), ..Redefinition::to(table) };
    case.clone()
        .with_event(Event::Alter(new))
        .with_changes(vec![Insert(inserted)])
        .expecting(expected)
}

/// Goes on from [`with_added_column`]: that column is dropped, and another gets its name.
fn with_replaced_column(case: &Case) -> Case {
    let mut table = case.last_table().clone();
    table.version += 1;
    table.columns.pop();
    table.columns.push(text_column(5, "added", 10));
    let inserted = row![7, "new", "seventh", "given"];
    case.clone()
        .with_event(Event::Alter(Redefinition::to(table)))
        .with_changes(vec![Insert(inserted)])
}
