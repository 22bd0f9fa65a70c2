//! Applies rules to a table's definition. For each table and column, the first match decides.

use std::collections::BTreeSet;
use std::sync::Arc;

use piste_model::{
    Column, ColumnBuilder, Dialect, Error, Generated, Identity, LogicalType, Result, Role,
    TableDef, TableName, Term,
};

use crate::projection::Cell;
use crate::rule::{Outcome, Subject, Value, find_column};
use crate::types::{self, Spelled};
use crate::{Projection, Rule};

/// Where rules are applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Capture,
    /// For a target of this type.
    Apply(Dialect),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    rules: Vec<Rule>,
    place: Place,
}

impl Rule {
    fn covers(&self, table: &TableDef, index: usize) -> bool {
        match &self.subject {
            Subject::Table => true,
            Subject::Columns(name, tests) => {
                let column = &table.columns[index];
                column.role != Role::Input
                    && name.matches(&column.name)
                    && tests.iter().all(|test| test.passes(table, index))
            }
            Subject::NewColumn => false,
        }
    }

    fn rename(&self, name: &TableName) -> Option<TableName> {
        let (from, to) = (&self.tables, &self.target.as_ref()?.table);
        Some(TableName::new(
            to.schema.rename(&from.schema, &name.schema),
            to.table.rename(&from.table, &name.table),
        ))
    }
}

impl Mapping {
    pub fn new(mut rules: Vec<Rule>, place: Place) -> Self {
        rules.sort_by_key(|rule| rule.id);
        Self { rules, place }
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// The rules that match, up to the first for the whole table, which shadows all after it.
    fn rules_for(&self, name: &TableName) -> Vec<&Rule> {
        let mut rules: Vec<_> =
            self.rules.iter().filter(|rule| rule.tables.matches(name)).collect();
        rules.truncate(
            rules
                .iter()
                .position(|rule| rule.subject == Subject::Table)
                .map_or(usize::MAX, |last| last + 1),
        );
        rules
    }

    /// The rule that leaves the table out, if one does.
    pub fn excluded_by(&self, name: &TableName) -> Option<u32> {
        self.rules_for(name)
            .pop()
            .filter(|rule| rule.subject == Subject::Table && rule.target.is_none())
            .map(|rule| rule.id)
    }

    /// The rule that decides a column of the source.
    pub fn rule_for(&self, table: &TableDef, column: usize) -> Option<u32> {
        self.rules_for(&table.name)
            .iter()
            .find(|rule| rule.covers(table, column))
            .map(|rule| rule.id)
    }

    /// `None` if the table is excluded.
    pub fn project(&self, source: &Arc<TableDef>) -> Result<Option<Projection>> {
        if self.excluded_by(&source.name).is_some() {
            return Ok(None);
        }
        let rules = self.rules_for(&source.name);
        let mut draft =
            Draft { mapping: self, source, drafted: Vec::new(), inputs: BTreeSet::new() };
        for (index, column) in source.columns.iter().enumerate() {
            let rule = rules.iter().copied().find(|rule| rule.covers(source, index));
            if column.role == Role::Input || rule.is_none_or(|rule| rule.target.is_some()) {
                draft.add(Some(index), rule.filter(|_| column.role != Role::Input))?;
            }
        }
        for rule in rules.iter().filter(|rule| rule.subject == Subject::NewColumn) {
            draft.add(None, Some(rule))?;
        }
        let moves = |rule: &&Rule| {
            rule.rename(&source.name).is_some_and(|name| {
                name.to_string().to_lowercase() != source.name.to_string().to_lowercase()
            })
        };
        let whole = rules.last().copied().filter(|rule| rule.subject == Subject::Table);
        let table_rule =
            whole.or_else(|| draft.drafted.iter().filter_map(|column| column.rule).find(moves));
        draft.finish(table_rule).map(Some)
    }

    /// A line for each rule that decides nothing about these tables.
    pub fn idle_rules(&self, tables: &[Arc<TableDef>]) -> Vec<String> {
        let problem = |rule: &Rule| {
            let mut shadow = None;
            for table in tables.iter().filter(|table| rule.tables.matches(&table.name)) {
                let winners: Vec<_> = match rule.subject {
                    Subject::Columns(..) if self.excluded_by(&table.name).is_none() => {
                        let covered =
                            (0..table.columns.len()).filter(|&index| rule.covers(table, index));
                        covered.filter_map(|index| self.rule_for(table, index)).collect()
                    }
                    _ => self
                        .rules_for(&table.name)
                        .last()
                        .map(|last| last.id.min(rule.id))
                        .into_iter()
                        .collect(),
                };
                if winners.contains(&rule.id) {
                    return None;
                }
                shadow = shadow.or(winners.first().copied());
            }
            Some(match shadow {
                Some(earlier) => format!(
                    "map={} is shadowed by map={earlier}: the first matching rule wins",
                    rule.id
                ),
                None => format!("map={} matches nothing", rule.id),
            })
        };
        self.rules.iter().filter_map(problem).collect()
    }

    /// Ids of columns that rules make. They stay clear of the source's, and of the other place's.
    fn own_id(&self, input: bool, number: u32) -> u32 {
        (1 + u32::from(input) + 2 * u32::from(self.place != Place::Capture)) << 24 | number
    }
}

struct Drafted<'a> {
    column: Column,
    cell: Cell,
    rule: Option<&'a Rule>,
    /// The source's column whose values tell the same rows apart.
    stands_for: Option<usize>,
    declared_key: bool,
}

struct Draft<'a> {
    mapping: &'a Mapping,
    source: &'a Arc<TableDef>,
    drafted: Vec<Drafted<'a>>,
    /// The source's columns that formulas read.
    inputs: BTreeSet<usize>,
}

impl<'a> Draft<'a> {
    fn add(&mut self, own: Option<usize>, rule: Option<&'a Rule>) -> Result<()> {
        let id = self.mapping.own_id(false, rule.map_or(0, |rule| rule.id));
        let mut new = Drafted {
            column: own.map_or_else(
                || Column::new(id, "", LogicalType::TEXT, "text", true),
                |index| self.source.columns[index].clone(),
            ),
            cell: own.map_or(Cell::Constant(None), Cell::Copy),
            rule,
            stands_for: own,
            declared_key: own.is_some_and(|index| self.source.declared_key().contains(&index)),
        };
        if let Some((rule, outcome)) = rule.and_then(|rule| Some((rule, rule.target.as_ref()?))) {
            self.shape(&mut new, own, rule, outcome).map_err(|problem| {
                Error::config(format!(
                    "map={}, for column {} of {}: {problem}",
                    rule.id, new.column.name, self.source.name
                ))
            })?;
        }
        self.adapt(&mut new);
        self.drafted.push(new);
        Ok(())
    }

    fn shape(
        &mut self,
        new: &mut Drafted<'_>,
        own: Option<usize>,
        rule: &Rule,
        outcome: &Outcome,
    ) -> Result<(), String> {
        match (&rule.subject, &outcome.column) {
            (Subject::Columns(from, _), Some(to)) => {
                new.column.name = to.rename(from, &new.column.name)
            }
            (_, Some(name)) => new.column.name = name.0.concat(),
            (_, None) => {}
        }
        let implied = outcome
            .value
            .as_ref()
            .map(|value| self.give_value(new, own, value))
            .transpose()?
            .flatten();
        let mut kind = outcome.kind.clone().or(implied);
        if let Some(length) = outcome.length {
            let logical = kind.as_ref().map_or(new.column.logical, |kind| kind.logical);
            let native = kind.as_ref().map_or(new.column.native.as_str(), |kind| &kind.native);
            let base = native.split('(').next().unwrap_or_default();
            kind = Some(
                types::with_length(logical, base, length)
                    .ok_or(format!("{native} has no length"))??,
            );
        }
        let column = &mut new.column;
        if let Some(Spelled { logical, native }) = kind {
            column.collation.take_if(|_| !matches!(logical, LogicalType::Text { .. }));
            column.identity.take_if(|_| logical.digits().is_none_or(|(_, scale)| scale > 0));
            (column.logical, column.native, column.retyped) = (logical, native, true);
            if let Cell::Copy(index) = new.cell {
                new.cell = Cell::Retype(index);
            }
        }
        if let Cell::Constant(Some(text)) = &new.cell {
            let fitting = crate::convert::retype(text, LogicalType::TEXT, column.logical);
            fitting
                .and_then(|text| ColumnBuilder::new(column.logical).push_text(&text))
                .ok_or(format!("'{text}' is no {}", column.native))?;
        }
        new.declared_key = outcome.key.unwrap_or(new.declared_key);
        column.nullable &= outcome.key != Some(true);
        if let Some(wanted) = outcome.identity {
            if wanted
                && (own.is_none() || column.logical.digits().is_none_or(|(_, scale)| scale > 0))
            {
                return Err(
                    "only a column of the source that holds whole numbers can be an identity"
                        .into(),
                );
            }
            column.identity =
                wanted.then(|| column.identity.unwrap_or(Identity { seed: 1, increment: 1 }));
            column.nullable &= !wanted;
        }
        Ok(())
    }

    /// Returns the type that the value implies.
    fn give_value(
        &mut self,
        new: &mut Drafted<'_>,
        own: Option<usize>,
        value: &Value,
    ) -> Result<Option<Spelled>, String> {
        let columns = &self.source.columns;
        let copied = |index: Option<usize>| match index {
            Some(index) if columns[index].role == Role::Copied => Ok(index),
            _ => Err("its value names no column that the source gives".to_owned()),
        };
        let mut implied = None;
        new.column.role = Role::Copied;
        new.cell = match value {
            Value::Constant(constant) => Cell::Constant(constant.clone()),
            Value::Cut => Cell::Cut(copied(own)?),
            Value::Hash(name) => {
                implied = Some(types::parse("varchar(64)")?);
                Cell::Hash(copied(name.as_ref().map_or(own, |name| find_column(columns, name)))?)
            }
            Value::Expression(tokens)
                if tokens.len() == 1 && tokens[0].column(columns).is_some() =>
            {
                let index = copied(tokens[0].column(columns))?;
                let Drafted { column, .. } = new;
                *column = Column {
                    id: column.id,
                    name: std::mem::take(&mut column.name),
                    identity: None,
                    ..columns[index].clone()
                };
                Cell::Copy(index)
            }
            Value::Expression(tokens) => {
                let read = tokens
                    .iter()
                    .filter_map(|token| token.column(columns))
                    .map(|index| copied(Some(index)));
                let read = read.collect::<Result<Vec<_>, _>>()?;
                let input = |index: usize| Term::Input(self.mapping.own_id(true, index as u32));
                new.column.role = Role::Formula(
                    tokens
                        .iter()
                        .map(|token| token.column(columns).map_or_else(|| token.sql(), input))
                        .collect(),
                );
                new.column.elidable = read.iter().any(|&index| columns[index].elidable);
                new.column.nullable |= !new.declared_key;
                new.stands_for = own.filter(|own| {
                    read.contains(own) && read.iter().all(|index| self.source.key.contains(index))
                });
                self.inputs.extend(read);
                new.cell = Cell::Constant(None);
                return Ok(None);
            }
        };
        new.stands_for = new.cell.source();
        new.column.nullable = new
            .stands_for
            .map_or(new.cell == Cell::Constant(None), |index| columns[index].nullable);
        new.column.elidable = new.stands_for.is_some_and(|index| columns[index].elidable);
        Ok(implied)
    }

    /// Types that only the source's kind of database has.
    fn adapt(&self, new: &mut Drafted<'_>) {
        let foreign =
            matches!(&self.mapping.place, Place::Apply(dialect) if *dialect != self.source.dialect);
        let logical = match (new.column.logical, new.column.money_digits) {
            _ if !foreign => None,
            (LogicalType::Array { .. }, _) => Some(LogicalType::Json),
            (LogicalType::Variant, _) => Some(LogicalType::Text { max_chars: Some(16_384) }),
            (_, Some(scale)) if matches!(new.cell, Cell::Copy(_)) => {
                Some(LogicalType::Decimal { precision: 19, scale })
            }
            _ => None,
        };
        if let Some(logical) = logical {
            new.column.logical = logical;
            new.cell = new.cell.source().map_or(new.cell.clone(), Cell::Retype);
        }
        // Any cell but a copy holds the amount.
        new.column.money_digits.take_if(|_| !matches!(new.cell, Cell::Copy(_)));
    }

    /// The generated columns that a target can still compute: rules have left them and their
    /// inputs alone.
    fn generated(&self) -> Vec<Generated> {
        let untouched = |id: u32| {
            let index = self.source.columns.iter().position(|column| column.id == id);
            index.is_some_and(|index| {
                let is_copy = |new: &Drafted<'_>| {
                    new.cell == Cell::Copy(index) && new.column == self.source.columns[index]
                };
                self.drafted.iter().any(is_copy)
            })
        };
        let rules = self.mapping.rules_for(&self.source.name);
        let computable = |generated: &&Generated| {
            let Column { id, name, .. } = &generated.column;
            let is_logged = self.source.columns.iter().any(|column| column.id == *id);
            let has_rule = rules.iter().any(
                |rule| matches!(&rule.subject, Subject::Columns(pattern, _) if pattern.matches(name)),
            );
            let name_is_taken = self.drafted.iter().any(|new| new.column.name == *name);
            let stays = if is_logged { untouched(*id) } else { !has_rule && !name_is_taken };
            stays && generated.inputs.iter().all(|&input| untouched(input))
        };
        self.source.generated.iter().filter(computable).cloned().collect()
    }

    fn finish(mut self, table_rule: Option<&Rule>) -> Result<Projection> {
        let source = self.source;
        let refuse = |problem: String| {
            Err(Error::config(format!("the rules for {} {problem}", source.name)))
        };
        let indices = |wanted: &dyn Fn(&Drafted<'_>) -> bool| {
            (0..self.drafted.len()).filter(|&i| wanted(&self.drafted[i])).collect::<Vec<_>>()
        };
        let standing_for =
            |index: &usize| self.drafted.iter().position(|new| new.stands_for == Some(*index));
        let mut declared: Vec<_> = source
            .declared_key()
            .iter()
            .filter_map(standing_for)
            .filter(|&i| self.drafted[i].declared_key)
            .collect();
        declared.extend(
            indices(&|new| new.declared_key)
                .into_iter()
                .filter(|index| !declared.contains(index))
                .collect::<Vec<_>>(),
        );
        let kept: Option<Vec<_>> = source.key.iter().map(standing_for).collect();
        let needs_old_rows = kept.is_none();
        let constant = |&index: &usize| matches!(self.drafted[index].cell, Cell::Constant(Some(_)));
        let key = match kept.filter(|key| !key.is_empty()) {
            Some(key) => key.into_iter().chain(declared.iter().copied().filter(constant)).collect(),
            // A key that has lost a column no longer tells rows apart.
            None if !self
                .drafted
                .iter()
                .any(|new| new.rule.and_then(|rule| rule.target.as_ref()?.key) == Some(true)) =>
            {
                declared.clear();
                Vec::new()
            }
            None => declared.clone(),
        };
        if needs_old_rows && self.mapping.place != Place::Capture {
            return refuse("leave out or replace a column of its key, and the trail has no old rows to find its rows by. Put these rules on the capture".into());
        }
        if indices(&|new| new.column.role == Role::Copied).is_empty() {
            return refuse("leave it no column of the source".into());
        }
        for &index in &self.inputs {
            let column = &source.columns[index];
            let hidden =
                |new: &Drafted<'_>| new.column.id == column.id && matches!(new.cell, Cell::Hash(_));
            let kept = self.drafted.iter().any(|new| new.column.id == column.id && !hidden(new));
            if self.mapping.place == Place::Capture && !kept {
                return refuse(format!(
                    "keep {} out of the trail, so no function of the target can read it",
                    column.name
                ));
            }
            let column = Column {
                id: self.mapping.own_id(true, index as u32),
                role: Role::Input,
                ..column.clone()
            };
            let mut input = Drafted {
                column,
                cell: Cell::Copy(index),
                rule: None,
                stands_for: None,
                declared_key: false,
            };
            self.adapt(&mut input);
            self.drafted.push(input);
        }
        let same_key = BTreeSet::from_iter(&key) == BTreeSet::from_iter(&declared);
        let table = TableDef {
            name: table_rule
                .and_then(|rule| rule.rename(&source.name))
                .unwrap_or_else(|| source.name.clone()),
            columns: self.drafted.iter().map(|new| new.column.clone()).collect(),
            key,
            declared_key: (!same_key).then_some(declared),
            generated: self.generated(),
            ..TableDef::clone(source)
        };
        Ok(Projection {
            source: source.clone(),
            table: Arc::new(table),
            table_rule: table_rule.map(|rule| rule.id),
            column_rules: self.drafted.iter().map(|new| new.rule.map(|rule| rule.id)).collect(),
            needs_old_rows,
            cells: self.drafted.into_iter().map(|new| new.cell).collect(),
        })
    }
}
