//! Finds the masks of a capture that match no table, before it starts.

use piste_connector::ListedTable;
use piste_home::{CaptureConfig, did_you_mean};
use piste_rules::{Mask, Masks};

/// The masks that match none of the source's tables, each with a close name if there is one.
pub(crate) fn unmatched<'a>(masks: &'a Masks, listing: &[ListedTable]) -> Vec<(&'a Mask, String)> {
    let mut found = Vec::new();
    for mask in masks.iter().filter(|mask| !listing.iter().any(|table| mask.matches(&table.name))) {
        let mut names: Vec<_> = listing.iter().map(|table| table.name.to_string()).collect();
        names.extend(listing.iter().map(|table| format!("{}.%", table.name.schema)));
        found.push((mask, did_you_mean(&mask.to_string(), names.iter().map(String::as_str))));
    }
    found
}

/// A line for each of the capture's masks that has no effect on the source's tables.
pub(crate) fn unmatched_masks(config: &CaptureConfig, listing: &[ListedTable]) -> Vec<String> {
    let mut lines = Vec::new();
    for (parameter, masks) in [
        ("dmlinclude", &config.dml.include),
        ("dmlexclude", &config.dml.exclude),
        ("ddlinclude", &config.ddl.include),
        ("ddlexclude", &config.ddl.exclude),
        ("loadexclude", &config.load_exclude),
    ] {
        for (mask, suggestion) in unmatched(masks, listing) {
            lines.push(format!("{parameter}: {mask} matches no table{suggestion}"));
        }
    }
    lines.extend(piste_capture_loop::unused_load_masks(config, listing));
    lines
}
