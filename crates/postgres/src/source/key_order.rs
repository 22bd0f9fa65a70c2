//! The order of a table's key, in which a load reads it range by range.
//!
//! A range must end and the next begin by the same rule. So both name the operators of the key's
//! own index, which for an extension's type are not the built-in ones.

use piste_model::{Result, TableDef};
use serde::Deserialize;

use crate::catalog::queries::{BASE_TYPE, KEY_INDEX};
use crate::client::Client;
use crate::sql;

/// The columns of a table's key, with how each is compared.
#[derive(Clone)]
pub(super) struct KeyOrder(Vec<KeyColumn>);

#[derive(Clone, Deserialize)]
struct KeyColumn {
    name: String,
    /// Its type under any domains, whose checks a bound need not pass.
    base: String,
    /// The type that the operators take.
    compared_as: String,
    operators: Operators,
}

/// The operators of a B-tree, as SQL. They come as a JSON array, in this order.
#[derive(Clone, Deserialize)]
struct Operators {
    less: String,
    equal: String,
    greater: String,
}

impl KeyColumn {
    /// The column of the row `t`, as the operators take it.
    fn value(&self) -> String {
        format!("t.{}::{}", sql::name(&self.name), self.compared_as)
    }

    /// A value of the column, as the operators take it.
    fn bound(&self, literal: &str) -> String {
        format!("{literal}::{}::{}", self.base, self.compared_as)
    }
}

impl KeyOrder {
    /// Looks the order up. `None` unless the key has a B-tree in the collations of its columns.
    pub(super) async fn of(client: &mut Client, table: &TableDef) -> Result<Option<Self>> {
        let sql = format!(
            "SELECT jsonb_build_object('name', a.attname, 'base', b.spelled,
               'compared_as', CASE WHEN t.typtype = 'p' THEN b.spelled ELSE format_type(t.oid, -1) END,
               'operators', (SELECT jsonb_agg(format('OPERATOR(%s.%s)', p.oprnamespace::regnamespace, p.oprname) ORDER BY m.amopstrategy)
                 FROM pg_amop m JOIN pg_operator p ON p.oid = m.amopopr
                 WHERE m.amopfamily = o.opcfamily AND m.amoplefttype = t.oid AND m.amoprighttype = t.oid AND m.amopstrategy IN (1, 3, 5)))
             FROM pg_class c JOIN pg_index i ON {KEY_INDEX} CROSS JOIN LATERAL generate_series(0, i.indnkeyatts - 1) AS place
             JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = i.indkey[place] AND a.attcollation = i.indcollation[place]
             JOIN pg_opclass o ON o.oid = i.indclass[place] AND o.opcmethod = (SELECT oid FROM pg_am WHERE amname = 'btree')
             JOIN pg_type t ON t.oid = o.opcintype {BASE_TYPE}
             WHERE c.oid = '{}' ORDER BY place",
            table.object
        );
        let columns: Vec<KeyColumn> = client.json(&sql).await?;
        let key = table.key.iter().map(|&index| &table.columns[index].name);
        let is_key = !columns.is_empty() && key.eq(columns.iter().map(|column| &column.name));
        Ok(is_key.then_some(Self(columns)))
    }

    fn order_by(&self) -> String {
        let ascending =
            |column: &KeyColumn| format!("{} USING {}", column.value(), column.operators.less);
        format!("ORDER BY {}", sql::list(self.0.iter().map(ascending)))
    }

    /// A query for these columns of a [`Self::range`], less the rows whose key follows the literals.
    pub(super) fn through(&self, columns: &str, range: &str, last: Option<&[String]>) -> String {
        let mut is_within = "true".to_owned();
        for (column, literal) in self.0.iter().zip(last.unwrap_or_default()).rev() {
            let (value, bound) = (column.value(), column.bound(literal));
            let Operators { less, equal, .. } = &column.operators;
            is_within =
                format!("({value} {less} {bound} OR ({value} {equal} {bound} AND {is_within}))");
        }
        format!("SELECT {columns} FROM ({range}) AS t WHERE {is_within} {}", self.order_by())
    }

    /// A query for the first `limit` rows of `select` whose key follows the literals `after`.
    pub(super) fn range(&self, select: &str, after: Option<&[String]>, limit: usize) -> String {
        let columns = &self.0;
        let order = format!("{} LIMIT {limit}", self.order_by());
        let Some(after) = after else { return format!("{select} {order}") };
        let bounds: Vec<_> =
            columns.iter().zip(after).map(|(column, literal)| column.bound(literal)).collect();
        let greater = &columns[0].operators.greater;
        if columns.iter().all(|column| column.operators.greater == *greater) {
            let values = sql::list(columns.iter().map(KeyColumn::value));
            return format!("{select} WHERE ({values}) {greater} ({}) {order}", sql::list(bounds));
        }
        // A comparison of rows takes one operator. So each column gets a query in which it decides.
        let mut parts = Vec::new();
        let mut earlier_are_equal = String::new();
        for (column, bound) in columns.iter().zip(&bounds) {
            let value = column.value();
            let Operators { equal, greater, .. } = &column.operators;
            parts.push(format!(
                "({select} WHERE {earlier_are_equal}{value} {greater} {bound} {order})"
            ));
            earlier_are_equal += &format!("{value} {equal} {bound} AND ");
        }
        format!("SELECT * FROM ({}) AS t {order}", parts.join(" UNION ALL "))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A key of two columns, whose operators are in these schemas.
    fn key_order(operator_schemas: [&str; 2]) -> KeyOrder {
        let column = |(name, schema): (&str, &str)| {
            let operators = ["<", "=", ">"].map(|sign| format!("OPERATOR({schema}.{sign})"));
            let column = json!({"name": name, "base": "varchar", "compared_as": "text", "operators": operators});
            serde_json::from_value(column).unwrap()
        };
        KeyOrder(["a", "b"].into_iter().zip(operator_schemas).map(column).collect())
    }

    #[test]
    fn ranges() {
        let select = "SELECT * FROM orders AS t";
        let after = ["'x'".to_owned(), "'y'".to_owned()];
        let built_in = key_order(["pg_catalog", "pg_catalog"]);
        let mixed = key_order(["pg_catalog", "extension"]);
        let statements = [
            built_in.range(select, None, 10),
            built_in.range(select, Some(&after), 10),
            mixed.range(select, Some(&after), 10),
            mixed.through("t.v", "RANGE", Some(&after)),
        ];
        insta::assert_snapshot!(statements.join("\n\n"));
    }
}
