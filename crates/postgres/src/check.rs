//! Finds what would keep a process from working with a database. It changes nothing.

use piste_connector::{ReadPosition, UNPREPARED, gap, not_a_table};
use piste_home::Host;
use piste_model::{Error, Result, SlotStatus, TableName};
use uuid::Uuid;

use crate::catalog::queries::{self, LEAVES};
use crate::client::{Client, Purpose};
use crate::event_trigger::TriggerState;
use crate::requirements::{SLOTS_FOR_NEW_CAPTURE, server_problems};
use crate::schemas::{MAY_CREATE_SQL, schema_script};
use crate::setup_steps::{SetupStep, source_steps, target_steps};
use crate::source::publication::Publication;
use crate::source::slot::{Slot, slot_name};
use crate::source::{history, standbys};
use crate::sql;
use crate::versions::LOGS_GENERATED_COLUMNS;

/// All that keeps a capture from starting on these tables.
pub async fn check_source(host: &Host, tables: &[TableName]) -> Result<Vec<Error>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    let needed_slots = if tables.is_empty() { 0 } else { SLOTS_FOR_NEW_CAPTURE };
    let mut problems = server_problems(client, needed_slots).await?;
    if problems.is_empty()
        && client.is_pooled()
        && let Err(error) = Client::connect(&client.host, "piste", Purpose::Replication).await
    {
        problems.push(error);
    }
    problems.extend(setup_problems(client, host, &source_steps(), "source").await?);
    if let Err(error) = TriggerState::of(client).await {
        problems.push(error);
    }
    let unreadable = "SELECT nspname, relname FROM pg_class c \
                      JOIN pg_namespace n ON n.oid = relnamespace \
                      WHERE NOT has_table_privilege(c.oid, 'SELECT')";
    for [schema, table] in client.texts(unreadable).await? {
        let table = TableName::new(schema, table);
        if tables.contains(&table) {
            problems.push(missing_privilege(host, "SELECT", &sql::table(&table)));
        }
    }
    Ok(problems)
}

/// Why this login could not put these tables in a new publication, if it could not.
pub async fn check_may_publish(host: &Host, tables: &[TableName]) -> Result<Option<Error>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    let of_others = "SELECT nspname, relname FROM pg_class c \
                     JOIN pg_namespace n ON n.oid = relnamespace \
                     WHERE relkind IN ('r', 'p') AND NOT pg_has_role(relowner, 'USAGE')";
    let of_others = client.texts(of_others).await?;
    let mut names = of_others.into_iter().map(|[schema, table]| TableName::new(schema, table));
    Ok(names.find(|name| tables.contains(name)).map(|name| {
        Error::config(format!("only its owner may publish {name}, and {} is not that", host.user))
            .advice("Add script=1 for all the SQL that a DBA has to run")
    }))
}

/// All that keeps an apply from starting, and from creating these tables in these schemas.
pub async fn check_target(
    host: &Host,
    schemas: &[&str],
    tables: &[TableName],
) -> Result<Vec<Error>> {
    let client = &mut Client::connect(host, "piste", Purpose::Target).await?;
    let mut problems = setup_problems(client, host, &target_steps(), "target").await?;
    for schema in schemas {
        let sql = format!(
            "SELECT has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE') \
             FROM pg_namespace WHERE nspname = {}",
            sql::literal(schema)
        );
        let script = schema_script(host, schema).join(" ");
        let schema = sql::name(schema);
        match client.texts(&sql).await?.pop() {
            Some([is_usable]) if is_usable == "t" => {}
            Some([is_usable]) if is_usable == "f" => {
                problems.push(missing_privilege(
                    host,
                    "USAGE, CREATE",
                    &format!("SCHEMA {schema}"),
                ));
            }
            _ if client.is_true(MAY_CREATE_SQL).await? => {}
            _ => problems.push(Error::config(format!(
                "a target schema is missing, and this login may not create it: run {script}"
            ))),
        }
    }
    let other_relations = "SELECT nspname, relname FROM pg_class c \
                           JOIN pg_namespace n ON n.oid = relnamespace \
                           WHERE relkind NOT IN ('r', 'p')";
    if !tables.is_empty() {
        for [schema, name] in client.texts(other_relations).await? {
            let name = TableName::new(schema, name);
            if tables.contains(&name) {
                problems.push(not_a_table(&name));
            }
        }
    }
    Ok(problems)
}

/// Which of piste's own objects are missing, or closed to this login. `role` is the value of
/// `database=` that prepares them.
async fn setup_problems(
    client: &mut Client,
    host: &Host,
    steps: &[SetupStep],
    role: &str,
) -> Result<Vec<Error>> {
    let mut problems = Vec::new();
    for SetupStep { object, rights, .. } in steps {
        if !object.exists(client).await? {
            let problem =
                format!("the database lacks piste's tables. Run piste prepare database={role}");
            return Ok(vec![Error::config(problem).with_code(UNPREPARED)]);
        }
        if rights.is_empty() {
            continue;
        }
        let conditions: Vec<_> = rights.iter().map(|right| object.has_right_sql(right)).collect();
        if !client.is_true(&format!("SELECT {}", conditions.join(" AND "))).await? {
            problems.push(missing_privilege(host, &sql::list(*rights), &object.grant_target()));
        }
    }
    Ok(problems)
}

fn missing_privilege(host: &Host, rights: &str, object: &str) -> Error {
    let user = sql::name(&host.user);
    Error::config(format!("a privilege is missing: run GRANT {rights} ON {object} TO {user};"))
}

/// The gap that the capture of this trail would stop at, as far as it shows without reading the log.
pub async fn check_history(
    host: &Host,
    capture: u32,
    trail: Uuid,
    position: &ReadPosition,
) -> Result<Option<Error>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    if client.is_standby {
        return Ok(None);
    }
    match history::check(client, &Publication::of_trail(trail), position).await? {
        Ok(_) => Ok(None),
        Err(cause) => Ok(Some(gap(capture, format!("changes were missed: {cause}")))),
    }
}

/// The state of the trail's slot, if it has one.
pub async fn slot_status(host: &Host, trail: Uuid) -> Result<Option<SlotStatus>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    let slot = Slot::named(client, &slot_name(trail)).await?;
    Ok(slot.map(|slot| slot.status()))
}

/// What does not keep a capture from running, and may cost a reload or harm the application.
pub async fn source_warnings(host: &Host, trail: Option<Uuid>) -> Result<Vec<String>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    let slot = trail.map(slot_name);
    let mut warnings = Vec::new();
    warnings.extend(TriggerState::of(client).await?.warning());
    warnings.extend(standbys::synchronous_warning(client).await?);
    warnings.extend(standbys::failover_warnings(host, client, slot.as_deref()).await?);
    if let Some(trail) = trail
        && client.version < LOGS_GENERATED_COLUMNS
    {
        warnings.extend(upgrade_warning(client, &Publication::of_trail(trail)).await?);
    }
    Ok(warnings)
}

/// Warns of the published tables whose writes an upgrade to version 18 would make fail. Nothing can
/// be set before that version that would prevent this.
async fn upgrade_warning(client: &mut Client, publication: &Publication) -> Result<Option<String>> {
    let at_risk = queries::with_tree(&format!(
        "EXISTS (SELECT FROM {LEAVES} AND EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = l.oid AND a.attgenerated <> '' AND NOT a.attisdropped
           AND l.relreplident = 'f'))"
    ));
    let members = publication.members_sql();
    let sql =
        format!("SELECT string_agg(c.oid::regclass::text, ', ') FROM {members} AND {at_risk}");
    let [tables] = client.row(&sql).await?;
    if tables.is_empty() {
        return Ok(None);
    }
    Ok(Some(format!(
        "after an upgrade to PostgreSQL 18, run piste prepare database=source before the \
         application starts. Until then it refuses UPDATE and DELETE on published tables with \
         REPLICA IDENTITY FULL and a generated column: {tables}"
    )))
}
