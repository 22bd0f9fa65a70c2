//! How a source's standbys bear on its capture.

use piste_home::Host;
use piste_model::{Error, Result};
use serde::Deserialize;

use crate::client::{Client, Purpose};
use crate::source::slot::{HAS_FAILOVER_SLOTS, Slot};

/// The names in `synchronized_standby_slots`, as `listed (name)`.
const LISTED_SLOTS: &str = "(SELECT lower(btrim(item, '\" ')) FROM unnest(string_to_array(current_setting('synchronized_standby_slots', true), ',')) item) listed (name)";

/// Why the primary sends nothing to a failover slot, if it waits for a standby that is not there.
pub(crate) async fn holding_back(primary: &mut Client) -> Result<Option<Error>> {
    let sql = format!(
        "SELECT string_agg(name, ', ') FROM {LISTED_SLOTS}
         WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = name AND slot_type = 'physical' AND active)"
    );
    let [absent] = primary.row(&sql).await?;
    Ok((!absent.is_empty()).then(|| {
        Error::transient(format!(
            "the source holds changes back until a standby has them, and none is connected to the slot {absent}. Start that standby, or take the slot out of synchronized_standby_slots"
        ))
    }))
}

/// The server takes any replication client for a standby if the names allow it.
pub(crate) async fn synchronous_warning(primary: &mut Client) -> Result<Option<String>> {
    let [names] = primary.row("SELECT current_setting('synchronous_standby_names')").await?;
    let mut words = names.split([',', '(', ')', '"', ' ']);
    Ok(words.any(|word| word == "*" || word.eq_ignore_ascii_case("piste")).then(|| {
        format!(
            "synchronous_standby_names is '{names}', so the capture can count as the synchronous standby. Commits then wait up to half a second for it, and are on no real standby. List the standbys by name"
        )
    }))
}

/// What would make a failover cost a reload. `slot` is the capture's, once it has one.
pub(crate) async fn failover_warnings(
    hosts: &Host,
    primary: &mut Client,
    slot: Option<&str>,
) -> Result<Vec<String>> {
    let address = |host: &Host| format!("{}:{}", host.server, host.port);
    let mut others = hosts.each();
    others.retain(|other| address(other) != address(&primary.host));
    if primary.version < HAS_FAILOVER_SLOTS {
        let warning = "before PostgreSQL 17 a standby has no copy of the replication slot, so a failover costs a reload";
        return Ok(Vec::from_iter((!others.is_empty()).then(|| warning.to_owned())));
    }
    let awaited = primary.texts::<1>(&format!("SELECT name FROM {LISTED_SLOTS}")).await?.concat();
    let mut warnings = Vec::from_iter(holding_back(primary).await?.map(|error| error.to_string()));
    let has_standby = "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical' AND active AND NOT temporary)";
    if awaited.is_empty() && (!others.is_empty() || primary.is_true(has_standby).await?) {
        warnings.push(
            "synchronized_standby_slots is empty on the primary, so the capture can get ahead of a standby, and a failover to that one costs a reload. List the standby's slot there".to_owned(),
        );
    }
    for other in others {
        let faults = match Client::connect(&other, "piste", Purpose::Query).await {
            Ok(mut standby) => standby_faults(&mut standby, &awaited, slot).await?,
            Err(error) => vec![format!("its settings could not be checked ({error})")],
        };
        let address = address(&other);
        warnings.extend(
            faults
                .iter()
                .map(|fault| format!("a failover to {address} may cost a reload: {fault}")),
        );
    }
    Ok(warnings)
}

#[derive(Deserialize)]
struct StandbySettings {
    sync_replication_slots: String,
    hot_standby_feedback: String,
    wal_level: String,
    primary_slot_name: Option<String>,
    /// Few roles may read it.
    primary_conninfo: Option<String>,
}

async fn standby_faults(
    standby: &mut Client,
    awaited: &[String],
    slot: Option<&str>,
) -> Result<Vec<String>> {
    if !standby.is_standby {
        return Ok(vec!["it is a primary too".to_owned()]);
    }
    let sql = "SELECT jsonb_object_agg(name, setting) FROM pg_settings
        WHERE name IN ('sync_replication_slots', 'hot_standby_feedback', 'wal_level', 'primary_slot_name', 'primary_conninfo')";
    let settings = standby.json::<StandbySettings>(sql).await?.pop();
    let settings = settings.ok_or_else(|| Error::data("PostgreSQL returned no row"))?;
    let mut faults = Vec::new();
    for (name, value, wanted) in [
        ("sync_replication_slots", &settings.sync_replication_slots, "on"),
        ("hot_standby_feedback", &settings.hot_standby_feedback, "on"),
        ("wal_level", &settings.wal_level, "logical"),
    ] {
        if value != wanted {
            faults.push(format!("set {name} = {wanted} there"));
        }
    }
    match settings.primary_slot_name {
        Some(name) if name.is_empty() => {
            faults.push("give it a physical slot, and name that in primary_slot_name".to_owned());
        }
        Some(name) if !awaited.is_empty() && !awaited.contains(&name) => {
            faults
                .push(format!("add its slot {name} to synchronized_standby_slots on the primary"));
        }
        _ => {}
    }
    if settings
        .primary_conninfo
        .is_some_and(|info| !info.contains("dbname") && !info.contains("://"))
    {
        faults.push("add a dbname to its primary_conninfo".to_owned());
    }
    if let Some(name) = slot.filter(|_| faults.is_empty()) {
        match Slot::named(standby, name).await? {
            Some(copy) if !copy.synced => {
                faults.push(format!("it has a stale slot of its own: run SELECT pg_drop_replication_slot('{name}'); there"));
            }
            Some(copy) if !copy.temporary => faults.extend(copy.position()?.err()),
            _ => faults.push(format!("it has no lasting copy of the slot {name} yet")),
        }
    }
    Ok(faults)
}
