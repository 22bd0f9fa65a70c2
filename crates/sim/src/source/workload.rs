//! What the application does to the source: transactions and DDL.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use piste_model::{Column, LogicalType, Op, TableName};

use super::database::{Content, Row, RowChange, SchemaEvent, SourceDatabase, SourceTable};
use crate::subset::is_in_subset;

pub(crate) const SCHEMA: &str = "shop";
/// A target refuses this value while it has a constraint.
pub(crate) const REFUSED_VALUE: &str = "refused";
/// Few keys, so that changes meet the same rows again.
const KEYS: u32 = 30;

/// Tables are given by name. DDL that the database would refuse does nothing.
#[derive(Clone, Debug)]
pub(crate) enum Ddl {
    Create {
        name: &'static str,
        is_keyed: bool,
    },
    Drop(&'static str),
    /// Drops the table and creates another of its name, in one transaction.
    Recreate(&'static str),
    Rename(&'static str, &'static str),
    SwapNames(&'static str, &'static str),
    AddColumn {
        table: &'static str,
        has_default: bool,
    },
    DropColumn(&'static str),
    SwapColumnNames(&'static str),
    /// Changes every row without logging it.
    Rewrite(&'static str),
}

impl SourceDatabase {
    fn next_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    fn find(&self, name: &str) -> Option<SourceTable> {
        self.tables().find(|table| table.name.table == name).cloned()
    }

    fn store(&mut self, table: SourceTable) {
        self.tables.insert(table.object, Arc::new(table));
    }

    /// Commits a transaction of up to `count` changes to any tables.
    pub(crate) fn transact(&mut self, seed: u64, count: usize) {
        let mut random = Rng::with_seed(seed);
        let mut tables: Vec<_> = self.tables().cloned().collect();
        random.shuffle(&mut tables);
        tables.truncate(random.usize(1..=3));
        let mut changes = Vec::new();
        for _ in 0..count {
            if let Some(table) = random.choice(&mut tables) {
                changes.extend(self.change(table, &mut random));
            }
        }
        for table in tables {
            self.store(table);
        }
        self.commit(Content::Changes(changes));
    }

    fn new_row(&mut self, table: &SourceTable, random: &mut Rng) -> Row {
        let mut row = vec![Some(random.u32(..KEYS).to_string())];
        for _ in 1..table.columns.len() {
            row.push(match random.u32(..60) {
                0 => Some(REFUSED_VALUE.to_owned()),
                1..8 => None,
                _ if table.is_keyed => Some(format!("v{}", self.next_number())),
                // A table without a key gets equal rows.
                _ => Some("same".to_owned()),
            });
        }
        row
    }

    /// Draws one change. `None` if the table's key would refuse it.
    fn change(&mut self, table: &mut SourceTable, random: &mut Rng) -> Option<RowChange> {
        let mut row = self.new_row(table, random);
        let key_is_taken = table.is_keyed && table.rows.iter().any(|other| other[0] == row[0]);
        let object = table.object;
        let change = |op, row| RowChange { object, op, before: None, row, unchanged: None };
        let kind = random.u32(..200);
        if kind == 0 {
            table.rows.clear();
            return Some(change(Op::Truncate, vec![None; row.len()]));
        }
        if kind < 80 || table.rows.is_empty() {
            if key_is_taken {
                return None;
            }
            table.rows.push(row.clone());
            return Some(change(Op::Insert, row));
        }
        let index = random.usize(..table.rows.len());
        let mut old = table.rows[index].clone();
        let keeps_key = key_is_taken || random.u32(..4) > 0;
        if keeps_key {
            row[0] = old[0].clone();
        }
        let large = table.columns.iter().position(|column| column.may_be_unchanged);
        let unchanged = large.filter(|&large| old[large].is_some() && random.bool());
        let enters_subset = self.has_subset && !is_in_subset(&old[1]) && is_in_subset(&row[1]);
        let unchanged = unchanged.filter(|_| !enters_subset);
        if let Some(large) = unchanged {
            row[large] = old[large].clone();
        }
        if table.is_keyed {
            old[1..].fill(None);
        }
        if kind < 120 {
            table.rows.remove(index);
            return Some(change(Op::Delete, old));
        }
        table.rows[index] = row.clone();
        let before = (!table.is_keyed || !keeps_key).then_some(old);
        Some(RowChange { before, unchanged, ..change(Op::Update, row) })
    }

    pub(crate) fn run_ddl(&mut self, ddl: &Ddl) {
        if let Some(events) = self.try_ddl(ddl) {
            self.commit(Content::Schema(events));
        }
    }

    fn create(&mut self, name: &str, is_keyed: bool) -> (i64, SchemaEvent) {
        let key = Column::new(self.next_number(), "id", LogicalType::Int64, "bigint", false);
        let value = Column::new(self.next_number(), "value", LogicalType::TEXT, "text", true);
        let large = Column::new(self.next_number(), "large", LogicalType::TEXT, "text", true);
        let object = i64::from(self.next_number());
        self.store(SourceTable {
            object,
            name: TableName::new(SCHEMA, name),
            columns: vec![key, value, Column { may_be_unchanged: is_keyed, ..large }],
            is_keyed,
            rows: Vec::new(),
        });
        (object, SchemaEvent::Created)
    }

    fn drop_table(&mut self, table: &SourceTable) -> (i64, SchemaEvent) {
        self.tables.remove(&table.object);
        (table.object, SchemaEvent::Dropped)
    }

    fn alter(&mut self, table: SourceTable, fills: BTreeMap<u32, String>) -> (i64, SchemaEvent) {
        let object = table.object;
        self.store(table);
        (object, SchemaEvent::Altered(fills))
    }

    fn rename(&mut self, table: SourceTable, name: &str) -> (i64, SchemaEvent) {
        self.alter(SourceTable { name: TableName::new(SCHEMA, name), ..table }, BTreeMap::new())
    }

    fn try_ddl(&mut self, ddl: &Ddl) -> Option<Vec<(i64, SchemaEvent)>> {
        match *ddl {
            Ddl::Create { name, .. } | Ddl::Rename(_, name) if self.find(name).is_some() => None,
            Ddl::SwapNames(one, other) if one == other => None,
            Ddl::Create { name, is_keyed } => Some(vec![self.create(name, is_keyed)]),
            Ddl::Drop(name) => Some(vec![self.drop_table(&self.find(name)?)]),
            Ddl::Recreate(name) => {
                let old = self.find(name)?;
                Some(vec![self.drop_table(&old), self.create(name, old.is_keyed)])
            }
            Ddl::Rename(from, to) => Some(vec![self.rename(self.find(from)?, to)]),
            Ddl::SwapNames(one, other) => {
                let first = self.find(one)?;
                let second = self.find(other)?;
                Some(vec![self.rename(first, other), self.rename(second, one)])
            }
            Ddl::AddColumn { table, has_default } => {
                let mut table = self.find(table)?;
                let id = self.next_number();
                let default = has_default.then(|| format!("default{id}"));
                let name = format!("added{id}");
                table.columns.push(Column::new(id, &name, LogicalType::TEXT, "text", true));
                for row in &mut table.rows {
                    row.push(default.clone());
                }
                let fills = default.into_iter().map(|default| (id, default)).collect();
                Some(vec![self.alter(table, fills)])
            }
            Ddl::DropColumn(table) => {
                let mut table = self.find(table).filter(|table| table.columns.len() > 2)?;
                table.columns.remove(1);
                for row in &mut table.rows {
                    row.remove(1);
                }
                Some(vec![self.alter(table, BTreeMap::new())])
            }
            Ddl::SwapColumnNames(table) => {
                let mut table = self.find(table)?;
                let [_, first, second, ..] = &mut table.columns[..] else { return None };
                std::mem::swap(&mut first.name, &mut second.name);
                Some(vec![self.alter(table, BTreeMap::new())])
            }
            Ddl::Rewrite(table) => {
                let mut table = self.find(table)?;
                let value = format!("rewritten{}", self.next_number());
                for row in &mut table.rows {
                    row[1] = Some(value.clone());
                }
                let object = table.object;
                self.store(table);
                Some(vec![(object, SchemaEvent::Rewritten)])
            }
        }
    }
}
