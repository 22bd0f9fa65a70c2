//! The small objects beside the trail: each process's record, and requests to the capture.

use std::collections::BTreeMap;
use std::io::Read;

use futures_util::{StreamExt, TryStreamExt, stream};
use piste_home::{Process, ProcessKind, ProcessRecord, Request};
use piste_model::{Error, Result, Seq};
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::store::Store;

const PROCESSES: &str = "processes";
pub(crate) const CAPTURE_RECORD: &str = "processes/capture";
pub(crate) const REQUESTS: &str = "requests";
pub(crate) const REMOVED_APPLIES: &str = "removed-applies";

const READS_AT_ONCE: usize = 8;
/// Far above the record of a process with tens of thousands of tables.
const MAX_JSON_BYTES: u64 = 256 << 20;
const DAMAGE_ADVICE: &str = "Delete that object. A process writes its record anew when it runs";

fn record_key(process: Process) -> String {
    match process.kind {
        ProcessKind::Capture => CAPTURE_RECORD.to_owned(),
        kind => format!("{PROCESSES}/{kind}-{}", process.id),
    }
}

fn request_key(id: Uuid) -> String {
    format!("{REQUESTS}/{id}")
}

impl Store {
    async fn read_json<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(content) = self.read(key, DAMAGE_ADVICE).await? else { return Ok(None) };
        let mut json = Vec::new();
        zstd::Decoder::new(&content[..])
            .and_then(|decoder| decoder.take(MAX_JSON_BYTES).read_to_end(&mut json))
            .map_err(|cause| self.damaged(key, cause, DAMAGE_ADVICE))?;
        serde_json::from_slice(&json)
            .map(Some)
            .map_err(|cause| self.damaged(key, cause, DAMAGE_ADVICE))
    }

    async fn write_json(&self, key: &str, content: &(impl Serialize + Sync)) -> Result<()> {
        let json = serde_json::to_vec(content).map_err(Error::internal)?;
        self.write(key, &zstd::bulk::compress(&json, 1).map_err(Error::internal)?).await
    }

    /// The record of an apply, or of the capture under whichever id.
    pub async fn record(&self, process: Process) -> Result<Option<ProcessRecord>> {
        self.read_json(&record_key(process)).await
    }

    /// The records of all processes.
    pub async fn records(&self) -> Result<Vec<ProcessRecord>> {
        let mut objects = self.list(PROCESSES, "").await?;
        objects.retain(|object| {
            object.name == "capture"
                || object.name.strip_prefix("apply-").is_some_and(|id| id.parse::<u32>().is_ok())
        });
        let read = |object: crate::Listed| async move {
            self.read_json(&format!("{PROCESSES}/{}", object.name)).await
        };
        let records: Vec<_> =
            stream::iter(objects).map(read).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(records.into_iter().flatten().collect())
    }

    pub async fn write_record(&self, record: &ProcessRecord) -> Result<()> {
        self.write_json(&record_key(record.process), record).await
    }

    /// Deletes an apply's record, which frees the files that it holds. How far it had come is kept,
    /// so that the next apply for its target does not double rows.
    pub async fn remove_apply(&self, record: &ProcessRecord) -> Result<()> {
        if let Some(position) = &record.position
            && self.end().await?.is_some_and(|end| end.trail == position.checkpoint.trail)
        {
            let mut removed = self.removed_applies().await?;
            let earlier = removed.entry(record.database.clone()).or_default();
            *earlier = position.checkpoint.seq.max(*earlier);
            self.write_json(REMOVED_APPLIES, &removed).await?;
        }
        self.bucket.delete(vec![record_key(record.process)]).await
    }

    /// Stores the list of removed applies under today's key. Nothing else would replace it.
    pub async fn rewrite_removed_applies(&self) -> Result<()> {
        let removed = self.removed_applies().await?;
        if removed.is_empty() { Ok(()) } else { self.write_json(REMOVED_APPLIES, &removed).await }
    }

    /// By the identity of each target: how much of the trail removed applies have written there.
    pub(crate) async fn removed_applies(&self) -> Result<BTreeMap<String, Seq>> {
        Ok(self.read_json(REMOVED_APPLIES).await?.unwrap_or_default())
    }

    pub async fn request_ids(&self) -> Result<Vec<Uuid>> {
        Ok(self
            .list(REQUESTS, "")
            .await?
            .iter()
            .filter_map(|object| object.name.parse().ok())
            .collect())
    }

    pub async fn request(&self, id: Uuid) -> Result<Option<Request>> {
        self.read_json(&request_key(id)).await
    }

    pub async fn send_request(&self, request: &Request) -> Result<()> {
        self.write_json(&request_key(request.id), request).await
    }

    pub async fn discard_request(&self, id: Uuid) -> Result<()> {
        self.bucket.delete(vec![request_key(id)]).await
    }
}
