//! What a seed draws: the settings of a run, and its steps.

use fastrand::Rng;
use piste_model::{LoadOption, WriteMode};

use crate::bucket::StoreHealth;
use crate::disk::DiskFault;
use crate::rule::Rule;
use crate::setting::NewSetting;
use crate::source::Ddl;
use crate::subset::SUBSET;
use crate::target::TargetFault;

/// Few names, so that renames, drops and creations meet.
const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
/// The name of a table in the targets that is not piste's.
pub(crate) const FOREIGN_NAME: &str = "foreign";

/// Parameters as an operator gives them.
pub(crate) type Parameters = Vec<(&'static str, &'static str)>;

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) seed: u64,
    pub(crate) capture: Parameters,
    pub(crate) applies: Vec<ApplySetup>,
    /// The trail is in a store, and the capture and the applies have homes of their own.
    pub(crate) has_store: bool,
    /// Each with the milliseconds that pass after it.
    pub(crate) steps: Vec<(Step, u64)>,
}

#[derive(Clone, Debug)]
pub(crate) struct ApplySetup {
    pub(crate) parameters: Parameters,
    /// The rule that the target's tables go through, whether the capture or the apply has it.
    pub(crate) rule: Rule,
    /// What [`Step::ChangeSettings`] adds to its parameters.
    pub(crate) new_setting: Option<NewSetting>,
    /// Whether its target can undo trials without a rollback, as PostgreSQL can.
    pub(crate) has_savepoints: bool,
}

impl ApplySetup {
    /// Whether its policies go on without what the target refuses.
    pub(crate) fn may_skip(&self) -> bool {
        ["log", "ignore"].iter().any(|policy| self.parameters.contains(&("ontableerror", policy)))
    }

    pub(crate) fn has_subset(&self) -> bool {
        self.parameters.contains(&("subset", SUBSET))
    }

    fn excludes_added(&self) -> bool {
        self.rule == Rule::ExcludeAdded || self.new_setting == Some(NewSetting::ExcludeAdded)
    }

    pub(crate) fn is_staging(&self) -> bool {
        self.parameters.contains(&("applymode", "staging"))
    }
}

/// A step means the same whatever steps come before it, so that any of them can be left out.
/// Numbers of applies count from zero.
#[derive(Clone, Debug)]
pub(crate) enum Step {
    Transaction {
        seed: u64,
        changes: usize,
    },
    Ddl(Ddl),
    Reload {
        table: &'static str,
        option: LoadOption,
        apply: Option<usize>,
    },
    Resume(usize),
    KillCapture {
        down_millis: u64,
    },
    KillApply {
        apply: usize,
        down_millis: u64,
    },
    /// It lasts until the next step. A power loss then kills every process.
    Disk(DiskFault),
    BreakSourceConnections,
    BreakTargetConnections(usize),
    Target(usize, TargetFault),
    /// Adds or drops a constraint that refuses some rows.
    ToggleConstraint(usize),
    BackUpTarget(usize),
    RestoreTarget(usize),
    StartSecondOwner(usize),
    /// Gives the apply its new setting, and restarts it.
    ChangeSettings(usize),
    JumpClock {
        seconds: i64,
    },
    /// It lasts until the next such step.
    Store(StoreHealth),
    LoseCapturesDisk,
    LoseAppliesDisk(usize),
    /// Starts the capture on its other host, and leaves the first to notice.
    StartSecondCapture,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn draw_parameters(random: &mut Rng, choices: &[(&'static str, &[&'static str])]) -> Parameters {
    choices.iter().map(|&(name, values)| (name, pick(random, values))).collect()
}

/// The kinds of steps that a run has. Runs that each lack some kinds find more than runs with all.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Transaction,
    ColumnDdl,
    TableDdl,
    RenameOntoForeign,
    Request,
    Kill,
    Disk,
    Connection,
    Refusal,
    /// It needs old trail files, so no apply deletes any.
    Restore,
    Clock,
}

impl Plan {
    pub(crate) fn draw(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut kinds = vec![
            Kind::ColumnDdl,
            Kind::TableDdl,
            Kind::RenameOntoForeign,
            Kind::Request,
            Kind::Kill,
            Kind::Disk,
            Kind::Connection,
            Kind::Refusal,
            Kind::Restore,
            Kind::Clock,
        ];
        kinds.retain(|_| random.bool());
        kinds.extend(vec![Kind::Transaction; kinds.len() + 1]);
        let mut capture = draw_parameters(
            &mut random,
            &[("segmentbytes", &["1024", "8192", "16777216"]), ("loadparallel", &["1", "4"])],
        );
        let capture_rule = if random.u32(..4) == 0 { draw_rule(&mut random) } else { Rule::None };
        capture.extend(capture_rule.text().map(|rule| ("map", rule)));
        let has_only_keyed_tables = random.u32(..3) == 0;
        let mut applies = Vec::new();
        // With generators of their own, these leave the rest of a seed's plan as it is.
        let mut for_modes = Rng::with_seed(!seed);
        let mut for_subsets = Rng::with_seed(seed.rotate_left(32));
        let mut for_savepoints = Rng::with_seed(seed.rotate_left(24) ^ 0x5a7e);
        for _ in 0..random.usize(1..=2) {
            let mut parameters = draw_apply(&mut random, &kinds);
            // These need a key.
            if has_only_keyed_tables {
                let choices = [("applymode", "staging"), ("mergetables", "shop.a,shop.b")];
                parameters.push(pick(&mut random, &choices));
            }
            draw_write_mode(&mut for_modes, has_only_keyed_tables, &mut parameters);
            let is_staging = parameters.contains(&("applymode", "staging"));
            if for_subsets.u32(..5) == 0 && !is_staging {
                parameters.push(("subset", SUBSET));
            }
            let mut rule = capture_rule;
            if rule == Rule::None {
                rule = draw_rule(&mut random);
                parameters.extend(rule.text().map(|rule| ("map", rule)));
            }
            let has_savepoints = for_savepoints.bool();
            applies.push(ApplySetup { parameters, rule, new_setting: None, has_savepoints });
        }

        let mut steps = Vec::new();
        for name in &NAMES[..3] {
            let is_keyed = random.u32(..4) > 0;
            steps.push((Step::Ddl(Ddl::Create { name, is_keyed }), 0));
            steps.push((Step::Transaction { seed: random.u64(..), changes: 20 }, 0));
        }
        for _ in 0..random.usize(10..60) {
            let kind = pick(&mut random, &kinds);
            let step = draw_step(&mut random, kind, applies.len());
            let most_millis = pick(&mut random, &[0, 10, 10, 50, 50, 300, 1500]);
            steps.push((step, random.u64(..=most_millis)));
        }
        for (step, _) in &mut steps {
            if let Step::Ddl(Ddl::Create { is_keyed, .. }) = step {
                *is_keyed |= has_only_keyed_tables;
            }
        }
        let mut for_settings = Rng::with_seed(seed.rotate_left(48) ^ 0x5e771);
        if for_settings.u32(..4) == 0 {
            for (index, apply) in applies.iter_mut().enumerate() {
                apply.new_setting =
                    draw_new_setting(&mut for_settings, has_only_keyed_tables, apply);
                let place = for_settings.usize(..=steps.len());
                steps.insert(place, (Step::ChangeSettings(index), for_settings.u64(..300)));
            }
        }
        // A rename into or out of a rule's reach changes what is replicated, and needs an operator.
        if applies.iter().any(ApplySetup::excludes_added) {
            steps.retain(|(step, _)| !matches!(step, Step::Ddl(Ddl::SwapColumnNames(_))));
        }
        // So does the loss of the column that a subset reads.
        if applies.iter().any(ApplySetup::has_subset) {
            use Ddl::{DropColumn, SwapColumnNames};
            steps
                .retain(|(step, _)| !matches!(step, Step::Ddl(DropColumn(_) | SwapColumnNames(_))));
        }
        let mut for_store = Rng::with_seed(seed.rotate_left(16) ^ 0x5702e);
        let has_store = for_store.u32(..4) == 0;
        if has_store {
            add_store_steps(&mut for_store, applies.len(), &mut steps);
            let cache_bytes = pick(&mut for_store, &["0", "268435456"]);
            applies
                .iter_mut()
                .for_each(|apply| apply.parameters.push(("trailcachebytes", cache_bytes)));
        }
        Self { seed, capture, applies, has_store, steps }
    }

    /// Whether the targets have a table that is not piste's, which the source's names may meet.
    pub(crate) fn has_foreign_table(&self) -> bool {
        let is_rename = |step: &Step| matches!(step, Step::Ddl(Ddl::Rename(_, FOREIGN_NAME)));
        self.steps.iter().any(|(step, _)| is_rename(step))
    }
}

/// Puts faults of the store and of whole hosts between the steps.
fn add_store_steps(random: &mut Rng, applies: usize, steps: &mut Vec<(Step, u64)>) {
    for _ in 0..random.usize(..12) {
        let choices = [
            Step::Store(StoreHealth::Good),
            Step::Store(StoreHealth::Unreliable),
            Step::Store(StoreHealth::Unreliable),
            Step::Store(StoreHealth::Down),
            Step::LoseCapturesDisk,
            Step::LoseAppliesDisk(random.usize(..applies)),
            Step::StartSecondCapture,
        ];
        let step = choices[random.usize(..choices.len())].clone();
        // The longest pause lets the capture clean the store up.
        let most_millis = pick(random, &[0, 300, 1500, 5000, 70_000]);
        steps.insert(random.usize(..=steps.len()), (step, random.u64(..=most_millis)));
    }
}

fn draw_write_mode(random: &mut Rng, has_only_keyed_tables: bool, parameters: &mut Parameters) {
    let is_staging = parameters.contains(&("applymode", "staging"));
    let mode = match random.u32(..8) {
        0..3 if has_only_keyed_tables => "history",
        3..5 if has_only_keyed_tables => "soft",
        0 => "changelog",
        1 if !is_staging => "replica",
        _ => return,
    };
    if is_staging || random.bool() {
        parameters.retain(|(name, _)| !["applymode", "mergetables"].contains(name));
    }
    parameters.extend([("writemode", mode), ("metacolumns", "committed_at")]);
}

fn draw_new_setting(
    random: &mut Rng,
    has_only_keyed_tables: bool,
    apply: &ApplySetup,
) -> Option<NewSetting> {
    let has = |parameter| apply.parameters.contains(&parameter);
    // The operator reads the messages of suspended tables, and an apply that stops has none.
    if apply.is_staging() || has(("ontableerror", "stop")) {
        return None;
    }
    let mut choices = vec![NewSetting::Constant];
    // The checker could not tell the rows of a log without a key apart.
    if !has(("writemode", "changelog")) {
        choices.push(NewSetting::ExcludeAdded);
    }
    if apply.parameters.iter().all(|(name, _)| !["writemode", "mergetables"].contains(name)) {
        choices.push(NewSetting::Mode(WriteMode::Changelog));
        if has_only_keyed_tables {
            choices.extend([WriteMode::Soft, WriteMode::History].map(NewSetting::Mode));
        }
    }
    Some(pick(random, &choices))
}

fn draw_rule(random: &mut Rng) -> Rule {
    pick(random, &[Rule::None, Rule::None, Rule::MoveSchema, Rule::RenameKey, Rule::ExcludeAdded])
}

fn draw_apply(random: &mut Rng, kinds: &[Kind]) -> Parameters {
    let mut parameters = draw_parameters(
        random,
        &[
            ("batchmode", &["0", "1", "2", "2"]),
            ("readbytes", &["1", "300", "5242880"]),
            ("maxtxbytes", &["1", "300", "125829120"]),
            ("flushbytes", &["0", "1000", "67108864"]),
            ("flushinterval", &["0", "0", "0.5"]),
            ("bulkthreshold", &["0", "10"]),
        ],
    );
    let policy = pick(random, &["suspend", "suspend", "suspend", "log", "log", "ignore", "stop"]);
    parameters.push(("ontableerror", policy));
    parameters.push(("onbadvalue", policy));
    let keeps_trail = kinds.contains(&Kind::Restore);
    parameters.push(("cleanuptrail", if keeps_trail { "-1" } else { "0" }));
    parameters
}

fn draw_step(random: &mut Rng, kind: Kind, applies: usize) -> Step {
    let apply = random.usize(..applies);
    let table = pick(random, &NAMES);
    let other = pick(random, &NAMES);
    let down_millis = pick(random, &[0, 100, 2000]);
    let choices = match kind {
        Kind::Transaction => {
            vec![Step::Transaction { seed: random.u64(..), changes: pick(random, &[1, 3, 8, 50]) }]
        }
        Kind::ColumnDdl => vec![
            Step::Ddl(Ddl::AddColumn { table, has_default: random.bool() }),
            Step::Ddl(Ddl::DropColumn(table)),
            Step::Ddl(Ddl::SwapColumnNames(table)),
            Step::Ddl(Ddl::Rewrite(table)),
        ],
        Kind::TableDdl => vec![
            Step::Ddl(Ddl::Create { name: table, is_keyed: random.bool() }),
            Step::Ddl(Ddl::Drop(table)),
            Step::Ddl(Ddl::Recreate(table)),
            Step::Ddl(Ddl::Rename(table, other)),
            Step::Ddl(Ddl::SwapNames(table, other)),
        ],
        Kind::RenameOntoForeign => vec![
            Step::Ddl(Ddl::Rename(table, FOREIGN_NAME)),
            Step::Ddl(Ddl::Rename(FOREIGN_NAME, table)),
            Step::Ddl(Ddl::Drop(FOREIGN_NAME)),
        ],
        Kind::Request => vec![
            Step::Reload { table, option: LoadOption::Truncate, apply: None },
            Step::Reload { table, option: LoadOption::Recreate, apply: None },
            Step::Reload { table, option: LoadOption::Delete, apply: Some(apply) },
            Step::Resume(apply),
        ],
        Kind::Kill => {
            vec![Step::KillCapture { down_millis }, Step::KillApply { apply, down_millis }]
        }
        Kind::Disk => vec![
            Step::Disk(DiskFault::FailedSync),
            Step::Disk(DiskFault::Full),
            Step::Disk(DiskFault::PowerEndsAfter(random.u32(..12))),
        ],
        Kind::Connection => vec![
            Step::BreakSourceConnections,
            Step::BreakTargetConnections(apply),
            Step::Target(apply, TargetFault::Hang),
            Step::Target(apply, TargetFault::LostCommitAnswer),
            Step::Target(apply, TargetFault::LostDdlAnswer),
        ],
        Kind::Refusal => vec![
            Step::Target(apply, TargetFault::RefusedWrite),
            Step::Target(apply, TargetFault::RefusedDdl),
            Step::Target(apply, TargetFault::Locked),
            Step::Target(apply, TargetFault::RefusedOnce),
            Step::ToggleConstraint(apply),
            Step::Resume(apply),
        ],
        Kind::Restore => vec![
            Step::BackUpTarget(apply),
            Step::RestoreTarget(apply),
            Step::StartSecondOwner(apply),
        ],
        Kind::Clock => vec![Step::JumpClock { seconds: random.i64(-7200..7200) }],
    };
    choices[random.usize(..choices.len())].clone()
}
