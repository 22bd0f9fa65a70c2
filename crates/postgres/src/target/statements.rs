//! The SQL that writes one table. Pure functions.
//!
//! Rows that are on their way are `S`, with the columns of a [`WorkTableLayout`]. The target's are `T`.

use std::hash::{DefaultHasher, Hash, Hasher};

use piste_connector::{
    Action, INSERTS, Lookup, OpCounts, REMOVALS, TableBinding, UPDATES, WorkTableLayout, WriteBatch,
};
use piste_model::{Destination, LoadOption, LogicalType, TableDef};

use crate::sql::{self, list};
use crate::{copy, types};

/// What a statement's row count means.
#[derive(Clone, Copy)]
pub(super) enum Counted {
    Nothing,
    Written,
    Deleted,
    Donors,
}

type Statements = Vec<(String, Counted)>;

#[derive(Default)]
pub struct Staged {
    /// The work table that it uses, and the statement that creates that.
    pub(super) work: Option<(String, String)>,
    /// Each round trip's statements, and the input of a COPY among them.
    pub(super) trips: Vec<(Statements, Option<copy::Input>)>,
}

impl Staged {
    fn run(&mut self, sql: String, counted: Counted) {
        if self.trips.is_empty() {
            self.trips.push(Default::default());
        }
        self.trips
            .last_mut()
            .into_iter()
            .for_each(|(statements, _)| statements.push((sql.clone(), counted)));
    }
}

pub(super) struct TableSql<'a> {
    table: &'a TableDef,
    shape: Option<&'a TableBinding>,
    layout: WorkTableLayout,
    target: String,
    /// The type of each column of the layout. With the target's own, values compare as stored.
    types: Vec<String>,
}

pub(super) fn question(question: &Lookup<'_>, parcel: &WriteBatch) -> Staged {
    let sql = match question {
        Lookup::Matches(shape) | Lookup::Predicate(shape, _) => TableSql::of(shape),
        Lookup::Formulas(table) => TableSql::new(table, None),
    };
    let (mut staged, ordinal) = (Staged::default(), sql.layout.ordinal);
    let source = sql.source(&mut staged, parcel, false);
    let query = match question {
        Lookup::Matches(_) => format!(
            "SELECT S.C{ordinal}, count(*) FROM {source} AS S JOIN {} AS T ON {} GROUP BY 1",
            sql.target,
            sql.same_row()
        ),
        Lookup::Predicate(_, condition) => {
            let columns = list((0..sql.layout.flag).map(|index| {
                format!("{} AS {}", sql.value(index, &parcel.op_counts), sql.name(index))
            }));
            let pre_image_keys = if parcel.op_counts.kept.is_empty() {
                String::new()
            } else {
                format!(" LEFT JOIN {} AS T ON {}", sql.target, sql.is_donor())
            };
            format!(
                "SELECT piste_row FROM (SELECT S.C{ordinal} AS piste_row, {columns} FROM {source} AS S{pre_image_keys}) AS {} WHERE {condition}",
                sql::name(&sql.table.name.table)
            )
        }
        Lookup::Formulas(table) => {
            let values = WorkTableLayout::formulas(table, |index| format!("S.C{index}"))
                .into_iter()
                .map(|(index, formula)| format!("{formula}::{}", sql.types[index]));
            format!("SELECT S.C{ordinal}, {} FROM {source} AS S", list(values))
        }
    };
    sql.joining(&mut staged, query, Counted::Nothing);
    staged
}

impl<'a> TableSql<'a> {
    pub(super) fn of(shape: &'a TableBinding) -> Self {
        Self::new(&shape.table, Some(shape))
    }

    fn new(table: &'a TableDef, shape: Option<&'a TableBinding>) -> Self {
        let kind = |(logical, own): (LogicalType, Option<usize>)| match (shape.zip(own), logical) {
            (Some((shape, index)), _) => shape.columns[index].spelled.clone(),
            // A cast to a length would cut the text without a word.
            (None, LogicalType::Text { .. }) => "text".to_owned(),
            (None, LogicalType::Array { .. }) => {
                own.map_or("text".to_owned(), |index| types::created(table, &table.columns[index]))
            }
            (None, _) => types::plain(logical),
        };
        Self {
            table,
            shape,
            layout: WorkTableLayout::of(table),
            target: sql::table(&table.name),
            types: WorkTableLayout::columns(table).map(kind).collect(),
        }
    }

    fn name(&self, index: usize) -> String {
        sql::name(&self.table.columns[index].name)
    }

    fn written(&self) -> Vec<usize> {
        self.shape.into_iter().flat_map(TableBinding::written).collect()
    }

    pub(super) fn declarations(&self, width: usize) -> String {
        list(
            self.types
                .iter()
                .take(width)
                .enumerate()
                .map(|(index, kind)| format!("C{index} {kind}")),
        )
    }

    /// Queries over inline values that together give the rows.
    fn values(&self, parcel: &WriteBatch) -> Option<Vec<String>> {
        let limits = parcel.inline?;
        let casts = list(
            self.types
                .iter()
                .take(parcel.types.len())
                .enumerate()
                .map(|(index, kind)| format!("column{}::{kind} AS C{index}", index + 1)),
        );
        let tuples = parcel.tuples(sql::value);
        Some(
            limits
                .chunks(&tuples, String::len)
                .into_iter()
                .map(|tuples| format!("SELECT {casts} FROM (VALUES {}) V", tuples.join(", ")))
                .collect(),
        )
    }

    /// Adds the parcel's `columns` to a table, under these names.
    fn append(
        &self,
        staged: &mut Staged,
        parcel: &WriteBatch,
        (table, names): (&str, String),
        columns: &[usize],
        counted: Counted,
    ) {
        let Some(queries) = self.values(parcel) else {
            staged.run(format!("COPY {table} ({names}) FROM STDIN"), counted);
            staged
                .trips
                .last_mut()
                .into_iter()
                .for_each(|(_, input)| *input = Some(copy::Input::new(parcel, columns)));
            return;
        };
        for (number, query) in queries.iter().enumerate() {
            staged.trips.extend((number > 0).then(Default::default));
            staged.run(format!("INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT {} FROM ({query}) AS S", numbered(columns)), counted);
        }
    }

    /// What to select the parcel's rows from. Short runs need no work table, unless it is to be `updated`.
    fn source(&self, staged: &mut Staged, parcel: &WriteBatch, updated: bool) -> String {
        // A change repeats its source in up to three statements.
        let small =
            |query: &String| parcel.inline.is_some_and(|limits| 3 * query.len() <= limits.bytes);
        if let Some([query]) = self.values(parcel).as_deref()
            && small(query)
            && !updated
        {
            return format!("({query})");
        }
        let mut hasher = DefaultHasher::new();
        self.types.hash(&mut hasher);
        let work = format!("pg_temp.piste_work_{:016x}", hasher.finish());
        staged.work = Some((
            work.clone(),
            format!(
                "CREATE TEMPORARY TABLE IF NOT EXISTS {work} ({})",
                self.declarations(usize::MAX)
            ),
        ));
        staged.run(format!("TRUNCATE {work}"), Counted::Nothing);
        let columns: Vec<_> = (0..parcel.types.len()).collect();
        self.append(
            staged,
            parcel,
            (&work, list(columns.iter().map(|index| format!("C{index}")))),
            &columns,
            Counted::Nothing,
        );
        staged.trips.extend(parcel.inline.map(|_| Default::default()));
        work
    }

    pub(super) fn plan(&self, action: &Action, scratch: &str) -> Staged {
        let (mut staged, target, written) = (Staged::default(), &self.target, self.written());
        let names = list(written.iter().map(|&index| self.name(index)));
        match action {
            // TRUNCATE would show an empty table to readers whose snapshot is older.
            Action::Empty(Destination::Table) => {
                staged.run(format!("DELETE FROM {target}"), Counted::Nothing)
            }
            Action::Empty(Destination::Scratch) => {
                staged.run(format!("TRUNCATE {scratch}"), Counted::Nothing)
            }
            Action::Append(Destination::Table, parcel) => {
                self.append(&mut staged, parcel, (target, names), &written, Counted::Written)
            }
            Action::Append(Destination::Scratch, parcel) => {
                self.append(
                    &mut staged,
                    parcel,
                    (scratch, list(written.iter().map(|index| format!("C{index}")))),
                    &written,
                    Counted::Written,
                );
            }
            Action::Publish(option) => {
                if option.replaces_rows() {
                    let truncates = *option != LoadOption::Delete
                        && !self.shape.is_some_and(|shape| shape.existing.referenced);
                    staged.run(
                        format!("{} {target}", if truncates { "TRUNCATE" } else { "DELETE FROM" }),
                        Counted::Nothing,
                    );
                }
                if option.replaces_rows() || self.table.is_keyless() {
                    staged.run(self.insert(scratch, "true"), Counted::Nothing);
                } else {
                    let (upserts, op_counts) = self.layout.upserts(scratch);
                    self.change(&mut staged, &upserts, &op_counts);
                }
                staged.run(format!("DROP TABLE {scratch}"), Counted::Nothing);
            }
            Action::Change(parcel) => {
                let source = self.source(&mut staged, parcel, parcel.op_counts.moved);
                self.change(&mut staged, &source, &parcel.op_counts);
            }
        }
        staged
    }

    /// Compares `T` by the key with the columns of `S` that `theirs` numbers.
    fn equal(&self, theirs: impl Iterator<Item = usize>) -> String {
        let pair = |(&index, theirs): (&usize, usize)| match self.table.columns[index].nullable {
            // Unlike IS NOT DISTINCT FROM, this can be hashed.
            true => {
                format!("ARRAY[T.{}::{}] = ARRAY[S.C{theirs}]", self.name(index), self.types[index])
            }
            // A domain over an enum has no operator of its own. Any other cast here changes nothing.
            false => format!("T.{}::{} = S.C{theirs}", self.name(index), self.types[index]),
        };
        self.table.key.iter().zip(theirs).map(pair).collect::<Vec<_>>().join(" AND ")
    }

    /// A keyless row as text: some types have no equality, and others call different values equal.
    fn whole_rows(&self) -> (String, String) {
        let matched = self.shape.map(TableBinding::matched).unwrap_or_default();
        (
            format!(
                "ROW({})::text",
                list(matched.iter().map(|&index| format!("T.{}", self.name(index))))
            ),
            format!("ROW({})::text", numbered(&matched)),
        )
    }

    fn same_row(&self) -> String {
        let (own, theirs) = self.whole_rows();
        if self.table.is_keyless() {
            format!("{own} = {theirs}")
        } else {
            self.equal(self.table.key.iter().copied())
        }
    }

    fn is_donor(&self) -> String {
        format!("S.C{} IS NOT NULL AND {}", self.layout.kept, self.equal(self.layout.donor..))
    }

    fn value(&self, index: usize, op_counts: &OpCounts) -> String {
        self.layout.value(index, op_counts, &format!("T.{}", self.name(index)))
    }

    /// Where no index can serve a join, a nested loop over misjudged rows would take quadratic time.
    fn joining(&self, staged: &mut Staged, sql: String, counted: Counted) {
        let indexed = !self.table.is_keyless()
            && self.table.key.iter().all(|&index| !self.table.columns[index].nullable);
        let indexed = self.shape.is_none_or(|shape| {
            indexed && (!shape.existing.key.is_empty() || self.table.declared_key.is_some())
        });
        let setting = |value| {
            (!indexed).then(|| (format!("SET LOCAL enable_nestloop = {value}"), Counted::Nothing))
        };
        setting("off")
            .into_iter()
            .chain([(sql, counted)])
            .chain(setting("DEFAULT"))
            .for_each(|(sql, counted)| staged.run(sql, counted));
    }

    fn insert(&self, source: &str, condition: &str) -> String {
        let written = self.written();
        let names = list(written.iter().map(|&index| self.name(index)));
        format!(
            "INSERT INTO {} ({names}) OVERRIDING SYSTEM VALUE SELECT {} FROM {source} AS S WHERE {condition}",
            self.target,
            numbered(&written)
        )
    }

    fn change(&self, staged: &mut Staged, source: &str, op_counts: &OpCounts) {
        let (target, layout, same_row) = (&self.target, self.layout, self.same_row());
        if op_counts.moved {
            let set = list(
                op_counts
                    .kept
                    .iter()
                    .map(|&index| format!("C{index} = {}", self.value(index, op_counts))),
            );
            self.joining(
                staged,
                format!(
                    "UPDATE {source} AS S SET {set}, C{} = NULL FROM {target} AS T WHERE {}",
                    layout.kept,
                    self.is_donor()
                ),
                Counted::Donors,
            );
        }
        if op_counts.has(REMOVALS) && self.table.is_keyless() {
            let (own, theirs) = self.whole_rows();
            let doomed = format!(
                "SELECT {theirs} AS whole, count(*) AS copies FROM {source} AS S WHERE {} GROUP BY 1",
                layout.is(REMOVALS)
            );
            let twins = format!(
                "SELECT T.tableoid, T.ctid, copies, row_number() OVER (PARTITION BY whole) AS copy FROM {target} AS T JOIN ({doomed}) AS S ON {own} = whole"
            );
            self.joining(staged, format!("DELETE FROM {target} WHERE (tableoid, ctid) IN (SELECT X.tableoid, X.ctid FROM ({twins}) AS X WHERE copy <= copies)"), Counted::Deleted);
        } else if op_counts.has(REMOVALS) {
            self.joining(
                staged,
                format!(
                    "DELETE FROM {target} AS T USING {source} AS S WHERE {} AND {same_row}",
                    layout.is(REMOVALS)
                ),
                Counted::Deleted,
            );
        }
        if op_counts.has(UPDATES) {
            self.joining(staged, self.update(source, op_counts), Counted::Written);
        }
        if op_counts.has(INSERTS) {
            let absent = if self.table.is_keyless() {
                String::new()
            } else {
                format!(" AND NOT EXISTS (SELECT FROM {target} AS T WHERE {same_row})")
            };
            self.joining(
                staged,
                self.insert(source, &format!("{}{absent}", layout.insertable(op_counts))),
                Counted::Written,
            );
        }
    }

    fn update(&self, source: &str, op_counts: &OpCounts) -> String {
        let (target, written) = (&self.target, self.written());
        let found =
            format!("{source} AS S WHERE {} AND {}", self.layout.is(UPDATES), self.same_row());
        let others: Vec<_> =
            written.iter().copied().filter(|index| !self.table.key.contains(index)).collect();
        let Some(shape) = self.shape.filter(|shape| {
            let own_key = self.table.key.len() == shape.existing.key.len()
                && self
                    .table
                    .key
                    .iter()
                    .all(|&index| shape.existing.key.contains(&shape.columns[index].name));
            let unique_values =
                shape.existing.other_unique || (!own_key && !shape.existing.key.is_empty());
            unique_values
                || others.is_empty()
                || others.iter().any(|&index| shape.columns[index].identity)
        }) else {
            let set =
                list(others.iter().map(|&index| {
                    format!("{} = {}", self.name(index), self.value(index, op_counts))
                }));
            return format!("UPDATE {target} AS T SET {set} FROM {found}");
        };
        // A unique index is checked row by row, so rows that swap values must all leave before any returns.
        let extra = shape
            .existing
            .columns
            .iter()
            .filter(|column| !column.generated && !shape.columns.contains(column))
            .map(|column| sql::name(&column.name));
        let names = list(written.iter().map(|&index| self.name(index)).chain(extra.clone()));
        let values = written
            .iter()
            .map(|&index| self.value(index, op_counts))
            .chain(extra.map(|name| format!("T.{name}")));
        let values =
            list(values.enumerate().map(|(number, value)| format!("{value} AS V{number}")));
        format!(
            "WITH old AS (DELETE FROM {target} AS T USING {found} RETURNING {values}) \
             INSERT INTO {target} ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM old WHERE (SELECT count(*) FROM old) > 0"
        )
    }
}

fn numbered(columns: &[usize]) -> String {
    list(columns.iter().map(|index| format!("S.C{index}")))
}
