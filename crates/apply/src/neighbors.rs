//! The other pipelines of a home that write or read the databases of one apply. Only files are read.

use std::collections::HashMap;
use std::sync::Arc;

use piste_connector::reload_command;
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, ProcessKind};
use piste_model::{Result, TableDef, TableName};

use crate::transform::route::Route;
use crate::transform::routes::Routes;

/// Another apply, with the capture that it reads.
struct Pipeline {
    apply: ApplyConfig,
    capture: CaptureConfig,
}

/// One apply's view of the others. A process whose settings cannot be read is left out, as it
/// cannot run.
pub struct Neighbors<'a> {
    /// Without the view of any store, in which another capture's id may mean this one's.
    home: Home,
    config: &'a ApplyConfig,
    /// The apply's own capture, if there are `others` to compare it with.
    capture: Option<CaptureConfig>,
    /// The identities of this apply's databases.
    source: Option<String>,
    target: String,
    others: Vec<Pipeline>,
}

/// Another apply's way to a table of this one's target.
pub(crate) struct OtherWriter {
    pub(crate) apply: u32,
    pub(crate) route: Arc<Route>,
}

fn capture_of(home: &Home, apply: &ApplyConfig) -> Result<CaptureConfig> {
    home.capture_config(home.capture_named(&apply.capture_name)?)
}

/// The tables that a capture's trail defines now.
pub fn tables_in_trail(home: &Home, capture: &CaptureConfig) -> Result<Vec<Arc<TableDef>>> {
    let trail = home.trail(capture.id);
    let Some(end) = trail.end()? else { return Ok(Vec::new()) };
    let state = trail.definitions(&end)?;
    Ok(state.tables.values().map(|table| table.definition.table.clone()).collect())
}

impl<'a> Neighbors<'a> {
    pub fn of(view: &Home, config: &'a ApplyConfig) -> Result<Self> {
        let home = view.local();
        let mut others = Vec::new();
        for process in home.processes()? {
            if process.kind == ProcessKind::Apply
                && process.id != config.id
                && let Ok(apply) = home.apply_config(process.id)
                && let Ok(capture) = capture_of(&home, &apply)
            {
                others.push(Pipeline { apply, capture });
            }
        }
        // Each DDL asks for the neighbours, and most applies have none.
        let capture = if others.is_empty() { None } else { capture_of(view, config).ok() };
        let source = capture.as_ref().map(|own| own.connection.database_identity());
        Ok(Self {
            home,
            config,
            capture,
            source,
            target: config.connection.database_identity(),
            others,
        })
    }

    fn with_same_target(&self) -> impl Iterator<Item = &Pipeline> {
        self.others.iter().filter(|other| other.apply.connection.database_identity() == self.target)
    }

    /// The pipelines that write to this apply's source.
    fn upstream(&self) -> impl Iterator<Item = &Pipeline> {
        self.others
            .iter()
            .filter(|other| Some(other.apply.connection.database_identity()) == self.source)
    }

    fn reads_own_target(&self, other: &Pipeline) -> bool {
        other.capture.connection.database_identity() == self.target
    }

    /// Whether some other apply writes to the same database.
    pub fn shares_target(&self) -> bool {
        self.with_same_target().next().is_some()
    }

    /// The apply that takes changes of this target table back to the source, if one does.
    pub(crate) fn reverse_apply(&self, table: &TableName) -> Option<u32> {
        let takes_table = |other: &&Pipeline| {
            self.reads_own_target(other)
                && other.capture.dml.has(table)
                && other.apply.mapping.excluded_by(table).is_none()
        };
        self.upstream().find(takes_table).map(|other| other.apply.id)
    }

    /// By the name in the target's catalogue: the other applies that write each table.
    fn other_writers(
        &self,
        tables_of: impl Fn(&CaptureConfig) -> Result<Vec<Arc<TableDef>>>,
    ) -> Result<HashMap<TableName, Vec<OtherWriter>>> {
        let mut writers: HashMap<_, Vec<_>> = HashMap::new();
        for other in self.with_same_target() {
            let routes = Routes::new(&other.apply);
            for route in routes.all(&tables_of(&other.capture)?) {
                let name = routes.catalog_name(&route.table.name);
                writers.entry(name).or_default().push(OtherWriter { apply: other.apply.id, route });
            }
        }
        Ok(writers)
    }

    /// As [`Self::other_writers`], for the captures that have run.
    pub(crate) fn writers_with_trail(&self) -> Result<HashMap<TableName, Vec<OtherWriter>>> {
        self.other_writers(|capture| tables_in_trail(&self.home, capture))
    }

    /// Says which of this apply's `tables` another one writes too, with no key column to tell their
    /// rows apart. `tables_of` gives the tables of another's capture.
    pub fn shared_table_warning(
        &self,
        tables: &[Arc<TableDef>],
        tables_of: impl Fn(&CaptureConfig) -> Result<Vec<Arc<TableDef>>>,
    ) -> Result<Option<String>> {
        let writers = self.other_writers(tables_of)?;
        if writers.is_empty() {
            return Ok(None);
        }
        let routes = Routes::new(self.config);
        let mut overlaps = Vec::new();
        for route in routes.all(tables) {
            let name = routes.catalog_name(&route.table.name);
            let mut others = writers.get(&name).into_iter().flatten();
            if let Some(other) = others.find(|other| !may_share_table(&route, &other.route)) {
                if route.mode != other.route.mode && route.has_other_constants_than(&other.route) {
                    return Ok(Some(format!(
                        "apply {} writes {name} too, with writemode={} and not {}. Give both one \
                         mode before you start either",
                        other.apply, other.route.mode, route.mode
                    )));
                }
                overlaps.push((name, other.apply));
            }
        }
        let Some((name, other)) = overlaps.first() else { return Ok(None) };
        let more = match overlaps.len() {
            1 => String::new(),
            count => format!(" and {} more tables", count - 1),
        };
        Ok(Some(format!(
            "apply {other} writes {name}{more} too, and no key column tells their rows apart, so \
             they overwrite each other. Give this apply other tables with a rule such as \
             (%.%:other.%), or give each a constant of its own in the key with \
             (%.%.NULL:%.%.source_id,type=int,value={},key=1), one writemode, and no \
             applymode=staging. If their keys never meet, name the \
             tables in mergetables",
            self.config.id
        )))
    }

    /// Says so if the changes that another apply writes to this one's source do not get here,
    /// though they would not go round in a loop.
    pub fn broken_chain(&self) -> Option<String> {
        let capture = self.capture.as_ref()?;
        for other in self.upstream().filter(|other| !self.reads_own_target(other)) {
            let id = other.apply.id;
            let (process, setting) = if capture.skip_applies.has(id) {
                (Process::capture(capture.id).selector(), "skipapply=none")
            } else if self.config.skip_applies.has(id) {
                (Process::apply(self.config.id).selector(), "skiploopback=none")
            } else {
                continue;
            };
            return Some(format!(
                "the changes that apply {id} writes to this apply's source are not passed on. \
                 To pass them on, run piste alter {process} {setting}, then piste stop {process}, \
                 piste run {process} and {}",
                reload_command(capture.id, None)
            ));
        }
        None
    }
}

/// Whether the rows of two routes into one table stay apart, or the operator has said that others
/// write it.
fn may_share_table(one: &Route, other: &Route) -> bool {
    one.upserts || other.upserts || one.has_other_shard_than(other)
}
