//! What Snowflake lists in a schema, and the comments by which piste knows its own objects.
//! Nothing here needs a warehouse.

use std::collections::BTreeMap;

use piste_model::{Error, Result};
use piste_snowflake::catalog::MAX_SHOWN;
use piste_snowflake::{Session, sql};
use serde::{Deserialize, Serialize};

use crate::names::{Object, ObjectKind, SourceName};
use crate::staging::Field;

/// The format of the labels, and of the objects that bear them.
const LABEL_VERSION: u32 = 1;

/// The comment on an object of piste's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Label {
    #[serde(rename = "piste")]
    pub(crate) version: u32,
    pub(crate) app: String,
    /// The staging table that it serves.
    pub(crate) of: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) backup: bool,
    /// On a stream: what the last merge found. Absent until the rows from before it are merged.
    #[serde(flatten)]
    pub(crate) tally: Option<Tally>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tally {
    /// The rows in staging.
    pub(crate) staged: u64,
    /// Those that have an unknown flag or no timestamp.
    pub(crate) rejected: u64,
    pub(crate) merged_at: Option<String>,
}

impl Label {
    pub(crate) fn new(app: &str, staging: &Object) -> Self {
        Self {
            version: LABEL_VERSION,
            app: app.to_owned(),
            of: staging.to_string(),
            ..Self::default()
        }
    }

    pub(crate) fn literal(&self) -> String {
        sql::literal(&serde_json::json!(self).to_string())
    }

    pub(crate) fn set_on(&self, kind: ObjectKind, object: &Object) -> String {
        format!("ALTER {} {} SET COMMENT = {}", kind.keyword(), object.sql(), self.literal())
    }

    pub(crate) fn listed(self) -> Option<Listed> {
        Some(Listed { label: Some(self), ..Listed::default() })
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Listed {
    pub(crate) label: Option<Label>,
    pub(crate) rows: u64,
    pub(crate) stale: bool,
    pub(crate) started: bool,
}

impl Listed {
    pub(crate) fn serves(&self, staging: &Object) -> bool {
        self.label.as_ref().is_some_and(|label| !label.backup && label.of == staging.to_string())
    }

    /// Whether this stream and its merge table together have every row of staging.
    pub(crate) fn is_caught_up(&self) -> bool {
        !self.stale && self.label.as_ref().is_some_and(|label| label.tally.is_some())
    }

    pub(crate) fn tally(&self) -> Tally {
        self.label.as_ref().and_then(|label| label.tally.clone()).unwrap_or_default()
    }
}

pub(crate) type Listing = BTreeMap<String, Listed>;

/// Asks for each listing once, and keeps it up with what piste does meanwhile.
pub(crate) struct Catalog<'a> {
    session: &'a Session,
    listings: BTreeMap<(ObjectKind, SourceName), Listing>,
}

impl<'a> Catalog<'a> {
    pub(crate) fn new(session: &'a Session) -> Self {
        Self { session, listings: BTreeMap::new() }
    }

    pub(crate) async fn has_schema(&self, schema: &SourceName) -> Result<bool> {
        Ok(self
            .session
            .run_if_exists(&format!("DESCRIBE SCHEMA {}", schema.sql()))
            .await?
            .is_some())
    }

    pub(crate) async fn require_schema(&self, source: &SourceName) -> Result<()> {
        let missing = || {
            Error::config(format!(
                "the source {source} does not exist, or this role may not use it. Grant it USAGE, or run piste-merge remove-source"
            ))
        };
        self.has_schema(source).await?.then_some(()).ok_or_else(missing)
    }

    pub(crate) async fn list(
        &mut self,
        kind: ObjectKind,
        schema: &SourceName,
    ) -> Result<&mut Listing> {
        let key = (kind, schema.clone());
        if !self.listings.contains_key(&key) {
            self.listings.insert(key.clone(), self.show(kind, schema).await?);
        }
        Ok(self.listings.entry(key).or_default())
    }

    async fn show(&self, kind: ObjectKind, schema: &SourceName) -> Result<Listing> {
        let answer = self
            .session
            .run_if_exists(&format!("SHOW {}S IN SCHEMA {}", kind.keyword(), schema.sql()))
            .await?
            .unwrap_or_default();
        let mut listing = Listing::new();
        for row in answer.rows() {
            let label: Option<Label> =
                row.get("comment").and_then(|comment| serde_json::from_str(comment).ok());
            let is = |column, value: &str| {
                row.get(column).is_some_and(|text| text.eq_ignore_ascii_case(value))
            };
            let (name, rows) = (row.text("name")?, row.number("rows").unwrap_or(0));
            if label.as_ref().is_some_and(|label| label.version > LABEL_VERSION) {
                return Err(Error::config(format!(
                    "a newer piste has deployed {}: upgrade piste",
                    schema.object(name)
                )));
            }
            listing.insert(
                name.to_owned(),
                Listed { label, rows, stale: is("stale", "true"), started: is("state", "started") },
            );
        }
        if listing.len() >= MAX_SHOWN {
            return Err(Error::config(format!(
                "{schema} has more than the {MAX_SHOWN} objects of a type that Snowflake lists"
            )));
        }
        Ok(listing)
    }

    pub(crate) async fn find(
        &mut self,
        kind: ObjectKind,
        object: &Object,
    ) -> Result<Option<Listed>> {
        Ok(self.list(kind, &object.within).await?.get(&object.name).cloned())
    }

    /// Takes note of an object that was created, changed or, with `None`, dropped.
    pub(crate) async fn note(
        &mut self,
        kind: ObjectKind,
        object: &Object,
        listed: Option<Listed>,
    ) -> Result<()> {
        let listing = self.list(kind, &object.within).await?;
        match listed {
            Some(listed) => listing.insert(object.name.clone(), listed),
            None => listing.remove(&object.name),
        };
        Ok(())
    }

    pub(crate) fn forget_listing(&mut self, kind: ObjectKind, schema: &SourceName) {
        self.listings.remove(&(kind, schema.clone()));
    }

    pub(crate) fn forget(&mut self) {
        self.listings.clear();
    }

    pub(crate) async fn fields(&self, table: &Object) -> Result<Option<Vec<Field>>> {
        Ok(piste_snowflake::catalog::describe(self.session, &table.sql()).await?.map(Field::all))
    }
}
