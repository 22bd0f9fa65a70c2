//! The source and the trail's writer, and the steps that keep the two in line with each other.

use std::collections::BTreeMap;

use piste_connector::{Confirmed, Continuity, Source};
use piste_home::{CaptureConfig, Process, Request};
use piste_model::{Changes, Error, OpaqueJson, Position, Result, Seq, SourcePoint, TableId};
use piste_ops::{Phase, Worker};
use piste_trail::{CaptureState, Progress, Record, Tables, Writer};
use uuid::Uuid;

use crate::ddl_notes::describe_ddl;
use crate::define::followed_tables;
use crate::gap::{read_position, trail_end};
use crate::uploads::Uploads;

/// One connection to the source, and the trail that records what it says.
pub(crate) struct Recorder<'a, S> {
    pub(crate) worker: &'a Worker,
    pub(crate) config: &'a CaptureConfig,
    pub(crate) source: S,
    pub(crate) writer: Writer,
    /// How far the source has been read, if the trail does not say so yet.
    pending_point: Option<ReachedPoint>,
    /// The tables' new source states that are not in the trail yet.
    pending_source_states: BTreeMap<TableId, OpaqueJson>,
    /// Present if the trail has a store. The source may then forget only what that has.
    uploads: Option<&'a Uploads>,
    /// The next confirmation, which waits for the store.
    unconfirmed: Option<Confirmation>,
    /// The requests that are carried out, each with the record that the store must have first.
    unanswered: Vec<(Uuid, Seq)>,
}

/// What the source may be told once the trail is safe through `seq`.
struct Confirmation {
    seq: Seq,
    position: Position,
    last_needed: Option<Position>,
}

/// How far the source has been read.
struct ReachedPoint {
    point: SourcePoint,
    /// The last transaction up to there.
    last_commit: Option<SourcePoint>,
}

impl<'a, S: Source> Recorder<'a, S> {
    pub(crate) fn new(
        worker: &'a Worker,
        config: &'a CaptureConfig,
        source: S,
        writer: Writer,
        uploads: Option<&'a Uploads>,
    ) -> Self {
        Self {
            worker,
            config,
            source,
            writer,
            pending_point: None,
            pending_source_states: BTreeMap::new(),
            uploads,
            unconfirmed: None,
            unanswered: Vec::new(),
        }
    }

    /// The sum of the trail's records.
    pub(crate) fn state(&self) -> &CaptureState {
        self.writer.state()
    }

    /// The operator's requests to this capture that are still on disk.
    pub(crate) fn requests(&self) -> Result<Vec<Request>> {
        self.worker.home.requests(Process::capture(self.config.id))
    }

    /// Removes a request's file, which tells the operator that it has been carried out.
    pub(crate) fn discard_request(&self, request: Uuid) -> Result<()> {
        self.worker.home.discard_request(Process::capture(self.config.id), request)
    }

    /// The same once applies can read all that is in the trail now.
    pub(crate) async fn answer_request(&mut self, request: Uuid) -> Result<()> {
        self.unanswered.push((request, self.writer.sync()?.seq));
        // During an outage it is answered later.
        let _ = self.store_all().await;
        self.answer_stored_requests()
    }

    fn answer_stored_requests(&mut self) -> Result<()> {
        while let Some(&(request, seq)) = self.unanswered.first()
            && self.is_safe(seq)
        {
            self.discard_request(request)?;
            self.unanswered.remove(0);
        }
        Ok(())
    }

    /// Whether the trail through this durable record is in the store too, if there is one.
    fn is_safe(&self, seq: Seq) -> bool {
        self.uploads.is_none_or(|uploads| uploads.has(seq))
    }

    /// Waits until the store has the whole trail, if there is a store. It fails during an outage.
    pub(crate) async fn store_all(&mut self) -> Result<()> {
        let Some(uploads) = self.uploads else { return Ok(()) };
        self.sync()?;
        uploads.store_through(self.writer.sync()?.seq).await
    }

    /// Commits a new watermark in the source, and returns its id.
    pub(crate) async fn commit_watermark(&mut self) -> Result<Uuid> {
        let watermark = self.worker.home.machine().new_id();
        self.source.watermark(watermark).await?;
        Ok(watermark)
    }

    /// Has the source give the changes of the trail's tables, from the trail's end on.
    pub(crate) async fn follow_from_trail_end(&mut self) -> Result<Continuity> {
        let state = self.writer.state();
        self.source.follow(&read_position(state), &followed_tables(state)).await
    }

    /// Has the source stop logging the tables whose changes the trail no longer takes.
    pub(crate) async fn disable_unused_capture(&mut self) -> Result<()> {
        self.store_all().await?;
        self.source.keep_only(&followed_tables(self.writer.state())).await
    }

    /// As [`Self::disable_unused_capture`], but it may end later, and a refusal is only a warning: what the source goes
    /// on logging is of no use any more, and does the trail no harm.
    pub(crate) async fn try_disable_unused_capture(&mut self) -> Result<()> {
        if S::KEEP_ONLY_DISCARDS_CHANGES {
            self.store_all().await?;
        }
        match self.source.start_to_keep_only(&followed_tables(self.writer.state())).await {
            Err(error) if !error.is_transient() => {
                tracing::warn!("{error}");
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Writes changes to the trail, durably. They carry their own position.
    pub(crate) fn write_changes(&mut self, changes: Changes) -> Result<()> {
        self.writer.append(Record::Changes(changes))?;
        self.sync()
    }

    /// Keeps how far the source has been read for the next [`Self::record_progress`].
    pub(crate) fn note_point(&mut self, point: SourcePoint, last_commit: Option<SourcePoint>) {
        self.pending_point = Some(ReachedPoint { point, last_commit });
    }

    /// Drops the noted point, because later changes have been read.
    pub(crate) fn forget_point(&mut self) {
        self.pending_point = None;
    }

    /// Keeps a table's new source state for the next [`Self::record_progress`].
    pub(crate) fn note_source_state(&mut self, table: TableId, source_state: OpaqueJson) {
        self.pending_source_states.insert(table, source_state);
    }

    /// Drops a table's noted source state, because a new definition brings its own.
    pub(crate) fn forget_source_state(&mut self, table: TableId) {
        self.pending_source_states.remove(&table);
    }

    pub(crate) fn has_pending_source_states(&self) -> bool {
        !self.pending_source_states.is_empty()
    }

    /// Writes what has been noted, and the source's notes on its server, to the trail.
    ///
    /// The position of an idle source moves on too, or the source's cleanup would overtake it.
    pub(crate) fn record_progress(&mut self) -> Result<()> {
        let state = self.writer.state();
        let reached = self.pending_point.take();
        let source_states = std::mem::take(&mut self.pending_source_states);
        let server_state = self.source.server_state();
        let has_new_server_state = !server_state.is_null() && server_state != state.server_state;
        if reached.is_some() || !source_states.is_empty() || has_new_server_state {
            let reached = reached.unwrap_or_else(|| ReachedPoint {
                point: trail_end(state),
                last_commit: state.last_commit.clone(),
            });
            self.writer.append(Record::Progress(Progress {
                point: reached.point,
                last_commit: reached.last_commit,
                server_state: has_new_server_state.then_some(server_state),
                source_states,
                gap: None,
            }))?;
        }
        self.sync()
    }

    /// Tells the source how far the trail is safe, so that it may forget its log up to there.
    pub(crate) async fn confirm(&mut self) -> Result<Confirmed> {
        self.answer_stored_requests()?;
        let seq = self.writer.sync()?.seq;
        let state = self.writer.state();
        let now = Confirmation {
            seq,
            position: trail_end(state).position,
            last_needed: state.last_needed_position().cloned(),
        };
        let due = if self.is_safe(seq) {
            self.unconfirmed = None;
            Some(now)
        } else {
            self.source.acknowledge(&now.position)?;
            let has_to_wait = self.unconfirmed.as_ref().is_some_and(|next| !self.is_safe(next.seq));
            if has_to_wait { None } else { self.unconfirmed.replace(now) }
        };
        let Some(due) = due else { return Ok(Confirmed::All) };
        self.source.confirm(&due.position, due.last_needed.as_ref()).await
    }

    /// Writes a change of the trail's tables, unless it is empty, and discards the requests that
    /// the trail shows were carried out. That may have been just before a crash.
    pub(crate) fn write_tables(&mut self, record: Tables) -> Result<()> {
        if record != Tables::default() {
            self.count_ddl(&record);
            self.writer.append(Record::Tables(record))?;
            self.sync()?;
        }
        for &request in &self.state().requests {
            self.discard_request(request)?;
        }
        Ok(())
    }

    /// Writes a change of the trail's tables as part of the source transaction that is being read.
    pub(crate) fn write_tables_in_transaction(&mut self, record: Tables) -> Result<()> {
        self.count_ddl(&record);
        self.writer.append_within(record)?;
        Ok(())
    }

    /// Adds the record's DDL to the statistics. The record must not be in the trail yet.
    fn count_ddl(&self, record: &Tables) {
        let earlier = |id| self.state().tables.get(&id).map(|table| &table.definition.table);
        self.worker.reporter.record(|activity| {
            for table in record.changed(earlier) {
                activity.of(table).ddl += 1;
            }
        });
        for (table, change) in describe_ddl(record, self.state()) {
            self.worker.reporter.note_schema_change(table, change);
        }
    }

    /// Makes what has been appended durable, and visible to the applies.
    pub(crate) fn sync(&mut self) -> Result<()> {
        let Some(uploads) = self.uploads else { return Ok(self.writer.sync().map(drop)?) };
        let segment_to_close = uploads.stored.borrow().segment_to_close;
        if let Some(segment) = segment_to_close {
            self.writer.close_segment(segment)?;
        }
        uploads.note_written(self.writer.sync()?, self.writer.last_needed_seq());
        Ok(())
    }

    /// Reports that the capture cannot go on until an operator fixes this.
    /// With `--once` it fails instead, since the wait might never end.
    pub(crate) fn stall(&self, cause: Error) -> Result<()> {
        if self.worker.once {
            return Err(cause);
        }
        let is_new = self.worker.reporter.set_phase(Phase::Stalled, Some(cause.to_string()));
        if is_new {
            tracing::error!("{cause}");
        }
        Ok(())
    }
}
