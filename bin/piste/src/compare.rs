//! `compare`: an apply's target against the source.

use piste_compare::{Comparison, Options, TableReport};
use piste_connector::{Loader, Source, Target};
use piste_databases::{with_source, with_target};
use piste_home::{Connection, Home, ProcessKind};
use piste_model::{Error, Result, TableName};
use piste_ops::Signals;
use piste_ops::output::{Output, table};
use serde_json::json;

use crate::parameters::Parameters;
use crate::processes::result_for;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Check only the rows that have changed since the last comparison
    #[arg(long)]
    incremental: bool,
    /// Have the apply mend the differences, and check again
    #[arg(long)]
    repair: bool,
    /// Go on with a comparison that was stopped, at the table that it was in
    #[arg(long)]
    resume: bool,
    /// The most differences to list for a table; all are counted
    #[arg(long, default_value_t = 100)]
    limit: usize,
}

pub(crate) fn run(
    home: &Home,
    parameters: Parameters,
    flags: &Flags,
    output: &mut Output,
) -> Result<()> {
    let mut parameters = parameters.allow(&["process", "id", "table"])?;
    let (tables, process) =
        (parameters.take_tables()?, parameters.take_prepared(home, ProcessKind::Apply)?);
    let apply = &home.apply_config(process.id)?;
    let capture = &home.capture_config(home.capture_named(&apply.capture_name)?)?;
    let view_of = |staging: &TableName| match &apply.connection {
        Connection::Snowflake(settings) => {
            piste_merge_controller::view_of(home, &settings.database, staging)
        }
        _ => Ok(None),
    };
    let options = Options {
        tables: tables.map_or("%.%".to_owned(), |(_, typed)| typed),
        incremental: flags.incremental,
        repair: flags.repair,
        limit: flags.limit,
    };
    let compare = async {
        let loader: Result<Box<dyn Loader>> = with_source!(capture, connect => Ok(Box::new(connect(uuid::Uuid::nil()).await?.loader())));
        let loader = loader?;
        with_target!(home, apply, connect => {
            let target = connect().await?;
            let comparison = Comparison { home, capture, apply, loader: loader.as_ref(), target: &target, view_of: &view_of, options };
            (comparison.run(if flags.resume { piste_compare::Start::WhereStopped } else { piste_compare::Start::FromFirstTable }).await, target.close().await).0
        })
    };
    let reports = Signals::catch()?.unless_caught(compare).ok_or_else(|| {
        Error::transient("stopped. To go on, run the same command with --resume")
    })??;
    let (different, behind) = (
        reports.iter().any(TableReport::differs),
        reports.iter().map(|report| report.behind).sum::<u64>(),
    );
    output.negative = different;
    output.result(
        &result_for(process, json!({ "equal": !different && behind == 0, "tables": reports })),
        text(&reports),
    )?;
    output.flush()?;
    match behind {
        _ if different || behind == 0 => Ok(()),
        _ => Err(Error::transient(format!(
            "{behind} rows have changes that {process} has not applied yet. Run it, and compare again"
        ))),
    }
}

fn text(reports: &[TableReport]) -> String {
    let row = |report: &TableReport| {
        let result = match report {
            _ if report.differs() => "different",
            TableReport { not_judged: Some(_), .. } => "not judged",
            TableReport { behind: 1.., .. } => "behind",
            _ => "equal",
        };
        let [rows, missing, extra, different, repaired] =
            [report.rows, report.missing, report.extra, report.different, report.repaired]
                .map(|count| count.to_string());
        [
            report.table.clone(),
            report.target.clone(),
            rows,
            missing,
            extra,
            different,
            repaired,
            result.to_owned(),
        ]
    };
    let mut lines = vec![table(
        ["TABLE", "TARGET", "ROWS", "MISSING", "EXTRA", "DIFFERENT", "REPAIRED", "RESULT"],
        reports.iter().map(row),
    )];
    for report in reports {
        let unjudged = report.not_judged.iter().map(|reason| format!("not judged, as {reason}"));
        let columns = (!report.columns_not_judged.is_empty()).then(|| {
            format!("the computed columns {} are not judged", report.columns_not_judged.join(", "))
        });
        let metadata = unjudged
            .chain(columns)
            .chain(report.structure.iter().cloned())
            .chain(report.differences.iter().map(ToString::to_string));
        lines.extend(metadata.map(|note| format!("{}: {note}", report.table)));
    }
    lines.join("\n")
}
