//! The schema and tables that piste keeps in a source or a target, and the rights on them.

use piste_connector::exceptions_table;
use piste_model::Result;

use crate::client::Client;
use crate::sql;
use crate::target::{PostgresTarget, create_sql};

/// One object to create.
pub(crate) struct SetupStep {
    pub(crate) object: OwnObject,
    pub(crate) create_sql: String,
    /// The privileges that piste's login needs on it.
    pub(crate) rights: &'static [&'static str],
}

/// The schema `piste`, or a table in it.
#[derive(Clone, Copy)]
pub(crate) enum OwnObject {
    Schema,
    Table(&'static str),
}

/// The table in which each capture notes its trail's last change.
pub(crate) const TRAILS_TABLE: OwnObject = OwnObject::Table("trails");

const READ_AND_WRITE: &[&str] = &["SELECT", "INSERT", "UPDATE", "DELETE"];

impl OwnObject {
    /// An SQL condition: it exists.
    pub(crate) fn exists_sql(self) -> String {
        match self {
            Self::Schema => "to_regnamespace('piste') IS NOT NULL".to_owned(),
            Self::Table(name) => format!(
                "EXISTS (SELECT FROM pg_tables WHERE schemaname = 'piste' AND tablename = '{name}')"
            ),
        }
    }

    pub(crate) async fn exists(self, client: &mut Client) -> Result<bool> {
        client.is_true(&format!("SELECT {}", self.exists_sql())).await
    }

    /// An SQL condition: the login has this privilege on it.
    pub(crate) fn has_right_sql(self, right: &str) -> String {
        match self {
            Self::Schema => format!("has_schema_privilege('piste', '{right}')"),
            Self::Table(name) => format!(
                "(SELECT has_table_privilege(oid, '{right}') FROM pg_class \
                 WHERE relnamespace = to_regnamespace('piste') \
                 AND 'piste.' || relname = 'piste.{name}')"
            ),
        }
    }

    /// How a GRANT names it.
    pub(crate) fn grant_target(self) -> String {
        match self {
            Self::Schema => "SCHEMA piste".to_owned(),
            Self::Table(name) => format!("piste.{name}"),
        }
    }

    /// What to tell the operator once it is created.
    pub(crate) fn created_message(self) -> String {
        match self {
            Self::Schema => "created schema piste".to_owned(),
            Self::Table(name) => format!("created table piste.{name}"),
        }
    }
}

fn schema_step(rights: &'static [&'static str]) -> SetupStep {
    let create_sql = "CREATE SCHEMA IF NOT EXISTS piste".to_owned();
    SetupStep { object: OwnObject::Schema, create_sql, rights }
}

pub(crate) fn source_steps() -> [SetupStep; 3] {
    let events = "CREATE TABLE IF NOT EXISTS piste.events \
                  (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body jsonb NOT NULL)";
    let trails = "CREATE TABLE IF NOT EXISTS piste.trails \
                  (trail uuid PRIMARY KEY, last_change pg_lsn NOT NULL)";
    [
        schema_step(&["USAGE"]),
        SetupStep { object: OwnObject::Table("events"), create_sql: events.into(), rights: &[] },
        SetupStep { object: TRAILS_TABLE, create_sql: trails.into(), rights: READ_AND_WRITE },
    ]
}

pub(crate) fn target_steps() -> [SetupStep; 3] {
    let checkpoints = "CREATE TABLE IF NOT EXISTS piste.checkpoints \
                       (name text PRIMARY KEY, format_version integer NOT NULL, \
                       epoch bigint NOT NULL, commit_number bigint NOT NULL, state text)";
    let exceptions = create_sql(&exceptions_table::<PostgresTarget>(), &[], &[]);
    [
        schema_step(&["USAGE", "CREATE"]),
        SetupStep {
            object: OwnObject::Table("checkpoints"),
            create_sql: checkpoints.into(),
            rights: READ_AND_WRITE,
        },
        SetupStep {
            object: OwnObject::Table("exceptions"),
            create_sql: exceptions,
            rights: &["INSERT"],
        },
    ]
}

/// The statements with which a DBA creates the objects, and grants the user its rights on them.
pub(crate) fn script(steps: &[SetupStep], user: &str) -> Vec<String> {
    let user = sql::name(user);
    let mut statements = Vec::new();
    for step in steps {
        statements.push(format!("{};", step.create_sql));
        if !step.rights.is_empty() {
            let rights = sql::list(step.rights);
            statements.push(format!("GRANT {rights} ON {} TO {user};", step.object.grant_target()));
        }
    }
    statements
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
