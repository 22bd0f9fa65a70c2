//! Applies rules to a table's definition. For each table and column, the first match decides.

use std::sync::Arc;

use piste_model::{Result, TableDef, TableName};

use crate::rule::Subject;
use crate::{Conventions, Place, Projection, Rule, table_draft};

/// The rules of one capture or apply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// In the order of their ids.
    rules: Vec<Rule>,
    place: Place,
    conventions: Conventions,
}

impl Mapping {
    pub fn new(mut rules: Vec<Rule>, place: Place) -> Self {
        rules.sort_by_key(|rule| rule.id);
        Self { rules, place, conventions: Conventions::default() }
    }

    #[must_use]
    pub fn with_conventions(self, conventions: Conventions) -> Self {
        Self { conventions, ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// The rules that match, up to the first for the whole table, which shadows all after it.
    fn rules_for(&self, name: &TableName) -> Vec<&Rule> {
        let mut rules = Vec::new();
        for rule in self.rules.iter().filter(|rule| rule.tables.matches(name)) {
            rules.push(rule);
            if rule.is_for_whole_table() {
                break;
            }
        }
        rules
    }

    /// The id of the rule that leaves the table out, if one does.
    pub fn excluded_by(&self, name: &TableName) -> Option<u32> {
        let last = self.rules_for(name).pop()?;
        if last.is_for_whole_table() && last.excludes() { Some(last.id) } else { None }
    }

    /// The id of the rule that decides a column of the source, if one does.
    pub fn rule_for(&self, table: &TableDef, column: usize) -> Option<u32> {
        let rules = self.rules_for(&table.name);
        let rule = rules.iter().find(|rule| rule.matches_column(table, column))?;
        Some(rule.id)
    }

    /// What the rules make of a table. `None` if they leave it out.
    pub fn project(&self, source: &Arc<TableDef>) -> Result<Option<Projection>> {
        if self.excluded_by(&source.name).is_some() {
            return Ok(None);
        }
        let rules = self.rules_for(&source.name);
        Ok(Some(table_draft::project(source, &rules, &self.place, &self.conventions)?))
    }

    /// The table under the name that the rules give it, with its columns as they are. This serves
    /// where [`Self::project`] fails.
    pub fn rename_only(&self, source: &Arc<TableDef>) -> Projection {
        let name = table_draft::table_name(source, &self.rules_for(&source.name), &self.place);
        let name = self.conventions.table_name(name);
        let table = Arc::new(TableDef { name, ..TableDef::clone(source) });
        Projection::selecting(source.clone(), table, &Vec::from_iter(0..source.columns.len()))
    }

    /// A warning for each rule that decides nothing about any of these tables.
    pub fn unused_rules(&self, tables: &[Arc<TableDef>]) -> Vec<String> {
        self.rules.iter().filter_map(|rule| self.why_idle(rule, tables)).collect()
    }

    /// The warning for one rule. `None` if it decides something.
    fn why_idle(&self, rule: &Rule, tables: &[Arc<TableDef>]) -> Option<String> {
        let mut winners = Vec::new();
        for table in tables.iter().filter(|table| rule.tables.matches(&table.name)) {
            winners.extend(self.winners(rule, table));
            if winners.contains(&rule.id) {
                return None;
            }
        }
        let id = rule.id;
        Some(match winners.first() {
            Some(earlier) => {
                format!("map={id} is shadowed by map={earlier}: the first matching rule wins")
            }
            None => format!("map={id} matches nothing"),
        })
    }

    /// For each thing that `rule` matches in this table: the id of the rule that decides it.
    fn winners(&self, rule: &Rule, table: &TableDef) -> Vec<u32> {
        let is_excluded = self.excluded_by(&table.name).is_some();
        if matches!(rule.subject, Subject::Columns(..)) && !is_excluded {
            let matched =
                (0..table.columns.len()).filter(|&index| rule.matches_column(table, index));
            return matched.filter_map(|index| self.rule_for(table, index)).collect();
        }
        // Only an earlier rule for the whole table can win, and that would be the last in force.
        match self.rules_for(&table.name).last() {
            Some(last) => vec![last.id.min(rule.id)],
            None => Vec::new(),
        }
    }
}
