//! Uploads a file to the stage.
//!
//! The PUT statement only makes Snowflake say where the file goes, with which credentials and
//! which encryption. The bytes then go straight to the cloud's storage.

mod cloud;
mod encryption;
mod payload;

use std::time::Duration;

use bytes::Bytes;
use piste_model::{Error, Result};
use serde::Deserialize;

use self::cloud::StageInfo;
use self::encryption::EncryptionMaterial;
use self::payload::Payload;
use crate::client::SnowflakeSession;
use crate::client::http::{self, HttpResponse, Redirect};
use crate::sql;

const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// The `data` of the reply to a PUT statement.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct UploadInstructions {
    stage_info: StageInfo,
    encryption_material: Option<OneOrMany>,
}

/// The two forms in which the reply may give its encryption material.
#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany {
    One(EncryptionMaterial),
    Many(Vec<Option<EncryptionMaterial>>),
}

impl OneOrMany {
    fn into_first(self) -> Option<EncryptionMaterial> {
        match self {
            Self::One(material) => Some(material),
            Self::Many(materials) => materials.into_iter().flatten().next(),
        }
    }
}

/// Stores a file under `name` in a folder of the stage, which is given as a string literal.
pub(crate) async fn put(
    session: &SnowflakeSession,
    folder: &str,
    name: &str,
    contents: Bytes,
) -> Result<()> {
    let source = sql::literal(&format!("file:///piste/{name}"));
    let statement = format!("PUT {source} {folder} AUTO_COMPRESS = FALSE OVERWRITE = TRUE");
    let mut response = try_put(session, &statement, name, contents.clone()).await?;
    if response.status.is_client_error() {
        // Each cloud has its own status for expired credentials. A new PUT brings fresh ones.
        response = try_put(session, &statement, name, contents).await?;
    }
    if response.status.is_success() {
        return Ok(());
    }
    let code = error_code(&response.body).map_or(String::new(), |code| format!(" ({code})"));
    let mut problem = format!("the stage's storage answered {}{code}", response.status);
    if let Some(Redirect { from, to }) = response.redirect {
        problem += &format!(
            " after a redirect from {from} to {to}, which loses the signature. \
             Snowflake has not named the stage's region, or has named another"
        );
    }
    Err(Error::transient(problem))
}

/// The code in a storage's error, which all three clouds give alike. The rest may quote credentials.
fn error_code(body: &[u8]) -> Option<&str> {
    let (_, rest) = std::str::from_utf8(body).ok()?.split_once("<Code>")?;
    Some(rest.split_once("</Code>")?.0)
}

/// Runs the PUT statement and sends the file as that says. Returns the storage's answer.
async fn try_put(
    session: &SnowflakeSession,
    statement: &str,
    name: &str,
    contents: Bytes,
) -> Result<HttpResponse> {
    let reply = session.request_upload(statement).await?;
    // The parser's own error is left out, since it could quote credentials.
    let instructions: UploadInstructions = serde_json::from_value(reply).map_err(|_| {
        Error::data("Snowflake's reply to PUT has an unknown form. Try another clientid")
    })?;
    let material = instructions.encryption_material.and_then(OneOrMany::into_first);
    let encrypting = tokio::task::spawn_blocking(move || Payload::new(contents, material));
    let payload = encrypting.await.map_err(Error::internal)??;

    let stage = instructions.stage_info;
    let build = |_attempt| {
        let request = stage.upload_request(session.http(), name, &payload)?;
        Ok(request.timeout(UPLOAD_TIMEOUT))
    };
    http::send(http::RETRIES, build).await
}
