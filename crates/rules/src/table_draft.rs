//! Puts a mapped table together: its columns, its name, its key and its generated columns.

use std::collections::BTreeSet;
use std::sync::Arc;

use piste_model::{Error, Generated, Result, Role, TableDef, TableName};

use crate::column_draft::ColumnDraft;
use crate::projection::ValueSource;
use crate::rule::Subject;
use crate::{Conventions, Place, Projection, Rule};

/// Maps a table. `rules` are those in force for it, in order, and do not leave it out.
pub(crate) fn project(
    source: &Arc<TableDef>,
    rules: &[&Rule],
    place: &Place,
    conventions: &Conventions,
) -> Result<Projection> {
    let mut draft = TableDraft { source, rules, place, columns: Vec::new() };
    draft.add_source_columns()?;
    draft.add_new_columns()?;
    let keys = draft.keys();
    if keys.needs_old_rows && *place != Place::Capture {
        return Err(draft.error(
            "leave out or replace a column of its key, and the trail has no old rows to find its \
             rows by. Put these rules on the capture",
        ));
    }
    if !draft.columns.iter().any(|draft| draft.column.role == Role::Copied) {
        return Err(draft.error("leave it no column of the source"));
    }
    for (index, column) in draft.columns.iter_mut().enumerate() {
        column.follow(conventions, keys.key.contains(&index) || keys.declared.contains(&index));
    }
    draft.add_formula_inputs()?;
    Ok(draft.into_projection(keys, conventions))
}

/// The name that these rules give the table.
pub(crate) fn table_name(source: &Arc<TableDef>, rules: &[&Rule], place: &Place) -> TableName {
    let mut draft = TableDraft { source, rules, place, columns: Vec::new() };
    // A rule for a column may name the table too, so take the columns as far as they can be made.
    let _ = draft.add_source_columns().and_then(|()| draft.add_new_columns());
    draft.name()
}

/// A mapped table, while it is being put together.
struct TableDraft<'a> {
    source: &'a Arc<TableDef>,
    rules: &'a [&'a Rule],
    place: &'a Place,
    columns: Vec<ColumnDraft<'a>>,
}

/// The keys of a mapped table, as indices into its columns.
struct Keys {
    /// The columns by which rows are found.
    key: Vec<usize>,
    /// The primary key that a created table gets.
    declared: Vec<usize>,
    /// The source's key has lost a column, so each change must bring its whole old row.
    needs_old_rows: bool,
}

impl<'a> TableDraft<'a> {
    fn error(&self, problem: &str) -> Error {
        Error::config(format!("the rules for {} {problem}", self.source.name))
    }

    /// Adds each column of the source that no rule leaves out.
    fn add_source_columns(&mut self) -> Result<()> {
        for (index, column) in self.source.columns.iter().enumerate() {
            // An input of one of the capture's formulas passes through an apply's rules untouched.
            let rule = match column.role {
                Role::Input => None,
                _ => {
                    self.rules.iter().copied().find(|rule| rule.matches_column(self.source, index))
                }
            };
            if !rule.is_some_and(Rule::excludes) {
                self.columns.push(ColumnDraft::from_source(self.source, self.place, index, rule)?);
            }
        }
        Ok(())
    }

    fn add_new_columns(&mut self) -> Result<()> {
        for rule in self.rules {
            if rule.subject == Subject::NewColumn {
                self.columns.push(ColumnDraft::added_by(self.source, self.place, rule)?);
            }
        }
        Ok(())
    }

    /// Adds a copy of each source column that a formula reads.
    fn add_formula_inputs(&mut self) -> Result<()> {
        let inputs: BTreeSet<usize> =
            self.columns.iter().flat_map(|draft| &draft.formula_inputs).copied().collect();
        for index in inputs {
            let input = &self.source.columns[index];
            let is_in_trail = self.columns.iter().any(|draft| {
                draft.column.id == input.id && !matches!(draft.values, ValueSource::Hash(_))
            });
            // The copy would put values in the trail that the rules are there to hide.
            if *self.place == Place::Capture && !is_in_trail {
                return Err(self.error(&format!(
                    "keep {} out of the trail, so no function of the target can read it",
                    input.name
                )));
            }
            self.columns.push(ColumnDraft::formula_input(self.source, self.place, index));
        }
        Ok(())
    }

    /// The index of the column that tells the same rows apart as this one of the source.
    fn standing_for(&self, source_index: usize) -> Option<usize> {
        self.columns.iter().position(|draft| draft.stands_for == Some(source_index))
    }

    fn keys(&self) -> Keys {
        let declared = self.declared_key();
        let source_key: Option<Vec<usize>> =
            self.source.key.iter().map(|&index| self.standing_for(index)).collect();
        let needs_old_rows = source_key.is_none();
        if let Some(mut key) = source_key
            && !key.is_empty()
        {
            // A constant in the declared key tells this source's rows from those of another.
            for &index in &declared {
                if matches!(self.columns[index].values, ValueSource::Constant(Some(_))) {
                    key.push(index);
                }
            }
            return Keys { key, declared, needs_old_rows };
        }
        // A constant tells no row of this source from another.
        let adds_to_key = |draft: &ColumnDraft<'_>| {
            draft.rule.is_some_and(Rule::declares_key) && draft.column.shard.is_none()
        };
        if self.columns.iter().any(adds_to_key) {
            return Keys { key: declared.clone(), declared, needs_old_rows };
        }
        // There was no key, or it has lost a column and no longer tells rows apart.
        Keys { key: Vec::new(), declared: Vec::new(), needs_old_rows }
    }

    /// What is left of the source's declared key, in its order, and then what rules add to it.
    fn declared_key(&self) -> Vec<usize> {
        let mut declared = Vec::new();
        for &source_index in self.source.declared_key() {
            if let Some(index) = self.standing_for(source_index)
                && self.columns[index].in_declared_key
            {
                declared.push(index);
            }
        }
        for (index, draft) in self.columns.iter().enumerate() {
            if draft.in_declared_key && !declared.contains(&index) {
                declared.push(index);
            }
        }
        declared
    }

    /// The rule that names the table: one for the whole table, or else the first column's rule that
    /// moves it to another name.
    fn table_rule(&self) -> Option<&'a Rule> {
        if let Some(last) = self.rules.last()
            && last.is_for_whole_table()
        {
            return Some(last);
        }
        let old_name = &self.source.name;
        let moves_table = |rule: &&Rule| {
            rule.new_table_name(old_name).is_some_and(|new_name| {
                new_name.to_string().to_lowercase() != old_name.to_string().to_lowercase()
            })
        };
        self.columns.iter().filter_map(|draft| draft.rule).find(moves_table)
    }

    /// Whether a target can still compute a generated column: rules have left it and its inputs
    /// alone.
    fn can_still_generate(&self, generated: &Generated) -> bool {
        if !generated.inputs.iter().all(|&input| self.is_untouched(input)) {
            return false;
        }
        let column = &generated.column;
        let is_logged = self.source.columns.iter().any(|logged| logged.id == column.id);
        if is_logged {
            return self.is_untouched(column.id);
        }
        let has_rule = self.rules.iter().any(|rule| match &rule.subject {
            Subject::Columns(name, _) => name.matches(&column.name),
            Subject::Table | Subject::NewColumn => false,
        });
        let name_is_taken = self.columns.iter().any(|draft| draft.column.name == column.name);
        !has_rule && !name_is_taken
    }

    /// Whether the source's column with this id keeps its definition and its values.
    fn is_untouched(&self, id: u32) -> bool {
        let source_columns = &self.source.columns;
        let Some(index) = source_columns.iter().position(|column| column.id == id) else {
            return false;
        };
        self.columns.iter().any(|draft| {
            draft.values == ValueSource::Copy(index) && draft.column == source_columns[index]
        })
    }

    fn name(&self) -> TableName {
        let new_name = self.table_rule().and_then(|rule| rule.new_table_name(&self.source.name));
        new_name.unwrap_or_else(|| self.source.name.clone())
    }

    fn into_projection(self, keys: Keys, conventions: &Conventions) -> Projection {
        let source = self.source;
        let table_rule = self.table_rule();
        let generated = source.generated.iter().filter(|column| self.can_still_generate(column));
        let mut generated: Vec<_> = generated.cloned().collect();
        for Generated { column, .. } in &mut generated {
            conventions.rename_column(&mut column.name);
        }
        let keys_agree = BTreeSet::from_iter(&keys.key) == BTreeSet::from_iter(&keys.declared);
        let table = TableDef {
            name: conventions.table_name(self.name()),
            columns: self.columns.iter().map(|draft| draft.column.clone()).collect(),
            key: keys.key,
            declared_key: if keys_agree { None } else { Some(keys.declared) },
            generated,
            ..TableDef::clone(source)
        };
        Projection {
            source: source.clone(),
            table: table.share_with(source),
            table_rule: table_rule.map(|rule| rule.id),
            column_rules: self.columns.iter().map(|draft| draft.rule.map(|rule| rule.id)).collect(),
            needs_old_rows: keys.needs_old_rows,
            values: self.columns.into_iter().map(|draft| draft.values).collect(),
        }
    }
}
