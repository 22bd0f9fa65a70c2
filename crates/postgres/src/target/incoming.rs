//! Builds the SQL that brings a batch's rows to the server: by COPY or as inline values, into a
//! table or straight into a statement. No I/O.

use std::hash::{DefaultHasher, Hash, Hasher};

use piste_connector::{TableBinding, WorkTableLayout, WriteBatch};
use piste_model::{LogicalType, TableDef};

use super::script::{CountKind, Script, WorkTable};
use crate::copy::{self, Picks};
use crate::sql::{self, list};
use crate::types;

/// A change repeats what it selects from in up to this many statements.
const MAX_REPEATS: usize = 3;
/// A table has no more columns than this. A query may have 64 more, which is room for piste's own.
const MAX_TABLE_COLUMNS: usize = 1600;

/// The types that the columns of a [`WorkTableLayout`] have on the server.
pub(super) struct IncomingColumns {
    types: Vec<String>,
}

/// Some columns of a table, and which of a batch's columns go into them.
pub(super) struct InsertTarget<'a> {
    pub(super) quoted_table: &'a str,
    /// Quoted, and separated by commas.
    pub(super) column_names: String,
    pub(super) batch_columns: &'a [usize],
}

impl<'a> InsertTarget<'a> {
    /// For a work table or a scratch table, whose columns have the numbers of the batch's.
    pub(super) fn numbered(quoted_table: &'a str, batch_columns: &'a [usize]) -> Self {
        Self { quoted_table, column_names: numbered_names(batch_columns), batch_columns }
    }
}

impl IncomingColumns {
    /// With the target's own types, so that values compare as they are stored.
    pub(super) fn for_target(binding: &TableBinding) -> Self {
        let spell = |(logical, table_column): (LogicalType, Option<usize>)| match table_column {
            Some(index) => binding.columns[index].sql_type.clone(),
            None => general_type(logical),
        };
        Self { types: WorkTableLayout::columns(&binding.table).map(spell).collect() }
    }

    /// For rows that are not compared with those of a table.
    pub(super) fn for_definition(table: &TableDef) -> Self {
        let spell = |(logical, table_column): (LogicalType, Option<usize>)| match table_column {
            Some(index) if matches!(logical, LogicalType::Array { .. }) => {
                types::created(table, &table.columns[index])
            }
            _ => general_type(logical),
        };
        Self { types: WorkTableLayout::columns(table).map(spell).collect() }
    }

    pub(super) fn type_of(&self, column: usize) -> &str {
        &self.types[column]
    }

    /// The first `count` columns, as CREATE TABLE takes them.
    pub(super) fn declarations(&self, count: usize) -> String {
        list((0..count).map(|index| format!("C{index} {}", self.types[index])))
    }

    /// Returns what to select a batch's rows from. A short run of inline values is used as it is,
    /// and any other batch is first put in the work table.
    pub(super) fn select_source(&self, script: &mut Script, batch: &WriteBatch) -> String {
        if let Some(limits) = batch.inline
            && let Some([query]) = self.inline_queries(batch).as_deref()
            && MAX_REPEATS * query.len() <= limits.bytes
        {
            return format!("({query})");
        }
        if !self.fit_work_table() {
            return format!("({})", self.values_query(batch, &batch.tuples(sql::value)));
        }
        self.fill_work_table(script, batch)
    }

    pub(super) fn fit_work_table(&self) -> bool {
        self.types.len() <= MAX_TABLE_COLUMNS
    }

    /// Adds the statements that put a batch's rows in the work table. Returns its name.
    pub(super) fn fill_work_table(&self, script: &mut Script, batch: &WriteBatch) -> String {
        let (name, columns) = self.use_work_table(script, batch);
        self.append(script, batch, &InsertTarget::numbered(&name, &columns), CountKind::Ignored);
        // The last INSERT may have used up the size that a round trip is allowed.
        if batch.inline.is_some() {
            script.start_round_trip();
        }
        name
    }

    /// The same for some of the rows, by COPY.
    pub(super) fn copy_to_work_table(
        &self,
        script: &mut Script,
        batch: &WriteBatch,
        picks: Picks,
    ) -> String {
        let (name, columns) = self.use_work_table(script, batch);
        let target = InsertTarget::numbered(&name, &columns);
        self.copy(script, batch, picks, &target, CountKind::Ignored);
        name
    }

    /// Gives the script its work table. Returns its name, and the columns that the batch has.
    fn use_work_table(&self, script: &mut Script, batch: &WriteBatch) -> (String, Vec<usize>) {
        let mut hasher = DefaultHasher::new();
        self.types.hash(&mut hasher);
        let name = format!("pg_temp.piste_work_{:016x}", hasher.finish());
        let declarations = self.declarations(self.types.len());
        let create_sql = format!("CREATE TEMPORARY TABLE IF NOT EXISTS {name} ({declarations})");
        script.work_table = Some(WorkTable { name: name.clone(), create_sql });
        (name, (0..batch.types.len()).collect())
    }

    /// Adds a COPY of some of a batch's rows into a table.
    pub(super) fn copy(
        &self,
        script: &mut Script,
        batch: &WriteBatch,
        picks: Picks,
        target: &InsertTarget<'_>,
        count_kind: CountKind,
    ) {
        let InsertTarget { quoted_table, column_names, batch_columns } = target;
        let input = copy::Input::new(batch, picks, batch_columns, &self.types);
        let copy = format!("COPY {quoted_table} ({column_names}) FROM STDIN{}", input.options());
        script.push_copy(copy, input, count_kind);
    }

    /// Adds the statements that append a batch's rows to a table: one COPY, or else an INSERT for
    /// each run of inline values, each in a round trip of its own.
    pub(super) fn append(
        &self,
        script: &mut Script,
        batch: &WriteBatch,
        target: &InsertTarget<'_>,
        count_kind: CountKind,
    ) {
        let InsertTarget { quoted_table, column_names, batch_columns } = target;
        let Some(queries) = self.inline_queries(batch) else {
            return self.copy(script, batch, Picks::All, target, count_kind);
        };
        let values = incoming_values(batch_columns);
        for (number, query) in queries.iter().enumerate() {
            if number > 0 {
                script.start_round_trip();
            }
            let insert = format!(
                "INSERT INTO {quoted_table} ({column_names}) OVERRIDING SYSTEM VALUE \
                 SELECT {values} FROM ({query}) AS S"
            );
            script.push_counted(insert, count_kind);
        }
    }

    /// Queries over inline values that together give a batch's rows. `None` if it travels by COPY.
    fn inline_queries(&self, batch: &WriteBatch) -> Option<Vec<String>> {
        let limits = batch.inline?;
        let tuples = batch.tuples(sql::value);
        let query = |run: &[String]| self.values_query(batch, run);
        Some(limits.chunks(&tuples, String::len).into_iter().map(query).collect())
    }

    fn values_query(&self, batch: &WriteBatch, tuples: &[String]) -> String {
        let cast = |index: usize| format!("column{}::{} AS C{index}", index + 1, self.types[index]);
        let casts = list((0..batch.types.len()).map(cast));
        format!("SELECT {casts} FROM (VALUES {}) V", tuples.join(", "))
    }
}

/// A type that holds every value of a logical type.
fn general_type(logical: LogicalType) -> String {
    match logical {
        // A cast to a length would cut the text silently.
        LogicalType::Text { .. } => "text".to_owned(),
        _ => types::plain(logical),
    }
}

/// The names of these columns in a work table or a scratch table: `C0, C2`.
fn numbered_names(columns: &[usize]) -> String {
    list(columns.iter().map(|index| format!("C{index}")))
}

/// The values of these columns in the row of `S`: `S.C0, S.C2`.
pub(super) fn incoming_values(columns: &[usize]) -> String {
    list(columns.iter().map(|index| format!("S.C{index}")))
}
