//! Finds what would keep a process from starting, without changing anything.

use piste_connector::UNPREPARED;
use piste_model::{Error, Result, TableName};

use crate::connection::Connection;
use crate::limits::database_refusal;
use crate::readiness::check_prepared;
use crate::schemas::{self, PRIVILEGES};
use crate::server::Server;
use crate::sql;

/// The kinds of thing on which a privilege is granted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Securable {
    Object,
    Schema,
    Database,
}

impl Securable {
    fn keyword(self) -> &'static str {
        match self {
            Self::Object => "OBJECT",
            Self::Schema => "SCHEMA",
            Self::Database => "DATABASE",
        }
    }
}

/// Gathers the problems that are found over one connection.
struct Checker {
    connection: Connection,
    problems: Vec<Error>,
}

impl Checker {
    async fn connect(server: &Server) -> Result<Self> {
        Ok(Self { connection: server.connect().await?, problems: Vec::new() })
    }

    /// Adds a problem, with the GRANT that fixes it, unless the user has all these privileges.
    async fn require(
        &mut self,
        privileges: &[&str],
        securable: Securable,
        quoted_name: &str,
    ) -> Result<()> {
        let class = securable.keyword();
        let test = |privilege| format!("HAS_PERMS_BY_NAME(@P1, N'{class}', N'{privilege}')");
        let query = format!("SELECT {}", sql::list(privileges.iter().map(test)));
        let held = self.connection.row(&query, &[&quoted_name]).await?;
        let mut missing = Vec::new();
        for (index, privilege) in privileges.iter().enumerate() {
            if !matches!(held.optional::<i32>(index), Ok(Some(1))) {
                missing.push(privilege);
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        let on = match securable {
            Securable::Database => String::new(),
            _ => format!(" ON {class}::{quoted_name}"),
        };
        self.problems.push(Error::config(format!(
            "a privilege is missing: run GRANT {}{on} TO {};",
            sql::list(missing),
            sql::name(&self.connection.user)
        )));
        Ok(())
    }

    /// Adds a problem unless piste's tables are there, and the user may write them.
    async fn require_own_tables(&mut self) -> Result<()> {
        let query = "SELECT OBJECT_ID(@P1 + N'.checkpoints')";
        if self.connection.finds_id(query, &[&"piste"]).await? {
            return self.require(&PRIVILEGES, Securable::Schema, &sql::name("piste")).await;
        }
        let problem = "the database lacks piste's tables, or this login may not see them. \
                       Run piste prepare database=target";
        self.problems.push(Error::config(problem).with_code(UNPREPARED));
        Ok(())
    }

    /// Adds a problem unless the user may write and alter the schema's tables, or create it.
    async fn require_target_schema(&mut self, schema: &str) -> Result<()> {
        if schemas::exists(&mut self.connection, schema).await? {
            return self.require(&PRIVILEGES, Securable::Schema, &sql::name(schema)).await;
        }
        if !schemas::may_create(&mut self.connection).await? {
            let remedy = schemas::remedy(&self.connection.user, schema);
            self.problems.push(Error::config(format!(
                "a target schema is missing, and this login may not create it: run {remedy}"
            )));
        }
        Ok(())
    }
}

/// Returns what would keep a capture from reading these tables.
pub async fn check_source(server: &Server, tables: &[TableName]) -> Result<Vec<Error>> {
    let mut checker = Checker::connect(server).await?;
    if let Some(refusal) = database_refusal(&mut checker.connection).await? {
        return Ok(vec![refusal]);
    }
    match check_prepared(&mut checker.connection).await {
        Ok(()) => {
            checker.require(&["SELECT"], Securable::Schema, "cdc").await?;
            checker.require(&["SELECT", "INSERT", "DELETE"], Securable::Schema, "piste").await?;
        }
        Err(problem) => checker.problems.push(problem),
    }
    for table in tables {
        checker.require(&["SELECT"], Securable::Object, &sql::table(table)).await?;
    }
    Ok(checker.problems)
}

/// Returns what would keep an apply from creating and writing these tables in these schemas.
pub async fn check_target(
    server: &Server,
    schemas: &[&str],
    tables: &[TableName],
) -> Result<Vec<Error>> {
    let mut checker = Checker::connect(server).await?;
    checker.require_own_tables().await?;
    for schema in schemas {
        checker.require_target_schema(schema).await?;
    }
    if !schemas.is_empty() {
        let database = sql::name(server.database());
        checker.require(&["CREATE TABLE"], Securable::Database, &database).await?;
    }
    if !tables.is_empty() {
        let other_objects = "SELECT SCHEMA_NAME(schema_id), name FROM sys.objects WITH (NOLOCK) \
                             WHERE type <> 'U' AND is_ms_shipped = 0";
        for row in checker.connection.rows(other_objects, &[]).await? {
            let name = TableName::new(row.get::<&str>(0)?, row.get::<&str>(1)?);
            if tables.contains(&name) {
                checker.problems.push(piste_connector::not_a_table(&name));
            }
        }
    }
    Ok(checker.problems)
}
