//! Builds the script of one merge, which a task runs on its schedule and piste runs on demand.
//!
//! Besides the MERGE it adds a row of statistics, and writes what it found into the stream's label.

use piste_model::{Error, Result};
use piste_snowflake::sql::{list, literal};

use crate::deployment::Deployment;
use crate::label::Label;
use crate::names::ObjectKind;
use crate::query::{MergeQuery, PendingRows};
use crate::statistics::time_as_text;

/// Why a merge runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MergeTrigger {
    Schedule,
    /// As many rows are waiting as the setting `delta_size` says.
    DeltaSize,
    Manual,
    /// The stream is new, and lacks the rows from before it.
    Deploy,
}

impl MergeTrigger {
    /// Its name in the statistics.
    fn name(self) -> &'static str {
        match self {
            Self::Schedule => "schedule",
            Self::DeltaSize => "delta_size",
            Self::Manual => "manual",
            Self::Deploy => "deploy",
        }
    }

    fn pending_rows(self) -> PendingRows {
        match self {
            Self::Schedule | Self::DeltaSize | Self::Manual => PendingRows::Stream,
            Self::Deploy => PendingRows::WholeTable,
        }
    }
}

/// Builds one statement that runs the whole script. `label` is the stream's, without its counts.
///
/// The script opens no transaction: in one, the MERGE would see the staging table as of a later
/// time than the stream.
pub(crate) fn merge_script(
    deployment: &Deployment,
    label: &Label,
    trigger: MergeTrigger,
    statistics_table: &str,
) -> Result<String> {
    let query = MergeQuery::new(deployment)?;
    let staging = deployment.table().sql();
    let is_valid = query.is_valid_row();
    let steps = [
        "LET began TIMESTAMP_NTZ := SYSDATE()".to_owned(),
        // The rows are counted before the MERGE, so that no row that it misses seems merged.
        format!("LET staged INTEGER := (SELECT COUNT(*) FROM {staging})"),
        format!("LET rejected INTEGER := (SELECT COUNT(*) FROM {staging} WHERE NOT ({is_valid}))"),
        query.merge(trigger.pending_rows()),
        insert_statistics(deployment, trigger, statistics_table),
        format!("LET note VARCHAR := (SELECT {})", set_label_expression(deployment, label)?),
        "EXECUTE IMMEDIATE :note".to_owned(),
    ];
    let block = format!("BEGIN\n{};\nEND;", steps.join(";\n"));
    Ok(format!("EXECUTE IMMEDIATE {}", literal(&block)))
}

/// Records the counts of the statement before it, which must be the MERGE.
fn insert_statistics(deployment: &Deployment, trigger: MergeTrigger, into: &str) -> String {
    let table = deployment.table();
    let name_parts = [&table.parent.database, &table.parent.schema, &table.name];
    let name_parts = list(name_parts.map(|part| literal(part)));
    let trigger = literal(trigger.name());
    format!(
        "INSERT INTO {into} SELECT {name_parts}, \
         :began, DATEDIFF(MILLISECOND, :began, SYSDATE()), {trigger}, \
         \"number of rows inserted\", \"number of rows updated\", \"number of rows deleted\", \
         :rejected FROM TABLE(RESULT_SCAN(LAST_QUERY_ID()))"
    )
}

/// An SQL expression whose value is the statement that sets the stream's label.
///
/// The fields of [`crate::label::LastMerge`] are known only when the script runs, so they are
/// spliced in as text before the closing brace of the label's JSON.
fn set_label_expression(deployment: &Deployment, label: &Label) -> Result<String> {
    let statement = label.set_on(ObjectKind::Stream, &deployment.object(ObjectKind::Stream));
    let Some(unclosed) = statement.strip_suffix("}'") else {
        return Err(Error::internal("the statement that sets a label does not end in its JSON"));
    };
    let start = literal(unclosed);
    let counts = r#"',"staged":' || :staged || ',"rejected":' || :rejected"#;
    let merged_at = format!(r#"',"merged_at":"' || {}"#, time_as_text("SYSDATE()"));
    let end = literal("\"}'");
    Ok(format!("{start} || {counts} || {merged_at} || {end}"))
}
