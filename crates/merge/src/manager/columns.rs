//! Drops, renames, adds and retypes a table's columns until it has the wanted ones.
//!
//! Snowflake commits each statement by itself, so each step can be repeated after a kill.

use piste_model::Result;
use piste_snowflake::sql::{identifier, literal};
use piste_snowflake::{ColumnType, INTERIM_SUFFIX, OnCastFailure, retype_column};

use crate::connection::MergeConnection;
use crate::field::{Field, find_field};
use crate::names::ObjectName;

/// Whether [`ColumnEditor::change_to`] would drop a column that holds data, or give one a type that
/// may not hold its values. A change of type that is under way does not count again.
pub(super) fn would_lose_values(present: &[Field], wanted: &[Field]) -> bool {
    present.iter().filter(|field| !is_interim(field)).any(|field| {
        let Some(new) = counterpart(field, wanted) else { return true };
        let interim_name = format!("{}{INTERIM_SUFFIX}", field.name);
        let is_under_way = find_field(present, &interim_name).is_some();
        !is_under_way && !holds_every_value(&new.data_type, &field.data_type)
    })
}

/// Whether a new type is the old one, or a longer form of it.
fn holds_every_value(new_type: &str, old_type: &str) -> bool {
    use ColumnType::{Number, Varchar};
    match (ColumnType::parse(new_type), ColumnType::parse(old_type)) {
        (Some(Varchar(length)), Some(Varchar(old_length))) => length >= old_length,
        (
            Some(Number { precision, scale }),
            Some(Number { precision: old_precision, scale: old_scale }),
        ) => scale == old_scale && precision >= old_precision,
        _ => new_type == old_type,
    }
}

/// Whether a column is left over from a change of type that was cut short.
fn is_interim(field: &Field) -> bool {
    field.name.ends_with(INTERIM_SUFFIX)
}

/// Finds the wanted column that a present one is to become: by its token if it has one, and else
/// by its name.
fn counterpart<'a>(present: &Field, wanted: &'a [Field]) -> Option<&'a Field> {
    if is_interim(present) {
        return None;
    }
    let Some(tag) = present.tag() else { return find_field(wanted, &present.name) };
    wanted.iter().find(|field| field.tag().is_some_and(|other| other.token == tag.token))
}

/// A column that is to get another name.
struct ColumnRename {
    /// Its place among the present columns.
    index: usize,
    temporary_name: String,
    new_name: String,
}

/// Changes the columns of one table.
pub(super) struct ColumnEditor<'a> {
    connection: &'a MergeConnection,
    table: &'a ObjectName,
    /// The table's columns. Drops and renames are entered here as they are made.
    present: Vec<Field>,
}

impl<'a> ColumnEditor<'a> {
    pub(super) fn new(
        connection: &'a MergeConnection,
        table: &'a ObjectName,
        present: Vec<Field>,
    ) -> Self {
        Self { connection, table, present }
    }

    pub(super) async fn change_to(
        mut self,
        wanted: &[Field],
        on_cast_failure: OnCastFailure,
    ) -> Result<()> {
        self.finish_interrupted_retypes().await?;
        self.drop_unwanted_columns(wanted).await?;
        self.rename_columns(wanted).await?;
        for field in wanted {
            self.add_or_update_column(field, on_cast_failure).await?;
        }
        Ok(())
    }

    /// Gives each interim column the name of the column that it replaces, if that one is gone.
    async fn finish_interrupted_retypes(&mut self) -> Result<()> {
        for index in 0..self.present.len() {
            if let Some(name) = self.present[index].name.strip_suffix(INTERIM_SUFFIX)
                && find_field(&self.present, name).is_none()
            {
                self.rename(index, name.to_owned()).await?;
            }
        }
        Ok(())
    }

    async fn drop_unwanted_columns(&mut self, wanted: &[Field]) -> Result<()> {
        for field in std::mem::take(&mut self.present) {
            if counterpart(&field, wanted).is_some() {
                self.present.push(field);
            } else {
                self.alter(&format!("DROP COLUMN {}", field.sql())).await?;
            }
        }
        Ok(())
    }

    async fn rename_columns(&mut self, wanted: &[Field]) -> Result<()> {
        let mut renames = Vec::new();
        for (index, field) in self.present.iter().enumerate() {
            if let Some(tag) = field.tag()
                && let Some(renamed) = counterpart(field, wanted)
                && renamed.name != field.name
            {
                let temporary_name = format!("PISTE_{}", tag.token);
                renames.push(ColumnRename {
                    index,
                    temporary_name,
                    new_name: renamed.name.clone(),
                });
            }
        }
        // Columns may swap names, so all the old names are freed first.
        for rename in &renames {
            self.rename(rename.index, rename.temporary_name.clone()).await?;
        }
        for rename in renames {
            self.rename(rename.index, rename.new_name).await?;
        }
        Ok(())
    }

    /// Gives the table a column with this name, type and comment.
    async fn add_or_update_column(
        &self,
        field: &Field,
        on_cast_failure: OnCastFailure,
    ) -> Result<()> {
        let present = find_field(&self.present, &field.name);
        match present {
            None => {
                let without_comment = Field { comment: None, ..field.clone() };
                self.alter(&format!("ADD COLUMN {}", without_comment.declaration())).await?;
            }
            Some(present) if present.data_type != field.data_type => {
                let session = &self.connection.session;
                let table = self.table.sql();
                retype_column(session, &table, &field.name, &field.data_type, on_cast_failure)
                    .await?;
            }
            Some(_) => {}
        }
        // The comment is set last, and so shows that an added column has been filled.
        let present_comment = present.and_then(|present| present.comment.as_deref());
        if present_comment == field.comment.as_deref() {
            return Ok(());
        }
        self.fill_existing_rows(field).await?;
        let comment = literal(field.comment.as_deref().unwrap_or(""));
        self.alter(&format!("ALTER COLUMN {} COMMENT {comment}", field.sql())).await
    }

    /// Gives all rows the value that the column's tag names for the rows from before it, if any.
    async fn fill_existing_rows(&self, field: &Field) -> Result<()> {
        let Some(fill) = field.tag().and_then(|tag| tag.fill) else { return Ok(()) };
        let Some(column_type) = ColumnType::parse(&field.data_type) else { return Ok(()) };
        let value = column_type.cast(&literal(&fill));
        let update = format!("UPDATE {} SET {} = {value}", self.table.sql(), field.sql());
        self.connection.execute(&update).await
    }

    async fn rename(&mut self, index: usize, new_name: String) -> Result<()> {
        let field = &self.present[index];
        if field.name == new_name {
            return Ok(());
        }
        self.alter(&format!("RENAME COLUMN {} TO {}", field.sql(), identifier(&new_name))).await?;
        self.present[index].name = new_name;
        Ok(())
    }

    async fn alter(&self, action: &str) -> Result<()> {
        self.connection.execute(&format!("ALTER TABLE {} {action}", self.table.sql())).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tagged(name: &str, token: &str) -> Field {
        let comment = serde_json::json!({ "piste_column": token }).to_string();
        Field { comment: Some(comment), ..Field::new(name, "DATE") }
    }

    #[test]
    fn a_tagged_column_is_followed_by_its_token_and_not_its_name() {
        assert!(!would_lose_values(&[tagged("A", "1")], &[tagged("B", "1")]));
        assert!(would_lose_values(&[tagged("A", "1")], &[tagged("A", "2")]));
    }

    #[test]
    fn only_a_longer_type_is_sure_to_keep_the_values() {
        let loses = |old, new| would_lose_values(&[Field::new("A", old)], &[Field::new("A", new)]);
        assert!(!loses("VARCHAR(5)", "VARCHAR(6)"));
        assert!(!loses("NUMBER(5,2)", "NUMBER(6,2)"));
        assert!(loses("NUMBER(5,2)", "NUMBER(6,0)"));
        assert!(loses("VARCHAR(5)", "DATE"));
    }

    #[test]
    fn a_leftover_interim_column_needs_no_backup() {
        let present = [Field::new("A", "DATE"), Field::new("A$PISTE", "FLOAT")];
        assert!(!would_lose_values(&present, &[Field::new("A", "FLOAT")]));
        assert!(would_lose_values(&present, &[Field::new("B", "FLOAT")]));
    }
}
