use std::fmt;
use std::str::FromStr;

use piste_model::{LoadOption, TableName};

use crate::parse::{MaskError, parse_list};

/// One part of a mask: the pieces between its `%` signs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pattern(pub(crate) Vec<String>);

/// What follows `piece` at the start of `text`, in any letter case.
fn after<'a>(text: &'a str, piece: &str) -> Option<&'a str> {
    let mut rest = text.chars();
    let same =
        |wanted: char| rest.next().is_some_and(|c| c.to_lowercase().eq(wanted.to_lowercase()));
    piece.chars().all(same).then_some(rest.as_str())
}

impl Pattern {
    pub(crate) fn matches(&self, name: &str) -> bool {
        self.captures(name).is_some()
    }

    /// The text that each `%` stands for.
    fn captures<'a>(&self, name: &'a str) -> Option<Vec<&'a str>> {
        let (first, others) = self.0.split_first()?;
        let (mut rest, mut captures) = (after(name, first)?, Vec::new());
        for (index, piece) in others.iter().enumerate() {
            let ends = |tail: &&str| index + 1 < others.len() || tail.is_empty();
            let mut starts = rest.char_indices().map(|(at, _)| at).chain([rest.len()]);
            let (at, tail) =
                starts.find_map(|at| Some((at, after(&rest[at..], piece).filter(ends)?)))?;
            captures.push(&rest[..at]);
            rest = tail;
        }
        rest.is_empty().then_some(captures)
    }

    fn like(&self) -> String {
        let escaped =
            |piece: &String| piece.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_");
        self.0.iter().map(escaped).collect::<Vec<_>>().join("%")
    }

    pub(crate) fn wildcards(&self) -> usize {
        self.0.len() - 1
    }

    /// The new name of `name`, which matches `source`. Each `%` stands for what the source's
    /// matched, or for the whole name if the source has none.
    pub(crate) fn rename(&self, source: &Self, name: &str) -> String {
        if self == source && self.wildcards() > 0 {
            return name.to_owned();
        }
        let captures =
            source.captures(name).filter(|captures| !captures.is_empty()).unwrap_or(vec![name]);
        let fillers = std::iter::once("").chain(captures);
        fillers.zip(&self.0).flat_map(|(filler, piece)| [filler, piece]).collect()
    }
}

/// `schema.table`, where `%` is any run of characters and letter case is ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mask {
    pub(crate) written: String,
    pub(crate) schema: Pattern,
    pub(crate) table: Pattern,
}

impl Mask {
    pub fn matches(&self, name: &TableName) -> bool {
        self.schema.matches(&name.schema) && self.table.matches(&name.table)
    }

    /// Its schema and its table as patterns for SQL's LIKE, with a backslash as the escape.
    pub fn like_patterns(&self) -> [String; 2] {
        [self.schema.like(), self.table.like()]
    }
}

impl fmt::Display for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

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
        let refuse = |_: &str| Err("this parameter takes no option after a colon".to_owned());
        let masks = parse_list(text, |option| option.map_or(Ok(()), refuse))?;
        Ok(Self(masks.into_iter().map(|(mask, ())| mask).collect()))
    }
}

/// Masks that each end in an option, as `dbo.%:T`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OptionMasks<T>(Vec<(Mask, T)>);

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
    pub fn parse(text: &str, choices: &[&'static str]) -> Result<Self, MaskError> {
        let choose = |option: Option<&str>| {
            let chosen = choices
                .iter()
                .find(|choice| option.is_some_and(|o| o.trim().eq_ignore_ascii_case(choice)));
            chosen
                .copied()
                .ok_or_else(|| format!("each mask must end in :{}", choices.join(" or :")))
        };
        parse_list(text, choose).map(Self)
    }
}

impl FromStr for LoadMasks {
    type Err = MaskError;

    fn from_str(text: &str) -> Result<Self, MaskError> {
        parse_list(text, |option| option.map_or(Ok(LoadOption::Unstated), str::parse)).map(Self)
    }
}
