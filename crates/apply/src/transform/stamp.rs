//! Gives the meta columns their values. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::{
    ArrayRef, BooleanArray, Int64Array, StringArray, TimestampMicrosecondArray, new_null_array,
};
use chrono::{DateTime, Utc};
use piste_connector::Stamps;
use piste_model::{Column, Meta, Moment, Role, Seq, TableDef, WriteMode, changelog, text};
use piste_netchange::NetRows;

use crate::read::batch::SourceCommits;

/// The changes between which a row is current.
#[derive(Clone, Copy)]
pub(super) struct Lifetime {
    /// The change that gave the row its values. Zero for a loaded row.
    pub(super) from: Seq,
    /// The change that replaced or deleted it.
    pub(super) to: Option<Seq>,
}

/// Stamps the rows of one batch.
#[derive(Clone, Copy)]
pub(crate) struct Stamper<'a> {
    pub(crate) commits: &'a SourceCommits,
    pub(crate) now: DateTime<Utc>,
}

impl Stamper<'_> {
    /// Adds the table's meta columns to rows that are all current.
    pub(super) fn stamp_current(&self, table: &TableDef, chunk: &mut NetRows) {
        if table.meta_columns().next().is_some() {
            let current: Vec<_> =
                chunk.seqs.iter().map(|&from| Lifetime { from, to: None }).collect();
            self.stamp(table, chunk, &current);
        }
    }

    /// Adds the table's meta columns. Those that only a change log has are NULL.
    pub(super) fn stamp(&self, table: &TableDef, chunk: &mut NetRows, rows: &[Lifetime]) {
        for (index, _) in table.meta_columns() {
            chunk.rows.columns.push(self.values(table.write_mode, &table.columns[index], rows));
        }
    }

    fn values(&self, mode: WriteMode, column: &Column, rows: &[Lifetime]) -> ArrayRef {
        // A deleted row describes its delete, and a version the change that made it.
        let described = |row: &Lifetime| match row.to {
            Some(to) if mode == WriteMode::Soft => to,
            _ => row.from,
        };
        let time_of = |seq| self.commits.clock_time(seq).map(|time| time.timestamp_micros());
        let rows = rows.iter();
        let times = |time: &dyn Fn(&Lifetime) -> Option<i64>| -> ArrayRef {
            Arc::new(rows.clone().map(time).collect::<TimestampMicrosecondArray>())
        };
        let flags = |flag: fn(&Lifetime) -> bool| -> ArrayRef {
            Arc::new(rows.clone().map(|row| Some(flag(row))).collect::<BooleanArray>())
        };
        match column.role {
            Role::Meta(Meta::Deleted) => flags(|row| row.to.is_some()),
            Role::Meta(Meta::Active) => flags(|row| row.to.is_none()),
            Role::Meta(Meta::ValidFrom) => times(&|row| time_of(row.from)),
            Role::Meta(Meta::ValidTo) => times(&|row| time_of(row.to?)),
            Role::Meta(Meta::CommittedAt) => times(&|row| time_of(described(row))),
            Role::Meta(Meta::SyncedAt | Meta::InsertedAt) => {
                times(&|_| Some(self.now.timestamp_micros()))
            }
            Role::Meta(Meta::Seq) => {
                let number = |row| i64::try_from(described(row)).ok().filter(|&seq| seq > 0);
                Arc::new(rows.map(number).collect::<Int64Array>())
            }
            Role::Meta(Meta::Position) => {
                let position = |row| Some(self.commits.of(described(row))?.position.to_string());
                Arc::new(rows.map(position).collect::<StringArray>())
            }
            _ => new_null_array(&column.logical.arrow(), rows.len()),
        }
    }

    /// The values for rows that the change with this number adds or retires in the target itself.
    pub(super) fn stamps(&self, table: &TableDef, seq: Seq) -> Stamps {
        let texts = |row: Lifetime, letter: &str| {
            let mut texts = BTreeMap::new();
            for (index, meta) in table.meta_columns() {
                let column = &table.columns[index];
                let text = match meta {
                    Meta::Op => Some(letter.to_owned()),
                    _ => text::cell(
                        column.logical,
                        &self.values(table.write_mode, column, &[row]),
                        0,
                    ),
                };
                texts.extend(text.map(|text| (index, text)));
            }
            texts
        };
        Stamps {
            added: texts(Lifetime { from: seq, to: None }, changelog::LOAD),
            retired: texts(Lifetime { from: seq, to: Some(seq) }, changelog::TRUNCATE),
        }
    }
}

/// As [`Stamper::stamps`], for something that no source transaction has done.
pub(crate) fn stamps_at(table: &TableDef, moment: &Moment, now: DateTime<Utc>) -> Stamps {
    Stamper { commits: &SourceCommits::at(moment), now }.stamps(table, moment.seq)
}
