//! The rules that decide which rows a merge table holds. No I/O.
//!
//! The merge table's label records them. So piste can tell whether a deployment may remove merged
//! rows, even if it knows nothing else of the deployment before.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::deployment::Deployment;
use crate::settings::DeleteType;

/// The parts of a deployment by which a merge removes a row or replaces it with another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MergeRules {
    pub(crate) delete_type: DeleteType,
    /// As [`crate::staging::StagingTable::key_identity`] gives it.
    pub(crate) key: BTreeSet<String>,
    /// Empty unless `cluster_delete` is in effect.
    cluster: Vec<String>,
    order_column: String,
    flag_column: String,
    delete_flags: Vec<String>,
}

impl MergeRules {
    pub(crate) fn of(deployment: &Deployment) -> Self {
        let Deployment { staging, settings, cluster_key, .. } = deployment;
        let metadata = deployment.metadata_columns();
        Self {
            delete_type: settings.delete_type,
            key: staging.key_identity(),
            cluster: if settings.cluster_delete { cluster_key.clone() } else { Vec::new() },
            order_column: metadata.order,
            flag_column: metadata.flag,
            delete_flags: metadata.delete_flags,
        }
    }

    /// Whether these rules may remove a row that was merged under `earlier` ones.
    pub(crate) fn may_remove_rows_of(&self, earlier: &Self) -> bool {
        let ends_soft_deletes =
            earlier.delete_type == DeleteType::Soft && self.delete_type == DeleteType::Hard;
        let has_new_cluster_key = !self.cluster.is_empty() && self.cluster != earlier.cluster;
        let has_new_delete_flag =
            self.delete_flags.iter().any(|flag| !earlier.delete_flags.contains(flag));
        let has_other_columns = self.key != earlier.key
            || self.order_column != earlier.order_column
            || self.flag_column != earlier.flag_column;
        ends_soft_deletes || has_new_cluster_key || has_new_delete_flag || has_other_columns
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::external_table;

    fn may_remove_rows(from: Value, to: Value) -> bool {
        let rules = |settings| {
            let cluster_key = vec!["ID".to_owned()];
            MergeRules::of(&Deployment { cluster_key, ..external_table(settings) })
        };
        rules(to).may_remove_rows_of(&rules(from))
    }

    #[test]
    fn a_change_removes_rows_in_one_direction_only() {
        for (keeping, removing) in [
            (json!({ "delete_type": "soft" }), json!({ "delete_type": "hard" })),
            (json!({ "cluster_delete": false }), json!({ "cluster_delete": true })),
            (json!({ "delete_flag": "D" }), json!({ "delete_flag": "D,X" })),
        ] {
            assert!(may_remove_rows(keeping.clone(), removing.clone()), "{removing}");
            assert!(!may_remove_rows(removing, keeping.clone()), "{keeping}");
        }
    }

    #[test]
    fn another_order_may_remove_rows_and_another_schedule_does_not() {
        assert!(may_remove_rows(json!({}), json!({ "metadata_timestamp_field": "NOTE" })));
        assert!(!may_remove_rows(json!({}), json!({ "merge_schedule_time": 2 })));
    }
}
