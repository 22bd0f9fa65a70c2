//! Masks, which select tables by name; rules, which map them; and filters. No I/O.
//!
//! A [`Rule`] is parsed from one `map=` parameter. A [`Mapping`] applies a process's rules to a
//! table's definition, and gives a [`Projection`], which converts that table's rows.

mod column_draft;
mod conventions;
mod convert;
mod filter;
mod mapping;
mod mask;
mod mask_list;
mod parser;
mod pattern;
mod place;
mod projection;
mod rule;
mod rule_syntax;
mod table_draft;
mod types;
mod value;
mod write_modes;

pub use conventions::{Conventions, NumberType};
pub use filter::{ApplyIds, Filter, RowSubset};
pub use mapping::Mapping;
pub use mask::Mask;
pub use mask_list::{LoadMasks, Masks, OptionMasks, table_names};
pub use parser::MaskError;
pub use place::Place;
pub use projection::{Derivation, OutdatedValues, Projection};
pub use rule::Rule;
pub use write_modes::{MetaColumns, MetaNames, WriteModes, preset_markers};

#[cfg(test)]
mod tests;
