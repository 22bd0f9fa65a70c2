//! Sorts the words of `piste init` into the settings of a capture and of an apply.

use piste_databases::{Role, SnapshotIsolation};
use piste_home::{
    Home, ProcessKind, SNOWFLAKE, Settings, Subject, is_database_url, standard_name,
    unknown_parameter,
};
use piste_model::{Error, Result};

use super::neighbors::Pipeline;
use crate::database::take_snapshot_isolation;
use crate::parameters::{Parameters, TableMasks, current_folder, set_with_environment};

type Pairs = Vec<(String, String)>;

/// The parameters that `init` reads itself.
const OWN_NAMES: [&str; 7] =
    ["source", "target", "tables", "exclude", "script", "preview", "snapshotisolation"];
/// Those of a connection that hold for both ends, unless one is Snowflake's or has its own.
const SHARED_BY_HOSTS: [&str; 4] = ["tls", "tlsca", "connecttimeout", "iotimeout"];
const SECRETS: [&str; 2] = ["password", "token"];

/// What is to be done with the plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Preview,
    /// Store the processes, and print the SQL for a DBA.
    Script,
    Execute,
}

pub(super) struct InitRequest {
    pub(super) action: Action,
    pub(super) snapshots: SnapshotIsolation,
    pub(super) tables: Option<TableMasks>,
    pub(super) capture: Settings,
    /// The id of a stored capture that has these settings, and is to be used.
    pub(super) stored_capture: Option<u32>,
    pub(super) apply: Settings,
    pub(super) stored_apply: Option<u32>,
    /// A stored pipeline leads from this one's target to its source.
    pub(super) is_way_back: bool,
    pub(super) notices: Vec<String>,
}

/// One end of the pipeline, while its parameters are being gathered.
struct End {
    role: Role,
    /// What its URL alone gives.
    of_url: Settings,
    pairs: Pairs,
}

impl End {
    fn new(home: &Home, role: Role, url: String) -> Result<Self> {
        if !is_database_url(&url) {
            return Err(Error::usage(format!(
                "{role} must be a URL such as sqlserver://USER@HOST/DATABASE, postgres://USER@HOST/DATABASE \
                 or, for a target, snowflake://USER@ACCOUNT/DATABASE"
            )));
        }
        let pairs = vec![(role.to_string(), url)];
        let mut of_url = new_settings(home, role);
        of_url.set_url(&pairs).map_err(|error| error.context(role))?;
        Ok(Self { role, of_url, pairs })
    }

    fn has(&self, name: &str) -> bool {
        let is_secret = SECRETS.contains(&name);
        let in_pairs =
            |other: &str| other == name || (is_secret && Settings::is_login_secret(other));
        self.of_url.is_given(name)
            || (is_secret && self.of_url.has_secret())
            || self.pairs.iter().any(|(other, _)| in_pairs(other))
    }

    fn settings(&self, home: &Home) -> Result<Settings> {
        let mut settings = new_settings(home, self.role);
        set_with_environment(&mut settings, &self.pairs)
            .map_err(|error| error.context(self.role))?;
        Ok(settings)
    }
}

fn new_settings(home: &Home, role: Role) -> Settings {
    let kind = if role == Role::Source { ProcessKind::Capture } else { ProcessKind::Apply };
    home.new_settings(Subject::Process(kind))
}

impl InitRequest {
    pub(super) fn parse(home: &Home, mut parameters: Parameters) -> Result<Self> {
        let action = match (parameters.take_switch("preview")?, parameters.take_switch("script")?) {
            (true, true) => return Err(Error::usage("give preview or script, not both")),
            (true, false) => Action::Preview,
            (false, true) => Action::Script,
            (false, false) => Action::Execute,
        };
        let snapshots = take_snapshot_isolation(&mut parameters)?;
        let tables = match parameters.take_masks("tables")? {
            None => parameters.take_tables()?,
            tables => tables,
        };
        let excluded = parameters.take_masks("exclude")?;
        let mut source = End::new(home, Role::Source, take_url(&mut parameters, "source")?)?;
        let mut target = End::new(home, Role::Target, take_url(&mut parameters, "target")?)?;
        for name in ["dmlexclude", "ddlexclude"] {
            source
                .pairs
                .extend(excluded.as_ref().map(|masks| (name.to_owned(), masks.text.clone())));
        }
        share_out(parameters.pairs(), &mut source, &mut target)?;

        let mut request = Self {
            action,
            snapshots,
            tables,
            capture: source.settings(home)?,
            stored_capture: None,
            apply: target.settings(home)?,
            stored_apply: None,
            is_way_back: false,
            notices: Vec::new(),
        };
        request.look_upstream(home)?;
        request.set_masks()?;
        super::naming::place_in_home(home, &mut request)?;
        Ok(request)
    }

    /// Chooses the defaults for a source that a stored pipeline writes to.
    fn look_upstream(&mut self, home: &Home) -> Result<()> {
        let (source, target) = (self.capture.database_identity()?, self.apply.database_identity()?);
        let mut upstream = Pipeline::all(home)?;
        upstream.retain(|other| other.writes(&source) && !other.reads(&source));
        if let Some(forward) = upstream.iter().find(|other| other.reads(&target)) {
            let id = forward.apply.id;
            self.is_way_back = true;
            if !self.capture.is_given("loadinclude") {
                set_default(&mut self.capture, "startlsn", "now")?;
            }
            set_default(&mut self.apply, "skiploopback", &id.to_string())?;
            self.notices.push(format!(
                "This is the way back for apply {id}, so by default it loads nothing and follows no \
                 DDL. piste resolves no conflicts"
            ));
        } else if let Some(earlier) = upstream.first() {
            self.notices.push(format!(
                "apply {} writes to this source. With skipapply=none, which a new capture gets, \
                 its changes are passed on",
                earlier.apply.id
            ));
            set_default(&mut self.capture, "skipapply", "none")?;
        }
        Ok(())
    }

    /// Has the capture load the tables, and follow their rows and their DDL.
    fn set_masks(&mut self) -> Result<()> {
        let given = self.capture.get("dmlinclude").map(str::to_owned);
        let masks = match (&self.tables, given) {
            (Some(_), Some(_)) => return Err(Error::usage("give tables or dmlinclude, not both")),
            (Some(tables), None) => tables.text.clone(),
            (None, Some(given)) => given,
            (None, None) => return Ok(()),
        };
        self.set_default_masks(&masks)
    }

    pub(super) fn set_default_masks(&mut self, masks: &str) -> Result<()> {
        set_default(&mut self.capture, "dmlinclude", masks)?;
        if !self.is_way_back {
            set_default(&mut self.capture, "ddlinclude", masks)?;
        }
        if !self.capture.is_given("startlsn") {
            set_default(&mut self.capture, "loadinclude", masks)?;
        }
        Ok(())
    }
}

/// Sets a parameter, unless it is given.
pub(super) fn set_default(settings: &mut Settings, name: &str, value: &str) -> Result<()> {
    if settings.is_given(name) {
        return Ok(());
    }
    settings.update(&[(name.to_owned(), value.to_owned())], &current_folder()?)
}

fn take_url(parameters: &mut Parameters, name: &str) -> Result<String> {
    parameters.take(name).ok_or_else(|| {
        Error::usage(format!("{name} is missing")).advice(
            "For example: piste init source=postgres://rep@db1/shop target=postgres://rep@db2/copy",
        )
    })
}

/// Gives each parameter to the end, or the ends, that it is for.
fn share_out(pairs: &[(String, String)], source: &mut End, target: &mut End) -> Result<()> {
    let mut for_either = Vec::new();
    for (index, (typed, value)) in pairs.iter().enumerate() {
        let (prefix, name) = typed.split_once('.').unwrap_or(("", typed));
        let name = standard_name(name);
        if ["id", "process", "capturename"].contains(&name.as_str()) {
            return Err(Error::usage(format!("init chooses {name} itself")));
        }
        let takers = (source.of_url.takes(&name), target.of_url.takes(&name));
        let pair = (name, value.clone());
        match (prefix, takers) {
            ("source" | "capture", _) | ("", (true, false)) => source.pairs.push(pair),
            ("target" | "apply", _) | ("", (false, true)) => target.pairs.push(pair),
            ("", (true, true)) => for_either.push(pair),
            _ => {
                let known = source.of_url.parameter_names().chain(target.of_url.parameter_names());
                target.of_url.refuse_if_declared(&pair.0)?;
                return Err(unknown_parameter(pairs, index, known.chain(OWN_NAMES)));
            }
        }
    }
    for pair in for_either {
        for end in ends_for(&pair.0, source, target)? {
            end.pairs.push(pair.clone());
        }
    }
    Ok(())
}

/// The ends that are meant by a parameter which both take.
fn ends_for<'a>(name: &str, source: &'a mut End, target: &'a mut End) -> Result<Vec<&'a mut End>> {
    // A rule for the target can be changed later, whereas the trail keeps what a capture's did.
    if name == "map" {
        return Ok(vec![target]);
    }
    let is_of_connection = name == "dbtype" || source.of_url.database_type()?.has_parameter(name);
    let mut ends = vec![source, target];
    ends.retain(|end| !end.has(name));
    if name == "tls" {
        // It is given for a server of one's own, and must not weaken the way to Snowflake.
        ends.retain(|end| end.of_url.get("dbtype") != Some(SNOWFLAKE));
    }
    let may_be_for_both = !is_of_connection || SHARED_BY_HOSTS.contains(&name);
    if ends.is_empty() || (ends.len() > 1 && !may_be_for_both) {
        return Err(Error::usage(format!(
            "say which database {name} is for: source.{name} or target.{name}"
        )));
    }
    Ok(ends)
}
