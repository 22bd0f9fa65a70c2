//! The fixed-size header before each compressed payload.

use piste_model::Seq;

pub(crate) const HEADER_BYTES: usize = 32;

/// The most that one frame may hold, decoded. It bounds what a reader allocates.
pub const MAX_FRAME_BYTES: usize = 1 << 30;

const FLAG_OPEN: u8 = 1;
const FLAG_PLANES: u8 = 2;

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

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) kind: RecordKind,
    /// A transaction is unfinished at the end of this frame.
    pub(crate) open: bool,
    /// It has planes and an outline, as no frame of format 1 has.
    pub(crate) planes: bool,
    pub(crate) first_seq: Seq,
    pub(crate) count: u32,
    pub(crate) stored_bytes: u32,
    pub(crate) decoded_bytes: u32,
    pub(crate) payload_crc: u32,
}

impl Header {
    pub(crate) fn end_seq(&self) -> Seq {
        self.first_seq.saturating_add(self.count.into())
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let flags = (u8::from(self.open) * FLAG_OPEN) | (u8::from(self.planes) * FLAG_PLANES);
        let mut bytes = vec![self.kind as u8, flags, 0, 0];
        bytes.extend(self.count.to_le_bytes());
        bytes.extend(self.first_seq.to_le_bytes());
        bytes.extend(self.stored_bytes.to_le_bytes());
        bytes.extend(self.decoded_bytes.to_le_bytes());
        bytes.extend(self.payload_crc.to_le_bytes());
        seal(bytes)
    }

    pub(crate) fn decode(bytes: &[u8; HEADER_BYTES]) -> Result<Self, &'static str> {
        let mut fields = unseal(bytes).ok_or("a frame header has the wrong checksum")?;
        let [kind, flags, _, _] = fields.bytes();
        let header = Self {
            kind: RecordKind::from_byte(kind).ok_or("a frame is of an unknown kind")?,
            open: flags & FLAG_OPEN != 0,
            planes: flags & FLAG_PLANES != 0,
            count: fields.u32(),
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

/// Appends the checksum of `bytes`.
pub(crate) fn seal(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// The fields of a sealed structure, if its checksum holds.
pub(crate) fn unseal(bytes: &[u8]) -> Option<Fields<'_>> {
    let (body, crc) = bytes.split_last_chunk()?;
    (crc32fast::hash(body) == u32::from_le_bytes(*crc)).then_some(Fields(body))
}

/// Reads the little-endian fields of a fixed-size structure in order.
pub(crate) struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    pub(crate) fn bytes<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().unwrap_or((&[0; N], &[]));
        self.0 = rest;
        *field
    }

    pub(crate) fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.bytes())
    }

    pub(crate) fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.bytes())
    }
}
