//! `compare` checks an apply's target against the source.

use piste_compare::{Comparison, Options, Start, TableReport};
use piste_connector::{Loader, Source, Target};
use piste_databases::{Database, with_source, with_target};
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, ProcessKind};
use piste_model::{Error, Result, TableName};
use piste_ops::Signals;
use piste_ops::output::{Output, table};
use serde_json::json;
use uuid::Uuid;

use crate::parameters::{ALL_TABLES, Parameters};
use crate::results::json_about;

/// The flags of `piste compare`.
#[derive(clap::Args)]
pub struct CompareFlags {
    /// Check only the rows that have changed since the last comparison
    #[arg(long)]
    incremental: bool,
    /// Have the apply fix the differences, and check again
    #[arg(long)]
    repair: bool,
    /// Go on with a comparison that was stopped, at the table that it was in
    #[arg(long)]
    resume: bool,
    /// The most differences to list for a table; all are counted
    #[arg(long, default_value_t = 100)]
    limit: usize,
}

pub fn run(
    home: &Home,
    mut parameters: Parameters,
    flags: &CompareFlags,
    output: &mut Output,
) -> Result<()> {
    parameters.allow_only(&["process", "id", "table"])?;
    let tables = parameters.take_tables()?;
    let process = parameters.take_prepared(home, ProcessKind::Apply)?;
    let apply = home.apply_config(process.id)?;
    let capture = home.capture_config(home.capture_named(&apply.capture_name)?)?;
    let options = Options {
        tables: tables.map_or(ALL_TABLES.to_owned(), |tables| tables.text),
        incremental: flags.incremental,
        repair: flags.repair,
        limit: flags.limit,
    };
    let start = if flags.resume { Start::WhereStopped } else { Start::FromFirstTable };
    let comparison = compare(home, &capture, &apply, options, start);
    let Some(reports) = Signals::catch()?.unless_caught(comparison) else {
        return Err(Error::transient("stopped. To go on, run the same command with --resume"));
    };
    print(process, &reports?, output)
}

async fn compare(
    home: &Home,
    capture: &CaptureConfig,
    apply: &ApplyConfig,
    options: Options,
    start: Start,
) -> Result<Vec<TableReport>> {
    let loader = connect_loader(capture).await?;
    let target_database = Database::of(&apply.connection)?;
    let view_of = |staging: &TableName| target_database.merge_view(home, staging);
    with_target!(home, apply, connect => {
        let target = connect().await?;
        let comparison = Comparison {
            home,
            capture,
            apply,
            loader: loader.as_ref(),
            target: &target,
            view_of: &view_of,
            options,
        };
        let reports = comparison.run(start).await;
        target.close().await;
        reports
    })
}

async fn connect_loader(capture: &CaptureConfig) -> Result<Box<dyn Loader>> {
    with_source!(capture, connect => Ok(Box::new(connect(Uuid::nil()).await?.loader())))
}

/// Prints the reports. If nothing differs but some rows could not be judged yet, fails so that the
/// caller tries again.
fn print(process: Process, reports: &[TableReport], output: &mut Output) -> Result<()> {
    let differs = reports.iter().any(TableReport::differs);
    let rows_behind: u64 = reports.iter().map(|report| report.behind).sum();
    output.negative = differs;
    let result = json!({ "equal": !differs && rows_behind == 0, "tables": reports });
    output.result(&json_about(process, result), text(reports))?;
    output.flush()?;
    if !differs && rows_behind > 0 {
        let problem = format!("{rows_behind} rows have changes that {process} has not applied yet");
        return Err(Error::transient(problem).advice("Run it, and compare again"));
    }
    Ok(())
}

fn text(reports: &[TableReport]) -> String {
    let header = ["TABLE", "TARGET", "ROWS", "MISSING", "EXTRA", "DIFFERENT", "REPAIRED", "RESULT"];
    let mut lines = vec![table(header, reports.iter().map(summary_row))];
    for report in reports {
        for detail in details(report) {
            lines.push(format!("{}: {detail}", report.table));
        }
    }
    lines.join("\n")
}

fn summary_row(report: &TableReport) -> [String; 8] {
    let result = if report.differs() {
        "different"
    } else if report.not_judged.is_some() {
        "not judged"
    } else if report.behind > 0 {
        "behind"
    } else {
        "equal"
    };
    [
        report.table.clone(),
        report.target.clone(),
        report.rows.to_string(),
        report.missing.to_string(),
        report.extra.to_string(),
        report.different.to_string(),
        report.repaired.to_string(),
        result.to_owned(),
    ]
}

fn details(report: &TableReport) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(reason) = &report.not_judged {
        lines.push(format!("not judged, as {reason}"));
    }
    if !report.columns_not_judged.is_empty() {
        let columns = report.columns_not_judged.join(", ");
        lines.push(format!("the computed columns {columns} are not judged"));
    }
    lines.extend(report.structure.iter().cloned());
    lines.extend(report.differences.iter().map(ToString::to_string));
    lines
}
