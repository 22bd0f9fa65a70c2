//! Joins the general parameters with those of each type of database, and says who takes which.

use crate::database_type::{DatabaseType, DatabaseTypes};
use crate::parameter::Parameter;
use crate::parameters;
use crate::process::ProcessKind::{self, Apply, Capture, Merge};

/// What a set of parameters describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// A database, as in `piste prepare database=source`.
    Source,
    /// A database, as in `piste prepare database=target`.
    Target,
    Process(ProcessKind),
    Channel,
}

impl Subject {
    /// Whether its database may be of this type.
    fn allows(self, database_type: &DatabaseType) -> bool {
        match self {
            Self::Source | Self::Process(Capture) => database_type.source.is_some(),
            Self::Target | Self::Process(Apply) => true,
            Self::Process(Merge) => database_type.has_merge_controller,
            Self::Channel => false,
        }
    }
}

/// Who takes a group of parameters. The names in it are values of `dbtype`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Audience {
    /// Whatever connects to this type of database.
    Database(&'static str),
    Process(ProcessKind),
    /// One kind of process, with one type of database.
    ProcessWith(ProcessKind, &'static str),
    CaptureOrApply,
    AnyProcess,
    Channel,
}

/// Every parameter there is, as one subject sees them.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Catalog {
    pub(crate) subject: Subject,
    pub(crate) database_types: DatabaseTypes,
    /// In the order in which settings are shown and stored.
    groups: Vec<(Audience, &'static [Parameter])>,
}

impl Catalog {
    pub(crate) fn new(subject: Subject, database_types: DatabaseTypes) -> Self {
        let mut groups = vec![
            (Audience::Process(Capture), parameters::CAPTURE_IDENTITY),
            (Audience::Process(Apply), parameters::APPLY_IDENTITY),
        ];
        for database in database_types {
            groups.push((Audience::Database(database.name), parameters::ANY_DATABASE));
            groups.push((Audience::Database(database.name), database.connection_parameters));
        }
        groups.push((Audience::Process(Capture), parameters::CAPTURE));
        for database in database_types {
            if let Some(source) = &database.source {
                let audience = Audience::ProcessWith(Capture, database.name);
                groups.push((audience, source.capture_parameters));
            }
        }
        groups.push((Audience::CaptureOrApply, parameters::CAPTURE_OR_APPLY));
        groups.push((Audience::Process(Apply), parameters::APPLY_SELECTION));
        for database in database_types {
            groups.push((Audience::ProcessWith(Apply, database.name), database.apply_parameters));
        }
        groups.push((Audience::Process(Apply), parameters::APPLY_WRITING));
        groups.push((Audience::CaptureOrApply, parameters::TRAIL_STORE));
        groups.push((Audience::AnyProcess, parameters::ANY_PROCESS));
        groups.push((Audience::Channel, parameters::CHANNEL));
        Self { subject, database_types, groups }
    }

    /// The types that the subject's database may have: the one that `dbtype` names, or while that
    /// is not set, all that the subject allows.
    pub(crate) fn possible_types(
        &self,
        dbtype: Option<&str>,
    ) -> impl Iterator<Item = &'static DatabaseType> {
        self.database_types.iter().copied().filter(move |database| {
            self.subject.allows(database) && dbtype.is_none_or(|name| name == database.name)
        })
    }

    /// The parameters of all subjects. A name comes once for each group that has it.
    pub(crate) fn all_parameters(&self) -> impl Iterator<Item = &'static Parameter> {
        self.groups.iter().flat_map(|&(_, parameters)| parameters)
    }

    /// The parameters that the subject takes. While `dbtype` is not set, a name may come once for
    /// each possible type, and the first counts.
    pub(crate) fn parameters(
        &self,
        dbtype: Option<&str>,
    ) -> impl Iterator<Item = &'static Parameter> {
        let groups = self.groups.iter().filter(move |(audience, _)| self.is_in(*audience, dbtype));
        groups.flat_map(|&(_, parameters)| parameters)
    }

    /// The subject's parameter of this name, if it takes one.
    pub(crate) fn find(&self, name: &str, dbtype: Option<&str>) -> Option<&'static Parameter> {
        self.parameters(dbtype).find(|parameter| parameter.name == name)
    }

    fn is_in(&self, audience: Audience, dbtype: Option<&str>) -> bool {
        let may_be = |name| self.possible_types(dbtype).any(|database| database.name == name);
        match audience {
            Audience::Database(name) => may_be(name),
            Audience::Process(kind) => self.subject == Subject::Process(kind),
            Audience::ProcessWith(kind, name) => {
                self.subject == Subject::Process(kind) && may_be(name)
            }
            Audience::CaptureOrApply => matches!(self.subject, Subject::Process(Capture | Apply)),
            Audience::AnyProcess => matches!(self.subject, Subject::Process(_)),
            Audience::Channel => self.subject == Subject::Channel,
        }
    }

    /// Says who takes a parameter of this name, for a message. `None` if nobody does.
    pub(crate) fn describe_audience(&self, name: &str) -> Option<String> {
        let mut audiences = Vec::new();
        let mut dbtypes = Vec::new();
        for &(audience, parameters) in &self.groups {
            if parameters.iter().any(|parameter| parameter.name == name) {
                audiences.push(audience);
                if let Audience::Database(dbtype) | Audience::ProcessWith(_, dbtype) = audience {
                    dbtypes.push(dbtype);
                }
            }
        }
        let dbtypes = dbtypes.join(" and ");
        Some(match audiences.first()? {
            Audience::Database(_) => format!("dbtype={dbtypes}"),
            Audience::Process(kind) => format!("process={kind}"),
            Audience::ProcessWith(kind, _) => format!("process={kind} with dbtype={dbtypes}"),
            Audience::CaptureOrApply => "process=capture and apply".to_owned(),
            Audience::AnyProcess => "processes".to_owned(),
            Audience::Channel => "channels".to_owned(),
        })
    }
}
