//! The command line. The doc comments of its commands and arguments are the program's help.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use piste_commands::Parameters;
use piste_commands::compare::CompareFlags;
use piste_commands::dashboard::DashboardFlags;
use piste_commands::status::StatusFlags;
use piste_commands::supervise::SuperviseFlags;
use piste_model::Result;

/// Configures and inspects piste, which replicates SQL Server and PostgreSQL to Snowflake and to each other.
///
/// piste-capture, piste-apply and piste-merge do the work.
#[derive(Parser)]
#[command(
    name = "piste",
    disable_help_subcommand = true,
    version,
    after_help = "Example:\n  piste init source=postgres://rep@db1/shop target=postgres://rep@db2/copy"
)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// The folder that holds configuration and state [default: the user's data directory]
    #[arg(long, global = true, env = "PISTE_HOME", value_name = "FOLDER")]
    pub(crate) home: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

/// The words after a command, which most commands take as `name=value` parameters.
#[derive(Args)]
pub(crate) struct Words {
    /// Parameters; names are in any letter case
    #[arg(value_name = "NAME=VALUE")]
    pub(crate) words: Vec<String>,
}

impl Words {
    pub(crate) fn parameters(&self) -> Result<Parameters> {
        Parameters::parse(&self.words)
    }

    /// Whether the first word is `channel`.
    pub(crate) fn is_about_channel(&self) -> bool {
        self.words.first().is_some_and(|word| word.trim().eq_ignore_ascii_case("channel"))
    }

    /// The parameters after the word `channel`.
    pub(crate) fn channel_parameters(&self) -> Result<Parameters> {
        Parameters::parse(&self.words[1..])
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Check a source and a target, show the plan, and set up a pipeline between them
    #[command(after_help = "Examples:
  piste init source=sqlserver://rep@db.example.com/shop target=snowflake://rep@acme-prod/DWH tables=dbo.%
  piste init source=postgres://rep@db1/shop target=postgres://rep@db2/copy source.password=env:PASSWORD --yes

tables= takes masks, and defaults to all tables. Any parameter of a capture or an apply may follow;
put source. or target. before one that could be for either. script=1 prints the SQL for a DBA.")]
    Init {
        #[command(flatten)]
        words: Words,
        /// Do not ask before changing the databases
        #[arg(long, short)]
        yes: bool,
    },
    /// Serve a page with the state, lag, tables and problems of all pipelines
    #[command(after_help = "Example:\n  piste dashboard --listen 8080")]
    Dashboard(DashboardFlags),
    /// Ready a database, or store a new process or channel
    #[command(after_help = "Examples:
  piste prepare database=source dbtype=mssql server=db dbname=shop user=rep password=env:PASSWORD
  piste prepare process=capture id=1 name=shop dbtype=mssql ... 'dmlinclude=dbo.%' 'loadinclude=dbo.%'
  piste prepare process=apply id=1 capturename=shop dbtype=snowflake account=acme-prod ...
  piste prepare channel id=1 type=email server=smtp.example.com from=piste@example.com to=ops@example.com")]
    Prepare(Words),
    /// Change a process from its next start on; an empty value unsets a parameter
    #[command(after_help = "Example:\n  piste alter process=apply id=1 flushinterval=900")]
    Alter(Words),
    /// Print the parameters of a process, with defaults and without secrets
    #[command(after_help = "Example:\n  piste show process=capture id=1")]
    Show(Words),
    /// Delete a stopped process with its trail or checkpoint, or take piste's objects out of a database
    #[command(after_help = "Example:\n  piste remove process=apply id=1")]
    Remove(Words),
    /// Have a capture load tables again
    #[command(
        after_help = "Example:\n  piste reload process=capture id=1 table=dbo.orders option=T"
    )]
    Reload(Words),
    /// Lift the capture of some tables for a migration, and restore it afterwards
    #[command(subcommand, after_help = "Example:\n  piste release begin id=1 table=dbo.orders")]
    Release(ReleaseCommand),
    /// Have an apply catch up with suspended tables
    #[command(after_help = "Example:\n  piste resume id=1 table=dbo.orders")]
    Resume(Words),
    /// Have an apply go on at (skip=0) or after (skip=1) a source position
    #[command(
        after_help = "Example:\n  piste reset process=apply id=1 lsn=0x000000450000007B0004 skip=1"
    )]
    Reset(Words),
    /// Drain the trail into a SQL Server or PostgreSQL copy, and make that fit for the application
    #[command(after_help = "Example:\n  piste promote id=1")]
    Promote(Words),
    /// Rebuild a capture's lost trail from the checkpoints in its targets
    #[command(after_help = "Examples:\n  piste recover id=1\n  piste recover id=1 reload=1")]
    Recover(Words),
    /// Check the databases, then start all processes, one type or one, in the background
    #[command(after_help = "Example:\n  piste run process=apply id=1")]
    Run(Words),
    /// Stop processes; no supervisor starts them until piste run
    #[command(after_help = "Example:\n  piste stop process=apply")]
    Stop(Words),
    /// List all that would keep processes from working, or check a database
    #[command(after_help = "Example:\n  piste validate process=capture id=1")]
    Validate(Words),
    /// Try piste on your own server, in scratch objects that it removes; exit 1 if a check fails
    #[command(
        after_help = "Example:\n  piste selftest database=target dbtype=snowflake account=acme-prod ... --json"
    )]
    Selftest(Words),
    /// Count inserts, updates, deletes, DDL and load rows per table: since a process started, or in a range
    #[command(
        after_help = "Example:\n  piste report process=capture id=1 'fromtime=2026-01-31 08:00'"
    )]
    Report(Words),
    /// Start what has autostart=1, restart failures and notify channels; with --json, log as JSON
    #[command(after_help = "Example:\n  piste supervise --period 1m --listen")]
    Supervise(SuperviseFlags),
    /// Send a test through a notification channel
    #[command(after_help = "Example:\n  piste test channel id=1")]
    Test(Words),
    /// Check an apply's target against the source; exit 1 if they differ
    #[command(after_help = "Example:\n  piste compare id=1 table=dbo.orders --repair")]
    Compare {
        #[command(flatten)]
        words: Words,
        #[command(flatten)]
        flags: CompareFlags,
    },
    /// Print the state, position, lag, rate and backlog of all processes, one type or one
    #[command(after_help = "Example:\n  piste status --check --max-lag 5m")]
    Status {
        #[command(flatten)]
        words: Words,
        #[command(flatten)]
        flags: StatusFlags,
    },
    /// Print a command's help, or with "parameters" every parameter and its default
    #[command(after_help = "Example:\n  piste help parameters")]
    Help { topic: Vec<String> },
    /// Look into a capture's trail, named by id=N or name=NAME if there are several
    #[command(subcommand, after_help = "Example:\n  piste trail verify id=1")]
    Trail(TrailCommand),
}

#[derive(Subcommand)]
pub(crate) enum TrailCommand {
    /// List the segment files
    #[command(after_help = "Example:\n  piste trail list id=1")]
    List(Words),
    /// Print each record, row and change as a line of JSON; from=N starts at a sequence number
    #[command(after_help = "Example:\n  piste trail dump id=1 from=1000")]
    Dump(Words),
    /// Read the whole trail and check it
    #[command(after_help = "Example:\n  piste trail verify id=1")]
    Verify(Words),
}

#[derive(Subcommand)]
pub(crate) enum ReleaseCommand {
    /// Capture the tables' last changes, then lift CDC on them
    #[command(after_help = "Example:\n  piste release begin id=1 table=dbo.orders")]
    Begin(Words),
    /// Restore CDC, and reload the tables
    #[command(after_help = "Example:\n  piste release end id=1 table=dbo.orders")]
    End(Words),
}
