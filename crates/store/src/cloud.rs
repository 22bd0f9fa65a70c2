//! A real store, through the `object_store` library.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{Error as StoreError, ObjectStore, ObjectStoreExt, PutMode};
use piste_home::StoreSettings;
use piste_model::{Error, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::bucket::{Bucket, Listed};
use crate::cloud_client::connect;
use crate::store::no_conditional_writes;

/// A request may take this long, and a second more for each [`MIN_BYTES_PER_SECOND`] of its size.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const MIN_BYTES_PER_SECOND: u64 = 256 << 10;
/// A deletion of many objects is a series of requests.
const SERIES_TIMEOUT: Duration = Duration::from_secs(60);
const DELETIONS_AT_ONCE: usize = 500;
/// What the library's message has if a retry will not help. It gives listings no typed errors.
const REFUSALS: [&str; 4] =
    ["401 Unauthorized", "403 Forbidden", "404 Not Found", "without LOCATION"];

type Client = Arc<dyn ObjectStore>;
type Answer<T> = std::result::Result<T, StoreError>;

pub(crate) struct Cloud {
    settings: StoreSettings,
    folder: Path,
    /// It is made anew after a failure, with the secrets as they are then.
    client: Mutex<Option<Client>>,
    mount: Option<Mount>,
    runtime: &'static Runtime,
}

/// The folder of a store on a mount.
struct Mount {
    path: PathBuf,
    was_there: AtomicBool,
}

/// Requests run on threads of their own, so they go on while a worker's loop blocks.
fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let build = || Builder::new_multi_thread().worker_threads(2).enable_all().build();
    RUNTIME.get_or_init(build).as_ref().map_err(Error::transient)
}

impl Cloud {
    pub(crate) fn new(settings: &StoreSettings) -> Result<Self> {
        let folder = Path::from_url_path(settings.url.path())
            .map_err(|cause| Error::config(format!("trailstore: {cause}")))?;
        let path = settings.url.to_file_path().ok().filter(|_| settings.url.scheme() == "file");
        Ok(Self {
            client: Mutex::new(Some(connect(settings)?)),
            settings: settings.clone(),
            folder,
            mount: path.map(|path| Mount { path, was_there: AtomicBool::new(false) }),
            runtime: runtime()?,
        })
    }

    fn path(&self, key: &str) -> Path {
        self.folder.parts().chain(Path::from(key).parts()).collect()
    }

    fn client(&self) -> Result<Client> {
        // A write would create the folder again, on the disk under a mount that has gone.
        if let Some(Mount { path, was_there }) = &self.mount {
            let is_there = path.is_dir();
            if was_there.fetch_or(is_there, Ordering::Relaxed) && !is_there {
                return Err(Error::transient(format!("the store {} is gone", self.settings.url)));
            }
        }
        let mut client = self.client.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(match &*client {
            Some(client) => client.clone(),
            None => client.insert(connect(&self.settings)?).clone(),
        })
    }

    /// Sends a request. Dropping the future cancels it.
    async fn send<T, F>(&self, request: impl FnOnce(Client) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Answer<T>> + Send + 'static,
    {
        let mut task = JoinSet::new();
        task.spawn_on(request(self.client()?), self.runtime.handle());
        let answer = task.join_next().await.and_then(std::result::Result::ok);
        answer.ok_or_else(|| Error::internal("a request to the store has panicked"))?.map_err(
            |cause| {
                self.client.lock().unwrap_or_else(PoisonError::into_inner).take();
                self.classify(&cause)
            },
        )
    }

    fn classify(&self, cause: &StoreError) -> Error {
        let url = &self.settings.url;
        let text = describe(cause);
        let is_refusal = matches!(
            cause,
            StoreError::PermissionDenied { .. } | StoreError::Unauthenticated { .. }
        );
        if matches!(cause, StoreError::NotImplemented { .. })
            || text.contains("501 Not Implemented")
        {
            no_conditional_writes(url.as_str())
        } else if is_refusal || REFUSALS.iter().any(|refusal| text.contains(refusal)) {
            Error::config(format!("the store {url} refuses a request: {text}")).advice(
                "Check the bucket, its region, and that the credentials may read, write, list and delete there",
            )
        } else {
            Error::transient(format!("the store {url} cannot be reached: {text}"))
        }
    }
}

/// The error and its root cause, without the query of any URL, which may hold a signature.
fn describe(error: &StoreError) -> String {
    let mut text = error.to_string();
    let causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    if let Some(root) = causes.last().map(ToString::to_string).filter(|root| !text.contains(root)) {
        text = format!("{text}: {root}");
    }
    let without_query = |word: &'_ str| match word.split_once('?') {
        Some((address, _)) if address.contains("://") => address.to_owned(),
        _ => word.to_owned(),
    };
    // The rest of an XML answer may repeat the request's signature and token.
    let end = text.find("</Message>").unwrap_or(text.len());
    text[..end].split_whitespace().map(without_query).collect::<Vec<_>>().join(" ")
}

async fn within<T>(limit: Duration, request: impl Future<Output = Answer<T>>) -> Answer<T> {
    let silence = || format!("no answer within {} s", limit.as_secs()).into();
    timeout(limit, request)
        .await
        .map_err(|_| StoreError::Generic { store: "store", source: silence() })?
}

fn time_for(bytes: u64) -> Duration {
    REQUEST_TIMEOUT + Duration::from_secs(bytes / MIN_BYTES_PER_SECOND)
}

#[async_trait]
impl Bucket for Cloud {
    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        let path = self.path(key);
        self.send(|client| async move {
            match within(REQUEST_TIMEOUT, client.get(&path)).await {
                Ok(object) => within(time_for(object.meta.size), object.bytes()).await.map(Some),
                Err(StoreError::NotFound { .. }) => Ok(None),
                Err(cause) => Err(cause),
            }
        })
        .await
    }

    async fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        let (path, limit) = (self.path(key), time_for(bytes.len() as u64));
        self.send(
            |client| async move { within(limit, client.put(&path, bytes.into())).await.map(drop) },
        )
        .await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        let (path, limit) = (self.path(key), time_for(bytes.len() as u64));
        self.send(|client| async move {
            match within(limit, client.put_opts(&path, bytes.into(), PutMode::Create.into())).await
            {
                Ok(_) => Ok(true),
                Err(StoreError::AlreadyExists { .. } | StoreError::Precondition { .. }) => {
                    Ok(false)
                }
                Err(cause) => Err(cause),
            }
        })
        .await
    }

    async fn list(&self, folder: &str, after: &str) -> Result<Vec<Listed>> {
        let prefix = self.path(folder);
        let offset = (!after.is_empty()).then(|| self.path(&format!("{folder}/{after}")));
        self.send(|client| async move {
            let objects = match &offset {
                Some(offset) => client.list_with_offset(Some(&prefix), offset),
                None => client.list(Some(&prefix)),
            };
            let depth = prefix.parts().count() + 1;
            let listed = objects.try_filter_map(|object| async move {
                let name =
                    object.location.filename().filter(|_| object.location.parts().count() == depth);
                Ok(name.map(|name| Listed { name: name.to_owned(), bytes: object.size }))
            });
            let (mut listed, mut found) = (std::pin::pin!(listed), Vec::new());
            while let Some(object) = within(REQUEST_TIMEOUT, listed.try_next()).await? {
                found.push(object);
            }
            Ok(found)
        })
        .await
    }

    async fn delete(&self, keys: Vec<String>) -> Result<()> {
        for keys in keys.chunks(DELETIONS_AT_ONCE) {
            let paths: Vec<_> = keys.iter().map(|key| Ok(self.path(key))).collect();
            self.send(|client| async move {
                let outcomes =
                    client.delete_stream(stream::iter(paths).boxed()).filter(|outcome| {
                        std::future::ready(!matches!(outcome, Err(StoreError::NotFound { .. })))
                    });
                within(SERIES_TIMEOUT, outcomes.try_collect::<Vec<_>>()).await
            })
            .await?;
        }
        Ok(())
    }

    fn block_on(&self, work: BoxFuture<'_, ()>) {
        // The caller's thread may belong to another runtime, within which none can be entered.
        std::thread::scope(|scope| {
            scope.spawn(|| self.runtime.block_on(work));
        });
    }
}

#[cfg(test)]
#[test]
fn an_error_shows_no_signature() {
    let answer = "GET https://a.test/x?sig=hush in 1s: <Message>No</Message><Token>hush</Token>";
    let text = describe(&StoreError::Generic { store: "S3", source: answer.into() });
    assert_eq!(text, "Generic S3 error: GET https://a.test/x in 1s: <Message>No");
}
