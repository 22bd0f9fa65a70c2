//! Works out one column of a mapped table from the rule that decides it.

use piste_model::{
    Column, ColumnBuilder, Error, Identity, LogicalType, Result, Role, TableDef, Term,
};

use crate::projection::ValueSource;
use crate::rule::{RuleTarget, Subject};
use crate::types::{self, RuleType};
use crate::value::{Token, Value, find_column};
use crate::{Conventions, NumberType, Place, Rule, convert};

/// The type of a hashed column, unless its rule gives one: SHA-256 in hexadecimal.
const HASH_TYPE: &str = "varchar(64)";
/// PostgreSQL keeps this many digits of a second.
const POSTGRES_SECOND_DIGITS: u8 = 6;

/// A column of the mapped table, while that table is being put together.
pub(crate) struct ColumnDraft<'a> {
    source: &'a TableDef,
    place: &'a Place,
    /// The index of the source's column that this one replaces. `None` for a column that is added.
    replaces: Option<usize>,
    pub(crate) column: Column,
    pub(crate) values: ValueSource,
    /// The rule that decided it.
    pub(crate) rule: Option<&'a Rule>,
    /// The index of the source's column whose values tell the same rows apart as this one's.
    pub(crate) stands_for: Option<usize>,
    /// It is to be part of a created table's primary key.
    pub(crate) in_declared_key: bool,
    /// The indices of the source's columns that its formula reads, if it has one.
    pub(crate) formula_inputs: Vec<usize>,
}

impl<'a> ColumnDraft<'a> {
    /// What becomes of the source's column at `index`, under the rule that matches it, if any.
    pub(crate) fn from_source(
        source: &'a TableDef,
        place: &'a Place,
        index: usize,
        rule: Option<&'a Rule>,
    ) -> Result<Self> {
        let column = source.columns[index].clone();
        let draft = Self {
            replaces: Some(index),
            stands_for: Some(index),
            in_declared_key: source.declared_key().contains(&index),
            ..Self::new(source, place, column, ValueSource::Copy(index))
        };
        draft.finish(rule)
    }

    /// The column that a rule adds.
    pub(crate) fn added_by(source: &'a TableDef, place: &'a Place, rule: &'a Rule) -> Result<Self> {
        let column = Column::new(place.new_column_id(rule.id), "", LogicalType::TEXT, "text", true);
        Self::new(source, place, column, ValueSource::Constant(None)).finish(Some(rule))
    }

    /// A copy of the source's column at `index`, for formulas to read.
    pub(crate) fn formula_input(source: &'a TableDef, place: &'a Place, index: usize) -> Self {
        let id = place.input_column_id(index);
        let column = Column { id, role: Role::Input, shard: None, ..source.columns[index].clone() };
        let mut draft = Self::new(source, place, column, ValueSource::Copy(index));
        draft.adapt_to_target();
        draft
    }

    fn new(source: &'a TableDef, place: &'a Place, column: Column, values: ValueSource) -> Self {
        Self {
            source,
            place,
            replaces: None,
            column,
            values,
            rule: None,
            stands_for: None,
            in_declared_key: false,
            formula_inputs: Vec::new(),
        }
    }

    fn finish(mut self, rule: Option<&'a Rule>) -> Result<Self> {
        self.rule = rule;
        if let Some(rule) = rule
            && let Some(target) = &rule.target
            && let Err(problem) = self.apply_rule(&rule.subject, target)
        {
            return Err(Error::config(format!(
                "map={}, for column {} of {}: {problem}",
                rule.id, self.column.name, self.source.name
            )));
        }
        self.column.shard = self.shard_value();
        self.adapt_to_target();
        Ok(self)
    }

    /// Applies the settings that act on every column. None of them makes two keys into one, and
    /// a rule's `type=` wins over them.
    pub(crate) fn follow(&mut self, conventions: &Conventions, is_in_key: bool) {
        if self.column.role == Role::Input {
            return;
        }
        conventions.rename_column(&mut self.column.name);
        let (ValueSource::Copy(index) | ValueSource::Retype(index)) = self.values else { return };
        if conventions.cuts_times && !is_in_key && self.column.logical.has_seven_digits() {
            self.values = ValueSource::Cut(index);
            self.cut_to_targets_digits();
        }
        if let Some(NumberType(number_type)) = &conventions.number_type
            && self.column.logical == LogicalType::Number
            && !(is_in_key && number_type.logical == LogicalType::Float64)
        {
            self.set_type(number_type.clone());
        }
    }

    /// As [`Column::shard`]. An apply keeps that of a column which the capture's rules have made.
    fn shard_value(&self) -> Option<String> {
        match &self.values {
            ValueSource::Constant(Some(text)) if self.in_declared_key => Some(text.clone()),
            ValueSource::Copy(index) | ValueSource::Retype(index)
                if self.replaces == Some(*index) =>
            {
                self.source.columns[*index].shard.clone()
            }
            _ => None,
        }
    }

    /// Gives the column each thing that the rule sets. The error is for the operator.
    fn apply_rule(&mut self, subject: &Subject, target: &RuleTarget) -> Result<(), String> {
        if let Some(new_name) = &target.column {
            self.column.name = match subject {
                Subject::Columns(old_name, _) => new_name.rename(old_name, &self.column.name),
                Subject::Table | Subject::NewColumn => new_name.pieces.concat(),
            };
        }
        if let Some(value) = &target.value {
            self.set_value(value)?;
        }
        if let Some(new_type) = self.new_type(target)? {
            self.set_type(new_type);
        }
        self.cut_to_targets_digits();
        self.check_constant()?;
        if let Some(in_key) = target.key {
            self.in_declared_key = in_key;
            if in_key {
                self.column.nullable = false;
            }
        }
        match target.identity {
            Some(true) => self.make_identity()?,
            Some(false) => self.column.identity = None,
            None => {}
        }
        Ok(())
    }

    /// Carries out `value=`.
    fn set_value(&mut self, value: &Value) -> Result<(), String> {
        let source_columns = &self.source.columns;
        self.column.role = Role::Copied;
        self.values = match value {
            Value::Constant(constant) => ValueSource::Constant(constant.clone()),
            Value::Cut => ValueSource::Cut(self.readable(self.replaces)?),
            Value::Hash(None) => ValueSource::Hash(self.readable(self.replaces)?),
            Value::Hash(Some(name)) => {
                ValueSource::Hash(self.readable(find_column(source_columns, name))?)
            }
            Value::Expression(tokens) => {
                let named_column = match tokens.as_slice() {
                    [only] => only.column(source_columns),
                    _ => None,
                };
                if named_column.is_none() {
                    return self.set_formula(tokens);
                }
                let index = self.readable(named_column)?;
                self.column = Column {
                    id: self.column.id,
                    name: std::mem::take(&mut self.column.name),
                    identity: None,
                    ..source_columns[index].clone()
                };
                ValueSource::Copy(index)
            }
        };
        self.stands_for = self.values.source_column();
        if let Some(index) = self.stands_for {
            self.column.nullable = source_columns[index].nullable;
            self.column.may_be_unchanged = source_columns[index].may_be_unchanged;
        } else {
            self.column.nullable = self.values == ValueSource::Constant(None);
            self.column.may_be_unchanged = false;
        }
        Ok(())
    }

    /// Makes this a column whose values the target computes.
    fn set_formula(&mut self, tokens: &[Token]) -> Result<(), String> {
        let source = self.source;
        let mut terms = Vec::new();
        let mut inputs = Vec::new();
        for token in tokens {
            match token.column(&source.columns) {
                Some(index) => {
                    inputs.push(self.readable(Some(index))?);
                    terms.push(Term::Input(self.place.input_column_id(index)));
                }
                None => terms.push(token.to_sql()),
            }
        }
        self.column.role = Role::Formula(terms);
        self.column.may_be_unchanged =
            inputs.iter().any(|&index| source.columns[index].may_be_unchanged);
        if !self.in_declared_key {
            self.column.nullable = true;
        }
        // A formula of a key column, and of nothing but the key, can go on serving as that column.
        let reads_only_key = inputs.iter().all(|index| source.key.contains(index));
        self.stands_for = self.replaces.filter(|own| reads_only_key && inputs.contains(own));
        self.values = ValueSource::Constant(None);
        self.formula_inputs = inputs;
        Ok(())
    }

    /// Checks that a value names a column of the source whose cells hold values, and returns it.
    fn readable(&self, index: Option<usize>) -> Result<usize, String> {
        match index {
            Some(index) if self.source.columns[index].role == Role::Copied => Ok(index),
            _ => Err("its value names no column that the source gives".to_owned()),
        }
    }

    /// The type that `type=`, `length=` and a hash make for the column. `None` if it keeps its own.
    fn new_type(&self, target: &RuleTarget) -> Result<Option<RuleType>, String> {
        let given = match (&target.column_type, &target.value) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(Value::Hash(_))) => Some(types::parse(HASH_TYPE)?),
            (None, _) => None,
        };
        let Some(length) = target.length else { return Ok(given) };
        let resized = match given {
            Some(given) => types::with_length(given.logical, &given.native, length)?,
            None => types::with_length(self.column.logical, &self.column.native, length)?,
        };
        Ok(Some(resized))
    }

    fn set_type(&mut self, new_type: RuleType) {
        if !matches!(new_type.logical, LogicalType::Text { .. }) {
            self.column.collation = None;
        }
        if !holds_whole_numbers(new_type.logical) {
            self.column.identity = None;
        }
        self.column.logical = new_type.logical;
        self.column.native = new_type.native;
        self.column.retyped = true;
        if let ValueSource::Copy(index) = self.values {
            self.values = ValueSource::Retype(index);
        }
    }

    /// With `value=cut`, a time keeps no more digits than the apply's target does.
    fn cut_to_targets_digits(&mut self) {
        use LogicalType::{Instant, Time, Timestamp, TimestampOffset};
        let keeps_fewer = matches!(self.place, Place::Apply(dialect) if dialect == "postgres");
        if keeps_fewer
            && matches!(self.values, ValueSource::Cut(_))
            && let Time { digits }
            | Timestamp { digits }
            | TimestampOffset { digits }
            | Instant { digits } = &mut self.column.logical
        {
            *digits = POSTGRES_SECOND_DIGITS.min(*digits);
        }
    }

    /// Checks that a constant is a value of the column's type.
    fn check_constant(&self) -> Result<(), String> {
        let ValueSource::Constant(Some(text)) = &self.values else { return Ok(()) };
        let logical = self.column.logical;
        let is_value = convert::retype(text, LogicalType::TEXT, logical)
            .is_some_and(|text| ColumnBuilder::new(logical).push_text(&text).is_some());
        if is_value { Ok(()) } else { Err(format!("'{text}' is no {}", self.column.native)) }
    }

    /// Carries out `identity=1`.
    fn make_identity(&mut self) -> Result<(), String> {
        if self.replaces.is_none() || !holds_whole_numbers(self.column.logical) {
            let problem = "only a column of the source that holds whole numbers can be an identity";
            return Err(problem.to_owned());
        }
        self.column.identity.get_or_insert(Identity { seed: 1, increment: 1 });
        self.column.nullable = false;
        Ok(())
    }

    /// Replaces a type that only the source's kind of database has, if the target is of another.
    fn adapt_to_target(&mut self) {
        let is_other_dialect =
            matches!(self.place, Place::Apply(dialect) if *dialect != self.source.dialect);
        if is_other_dialect && let Some(portable) = self.portable_type() {
            self.column.logical = portable;
            if let Some(index) = self.values.source_column() {
                self.values = ValueSource::Retype(index);
            }
        }
        // Only a plain copy still shows money as dollars and cents. Any other holds the amount.
        if !self.values.is_copy() {
            self.column.money_digits = None;
        }
    }

    /// A type that every database has, if the column's own is not one.
    fn portable_type(&self) -> Option<LogicalType> {
        match (self.column.logical, self.column.money_digits) {
            (LogicalType::Array { .. }, _) => Some(LogicalType::Json),
            (LogicalType::Variant, _) => Some(LogicalType::Text { max_chars: Some(16_384) }),
            (_, Some(scale)) if self.values.is_copy() => {
                Some(LogicalType::Decimal { precision: 19, scale })
            }
            _ => None,
        }
    }
}

fn holds_whole_numbers(logical: LogicalType) -> bool {
    matches!(logical.digits(), Some((_, 0)))
}
