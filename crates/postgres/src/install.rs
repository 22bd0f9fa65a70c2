//! The event trigger that piste installs in a source, and its version.

use piste_model::{Error, Result};

use crate::catalog::queries;
use crate::client::Client;

/// Version 1 has no comment on its trigger.
const VERSION: u32 = 2;
/// The names of piste's publications and slots.
pub(crate) const OWN_NAME: &str = "^piste_[0-9a-f]{32}$";
const TRIGGERS: &str = "'piste_create', 'piste_ddl', 'piste_drop', 'piste_rewrite'";

/// One transaction that installs the trigger, or upgrades it under running captures.
pub(crate) fn script() -> String {
    include_str!("trigger.sql")
        .trim_end()
        .replace("{description}", &queries::description("c.oid = ANY (named)"))
        .replace("{blocks_writes}", &queries::blocks_writes())
        .replace("{own_name}", OWN_NAME)
        .replace("{version}", &VERSION.to_string())
}

/// An expression that changes whenever a trigger is turned off, and is NULL while one is off or missing.
pub(crate) fn trigger_state_sql() -> String {
    format!(
        "(SELECT left(md5(string_agg(oid || ' ' || xmin, ',' ORDER BY oid)), 8) FROM pg_catalog.pg_event_trigger
    WHERE evtname IN ({TRIGGERS}) AND evtenabled = 'A' HAVING count(*) = 4)"
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    Missing,
    Old,
    Disabled,
    Current,
}

impl Trigger {
    /// Fails if a later release has installed it.
    pub(crate) async fn of(client: &mut Client) -> Result<Self> {
        let sql = format!(
            "SELECT substring(obj_description(oid, 'pg_event_trigger') FROM '^piste, version ([0-9]+)$'), {} IS NOT NULL
             FROM pg_event_trigger WHERE evtname = 'piste_ddl'",
            trigger_state_sql()
        );
        let Some([version, is_on]) = client.texts(&sql).await?.pop() else {
            return Ok(Self::Missing);
        };
        match version.parse().unwrap_or(1) {
            ..VERSION => Ok(Self::Old),
            VERSION if is_on == "t" => Ok(Self::Current),
            VERSION => Ok(Self::Disabled),
            newer => Err(Error::config(format!(
                "piste's event trigger in the source has version {newer}, which a newer piste installed: upgrade piste"
            ))),
        }
    }

    /// Whether `piste.register` is there.
    pub(crate) fn takes_registrations(self) -> bool {
        matches!(self, Self::Current | Self::Disabled)
    }

    pub(crate) fn warning(self) -> Option<String> {
        const WITHOUT: &str = "so a table is reloaded after DDL, some DDL goes unnoticed, and a table that loses its key refuses UPDATEs until a running capture takes it out of the publication";
        let state = match self {
            Self::Current => return None,
            Self::Missing => format!("is missing, {WITHOUT}"),
            Self::Disabled => format!("is disabled, {WITHOUT}"),
            Self::Old => {
                "is an old version, which lets any user run code as the superuser".to_owned()
            }
        };
        Some(format!(
            "piste's event trigger in the source {state}. Run piste prepare database=source as a superuser, or add script=1 for the SQL"
        ))
    }
}
