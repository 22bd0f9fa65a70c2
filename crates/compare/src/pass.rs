//! Reads one table at both ends, and judges its rows.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use piste_connector::{LoadEvent, LoadJob, RateLimiter, Scan, TargetAdmin};
use piste_home::{Repair, RequestKind};
use piste_model::{Error, Op, Result, Rows, Seq};
use piste_ops::LoadBar;
use piste_trail::Record;
use tokio::sync::mpsc;
use uuid::Uuid;

use crate::report::{Difference, Kind};
use crate::spill::Spill;
use crate::subject::Subject;
use crate::verdict::{Cells, Entry, Side, Verdict, judge};
use crate::{Comparison, TableReport};

/// Up to this many keys are looked up. For more, the whole table is read.
const MAX_LOOKED_UP: usize = 5000;
const REPAIR_BYTES: usize = 4 << 20;

pub(crate) enum Outcome {
    /// The table has been compared through this sequence number.
    Done(Seq),
    /// It was truncated, reloaded or redefined.
    Overtaken,
}

/// The values of the first key column that some rows have; `None` once that is no help.
#[derive(Clone)]
struct Wanted(Option<BTreeSet<String>>);

impl Wanted {
    fn add(&mut self, key: &Cells) {
        self.0 = self.0.take().zip(key[0].clone()).and_then(|(mut values, value)| {
            (values.insert(value), (values.len() <= MAX_LOOKED_UP).then_some(values)).1
        });
    }

    fn has(&self, key: &Cells) -> bool {
        self.0
            .as_ref()
            .is_none_or(|values| key[0].as_ref().is_some_and(|value| values.contains(value)))
    }
}

pub(crate) struct Pass<'a, T> {
    pub(crate) comparison: &'a Comparison<'a, T>,
    pub(crate) subject: &'a Subject,
    /// Only rows that have changed after this number count.
    pub(crate) since: Option<Seq>,
    pub(crate) repair: bool,
}

/// One reading of both ends.
struct Look {
    spill: RefCell<Spill>,
    wanted: Wanted,
    /// The target had every change through this number when it began.
    applied: Seq,
}

fn disk(cause: std::io::Error) -> Error {
    Error::transient(format!("cannot use the comparison's files in the home folder: {cause}"))
}

impl<T: TargetAdmin> Pass<'_, T> {
    pub(crate) async fn run(&mut self, report: &mut TableReport) -> Result<Outcome> {
        let (comparison, mut wanted) = (self.comparison, Wanted(Some(BTreeSet::new())));
        let start = comparison.checkpoint()?.seq;
        let (after, through) = match self.since {
            Some(since) => {
                let through = comparison.trail()?.1.seq;
                if !self.changes(since, through, |_, key, _| {
                    wanted.add(&key);
                    Ok(())
                })? {
                    return Ok(Outcome::Overtaken);
                }
                (since, through)
            }
            None => {
                let look = self.look(Wanted(None)).await?;
                let mut rows = 0;
                let mut differs = false;
                self.visit(&look, |_, entries| {
                    rows +=
                        entries.iter().filter(|entry| entry.side == Side::Source).count() as u64;
                    differs |= judge(entries, false, 0, true) != Verdict::Equal;
                    Ok(())
                })?;
                report.rows = rows;
                if !differs {
                    return Ok(Outcome::Done(start));
                }
                let Some(through) = self.add_changes(&look, start).await? else {
                    return Ok(Outcome::Overtaken);
                };
                self.conclude(&look, report, |_| true, Some(&mut wanted)).await?;
                (start, through)
            }
        };
        if wanted.0.as_ref().is_some_and(BTreeSet::is_empty) {
            return Ok(Outcome::Done(start));
        }
        let caught_up = comparison.apply_through(through).await?;
        if !caught_up && self.since.is_none() {
            return Ok(Outcome::Done(start));
        }
        let look = self.look(wanted).await?;
        if self.add_changes(&look, after).await?.is_none() {
            return Ok(Outcome::Overtaken);
        }
        let changed = |entries: &[Entry<'_>]| {
            entries.iter().any(|entry| entry.seq().is_some_and(|seq| seq <= through))
        };
        report.behind = 0;
        self.conclude(&look, report, changed, (!caught_up).then_some(&mut Wanted(None))).await?;
        Ok(Outcome::Done(through.min(look.applied)))
    }

    fn keep(&self, look: &Look, side: Side, rows: &Rows, whole: Option<&Rows>) -> Result<()> {
        let columns = &self.subject.definition.table.columns;
        self.subject.digest(rows, |row, key, digests| {
            let texts = whole.map(|whole| {
                columns
                    .iter()
                    .enumerate()
                    .map(|(index, column)| whole.text(column.logical, row, index))
                    .collect::<Cells>()
            });
            let texts = texts.map(|texts| serde_json::json!(texts).to_string()).unwrap_or_default();
            look.push(&key, &Entry::encode(side, digests, texts.as_bytes()))
        })
    }

    async fn look(&self, wanted: Wanted) -> Result<Look> {
        let (Comparison { home, capture, loader, target, .. }, subject) =
            (self.comparison, self.subject);
        let spill = Spill::new(&home.state_directory(self.comparison.process())).map_err(disk)?;
        let [in_source, in_target] = wanted
            .0
            .clone()
            .and_then(|values| subject.subsets(values.into_iter().collect()))
            .map_or([None, None], |both| both.map(Some));
        let look =
            Look { spill: RefCell::new(spill), wanted, applied: self.comparison.checkpoint()?.seq };
        let ((events, mut source_rows), (pieces, mut target_rows)) =
            (mpsc::channel(1), mpsc::channel(1));
        let job = LoadJob {
            table: piste_capture_loop::tracked(&subject.definition),
            last_key: None,
            snapshot: false,
            watermark: Uuid::new_v4(),
            rate_limiter: capture.load_rate.map(|rate| Arc::new(RateLimiter::new(rate))),
            events,
        };
        let from_source = async {
            let mut bar = LoadBar::new("comparing", subject.route.name().to_string(), 0);
            while let Some((_, event)) = source_rows.recv().await {
                match event {
                    LoadEvent::Estimate(rows) => bar.expect_rows(rows),
                    LoadEvent::Rows { rows, .. } => {
                        let rows = subject.as_in_trail(rows);
                        self.keep(
                            &look,
                            Side::Source,
                            &subject.as_in_target(&rows),
                            self.repair.then_some(&rows),
                        )?;
                        bar.add_rows(rows.len() as u64);
                    }
                    LoadEvent::Waiting(Some(reason)) => {
                        tracing::info!("reading {} waits for {reason}", subject.route.name());
                    }
                    LoadEvent::Waiting(None) | LoadEvent::Done(_) => {}
                }
            }
            Ok(())
        };
        let from_target = async {
            while let Some(rows) = target_rows.recv().await {
                self.keep(&look, Side::Target, &subject.without_deleted(rows)?, None)?;
            }
            Ok(())
        };
        let scan = async move { loader.scan(&Scan { job, subset: in_source }).await };
        let read = tokio::try_join!(
            scan,
            from_source,
            target.scan(&subject.shape, in_target.as_ref(), pieces),
            from_target
        );
        read.map_err(|error: Error| error.context(format!("reading {}", subject.route.name())))?;
        Ok(look)
    }

    /// Gives the table's changes in a part of the trail. False if more than rows changed there.
    fn changes(
        &self,
        after: Seq,
        through: Seq,
        mut take: impl FnMut(Side, Cells, &[u64]) -> Result<()>,
    ) -> Result<bool> {
        let ((trail, end), id) = (self.comparison.trail()?, self.subject.definition.table.id);
        let mut reader = trail.read_after(&end, after)?;
        while let Some(entry) = reader.next_through(through, |kind| {
            matches!(kind, piste_trail::RecordKind::Changes | piste_trail::RecordKind::Tables)
        })? {
            if reader.table(id) != Some(&self.subject.definition.table)
                || reader.state().tables.get(&id).is_some_and(|table| table.defined_at > after)
            {
                return Ok(false);
            }
            let Record::Changes(changes) = entry.record else { continue };
            for changes in changes.tables.iter().filter(|changes| changes.table == id) {
                if changes.ops.values().contains(&(Op::Truncate as u8)) {
                    return Ok(false);
                }
                let side = |row| Side::change(changes.seqs.value(row), changes.ops.value(row));
                self.subject
                    .digest(&self.subject.as_in_target(&changes.rows), |row, key, digests| {
                        take(side(row), key, digests)
                    })?;
            }
        }
        Ok(true)
    }

    /// Adds all that either end may have seen, and returns where that ends.
    async fn add_changes(&self, look: &Look, after: Seq) -> Result<Option<Seq>> {
        let through = self.comparison.capture_all().await?;
        Ok(self
            .changes(after, through, |side, key, digests| {
                look.push(&key, &Entry::encode(side, digests, &[]))
            })?
            .then_some(through))
    }

    fn visit(
        &self,
        look: &Look,
        mut visit: impl FnMut(&[u8], &[Entry<'_>]) -> Result<()>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        let mut decoded = |key: &[u8], entries: &[Vec<u8>]| {
            let entries: Vec<_> = entries
                .iter()
                .filter_map(|bytes| Entry::decode(bytes, self.subject.judged.len()))
                .collect();
            outcome = outcome.clone().and_then(|()| visit(key, &entries));
        };
        look.spill.borrow_mut().for_each(&mut decoded).map_err(disk).and(outcome)
    }

    /// Reports the keys that `count`, and has them repaired. Without a place for `doubts`, each gets a verdict.
    async fn conclude(
        &self,
        look: &Look,
        report: &mut TableReport,
        counts: impl Fn(&[Entry<'_>]) -> bool,
        mut doubts: Option<&mut Wanted>,
    ) -> Result<()> {
        let (subject, Comparison { home, options, .. }, table) =
            (self.subject, self.comparison, &self.subject.definition.table);
        let (columns, keyless, process) = (
            &subject.shape.table.columns,
            subject.route.table.is_keyless(),
            self.comparison.process(),
        );
        let empty = || {
            (
                Repair {
                    table: table.id,
                    version: table.version,
                    as_of: look.applied,
                    write: Vec::new(),
                    delete: Vec::new(),
                },
                0,
            )
        };
        let (mut repair, mut bytes) = empty();
        self.visit(look, |packed, entries| {
            if !counts(entries) {
                return Ok(());
            }
            let source = entries.iter().find(|entry| entry.side == Side::Source);
            report.rows += u64::from(self.since.is_some() && source.is_some());
            let key = || serde_json::from_slice::<Cells>(packed).map_err(Error::data);
            let (kind, count, differing) =
                match judge(entries, keyless, look.applied, doubts.is_none()) {
                    Verdict::Equal => return Ok(()),
                    Verdict::InFlight => {
                        report.behind += 1;
                        return doubts
                            .iter_mut()
                            .try_for_each(|doubts| key().map(|key| doubts.add(&key)));
                    }
                    Verdict::Differs(kind, count, differing) => (kind, count, differing),
                };
            *match kind {
                Kind::Missing => &mut report.missing,
                Kind::Extra => &mut report.extra,
                Kind::Different => &mut report.different,
            } += count;
            if report.differences.len() < options.limit {
                let named = subject
                    .key
                    .iter()
                    .zip(key()?)
                    .map(|(&index, value)| (columns[index].name.clone(), value.into()));
                let differing =
                    differing.into_iter().map(|index| columns[index].name.clone()).collect();
                report.differences.push(Difference {
                    kind,
                    key: named.collect(),
                    count,
                    columns: differing,
                });
            }
            // The count of a keyless row that is changing is not known.
            if self.repair && entries.iter().all(|entry| entry.seq() <= Some(look.applied)) {
                let times = if keyless { count as usize } else { 1 };
                if kind == Kind::Extra {
                    let mut row = vec![None; subject.route.current.columns.len()];
                    subject
                        .key
                        .iter()
                        .zip(key()?)
                        .for_each(|(&index, value)| row[subject.judged[index]] = value);
                    repair.delete.extend(std::iter::repeat_n(row, times));
                }
                if let Some(source) = source.filter(|_| kind != Kind::Extra || !keyless) {
                    repair.write.extend(std::iter::repeat_n(
                        serde_json::from_slice(source.row).map_err(Error::data)?,
                        times,
                    ));
                }
                (report.repaired, bytes) = (
                    report.repaired + count,
                    bytes + times * (packed.len() + source.map_or(0, |source| source.row.len())),
                );
                if bytes >= REPAIR_BYTES {
                    let full;
                    (full, (repair, bytes)) = (repair.clone(), empty());
                    piste_ops::control::carry_out(home, process, RequestKind::Repair(full))?;
                }
            }
            Ok(())
        })?;
        if bytes > 0 {
            self.comparison.ask(process, RequestKind::Repair(repair)).await
        } else {
            Ok(())
        }
    }
}

impl Look {
    fn push(&self, key: &Cells, entry: &[u8]) -> Result<()> {
        if self.wanted.has(key) {
            self.spill
                .borrow_mut()
                .push(&serde_json::to_vec(key).map_err(Error::data)?, entry)
                .map_err(disk)
        } else {
            Ok(())
        }
    }
}
