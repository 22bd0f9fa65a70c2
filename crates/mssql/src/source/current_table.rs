//! A source table as the catalogue has it now, and what may keep it from being captured.

use std::sync::Arc;

use piste_connector::TableToCapture;
use piste_home::MSSQL;
use piste_model::{Error, TableDef};

use crate::catalog::{CatalogTable, ObjectId};
use crate::types::{is_large, is_legacy_large};

/// A table's newest definition, which may be ahead of the changes that have been read.
pub(super) struct CurrentTable {
    pub(super) table: Arc<TableDef>,
    pub(super) catalog: CatalogTable,
}

impl CurrentTable {
    pub(super) fn new(wanted: &TableToCapture, catalog: CatalogTable) -> Self {
        let key = if wanted.needs_old_rows { Vec::new() } else { catalog.best_key() };
        let mut table = TableDef::new(wanted.id, wanted.name.clone(), catalog.columns.clone(), key);
        table.dialect = MSSQL.into();
        table.object = wanted.object;
        Self { table: Arc::new(table), catalog }
    }

    pub(super) fn object(&self) -> ObjectId {
        self.table.object as ObjectId
    }

    /// Why the table's changes cannot be captured, if they cannot.
    pub(super) fn refusal(&self) -> Option<Error> {
        let name = &self.table.name;
        if let Some(column) = &self.catalog.masked_column {
            return Some(Error::config(format!(
                "column {column} of {name} would be read masked. \
                 GRANT UNMASK to the capture's user, or list the table in dmlexclude"
            )));
        }
        if self.table.is_keyless()
            && let Some(column) = self.table.columns.iter().find(|column| is_legacy_large(column))
        {
            return Some(Error::config(format!(
                "CDC does not say which row was deleted from {name}, which has no key and whose \
                 column {} is {}. Add a key, change the column to a (max) type, or list the table \
                 in dmlexclude",
                column.name, column.native
            )));
        }
        None
    }

    /// How enabling CDC would harm the application, if the server limits values to `limit` bytes.
    pub(super) fn size_limit_problem(&self, limit: i32) -> Option<Error> {
        // The application lives with the limit already.
        if self.catalog.has_cdc {
            return None;
        }
        let column = self.table.columns.iter().find(|column| is_large(column))?;
        Some(Error::config(format!(
            "with CDC on {}, the application's writes of over {limit} bytes to its column {} would \
             fail (error 7139). Run EXEC sp_configure 'max text repl size', -1; RECONFIGURE; \
             (on RDS, set it in the parameter group), or accept that with acceptreplsize=1",
            self.table.name, column.name
        )))
    }
}

/// The error for a table that changed between two reads of the catalogue. A retry reads both anew.
pub(super) fn changed_meanwhile(table: &TableDef) -> Error {
    Error::transient(format!("{} changed meanwhile", table.name))
}
