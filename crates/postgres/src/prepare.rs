//! Readies a database to be a source or a target, or gives the SQL with which a DBA does that.

use std::time::Duration;

use piste_connector::PrepareMode;
use piste_home::Host;
use piste_model::{Error, ErrorClass, Result};

use crate::client::{Client, Purpose};
use crate::event_trigger::{OWN_NAME, TriggerState, install_script};
use crate::requirements::{MAY_REPLICATE, SLOTS_FOR_NEW_CAPTURE, fail_with_all, server_problems};
use crate::schemas::MAY_CREATE_SQL;
use crate::setup_steps::{SetupStep, TRAILS_TABLE, script, source_steps, target_steps};
use crate::source::publication::Publication;
use crate::source::standbys;
use crate::sql;

/// How long a script waits to learn the server's settings. It is printed even while the server is
/// out of reach, or the login does not exist.
const SCRIPT_LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Readies a source, and returns what was left to do. For a script, returns the SQL instead.
pub async fn prepare_source(host: &Host, mode: PrepareMode) -> Result<Vec<String>> {
    if mode == PrepareMode::Script {
        return Ok(source_script(host).await);
    }
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    check_source_can_be_prepared(client, host).await?;
    let trigger = TriggerState::of(client).await?;
    tracing::info!(
        "A capture publishes the tables it selects and holds a replication slot, for which the \
         server keeps its log until the capture has read it. An event trigger records each DDL \
         statement on those tables."
    );
    let mut actions = create_missing(client, host, &source_steps()).await?;
    actions.extend(publish_generated_columns(client).await?);
    actions.extend(install_trigger(client, trigger).await?);
    if let Some(warning) = standbys::synchronous_warning(client).await? {
        tracing::warn!("{warning}");
    }
    for [other] in client.texts("SELECT pubname FROM pg_publication WHERE puballtables").await? {
        tracing::warn!(
            "The publication {other} is FOR ALL TABLES, so it takes in the tables of schema piste \
             too. Its subscribers need tables of those names."
        );
    }
    Ok(actions)
}

/// Readies a target, and returns what was left to do. For a script, returns the SQL instead.
pub async fn prepare_target(host: &Host, mode: PrepareMode) -> Result<Vec<String>> {
    if mode == PrepareMode::Script {
        return Ok(target_script(host));
    }
    let client = &mut Client::connect(host, "piste", Purpose::Target).await?;
    create_missing(client, host, &target_steps()).await
}

/// Fails with all that stands in the way, before anything is changed.
async fn check_source_can_be_prepared(client: &mut Client, host: &Host) -> Result<()> {
    let count_own_slots = "SELECT count(*) FROM pg_replication_slots \
                           WHERE slot_name LIKE 'piste\\_%' AND database = current_database()";
    let [own_slots] = client.row(count_own_slots).await?;
    let needed_slots = if own_slots == "0" { SLOTS_FOR_NEW_CAPTURE } else { 0 };
    let mut problems = server_problems(client, needed_slots).await?;
    let may_create_or_need_not = format!(
        "SELECT has_database_privilege(current_database(), 'CREATE') OR {}",
        TRAILS_TABLE.exists_sql()
    );
    if !client.is_true(&may_create_or_need_not).await? {
        problems.push(may_not_create_schema(host));
    }
    fail_with_all(problems)
}

/// Says why the login cannot prepare a database that is not prepared, if it cannot.
pub async fn check_may_prepare(host: &Host) -> Result<Option<Error>> {
    let mut client = Client::connect(host, "piste", Purpose::Query).await?;
    Ok((!client.is_true(MAY_CREATE_SQL).await?).then(|| may_not_create_schema(host)))
}

fn may_not_create_schema(host: &Host) -> Error {
    let user = sql::name(&host.user);
    Error::config(format!("{user} may not create piste's schema: run {}", grant_create_sql(host)))
}

fn grant_create_sql(host: &Host) -> String {
    format!("GRANT CREATE ON DATABASE {} TO {};", sql::name(&host.database), sql::name(&host.user))
}

/// Creates the objects that do not exist yet, and says which those were.
async fn create_missing(
    client: &mut Client,
    host: &Host,
    steps: &[SetupStep],
) -> Result<Vec<String>> {
    let mut actions = Vec::new();
    for step in steps {
        if step.object.exists(client).await? {
            continue;
        }
        client.run(&step.create_sql).await.map_err(|error| {
            let grant = grant_create_sql(host);
            error.config_advice(format!("Have a DBA run what script=1 prints, or: {grant}"))
        })?;
        actions.push(step.object.created_message());
    }
    Ok(actions)
}

/// Makes the event trigger current, and says what that took. Without the rights it only warns.
async fn install_trigger(client: &mut Client, found: TriggerState) -> Result<Option<String>> {
    let action = match found {
        TriggerState::Current => return Ok(None),
        TriggerState::Missing => "installed the event trigger that records DDL",
        TriggerState::Old => "upgraded the event trigger that records DDL",
        TriggerState::Disabled => "enabled the event trigger that records DDL",
    };
    match client.run(&install_script()).await {
        Ok(()) => Ok(Some(action.to_owned())),
        Err(error) if error.class == ErrorClass::Config => {
            client.run("ROLLBACK").await?;
            let Some(warning) = found.warning() else {
                return Err(Error::internal("a trigger that is not current has no warning"));
            };
            tracing::warn!("Only a superuser can install the event trigger: {error}. {warning}.");
            Ok(None)
        }
        Err(error) => Err(error.context("cannot install the event trigger")),
    }
}

/// Has piste's publications publish generated columns, where they can. One from before version 18
/// makes writes fail there, on a table whose replica identity has a generated column.
async fn publish_generated_columns(client: &mut Client) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT pubname FROM pg_publication p WHERE pubname ~ '{OWN_NAME}' \
         AND to_jsonb(p) ->> 'pubgencols' = 'n' AND pg_has_role(pubowner, 'USAGE')"
    );
    let mut actions = Vec::new();
    for [name] in client.texts(&sql).await? {
        actions.push(format!("had publication {name} publish generated columns"));
        client.run(&Publication { name }.publish_generated_sql()).await?;
    }
    Ok(actions)
}

async fn source_script(host: &Host) -> Vec<String> {
    let mut statements = script(&source_steps(), &host.user);
    statements.push(format!("{};", install_script()));
    statements.extend(server_script(host).await);
    statements
}

/// The statements that concern the whole server, but for those known to be unnecessary. They come
/// last, since a managed service refuses them and has its own way.
async fn server_script(host: &Host) -> Vec<String> {
    let lookup = async {
        let mut client = Client::connect(host, "piste", Purpose::Query).await?;
        client.row(&format!("SELECT {MAY_REPLICATE}, current_setting('wal_level')")).await
    };
    let [may_replicate, wal_level] = match tokio::time::timeout(SCRIPT_LOOKUP_TIMEOUT, lookup).await
    {
        Ok(Ok(found)) => found,
        // Nothing is known, so every statement is printed.
        Ok(Err(_)) | Err(_) => [String::new(), String::new()],
    };
    let mut statements = Vec::new();
    if may_replicate != "t" {
        let user = sql::name(&host.user);
        statements.push(format!(
            "-- On Amazon RDS and Aurora, in place of the next statement: \
             GRANT rds_replication TO {user};"
        ));
        statements.push(format!("ALTER ROLE {user} REPLICATION;"));
    }
    if wal_level != "logical" {
        let comment =
            "-- On a managed service, set wal_level there instead. Then restart the server.";
        statements.push(comment.to_owned());
        statements.push("ALTER SYSTEM SET wal_level = logical;".to_owned());
    }
    statements
}

fn target_script(host: &Host) -> Vec<String> {
    let user = sql::name(&host.user);
    let database = sql::name(&host.database);
    let grant = sql::literal(&format!("GRANT SET ON PARAMETER session_replication_role TO {user}"));
    let grant_where_possible = format!(
        "BEGIN IF current_setting('server_version_num')::int >= 150000 \
         THEN EXECUTE {grant}; END IF; END"
    );
    let mut statements = script(&target_steps(), &host.user);
    statements.extend([
        format!("GRANT TEMPORARY ON DATABASE {database} TO {user};"),
        "-- Only for tables with triggers or foreign keys. \
         PostgreSQL 14 needs a superuser for those."
            .to_owned(),
        format!("DO {};", sql::literal(&grant_where_possible)),
        format!("-- For each target schema: GRANT USAGE, CREATE ON SCHEMA <schema> TO {user};"),
    ]);
    statements
}
