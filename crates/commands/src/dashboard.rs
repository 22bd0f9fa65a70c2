//! `dashboard` serves a page that shows the home's pipelines.

use std::net::SocketAddr;
use std::time::Duration;

use piste_dashboard::Access;
use piste_home::{Home, Secret};
use piste_model::{Error, Result};
use piste_ops::Signals;
use piste_ops::output::Output;
use serde_json::json;

use crate::flag_values::parse_listen_address;

/// Nothing limits the guesses at a token, so it has to be long.
const MIN_TOKEN_CHARS: usize = 16;

/// The flags of `piste dashboard`.
#[derive(clap::Args)]
pub struct DashboardFlags {
    /// A port of loopback, or ADDRESS:PORT; with port 0 the system picks one
    #[arg(long, value_name = "ADDRESS", default_value = "9465", value_parser = parse_listen_address)]
    listen: SocketAddr,
    #[command(flatten)]
    access: AccessFlags,
}

// The flags that say who may see the dashboard. clap would show a doc comment here in the help.
#[derive(clap::Args)]
pub(crate) struct AccessFlags {
    /// The dashboard's password, as env:NAME, file:PATH or cmd:COMMAND; needed beyond loopback
    #[arg(long, value_name = "SECRET")]
    token: Option<String>,
    /// A further host name under which the dashboard is reached; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
}

impl AccessFlags {
    pub(crate) fn is_given(&self) -> bool {
        self.token.is_some() || !self.allow_host.is_empty()
    }

    pub(crate) fn access(&self) -> Result<Access> {
        let token =
            self.token.as_ref().map(|text| Secret::parse("--token", text).reveal()).transpose()?;
        if token.as_ref().is_some_and(|token| token.chars().count() < MIN_TOKEN_CHARS) {
            return Err(Error::config(format!(
                "--token needs at least {MIN_TOKEN_CHARS} characters"
            )));
        }
        Ok(Access { token, host_names: self.allow_host.clone(), has_open_metrics: false })
    }
}

/// Serves until a signal comes.
pub fn run(home: &Home, flags: &DashboardFlags, output: &mut Output) -> Result<()> {
    let access = flags.access.access()?;
    if access.lacks_token_for(flags.listen) {
        return Err(Error::usage("beyond loopback the dashboard needs a token")
            .advice("Put a long random text in a file, and add --token file:PATH"));
    }
    let signals = Signals::catch()?;
    let url = piste_dashboard::url_of(piste_dashboard::serve(home, flags.listen, access)?);
    output.result(&json!({ "url": url }), format!("The dashboard is at {url}"))?;
    output.flush()?;
    while !signals.came_within(Duration::from_secs(3600)) {}
    Ok(())
}
