//! An apply's settings that act on every table, after its rules.

use std::str::FromStr;

use piste_model::{LogicalType, TableName};

use crate::types::{self, RuleType};

/// The words that PostgreSQL takes for a name of a table or column only in quotes.
const RESERVED_WORDS: &str = "all analyse analyze and any array as asc asymmetric authorization \
    binary both case cast check collate collation column concurrently constraint create cross \
    current_catalog current_date current_role current_schema current_time current_timestamp \
    current_user default deferrable desc distinct do else end except false fetch for foreign freeze \
    from full grant group having ilike in initially inner intersect into is isnull join lateral \
    leading left like limit localtime localtimestamp natural not notnull null offset on only or order \
    outer overlaps placing primary references returning right select session_user similar some \
    symmetric system_user table tablesample then to trailing true union unique user using variadic \
    verbose when where window with";
/// The columns that every table in PostgreSQL has already.
const SYSTEM_COLUMNS: [&str; 6] = ["cmax", "cmin", "ctid", "tableoid", "xmax", "xmin"];

/// The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conventions {
    /// It goes before the name of each schema.
    pub schema_prefix: String,
    /// The name for the schema `public`, in a target that cannot have one of that name.
    pub public_schema: Option<&'static str>,
    /// Names become ones that need no quotes in PostgreSQL.
    pub has_plain_names: bool,
    /// Times outside the key lose the digit that PostgreSQL does not keep.
    pub cuts_times: bool,
    /// The type of the columns that are `numeric` with no limit.
    pub number_type: Option<NumberType>,
}

/// The value of `numerictype`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NumberType(pub(crate) RuleType);

impl FromStr for NumberType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = types::parse(text)?;
        match parsed.logical {
            LogicalType::Decimal { .. } | LogicalType::Float64 => Ok(Self(parsed)),
            _ => Err("write decimal(PRECISION,SCALE) or float".to_owned()),
        }
    }
}

impl Conventions {
    pub(crate) fn table_name(&self, name: TableName) -> TableName {
        let mut schema = format!("{}{}", self.schema_prefix, name.schema);
        if let Some(other) = self.public_schema.filter(|_| schema.eq_ignore_ascii_case("public")) {
            other.clone_into(&mut schema);
        }
        if !self.has_plain_names {
            return TableName { schema, ..name };
        }
        TableName::new(plain_name(&schema), plain_name(&name.table))
    }

    pub(crate) fn rename_column(&self, name: &mut String) {
        if self.has_plain_names {
            *name = plain_name(name);
            if SYSTEM_COLUMNS.contains(&name.as_str()) {
                name.push('_');
            }
        }
    }
}

/// The name in lower case, with an underscore for each character that would need quotes, before a
/// digit at its start, and after a reserved word.
fn plain_name(name: &str) -> String {
    let plain = |c: char| if c.is_alphanumeric() || c == '$' { c } else { '_' };
    let mut name: String = name.to_lowercase().chars().map(plain).collect();
    if name.starts_with(|c: char| c.is_ascii_digit() || c == '$') {
        name.insert(0, '_');
    }
    if RESERVED_WORDS.split_whitespace().any(|word| word == name) {
        name.push('_');
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_name_needs_no_quotes() {
        let names = ["AddressID", "Order Details", "Order", "2nd", "Größe", "a_b$"].map(plain_name);
        assert_eq!(names, ["addressid", "order_details", "order_", "_2nd", "größe", "a_b$"]);
    }

    #[test]
    fn public_gets_another_name_only_without_a_prefix() {
        let mut conventions = Conventions { public_schema: Some("dbo"), ..Conventions::default() };
        assert_eq!(conventions.table_name(TableName::new("public", "t")).to_string(), "dbo.t");
        conventions.schema_prefix = "crm_".to_owned();
        assert_eq!(
            conventions.table_name(TableName::new("public", "t")).to_string(),
            "crm_public.t"
        );
    }
}
