/// Two bits for each key number, so that a million keys stay in the processor's cache: whether the
/// key has been seen, and whether it was there before the earliest of its changes so far.
#[derive(Default)]
pub(crate) struct Sightings(Vec<u8>);

const PER_BYTE: usize = 4;
const SEEN: u8 = 1;
const EXISTED: u8 = 2;

impl Sightings {
    pub(crate) fn make_room(&mut self, numbers: usize) {
        self.0.resize(numbers.div_ceil(PER_BYTE), 0);
    }

    /// Brings these keys' bits into the cache. The reads overlap, as those of `note` cannot.
    pub(crate) fn fetch(&self, numbers: &[usize]) {
        std::hint::black_box(numbers.iter().fold(0, |all, number| all ^ self.0[number / PER_BYTE]));
    }

    /// True if the key had not been seen.
    pub(crate) fn note(&mut self, number: usize, existed: bool) -> bool {
        let (byte, shift) = (&mut self.0[number / PER_BYTE], number % PER_BYTE * 2);
        let new = *byte & (SEEN << shift) == 0;
        *byte = (*byte & !(EXISTED << shift)) | ((SEEN | (u8::from(existed) * EXISTED)) << shift);
        new
    }

    pub(crate) fn existed(&self, number: usize) -> bool {
        self.0[number / PER_BYTE] & (EXISTED << (number % PER_BYTE * 2)) != 0
    }
}
