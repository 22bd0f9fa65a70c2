//! The parameters `writemode`, `metacolumns` and `metanames`.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use piste_model::{Meta, TableName, WriteMode};

use crate::OptionMasks;
use crate::parser::is_separator;

/// The write mode of each table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WriteModes {
    masks: OptionMasks<&'static str>,
    /// For a table that no mask matches.
    otherwise: WriteMode,
}

fn mode_named(name: &str) -> Option<WriteMode> {
    WriteMode::CHOICES.into_iter().find(|mode| mode.name().eq_ignore_ascii_case(name.trim()))
}

impl WriteModes {
    pub fn all(mode: WriteMode) -> Self {
        Self { masks: OptionMasks::default(), otherwise: mode }
    }

    /// The mode of the table that has this name in the trail.
    pub fn of(&self, table: &TableName) -> WriteMode {
        self.masks.option_for(table).and_then(mode_named).unwrap_or(self.otherwise)
    }

    /// Whether some table may have a mode that keeps its past.
    pub fn may_keep_past(&self) -> bool {
        self.otherwise.keeps_past() || self.masks.iter().next().is_some()
    }

    /// The masks that none of these tables gets its mode from, each by its place from 1 on.
    pub fn unused_masks<'a>(&self, tables: impl Iterator<Item = &'a TableName>) -> Vec<usize> {
        let first_match = |table| self.masks.iter().position(|mask| mask.matches(table));
        let used: BTreeSet<_> = tables.filter_map(first_match).collect();
        let places = 0..self.masks.iter().count();
        places.filter(|place| !used.contains(place)).map(|place| place + 1).collect()
    }
}

impl FromStr for WriteModes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = WriteMode::CHOICES.map(WriteMode::name);
        if let Some(mode) = mode_named(text) {
            return Ok(Self::all(mode));
        }
        if !text.contains(['.', ':']) {
            return Err(format!("'{text}' is not {}, or a list of MASK:MODE", names.join(", ")));
        }
        let masks = OptionMasks::parse(text, &names).map_err(|error| error.to_string())?;
        Ok(Self { masks, otherwise: WriteMode::Replica })
    }
}

/// The meta columns that any table can have, whatever its mode.
const OPTIONAL: [Meta; 5] =
    [Meta::SyncedAt, Meta::CommittedAt, Meta::Position, Meta::Seq, Meta::InsertedAt];

/// Finds a meta column by its name, with or without the prefix, or by the words for it.
fn meta_named(typed: &str) -> Option<Meta> {
    let typed = typed.to_lowercase();
    let name = typed.strip_prefix(Meta::PREFIX).unwrap_or(&typed).replace(['_', '-', ' '], "");
    match name.as_str() {
        "synctime" | "synced" => Some(Meta::SyncedAt),
        "committime" | "committed" => Some(Meta::CommittedAt),
        "sequence" | "sequencenumber" => Some(Meta::Seq),
        _ => {
            let named = Meta::NAMED.iter().find(|(_, other)| other.replace('_', "") == name);
            named.map(|(meta, _)| *meta)
        }
    }
}

/// The short names of these columns, for a message.
fn short_names(is_listed: impl Fn(Meta) -> bool) -> String {
    let listed = Meta::NAMED.iter().filter(|(meta, _)| is_listed(*meta));
    listed.map(|(_, name)| *name).collect::<Vec<_>>().join(", ")
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(is_separator).map(str::trim).filter(|item| !item.is_empty())
}

/// The value of `metacolumns`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MetaColumns(pub BTreeSet<Meta>);

impl FromStr for MetaColumns {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_optional = |meta| OPTIONAL.contains(&meta);
        let parse = |item| match meta_named(item) {
            Some(meta) if is_optional(meta) => Ok(meta),
            _ => Err(format!("'{item}' is not one of {}", short_names(is_optional))),
        };
        items(text).map(parse).collect::<Result<_, _>>().map(Self)
    }
}

/// Another product's names.
struct Preset {
    name: &'static str,
    names: &'static [(Meta, &'static str)],
    /// The columns that its users expect in a mode, and that piste's mode lacks.
    extra_columns: &'static [(WriteMode, Meta)],
}

const PRESETS: [Preset; 3] = [
    Preset {
        name: "fivetran",
        names: &[
            (Meta::Deleted, "_fivetran_deleted"),
            (Meta::SyncedAt, "_fivetran_synced"),
            (Meta::ValidFrom, "_fivetran_start"),
            (Meta::ValidTo, "_fivetran_end"),
            (Meta::Active, "_fivetran_active"),
        ],
        extra_columns: &[
            (WriteMode::Replica, Meta::SyncedAt),
            (WriteMode::History, Meta::SyncedAt),
            (WriteMode::History, Meta::Active),
        ],
    },
    Preset {
        name: "qlik",
        names: &[
            (Meta::Op, "header__change_oper"),
            (Meta::Seq, "header__change_seq"),
            (Meta::CommittedAt, "header__timestamp"),
            (Meta::Position, "header__stream_position"),
        ],
        extra_columns: &[(WriteMode::Changelog, Meta::Position)],
    },
    Preset {
        name: "openflow",
        names: &[
            (Meta::Deleted, "_SNOWFLAKE_DELETED"),
            (Meta::SyncedAt, "_SNOWFLAKE_UPDATED_AT"),
            (Meta::InsertedAt, "_SNOWFLAKE_INSERTED_AT"),
        ],
        extra_columns: &[(WriteMode::Soft, Meta::InsertedAt)],
    },
];

/// The names that the presets give to the columns which mark past rows.
pub fn preset_markers() -> BTreeSet<String> {
    let is_marker = |meta| WriteMode::CHOICES.iter().any(|mode| mode.marker() == Some(meta));
    let names = PRESETS.iter().flat_map(|preset| preset.names);
    names.filter(|(meta, _)| is_marker(*meta)).map(|(_, name)| (*name).to_owned()).collect()
}

/// The value of `metanames`: presets and `COLUMN:NAME`, of which the later wins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MetaNames {
    names: BTreeMap<Meta, String>,
    extra_columns: Vec<(WriteMode, Meta)>,
}

impl MetaNames {
    pub fn of(&self, meta: Meta) -> String {
        self.names.get(&meta).cloned().unwrap_or_else(|| meta.default_name())
    }

    /// The columns that a preset adds to a table in this mode.
    pub fn extra_columns(&self, mode: WriteMode) -> impl Iterator<Item = Meta> {
        self.extra_columns.iter().filter(move |(other, _)| *other == mode).map(|(_, meta)| *meta)
    }

    fn take_item(&mut self, item: &str) -> Result<(), String> {
        if let Some(preset) = PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(item)) {
            self.names.extend(preset.names.iter().map(|&(meta, name)| (meta, name.to_owned())));
            self.extra_columns.extend(preset.extra_columns);
            return Ok(());
        }
        let Some((column, name)) = item.split_once([':', '=']) else {
            let presets = PRESETS.map(|preset| preset.name).join(", ");
            return Err(format!("'{item}' is not {presets}, or COLUMN:NAME"));
        };
        let Some(meta) = meta_named(column.trim()) else {
            return Err(format!("'{column}' is not one of {}", short_names(|_| true)));
        };
        if name.trim().is_empty() {
            return Err(format!("'{item}' gives no name"));
        }
        self.names.insert(meta, name.trim().to_owned());
        Ok(())
    }
}

impl FromStr for MetaNames {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut names = Self::default();
        for item in items(text) {
            names.take_item(item)?;
        }
        let mut seen = BTreeSet::new();
        for (meta, _) in Meta::NAMED {
            if !seen.insert(names.of(meta).to_lowercase()) {
                return Err(format!("two columns would be named {}", names.of(meta)));
            }
        }
        Ok(names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_mask_that_matches_gives_the_mode() {
        let modes: WriteModes = "s.a:History, s.%:soft".parse().unwrap();
        let mode = |schema, table| modes.of(&TableName::new(schema, table));
        let expected = [WriteMode::History, WriteMode::Soft, WriteMode::Replica];
        assert_eq!([mode("s", "a"), mode("s", "b"), mode("t", "a")], expected);
        assert_eq!(" SOFT".parse(), Ok(WriteModes::all(WriteMode::Soft)));
        assert!("staging".parse::<WriteModes>().is_err());
    }

    #[test]
    fn a_later_name_wins_over_a_preset_and_no_name_is_given_twice() {
        let names: MetaNames = "Fivetran, _piste_deleted: gone".parse().unwrap();
        let given = [Meta::Deleted, Meta::SyncedAt, Meta::Seq].map(|meta| names.of(meta));
        assert_eq!(given, ["gone", "_fivetran_synced", "_piste_seq"]);
        assert!("deleted:x,seq:X".parse::<MetaNames>().is_err());
    }
}
