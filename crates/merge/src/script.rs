//! Builds the script of one merge, which a task runs on its schedule and piste runs on demand.
//!
//! In one transaction it consumes the stream, finds the bounds, merges and adds a row of
//! statistics. Then it writes what it found into the stream's label, and moves the pending view on.
//! If it is cut short after the transaction, the view is still right.

use piste_model::{Error, Result};
use piste_snowflake::sql::{list, literal};

use crate::deployment::Deployment;
use crate::label::Label;
use crate::names::{ObjectKind, ObjectName};
use crate::query::{Bound, HIGHEST_ORDER, MergeQuery, PendingRows, TRUNCATED_AT, Truncation};
use crate::statistics::time_as_text;

/// The script's variables, besides the bounds.
const DECLARATIONS: [&str; 6] = [
    "began TIMESTAMP_NTZ DEFAULT SYSDATE()",
    "staged INTEGER",
    "rejected INTEGER",
    "rejected_before INTEGER",
    "pending_views INTEGER",
    "ddl VARCHAR",
];
/// What to select from to get the result of the statement before.
const LAST_RESULT: &str = "TABLE(RESULT_SCAN(LAST_QUERY_ID()))";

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
pub(crate) fn merge_script(
    deployment: &Deployment,
    label: &Label,
    trigger: MergeTrigger,
    statistics_table: &str,
) -> Result<String> {
    let query = MergeQuery::new(deployment)?;
    let script = MergeScript { deployment, query, label, trigger, statistics_table };
    Ok(format!("EXECUTE IMMEDIATE {}", literal(&script.block()?)))
}

/// The statement that creates a pending view, up to the order that ends it.
pub(crate) fn create_pending_view_before_order(
    query: &MergeQuery<'_>,
    view: &ObjectName,
    label: &Label,
) -> String {
    let comment = label.literal();
    let select = query.pending_view_before_order();
    format!("CREATE OR REPLACE VIEW {} COPY GRANTS COMMENT = {comment} AS {select}", view.sql())
}

/// What a script is built from. Its methods each give some statements, without semicolons.
struct MergeScript<'a> {
    deployment: &'a Deployment,
    query: MergeQuery<'a>,
    label: &'a Label,
    trigger: MergeTrigger,
    statistics_table: &'a str,
}

impl MergeScript<'_> {
    fn block(&self) -> Result<String> {
        let mut declarations = DECLARATIONS.map(str::to_owned).to_vec();
        for bound in [self.query.lowest_order()].into_iter().chain(self.query.further_bounds()) {
            declarations.push(format!("{} {}", bound.variable, bound.data_type));
        }
        let mut steps = vec![
            // The rows are counted first, so that no row that the merge misses seems merged.
            format!("SELECT COUNT(*) INTO :staged FROM {}", self.deployment.table().sql()),
            // In a transaction, every statement finds the same rows in the stream.
            "BEGIN TRANSACTION".to_owned(),
            self.consume_stream(),
        ];
        steps.extend(self.find_bounds_and_rejected_rows());
        steps.extend(self.add_earlier_rejected_rows());
        steps.extend(self.merge());
        steps.push("COMMIT".to_owned());
        steps.extend(self.set_label()?);
        steps.extend(self.move_pending_view());
        Ok(format!("DECLARE\n{}BEGIN\n{}END;", terminated(&declarations), terminated(&steps)))
    }

    /// DML that reads the stream and changes nothing. It locks the stream against other merges,
    /// and empties it when the transaction commits.
    fn consume_stream(&self) -> String {
        let stream = self.deployment.object(ObjectKind::Stream).sql();
        let table = self.statistics_table;
        format!("INSERT INTO {table} (ROWS_INSERTED) SELECT 0 FROM {stream} WHERE 0 = 1")
    }

    fn find_bounds_and_rejected_rows(&self) -> Vec<String> {
        let pending = self.trigger.pending_rows();
        let Bound { variable, aggregate, .. } = self.query.lowest_order();
        let rejected = format!("COUNT(IFF({}, NULL, 1))", self.query.is_valid_row());
        let source = self.query.pending_source(pending);
        let mut steps = vec![format!(
            "SELECT {aggregate}, {rejected} INTO :{variable}, :rejected FROM {source}"
        )];

        let bounds = self.query.further_bounds();
        if !bounds.is_empty() {
            let aggregates = list(bounds.iter().map(|bound| bound.aggregate.clone()));
            let variables = list(bounds.iter().map(|bound| format!(":{}", bound.variable)));
            let rows = self.query.rows_to_merge(pending);
            steps.push(format!("SELECT {aggregates} INTO {variables} FROM {rows}"));
        }
        steps
    }

    /// Adds the count in the stream's label, unless the whole table has just been counted.
    fn add_earlier_rejected_rows(&self) -> Vec<String> {
        if self.trigger.pending_rows() == PendingRows::WholeTable {
            return Vec::new();
        }
        let stream = self.deployment.object(ObjectKind::Stream);
        let count = r#"COALESCE(MAX(TRY_PARSE_JSON("comment")['rejected']::INTEGER), 0)"#;
        let mut steps = select_from_listing(ObjectKind::Stream, &stream, count, "rejected_before");
        steps.push("rejected := rejected + rejected_before".to_owned());
        steps
    }

    /// The MERGE and its row of statistics. Only an apply's table can hold a truncation.
    fn merge(&self) -> Vec<String> {
        let steps = |truncation| {
            let merge = self.query.merge(self.trigger.pending_rows(), truncation);
            vec![merge, self.insert_statistics()]
        };
        if !self.deployment.staging.is_written_by_apply() {
            return steps(Truncation::Absent);
        }
        let usual = terminated(&steps(Truncation::Absent));
        let truncating = terminated(&steps(Truncation::Present));
        vec![format!("IF ({TRUNCATED_AT} IS NULL) THEN\n{usual}ELSE\n{truncating}END IF")]
    }

    /// Records the counts of the statement before it, which must be the MERGE.
    fn insert_statistics(&self) -> String {
        let table = self.deployment.table();
        let name_parts = [&table.parent.database, &table.parent.schema, &table.name];
        let name_parts = list(name_parts.map(|part| literal(part)));
        let trigger = literal(self.trigger.name());
        let into = self.statistics_table;
        format!(
            "INSERT INTO {into} SELECT {name_parts}, \
             :began, DATEDIFF(MILLISECOND, :began, SYSDATE()), {trigger}, \
             \"number of rows inserted\", \"number of rows updated\", \"number of rows deleted\", \
             :rejected FROM {LAST_RESULT}"
        )
    }

    /// Sets the stream's label.
    ///
    /// The fields of [`crate::label::LastMerge`] are known only when the script runs, so they are
    /// spliced in as text before the closing brace of the label's JSON.
    fn set_label(&self) -> Result<Vec<String>> {
        let stream = self.deployment.object(ObjectKind::Stream);
        let statement = self.label.set_on(ObjectKind::Stream, &stream);
        let Some(unclosed) = statement.strip_suffix("}'") else {
            return Err(Error::internal("the statement that sets a label does not end in JSON"));
        };
        let start = literal(unclosed);
        let counts = r#"',"staged":' || :staged || ',"rejected":' || :rejected"#;
        let merged_at = format!(r#"',"merged_at":"' || {}"#, time_as_text("SYSDATE()"));
        let end = literal("\"}'");
        Ok(execute_text(&format!("{start} || {counts} || {merged_at} || {end}")))
    }

    /// Makes the pending view start after the rows that are merged now. A view that an operator
    /// has dropped stays dropped.
    fn move_pending_view(&self) -> Vec<String> {
        let Some(view) = self.deployment.pending_view() else { return Vec::new() };
        let start = literal(&create_pending_view_before_order(&self.query, &view, self.label));
        let replace = terminated(&execute_text(&format!("{start} || :{HIGHEST_ORDER}")));
        let mut steps = select_from_listing(ObjectKind::View, &view, "COUNT(*)", "pending_views");
        steps.push(format!(
            "IF (pending_views > 0 AND {HIGHEST_ORDER} IS NOT NULL) THEN\n{replace}END IF"
        ));
        steps
    }
}

/// Runs the statement that an SQL expression gives as text.
fn execute_text(expression: &str) -> Vec<String> {
    vec![format!("SELECT {expression} INTO :ddl"), "EXECUTE IMMEDIATE :ddl".to_owned()]
}

/// Sets a variable to an aggregate over what SHOW says of one object.
fn select_from_listing(
    kind: ObjectKind,
    object: &ObjectName,
    aggregate: &str,
    variable: &str,
) -> Vec<String> {
    // The pattern only narrows the listing, so a wildcard can stand for any odd character.
    let pattern = literal(&object.name.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
    let name = literal(&object.name);
    vec![
        format!("SHOW {}S LIKE {pattern} IN SCHEMA {}", kind.keyword(), object.parent.sql()),
        format!("SELECT {aggregate} INTO :{variable} FROM {LAST_RESULT} WHERE \"name\" = {name}"),
    ]
}

/// Puts each statement on its own lines, with a semicolon.
fn terminated(statements: &[String]) -> String {
    statements.iter().map(|statement| format!("{statement};\n")).collect()
}
