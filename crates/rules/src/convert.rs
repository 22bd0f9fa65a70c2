//! Converts single values, as text, for a rule or for a target of another type of database.

use std::iter::Peekable;
use std::str::Chars;

use aws_lc_rs::digest::{SHA256, digest};
use piste_model::{Element, LogicalType};

/// As deep as PostgreSQL nests arrays.
const MAX_DIMENSIONS: usize = 6;

/// The SHA-256 of the text, in hexadecimal.
pub(crate) fn hash(text: &str) -> String {
    hex::encode(digest(&SHA256, text.as_bytes()))
}

/// Turns the text of a value of type `from` into that of type `to`. `None` if it is too long for
/// that type, or is not the JSON that it needs. Other types are checked when the text is parsed.
pub(crate) fn retype(text: &str, from: LogicalType, to: LogicalType) -> Option<String> {
    let text = match (from, to) {
        (LogicalType::Variant, _) => {
            text.split_once(':').map_or(text, |(_type, value)| value).to_owned()
        }
        (LogicalType::Array { element }, LogicalType::Json) => array_as_json(text, element)?,
        _ => text.to_owned(),
    };
    let fits = match to {
        LogicalType::Text { max_chars: Some(limit) } => text.chars().count() <= limit as usize,
        LogicalType::Binary { max_bytes: Some(limit) } => text.len() / 2 <= limit as usize,
        LogicalType::Json => serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok(),
        _ => true,
    };
    if fits { Some(text) } else { None }
}

/// Replaces each `money` value in the text, such as `-$1,234.56`, with the amount that the stored
/// number stands for in a currency with this many digits after the point.
pub(crate) fn money_amounts(text: &str, digits: u8) -> String {
    let Some((before, values)) = text.split_once('$') else { return text.to_owned() };
    let digits = usize::from(digits);
    let mut converted = before.to_owned();
    for piece in values.split('$') {
        let end = piece.find('.').map_or(0, |point| point + ".00".len());
        let (dollars_and_cents, rest) = piece.split_at_checked(end).unwrap_or(("", piece));
        let stored: String = dollars_and_cents.chars().filter(char::is_ascii_digit).collect();
        let padded = format!("{:0>width$}", stored.trim_start_matches('0'), width = digits + 1);
        let (whole, fraction) = padded.split_at(padded.len() - digits);
        converted.push_str(whole);
        if !fraction.is_empty() {
            converted.push('.');
            converted.push_str(fraction);
        }
        converted.push_str(rest);
    }
    converted
}

/// Drops the characters, bytes or digits after the point that `to` has no room for.
pub(crate) fn cut(text: &str, to: LogicalType) -> String {
    use LogicalType::*;
    match to {
        Text { max_chars: Some(limit) } => text.chars().take(limit as usize).collect(),
        Binary { max_bytes: Some(limit) } => text.chars().take(2 * limit as usize).collect(),
        Date => text.split_once('T').map_or(text, |(date, _time)| date).to_owned(),
        Time { digits }
        | Timestamp { digits }
        | TimestampOffset { digits }
        | Instant { digits } => cut_fraction(text, digits),
        _ => match to.digits() {
            // Before an exponent, the digits after the point are not the value's fraction.
            Some((_, scale)) if !text.contains('e') => cut_fraction(text, scale),
            _ => text.to_owned(),
        },
    }
}

/// Keeps at most `max_digits` after the point, and whatever follows the digits.
fn cut_fraction(text: &str, max_digits: u8) -> String {
    let Some((whole, rest)) = text.split_once('.') else { return text.to_owned() };
    let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
    let (fraction, suffix) = rest.split_at(digits);
    let kept = &fraction[..digits.min(max_digits.into())];
    format!("{whole}.{kept}{suffix}")
}

/// Turns an array in PostgreSQL's text form into JSON. `None` for an array that does not start at
/// index 1, which JSON cannot say.
fn array_as_json(text: &str, element: Element) -> Option<String> {
    // Bounds such as `[0:1]=` come first if they do not start at 1. JSON has none.
    let text = if text.starts_with('[') { text.split_once('=')?.1 } else { text };
    if !text.starts_with('{') {
        return None;
    }
    let mut json = String::new();
    let mut depth = 0;
    let mut chars = text.chars().peekable();
    while let Some(first) = chars.next() {
        match first {
            '{' if depth < MAX_DIMENSIONS => {
                depth += 1;
                json.push('[');
            }
            '}' => {
                depth = depth.checked_sub(1)?;
                json.push(']');
            }
            ',' => json.push(','),
            '"' => json.push_str(&json_string(quoted_element(&mut chars)?)),
            _ => {
                let mut unquoted = String::from(first);
                while let Some(c) = chars.next_if(|&c| c != ',' && c != '}') {
                    unquoted.push(c);
                }
                json.push_str(&unquoted_element_as_json(unquoted, element));
            }
        }
    }
    Some(json)
}

/// Reads the rest of an element whose opening quote has been read, and undoes its escapes.
fn quoted_element(chars: &mut Peekable<Chars<'_>>) -> Option<String> {
    let mut content = String::new();
    while let Some(c) = chars.next() {
        match c {
            '"' => break,
            '\\' => content.push(chars.next()?),
            _ => content.push(c),
        }
    }
    Some(content)
}

fn unquoted_element_as_json(text: String, element: Element) -> String {
    if text == "NULL" {
        return "null".to_owned();
    }
    match element {
        Element::Boolean => (text == "t").to_string(),
        // NaN and the infinities are no JSON numbers, and become strings.
        Element::Number if text.ends_with(|c: char| c.is_ascii_digit()) => text,
        Element::Number | Element::Text => json_string(text),
    }
}

fn json_string(text: String) -> String {
    serde_json::Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn money_is_the_stored_number_with_the_currencys_digits() {
        assert_eq!(money_amounts("$15.00", 0), "1500");
        assert_eq!(money_amounts("-$92,233,720,368,547,758.08", 3), "-9223372036854775.808");
        assert_eq!(
            money_amounts(r#"{$0.05,NULL,"$1,000.00",$0.00}"#, 2),
            r#"{0.05,NULL,"1000.00",0.00}"#
        );
    }

    #[test]
    fn arrays_become_json() {
        let json = |text, element| retype(text, LogicalType::Array { element }, LogicalType::Json);
        assert_eq!(
            json("{{1,NULL},{-2.5,NaN}}", Element::Number).unwrap(),
            r#"[[1,null],[-2.5,"NaN"]]"#
        );
        assert_eq!(
            json(r#"{a,"NULL","b \"c\\",""}"#, Element::Text).unwrap(),
            r#"["a","NULL","b \"c\\",""]"#
        );
        assert_eq!(json("[0:1]={1,2}", Element::Number).unwrap(), "[1,2]");
    }

    #[test]
    fn cutting_drops_the_end_and_never_rounds() {
        use LogicalType::*;
        assert_eq!(cut("naïve", Text { max_chars: Some(3) }), "naï");
        assert_eq!(cut("1.999", Decimal { precision: 5, scale: 1 }), "1.9");
        assert_eq!(cut("1.25e20", Decimal { precision: 38, scale: 1 }), "1.25e20");
        assert_eq!(cut("2024-02-29T23:59:59", Date), "2024-02-29");
        assert_eq!(
            cut("2024-02-29T23:59:59.999+01:00", TimestampOffset { digits: 1 }),
            "2024-02-29T23:59:59.9+01:00"
        );
    }
}
