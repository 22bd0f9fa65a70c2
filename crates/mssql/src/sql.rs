//! The one place where names and text are quoted for T-SQL. Rows travel as parameters or in bulk.

use piste_model::TableName;

/// Quotes an identifier.
pub(crate) fn name(name: &str) -> String {
    format!("[{}]", name.replace(']', "]]"))
}

/// Quotes text as a Unicode literal.
///
/// A backslash before a line break would join the lines, so the literal is cut in two there.
pub(crate) fn literal(text: &str) -> String {
    let escaped =
        text.replace('\'', "''").replace("\\\n", "\\' + N'\n").replace("\\\r", "\\' + N'\r");
    format!("N'{escaped}'")
}

/// Quotes a table's name with its schema.
pub(crate) fn table(table: &TableName) -> String {
    format!("{}.{}", name(&table.schema), name(&table.table))
}

/// An expression for a table's object id, which is NULL if there is no such table.
pub(crate) fn object_id(table_name: &TableName) -> String {
    format!("OBJECT_ID({}, N'U')", literal(&table(table_name)))
}

/// The quoted name of a capture instance's change table.
pub(crate) fn change_table(instance: &str) -> String {
    format!("cdc.{}", name(&format!("{instance}_CT")))
}

/// A COLLATE clause with a leading space, or nothing if there is no collation.
///
/// A collation's name cannot be quoted, so anything but a plain word is left out.
pub(crate) fn collate(collation: Option<&str>) -> String {
    let is_plain_word = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    match collation {
        Some(name) if is_plain_word(name) => format!(" COLLATE {name}"),
        _ => String::new(),
    }
}

/// Joins items with commas.
pub(crate) fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.as_ref().to_owned()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_literal_keeps_a_backslash_before_a_line_break() {
        assert_eq!(literal("it's\\\nhere"), "N'it''s\\' + N'\nhere'");
    }

    #[test]
    fn a_collation_that_would_need_quotes_is_left_out() {
        assert_eq!(collate(Some("Latin1_General_BIN2")), " COLLATE Latin1_General_BIN2");
        assert_eq!(collate(Some("two words")), "");
    }
}
