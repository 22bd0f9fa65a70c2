//! A file in the form in which the stage stores it.

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::*;
use bytes::Bytes;
use piste_model::{Error, Result};

use super::encryption::{EncryptionMaterial, Envelope};

/// The bytes to upload, and what goes with them as metadata.
pub(super) struct Payload {
    pub(super) body: Bytes,
    /// The SHA-256 of the file before any encryption, in base64.
    pub(super) digest: String,
    /// Present if the body is encrypted.
    pub(super) envelope: Option<Envelope>,
}

impl Payload {
    /// Encrypts the file if Snowflake has sent material for that. Such a stage takes nothing in
    /// plain text.
    pub(super) fn new(contents: Bytes, material: Option<EncryptionMaterial>) -> Result<Self> {
        let digest = BASE64_STANDARD.encode(digest(&SHA256, &contents));
        let Some(material) = material else {
            return Ok(Self { body: contents, digest, envelope: None });
        };
        let (encrypted, envelope) = material
            .encrypt(&contents)
            .ok_or_else(|| Error::data("the stage's master key is unusable"))?;
        Ok(Self { body: encrypted.into(), digest, envelope: Some(envelope) })
    }
}
