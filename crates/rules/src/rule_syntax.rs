//! Parses a mapping rule. `docs/mapping.md` describes the grammar.

use std::cmp::Ordering;
use std::str::FromStr;

use crate::parser::Parser;
use crate::pattern::Pattern;
use crate::rule::{ColumnCondition, RuleTarget, Subject};
use crate::types::{self, UNLIMITED};
use crate::value::Value;
use crate::{MaskError, Rule};

const SYNTAX: &str = "ID,rule=(SOURCE:TARGET)";

impl FromStr for Rule {
    type Err = MaskError;

    fn from_str(text: &str) -> Result<Self, MaskError> {
        let mut parser = Parser::new(text);
        let id = parser.open_rule(SYNTAX)?;
        let tables = parser.schema_and_table()?;
        let subject = parse_subject(&mut parser)?;
        parser.expect(':', SYNTAX)?;
        let target_start = parser.offset();
        let target = if parser.eat_null() { None } else { Some(parse_target(&mut parser)?) };
        parser.close_rule(SYNTAX)?;
        let rule = Self { id, tables, subject, target };
        rule.validate().map_err(|problem| parser.error(target_start, problem))?;
        Ok(rule)
    }
}

/// Reads what follows `schema.table` on the source side.
fn parse_subject(parser: &mut Parser<'_>) -> Result<Subject, MaskError> {
    if !parser.eat('.') {
        return Ok(Subject::Table);
    }
    if parser.eat_null() {
        return Ok(Subject::NewColumn);
    }
    let name = parser.pattern()?;
    let mut conditions = Vec::new();
    parse_attributes(parser, &[',', ':', ')'], |attribute, text| {
        conditions.push(parse_condition(attribute, text)?);
        Ok(())
    })?;
    Ok(Subject::Columns(name, conditions))
}

fn parse_condition(attribute: &str, text: &str) -> Result<ColumnCondition, String> {
    match attribute {
        "type" => {
            let pieces = text.replace(", ", ",").split('%').map(str::to_owned).collect();
            Ok(ColumnCondition::Type(Pattern { pieces }))
        }
        "length" => {
            let (ordering, length) = match text.split_at_checked(1) {
                Some((">", rest)) => (Ordering::Greater, rest),
                Some(("<", rest)) => (Ordering::Less, rest),
                _ => (Ordering::Equal, text),
            };
            Ok(ColumnCondition::Length(ordering, parse_length(length)?))
        }
        "key" => Ok(ColumnCondition::Key(parse_flag(attribute, text)?)),
        "identity" => Ok(ColumnCondition::Identity(parse_flag(attribute, text)?)),
        "identityref" => Ok(ColumnCondition::RefersToIdentity(parse_flag(attribute, text)?)),
        _ => Err(format!("'{attribute}' is none of type, length, key, identity and identityref")),
    }
}

/// Reads a target side that is not NULL.
fn parse_target(parser: &mut Parser<'_>) -> Result<RuleTarget, MaskError> {
    let table = parser.schema_and_table()?;
    let column = if parser.eat('.') { Some(parser.pattern()?) } else { None };
    let mut target = RuleTarget {
        table,
        column,
        column_type: None,
        length: None,
        key: None,
        identity: None,
        value: None,
    };
    parse_attributes(parser, &[',', ')'], |attribute, text| match attribute {
        "type" => set_once(&mut target.column_type, attribute, types::parse(text)?),
        "length" => set_once(&mut target.length, attribute, parse_length(text)?),
        "key" => set_once(&mut target.key, attribute, parse_flag(attribute, text)?),
        "identity" => set_once(&mut target.identity, attribute, parse_flag(attribute, text)?),
        "value" => {
            let value = Value::parse(text).ok_or("the value is empty or holds a semicolon")?;
            set_once(&mut target.value, attribute, value)
        }
        _ => Err(format!("'{attribute}' is none of type, length, key, identity and value")),
    })?;
    Ok(target)
}

fn set_once<T>(field: &mut Option<T>, attribute: &str, value: T) -> Result<(), String> {
    if field.is_some() {
        return Err(format!("{attribute} is given twice"));
    }
    *field = Some(value);
    Ok(())
}

/// Reads `,name=value` pairs, and hands each to `accept`. One of `ends` ends a value.
fn parse_attributes(
    parser: &mut Parser<'_>,
    ends: &[char],
    mut accept: impl FnMut(&str, &str) -> Result<(), String>,
) -> Result<(), MaskError> {
    while parser.eat(',') {
        let start = parser.offset();
        let name = parser.word().to_lowercase();
        parser.expect('=', ",name=value")?;
        let value = parser.balanced_until(ends)?;
        accept(&name, value).map_err(|problem| parser.error(start, problem))?;
    }
    Ok(())
}

fn parse_flag(attribute: &str, text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "1" | "yes" | "true" => Ok(true),
        "0" | "no" | "false" => Ok(false),
        _ => Err(format!("{attribute} must be 0 or 1")),
    }
}

fn parse_length(text: &str) -> Result<u32, String> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("max") {
        return Ok(UNLIMITED);
    }
    text.parse().map_err(|_| "length must be a whole number or max".to_owned())
}
