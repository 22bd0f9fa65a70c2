//! Turns the rows of one definition into those of another.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{
    CellState, Column, LogicalType, Role, Rows, RowsBuilder, TableChanges, TableDef, Term,
    encode_cell_states,
};

use crate::convert;

/// Where a column's values come from. Numbers are indices of the source's columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ValueSource {
    Copy(usize),
    /// The same value, in the column's new type.
    Retype(usize),
    /// The value, less what the new type has no room for.
    Cut(usize),
    Hash(usize),
    /// The text of a value. `None` is NULL.
    Constant(Option<String>),
}

impl ValueSource {
    /// The index of the source's column that it reads, if it reads one.
    pub(crate) fn source_column(&self) -> Option<usize> {
        match *self {
            Self::Copy(index) | Self::Retype(index) | Self::Cut(index) | Self::Hash(index) => {
                Some(index)
            }
            Self::Constant(_) => None,
        }
    }

    pub(crate) fn is_copy(&self) -> bool {
        matches!(self, Self::Copy(_))
    }
}

/// How a column's values follow from the source's, whatever their type. Numbers are the ids of
/// the source's columns, so versions of a table can be compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Derivation {
    Value(u32),
    Hash(u32),
    Constant(Option<String>),
    Formula(Vec<Term>),
}

impl Derivation {
    /// The source's columns that it reads.
    fn inputs(&self) -> Vec<u32> {
        let input = |term: &Term| match term {
            Term::Input(id) => Some(*id),
            Term::Sql(_) => None,
        };
        match self {
            Self::Value(id) | Self::Hash(id) => vec![*id],
            Self::Constant(_) => Vec::new(),
            Self::Formula(terms) => terms.iter().filter_map(input).collect(),
        }
    }
}

/// What is wrong with a column in the rows that an older projection has written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutdatedValues {
    /// Its values came about in another way.
    OtherRule,
    /// It was not written, although the source had values for it.
    Missing,
}

/// What rules make of one table: its new definition, and how to convert its rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Projection {
    /// The definition before the rules.
    pub source: Arc<TableDef>,
    /// The definition after them.
    pub table: Arc<TableDef>,
    /// The id of the rule that named the table.
    pub table_rule: Option<u32>,
    /// For each column of `table`: the id of the rule that decided it.
    pub column_rules: Vec<Option<u32>>,
    /// Rows can be found only if the source gives the whole old row of each change.
    pub needs_old_rows: bool,
    /// One for each column of `table`.
    pub(crate) values: Vec<ValueSource>,
}

impl Projection {
    /// Keeps the columns of `source` that are at these indices, as `table` defines them.
    pub fn selecting(source: Arc<TableDef>, table: Arc<TableDef>, indices: &[usize]) -> Self {
        Self {
            source,
            table,
            table_rule: None,
            column_rules: vec![None; indices.len()],
            needs_old_rows: false,
            values: indices.iter().copied().map(ValueSource::Copy).collect(),
        }
    }

    /// The source's column whose values this one's come from.
    pub fn origin(&self, column: usize) -> Option<&Column> {
        let index = self.values[column].source_column()?;
        Some(&self.source.columns[index])
    }

    /// How the values of the column at this index come about.
    pub fn derivation(&self, column: usize) -> Derivation {
        let source_id = |index: usize| self.source.columns[index].id;
        match (&self.values[column], &self.table.columns[column].role) {
            (
                ValueSource::Copy(index) | ValueSource::Retype(index) | ValueSource::Cut(index),
                _,
            ) => Derivation::Value(source_id(*index)),
            (ValueSource::Hash(index), _) => Derivation::Hash(source_id(*index)),
            (ValueSource::Constant(_), Role::Formula(terms)) => {
                Derivation::Formula(terms.iter().map(|term| self.with_source_id(term)).collect())
            }
            (ValueSource::Constant(text), _) => Derivation::Constant(text.clone()),
        }
    }

    /// What is wrong with a column in the rows that `old` has written, if anything is.
    /// `old_column` is its index in `old`, if that has it.
    pub fn outdated_values(
        &self,
        column: usize,
        old: &Self,
        old_column: Option<usize>,
    ) -> Option<OutdatedValues> {
        let derivation = self.derivation(column);
        if let Some(old_column) = old_column {
            let has_changed = old.derivation(old_column) != derivation;
            return has_changed.then_some(OutdatedValues::OtherRule);
        }
        let existed = |id: &u32| old.source.columns.iter().any(|column| column.id == *id);
        derivation.inputs().iter().any(existed).then_some(OutdatedValues::Missing)
    }

    /// A formula's term, with the source's column in place of the input that copies it.
    fn with_source_id(&self, term: &Term) -> Term {
        let Term::Input(id) = term else { return term.clone() };
        let input = self.table.columns.iter().position(|column| column.id == *id);
        Term::Input(input.and_then(|index| self.origin(index)).map_or(*id, |origin| origin.id))
    }

    /// Whether the values of the source's column arrive in some column as they are.
    pub fn reveals(&self, source_column: usize) -> bool {
        self.values.contains(&ValueSource::Copy(source_column))
            || self.values.contains(&ValueSource::Retype(source_column))
    }

    /// Whether rules have left the names, types and values alone.
    pub fn is_plain(&self) -> bool {
        self.source == self.table && self.copies_all()
    }

    /// Whether both give the same definition, and fill its columns in the same way.
    pub fn gives_same_rows(&self, other: &Self) -> bool {
        self.table == other.table && self.values == other.values
    }

    /// Whether each column is a copy of the source's at the same index, and none is left out.
    fn copies_all(&self) -> bool {
        self.values.len() == self.source.columns.len()
            && self.values.iter().enumerate().all(|(i, values)| *values == ValueSource::Copy(i))
    }

    /// Converts changes of the source, as [`Self::rows`] does.
    pub fn changes(&self, changes: &TableChanges) -> TableChanges {
        TableChanges {
            version: self.table.version,
            rows: self.rows(&changes.rows),
            ..changes.clone()
        }
    }

    /// Converts rows of the source. A value that its new type cannot hold becomes a raw cell, for
    /// an apply to refuse.
    pub fn rows(&self, rows: &Rows) -> Rows {
        if self.copies_all() {
            return rows.clone();
        }
        let converted: Vec<Rows> =
            (0..self.values.len()).map(|column| self.convert_column(column, rows)).collect();
        let with_states: Vec<_> =
            converted.iter().enumerate().filter(|(_, single)| single.has_cell_states()).collect();
        let cell_states = encode_cell_states(rows.len(), |row, out| {
            for &(column, single) in &with_states {
                for (_, state) in single.cell_states_of(row) {
                    state.encode(column, out);
                }
            }
        });
        let columns = converted.into_iter().flat_map(|single| single.columns).collect();
        Rows { cell_states, columns }
    }

    /// One column of the result, as rows that have that single column.
    fn convert_column(&self, index: usize, rows: &Rows) -> Rows {
        let column = &self.table.columns[index];
        let values = &self.values[index];
        let source_index = match values {
            ValueSource::Copy(source_index) => return rows.select(&[*source_index]),
            ValueSource::Constant(text) => return constant_column(column, text, rows.len()),
            ValueSource::Retype(source_index)
            | ValueSource::Cut(source_index)
            | ValueSource::Hash(source_index) => *source_index,
        };
        let source_column = &self.source.columns[source_index];
        let mut builder = RowsBuilder::new(std::slice::from_ref(column));
        for row in 0..rows.len() {
            if let Some(text) = rows.text(source_column.logical, row, source_index) {
                push_converted(&mut builder, text, source_column, values, column.logical);
            } else if let Some(state) = rows.cell_state(row, source_index) {
                builder.push_cell_state(0, state);
            } else {
                builder.push_text(0, None);
            }
            builder.end_row();
        }
        builder.finish()
    }

    /// The text that a column holds in a row whose source columns hold `fills`, by column id, and
    /// are NULL otherwise.
    pub fn fill(&self, column: usize, fills: &BTreeMap<u32, String>) -> Option<String> {
        let source_columns = &self.source.columns;
        let texts = source_columns.iter().map(|column| fills.get(&column.id).map(String::as_str));
        let mut builder = RowsBuilder::new(source_columns);
        builder.push_texts(texts);
        let converted = self.rows(&builder.finish());
        converted.text(self.table.columns[column].logical, 0, column)
    }
}

/// One column that holds the same value in every row.
fn constant_column(column: &Column, text: &Option<String>, rows: usize) -> Rows {
    // The cells of a formula stay null until the target computes them.
    let text = if column.role == Role::Copied { text.as_deref() } else { None };
    let mut builder = RowsBuilder::new(std::slice::from_ref(column));
    for _ in 0..rows {
        builder.push_texts([text]);
    }
    builder.finish()
}

/// Converts the text of one value of `source_column`, and pushes it to a builder of one column.
fn push_converted(
    builder: &mut RowsBuilder,
    mut text: String,
    source_column: &Column,
    values: &ValueSource,
    new_type: LogicalType,
) {
    if let Some(digits) = source_column.money_digits {
        text = convert::money_amounts(&text, digits);
    }
    let (text, text_type) = match values {
        ValueSource::Hash(_) => (convert::hash(&text), LogicalType::TEXT),
        ValueSource::Cut(_) => (convert::cut(&text, new_type), source_column.logical),
        _ => (text, source_column.logical),
    };
    match convert::retype(&text, text_type, new_type) {
        Some(retyped) => builder.push_text(0, Some(&retyped)),
        None => builder.push_cell_state(0, CellState::Raw(&text)),
    }
}
