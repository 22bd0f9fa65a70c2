//! Finds the password for a login: the parameter's, or else as PostgreSQL's own programs do.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use piste_connector::NEEDS_PASSWORD;
use piste_home::Host;
use piste_model::{Error, Result};

/// The permissions of a file's group and of all others.
const OTHERS_PERMISSIONS: u32 = 0o077;

/// A password, and where it is from, for a message.
pub(super) struct Password {
    pub(super) text: String,
    pub(super) origin: String,
}

/// The password. The inner error is for a server that asks for one when there is none.
pub(super) fn find(host: &Host) -> Result<Result<Password>> {
    if !host.password.is_unset() {
        return Ok(Ok(Password { text: host.password.reveal()?, origin: host.password.origin() }));
    }
    if let Some(text) = std::env::var("PGPASSWORD").ok().filter(|text| !text.is_empty()) {
        return Ok(Ok(Password { text, origin: "PGPASSWORD".to_owned() }));
    }
    let file = std::env::var_os("PGPASSFILE").map(PathBuf::from);
    Ok(from_file(file.or_else(|| Some(dirs::home_dir()?.join(".pgpass"))), host))
}

fn from_file(file: Option<PathBuf>, host: &Host) -> Result<Password> {
    let missing = Error::config(format!("the server asks for the password of {}", host.user))
        .with_code(NEEDS_PASSWORD);
    let Some(file) = file.filter(|file| file.exists()) else {
        return Err(missing.advice("Give it in password, PGPASSWORD or ~/.pgpass"));
    };
    let name = file.display().to_string();
    let unreadable = |cause| Error::file("read", &file, &cause);
    if file.metadata().map_err(unreadable)?.permissions().mode() & OTHERS_PERMISSIONS != 0 {
        return Err(
            missing.advice(format!("{name} is passed over, as others may read it: chmod 600 it"))
        );
    }
    let text = std::fs::read_to_string(&file).map_err(unreadable)?;
    let port = host.port.to_string();
    let entry_for = |server| matching_entry(&text, [server, &port, &host.database, &host.user]);
    let for_socket = || entry_for("localhost").filter(|_| host.server.starts_with('/'));
    match entry_for(&host.server).or_else(for_socket) {
        Some(text) => Ok(Password { text, origin: format!("the password in {name}") }),
        None => {
            Err(missing.advice(format!("{name} has no line for it. Add one, or give password")))
        }
    }
}

/// The password on the first line of `host:port:database:user:password` that matches.
fn matching_entry(text: &str, wanted: [&str; 4]) -> Option<String> {
    let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
    lines.map(fields_of).find_map(|mut fields| {
        let matches =
            fields.iter().zip(wanted).all(|(field, value)| field == "*" || field == value);
        (matches && fields.len() > wanted.len()).then(|| fields.swap_remove(wanted.len()))
    })
}

/// Splits a line at its colons. A backslash takes the next character as it is.
fn fields_of(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or(character)),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
#[test]
fn the_first_matching_line_gives_the_password() {
    let text =
        "# *:*:*:*:no\r\n\r\ndb:5432\r\ndb:1:*:*:no\r\n*:5432:shop:rep:a\\:b\\\\\r\n*:*:*:*:last";
    assert_eq!(matching_entry(text, ["db", "5432", "shop", "rep"]).unwrap(), r"a:b\");
    assert_eq!(matching_entry(text, ["db", "5432", "shop", "other"]).unwrap(), "last");
}
