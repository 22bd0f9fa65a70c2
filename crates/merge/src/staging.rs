//! A staging table, and which of its columns describe the change. No I/O.

use piste_connector::TargetSchema;
use piste_model::staging::{DELETE, INSERT, OLD, OPERATION, ORDER, UNCHANGED, UPDATE};
use piste_model::{Error, Result};
use piste_snowflake::staging::{CHANGING_MARKER, STEADY_MARKER, Tag};
use piste_snowflake::{sql, typed_name};
use serde::{Deserialize, Serialize};

use crate::names::Object;
use crate::settings::{Settings, flags};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Field {
    pub(crate) name: String,
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) key: bool,
    pub(crate) collation: Option<String>,
    pub(crate) comment: Option<String>,
}

impl Field {
    pub(crate) fn plain(name: &str, kind: &str) -> Self {
        Self { name: name.to_owned(), kind: kind.to_owned(), ..Self::default() }
    }

    pub(crate) fn sql(&self) -> String {
        sql::name(&self.name)
    }

    pub(crate) fn declared(&self) -> String {
        let text = self.kind.starts_with("VARCHAR");
        let collation = text.then(|| {
            format!(" COLLATE {}", sql::literal(self.collation.as_deref().unwrap_or_default()))
        });
        let comment =
            self.comment.as_deref().map(|comment| format!(" COMMENT {}", sql::literal(comment)));
        format!(
            "{} {}{}{}",
            self.sql(),
            self.kind,
            collation.unwrap_or_default(),
            comment.unwrap_or_default()
        )
    }

    pub(crate) fn tag(&self) -> Option<Tag> {
        Tag::parse(self.comment.as_deref()?)
    }

    pub(crate) fn all((existing, comments): (TargetSchema, Vec<Option<String>>)) -> Vec<Self> {
        let field = |(column, comment): (piste_connector::TargetColumn, Option<String>)| Self {
            key: existing.key.contains(&column.name),
            name: column.name,
            kind: column.spelled,
            collation: column.collation,
            comment: comment.filter(|comment| !comment.is_empty()),
        };
        existing.columns.into_iter().zip(comments).map(field).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Staging {
    pub(crate) table: Object,
    pub(crate) fields: Vec<Field>,
}

/// The columns that describe a change, and the flags of each operation.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Metadata {
    pub(crate) order: String,
    pub(crate) flag: String,
    pub(crate) writes: Vec<String>,
    pub(crate) deletes: Vec<String>,
}

impl Metadata {
    pub(crate) fn of_loader(settings: &Settings) -> Self {
        Self {
            order: typed_name(&settings.metadata_timestamp_field),
            flag: typed_name(&settings.metadata_change_field),
            writes: [flags(&settings.insert_flag), flags(&settings.update_flag)].concat(),
            deletes: flags(&settings.delete_flag),
        }
    }
}

impl Staging {
    pub(crate) fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// What identifies a table that an apply fills, whatever it is called.
    pub(crate) fn token(&self) -> Option<String> {
        Some(self.field(ORDER)?.tag()?.token)
    }

    pub(crate) fn is_fed_by_apply(&self) -> bool {
        self.token().is_some()
    }

    pub(crate) fn metadata(&self, settings: &Settings) -> Metadata {
        match self.is_fed_by_apply() {
            true => Metadata {
                order: ORDER.into(),
                flag: OPERATION.into(),
                writes: vec![INSERT.into(), UPDATE.into()],
                deletes: vec![DELETE.into()],
            },
            false => Metadata::of_loader(settings),
        }
    }

    /// The column that goes with `field` in a table that an apply fills.
    pub(crate) fn twin(&self, field: &Field, suffix: &str) -> Option<&Field> {
        self.field(&format!("{}{suffix}", field.name)).filter(|twin| twin.tag().is_some())
    }

    pub(crate) fn marker(&self) -> Option<&Field> {
        self.fields.iter().find(|field| field.name.starts_with(STEADY_MARKER))
    }

    pub(crate) fn is_changing(&self) -> bool {
        self.fields.iter().any(|field| field.name.starts_with(CHANGING_MARKER))
    }

    /// The columns that the merge table has too.
    pub(crate) fn merged_fields(&self) -> Vec<Field> {
        if !self.is_fed_by_apply() {
            return self.fields.clone();
        }
        let is_twin = |field: &Field| {
            [OLD, UNCHANGED].iter().any(|suffix| {
                field.name.strip_suffix(suffix).is_some_and(|name| self.field(name).is_some())
            })
        };
        let own = self.fields.iter().filter(|field| field.tag().is_some() && !is_twin(field));
        own.map(|field| Field { key: self.twin(field, OLD).is_some(), ..field.clone() }).collect()
    }

    /// The metadata column that it lacks to be a staging table.
    pub(crate) fn lacks(&self, settings: &Settings) -> Option<String> {
        let Metadata { order, flag, .. } = self.metadata(settings);
        [order, flag].into_iter().find(|name| self.field(name).is_none())
    }

    /// Leaves its metadata columns out of its key, and refuses it if it cannot be merged.
    pub(crate) fn checked(mut self, settings: &Settings) -> Result<Self> {
        let Metadata { order, flag, .. } = self.metadata(settings);
        self.fields
            .iter_mut()
            .for_each(|field| field.key &= field.name != order && field.name != flag);
        let problem = match self.lacks(settings) {
            Some(name) => format!("has no column {name}, which the metadata settings name"),
            None if !self.merged_fields().iter().any(|field| field.key) => {
                "has no key to merge by. Declare its primary key, which Snowflake does not enforce"
                    .to_owned()
            }
            None => return Ok(self),
        };
        Err(Error::config(format!("{} {problem}", self.table)))
    }
}
