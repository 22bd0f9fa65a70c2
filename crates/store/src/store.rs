//! The handle on one trail's store: its objects, checked and decrypted.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use piste_home::StoreSettings;
use piste_model::{Error, Result};
use tokio_util::sync::CancellationToken;

use crate::bucket::{Bucket, Listed};
use crate::cloud::Cloud;
use crate::envelope::{Envelope, Unreadable};

/// The code of an error that shows that a process cannot use this store with its settings.
pub const UNSUITABLE: &str = "unsuitable store";

const PROBE: &str = "probe";

/// One trail's store.
#[derive(Clone)]
pub struct Store {
    settings: Arc<StoreSettings>,
    pub(crate) bucket: Arc<dyn Bucket>,
    pub(crate) envelope: Arc<Envelope>,
    /// Ends the waits of [`Self::block_on`].
    interrupt: CancellationToken,
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url())
    }
}

pub(crate) fn no_conditional_writes(url: &str) -> Error {
    Error::config(format!(
        "the store {url} does not honour conditional writes, so two captures could fork the trail"
    ))
    .advice("Use a store, or a version of it, that does")
    .with_code(UNSUITABLE)
}

impl Store {
    /// Reads the secrets. It sends nothing yet.
    pub fn open(settings: &StoreSettings) -> Result<Self> {
        Self::on(Arc::new(Cloud::new(settings)?), settings)
    }

    /// The same in another bucket, which may be a simulated one.
    pub fn on(bucket: Arc<dyn Bucket>, settings: &StoreSettings) -> Result<Self> {
        Ok(Self {
            settings: Arc::new(settings.clone()),
            bucket,
            envelope: Arc::new(Envelope::of(settings)?),
            interrupt: CancellationToken::new(),
        })
    }

    /// The same store, for which nothing blocks any more once the token is cancelled.
    #[must_use]
    pub fn interrupted_by(&self, interrupt: CancellationToken) -> Self {
        Self { interrupt, ..self.clone() }
    }

    pub fn settings(&self) -> &StoreSettings {
        &self.settings
    }

    pub fn url(&self) -> &str {
        self.settings.url.as_str()
    }

    /// Runs work on this store to its end, for a caller that cannot await.
    pub fn block_on<T: Send>(&self, work: impl Future<Output = Result<T>> + Send) -> Result<T> {
        let mut outcome = None;
        self.bucket.block_on(Box::pin(async {
            outcome = self.interrupt.run_until_cancelled(work).await;
        }));
        outcome.unwrap_or_else(|| Err(Error::transient("stopped while waiting for the store")))
    }

    /// Fails if the store would let an object be created twice.
    pub async fn check_conditional_writes(&self) -> Result<()> {
        let probe = self.envelope.seal(PROBE, &[])?;
        if self.bucket.create(PROBE, probe.clone()).await?
            && self.bucket.create(PROBE, probe).await?
        {
            return Err(no_conditional_writes(self.url()));
        }
        Ok(())
    }

    /// Deletes the trail, and all else but the applies' records.
    pub async fn delete_trail(&self) -> Result<()> {
        // Without a piece there is no trail, and segments that are left are refused as damage.
        for folder in [crate::segments::FOLDER, crate::piece::FOLDER, crate::records::REQUESTS] {
            let objects = self.list(folder, "").await?;
            self.bucket
                .delete(objects.iter().map(|object| format!("{folder}/{}", object.name)).collect())
                .await?;
        }
        let others = [crate::records::CAPTURE_RECORD, crate::records::REMOVED_APPLIES, PROBE];
        self.bucket.delete(others.map(str::to_owned).into()).await
    }

    /// The objects in a folder whose names sort after `after`, by name.
    pub(crate) async fn list(&self, folder: &str, after: &str) -> Result<Vec<Listed>> {
        let mut objects = self.bucket.list(folder, after).await?;
        objects.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(objects)
    }

    /// An object's content. `advice` says what to do if it is damaged.
    pub(crate) async fn read(&self, key: &str, advice: &str) -> Result<Option<Bytes>> {
        let Some(object) = self.bucket.get(key).await? else { return Ok(None) };
        let opened = self.envelope.open(key, object);
        opened.map(Some).map_err(|cause| self.unreadable(key, &cause, advice))
    }

    pub(crate) async fn write(&self, key: &str, content: &[u8]) -> Result<()> {
        self.bucket.put(key, self.envelope.seal(key, &[content])?).await
    }

    pub(crate) fn damaged(&self, key: &str, problem: impl fmt::Display, advice: &str) -> Error {
        Error::data(format!("the store is damaged: {}/{key}: {problem}", self.url())).advice(advice)
    }

    fn unreadable(&self, key: &str, cause: &Unreadable, advice: &str) -> Error {
        let problem = match cause {
            Unreadable::Damaged(problem) => return self.damaged(key, problem, advice),
            Unreadable::Newer(version) => format!("has format {version}, which a newer piste wrote: upgrade piste"),
            Unreadable::OtherKey if self.envelope.has_key() => {
                "is encrypted with another key than trailkey. Give the right one, or while keys are \
                 rotated, the other in trailreadkey"
                    .to_owned()
            }
            Unreadable::OtherKey => "is encrypted. Give its key in trailkey".to_owned(),
            Unreadable::NotEncrypted => {
                "is not encrypted, though trailkey is set. To read what was stored without a key, add \
                 trailreadkey=none"
                    .to_owned()
            }
        };
        Error::config(format!("{}/{key} {problem}", self.url())).with_code(UNSUITABLE)
    }
}
