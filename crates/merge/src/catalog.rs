//! Lists the objects in Snowflake's schemas, and caches the listings. None of it needs a warehouse.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use piste_model::{Error, Result};
use piste_snowflake::catalog::{MAX_SHOW_ROWS, describe_table};
use piste_snowflake::{Row, SnowflakeSession};

use crate::deployment::TaskState;
use crate::field::Field;
use crate::label::{LABEL_VERSION, Label, LastMerge};
use crate::names::{ObjectKind, ObjectName, SchemaName};

/// What SHOW says about one object.
#[derive(Clone, Debug, Default)]
pub(crate) struct ListedObject {
    /// `None` if the object is not piste's.
    pub(crate) label: Option<Label>,
    /// Its comment as text. It is not filled in for an object that piste has just labelled.
    pub(crate) comment: String,
    /// For a table: its number of rows.
    pub(crate) rows: u64,
    /// For a table: how many days of Time Travel it has.
    pub(crate) retention_days: Option<u64>,
    /// For a stream: it was not read for so long that Snowflake has lost its changes.
    pub(crate) is_stale: bool,
    /// For a task: whether it runs.
    pub(crate) task_state: TaskState,
}

impl ListedObject {
    /// An object that piste has just created or labelled.
    pub(crate) fn with_label(label: Label) -> Self {
        Self { label: Some(label), ..Self::default() }
    }

    fn from_row(row: Row<'_>) -> Self {
        let has = |column, value: &str| {
            row.get(column).is_some_and(|text| text.eq_ignore_ascii_case(value))
        };
        let is_started = has("state", "started");
        Self {
            label: row.get("comment").and_then(|comment| serde_json::from_str(comment).ok()),
            comment: row.get("comment").unwrap_or_default().to_owned(),
            rows: row.number("rows").unwrap_or(0),
            retention_days: row.number("retention_time").ok(),
            is_stale: has("stale", "true"),
            task_state: if is_started { TaskState::Started } else { TaskState::Suspended },
        }
    }

    /// Whether it is one of the merge objects of this staging table. A backup is not.
    pub(crate) fn belongs_to(&self, staging_table: &ObjectName) -> bool {
        let Some(label) = &self.label else { return false };
        !label.is_backup && label.staging_table == staging_table.to_string()
    }

    pub(crate) fn is_backup(&self) -> bool {
        self.label.as_ref().is_some_and(|label| label.is_backup)
    }

    /// Whether an earlier release has deployed it.
    pub(crate) fn is_outdated(&self) -> bool {
        self.label.as_ref().is_some_and(|label| label.version < LABEL_VERSION)
    }

    /// Whether this stream and its merge table together have every row of the staging table.
    pub(crate) fn is_caught_up(&self) -> bool {
        !self.is_stale && self.label.as_ref().is_some_and(|label| label.last_merge.is_some())
    }

    /// What this stream's label says about the last merge. The counts are zero before the first.
    pub(crate) fn last_merge(&self) -> LastMerge {
        self.label.as_ref().and_then(|label| label.last_merge.clone()).unwrap_or_default()
    }
}

/// The objects of one kind in one schema, by name.
pub(crate) type Listing = BTreeMap<String, ListedObject>;

/// Asks Snowflake for each listing once. Whoever then changes an object must report that here.
pub(crate) struct Catalog<'a> {
    session: &'a SnowflakeSession,
    listings: BTreeMap<(ObjectKind, SchemaName), Listing>,
}

impl<'a> Catalog<'a> {
    pub(crate) fn new(session: &'a SnowflakeSession) -> Self {
        Self { session, listings: BTreeMap::new() }
    }

    /// Whether a schema exists and this role may use it. Not cached.
    pub(crate) async fn has_schema(&self, schema: &SchemaName) -> Result<bool> {
        let describe = format!("DESCRIBE SCHEMA {}", schema.sql());
        Ok(self.session.query_if_exists(&describe).await?.is_some())
    }

    /// Fails unless a source's schema can be used.
    pub(crate) async fn require_source(&self, source: &SchemaName) -> Result<()> {
        if !self.has_schema(source).await? {
            return Err(Error::config(format!(
                "the source {source} does not exist, or this role may not use it. \
                 Grant it USAGE, or run piste-merge remove-source"
            )));
        }
        Ok(())
    }

    /// Reads a table's columns. `None` if there is no such table. Not cached.
    pub(crate) async fn fields(&self, table: &ObjectName) -> Result<Option<Vec<Field>>> {
        let described = describe_table(self.session, &table.sql()).await?;
        Ok(described.map(Field::all_of))
    }

    /// Reads the columns of a table that must exist.
    pub(crate) async fn require_fields(&self, table: &ObjectName) -> Result<Vec<Field>> {
        self.fields(table).await?.ok_or_else(|| {
            Error::config(format!("{table} does not exist, or this role may not use it"))
        })
    }

    /// The objects of one kind in a schema. Empty if the schema is missing.
    pub(crate) async fn list(
        &mut self,
        kind: ObjectKind,
        schema: &SchemaName,
    ) -> Result<&mut Listing> {
        match self.listings.entry((kind, schema.clone())) {
            Entry::Occupied(cached) => Ok(cached.into_mut()),
            Entry::Vacant(entry) => Ok(entry.insert(show(self.session, kind, schema).await?)),
        }
    }

    pub(crate) async fn find(
        &mut self,
        kind: ObjectKind,
        object: &ObjectName,
    ) -> Result<Option<ListedObject>> {
        let listing = self.list(kind, &object.parent).await?;
        Ok(listing.get(&object.name).cloned())
    }

    /// Updates the cache for an object that was created or changed.
    pub(crate) async fn insert(
        &mut self,
        kind: ObjectKind,
        object: &ObjectName,
        listed: ListedObject,
    ) -> Result<()> {
        self.list(kind, &object.parent).await?.insert(object.name.clone(), listed);
        Ok(())
    }

    /// Updates the cache for an object that was dropped or renamed.
    pub(crate) async fn remove(&mut self, kind: ObjectKind, object: &ObjectName) -> Result<()> {
        self.list(kind, &object.parent).await?.remove(&object.name);
        Ok(())
    }

    /// Forgets one listing, so that it is read again when it is next needed.
    pub(crate) fn invalidate(&mut self, kind: ObjectKind, schema: &SchemaName) {
        self.listings.remove(&(kind, schema.clone()));
    }

    pub(crate) fn invalidate_all(&mut self) {
        self.listings.clear();
    }
}

/// Runs SHOW. Refuses a listing that may be cut off, or that has an object of a newer piste's.
async fn show(
    session: &SnowflakeSession,
    kind: ObjectKind,
    schema: &SchemaName,
) -> Result<Listing> {
    let mut listing = Listing::new();
    let show = format!("SHOW {}S IN SCHEMA {}", kind.keyword(), schema.sql());
    let Some(result) = session.query_if_exists(&show).await? else { return Ok(listing) };
    for row in result.rows() {
        let name = row.text("name")?;
        let listed = ListedObject::from_row(row);
        if listed.label.as_ref().is_some_and(|label| label.version > LABEL_VERSION) {
            let object = schema.object(name);
            return Err(Error::config(format!(
                "a newer piste has deployed {object}: upgrade piste"
            )));
        }
        listing.insert(name.to_owned(), listed);
    }
    if listing.len() >= MAX_SHOW_ROWS {
        return Err(Error::config(format!(
            "{schema} has more than the {MAX_SHOW_ROWS} objects of a type that Snowflake lists"
        )));
    }
    Ok(listing)
}
