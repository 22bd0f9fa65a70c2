//! Installs piste's objects in a database, and takes an apply's out again.

use std::time::Duration;

use piste_connector::exceptions_table;
use piste_home::{Naming, Snowflake};
use piste_model::{Error, Result};

use crate::SnowflakeTarget;
use crate::checkpoint::NOT_PREPARED;
use crate::client::Session;
use crate::names::{self, Names};
use crate::statements::TableSql;

/// The least that a warehouse runs, and is billed for, once it is woken.
const MIN_AWAKE: Duration = Duration::from_secs(60);

/// For how long each day changes can keep a warehouse awake that suspends after a minute.
pub fn hours_awake_per_day(flush_interval: Duration) -> f64 {
    24.0 * MIN_AWAKE.div_duration_f64(flush_interval.max(MIN_AWAKE))
}

/// Does what is not done yet, and returns what that was. With `script`, returns its SQL instead.
pub async fn prepare_target(settings: &Snowflake, script: bool) -> Result<Vec<String>> {
    let (schema, stage) = (names::own_schema(&settings.database), names::stage(&settings.database));
    let exceptions = exceptions_table::<SnowflakeTarget>();
    let exceptions =
        TableSql::new(&Names::new(&settings.database, 0, "", Naming::Fold), &exceptions);
    let objects = [
        (
            "SCHEMA",
            &schema,
            format!("CREATE SCHEMA IF NOT EXISTS {schema}"),
            "the database",
            "USAGE, CREATE TABLE",
        ),
        (
            "STAGE",
            &stage,
            format!("CREATE STAGE IF NOT EXISTS {stage}"),
            "schema PISTE",
            "READ, WRITE",
        ),
        ("TABLE", &exceptions.target, exceptions.create_target(false), "schema PISTE", "INSERT"),
    ];
    if script {
        let quoted = |name: &str| crate::sql::name(&names::typed_name(name));
        let role = settings.role.as_deref().map_or("<role>".to_owned(), quoted);
        let usable =
            [("DATABASE", Some(&settings.database)), ("WAREHOUSE", settings.warehouse.as_ref())];
        let mut script: Vec<_> = usable
            .iter()
            .filter_map(|(kind, name)| {
                Some(format!("GRANT USAGE ON {kind} {} TO ROLE {role};", quoted((*name)?)))
            })
            .collect();
        script.extend(objects.iter().flat_map(|(kind, name, create, _, rights)| {
            [format!("{create};"), format!("GRANT {rights} ON {kind} {name} TO ROLE {role};")]
        }));
        script.push(format!("-- For each target schema: GRANT USAGE, CREATE TABLE ON SCHEMA <schema> TO ROLE {role};"));
        return Ok(script);
    }
    let session = Session::login(settings).await?;
    let prepare = async {
        let mut actions = Vec::new();
        // Looking first spares a role that only repeats this the right to create.
        for (kind, name, create, within, _) in &objects {
            if session.run_if_exists(&format!("DESCRIBE {kind} {name}")).await?.is_none() {
                session.run(create).await.map_err(|error| {
                    error.config_advice(format!("Grant this role CREATE {kind} on {within}"))
                })?;
                actions.push(format!("created {} {name}", kind.to_lowercase()));
            }
        }
        Ok(actions)
    };
    let actions = prepare.await;
    session.close().await;
    actions
}

/// Drops what piste has made in schema PISTE. The schema stays: DROP would take all else in it too.
pub async fn remove_target(settings: &Snowflake) -> Result<Vec<String>> {
    let (session, schema) =
        (Session::login(settings).await?, names::own_schema(&settings.database));
    let remove = async {
        let Some(tables) =
            session.run_if_exists(&format!("SHOW TABLES IN SCHEMA {schema}")).await?
        else {
            return Ok(Vec::new());
        };
        let is_own = |name: &&str| {
            name.starts_with("APPLY_") || ["EXCEPTIONS", "MERGE_STATISTICS"].contains(name)
        };
        let mut statements: Vec<_> = tables
            .rows()
            .filter_map(|row| row.get("name"))
            .filter(is_own)
            .map(|name| format!("DROP TABLE {schema}.{}", crate::sql::name(name)))
            .collect();
        statements.push(format!("DROP STAGE IF EXISTS {}", names::stage(&settings.database)));

        for statement in &statements {
            session.run(statement).await?;
        }
        Ok(statements)
    };
    let statements = remove.await;
    session.close().await;
    statements
}

/// All that keeps an apply from starting, and from creating tables in these schemas.
pub async fn check_target(settings: &Snowflake, schemas: &[&str]) -> Result<Vec<Error>> {
    let (session, database) =
        (Session::login(settings).await?, crate::sql::name(&names::typed_name(&settings.database)));
    let own = [(format!("STAGE {}", names::stage(&settings.database)), NOT_PREPARED.to_owned())];
    let others =
        schemas.iter().map(|schema| format!("SCHEMA {database}.{}", crate::sql::name(schema)));
    let role = settings.role.as_deref().unwrap_or("<role>");
    let others = others.map(|schema| {
        (
            schema.clone(),
            format!("Run CREATE {schema}; GRANT USAGE, CREATE TABLE ON {schema} TO ROLE {role};"),
        )
    });
    let mut problems = Vec::new();
    for (object, way_out) in own.into_iter().chain(others) {
        problems.extend(match session.run_if_exists(&format!("DESCRIBE {object}")).await {
            Ok(None) => Some(
                Error::config(format!("{object} does not exist, or this role may not use it"))
                    .advice(way_out),
            ),
            outcome => outcome.err(),
        });
    }
    session.close().await;
    Ok(problems)
}
