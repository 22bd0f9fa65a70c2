//! Collects the rows that the target must gain and lose into requests of bounded size.

use std::iter::repeat_n;

use piste_home::Repair;
use piste_model::{Result, Seq};

use crate::compared_table::ComparedTable;
use crate::observation::{Cells, Observation, decode_cells};
use crate::report::DifferenceKind;
use crate::verdict::Mismatch;

/// A request is sent once its rows have about this size.
const MAX_REQUEST_BYTES: usize = 4 << 20;

/// The repairs of one table that have not been sent to the apply yet.
pub(crate) struct RepairBuilder<'a> {
    table: &'a ComparedTable,
    /// The sequence number at which the differences were found.
    as_of: Seq,
    write: Vec<Cells>,
    delete: Vec<Cells>,
    bytes: usize,
}

impl<'a> RepairBuilder<'a> {
    pub(crate) fn new(table: &'a ComparedTable, as_of: Seq) -> Self {
        Self { table, as_of, write: Vec::new(), delete: Vec::new(), bytes: 0 }
    }

    /// Adds what makes the target's rows of one key equal to `source`, the source's row if any.
    pub(crate) fn add(
        &mut self,
        key_json: &[u8],
        mismatch: &Mismatch,
        source: Option<&Observation<'_>>,
    ) -> Result<()> {
        let keyless = self.table.route.table.is_keyless();
        let is_extra = mismatch.kind == DifferenceKind::Extra;
        let copies = if keyless { mismatch.rows as usize } else { 1 };
        if is_extra {
            let row = self.row_with_key(decode_cells(key_json)?);
            self.delete.extend(repeat_n(row, copies));
        }
        // A delete by key takes the right row with its duplicates, so that one is written again.
        // Of a keyless row, only the extra copies go.
        if let Some(source) = source
            && !(is_extra && keyless)
        {
            self.write.extend(repeat_n(decode_cells(source.row_json)?, copies));
        }
        let row_bytes = source.map_or(0, |source| source.row_json.len());
        self.bytes += copies * (key_json.len() + row_bytes);
        Ok(())
    }

    /// A row of the target's table with this key, and NULL in its other columns.
    fn row_with_key(&self, key: Cells) -> Cells {
        let mut row = vec![None; self.table.route.replica_table.columns.len()];
        for (&index, value) in self.table.key.iter().zip(key) {
            row[self.table.judged[index]] = value;
        }
        row
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes >= MAX_REQUEST_BYTES
    }

    /// Returns all that has been added as one request, and starts anew.
    pub(crate) fn take(&mut self) -> Repair {
        self.bytes = 0;
        Repair {
            table: self.table.definition.table.id,
            version: self.table.definition.table.version,
            as_of: self.as_of,
            write: std::mem::take(&mut self.write),
            delete: std::mem::take(&mut self.delete),
        }
    }
}
