//! Reads a batch's changes, and nets on the way those that the target need not see first.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{TableDef, TableId};
use piste_netchange::Batcher;
use piste_ops::Activity;

use crate::Route;
use crate::batch::{Gathered, Piece};
use crate::setback::Setback;
use crate::steps::{self, Step};

#[derive(Default)]
pub(crate) struct Unpacked {
    pub(crate) netted: Vec<Step>,
    /// The other tables' changes as the trail has them, in order.
    pub(crate) whole: Vec<(Arc<Route>, Vec<Piece>)>,
    pub(crate) activity: Activity,
}

enum Sink {
    Net(Batcher),
    Keep(Vec<Piece>),
}

/// Tables that have no route are dropped. Only if `nets` is any table netted.
pub(crate) fn unpack(
    changes: Gathered,
    routes: Vec<(Arc<TableDef>, Arc<Route>)>,
    nets: bool,
) -> Result<Unpacked, Setback> {
    let (mut sinks, mut unpacked) = (BTreeMap::<TableId, _>::new(), Unpacked::default());
    for (source, route) in routes {
        let sink = match nets && !route.consults_target() {
            true => Sink::Net(
                Batcher::new(route.table.clone())
                    .map_err(|error| Setback::in_table(&route, error))?,
            ),
            false => Sink::Keep(Vec::new()),
        };
        sinks.insert(source.id, (source, route, sink));
    }
    for pieces in changes.latest_first() {
        for mut piece in pieces? {
            let Some((source, route, sink)) = sinks.get_mut(&piece.changes.table) else { continue };
            unpacked.activity.add_changes(source, &piece.changes);
            match sink {
                Sink::Keep(pieces) => pieces.push(piece),
                Sink::Net(batcher) => {
                    piece.changes = route.projection.changes(&piece.changes);
                    route.keep_stored(&mut piece.changes.rows);
                    steps::prepend(batcher, route, piece)
                        .map_err(|error| Setback::in_table(route, error))?;
                }
            }
        }
    }
    for (_, route, sink) in sinks.into_values() {
        match sink {
            Sink::Keep(pieces) => unpacked.whole.push((route, pieces.into_iter().rev().collect())),
            Sink::Net(batcher) => unpacked.netted.extend(
                steps::finish(batcher, &route).map_err(|error| Setback::in_table(&route, error))?,
            ),
        }
    }
    Ok(unpacked)
}
