//! The event trigger that piste installs in a source, and its version. It writes each DDL statement
//! on a captured table to `piste.events`, which puts the statement into the change stream.

use piste_model::{Error, Result};

use crate::catalog::queries;
use crate::client::Client;

/// The version that this release installs. Version 1 has no comment on its trigger.
const VERSION: u32 = 2;
/// A regular expression for the names of piste's publications and slots.
pub(crate) const OWN_NAME: &str = "^piste_[0-9a-f]{32}$";

/// One transaction that installs the trigger, or upgrades it under running captures.
pub(crate) fn install_script() -> String {
    include_str!("trigger.sql")
        .trim_end()
        .replace("{description}", &queries::description("c.oid = ANY (named)"))
        .replace("{blocks_writes}", &queries::blocks_writes())
        .replace("{own_name}", OWN_NAME)
        .replace("{version}", &VERSION.to_string())
}

/// What a database has of the event trigger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TriggerState {
    Missing,
    /// An earlier version.
    Old,
    Disabled,
    Current,
}

impl TriggerState {
    /// Looks the trigger up. Fails if a later release has installed it.
    pub(crate) async fn of(client: &mut Client) -> Result<Self> {
        let sql = format!(
            "SELECT substring(obj_description(oid, 'pg_event_trigger') FROM '^piste, version ([0-9]+)$'), {} IS NOT NULL
             FROM pg_event_trigger WHERE evtname = 'piste_ddl'",
            queries::trigger_state()
        );
        let Some([version, is_on]) = client.texts(&sql).await?.pop() else {
            return Ok(Self::Missing);
        };
        match version.parse().unwrap_or(1) {
            ..VERSION => Ok(Self::Old),
            VERSION if is_on == "t" => Ok(Self::Current),
            VERSION => Ok(Self::Disabled),
            newer => Err(Error::config(format!(
                "piste's event trigger in the source has version {newer}, \
                 which a newer piste installed: upgrade piste"
            ))),
        }
    }

    /// Whether the function `piste.register` is there, by which a capture names its masks.
    pub(crate) fn takes_registrations(self) -> bool {
        matches!(self, Self::Current | Self::Disabled)
    }

    /// What to tell the operator, unless the trigger is current.
    pub(crate) fn warning(self) -> Option<String> {
        const CONSEQUENCES: &str = "so a table is reloaded after DDL, some DDL goes unnoticed, \
            and a table that loses its key refuses UPDATEs until a running capture takes it out \
            of the publication";
        let state = match self {
            Self::Current => return None,
            Self::Missing => format!("is missing, {CONSEQUENCES}"),
            Self::Disabled => format!("is disabled, {CONSEQUENCES}"),
            Self::Old => {
                "is an old version, which lets any user run code as the superuser".to_owned()
            }
        };
        Some(format!(
            "piste's event trigger in the source {state}. Run piste prepare database=source \
             as a superuser, or add script=1 for the SQL"
        ))
    }
}
