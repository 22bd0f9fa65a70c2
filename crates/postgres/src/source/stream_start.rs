//! Starts the stream where the slot is, and proves that the server continues the trail.

use std::time::Duration;

use piste_connector::{Continuity, FollowedTable, ReadPosition, reload_command};
use piste_model::{Error, ErrorClass, ErrorScope, Position, Result};
use tokio::time::Instant;

use super::decoder::{Decoder, HistoryProof};
use super::feed::Feed;
use super::history::{self, CheckedServer, ServerState};
use super::overlap::Overlap;
use super::server::PostgresServer;
use super::shared::SharedContext;
use super::slot::Slot;
use super::source_state::SourceState;
use super::stream::ReplicationStream;
use super::{monitor, standbys};
use crate::client::sqlstate::{
    DATA_EXCEPTION, INTERNAL_ERROR, PROGRAM_LIMIT_EXCEEDED, UNDEFINED_OBJECT,
};
use crate::client::{Client, Purpose};
use crate::versions::HAS_FAILOVER_SLOTS;

/// While the proof takes its time, the standbys are looked at this often.
const STANDBY_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The parts of a source that starting a stream needs.
pub(super) struct StreamStarter<'a> {
    pub(super) client: &'a mut Client,
    pub(super) shared: &'a SharedContext,
    pub(super) server: &'a PostgresServer,
}

impl StreamStarter<'_> {
    /// Returns a stream that has read up to the trail's end, and the notes on its server.
    /// It fails with a gap if the server does not continue the trail.
    pub(super) async fn start(
        mut self,
        trail: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<(ReplicationStream, ServerState)> {
        // The application comes first, even where the capture cannot go on.
        monitor::check_server(self.shared, self.client).await?;
        let checked = history::check(self.client, &self.shared.publication, trail).await?;
        let checked = checked.map_err(|cause| self.shared.gap(cause))?;
        let mut stream = self.open(&checked, trail).await?;
        stream.decoder.follow(tables)?;
        self.prove_history(&mut stream).await?;
        Ok((stream, checked.server_state))
    }

    async fn open(
        &mut self,
        checked: &CheckedServer,
        trail: &ReadPosition,
    ) -> Result<ReplicationStream> {
        let name = &self.shared.publication.name;
        let mut sender = connect_sender(self.shared).await?;
        if sender.version >= HAS_FAILOVER_SLOTS && !checked.slot.failover {
            sender.run(&format!("ALTER_REPLICATION_SLOT {name} (FAILOVER true)")).await?;
            monitor::check_server(self.shared, self.client).await?;
        }
        let unreadable_commit = self.server.unreadable_commit();
        begin_replication(&mut sender, self.shared, self.server).await?;

        // Only now can no earlier sender move the slot any more.
        let Some(slot) = Slot::named(self.client, name).await? else {
            return Err(self.shared.gap(format!("the replication slot {name} is gone")));
        };
        let confirmed = slot.confirmed_position()?.map_err(|cause| self.shared.gap(cause))?;
        checked
            .server_state
            .check_slot(&confirmed, trail)
            .map_err(|cause| self.shared.gap(cause))?;
        let proof = if confirmed < trail.point.position {
            HistoryProof::Pending(Overlap::new(confirmed, trail))
        } else {
            HistoryProof::Done
        };
        let decoder =
            Decoder::new(trail.point.clone(), trail.last_commit.clone(), proof, unreadable_commit);
        Ok(ReplicationStream::new(Feed::of_stream(sender), decoder, checked.log_end.clone()))
    }

    /// Reads the part of the stream that the trail has already, and fails if the two differ.
    async fn prove_history(&mut self, stream: &mut ReplicationStream) -> Result<()> {
        loop {
            if let Err(error) = stream.read_overlap(Instant::now() + STANDBY_CHECK_INTERVAL).await {
                let commit = stream.decoder.open_commit();
                return Err(classify_stream_failure(error, commit, self.shared, self.server));
            }
            match stream.decoder.proof() {
                HistoryProof::Done => return Ok(()),
                HistoryProof::Failed(difference) => {
                    return Err(self.shared.gap(format!(
                        "the source database was restored or replaced, \
                         or has failed over to a standby that was behind: {difference}"
                    )));
                }
                HistoryProof::Pending(_) => {
                    if let Some(held_back) = standbys::holding_back(self.client).await? {
                        return Err(held_back);
                    }
                }
            }
        }
    }
}

/// Opens a replication connection.
pub(super) async fn connect_sender(shared: &SharedContext) -> Result<Client> {
    let mut sender = Client::connect(&shared.host, "piste", Purpose::Replication).await?;
    // piste answers a few times a second, which a role's own timeout may not allow for.
    let raise_timeout = "SELECT set_config(name, '2s', false) FROM pg_settings \
                         WHERE name = 'wal_sender_timeout' AND setting::int BETWEEN 1 AND 2000";
    sender.run(raise_timeout).await?;
    Ok(sender)
}

/// Has the server stream from where the slot is.
pub(super) async fn begin_replication(
    sender: &mut Client,
    shared: &SharedContext,
    server: &PostgresServer,
) -> Result<()> {
    let name = &shared.publication.name;
    let mut options = format!("proto_version '1', publication_names '{name}', messages 'true'");
    if server.unreadable_commit().is_some() {
        // Then the server converts nothing, and so cannot fail at it.
        sender.run("SET client_encoding = SQL_ASCII").await?;
        options += ", binary 'true'";
    }
    let command = format!("START_REPLICATION SLOT {name} LOGICAL 0/0 ({options})");
    let started = sender.begin_copy(&command).await;
    started.map_err(|error| classify_stream_failure(error, None, shared, server))
}

/// What the server may have lost beyond the trail's end, if it has restarted since the trail's notes.
pub(super) fn continuity(
    trail: &ReadPosition,
    now: &ServerState,
    tables: &[FollowedTable],
) -> Result<Continuity> {
    let restarted = ServerState::of(trail)?.is_some_and(|was| was.started != now.started);
    let mut tables_to_reload = Vec::new();
    if restarted {
        for followed in tables {
            if SourceState::of(followed)?.from > trail.point.position {
                tables_to_reload.push(followed.table.id);
            }
        }
    }
    Ok(Continuity { restarted, tables_to_reload })
}

/// Gives a failure of the stream its class and advice. `commit` is that of the transaction that was
/// being read. If a value in it is at fault, the next stream is told to pass over it.
pub(super) fn classify_stream_failure(
    error: Error,
    commit: Option<&Position>,
    shared: &SharedContext,
    server: &PostgresServer,
) -> Error {
    if error.is_transient() || matches!(error.class, ErrorClass::Config | ErrorClass::Internal) {
        return error;
    }
    // A publication is looked up as it was at each change, so creating it again does not help.
    if error.has_code(UNDEFINED_OBJECT) {
        return shared.gap(error);
    }
    let error = error.with_class(ErrorClass::Transient).within(ErrorScope::Log);
    let value_codes = [DATA_EXCEPTION, PROGRAM_LIMIT_EXCEEDED, INTERNAL_ERROR];
    let is_about_a_value = value_codes.iter().any(|code| error.has_code(code));
    if let Some(commit) = commit
        && is_about_a_value
        && server.unreadable_commit().is_none()
    {
        server.set_unreadable_commit(Some(commit.clone()));
        return error.advice(format!(
            "The tables that the transaction at {commit} has changed will be reloaded"
        ));
    }
    let reload = reload_command(shared.config.id, None);
    error.advice(format!("If that does not pass, run {reload}"))
}
