//! The settings of an apply, typed and complete.

use std::str::FromStr;
use std::time::Duration;

use piste_model::{Error, RecordedRules, Result, TableName, WriteMode};
use piste_rules::{
    ApplyIds, Conventions, Filter, Mapping, MetaColumns, MetaNames, OptionMasks, Place, RowSubset,
    WriteModes, table_names,
};

use crate::connection::Connection;
use crate::flags::Flag;
use crate::layout::Home;
use crate::parameters::{ON_CREATE, ON_DROP};
use crate::process::Process;
use crate::settings::Settings;

/// What `pollingdelay=0` stands for.
const DEFAULT_POLL_DELAY: Duration = Duration::from_secs(1);

/// What becomes of the source's names in a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// Upper case if the name could be written without quotes; otherwise as it is.
    Fold,
    Preserve,
}

/// Snowflake refuses these as names of columns even in quotes, and takes them in lower case.
const RESERVED_COLUMNS: [&str; 6] = [
    "CURRENT_DATE",
    "CURRENT_TIME",
    "CURRENT_TIMESTAMP",
    "CURRENT_USER",
    "LOCALTIME",
    "LOCALTIMESTAMP",
];

impl Naming {
    /// As [`Self::spell`], for a column in Snowflake.
    pub fn spell_column(self, name: &str) -> String {
        let spelled = self.spell(name);
        if RESERVED_COLUMNS.contains(&spelled.as_str()) {
            spelled.to_ascii_lowercase()
        } else {
            spelled
        }
    }

    /// The source's name as the target has it.
    pub fn spell(self, name: &str) -> String {
        match self {
            Self::Fold if needs_no_quotes(name) => name.to_ascii_uppercase(),
            Self::Fold | Self::Preserve => name.to_owned(),
        }
    }
}

fn needs_no_quotes(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '$')
}

/// What an apply does about a conflict or an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// Skip the change.
    Ignore,
    /// Skip the change, and record it in the target's table of exceptions.
    Log,
    /// Stop writing the table, while the others go on.
    Suspend,
    /// Exit.
    Stop,
    /// Write the source's row, and record the conflict.
    Upsert,
    /// Add the row beside the one that has its key.
    Duplicate,
}

/// An apply's policy for each kind of conflict and error.
#[derive(Clone, Copy, Debug)]
pub struct Policies {
    /// An insert's key is there already.
    pub insert_conflict: Policy,
    /// An update finds no row.
    pub update_missing: Policy,
    /// A delete finds no row.
    pub delete_missing: Policy,
    /// The target cannot hold a value, or refuses a row.
    pub bad_value: Policy,
    /// A table is missing or unfit, or too many rows of one batch are refused.
    pub table_error: Policy,
}

/// How changes are gathered into the target's transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchMode {
    /// Every change, in the source's transactions.
    Transactions,
    /// Every change, with many source transactions in one.
    Grouped,
    /// One net change per row, with many source transactions in one.
    Net,
}

/// How long an apply wants trail files kept after it has applied them. Longer is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Retention {
    Days(u16),
    Forever,
}

/// All that an apply needs to know of its settings in order to run.
#[derive(Clone)]
pub struct ApplyConfig {
    pub id: u32,
    /// What the other fields were read from.
    pub settings: Settings,
    pub capture_name: String,
    pub connection: Connection,
    pub naming: Naming,
    pub mapping: Mapping,
    pub filters: Vec<Filter>,
    pub subsets: Vec<RowSubset>,
    /// Changes that these applies have made are passed over.
    pub skip_applies: ApplyIds,
    pub write_modes: WriteModes,
    /// The meta columns that every table gets, besides those of its mode.
    pub meta_columns: MetaColumns,
    pub meta_names: MetaNames,
    pub batch_mode: BatchMode,
    /// The target tables whose inserts and load rows become upserts.
    pub upsert_tables: Vec<TableName>,
    pub policies: Policies,
    /// How long a statement waits for another session's lock.
    pub lock_timeout: Duration,
    /// Schema changes run as the source's own statements, where they can.
    pub native_ddl: bool,
    /// What to do when the source creates a table that the target has.
    pub on_create: OptionMasks<&'static str>,
    /// What to do when the source drops a table.
    pub on_drop: OptionMasks<&'static str>,
    /// A table with this many net changes goes in bulk. With 0, none does. With `None`, one does
    /// whose changes do not fit in one statement.
    pub bulk_threshold: Option<usize>,
    /// How many tables are written at the same time.
    pub parallel_statements: usize,
    /// Over how many connections the rows of loads are written.
    pub load_writers: usize,
    /// The most rows in one statement with inline values.
    pub chunk_rows: usize,
    /// The most bytes of values in such a statement.
    pub chunk_bytes: usize,
    /// The decoded bytes of trail that one read cycle takes.
    pub read_bytes: usize,
    /// A larger transaction is written in parts. `None` never splits one.
    pub max_transaction_bytes: Option<usize>,
    /// How long changes may gather before a write.
    pub flush_interval: Duration,
    /// How many bytes of changes may gather before a write.
    pub flush_bytes: usize,
    /// The time between looks at an idle trail.
    pub poll_delay: Duration,
    /// How much of a stored trail's closed segments it keeps on its disk.
    pub cache_bytes: u64,
}

impl ApplyConfig {
    /// Whether some table may have meta columns.
    pub fn has_meta_columns(&self) -> bool {
        self.write_modes.may_keep_past()
            || self.meta_columns != MetaColumns::default()
            || self.meta_names != MetaNames::default()
    }

    /// The parameters that decide what its tables hold, as the checkpoint records them.
    pub fn recorded_rules(&self) -> RecordedRules {
        self.settings.recorded_rules()
    }

    /// The same apply under other values of those parameters.
    pub fn with_rules(&self, rules: &RecordedRules) -> Result<Self> {
        let filters: Result<_, _> = rules.filter.iter().map(|filter| filter.parse()).collect();
        let subsets: Result<_, _> = rules.subset.iter().map(|subset| subset.parse()).collect();
        Ok(Self {
            mapping: self.settings.apply_mapping(rules)?,
            filters: filters.map_err(Error::config)?,
            subsets: subsets.map_err(Error::config)?,
            write_modes: self.settings.write_modes(rules.writemode.as_deref())?,
            meta_columns: parse_or_default(rules.metacolumns.as_deref())?,
            meta_names: parse_or_default(rules.metanames.as_deref())?,
            ..self.clone()
        })
    }
}

fn parse_or_default<T: FromStr<Err = String> + Default>(value: Option<&str>) -> Result<T> {
    value.map_or_else(|| Ok(T::default()), str::parse).map_err(Error::config)
}

impl Settings {
    /// Converts the settings of the apply with this id. Fails if one that it needs is not set.
    pub fn apply_config(&self, id: u32) -> Result<ApplyConfig> {
        let upsert_tables = self.get("mergetables").unwrap_or_default();
        let poll_delay = self.seconds("pollingdelay")?;
        Ok(ApplyConfig {
            id,
            settings: self.clone(),
            capture_name: self.required("capturename")?,
            connection: self.connection()?,
            naming: match self.get("identifiers") {
                Some("fold") => Naming::Fold,
                _ => Naming::Preserve,
            },
            mapping: self.apply_mapping(&self.recorded_rules())?,
            filters: self.parse_all("filter")?,
            subsets: self.parse_all("subset")?,
            skip_applies: self.required("skiploopback")?,
            write_modes: self.write_modes(self.get("writemode"))?,
            meta_columns: self.optional("metacolumns")?.unwrap_or_default(),
            meta_names: self.optional("metanames")?.unwrap_or_default(),
            batch_mode: match self.number("batchmode")? {
                0 => BatchMode::Transactions,
                1 => BatchMode::Grouped,
                _ => BatchMode::Net,
            },
            upsert_tables: table_names(upsert_tables).map_err(Error::config)?,
            policies: Policies {
                insert_conflict: self.policy("oninsertconflict")?,
                update_missing: self.policy("onupdatemissing")?,
                delete_missing: self.policy("ondeletemissing")?,
                bad_value: self.policy("onbadvalue")?,
                table_error: self.policy("ontableerror")?,
            },
            lock_timeout: self.seconds("locktimeout")?,
            native_ddl: self.get("ddlprocessing") == Some("native"),
            on_create: self.option_masks("ddlcreate", ON_CREATE)?,
            on_drop: self.option_masks("ddldrop", ON_DROP)?,
            bulk_threshold: self.optional("bulkthreshold")?,
            parallel_statements: self.optional("parallelstatements")?.unwrap_or(1),
            load_writers: self.optional("loadwriters")?.unwrap_or(1),
            chunk_rows: self.required("chunkrows")?,
            chunk_bytes: self.required("chunkbytes")?,
            read_bytes: self.required("readbytes")?,
            max_transaction_bytes: self.optional("maxtxbytes")?.filter(|&bytes| bytes > 0),
            flush_interval: self.seconds("flushinterval")?,
            flush_bytes: self.required("flushbytes")?,
            cache_bytes: self.required("trailcachebytes")?,
            poll_delay: if poll_delay.is_zero() { DEFAULT_POLL_DELAY } else { poll_delay },
        })
    }

    /// The modes that this value of `writemode` gives, unless `applymode` overrules it.
    fn recorded_rules(&self) -> RecordedRules {
        let given = |name| self.get(name).filter(|_| self.is_given(name)).map(str::to_owned);
        RecordedRules {
            map: self.all("map"),
            filter: self.all("filter"),
            subset: self.all("subset"),
            writemode: given("writemode"),
            metacolumns: given("metacolumns"),
            metanames: given("metanames"),
            schemaprefix: given("schemaprefix"),
            identifiers: given("identifiers").filter(|value| value == "lower"),
            cuttimes: given("cuttimes"),
            numerictype: given("numerictype"),
        }
    }

    fn apply_mapping(&self, rules: &RecordedRules) -> Result<Mapping> {
        let map: Result<_, _> = rules.map.iter().map(|rule| rule.parse()).collect();
        let number_type = rules.numerictype.as_deref().map(str::parse).transpose();
        let conventions = Conventions {
            schema_prefix: rules.schemaprefix.clone().unwrap_or_default(),
            public_schema: self.database_type()?.public_schema,
            has_plain_names: rules.identifiers.is_some(),
            cuts_times: rules.cuttimes.as_deref() == Some("1"),
            number_type: number_type.map_err(Error::config)?,
        };
        let place = Place::Apply(self.required("dbtype")?);
        Ok(Mapping::new(map.map_err(Error::config)?, place).with_conventions(conventions))
    }

    fn write_modes(&self, value: Option<&str>) -> Result<WriteModes> {
        if self.get("applymode") == Some("staging") {
            return Ok(WriteModes::all(WriteMode::Staging));
        }
        parse_or_default(value)
    }

    fn policy(&self, name: &str) -> Result<Policy> {
        Ok(match self.get(name) {
            Some("ignore") => Policy::Ignore,
            Some("log") => Policy::Log,
            Some("suspend") => Policy::Suspend,
            Some("stop") => Policy::Stop,
            Some("upsert") => Policy::Upsert,
            Some("duplicate") => Policy::Duplicate,
            other => return Err(Error::internal(format!("{name} is {other:?}, not a policy"))),
        })
    }

    fn option_masks(
        &self,
        name: &str,
        options: &'static [&'static str],
    ) -> Result<OptionMasks<&'static str>> {
        OptionMasks::parse(self.get(name).unwrap_or_default(), options).map_err(Error::config)
    }

    /// An apply's `cleanuptrail`.
    pub fn retention(&self) -> Result<Retention> {
        match self.required::<i64>("cleanuptrail")? {
            -1 => Ok(Retention::Forever),
            _ => Ok(Retention::Days(self.required("cleanuptrail")?)),
        }
    }
}

impl Home {
    /// Reads the settings of a prepared apply.
    pub fn apply_config(&self, id: u32) -> Result<ApplyConfig> {
        self.typed_settings(Process::apply(id), |settings| settings.apply_config(id))
    }

    /// Refuses an apply that must not run.
    pub fn check_apply(&self, config: &ApplyConfig) -> Result<()> {
        let process = Process::apply(config.id);
        if self.has_flag(process, Flag::Promoted) {
            let problem =
                format!("the target of {process} was promoted, and belongs to the application");
            let advice = format!("To write to it again, run piste resume id={}", config.id);
            return Err(Error::config(problem).advice(advice));
        }
        self.check_ddl_processing(&self.settings(process)?)
    }

    /// Refuses an explicit `ddlprocessing=native` between different types of database, since a
    /// statement suits only its own type.
    pub fn check_ddl_processing(&self, apply: &Settings) -> Result<()> {
        let capture_name = apply.get("capturename").unwrap_or_default();
        let Some(capture_id) = self.find_capture(capture_name)? else { return Ok(()) };
        let capture = self.settings(Process::capture(capture_id))?;
        let asks_for_native =
            apply.is_given("ddlprocessing") && apply.get("ddlprocessing") == Some("native");
        if asks_for_native
            && let Some(source) = capture.dbtype()
            && let Some(target) = apply.dbtype()
            && source != target
        {
            let problem =
                format!("ddlprocessing=native cannot replay statements of {source} on {target}");
            return Err(Error::config(problem).advice("Use dictionary or map"));
        }
        Ok(())
    }
}
