//! The columns and the key that a target's table has in each write mode. No I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use piste_home::ApplyConfig;
use piste_model::{
    Column, Error, LogicalType, Meta, Result, Role, TableDef, TableName, WriteMode, staging,
};
use piste_rules::{MetaColumns, MetaNames};

/// The id of the first meta column that has a name of its own. No source has ids this high.
const FIRST_META_ID: u32 = (1 << 29) + 16;
/// An old key has the id of its column with this bit flipped, so that both are renamed together.
const OLD_KEY_ID_BIT: u32 = 1 << 27;
const TIME: LogicalType = LogicalType::Instant { digits: 6 };

/// An apply's settings for meta columns.
pub(super) struct Layout {
    columns: MetaColumns,
    names: MetaNames,
}

impl Layout {
    pub(super) fn new(config: &ApplyConfig) -> Self {
        Self { columns: config.meta_columns.clone(), names: config.meta_names.clone() }
    }

    /// The table that the target stores in place of `replica_table`.
    pub(super) fn target_table(
        &self,
        mode: WriteMode,
        replica_table: &Arc<TableDef>,
        source_name: &TableName,
    ) -> Result<Arc<TableDef>> {
        if replica_table.is_keyless() {
            refuse_keyless(mode, source_name)?;
        }
        if mode == WriteMode::Staging {
            let mut table = staging::extend(replica_table);
            // Its merge takes all the rows for those of one writer.
            table.columns.iter_mut().for_each(|column| column.shard = None);
            return Ok(Arc::new(table));
        }
        let metas = self.meta_columns(mode);
        if metas.is_empty() {
            return Ok(replica_table.clone());
        }
        let mut table = TableDef { write_mode: mode, ..TableDef::clone(replica_table) };
        if mode.keeps_past() {
            loosen_for_past_rows(&mut table);
        }
        for ((meta, _), id) in Meta::NAMED.into_iter().zip(FIRST_META_ID..) {
            if metas.contains(&meta) {
                table.columns.push(meta_column(id, &self.names.of(meta), meta, type_of(meta)));
            }
        }
        match mode {
            WriteMode::History => add_end_to_declared_key(&mut table),
            WriteMode::Changelog => add_old_key(&mut table),
            WriteMode::Replica | WriteMode::Soft | WriteMode::Staging => {}
        }
        Ok(Arc::new(table))
    }

    fn meta_columns(&self, mode: WriteMode) -> BTreeSet<Meta> {
        let of_mode: &[Meta] = match mode {
            WriteMode::Replica | WriteMode::Staging => &[],
            WriteMode::Soft => &[Meta::Deleted, Meta::SyncedAt],
            WriteMode::Changelog => &[Meta::Op, Meta::Seq, Meta::CommittedAt, Meta::Unchanged],
            WriteMode::History => &[Meta::ValidFrom, Meta::ValidTo, Meta::Seq],
        };
        let chosen = self.columns.0.iter().copied().chain(self.names.extra_columns(mode));
        of_mode.iter().copied().chain(chosen).collect()
    }
}

fn refuse_keyless(mode: WriteMode, name: &TableName) -> Result<()> {
    match mode {
        WriteMode::Replica | WriteMode::Changelog => Ok(()),
        WriteMode::Staging => Err(Error::config(format!(
            "applymode=staging: {name} has no key to merge by. \
             Exclude it with a rule, or give it a key with one"
        ))),
        WriteMode::Soft | WriteMode::History => Err(Error::config(format!(
            "writemode: {name} has no key, which {mode} needs to follow a row. \
             Give it a key with a rule, or the mode changelog or replica"
        ))),
    }
}

fn type_of(meta: Meta) -> LogicalType {
    match meta {
        Meta::Deleted | Meta::Active => LogicalType::Boolean,
        Meta::Op => LogicalType::Text { max_chars: Some(1) },
        Meta::ValidFrom | Meta::ValidTo | Meta::CommittedAt | Meta::SyncedAt | Meta::InsertedAt => {
            TIME
        }
        Meta::Seq => LogicalType::Int64,
        Meta::Position => LogicalType::Text { max_chars: Some(64) },
        Meta::Unchanged | Meta::OldKey(_) => LogicalType::TEXT,
    }
}

fn meta_column(id: u32, name: &str, meta: Meta, logical: LogicalType) -> Column {
    Column { role: Role::Meta(meta), retyped: true, ..Column::new(id, name, logical, "", true) }
}

/// Takes away what past rows would not fit: they lack later columns, repeat identities, and may
/// belong to partitions that are gone.
fn loosen_for_past_rows(table: &mut TableDef) {
    let mut key = table.key.clone();
    key.extend(table.declared_key());
    // A change log's row for a truncation has no key either.
    let has_key_in_each_row = table.write_mode != WriteMode::Changelog;
    for (index, column) in table.columns.iter_mut().enumerate() {
        column.nullable |= !(has_key_in_each_row && key.contains(&index));
        column.identity = None;
    }
    table.generated.clear();
    table.partitioning = None;
}

/// No two versions of a row end at the same time.
fn add_end_to_declared_key(table: &mut TableDef) {
    let mut key = table.key.clone();
    key.extend(table.meta_column(Meta::ValidTo));
    table.declared_key = Some(if table.declared_key().is_empty() { Vec::new() } else { key });
}

fn add_old_key(table: &mut TableDef) {
    for (place, index) in table.key.clone().into_iter().enumerate() {
        let meta = Meta::OldKey(place);
        let column = &table.columns[index];
        let old_key = Column {
            id: column.id ^ OLD_KEY_ID_BIT,
            name: format!("{}{}", meta.default_name(), column.name),
            role: Role::Meta(meta),
            may_be_unchanged: false,
            shard: None,
            ..column.clone()
        };
        table.columns.push(old_key);
    }
    table.declared_key = Some(Vec::new());
}
