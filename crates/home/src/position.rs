//! How far each apply has come, and the id by which its home is known in the targets.

use std::collections::BTreeMap;
use std::path::PathBuf;

use piste_model::{Checkpoint, CommitId, Result, Seq};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::connection::Connection;
use crate::files::{if_present, read_json, read_json_on, write_json, write_json_on};
use crate::layout::Home;
use crate::process::Process;

/// An apply's position as cleanup and status see it. The target's checkpoint is the authority.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalPosition {
    /// How far the apply has come. This may be ahead of the target's checkpoint, by records that
    /// needed no write.
    pub checkpoint: Checkpoint,
    /// The target's checkpoint that this one goes on from. If the target has another, this
    /// position does not count.
    #[serde(rename = "extends")]
    pub target_commit: CommitId,
}

/// The content of a capture's `removed-applies.json`.
#[derive(Default, Serialize, Deserialize)]
struct RemovedApplies {
    /// By [`Connection::database_identity`]: how much of the trail they have written there.
    applied_through: BTreeMap<String, Seq>,
}

/// The content of `home.json`.
#[derive(Serialize, Deserialize)]
struct HomeIdentity {
    id: Uuid,
}

impl Home {
    /// The home's unique id, which is drawn on first use.
    ///
    /// It tells this home's applies from others of the same id, in the transactions that they make.
    pub fn id(&self) -> Result<Uuid> {
        if let Some(id) = self.drawn_id()? {
            return Ok(id);
        }
        let _lock = self.lock_configuration()?;
        let id = self.drawn_id()?.unwrap_or_else(Uuid::new_v4);
        write_json(&self.identity_file(), &HomeIdentity { id })?;
        Ok(id)
    }

    fn identity_file(&self) -> PathBuf {
        self.state_root().join("home.json")
    }

    /// The same id, if it has been drawn.
    pub(crate) fn drawn_id(&self) -> Result<Option<Uuid>> {
        Ok(read_json(&self.identity_file())?.map(|HomeIdentity { id }| id))
    }

    fn position_file(&self, apply: u32) -> PathBuf {
        self.state_directory(Process::apply(apply)).join("position.json")
    }

    /// The apply's stored position. `None` if it has stored none.
    pub fn position(&self, apply: u32) -> Result<Option<LocalPosition>> {
        match self.elsewhere(Process::apply(apply)) {
            Some(record) => Ok(record.position.clone()),
            None => read_json_on(self.disk(), &self.position_file(apply)),
        }
    }

    /// The checkpoint of the apply's stored position, in whichever trail.
    pub fn checkpoint(&self, apply: u32) -> Result<Option<Checkpoint>> {
        Ok(self.position(apply)?.map(|position| position.checkpoint))
    }

    /// The checkpoint of the apply's stored position, unless that is in another trail.
    pub fn checkpoint_in(&self, apply: u32, trail: Uuid) -> Result<Option<Checkpoint>> {
        let checkpoint = self.checkpoint(apply)?.filter(|checkpoint| checkpoint.trail == trail);
        // The apply follows the store by itself, and may have read more of it than this view.
        if let Some((shared, checkpoint)) = self.shared.as_ref().zip(checkpoint.as_ref())
            && shared.trail().end()?.is_some_and(|end| end.seq < checkpoint.seq)
        {
            shared.refresh()?;
        }
        Ok(checkpoint)
    }

    fn removed_applies_file(&self, capture: u32) -> PathBuf {
        self.state_directory(Process::capture(capture)).join("removed-applies.json")
    }

    fn removed_applies(&self, capture: u32) -> Result<RemovedApplies> {
        Ok(read_json_on(self.disk(), &self.removed_applies_file(capture))?.unwrap_or_default())
    }

    /// Remembers how far an apply had come that is being removed, so that the next one for its
    /// target does not double rows.
    pub fn note_removed_apply(&self, capture: u32, target: &Connection, seq: Seq) -> Result<()> {
        let mut removed = self.removed_applies(capture)?;
        let earlier = removed.applied_through.entry(target.database_identity()).or_default();
        *earlier = seq.max(*earlier);
        write_json_on(self.disk(), &self.removed_applies_file(capture), &removed)
    }

    /// How much of the capture's trail removed applies have written to this target.
    pub fn applied_by_removed(&self, capture: u32, target: &Connection) -> Result<Seq> {
        let removed = self.removed_applies(capture)?;
        let database = target.database_identity();
        let in_store = self.shared.as_ref().map(|shared| shared.applied_by_removed(&database));
        Ok(removed.applied_through.get(&database).copied().max(in_store).unwrap_or(0))
    }

    pub fn forget_position(&self, apply: u32) -> Result<()> {
        let path = self.position_file(apply);
        if_present("remove", &path, self.disk().remove(&path)).map(drop)
    }

    pub fn save_position(&self, apply: u32, position: &LocalPosition) -> Result<()> {
        write_json_on(self.disk(), &self.position_file(apply), position)
    }
}
