//! An apply's files in the stage: uploads them, and removes those that no COPY has removed.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use piste_model::{Error, ErrorScope, Result};
use tokio::sync::{Mutex, OnceCell, Semaphore};
use tokio::task::JoinSet;
use uuid::Uuid;

use crate::client::SnowflakeSession;
use crate::names::{ObjectNames, PREPARE_ADVICE};
use crate::plan::{FileAccess, PendingFile};
use crate::{sql, stage, upload};

/// For all of a batch's tables together. Each upload holds an encrypted copy of its file.
const PARALLEL_UPLOADS: usize = 8;

pub(crate) struct StagedFiles {
    file_access: OnceCell<FileAccess>,
    uploads: Semaphore,
    /// The folders that the open transaction has read.
    read_folders: Mutex<Vec<Uuid>>,
    removals: Mutex<JoinSet<()>>,
}

impl StagedFiles {
    pub(crate) fn new() -> Self {
        Self {
            file_access: OnceCell::new(),
            uploads: Semaphore::new(PARALLEL_UPLOADS),
            read_folders: Mutex::default(),
            removals: Mutex::default(),
        }
    }

    /// How a MERGE can read the files. Snowflake is asked once.
    pub(crate) async fn file_access(
        &self,
        session: &SnowflakeSession,
        database: &str,
    ) -> Result<FileAccess> {
        let ask = async || {
            // If the stage is missing, the upload says so.
            if stage::has_format(session, database).await? != Some(false) {
                return Ok::<_, Error>(FileAccess::Query);
            }
            tracing::warn!(
                "a large change takes three statements in place of one, since piste's stage has \
                 no file format. Run piste prepare database=target, and restart the apply"
            );
            Ok(FileAccess::Copy)
        };
        self.file_access.get_or_try_init(ask).await.copied()
    }

    /// Puts the files in the stage, several at a time.
    pub(crate) async fn upload(
        &self,
        session: &SnowflakeSession,
        files: Vec<PendingFile>,
    ) -> Result<()> {
        let mut uploads = Vec::new();
        for (number, file) in files.into_iter().enumerate() {
            uploads.push(self.upload_file(session, number, file));
        }
        let outcome = stream::iter(uploads).buffer_unordered(PARALLEL_UPLOADS).try_collect().await;
        outcome.map_err(|error: Error| {
            error
                .context("cannot upload to the stage")
                .config_advice(PREPARE_ADVICE)
                .within(ErrorScope::Bulk)
        })
    }

    async fn upload_file(
        &self,
        session: &SnowflakeSession,
        number: usize,
        file: PendingFile,
    ) -> Result<()> {
        let _permit = self.uploads.acquire().await.map_err(Error::internal)?;
        upload::put(session, &file.folder, &format!("{number}.parquet"), file.contents).await
    }

    /// Notes a folder that is of no use once the open transaction has ended.
    pub(crate) async fn note_read(&self, folder: Uuid) {
        self.read_folders.lock().await.push(folder);
    }

    /// Starts to remove the folders that were read, with one statement that no write waits for.
    /// If that fails, the apply's next start removes them.
    pub(crate) async fn start_removal(&self, session: &Arc<SnowflakeSession>, names: &ObjectNames) {
        let folders = std::mem::take(&mut *self.read_folders.lock().await);
        if folders.is_empty() {
            return;
        }
        let folders: Vec<_> = folders.iter().map(Uuid::to_string).collect();
        let pattern = sql::literal(&format!(".*({})/.*", folders.join("|")));
        let remove = format!("REMOVE {} PATTERN = {pattern}", names.stage_folder(""));
        let session = session.clone();
        let mut removals = self.removals.lock().await;
        while removals.try_join_next().is_some() {}
        removals.spawn(async move {
            if let Err(error) = session.execute(&remove).await {
                tracing::warn!("{}", error.context("cannot remove files from the stage"));
            }
        });
    }

    /// Waits for the removals that have been started.
    pub(crate) async fn finish_removals(&self) {
        let removals = std::mem::take(&mut *self.removals.lock().await);
        removals.join_all().await;
    }
}
