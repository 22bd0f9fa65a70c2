//! From pgoutput's messages to events. No I/O.

mod rows;

use std::collections::{HashMap, VecDeque};

use chrono::TimeDelta;
use piste_connector::{Event, FollowedTable, SchemaChange, SchemaChangeKind};
use piste_model::{Changes, Origin, Position, Result, SourcePoint, Transaction};
use serde::Deserialize;
use uuid::Uuid;

use self::rows::{Change, Followed, Relation};
use super::fields::{Cell, Fields, malformed};
use super::overlap::Overlap;
use super::schema::{Ddl, Effect};
use super::source_state::SourceState;
use super::{MESSAGES, position};

/// A commit that is sent later than this is part of a backlog.
const BACKLOG: TimeDelta = TimeDelta::seconds(1);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Note {
    #[serde(rename = "mark")]
    Watermark(Uuid),
    Origin(Origin),
}

/// Whether the server's log is known to contain what the trail holds.
pub(super) enum Proof {
    Pending(Overlap),
    Done,
    /// How the two differ.
    Failed(String),
}

pub(super) struct Decoder {
    tables: Vec<Followed>,
    /// By the table that holds rows: the index in `tables`.
    leaves: HashMap<u32, usize>,
    relations: HashMap<u32, Relation>,
    pub(super) proof: Proof,
    /// The transactions through here come in a form that is not read. Their tables are reloaded.
    unreadable_through: Option<Position>,
    /// Its `changes` count those that are not yet in an event.
    open: Option<Transaction>,
    /// The open transaction has a change or a message. Only some versions send empty ones.
    has_content: bool,
    committed: Vec<Transaction>,
    watermarks: Vec<(Uuid, Position)>,
    reached: SourcePoint,
    last_commit: Option<SourcePoint>,
    /// `reached` has moved since the last event that said so.
    moved: bool,
    behind: bool,
    seq: u64,
    bytes: usize,
    events: VecDeque<Event>,
}

impl Decoder {
    /// It passes over the transactions through `reached`, which only serve the proof.
    pub(super) fn new(
        reached: SourcePoint,
        last_commit: Option<SourcePoint>,
        proof: Proof,
        unreadable_through: Option<Position>,
    ) -> Self {
        Self {
            tables: Vec::new(),
            leaves: HashMap::new(),
            relations: HashMap::new(),
            proof,
            unreadable_through,
            open: None,
            has_content: false,
            committed: Vec::new(),
            watermarks: Vec::new(),
            reached,
            last_commit,
            moved: false,
            behind: false,
            seq: 0,
            bytes: 0,
            events: VecDeque::new(),
        }
    }

    /// No change may be waiting for [`Self::flush`].
    pub(super) fn follow(&mut self, tables: &[FollowedTable]) -> Result<()> {
        self.tables = tables.iter().map(Followed::new).collect::<Result<_>>()?;
        self.index_leaves();
        Ok(())
    }

    fn index_leaves(&mut self) {
        self.leaves.clear();
        for (index, table) in self.tables.iter().enumerate() {
            for &leaf in &table.source_state.leaves {
                // The rows of a table that has become a partition belong to its new parent.
                if i64::from(leaf) == table.tracked.table.object {
                    self.leaves.entry(leaf).or_insert(index);
                } else {
                    self.leaves.insert(leaf, index);
                }
            }
        }
        self.relations.values_mut().for_each(Relation::forget_table);
    }

    /// The binding of the table, if it is followed with this stamp.
    pub(super) fn source_state(
        &self,
        object: i64,
        schema_fingerprint: &str,
    ) -> Option<&SourceState> {
        let same = |table: &&Followed| {
            table.tracked.table.object == object
                && table.tracked.schema_fingerprint.as_deref() == Some(schema_fingerprint)
        };
        self.tables.iter().find(same).map(|table| &table.source_state)
    }

    pub(super) fn open_commit(&self) -> Option<&Position> {
        self.open.as_ref().map(|open| &open.commit.position)
    }

    /// All that it was to pass over unread is behind it, and it must be given no more.
    pub(super) fn is_past_unreadable(&self) -> bool {
        let is_past = |last: &Position| self.reached.position >= *last && self.open.is_none();
        self.unreadable_through.as_ref().is_some_and(is_past)
    }

    pub(super) fn reached_event(&mut self, caught_up: bool) -> Event {
        Event::Reached {
            point: self.reached.clone(),
            last_commit: self.last_commit.clone(),
            watermarks: std::mem::take(&mut self.watermarks),
            caught_up,
        }
    }

    pub(super) fn reached(&self) -> &SourcePoint {
        &self.reached
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn is_within_transaction(&self) -> bool {
        self.open.is_some()
    }

    pub(super) fn has_just_committed(&self) -> bool {
        self.open.is_none() && self.moved
    }

    pub(super) fn is_behind(&self) -> bool {
        self.behind
    }

    pub(super) fn take_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Turns what has been decoded into events.
    pub(super) fn flush(&mut self, caught_up: bool) {
        let unfinished = self
            .open
            .as_mut()
            .filter(|open| open.changes > 0)
            .map(|open| Transaction { changes: std::mem::take(&mut open.changes), ..open.clone() });
        let open = unfinished.is_some();
        let transactions: Vec<_> = self.committed.drain(..).chain(unfinished).collect();
        if !transactions.is_empty() {
            let tables = self.tables.iter_mut().filter_map(Followed::take_changes).collect();
            let changes = Changes { first_seq: 0, transactions, open, tables };
            self.events.push_back(Event::Changes(changes));
        }
        self.seq = 0;
        self.bytes = 0;
        self.behind &= !caught_up;
        if self.open.is_none() && std::mem::take(&mut self.moved) {
            let reached = self.reached_event(caught_up);
            self.events.push_back(reached);
        }
    }

    /// Takes the content of one CopyData message.
    pub(super) fn decode(&mut self, message: &[u8]) -> Result<()> {
        let fields = &mut Fields(message);
        if fields.byte()? == b'k' {
            return self.keepalive(fields);
        }
        let sent = fields.take(16).and(fields.time())?;
        match fields.byte()? {
            b'B' => {
                let commit = SourcePoint {
                    position: position(fields.number::<8>()?.saturating_add(1)),
                    time: fields.time()?,
                };
                if commit.position > self.reached.position {
                    self.end_overlap();
                }
                self.behind = sent - commit.time > BACKLOG;
                self.open = Some(Transaction { changes: 0, commit, origin: None });
                self.has_content = false;
            }
            b'C' => self.commit()?,
            b'R' => {
                let (object, relation) = Relation::read(fields)?;
                self.relations.insert(object, relation);
            }
            b'O' | b'Y' => {}
            kind @ (b'I' | b'U' | b'D' | b'T' | b'M') => {
                self.has_content = true;
                match kind {
                    _ if !matches!(self.proof, Proof::Done) => {}
                    b'T' => self.truncate(fields)?,
                    b'M' => self.message(fields)?,
                    _ => self.change(kind, fields)?,
                }
            }
            _ => return Err(malformed()),
        }
        Ok(())
    }

    /// It says how far the server has read, also where nothing was published.
    fn keepalive(&mut self, fields: &mut Fields<'_>) -> Result<()> {
        let end = position(fields.number::<8>()?);
        let now = fields.time()?;
        if self.open.is_some() || end < self.reached.position {
            return Ok(());
        }
        self.end_overlap();
        if end > self.reached.position {
            let time = if self.behind { self.reached.time } else { now };
            self.reached = SourcePoint { position: end, time };
            self.moved = true;
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        let transaction = self.open.take().ok_or_else(malformed)?;
        if self.has_content {
            self.last_commit = Some(transaction.commit.clone());
        }
        if let Proof::Pending(overlap) = &mut self.proof {
            if self.has_content {
                overlap.saw(transaction.commit.clone());
            }
            if transaction.commit.position == self.reached.position {
                self.end_overlap();
            }
            return Ok(());
        }
        self.reached = transaction.commit.clone();
        self.moved = true;
        if transaction.changes > 0 {
            self.committed.push(transaction);
        }
        Ok(())
    }

    fn end_overlap(&mut self) {
        if let Proof::Pending(overlap) = &self.proof {
            self.proof = overlap.difference().map_or(Proof::Done, Proof::Failed);
        }
    }

    fn message(&mut self, fields: &mut Fields<'_>) -> Result<()> {
        let prefix = fields.take(9).and(fields.name())?;
        let content = fields.sized()?;
        let note = serde_json::from_slice(content).ok().filter(|_| prefix == MESSAGES);
        match (note, &mut self.open) {
            (Some(Note::Watermark(watermark)), Some(open)) => {
                self.watermarks.push((watermark, open.commit.position.clone()));
            }
            (Some(Note::Origin(origin)), Some(open)) => open.origin = Some(origin),
            _ => {}
        }
        Ok(())
    }

    /// The followed table that has its rows in this one, if the open transaction counts for it.
    fn followed(&self, leaf: u32) -> Option<usize> {
        let index = *self.leaves.get(&leaf)?;
        (*self.open_commit()? > self.tables[index].source_state.from).then_some(index)
    }

    fn change(&mut self, kind: u8, fields: &mut Fields<'_>) -> Result<()> {
        let (leaf, change) = Change::read(kind, fields)?;
        let index = self.followed(leaf);
        let relation = self.relations.get_mut(&leaf).ok_or_else(malformed)?;
        if relation.is_events {
            return self.event(change.inserted());
        }
        let Some(index) = index else { return Ok(()) };
        if self.unreadable_through.is_some() {
            return self.lose(
                index,
                "the server could not send a transaction that changed it: some value there has no form in UTF-8, or is too large",
            );
        }
        match self.tables[index].push(relation, change, self.seq)? {
            Ok(bytes) => {
                self.bytes += bytes;
                self.count_change();
                Ok(())
            }
            Err(reason) => self.lose(index, &reason),
        }
    }

    fn count_change(&mut self) {
        self.seq += 1;
        if let Some(open) = &mut self.open {
            open.changes += 1;
        }
    }

    fn truncate(&mut self, fields: &mut Fields<'_>) -> Result<()> {
        let (count, _options) = (fields.oid()?, fields.byte()?);
        let mut leaves = (0..count).map(|_| fields.oid()).collect::<Result<Vec<_>>>()?;
        while let Some(leaf) = leaves.last().copied() {
            let Some(index) = self.followed(leaf) else {
                leaves.pop();
                continue;
            };
            let table = &mut self.tables[index];
            if leaves.extract_if(.., |leaf| table.source_state.leaves.contains(leaf)).count()
                < table.source_state.leaves.len()
            {
                self.lose(index, "some of its partitions were truncated")?;
                continue;
            }
            table.push_truncate(self.seq);
            self.count_change();
        }
        Ok(())
    }

    fn lose(&mut self, index: usize, reason: &str) -> Result<()> {
        self.schema_changed(vec![(index, SchemaChangeKind::Lost(reason.to_owned()))], None)
    }

    /// An event that cannot be read counts as none, and the next survey finds what it changed.
    fn event(&mut self, row: Option<&[Cell<'_>]>) -> Result<()> {
        let ddl = match row {
            Some([_, Cell::Text(body)]) => serde_json::from_str(body).ok(),
            Some(_) => None,
            None => return Ok(()),
        };
        let Some(ddl) = ddl else {
            tracing::warn!("an event in piste.events cannot be read; what it changed is reloaded");
            return Ok(());
        };
        self.ddl(&ddl)
    }

    fn ddl(&mut self, ddl: &Ddl) -> Result<()> {
        let now = self.open_commit().ok_or_else(malformed)?.clone();
        let mut fates = Vec::new();
        for (index, table) in self.tables.iter_mut().enumerate() {
            if now <= table.source_state.from {
                continue;
            }
            match ddl.effect(&table.tracked, &table.source_state)? {
                Effect::None => {}
                Effect::Changed(change_kind) => fates.push((index, change_kind)),
                Effect::SourceStateChanged(rebound) => {
                    let source_state = rebound.to_json()?;
                    table.tracked.source_state = source_state.clone();
                    table.source_state = rebound;
                    self.events.push_back(Event::SourceStateChanged {
                        table: table.tracked.table.id,
                        source_state,
                    });
                }
            }
        }
        let unknown = ddl.tables.iter().filter(|described| {
            !self.tables.iter().any(|table| table.tracked.table.object == described.object)
        });
        let created_by = ddl.statement().filter(|_| ddl.tag == "CREATE TABLE");
        let noticed: Vec<_> = unknown
            .map(|described| Event::Noticed {
                object: described.object,
                schema_fingerprint: described.schema_fingerprint.clone(),
                created_by: created_by.map(str::to_owned),
            })
            .collect();
        if !fates.is_empty() {
            self.schema_changed(fates, ddl.statement())?;
        }
        self.events.extend(noticed);
        Ok(())
    }

    fn schema_changed(
        &mut self,
        fates: Vec<(usize, SchemaChangeKind)>,
        statement: Option<&str>,
    ) -> Result<()> {
        self.flush(false);
        let mut tables: Vec<_> = self.tables.drain(..).map(Some).collect();
        let mut changes = Vec::new();
        for (index, change_kind) in fates {
            let now = match &change_kind {
                SchemaChangeKind::Altered { now, .. } => Some(Followed::new(now)?),
                SchemaChangeKind::Lost(_) | SchemaChangeKind::Dropped => None,
            };
            if let Some(earlier) = std::mem::replace(&mut tables[index], now) {
                let statements = Vec::from_iter(statement.map(str::to_owned));
                changes.push(SchemaChange {
                    table: earlier.tracked.table.id,
                    statements,
                    change_kind,
                });
            }
        }
        self.events.push_back(Event::Schema(changes));
        self.tables = tables.into_iter().flatten().collect();
        self.index_leaves();
        Ok(())
    }
}

#[cfg(test)]
mod tests;
