//! The `piste` program: parses the command line, and hands it to one of `piste_commands`.

mod arguments;

use std::process::ExitCode;

use clap::CommandFactory;
use piste_commands::{
    channel, compare, dashboard, database, init, prepare, promote, recover, release, reload,
    remove, report, reset, resume, run, selftest, show, status, supervise, trail, validate,
};
use piste_home::Home;
use piste_model::{Error, Result};
use piste_ops::LogFormat;
use piste_ops::output::Output;

use crate::arguments::{Arguments, Command, ReleaseCommand, TrailCommand};

const PARAMETERS_MANUAL: &str = include_str!("../../../docs/parameters.md");

fn main() -> ExitCode {
    let arguments: Arguments = piste_ops::parse_arguments();
    start_log(&arguments);
    let mut output = Output::new(arguments.json);
    let outcome = Home::locate(arguments.home)
        .and_then(|home| dispatch(arguments.command, &home, &mut output));
    output.conclude("piste", outcome)
}

/// Only the supervisor keeps running, and so logs like a service.
fn start_log(arguments: &Arguments) {
    match &arguments.command {
        Command::Supervise(_) if arguments.json => piste_ops::start_service(LogFormat::Json),
        Command::Supervise(flags) if !flags.once => piste_ops::start_service(LogFormat::Text),
        _ => piste_ops::start_command(),
    }
}

fn dispatch(command: Command, home: &Home, output: &mut Output) -> Result<()> {
    match command {
        Command::Prepare(words) if words.is_about_channel() => {
            channel::prepare(home, words.channel_parameters()?, output)
        }
        Command::Alter(words) if words.is_about_channel() => {
            channel::alter(home, words.channel_parameters()?, output)
        }
        Command::Show(words) if words.is_about_channel() => {
            channel::show(home, words.channel_parameters()?, output)
        }
        Command::Remove(words) if words.is_about_channel() => {
            channel::remove(home, words.channel_parameters()?, output)
        }
        Command::Test(words) if words.is_about_channel() => {
            channel::test(home, words.channel_parameters()?, output)
        }
        Command::Test(_) => Err(Error::usage("say what to test: piste test channel id=N")),

        Command::Prepare(words) if words.parameters()?.has("database") => {
            database::prepare(home, words.parameters()?, output)
        }
        Command::Remove(words) if words.parameters()?.has("database") => {
            database::remove(home, words.parameters()?, output)
        }
        Command::Validate(words) if words.parameters()?.has("database") => {
            validate::database(home, words.parameters()?, output)
        }

        Command::Init { words, yes } => init::run(home, words.parameters()?, yes, output),
        Command::Dashboard(flags) => dashboard::run(home, &flags, output),
        Command::Prepare(words) => prepare::prepare(home, words.parameters()?, output),
        Command::Alter(words) => prepare::alter(home, words.parameters()?, output),
        Command::Show(words) => show::run(home, words.parameters()?, output),
        Command::Remove(words) => remove::run(home, words.parameters()?, output),
        Command::Validate(words) => validate::processes(home, words.parameters()?, output),
        Command::Selftest(words) => selftest::run(home, words.parameters()?, output),
        Command::Run(words) => run::run(home, words.parameters()?, output),
        Command::Stop(words) => run::stop(home, words.parameters()?, output),
        Command::Reload(words) => reload::run(home, words.parameters()?, output),
        Command::Release(ReleaseCommand::Begin(words)) => {
            release::begin(home, words.parameters()?, output)
        }
        Command::Release(ReleaseCommand::End(words)) => {
            release::end(home, words.parameters()?, output)
        }
        Command::Resume(words) => resume::run(home, words.parameters()?, output),
        Command::Reset(words) => reset::run(home, words.parameters()?, output),
        Command::Promote(words) => promote::run(home, words.parameters()?, output),
        Command::Recover(words) => recover::run(home, words.parameters()?, output),
        Command::Trail(TrailCommand::List(words)) => trail::list(home, words.parameters()?, output),
        Command::Trail(TrailCommand::Dump(words)) => trail::dump(home, words.parameters()?, output),
        Command::Trail(TrailCommand::Verify(words)) => {
            trail::verify(home, words.parameters()?, output)
        }
        Command::Report(words) => report::run(home, &words.words, output),
        Command::Compare { words, flags } => {
            compare::run(home, words.parameters()?, &flags, output)
        }
        Command::Status { words, flags } => status::run(home, words.parameters()?, &flags, output),
        Command::Supervise(flags) => supervise::run(home, &flags),
        Command::Help { topic } => print_help(&topic, output),
    }
}

/// Prints the help of the command that these words name, or the manual of all parameters.
fn print_help(topic: &[String], output: &mut Output) -> Result<()> {
    if topic.len() == 1 && topic[0].eq_ignore_ascii_case("parameters") {
        return output.line(PARAMETERS_MANUAL.trim_end());
    }
    let words = topic.join(" ");
    let shown = if piste_home::may_hold_secret(&words) { "********" } else { &words };
    let unknown_topic = || Error::usage(format!("there is no help on '{shown}'"));
    let mut root = Arguments::command();
    root.build();
    let mut command = &mut root;
    for name in topic {
        command = command.find_subcommand_mut(name).ok_or_else(unknown_topic)?;
    }
    output.line(command.render_long_help())
}
