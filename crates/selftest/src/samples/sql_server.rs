//! SQL Server's types. `json` and `vector` are left out, as only its newest version has them.

use piste_home::POSTGRES;
use piste_model::LogicalType::{self, *};

use super::*;

pub(super) fn families() -> [(&'static str, Vec<SampleColumn>); 5] {
    [
        ("numbers", numbers()),
        ("floats", floats()),
        ("times", times()),
        ("text", text()),
        ("other_types", other_types()),
    ]
}

fn numbers() -> Vec<SampleColumn> {
    let decimal = |precision, scale| Decimal { precision, scale };
    vec![
        SampleColumn::new("bit", Boolean, &["0", "1"]),
        SampleColumn::new("tinyint", Uint8, &["0", "255"]),
        SampleColumn::new("smallint", Int16, &["-32768", "32767"]),
        SampleColumn::new("int", Int32, &["-2147483648", "2147483647"]),
        SampleColumn::new("bigint", Int64, &["-9223372036854775808", "9223372036854775807"]),
        SampleColumn::new("numeric(38,0)", decimal(38, 0), &[MAX_38_DIGITS, "0"]),
        SampleColumn::new("decimal(38,10)", decimal(38, 10), DECIMALS_38_10),
        SampleColumn::new("decimal(38,38)", decimal(38, 38), DECIMALS_38_38),
        SampleColumn::new(
            "money",
            decimal(19, 4),
            &["922337203685477.5807", "-922337203685477.5808"],
        ),
        SampleColumn::new("smallmoney", decimal(10, 4), &["214748.3647", "-214748.3648"]),
    ]
}

fn floats() -> Vec<SampleColumn> {
    vec![
        SampleColumn::new("real", Float32, FLOATS_32),
        SampleColumn::new("float", Float64, FLOATS_64),
    ]
}

fn times() -> Vec<SampleColumn> {
    let with_seven_digits = |text| Sample::new(text).unfit_for(&[POSTGRES]);
    let timestamp = |digits| Timestamp { digits };
    let offsets = ["2024-03-01T00:30:00.123456+05:45", "1900-01-01T23:59:59.999999-14:00"];
    vec![
        SampleColumn::new("date", Date, DATES),
        SampleColumn::new("time(0)", Time { digits: 0 }, &["23:59:59"]),
        SampleColumn::new("time(7)", Time { digits: 7 }, &["00:00:00"])
            .and(with_seven_digits("23:59:59.9999999")),
        SampleColumn::new(
            "smalldatetime",
            timestamp(0),
            &["1900-01-01T00:00:00", "2079-06-06T23:59:00"],
        ),
        SampleColumn::new(
            "datetime",
            timestamp(3),
            &["1753-01-01T00:00:00.003", "9999-12-31T23:59:59.997"],
        ),
        SampleColumn::new("datetime2(6)", timestamp(6), TIMESTAMPS),
        SampleColumn::new("datetime2(7)", timestamp(7), &["2024-02-29T01:02:03"])
            .and(with_seven_digits("0001-01-01T00:00:00.0000001"))
            .and(with_seven_digits("9999-12-31T23:59:59.9999999")),
        SampleColumn::new("datetimeoffset(7)", TimestampOffset { digits: 7 }, &offsets)
            .and(with_seven_digits("9999-12-31T23:59:59.9999999+14:00")),
    ]
}

/// The types without an `n` get only ASCII, since the database may have any code page.
fn text() -> Vec<SampleColumn> {
    let up_to = |chars| Text { max_chars: Some(chars) };
    let with_nul = Sample::new("a\0b")
        .written_as("CAST(0x610000006200 AS nvarchar(40))")
        .unfit_for(&[POSTGRES]);
    vec![
        SampleColumn::new("char(5)", up_to(5), &["ab   "]),
        SampleColumn::new("varchar(8000)", up_to(8000), &["", &large_text(8000)]),
        SampleColumn::new("nchar(3)", up_to(3), &["ü  "]),
        SampleColumn::new("nvarchar(40)", up_to(40), AWKWARD_TEXTS).and(with_nul),
        SampleColumn::new("varchar(max)", LogicalType::TEXT, &["", "", &large_text(9000)]),
        SampleColumn::new("nvarchar(max)", LogicalType::TEXT, &["", "😀", "", &"ж".repeat(5000)]),
        SampleColumn::new("text", LogicalType::TEXT, &["old text"]),
        SampleColumn::new("ntext", LogicalType::TEXT, &["old ж"]),
    ]
}

fn other_types() -> Vec<SampleColumn> {
    let up_to = |bytes| Binary { max_bytes: Some(bytes) };
    let unlimited = Binary { max_bytes: None };
    let variant = |text, sql, converted| Sample::new(text).written_as(sql).converted_to(converted);
    vec![
        SampleColumn::new("binary(4)", up_to(4), &["0x01000000"]),
        SampleColumn::new("varbinary(8)", up_to(8), &["0x00FF", "0x"]),
        SampleColumn::new("varbinary(max)", unlimited, &[&format!("0x{}", "00FF".repeat(4500))]),
        SampleColumn::new("image", unlimited, &["0xDEADBEEF"]),
        SampleColumn::new("uniqueidentifier", Uuid, UUIDS),
        SampleColumn::new("xml", LogicalType::TEXT, &[r#"<a b="1">ж</a>"#]),
        SampleColumn::new("hierarchyid", Text { max_chars: Some(4000) }, &["/", "/1/2/"]),
        SampleColumn::new("geography", LogicalType::TEXT, &[]).and(
            Sample::new("SRID=4326;POINT (1 2)")
                .written_as("geography::STGeomFromText('POINT (1 2)', 4326)"),
        ),
        SampleColumn::new("geometry", LogicalType::TEXT, &[]).and(
            Sample::new("SRID=0;LINESTRING (0 0, 1 2)")
                .written_as("geometry::STGeomFromText('LINESTRING (0 0, 1 2)', 0)"),
        ),
        SampleColumn::new("sql_variant", Variant, &[])
            .and(variant("int:42", "42", "42"))
            .and(variant("money:1.2345", "CAST(1.2345 AS money)", "1.2345"))
            .and(variant("nvarchar:ж:x", "N'ж:x'", "ж:x")),
    ]
}
