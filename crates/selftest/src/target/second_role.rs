//! Asks Snowflake what a role may do with objects that it does not own.
//!
//! The role is one that the user has already. It gets grants only on scratch objects, which end
//! with them.

use piste_model::{Error, Result};
use piste_snowflake::sql::literal;

use crate::context::Context;
use crate::report::Check;
use crate::session::Session;

/// The second role's session, and one of the role that owns the scratch objects.
pub(super) struct SecondRole<'a> {
    /// Quoted.
    name: String,
    session: Session<'a>,
    owner: Session<'a>,
}

pub(super) fn run(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let Some(mut role) = SecondRole::admit(context, &context.schema())? else {
        let advice = "not run. Add secondrole=ROLE, with another of this user's roles that has \
                      USAGE on the database and the warehouse";
        checks.push(Check::fact("second_role", Ok(advice.to_owned())));
        return Ok(());
    };
    checks.push(Check::fact("second_role.describe", describe_with_insert(context, &mut role)));
    checks.push(Check::of("second_role.changes_in_view", changes_in_view(context, &mut role)));
    Ok(())
}

impl<'a> SecondRole<'a> {
    /// Lets the second role use a scratch schema. `None` if the user has named no such role.
    pub(super) fn admit(context: &'a Context, schema: &str) -> Result<Option<Self>> {
        let Some(name) = &context.second_role else { return Ok(None) };
        let database = context.database()?;
        let mut role = Self {
            name: database.quote_name(name),
            session: Session::open_with_role(context, name)?,
            owner: Session::open(context)?,
        };
        role.grant("USAGE", "SCHEMA", &database.quote_name(schema))?;
        Ok(Some(role))
    }

    pub(super) fn grant(&mut self, privilege: &str, kind: &str, object: &str) -> Result<()> {
        self.owner.run(&format!("GRANT {privilege} ON {kind} {object} TO ROLE {}", self.name))
    }

    /// Fails unless an object still has a grant of this privilege.
    pub(super) fn require_grant(
        &mut self,
        privilege: &str,
        kind: &str,
        object: &str,
    ) -> Result<()> {
        let grants = self.owner.query(&format!("SHOW GRANTS ON {kind} {object}"))?;
        if !grants.iter().flatten().flatten().any(|cell| cell == privilege) {
            return Err(Error::data(format!("{object} has lost its grant of {privilege}")));
        }
        Ok(())
    }

    /// Fails unless the role finds so many rows in a view, though it may not read the `table`
    /// behind that.
    pub(super) fn require_rows(&mut self, view: &str, table: &str, expected: usize) -> Result<()> {
        self.require_unreadable(table)?;
        let found = self.session.count(view)?;
        if found != expected {
            let role = &self.name;
            return Err(Error::data(format!(
                "{role} finds {found} rows in {view}, not {expected}"
            )));
        }
        Ok(())
    }

    /// A role that may read a scratch table without a grant shows nothing about what one allows.
    fn require_unreadable(&mut self, table: &str) -> Result<()> {
        if self.session.refusal_of(&format!("SELECT 1 FROM {table} LIMIT 1"))?.is_some() {
            return Ok(());
        }
        let problem = format!("{} may read {table} without a grant of the self-test's", self.name);
        Err(Error::config(problem).advice(
            "Give a secondrole that does not inherit the first role, and has no future grants on \
             the database's tables",
        ))
    }
}

/// The printed grants include SELECT on `PISTE.EXCEPTIONS`, in case INSERT is not enough.
fn describe_with_insert(context: &Context, role: &mut SecondRole<'_>) -> Result<String> {
    let table = context.quoted_table("granted")?;
    role.owner.run(&format!("CREATE TABLE {table} (ID NUMBER(9,0))"))?;
    role.grant("INSERT", "TABLE", &table)?;
    role.require_unreadable(&table)?;
    Ok(match role.session.refusal_of(&format!("DESCRIBE TABLE {table}"))? {
        None => "DESCRIBE TABLE works with INSERT alone".to_owned(),
        Some(refusal) => format!("DESCRIBE TABLE needs more than INSERT: {refusal}"),
    })
}

/// The view of another writer's table reads CHANGES from a stream's offset. Its readers have no
/// grant on the table or the stream.
fn changes_in_view(context: &Context, role: &mut SecondRole<'_>) -> Result<()> {
    let table = context.quoted_table("hidden")?;
    let stream = context.quoted_table("hidden_stream")?;
    let view = context.quoted_table("hidden_view")?;
    let changes =
        format!("CHANGES (INFORMATION => APPEND_ONLY) AT (STREAM => {})", literal(&stream));
    for statement in [
        format!("CREATE TABLE {table} (ID NUMBER(9,0))"),
        format!("CREATE STREAM {stream} ON TABLE {table} APPEND_ONLY = TRUE"),
        format!("CREATE VIEW {view} AS SELECT ID FROM {table} {changes}"),
        format!("INSERT INTO {table} VALUES (1), (2)"),
    ] {
        role.owner.run(&statement)?;
    }
    role.grant("SELECT", "VIEW", &view)?;
    role.require_rows(&view, &table, 2)
}
