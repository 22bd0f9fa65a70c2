//! The columns of a work table, and the pieces of SQL about them that all targets share.
//!
//! A *work table* is a temporary table that holds a write batch, so that one statement can join it
//! to the target's table. In this SQL it always has the alias `S`.

use piste_model::{LogicalType, Role, TableDef, Term};
use piste_netchange::NetOp;

use super::op_counts::{INSERTS, OpCounts};

const OP_LETTER_TYPE: LogicalType = LogicalType::Text { max_chars: Some(1) };
const UNCHANGED_LIST_TYPE: LogicalType = LogicalType::Text { max_chars: Some(16_384) };

/// The numbers of a work table's columns, which are named `C0`, `C1`… The table's own come first,
/// and these follow in order. A write batch has only as many of them as it needs.
#[derive(Clone, Copy, Debug)]
pub struct WorkTableLayout {
    /// The column with one letter for the row's [`NetOp`].
    pub op: usize,
    /// The column that lists the indices of the row's unchanged cells, as `,3,5,`. NULL for none.
    pub unchanged_list: usize,
    /// The first column of the pre-image key: the key of the target's row that has those cells.
    pub pre_image_key: usize,
    /// The column that numbers the rows of a lookup.
    pub ordinal: usize,
}

impl WorkTableLayout {
    /// The layout of the work table for this table.
    pub fn of(table: &TableDef) -> Self {
        let op = table.columns.len();
        let unchanged_list = op + 1;
        let pre_image_key = unchanged_list + 1;
        let ordinal = pre_image_key + table.key.len();
        Self { op, unchanged_list, pre_image_key, ordinal }
    }

    /// For each column of the work table: its type, and, if it holds values of one of the table's
    /// columns, that column's index.
    pub fn columns(table: &TableDef) -> impl Iterator<Item = (LogicalType, Option<usize>)> {
        let like_column = |index: usize| (table.columns[index].logical, Some(index));
        let own_columns = (0..table.columns.len()).map(like_column);
        let pre_image_key = table.key.iter().copied().map(like_column);
        let ordinal = (LogicalType::Int64, None);
        own_columns
            .chain([(OP_LETTER_TYPE, None), (UNCHANGED_LIST_TYPE, None)])
            .chain(pre_image_key)
            .chain([ordinal])
    }

    /// The letter that stands for an operation in a work table.
    pub fn letter(op: NetOp) -> &'static str {
        match op {
            NetOp::Insert => "I",
            NetOp::Update => "U",
            NetOp::Delete => "D",
            NetOp::Upsert => "M",
            NetOp::DeleteIfExists => "X",
        }
    }

    /// SQL that is true if the row of `S` has one of these operations.
    pub fn is(self, ops: &[NetOp]) -> String {
        let letters: Vec<_> = ops.iter().map(|&op| format!("'{}'", Self::letter(op))).collect();
        format!("S.C{} IN ({})", self.op, letters.join(", "))
    }

    /// SQL that is true if the row of `S` may be inserted. One that lacks cells may not.
    pub fn insertable(self, op_counts: &OpCounts) -> String {
        let is_insert = self.is(INSERTS);
        if op_counts.unchanged_columns.is_empty() {
            return is_insert;
        }
        format!("{is_insert} AND S.C{} IS NULL", self.unchanged_list)
    }

    /// A subquery that shows a scratch table as a work table in which every row is an upsert, and
    /// counts that say so.
    pub fn upserts(self, scratch: &str) -> (String, OpCounts) {
        let own_columns: String = (0..self.op).map(|index| format!("C{index}, ")).collect();
        let letter = Self::letter(NetOp::Upsert);
        let subquery = format!("(SELECT {own_columns}'{letter}' AS C{} FROM {scratch})", self.op);
        let mut op_counts = OpCounts::default();
        op_counts.add_row(NetOp::Upsert);
        (subquery, op_counts)
    }

    /// The index and the SQL of each of the table's formulas. `input` gives the SQL for the value
    /// of the input column at an index.
    pub fn formulas(table: &TableDef, input: impl Fn(usize) -> String) -> Vec<(usize, String)> {
        let term_sql = |term: &Term| match term {
            Term::Sql(sql) => sql.clone(),
            Term::Input(id) => match table.columns.iter().position(|column| column.id == *id) {
                Some(index) => input(index),
                None => "NULL".to_owned(),
            },
        };
        let mut formulas = Vec::new();
        for (index, column) in table.columns.iter().enumerate() {
            if let Role::Formula(terms) = &column.role {
                let expression: String = terms.iter().map(term_sql).collect();
                // The line break ends any comment at the end of the user's expression.
                formulas.push((index, format!("({expression}\n)")));
            }
        }
        formulas
    }

    /// SQL for a column's value in the row of `S`. Where the cell is unchanged, it is the SQL
    /// `if_unchanged`.
    pub fn value(self, column: usize, op_counts: &OpCounts, if_unchanged: &str) -> String {
        if !op_counts.unchanged_columns.contains(&column) {
            return format!("S.C{column}");
        }
        let is_unchanged = format!("S.C{} LIKE '%,{column},%'", self.unchanged_list);
        format!("CASE WHEN {is_unchanged} THEN {if_unchanged} ELSE S.C{column} END")
    }
}
