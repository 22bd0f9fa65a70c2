//! What rules and unlike databases do to single values.

use aws_lc_rs::digest::{SHA256, digest};
use piste_model::{Element, LogicalType};

/// As deep as PostgreSQL nests arrays.
const MAX_DIMENSIONS: usize = 6;

pub(crate) fn hash(text: &str) -> String {
    hex::encode(digest(&SHA256, text.as_bytes()))
}

/// The text of a value of type `from` as that of a value of type `to`; `None` if there is none.
pub(crate) fn retype(text: &str, from: LogicalType, to: LogicalType) -> Option<String> {
    let text = match (from, to) {
        (LogicalType::Variant, _) => {
            text.split_once(':').map_or(text, |(_, value)| value).to_owned()
        }
        (LogicalType::Array { element }, LogicalType::Json) => array_as_json(text, element)?,
        _ => text.to_owned(),
    };
    let fits = match to {
        LogicalType::Text { max_chars: Some(most) } => text.chars().count() <= most as usize,
        LogicalType::Binary { max_bytes: Some(most) } => text.len() / 2 <= most as usize,
        LogicalType::Json => serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok(),
        _ => true,
    };
    fits.then_some(text)
}

/// Replaces each `money` value in the text, such as `-$1,234.56`, with the amount that the stored
/// number stands for in a currency with this many digits after the point.
pub(crate) fn money_amounts(text: &str, digits: u8) -> String {
    let mut pieces = text.split('$');
    let mut converted = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let end = piece.find('.').map_or(0, |point| point + ".00".len());
        let (shown, rest) = piece.split_at_checked(end).unwrap_or(("", piece));
        let stored: String = shown.chars().filter(char::is_ascii_digit).collect();
        let width = usize::from(digits) + 1;
        let padded = format!("{:0>width$}", stored.trim_start_matches('0'));
        let (whole, fraction) = padded.split_at(padded.len() - usize::from(digits));
        converted += whole;
        if !fraction.is_empty() {
            converted += ".";
            converted += fraction;
        }
        converted += rest;
    }
    converted
}

/// Drops the characters, bytes or digits after the point that `to` has no room for.
pub(crate) fn cut(text: &str, to: LogicalType) -> String {
    use LogicalType::*;
    let fraction = |kept: u8| match text.split_once('.') {
        Some((whole, rest)) => {
            let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
            format!("{whole}.{}{}", &rest[..digits.min(kept.into())], &rest[digits..])
        }
        None => text.to_owned(),
    };
    match to {
        Text { max_chars: Some(most) } => text.chars().take(most as usize).collect(),
        Binary { max_bytes: Some(most) } => text.chars().take(2 * most as usize).collect(),
        Date => text.split('T').next().unwrap_or(text).to_owned(),
        Time { digits }
        | Timestamp { digits }
        | TimestampOffset { digits }
        | Instant { digits } => fraction(digits),
        _ => to
            .digits()
            .filter(|_| !text.contains('e'))
            .map_or_else(|| text.to_owned(), |(_, scale)| fraction(scale)),
    }
}

/// `None` for an array that does not start at index 1, which JSON cannot say.
fn array_as_json(text: &str, element: Element) -> Option<String> {
    let (mut json, mut depth) = (String::new(), 0);
    let mut characters = text.strip_prefix('{').map(|_| text.chars().peekable())?;
    while let Some(first) = characters.next() {
        match first {
            '{' if depth < MAX_DIMENSIONS => (depth, _) = (depth + 1, json.push('[')),
            '}' => (depth, _) = (depth.checked_sub(1)?, json.push(']')),
            ',' => json.push(','),
            '"' => {
                let mut quoted = String::new();
                while let Some(c) = characters.next().filter(|&c| c != '"') {
                    quoted.push(if c == '\\' { characters.next()? } else { c });
                }
                json += &serde_json::Value::from(quoted).to_string();
            }
            _ => {
                let rest = std::iter::from_fn(|| characters.next_if(|&c| c != ',' && c != '}'));
                let bare: String = std::iter::once(first).chain(rest).collect();
                json += &match element {
                    _ if bare == "NULL" => "null".to_owned(),
                    Element::Boolean => (bare == "t").to_string(),
                    Element::Number if bare.ends_with(|c: char| c.is_ascii_digit()) => bare,
                    _ => serde_json::Value::from(bare).to_string(),
                };
            }
        }
    }
    Some(json)
}

#[cfg(test)]
#[test]
fn money_is_the_stored_number_with_the_currencys_digits() {
    assert_eq!(money_amounts("$15.00", 0), "1500");
    assert_eq!(money_amounts("-$92,233,720,368,547,758.08", 3), "-9223372036854775.808");
    assert_eq!(
        money_amounts(r#"{$0.05,NULL,"$1,000.00",$0.00}"#, 2),
        r#"{0.05,NULL,"1000.00",0.00}"#
    );
}
