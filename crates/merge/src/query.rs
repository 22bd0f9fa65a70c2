//! Builds the one query that says what a merge would do now. The view and the MERGE both use it.
//!
//! The query is a chain of common table expressions over *events*. An event is a change in the
//! staging table, a row that is merged already, or a delete that another change implies.
//!
//! | Expression | Holds | Module |
//! |---|---|---|
//! | `DELTA` | The staging rows that are not merged yet | `history` |
//! | `CHANGED` | Those, with a delete of the old key for each update that changes a key | `history` |
//! | `KNOWN` | Those, with the merge table's rows that they affect | `history` |
//! | `HISTORY` | Those, with a delete for each truncated row, and without duplicates | `history` |
//! | `FOLDED` | Each event with the unchanged cells that earlier events of its key give | `inheritance` |
//! | `WALK` | Each key's newest event, with the cells that its former keys give | `inheritance` |
//! | `OUTCOME` | Each key's final row, and whether it is `REMOVED` from the merge table | `statements` |
//!
//! The module `bounds` keeps what a MERGE reads in proportion to the pending rows.
//!
//! An event has these columns, where *n* is the index of a column of the merge table:
//!
//! | Column | Holds |
//! |---|---|
//! | `C`*n* | The column's value |
//! | `O`*n* | For a key column: its value before the event |
//! | `U`*n* | Whether the cell is unchanged, and so inherits its value from the event before |
//! | `GONE` | Whether the event is a delete |
//! | `MOVED` | Whether it is an update that changes the key |
//! | `FRESH` | 1 for a change, and 0 for a row of the merge table |

mod bounds;
mod history;
mod inheritance;
mod statements;
mod views;

use piste_model::staging::{COMMITTED, TRUNCATE, UNCHANGED};
use piste_model::{Error, Result};
use piste_snowflake::ColumnType;
use piste_snowflake::sql::{all_of, list, literal};

pub(crate) use self::bounds::{Bound, HIGHEST_ORDER, TRUNCATED_AT};
use crate::deployment::Deployment;
use crate::field::Field;
use crate::names::ObjectKind;
use crate::settings::DeleteType;
use crate::staging::MetadataColumns;

/// The columns that a merge table has besides, if `preview_timestamps` is on.
pub(crate) const INSERTED_AT: &str = "PISTE_INSERTED_AT";
pub(crate) const UPDATED_AT: &str = "PISTE_UPDATED_AT";

/// Which rows a merge is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PendingRows {
    /// Those in the stream.
    Stream,
    /// The whole staging table. That is for the merge after a new stream, which starts empty.
    WholeTable,
}

/// Whether there is a truncation among the rows to merge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Truncation {
    Absent,
    Present,
}

/// The statement that the query is built for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// It must not read the stream, since a user's CREATE TABLE AS SELECT would consume the rows.
    View,
    /// It is part of a script, and may use the variables of the bounds.
    Merge(PendingRows, Truncation),
}

/// One common table expression of the query.
struct Cte {
    /// Its name, with a list of columns if it is recursive.
    name: String,
    query: String,
}

impl Cte {
    fn new(name: &str, query: String) -> Self {
        Self { name: name.to_owned(), query }
    }
}

/// Builds the SQL for one deployment. Columns are given by their index in `fields`.
pub(crate) struct MergeQuery<'a> {
    deployment: &'a Deployment,
    metadata: MetadataColumns,
    /// The columns that the staging table and the merge table both have.
    fields: Vec<Field>,
    key_columns: Vec<usize>,
    /// Empty unless `cluster_delete` is in effect.
    cluster_columns: Vec<usize>,
    /// The columns that may take their value from the event before.
    inheriting_columns: Vec<usize>,
    order_column: usize,
    flag_column: usize,
    has_soft_deletes: bool,
    /// Only an apply's table has truncations, changes of key and unchanged cells.
    is_written_by_apply: bool,
    /// Quoted.
    staging_table: String,
    /// Quoted.
    merge_table: String,
}

impl<'a> MergeQuery<'a> {
    pub(crate) fn new(deployment: &'a Deployment) -> Result<Self> {
        let Deployment { staging, settings, .. } = deployment;
        let metadata = deployment.metadata_columns();
        let fields = staging.merged_fields();
        let has_soft_deletes = settings.delete_type == DeleteType::Soft;
        let is_written_by_apply = staging.is_written_by_apply();
        // The deletes that an apply's truncations and changes of key imply have no values.
        let deletes_inherit_values =
            has_soft_deletes && (is_written_by_apply || !settings.update_entire_line);

        let mut key_columns = Vec::new();
        let mut cluster_columns = Vec::new();
        let mut inheriting_columns = Vec::new();
        for (index, field) in fields.iter().enumerate() {
            if field.is_key {
                key_columns.push(index);
            }
            if settings.cluster_delete && deployment.cluster_key.contains(&field.name) {
                cluster_columns.push(index);
            }
            let is_metadata = field.name == metadata.order
                || field.name == metadata.flag
                || field.name == COMMITTED;
            let may_be_unchanged = staging.companion(field, UNCHANGED).is_some();
            if !field.is_key && !is_metadata && (deletes_inherit_values || may_be_unchanged) {
                inheriting_columns.push(index);
            }
        }
        let index_of = |name: &str| {
            fields.iter().position(|field| field.name == name).ok_or_else(|| {
                Error::internal(format!("the deployment of {} has no column {name}", staging.name))
            })
        };
        let order_column = index_of(&metadata.order)?;
        let flag_column = index_of(&metadata.flag)?;
        Ok(Self {
            deployment,
            metadata,
            fields,
            key_columns,
            cluster_columns,
            inheriting_columns,
            order_column,
            flag_column,
            has_soft_deletes,
            is_written_by_apply,
            staging_table: staging.name.sql(),
            merge_table: deployment.object(ObjectKind::Table).sql(),
        })
    }

    /// The column by which the staging table's rows are ordered.
    pub(crate) fn order_field(&self) -> &Field {
        &self.fields[self.order_column]
    }

    /// A condition that a row of the merge table or the view is not flagged as deleted.
    pub(crate) fn is_live_row(&self) -> String {
        format!("NOT ({})", self.is_delete(&self.name(self.flag_column)))
    }

    /// A condition that a staging row can be merged: it has a known flag, and a place in the order.
    pub(crate) fn is_valid_row(&self) -> String {
        let mut flags = self.metadata.write_flags.clone();
        flags.extend_from_slice(&self.metadata.delete_flags);
        if self.is_written_by_apply {
            flags.push(TRUNCATE.to_owned());
        }
        let has_known_flag = flag_is_one_of(&self.name(self.flag_column), &flags);
        format!("{has_known_flag} AND {} IS NOT NULL", self.name(self.order_column))
    }

    /// What to select from to get the pending rows.
    pub(crate) fn pending_source(&self, pending: PendingRows) -> String {
        match pending {
            PendingRows::Stream => self.deployment.object(ObjectKind::Stream).sql(),
            PendingRows::WholeTable => self.staging_table.clone(),
        }
    }

    fn all_columns(&self) -> Vec<usize> {
        (0..self.fields.len()).collect()
    }

    /// The columns that define the groups of rows that replace each other: the cluster key if
    /// there is one, and else the key.
    fn group_columns(&self) -> &[usize] {
        if self.cluster_columns.is_empty() { &self.key_columns } else { &self.cluster_columns }
    }

    /// A column's name in the staging table and the merge table, quoted.
    fn name(&self, column: usize) -> String {
        self.fields[column].sql()
    }

    /// The quoted name of the column that an apply keeps beside this one, if there is one.
    fn companion_name(&self, column: usize, suffix: &str) -> Option<String> {
        self.deployment.staging.companion(&self.fields[column], suffix).map(Field::sql)
    }

    fn inherits(&self, column: usize) -> bool {
        self.inheriting_columns.contains(&column)
    }

    /// Whether a column has one of the types that piste writes, whose values Snowflake can compare
    /// and sort. That is not so for a type such as GEOGRAPHY.
    fn is_comparable(&self, column: usize) -> bool {
        ColumnType::parse(&self.fields[column].data_type).is_some()
    }

    /// A condition that a table's columns equal a subquery's numbered ones. `prefix` is what those
    /// have before the number, such as `R.C`.
    fn columns_equal(&self, table_alias: &str, prefix: &str, columns: &[usize]) -> String {
        all_of(columns.iter().map(|&column| {
            format!("{table_alias}.{} IS NOT DISTINCT FROM {prefix}{column}", self.name(column))
        }))
    }

    /// A condition that this expression is the flag of a delete.
    fn is_delete(&self, flag: &str) -> String {
        flag_is_one_of(flag, &self.metadata.delete_flags)
    }

    /// The select list of an event. The functions give the SQL for each `C`, `O` and `U` column,
    /// and `rest` is the columns after those.
    fn event_columns(
        &self,
        value: impl Fn(usize) -> String,
        old_key: impl Fn(usize) -> String,
        is_unchanged: impl Fn(usize) -> String,
        rest: &str,
    ) -> String {
        let mut columns = Vec::new();
        for column in self.all_columns() {
            columns.push(format!("{} AS C{column}", value(column)));
        }
        for &column in &self.key_columns {
            columns.push(format!("{} AS O{column}", old_key(column)));
        }
        for &column in &self.inheriting_columns {
            columns.push(format!("{} AS U{column}", is_unchanged(column)));
        }
        columns.push(rest.to_owned());
        list(columns)
    }
}

/// Lists an event's value columns, as `C0, C3`.
fn value_columns(columns: &[usize]) -> String {
    list(columns.iter().map(|column| format!("C{column}")))
}

/// A condition that a flag has one of these values. Blanks are ignored, and NULL counts as empty.
fn flag_is_one_of(flag: &str, values: &[String]) -> String {
    let values = list(values.iter().map(|value| literal(value)));
    format!("COALESCE(TRIM({flag}::VARCHAR), '') IN ({values})")
}
