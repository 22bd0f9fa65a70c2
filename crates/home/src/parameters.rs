//! Every parameter: who takes it, what it may be, and its default.

use std::path::Path;

use piste_model::{Error, Position};
use piste_rules::{ApplyIds, Filter, LoadMasks, Masks, OptionMasks, Rule, table_names};

use crate::connection::host_list;
use crate::{ProcessKind, Secret};

/// What a set of parameters describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Source,
    Target,
    Process(ProcessKind),
    Channel,
}

impl Subject {
    pub(crate) fn dbtypes(self) -> &'static [&'static str] {
        match self {
            Self::Source | Self::Process(ProcessKind::Capture) => HOSTED,
            Self::Target | Self::Process(ProcessKind::Apply) => ALL_DATABASES,
            Self::Process(ProcessKind::Merge) => &[SNOWFLAKE],
            Self::Channel => &[],
        }
    }
}

pub const MSSQL: &str = "mssql";
pub const POSTGRES: &str = "postgres";
pub const SNOWFLAKE: &str = "snowflake";
const HOSTED: &[&str] = &[MSSQL, POSTGRES];
const ALL_DATABASES: &[&str] = &[MSSQL, POSTGRES, SNOWFLAKE];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Databases(&'static [&'static str]),
    Process(ProcessKind),
    AnyProcess,
    CaptureOrApply,
    Channel,
    /// A process's, for one type of database.
    Of(ProcessKind, &'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Text,
    /// Safe in a file name and in any database's identifiers.
    Name,
    Host,
    Secret,
    Path,
    Integer(i64, i64),
    Seconds,
    Choice(&'static [&'static str]),
    Masks,
    LoadMasks,
    OptionMasks(&'static [&'static str]),
    TableNames,
    ApplyIds,
    Ids,
    /// A position, or `now`.
    Start,
    /// These two are repeated, once for each id.
    Rules,
    Filters,
}

pub(crate) struct Parameter {
    pub(crate) name: &'static str,
    pub(crate) scope: Scope,
    pub(crate) kind: Kind,
    pub(crate) default: Option<&'static str>,
}

const fn parameter(
    name: &'static str,
    scope: Scope,
    kind: Kind,
    default: &'static str,
) -> Parameter {
    Parameter { name, scope, kind, default: if default.is_empty() { None } else { Some(default) } }
}

const CAPTURE: Scope = Scope::Process(ProcessKind::Capture);
const APPLY: Scope = Scope::Process(ProcessKind::Apply);
const CHANNEL: Scope = Scope::Channel;
const SWITCH: Kind = Kind::Integer(0, 1);
const EVERY: Scope = Scope::AnyProcess;
const ANY: Scope = Scope::Databases(ALL_DATABASES);
const HOST: Scope = Scope::Databases(HOSTED);
const CLOUD: Scope = Scope::Databases(&[SNOWFLAKE]);
const GIB: i64 = 1 << 30;
const MAX_SECONDS: f64 = 7.0 * 86_400.0;
const ON_ERROR: Kind = Kind::Choice(&["ignore", "log", "suspend", "stop"]);
pub(crate) const ON_CREATE: &[&str] = &["skip", "recreate"];
pub(crate) const ON_DROP: &[&str] = &["skip", "keep"];

#[rustfmt::skip]
pub(crate) const PARAMETERS: &[Parameter] = &[
    parameter("name", CAPTURE, Kind::Name, ""),
    parameter("capturename", APPLY, Kind::Name, ""),
    parameter("dbtype", ANY, Kind::Choice(ALL_DATABASES), ""),
    parameter("server", HOST, Kind::Host, ""),
    parameter("port", HOST, Kind::Integer(1, 65_535), "1433"),
    parameter("account", CLOUD, Kind::Text, ""),
    parameter("region", CLOUD, Kind::Text, ""),
    parameter("url", CLOUD, Kind::Text, ""),
    parameter("warehouse", CLOUD, Kind::Text, ""),
    parameter("role", CLOUD, Kind::Text, ""),
    parameter("dbname", ANY, Kind::Text, ""),
    parameter("user", ANY, Kind::Text, ""),
    parameter("password", ANY, Kind::Secret, ""),
    parameter("authtype", CLOUD, Kind::Integer(0, 2), "0"),
    parameter("privatekey", CLOUD, Kind::Secret, ""),
    parameter("privatekeyfile", CLOUD, Kind::Path, ""),
    parameter("clientid", CLOUD, Kind::Text, "Go/1.17.0"),
    parameter("tls", ANY, Kind::Choice(&["verify", "trust", "off"]), "verify"),
    parameter("tlsca", ANY, Kind::Path, ""),
    parameter("iotimeout", HOST, Kind::Integer(1, 86_400), "600"),
    parameter("dmlinclude", CAPTURE, Kind::Masks, ""),
    parameter("dmlexclude", CAPTURE, Kind::Masks, ""),
    parameter("ddlinclude", CAPTURE, Kind::Masks, ""),
    parameter("ddlexclude", CAPTURE, Kind::Masks, ""),
    parameter("loadinclude", CAPTURE, Kind::LoadMasks, ""),
    parameter("loadexclude", CAPTURE, Kind::Masks, ""),
    parameter("loadparallel", CAPTURE, Kind::Integer(1, 64), "4"),
    parameter("loadrate", CAPTURE, Kind::Integer(0, GIB), "0"),
    parameter("autoreloadrows", CAPTURE, Kind::Integer(0, i64::MAX), "10000000"),
    parameter("startlsn", CAPTURE, Kind::Start, ""),
    parameter("skipapply", CAPTURE, Kind::ApplyIds, "all"),
    parameter("poolingdelay", CAPTURE, Kind::Seconds, "0.5"),
    parameter("segmentbytes", CAPTURE, Kind::Integer(1024, GIB), "16777216"),
    parameter("minfreebytes", CAPTURE, Kind::Integer(0, i64::MAX), "268435456"),
    parameter("acceptreplsize", Scope::Of(ProcessKind::Capture, MSSQL), SWITCH, "0"),
    parameter("map", Scope::CaptureOrApply, Kind::Rules, ""),
    parameter("filter", APPLY, Kind::Filters, ""),
    parameter("skiploopback", APPLY, Kind::ApplyIds, "none"),
    parameter("identifiers", Scope::Of(ProcessKind::Apply, SNOWFLAKE), Kind::Choice(&["fold", "preserve"]), "fold"),
    parameter("applymode", Scope::Of(ProcessKind::Apply, SNOWFLAKE), Kind::Choice(&["direct", "staging"]), "direct"),
    parameter("batchmode", APPLY, Kind::Integer(0, 2), "2"),
    parameter("bulkthreshold", APPLY, Kind::Integer(0, GIB), "10"),
    parameter("chunkrows", APPLY, Kind::Integer(1, 200_000), "5000"),
    parameter("chunkbytes", APPLY, Kind::Integer(1, GIB), "128000"),
    parameter("readbytes", APPLY, Kind::Integer(1, 16 * GIB), "5242880"),
    parameter("maxtxbytes", APPLY, Kind::Integer(0, 16 * GIB), "125829120"),
    parameter("flushinterval", APPLY, Kind::Seconds, "0"),
    parameter("flushbytes", APPLY, Kind::Integer(0, 16 * GIB), "67108864"),
    parameter("mergetables", APPLY, Kind::TableNames, ""),
    parameter("oninsertconflict", APPLY, Kind::Choice(&["upsert", "duplicate", "ignore", "log", "suspend", "stop"]), "upsert"),
    parameter("onupdatemissing", APPLY, Kind::Choice(&["upsert", "ignore", "log", "suspend", "stop"]), "upsert"),
    parameter("ondeletemissing", APPLY, ON_ERROR, "log"),
    parameter("onbadvalue", APPLY, ON_ERROR, "suspend"),
    parameter("ontableerror", APPLY, ON_ERROR, "suspend"),
    parameter("ddlprocessing", APPLY, Kind::Choice(&["native", "dictionary", "map"]), "dictionary"),
    parameter("ddlcreate", APPLY, Kind::OptionMasks(ON_CREATE), ""),
    parameter("ddldrop", APPLY, Kind::OptionMasks(ON_DROP), ""),
    parameter("cleanuptrail", APPLY, Kind::Integer(-1, 999), "0"),
    parameter("pollingdelay", APPLY, Kind::Seconds, "0"),
    parameter("debuglevel", EVERY, Kind::Integer(0, 15), "0"),
    parameter("logformat", EVERY, Kind::Choice(&["text", "json"]), "text"),
    parameter("logbytes", EVERY, Kind::Integer(1024, GIB), "10485760"),
    parameter("autostart", EVERY, SWITCH, "0"),
    parameter("restartattempts", EVERY, Kind::Integer(0, 1_000_000), "5"),
    parameter("notification", EVERY, Kind::Ids, ""),
    parameter("type", CHANNEL, Kind::Choice(&["email", "webhook"]), "email"),
    parameter("url", CHANNEL, Kind::Secret, ""),
    parameter("server", CHANNEL, Kind::Host, ""),
    parameter("port", CHANNEL, Kind::Integer(1, 65_535), "587"),
    parameter("starttls", CHANNEL, SWITCH, "1"),
    parameter("tls", CHANNEL, Kind::Choice(&["verify", "trust", "off"]), "verify"),
    parameter("tlsca", CHANNEL, Kind::Path, ""),
    parameter("user", CHANNEL, Kind::Text, ""),
    parameter("password", CHANNEL, Kind::Secret, ""),
    parameter("from", CHANNEL, Kind::Text, ""),
    parameter("to", CHANNEL, Kind::Text, ""),
];

/// Defaults that depend on the type of database.
pub(crate) const OWN_DEFAULTS: &[(&str, &str, &str)] =
    &[(POSTGRES, "port", "5432"), (MSSQL, "ddlprocessing", "native")];

/// Parameters of the products that piste replaces. The nearest name would be a wrong hint.
pub(crate) const UNSUPPORTED: &[&str] = &["housekeeping", "ldtxsize", "repuser", "transformload"];

/// The refusal of a name that is no parameter. A name with other characters than a parameter's
/// may be a URL with a password in it, and is not shown.
pub fn unknown_parameter<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    if typed.contains([':', '/', '@']) {
        return Error::usage(
            "a word looks like a URL: give server, port, dbname, user and password as name=value",
        );
    }
    let near = nearest(typed, known).unwrap_or_default();
    Error::usage(format!("unknown parameter '{typed}': did you mean {near}?"))
}

/// The candidate that is spelled most like `typed`.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.to_lowercase().chars().take(100).collect();
    let likeness =
        |name: &&str| strsim::normalized_damerau_levenshtein(&typed, &name.to_lowercase());
    candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

impl Parameter {
    /// Until `dbtype` is known, it may be any that the subject allows.
    pub(crate) fn applies(&self, subject: Subject, dbtype: Option<&str>) -> bool {
        let among = |dbtypes: &[&str]| {
            subject
                .dbtypes()
                .iter()
                .any(|own| dbtypes.contains(own) && dbtype.is_none_or(|given| given == *own))
        };
        match self.scope {
            Scope::Databases(dbtypes) => among(dbtypes),
            Scope::Process(kind) => subject == Subject::Process(kind),
            Scope::AnyProcess => matches!(subject, Subject::Process(_)),
            Scope::CaptureOrApply => {
                matches!(subject, Subject::Process(ProcessKind::Capture | ProcessKind::Apply))
            }
            Scope::Channel => subject == Subject::Channel,
            Scope::Of(kind, dbtype) => subject == Subject::Process(kind) && among(&[dbtype]),
        }
    }

    /// Who takes it, for a message.
    pub(crate) fn audience(&self) -> String {
        match self.scope {
            Scope::Databases(dbtypes) => format!("dbtype={}", dbtypes.join(" and ")),
            Scope::Process(kind) => format!("process={kind}"),
            Scope::AnyProcess => "processes".to_owned(),
            Scope::CaptureOrApply => "process=capture and apply".to_owned(),
            Scope::Channel => "channels".to_owned(),
            Scope::Of(kind, dbtype) => format!("process={kind} with dbtype={dbtype}"),
        }
    }

    pub(crate) fn is_repeated(&self) -> bool {
        matches!(self.kind, Kind::Rules | Kind::Filters)
    }

    /// The value as it is stored, with paths taken from `base`; or what is wrong with it.
    pub(crate) fn normalise(&self, typed: &str, base: &Path) -> Result<String, String> {
        let value = typed.trim();
        let must_be = |what: &str| format!("must be {what}, not '{value}'");
        let checked =
            |good: bool, what: &str| good.then(|| value.to_owned()).ok_or_else(|| must_be(what));
        let parsed = |outcome: Result<(), String>| {
            outcome.map(|()| value.to_owned()).map_err(|cause| format!("is malformed: {cause}"))
        };
        match self.kind {
            Kind::Text => Ok(value.to_owned()),
            Kind::Name => {
                let plain = value.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
                checked(plain && value.len() <= 64, "up to 64 letters, digits, _ and -")
            }
            Kind::Host => {
                let with_port =
                    value.contains([',', '\\', '/', ' ']) || value.matches(':').count() == 1;
                checked(
                    !with_port || host_list(value).is_some(),
                    "a host name or address alone, with the port in port=",
                )
            }
            Kind::Secret => Ok(Secret::parse(self.name, typed).stored(base)),
            Kind::Path => Ok(base.join(value).display().to_string()),
            Kind::Integer(least, most) => {
                let number = value.parse().ok().filter(|number| (least..=most).contains(number));
                let range = || must_be(&format!("a whole number from {least} to {most}"));
                number.map(|number: i64| number.to_string()).ok_or_else(range)
            }
            Kind::Seconds => {
                let seconds = value.parse().ok().filter(|s: &f64| (0.0..=MAX_SECONDS).contains(s));
                let range = || must_be(&format!("a number of seconds from 0 to {MAX_SECONDS}"));
                seconds.map(|seconds| seconds.abs().to_string()).ok_or_else(range)
            }
            Kind::Choice(choices) => {
                let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(value));
                choice
                    .map(|&choice| choice.to_owned())
                    .ok_or_else(|| must_be(&choices.join(" or ")))
            }
            Kind::Masks => parsed(check::<Masks>(value)),
            Kind::LoadMasks => parsed(check::<LoadMasks>(value)),
            Kind::OptionMasks(choices) => {
                parsed(OptionMasks::parse(value, choices).map(drop).map_err(|e| e.to_string()))
            }
            Kind::TableNames => parsed(table_names(value).map(drop).map_err(|e| e.to_string())),
            Kind::ApplyIds => parsed(check::<ApplyIds>(value)),
            Kind::Ids => checked(ids(value).is_some(), "whole numbers with commas between them"),
            Kind::Start if value.eq_ignore_ascii_case("now") => Ok("now".to_owned()),
            Kind::Start => parsed(check::<Position>(value)),
            Kind::Rules => {
                parsed(check::<Rule>(value)).map_err(|problem| format!("'{value}' {problem}"))
            }
            Kind::Filters => {
                parsed(check::<Filter>(value)).map_err(|problem| format!("'{value}' {problem}"))
            }
        }
    }
}

fn check<T: std::str::FromStr<Err: ToString>>(text: &str) -> Result<(), String> {
    text.parse::<T>().map(drop).map_err(|cause| cause.to_string())
}

pub(crate) fn ids(list: &str) -> Option<Vec<u32>> {
    list.split(',').map(str::trim).filter(|id| !id.is_empty()).map(|id| id.parse().ok()).collect()
}
