//! The settings of a capture, typed and complete.

use std::time::Duration;

use piste_model::{LoadOption, Position, Result, TableName};
use piste_rules::{ApplyIds, LoadMasks, Mapping, Masks, Place};

use crate::connection::Connection;
use crate::layout::Home;
use crate::process::Process;
use crate::settings::Settings;

/// The schema of piste's own tables. No mask matches in it.
const OWN_SCHEMA: &str = "piste";

/// The tables that match one list of masks and not another.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub include: Masks,
    pub exclude: Masks,
}

impl Selection {
    pub fn has(&self, name: &TableName) -> bool {
        !name.schema.eq_ignore_ascii_case(OWN_SCHEMA)
            && self.include.matches(name)
            && !self.exclude.matches(name)
    }
}

/// All that a capture needs to know of its settings in order to run.
#[derive(Clone)]
pub struct CaptureConfig {
    pub id: u32,
    /// The same settings as text.
    pub settings: Settings,
    pub connection: Connection,
    /// The tables whose rows are captured.
    pub dml: Selection,
    /// The tables whose schema changes are followed.
    pub ddl: Selection,
    pub mapping: Mapping,
    pub load_include: LoadMasks,
    pub load_exclude: Masks,
    /// Over how many connections tables are loaded at a time.
    pub load_parallel: usize,
    /// The most rows a second that all loads together read.
    pub load_rate: Option<u64>,
    /// A table of up to this many rows reloads by itself when the log cannot show a change.
    pub auto_reload_rows: u64,
    /// Where a new trail starts, if not now.
    pub start: Option<Position>,
    /// Changes that these applies have made are left out.
    pub skip_applies: ApplyIds,
    pub poll_delay: Duration,
    /// The size of a trail file.
    pub segment_bytes: u64,
    /// The capture pauses while the trail's disk has less free than this.
    pub min_free_bytes: u64,
    /// A backlog of this many bytes of PostgreSQL's log is read in rounds. With `None`, none is.
    pub round_bytes: Option<u64>,
    /// The operator accepts that writes above SQL Server's `max text repl size` will fail.
    pub accepts_size_limit: bool,
    /// The operator accepts that CDC may damage text in another code page than the database's.
    pub accepts_other_code_pages: bool,
    /// SQL Server's capture instances are created so that partitions can be switched.
    pub allows_partition_switch: bool,
}

impl CaptureConfig {
    /// Whether the table's rows or its DDL are captured.
    pub fn selects(&self, name: &TableName) -> bool {
        (self.dml.has(name) || self.ddl.has(name)) && self.mapping.excluded_by(name).is_none()
    }

    /// How the table's first load treats the target's rows. `None` if it is not loaded.
    pub fn load_option(&self, name: &TableName) -> Option<LoadOption> {
        if !self.dml.has(name) || self.load_exclude.matches(name) {
            return None;
        }
        self.load_include.option_for(name)
    }
}

impl Settings {
    /// Converts the settings of the capture with this id. Fails if one that it needs is not set.
    pub fn capture_config(&self, id: u32) -> Result<CaptureConfig> {
        Ok(CaptureConfig {
            id,
            settings: self.clone(),
            connection: self.connection()?,
            dml: Selection {
                include: self.required("dmlinclude")?,
                exclude: self.masks("dmlexclude")?,
            },
            ddl: Selection {
                include: self.masks("ddlinclude")?,
                exclude: self.masks("ddlexclude")?,
            },
            mapping: Mapping::new(self.parse_all("map")?, Place::Capture),
            load_include: self.optional("loadinclude")?.unwrap_or_default(),
            load_exclude: self.masks("loadexclude")?,
            load_parallel: self.required("loadparallel")?,
            load_rate: self.optional("loadrate")?.filter(|&rate| rate > 0),
            auto_reload_rows: self.required("autoreloadrows")?,
            start: match self.get("startlsn") {
                Some("now") => None,
                _ => self.optional("startlsn")?,
            },
            skip_applies: self.required("skipapply")?,
            poll_delay: self.seconds("poolingdelay")?,
            segment_bytes: self.required("segmentbytes")?,
            min_free_bytes: self.required("minfreebytes")?,
            round_bytes: self.optional("roundbytes")?.filter(|&bytes| bytes > 0),
            accepts_size_limit: self.is_on("acceptreplsize"),
            accepts_other_code_pages: self.is_on("acceptcodepage"),
            allows_partition_switch: self.is_on("partitionswitch"),
        })
    }

    /// The masks in a parameter. If it is not set, they match no table.
    fn masks(&self, name: &str) -> Result<Masks> {
        Ok(self.optional(name)?.unwrap_or_default())
    }
}

impl Home {
    /// Reads the settings of a prepared capture.
    pub fn capture_config(&self, id: u32) -> Result<CaptureConfig> {
        self.typed_settings(Process::capture(id), |settings| settings.capture_config(id))
    }
}
