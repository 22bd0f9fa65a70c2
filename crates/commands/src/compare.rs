//! `compare` checks an apply's target against the source.

use std::time::{Duration, Instant};

use chrono::Utc;
use piste_compare::{Comparison, MergeView, Options, Outcome, Start, TableReport, TableResult};
use piste_connector::{Catalog, Loader, Source, Target};
use piste_databases::{Database, with_source, with_target};
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, ProcessKind};
use piste_model::{Error, Result, TableName};
use piste_ops::output::{Output, table};
use piste_ops::{ProcessStatus, Signals, State, Verdict, Verdicts};
use serde::Serialize;
use serde_json::json;
use uuid::Uuid;

use crate::hosts::view_of_own_apply;
use crate::parameters::{ALL_TABLES, Parameters};
use crate::request::names_of;
use crate::results::json_about;
use crate::status_text::describe_loads;

const LOAD_POLL_INTERVAL: Duration = Duration::from_millis(500);
const LOAD_REPORT_INTERVAL: Duration = Duration::from_secs(10);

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
    let home = &view_of_own_apply(home, process)?;
    let apply = home.apply_config(process.id)?;
    let capture = home.capture_config(home.capture_named(&apply.capture_name)?)?;
    // This fails at once without the source's login.
    Database::of(&capture.connection)?;
    let options = Options {
        tables: tables.map_or(ALL_TABLES.to_owned(), |tables| tables.text),
        incremental: flags.incremental,
        repair: flags.repair,
        limit: flags.limit,
    };
    let start = if flags.resume { Start::WhereStopped } else { Start::FromFirstTable };
    let is_of_all_tables = options.tables == ALL_TABLES;
    let earlier = Verdicts::read(home, process).unwrap_or_default();
    let comparison = async {
        if earlier.tables.is_empty() {
            wait_for_loads(home, Process::capture(capture.id), process).await;
        }
        compare(home, &capture, &apply, options, start).await
    };
    let Some(outcome) = Signals::catch()?.unless_caught(comparison) else {
        return Err(Error::transient("stopped. To go on, run the same command with --resume"));
    };
    let outcome = outcome?;
    let mut verdicts =
        if is_of_all_tables && !flags.incremental { Verdicts::default() } else { earlier };
    note_verdicts(&mut verdicts, &outcome.reports, flags.incremental)?;
    verdicts.write(home, process)?;
    print(process, &outcome, output)
}

/// Waits while both workers are at the loads, and nothing holds those up. That lets an apply's
/// first comparison follow `piste run` at once.
async fn wait_for_loads(home: &Home, capture: Process, apply: Process) {
    let mut told_at: Option<Instant> = None;
    loop {
        let [capture, apply] = [capture, apply].map(|process| ProcessStatus::of(home, process));
        let is_at_work =
            |status: &ProcessStatus| status.state.is_working() || status.state == State::Starting;
        let is_held_up = capture.loads.iter().any(|load| load.waits_for.is_some());
        if apply.loads.is_empty() || is_held_up || !is_at_work(&capture) || !is_at_work(&apply) {
            return;
        }
        if told_at.is_none_or(|time| time.elapsed() >= LOAD_REPORT_INTERVAL) {
            let loads = if capture.loads.is_empty() { &apply.loads } else { &capture.loads };
            tracing::info!("waiting, as piste is still {}", describe_loads(loads));
            told_at = Some(Instant::now());
        }
        tokio::time::sleep(LOAD_POLL_INTERVAL).await;
        // The comparison itself reports a store that cannot be read.
        let _ = home.refresh();
    }
}

/// Keeps each table's result for the dashboard.
fn note_verdicts(
    verdicts: &mut Verdicts,
    reports: &[TableReport],
    is_incremental: bool,
) -> Result<()> {
    for report in reports {
        // The rows that have not changed since differ still.
        let has_differed = verdicts.tables.get(&report.table).is_some_and(Verdict::is_different);
        if is_incremental && has_differed && report.repaired == 0 {
            continue;
        }
        let result = serde_json::to_value(report.result).map_err(Error::internal)?;
        let verdict = Verdict {
            time: Utc::now(),
            result: result.as_str().unwrap_or_default().to_owned(),
            differing_rows: report.differing_rows(),
        };
        verdicts.tables.insert(report.table.clone(), verdict);
    }
    Ok(())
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
        0 if totals.waiting == 1 => "a table cannot be judged yet".to_owned(),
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
