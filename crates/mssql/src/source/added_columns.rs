//! Finds out what a table's existing rows hold in columns that DDL has added. CDC does not log it.
//!
//! The table is scanned once a capture instance has those columns, so that no change falls between
//! the two. The stream goes on meanwhile, and gives changes without the columns. The values in
//! those changes count as well.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use piste_connector::{FollowedTable, LoadEvent, LoadJob};
use piste_model::{Column, OpaqueJson, Result, Rows, RowsBuilder, TableDef};
use tokio::sync::mpsc;
use uuid::Uuid;

use super::commits;
use super::instances::CaptureInstance;
use super::load::TableLoader;
use crate::connection::Connection;
use crate::decode::RowDecoder;
use crate::lsn::Lsn;
use crate::types::change_table_select_list;

/// The values of the added columns.
pub(super) enum AddedValues {
    /// Every row holds the same.
    Uniform {
        /// By column id: the value, unless it is NULL.
        fills: BTreeMap<u32, String>,
        /// The columns' defaults alone give these values.
        match_defaults: bool,
    },
    /// Rows differ in the column of this name.
    Varied { column: String },
}

/// One row's values in the added columns, as text.
type Values = Vec<Option<String>>;

/// What has been seen in the added columns.
pub(super) struct ColumnScan {
    /// A table with those columns alone.
    added: Arc<TableDef>,
    /// The scan has seen all that was committed through here.
    began_at: Lsn,
    defaults: Values,
    /// Up to two different rows.
    seen: BTreeSet<Values>,
}

impl ColumnScan {
    /// Reads the `added` columns of a table, until two rows differ.
    pub(super) async fn run(
        loader: &TableLoader,
        table: &TableDef,
        added: &[Column],
    ) -> Result<Self> {
        let mut connection = loader.take_connection().await?;
        let began_at = commits::newest(&mut connection).await?;
        let defaults = read_defaults(&mut connection, table, added).await?;
        loader.return_connection(connection).await;
        let only_added = TableDef { columns: added.to_vec(), key: Vec::new(), ..table.clone() };
        let mut scan =
            Self { added: Arc::new(only_added), began_at, defaults, seen: BTreeSet::new() };

        let (events, mut pieces) = mpsc::channel(1);
        let job = job_with_key(table, added, events);
        let read = async move { loader.read_without_watermark(&job).await };
        let compare = async {
            while !scan.is_varied()
                && let Some((_, event)) = pieces.recv().await
            {
                if let LoadEvent::Rows { rows, .. } = event {
                    scan.note(&rows);
                }
            }
            pieces.close();
        };
        let (outcome, ()) = tokio::join!(read, compare);
        if !scan.is_varied() {
            outcome?;
        }
        Ok(scan)
    }

    fn is_varied(&self) -> bool {
        self.seen.len() > 1
    }

    /// Takes in rows whose first columns are the added ones.
    fn note(&mut self, rows: &Rows) {
        for row in 0..rows.len() {
            if self.is_varied() {
                return;
            }
            self.seen.insert(values_of(&self.added.columns, rows, row));
        }
    }

    /// What the rows hold for a stream that switches to `instance` after the commit at `through`.
    pub(super) async fn values_at(
        &mut self,
        connection: &mut Connection,
        instance: &CaptureInstance,
        through: Lsn,
    ) -> Result<AddedValues> {
        if !self.is_varied() && through > self.began_at {
            let sql = format!(
                "SELECT DISTINCT TOP (2) {} FROM {} AS t \
                 WHERE t.__$start_lsn > @P1 AND t.__$start_lsn <= @P2 AND t.__$operation IN (2, 4)",
                change_table_select_list(&self.added.columns),
                instance.change_table_name()
            );
            let mut decoder = RowDecoder::new(&self.added);
            for row in connection.rows(&sql, &[&self.began_at.bytes(), &through.bytes()]).await? {
                decoder.push_row(&row, 0)?;
            }
            self.note(&decoder.rows.finish());
        }
        Ok(self.verdict())
    }

    fn verdict(&self) -> AddedValues {
        let mut fills = BTreeMap::new();
        let mut match_defaults = true;
        for (index, column) in self.added.columns.iter().enumerate() {
            let [value, other] =
                [self.seen.first(), self.seen.last()].map(|row| row?[index].as_ref());
            if value != other {
                return AddedValues::Varied { column: column.name.clone() };
            }
            let default = self.defaults[index].as_ref();
            // Whether a default fills a column that allows NULL depends on WITH VALUES.
            let is_ambiguous = column.nullable && default.is_some();
            if value != default || is_ambiguous {
                match_defaults = false;
            }
            fills.extend(value.map(|value| (column.id, value.clone())));
        }
        AddedValues::Uniform { fills, match_defaults }
    }
}

/// A job that reads the `added` columns, and after them the table's key.
fn job_with_key(
    table: &TableDef,
    added: &[Column],
    events: mpsc::Sender<(Uuid, LoadEvent)>,
) -> LoadJob {
    let mut columns = added.to_vec();
    columns.extend(table.key.iter().map(|&index| table.columns[index].clone()));
    let key = (added.len()..columns.len()).collect();
    let table = Arc::new(TableDef { columns, key, ..table.clone() });
    LoadJob {
        table: FollowedTable {
            table,
            source_state: OpaqueJson::default(),
            schema_fingerprint: None,
        },
        last_key: None,
        snapshot: false,
        watermark: Uuid::nil(),
        rate_limiter: None,
        connections: None,
        events,
    }
}

fn values_of(columns: &[Column], rows: &Rows, row: usize) -> Values {
    columns
        .iter()
        .enumerate()
        .map(|(index, column)| rows.text(column.logical, row, index))
        .collect()
}

/// Each column's default, or NULL where it has none.
async fn read_defaults(
    connection: &mut Connection,
    table: &TableDef,
    columns: &[Column],
) -> Result<Values> {
    let sql = "SELECT parent_column_id, definition FROM sys.default_constraints \
               WHERE parent_object_id = @P1";
    let constraints = connection.rows(sql, &[&table.object]).await?;
    let mut definitions: BTreeMap<u32, &str> = BTreeMap::new();
    for row in &constraints {
        // The definition is NULL for a login that may not see it.
        if let Some(definition) = row.optional(1)? {
            definitions.insert(row.unsigned(0)?, definition);
        }
    }
    let default = |column: &Column| definitions.get(&column.id).copied().map(constant_of);
    let mut row = RowsBuilder::new(columns);
    row.push_texts(columns.iter().map(default));
    Ok(values_of(columns, &row.finish(), 0))
}

/// The constant in a default's definition, such as `((5))` or `(N'new')`. Any other expression
/// gives a text that is not the column's value.
fn constant_of(definition: &str) -> &str {
    definition.trim_matches(['(', ')']).trim_start_matches("N'").trim_matches('\'')
}
