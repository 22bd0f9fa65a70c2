//! A source table as the catalogue has it now, and what may keep it from being captured.

use std::sync::Arc;

use piste_connector::TableToCapture;
use piste_home::MSSQL;
use piste_model::{Column, Error, TableDef};

use super::instances::CaptureInstance;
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
        table.generated = catalog.computed();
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
        // A server that has let the table have an instance knows better.
        if let Some(what) = self.what_cdc_refuses().filter(|_| !self.catalog.has_cdc) {
            return Some(Error::config(format!(
                "SQL Server's CDC cannot capture {name}, which {what}. List it in dmlexclude"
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

    fn what_cdc_refuses(&self) -> Option<String> {
        if let Some(kind) = self.catalog.refused_kind {
            Some(format!("is {kind}"))
        } else if self.catalog.has_column_set {
            Some("has a column set".to_owned())
        } else {
            let column = self.catalog.encrypted_column.as_ref()?;
            Some(format!("has the Always Encrypted column {column}"))
        }
    }

    /// How an instance with all columns would harm the application, if the server limits values
    /// to `limit` bytes. It lives with that already in the columns that `existing` ones capture.
    pub(super) fn size_limit_problem(
        &self,
        limit: i32,
        existing: &[CaptureInstance],
    ) -> Option<Error> {
        let is_captured =
            |column: &Column| existing.iter().any(|instance| instance.copies(column.id));
        let column =
            self.table.columns.iter().find(|column| is_large(column) && !is_captured(column))?;
        Some(Error::config(format!(
            "with CDC on {}, the application's writes of over {limit} bytes to its column {} would \
             fail (error 7139). {SIZE_LIMIT_ADVICE}",
            self.table.name, column.name
        )))
    }

    /// How CDC may damage the text of one of these columns.
    pub(super) fn code_page_risk(&self, columns: &[Column]) -> Option<Error> {
        let column =
            columns.iter().find(|column| self.catalog.other_code_pages.contains(&column.name))?;
        Some(Error::config(format!(
            "column {} of {} has another code page than the database, so CDC may damage its \
             characters outside ASCII. Change it to nvarchar, or accept that with acceptcodepage=1",
            column.name, self.table.name
        )))
    }
}

pub(super) const SIZE_LIMIT_ADVICE: &str = "Run EXEC sp_configure 'max text repl size', -1; \
    RECONFIGURE; (on RDS, set it in the parameter group), or accept that with acceptreplsize=1";

/// The error for a table that changed between two reads of the catalogue. A retry reads both anew.
pub(super) fn changed_meanwhile(table: &TableDef) -> Error {
    Error::transient(format!("{} changed meanwhile", table.name))
}
