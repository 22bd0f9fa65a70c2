//! The apply loop: from a trail to a [`Target`]. It knows no database.
//!
//! The planner reads, the courier filters, nets and stages, and the owner commits behind the fence.
//! While one batch commits, the next is read and staged. After any setback the loop rolls back,
//! notes what it has learned, and starts again from the target's checkpoint.

mod alterations;
mod batch;
mod conflicts;
mod courier;
mod cursor;
mod ddl;
mod formulas;
mod journal;
mod lane;
mod narrow;
mod owner;
mod planner;
mod requests;
mod resume;
mod routes;
mod session;
mod setback;
mod shapes;
mod sieve;
mod steps;
mod unpack;
mod wake;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

pub use courier::SHORT_RUN;
use piste_connector::Target;
use piste_home::ApplyConfig;
use piste_machine::Machine;
use piste_model::Result;
use piste_ops::Worker;
use piste_trail::Trail;
pub use planner::{Cycle, Limits, Planner};
pub use requests::reset;
pub use routes::{Route, Routes};
pub use shapes::{bind_table, column_of};

use crate::setback::Verdicts;

/// How long a target gets to roll back and log out.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// What outlives each connection of an apply.
struct Context<'a> {
    worker: &'a Worker,
    config: &'a ApplyConfig,
    capture: u32,
    trail: Trail,
    routes: Routes,
    verdicts: RefCell<Verdicts>,
    /// A write has been tried and has not succeeded, so the next need not wait for `flushinterval`.
    overdue: Cell<bool>,
}

impl Context<'_> {
    fn machine(&self) -> &dyn Machine {
        self.worker.home.machine()
    }

    fn reload_command(&self, table: &piste_model::TableName) -> String {
        format!(
            "{} apply={}",
            piste_connector::reload_command(self.capture, Some(table)),
            self.config.id
        )
    }
}

pub async fn run<T: Target>(
    worker: &Worker,
    config: &ApplyConfig,
    capture: u32,
    connect: impl AsyncFn() -> Result<T>,
) -> Result<()> {
    let trail = worker.home.trail(capture);
    let context = Context {
        worker,
        config,
        capture,
        trail,
        routes: Routes::new(config),
        verdicts: RefCell::default(),
        overdue: Cell::new(false),
    };
    // Outlives connections: an owner that has been displaced must not claim again.
    let mut epoch = None;
    let attempt = async || {
        let Some(target) = worker.unless_stopped(connect()).await? else { return Ok(()) };
        let target = Arc::new(target);
        let outcome = worker.unless_stopped(session::run(&context, &target, &mut epoch)).await;
        // The next owner ends what an unanswered close leaves open.
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, target.close()).await;
        outcome.map(drop)
    };
    worker.retry(attempt).await
}
