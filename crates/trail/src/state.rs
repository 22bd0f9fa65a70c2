use std::collections::BTreeMap;

use piste_model::{LoadPlan, Position, Seq, SourcePoint, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Definition, Progress, Record, Tables};

/// All that a capture needs to go on. It is the sum of the trail's records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureState {
    pub source: Option<String>,
    /// Every transaction through here is in the trail.
    pub point: Option<SourcePoint>,
    pub tables: BTreeMap<TableId, CapturedTable>,
    /// The highest table id ever given, so that a dropped table's is not used again.
    pub last_table_id: TableId,
    /// The requests carried out last.
    pub requests: Vec<Uuid>,
    pub parameters: BTreeMap<String, Vec<String>>,
    /// The last transaction that had anything to replicate.
    pub last_change: Option<Position>,
    /// The record from which on this trail replaces a lost one.
    pub rebuilt_at: Option<Seq>,
    /// The last record that defined, rebound or dropped tables.
    pub tables_at: Seq,
    /// The last transaction that the source has sent, by which it recognises its own history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_commit: Option<SourcePoint>,
    /// What the source has noted about its server. Only it reads this.
    #[serde(default, skip_serializing_if = "serde_json::Value::is_null")]
    pub source_notes: serde_json::Value,
    /// Why the source does not continue the trail. Only a new start of the source clears it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gap: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CapturedTable {
    pub definition: Definition,
    pub defined_at: Seq,
    /// The last load generation begun; zero if none was.
    pub generation: u32,
    pub load: LoadPhase,
    /// The last load announced for all applies and the later ones for some, each with its record.
    pub plans: Vec<(Seq, LoadPlan)>,
}

impl CapturedTable {
    /// The last record whose load replaces this apply's rows.
    pub fn replaced_at(&self, apply: u32) -> Option<Seq> {
        let last = self.plans.iter().rev().find(|(_, plan)| plan.is_for(apply));
        last.filter(|(_, plan)| plan.option.replaces_rows()).map(|&(seq, _)| seq)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "phase", rename_all = "snake_case")]
pub enum LoadPhase {
    /// No load is planned, or it has ended.
    Idle,
    Planned,
    /// A row moved between key ranges without all its cells, so only a snapshot will do.
    #[serde(rename = "spoiled")]
    NeedsSnapshot,
    Reading {
        snapshot: bool,
        rows: u64,
        #[serde(rename = "resume")]
        last_key: Option<Vec<String>>,
    },
}

impl CaptureState {
    pub(crate) fn advance(&mut self, seq: Seq, record: &Record) {
        match record {
            Record::Source(start) => {
                self.source = Some(start.identity.clone());
                self.point = Some(start.point.clone());
                self.rebuilt_at = start.rebuilt.then_some(seq).or(self.rebuilt_at);
                self.last_change = None;
                self.last_commit = None;
                self.source_notes = serde_json::Value::Null;
                self.gap = None;
            }
            Record::Tables(tables) => self.redefine(seq, tables),
            Record::Changes(changes) => {
                self.point = changes.last_commit().cloned().or(self.point.take());
                self.last_commit = changes.last_commit().cloned().or(self.last_commit.take());
                self.last_change = changes.transactions.last().map(|t| t.commit.position.clone());
                for changed in &changes.tables {
                    if let Some(table) = self.tables.get_mut(&changed.table)
                        && matches!(table.load, LoadPhase::Reading { snapshot: false, .. })
                        && changed.moves_unchanged_cells()
                    {
                        table.load = LoadPhase::NeedsSnapshot;
                    }
                }
            }
            Record::Progress(progress) => self.progress(seq, progress),
            Record::LoadBegin(begin) => {
                if let Some(table) = self.tables.get_mut(&begin.table) {
                    table.generation = begin.generation;
                    table.load =
                        LoadPhase::Reading { snapshot: begin.snapshot, rows: 0, last_key: None };
                }
            }
            Record::LoadRows(load, new) => {
                let phase = self.tables.get_mut(&load.table).map(|table| &mut table.load);
                if let Some(LoadPhase::Reading { rows, last_key, .. }) = phase {
                    *rows += new.len() as u64;
                    last_key.clone_from(&load.last_key);
                }
            }
            Record::LoadEnd(end) => {
                if let Some(table) = self.tables.get_mut(&end.table) {
                    table.load = LoadPhase::Idle;
                }
            }
        }
    }

    fn progress(&mut self, seq: Seq, progress: &Progress) {
        self.point = Some(progress.point.clone());
        self.last_commit.clone_from(&progress.last_commit);
        if let Some(metadata) = &progress.source_notes {
            self.source_notes = metadata.clone();
        }
        for (id, source_state) in &progress.source_states {
            if let Some(table) = self.tables.get_mut(id) {
                table.definition.metadata.source_state = source_state.clone();
                self.tables_at = seq;
            }
        }
        if progress.gap.is_some() {
            self.gap.clone_from(&progress.gap);
        }
    }

    fn redefine(&mut self, seq: Seq, tables: &Tables) {
        self.tables_at = seq;
        self.parameters.extend(tables.parameters.clone());
        for id in tables
            .kept_in_targets
            .iter()
            .chain(tables.dropped_in_targets.iter().map(|deleted| &deleted.table))
        {
            self.tables.remove(id);
        }
        for definition in &tables.defined {
            let id = definition.table.id;
            let mut plans =
                self.tables.get(&id).map(|table| table.plans.clone()).unwrap_or_default();
            if let Some(plan) = &definition.load {
                plans.retain(|(_, earlier)| {
                    plan.applies.is_some() && earlier.applies != plan.applies
                });
                plans.push((seq, plan.clone()));
            }
            let table = CapturedTable {
                plans,
                definition: definition.clone(),
                defined_at: seq,
                generation: self.tables.get(&id).map_or(0, |table| table.generation),
                load: if definition.load.is_some() { LoadPhase::Planned } else { LoadPhase::Idle },
            };
            self.tables.insert(id, table);
            self.last_table_id = self.last_table_id.max(id);
        }
        if !tables.requests.is_empty() {
            self.requests.clone_from(&tables.requests);
        }
    }
}
