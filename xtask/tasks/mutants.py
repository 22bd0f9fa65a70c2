"""Plants one bug after another in a copy of the code, and checks that the simulator finds each."""

import argparse
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness.system import ROOT, TARGET

MAX_SEEDS = 1000


@dataclass(frozen=True)
class Mutant:
    """A bug, as a patch that replaces one piece of text in one file under `crates`."""

    name: str
    file: str
    right: str
    wrong: str


MUTANTS = [
    Mutant(
        "the source is told of what only the disk has",
        "capture/src/recorder.rs",
        "self.uploads.is_none_or(|uploads| uploads.has(seq))",
        "self.uploads.is_none_or(|uploads| uploads.has(seq) || true)",
    ),
    Mutant(
        "a displaced capture takes another's piece for its own",
        "store/src/appender.rs",
        "if piece.header.owner == self.last.header.owner =>",
        "if piece.header.owner == self.last.header.owner || true =>",
    ),
    Mutant(
        "a large transaction's last cycle reads on",
        "apply/src/read/batch_reader.rs",
        "Some(open) if open.is_split => return Ok(0),",
        "Some(open) if open.is_split => read_bytes,",
    ),
    Mutant(
        "a large transaction is committed in parts",
        "apply/src/turn.rs",
        "if end != CycleEnd::PartOfTransaction {",
        "if end != CycleEnd::PartOfTransaction || self.is_full() {",
    ),
    Mutant(
        "a skip outlasts its batch",
        "apply/src/write/batch_writer.rs",
        "self.retry.take_used_hints(&statistics.tables, &statistics.inexact_tables)",
        "crate::retry::UsedHints::default()",
    ),
    Mutant(
        "trials that pass stay in the batch",
        "apply/src/write/bisect.rs",
        "transaction.undo_trials().await?;",
        "",
    ),
    Mutant(
        "a failed rename is forgotten",
        "apply/src/read/batch_reader/edits.rs",
        "checkpoint.target_names.insert(table.id, table.actual_name);",
        "",
    ),
    Mutant(
        "swapped tables do not free their names",
        "apply/src/schema/plan.rs",
        "if is_wanted_by_other {",
        "if is_wanted_by_other && false {",
    ),
    Mutant(
        "DDL steps are not counted",
        "apply/src/schema/table_ddl.rs",
        "numbers.start.max(self.steps_done().unwrap_or(0))",
        "numbers.start",
    ),
    Mutant(
        "changes during a load are not replayed",
        "apply/src/read/loads.rs",
        "loading.changes_after.get_or_insert(seq - 1);",
        "",
    ),
    Mutant(
        "a snapshot's changes are replayed again",
        "apply/src/read/replay.rs",
        "later.commit.position > *snapshot",
        "later.commit.position >= *snapshot",
    ),
    Mutant(
        "an abandoned load's rows stay",
        "apply/src/transform/mode.rs",
        "        if is_restart {",
        "        if is_restart && uses_scratch {",
    ),
    Mutant(
        "a load that was published just before a kill is published again",
        "apply/src/publisher.rs",
        "Ok(stored.checkpoint.and_then(|checkpoint| checkpoint.request))",
        "Ok(None)",
    ),
    Mutant(
        "a resumed table skips a record",
        "apply/src/failure_handling.rs",
        "state => (checkpoint.seq, state),",
        "state => (read_through.max(checkpoint.seq), state),",
    ),
    Mutant(
        "a restored target is taken for the expected one",
        "apply/src/write/committer.rs",
        "let claimed = if stored.id == expected {",
        "let claimed = if stored.id.number <= expected.number {",
    ),
    Mutant(
        "a batch does not wait for all its tables",
        "apply/src/write/parallel.rs",
        ".buffer_unordered(tables_at_once).collect::<()>()",
        ".buffer_unordered(tables_at_once).take(1).collect::<()>()",
    ),
    Mutant(
        "a load's rows are written before the batch that empties its table",
        "apply/src/write/commit_queue.rs",
        "!work.tables.contains(table);",
        "!work.tables.contains(table) || true;",
    ),
    Mutant(
        "staging rows follow a clock that jumps back",
        "apply/src/transform/staging.rs",
        "now.max(*self.last_order + 1)",
        "now",
    ),
    Mutant(
        "an unchanged cell is not followed through a key change",
        "netchange/src/keyed.rs",
        "Resolution::LacksCells if changes_key => awaiting_old_key = Some(last_key),",
        "",
    ),
    Mutant(
        "the trail's end is published without a sync",
        "trail/src/writer.rs",
        "self.sync_segment()?;\n            self.end_file",
        "self.end_file",
    ),
    Mutant(
        "recovery keeps half a transaction",
        "trail/src/recovery.rs",
        "is_beyond_end && header.ending == Ending::BetweenTransactions",
        "is_beyond_end",
    ),
]


def copy_sources(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("bin", "crates", "patches", "xtask"):
        shutil.copytree(ROOT / name, folder / name, copy_function=shutil.copy)
    for name in ("Cargo.toml", "Cargo.lock"):
        shutil.copy(ROOT / name, folder / name)


def simulate(folder: Path) -> str | None:
    """Builds the simulator from the folder, and returns its first violation, if it finds one."""
    environment = os.environ | {"CARGO_TARGET_DIR": str(folder.parent / "target")}
    build = ["cargo", "build", "--quiet", "-p", "piste-sim"]
    built = subprocess.run(build, cwd=folder, env=environment, capture_output=True, text=True)
    if built.returncode:
        raise SystemExit(built.stderr)
    command = [str(folder.parent / "target/debug/piste-sim"), "--seeds", str(MAX_SEEDS), "--no-shrink"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    found = re.search(r"^seed \d+: .{0,70}", output, re.MULTILINE)
    return found[0] if found else None


def main() -> None:
    parser = argparse.ArgumentParser("cargo xtask mutants", description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="plant only the bugs with these words in their name")
    words = parser.parse_args().words
    chosen = [mutant for mutant in MUTANTS if words in mutant.name]
    if not chosen:
        parser.error(f"no bug has '{words}' in its name")
    folder = TARGET / "mutants/source"
    copy_sources(folder)
    missed = []
    for mutant in chosen:
        path = folder / "crates" / mutant.file
        original = path.read_text()
        if original.count(mutant.right) != 1:
            raise SystemExit(f"The patch for '{mutant.name}' no longer fits {mutant.file}")
        path.write_text(original.replace(mutant.right, mutant.wrong))
        violation = simulate(folder)
        path.write_text(original)
        print(f"{mutant.name}: {violation or 'NOT FOUND'}", flush=True)
        if violation is None:
            missed.append(mutant.name)
    if missed:
        raise SystemExit(f"{MAX_SEEDS} seeds did not find: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
