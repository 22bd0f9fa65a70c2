//! Removes from a value's text what the target's type does not keep, so that both ends agree.

use std::borrow::Cow;

use piste_connector::TargetColumn;
use piste_model::LogicalType;
use serde_json::Value;

/// Below this, a floating-point number holds every whole number exactly.
const MAX_EXACT_WHOLE: f64 = 1e15;

/// The text without the layout of JSON or a number's trailing zeros, where the target loses those.
pub(crate) fn canonical<'a>(
    logical: LogicalType,
    target: &TargetColumn,
    text: &'a str,
) -> Cow<'a, str> {
    match (logical, target.logical) {
        // PostgreSQL's `json` keeps the text as it is.
        (_, Some(LogicalType::Json)) if target.sql_type != "json" => {
            canonical_json(text).map_or(text.into(), Cow::Owned)
        }
        (LogicalType::Number, Some(LogicalType::Decimal { .. })) if text.contains('.') => {
            text.trim_end_matches('0').trim_end_matches('.').into()
        }
        _ => text.into(),
    }
}

/// The same JSON with sorted keys and no spaces. `None` if the text is not JSON.
fn canonical_json(text: &str) -> Option<String> {
    let mut value: Value = serde_json::from_str(text).ok()?;
    value.sort_all_objects();
    drop_zero_fractions(&mut value);
    Some(value.to_string())
}

/// Turns each number such as `2.0` into `2`.
fn drop_zero_fractions(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_zero_fractions),
        Value::Object(fields) => fields.values_mut().for_each(drop_zero_fractions),
        Value::Number(number) if number.is_f64() => {
            if let Some(float) = number.as_f64()
                && float.fract() == 0.0
                && float.abs() < MAX_EXACT_WHOLE
            {
                *value = (float as i64).into();
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_of_json_counts_only_where_the_target_keeps_it() {
        let text = r#"{"b": [2.0, 2.5], "a": 1e2}"#;
        let in_column = |sql_type: &str| {
            let logical = Some(LogicalType::Json);
            let column =
                TargetColumn { sql_type: sql_type.into(), logical, ..TargetColumn::default() };
            canonical(LogicalType::Json, &column, text)
        };
        assert_eq!(in_column("jsonb"), r#"{"a":100,"b":[2,2.5]}"#);
        assert_eq!(in_column("json"), text);
    }
}
