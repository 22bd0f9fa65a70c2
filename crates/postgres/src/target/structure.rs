//! Follows a PostgreSQL source's new enum labels and its partitions, in a target that has those enums
//! and partitioned tables. A table that piste creates has neither.

use piste_home::POSTGRES;
use piste_model::{EnumType, Partition, Partitioning, Result, TableDef, TableName};

use super::session::TargetSession;
use crate::catalog::queries::{MAX_PARTITIONS, partition_key};
use crate::sql;

/// Adds those of the definition's labels and partitions that the target lacks.
pub(super) async fn add_labels_and_partitions(
    session: &mut TargetSession,
    table: &TableDef,
) -> Result<()> {
    if table.dialect != POSTGRES {
        return Ok(());
    }
    for wanted in &table.enums {
        add_labels(session, wanted).await?;
    }
    if let Some(partitioning) = &table.partitioning {
        add_partitions(session, &table.name, partitioning).await?;
    }
    Ok(())
}

/// Runs DDL that the table's rows may not need. If they do, the first such row suspends the table.
async fn run_or_warn(session: &mut TargetSession, statement: &str, what: String) -> Result<()> {
    match session.run_ddl(statement).await {
        Ok(()) => tracing::info!("added {what}"),
        Err(error) if error.is_transient() => return Err(error),
        Err(error) => {
            tracing::warn!("cannot add {what}: {error}. To add it by hand, run: {statement}")
        }
    }
    Ok(())
}

async fn add_labels(session: &mut TargetSession, wanted: &EnumType) -> Result<()> {
    let query = format!(
        "SELECT enumlabel FROM pg_enum JOIN pg_type t ON t.oid = enumtypid \
         JOIN pg_namespace n ON n.oid = typnamespace WHERE nspname = {} AND typname = {} \
         ORDER BY enumsortorder",
        sql::literal(&wanted.name.schema),
        sql::literal(&wanted.name.table)
    );
    let existing = session.client.texts::<1>(&query).await?.concat();
    for statement in label_statements(wanted, &existing) {
        run_or_warn(session, &statement, format!("a label to {}", wanted.name)).await?;
    }
    Ok(())
}

/// The statements that add the missing labels, each at its place. There are none if the target has
/// no such enum.
fn label_statements(wanted: &EnumType, existing: &[String]) -> Vec<String> {
    if existing.is_empty() {
        return Vec::new();
    }
    let mut statements = Vec::new();
    for (index, label) in wanted.labels.iter().enumerate() {
        if existing.contains(label) {
            continue;
        }
        let place = match wanted.labels[index..].iter().find(|later| existing.contains(later)) {
            Some(next) => format!(" BEFORE {}", sql::literal(next)),
            None => String::new(),
        };
        statements.push(format!(
            "ALTER TYPE {} ADD VALUE {}{place}",
            sql::table(&wanted.name),
            sql::literal(label)
        ));
    }
    statements
}

fn oid_of(name: &TableName) -> String {
    format!("to_regclass({})", sql::literal(&sql::table(name)))
}

/// A rule may have moved the table to another schema, and its partitions go with it.
fn name_in_target(table: &TableName, partition: &Partition, name: &TableName) -> TableName {
    if partition.is_beside_table {
        TableName::new(&table.schema, &name.table)
    } else {
        name.clone()
    }
}

/// Detaches the partitions that the source's table has lost, since one may be replicated as a
/// table of its own from now on.
pub(super) async fn detach_partitions(
    session: &mut TargetSession,
    old: &TableDef,
    new: &TableDef,
) -> Result<()> {
    let (Some(before), Some(now)) = (&old.partitioning, &new.partitioning) else { return Ok(()) };
    let is_gone =
        |partition: &&Partition| now.partitions.iter().all(|kept| kept.name != partition.name);
    // From a list that is full, the oldest are left out though they are still there.
    let is_full = now.partitions.len() >= MAX_PARTITIONS;
    let listed = before.partitions.iter().skip_while(|partition| is_full && is_gone(partition));
    for partition in listed.filter(is_gone) {
        let name = name_in_target(&new.name, partition, &partition.name);
        let query = format!(
            "SELECT inhparent::regclass FROM pg_inherits \
             WHERE inhrelid = {} AND pg_partition_root(inhrelid) = {}",
            oid_of(&name),
            oid_of(&new.name)
        );
        for [parent] in session.client.texts::<1>(&query).await? {
            session
                .run_ddl(&format!("ALTER TABLE {parent} DETACH PARTITION {}", sql::table(&name)))
                .await?;
            tracing::info!("detached {name} from {parent}. It keeps its rows");
        }
    }
    Ok(())
}

async fn add_partitions(
    session: &mut TargetSession,
    table: &TableName,
    wanted: &Partitioning,
) -> Result<()> {
    let [key] = session.client.row(&format!("SELECT {}", partition_key(&oid_of(table)))).await?;
    if key != wanted.key {
        return Ok(());
    }
    let name_here =
        |partition: &Partition, name: &TableName| name_in_target(table, partition, name);
    let is_missing =
        |partition| format!("SELECT {} IS NULL;", oid_of(&name_here(partition, &partition.name)));
    let missing = session
        .client
        .texts::<1>(&wanted.partitions.iter().map(is_missing).collect::<String>())
        .await?;
    for (partition, _) in
        wanted.partitions.iter().zip(missing).filter(|(_, [missing])| missing == "t")
    {
        let name = name_here(partition, &partition.name);
        let parent =
            partition.parent.as_ref().map_or(table.clone(), |parent| name_here(partition, parent));
        // Under a key with an expression, it takes the rows of all its own partitions.
        let own_key = partition.key.as_ref().filter(|key| !key.contains('?'));
        let statement = format!(
            "CREATE TABLE {} PARTITION OF {} {}{}",
            sql::table(&name),
            sql::table(&parent),
            partition.bound,
            own_key.map(|key| format!(" PARTITION BY {key}")).unwrap_or_default()
        );
        run_or_warn(session, &statement, format!("the partition {name} of {parent}")).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_missing_label_is_added_at_its_place() {
        let labels = ["a", "it's", "c", "d"].map(String::from).to_vec();
        let wanted = EnumType { name: TableName::new("s", "e"), labels };
        let expected = [
            r#"ALTER TYPE "s"."e" ADD VALUE 'a' BEFORE 'c'"#,
            r#"ALTER TYPE "s"."e" ADD VALUE 'it''s' BEFORE 'c'"#,
            r#"ALTER TYPE "s"."e" ADD VALUE 'd'"#,
        ];
        assert_eq!(label_statements(&wanted, &["c".into()]), expected);
        assert!(label_statements(&wanted, &[]).is_empty());
    }
}
