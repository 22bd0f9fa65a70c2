//! The checks, before any change is read, that a server can continue a trail.

use piste_connector::ReadPosition;
use piste_model::{Error, ErrorScope, Position, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::lsn;
use super::publication::{Publication, PublicationVersion};
use super::slot::{OrGap, Slot};
use crate::client::Client;
use crate::versions::HAS_FAILOVER_SLOTS;

const RESTORED: &str = "the source database was restored or replaced";

/// What the trail keeps about the server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ServerState {
    /// As [`identity`] gives it. After pg_upgrade it is no longer the one that the trail began with.
    identity: String,
    /// The major version.
    version: u32,
    /// When the server was started.
    pub(super) started: String,
    pub(super) publication: PublicationVersion,
    /// Where pg_upgrade has put the slot.
    upgraded_at: Option<Position>,
}

impl ServerState {
    /// The notes in the trail, if it has any yet.
    pub(super) fn of(trail: &ReadPosition) -> Result<Option<Self>> {
        Option::deserialize(&trail.server_state)
            .map_err(|_| Error::config("the trail was not captured from PostgreSQL"))
    }

    /// Checks that a slot that is confirmed through here has not passed the trail's end.
    pub(super) fn check_slot(&self, confirmed: &Position, trail: &ReadPosition) -> OrGap<()> {
        let end = &trail.point.position;
        let was_moved_by_upgrade = Some(confirmed) == self.upgraded_at.as_ref();
        if confirmed > end && !was_moved_by_upgrade {
            return Err(format!(
                "the slot has been confirmed through {confirmed}, and the trail ends at {end}"
            ));
        }
        Ok(())
    }

    /// Whether the server now is the noted one after pg_upgrade.
    ///
    /// pg_upgrade keeps the ids of the database and its tables. From 17 on it also keeps a slot
    /// with its failover flag, but only if every change in the slot has been confirmed.
    fn is_upgraded_to(&self, identity: &str, version: u32, slot: &Slot) -> bool {
        self.version >= HAS_FAILOVER_SLOTS
            && version > self.version
            && database_id(identity) == database_id(&self.identity)
            && slot.failover
    }
}

/// The ids of the server and the database, as `server/database`. That differs after a restore from
/// a dump, and stays the same in a copy of the server's files.
pub(super) async fn identity(client: &mut Client) -> Result<String> {
    let sql = "SELECT system_identifier || '/' || \
               (SELECT oid FROM pg_database WHERE datname = current_database()) \
               FROM pg_control_system()";
    let [identity] = client.row(sql).await?;
    Ok(identity)
}

fn database_id(identity: &str) -> Option<&str> {
    identity.split_once('/').map(|(_server, database)| database)
}

/// Writes the position of the trail's last change to `piste.trails`, where it outlasts the trail.
pub(super) async fn note_last_change(
    client: &mut Client,
    trail: Uuid,
    last_change: &Position,
) -> Result<()> {
    let lsn = lsn::to_text(last_change)?;
    let sql = format!(
        "INSERT INTO piste.trails VALUES ('{trail}', '{lsn}') ON CONFLICT (trail) \
         DO UPDATE SET last_change = excluded.last_change \
         WHERE trails.last_change < excluded.last_change"
    );
    client.run(&sql).await.map_err(with_grant_advice)
}

/// Deletes the trail's row of `piste.trails`.
pub(super) async fn forget_last_change(client: &mut Client, trail: Uuid) -> Result<()> {
    let sql = format!("DELETE FROM piste.trails WHERE trail = '{trail}'");
    client.run(&sql).await.map_err(with_grant_advice)
}

/// Says what to do if the login may not use `piste.trails`.
fn with_grant_advice(error: Error) -> Error {
    if error.scope != ErrorScope::Privilege {
        return error;
    }
    error.advice("Run `piste validate` for the grants that the capture's login needs")
}

/// Whether `piste.trails` shows that the trail has held a change after this position.
pub(super) async fn had_change_after(
    client: &mut Client,
    publication: &Publication,
    at: &Position,
) -> Result<bool> {
    let trail = publication.trail_id();
    let sql = format!("SELECT last_change FROM piste.trails WHERE trail = '{trail}'");
    let Some([last_change]) = client.texts(&sql).await.map_err(with_grant_advice)?.pop() else {
        return Ok(false);
    };
    Ok(lsn::parse(&last_change)? > *at)
}

/// Why the changes in the slot cannot be used without the trail, which held the definitions of the
/// tables and the version of the publication as they were at the slot's position.
pub(super) async fn doubt_without_trail(
    client: &mut Client,
    publication: &Publication,
) -> Result<Option<String>> {
    if let Err(edit) = check_publication(client, publication, None).await? {
        return Ok(Some(edit));
    }
    let name = &publication.name;
    let trail = publication.trail_id();
    // A capture writes its row of piste.trails only while it takes the publication to be unedited.
    let was_edited = format!(
        "SELECT EXISTS (SELECT FROM pg_publication p, piste.trails t
         WHERE p.pubname = '{name}' AND t.trail = '{trail}' AND (age(p.xmin) < age(t.xmin)
           OR EXISTS (SELECT FROM pg_publication_rel r WHERE r.prpubid = p.oid AND r.prrelid IS DISTINCT FROM to_regclass('piste.events') AND age(r.xmin) < age(t.xmin))))"
    );
    if client.is_true(&was_edited).await? {
        return Ok(Some(format!("the publication {name} was edited")));
    }
    // In pgoutput an insert is the letter I, and then its table's object id.
    let has_ddl = format!(
        "SELECT EXISTS (SELECT FROM pg_logical_slot_peek_binary_changes('{name}', NULL, NULL, 'proto_version', '1', 'publication_names', '{name}')
         WHERE substring(data FOR 5) = 'I'::bytea || oidsend(to_regclass('piste.events')))"
    );
    if client.is_true(&has_ddl).await? {
        let doubt =
            "DDL has run since the lost trail's end, so the changes before it cannot be read";
        return Ok(Some(doubt.to_owned()));
    }
    Ok(None)
}

/// The publication as it is now, or how it was edited so that changes may have gone unpublished.
pub(super) async fn check_publication(
    client: &mut Client,
    publication: &Publication,
    earlier: Option<&PublicationVersion>,
) -> Result<OrGap<PublicationVersion>> {
    let edit = match publication.version(client).await? {
        None => "was dropped",
        Some(now) if !now.is_complete => "no longer publishes every change",
        Some(now) => match earlier.and_then(|earlier| now.edit_since(earlier)) {
            Some(edit) => edit,
            None => return Ok(Ok(now)),
        },
    };
    Ok(Err(format!("the publication {} {edit}", publication.name)))
}

/// A server that has passed [`check`]. Only the stream can prove that it continues the trail.
pub(crate) struct CheckedServer {
    pub(super) server_state: ServerState,
    pub(super) slot: Slot,
    pub(super) log_end: Position,
}

/// Checks the server's identity, the slot, the end of the log and the publication against the trail.
pub(crate) async fn check(
    client: &mut Client,
    publication: &Publication,
    trail: &ReadPosition,
) -> Result<OrGap<CheckedServer>> {
    let name = &publication.name;
    let trail_end = &trail.point.position;
    let earlier = ServerState::of(trail)?;
    let identity = identity(client).await?;
    let slot = Slot::named(client, name).await?;

    let expected_identity =
        earlier.as_ref().map_or(&trail.identity, |server_state| &server_state.identity);
    let has_new_identity = identity != *expected_identity;
    // Only an upgrade that has lost no change excuses a new identity.
    let is_upgraded = match (&earlier, &slot) {
        (Some(earlier), Some(slot)) if has_new_identity => {
            earlier.is_upgraded_to(&identity, client.version, slot)
                && !had_change_after(client, publication, trail_end).await?
        }
        _ => false,
    };
    if has_new_identity && !is_upgraded {
        return Ok(Err(RESTORED.to_owned()));
    }

    let Some(slot) = slot else {
        return Ok(Err(format!(
            "the replication slot {name} is gone, as after a failover or a restore"
        )));
    };
    let confirmed = match slot.confirmed_position()? {
        Ok(confirmed) => confirmed,
        Err(cause) => return Ok(Err(cause)),
    };

    let sql = "SELECT pg_current_wal_flush_lsn(), pg_postmaster_start_time()";
    let [log_end, started] = client.row(sql).await?;
    let log_end = lsn::parse(&log_end)?;
    if log_end < *trail_end {
        return Ok(Err(format!(
            "{RESTORED}, or has failed over to a standby that was behind: \
             its log ends at {log_end}, and the trail at {trail_end}"
        )));
    }

    // An upgrade writes the publication anew.
    let comparable = if is_upgraded { None } else { earlier.as_ref() };
    let earlier_publication = comparable.map(|server_state| &server_state.publication);
    let publication = match check_publication(client, publication, earlier_publication).await? {
        Ok(version) => version,
        Err(cause) => return Ok(Err(cause)),
    };

    let upgraded_at = if is_upgraded {
        Some(confirmed.clone())
    } else {
        earlier.and_then(|server_state| server_state.upgraded_at)
    };
    let server_state =
        ServerState { identity, version: client.version, started, publication, upgraded_at };
    if let Err(cause) = server_state.check_slot(&confirmed, trail) {
        return Ok(Err(cause));
    }
    Ok(Ok(CheckedServer { server_state, slot, log_end }))
}
