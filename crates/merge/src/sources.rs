//! Sources and databases, and keeping a source's objects in step with its staging tables.

use std::collections::{BTreeMap, BTreeSet};

use piste_model::{Error, Result};
use piste_snowflake::{sql, typed_name};

use crate::Manager;
use crate::catalog::Listed;
use crate::names::{Object, ObjectKind, SourceName, checked};
use crate::registry::{Deployed, Source};
use crate::staging::{Field, Staging};

impl Manager<'_> {
    /// Deploys for new and altered staging tables, mends what is missing or stale, and retires what
    /// has gone. Returns what went wrong, by table.
    pub(crate) async fn reconcile(
        &mut self,
        source: &SourceName,
    ) -> Result<BTreeMap<String, Error>> {
        let known = self.store.registry.source(source)?.tables.clone();
        // A schema that this role cannot see would look empty.
        self.catalog.require_schema(source).await?;
        let listing = self.catalog.list(ObjectKind::Table, source).await?;
        let names: Vec<_> = listing
            .iter()
            .filter(|(_, listed)| listed.label.is_none())
            .map(|(name, _)| name.clone())
            .collect();
        let (columns, mut present) = (
            piste_snowflake::catalog::list(&self.link.session, &source.sql()).await?,
            BTreeMap::new(),
        );
        for name in names {
            let listed = columns.get(&name).map(|table| {
                table.columns.iter().map(|column| (column.name.clone(), column.spelled.clone()))
            });
            let unchanged = |deployed: &&Deployed| {
                listed.clone().is_some_and(|listed| {
                    deployed
                        .staging
                        .fields
                        .iter()
                        .map(|field| (field.name.clone(), field.kind.clone()))
                        .eq(listed)
                })
            };
            let table = source.object(&name);
            let fields = match known.get(&name).filter(unchanged) {
                Some(deployed) => Some(deployed.staging.fields.clone()),
                None => self.catalog.fields(&table).await?,
            };
            present.extend(fields.map(|fields| (name, Staging { table, fields })));
        }
        // First, since another table may have taken the name of one that was renamed.
        for (name, deployed) in &known {
            if present.get(name).is_none_or(|staging| staging.token() != deployed.staging.token()) {
                self.retire(deployed, true).await?;
            }
        }
        let mut problems = BTreeMap::new();
        for (name, staging) in present {
            if let Err(error) = self.keep_up(staging.clone()).await {
                problems.insert(name, self.unless_overtaken(&staging, error).await?);
            }
        }
        Ok(problems)
    }

    /// A statement fails if its staging table has just been altered. The next look mends that.
    pub(crate) async fn unless_overtaken(&self, seen: &Staging, error: Error) -> Result<Error> {
        let alike = |(now, then): (&Field, &Field)| now.name == then.name && now.kind == then.kind;
        let unaltered = self.catalog.fields(&seen.table).await?.is_some_and(|fields| {
            fields.len() == seen.fields.len() && fields.iter().zip(&seen.fields).all(alike)
        });
        Ok(match unaltered {
            true => error,
            false => Error::transient(format!(
                "{} was altered meanwhile, and is deployed again at the next look",
                seen.table
            )),
        })
    }

    async fn keep_up(&mut self, staging: Staging) -> Result<()> {
        let Some(old) = self.store.registry.deployed(&staging.table).cloned() else {
            if staging.lacks(&self.store.registry.source(&staging.table.within)?.settings).is_none()
            {
                self.deploy(&self.plan(&staging.table, staging.fields)?).await?;
                tracing::info!("found the staging table {}", staging.table);
            }
            return Ok(());
        };
        let new = Deployed { staging: staging.checked(&old.settings)?, ..old.clone() };
        let mut sound = new == old;
        for kind in ObjectKind::ALL {
            let lags = |listed: Listed| kind == ObjectKind::Stream && !listed.is_caught_up();
            if old.has(kind) && self.own(&old, kind).await?.is_none_or(lags) {
                tracing::warn!(
                    "{} is stale or missing, and is recovered from {}",
                    old.object(kind),
                    old.staging.table
                );
                sound = false;
            }
        }
        if sound { Ok(()) } else { self.deploy(&new).await }
    }

    pub(crate) async fn existing_fields(&self, table: &Object) -> Result<Vec<Field>> {
        self.catalog.fields(table).await?.ok_or_else(|| {
            Error::config(format!("{table} does not exist, or this role may not use it"))
        })
    }

    /// Deploys with the settings as they are now: for everything, a database, a source or a table.
    pub async fn deploy_all(
        &mut self,
        database: Option<&str>,
        schema: Option<&str>,
        table: Option<&str>,
    ) -> Result<Vec<String>> {
        let (mut sources, mut done, mut errors) =
            (self.sources_in(database)?, Vec::new(), Vec::new());
        if let Some((database, schema)) = database.zip(schema) {
            sources = vec![
                self.store.registry.source(&SourceName::typed(database, schema)?)?.name.clone(),
            ];
        } else if let Some(database) = database.filter(|_| sources.is_empty()) {
            return Err(Error::config(format!("no source is registered in {database}")));
        }
        for source in sources {
            let before = self.store.registry.source(&source)?.tables.clone();
            let (names, problems): (BTreeSet<_>, _) = match table {
                Some(table) => ([checked("table", table)?].into(), BTreeMap::new()),
                None => {
                    let problems = self.reconcile(&source).await?;
                    (
                        problems
                            .keys()
                            .chain(self.store.registry.source(&source)?.tables.keys())
                            .cloned()
                            .collect(),
                        problems,
                    )
                }
            };
            for name in names {
                let object = source.object(&name);
                let just_deployed =
                    table.is_none() && !before.contains_key(&name) && !problems.contains_key(&name);
                let deploy = async {
                    self.deploy(&self.plan(&object, self.existing_fields(&object).await?)?).await
                };
                match if just_deployed { Ok(()) } else { deploy.await } {
                    Ok(()) => done.push(object.to_string()),
                    Err(error) => errors.push(error),
                }
            }
        }
        Error::all(errors).map(|()| done)
    }

    pub(crate) fn sources_in(&self, database: Option<&str>) -> Result<Vec<SourceName>> {
        let database = database.map(|typed| checked("database", typed)).transpose()?;
        let names = self.store.registry.sources.iter().map(|source| source.name.clone());
        Ok(names
            .filter(|name| database.as_ref().is_none_or(|database| *database == name.database))
            .collect())
    }

    /// Safe to repeat: a source keeps its settings.
    pub async fn register_source(&mut self, name: &SourceName) -> Result<Vec<String>> {
        let registry = &mut self.store.registry;
        if registry.source(name).is_err() {
            registry.sources.push(Source {
                name: name.clone(),
                settings: registry.default.clone(),
                suspended: false,
                tables: Default::default(),
                retired: Default::default(),
                backup_schemas: Default::default(),
            });
            registry.check_schemas()?;
        }
        self.ensure_schema(name).await?;
        self.store.save().map(|()| vec![name.to_string()])
    }

    /// Staging tables, merge tables and backups stay.
    pub async fn remove_source(&mut self, name: &SourceName) -> Result<Vec<String>> {
        if self.store.registry.source(name).is_err() {
            return Ok(Vec::new());
        }
        self.drop_objects(name, &ObjectKind::DERIVED, None).await?;
        self.store.registry.sources.retain(|source| source.name != *name);
        self.store.save().map(|()| vec![name.to_string()])
    }

    /// `name` is an object's, or its staging table's.
    pub async fn drop_objects(
        &mut self,
        source: &SourceName,
        kinds: &[ObjectKind],
        name: Option<&str>,
    ) -> Result<Vec<String>> {
        let (name, mut done) = (name.map(|name| checked("name", name)).transpose()?, Vec::new());
        let is_named = |deployed: &Deployed| {
            name.as_ref().is_none_or(|name| {
                *name == deployed.staging.table.name
                    || kinds.iter().any(|&kind| deployed.object(kind).name == *name)
            })
        };
        let chosen: Vec<_> =
            self.store.registry.chosen(source, &[])?.into_iter().filter(is_named).collect();
        if let Some(name) = name.filter(|_| chosen.is_empty()) {
            return Err(Error::config(format!(
                "piste manages no such object named {name} for {source}, so nothing was dropped"
            )));
        }
        for mut deployed in chosen {
            deployed.dropped.extend(kinds);
            self.record(&deployed)?;
            self.set_task_running(&deployed, deployed.merges_by_itself()).await?;
            for &kind in kinds {
                done.extend(
                    self.drop_object(&deployed, kind)
                        .await?
                        .then(|| deployed.object(kind).to_string()),
                );
            }
        }
        Ok(done)
    }

    pub async fn create_database(&mut self, typed: &str) -> Result<Vec<String>> {
        let name = checked("database", typed)?;
        self.link
            .run(format!("CREATE DATABASE IF NOT EXISTS {}", sql::name(&name)))
            .await
            .map(|()| vec![name])
    }

    pub async fn delete_database(&mut self, typed: &str) -> Result<Vec<String>> {
        let name = checked("database", typed)?;
        if name == typed_name(&self.link.database) {
            return Err(Error::config(format!(
                "{name} is this process's dbname, and holds its statistics. Alter dbname first"
            )));
        }
        for source in self.sources_in(Some(typed))? {
            self.remove_source(&source).await?;
        }
        self.link
            .run(format!("DROP DATABASE IF EXISTS {}", sql::name(&name)))
            .await
            .map(|()| vec![name])
    }
}
