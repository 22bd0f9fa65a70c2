//! The project's own commands. Each installs and builds what it needs.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};

const USAGE: &str = "\
Usage: cargo xtask TASK [ARGUMENTS]

  demo [--script FILE]  Replicate a sample shop, or your own T-SQL dump, under kills
  demo postgres         Replicate a running pgbench; with --keep, either demo stays running
  sandbox               Start the stand-ins, print their addresses, and wait
  test [PYTEST ARGS]    Run the quick tests; with arguments, only those end-to-end tests.
                        `test -m slow` runs the other ones
  conformance [--short] Test on the oldest and newest PostgreSQL, with failover, PgBouncer
                        and pg_upgrade; other arguments go to pytest
  sim [--seed S] [--seeds N]
                        Run the capture and apply loops against simulated faults
  mutants               Plant bugs one by one, and check that the simulator finds each
  differential [--seed S] [--seeds N]
                        Run random schemas, changes and operator actions on every database
  lint                  Check formatting, lints, types and licences
  chaos [--seed N]      Inject faults into running pipelines, and check every row
  bench [NAME...]       Measure the release build against its peers
  dist                  Pack the release build as a tarball";

/// The simulator would turn on tokio's paused time in the programs too.
const PRODUCT: &str = "--workspace --exclude piste-sim";
/// As many seeds as a debug build runs in about a minute on two cores.
const SEEDS_IN_TEST: &str = "400";
/// Later seeds that draw a rare case.
const RARE_SEEDS: &[&str] = &[
    // Two reloads that meet, a load before a drop, a refused restart of a load, a capture that is
    // displaced before it has a trail, a name that another table has or had by the time one
    // catches up, and a restart in the middle of a swap of names.
    "105375", "237141", "278530", "400693", "404211", "408474", "420739",
    // New settings that meet a load, a drop or a change of mode that is under way.
    "712", "1694", "3099", "5325", "13704",
];

fn main() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask has no parent")?;
    let project = Project {
        root,
        target: root.join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())),
    };
    let arguments: Vec<_> = env::args().skip(1).collect();
    let Some((task, arguments)) = arguments.split_first() else { bail!(USAGE) };
    match task.as_str() {
        "test" => return project.test(arguments),
        "lint" => return project.lint(),
        "sim" => {
            return run(project.cargo("run --quiet --release -p piste-sim --").args(arguments));
        }
        "sandbox" | "mutants" => {}
        "demo" | "chaos" | "conformance" | "differential" => {
            run(&mut project.cargo("build --workspace"))?
        }
        "dist" => run(&mut project.cargo(&format!("build --release --locked {PRODUCT}")))?,
        "bench" => {
            run(&mut project.cargo(&format!("build --release {PRODUCT} --bins --examples")))?
        }
        _ => bail!(USAGE),
    }
    // Python takes this process's place, so that signals reach it.
    Err(project.python(&format!("tasks.{task}"))?.args(arguments).exec().into())
}

fn run(command: &mut Command) -> Result<()> {
    let status =
        command.status().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(status.success(), "{:?} {:?} failed", command.get_program(), command.get_args());
    Ok(())
}

struct Project<'a> {
    root: &'a Path,
    target: PathBuf,
}

impl Project<'_> {
    fn cargo(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO"));
        // Build scripts watch these, so what `cargo run` has set would rebuild everything.
        for (name, _) in env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_")) {
            command.env_remove(name);
        }
        command.env_remove("CARGO_MANIFEST_DIR").current_dir(self.root).args(words.split(' '));
        command
    }

    /// Runs a module in a virtual environment that holds the pinned packages.
    fn python(&self, module: &str) -> Result<Command> {
        let (folder, wanted) =
            (self.target.join("python"), self.root.join("tests/requirements.txt"));
        let (python, installed) = (folder.join("bin/python"), folder.join("installed.txt"));
        fs::create_dir_all(&self.target)?;
        let one_at_a_time = fs::File::create(self.target.join("python.lock"))?;
        one_at_a_time.lock()?;
        if !python.exists() || fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
            eprintln!("Installing Python packages in {}", folder.display());
            run(Command::new("python3")
                .args(["-m", "venv", "--clear"])
                .arg(&folder)
                .stdout(io::stderr()))
            .context("Python 3.11 or later is needed, with its venv module")?;
            let pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r"];
            run(Command::new(&python).args(pip).arg(&wanted).stdout(io::stderr()))?;
            fs::copy(&wanted, &installed)?;
        }
        let mut command = Command::new(python);
        let path = env::join_paths([self.root.join("tests"), self.root.join("xtask")])?;
        command.env("PYTHONPATH", path).env("CARGO_TARGET_DIR", &self.target).args(["-m", module]);
        Ok(command)
    }

    fn test(&self, arguments: &[String]) -> Result<()> {
        run(&mut self.cargo("build --workspace"))?;
        if arguments.is_empty() {
            run(&mut self.cargo("test --workspace"))?;
            let simulator = self.target.join("debug/piste-sim");
            run(Command::new(&simulator).args(["--seeds", SEEDS_IN_TEST]))?;
            for seed in RARE_SEEDS {
                run(Command::new(&simulator).args(["--seed", seed]))?;
            }
        }
        run(self
            .python("pytest")?
            .current_dir(self.root)
            .args(["-q", "-n", "3", "--dist", "worksteal"])
            .args(arguments))
    }

    fn lint(&self) -> Result<()> {
        run(&mut self.cargo("fmt --all --check"))?;
        run(&mut self.cargo("clippy --workspace --all-targets -- -D warnings"))?;
        for (module, arguments) in [("ruff", "check"), ("ruff", "format --check"), ("mypy", "")] {
            run(self.python(module)?.current_dir(self.root).args(arguments.split_whitespace()))?;
        }
        run(&mut self.cargo("fetch --locked"))?;
        run(&mut self.cargo("deny --offline check licenses bans sources"))
            .context("this check needs cargo-deny: cargo install --locked cargo-deny")
    }
}
