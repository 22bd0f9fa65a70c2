//! Finds the values that SQL Server has no place for, or would change silently.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_array::{ArrayRef, StringArray};
use piste_connector::{TargetColumn, ValueCheck};
use piste_model::{Column, LogicalType, TableDef};

use super::types::is_text;

/// Why an existing column cannot take the values of a definition's column at all, if it cannot.
pub(super) fn incompatibility(
    table: &TableDef,
    index: usize,
    target: &TargetColumn,
) -> Option<String> {
    if target.generated {
        let is_in_key = table.key.contains(&index);
        return is_in_key.then(|| "is generated, so it cannot take the source's keys".to_owned());
    }
    let source = &table.columns[index];
    let sql_type = target.sql_type.as_str();
    let would_round = match sql_type {
        _ if sql_type == source.native => false,
        "smalldatetime" => true,
        "datetime" => source.logical != LogicalType::Timestamp { digits: 0 },
        _ => false,
    };
    would_round.then(|| format!("is {sql_type}, which would round values of {}", source.native))
}

/// A check for each of these values. `None` if they all fit.
pub(super) fn for_column<'a>(
    column: &Column,
    target: &'a TargetColumn,
    values: &'a ArrayRef,
) -> Option<ValueCheck<'a>> {
    if let Some(floats) = values.as_primitive_opt::<Float64Type>() {
        return Some(Box::new(move |row| float_problem(floats.value(row))));
    }
    if let Some(floats) = values.as_primitive_opt::<Float32Type>() {
        return Some(Box::new(move |row| float_problem(floats.value(row).into())));
    }
    text_check(column, target, values.as_string_opt()?)
}

fn float_problem(value: f64) -> Option<String> {
    if value.is_finite() { None } else { Some("SQL Server has no NaN and no infinity".to_owned()) }
}

/// How a target's column stores text.
#[derive(Clone, Copy)]
enum TextEncoding {
    Utf16,
    Utf8,
    /// The code page that the value had at the source.
    SourceCodePage,
    /// Code page 1252, which has all of Latin-1.
    Latin1,
    /// A code page of which only ASCII is certain.
    OtherCodePage,
}

impl TextEncoding {
    fn of(source: &Column, target: &TargetColumn) -> Self {
        let collation = target.collation.as_deref().unwrap_or_default();
        let has_source_code_page = ["char", "varchar", "text"].contains(&source.base_type())
            && !source.retyped
            && source.collation == target.collation;
        let is_latin1 = collation.contains("Latin1_General")
            && (!collation.contains("_CP") || collation.contains("_CP1_"));
        if target.sql_type.starts_with('n') {
            Self::Utf16
        } else if collation.ends_with("_UTF8") {
            Self::Utf8
        } else if has_source_code_page {
            Self::SourceCodePage
        } else if is_latin1 {
            Self::Latin1
        } else {
            Self::OtherCodePage
        }
    }

    /// Whether the text takes more places than `length`, where a character may take several.
    fn overflows(self, text: &str, length: u32) -> bool {
        match self {
            Self::Utf16 => text.encode_utf16().count() > length as usize,
            Self::Utf8 => text.len() > length as usize,
            _ => false,
        }
    }

    fn has_all_characters_of(self, text: &str) -> bool {
        match self {
            Self::Utf16 | Self::Utf8 | Self::SourceCodePage => true,
            Self::Latin1 => {
                text.chars().all(|c| c.is_ascii() || ('\u{a0}'..='\u{ff}').contains(&c))
            }
            Self::OtherCodePage => text.is_ascii(),
        }
    }
}

/// A check for text beyond ASCII, which may take more room than its length, or be replaced by `?`.
fn text_check<'a>(
    column: &Column,
    target: &'a TargetColumn,
    texts: &'a StringArray,
) -> Option<ValueCheck<'a>> {
    if !is_text(&target.sql_type) || texts.value_data().is_ascii() {
        return None;
    }
    let Some(LogicalType::Text { max_chars }) = target.logical else { return None };
    let encoding = TextEncoding::of(column, target);
    let sql_type = &target.sql_type;
    Some(Box::new(move |row| {
        let text = texts.value(row);
        if max_chars.is_some_and(|length| encoding.overflows(text, length)) {
            Some(format!("the value is too large for {sql_type}"))
        } else if !encoding.has_all_characters_of(text) {
            Some(format!("the code page of {sql_type} may lack some character of the value"))
        } else {
            None
        }
    }))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::fixtures::nvarchar;

    /// Whether a column of this type, two places long, takes a value from an `nvarchar`.
    fn takes(sql_type: &str, collation: &str, text: &str) -> bool {
        let target = TargetColumn {
            sql_type: sql_type.into(),
            logical: Some(LogicalType::Text { max_chars: Some(2) }),
            collation: Some(collation.into()),
            ..TargetColumn::default()
        };
        let values: ArrayRef = Arc::new(StringArray::from(vec![text]));
        let check = for_column(&nvarchar(1, "name", 2), &target, &values).unwrap();
        check(0).is_none()
    }

    #[test]
    fn length_is_counted_in_the_units_of_the_target() {
        assert!(takes("nvarchar(2)", "Latin1_General_CI_AS", "éé"));
        assert!(!takes("nvarchar(2)", "Latin1_General_CI_AS", "a\u{1F600}"));
        assert!(!takes("varchar(2)", "Latin1_General_100_CI_AS_SC_UTF8", "éé"));
    }

    #[test]
    fn a_code_page_takes_only_the_characters_that_it_is_sure_to_have() {
        assert!(takes("varchar(2)", "SQL_Latin1_General_CP1_CI_AS", "é"));
        assert!(!takes("varchar(2)", "SQL_Latin1_General_CP1_CI_AS", "ж"));
        assert!(!takes("varchar(2)", "SQL_Latin1_General_CP1251_CI_AS", "é"));
    }
}
