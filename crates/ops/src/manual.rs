//! Each program writes its own man page and shell completions, for a package to hold.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use clap::error::{ContextKind, ContextValue};
use clap_complete::Shell;
use piste_home::may_hold_secret;

/// Parses the command line.
///
/// If `PISTE_WRITE_MANUAL` names a folder, writes the manual into that instead, and exits.
pub fn parse_arguments<A: clap::Parser>() -> A {
    if let Some(folder) = std::env::var_os("PISTE_WRITE_MANUAL") {
        match write_manual(A::command(), folder.as_ref()) {
            Ok(()) => std::process::exit(0),
            Err(cause) => clap::Error::from(cause).exit(),
        }
    }
    A::try_parse().unwrap_or_else(|error| without_secrets(error).exit())
}

/// Takes a word that may hold a secret out of an error, along with the tips that repeat it.
fn without_secrets(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue]
    {
        if matches!(error.get(kind), Some(ContextValue::String(word)) if may_hold_secret(word)) {
            error.insert(kind, ContextValue::String("********".to_owned()));
            error.remove(ContextKind::Suggested);
        }
    }
    error
}

/// Writes the completions and man pages into `share`, laid out like `/usr/share`.
fn write_manual(mut command: clap::Command, share: &Path) -> io::Result<()> {
    let name = command.get_name().to_owned();
    let completion_files = [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Zsh, format!("zsh/site-functions/_{name}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
    ];
    for (shell, file) in completion_files {
        let path = share.join(file);
        fs::create_dir_all(path.parent().unwrap_or(share))?;
        clap_complete::generate(shell, &mut command, &name, &mut File::create(path)?);
    }
    fs::create_dir_all(share.join("man/man1"))?;
    clap_mangen::generate_to(command, share.join("man/man1"))
}
