//! The checks of a target. Each scenario has a trail, an apply and tables of its own.

mod case;
mod kill;
mod merge;
mod merge_statements;
mod mode_cases;
mod pipeline;
mod read_back;
mod row_cases;
mod schema_cases;
mod second_role;
mod snowflake;
mod trail;

use piste_home::SNOWFLAKE;
use piste_model::{Error, Result};

use self::case::Case;
use self::pipeline::Pipeline;
use crate::context::Context;
use crate::report::Check;

/// A series of checks. If it cannot go on, it fails as a check of its own name.
struct Scenario {
    name: &'static str,
    run: fn(&Context, &mut Vec<Check>) -> Result<()>,
}

const INLINE: Scenario = Scenario { name: "inline", run: inline };
const BULK: Scenario = Scenario { name: "bulk", run: bulk };
const COLUMN_DDL: Scenario = Scenario { name: "columns", run: column_ddl };
const TYPE_DDL: Scenario = Scenario { name: "retype", run: type_ddl };
const TABLE_DDL: Scenario = Scenario { name: "tables", run: table_ddl };
const SERIAL: Scenario = Scenario { name: "serial", run: serial };
const MODES: Scenario = Scenario { name: "modes", run: write_modes };
const KILL: Scenario = Scenario { name: "kill", run: kill::run };

const FOR_SNOWFLAKE: &[Scenario] = &[
    INLINE,
    BULK,
    SERIAL,
    Scenario { name: "parallel", run: parallel },
    COLUMN_DDL,
    TYPE_DDL,
    TABLE_DDL,
    MODES,
    KILL,
    Scenario { name: "merge", run: merge::run },
    Scenario { name: "snowflake", run: snowflake::run },
    Scenario { name: "statements", run: merge_statements::run },
    Scenario { name: "second_role", run: second_role::run },
];
const FOR_OTHERS: &[Scenario] = &[
    INLINE,
    BULK,
    SERIAL,
    COLUMN_DDL,
    TYPE_DDL,
    TABLE_DDL,
    Scenario { name: "native", run: native_ddl },
    MODES,
    KILL,
];

/// Runs the scenarios, and records their checks in order. On Snowflake they run at the same time,
/// since each statement is slow there and the warehouse is paid for by the second.
pub(crate) fn run(context: &Context, record: &mut dyn FnMut(Check)) {
    if context.dbtype() != SNOWFLAKE {
        for scenario in FOR_OTHERS {
            for check in scenario.checks(context) {
                record(check);
            }
        }
        return;
    }
    std::thread::scope(|scope| {
        let start = |scenario: &'static Scenario| scope.spawn(|| scenario.checks(context));
        let threads: Vec<_> = FOR_SNOWFLAKE.iter().map(start).collect();
        for (scenario, thread) in FOR_SNOWFLAKE.iter().zip(threads) {
            match thread.join() {
                Ok(checks) => {
                    for check in checks {
                        record(check);
                    }
                }
                Err(_) => record(Check::of(scenario.name, Err(Error::internal("it has panicked")))),
            }
        }
    });
}

impl Scenario {
    fn checks(&self, context: &Context) -> Vec<Check> {
        let mut checks = Vec::new();
        if let Err(error) = (self.run)(context, &mut checks) {
            checks.push(Check::of(self.name, Err(error)));
        }
        checks
    }
}

fn inline(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let cases = row_cases::for_write_path(context.dbtype());
    let pipeline = run_cases(context, "inline", &[("bulkthreshold", "0")], cases, checks)?;
    checks.push(Check::of("inline.path", pipeline.require_no_bulk_rows()));
    Ok(())
}

fn bulk(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let cases = row_cases::for_write_path(context.dbtype());
    let pipeline = run_cases(context, "bulk", &[("bulkthreshold", "1")], cases, checks)?;
    checks.push(Check::of("bulk.path", pipeline.require_no_inline_rows()));
    Ok(())
}

/// One transaction over many tables, which are written one after another.
fn serial(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let parameters: &[_] =
        if context.dbtype() == SNOWFLAKE { &[("parallelstatements", "1")] } else { &[] };
    run_cases(context, "serial", parameters, row_cases::many_tables(3), checks)?;
    Ok(())
}

/// The same with more tables than are written at a time.
fn parallel(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let parameters = [("parallelstatements", "8")];
    let pipeline = run_cases(context, "parallel", &parameters, row_cases::many_tables(10), checks)?;
    checks.push(Check::of("parallel.first_try", pipeline.require_no_serial_retry()));
    Ok(())
}

fn column_ddl(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let parameters = [("ddlprocessing", "dictionary")];
    run_cases(context, "columns", &parameters, schema_cases::of_columns(), checks)?;
    Ok(())
}

fn type_ddl(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let parameters = [("ddlprocessing", "dictionary")];
    run_cases(context, "retype", &parameters, schema_cases::of_types(), checks)?;
    Ok(())
}

fn table_ddl(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let parameters = [("ddlprocessing", "dictionary")];
    run_cases(context, "tables", &parameters, schema_cases::of_tables(), checks)?;
    Ok(())
}

fn native_ddl(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let cases = vec![schema_cases::with_statement(context.dbtype())];
    run_cases(context, "native", &[("ddlprocessing", "native")], cases, checks)?;
    Ok(())
}

fn write_modes(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let label = "modes";
    let (changes, reloads) = mode_cases::changes_and_reloads();
    let mut pipeline = run_cases(context, label, &mode_cases::PARAMETERS, changes, checks)?;
    let reloads = case::place(reloads, &context.schema(), label);
    pipeline.trail.write_changes(&reloads)?;
    checks.push(Check::of("modes.apply_reloads", pipeline.apply()));
    check_tables(&pipeline, label, &reloads, checks)
}

/// Has an apply with these parameters load the cases' tables and then change them, and adds a
/// check for the apply and one for each name that the cases have.
fn run_cases<'a>(
    context: &'a Context,
    label: &str,
    parameters: &[(&str, &str)],
    cases: Vec<Case>,
    checks: &mut Vec<Check>,
) -> Result<Pipeline<'a>> {
    let mut pipeline = Pipeline::new(context, label, parameters)?;
    let cases = case::place(cases, &context.schema(), label);
    pipeline.trail.write_first_loads(&cases)?;
    let loaded = pipeline.apply();
    pipeline.trail.write_changes(&cases)?;
    // The tables that a failure has spared are still worth checking.
    let changed = pipeline.apply();
    checks.push(Check::of(format!("{label}.apply"), loaded.and(changed)));
    check_tables(&pipeline, label, &cases, checks)?;
    Ok(pipeline)
}

/// Adds a check for each name that the cases have.
fn check_tables(
    pipeline: &Pipeline<'_>,
    label: &str,
    cases: &[Case],
    checks: &mut Vec<Check>,
) -> Result<()> {
    let mut outcomes: Vec<(&str, Result<()>)> = Vec::new();
    for (case, outcome) in cases.iter().zip(pipeline.verify(cases)?) {
        match outcomes.iter_mut().find(|(name, _)| *name == case.check) {
            Some((_, earlier)) => *earlier = earlier.clone().and(outcome),
            None => outcomes.push((case.check, outcome)),
        }
    }
    for (name, outcome) in outcomes {
        checks.push(Check::of(format!("{label}.{name}"), outcome));
    }
    Ok(())
}
