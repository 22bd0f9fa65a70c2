//! The logical messages that piste writes into a server's log, and reads back from the stream.

use piste_model::{Origin, Result};
use serde::Deserialize;
use uuid::Uuid;

use crate::client::Client;

/// The prefix that tells piste's logical messages from others.
pub(crate) const MESSAGES: &str = "piste";

/// The content of such a message, which is JSON.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OwnMessage {
    #[serde(rename = "mark")]
    Watermark(Uuid),
    /// An apply has written the transaction.
    Origin(Origin),
}

/// Commits a transaction that holds only this watermark.
pub(super) async fn commit_watermark(client: &mut Client, watermark: Uuid) -> Result<()> {
    let sql = format!(
        "SELECT pg_logical_emit_message(true, '{MESSAGES}', '{{\"mark\":\"{watermark}\"}}'::text)"
    );
    client.run(&sql).await
}
