//! The capture's state, and how each record changes it. The trail is the capture's checkpoint:
//! after a restart, it goes on from the state at the durable end.

use std::collections::BTreeMap;

use piste_model::{Changes, CommitClock, LoadPlan, Position, Seq, SourcePoint, TableDef, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Definition, LoadBegin, LoadRows, Progress, Record, SourceStart, Tables};

/// All that a capture needs to go on. It is the sum of the trail's records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureState {
    /// The source's identity, as in [`SourceStart`].
    pub source: Option<String>,
    /// Every transaction through here is in the trail.
    pub point: Option<SourcePoint>,
    pub tables: BTreeMap<TableId, CapturedTable>,
    /// The highest table id ever given, so that a dropped table's is not used again.
    pub last_table_id: TableId,
    /// The operator's requests that were carried out last.
    pub requests: Vec<Uuid>,
    /// The capture's parameters that the definitions follow.
    pub parameters: BTreeMap<String, Vec<String>>,
    /// The last transaction that had anything to replicate.
    pub last_change: Option<Position>,
    /// The position by which the last record about tables was complete: the first after it, or
    /// until there is one, the last before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_table_change: Option<Position>,
    /// No position has followed that record yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_table_change_open: bool,
    /// The record from which on this trail replaces a lost one.
    pub rebuilt_at: Option<Seq>,
    /// The checksum that the first definitions of such a trail must have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expected_definitions: Option<u32>,
    /// The last record that defined or dropped a table, or changed the source's state for one.
    #[serde(rename = "tables_at")]
    pub last_tables_record: Seq,
    /// The last transaction that the source has sent, by which it recognises its own history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_commit: Option<SourcePoint>,
    /// What the source keeps in the trail about its server. Only the source reads this.
    #[serde(default, skip_serializing_if = "serde_json::Value::is_null")]
    #[serde(rename = "source_notes")]
    pub server_state: serde_json::Value,
    /// Why the source does not continue the trail. Only a new start of the source clears it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gap: Option<String>,
    /// The segments of earlier releases have none, and start it anew.
    #[serde(default)]
    pub clock: CommitClock,
}

/// One table's part of the capture's state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CapturedTable {
    pub definition: Definition,
    /// The sequence number of the record that holds `definition`.
    pub defined_at: Seq,
    /// The last load generation begun; zero if none was.
    pub generation: u32,
    pub load: LoadPhase,
    /// The last load announced for all applies, and the later ones for only some. Each comes with
    /// the sequence number of its record.
    pub plans: Vec<(Seq, LoadPlan)>,
}

impl CapturedTable {
    /// The record that announced the last load for this apply, if that load replaces its rows.
    pub fn replaced_at(&self, apply: u32) -> Option<Seq> {
        let (seq, last_plan) = self.last_load_for(apply)?;
        if last_plan.option.replaces_rows() { Some(seq) } else { None }
    }

    /// Whether the last load for this apply makes a table give up the past that it keeps.
    pub fn loses_past(&self, apply: u32) -> bool {
        self.last_load_for(apply).is_some_and(|(_, load)| load.destroys_past())
    }

    /// The last load announced for this apply, with the number of its record.
    pub fn last_load_for(&self, apply: u32) -> Option<(Seq, &LoadPlan)> {
        self.plans.iter().rev().find_map(|(seq, plan)| Some((*seq, plan.for_apply(apply)?)))
    }
}

/// How far the capture has come with a table's load.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "phase", rename_all = "snake_case")]
pub enum LoadPhase {
    /// No load is planned, or it has ended.
    Idle,
    /// A load is announced and has not begun.
    Planned,
    /// The load must start again from a snapshot. While it was read in key ranges, a row changed
    /// its key without repeating all its cells.
    #[serde(rename = "spoiled")]
    NeedsSnapshot,
    /// The load has begun.
    Reading {
        /// Its rows come from one snapshot, and not from key ranges.
        snapshot: bool,
        /// How many of them are in the trail.
        rows: u64,
        /// As in [`LoadRows`].
        #[serde(rename = "resume")]
        last_key: Option<Vec<String>>,
    },
}

impl CaptureState {
    /// The name that a table has in the trail, if it is still there.
    pub fn name_of(&self, table: TableId) -> Option<&piste_model::TableName> {
        self.tables.get(&table).map(|table| &table.definition.table.name)
    }

    /// A checksum of the tables' names, columns and keys, and of whether their changes are
    /// captured. Checkpoints store it, so it has to stay the same in every release.
    pub fn definitions_checksum(&self) -> u32 {
        self.checksum_of(self.tables.keys())
    }

    /// The share of these tables in [`Self::definitions_checksum`], which is a wrapping sum.
    pub(crate) fn checksum_of<'a>(&self, ids: impl IntoIterator<Item = &'a TableId>) -> u32 {
        let mut sum = 0_u32;
        for CapturedTable { definition, .. } in ids.into_iter().filter_map(|id| self.tables.get(id))
        {
            let is_whole =
                definition.metadata.pause.is_none() && definition.metadata.needs_reload.is_none();
            sum = sum.wrapping_add(table_checksum(&definition.table, is_whole));
        }
        sum
    }

    /// Takes in the record that starts at sequence number `seq`.
    pub(crate) fn advance(&mut self, seq: Seq, record: &Record) {
        match record {
            Record::Source(start) => self.on_source_start(seq, start),
            Record::Tables(tables) => self.on_tables(seq, tables),
            Record::Changes(changes) => self.on_changes(changes),
            Record::Progress(progress) => self.on_progress(seq, progress),
            Record::LoadBegin(begin) => self.on_load_begin(begin),
            Record::LoadRows(load, rows) => self.on_load_rows(load, rows.len()),
            Record::LoadEnd(end) => {
                if let Some(table) = self.tables.get_mut(&end.table) {
                    table.load = LoadPhase::Idle;
                }
            }
        }
        self.place_table_change(record);
        record.advance_clock(&mut self.clock);
    }

    fn place_table_change(&mut self, record: &Record) {
        let position = self.point.as_ref().map(|point| &point.position);
        if matches!(record, Record::Tables(tables) if tables.concerns_tables()) {
            self.last_table_change = position.cloned();
            self.is_table_change_open = true;
        } else if self.is_table_change_open && position != self.last_table_change.as_ref() {
            self.last_table_change = position.cloned();
            self.is_table_change_open = false;
        }
    }

    /// The position up to which a target must have come to hold all that the trail does.
    pub fn last_needed_position(&self) -> Option<&Position> {
        self.last_change.as_ref().max(self.last_table_change.as_ref())
    }

    fn on_source_start(&mut self, seq: Seq, start: &SourceStart) {
        self.source = Some(start.identity.clone());
        self.point = Some(start.point.clone());
        if start.rebuilt {
            self.rebuilt_at = Some(seq);
            self.expected_definitions = start.definitions;
        }
        self.last_change = None;
        self.last_table_change = None;
        self.last_commit = None;
        self.server_state = serde_json::Value::Null;
        self.gap = None;
    }

    fn on_tables(&mut self, seq: Seq, tables: &Tables) {
        self.last_tables_record = seq;
        self.parameters.extend(tables.parameters.clone());
        for id in &tables.kept_in_targets {
            self.tables.remove(id);
        }
        for deletion in &tables.dropped_in_targets {
            self.tables.remove(&deletion.table);
        }
        for definition in &tables.defined {
            self.define(seq, definition);
        }
        if !tables.requests.is_empty() {
            self.requests.clone_from(&tables.requests);
        }
    }

    /// Adds a table, or replaces its definition. Either ends any load that is under way.
    fn define(&mut self, seq: Seq, definition: &Definition) {
        let id = definition.table.id;
        let mut table = CapturedTable {
            definition: definition.clone(),
            defined_at: seq,
            generation: 0,
            load: LoadPhase::Idle,
            plans: Vec::new(),
        };
        if let Some(earlier) = self.tables.remove(&id) {
            table.generation = earlier.generation;
            table.plans = earlier.plans;
        }
        if let Some(plan) = &definition.load {
            // A load for all applies replaces every earlier plan. One for some of them replaces
            // only the plan for the same applies.
            let is_for_all = plan.applies.is_none();
            table.plans.retain(|(_, earlier)| !is_for_all && earlier.applies != plan.applies);
            table.plans.push((seq, plan.clone()));
            table.load = LoadPhase::Planned;
        }
        self.tables.insert(id, table);
        self.last_table_id = self.last_table_id.max(id);
    }

    fn on_changes(&mut self, changes: &Changes) {
        if let Some(commit) = changes.last_commit() {
            self.point = Some(commit.clone());
            self.last_commit = Some(commit.clone());
        }
        self.last_change = changes.transactions.last().map(|last| last.commit.position.clone());
        for changed in &changes.tables {
            if let Some(table) = self.tables.get_mut(&changed.table)
                && matches!(table.load, LoadPhase::Reading { snapshot: false, .. })
                && changed.moves_unchanged_cells()
            {
                table.load = LoadPhase::NeedsSnapshot;
            }
        }
    }

    fn on_progress(&mut self, seq: Seq, progress: &Progress) {
        self.point = Some(progress.point.clone());
        self.last_commit.clone_from(&progress.last_commit);
        if let Some(server_state) = &progress.server_state {
            self.server_state = server_state.clone();
        }
        for (id, source_state) in &progress.source_states {
            if let Some(table) = self.tables.get_mut(id) {
                table.definition.metadata.source_state = source_state.clone();
                self.last_tables_record = seq;
            }
        }
        if progress.gap.is_some() {
            self.gap.clone_from(&progress.gap);
        }
    }

    fn on_load_begin(&mut self, begin: &LoadBegin) {
        if let Some(table) = self.tables.get_mut(&begin.table) {
            table.generation = begin.generation;
            table.load = LoadPhase::Reading { snapshot: begin.snapshot, rows: 0, last_key: None };
        }
    }

    fn on_load_rows(&mut self, load: &LoadRows, new_rows: usize) {
        if let Some(table) = self.tables.get_mut(&load.table)
            && let LoadPhase::Reading { rows, last_key, .. } = &mut table.load
        {
            *rows += new_rows as u64;
            last_key.clone_from(&load.last_key);
        }
    }
}

impl Record {
    /// Moves the clock past this record. The start of the source, the end of a load and the drop
    /// of a table each get a time of their own.
    pub fn advance_clock(&self, clock: &mut CommitClock) {
        match self {
            Self::Changes(changes) => {
                for transaction in &changes.transactions {
                    clock.commit(&transaction.commit);
                }
            }
            Self::Source(start) => {
                clock.pass(&start.point);
                clock.tick();
            }
            Self::Progress(progress) => clock.pass(&progress.point),
            Self::Tables(tables) => tables.advance_clock(clock),
            Self::LoadEnd(_) => clock.tick(),
            Self::LoadBegin(_) | Self::LoadRows(..) => {}
        }
    }
}

impl Tables {
    /// As [`Record::advance_clock`].
    pub fn advance_clock(&self, clock: &mut CommitClock) {
        if !self.dropped_in_targets.is_empty() {
            clock.tick();
        }
    }
}

/// The share in [`CaptureState::definitions_checksum`] of a table that is neither paused nor in
/// need of a reload.
pub fn whole_table_checksum(table: &TableDef) -> u32 {
    let is_whole = true;
    table_checksum(table, is_whole)
}

fn table_checksum(table: &TableDef, is_whole: bool) -> u32 {
    let mut text = format!("{}\0{}\0{is_whole}", table.object, table.name);
    for (index, column) in table.columns.iter().enumerate() {
        let is_in_key = table.key.contains(&index);
        text.push_str(&format!("\0{}\0{}\0{}\0{is_in_key}", column.id, column.name, column.native));
    }
    crc32fast::hash(text.as_bytes())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use piste_model::{LoadOption, TableName};

    use super::*;
    use crate::CaptureMetadata;

    /// A record that announces a load of table 1.
    fn announce(option: LoadOption, applies: Option<Vec<u32>>) -> Record {
        let definition = Definition {
            table: Arc::new(TableDef::new(1, TableName::new("s", "t"), Vec::new(), Vec::new())),
            load: Some(LoadPlan { applies, ..LoadPlan::for_all(option) }),
            ddl: None,
            metadata: CaptureMetadata::default(),
        };
        Record::Tables(Tables { defined: vec![definition], ..Tables::default() })
    }

    #[test]
    fn each_apply_goes_by_the_last_load_that_is_for_it() {
        let mut state = CaptureState::default();
        state.advance(1, &announce(LoadOption::Truncate, None));
        state.advance(2, &announce(LoadOption::Delete, Some(vec![7])));
        state.advance(3, &announce(LoadOption::Append, Some(vec![8])));
        let replaced_at = [6, 7, 8].map(|apply| state.tables[&1].replaced_at(apply));
        assert_eq!(replaced_at, [Some(1), Some(2), None]);

        state.advance(4, &announce(LoadOption::Truncate, None));
        assert_eq!(state.tables[&1].plans.len(), 1);
    }
}
