use std::path::PathBuf;

use piste_model::{Checkpoint, CommitId, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::files::{if_present, read_json_on, write_json_on};
use crate::{Home, Process, read_json, write_json};

/// An apply's position as cleanup and status see it. The target's checkpoint is the authority.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalPosition {
    /// May run ahead of the target's, over records that needed no write.
    pub checkpoint: Checkpoint,
    /// The target's checkpoint that this one goes on from. With any other, it is void.
    pub extends: CommitId,
}

#[derive(Serialize, Deserialize)]
struct Identity {
    id: Uuid,
}

impl Home {
    /// Tells this home's applies from others of the same id, in the transactions that they make.
    pub fn id(&self) -> Result<Uuid> {
        let (_lock, path) = (self.lock_configuration()?, self.state_root().join("home.json"));
        if let Some(Identity { id }) = read_json(&path)? {
            return Ok(id);
        }
        let id = Uuid::new_v4();
        write_json(&path, &Identity { id }).map(|()| id)
    }

    fn position_file(&self, apply: u32) -> PathBuf {
        self.state_directory(Process::apply(apply)).join("position.json")
    }

    pub fn position(&self, apply: u32) -> Result<Option<LocalPosition>> {
        read_json_on(self.disk(), &self.position_file(apply))
    }

    pub fn forget_position(&self, apply: u32) -> Result<()> {
        let path = self.position_file(apply);
        if_present("remove", &path, self.disk().remove(&path)).map(drop)
    }

    pub fn save_position(&self, apply: u32, position: &LocalPosition) -> Result<()> {
        write_json_on(self.disk(), &self.position_file(apply), position)
    }
}
