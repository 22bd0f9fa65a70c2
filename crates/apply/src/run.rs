//! The outer loops of an apply: one connection after another, and on each one turn after another.

use std::time::Duration;

use futures_util::future::join;
use piste_connector::{Connection, Target};
use piste_home::{ApplyConfig, BatchMode};
use piste_model::{Checkpoint, Error, Result, Seq};
use piste_ops::{Phase, Worker};
use piste_trail::End;
use tokio::time::{sleep, timeout};

use crate::context::Context;
use crate::failure_handling::handle_batch_failure;
use crate::publisher::Publisher;
use crate::read::batch_reader::{BatchReader, ReadOptions};
use crate::read::catch_up::CatchUp;
use crate::read::loads::Publishing;
use crate::read::start::{lost_trail, starting_checkpoint};
use crate::retry::RetryState;
use crate::schema::plan::check_names_differ;
use crate::turn::{Turn, TurnEnd};
use crate::wake::Wake;
use crate::write::batch_writer::BatchWriter;

/// How long a target gets to roll back and log out.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
/// While resumed tables catch up, they and the other tables take turns of these lengths.
const CATCH_UP_TURN: Duration = Duration::from_secs(2);
const MAIN_TURN: Duration = Duration::from_secs(1);
/// With `--once`, a table that is locked gets so many tries.
const MAX_ROUNDS: u32 = 4;
const TRAIL_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Why an apply has ended without an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunEnd {
    /// The worker is stopped, or `--once` is done.
    Done,
    /// An operator has changed the settings and resumed a table. Run again with the new ones.
    NewSettings,
}

/// Applies the trail of `capture`.
pub async fn run<T: Target>(
    worker: &Worker,
    config: &ApplyConfig,
    capture: u32,
    connect: impl AsyncFn() -> Result<T>,
) -> Result<RunEnd> {
    let context = Context::new(worker, config, capture);
    let mut retry = RetryState::new(config.policies);
    // It outlives connections, since an apply that another has displaced must not claim again.
    let mut epoch = None;
    let mut run_end = Ok(RunEnd::Done);
    let attempt = async || {
        let Some(target) = worker.unless_stopped(connect()).await? else { return Ok(()) };
        let connection = Connection::new(target);
        let closer = connection.closer();
        let preparer = connection.preparer();
        let mut publisher = Publisher::new();
        let applying = run_connection(&context, connection, &mut publisher, &mut epoch, &mut retry);
        let outcome = worker.unless_stopped(applying).await;
        // If this gets no answer, the next connection ends what is left open.
        let _ = timeout(CLOSE_TIMEOUT, join(closer.close(), publisher.close())).await;
        context.report_statements(&preparer);
        run_end = match outcome {
            // Each round commits something, so the worker would try again for ever.
            Err(locked) if retry.finished_rounds >= MAX_ROUNDS => Err(locked),
            outcome => Ok(outcome?.unwrap_or(RunEnd::Done)),
        };
        Ok(())
    };
    worker.retry(attempt).await?;
    run_end
}

async fn run_connection<T: Target>(
    context: &Context<'_>,
    connection: Connection<T>,
    publisher: &mut Publisher<T>,
    epoch: &mut Option<u64>,
    retry: &mut RetryState,
) -> Result<RunEnd> {
    let Some(End { trail, .. }) = wait_for_trail(context).await? else { return Ok(RunEnd::Done) };
    let worker = context.worker;
    if worker.once {
        // The worker's own pause has come before this connection.
        retry.end_lock_pauses();
    }
    let mut writer = BatchWriter::new(context, connection, trail, epoch, retry).await?;
    let requests = worker.home.open_requests(worker.process)?;
    let wake = Wake::watch(context.machine(), &context.trail, &requests);
    let first = writer.committer().checkpoint();
    tracing::info!("applying after sequence number {}", first.seq);
    worker.reporter.starts_at(first.point.clone());

    let mut may_catch_up = true;
    loop {
        publisher.settle(context, &mut writer).await?;
        let end = context.trail.end()?.filter(|end| end.trail == trail);
        let end = end.ok_or_else(|| Error::data("the trail was removed or replaced"))?;
        let checkpoint = checkpoint_for_turn(context, &end, &mut writer)?;
        writer.start_at(&checkpoint)?;

        let (catch_up, length) = match CatchUp::furthest_behind(&checkpoint) {
            None => (None, None),
            Some(catch_up) if may_catch_up => (Some(catch_up), Some(CATCH_UP_TURN)),
            Some(_) => (None, Some(MAIN_TURN)),
        };
        let options = read_options::<T>(context, writer.retry_state().read_limit.take());
        let mut reader = BatchReader::new(&context.trail, end, checkpoint, catch_up, options)?;
        let turn = Turn::new(context, &mut reader, &mut writer, publisher, length);
        match turn.run(&wake).await {
            Ok(TurnEnd::AllApplied) => break,
            Ok(TurnEnd::NewSettings) => return Ok(RunEnd::NewSettings),
            Ok(TurnEnd::Over) => may_catch_up = !reader.is_catching_up(),
            Ok(TurnEnd::Publish) => publisher.start(context, &mut writer).await?,
            Ok(TurnEnd::AwaitPublishing) => {
                publisher.start(context, &mut writer).await?;
                publisher.wait().await;
            }
            Err(failure) => {
                handle_batch_failure(context, &mut writer, failure, reader.last_read()).await?
            }
        }
    }
    writer.committer().sweep().await?;
    writer.retry_state().finished_rounds += 1;
    let checkpoint = writer.committer().checkpoint();
    let latest = context.latest_state()?;
    let mut errors: Vec<_> = checkpoint
        .suspended()
        .map(|(id, suspension)| suspension.error(latest.name_of(id)))
        .collect();
    errors.extend(checkpoint.reload_messages().into_iter().map(Error::data));
    errors.sort_by_key(Error::is_transient);
    Error::all(errors)?;
    Ok(RunEnd::Done)
}

/// The checkpoint from which the next turn reads, once the settings are checked against the tables.
fn checkpoint_for_turn<T: Target>(
    context: &Context<'_>,
    end: &End,
    writer: &mut BatchWriter<'_, T>,
) -> Result<Checkpoint> {
    let state = context.trail.definitions(end)?;
    let committed = writer.committer().checkpoint().clone();
    context.routes.set_substitutes(&committed.substitute_names);
    let has_new_rules =
        committed.rules.as_ref().is_some_and(|old| *old != context.config.recorded_rules());
    if has_new_rules {
        // Rules may give two tables one name, and no row must go there.
        let tables = state.tables.values().map(|table| &table.definition.table);
        check_names_differ(writer.preparer().dialect(), &context.routes.all(tables))?;
    }
    writer.retry_state().forget_resumed(&committed);
    let checkpoint = starting_checkpoint(context, end, &state, writer.retry_state(), committed)?;
    context.report_notices(&state, &checkpoint)?;
    Ok(checkpoint)
}

fn read_options<'a, T: Target>(context: &Context<'a>, last_seq: Option<Seq>) -> ReadOptions<'a> {
    let config = context.config;
    ReadOptions {
        read_bytes: config.read_bytes,
        one_transaction: config.batch_mode == BatchMode::Transactions,
        transaction_bytes: config.max_transaction_bytes,
        load_bytes: T::load_bytes(config.flush_bytes),
        // With `--once` no reader waits for the other tables' changes.
        publishing: if context.worker.once { Publishing::InBatch } else { Publishing::Deferred },
        mapping: &config.mapping,
        skip_applies: &config.skip_applies,
        modes: &config.write_modes,
        sets_clock: config.has_meta_columns(),
        last_seq,
    }
}

/// Waits until the capture has written a trail. With `--once` it returns `None` instead.
async fn wait_for_trail(context: &Context<'_>) -> Result<Option<End>> {
    loop {
        if let Some(end) = context.trail.end()? {
            return Ok(Some(end));
        }
        if context.worker.home.checkpoint(context.config.id)?.is_some_and(|own| own.seq > 0) {
            return Err(lost_trail(context.capture));
        }
        let message =
            format!("capture {} has not written a trail yet", context.config.capture_name);
        let is_news = context.worker.reporter.set_phase(Phase::Starting, Some(message.clone()));
        if is_news {
            tracing::info!("{message}");
        }
        if context.worker.once {
            return Ok(None);
        }
        sleep(TRAIL_POLL_INTERVAL).await;
    }
}
