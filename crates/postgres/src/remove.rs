//! Takes piste's objects out of a database.

use piste_home::Host;
use piste_model::{Error, Result};

use crate::catalog::queries::TRIGGERS;
use crate::client::sqlstate::{
    DATA_EXCEPTION, OBJECT_NOT_IN_PREREQUISITE_STATE, QUERY_CANCELED, UNDEFINED_OBJECT,
};
use crate::client::{Client, Purpose};
use crate::event_trigger::OWN_NAME;

/// At most so many messages are read to tell whether a slot has changes left.
const MAX_PEEKED_MESSAGES: u32 = 10_000;
/// The names of the event trigger's functions, as an SQL list.
const FUNCTIONS: &str = "'on_create', 'on_ddl', 'on_drop', 'on_rewrite', 'record_alteration', \
    'record_creation', 'record_ddl', 'record_drop', 'record_failure', 'register', 'run_unseen'";

/// How piste's objects are to be removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Removal {
    /// Refuse if that would cost a capture changes that it has not read.
    Careful,
    Forced,
    /// Return the SQL, and run none of it.
    Script,
}

/// Drops piste's slots, event triggers, publications and tables. Returns the statements for that.
pub async fn remove_source(host: &Host, removal: Removal) -> Result<Vec<String>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    let slots = format!(
        "FROM pg_replication_slots WHERE slot_name ~ '{OWN_NAME}' AND database = current_database()"
    );
    if removal == Removal::Careful {
        for [slot, is_active] in client.texts(&format!("SELECT slot_name, active {slots}")).await? {
            if is_active == "t" || has_unread_changes(client, &slot).await? {
                return Err(Error::config(format!(
                    "the replication slot {slot} is in use, or holds changes that its capture has \
                     not read. Run piste remove process=capture for that capture first, \
                     or add force=1"
                )));
            }
        }
    }
    // Each of these gives one statement for each object to drop.
    let queries = [
        format!("SELECT format('SELECT pg_drop_replication_slot(%L)', slot_name) {slots}"),
        format!(
            "SELECT 'DROP EVENT TRIGGER ' || evtname FROM pg_event_trigger \
             WHERE evtname IN ({TRIGGERS})"
        ),
        format!(
            "SELECT 'DROP FUNCTION ' || oid::regprocedure FROM pg_proc \
             WHERE proname IN ({FUNCTIONS}) AND pronamespace = to_regnamespace('piste')"
        ),
        format!(
            "SELECT format('DROP PUBLICATION %I', pubname) FROM pg_publication \
             WHERE pubname ~ '{OWN_NAME}'"
        ),
    ];
    let mut statements = Vec::new();
    for query in queries {
        statements.extend(client.texts::<1>(&query).await?.concat());
    }
    statements.extend(drop_tables_sql(client, "^(events|masks|trails)$").await?);
    run_or_print(client, statements, removal).await
}

/// Drops piste's own tables in a target. Returns the statements for that.
pub async fn remove_target(host: &Host, removal: Removal) -> Result<Vec<String>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    let statements = drop_tables_sql(client, "^(checkpoints|exceptions|load_[0-9a-f_]+)$").await?;
    run_or_print(client, statements, removal).await
}

/// Whether the slot may hold changes of rows. One that cannot be read has none to lose. One that
/// takes too long to read may have some.
async fn has_unread_changes(client: &mut Client, slot: &str) -> Result<bool> {
    let sql = format!(
        "SET LOCAL statement_timeout = '10s';
         SELECT count(*) >= {MAX_PEEKED_MESSAGES} OR coalesce(bool_or(chr(get_byte(data, 0)) IN ('I', 'U', 'D', 'T')), false)
         FROM pg_logical_slot_peek_binary_changes('{slot}', NULL, {MAX_PEEKED_MESSAGES}, 'proto_version', '1', 'publication_names', '{slot}')"
    );
    match client.is_true(&sql).await {
        Err(error) if error.has_code(OBJECT_NOT_IN_PREREQUISITE_STATE) => Ok(false),
        Err(error) if error.has_code(UNDEFINED_OBJECT) => Ok(false),
        Err(error) if error.has_code(QUERY_CANCELED) || error.has_code(DATA_EXCEPTION) => Ok(true),
        outcome => outcome,
    }
}

/// The statements that drop piste's tables whose names match a regular expression, and the schema
/// if it has no other table or view.
async fn drop_tables_sql(client: &mut Client, names: &str) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT 'DROP TABLE piste.' || tablename FROM pg_tables WHERE schemaname = 'piste' AND tablename ~ '{names}';
         SELECT 'DROP SCHEMA piste' FROM pg_namespace n WHERE nspname = 'piste' AND NOT EXISTS (
           SELECT FROM pg_class WHERE relnamespace = n.oid AND relkind NOT IN ('i', 'S') AND relname !~ '{names}')"
    );
    Ok(client.texts::<1>(&sql).await?.concat())
}

async fn run_or_print(
    client: &mut Client,
    statements: Vec<String>,
    removal: Removal,
) -> Result<Vec<String>> {
    if removal == Removal::Script {
        return Ok(statements.iter().map(|statement| format!("{statement};")).collect());
    }
    for statement in &statements {
        client.run(statement).await.map_err(|error| {
            error
                .context(statement)
                .config_advice("Add script=1 to print the SQL that is left, and have a DBA run it")
        })?;
    }
    Ok(statements)
}
