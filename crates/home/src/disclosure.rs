//! Keeps a secret that was typed in the wrong place out of messages.

use piste_model::{Error, Result};

/// Parameters whose values are the user's own SQL, and may hold any text.
const SQL_PARAMETERS: [&str; 3] = ["map", "filter", "subset"];
/// Parameters that may be given a connection's URL.
pub(crate) const URL_PARAMETERS: [&str; 7] =
    ["url", "uri", "dsn", "server", "host", "source", "target"];

/// Whether a name is that of a secret, here or in another tool.
pub(crate) fn names_secret(name: &str) -> bool {
    let name = name.trim().to_lowercase();
    let endings = [
        "password",
        "pwd",
        "passphrase",
        "token",
        "privatekey",
        "secret",
        "secretkey",
        "accesskey",
        "trailkey",
        "readkey",
    ];
    endings.iter().any(|ending| name.ends_with(ending))
}

/// Whether a word of a command line has the form of a parameter, of a URL, or of a flag with its
/// token.
pub fn may_hold_secret(word: &str) -> bool {
    let is_glued_token =
        word.strip_prefix("--token").is_some_and(|rest| rest.len() > 1 && !rest.starts_with(" <"));
    word.contains(['=', '@']) || word.contains("://") || is_glued_token
}

/// Refuses a value that holds a secret although its parameter is one that is printed.
pub fn check_hides_no_secret(name: &str, value: &str) -> Result<()> {
    let own_name = name.rsplit('.').next().unwrap_or(name);
    let is_url = value.contains("://");
    if names_secret(name)
        || SQL_PARAMETERS.contains(&own_name)
        || (is_url && own_name == "trailstore")
        || (is_url && URL_PARAMETERS.contains(&own_name))
    {
        return Ok(());
    }
    let shown_name = shown_name(name);
    if is_url && value.contains('@') {
        return Err(Error::usage(format!("{shown_name} is given a URL: give that as url=")));
    }
    if holds_secret_parameter(value) {
        return Err(Error::usage(format!(
            "the value of {shown_name} holds further parameters: give each as a word of its own, \
             with no quotes round them all"
        )));
    }
    Ok(())
}

/// Whether a value has something like `password=` within it.
pub(crate) fn holds_secret_parameter(value: &str) -> bool {
    value.rsplit('=').skip(1).any(names_secret)
}

/// A parameter's name for a message, unless it may be a part of a secret.
pub fn shown_name(typed: &str) -> &str {
    if typed.split('.').all(is_plain_name) { typed } else { "a parameter" }
}

/// Whether a name is spelled as those of parameters are, which a key or token hardly is.
pub(crate) fn is_plain_name(name: &str) -> bool {
    name.len() <= 32 && name.chars().all(|c| c.is_ascii_alphabetic() || c == '_')
}
