//! Client-side encryption of uploads, as Snowflake's drivers do it.

use aws_lc_rs::cipher::{AES_128, AES_192, AES_256, PaddedBlockEncryptingKey, UnboundCipherKey};
use base64::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

/// The stage's master key, as the reply to a PUT statement gives it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct EncryptionMaterial {
    /// In base64.
    query_stage_master_key: String,
    query_id: String,
    /// The master key's id, as a number or as text.
    smk_id: Value,
}

/// What Snowflake needs to decrypt a file. It is stored as the file's metadata.
pub(super) struct Envelope {
    /// The file's own key, encrypted with the master key, in base64.
    pub(super) wrapped_key: String,
    /// The initialisation vector, in base64.
    pub(super) iv: String,
    /// JSON that says which master key was used.
    pub(super) material_description: String,
}

impl EncryptionMaterial {
    /// Encrypts a file with a new key in CBC mode, and wraps that key with the master key in ECB
    /// mode. `None` if the master key is unusable.
    pub(super) fn encrypt(&self, plain: &[u8]) -> Option<(Vec<u8>, Envelope)> {
        let master_key = BASE64_STANDARD.decode(&self.query_stage_master_key).ok()?;
        let algorithm = match master_key.len() {
            16 => &AES_128,
            24 => &AES_192,
            _ => &AES_256,
        };
        let mut file_key = vec![0; master_key.len()];
        aws_lc_rs::rand::fill(&mut file_key).ok()?;

        // Encryption is in place, and adds up to a block of padding.
        let mut body = Vec::with_capacity(plain.len() + algorithm.block_len());
        body.extend_from_slice(plain);
        let key = UnboundCipherKey::new(algorithm, &file_key).ok()?;
        let file_cipher = PaddedBlockEncryptingKey::cbc_pkcs7(key).ok()?;
        let context = file_cipher.encrypt(&mut body).ok()?;
        let iv = <&[u8]>::try_from(&context).ok()?;

        let key = UnboundCipherKey::new(algorithm, &master_key).ok()?;
        let key_cipher = PaddedBlockEncryptingKey::ecb_pkcs7(key).ok()?;
        let mut wrapped_key = file_key;
        key_cipher.encrypt(&mut wrapped_key).ok()?;

        let envelope = Envelope {
            wrapped_key: BASE64_STANDARD.encode(wrapped_key),
            iv: BASE64_STANDARD.encode(iv),
            material_description: self.description(master_key.len() * 8),
        };
        Some((body, envelope))
    }

    fn description(&self, key_bits: usize) -> String {
        let key_id = match &self.smk_id {
            Value::String(text) => text.clone(),
            number => number.to_string(),
        };
        json!({ "queryId": self.query_id, "smkId": key_id, "keySize": key_bits.to_string() })
            .to_string()
    }
}

impl Envelope {
    /// The key and the IV in the JSON form that Azure and GCS take. The other values are fixed
    /// labels, which are not read.
    pub(super) fn encryption_data(&self) -> String {
        json!({
            "EncryptionMode": "FullBlob",
            "WrappedContentKey": {
                "KeyId": "symmKey1",
                "EncryptedKey": self.wrapped_key,
                "Algorithm": "AES_CBC_256",
            },
            "EncryptionAgent": { "Protocol": "1.0", "EncryptionAlgorithm": "AES_CBC_256" },
            "ContentEncryptionIV": self.iv,
            "KeyWrappingMetadata": { "EncryptionLibrary": "Java 5.3.0" },
        })
        .to_string()
    }
}
