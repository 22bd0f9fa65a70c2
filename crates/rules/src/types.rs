//! The type names that rules may give, whichever database they come from.

use piste_model::LogicalType;

/// The length of a type that has no limit, which a rule writes as `max`.
pub(crate) const UNLIMITED: u32 = u32::MAX;

/// A type that a rule gives to a column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RuleType {
    pub(crate) logical: LogicalType,
    /// As the rule spells it, in lower case and with its spacing tidied.
    pub(crate) native: String,
}

/// Parses a type such as `decimal(19, 4)`. The error is for the operator.
pub(crate) fn parse(text: &str) -> Result<RuleType, String> {
    let text = text.to_lowercase();
    let (name, arguments) = text.split_once('(').unwrap_or((&text, ""));
    let name = name.split_whitespace().collect::<Vec<_>>().join(" ");
    let sizes = Sizes::parse(&text, arguments.trim_end_matches(')'))?;
    let logical = logical_type(&name, &sizes)?;
    if sizes.written.is_empty() {
        return Ok(RuleType { logical, native: name });
    }
    Ok(RuleType { logical, native: format!("{name}({})", sizes.written.join(",")) })
}

fn logical_type(name: &str, sizes: &Sizes<'_>) -> Result<LogicalType, String> {
    use LogicalType::*;
    Ok(match name {
        "bit" | "bool" | "boolean" => sizes.none_for(Boolean)?,
        "tinyint" => sizes.none_for(Uint8)?,
        "smallint" => sizes.none_for(Int16)?,
        "int" | "integer" => sizes.none_for(Int32)?,
        "bigint" => sizes.none_for(Int64)?,
        "decimal" | "numeric" | "number" => sizes.decimal()?,
        "real" => sizes.none_for(Float32)?,
        "float" | "double" | "double precision" => sizes.none_for(Float64)?,
        "date" => sizes.none_for(Date)?,
        "time" => Time { digits: sizes.fraction_digits(7)? },
        "timestamp" | "timestamp_ntz" | "datetime2" | "datetime" => {
            Timestamp { digits: sizes.fraction_digits(7)? }
        }
        "timestamptz" => Instant { digits: sizes.fraction_digits(6)? },
        "timestamp_tz" | "datetimeoffset" => TimestampOffset { digits: sizes.fraction_digits(7)? },
        "varchar" | "nvarchar" | "char" | "nchar" | "text" | "string" => {
            Text { max_chars: sizes.length()? }
        }
        "varbinary" | "binary" | "bytea" => Binary { max_bytes: sizes.length()? },
        "uuid" | "uniqueidentifier" => sizes.none_for(Uuid)?,
        "json" | "jsonb" | "variant" => sizes.none_for(Json)?,
        _ => {
            return Err(format!("'{name}' is no type that a rule can give; the manual lists them"));
        }
    })
}

/// What stands in the parentheses after a type's name.
struct Sizes<'a> {
    /// The whole type, for messages.
    type_text: &'a str,
    written: Vec<&'a str>,
    /// The values of `written`, without any `max`.
    numbers: Vec<u32>,
}

impl<'a> Sizes<'a> {
    fn parse(type_text: &'a str, list: &'a str) -> Result<Self, String> {
        let written = list.split(',').map(str::trim).filter(|size| !size.is_empty()).collect();
        let mut sizes = Self { type_text, written, numbers: Vec::new() };
        for &size in &sizes.written {
            if size != "max" {
                let number = size.parse().map_err(|_| sizes.error())?;
                sizes.numbers.push(number);
            }
        }
        Ok(sizes)
    }

    fn error(&self) -> String {
        format!("{} has a wrong length, precision or scale", self.type_text)
    }

    /// Checks that there are no sizes, as this type takes none.
    fn none_for(&self, logical: LogicalType) -> Result<LogicalType, String> {
        if self.written.is_empty() { Ok(logical) } else { Err(self.error()) }
    }

    /// The digits after the point of a time: at most `max_digits`, which is also the default.
    fn fraction_digits(&self, max_digits: u8) -> Result<u8, String> {
        match self.numbers[..] {
            [] => Ok(max_digits),
            [digits] if digits <= max_digits.into() => Ok(digits as u8),
            _ => Err(self.error()),
        }
    }

    /// The length of text or binary. `None` is unlimited.
    fn length(&self) -> Result<Option<u32>, String> {
        match self.numbers[..] {
            [] => Ok(None),
            [length] if length > 0 => Ok(Some(length)),
            _ => Err(self.error()),
        }
    }

    fn decimal(&self) -> Result<LogicalType, String> {
        let (precision, scale) = match self.numbers[..] {
            [precision @ 1..=38] => (precision, 0),
            [precision @ 1..=38, scale] if scale <= precision => (precision, scale),
            _ => {
                let text = self.type_text;
                return Err(format!("{text} needs a precision of at most 38, as in decimal(19,4)"));
            }
        };
        Ok(LogicalType::Decimal { precision: precision as u8, scale: scale as u8 })
    }
}

/// The length of text or binary, which may be [`UNLIMITED`], or the precision of a decimal.
pub(crate) fn length_of(logical: LogicalType) -> Option<u32> {
    match logical {
        LogicalType::Text { max_chars: limit } | LogicalType::Binary { max_bytes: limit } => {
            Some(limit.unwrap_or(UNLIMITED))
        }
        LogicalType::Decimal { precision, .. } => Some(precision.into()),
        _ => None,
    }
}

/// The same kind of type with another length. It is an error if the type has no length.
pub(crate) fn with_length(
    logical: LogicalType,
    native: &str,
    length: u32,
) -> Result<RuleType, String> {
    let base = native.split_once('(').map_or(native, |(base, _)| base);
    let size = if length == UNLIMITED { "max".to_owned() } else { length.to_string() };
    let text = match logical {
        LogicalType::Text { .. } if ["varchar", "char", "nchar"].contains(&base) => {
            format!("{base}({size})")
        }
        LogicalType::Text { .. } => format!("nvarchar({size})"),
        LogicalType::Binary { .. } => format!("varbinary({size})"),
        LogicalType::Decimal { scale, .. } => format!("decimal({size},{scale})"),
        _ => return Err(format!("{native} has no length")),
    };
    parse(&text)
}
