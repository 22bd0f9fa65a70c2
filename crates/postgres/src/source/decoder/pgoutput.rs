//! The messages of a replication stream in pgoutput's protocol, version 1.

use chrono::{DateTime, Utc};
use piste_model::{Op, Position, Result, SourcePoint};

use crate::catalog::description::TypeId;
use crate::source::fields::{Cell, FieldReader, malformed};
use crate::source::lsn;
use crate::source::messages::{MESSAGES, OwnMessage};

/// One CopyData message of the stream.
pub(super) enum StreamMessage<'a> {
    /// The server has read its log up to `log_end`, also where nothing was published.
    Keepalive {
        log_end: Position,
        sent_at: DateTime<Utc>,
    },
    Begin {
        commit: SourcePoint,
        xid: u32,
        /// `None` in a round.
        sent_at: Option<DateTime<Utc>>,
    },
    Commit,
    Relation {
        object: u32,
        relation: Relation,
    },
    /// Part of a transaction. Its fields are left unread, since it may be passed over.
    Content(ContentKind, FieldReader<'a>),
    /// A replication origin or a type, for which piste has no use.
    Ignored,
}

/// What a transaction is made of.
#[derive(Clone, Copy)]
pub(super) enum ContentKind {
    RowChange(Op),
    Truncate,
    LogicalMessage,
}

impl<'a> StreamMessage<'a> {
    pub(super) fn read(message: &'a [u8]) -> Result<Self> {
        let mut fields = FieldReader::new(message);
        if fields.byte()? == b'k' {
            let log_end = lsn::to_position(fields.number::<8>()?);
            return Ok(Self::Keepalive { log_end, sent_at: fields.time()? });
        }
        // The LSNs of this message and of the log's end.
        fields.skip(16)?;
        let sent_at = fields.time()?;
        Self::read_output(fields, Some(sent_at))
    }

    /// Reads a message as pgoutput itself has made it, without the stream's header.
    pub(super) fn read_output(
        mut fields: FieldReader<'a>,
        sent_at: Option<DateTime<Utc>>,
    ) -> Result<Self> {
        Ok(match fields.byte()? {
            b'B' => {
                // A position lies after the start of the commits that it covers.
                let position = lsn::to_position(fields.number::<8>()?.saturating_add(1));
                let commit = SourcePoint { position, time: fields.time()? };
                Self::Begin { commit, xid: fields.oid()?, sent_at }
            }
            b'C' => Self::Commit,
            b'R' => {
                Self::Relation { object: fields.oid()?, relation: Relation::read(&mut fields)? }
            }
            b'I' => Self::Content(ContentKind::RowChange(Op::Insert), fields),
            b'U' => Self::Content(ContentKind::RowChange(Op::Update), fields),
            b'D' => Self::Content(ContentKind::RowChange(Op::Delete), fields),
            b'T' => Self::Content(ContentKind::Truncate, fields),
            b'M' => Self::Content(ContentKind::LogicalMessage, fields),
            b'O' | b'Y' => Self::Ignored,
            _ => return Err(malformed()),
        })
    }
}

/// A table as the stream describes it, before its first change.
pub(super) struct Relation {
    /// It is `piste.events`, whose rows report DDL.
    pub(super) is_events: bool,
    pub(super) columns: Vec<RelationColumn>,
}

pub(super) struct RelationColumn {
    pub(super) name: String,
    pub(super) is_in_replica_identity: bool,
    pub(super) type_id: TypeId,
}

impl Relation {
    fn read(fields: &mut FieldReader<'_>) -> Result<Self> {
        let schema = fields.name()?;
        let table = fields.name()?;
        let _replica_identity = fields.byte()?;
        let mut columns = Vec::new();
        for _ in 0..fields.number::<2>()? {
            let is_in_replica_identity = fields.byte()? & 1 == 1;
            let name = fields.name()?.into_owned();
            let type_object = fields.oid()?;
            let type_modifier = fields.number::<4>()? as i32;
            let type_id = (type_object, type_modifier);
            columns.push(RelationColumn { name, is_in_replica_identity, type_id });
        }
        Ok(Self { is_events: schema == "piste" && table == "events", columns })
    }
}

/// An insert, update or delete.
pub(super) struct RowChange<'a> {
    /// The object id of the table that holds the row.
    pub(super) leaf: u32,
    pub(super) op: Op,
    /// The old row, if it was sent.
    pub(super) old: Option<Vec<Cell<'a>>>,
    /// The old row has every cell, and not only those of the replica identity.
    pub(super) is_old_whole: bool,
    pub(super) new: Option<Vec<Cell<'a>>>,
}

impl<'a> RowChange<'a> {
    pub(super) fn read(op: Op, fields: &mut FieldReader<'a>) -> Result<Self> {
        const NEW_ROW: u8 = b'N';
        const OLD_KEY: u8 = b'K';
        const OLD_ROW: u8 = b'O';
        let leaf = fields.oid()?;
        let first_tag = fields.byte()?;
        let first = fields.tuple()?;
        let (old, new) = match (op, first_tag) {
            (Op::Insert | Op::Update, NEW_ROW) => (None, Some(first)),
            (Op::Update, OLD_KEY | OLD_ROW) => {
                if fields.byte()? != NEW_ROW {
                    return Err(malformed());
                }
                (Some(first), Some(fields.tuple()?))
            }
            (Op::Delete, OLD_KEY | OLD_ROW) => (Some(first), None),
            _ => return Err(malformed()),
        };
        Ok(Self { leaf, op, old, is_old_whole: first_tag == OLD_ROW, new })
    }

    /// The new row, if this is an insert.
    pub(super) fn inserted(&self) -> Option<&[Cell<'a>]> {
        if self.op == Op::Insert { self.new.as_deref() } else { None }
    }

    /// Sets the old cells that were not sent to unknown, and fills in the unchanged new cells that
    /// the old row has.
    pub(super) fn complete(&mut self, relation: &Relation) {
        let Some(old) = &mut self.old else { return };
        if !self.is_old_whole {
            for (cell, column) in old.iter_mut().zip(&relation.columns) {
                if !column.is_in_replica_identity {
                    *cell = Cell::Unknown;
                }
            }
        }
        let Some(new) = &mut self.new else { return };
        for (new_cell, old_cell) in new.iter_mut().zip(old.iter()) {
            if *new_cell == Cell::Unchanged && matches!(old_cell, Cell::Text(_)) {
                *new_cell = *old_cell;
            }
        }
    }
}

/// The object ids of the tables that one TRUNCATE has emptied.
pub(super) fn read_truncated_leaves(fields: &mut FieldReader<'_>) -> Result<Vec<u32>> {
    let count = fields.number::<4>()?;
    let _options = fields.byte()?;
    (0..count).map(|_| fields.oid()).collect()
}

/// The content of a logical message, if it is one of piste's.
pub(super) fn read_own_message(fields: &mut FieldReader<'_>) -> Result<Option<OwnMessage>> {
    // Its flags and its LSN.
    fields.skip(9)?;
    let prefix = fields.name()?;
    let content = fields.counted_bytes()?;
    if prefix != MESSAGES {
        return Ok(None);
    }
    Ok(serde_json::from_slice(content).ok())
}
