//! The entry point: takes one table's changes, and nets them by key or as a multiset.

use std::sync::Arc;

use piste_model::{Op, Result, TableChanges, TableDef};

use crate::keyed::KeyedNetting;
use crate::{NetChanges, Trust, keyless};

/// Nets the changes of one table. Give it the latest changes first.
pub struct Batcher {
    table: Arc<TableDef>,
    netting: Netting,
    /// The least trust that came with any of the changes.
    trust: Trust,
    /// A truncate was seen, so that no earlier change matters.
    truncated: bool,
}

enum Netting {
    Keyed(Box<KeyedNetting>),
    /// All the changes, latest first. Any row may cancel against a much earlier one.
    Keyless(Vec<TableChanges>),
}

impl Batcher {
    pub fn new(table: Arc<TableDef>) -> Result<Self> {
        let netting = if table.is_keyless() {
            Netting::Keyless(Vec::new())
        } else {
            Netting::Keyed(Box::new(KeyedNetting::new(&table)?))
        };
        Ok(Self { table, netting, trust: Trust::Exact, truncated: false })
    }

    /// Takes the changes that came before all those taken so far.
    pub fn prepend(&mut self, mut changes: TableChanges, trust: Trust) -> Result<()> {
        if self.truncated {
            return Ok(());
        }
        self.trust = self.trust.min(trust);
        let last_truncate = changes.ops.values().iter().rposition(|&op| op == Op::Truncate as u8);
        if let Some(row) = last_truncate {
            self.truncated = true;
            let start = row + 1;
            changes = changes.slice(start, changes.rows.len() - start);
        }
        match &mut self.netting {
            Netting::Keyed(keyed) => {
                keyed.prepend(changes).map_err(|error| error.context(&self.table.name))?;
            }
            Netting::Keyless(inputs) => inputs.push(changes),
        }
        Ok(())
    }

    /// The net effect of all the changes taken.
    pub fn finish(self) -> Result<NetChanges> {
        let Self { table, netting, mut trust, truncated } = self;
        // A truncate leaves the target without any key that the source lacks.
        if truncated && trust == Trust::Inexact {
            trust = Trust::Exact;
        }
        let chunks = match netting {
            Netting::Keyed(keyed) => keyed.finish(trust)?,
            Netting::Keyless(mut inputs) => {
                inputs.reverse();
                keyless::net(&table, &inputs)?
            }
        };
        Ok(NetChanges { table, trust, truncated, chunks })
    }
}
