//! `compare` checks an apply's target against the source.

use piste_compare::{Comparison, MergeView, Options, Outcome, Start, TableReport, TableResult};
use piste_connector::{Catalog, Loader, Source, Target};
use piste_databases::{Database, with_source, with_target};
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, ProcessKind};
use piste_model::{Error, Result, TableName};
use piste_ops::Signals;
use piste_ops::output::{Output, table};
use serde::Serialize;
use serde_json::json;
use uuid::Uuid;

use crate::parameters::{ALL_TABLES, Parameters};
use crate::request::names_of;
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
    let Some(outcome) = Signals::catch()?.unless_caught(comparison) else {
        return Err(Error::transient("stopped. To go on, run the same command with --resume"));
    };
    print(process, &outcome?, output)
}

async fn compare(
    home: &Home,
    capture: &CaptureConfig,
    apply: &ApplyConfig,
    options: Options,
    start: Start,
) -> Result<Outcome> {
    let (loader, catalog) = connect_source(capture).await?;
    let target_database = Database::of(&apply.connection)?;
    let has_merge_process = home.processes()?.iter().any(|other| other.kind == ProcessKind::Merge);
    let view_of = |staging: &TableName| {
        Ok(match target_database.merge_view(home, staging)? {
            Some(view) => MergeView::Named(view),
            None if has_merge_process => MergeView::NotDeployed,
            None => MergeView::NoMergeProcess,
        })
    };
    with_target!(home, apply, connect => {
        let target = connect().await?;
        let comparison = Comparison {
            home,
            capture,
            apply,
            loader: loader.as_ref(),
            catalog: catalog.as_ref(),
            target: &target,
            view_of: &view_of,
            options,
        };
        let outcome = comparison.run(start).await;
        target.close().await;
        outcome
    })
}

async fn connect_source(capture: &CaptureConfig) -> Result<(Box<dyn Loader>, Box<dyn Catalog>)> {
    with_source!(capture, connect => {
        let source = connect(Uuid::nil()).await?;
        Ok((Box::new(source.loader()), Box::new(source.catalog())))
    })
}

/// How many tables have each verdict.
#[derive(Serialize)]
struct Totals {
    tables: usize,
    equal: usize,
    different: usize,
    not_judged: usize,
    waiting: usize,
    /// By a filter or by a rule.
    exempt: usize,
}

impl Totals {
    fn of(outcome: &Outcome) -> Self {
        let count =
            |result| outcome.reports.iter().filter(|report| report.result == result).count();
        Self {
            tables: outcome.reports.len() + outcome.excluded.len(),
            equal: count(TableResult::Equal),
            different: count(TableResult::Different),
            not_judged: count(TableResult::NotJudged),
            waiting: count(TableResult::Waiting),
            exempt: count(TableResult::Exempt) + outcome.excluded.len(),
        }
    }

    fn line(&self) -> String {
        let Self { tables, equal, different, not_judged, waiting, exempt } = self;
        format!(
            "Tables: {tables}. Equal: {equal}, different: {different}, not judged: {not_judged}, \
             waiting: {waiting}, exempt: {exempt}"
        )
    }
}

/// Prints the reports. If some tables only need waiting for, it fails so that the caller tries again.
fn print(process: Process, outcome: &Outcome, output: &mut Output) -> Result<()> {
    let totals = Totals::of(outcome);
    let excluded = names_of(&outcome.excluded);
    output.negative = totals.different + totals.not_judged > 0;
    let is_equal = !output.negative && totals.waiting == 0;
    let result = json!({ "equal": is_equal, "totals": totals, "tables": outcome.reports, "excluded": excluded });
    output.result(&json_about(process, result), text(&outcome.reports, &excluded, &totals))?;
    output.flush()?;
    if output.negative || is_equal {
        return Ok(());
    }
    let problem = match outcome.reports.iter().map(|report| report.behind).sum::<u64>() {
        0 => format!("{} tables cannot be judged yet", totals.waiting),
        rows => format!("{rows} rows have changes that {process} has not applied yet"),
    };
    Err(Error::transient(problem).advice("Let the workers run, and compare again"))
}

fn text(reports: &[TableReport], excluded: &[String], totals: &Totals) -> String {
    let header = ["TABLE", "TARGET", "ROWS", "MISSING", "EXTRA", "DIFFERENT", "REPAIRED", "RESULT"];
    let mut lines = vec![table(header, reports.iter().map(summary_row))];
    for report in reports {
        for detail in details(report) {
            lines.push(format!("{}: {detail}", report.table));
        }
    }
    if !excluded.is_empty() {
        lines.push(format!("Exempt, as a rule excludes them: {}", excluded.join(", ")));
    }
    lines.push(totals.line());
    lines.join("\n")
}

fn summary_row(report: &TableReport) -> [String; 8] {
    let result = match report.result {
        TableResult::Equal => "equal",
        TableResult::Different => "different",
        TableResult::NotJudged => "not judged",
        TableResult::Waiting if report.behind > 0 => "behind",
        TableResult::Waiting => "waiting",
        TableResult::Exempt => "exempt",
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
