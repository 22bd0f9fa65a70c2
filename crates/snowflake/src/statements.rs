//! The SQL for one table. Pure functions.
//!
//! Rows that are on their way, in a file, inline or in a work table, are `S` and have the columns
//! of a [`WorkTableLayout`]. The target's are `T`.

use piste_connector::{INSERTS, OpCounts, REMOVALS, UPDATES, WorkTableLayout};
use piste_model::{LogicalType, TableDef};

use crate::names::Names;
use crate::sql::{self, list};
use crate::staging;
use crate::types::ColumnType;

/// A table and the columns that rows are written to.
pub(crate) struct Into {
    table: String,
    columns: Vec<String>,
}

impl Into {
    /// The first `width` columns of a work or scratch table.
    pub(crate) fn holding(table: &str, width: usize) -> Self {
        Self {
            table: table.to_owned(),
            columns: (0..width).map(|index| format!("C{index}")).collect(),
        }
    }

    pub(crate) fn insert(&self, query: &str) -> String {
        format!("INSERT INTO {} ({}) {query}", self.table, self.columns.join(", "))
    }
}

pub(crate) struct TableSql<'a> {
    table: &'a TableDef,
    pub(crate) layout: WorkTableLayout,
    pub(crate) target: String,
    pub(crate) columns: Vec<String>,
    alias: String,
}

impl<'a> TableSql<'a> {
    pub(crate) fn new(names: &Names, table: &'a TableDef) -> Self {
        let alias = sql::name(&names.target_name(&table.name.table));
        Self {
            table,
            layout: WorkTableLayout::of(table),
            target: names.table(&table.name),
            columns: names.columns(table),
            alias,
        }
    }

    fn types(&self) -> impl Iterator<Item = ColumnType> {
        WorkTableLayout::columns(self.table).map(|(logical, _)| ColumnType::of(logical))
    }

    fn numbered(&self) -> String {
        list((0..self.columns.len()).map(|index| format!("S.C{index}")))
    }

    pub(crate) fn key_constraint(&self) -> Option<String> {
        let key = Some(self.table.declared_key()).filter(|key| !key.is_empty())?;
        let nullable = key.iter().any(|&index| self.table.columns[index].nullable);
        Some(format!(
            "{} ({})",
            if nullable { "UNIQUE" } else { "PRIMARY KEY" },
            list(key.iter().map(|&index| self.columns[index].clone()))
        ))
    }

    /// The comment that a new column gets, if any.
    pub(crate) fn tag(&self, fill: Option<&String>) -> String {
        if self.table.is_staging() { staging::Tag::clause(fill) } else { String::new() }
    }

    pub(crate) fn create_target(&self, replace: bool) -> String {
        let columns = self.columns.iter().zip(self.types()).zip(&self.table.columns);
        let columns = columns.map(|((name, kind), column)| {
            let required = if column.nullable { "" } else { " NOT NULL" };
            format!("{name} {}{required}{}", kind.declared(), self.tag(None))
        });
        let marker = self.table.is_staging().then(staging::marker_column);
        let parts = list(columns.chain(marker).chain(self.key_constraint()));
        match replace {
            true => format!("CREATE OR REPLACE TABLE {} ({parts}) COPY GRANTS", self.target),
            false => format!("CREATE TABLE IF NOT EXISTS {} ({parts})", self.target),
        }
    }

    /// `kind` is TEMPORARY for a work table and TRANSIENT for a scratch table.
    pub(crate) fn create_holding(&self, kind: &str, name: &str) -> String {
        let columns =
            list(self.types().enumerate().map(|(index, kind)| format!("C{index} {kind}")));
        format!("CREATE OR REPLACE {kind} TABLE {name} ({columns}) DEFAULT_DDL_COLLATION = ''")
    }

    pub(crate) fn target_columns(&self) -> Into {
        Into { table: self.target.clone(), columns: self.columns.clone() }
    }

    pub(crate) fn copy(&self, into: &Into, folder: &str) -> String {
        let values = self
            .types()
            .zip(0..into.columns.len())
            .map(|(kind, i)| kind.convert(&format!("$1:C{i}")));
        // FORCE, because names never repeat and a rolled-back load must not be remembered.
        format!(
            "COPY INTO {} ({}) FROM (SELECT {} FROM {folder}) \
             FILE_FORMAT = (TYPE = PARQUET USE_VECTORIZED_SCANNER = TRUE NULL_IF = ()) \
             ON_ERROR = ABORT_STATEMENT FORCE = TRUE PURGE = TRUE",
            into.table,
            into.columns.join(", "),
            list(values)
        )
    }

    /// A query that gives inline rows.
    pub(crate) fn values(&self, tuples: &[String], width: usize) -> String {
        let value = |(index, kind): (usize, ColumnType)| {
            format!("{} AS C{index}", kind.convert(&format!("COLUMN{}", index + 1)))
        };
        format!(
            "SELECT {} FROM VALUES {}",
            list(self.types().take(width).enumerate().map(value)),
            tuples.join(", ")
        )
    }

    /// Copies the rows of a work or scratch table, other than deletes, into the target.
    pub(crate) fn insert_held(&self, holding: &str) -> String {
        let wanted = format!("S.C{} IS NULL OR {}", self.layout.flag, self.layout.is(INSERTS));
        self.target_columns()
            .insert(&format!("SELECT {} FROM {holding} AS S WHERE {wanted}", self.numbered()))
    }

    /// Compares `T` by these columns with the columns of `S` that `theirs` numbers.
    fn equal(&self, own: &[usize], theirs: impl Iterator<Item = usize>) -> String {
        let pair = |(&index, theirs): (&usize, usize)| {
            let operator =
                if self.table.columns[index].nullable { "IS NOT DISTINCT FROM" } else { "=" };
            format!("T.{} {operator} S.C{theirs}", self.columns[index])
        };
        own.iter().zip(theirs).map(pair).collect::<Vec<_>>().join(" AND ")
    }

    fn same_row(&self) -> String {
        let identifying = self.table.identifying_columns();
        self.equal(&identifying, identifying.iter().copied())
    }

    fn is_donor(&self) -> String {
        format!(
            "S.C{} IS NOT NULL AND {}",
            self.layout.kept,
            self.equal(&self.table.key, self.layout.donor..)
        )
    }

    fn value(&self, index: usize, op_counts: &OpCounts) -> String {
        self.layout.value(index, op_counts, &format!("T.{}", self.columns[index]))
    }

    /// Copies unchanged cells into the work table, before any donor is deleted.
    pub(crate) fn inherit(&self, work: &str, op_counts: &OpCounts) -> String {
        let set = list(
            op_counts
                .kept
                .iter()
                .map(|&index| format!("C{index} = {}", self.value(index, op_counts))),
        );
        format!(
            "UPDATE {work} AS S SET {set}, C{} = NULL FROM {} AS T WHERE {}",
            self.layout.kept,
            self.target,
            self.is_donor()
        )
    }

    /// `source` has one row per key. `bounds` are the lowest and highest literal of key columns,
    /// with which Snowflake skips the parts of the target that the batch cannot touch.
    pub(crate) fn merge(
        &self,
        source: &str,
        bounds: &[(usize, String, String)],
        op_counts: &OpCounts,
    ) -> String {
        let between = |(index, low, high): &(usize, String, String)| {
            let kind = ColumnType::of(self.table.columns[*index].logical);
            format!(
                " AND T.{} BETWEEN {} AND {}",
                self.columns[*index],
                kind.convert(low),
                kind.convert(high)
            )
        };
        // Key columns are set too: a timestamp's offset can change while its key stays equal.
        let set = list(
            self.columns
                .iter()
                .enumerate()
                .map(|(index, name)| format!("{name} = {}", self.value(index, op_counts))),
        );
        let clauses = [
            (REMOVALS, format!(" WHEN MATCHED AND {} THEN DELETE", self.layout.is(REMOVALS))),
            (
                UPDATES,
                format!(" WHEN MATCHED AND {} THEN UPDATE SET {set}", self.layout.is(UPDATES)),
            ),
            (
                INSERTS,
                format!(
                    " WHEN NOT MATCHED AND {} THEN INSERT ({}) VALUES ({})",
                    self.layout.insertable(op_counts),
                    self.columns.join(", "),
                    self.numbered()
                ),
            ),
        ];
        let clauses: String = clauses
            .into_iter()
            .filter(|(ops, _)| op_counts.has(ops))
            .map(|(_, clause)| clause)
            .collect();
        format!(
            "MERGE INTO {} AS T USING {source} AS S ON {}{}{clauses}",
            self.target,
            self.same_row(),
            bounds.iter().map(between).collect::<String>()
        )
    }

    /// What makes two keyless rows twins, as pairs of a target's and a work table's expression.
    fn twin_terms(&self) -> Vec<(String, String)> {
        let mut terms = Vec::new();
        for index in self.table.identifying_columns() {
            let (target, work) = (format!("T.{}", self.columns[index]), format!("C{index}"));
            if matches!(self.table.columns[index].logical, LogicalType::TimestampOffset { .. }) {
                // Equal instants are twins only if their clocks read the same, too.
                terms.push((
                    format!("{target}::TIMESTAMP_NTZ(9)"),
                    format!("{work}::TIMESTAMP_NTZ(9)"),
                ));
            }
            terms.push((target, work));
        }
        terms
    }

    /// Snowflake cannot delete one of several equal rows. So the first statement saves the twins
    /// that are to stay in the work table, and the second deletes all of them from the target.
    pub(crate) fn delete_keyless(&self, work: &str) -> [String; 2] {
        let (terms, target) = (self.twin_terms(), &self.target);
        let selected =
            list(terms.iter().enumerate().map(|(i, term)| format!("{} AS G{i}", term.1)));
        let grouped = list(terms.iter().map(|term| term.1.clone()));
        let doomed = format!(
            "(SELECT {selected}, COUNT(*) AS N FROM {work} AS S WHERE {} GROUP BY {grouped}) AS S",
            self.layout.is(REMOVALS)
        );
        let twins = terms
            .iter()
            .enumerate()
            .map(|(i, term)| format!("{} IS NOT DISTINCT FROM S.G{i}", term.0));
        let twins = twins.collect::<Vec<_>>().join(" AND ");
        let survivors = format!(
            "SELECT {} FROM {target} AS T JOIN {doomed} ON {twins} QUALIFY ROW_NUMBER() OVER (PARTITION BY {} ORDER BY S.N) > S.N",
            list(self.columns.iter().map(|column| format!("T.{column}"))),
            list((0..terms.len()).map(|i| format!("S.G{i}")))
        );
        [
            Into::holding(work, self.columns.len()).insert(&survivors),
            format!("DELETE FROM {target} AS T USING {doomed} WHERE {twins}"),
        ]
    }

    pub(crate) fn matches(&self, source: &str) -> String {
        let ordinal = self.layout.ordinal;
        format!(
            "SELECT S.C{ordinal}, COUNT(*) FROM {source} AS S JOIN {} AS T ON {} GROUP BY S.C{ordinal}",
            self.target,
            self.same_row()
        )
    }

    pub(crate) fn holds(&self, source: &str, op_counts: &OpCounts, condition: &str) -> String {
        let columns = list(
            self.columns
                .iter()
                .enumerate()
                .map(|(index, name)| format!("{} AS {name}", self.value(index, op_counts))),
        );
        let pre_image_keys = if op_counts.kept.is_empty() {
            String::new()
        } else {
            format!(" LEFT JOIN {} AS T ON {}", self.target, self.is_donor())
        };
        let rows = format!(
            "SELECT S.C{} AS PISTE_ROW, {columns} FROM {source} AS S{pre_image_keys}",
            self.layout.ordinal
        );
        format!("SELECT PISTE_ROW FROM ({rows}) AS {} WHERE {condition}", self.alias)
    }

    pub(crate) fn formulas(&self, source: &str) -> String {
        let text = |(index, formula): (usize, String)| {
            // Cutting text to its length here would hide a value that is too long.
            let logical = self.table.columns[index].logical;
            let kind = ColumnType::of(if matches!(logical, LogicalType::Text { .. }) {
                LogicalType::TEXT
            } else {
                logical
            });
            kind.as_text(&format!("({formula}::{kind})"))
        };
        let values = WorkTableLayout::formulas(self.table, |index| format!("S.C{index}"))
            .into_iter()
            .map(text);
        format!("SELECT S.C{}, {} FROM {source} AS S", self.layout.ordinal, list(values))
    }
}
