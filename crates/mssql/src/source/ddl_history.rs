//! Reads the DDL that CDC has recorded in `cdc.ddl_history`.

use piste_model::{Column, Result};

use super::source_state::SourceState;
use crate::catalog::ObjectId;
use crate::connection::{Connection, Row};
use crate::lsn::Lsn;

/// One DDL statement, as recorded for one capture instance of its table.
pub(super) struct DdlStatement {
    pub(super) change_table: ObjectId,
    pub(super) at: Lsn,
    /// It made the server change a column's type in the change table too.
    pub(super) converts_column: bool,
    pub(super) text: String,
}

impl DdlStatement {
    fn parse(row: &Row) -> Result<Self> {
        Ok(Self {
            change_table: row.get(0)?,
            at: row.optional_lsn(1)?.unwrap_or(Lsn::ZERO),
            converts_column: row.optional(2)? == Some(true),
            text: row.text(3)?,
        })
    }

    /// Whether the statement is about this table, and not yet part of its definition.
    pub(super) fn is_new_for(&self, state: &SourceState) -> bool {
        self.change_table == state.change_table
            && self.at.position() > state.ddl_through
            && !state.later_ddl.contains(&self.at.position())
    }

    pub(super) fn switches_partition(&self) -> bool {
        let words: Vec<_> = self.text.split_whitespace().map(str::to_uppercase).collect();
        words.windows(2).any(|pair| pair == ["SWITCH", "PARTITION"] || pair == ["SWITCH", "TO"])
    }

    /// Whether the column's name occurs in the statement as a whole word.
    pub(super) fn mentions(&self, column: &Column) -> bool {
        let text = self.text.to_lowercase();
        let name = column.name.to_lowercase().replace(']', "]]");
        let is_word_character = |character: char| character.is_alphanumeric() || character == '_';
        text.match_indices(&name).any(|(start, _)| {
            let before = &text[..start];
            let after = &text[start + name.len()..];
            !before.ends_with(is_word_character) && !after.starts_with(is_word_character)
        })
    }
}

/// Every recorded statement, oldest first.
pub(super) async fn all(connection: &mut Connection) -> Result<Vec<DdlStatement>> {
    read(connection, "").await
}

/// The statements that may have changed rows without logging them, oldest first.
pub(super) async fn risky(connection: &mut Connection) -> Result<Vec<DdlStatement>> {
    let filter = "WHERE required_column_update = 1 OR UPPER(ddl_command) LIKE N'%SWITCH%' ";
    read(connection, filter).await
}

async fn read(connection: &mut Connection, filter: &str) -> Result<Vec<DdlStatement>> {
    let sql = format!(
        "SELECT object_id, ddl_lsn, required_column_update, ddl_command FROM cdc.ddl_history \
         {filter}ORDER BY ddl_lsn"
    );
    connection.rows(&sql, &[]).await?.iter().map(DdlStatement::parse).collect()
}

#[cfg(test)]
#[test]
fn a_column_is_mentioned_only_by_its_whole_name() {
    let text = "ALTER TABLE t ADD Price_2 int, [a]]b] int".to_owned();
    let statement = DdlStatement { change_table: 1, at: Lsn::ZERO, converts_column: false, text };
    let mentions = |name| statement.mentions(&crate::fixtures::int(1, name));
    assert!(mentions("price_2"));
    assert!(mentions("a]b"));
    assert!(!mentions("price"));
}
