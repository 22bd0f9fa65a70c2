//! The types of created columns, and how values get from their text into them.

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use piste_connector::{TargetColumn, ValueCheck};
use piste_home::MSSQL;
use piste_model::{Column, LogicalType, TableDef};

use crate::sql;

/// The most characters that a clustered key of `nvarchar` holds.
const MAX_KEY_CHARS: u32 = 450;
/// Text from another kind of database is told apart by its bytes.
const EXACT_COLLATION: &str = "Latin1_General_BIN2";

pub(super) fn base(spelled: &str) -> &str {
    spelled.split('(').next().unwrap_or_default()
}

/// The type of a created column, and the type whose values it holds.
pub(super) fn created(table: &TableDef, index: usize) -> (String, LogicalType) {
    use LogicalType::*;
    let column = &table.columns[index];
    let own = ["char", "varchar", "nchar"].contains(&column.base_type())
        && matches!(column.logical, Text { max_chars: Some(..=4000) });
    if table.dialect == MSSQL
        && (!column.retyped || own)
        && !["clr", "vector"].contains(&column.base_type())
    {
        return (column.native.clone(), column.logical);
    }
    let in_key = table.key.contains(&index) || table.declared_key().contains(&index);
    let text = |most: Option<u32>| match most.filter(|&most| most <= 4000) {
        _ if in_key && most.is_none_or(|most| most > MAX_KEY_CHARS) => {
            (format!("nvarchar({MAX_KEY_CHARS})"), Text { max_chars: Some(MAX_KEY_CHARS) })
        }
        // A character beyond the first 65,536 takes two places.
        Some(most) if table.dialect != MSSQL && !column.retyped => (
            format!("nvarchar({})", (2 * most).min(if in_key { MAX_KEY_CHARS } else { 4000 })),
            Text { max_chars: Some(most) },
        ),
        Some(most) => (format!("nvarchar({most})"), Text { max_chars: Some(most) }),
        None => ("nvarchar(max)".into(), LogicalType::TEXT),
    };
    let spelled = match column.logical {
        Boolean => "bit".into(),
        Uint8 => "tinyint".into(),
        Int16 => "smallint".into(),
        Int32 => "int".into(),
        Int64 => "bigint".into(),
        Decimal { precision, scale } => format!("decimal({precision},{scale})"),
        Float32 => "real".into(),
        Float64 => "float".into(),
        Date => "date".into(),
        Time { digits } => format!("time({digits})"),
        Timestamp { digits } => format!("datetime2({digits})"),
        TimestampOffset { digits } | Instant { digits } => format!("datetimeoffset({digits})"),
        Uuid => "uniqueidentifier".into(),
        Binary { max_bytes } => {
            let most =
                max_bytes.filter(|&most| most <= 8000).or(in_key.then_some(2 * MAX_KEY_CHARS));
            return (
                format!("varbinary({})", most.map_or("max".into(), |most| most.to_string())),
                Binary { max_bytes: most },
            );
        }
        Text { max_chars } => return text(max_chars),
        Number | Json | Variant | Array { .. } => return text(None),
    };
    (spelled, column.logical)
}

/// The clause that gives a created column its collation, if it needs one.
pub(super) fn collate(table: &TableDef, index: usize) -> String {
    let (spelled, _) = created(table, index);
    let collation = match table.dialect == MSSQL {
        true => table.columns[index].collation.as_deref(),
        false => (table.key.contains(&index) || table.declared_key().contains(&index))
            .then_some(EXACT_COLLATION),
    };
    sql::collate(collation.filter(|_| is_text(&spelled)))
}

pub(super) fn is_text(spelled: &str) -> bool {
    ["char", "varchar", "text", "nchar", "nvarchar", "ntext"].contains(&base(spelled))
}

/// The type that values travel in. The driver cannot declare the others for a bulk load.
pub(super) fn staged(logical: LogicalType) -> &'static str {
    match logical {
        LogicalType::Boolean => "bit",
        LogicalType::Uint8 => "tinyint",
        LogicalType::Int16 => "smallint",
        LogicalType::Int32 => "int",
        LogicalType::Int64 => "bigint",
        LogicalType::Float32 => "real",
        LogicalType::Float64 => "float",
        LogicalType::Binary { .. } => "varbinary(max)",
        _ => "nvarchar(max)",
    }
}

/// A staged value as one of the column's type. Text is never cut here: the server refuses it later.
pub(super) fn convert(cell: &str, column: &TargetColumn) -> String {
    let (spelled, collate) = (column.spelled.as_str(), sql::collate(column.collation.as_deref()));
    let text = |kind: &str| format!("CAST(CAST({cell} AS nvarchar(max)){collate} AS {kind})");
    let after =
        |mark: char| format!("SUBSTRING({cell}, CHARINDEX(N'{mark}', {cell}) + 1, 2147483647)");
    match (base(spelled), spelled.ends_with("(max)")) {
        ("varchar" | "text", true) | ("text", _) => text("varchar(max)"),
        ("nvarchar", true) | ("ntext", _) => text("nvarchar(max)"),
        ("varchar", _) => text("varchar(8000)"),
        ("nvarchar", _) => text("nvarchar(4000)"),
        ("char" | "nchar", _) => text(spelled),
        ("image" | "clr" | "rowversion", _) => format!("CAST({cell} AS varbinary(max))"),
        ("json" | "vector", _) => cell.to_owned(),
        (kind @ ("geography" | "geometry"), _) => {
            format!(
                "(CASE WHEN {cell} IS NOT NULL THEN {kind}::STGeomFromText({}, CAST(SUBSTRING({cell}, 6, CHARINDEX(N';', {cell}) - 6) AS int)) END)",
                after(';')
            )
        }
        ("sql_variant", _) => variant(cell, &after(':')),
        _ => format!("CAST({cell} AS {spelled})"),
    }
}

/// From `type:text`.
fn variant(cell: &str, text: &str) -> String {
    const PLAIN: &str = "bit tinyint smallint int bigint real float money smallmoney date time datetime2 datetimeoffset uniqueidentifier";
    let case = |kind: &str, test: &str, value: String| {
        format!("WHEN {cell} LIKE N'{kind}:%'{test} THEN CAST({value} AS sql_variant)")
    };
    let plain = PLAIN.split(' ').map(|kind| case(kind, "", format!("CAST({text} AS {kind})")));
    let styled = [
        ("datetime", "datetime", 121),
        ("smalldatetime", "smalldatetime", 121),
        ("binary", "varbinary(8000)", 2),
        ("varbinary", "varbinary(8000)", 2),
        ("varchar", "varchar(8000)", 0),
        ("char", "varchar(8000)", 0),
    ];
    let styled = styled.map(|(kind, spelled, style)| {
        case(kind, "", format!("CONVERT({spelled}, {text}, {style})"))
    });
    let scale = format!("LEN({cell}) - COALESCE(NULLIF(CHARINDEX(N'.', {cell}), 0), LEN({cell}))");
    let exact = ["decimal", "numeric"]
        .into_iter()
        .flat_map(|kind| (0..=38).map(move |digits| (kind, digits)));
    let exact = exact.map(|(kind, digits)| {
        case(
            kind,
            &format!(" AND {scale} = {digits}"),
            format!("CAST({text} AS {kind}(38,{digits}))"),
        )
    });
    format!(
        "CASE {} ELSE CAST(CAST({text} AS nvarchar(4000)) AS sql_variant) END",
        plain.chain(styled).chain(exact).collect::<Vec<_>>().join(" ")
    )
}

/// Finds the values that SQL Server has no place for, or would change without a word.
pub(super) fn check<'a>(
    column: &Column,
    target: &'a TargetColumn,
    values: &'a ArrayRef,
) -> Option<ValueCheck<'a>> {
    let unless_finite =
        |finite: bool| (!finite).then(|| "SQL Server has no NaN and no infinity".to_owned());
    if let Some(floats) = values.as_primitive_opt::<Float64Type>() {
        return Some(Box::new(move |row| unless_finite(floats.value(row).is_finite())));
    }
    if let Some(floats) = values.as_primitive_opt::<Float32Type>() {
        return Some(Box::new(move |row| unless_finite(floats.value(row).is_finite())));
    }
    let texts = values
        .as_string_opt::<i32>()
        .filter(|texts| is_text(&target.spelled) && !texts.value_data().is_ascii())?;
    let Some(LogicalType::Text { max_chars }) = target.holds else { return None };
    let collation = target.collation.as_deref().unwrap_or_default();
    let (wide, utf8) = (target.spelled.starts_with('n'), collation.ends_with("_UTF8"));
    let same_code_page = ["char", "varchar", "text"].contains(&column.base_type())
        && !column.retyped
        && column.collation == target.collation;
    let latin = collation.contains("Latin1_General")
        && (!collation.contains("_CP") || collation.contains("_CP1_"));
    Some(Box::new(move |row| {
        let text = texts.value(row);
        let has_place = |character: char| {
            character.is_ascii() || (latin && ('\u{a0}'..='\u{ff}').contains(&character))
        };
        let length = if wide {
            text.encode_utf16().count()
        } else if utf8 {
            text.len()
        } else {
            0
        };
        if max_chars.is_some_and(|most| length > most as usize) {
            return Some(format!("the value is too large for {}", target.spelled));
        }
        (!wide && !utf8 && !same_code_page && !text.chars().all(has_place)).then(|| {
            format!("the code page of {} may lack some character of the value", target.spelled)
        })
    }))
}
