//! The header of a frame: the fixed-size part before each compressed payload.

use piste_model::Seq;

use crate::fields::{Fields, with_checksum};

pub(crate) const HEADER_BYTES: usize = 32;

/// The most that one frame may hold, decoded. It bounds what a reader allocates.
pub const MAX_FRAME_BYTES: usize = 1 << 30;

const FLAG_WITHIN_TRANSACTION: u8 = 1;
const FLAG_FORMAT_2: u8 = 2;

/// What a frame holds: a variant of [`crate::Record`], or the state that opens a segment.
/// The trail stores the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum RecordKind {
    State = 1,
    Source = 2,
    Tables = 3,
    Changes = 4,
    Progress = 5,
    LoadBegin = 6,
    LoadRows = 7,
    LoadEnd = 8,
}

impl RecordKind {
    fn from_byte(byte: u8) -> Option<Self> {
        use RecordKind::*;
        let all = [State, Source, Tables, Changes, Progress, LoadBegin, LoadRows, LoadEnd];
        all.into_iter().find(|&kind| kind as u8 == byte)
    }
}

/// Where a frame ends, as seen from the source's transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// Only such a place can become the durable end.
    BetweenTransactions,
    WithinTransaction,
}

/// All that is needed to skip a frame, or to read and check its payload.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FrameHeader {
    pub(crate) kind: RecordKind,
    pub(crate) ending: Ending,
    /// Its rows are byte-shuffled, and its JSON is compressed apart from them and gives their
    /// sizes. No frame of format 1 is like that.
    pub(crate) is_format_2: bool,
    pub(crate) first_seq: Seq,
    /// How many sequence numbers it takes.
    pub(crate) seq_count: u32,
    /// The size of the payload on disk, and decompressed.
    pub(crate) stored_bytes: u32,
    pub(crate) decoded_bytes: u32,
    /// The checksum of the payload as it is on disk.
    pub(crate) payload_crc: u32,
}

impl FrameHeader {
    /// One past its last sequence number.
    pub(crate) fn end_seq(&self) -> Seq {
        self.first_seq.saturating_add(self.seq_count.into())
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut flags = 0;
        if self.ending == Ending::WithinTransaction {
            flags |= FLAG_WITHIN_TRANSACTION;
        }
        if self.is_format_2 {
            flags |= FLAG_FORMAT_2;
        }
        let mut bytes = vec![self.kind as u8, flags, 0, 0];
        bytes.extend(self.seq_count.to_le_bytes());
        bytes.extend(self.first_seq.to_le_bytes());
        bytes.extend(self.stored_bytes.to_le_bytes());
        bytes.extend(self.decoded_bytes.to_le_bytes());
        bytes.extend(self.payload_crc.to_le_bytes());
        with_checksum(bytes)
    }

    /// The error says how the header is damaged.
    pub(crate) fn decode(bytes: &[u8; HEADER_BYTES]) -> Result<Self, &'static str> {
        let mut fields = Fields::verify(bytes).ok_or("a frame header has the wrong checksum")?;
        let [kind, flags, _, _] = fields.bytes();
        let ending = if flags & FLAG_WITHIN_TRANSACTION == 0 {
            Ending::BetweenTransactions
        } else {
            Ending::WithinTransaction
        };
        let header = Self {
            kind: RecordKind::from_byte(kind).ok_or("a frame is of an unknown kind")?,
            ending,
            is_format_2: flags & FLAG_FORMAT_2 != 0,
            seq_count: fields.u32(),
            first_seq: fields.u64(),
            stored_bytes: fields.u32(),
            decoded_bytes: fields.u32(),
            payload_crc: fields.u32(),
        };
        if header.decoded_bytes as usize > MAX_FRAME_BYTES {
            return Err("a frame is larger than the format allows");
        }
        Ok(header)
    }
}
