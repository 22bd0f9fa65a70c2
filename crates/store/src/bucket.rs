//! The few operations that piste needs of an object store.

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use piste_model::Result;

/// An object in a listing.
#[derive(Clone, Debug)]
pub struct Listed {
    /// Its name within the folder.
    pub name: String,
    pub bytes: u64,
}

/// One trail's folder in an object store. A key is a path within that.
///
/// A write that has failed or was cancelled may take effect all the same, even much later.
#[async_trait]
pub trait Bucket: Send + Sync {
    /// `None` if there is no such object.
    async fn get(&self, key: &str) -> Result<Option<Bytes>>;

    /// Creates or replaces an object.
    async fn put(&self, key: &str, bytes: Bytes) -> Result<()>;

    /// Creates an object. Returns false, and changes nothing, if it exists.
    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool>;

    /// The objects in a folder whose names sort after `after`, in any order.
    async fn list(&self, folder: &str, after: &str) -> Result<Vec<Listed>>;

    /// Deletes those of the objects that exist.
    async fn delete(&self, keys: Vec<String>) -> Result<()>;

    /// Runs work that uses this bucket to its end, for a caller that cannot await.
    fn block_on(&self, work: BoxFuture<'_, ()>);
}
