//! Hands each parsed command to the function in the merge controller's crate that carries it out.

use piste_merge_controller::{
    CommandOutput, Commands, Confirmation, Definition, ObjectKind, SchemaName, parse_table_list,
};
use piste_model::Result;

use crate::arguments::{
    Command, DefinitionArgs, SettingsArgs, SnowflakeCommand, SourceArgs, TableArgs, TablesArgs,
};

pub(crate) fn run(commands: &Commands, command: Command) -> Result<CommandOutput> {
    match command {
        Command::InSnowflake(command) => run_in_snowflake(commands, command),
        Command::GetSettings { scope } => commands.get_settings(&scope),
        Command::UpdateSettings(SettingsArgs { scope, settings }) => {
            commands.update_settings(&scope, &settings)
        }
        Command::SetSettings(SettingsArgs { scope, settings }) => {
            commands.set_settings(&scope, &settings)
        }
        Command::ResumeHousekeeping => commands.resume_housekeeping(),
        Command::SuspendHousekeeping => commands.suspend_housekeeping(),
        Command::Stats { database, source, tables, limit } => {
            let source = match (database, source) {
                (Some(database), Some(schema)) => Some(SchemaName::from_typed(&database, &schema)?),
                _ => None,
            };
            commands.statistics(source.as_ref(), &parse_table_list(&tables)?, limit)
        }
    }
}

fn run_in_snowflake(commands: &Commands, command: SnowflakeCommand) -> Result<CommandOutput> {
    use SnowflakeCommand::*;
    let drop_objects = |source: SourceArgs, kind, name: Option<&str>| {
        commands
            .with_manager(async |manager| manager.drop_objects(&source.name()?, kind, name).await)
    };
    match command {
        RegisterSource(source) => {
            commands.with_manager(async |manager| manager.register_source(&source.name()?).await)
        }
        RemoveSource(source) => {
            commands.with_manager(async |manager| manager.remove_source(&source.name()?).await)
        }
        CreateTable(DefinitionArgs { source, table, definition }) => {
            commands.with_manager(async |manager| {
                let source = source.name()?;
                let definition = Definition::from_argument(&definition)?;
                manager.create_table(&source, &table, definition).await
            })
        }
        AlterTable(DefinitionArgs { source, table, definition }) => {
            commands.with_manager(async |manager| {
                let source = source.name()?;
                let definition = Definition::from_argument(&definition)?;
                manager.alter_table(&source, &table, definition).await
            })
        }
        DropTable(TableArgs { source, table }) => {
            commands.with_manager(async |manager| manager.drop_table(&source.name()?, &table).await)
        }
        TruncateTable(TableArgs { source, table }) => commands
            .with_manager(async |manager| manager.truncate_table(&source.name()?, &table).await),
        CopyExternalTable { from_database, from_schema, table, to, key } => {
            commands.with_manager(async |manager| {
                let from = SchemaName::from_typed(&from_database, &from_schema)?;
                manager.copy_table(&from, &table, &to.name()?, &key).await
            })
        }
        Merge(TablesArgs { source, tables }) => {
            let tables = parse_table_list(&tables)?;
            commands.with_manager(async |manager| manager.merge(&source.name()?, &tables).await)
        }
        ResumeMerge(TablesArgs { source, tables }) => {
            let tables = parse_table_list(&tables)?;
            commands
                .with_manager(async |manager| manager.resume_merges(&source.name()?, &tables).await)
        }
        SuspendMerge(TablesArgs { source, tables }) => {
            let tables = parse_table_list(&tables)?;
            commands.with_manager(async |manager| {
                manager.suspend_merges(&source.name()?, &tables).await
            })
        }
        AlterMergeSchedule(TablesArgs { source, tables }) => {
            let tables = parse_table_list(&tables)?;
            commands
                .with_manager(async |manager| manager.reschedule(&source.name()?, &tables).await)
        }
        Deploy { database, source, table, drop_policies } => {
            commands.with_manager(async |manager| {
                if drop_policies {
                    manager.allow_dropping_policies();
                }
                manager.deploy_all(database.as_deref(), source.as_deref(), table.as_deref()).await
            })
        }
        CreateDb { database } => {
            commands.with_manager(async |manager| manager.create_database(&database).await)
        }
        DeleteDb { database, yes } => {
            let confirmation = if yes { Confirmation::Given } else { Confirmation::Missing };
            commands.delete_database(&database, confirmation)
        }
        Housekeeping => commands.housekeeping(),
        DropObject { source, kind, name } => drop_objects(source, kind, name.as_deref()),
        DropTasks(source) => drop_objects(source, Some(ObjectKind::Task), None),
        DropViews(source) => drop_objects(source, Some(ObjectKind::View), None),
        DropStreams(source) => drop_objects(source, Some(ObjectKind::Stream), None),
    }
}
