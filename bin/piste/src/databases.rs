//! `prepare database=` and `remove database=`.

use piste_databases::{Removal, Role};
use piste_home::{Settings, Subject};
use piste_model::{Error, Result};
use serde_json::json;

use crate::parameters::Parameters;
use piste_ops::output::{Output, block_on};

/// The role as it is printed, and as a type; and the connection's settings.
pub(crate) fn database(
    home: &piste_home::Home,
    mut parameters: Parameters,
) -> Result<(String, Role, Settings)> {
    let name = parameters.take("database").unwrap_or_default().to_lowercase();
    let (role, subject) = match name.as_str() {
        _ if parameters.has("process") => {
            return Err(Error::usage("a process names its database with dbname, not database"));
        }
        "source" => (Role::Source, Subject::Source),
        "target" => (Role::Target, Subject::Target),
        _ => {
            return Err(Error::usage(format!(
                "database must be source or target, not '{name}'; its name goes in dbname"
            )));
        }
    };
    let mut settings = home.new_settings(subject);
    parameters.apply_to(&mut settings).map(|()| (name, role, settings))
}

pub(crate) fn print_script(statements: &[String], output: &mut Output) -> Result<()> {
    output.result(&json!({ "script": statements }), statements.join("\n"))
}

pub(crate) fn prepare(
    home: &piste_home::Home,
    mut parameters: Parameters,
    output: &mut Output,
) -> Result<()> {
    let script = parameters.take_switch("script")?;
    let (role_name, role, settings) = database(home, parameters)?;
    let actions = block_on(piste_databases::Database::of(&settings.connection()?)?.prepare(
        role,
        if script {
            piste_databases::PrepareMode::Script
        } else {
            piste_databases::PrepareMode::Execute
        },
    ))?;
    if script {
        return print_script(&actions, output);
    }
    let name = settings.get("dbname").unwrap_or_default();
    let done =
        if actions.is_empty() { "nothing was left to do".to_owned() } else { actions.join(", ") };
    output.result(
        &json!({ "database": role_name, "dbname": name, "actions": actions }),
        format!("Prepared {name} as a {role_name}: {done}"),
    )
}

pub(crate) fn remove(
    home: &piste_home::Home,
    mut parameters: Parameters,
    output: &mut Output,
) -> Result<()> {
    let removal = match (parameters.take_switch("script")?, parameters.take_switch("force")?) {
        (true, true) => return Err(Error::usage("give script or force, not both")),
        (true, false) => Removal::Script,
        (false, true) => Removal::Forced,
        (false, false) => Removal::Careful,
    };
    let (role_name, role, settings) = database(home, parameters)?;
    if removal == Removal::Forced && role == Role::Target {
        return Err(Error::usage("force has no effect with database=target"));
    }
    settings.connection()?;
    if removal != Removal::Careful && !settings.database_type()?.has_removal_options {
        return Err(Error::usage("remove takes script and force only with dbtype=postgres"));
    }
    let actions =
        block_on(piste_databases::Database::of(&settings.connection()?)?.remove(role, removal))?;
    if removal == Removal::Script {
        return print_script(&actions, output);
    }
    let name = settings.get("dbname").unwrap_or_default();
    let text = [format!("{name} is no longer a {role_name}")]
        .iter()
        .chain(&actions)
        .cloned()
        .collect::<Vec<_>>()
        .join("\n  ");
    output.result(&json!({ "database": role_name, "dbname": name, "actions": actions }), text)
}
