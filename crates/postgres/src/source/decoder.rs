//! From pgoutput's messages to the events that the capture loop reads. No I/O.

mod pgoutput;
mod table_buffer;

use std::collections::{HashMap, VecDeque};

use chrono::{DateTime, TimeDelta, Utc};
use piste_connector::{Event, FollowedTable, SchemaChange, SchemaChangeKind};
use piste_model::{Changes, Error, Position, Result, SourcePoint, Transaction};
use uuid::Uuid;

use self::pgoutput::{ContentKind, RowChange, StreamMessage};
use self::table_buffer::{KnownRelation, Pushed, TableBuffer};
use super::ddl_event::{DdlEffect, DdlEvent};
use super::fields::{Cell, FieldReader, malformed};
use super::messages::OwnMessage;
use super::overlap::Overlap;
use super::source_state::SourceState;

/// A commit that is sent later than this is part of a backlog.
const BACKLOG_DELAY: TimeDelta = TimeDelta::seconds(1);

/// Whether the server's log is known to contain what the trail holds.
pub(super) enum HistoryProof {
    Pending(Overlap),
    Done,
    /// How the two differ.
    Failed(String),
}

/// Whether the server has more to send right now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Backlog {
    Remaining,
    CaughtUp,
}

/// Whether the decoder has used a message up.
#[derive(PartialEq, Eq)]
pub(super) enum Taken {
    Yes,
    No,
}

/// Gathers the stream's changes by table, until [`Self::flush`] turns them into events.
pub(super) struct Decoder {
    tables: Vec<TableBuffer>,
    /// By the object id of a table that holds rows: the index in `tables`.
    table_of_leaf: HashMap<u32, usize>,
    /// By object id.
    relations: HashMap<u32, KnownRelation>,
    proof: HistoryProof,
    /// The transactions through here come in a form that is not read. Their tables are reloaded.
    unreadable_through: Option<Position>,
    /// The transaction that is being read. Its `changes` count those that are not yet in an event.
    open: Option<Transaction>,
    /// The id of the transaction that was begun last.
    xid: u32,
    /// The id of the last transaction that had DDL.
    last_ddl_xid: Option<u32>,
    /// The open transaction has a change or a message. Only some versions send empty ones.
    open_has_content: bool,
    /// The whole transactions with changes that are not yet in an event.
    committed: Vec<Transaction>,
    watermarks: Vec<(Uuid, Position)>,
    /// Every transaction through here has been decoded.
    reached: SourcePoint,
    /// `reached` has moved since the last event that said so.
    reached_has_moved: bool,
    /// The last transaction that had content.
    last_commit: Option<SourcePoint>,
    /// The last transaction was part of a backlog.
    is_behind: bool,
    /// How many changes are not yet in an event, and their size.
    buffered_changes: u64,
    buffered_bytes: usize,
    events: VecDeque<Event>,
}

impl Decoder {
    /// A decoder that passes over the transactions through `reached`, which only serve the proof.
    pub(super) fn new(
        reached: SourcePoint,
        last_commit: Option<SourcePoint>,
        proof: HistoryProof,
        unreadable_through: Option<Position>,
    ) -> Self {
        Self {
            tables: Vec::new(),
            table_of_leaf: HashMap::new(),
            relations: HashMap::new(),
            proof,
            unreadable_through,
            open: None,
            xid: 0,
            last_ddl_xid: None,
            open_has_content: false,
            committed: Vec::new(),
            watermarks: Vec::new(),
            reached,
            reached_has_moved: false,
            last_commit,
            is_behind: false,
            buffered_changes: 0,
            buffered_bytes: 0,
            events: VecDeque::new(),
        }
    }

    /// Replaces the followed tables. No change may be waiting for [`Self::flush`].
    pub(super) fn follow(&mut self, tables: &[FollowedTable]) -> Result<()> {
        self.tables = tables.iter().map(TableBuffer::new).collect::<Result<_>>()?;
        self.index_leaves();
        Ok(())
    }

    fn index_leaves(&mut self) {
        self.table_of_leaf.clear();
        for (index, table) in self.tables.iter().enumerate() {
            for &leaf in &table.source_state.leaves {
                // The rows of a table that has become a partition belong to its new parent.
                if i64::from(leaf) == table.object() {
                    self.table_of_leaf.entry(leaf).or_insert(index);
                } else {
                    self.table_of_leaf.insert(leaf, index);
                }
            }
        }
        for relation in self.relations.values_mut() {
            relation.forget_mapping();
        }
    }

    /// The source state of a table, if it is followed with this schema fingerprint.
    pub(super) fn source_state(&self, object: i64, fingerprint: &str) -> Option<&SourceState> {
        let table = self.tables.iter().find(|table| {
            table.object() == object
                && table.followed.schema_fingerprint.as_deref() == Some(fingerprint)
        })?;
        Some(&table.source_state)
    }

    pub(super) fn proof(&self) -> &HistoryProof {
        &self.proof
    }

    /// The position at which the transaction that is being read commits.
    pub(super) fn open_commit(&self) -> Option<&Position> {
        self.open.as_ref().map(|open| &open.commit.position)
    }

    pub(super) fn last_ddl_xid(&self) -> Option<u32> {
        self.last_ddl_xid
    }

    /// Whether all that it was to pass over unread is behind it. Then it must be given no more.
    pub(super) fn is_past_unreadable(&self) -> bool {
        let Some(last) = &self.unreadable_through else { return false };
        self.reached.position >= *last && self.open.is_none()
    }

    pub(super) fn reached(&self) -> &SourcePoint {
        &self.reached
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    pub(super) fn is_within_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// Whether it is between transactions, at a position that no event has reported yet.
    pub(super) fn has_new_position(&self) -> bool {
        self.open.is_none() && self.reached_has_moved
    }

    pub(super) fn is_behind(&self) -> bool {
        self.is_behind
    }

    pub(super) fn take_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The event that says how far it has read. It takes the watermarks that have arrived.
    pub(super) fn reached_event(&mut self, backlog: Backlog) -> Event {
        Event::Reached {
            point: self.reached.clone(),
            last_commit: self.last_commit.clone(),
            watermarks: std::mem::take(&mut self.watermarks),
            caught_up: backlog == Backlog::CaughtUp,
        }
    }

    /// Turns what has been decoded into events.
    pub(super) fn flush(&mut self, backlog: Backlog) {
        let mut transactions: Vec<_> = self.committed.drain(..).collect();
        let mut ends_open = false;
        if let Some(open) = &mut self.open
            && open.changes > 0
        {
            transactions.push(open.clone());
            open.changes = 0;
            ends_open = true;
        }
        if !transactions.is_empty() {
            let tables = self.tables.iter_mut().filter_map(TableBuffer::take_changes).collect();
            let changes = Changes { first_seq: 0, transactions, open: ends_open, tables };
            self.events.push_back(Event::Changes(changes));
        }
        self.buffered_changes = 0;
        self.buffered_bytes = 0;
        if backlog == Backlog::CaughtUp {
            self.is_behind = false;
        }
        if self.has_new_position() {
            self.reached_has_moved = false;
            let reached = self.reached_event(backlog);
            self.events.push_back(reached);
        }
    }

    /// Takes the content of one CopyData message.
    pub(super) fn decode(&mut self, message: &[u8]) -> Result<()> {
        self.on_message(StreamMessage::read(message)?)
    }

    /// As [`Self::decode`], while the proof is pending. A message that lies past the trail's end
    /// only concludes the proof, and is not taken. So a round can start exactly at that end.
    pub(super) fn decode_overlap(&mut self, message: &[u8]) -> Result<Taken> {
        let message = StreamMessage::read(message)?;
        let is_past_trail = match &message {
            StreamMessage::Keepalive { log_end, .. } => {
                self.open.is_none() && *log_end >= self.reached.position
            }
            StreamMessage::Begin { commit, .. } => commit.position > self.reached.position,
            _ => false,
        };
        if is_past_trail {
            self.conclude_proof();
            return Ok(Taken::No);
        }
        self.on_message(message).map(|()| Taken::Yes)
    }

    /// Takes one row of a round.
    pub(super) fn decode_output(&mut self, message: &[u8]) -> Result<()> {
        self.on_message(StreamMessage::read_output(FieldReader::new(message), None)?)
    }

    /// Notes that a round has brought every transaction through `end`.
    pub(super) fn end_round(&mut self, end: Position) -> Result<()> {
        if self.open.is_some() {
            return Err(malformed());
        }
        self.is_behind = true;
        self.on_keepalive(end, self.reached.time);
        Ok(())
    }

    /// Whether all that it has decoded is in events that were taken, and ends at this position.
    pub(super) fn has_given_all_through(&self, position: &Position) -> bool {
        self.reached.position == *position
            && matches!(self.proof, HistoryProof::Done)
            && self.open.is_none()
            && !self.reached_has_moved
            && self.events.is_empty()
    }

    fn on_message(&mut self, message: StreamMessage<'_>) -> Result<()> {
        match message {
            StreamMessage::Keepalive { log_end, sent_at } => self.on_keepalive(log_end, sent_at),
            StreamMessage::Begin { commit, xid, sent_at } => self.on_begin(commit, xid, sent_at)?,
            StreamMessage::Commit => self.on_commit()?,
            StreamMessage::Relation { object, relation } => {
                self.relations.insert(object, KnownRelation::new(relation));
            }
            StreamMessage::Content(kind, mut fields) => self.on_content(kind, &mut fields)?,
            StreamMessage::Ignored => {}
        }
        Ok(())
    }

    fn on_keepalive(&mut self, log_end: Position, sent_at: DateTime<Utc>) {
        if self.open.is_none() && log_end > self.reached.position {
            let time = if self.is_behind { self.reached.time } else { sent_at };
            self.reached = SourcePoint { position: log_end, time };
            self.reached_has_moved = true;
        }
    }

    fn on_begin(
        &mut self,
        commit: SourcePoint,
        xid: u32,
        sent_at: Option<DateTime<Utc>>,
    ) -> Result<()> {
        if matches!(self.proof, HistoryProof::Done) && commit.position <= self.reached.position {
            // The next connection starts at the trail's end.
            return Err(Error::transient(format!(
                "the server has sent the transaction at {} again",
                commit.position
            )));
        }
        self.is_behind = sent_at.is_none_or(|sent_at| sent_at - commit.time > BACKLOG_DELAY);
        self.open = Some(Transaction { changes: 0, commit, origin: None });
        self.xid = xid;
        self.open_has_content = false;
        Ok(())
    }

    fn on_commit(&mut self) -> Result<()> {
        let transaction = self.open.take().ok_or_else(malformed)?;
        if self.open_has_content {
            self.last_commit = Some(transaction.commit.clone());
        }
        if let HistoryProof::Pending(overlap) = &mut self.proof {
            if self.open_has_content {
                overlap.note_commit(transaction.commit.clone());
            }
            if transaction.commit.position == self.reached.position {
                self.conclude_proof();
            }
            return Ok(());
        }
        self.reached = transaction.commit.clone();
        self.reached_has_moved = true;
        if transaction.changes > 0 {
            self.committed.push(transaction);
        }
        Ok(())
    }

    /// Decides a pending proof, once the stream has reached the trail's end.
    fn conclude_proof(&mut self) {
        if let HistoryProof::Pending(overlap) = &self.proof {
            self.proof = overlap.difference().map_or(HistoryProof::Done, HistoryProof::Failed);
        }
    }

    fn on_content(&mut self, kind: ContentKind, fields: &mut FieldReader<'_>) -> Result<()> {
        self.open_has_content = true;
        if !matches!(self.proof, HistoryProof::Done) {
            return Ok(());
        }
        match kind {
            ContentKind::RowChange(op) => self.on_row_change(RowChange::read(op, fields)?),
            ContentKind::Truncate => self.on_truncate(pgoutput::read_truncated_leaves(fields)?),
            ContentKind::LogicalMessage => {
                if let Some(message) = pgoutput::read_own_message(fields)? {
                    self.on_own_message(message);
                }
                Ok(())
            }
        }
    }

    fn on_own_message(&mut self, message: OwnMessage) {
        let Some(open) = &mut self.open else { return };
        match message {
            OwnMessage::Watermark(id) => self.watermarks.push((id, open.commit.position.clone())),
            OwnMessage::Origin(origin) => open.origin = Some(origin),
        }
    }

    /// The index of the followed table that has its rows in this leaf, if the open transaction
    /// counts for it.
    fn table_index(&self, leaf: u32) -> Option<usize> {
        let index = *self.table_of_leaf.get(&leaf)?;
        let counts = *self.open_commit()? > self.tables[index].source_state.from;
        counts.then_some(index)
    }

    fn on_row_change(&mut self, change: RowChange<'_>) -> Result<()> {
        let index = self.table_index(change.leaf);
        let known = self.relations.get_mut(&change.leaf).ok_or_else(malformed)?;
        if known.relation.is_events {
            let Some(row) = change.inserted() else { return Ok(()) };
            return self.on_events_row(row);
        }
        let Some(index) = index else { return Ok(()) };
        if self.unreadable_through.is_some() {
            let reason = "the server could not send a transaction that changed it: \
                          some value there has no form in UTF-8, or is too large";
            return self.lose_table(index, reason.to_owned());
        }
        match self.tables[index].push(known, change, self.buffered_changes)? {
            Pushed::Added { bytes } => {
                self.buffered_bytes += bytes;
                self.count_change();
                Ok(())
            }
            Pushed::TableLost { reason } => self.lose_table(index, reason),
        }
    }

    fn count_change(&mut self) {
        self.buffered_changes += 1;
        if let Some(open) = &mut self.open {
            open.changes += 1;
        }
    }

    /// Adds one truncate for each followed table whose leaves are all among these.
    fn on_truncate(&mut self, mut leaves: Vec<u32>) -> Result<()> {
        while let Some(&leaf) = leaves.last() {
            let Some(index) = self.table_index(leaf) else {
                leaves.pop();
                continue;
            };
            let table = &mut self.tables[index];
            let own_leaves = &table.source_state.leaves;
            let count_before = leaves.len();
            leaves.retain(|leaf| !own_leaves.contains(leaf));
            let truncated_leaves = count_before - leaves.len();
            if truncated_leaves < own_leaves.len() {
                self.lose_table(index, "some of its partitions were truncated".to_owned())?;
            } else {
                table.push_truncate(self.buffered_changes);
                self.count_change();
            }
        }
        Ok(())
    }

    /// Takes a new row of `piste.events`. One that cannot be read counts as none, and the next round
    /// of table discovery finds what it changed.
    fn on_events_row(&mut self, row: &[Cell<'_>]) -> Result<()> {
        self.last_ddl_xid = Some(self.xid);
        if let [_id, Cell::Text(body)] = row
            && let Ok(ddl) = serde_json::from_str(body)
        {
            return self.on_ddl(&ddl);
        }
        tracing::warn!("an event in piste.events cannot be read; what it changed is reloaded");
        Ok(())
    }

    fn on_ddl(&mut self, ddl: &DdlEvent) -> Result<()> {
        let commit = self.open_commit().ok_or_else(malformed)?.clone();
        let mut changed = Vec::new();
        for (index, table) in self.tables.iter_mut().enumerate() {
            if commit <= table.source_state.from {
                continue;
            }
            match ddl.effect_on(&table.followed, &table.source_state)? {
                DdlEffect::None => {}
                DdlEffect::SchemaChanged(change_kind) => changed.push((index, change_kind)),
                DdlEffect::SourceStateChanged(new_state) => {
                    let source_state = new_state.to_json()?;
                    table.followed.source_state = source_state.clone();
                    table.source_state = new_state;
                    let table = table.followed.table.id;
                    self.events.push_back(Event::SourceStateChanged { table, source_state });
                }
            }
        }
        let noticed = ddl.noticed_events(|object| self.tables.iter().any(|t| t.object() == object));
        if !changed.is_empty() {
            self.change_schemas(changed, ddl.statement())?;
        }
        self.events.extend(noticed);
        Ok(())
    }

    /// Stops following a table, which then waits for a reload.
    fn lose_table(&mut self, index: usize, reason: String) -> Result<()> {
        self.change_schemas(vec![(index, SchemaChangeKind::NeedsReload(reason))], None)
    }

    /// Reports schema changes, after the row changes so far, and goes on with the new definitions.
    /// Each change comes with its table's index in `tables`.
    fn change_schemas(
        &mut self,
        changed: Vec<(usize, SchemaChangeKind)>,
        statement: Option<&str>,
    ) -> Result<()> {
        self.flush(Backlog::Remaining);
        // A table that ends leaves a hole, so that the other indices stay valid.
        let mut tables: Vec<_> = self.tables.drain(..).map(Some).collect();
        let mut changes = Vec::new();
        for (index, change_kind) in changed {
            let successor = match &change_kind {
                SchemaChangeKind::Altered { now, .. } => Some(TableBuffer::new(now)?),
                SchemaChangeKind::NeedsReload(_) | SchemaChangeKind::Dropped => None,
            };
            if let Some(earlier) = std::mem::replace(&mut tables[index], successor) {
                let table = earlier.followed.table.id;
                let statements = statement.map_or_else(Vec::new, |sql| vec![sql.to_owned()]);
                changes.push(SchemaChange { table, statements, change_kind });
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
