use std::io::Read;

use piste_home::Home;
use piste_merge_controller::{Definition, Link, Manager, ObjectKind, SourceName, Statistic, Store};
use piste_model::{Error, Result};
use piste_ops::output::{Output, block_on, table};
use serde_json::{Value, json};

use crate::arguments::{Call, Change, Command, Defined, Table, Tables};

const MAX_JSON_BYTES: u64 = 4 << 20;

/// Inline, from stdin, or from a file.
fn read_json(argument: &str) -> Result<Value> {
    let unreadable = |cause| Error::usage(Error::file("read", argument.as_ref(), &cause));
    let reader: Box<dyn Read> =
        match argument.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}') {
            inline if inline.starts_with(['[', '{']) => Box::new(inline.as_bytes()),
            "-" => Box::new(std::io::stdin()),
            path => Box::new(
                std::fs::File::open(path.strip_prefix('@').unwrap_or(path)).map_err(unreadable)?,
            ),
        };
    let text = std::io::read_to_string(reader.take(MAX_JSON_BYTES + 1)).map_err(unreadable)?;
    if text.len() as u64 > MAX_JSON_BYTES {
        return Err(Error::usage("the JSON is larger than 4 MiB"));
    }
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| Error::usage(format!("the JSON is malformed: {cause}")))
}

pub(crate) struct Invocation {
    pub(crate) home: Home,
    pub(crate) id: u32,
    pub(crate) dry_run: bool,
}

impl Invocation {
    fn store(&self) -> Result<Store> {
        Store::open(&self.home, self.id, self.dry_run)
    }

    pub(crate) fn run(&self, command: Command, output: &mut Output) -> Result<()> {
        match command {
            Command::GetSettings { scope } => {
                print_settings(&self.store()?.registry.settings(&scope)?, output)
            }
            Command::UpdateSettings(change) => self.change_settings(&change, false, output),
            Command::SetSettings(change) => self.change_settings(&change, true, output),
            Command::ResumeHousekeeping => self.pause_housekeeping(false, output),
            Command::SuspendHousekeeping => self.pause_housekeeping(true, output),
            Command::Call(Call::Housekeeping) if self.store()?.registry.housekeeping_suspended => {
                self.pause_housekeeping(true, output)
            }
            Command::Call(Call::DeleteDb { database, yes: false }) if !self.dry_run => {
                Err(Error::usage(format!(
                    "delete-db drops {database} with everything in it, also what piste does not manage. Confirm with --yes"
                )))
            }
            Command::Stats { database, source, tables, limit } => {
                let source = database
                    .zip(source)
                    .map(|(database, source)| SourceName::typed(&database, &source))
                    .transpose()?;
                print_statistics(
                    &self
                        .connected(async |link| {
                            link.read_statistics(source.as_ref(), &tables, limit).await
                        })?
                        .0,
                    output,
                )
            }
            Command::Call(call) => match self
                .connected(async |link| carry_out(&mut link.manage(self.store()?), call).await)?
            {
                (_, Some(statements)) => output.result(
                    &json!({ "sql": statements }),
                    statements.iter().map(|sql| format!("{sql};")).collect::<Vec<_>>().join("\n"),
                ),
                ((_, objects), None) if objects.is_empty() => {
                    output.result(&json!({ "objects": objects }), "Nothing was left to do")
                }
                ((verb, objects), None) => output.result(
                    &json!({ "objects": objects }),
                    format!("{verb} {}", objects.join(", ")),
                ),
            },
        }
    }

    /// Also gives the statements of a dry run.
    fn connected<T>(
        &self,
        work: impl AsyncFnOnce(&Link) -> Result<T>,
    ) -> Result<(T, Option<Vec<String>>)> {
        block_on(async {
            let link = Link::open(&self.home, self.id, self.dry_run).await?;
            let (outcome, statements) = (work(&link).await, link.close().await);
            Ok((outcome?, statements))
        })
    }

    fn change_settings(
        &self,
        Change { scope, settings }: &Change,
        replace: bool,
        output: &mut Output,
    ) -> Result<()> {
        let Value::Object(given) = read_json(settings)? else {
            return Err(Error::usage("the settings must be a JSON object"));
        };
        let mut store = self.store()?;
        store.registry.change_settings(scope, &given, replace)?;
        store.save()?;
        print_settings(&store.registry.settings(scope)?, output)
    }

    fn pause_housekeeping(&self, suspended: bool, output: &mut Output) -> Result<()> {
        let mut store = self.store()?;
        store.registry.housekeeping_suspended = suspended;
        store.save()?;
        output.result(
            &json!({ "housekeeping_suspended": suspended }),
            if suspended { "Housekeeping is suspended" } else { "Housekeeping runs daily" },
        )
    }
}

/// Returns what to say, and of which objects.
async fn carry_out(manager: &mut Manager<'_>, call: Call) -> Result<(&'static str, Vec<String>)> {
    use Call::*;
    let parsed = |definition: &str| Definition::parse(&read_json(definition)?);
    let (verb, objects) = match call {
        CreateTable(Defined { source, table, definition }) => {
            ("Created", manager.create_table(&source.name()?, &table, parsed(&definition)?).await)
        }
        AlterTable(Defined { source, table, definition }) => {
            ("Altered", manager.alter_table(&source.name()?, &table, parsed(&definition)?).await)
        }
        DropTable(Table { source, table }) => {
            ("Dropped. The backup is", manager.drop_table(&source.name()?, &table).await)
        }
        TruncateTable(Table { source, table }) => {
            ("Truncated. The backup is", manager.truncate_table(&source.name()?, &table).await)
        }
        CopyExternalTable { from_database, from_schema, table, to, key } => (
            "Copied to",
            manager
                .copy_table(
                    &SourceName::typed(&from_database, &from_schema)?,
                    &table,
                    &to.name()?,
                    &key,
                )
                .await,
        ),
        RegisterSource(source) => ("Registered", manager.register_source(&source.name()?).await),
        RemoveSource(source) => ("Removed", manager.remove_source(&source.name()?).await),
        Merge(Tables { source, tables }) => {
            ("Merged", manager.merge(&source.name()?, &tables).await)
        }
        ResumeMerge(Tables { source, tables }) => {
            ("Resumed", manager.set_suspended(&source.name()?, &tables, false).await)
        }
        SuspendMerge(Tables { source, tables }) => {
            ("Suspended", manager.set_suspended(&source.name()?, &tables, true).await)
        }
        AlterMergeSchedule(Tables { source, tables }) => {
            ("Rescheduled", manager.reschedule(&source.name()?, &tables).await)
        }
        Deploy { database, source, table } => (
            "Deployed",
            manager.deploy_all(database.as_deref(), source.as_deref(), table.as_deref()).await,
        ),
        CreateDb { database } => ("Created", manager.create_database(&database).await),
        DeleteDb { database, .. } => ("Dropped", manager.delete_database(&database).await),
        Housekeeping => ("Housekeeping", manager.housekeeping().await),
        DropObject { source, kind, name } => {
            let kinds = kind.map_or(ObjectKind::DERIVED.to_vec(), |kind| vec![kind]);
            ("Dropped", manager.drop_objects(&source.name()?, &kinds, name.as_deref()).await)
        }
        DropTasks(source) => {
            ("Dropped", manager.drop_objects(&source.name()?, &[ObjectKind::Task], None).await)
        }
        DropViews(source) => {
            ("Dropped", manager.drop_objects(&source.name()?, &[ObjectKind::View], None).await)
        }
        DropStreams(source) => {
            ("Dropped", manager.drop_objects(&source.name()?, &[ObjectKind::Stream], None).await)
        }
    };
    Ok((verb, objects?))
}

/// As JSON either way, so that it can be edited and set again.
fn print_settings(settings: &Value, output: &mut Output) -> Result<()> {
    output.result(settings, format!("{settings:#}"))
}

fn print_statistics(merges: &[Statistic], output: &mut Output) -> Result<()> {
    let row = |merge: &Statistic| {
        let [milliseconds, inserted, updated, deleted, rejected] =
            [merge.duration_ms, merge.inserted, merge.updated, merge.deleted, merge.rejected]
                .map(|count| count.to_string());
        [
            merge.table.clone(),
            merge.started_at.clone(),
            merge.trigger.clone(),
            milliseconds,
            inserted,
            updated,
            deleted,
            rejected,
        ]
    };
    let header =
        ["TABLE", "STARTED (UTC)", "TRIGGER", "MS", "INSERTED", "UPDATED", "DELETED", "REJECTED"];
    output.result(&json!({ "merges": merges }), table(header, merges.iter().map(row)))
}
