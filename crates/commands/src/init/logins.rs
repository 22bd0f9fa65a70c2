//! Asks in a terminal for the secrets that the command line has left out.

use piste_connector::NEEDS_PASSWORD;
use piste_databases::{Database, Role};
use piste_home::{SNOWFLAKE, Secret, Settings};
use piste_model::{Error, Result};
use piste_ops::output::block_on;

use super::request::{InitRequest, set_default};
use super::terminal;

/// A line of a key in PEM that needs a passphrase.
const ENCRYPTED_KEY: &str = "BEGIN ENCRYPTED PRIVATE KEY";

pub(super) fn complete(request: &mut InitRequest) -> Result<()> {
    complete_login(Role::Source, &mut request.capture)?;
    complete_login(Role::Target, &mut request.apply)
}

fn complete_login(role: Role, settings: &mut Settings) -> Result<()> {
    let is_snowflake = settings.get("dbtype") == Some(SNOWFLAKE);
    let may_need_none = !settings.lacks_secret()? && !settings.has_secret();
    let demand = if may_need_none { demand_for_password(role, settings)? } else { None };
    if settings.lacks_secret()? || demand.is_some() {
        if !terminal::is_present() {
            let example = if is_snowflake {
                "privatekeyfile=KEY.p8 or target.token=env:NAME".to_owned()
            } else {
                format!("{role}.password=env:NAME, file:PATH or cmd:COMMAND")
            };
            let problem = format!("the {role} needs a secret, and there is no terminal to ask in");
            let error = Error::usage(problem).advice(format!("Add {example}"));
            return Err(demand
                .into_iter()
                .fold(error, |error, demand| error.advice(format!("({demand})"))));
        }
        ask_for_secret(role, settings, is_snowflake)?;
    }
    if terminal::is_present()
        && !settings.is_given("privatekeypassphrase")
        && has_encrypted_key(settings)
    {
        set_secret(settings, "privatekeypassphrase", "Passphrase of the private key: ")?;
    }
    Ok(())
}

/// The error of a server that wants a password which the environment does not have either.
fn demand_for_password(role: Role, settings: &Settings) -> Result<Option<Error>> {
    let connection = settings.connection().map_err(|error| error.context(role))?;
    let outcome = block_on(Database::of(&connection)?.check_may_prepare(role));
    Ok(outcome.err().filter(|error| error.has_code(NEEDS_PASSWORD)))
}

fn ask_for_secret(role: Role, settings: &mut Settings, is_snowflake: bool) -> Result<()> {
    let user = settings.get("user").unwrap_or_default();
    let login = format!("{user} at the {role}, {}", settings.server_name().unwrap_or_default());
    if !is_snowflake {
        return set_secret(settings, "password", &format!("Password of {login}: "));
    }
    let file = terminal::ask(&format!(
        "File with the private key of {login} (or Enter for a token or password): "
    ))?;
    if !file.is_empty() {
        return set_default(settings, "privatekeyfile", &file);
    }
    // Snowflake takes a programmatic access token in place of a password.
    set_secret(settings, "password", "Access token or password: ")
}

fn set_secret(settings: &mut Settings, name: &str, question: &str) -> Result<()> {
    let secret = terminal::ask_secret(question)?;
    if secret.is_empty() {
        return Err(Error::usage(format!("no {name} was typed, and nothing was changed")));
    }
    set_default(settings, name, &Secret::literal(secret))
}

/// A file that cannot be read is reported by the login.
fn has_encrypted_key(settings: &Settings) -> bool {
    let key = settings.get("privatekeyfile").and_then(|file| std::fs::read_to_string(file).ok());
    key.is_some_and(|key| key.contains(ENCRYPTED_KEY))
}
