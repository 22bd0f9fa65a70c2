//! An object store in memory, whose requests may be slow, fail, or take effect twice or late.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use piste_model::{Error, Result};
use piste_store::{Bucket, Listed};
use tokio::time::sleep;

use crate::world::{Shared, World};

const MAX_SLOW_MILLIS: u64 = 3_000;
/// Long enough for cleanup to have deleted the object meanwhile.
const MAX_LATE_MILLIS: u64 = 90_000;

type Objects = BTreeMap<String, Bytes>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum StoreHealth {
    #[default]
    Good,
    /// About every second request meets some fault.
    Unreliable,
    Down,
}

#[derive(Default)]
struct State {
    objects: Objects,
    health: StoreHealth,
    /// The caller cannot await, so its requests take no time.
    is_blocking: bool,
}

#[derive(Clone)]
pub(crate) struct MemoryBucket {
    world: World,
    state: Shared<State>,
}

impl MemoryBucket {
    pub(crate) fn new(world: World) -> Self {
        Self { world, state: Shared::new(State::default()) }
    }

    pub(crate) fn set_health(&self, health: StoreHealth) {
        self.state.lock().health = health;
    }

    async fn delay(&self) {
        if !self.state.lock().is_blocking {
            self.world.delay().await;
        }
    }

    fn failure<T>(&self, fault: &str) -> Result<T> {
        self.world.record_fault(fault);
        Err(Error::transient(fault))
    }

    fn send_later<T>(&self, request: impl Fn(&mut Objects) -> T + Send + 'static) {
        let millis = self.world.draw(|random| random.u64(..MAX_LATE_MILLIS) >> random.u32(..10));
        let state = self.state.clone();
        tokio::spawn(async move {
            sleep(Duration::from_millis(millis)).await;
            request(&mut state.lock().objects);
        });
    }

    async fn send<T>(&self, request: impl Fn(&mut Objects) -> T + Send + 'static) -> Result<T> {
        self.delay().await;
        let health = self.state.lock().health;
        let fault = match health {
            StoreHealth::Good => None,
            StoreHealth::Unreliable => Some(self.world.draw(|random| random.u32(..12))),
            StoreHealth::Down => return self.failure("the store is down"),
        };
        match fault {
            Some(0) => return self.failure("a request to the store fails"),
            Some(1) => {
                self.send_later(request);
                return self.failure("a request to the store fails, and takes effect later");
            }
            Some(2) if !self.state.lock().is_blocking => {
                self.world.record_fault("the store is slow");
                sleep(Duration::from_millis(
                    self.world.draw(|random| random.u64(..MAX_SLOW_MILLIS)),
                ))
                .await;
            }
            Some(3) => {
                self.world.record_fault("a request is repeated, and the second answer counts");
                request(&mut self.state.lock().objects);
            }
            _ => {}
        }
        let answer = request(&mut self.state.lock().objects);
        match fault {
            Some(4) => return self.failure("a request to the store succeeds, and reports failure"),
            Some(5) => {
                self.world.record_fault("a request is repeated later");
                self.send_later(request);
            }
            _ => {}
        }
        Ok(answer)
    }

    /// As [`Self::send`], and the answer takes its time too.
    async fn ask<T: Send>(
        &self,
        request: impl Fn(&mut Objects) -> T + Send + 'static,
    ) -> Result<T> {
        let answer = self.send(request).await;
        self.delay().await;
        answer
    }
}

#[async_trait]
impl Bucket for MemoryBucket {
    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        let key = key.to_owned();
        self.ask(move |objects| objects.get(&key).cloned()).await
    }

    async fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        let key = key.to_owned();
        self.ask(move |objects| _ = objects.insert(key.clone(), bytes.clone())).await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        let key = key.to_owned();
        self.ask(move |objects| {
            !objects.contains_key(&key) && objects.insert(key.clone(), bytes.clone()).is_none()
        })
        .await
    }

    async fn list(&self, folder: &str, after: &str) -> Result<Vec<Listed>> {
        let (prefix, after) = (format!("{folder}/"), after.to_owned());
        self.ask(move |objects| {
            let listed = objects.iter().rev().filter_map(|(key, bytes)| {
                let name = key.strip_prefix(&prefix).filter(|name| *name > after.as_str())?;
                Some(Listed { name: name.to_owned(), bytes: bytes.len() as u64 })
            });
            listed.collect()
        })
        .await
    }

    async fn delete(&self, keys: Vec<String>) -> Result<()> {
        self.ask(move |objects| objects.retain(|key, _| !keys.contains(key))).await
    }

    fn block_on(&self, work: BoxFuture<'_, ()>) {
        self.state.lock().is_blocking = true;
        if work.now_or_never().is_none() {
            self.world.violate("a blocking call has waited for more than the store".into());
        }
        self.state.lock().is_blocking = false;
    }
}
