//! The checks, before any change is read, that a server can continue a trail.

use piste_connector::ReadPosition;
use piste_model::{Error, Position, Result};
use serde::{Deserialize, Serialize};

use super::parse_lsn;
use super::publication::{Publication, Version};
use super::slot::{HAS_FAILOVER_SLOTS, Slot};
use crate::client::Client;

/// What the trail keeps about the server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ServerNotes {
    /// As [`identity`] gives it. After pg_upgrade it is no longer the one that the trail began with.
    identity: String,
    /// The major version.
    version: u32,
    /// When the server was started.
    pub(super) started: String,
    pub(super) publication: Version,
    /// Where pg_upgrade has put the slot.
    upgraded_at: Option<Position>,
}

impl ServerNotes {
    pub(super) fn of(trail: &ReadPosition) -> Result<Option<Self>> {
        Option::deserialize(&trail.notes)
            .map_err(|_| Error::config("the trail was not captured from PostgreSQL"))
    }

    /// Why a slot that is confirmed through here cannot continue the trail.
    pub(super) fn slot_overrun(
        &self,
        confirmed: &Position,
        trail: &ReadPosition,
    ) -> Option<String> {
        let end = &trail.point.position;
        (confirmed > end && Some(confirmed) != self.upgraded_at.as_ref()).then(|| {
            format!("the slot has been confirmed through {confirmed}, and the trail ends at {end}")
        })
    }
}

/// Differs after a restore from a dump, and stays the same in a copy of the server's files.
pub(super) async fn identity(client: &mut Client) -> Result<String> {
    let sql = "SELECT system_identifier || '/' || (SELECT oid FROM pg_database WHERE datname = current_database()) FROM pg_control_system()";
    client.row(sql).await.map(|[identity]| identity)
}

/// Whether `piste.trails` shows that the trail has held a change after this position.
pub(super) async fn had_change_after(
    client: &mut Client,
    publication: &Publication,
    at: &Position,
) -> Result<bool> {
    let trail = publication.name.trim_start_matches("piste_");
    let sql = format!("SELECT last_change FROM piste.trails WHERE trail = '{trail}'");
    let Some([last]) = client.texts(&sql).await?.pop() else { return Ok(false) };
    Ok(parse_lsn(&last)? > *at)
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
    let trail = name.trim_start_matches("piste_");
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
    let doubt = "DDL has run since the lost trail's end, so the changes before it cannot be read";
    Ok(client.is_true(&has_ddl).await?.then(|| doubt.to_owned()))
}

/// The publication as it is now, or how it was edited so that changes may have gone unpublished.
pub(super) async fn check_publication(
    client: &mut Client,
    publication: &Publication,
    earlier: Option<&Version>,
) -> Result<Result<Version, String>> {
    let now = publication.version(client).await?;
    let edit = match &now {
        None => Some("was dropped"),
        Some(now) if !now.is_complete => Some("no longer publishes every change"),
        Some(now) => earlier.and_then(|earlier| now.edit_since(earlier)),
    };
    let edited = || format!("the publication {} {}", publication.name, edit.unwrap_or_default());
    Ok(now.filter(|_| edit.is_none()).ok_or_else(edited))
}

/// A server that may continue the trail. Only the stream can prove that it does.
pub(super) struct Candidate {
    pub(super) notes: ServerNotes,
    pub(super) slot: Slot,
    /// The end of its log.
    pub(super) end: Position,
}

/// The inner error says why changes were missed.
pub(super) async fn check(
    client: &mut Client,
    publication: &Publication,
    trail: &ReadPosition,
) -> Result<Result<Candidate, String>> {
    const RESTORED: &str = "the source database was restored or replaced";
    let name = &publication.name;
    let earlier = ServerNotes::of(trail)?;
    let identity = identity(client).await?;
    let slot = Slot::named(client, name).await?;
    let is_same = identity == *earlier.as_ref().map_or(&trail.identity, |notes| &notes.identity);
    let is_upgraded = match (&earlier, &slot) {
        (Some(earlier), Some(slot)) if !is_same => {
            is_upgrade(earlier, &identity, client.version, slot)
                && !had_change_after(client, publication, &trail.point.position).await?
        }
        _ => false,
    };
    if !is_same && !is_upgraded {
        return Ok(Err(RESTORED.to_owned()));
    }
    let Some(slot) = slot else {
        return Ok(Err(format!(
            "the replication slot {name} is gone, as after a failover or a restore"
        )));
    };
    let confirmed = match slot.position()? {
        Ok(confirmed) => confirmed,
        Err(cause) => return Ok(Err(cause)),
    };
    let sql = "SELECT pg_current_wal_flush_lsn(), pg_postmaster_start_time()";
    let [end, started] = client.row(sql).await?;
    let end = parse_lsn(&end)?;
    if end < trail.point.position {
        let position = &trail.point.position;
        return Ok(Err(format!(
            "{RESTORED}, or has failed over to a standby that was behind: its log ends at {end}, and the trail at {position}"
        )));
    }
    let known = earlier.as_ref().filter(|_| !is_upgraded);
    let version = check_publication(client, publication, known.map(|notes| &notes.publication));
    let publication = match version.await? {
        Ok(version) => version,
        Err(cause) => return Ok(Err(cause)),
    };
    let upgraded_at = match is_upgraded {
        true => Some(confirmed.clone()),
        false => earlier.and_then(|notes| notes.upgraded_at),
    };
    let notes =
        ServerNotes { identity, version: client.version, started, publication, upgraded_at };
    Ok(match notes.slot_overrun(&confirmed, trail) {
        Some(cause) => Err(cause),
        None => Ok(Candidate { notes, slot, end }),
    })
}

/// pg_upgrade keeps the ids of the database and its tables. From 17 on it also keeps a slot with
/// its failover flag, but only if every change in the slot has been confirmed.
fn is_upgrade(earlier: &ServerNotes, identity: &str, version: u32, slot: &Slot) -> bool {
    let database = |identity: &str| identity.split_once('/').map(|(_, id)| id.to_owned());
    earlier.version >= HAS_FAILOVER_SLOTS
        && version > earlier.version
        && database(identity) == database(&earlier.identity)
        && slot.failover
}
