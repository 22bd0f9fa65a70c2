//! The parameters that do not depend on the type of database, in the order that `piste show` has.
//!
//! `docs/parameters.md` says what each one means.

use crate::database_type::{PASSWORD, SERVER, TLS, TLSCA, USER, port};
use crate::parameter::ValueType::{
    self, ApplyIds, Choice, Integer, Masks, Name, OptionMasks, Seconds, Text,
};
use crate::parameter::{Multiplicity, Parameter};

const GIB: i64 = 1 << 30;
const ON_ERROR: ValueType = Choice(&["ignore", "log", "suspend", "stop"]);
const ON_INSERT_CONFLICT: ValueType =
    Choice(&["upsert", "duplicate", "ignore", "log", "suspend", "stop"]);
const ON_UPDATE_MISSING: ValueType = Choice(&["upsert", "ignore", "log", "suspend", "stop"]);
pub(crate) const ON_CREATE: &[&str] = &["skip", "recreate"];
pub(crate) const ON_DROP: &[&str] = &["skip", "keep"];

pub(crate) const CAPTURE_IDENTITY: &[Parameter] = &[Parameter::new("name", Name)];

pub(crate) const APPLY_IDENTITY: &[Parameter] = &[Parameter::new("capturename", Name)];

pub(crate) const ANY_DATABASE: &[Parameter] = &[Parameter::new("dbtype", ValueType::DatabaseType)];

pub(crate) const CAPTURE: &[Parameter] = &[
    Parameter::new("dmlinclude", Masks).list(),
    Parameter::new("dmlexclude", Masks).list(),
    Parameter::new("ddlinclude", Masks).list(),
    Parameter::new("ddlexclude", Masks).list(),
    Parameter::new("loadinclude", ValueType::LoadMasks).list(),
    Parameter::new("loadexclude", Masks).list(),
    Parameter::new("loadparallel", Integer(1, 64)).default("4"),
    Parameter::new("loadrate", Integer(0, GIB)).default("0"),
    Parameter::new("autoreloadrows", Integer(0, i64::MAX)).default("10000000"),
    Parameter::new("startlsn", ValueType::StartPosition),
    Parameter::new("skipapply", ApplyIds).list().default("all"),
    Parameter::new("poolingdelay", Seconds).default("0.5"),
    Parameter::new("segmentbytes", Integer(1024, GIB)).default("16777216"),
    Parameter::new("minfreebytes", Integer(0, i64::MAX)).default("268435456"),
    Parameter::new("trailtakeover", ValueType::SWITCH).default("0"),
];

pub(crate) const CAPTURE_OR_APPLY: &[Parameter] =
    &[Parameter::new("map", ValueType::MappingRule).repeated()];

/// The store that keeps the trail for other hosts.
pub(crate) const TRAIL_STORE: &[Parameter] = &[
    Parameter::new("trailstore", ValueType::StoreUrl).or_variable(),
    Parameter::new("trailendpoint", Text).or_variable(),
    Parameter::new("trailregion", Text).or_variable(),
    Parameter::new("trailaccesskey", ValueType::Secret),
    Parameter::new("trailsecretkey", ValueType::Secret),
    Parameter::new("trailtoken", ValueType::Secret),
    Parameter::new("trailkey", ValueType::Secret),
    Parameter::new("trailreadkey", ValueType::Secret),
];

/// Which changes an apply takes.
pub(crate) const APPLY_SELECTION: &[Parameter] = &[
    Parameter::new("filter", ValueType::Filter).repeated(),
    Parameter::new("subset", ValueType::Subset).repeated(),
    Parameter::new("skiploopback", ApplyIds).list().default("none"),
];

/// How an apply writes them.
pub(crate) const APPLY_WRITING: &[Parameter] = &[
    Parameter::new("writemode", ValueType::WriteModes).list().default("replica"),
    Parameter::new("metacolumns", ValueType::MetaColumns).list(),
    Parameter::new("metanames", ValueType::MetaNames).list(),
    Parameter::new("schemaprefix", Name),
    Parameter::new("numerictype", ValueType::NumberType),
    Parameter::new("batchmode", Integer(0, 2)).default("2"),
    Parameter::new("bulkthreshold", Integer(0, GIB)).default("10"),
    Parameter::new("chunkrows", Integer(1, 200_000)).default("5000"),
    Parameter::new("chunkbytes", Integer(1, GIB)).default("128000"),
    Parameter::new("readbytes", Integer(1, 16 * GIB)).default("5242880"),
    Parameter::new("maxtxbytes", Integer(0, 16 * GIB)).default("125829120"),
    Parameter::new("flushinterval", Seconds).default("0"),
    Parameter::new("flushbytes", Integer(0, 16 * GIB)).default("67108864"),
    Parameter::new("mergetables", ValueType::TableNames).list(),
    Parameter::new("oninsertconflict", ON_INSERT_CONFLICT).default("upsert"),
    Parameter::new("onupdatemissing", ON_UPDATE_MISSING).default("upsert"),
    Parameter::new("ondeletemissing", ON_ERROR).default("log"),
    Parameter::new("onbadvalue", ON_ERROR).default("suspend"),
    Parameter::new("ontableerror", ON_ERROR).default("suspend"),
    Parameter::new("locktimeout", ValueType::WholeSeconds).default("10"),
    Parameter::new("ddlprocessing", Choice(&["native", "dictionary", "map"])).default("dictionary"),
    Parameter::new("ddlcreate", OptionMasks(ON_CREATE)),
    Parameter::new("ddldrop", OptionMasks(ON_DROP)),
    Parameter::new("cleanuptrail", Integer(-1, 999)).default("0"),
    Parameter::new("pollingdelay", Seconds).default("0"),
    Parameter::new("trailcachebytes", Integer(0, 1024 * GIB)).default("268435456"),
];

pub(crate) const ANY_PROCESS: &[Parameter] = &[
    Parameter::new("debuglevel", Integer(0, 15)).default("0"),
    Parameter::new("logformat", Choice(&["text", "json"])).default("text"),
    Parameter::new("logbytes", Integer(1024, GIB)).default("10485760"),
    Parameter::new("autostart", ValueType::SWITCH).default("0"),
    Parameter::new("restartattempts", Integer(0, 1_000_000)).default("5"),
    Parameter::new("notification", ValueType::Ids).list(),
];

pub(crate) const CHANNEL: &[Parameter] = &[
    Parameter::new("type", Choice(&["email", "webhook"])).default("email"),
    Parameter::new("url", ValueType::Secret),
    SERVER,
    port("587"),
    Parameter::new("starttls", ValueType::SWITCH).default("1"),
    TLS,
    TLSCA,
    USER,
    PASSWORD,
    Parameter::new("from", Text),
    Parameter::new("to", Text).list(),
];

/// Parameters of the products that piste replaces. The nearest name would be a wrong hint.
pub(crate) const UNSUPPORTED: &[&str] = &["housekeeping", "ldtxsize", "repuser", "transformload"];

/// Whether the parameter may be given several times, once for each id.
pub fn is_repeated(name: &str) -> bool {
    let mut parameters = CAPTURE_OR_APPLY.iter().chain(APPLY_SELECTION);
    parameters.any(|one| one.name == name && one.multiplicity == Multiplicity::Repeated)
}
