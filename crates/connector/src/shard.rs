//! Conditions that pick the rows of one source in a table that several may write. No I/O.

use piste_model::TableDef;

/// Whose rows are meant. In a table without [`TableDef::shard`] columns, all are its source's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whose {
    Own,
    Others,
}

impl Whose {
    /// The condition for such rows. `column_name` and `literal` quote in the database's dialect.
    pub fn condition(
        self,
        table: &TableDef,
        column_name: impl Fn(usize) -> String,
        literal: impl Fn(&str) -> String,
    ) -> String {
        let equals = |(index, text)| format!("{} = {}", column_name(index), literal(text));
        let conditions: Vec<_> = table.shard().map(equals).collect();
        let is_own =
            if conditions.is_empty() { "1 = 1".to_owned() } else { conditions.join(" AND ") };
        match self {
            Self::Own => is_own,
            Self::Others => format!("NOT ({is_own})"),
        }
    }
}
