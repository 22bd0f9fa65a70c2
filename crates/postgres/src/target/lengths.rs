//! Checks the lengths that no logical type shows: those of bit strings, and of arrays' elements.
//! The server would cut or pad such a value in a cast, without an error. No I/O.

use arrow_array::StringArray;
use piste_connector::{TargetColumn, ValueCheck};
use piste_model::Column;

use crate::types::split_sizes;

/// `None` if the target's column has no such length, or has the source's own type.
pub(super) fn check<'a>(
    column: &Column,
    target: &'a TargetColumn,
    texts: &'a StringArray,
) -> Option<ValueCheck<'a>> {
    if column.native == target.sql_type {
        return None;
    }
    let (name, sizes) = split_sizes(&target.sql_type);
    let length = usize::try_from(*sizes.first()?).ok()?;
    let allowed = match name.as_str() {
        "bit" | "bit[]" => length..=length,
        "bit varying" | "bit varying[]" | "character[]" | "character varying[]" => 0..=length,
        _ => return None,
    };
    let is_array = name.ends_with("[]");
    // The spaces that fill a `char` are no part of its value.
    let is_padded = column.native.starts_with("character(");
    let fits = move |text: &str| {
        let text = if is_padded { text.trim_end_matches(' ') } else { text };
        allowed.contains(&text.chars().count())
    };
    Some(Box::new(move |row| {
        let text = texts.value(row);
        let all_fit =
            if is_array { elements(text).iter().all(|element| fits(element)) } else { fits(text) };
        (!all_fit).then(|| format!("the value has a length that {} cannot hold", target.sql_type))
    }))
}

/// The elements that are not NULL, in an array as the server writes it.
fn elements(array: &str) -> Vec<String> {
    let mut elements = Vec::new();
    // Bounds such as `[0:1]=` may come first.
    let mut chars = array.chars().skip_while(|&c| c != '{').peekable();
    while let Some(first) = chars.next() {
        match first {
            '{' | '}' | ',' => {}
            '"' => {
                let mut element = String::new();
                while let Some(c) = chars.next().filter(|&c| c != '"') {
                    element.extend(if c == '\\' { chars.next() } else { Some(c) });
                }
                elements.push(element);
            }
            _ => {
                let mut element = String::from(first);
                while let Some(c) = chars.next_if(|&c| c != ',' && c != '}') {
                    element.push(c);
                }
                elements.extend((element != "NULL").then_some(element));
            }
        }
    }
    elements
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_are_read_without_quotes_escapes_bounds_and_nulls() {
        let array = r#"[0:1][1:3]={{ab,NULL,"NULL"},{"a,} ","\"\\",""}}"#;
        assert_eq!(elements(array), ["ab", "NULL", "a,} ", r#""\"#, ""]);
        assert!(elements("{}").is_empty());
    }
}
