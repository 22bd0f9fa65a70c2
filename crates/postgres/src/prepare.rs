//! Readies a database to be a source or a target.

use std::time::Duration;

use piste_connector::exceptions_table;
use piste_home::Host;
use piste_model::{Error, ErrorClass, Result};

use crate::check::{MAY_REPLICATE, all_at_once, server_problems};
use crate::client::{Client, Purpose};
use crate::install::{self, OWN_NAME, Trigger};
use crate::source::publication::Publication;
use crate::target::create_sql;
use crate::{PostgresTarget, sql, standbys};

/// A script is printed even while the server is out of reach, or the login does not exist.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Step {
    /// SQL that is true if it is done.
    done: String,
    action: String,
    sql: String,
    /// What the login needs on it.
    pub(crate) grant: Option<String>,
}

fn schema(rights: &str) -> Step {
    Step {
        done: "to_regnamespace('piste') IS NOT NULL".into(),
        action: "created schema piste".into(),
        sql: "CREATE SCHEMA IF NOT EXISTS piste".into(),
        grant: Some(format!("{rights} ON SCHEMA piste")),
    }
}

fn table(name: &str, sql: String, rights: Option<&str>) -> Step {
    let done = format!(
        "EXISTS (SELECT FROM pg_tables WHERE schemaname = 'piste' AND tablename = '{name}')"
    );
    Step {
        done,
        action: format!("created table piste.{name}"),
        sql,
        grant: rights.map(|rights| format!("{rights} ON piste.{name}")),
    }
}

pub(crate) fn source_steps() -> [Step; 3] {
    let events = "CREATE TABLE IF NOT EXISTS piste.events (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body jsonb NOT NULL)";
    let trails = "CREATE TABLE IF NOT EXISTS piste.trails (trail uuid PRIMARY KEY, last_change pg_lsn NOT NULL)";
    [
        schema("USAGE"),
        table("events", events.into(), None),
        table("trails", trails.into(), Some("SELECT, INSERT, UPDATE, DELETE")),
    ]
}

pub(crate) fn target_steps() -> [Step; 3] {
    let checkpoints = "CREATE TABLE IF NOT EXISTS piste.checkpoints (name text PRIMARY KEY, format_version integer NOT NULL, \
                       epoch bigint NOT NULL, commit_number bigint NOT NULL, state text)";
    let exceptions = create_sql(&exceptions_table::<PostgresTarget>(), &[], &[]);
    [
        schema("USAGE, CREATE"),
        table("checkpoints", checkpoints.into(), Some("SELECT, INSERT, UPDATE, DELETE")),
        table("exceptions", exceptions, Some("INSERT")),
    ]
}

fn script(steps: &[Step], user: &str) -> Vec<String> {
    let grant = |step: &Step| {
        step.grant.as_ref().map(|grant| format!("GRANT {grant} TO {};", sql::name(user)))
    };
    steps
        .iter()
        .flat_map(|step| std::iter::once(format!("{};", step.sql)).chain(grant(step)))
        .collect()
}

pub(crate) async fn is_done(client: &mut Client, step: &Step) -> Result<bool> {
    client.is_true(&format!("SELECT {}", step.done)).await
}

async fn carry_out(client: &mut Client, host: &Host, steps: &[Step]) -> Result<Vec<String>> {
    let mut actions = Vec::new();
    for step in steps {
        if !is_done(client, step).await? {
            let grant = format!(
                "GRANT CREATE ON DATABASE {} TO {};",
                sql::name(&host.database),
                sql::name(&host.user)
            );
            client.run(&step.sql).await.map_err(|error| {
                error.config_advice(format!("Have a DBA run what script=1 prints, or: {grant}"))
            })?;
            actions.push(step.action.clone());
        }
    }
    Ok(actions)
}

/// Does what is not done yet, and returns what that was. With `print`, returns its SQL instead.
pub async fn prepare_source(host: &Host, print: bool) -> Result<Vec<String>> {
    let steps = source_steps();
    if print {
        let trigger = vec![format!("{};", install::script())];
        return Ok([script(&steps, &host.user), trigger, server_script(host).await].concat());
    }
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    let [ours] = client.row("SELECT count(*) FROM pg_replication_slots WHERE slot_name LIKE 'piste\\_%' AND database = current_database()").await?;
    // One for the capture, and one for an instant whenever a load needs a snapshot.
    let mut problems = server_problems(client, if ours == "0" { 2 } else { 0 }).await?;
    let may_create = "SELECT has_database_privilege(current_database(), 'CREATE')";
    if !client.is_true(&format!("{may_create} OR {}", steps[2].done)).await? {
        problems.push(Error::config(format!(
            "{0} may not create piste's schema: run GRANT CREATE ON DATABASE {1} TO {0};",
            sql::name(&host.user),
            sql::name(&host.database)
        )));
    }
    all_at_once(problems)?;
    let trigger = Trigger::of(client).await?;
    tracing::info!(
        "A capture publishes the tables it selects and holds a replication slot, for which the server keeps its log until the capture \
         has read it. An event trigger records each DDL statement on those tables."
    );
    let mut actions = carry_out(client, host, &steps).await?;
    actions.extend(publish_generated_columns(client).await?);
    actions.extend(install_trigger(client, trigger).await?);
    if let Some(warning) = standbys::synchronous_warning(client).await? {
        tracing::warn!("{warning}");
    }
    for [other] in client.texts("SELECT pubname FROM pg_publication WHERE puballtables").await? {
        tracing::warn!(
            "The publication {other} is FOR ALL TABLES, so it takes in the tables of schema piste too. Its subscribers need tables of those names."
        );
    }
    Ok(actions)
}

async fn install_trigger(client: &mut Client, found: Trigger) -> Result<Option<String>> {
    let action = match found {
        Trigger::Current => return Ok(None),
        Trigger::Missing => "installed the event trigger that records DDL",
        Trigger::Old => "upgraded the event trigger that records DDL",
        Trigger::Disabled => "enabled the event trigger that records DDL",
    };
    match client.run(&install::script()).await {
        Ok(()) => Ok(Some(action.to_owned())),
        Err(error) if error.class == ErrorClass::Config => {
            client.run("ROLLBACK").await?;
            let warning = found.warning().unwrap_or_default();
            tracing::warn!("Only a superuser can install the event trigger: {error}. {warning}.");
            Ok(None)
        }
        Err(error) => Err(error.context("cannot install the event trigger")),
    }
}

/// A publication from before version 18 makes writes fail there, on a table whose replica identity
/// has a generated column.
async fn publish_generated_columns(client: &mut Client) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT pubname FROM pg_publication p WHERE pubname ~ '{OWN_NAME}' AND to_jsonb(p) ->> 'pubgencols' = 'n' AND pg_has_role(pubowner, 'USAGE')"
    );
    let mut actions = Vec::new();
    for [name] in client.texts(&sql).await? {
        actions.push(format!("had publication {name} publish generated columns"));
        client.run(&Publication { name }.publish_generated_sql()).await?;
    }
    Ok(actions)
}

/// What concerns the whole server, unless it is known to be so already. It comes last, since a
/// managed service refuses it and has its own way.
async fn server_script(host: &Host) -> Vec<String> {
    let look = async {
        let mut client = Client::connect(host, "piste", Purpose::Query).await?;
        client.row(&format!("SELECT {MAY_REPLICATE}, current_setting('wal_level')")).await
    };
    let found = tokio::time::timeout(PATIENCE, look).await.ok().and_then(Result::ok);
    let [may_replicate, wal_level] = found.unwrap_or_default();
    let mut script = Vec::new();
    if may_replicate != "t" {
        let user = sql::name(&host.user);
        script.push(format!("-- On Amazon RDS and Aurora, in place of the next statement: GRANT rds_replication TO {user};"));
        script.push(format!("ALTER ROLE {user} REPLICATION;"));
    }
    if wal_level != "logical" {
        script.push(
            "-- On a managed service, set wal_level there instead. Then restart the server."
                .to_owned(),
        );
        script.push("ALTER SYSTEM SET wal_level = logical;".to_owned());
    }
    script
}

pub async fn prepare_target(host: &Host, print: bool) -> Result<Vec<String>> {
    if print {
        let (user, database) = (sql::name(&host.user), sql::name(&host.database));
        let grant =
            sql::literal(&format!("GRANT SET ON PARAMETER session_replication_role TO {user}"));
        let where_possible = format!(
            "BEGIN IF current_setting('server_version_num')::int >= 150000 THEN EXECUTE {grant}; END IF; END"
        );
        let more = [
            format!("GRANT TEMPORARY ON DATABASE {database} TO {user};"),
            "-- Only for tables with triggers or foreign keys. PostgreSQL 14 needs a superuser for those.".to_owned(),
            format!("DO {};", sql::literal(&where_possible)),
            format!("-- For each target schema: GRANT USAGE, CREATE ON SCHEMA <schema> TO {user};"),
        ];
        return Ok([script(&target_steps(), &host.user), more.to_vec()].concat());
    }
    let client = &mut Client::connect(host, "piste", Purpose::Target).await?;
    carry_out(client, host, &target_steps()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn source_script() {
        insta::assert_snapshot!(script(&source_steps(), "Some User").join("\n"));
    }

    #[test]
    fn target_script() {
        insta::assert_snapshot!(script(&target_steps(), "Some User").join("\n"));
    }
}
