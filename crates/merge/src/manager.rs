//! Changes the objects in Snowflake, and records in the registry what they have become.
//!
//! The public methods are the commands of `piste-merge`. They take names as the user typed them.

mod alter_table;
mod backups;
mod columns;
mod deploy;
mod housekeeping;
mod merge_table;
mod merging;
mod missing_rows;
mod objects;
mod policies;
mod reconcile;
mod renames;
mod sources;
mod status;
mod strays;
mod tables;
mod tasks;
mod unclaimed;
mod views;

use std::collections::BTreeMap;
use std::fmt::Display;

use piste_model::{Error, Result};

pub(crate) use self::status::Leftovers;
use crate::catalog::Catalog;
use crate::connection::MergeConnection;
use crate::deployment::Deployment;
use crate::label::Label;
use crate::locked_registry::LockedRegistry;
use crate::names::ObjectName;

/// What went wrong with a source's staging tables, by the table's name.
pub(crate) type TableProblems = BTreeMap<String, Error>;

/// A connection together with the locked registry. It lives for one command or one pass of the
/// controller, since it holds the lock and caches Snowflake's listings.
pub struct Manager<'a> {
    connection: &'a MergeConnection,
    catalog: Catalog<'a>,
    pub(crate) registry: LockedRegistry,
    /// The operator has asked for something that takes the policies off views.
    may_drop_policies: bool,
}

/// What a command has done.
pub struct Outcome {
    /// The words that go before the list, such as "Created".
    pub(crate) verb: &'static str,
    /// The objects that it concerned. Empty if there was nothing to do.
    pub(crate) objects: Vec<String>,
}

impl Outcome {
    fn new(verb: &'static str, objects: impl IntoIterator<Item = impl Display>) -> Self {
        Self { verb, objects: objects.into_iter().map(|object| object.to_string()).collect() }
    }
}

/// Whether a backup can become a merge table again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reclaim {
    /// Yes, if its staging table turns up under another name.
    IfRenamed,
    Never,
}

impl<'a> Manager<'a> {
    pub(crate) fn new(connection: &'a MergeConnection, registry: LockedRegistry) -> Self {
        let catalog = Catalog::new(&connection.session);
        Self { connection, catalog, registry, may_drop_policies: false }
    }

    /// The label for the merge objects of a staging table.
    pub(crate) fn label_for(&self, staging_table: &ObjectName) -> Label {
        Label::new(&self.registry.app.app_name, staging_table)
    }

    /// Stores a deployment in the registry's files.
    fn save_deployment(&mut self, deployment: &Deployment) -> Result<()> {
        let table = deployment.table();
        let source = self.registry.source_mut(&table.parent)?;
        source.deployments.insert(table.name.clone(), deployment.clone());
        if let Some(token) = deployment.staging.token() {
            source.reclaimable_backups.remove(&token);
            source.retired_suspensions.remove(&token);
        }
        self.registry.save()
    }
}
