//! Puts a plan in words, and in JSON.

use indicatif::HumanBytes;
use piste_apply_loop::Routes;
use piste_databases::Role;
use piste_home::Settings;
use piste_model::Result;
use serde_json::{Value, json};

use super::plan::Plan;
use crate::prepare::warehouse_cost;
use crate::preview_apply::{self, TablePreview};
use crate::preview_capture::{self, CapturePreview};

/// With more tables than this, their columns are listed only by `preview=1`.
const MAX_TABLES_WITH_COLUMNS: usize = 30;

pub(super) struct Summary<'a> {
    plan: &'a Plan,
    source_tables: Vec<CapturePreview>,
    target_tables: Vec<TablePreview>,
    load_bytes: u64,
    /// What the application will notice, if the capture is new.
    effects: &'static [&'static str],
    notices: Vec<String>,
}

impl<'a> Summary<'a> {
    pub(super) fn of(plan: &'a Plan) -> Result<Self> {
        let routes = Routes::new(&plan.apply);
        // What is wrong with a table's rules is among the plan's problems.
        let mut tables = plan.tables.clone();
        tables.retain(|table| routes.of(table).is_none_or(|route| route.check_fit().is_ok()));
        let mut notices = plan.notices.clone();
        notices.extend(warehouse_cost(&plan.apply.settings)?.map(|(_, note)| note));
        if plan.apply.settings.get("applymode") == Some("staging") {
            notices.push(
                "Staging tables need a merge controller: piste prepare process=merge id=1, with the target's URL".to_owned(),
            );
        }
        let source = plan.source.as_ref();
        let source_tables =
            source.and_then(|source| preview_capture::preview_tables(&plan.capture, source).ok());
        let effects = plan.capture.settings.source_traits()?.effects_of_capturing;
        Ok(Self {
            plan,
            source_tables: source_tables.unwrap_or_default(),
            target_tables: preview_apply::preview_tables(&plan.apply, &routes, &tables)?,
            load_bytes: source
                .map_or(0, |source| preview_capture::load_bytes(&plan.capture, source)),
            effects: if plan.is_new_capture { effects } else { &[] },
            notices,
        })
    }

    pub(super) fn json(&self) -> Value {
        let Plan { capture, apply, is_new_capture, is_new_apply, .. } = self.plan;
        json!({
            "capture": { "id": capture.id, "name": apply.capture_name, "new": is_new_capture },
            "apply": { "id": apply.id, "new": is_new_apply },
            "source_tables": self.source_tables,
            "target_tables": self.target_tables,
            "trail_bytes": self.load_bytes,
            "effects": self.effects,
            "notices": self.notices,
        })
    }

    pub(super) fn text(&self) -> String {
        let plan = self.plan;
        let mut parts = vec![format!(
            "From {}\nTo   {}",
            describe(&plan.capture.settings),
            describe(&plan.apply.settings)
        )];
        if self.source_tables.is_empty() {
            return parts.join("\n\n");
        }
        parts.push(preview_capture::text_table(&self.source_tables));
        if self.target_tables.len() <= MAX_TABLES_WITH_COLUMNS
            || plan.action == super::Action::Preview
        {
            parts.push(preview_apply::text_table(&self.target_tables));
        } else {
            parts.push(preview_apply::names_table(&self.target_tables));
            parts.push("preview=1 also lists each column's name and type.".to_owned());
        }
        parts.extend(list("What the application will notice", self.effects));
        parts.extend(list("Worth knowing", &self.notices));
        parts.extend(list("The steps", &self.steps()));
        parts.join("\n\n") + "\n"
    }

    fn steps(&self) -> Vec<String> {
        let plan = self.plan;
        let mut steps = Vec::new();
        for role in
            [Role::Source, Role::Target].into_iter().filter(|role| plan.unprepared.contains(role))
        {
            steps.push(format!("Prepare the {role}, which gets a schema named piste"));
        }
        let (capture, apply) = (plan.capture.id, plan.apply.id);
        let name = &plan.apply.capture_name;
        steps.push(if plan.is_new_capture {
            format!("Store capture {capture}, named {name}")
        } else {
            format!("Use capture {capture}, named {name}, which exists")
        });
        steps.push(if plan.is_new_apply {
            let disk = match self.load_bytes {
                0 => String::new(),
                bytes => format!(
                    ". By the source's statistics, the load needs up to {} of disk here",
                    HumanBytes(bytes)
                ),
            };
            format!("Store apply {apply}, which creates missing schemas and tables{disk}")
        } else {
            format!("Use apply {apply}, which exists")
        });
        steps
    }
}

fn describe(settings: &Settings) -> String {
    let product = settings.database_type().map(|database| database.title).unwrap_or_default();
    let [database, user] = ["dbname", "user"].map(|name| settings.get(name).unwrap_or_default());
    format!(
        "{product} database {database} at {}, as {user}",
        settings.server_name().unwrap_or_default()
    )
}

fn list(title: &str, items: &[impl AsRef<str>]) -> Option<String> {
    let lines: Vec<_> = items.iter().map(|item| format!("\n  - {}", item.as_ref())).collect();
    (!lines.is_empty()).then(|| format!("{title}:{}", lines.concat()))
}
