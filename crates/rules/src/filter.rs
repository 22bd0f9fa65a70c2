//! Parameters that keep changes from being applied: filters, subsets of rows, and lists of the
//! applies whose own transactions are to be skipped.

use std::str::FromStr;

use piste_model::{Op, Origin, TableName};

use crate::parser::Parser;
use crate::{Mask, MaskError};

const SYNTAX: &str = r#"ID,rule=(MASK;INSERT,UPDATE,DELETE;"CONDITION")"#;
const SUBSET_SYNTAX: &str = r#"ID,rule=(MASK;"CONDITION")"#;

/// Skips the changes for which a condition is true.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    pub id: u32,
    masks: Vec<Mask>,
    /// The kinds of change that it applies to.
    pub ops: Vec<Op>,
    /// In the target's SQL. Without one, every such change is skipped.
    pub condition: Option<String>,
}

impl Filter {
    /// Whether it leaves rows or values in the target that the source no longer has.
    pub fn keeps_rows(&self) -> bool {
        self.ops.iter().any(|&op| op != Op::Insert)
    }

    /// Whether it applies to this table.
    pub fn matches(&self, name: &TableName) -> bool {
        self.masks.iter().any(|mask| mask.matches(name))
    }
}

impl FromStr for Filter {
    type Err = MaskError;

    fn from_str(text: &str) -> Result<Self, MaskError> {
        let mut parser = Parser::new(text);
        let id = parser.open_rule(SYNTAX)?;
        let masks = parse_masks(&mut parser)?;
        parser.expect(';', SYNTAX)?;
        let mut ops = vec![parse_op(&mut parser)?];
        while parser.eat(',') {
            ops.push(parse_op(&mut parser)?);
        }
        parser.expect(';', SYNTAX)?;
        let condition = parse_condition(&mut parser)?;
        parser.close_rule(SYNTAX)?;
        Ok(Self { id, masks, ops, condition })
    }
}

/// Keeps only the rows for which a condition is true.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowSubset {
    pub id: u32,
    masks: Vec<Mask>,
    /// In the target's SQL.
    pub condition: String,
}

impl RowSubset {
    /// Whether it applies to this table.
    pub fn matches(&self, name: &TableName) -> bool {
        self.masks.iter().any(|mask| mask.matches(name))
    }
}

impl FromStr for RowSubset {
    type Err = MaskError;

    fn from_str(text: &str) -> Result<Self, MaskError> {
        let mut parser = Parser::new(text);
        let id = parser.open_rule(SUBSET_SYNTAX)?;
        let masks = parse_masks(&mut parser)?;
        parser.expect(';', SUBSET_SYNTAX)?;
        let condition = parse_condition(&mut parser)?;
        let condition = condition.ok_or_else(|| parser.error_here("a subset needs a condition"))?;
        parser.close_rule(SUBSET_SYNTAX)?;
        Ok(Self { id, masks, condition })
    }
}

fn parse_masks(parser: &mut Parser<'_>) -> Result<Vec<Mask>, MaskError> {
    let mut masks = vec![parser.mask()?];
    while parser.eat(',') {
        masks.push(parser.mask()?);
    }
    Ok(masks)
}

fn parse_op(parser: &mut Parser<'_>) -> Result<Op, MaskError> {
    let start = parser.offset();
    match parser.word().to_uppercase().as_str() {
        "INSERT" => Ok(Op::Insert),
        "UPDATE" => Ok(Op::Update),
        "DELETE" => Ok(Op::Delete),
        _ => Err(parser.error(start, "an operation must be INSERT, UPDATE or DELETE")),
    }
}

/// Reads the condition, and checks that it is one expression. `None` if it is empty.
fn parse_condition(parser: &mut Parser<'_>) -> Result<Option<String>, MaskError> {
    // A shell may have taken the quotes away.
    let written = if parser.eat('"') {
        parser.quoted('"')?
    } else {
        parser.balanced_until(&[')'])?.to_owned()
    };
    let mut inner = Parser::new(&written);
    let is_one_expression = inner.balanced_until(&[')', ';']).is_ok() && inner.is_at_end();
    if !is_one_expression {
        let problem = "the condition has an unmatched quote or parenthesis, or a semicolon";
        return Err(parser.error_here(problem));
    }
    match written.trim() {
        "" => Ok(None),
        condition => Ok(Some(condition.to_owned())),
    }
}

/// A set of applies, written as `all`, `none`, or a list of ids.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ApplyIds {
    All,
    Only(Vec<u32>),
}

impl ApplyIds {
    /// Whether one of these applies made the transaction that has this origin.
    pub fn made(&self, origin: Option<&Origin>) -> bool {
        origin.is_some_and(|origin| self.has(origin.apply))
    }

    pub fn has(&self, apply: u32) -> bool {
        match self {
            Self::All => true,
            Self::Only(ids) => ids.contains(&apply),
        }
    }
}

impl FromStr for ApplyIds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "all" => Ok(Self::All),
            "none" => Ok(Self::Only(Vec::new())),
            _ => {
                let words = text.split([',', ';', ' ']).filter(|word| !word.is_empty());
                let ids: Result<Vec<u32>, _> = words.map(str::parse).collect();
                let ids = ids.map_err(|_| format!("'{text}' is not all, none or a list of ids"))?;
                Ok(Self::Only(ids))
            }
        }
    }
}
