//! Snapshots of the whole statements that merge a staging table, show it and clean it up.

use serde_json::json;

use crate::fixtures::{apply_table, apply_table_with_unchanged_cells, external_table};
use crate::query::{Pending, Query};
use crate::registry::Deployed;

fn statements(deployment: &Deployed) -> String {
    let query = Query::new(deployment);
    let merge = query.merge(Pending::Stream);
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
    deployment.cluster = vec!["ID".to_owned()];
    deployment.timestamps = true;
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
    insta::assert_snapshot!(Query::new(&apply_table(json!({}))).merge(Pending::Staging));
}
