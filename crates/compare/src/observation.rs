//! One row as it was seen in the source, the target or the trail, and its form in a spill file.

use piste_model::{Error, Op, Result, Seq};

/// The values of a row or a key, as text.
pub(crate) type Cells = Vec<Option<String>>;

/// The cells as JSON, which is how a spill file has keys and whole rows.
pub(crate) fn encode_cells(cells: &Cells) -> Result<Vec<u8>> {
    serde_json::to_vec(cells).map_err(Error::internal)
}

pub(crate) fn decode_cells(json: &[u8]) -> Result<Cells> {
    serde_json::from_slice(json).map_err(Error::internal)
}

/// Stands in place of the digest of a cell that a change does not repeat.
pub(crate) const NOT_GIVEN: u64 = 0;

/// Where a row was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SeenIn {
    Source,
    Target,
    /// A change in the trail. `exists` says whether there is a row with that key after it.
    Trail {
        seq: Seq,
        exists: bool,
    },
}

impl SeenIn {
    pub(crate) fn change(seq: Seq, op: u8) -> Self {
        Self::Trail { seq, exists: op == Op::Insert as u8 || op == Op::Update as u8 }
    }

    /// Packs it into one word. Sequence numbers start at 1, so 0 and 1 are free.
    fn to_word(self) -> u64 {
        match self {
            Self::Source => 0,
            Self::Target => 1,
            Self::Trail { seq, exists } => seq * 2 + u64::from(exists),
        }
    }

    fn from_word(word: u64) -> Self {
        match word {
            0 => Self::Source,
            1 => Self::Target,
            _ => Self::Trail { seq: word / 2, exists: word % 2 == 1 },
        }
    }
}

/// One row as it was seen in one place, with a digest in place of each value.
pub(crate) struct Observation<'a> {
    pub(crate) seen_in: SeenIn,
    pub(crate) digests: &'a [[u8; 8]],
    /// The source's whole row as JSON, if a repair may need it. Otherwise empty.
    pub(crate) row_json: &'a [u8],
}

impl<'a> Observation<'a> {
    /// Lays out a word for the place, a word for each digest, and then the row.
    pub(crate) fn encode(seen_in: SeenIn, digests: &[u64], row_json: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(8 * (digests.len() + 1) + row_json.len());
        bytes.extend_from_slice(&seen_in.to_word().to_le_bytes());
        for digest in digests {
            bytes.extend_from_slice(&digest.to_le_bytes());
        }
        bytes.extend_from_slice(row_json);
        bytes
    }

    /// The inverse of [`Self::encode`]. `None` if the bytes are too few for so many columns.
    pub(crate) fn decode(bytes: &'a [u8], columns: usize) -> Option<Self> {
        let (word_bytes, row_json) = bytes.split_at_checked(8 * (columns + 1))?;
        let (words, _) = word_bytes.as_chunks();
        let (place, digests) = words.split_first()?;
        Some(Self { seen_in: SeenIn::from_word(u64::from_le_bytes(*place)), digests, row_json })
    }

    /// Whether it says what the column holds. A change need not.
    pub(crate) fn gives(&self, column: usize) -> bool {
        self.digests[column] != NOT_GIVEN.to_le_bytes()
    }

    /// Its sequence number, if it is a change in the trail.
    pub(crate) fn seq(&self) -> Option<Seq> {
        match self.seen_in {
            SeenIn::Trail { seq, .. } => Some(seq),
            SeenIn::Source | SeenIn::Target => None,
        }
    }

    /// Whether it is a change in the trail that comes after this sequence number.
    pub(crate) fn is_change_after(&self, seq: Seq) -> bool {
        self.seq().is_some_and(|own| own > seq)
    }

    /// Whether it is a change after which there is a row with its key.
    pub(crate) fn leaves_row(&self) -> bool {
        matches!(self.seen_in, SeenIn::Trail { exists: true, .. })
    }
}
