//! `prepare database=` readies a database, and `remove database=` takes piste's objects out.

use piste_databases::{Database, PrepareMode, Removal, Role, SnapshotIsolation};
use piste_home::{Connection, Home, Settings, Subject};
use piste_model::{Error, Result};
use piste_ops::output::{Output, block_on};
use serde_json::{Value, json};

use crate::parameters::Parameters;
use crate::results::print_script;

/// A database that a command line names, with `database=` and the parameters of a connection.
pub(crate) struct GivenDatabase {
    pub(crate) role: Role,
    settings: Settings,
}

impl GivenDatabase {
    pub(crate) fn parse(home: &Home, mut parameters: Parameters) -> Result<Self> {
        if parameters.has("process") {
            return Err(Error::usage("a process names its database with dbname, not database"));
        }
        let role_name = parameters.take("database").unwrap_or_default().to_lowercase();
        let (role, subject) = match role_name.as_str() {
            "source" => (Role::Source, Subject::Source),
            "target" => (Role::Target, Subject::Target),
            _ => {
                return Err(Error::usage(format!(
                    "database must be source or target, not '{role_name}'; its name goes in dbname"
                )));
            }
        };
        let mut settings = home.new_settings(subject);
        parameters.apply_to_new(&mut settings)?;
        Ok(Self { role, settings })
    }

    pub(crate) fn connection(&self) -> Result<Connection> {
        self.settings.connection()
    }

    fn name(&self) -> &str {
        self.settings.get("dbname").unwrap_or_default()
    }

    fn json_with(&self, actions: &[String]) -> Value {
        json!({ "database": self.role.to_string(), "dbname": self.name(), "actions": actions })
    }
}

pub fn prepare(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    let mode =
        if parameters.take_switch("script")? { PrepareMode::Script } else { PrepareMode::Execute };
    let snapshots = take_snapshot_isolation(&mut parameters)?;
    let given = GivenDatabase::parse(home, parameters)?;
    let actions =
        block_on(Database::of(&given.connection()?)?.prepare(given.role, mode, snapshots))?;
    if mode == PrepareMode::Script {
        return print_script(&actions, output);
    }
    let done =
        if actions.is_empty() { "nothing was left to do".to_owned() } else { actions.join(", ") };
    let text = format!("Prepared {} as a {}: {done}", given.name(), given.role);
    output.result(&given.json_with(&actions), text)
}

pub(crate) fn take_snapshot_isolation(parameters: &mut Parameters) -> Result<SnapshotIsolation> {
    let allows =
        !parameters.has("snapshotisolation") || parameters.take_switch("snapshotisolation")?;
    Ok(if allows { SnapshotIsolation::Allow } else { SnapshotIsolation::LeaveAsItIs })
}

pub fn remove(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    let removal = take_removal(&mut parameters)?;
    let given = GivenDatabase::parse(home, parameters)?;
    if removal == Removal::Forced && given.role == Role::Target {
        return Err(Error::usage("force has no effect with database=target"));
    }
    let connection = given.connection()?;
    if removal != Removal::Careful && !given.settings.database_type()?.has_removal_options {
        return Err(removal_options_refused(home));
    }
    let actions = block_on(Database::of(&connection)?.remove(given.role, removal))?;
    if removal == Removal::Script {
        return print_script(&actions, output);
    }
    let mut text = format!("{} is no longer a {}", given.name(), given.role);
    for action in &actions {
        text += &format!("\n  {action}");
    }
    output.result(&given.json_with(&actions), text)
}

fn take_removal(parameters: &mut Parameters) -> Result<Removal> {
    let script = parameters.take_switch("script")?;
    let force = parameters.take_switch("force")?;
    if script && force {
        Err(Error::usage("give script or force, not both"))
    } else if script {
        Ok(Removal::Script)
    } else if force {
        Ok(Removal::Forced)
    } else {
        Ok(Removal::Careful)
    }
}

fn removal_options_refused(home: &Home) -> Error {
    let types = home.database_types().iter().filter(|database| database.has_removal_options);
    let names: Vec<_> = types.map(|database| database.name).collect();
    Error::usage(format!("remove takes script and force only with dbtype={}", names.join(" or ")))
}
