//! `preview=1` on a capture: which tables it would take, and what that would cost.

use indicatif::HumanBytes;
use piste_connector::Inspection;
use piste_home::{CaptureConfig, Process};
use piste_model::Result;
use piste_ops::output::{Output, block_on, table};
use serde::Serialize;
use serde_json::json;

use crate::masks::unmatched_masks;
use crate::results::json_about;
use crate::tables::{SourceSurvey, SourceTable, survey_source};

/// What the capture would do with one table.
#[derive(Serialize)]
pub(crate) struct CapturePreview {
    table: String,
    rows: u64,
    bytes: u64,
    key: Vec<String>,
    keyless: bool,
    /// Some of `rows`, `DDL` and `load`.
    captured: Vec<&'static str>,
    /// The columns that would not be in the trail.
    left_out: Vec<String>,
    /// Why its rows cannot be captured.
    refusal: Option<String>,
}

pub(crate) fn print(config: &CaptureConfig, output: &mut Output) -> Result<()> {
    let source = block_on(survey_source(config))?;
    let previews = preview_tables(config, &source)?;
    let load_bytes = load_bytes(config, &source);
    let notices = unmatched_masks(config, &source.listing);
    let effects = config.settings.source_traits()?.effects_of_capturing;

    let mut lines = vec![text_table(&previews)];
    lines.extend(notices.iter().cloned());
    for preview in &previews {
        if let Some(refusal) = &preview.refusal {
            lines.push(format!("Cannot be captured: {refusal}"));
        }
    }
    lines.push(format!(
        "The load needs up to {} of trail disk, until every apply has taken it.",
        HumanBytes(load_bytes)
    ));
    lines.push(format!("What the application will notice:\n  {}", effects.join("\n  ")));
    let result = json!({ "tables": previews, "trail_bytes": load_bytes, "effects": effects, "notices": notices });
    output.result(&json_about(Process::capture(config.id), result), lines.join("\n"))
}

pub(crate) fn preview_tables(
    config: &CaptureConfig,
    source: &SourceSurvey,
) -> Result<Vec<CapturePreview>> {
    source.selected.iter().map(|table| CapturePreview::new(config, table)).collect()
}

/// The size in the source of the tables that are loaded.
pub(crate) fn load_bytes(config: &CaptureConfig, source: &SourceSurvey) -> u64 {
    let listed = source.selected.iter().map(|table| &table.listed);
    listed.filter(|table| config.load_option(&table.name).is_some()).map(|table| table.bytes).sum()
}

pub(crate) fn text_table(previews: &[CapturePreview]) -> String {
    let header = ["TABLE", "ROWS", "BYTES", "KEY", "CAPTURED", "LEFT OUT"];
    table(header, previews.iter().map(CapturePreview::text_row))
}

impl CapturePreview {
    fn new(config: &CaptureConfig, source_table: &SourceTable) -> Result<Self> {
        let SourceTable { listed, inspection } = source_table;
        let definition = &inspection.table;
        let key: Vec<_> =
            definition.key.iter().map(|&index| definition.columns[index].name.clone()).collect();
        let left_out = columns_left_out(config, inspection)?;

        let mut captured = Vec::new();
        let mut refusal = None;
        if config.dml.has(&listed.name) {
            captured.push("rows");
            refusal = inspection.obstacle();
        }
        if config.ddl.has(&listed.name) {
            captured.push("DDL");
        }
        if config.load_option(&listed.name).is_some() {
            captured.push("load");
        }
        Ok(Self {
            table: listed.name.to_string(),
            rows: listed.rows,
            bytes: listed.bytes,
            keyless: key.is_empty(),
            key,
            captured,
            left_out,
            refusal: refusal.map(|error| error.to_string()),
        })
    }

    fn text_row(&self) -> [String; 6] {
        [
            self.table.clone(),
            self.rows.to_string(),
            HumanBytes(self.bytes).to_string(),
            if self.keyless { "(keyless)".to_owned() } else { self.key.join(", ") },
            if self.refusal.is_some() { "refused".to_owned() } else { self.captured.join(", ") },
            self.left_out.join(", "),
        ]
    }
}

/// The columns that the source does not log, and then those that the capture's rules exclude.
fn columns_left_out(config: &CaptureConfig, inspection: &Inspection) -> Result<Vec<String>> {
    let projection = config.mapping.project(&inspection.table)?;
    let kept_columns = match &projection {
        Some(projection) => &projection.table.columns[..],
        None => &[],
    };
    let mut left_out = inspection.left_out.clone();
    for column in &inspection.table.columns {
        if !kept_columns.iter().any(|kept| kept.id == column.id) {
            left_out.push(column.name.clone());
        }
    }
    Ok(left_out)
}
