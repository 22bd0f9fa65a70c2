//! A bitmap of the keys that netting has seen.

const BITS_PER_KEY: usize = 2;
const KEYS_PER_BYTE: usize = 8 / BITS_PER_KEY;
/// The key has a change in the batch.
const SEEN: u8 = 1;
/// The key was in the table before the earliest of its changes seen so far.
const EXISTED: u8 = 2;

/// Two bits for each key number, so that a million keys stay in the processor's cache.
#[derive(Default)]
pub(crate) struct SeenKeys(Vec<u8>);

impl SeenKeys {
    /// Makes room for the key numbers below `limit`.
    pub(crate) fn grow(&mut self, limit: usize) {
        self.0.resize(limit.div_ceil(KEYS_PER_BYTE), 0);
    }

    /// Brings these keys' bits into the cache. The processor can overlap these reads, as it cannot
    /// those of [`Self::insert`].
    pub(crate) fn prefetch(&self, keys: &[usize]) {
        let all_bytes = keys.iter().fold(0, |all, key| all ^ self.0[key / KEYS_PER_BYTE]);
        std::hint::black_box(all_bytes);
    }

    /// Records a change of the key, and whether the key was in the table before that change.
    /// As for a set, the result is true if the key is new.
    pub(crate) fn insert(&mut self, key: usize, existed: bool) -> bool {
        let byte = &mut self.0[key / KEYS_PER_BYTE];
        let shift = shift_of(key);
        let is_new = *byte & (SEEN << shift) == 0;
        let bits = SEEN | (u8::from(existed) * EXISTED);
        *byte = (*byte & !(EXISTED << shift)) | (bits << shift);
        is_new
    }

    /// Whether the key was in the table before the earliest of its changes.
    pub(crate) fn existed(&self, key: usize) -> bool {
        self.0[key / KEYS_PER_BYTE] & (EXISTED << shift_of(key)) != 0
    }
}

/// Where a key's bits are within their byte.
fn shift_of(key: usize) -> usize {
    key % KEYS_PER_BYTE * BITS_PER_KEY
}
