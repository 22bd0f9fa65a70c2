//! Wraps each object with the format's version and a checksum, and encrypts it if there is a key.

use std::num::NonZeroU32;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::{hmac, pbkdf2, rand};
use bytes::Bytes;
use piste_home::StoreSettings;
use piste_model::{Error, Result};

use crate::FORMAT_VERSION;

const MAGIC: &[u8; 8] = b"PISTEOBJ";
const PLAIN: u32 = 0;
const ENCRYPTED: u32 = 1;
const PLAIN_HEADER_BYTES: usize = 16;
const KEY_ID_BYTES: usize = 8;
const SALT_BYTES: usize = 32;
const ENCRYPTED_HEADER_BYTES: usize = PLAIN_HEADER_BYTES + KEY_ID_BYTES + SALT_BYTES;
/// For the cipher's tag and the checksum.
const TRAILER_BYTES: usize = 20;
const PASSPHRASE_SALT: &[u8] = b"piste trail store";
const PASSPHRASE_ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
/// In place of a key to read with, it allows objects that are not encrypted.
const NO_KEY: &str = "none";

/// Why an object cannot be opened.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    Damaged(&'static str),
    Newer(u32),
    /// It is encrypted with none of the keys.
    OtherKey,
    /// It is not encrypted, so anyone who may write to the store could have made it.
    NotEncrypted,
}

struct Key(hmac::Key);

impl Key {
    fn of(passphrase: &str) -> Self {
        let mut bytes = [0; 32];
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            PASSPHRASE_ROUNDS,
            PASSPHRASE_SALT,
            passphrase.as_bytes(),
            &mut bytes,
        );
        Self(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
    }

    fn id(&self) -> Vec<u8> {
        hmac::sign(&self.0, b"id").as_ref()[..KEY_ID_BYTES].to_vec()
    }

    /// Each object has a key of its own, so its nonce can be zero.
    fn for_object(&self, salt: &[u8]) -> Option<(LessSafeKey, Nonce)> {
        let key = UnboundKey::new(&AES_256_GCM, hmac::sign(&self.0, salt).as_ref()).ok()?;
        Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; NONCE_LEN])))
    }
}

/// The keys of one store.
pub(crate) struct Envelope {
    write_key: Option<Key>,
    read_keys: Vec<Key>,
    takes_plain: bool,
}

impl Envelope {
    /// Reads the secrets.
    pub(crate) fn of(settings: &StoreSettings) -> Result<Self> {
        let write_key = settings.key.as_ref().map(|secret| secret.reveal()).transpose()?;
        if write_key.as_ref().is_some_and(|key| {
            key.trim().is_empty() || key.trim().contains('\n') || key.trim() == NO_KEY
        }) {
            return Err(Error::config(format!(
                "trailkey must be one line, and neither empty nor '{NO_KEY}'"
            ))
            .advice("Make one with openssl rand -hex 32"));
        }
        let read_keys = settings.read_keys.as_ref().map(|secret| secret.reveal()).transpose()?;
        Ok(Self::new(write_key.as_deref(), &read_keys.unwrap_or_default()))
    }

    fn new(write_key: Option<&str>, read_keys: &str) -> Self {
        let lines = || read_keys.lines().map(str::trim).filter(|line| !line.is_empty());
        Self {
            write_key: write_key.map(|key| Key::of(key.trim())),
            read_keys: lines().filter(|line| *line != NO_KEY).map(Key::of).collect(),
            takes_plain: write_key.is_none() || lines().any(|line| line == NO_KEY),
        }
    }

    pub(crate) fn has_key(&self) -> bool {
        self.write_key.is_some() || !self.read_keys.is_empty()
    }

    /// The object with these parts as its content. It opens only under this name.
    pub(crate) fn seal(&self, name: &str, parts: &[&[u8]]) -> Result<Bytes> {
        let content_bytes: usize = parts.iter().map(|part| part.len()).sum();
        let mut object = Vec::with_capacity(ENCRYPTED_HEADER_BYTES + content_bytes + TRAILER_BYTES);
        object.extend(MAGIC);
        object.extend(FORMAT_VERSION.to_le_bytes());
        object.extend(if self.write_key.is_some() { ENCRYPTED } else { PLAIN }.to_le_bytes());
        match &self.write_key {
            None => parts.iter().for_each(|part| object.extend_from_slice(part)),
            Some(key) => encrypt(key, name, parts, &mut object)
                .ok_or_else(|| Error::internal("encryption has failed"))?,
        }
        object.extend(checksum(name, &object).to_le_bytes());
        Ok(object.into())
    }

    /// The content of the object of this name.
    pub(crate) fn open(&self, name: &str, object: Bytes) -> Result<Bytes, Unreadable> {
        let Some((body, stored)) = object
            .split_last_chunk()
            .filter(|(body, _)| body.len() >= PLAIN_HEADER_BYTES && body.starts_with(MAGIC))
        else {
            return Err(Unreadable::Damaged("it is cut short, or none of piste's"));
        };
        if u32::from_le_bytes(*stored) != checksum(name, body) {
            return Err(Unreadable::Damaged("it has the wrong checksum"));
        }
        let number_at =
            |offset: usize| u32::from_le_bytes(std::array::from_fn(|index| body[offset + index]));
        match (number_at(8), number_at(12)) {
            (version, _) if version > FORMAT_VERSION => Err(Unreadable::Newer(version)),
            (_, PLAIN) if self.takes_plain => Ok(object.slice(PLAIN_HEADER_BYTES..body.len())),
            (_, PLAIN) => Err(Unreadable::NotEncrypted),
            _ => self.decrypt(name, body),
        }
    }

    fn decrypt(&self, name: &str, body: &[u8]) -> Result<Bytes, Unreadable> {
        const FORGED: Unreadable = Unreadable::Damaged("it was changed after it was encrypted");
        let (header, encrypted) = body.split_at_checked(ENCRYPTED_HEADER_BYTES).ok_or(FORGED)?;
        let (id, salt) = header[PLAIN_HEADER_BYTES..].split_at(KEY_ID_BYTES);
        let key = self.write_key.iter().chain(&self.read_keys).find(|key| key.id() == id);
        let (key, nonce) = key.ok_or(Unreadable::OtherKey)?.for_object(salt).ok_or(FORGED)?;
        let mut content = encrypted.to_vec();
        let associated = Aad::from([header, name.as_bytes()].concat());
        let length = key.open_in_place(nonce, associated, &mut content).map_err(|_| FORGED)?.len();
        content.truncate(length);
        Ok(content.into())
    }
}

/// Appends the rest of the header, the encrypted parts and their tag.
fn encrypt(key: &Key, name: &str, parts: &[&[u8]], object: &mut Vec<u8>) -> Option<()> {
    let mut salt = [0; SALT_BYTES];
    rand::fill(&mut salt).ok()?;
    object.extend(key.id());
    object.extend(salt);
    let associated = Aad::from([object, name.as_bytes()].concat());
    parts.iter().for_each(|part| object.extend_from_slice(part));
    let (key, nonce) = key.for_object(&salt)?;
    let tag = key
        .seal_in_place_separate_tag(nonce, associated, &mut object[ENCRYPTED_HEADER_BYTES..])
        .ok()?;
    object.extend(tag.as_ref());
    Some(())
}

fn checksum(name: &str, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(name.as_bytes());
    hasher.update(body);
    hasher.finalize()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_new_checksum(name: &str, object: &[u8]) -> Bytes {
        let body = &object[..object.len() - 4];
        [body, &checksum(name, body).to_le_bytes()].concat().into()
    }

    #[test]
    fn an_object_opens_only_whole_and_under_its_name() {
        for envelope in [Envelope::new(None, ""), Envelope::new(Some("key"), "")] {
            let object = envelope.seal("a", &[b"some ", b"rows"]).unwrap();
            assert_eq!(envelope.open("a", object.clone()).unwrap(), "some rows");
            assert!(matches!(envelope.open("b", object.clone()), Err(Unreadable::Damaged(_))));
            for index in 0..object.len() {
                let mut changed = object.to_vec();
                changed[index] ^= 1;
                for broken in [changed.into(), object.slice(..index)] {
                    assert!(matches!(envelope.open("a", broken), Err(Unreadable::Damaged(_))));
                }
            }
        }
    }

    #[test]
    fn without_the_key_an_object_can_be_neither_read_nor_changed() {
        let envelope = Envelope::new(Some("key"), "");
        let object = envelope.seal("a", &[b"some rows"]).unwrap();
        assert!(!object.windows(4).any(|bytes| bytes == b"rows"));
        assert!(envelope.open("b", with_new_checksum("b", &object)).is_err());
        for index in 0..object.len() - 4 {
            let mut changed = object.to_vec();
            changed[index] ^= 1;
            assert!(envelope.open("a", with_new_checksum("a", &changed)).is_err(), "{index}");
        }
    }

    #[test]
    fn earlier_keys_read_and_do_not_write() {
        let plain = Envelope::new(None, "").seal("a", &[b"x"]).unwrap();
        let old = Envelope::new(Some("old"), "").seal("a", &[b"x"]).unwrap();
        let new = Envelope::new(Some("new"), "");
        assert_eq!(new.open("a", old.clone()), Err(Unreadable::OtherKey));
        assert_eq!(new.open("a", plain.clone()), Err(Unreadable::NotEncrypted));
        let rotating = Envelope::new(Some("new"), " old\r\n\nnone");
        assert!(rotating.open("a", old).is_ok() && rotating.open("a", plain).is_ok());
        assert!(new.open("a", rotating.seal("a", &[b"x"]).unwrap()).is_ok());
    }
}
