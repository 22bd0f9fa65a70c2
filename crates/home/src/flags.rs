//! What an operator has decided about a process, until someone decides otherwise.

use std::path::PathBuf;

use piste_machine::RealMachine;
use piste_model::Result;

use crate::files::{if_present, replace};
use crate::layout::Home;
use crate::process::Process;

/// A decision about a process, kept as an empty file in its state folder.
#[derive(Clone, Copy)]
pub enum Flag {
    /// It is to stop, and no supervisor is to start it.
    Stopped,
    /// Its target has been handed to the application.
    Promoted,
}

impl Home {
    fn flag_file(&self, process: Process, flag: Flag) -> PathBuf {
        self.state_directory(process).join(match flag {
            Flag::Stopped => "stopped",
            Flag::Promoted => "promoted",
        })
    }

    pub fn has_flag(&self, process: Process, flag: Flag) -> bool {
        let is_promoted_elsewhere = matches!(flag, Flag::Promoted)
            && self.elsewhere(process).is_some_and(|record| record.promoted);
        is_promoted_elsewhere || self.flag_file(process, flag).exists()
    }

    pub fn set_flag(&self, process: Process, flag: Flag) -> Result<()> {
        replace(&RealMachine, &self.flag_file(process, flag), b"")
    }

    pub fn clear_flag(&self, process: Process, flag: Flag) -> Result<()> {
        let path = self.flag_file(process, flag);
        if_present("remove", &path, std::fs::remove_file(&path)).map(drop)
    }
}
