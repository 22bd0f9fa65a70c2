//! The order in which a table is read in key ranges, and the queries that seek in it.
//!
//! It is the order of the key's index, so that the server never sorts: with that index's
//! directions, and partition by partition unless the key begins with the partitioning column.

use piste_model::{Result, TableDef};

use crate::connection::{Connection, Row};
use crate::sql;
use crate::types::{key_bound, select_list};

const FIRST_KEY_PARAMETER: usize = 3;
/// Stands between the queries that together give at most `@P1` rows.
const THEN_THE_REST: &str = "; SET @P1 = @P1 - @@ROWCOUNT; ";

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct KeyOrder {
    /// The places in the key of the columns that go against the direction of the first.
    descending: Vec<usize>,
    pub(super) partitioning: Option<Partitioning>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Partitioning {
    function: String,
    /// The partitioning column's place in the key.
    column: usize,
    pub(super) partitions: i32,
    /// Changes when a partition is split or merged.
    modify_date: String,
}

impl KeyOrder {
    pub(super) async fn read(connection: &mut Connection, table: &TableDef) -> Result<Self> {
        let sql = "SELECT k.index_id, k.column_id, k.is_descending_key, k.partition_ordinal, \
                     f.name, f.fanout, CONVERT(nvarchar(23), f.modify_date, 121) \
                   FROM sys.indexes AS i \
                   JOIN sys.index_columns AS k ON k.object_id = i.object_id AND k.index_id = i.index_id \
                   LEFT JOIN sys.partition_schemes AS s ON s.data_space_id = i.data_space_id \
                   LEFT JOIN sys.partition_functions AS f ON f.function_id = s.function_id \
                   WHERE i.object_id = @P1 AND i.is_unique = 1 AND i.has_filter = 0 \
                     AND i.is_disabled = 0 AND k.key_ordinal > 0 ORDER BY k.index_id, k.key_ordinal";
        let rows = connection.rows(sql, &[&table.object]).await?;
        let key_ids: Vec<_> = table.key.iter().map(|&index| table.columns[index].id).collect();
        for index in rows.chunk_by(|one, other| one.unsigned(0).ok() == other.unsigned(0).ok()) {
            if index.iter().map(|row| row.unsigned(1)).collect::<Result<Vec<_>>>()? == key_ids {
                return Self::of_index(index);
            }
        }
        Ok(Self::default())
    }

    fn of_index(columns: &[Row]) -> Result<Self> {
        let mut order = Self::default();
        for (place, row) in columns.iter().enumerate().skip(1) {
            // The server reads an index backwards just as well.
            if row.get::<bool>(2)? != columns[0].get::<bool>(2)? {
                order.descending.push(place);
            }
            if row.get::<u8>(3)? > 0
                && let Some(function) = row.optional::<&str>(4)?
            {
                let function = function.to_owned();
                order.partitioning = Some(Partitioning {
                    function,
                    column: place,
                    partitions: row.get(5)?,
                    modify_date: row.text(6)?,
                });
            }
        }
        Ok(order)
    }

    /// What a stored last key has after its columns, to show which order it is from. The plain
    /// order by key has none.
    pub(super) fn tag(&self) -> Option<String> {
        let partitioning = self.partitioning.as_ref().map_or(String::new(), |by| {
            format!("{} {} {} {}", by.function, by.column, by.partitions, by.modify_date)
        });
        let descending = sql::list(self.descending.iter().map(usize::to_string));
        (*self != Self::default()).then(|| format!("{descending}; {partitioning}"))
    }
}

/// The queries for a table's key ranges. Only the server compares keys.
///
/// `@P1` is the most rows to give, `@P2` the partition's number, and the key follows from `@P3` on.
pub(super) struct RangeQueries {
    /// For the first rows of the table, or of the partition.
    pub(super) first: String,
    /// For the rows after the key.
    pub(super) next: String,
    /// The same with one more column, which is 1 unless the row follows a second key, and else 0.
    /// A condition in its place could have the server read on to the table's end.
    pub(super) next_through: String,
    /// Each may give a key that is more than `@P1` rows after the key. The first to give one counts.
    pub(super) keys_ahead: Vec<String>,
    /// For the number of the partition that has the key.
    pub(super) partition_of_key: Option<String>,
}

impl RangeQueries {
    /// `None` unless the table has a key that can bound a range.
    pub(super) fn new(table: &TableDef, order: &KeyOrder) -> Option<Self> {
        let key: Vec<_> = table.key.iter().map(|&index| table.columns[index].clone()).collect();
        let names: Vec<_> =
            key.iter().map(|column| format!("t.{}", sql::name(&column.name))).collect();
        let bounds_from = |first: usize| -> Option<Vec<_>> {
            key.iter()
                .zip(first..)
                .map(|(column, number)| key_bound(column, &format!("@P{number}")))
                .collect()
        };
        let bounds = bounds_from(FIRST_KEY_PARAMETER).filter(|bounds| !bounds.is_empty())?;
        let is_descending = |place| order.descending.contains(&place);
        let sort =
            |(place, name)| format!("{name}{}", if is_descending(place) { " DESC" } else { "" });
        let order_by = sql::list(names.iter().enumerate().map(sort));
        let select = |columns: &str, conditions: &[String]| {
            let filter = if conditions.is_empty() {
                String::new()
            } else {
                format!(" WHERE {}", conditions.join(" AND "))
            };
            format!(
                "SELECT {columns} FROM {} AS t{filter} ORDER BY {order_by}",
                sql::table(&table.name)
            )
        };
        let partition_of = |values: &[String]| {
            let by = order.partitioning.as_ref()?;
            Some(format!("$PARTITION.{}({})", sql::name(&by.function), values[by.column]))
        };
        let in_partition =
            Vec::from_iter(partition_of(&names).map(|partition| format!("{partition} = @P2")));
        // T-SQL cannot compare rows, and with an OR the server may seek by the first column only.
        // So there is a query for each column that may differ first.
        let seeks = conditions_after(&names, &bounds, order);
        let in_turn = |columns: &str| {
            let seek = |conditions: &Vec<String>| {
                select(columns, &[&in_partition[..], conditions].concat())
            };
            seeks.iter().map(seek).collect::<Vec<_>>()
        };
        let rows = format!("TOP (@P1) {}", select_list(&table.columns));
        let last = bounds_from(FIRST_KEY_PARAMETER + key.len())?;
        let beyond: Vec<_> =
            conditions_after(&names, &last, order).iter().map(|all| all.join(" AND ")).collect();
        let is_within = format!("CASE WHEN {} THEN 0 ELSE 1 END", beyond.join(" OR "));
        let at_offset = |seek| format!("{seek} OFFSET @P1 ROWS FETCH NEXT 1 ROWS ONLY");
        Some(Self {
            first: select(&rows, &in_partition),
            next: in_turn(&rows).join(THEN_THE_REST),
            next_through: in_turn(&format!("{rows}, {is_within}")).join(THEN_THE_REST),
            keys_ahead: in_turn(&select_list(&key)).into_iter().map(at_offset).collect(),
            partition_of_key: partition_of(&bounds).map(|partition| format!("SELECT {partition}")),
        })
    }
}

/// For each column in which a later key may first differ from the bounds, the conditions for such
/// keys. The nearest keys come first.
fn conditions_after(names: &[String], bounds: &[String], order: &KeyOrder) -> Vec<Vec<String>> {
    let mut equal = Vec::new();
    let mut all = Vec::new();
    for (place, (name, bound)) in names.iter().zip(bounds).enumerate() {
        let sign = if order.descending.contains(&place) { '<' } else { '>' };
        all.insert(0, [&equal[..], &[format!("{name} {sign} {bound}")]].concat());
        equal.push(format!("{name} = {bound}"));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{int, nvarchar, table};

    fn lines(order: &KeyOrder) -> String {
        let table = table(vec![int(1, "a"), int(2, "b"), int(3, "c")], &[2, 0, 1]);
        let RangeQueries { first, next, partition_of_key, .. } =
            RangeQueries::new(&table, order).unwrap();
        format!(
            "{first}\n\n{}\n\n{partition_of_key:?}\n{:?}",
            next.replace("; ", ";\n"),
            order.tag()
        )
    }

    #[test]
    fn queries_for_key_ranges() {
        insta::assert_snapshot!(lines(&KeyOrder::default()));
    }

    #[test]
    fn queries_for_partitions_and_mixed_directions() {
        let modify_date = "2026-01-02 03:04:05.000".to_owned();
        let by_month =
            Partitioning { function: "by month".into(), column: 2, partitions: 12, modify_date };
        insta::assert_snapshot!(lines(&KeyOrder {
            descending: vec![1],
            partitioning: Some(by_month)
        }));
    }

    #[test]
    fn a_table_without_a_key_or_with_nulls_in_it_has_no_ranges() {
        let order = KeyOrder::default();
        assert!(RangeQueries::new(&table(vec![int(1, "a")], &[]), &order).is_none());
        assert!(RangeQueries::new(&table(vec![nvarchar(1, "a", 5)], &[0]), &order).is_none());
    }
}
