//! The SQL that writes one table. Pure functions.
//!
//! Rows that are on their way are `S`, with the columns of a [`WorkTableLayout`]. The target's are `T`.

use piste_connector::{
    Action, INSERTS, Lookup, OpCounts, REMOVALS, TableBinding, TargetColumn, UPDATES,
    WorkTableLayout,
};
use piste_home::MSSQL;
use piste_model::{Column, Destination, LoadOption, LogicalType, TableDef};
use piste_netchange::NetOp;

use super::types::{self, base, convert, is_text};
use super::work::Work;
use crate::sql::{self, list};
use crate::types::select;

/// What a number that the statements return counts.
#[derive(Clone, Copy)]
pub(super) enum Counted {
    Written,
    Deleted,
    Donors,
}

/// Statements for one round trip. Each of `counts` has one row in the answer.
#[derive(Default)]
pub(super) struct Script {
    pub(super) statements: Vec<String>,
    pub(super) counts: Vec<Counted>,
}

impl Script {
    fn run(&mut self, sql: String) {
        self.statements.push(sql);
    }

    fn count(&mut self, sql: String, counted: Counted) {
        self.statements.extend([sql, "SELECT @@ROWCOUNT".to_owned()]);
        self.counts.push(counted);
    }
}

pub(super) struct TableSql<'a> {
    shape: &'a TableBinding,
    table: &'a TableDef,
    layout: WorkTableLayout,
    target: String,
    work: Work,
    from: String,
    /// Each column of the layout in the row of `S`, in the target's type.
    cells: Vec<String>,
}

/// A column as it would be created.
pub(super) fn as_created(table: &TableDef, index: usize) -> TargetColumn {
    let (spelled, holds) = types::created(table, index);
    TargetColumn {
        name: table.columns[index].name.clone(),
        spelled,
        holds: Some(holds),
        ..TargetColumn::default()
    }
}

/// The column as a source would define it, so that its values are read as a source's are.
pub(super) fn as_source(column: &TargetColumn) -> Column {
    let logical = match column.holds.unwrap_or(LogicalType::TEXT) {
        LogicalType::Instant { digits } => LogicalType::TimestampOffset { digits },
        // Its length may have been doubled, and a formula's value may be too long for it.
        LogicalType::Text { .. } => LogicalType::TEXT,
        other => other,
    };
    Column::new(0, &column.name, logical, &column.spelled, true)
}

/// The query, and the columns that it gives after the row's ordinal if they are values.
pub(super) fn question(question: &Lookup<'_>, op_counts: &OpCounts) -> (String, Vec<Column>) {
    let sql = match question {
        Lookup::Matches(shape) | Lookup::Predicate(shape, _) => TableSql::of(shape),
        Lookup::Formulas(table) => {
            let (work, input) = (Work::of(table), |index| as_created(table, index));
            let formulas =
                WorkTableLayout::formulas(table, |index| convert(&work.cell(index), &input(index)));
            let columns: Vec<_> =
                formulas.iter().map(|&(index, _)| as_source(&input(index))).collect();
            let value = |((_, formula), column): (&(usize, String), &Column)| {
                select(
                    column,
                    if is_text(&column.native) {
                        formula.clone()
                    } else {
                        format!("CAST({formula} AS {})", column.native)
                    },
                )
            };
            return (
                format!(
                    "SELECT S.C{}, {} FROM {}",
                    WorkTableLayout::of(table).ordinal,
                    list(formulas.iter().zip(&columns).map(value)),
                    work.from()
                ),
                columns,
            );
        }
    };
    let (ordinal, from, target) = (sql.layout.ordinal, &sql.from, &sql.target);
    let query = if let Lookup::Predicate(_, condition) = question {
        let columns = list(
            (0..sql.layout.flag)
                .map(|index| format!("{} AS {}", sql.value(index, op_counts), sql.name(index))),
        );
        let pre_image_keys = if op_counts.kept.is_empty() {
            String::new()
        } else {
            format!(" LEFT JOIN {target} AS T ON {}", sql.is_donor())
        };
        format!(
            "SELECT piste_row FROM (SELECT S.C{ordinal} AS piste_row, {columns} FROM {from}{pre_image_keys}) AS {} WHERE {condition}",
            sql::name(&sql.table.name.table)
        )
    } else {
        format!(
            "SELECT S.C{ordinal}, COUNT_BIG(*) FROM {from} JOIN {target} AS T ON {} GROUP BY S.C{ordinal}",
            sql.same_row()
        )
    };
    (query, Vec::new())
}

/// True also if both are NULL, in the form that the server can seek and hash by.
fn same(own: &[String], theirs: &[String]) -> String {
    format!("EXISTS (SELECT {} INTERSECT SELECT {})", list(own), list(theirs))
}

/// Expressions that are equal only for the very same value.
fn exactly(column: &TargetColumn, value: String) -> Vec<String> {
    let source = as_source(column);
    match source.logical {
        LogicalType::TimestampOffset { .. } => vec![format!("DATEPART(TZOFFSET, {value})"), value],
        // Trailing spaces and zero bytes count for nothing in a comparison.
        LogicalType::Text { .. }
        | LogicalType::Binary { .. }
        | LogicalType::Json
        | LogicalType::Variant => {
            let bytes = select(&source, value);
            vec![format!("DATALENGTH({bytes})"), bytes]
        }
        _ => vec![value],
    }
}

impl<'a> TableSql<'a> {
    pub(super) fn of(shape: &'a TableBinding) -> Self {
        let (table, work) = (&shape.table, Work::of(&shape.table));
        let cell = |(index, (logical, own)): (usize, (LogicalType, Option<usize>))| match own
            .map(|own| &shape.columns[own])
        {
            Some(column)
                if is_text(&column.spelled) || column.spelled != types::staged(logical) =>
            {
                convert(&work.cell(index), column)
            }
            _ => work.cell(index),
        };
        let cells = WorkTableLayout::columns(table).enumerate().map(cell).collect();
        Self {
            shape,
            table,
            layout: WorkTableLayout::of(table),
            target: sql::table(&table.name),
            from: work.from(),
            work,
            cells,
        }
    }

    fn name(&self, index: usize) -> String {
        sql::name(&self.shape.columns[index].name)
    }

    fn own(&self, index: usize) -> String {
        format!("T.{}", self.name(index))
    }

    pub(super) fn create_scratch(&self, scratch: &str) -> String {
        let declare = |index: usize| {
            let column = &self.shape.columns[index];
            format!(
                "C{index} {}{} NULL",
                if base(&column.spelled) == "vector" { "nvarchar(max)" } else { &column.spelled },
                sql::collate(column.collation.as_deref())
            )
        };
        format!(
            "DROP TABLE IF EXISTS {scratch}; CREATE TABLE {scratch} ({})",
            list(self.shape.written().map(declare))
        )
    }

    pub(super) fn plan(self, action: &Action, scratch: &str) -> Script {
        let (mut script, target) = (Script::default(), self.target.clone());
        match action {
            // TRUNCATE would lock readers out, and reset the identity.
            Action::Empty(Destination::Table) => script.run(format!("DELETE FROM {target}")),
            Action::Empty(Destination::Scratch) => script.run(format!("TRUNCATE TABLE {scratch}")),
            Action::Append(Destination::Table, _) => self.insert(&mut script, "1 = 1"),
            Action::Append(Destination::Scratch, _) => {
                let (names, values) = (
                    self.shape.written().map(|index| format!("C{index}")),
                    self.shape.written().map(|index| &self.cells[index]),
                );
                script.count(
                    format!(
                        "INSERT INTO {scratch} ({}) SELECT {} FROM {}",
                        list(names),
                        list(values),
                        self.from
                    ),
                    Counted::Written,
                );
            }
            Action::Publish(option) => {
                let columns: String =
                    self.shape.written().map(|index| format!("C{index}, ")).collect();
                let from = format!(
                    "(SELECT {columns}'{}' AS C{} FROM {scratch}) AS S",
                    WorkTableLayout::letter(NetOp::Upsert),
                    self.layout.flag
                );
                let held = Self {
                    from,
                    cells: (0..self.layout.flag).map(|index| format!("S.C{index}")).collect(),
                    ..self
                };
                if option.replaces_rows() {
                    let truncates =
                        *option != LoadOption::Delete && !held.shape.existing.referenced;
                    script.run(format!(
                        "{} {target}",
                        if truncates { "TRUNCATE TABLE" } else { "DELETE FROM" }
                    ));
                }
                if option.replaces_rows() || held.table.is_keyless() {
                    held.insert(&mut script, "1 = 1");
                } else {
                    held.change(&mut script, &held.layout.upserts(scratch).1);
                }
                script.run(format!("DROP TABLE {scratch}"));
            }
            Action::Change(parcel) => self.change(&mut script, &parcel.op_counts),
        }
        script
    }

    /// Compares `T` by the key with the columns of `S` that `theirs` numbers.
    fn equal(&self, theirs: impl Iterator<Item = usize>) -> String {
        let pair = |(&index, theirs): (&usize, usize)| {
            let (own, theirs, column) =
                (self.own(index), self.cells[theirs].clone(), &self.shape.columns[index]);
            let equal = if self.table.columns[index].nullable {
                same(std::slice::from_ref(&own), std::slice::from_ref(&theirs))
            } else {
                format!("{own} = {theirs}")
            };
            // Keys that the source tells apart must not overwrite each other.
            let differently = is_text(&column.spelled)
                && (self.table.dialect != MSSQL
                    || column.collation != self.table.columns[index].collation);
            if differently {
                format!("{equal} AND {}", same(&exactly(column, own), &exactly(column, theirs)))
            } else {
                equal
            }
        };
        self.table.key.iter().zip(theirs).map(pair).collect::<Vec<_>>().join(" AND ")
    }

    /// A keyless row of `T` and one of `S`.
    fn whole_rows(&self) -> (Vec<String>, Vec<String>) {
        let terms = |value: &dyn Fn(usize) -> String| {
            self.shape
                .matched()
                .into_iter()
                .flat_map(|index| exactly(&self.shape.columns[index], value(index)))
                .collect()
        };
        (terms(&|index| self.own(index)), terms(&|index| self.cells[index].clone()))
    }

    fn same_row(&self) -> String {
        let (own, theirs) = self.whole_rows();
        if self.table.is_keyless() {
            same(&own, &theirs)
        } else {
            self.equal(self.table.key.iter().copied())
        }
    }

    fn is_donor(&self) -> String {
        format!("S.C{} IS NOT NULL AND {}", self.layout.kept, self.equal(self.layout.donor..))
    }

    fn unless_kept(
        &self,
        index: usize,
        op_counts: &OpCounts,
        inherited: String,
        given: String,
    ) -> String {
        if op_counts.kept.contains(&index) {
            format!(
                "CASE WHEN S.C{} LIKE '%,{index},%' THEN {inherited} ELSE {given} END",
                self.layout.kept
            )
        } else {
            given
        }
    }

    fn value(&self, index: usize, op_counts: &OpCounts) -> String {
        self.unless_kept(index, op_counts, self.own(index), self.cells[index].clone())
    }

    fn insert(&self, script: &mut Script, condition: &str) {
        let (written, target) = (self.shape.written(), &self.target);
        let identity = |state| {
            written
                .clone()
                .any(|index| self.shape.columns[index].identity)
                .then(|| format!("SET IDENTITY_INSERT {target} {state}"))
        };
        script.statements.extend(identity("ON"));
        let (names, values) = (
            list(written.clone().map(|index| self.name(index))),
            list(written.clone().map(|index| &self.cells[index])),
        );
        script.count(
            format!(
                "INSERT INTO {target} ({names}) SELECT {values} FROM {} WHERE {condition}",
                self.from
            ),
            Counted::Written,
        );
        script.statements.extend(identity("OFF"));
    }

    /// Copies unchanged cells into the work table, before any donor is deleted.
    fn inherit(&self, script: &mut Script, op_counts: &OpCounts) {
        let pre_image_keys =
            format!("FROM {} JOIN {} AS T ON {}", self.from, self.target, self.is_donor());
        for &index in &op_counts.kept {
            let inherited = format!(
                "CAST({} AS {})",
                self.own(index),
                types::staged(self.table.columns[index].logical)
            );
            script.run(format!(
                "UPDATE {} SET C{index} = {inherited} {pre_image_keys} WHERE S.C{} LIKE '%,{index},%'",
                self.work.alias(index),
                self.layout.kept
            ));
        }
        script.count(
            format!("UPDATE S SET C{} = NULL {pre_image_keys}", self.layout.kept),
            Counted::Donors,
        );
    }

    fn delete_twins(&self) -> String {
        let ((own, theirs), removals) = (self.whole_rows(), self.layout.is(REMOVALS));
        let named = |terms: &[String]| {
            list(terms.iter().enumerate().map(|(number, term)| format!("{term} AS K{number}")))
        };
        let of = |alias: &str| {
            (0..own.len()).map(|number| format!("{alias}.K{number}")).collect::<Vec<_>>()
        };
        let twins = format!(
            "SELECT {}, ROW_NUMBER() OVER (PARTITION BY {} ORDER BY (SELECT 1)) AS twin FROM {} AS T WHERE EXISTS (SELECT 1 FROM {} WHERE {removals} AND {})",
            named(&own),
            list(&own),
            self.target,
            self.from,
            self.same_row()
        );
        let doomed = format!(
            "SELECT {0}, COUNT(*) AS twins FROM (SELECT {1} FROM {2} WHERE {removals}) AS R GROUP BY {0}",
            list(of("R")),
            named(&theirs),
            self.from
        );
        format!(
            "DELETE X FROM ({twins}) AS X JOIN ({doomed}) AS D ON {} WHERE X.twin <= D.twins",
            same(&of("X"), &of("D"))
        )
    }

    /// A unique index is checked after each statement, so rows may swap values within the one UPDATE.
    fn change(&self, script: &mut Script, op_counts: &OpCounts) {
        let (layout, joined) = (
            self.layout,
            format!("FROM {} JOIN {} AS T ON {}", self.from, self.target, self.same_row()),
        );
        let renumbered = self
            .shape
            .written()
            .find(|index| self.shape.columns[*index].identity && !self.table.key.contains(index))
            .filter(|_| op_counts.has(UPDATES));
        if op_counts.moved || (renumbered.is_some() && !op_counts.kept.is_empty()) {
            self.inherit(script, op_counts);
        }
        if op_counts.has(REMOVALS) {
            script.count(
                if self.table.is_keyless() {
                    self.delete_twins()
                } else {
                    format!("DELETE T {joined} WHERE {}", layout.is(REMOVALS))
                },
                Counted::Deleted,
            );
        }
        // An identity cannot be updated, so a row that has a new one is inserted anew.
        if let Some(index) = renumbered {
            let differs = format!(
                "{joined} WHERE {} AND {} <> {}",
                layout.is(UPDATES),
                self.own(index),
                self.cells[index]
            );
            script.statements.extend(op_counts.has(&[NetOp::Update]).then(|| {
                format!(
                    "UPDATE S SET C{} = '{}' {differs}",
                    layout.flag,
                    WorkTableLayout::letter(NetOp::Upsert)
                )
            }));
            script.run(format!("DELETE T {differs}"));
        }
        if op_counts.has(UPDATES) {
            // An offset can change while the key stays equal.
            let changes = |index: &usize| {
                !self.table.key.contains(index)
                    || matches!(
                        self.table.columns[*index].logical,
                        LogicalType::TimestampOffset { .. }
                    )
            };
            let set = self
                .shape
                .written()
                .filter(|index| changes(index) && !self.shape.columns[*index].identity);
            match list(
                set.map(|index| format!("{} = {}", self.name(index), self.value(index, op_counts))),
            ) {
                set if set.is_empty() => {
                    script.run(format!("SELECT COUNT(*) {joined} WHERE {}", layout.is(UPDATES)));
                    script.counts.push(Counted::Written);
                }
                set => script.count(
                    format!("UPDATE T SET {set} {joined} WHERE {}", layout.is(UPDATES)),
                    Counted::Written,
                ),
            }
        }
        if op_counts.has(INSERTS) || renumbered.is_some() {
            let absent = if self.table.is_keyless() {
                String::new()
            } else {
                format!(
                    " AND NOT EXISTS (SELECT 1 FROM {} AS T WHERE {})",
                    self.target,
                    self.same_row()
                )
            };
            self.insert(script, &format!("{}{absent}", layout.insertable(op_counts)));
        }
    }
}
