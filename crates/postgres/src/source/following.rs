//! Starts the stream where the slot is, and proves that the server continues the trail.

use std::time::Duration;

use piste_connector::{Continuity, FollowedTable, ReadPosition, reload_command};
use piste_model::{Error, ErrorClass, ErrorScope, Position, Result};
use tokio::time::Instant;
use uuid::Uuid;

use super::decoder::{Decoder, Proof};
use super::history::{self, Candidate, ServerNotes};
use super::overlap::Overlap;
use super::slot::{self, HAS_FAILOVER_SLOTS, Slot};
use super::source_state::SourceState;
use super::stream::Stream;
use super::{PostgresSource, commit_watermark, lsn_text, monitor};
use crate::client::{Client, Purpose};
use crate::standbys;

/// While the proof takes its time, the standbys are looked at this often.
const PROOF_INTERVAL: Duration = Duration::from_secs(2);

impl PostgresSource {
    pub(super) async fn start_stream(
        &mut self,
        trail: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<Continuity> {
        let shared = self.shared.clone();
        // The application comes first, even where the capture cannot go on.
        monitor::look(&shared, &mut self.client).await?;
        let checked = history::check(&mut self.client, &shared.publication, trail).await?;
        let candidate = checked.map_err(|cause| shared.gap(cause))?;
        let mut stream = self.open_stream(&candidate, trail).await?;
        stream.decoder.follow(tables)?;
        self.prove(&mut stream).await?;
        self.stream = Some(stream);
        if trail.last_commit.is_none() {
            // It gives the next proof a transaction to look for.
            commit_watermark(&mut self.client, Uuid::new_v4()).await?;
        }

        let restarted =
            ServerNotes::of(trail)?.is_some_and(|was| was.started != candidate.notes.started);
        let mut unproved = Vec::new();
        for tracked in tables.iter().filter(|_| restarted) {
            if SourceState::of(tracked)?.from > trail.point.position {
                unproved.push(tracked.table.id);
            }
        }
        shared.with(|state| state.notes = Some(candidate.notes));
        if self.monitor.is_empty() {
            self.monitor.spawn(monitor::run(shared));
        }
        Ok(Continuity { restarted, unproved })
    }

    async fn open_stream(&mut self, candidate: &Candidate, trail: &ReadPosition) -> Result<Stream> {
        let name = &self.shared.publication.name;
        let mut sender = Client::connect(&self.shared.host, "piste", Purpose::Replication).await?;
        // piste answers a few times a second, which a role's own timeout may not allow for.
        sender
            .run("SELECT set_config(name, '2s', false) FROM pg_settings WHERE name = 'wal_sender_timeout' AND setting::int BETWEEN 1 AND 2000")
            .await?;
        if sender.version >= HAS_FAILOVER_SLOTS && !candidate.slot.failover {
            sender.run(&format!("ALTER_REPLICATION_SLOT {name} (FAILOVER true)")).await?;
            monitor::look(&self.shared, &mut self.client).await?;
        }
        let unreadable = self.server.unreadable();
        let mut options = format!("proto_version '1', publication_names '{name}', messages 'true'");
        if unreadable.is_some() {
            // Then the server converts nothing, and so cannot fail at it.
            sender.run("SET client_encoding = SQL_ASCII").await?;
            options += ", binary 'true'";
        }
        let started = sender
            .begin_copy(&format!("START_REPLICATION SLOT {name} LOGICAL 0/0 ({options})"))
            .await;
        started.map_err(|error| self.explain(error, None))?;
        // Only now can no earlier sender move the slot any more.
        let gone = || format!("the replication slot {name} is gone");
        let slot = Slot::named(&mut self.client, name).await?;
        let confirmed = slot.map_or_else(|| Ok(Err(gone())), |slot| slot.position())?;
        let confirmed = confirmed.map_err(|cause| self.shared.gap(cause))?;
        if let Some(cause) = candidate.notes.slot_overrun(&confirmed, trail) {
            return Err(self.shared.gap(cause));
        }
        let proof = match confirmed < trail.point.position {
            true => Proof::Pending(Overlap::new(confirmed, trail)),
            false => Proof::Done,
        };
        let decoder =
            Decoder::new(trail.point.clone(), trail.last_commit.clone(), proof, unreadable);
        Ok(Stream::new(sender, decoder, candidate.end.clone()))
    }

    async fn prove(&mut self, stream: &mut Stream) -> Result<()> {
        loop {
            let read = stream.prove(Instant::now() + PROOF_INTERVAL).await;
            read.map_err(|error| self.explain(error, stream.decoder.open_commit()))?;
            match &stream.decoder.proof {
                Proof::Done => return Ok(()),
                Proof::Failed(difference) => {
                    return Err(self.shared.gap(format!(
                        "the source database was restored or replaced, or has failed over to a standby that was behind: {difference}"
                    )));
                }
                Proof::Pending(_) => {
                    standbys::holding_back(&mut self.client).await?.map_or(Ok(()), Err)?
                }
            }
        }
    }

    /// Classes a failure of the stream, and adds its way out. `commit` is that of the transaction
    /// that was being read.
    pub(super) fn explain(&self, error: Error, commit: Option<&Position>) -> Error {
        if error.is_transient() || error.class == ErrorClass::Config {
            return error;
        }
        // A publication is looked up as it was at each change, so creating it again does not help.
        if error.has_code("42704") {
            return self.shared.gap(error);
        }
        let error = error.with_class(ErrorClass::Transient).within(ErrorScope::Log);
        let is_about_a_value = ["22", "54", "XX000"].iter().any(|code| error.has_code(code));
        match commit.filter(|_| is_about_a_value && self.server.unreadable().is_none()) {
            Some(commit) => {
                self.server.set_unreadable(Some(commit.clone()));
                error.advice(format!(
                    "The tables that the transaction at {commit} has changed will be reloaded"
                ))
            }
            None => error.advice(format!(
                "If that does not pass, run {}",
                reload_command(self.shared.config.id, None)
            )),
        }
    }

    /// Once the trail has passed a transaction that could not be read, moves the slot past it too,
    /// and ends this connection, which reads no values.
    pub(super) async fn leave_unreadable(&mut self, confirmed: &Position) -> Result<()> {
        let is_past =
            self.stream.as_ref().is_some_and(|stream| stream.decoder.is_past_unreadable());
        if !is_past || self.server.unreadable().is_none_or(|commit| commit > *confirmed) {
            return Ok(());
        }
        self.stream = None;
        let name = &self.shared.publication.name;
        slot::release(&mut self.client, name).await?;
        let lsn = lsn_text(confirmed)?;
        self.client.run(&format!("SELECT pg_replication_slot_advance('{name}', '{lsn}')")).await?;
        self.server.set_unreadable(None);
        Err(Error::transient("the capture has passed the transaction that could not be read"))
    }
}
