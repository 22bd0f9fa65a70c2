//! Snapshots of the whole statements that merge a staging table, show it and clean it up.

use serde_json::json;

use crate::deployment::Deployment;
use crate::fixtures::{apply_table, apply_table_with_unchanged_cells, external_table};
use crate::label::Label;
use crate::query::{MergeQuery, PendingRows, Truncation};
use crate::script::{MergeTrigger, merge_script};

fn statements(deployment: &Deployment) -> String {
    let query = MergeQuery::new(deployment).unwrap();
    let merge = query.merge(PendingRows::Stream, Truncation::Absent);
    let view = query.view();
    let cleanup = query.clean_up("<expired>");
    format!("-- merge\n{merge}\n\n-- view\n{view}\n\n-- cleanup\n{cleanup}")
}

#[test]
fn external_table_with_hard_deletes() {
    insta::assert_snapshot!(statements(&external_table(json!({}))));
}

#[test]
fn external_table_with_soft_deletes_that_keep_values() {
    let settings =
        json!({ "delete_type": "soft", "update_entire_line": false, "show_soft_deletes": true });
    insta::assert_snapshot!(statements(&external_table(settings)));
}

#[test]
fn external_table_with_a_cluster_key_and_timestamps() {
    let mut deployment = external_table(json!({}));
    deployment.cluster_key = vec!["ID".to_owned()];
    deployment.has_timestamps = true;
    insta::assert_snapshot!(statements(&deployment));
}

#[test]
fn apply_table_with_hard_deletes() {
    insta::assert_snapshot!(statements(&apply_table(json!({}))));
}

#[test]
fn apply_table_with_soft_deletes() {
    insta::assert_snapshot!(statements(&apply_table(json!({ "delete_type": "soft" }))));
}

#[test]
fn apply_table_that_inherits_unchanged_cells() {
    insta::assert_snapshot!(statements(&apply_table_with_unchanged_cells(json!({}))));
}

#[test]
fn first_merge_over_all_of_staging() {
    let deployment = external_table(json!({}));
    let query = MergeQuery::new(&deployment).unwrap();
    insta::assert_snapshot!(query.merge(PendingRows::WholeTable, Truncation::Absent));
}

#[test]
fn script_of_a_scheduled_merge() {
    let deployment = external_table(json!({}));
    let label = Label::new("Ann's app", deployment.table());
    let script = merge_script(&deployment, &label, MergeTrigger::Schedule, "STATISTICS");
    insta::assert_snapshot!(script.unwrap());
}

#[test]
fn script_for_an_apply_table() {
    let deployment = apply_table(json!({}));
    let label = Label::new("piste", deployment.table());
    let script = merge_script(&deployment, &label, MergeTrigger::Manual, "STATISTICS");
    insta::assert_snapshot!(script.unwrap());
}
