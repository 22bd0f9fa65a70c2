//! A deterministic simulator for the capture loop, the trail and the apply loop.
//!
//! They run in one thread, on paused time, against a source, a disk, a store and targets in
//! memory.
//! A seed decides everything, so a failure can be repeated.

mod bucket;
mod checker;
mod disk;
mod machine;
mod operator;
mod pipeline;
mod plan;
mod rule;
mod run;
mod setting;
mod shrink;
mod source;
mod subset;
mod target;
mod world;

use std::num::NonZero;
use std::ops::Range;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::Builder;

use clap::Parser;
use piste_model::{Error, Result};

use crate::plan::Plan;
use crate::run::{Outcome, run};
use crate::shrink::shrink;

/// Seeds run in groups of this many, so that the output is the same on any number of cores.
const GROUP_SIZE: u64 = 50;
/// The stack of the main thread, on which the programs run. A debug build needs more than a new
/// thread has.
const STACK_BYTES: usize = 8 << 20;

/// Runs the capture and its applies through random work and faults, and checks every commit.
#[derive(Parser)]
#[command(name = "cargo xtask sim")]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    seeds: u64,
    /// Show all that happens in the first failing run, once it is shrunk
    #[arg(long)]
    log: bool,
    /// Do not shrink the first failing run
    #[arg(long)]
    no_shrink: bool,
    /// Run all seeds, even after some have failed
    #[arg(long)]
    keep_going: bool,
}

/// The outcomes in the order of their seeds.
fn run_seeds(seeds: Range<u64>) -> Result<Vec<(u64, Outcome)>> {
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    let next_seed = AtomicU64::new(seeds.start);
    let run_share = || {
        let mut outcomes = Vec::new();
        loop {
            let seed = next_seed.fetch_add(1, Ordering::Relaxed);
            if !seeds.contains(&seed) {
                return Ok::<_, Error>(outcomes);
            }
            outcomes.push((seed, run(&Plan::draw(seed))?));
        }
    };
    let mut outcomes = Vec::new();
    std::thread::scope(|scope| {
        let spawn = |_| Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run_share);
        let shares: Vec<_> =
            (0..threads).map(spawn).collect::<Result<_, _>>().map_err(Error::transient)?;
        for share in shares {
            outcomes
                .extend(share.join().map_err(|_| Error::internal("the simulator has panicked"))??);
        }
        Ok::<_, Error>(())
    })?;
    outcomes.sort_by_key(|(seed, _)| *seed);
    Ok(outcomes)
}

fn explain(seed: u64, violation: String, arguments: &Arguments) -> Result<()> {
    let (plan, violation) = shrink(Plan::draw(seed), violation)?;
    if arguments.log {
        let log = tracing_subscriber::fmt().without_time().finish();
        tracing::subscriber::with_default(log, || run(&plan))?;
    }
    println!("\nseed {seed}, shrunk: {violation}");
    println!("  capture: {:?}", plan.capture);
    for apply in &plan.applies {
        println!("  apply: {:?}", apply.parameters);
        if let Some(setting) = apply.new_setting {
            println!("    later: {setting:?}");
        }
    }
    for (step, millis) in &plan.steps {
        println!("  {step:?}, then {millis} ms");
    }
    Ok(())
}

fn simulate(arguments: &Arguments) -> Result<ExitCode> {
    let end = arguments.seed.saturating_add(arguments.seeds);
    let mut next_seed = arguments.seed;
    let mut failures = Vec::new();
    let mut faults = 0;
    let mut digest = 0;
    while next_seed < end && (failures.is_empty() || arguments.keep_going) {
        let group = next_seed..end.min(next_seed.saturating_add(GROUP_SIZE));
        next_seed = group.end;
        for (seed, outcome) in run_seeds(group)? {
            faults += outcome.faults;
            digest ^= outcome.digest;
            if let Some(violation) = outcome.violation {
                println!("seed {seed}: {violation}");
                failures.push((seed, violation));
            }
        }
    }
    let seeds = next_seed - arguments.seed;
    println!("{seeds} seeds, {faults} faults, {} failed; digest {digest:016x}", failures.len());
    let Some((seed, violation)) = failures.into_iter().next() else { return Ok(ExitCode::SUCCESS) };
    if !arguments.no_shrink {
        explain(seed, violation, arguments)?;
    }
    Ok(ExitCode::FAILURE)
}

fn main() -> ExitCode {
    simulate(&Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("{error}");
        error.class.exit_code().into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_the_same_run_each_time() {
        assert_eq!(run_seeds(0..10).unwrap(), run_seeds(0..10).unwrap());
    }
}
