//! Reads the DDL that CDC has recorded in `cdc.ddl_history`.

use std::collections::HashMap;

use piste_model::{Column, Result};

use super::source_state::SourceState;
use crate::catalog::{self, ObjectId};
use crate::connection::{Connection, Row};
use crate::lsn::Lsn;

/// One DDL statement, as recorded for one capture instance of its table.
#[derive(Clone)]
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

    /// Whether the statement is not yet part of its table's definition.
    fn is_new_for(&self, state: &SourceState) -> bool {
        self.at.position() > state.ddl_through && !state.later_ddl.contains(&self.at.position())
    }

    /// Whether it may have changed rows without logging them.
    pub(super) fn is_risky(&self) -> bool {
        self.converts_column || self.switches_partition()
    }

    pub(super) fn switches_partition(&self) -> bool {
        let words: Vec<_> = self.text.split_whitespace().map(str::to_uppercase).collect();
        words.windows(2).any(|pair| pair == ["SWITCH", "PARTITION"] || pair == ["SWITCH", "TO"])
    }

    /// Whether the column's name occurs in the statement as a whole word.
    pub(super) fn mentions(&self, column: &Column) -> bool {
        catalog::mentions(&self.text, &column.name)
    }
}

/// A copy of the history, which is read again only when it has changed.
#[derive(Default)]
pub(super) struct DdlHistory {
    /// By change table, oldest first.
    statements: HashMap<ObjectId, Vec<DdlStatement>>,
    /// How many statements there were, and the last one's position.
    extent: (i64, Option<Lsn>),
}

impl DdlHistory {
    pub(super) async fn refresh(&mut self, connection: &mut Connection) -> Result<()> {
        let row =
            connection.row("SELECT COUNT_BIG(*), MAX(ddl_lsn) FROM cdc.ddl_history", &[]).await?;
        let extent = (row.get(0)?, row.optional_lsn(1)?);
        if extent == self.extent {
            return Ok(());
        }
        let sql = "SELECT object_id, ddl_lsn, required_column_update, ddl_command \
                   FROM cdc.ddl_history ORDER BY ddl_lsn";
        let rows = connection.rows(sql, &[]).await?;
        self.statements.clear();
        for row in &rows {
            let statement = DdlStatement::parse(row)?;
            self.statements.entry(statement.change_table).or_default().push(statement);
        }
        self.extent = extent;
        Ok(())
    }

    /// A table's statements that are not yet part of its definition, oldest first.
    pub(super) fn new_for<'a>(
        &'a self,
        state: &'a SourceState,
    ) -> impl Iterator<Item = &'a DdlStatement> {
        let all = self.statements.get(&state.change_table).into_iter().flatten();
        all.filter(|statement| statement.is_new_for(state))
    }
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
