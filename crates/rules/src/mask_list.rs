//! Lists of masks, as parameters hold them. Commas, semicolons or line breaks separate the masks.

use std::str::FromStr;

use piste_model::{LoadOption, TableName};

use crate::parser::{Parser, is_separator};
use crate::{Mask, MaskError};

/// Masks that select the tables that any of them matches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Masks(Vec<Mask>);

impl Masks {
    pub fn matches(&self, name: &TableName) -> bool {
        self.0.iter().any(|mask| mask.matches(name))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mask> {
        self.0.iter()
    }
}

impl FromStr for Masks {
    type Err = MaskError;

    fn from_str(text: &str) -> Result<Self, MaskError> {
        let masks = parse_list(text, |option| match option {
            None => Ok(()),
            Some(_) => Err("this parameter takes no option after a colon".to_owned()),
        })?;
        Ok(Self(masks.into_iter().map(|(mask, ())| mask).collect()))
    }
}

/// Masks that each end in an option, as `dbo.%:T`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OptionMasks<T>(Vec<(Mask, T)>);

/// The tables to load, each with its load option.
pub type LoadMasks = OptionMasks<LoadOption>;

impl<T> Default for OptionMasks<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> OptionMasks<T> {
    /// The option of the first mask that matches.
    pub fn option_for(&self, name: &TableName) -> Option<T> {
        self.0.iter().find(|(mask, _)| mask.matches(name)).map(|(_, option)| *option)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mask> {
        self.0.iter().map(|(mask, _)| mask)
    }
}

impl OptionMasks<&'static str> {
    /// Parses masks that must each end in one of `choices`, in any letter case.
    pub fn parse(text: &str, choices: &[&'static str]) -> Result<Self, MaskError> {
        let masks = parse_list(text, |option| {
            let is_chosen = |choice: &&str| {
                option.is_some_and(|option| option.trim().eq_ignore_ascii_case(choice))
            };
            let chosen = choices.iter().copied().find(is_chosen);
            chosen.ok_or_else(|| format!("each mask must end in :{}", choices.join(" or :")))
        })?;
        Ok(Self(masks))
    }
}

impl FromStr for LoadMasks {
    type Err = MaskError;

    fn from_str(text: &str) -> Result<Self, MaskError> {
        let masks = parse_list(text, |option| match option {
            None => Ok(LoadOption::Unstated),
            Some(letter) => letter.parse(),
        })?;
        Ok(Self(masks))
    }
}

/// Parses a list of exact names, as `schema.table`. They are written like masks, without `%`.
pub fn table_names(text: &str) -> Result<Vec<TableName>, MaskError> {
    let masks: Masks = text.parse()?;
    let mut names = Vec::new();
    for mask in masks.iter() {
        let (Some(schema), Some(table)) = (mask.schema.exact_name(), mask.table.exact_name())
        else {
            let first_wildcard = text.find('%').unwrap_or(0);
            return Err(Parser::new(text).error(first_wildcard, "names must be exact, without %"));
        };
        names.push(TableName::new(schema, table));
    }
    Ok(names)
}

/// Parses masks, each with its option. `parse_option` gets the text after a mask's colon, if it
/// has one.
fn parse_list<T>(
    text: &str,
    parse_option: impl Fn(Option<&str>) -> Result<T, String>,
) -> Result<Vec<(Mask, T)>, MaskError> {
    let mut parser = Parser::new(text);
    let mut masks = Vec::new();
    loop {
        parser.take_while(|c| is_separator(c) || c.is_whitespace());
        if parser.is_at_end() {
            return Ok(masks);
        }
        let mask = parser.mask()?;
        let has_option = parser.eat(':');
        let option_start = parser.offset();
        let option_text = parser.take_while(|c| !is_separator(c));
        let option = parse_option(has_option.then_some(option_text))
            .map_err(|problem| parser.error(option_start, problem))?;
        masks.push((mask, option));
    }
}
