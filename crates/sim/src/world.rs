//! What all parts of one run share: the random numbers, the clock and the verdict.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use tokio::time::Instant;

/// The simulated day starts at 2026-01-01 00:00:00 UTC.
const START_SECONDS: i64 = 1_767_225_600;

const MAX_READS_AT_ONCE: u32 = 50_000;

/// State that several tasks use. A run has one thread, so the lock only satisfies `Send`.
#[derive(Debug, Default)]
pub(crate) struct Shared<T>(Arc<Mutex<T>>);

impl<T> Shared<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(value)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct World(Shared<State>);

#[derive(Debug)]
struct State {
    random: fastrand::Rng,
    started: Instant,
    clock_error: TimeDelta,
    /// A hash of all that has happened, to show that two runs of a seed are the same.
    digest: DefaultHasher,
    violation: Option<String>,
    faults: u64,
    /// How often the disk has been read since time last passed.
    reads_at_once: (Duration, u32),
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Shared::new(State {
            random: fastrand::Rng::with_seed(seed),
            started: Instant::now(),
            clock_error: TimeDelta::zero(),
            digest: DefaultHasher::new(),
            violation: None,
            faults: 0,
            reads_at_once: (Duration::ZERO, 0),
        }))
    }

    pub(crate) fn draw<T>(&self, draw: impl FnOnce(&mut fastrand::Rng) -> T) -> T {
        draw(&mut self.0.lock().random)
    }

    pub(crate) fn one_in(&self, count: u32) -> bool {
        self.draw(|random| random.u32(..count)) == 0
    }

    /// Half of a round trip to a database. Other tasks run meanwhile, and a kill may come.
    pub(crate) async fn delay(&self) {
        let most = if self.one_in(20) { 60 } else { 3 };
        let millis = self.draw(|random| random.u64(..=most));
        tokio::time::sleep(Duration::from_millis(millis)).await;
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.0.lock().started.elapsed()
    }

    /// The time as the databases have it.
    pub(crate) fn true_time(&self) -> DateTime<Utc> {
        DateTime::UNIX_EPOCH + TimeDelta::seconds(START_SECONDS) + self.elapsed()
    }

    /// The time as piste's machine has it.
    pub(crate) fn machine_time(&self) -> DateTime<Utc> {
        let error = self.0.lock().clock_error;
        self.true_time() + error
    }

    pub(crate) fn jump_clock(&self, by: TimeDelta) {
        self.0.lock().clock_error += by;
    }

    /// Paused time passes only while every task waits, so a busy loop would never let the run end.
    /// Each loop of the product reads the disk, and this fails it there.
    pub(crate) fn check_for_busy_loop(&self) -> io::Result<()> {
        let now = self.elapsed();
        let (since, reads) = self.0.lock().reads_at_once;
        let reads = if since == now { reads + 1 } else { 0 };
        self.0.lock().reads_at_once = (now, reads);
        if reads < MAX_READS_AT_ONCE {
            return Ok(());
        }
        self.violate("a process is in a busy loop".into());
        Err(io::Error::other("busy loop"))
    }

    /// Notes something that has happened.
    pub(crate) fn record(&self, event: &str) {
        let elapsed = self.elapsed();
        tracing::info!("{:.3} s: {event}", elapsed.as_secs_f64());
        (elapsed, event).hash(&mut self.0.lock().digest);
    }

    /// Notes a fault that has taken effect.
    pub(crate) fn record_fault(&self, fault: &str) {
        self.record(&format!("fault: {fault}"));
        self.0.lock().faults += 1;
    }

    /// Fails the run. Only the first violation is kept, as later ones follow from it.
    pub(crate) fn violate(&self, violation: String) {
        self.record(&format!("violation: {violation}"));
        self.0.lock().violation.get_or_insert(violation);
    }

    pub(crate) fn violation(&self) -> Option<String> {
        self.0.lock().violation.clone()
    }

    pub(crate) fn faults(&self) -> u64 {
        self.0.lock().faults
    }

    pub(crate) fn digest(&self) -> u64 {
        self.0.lock().digest.finish()
    }
}
