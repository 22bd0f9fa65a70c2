//! What the registry records about one staging table. No I/O.

use std::collections::BTreeSet;

use piste_model::{Error, Result};
use piste_snowflake::sql::literal;
use serde::{Deserialize, Serialize};

use crate::names::{ObjectKind, ObjectName};
use crate::settings::SourceSettings;
use crate::staging::{MetadataColumns, StagingTable};

/// What the name of a pending view has after that of its view.
const PENDING_VIEW_SUFFIX: &str = "$PENDING";

/// Whether one of piste's views is a [pending view](Deployment::pending_view).
pub(crate) fn is_pending_view(view: &ObjectName) -> bool {
    view.name.ends_with(PENDING_VIEW_SUFFIX)
}

/// Whether a task runs on its schedule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum TaskState {
    Started,
    /// Snowflake creates tasks in this state.
    #[default]
    Suspended,
}

/// The columns and settings from which a staging table's merge objects are built. The objects keep
/// to these until they are deployed again, whatever happens to the source's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Deployment {
    pub(crate) staging: StagingTable,
    pub(crate) settings: SourceSettings,
    /// Whether the merge table records when each row was inserted and last updated.
    #[serde(rename = "timestamps")]
    pub(crate) has_timestamps: bool,
    /// The key columns by which rows replace each other as a group. Usually empty.
    #[serde(rename = "cluster")]
    pub(crate) cluster_key: Vec<String>,
    /// Its turn among the source's tables, in a schedule with a step.
    #[serde(rename = "slot")]
    pub(crate) schedule_slot: u32,
    /// An operator has suspended its merges.
    pub(crate) suspended: bool,
    /// The objects that an operator has dropped. They stay dropped until the next `deploy`.
    pub(crate) dropped: BTreeSet<ObjectKind>,
    /// Its view is still that of an earlier deployment, since replacing it would drop policies.
    #[serde(rename = "outdated_view", default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_outdated_view: bool,
}

impl Deployment {
    /// The name of the staging table.
    pub(crate) fn table(&self) -> &ObjectName {
        &self.staging.name
    }

    /// The name of one of its merge objects.
    pub(crate) fn object(&self, kind: ObjectKind) -> ObjectName {
        self.settings.object_name(kind, self.table())
    }

    /// The name of the view of the rows after the last merge. Only an apply's table has one.
    pub(crate) fn pending_view(&self) -> Option<ObjectName> {
        if !self.staging.is_written_by_apply() {
            return None;
        }
        let view = self.object(ObjectKind::View);
        Some(view.parent.object(&format!("{}{PENDING_VIEW_SUFFIX}", view.name)))
    }

    /// The names of all its objects of one kind. There may be two views.
    pub(crate) fn objects(&self, kind: ObjectKind) -> Vec<ObjectName> {
        let mut objects = vec![self.object(kind)];
        if kind == ObjectKind::View {
            objects.extend(self.pending_view());
        }
        objects
    }

    /// Fails if the cluster key has a column that cannot cluster, as an edited file may give it.
    pub(crate) fn check_cluster_key(&self) -> Result<()> {
        for name in &self.cluster_key {
            let is_declared_key = self.staging.field(name).is_some_and(|field| field.is_key);
            if !is_declared_key {
                return Err(Error::config(format!(
                    "{} cannot cluster by {name}, which is not in its primary key. \
                     Take it out of the table's cluster in the file of sources",
                    self.table()
                )));
            }
        }
        Ok(())
    }

    pub(crate) fn metadata_columns(&self) -> MetadataColumns {
        self.staging.metadata_columns(&self.settings)
    }

    /// Whether an object is meant to exist and work. The view and the task need the stream.
    pub(crate) fn is_enabled(&self, kind: ObjectKind) -> bool {
        if kind == ObjectKind::Table {
            return true;
        }
        !self.dropped.contains(&kind) && !self.dropped.contains(&ObjectKind::Stream)
    }

    /// The state that its task is meant to be in.
    pub(crate) fn wanted_task_state(&self) -> TaskState {
        if self.suspended || !self.is_enabled(ObjectKind::Task) {
            TaskState::Suspended
        } else {
            TaskState::Started
        }
    }

    /// An SQL condition that its stream has rows. It needs no warehouse.
    pub(crate) fn stream_has_data(&self) -> String {
        let stream = self.object(ObjectKind::Stream).sql();
        format!("SYSTEM$STREAM_HAS_DATA({})", literal(&stream))
    }

    /// Fails with a message for the operator if a merge has had to leave rows out.
    pub(crate) fn check_no_rejected_rows(&self, rejected_rows: u64) -> Result<()> {
        if rejected_rows == 0 {
            return Ok(());
        }
        Err(Error::data(format!(
            "{rejected_rows} rows of {} have an unknown flag or no timestamp, and are kept there \
             unmerged. Fix them or the flag settings, then run piste-merge deploy and merge",
            self.table()
        )))
    }
}
