//! How a source's standbys bear on its capture: they may hold it back, and a failover to one that
//! is not set up for it costs a reload.

use piste_home::Host;
use piste_model::{Error, Result};
use serde::Deserialize;

use super::slot::Slot;
use crate::client::{Client, Purpose};
use crate::versions::HAS_FAILOVER_SLOTS;

/// The names in `synchronized_standby_slots`, as the table `listed (name)`.
const LISTED_SLOTS: &str = "(SELECT lower(btrim(item, '\" ')) \
    FROM unnest(string_to_array(current_setting('synchronized_standby_slots', true), ',')) item) \
    listed (name)";

/// Why the primary sends nothing to a failover slot, if it waits for a standby that is not there.
pub(super) async fn holding_back(primary: &mut Client) -> Result<Option<Error>> {
    let sql = format!(
        "SELECT string_agg(name, ', ') FROM {LISTED_SLOTS}
         WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = name AND slot_type = 'physical' AND active)"
    );
    let [absent] = primary.row(&sql).await?;
    if absent.is_empty() {
        return Ok(None);
    }
    Ok(Some(Error::transient(format!(
        "the source holds changes back until a standby has them, and none is connected to the \
         slot {absent}. Start that standby, or take the slot out of synchronized_standby_slots"
    ))))
}

/// Warns if the capture can count as a synchronous standby. The server takes any replication client
/// for one if the names allow it.
pub(crate) async fn synchronous_warning(primary: &mut Client) -> Result<Option<String>> {
    let [names] = primary.row("SELECT current_setting('synchronous_standby_names')").await?;
    let mut words = names.split([',', '(', ')', '"', ' ']);
    let names_capture = words.any(|word| word == "*" || word.eq_ignore_ascii_case("piste"));
    if !names_capture {
        return Ok(None);
    }
    Ok(Some(format!(
        "synchronous_standby_names is '{names}', so the capture can count as the synchronous \
         standby. Commits then wait up to half a second for it, and are on no real standby. \
         List the standbys by name"
    )))
}

/// What would make a failover cost a reload. `slot` is the capture's, once it has one.
pub(crate) async fn failover_warnings(
    hosts: &Host,
    primary: &mut Client,
    slot: Option<&str>,
) -> Result<Vec<String>> {
    let mut others = hosts.each();
    others.retain(|other| address(other) != address(&primary.host));
    let mut warnings = Vec::new();
    if primary.version < HAS_FAILOVER_SLOTS {
        if !others.is_empty() {
            let warning = "before PostgreSQL 17 a standby has no copy of the replication slot, \
                           so a failover costs a reload";
            warnings.push(warning.to_owned());
        }
        return Ok(warnings);
    }
    let listed_slots =
        primary.texts::<1>(&format!("SELECT name FROM {LISTED_SLOTS}")).await?.concat();
    if let Some(held_back) = holding_back(primary).await? {
        warnings.push(held_back.to_string());
    }
    let has_standby = "SELECT EXISTS (SELECT FROM pg_replication_slots \
                       WHERE slot_type = 'physical' AND active AND NOT temporary)";
    if listed_slots.is_empty() && (!others.is_empty() || primary.is_true(has_standby).await?) {
        let warning = "synchronized_standby_slots is empty on the primary, so the capture can get \
                       ahead of a standby, and a failover to that one costs a reload. \
                       List the standby's slot there";
        warnings.push(warning.to_owned());
    }
    for other in others {
        let faults = match Client::connect(&other, "piste", Purpose::Query).await {
            Ok(mut standby) => standby_faults(&mut standby, &listed_slots, slot).await?,
            Err(error) => vec![format!("its settings could not be checked ({error})")],
        };
        let address = address(&other);
        for fault in faults {
            warnings.push(format!("a failover to {address} may cost a reload: {fault}"));
        }
    }
    Ok(warnings)
}

fn address(host: &Host) -> String {
    format!("{}:{}", host.server, host.port)
}

/// What keeps one standby from having a usable copy of the capture's slot. `listed_slots` are those
/// in the primary's `synchronized_standby_slots`.
async fn standby_faults(
    standby: &mut Client,
    listed_slots: &[String],
    slot: Option<&str>,
) -> Result<Vec<String>> {
    if !standby.is_standby {
        return Ok(vec!["it is a primary too".to_owned()]);
    }
    let mut faults = StandbySettings::read(standby).await?.faults(listed_slots);
    if faults.is_empty()
        && let Some(name) = slot
        && let Some(fault) = slot_copy_fault(standby, name).await?
    {
        faults.push(fault);
    }
    Ok(faults)
}

async fn slot_copy_fault(standby: &mut Client, name: &str) -> Result<Option<String>> {
    Ok(match Slot::named(standby, name).await? {
        Some(copy) if !copy.synced => Some(format!(
            "it has a stale slot of its own: run SELECT pg_drop_replication_slot('{name}'); there"
        )),
        Some(copy) if !copy.temporary => copy.confirmed_position()?.err(),
        _ => Some(format!("it has no lasting copy of the slot {name} yet")),
    })
}

/// The settings that a standby needs to copy slots from its primary.
#[derive(Deserialize)]
struct StandbySettings {
    sync_replication_slots: String,
    hot_standby_feedback: String,
    wal_level: String,
    primary_slot_name: Option<String>,
    /// Few roles may read it.
    primary_conninfo: Option<String>,
}

impl StandbySettings {
    async fn read(standby: &mut Client) -> Result<Self> {
        let sql = "SELECT jsonb_object_agg(name, setting) FROM pg_settings
        WHERE name IN ('sync_replication_slots', 'hot_standby_feedback', 'wal_level', 'primary_slot_name', 'primary_conninfo')";
        let settings = standby.json(sql).await?.pop();
        settings.ok_or_else(|| Error::internal("PostgreSQL returned no row"))
    }

    /// What the operator has to change.
    fn faults(&self, listed_slots: &[String]) -> Vec<String> {
        let mut faults = Vec::new();
        for (name, value, wanted) in [
            ("sync_replication_slots", &self.sync_replication_slots, "on"),
            ("hot_standby_feedback", &self.hot_standby_feedback, "on"),
            ("wal_level", &self.wal_level, "logical"),
        ] {
            if value != wanted {
                faults.push(format!("set {name} = {wanted} there"));
            }
        }
        if let Some(name) = &self.primary_slot_name {
            if name.is_empty() {
                faults.push("give it a physical slot, and name that in primary_slot_name".into());
            } else if !listed_slots.is_empty() && !listed_slots.contains(name) {
                faults.push(format!(
                    "add its slot {name} to synchronized_standby_slots on the primary"
                ));
            }
        }
        if let Some(conninfo) = &self.primary_conninfo
            && !conninfo.contains("dbname")
            && !conninfo.contains("://")
        {
            faults.push("add a dbname to its primary_conninfo".to_owned());
        }
        faults
    }
}
