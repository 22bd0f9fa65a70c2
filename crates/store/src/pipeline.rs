//! One process's view of a pipeline in a store: its trail, and the processes on other hosts.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use piste_home::{Home, Process, ProcessKind, RemoteProcess, Request, SharedPipeline};
use piste_model::{Error, ErrorClass, Result, Seq};
use piste_trail::Trail;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::follower::Follower;
use crate::store::{Store, UNSUITABLE};

/// The pause between two looks for the next piece: while changes come, and when none has come
/// for each of these times.
const BUSY_POLL: Duration = Duration::from_millis(100);
const QUIET_POLLS: [(Duration, Duration); 2] = [
    (Duration::from_secs(300), Duration::from_secs(5)),
    (Duration::from_secs(2), Duration::from_secs(1)),
];
/// Without a new piece, the pieces are listed after times that double from the first to the last.
const FIRST_LISTING: Duration = Duration::from_secs(2);
const MAX_LISTING: Duration = Duration::from_secs(60);
const RECORD_INTERVAL: Duration = Duration::from_secs(15);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

type Elsewhere = BTreeMap<Process, RemoteProcess>;

pub struct Pipeline {
    store: Store,
    home: Home,
    name: String,
    capture: u32,
    /// A worker reads no other record than the capture's.
    is_for_worker: bool,
    trail: Trail,
    follower: tokio::sync::Mutex<Follower>,
    elsewhere: Mutex<Arc<Elsewhere>>,
    removed_applies: BTreeMap<String, Seq>,
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

impl Pipeline {
    /// The view for a command. `None` if the store has no trail yet.
    pub async fn for_command(
        home: &Home,
        store: &Store,
        cache_bytes: u64,
    ) -> Result<Option<Arc<Self>>> {
        Self::open(home, store, cache_bytes, false).await
    }

    /// The view for an apply, which sees no other apply in it.
    pub async fn for_worker(
        home: &Home,
        store: &Store,
        cache_bytes: u64,
    ) -> Result<Option<Arc<Self>>> {
        Self::open(home, store, cache_bytes, true).await
    }

    async fn open(
        home: &Home,
        store: &Store,
        cache_bytes: u64,
        is_for_worker: bool,
    ) -> Result<Option<Arc<Self>>> {
        let home = home.local();
        let Some((follower, name)) = Follower::start(store, &home, cache_bytes).await? else {
            return Ok(None);
        };
        let elsewhere = read_elsewhere(&home, store, &name, is_for_worker).await?;
        let remote_capture = elsewhere.keys().find(|process| process.kind == ProcessKind::Capture);
        let Some(capture) = remote_capture.map(|process| process.id).or(home.find_capture(&name)?)
        else {
            return Err(Error::transient(format!(
                "the store {} lacks the record of its capture",
                store.url()
            ))
            .advice("That writes it when it runs"));
        };
        Ok(Some(Arc::new(Self {
            trail: Trail::mirrored(follower.mirror.clone(), store.url()),
            follower: follower.into(),
            elsewhere: Mutex::new(Arc::new(elsewhere)),
            removed_applies: store.removed_applies().await?,
            store: store.clone(),
            home,
            name,
            capture,
            is_for_worker,
        })))
    }

    /// Fails unless the trail is that of the capture of this name.
    pub fn require_name(&self, name: &str) -> Result<()> {
        self.store.check_names(&self.name, name)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    async fn read_records(&self) -> Result<()> {
        let mut elsewhere =
            read_elsewhere(&self.home, &self.store, &self.name, self.is_for_worker).await?;
        // A standby may have another id, and the view keeps the one that it started with.
        let capture =
            elsewhere.keys().copied().find(|process| process.kind == ProcessKind::Capture);
        if let Some(remote) = capture.and_then(|capture| elsewhere.remove(&capture)) {
            elsewhere.insert(Process::capture(self.capture), remote);
        }
        *self.elsewhere.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(elsewhere);
        Ok(())
    }

    /// Keeps the view up to date, and tells `report` when an outage begins and ends. It returns only
    /// with an error that no retry can mend.
    pub async fn follow(&self, report: impl Fn(Option<&Error>)) -> Error {
        let mut schedule = Schedule::new();
        loop {
            let outcome = self.follow_once(&mut schedule).await;
            report(outcome.as_ref().err());
            match outcome {
                Ok(pause) => sleep(pause).await,
                Err(error) if error.class == ErrorClass::Data || error.has_code(UNSUITABLE) => {
                    return error;
                }
                // Credentials that have run out may be renewed.
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    /// Returns the pause before the next time.
    async fn follow_once(&self, schedule: &mut Schedule) -> Result<Duration> {
        if Instant::now() >= schedule.records_due {
            self.read_records().await?;
            schedule.records_due = Instant::now() + RECORD_INTERVAL;
        }
        let mut follower = self.follower.lock().await;
        if let Some(header) = follower.take_next().await? {
            schedule.listed_at = Instant::now();
            if !header.idle {
                schedule.change_at = Instant::now();
                schedule.listing_interval = FIRST_LISTING;
            }
            return Ok(Duration::ZERO);
        }
        if schedule.listed_at.elapsed() >= schedule.listing_interval {
            follower.catch_up().await?;
            schedule.listed_at = Instant::now();
            schedule.listing_interval = MAX_LISTING.min(schedule.listing_interval * 2);
        }
        let quiet = schedule.change_at.elapsed();
        Ok(QUIET_POLLS
            .iter()
            .find(|(after, _)| quiet >= *after)
            .map_or(BUSY_POLL, |(_, pause)| *pause))
    }
}

/// When a follower last did what.
struct Schedule {
    change_at: Instant,
    listed_at: Instant,
    listing_interval: Duration,
    records_due: Instant,
}

impl Schedule {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            change_at: now,
            listed_at: now,
            listing_interval: FIRST_LISTING,
            records_due: now + RECORD_INTERVAL,
        }
    }
}

async fn read_elsewhere(
    home: &Home,
    store: &Store,
    name: &str,
    is_for_worker: bool,
) -> Result<Elsewhere> {
    let records = if is_for_worker {
        Vec::from_iter(store.record(Process::capture(0)).await?)
    } else {
        store.records().await?
    };
    records.into_iter().filter_map(|record| home.as_remote(name, record).transpose()).collect()
}

impl SharedPipeline for Pipeline {
    fn capture(&self) -> u32 {
        self.capture
    }

    fn trail(&self) -> Trail {
        self.trail.clone()
    }

    fn elsewhere(&self) -> Arc<Elsewhere> {
        self.elsewhere.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn refresh(&self) -> Result<()> {
        self.store.block_on(async {
            // In this order, no position lies beyond the trail's end.
            self.read_records().await?;
            self.follower.lock().await.catch_up().await
        })
    }

    fn requests(&self) -> Result<Vec<Request>> {
        self.store.block_on(async {
            let mut requests = Vec::new();
            for id in self.store.request_ids().await? {
                requests.extend(self.store.request(id).await?);
            }
            Ok(requests)
        })
    }

    fn send_request(&self, request: &Request) -> Result<()> {
        self.store.block_on(self.store.send_request(request))
    }

    fn has_request(&self, id: Uuid) -> Result<bool> {
        Ok(self.store.block_on(self.store.request(id))?.is_some())
    }

    fn discard_request(&self, id: Uuid) -> Result<()> {
        self.store.block_on(self.store.discard_request(id))
    }

    fn applied_by_removed(&self, database: &str) -> Seq {
        self.removed_applies.get(database).copied().unwrap_or(0)
    }
}
