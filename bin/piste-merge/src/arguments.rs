//! The command line. The doc comments on commands and arguments are the help text.

use clap::{Args, Parser, Subcommand};
use piste_merge_controller::{ObjectKind, SchemaName, SettingsScope};
use piste_model::Result;
use piste_ops::WorkerArgs;

/// Turns staging tables in Snowflake into current tables.
///
/// Without a command it runs as the controller, until it is stopped. Names are folded to upper case
/// unless they are in double quotes. JSON is given inline, as a file's path, or as - for stdin.
/// A command may be in any letter case, and have core. before it.
#[derive(Parser)]
#[command(
    name = "piste-merge",
    version,
    after_help = "Example:\n  piste-merge --id 1 register-source DWH SALES\n  piste-merge --id 1"
)]
pub(crate) struct Arguments {
    #[command(flatten)]
    pub(crate) worker: WorkerArgs,
    /// Print the SQL of a command, and change nothing
    #[arg(long, global = true)]
    pub(crate) dry_run: bool,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
}

/// The arguments that name a source.
#[derive(Args)]
pub(crate) struct SourceArgs {
    database: String,
    /// The schema that holds the staging tables
    source: String,
}

impl SourceArgs {
    pub(crate) fn name(&self) -> Result<SchemaName> {
        SchemaName::from_typed(&self.database, &self.source)
    }
}

/// The arguments that name one staging table.
#[derive(Args)]
pub(crate) struct TableArgs {
    #[command(flatten)]
    pub(crate) source: SourceArgs,
    pub(crate) table: String,
}

/// The arguments that name a staging table and give its columns.
#[derive(Args)]
pub(crate) struct DefinitionArgs {
    #[command(flatten)]
    pub(crate) source: SourceArgs,
    pub(crate) table: String,
    /// JSON: [{"fieldname": NAME, "type": TYPE, "key": BOOL, "cluster": BOOL, "comment": TEXT}, ...]
    pub(crate) definition: String,
}

/// The arguments that name some or all of a source's staging tables.
#[derive(Args)]
pub(crate) struct TablesArgs {
    #[command(flatten)]
    pub(crate) source: SourceArgs,
    /// Names, or a JSON array of them [default: all]
    pub(crate) tables: Vec<String>,
}

/// The arguments that give new settings for a scope.
#[derive(Args)]
pub(crate) struct SettingsArgs {
    /// APP, DEFAULT, SOURCE or DATABASE.SOURCE
    pub(crate) scope: SettingsScope,
    /// A JSON object
    pub(crate) settings: String,
}

/// The example at the end of a command's help.
macro_rules! example {
    ($words:literal) => {
        concat!("Example:\n  piste-merge --id 1 ", $words)
    };
}

#[derive(Subcommand)]
pub(crate) enum Command {
    #[command(flatten)]
    InSnowflake(SnowflakeCommand),
    /// Print the settings of a scope
    #[command(alias = "get_settings", after_help = example!("get-settings DWH.SALES"))]
    GetSettings {
        /// APP, DEFAULT, SOURCE or DATABASE.SOURCE
        scope: SettingsScope,
    },
    /// Overwrite some settings, and keep the rest
    #[command(aliases = ["update_settings", "update_merge"], after_help = example!(r#"update-settings DWH.SALES '{"delete_type": "soft"}'"#))]
    UpdateSettings(SettingsArgs),
    /// Replace all settings; those that are not given take their defaults
    #[command(alias = "set_settings", after_help = example!("set-settings DEFAULT settings.json"))]
    SetSettings(SettingsArgs),
    /// Let housekeeping run again
    #[command(alias = "resume_housekeeping", after_help = example!("resume-housekeeping"))]
    ResumeHousekeeping,
    /// Pause housekeeping, the controller's and the command's
    #[command(alias = "suspend_housekeeping", after_help = example!("suspend-housekeeping"))]
    SuspendHousekeeping,
    /// Print the statistics of merges, newest first; this wakes the warehouse
    #[command(after_help = example!("stats DWH SALES ORDERS"))]
    Stats {
        #[arg(requires = "source")]
        database: Option<String>,
        source: Option<String>,
        tables: Vec<String>,
        /// The most merges to print
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
}

/// The commands that change something in Snowflake.
#[derive(Subcommand)]
pub(crate) enum SnowflakeCommand {
    /// Create a schema if it is missing, and look after its staging tables
    #[command(alias = "register_source", after_help = example!("register-source DWH SALES"))]
    RegisterSource(SourceArgs),
    /// Drop a source's tasks, views and streams, and forget it; its tables stay
    #[command(alias = "remove_source", after_help = example!("remove-source DWH SALES"))]
    RemoveSource(SourceArgs),
    /// Create a staging table and its merge objects
    #[command(alias = "create_glue_table", after_help = example!("create-table DWH SALES ORDERS orders.json"))]
    CreateTable(DefinitionArgs),
    /// Alter a staging table and its merge objects to a definition
    #[command(alias = "alter_glue_table", after_help = example!("alter-table DWH SALES ORDERS - < orders.json"))]
    AlterTable(DefinitionArgs),
    /// Merge, back up the merge table, then drop the staging table and its merge objects
    #[command(alias = "drop_glue_table", after_help = example!("drop-table DWH SALES ORDERS"))]
    DropTable(TableArgs),
    /// Merge, back up the merge table, then empty it and the staging table
    #[command(alias = "truncate_glue_table", after_help = example!("truncate-table DWH SALES ORDERS"))]
    TruncateTable(TableArgs),
    /// Copy a table into a source as a staging table; the original stays
    #[command(alias = "copy_external_table", after_help = example!("copy-external-table OLD PUBLIC ORDERS DWH SALES"))]
    CopyExternalTable {
        from_database: String,
        from_schema: String,
        table: String,
        #[command(flatten)]
        to: SourceArgs,
        /// The key's columns, if not those of the table's primary key
        #[arg(long, value_delimiter = ',', value_name = "COLUMN")]
        key: Vec<String>,
    },
    /// Merge now
    #[command(after_help = example!("merge DWH SALES ORDERS"))]
    Merge(TablesArgs),
    /// Merge on the schedule again
    #[command(aliases = ["resume_merge", "resume"], after_help = example!("resume-merge DWH SALES"))]
    ResumeMerge(TablesArgs),
    /// Stop merging on the schedule and by delta size
    #[command(aliases = ["suspend_merge", "suspend"], after_help = example!("suspend-merge DWH SALES ORDERS ITEMS"))]
    SuspendMerge(TablesArgs),
    /// Give tasks the schedule that the source's settings have now
    #[command(aliases = ["alter_merge_schedule", "alter-schedule"], after_help = example!("alter-merge-schedule DWH SALES"))]
    AlterMergeSchedule(TablesArgs),
    /// Deploy merge objects with the settings as they are now: all, or of a database, source or table
    #[command(aliases = ["deploy_merge", "deploy-merge"], after_help = example!("deploy DWH SALES"))]
    Deploy {
        database: Option<String>,
        source: Option<String>,
        table: Option<String>,
        /// Also replace the views that have policies or tags, or are secure. They lose that
        #[arg(long)]
        drop_policies: bool,
    },
    /// Create a database
    #[command(alias = "create_db", after_help = example!("create-db ERP"))]
    CreateDb { database: String },
    /// Drop a database with everything in it
    #[command(alias = "delete_db", after_help = example!("delete-db ERP --yes"))]
    DeleteDb {
        database: String,
        /// Confirm that
        #[arg(long, alias = "confirm")]
        yes: bool,
    },
    /// Delete expired backups, statistics and staging rows, and keep streams fresh
    #[command(after_help = example!("housekeeping"))]
    Housekeeping,
    /// Drop one view, stream or task, all of a type, or all three types, until the next deploy
    #[command(alias = "drop_glue_object", after_help = example!("drop-object DWH SALES view ORDERS_VIEW"))]
    DropObject {
        #[command(flatten)]
        source: SourceArgs,
        /// view, stream or task
        #[arg(value_name = "TYPE")]
        kind: Option<ObjectKind>,
        name: Option<String>,
    },
    /// Drop a source's tasks, until the next deploy
    #[command(alias = "drop_glue_tasks", after_help = example!("drop-tasks DWH SALES"))]
    DropTasks(SourceArgs),
    /// Drop a source's views, until the next deploy
    #[command(alias = "drop_glue_views", after_help = example!("drop-views DWH SALES"))]
    DropViews(SourceArgs),
    /// Drop a source's streams, until the next deploy
    #[command(alias = "drop_glue_streams", after_help = example!("drop-streams DWH SALES"))]
    DropStreams(SourceArgs),
}
