use std::hash::BuildHasher;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_row::{RowConverter, SortField};
use arrow_schema::DataType;
use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use piste_model::{Column, LogicalType, Result, Rows, TableDef};

/// Integer keys are looked up in blocks of this many, since they tend to be neighbours. That keeps
/// the map small enough for the processor's cache.
const BLOCK: i64 = 128;

/// Gives each of a table's distinct keys a small number. NULL equals NULL. In a keyless table the
/// key is the whole row, and the numbers are 0, 1, 2… in order of first sight.
pub struct KeyNumbers {
    columns: Vec<usize>,
    keyless: bool,
    numbering: Numbering,
}

enum Numbering {
    /// One integer column with no NULL, which is most tables, needs no encoding.
    Integer(HashMap<i64, usize>),
    Encoded(Box<Encoded>),
}

struct Encoded {
    converter: RowConverter,
    keys: arrow_row::Rows,
    numbers: HashTable<(u64, usize)>,
    hasher: DefaultHashBuilder,
}

impl KeyNumbers {
    pub fn new(table: &TableDef) -> Result<Self> {
        let (columns, keyless) = (table.identifying_columns(), table.is_keyless());
        let plain_integer = |column: &Column| {
            matches!(column.logical, LogicalType::Int32 | LogicalType::Int64)
                && !column.nullable
                && !column.retyped
        };
        if !keyless && matches!(columns[..], [only] if plain_integer(&table.columns[only])) {
            return Ok(Self { columns, keyless, numbering: Numbering::Integer(HashMap::new()) });
        }
        let types = columns.iter().map(|&index| match table.columns[index].logical {
            LogicalType::TimestampOffset { .. } if !keyless => DataType::Int64,
            other => other.arrow(),
        });
        let converter =
            RowConverter::new(types.chain([DataType::Binary]).map(SortField::new).collect())?;
        let encoded = Encoded {
            keys: converter.empty_rows(0, 0),
            converter,
            numbers: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
        };
        Ok(Self { columns, keyless, numbering: Numbering::Encoded(Box::new(encoded)) })
    }

    /// All numbers so far are below this.
    pub(crate) fn limit(&self) -> usize {
        match &self.numbering {
            Numbering::Integer(blocks) => blocks.len() * BLOCK as usize,
            Numbering::Encoded(encoded) => encoded.keys.num_rows(),
        }
    }

    /// The number of each row's key.
    pub fn number(&mut self, rows: &Rows) -> Result<Vec<usize>> {
        let blocks = match &mut self.numbering {
            Numbering::Integer(blocks) => blocks,
            Numbering::Encoded(encoded) => {
                let Rows { cell_states, columns } = rows.select(&self.columns);
                // Databases compare instants, so the offset of a timestamp is no part of a key.
                let comparable = |column: ArrayRef| match column.as_struct_opt() {
                    Some(with_offset) if !self.keyless => with_offset.column(0).clone(),
                    _ => column,
                };
                // A marked cell is not the NULL that stands in its place.
                let columns: Vec<_> = columns
                    .into_iter()
                    .map(comparable)
                    .chain([Arc::new(cell_states) as _])
                    .collect();
                return encoded.number(&columns);
            }
        };
        let column = &rows.columns[self.columns[0]];
        Ok(match column.as_primitive_opt::<Int32Type>() {
            Some(keys) => number_integers(blocks, keys.values()),
            None => number_integers(blocks, column.as_primitive::<Int64Type>().values()),
        })
    }
}

fn number_integers<K: Copy + Into<i64>>(
    blocks: &mut HashMap<i64, usize>,
    keys: &[K],
) -> Vec<usize> {
    let number = |&key: &K| {
        let (block, place) = (key.into().div_euclid(BLOCK), key.into().rem_euclid(BLOCK));
        // Most blocks are known, and `get` is much cheaper than `entry`.
        let first = blocks.get(&block).copied().unwrap_or_else(|| {
            let first = blocks.len() * BLOCK as usize;
            blocks.insert(block, first);
            first
        });
        first + place as usize
    };
    keys.iter().map(number).collect()
}

impl Encoded {
    fn number(&mut self, columns: &[ArrayRef]) -> Result<Vec<usize>> {
        let Self { converter, keys, numbers, hasher } = self;
        let rows = converter.convert_columns(columns)?;
        let number = |key: arrow_row::Row<'_>| {
            let hash = hasher.hash_one(key.data());
            let same = |&(_, number): &(u64, usize)| keys.row(number) == key;
            match numbers.entry(hash, same, |&(hash, _)| hash) {
                Entry::Occupied(known) => known.get().1,
                Entry::Vacant(new) => {
                    let number = keys.num_rows();
                    keys.push(key);
                    new.insert((hash, number));
                    number
                }
            }
        };
        Ok(rows.iter().map(number).collect())
    }
}
