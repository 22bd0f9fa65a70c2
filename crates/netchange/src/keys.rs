//! Numbers the distinct keys of a table, so that what is known of each can be kept in an array.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type, Int32Type, Int64Type};
use arrow_row::{RowConverter, SortField};
use arrow_schema::DataType;
use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use piste_model::{LogicalType, Result, Rows, TableDef};

/// Integer keys are looked up in blocks of this many, since they tend to be neighbours. That keeps
/// the map small enough for the processor's cache.
const BLOCK_KEYS: i64 = 128;

/// Gives each of a table's distinct keys a small number. NULL equals NULL. In a keyless table the
/// key is the whole row, and the numbers are 0, 1, 2… in order of first sight.
pub struct KeyNumbers(Numbering);

enum Numbering {
    Integer(IntegerKeys),
    Encoded(Box<EncodedKeys>),
}

impl KeyNumbers {
    pub fn new(table: &TableDef) -> Result<Self> {
        let numbering = match integer_key_column(table) {
            Some(column) => Numbering::Integer(IntegerKeys { column, blocks: HashMap::new() }),
            None => Numbering::Encoded(Box::new(EncodedKeys::new(table)?)),
        };
        Ok(Self(numbering))
    }

    /// All numbers so far are below this.
    pub(crate) fn limit(&self) -> usize {
        match &self.0 {
            Numbering::Integer(integers) => integers.limit(),
            Numbering::Encoded(encoded) => encoded.keys.num_rows(),
        }
    }

    /// The number of each row's key.
    pub fn number(&mut self, rows: &Rows) -> Result<Vec<usize>> {
        match &mut self.0 {
            Numbering::Integer(integers) => Ok(integers.number(rows)),
            Numbering::Encoded(encoded) => encoded.number(rows),
        }
    }
}

/// The index of the key's column, if the key is one integer column that always has a value.
fn integer_key_column(table: &TableDef) -> Option<usize> {
    let &[index] = table.key.as_slice() else { return None };
    let column = &table.columns[index];
    let is_integer = matches!(column.logical, LogicalType::Int32 | LogicalType::Int64);
    // A column that a rule has retyped may hold raw cells.
    let always_has_value = !column.nullable && !column.retyped;
    if is_integer && always_has_value { Some(index) } else { None }
}

/// Numbers the keys of most tables: plain integers, which need no encoding.
struct IntegerKeys {
    column: usize,
    /// For each block that has been seen: the number of its first key.
    blocks: HashMap<i64, usize>,
}

impl IntegerKeys {
    fn limit(&self) -> usize {
        self.blocks.len() * BLOCK_KEYS as usize
    }

    fn number(&mut self, rows: &Rows) -> Vec<usize> {
        let column = &rows.columns[self.column];
        if let Some(keys) = column.as_primitive_opt::<Int32Type>() {
            keys.values().iter().map(|&key| self.number_of(key.into())).collect()
        } else {
            let keys = column.as_primitive::<Int64Type>();
            keys.values().iter().map(|&key| self.number_of(key)).collect()
        }
    }

    #[inline(always)]
    fn number_of(&mut self, key: i64) -> usize {
        let block = key.div_euclid(BLOCK_KEYS);
        // Most blocks are known, and `get` is much cheaper than `entry`.
        let first_number = match self.blocks.get(&block) {
            Some(&known) => known,
            None => {
                let next = self.limit();
                self.blocks.insert(block, next);
                next
            }
        };
        first_number + key.rem_euclid(BLOCK_KEYS) as usize
    }
}

/// Numbers any other keys, by encoding each as bytes in Arrow's row format.
struct EncodedKeys {
    /// The indices of the key's columns.
    columns: Vec<usize>,
    /// Databases compare a key by value, so the offset of a timestamp and the sign of a zero are no
    /// part of it. They are part of a keyless table's row.
    is_key: bool,
    converter: RowConverter,
    /// The distinct keys. The index of each is its number.
    keys: arrow_row::Rows,
    /// Each key's hash and number.
    numbers: HashTable<(u64, usize)>,
    hasher: DefaultHashBuilder,
}

impl EncodedKeys {
    fn new(table: &TableDef) -> Result<Self> {
        let columns = table.identifying_columns();
        let is_key = !table.is_keyless();
        let mut fields = Vec::new();
        for &index in &columns {
            fields.push(SortField::new(match table.columns[index].logical {
                LogicalType::TimestampOffset { .. } if is_key => DataType::Int64,
                other => other.arrow(),
            }));
        }
        let cell_states = SortField::new(DataType::Binary);
        fields.push(cell_states);
        let converter = RowConverter::new(fields)?;
        Ok(Self {
            columns,
            is_key,
            keys: converter.empty_rows(0, 0),
            converter,
            numbers: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
        })
    }

    fn number(&mut self, rows: &Rows) -> Result<Vec<usize>> {
        let encoded = self.converter.convert_columns(&self.compared_columns(rows))?;
        Ok(encoded.iter().map(|key| self.number_of(key)).collect())
    }

    /// The arrays whose values make up each row's key.
    fn compared_columns(&self, rows: &Rows) -> Vec<ArrayRef> {
        let Rows { cell_states, mut columns } = rows.select(&self.columns);
        if self.is_key {
            for column in &mut columns {
                if let Some(utc_and_offset) = column.as_struct_opt() {
                    *column = utc_and_offset.column(0).clone();
                } else if let Some(floats) = column.as_primitive_opt::<Float64Type>() {
                    // Adding zero turns a negative zero into a positive one.
                    *column = Arc::new(floats.unary::<_, Float64Type>(|value| value + 0.0));
                } else if let Some(floats) = column.as_primitive_opt::<Float32Type>() {
                    *column = Arc::new(floats.unary::<_, Float32Type>(|value| value + 0.0));
                }
            }
        }
        // A cell with a state differs from the NULL that stands in its place.
        columns.push(Arc::new(cell_states));
        columns
    }

    #[inline(always)]
    fn number_of(&mut self, key: arrow_row::Row<'_>) -> usize {
        let hash = self.hasher.hash_one(key.data());
        let is_same_key = |&(_, number): &(u64, usize)| self.keys.row(number) == key;
        match self.numbers.entry(hash, is_same_key, |&(hash, _)| hash) {
            Entry::Occupied(known) => {
                let &(_, number) = known.get();
                number
            }
            Entry::Vacant(vacant) => {
                let number = self.keys.num_rows();
                self.keys.push(key);
                vacant.insert((hash, number));
                number
            }
        }
    }
}
