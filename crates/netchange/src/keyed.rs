//! Nets a table that has a key. A changed key is a delete of the old and an insert of the new.

use std::sync::Arc;

use hashbrown::HashMap;
use piste_model::{CellState, Error, Op, Result, Rows, TableChanges, TableDef};

use crate::keys::KeyNumbers;
use crate::sightings::Sightings;
use crate::window::{Inherited, Survivor, Window};
use crate::{NetOp, NetRows, RowRef, Trust, writes};

/// Changes that may wait to be gathered: few enough to be in the processor's cache still.
const WINDOW_BYTES: usize = if cfg!(test) { 200 } else { 1 << 20 };

pub(crate) struct Keyed {
    table: Arc<TableDef>,
    numbers: KeyNumbers,
    sightings: Sightings,
    window: Window,
    /// By key number: the survivor that needs cells from the key's next earlier row.
    heirs: HashMap<usize, usize>,
    /// Latest first, each with its rows' key numbers. Their operations only say whether they remove.
    chunks: Vec<(NetRows, Vec<usize>)>,
}

impl Keyed {
    pub(crate) fn new(table: &Arc<TableDef>) -> Result<Self> {
        Ok(Self {
            table: table.clone(),
            numbers: KeyNumbers::new(table)?,
            sightings: Sightings::default(),
            window: Window::default(),
            heirs: HashMap::new(),
            chunks: Vec::new(),
        })
    }

    /// Keys that the source left out would pass for one another.
    fn refuse_absent_keys(&self, rows: &Rows) -> Result<()> {
        let absent = |&(column, state): &(usize, CellState<'_>)| {
            self.table.key.contains(&column) && !matches!(state, CellState::Raw(_))
        };
        match (0..rows.len()).find_map(|row| rows.cell_states_of(row).find(absent)) {
            Some((column, _)) => Err(Error::data(format!(
                "the source did not give key column {}",
                self.table.columns[column].name
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn prepend(&mut self, changes: TableChanges) -> Result<()> {
        let (marked, source) = (changes.rows.has_cell_states(), self.window.next_source());
        if marked {
            self.refuse_absent_keys(&changes.rows)?;
        }
        let numbers = self.numbers.number(&changes.rows)?;
        let latest = self.latest_rows(&numbers, changes.ops.values());
        self.window.survivors.extend(latest.iter().map(|&row| Survivor {
            row: RowRef { source, row: row as u32 },
            number: numbers[row],
            exists: writes(&changes, row),
        }));
        if marked || !self.heirs.is_empty() {
            self.trace_unchanged_cells(&changes, &numbers, &latest);
        }
        self.window.add(changes);
        if self.heirs.is_empty() && self.window.bytes >= WINDOW_BYTES {
            self.gather()?;
        }
        Ok(())
    }

    /// The rows that are the last of their keys, latest first.
    fn latest_rows(&mut self, numbers: &[usize], ops: &[u8]) -> Vec<usize> {
        self.sightings.make_room(self.numbers.limit());
        self.sightings.fetch(numbers);
        let (mut latest, mut count) = (vec![0; numbers.len()], 0);
        // Nothing here branches on a row, since no processor could predict it.
        for (row, (&number, &op)) in numbers.iter().zip(ops).enumerate().rev() {
            let moves = row > 0 && ops[row - 1] == Op::Before as u8;
            latest[count] = row;
            count += usize::from(self.sightings.note(number, (op != Op::Insert as u8) & !moves));
        }
        latest.truncate(count);
        latest
    }

    /// Follows each survivor that lacks cells back through the rows of its key, and its earlier keys.
    fn trace_unchanged_cells(
        &mut self,
        changes: &TableChanges,
        numbers: &[usize],
        latest: &[usize],
    ) {
        let (source, mut latest) = (self.window.next_source(), latest.iter().peekable());
        // The heir of the update after this row, which goes on under the key that this row shows.
        let mut moved = None;
        for (row, &number) in numbers.iter().enumerate().rev() {
            let heir =
                latest.next_if_eq(&&row).map(|_| number).or_else(|| self.heirs.remove(&number));
            self.heirs.extend(moved.take().map(|heir| (number, heir)));
            let moves = row > 0 && changes.is(row - 1, Op::Before);
            let [here, shows_key] =
                [row, row - usize::from(moves)].map(|row| RowRef { source, row: row as u32 });
            match heir.filter(|&heir| {
                writes(changes, row) && self.bequeath(heir, &changes.rows, here, shows_key)
            }) {
                Some(heir) if !moves => _ = self.heirs.insert(number, heir),
                heir => moved = heir,
            }
        }
    }

    /// Gives a survivor those of its unchanged cells that a row has. True if it still lacks some.
    fn bequeath(&mut self, heir: usize, rows: &Rows, here: RowRef, shows_key: RowRef) -> bool {
        let cell_states = rows.cell_states_of(here.row as usize);
        let unchanged = cell_states
            .filter(|(_, state)| *state == CellState::Unchanged)
            .map(|(column, _)| column);
        let Some(inherited) = self.window.inherited.get_mut(&heir) else {
            let cells: Vec<_> = unchanged.map(|column| (column, None)).collect();
            let lacks = !cells.is_empty();
            self.window
                .inherited
                .extend(lacks.then_some((heir, Inherited { cells, donor: shows_key })));
            return lacks;
        };
        for (column, origin) in inherited.cells.iter_mut().filter(|(_, origin)| origin.is_none()) {
            *origin = unchanged.clone().all(|other| other != *column).then_some(here);
        }
        inherited.donor = shows_key;
        inherited.needs_donor()
    }

    fn gather(&mut self) -> Result<()> {
        self.chunks.extend(std::mem::take(&mut self.window).gather(&self.table)?);
        Ok(())
    }

    pub(crate) fn finish(mut self, trust: Trust) -> Result<Vec<NetRows>> {
        self.gather()?;
        let net_op = |(op, &number): (&NetOp, &usize)| {
            match (self.sightings.existed(number), !op.removes(), trust) {
                (false, false, Trust::Exact) => None,
                // A load may have copied the row between its insert and its delete.
                (false, false, _) | (_, false, Trust::Replay) => Some(NetOp::Purge),
                (_, true, Trust::Replay) => Some(NetOp::Upsert),
                (false, true, _) => Some(NetOp::Insert),
                (true, true, _) => Some(NetOp::Update),
                (true, false, _) => Some(NetOp::Delete),
            }
        };
        let mut chunks = Vec::new();
        for (chunk, numbers) in self.chunks.into_iter().rev() {
            let ops: Vec<_> = chunk.ops.iter().zip(&numbers).map(net_op).collect();
            let chunk = chunk.filter(&ops.iter().map(Option::is_some).collect::<Vec<_>>())?;
            let ops: Vec<_> = ops.into_iter().flatten().collect();
            chunks.extend((!ops.is_empty()).then_some(NetRows { ops, ..chunk }));
        }
        Ok(chunks)
    }
}
