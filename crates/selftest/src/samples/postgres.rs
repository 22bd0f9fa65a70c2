//! PostgreSQL's types. Of those that travel as their text, a few stand for all.

use piste_home::{MSSQL, SNOWFLAKE};
use piste_model::Element;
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

/// A value that no other type of database holds.
fn own(text: &str) -> Sample {
    Sample::new(text).unfit_for(&[MSSQL, SNOWFLAKE])
}

fn numbers() -> Vec<SampleColumn> {
    let decimal = |precision, scale| Decimal { precision, scale };
    let unlimited = format!("-{MAX_38_DIGITS}{MAX_38_DIGITS}.{MAX_38_DIGITS}");
    vec![
        SampleColumn::new("boolean", Boolean, &["false", "true"]),
        SampleColumn::new("smallint", Int16, &["-32768", "32767"]),
        SampleColumn::new("integer", Int32, &["-2147483648", "2147483647"]),
        SampleColumn::new("bigint", Int64, &["-9223372036854775808", "9223372036854775807"]),
        SampleColumn::new("numeric(38,0)", decimal(38, 0), &[MAX_38_DIGITS, "0"]).and(own("NaN")),
        SampleColumn::new("numeric(38,10)", decimal(38, 10), DECIMALS_38_10),
        SampleColumn::new("numeric(38,38)", decimal(38, 38), DECIMALS_38_38),
        SampleColumn::new("numeric", Number, &[&unlimited, "1.500", "NaN"]),
    ]
}

fn floats() -> Vec<SampleColumn> {
    let not_finite = |text| Sample::new(text).unfit_for(&[MSSQL]);
    vec![
        SampleColumn::new("real", Float32, FLOATS_32).and(not_finite("NaN")),
        SampleColumn::new("double precision", Float64, FLOATS_64)
            .and(not_finite("NaN"))
            .and(not_finite("Infinity"))
            .and(not_finite("-Infinity"))
            .and(own("5e-324")),
    ]
}

fn times() -> Vec<SampleColumn> {
    let digits = 6;
    let instants = ["0001-01-01T00:00:00+00:00", "2024-03-01T00:30:00.123456+05:45"];
    vec![
        SampleColumn::new("date", Date, DATES).and(own("infinity")).and(own("0044-03-15 BC")),
        SampleColumn::new(
            "time without time zone",
            Time { digits },
            &["00:00:00", "23:59:59.999999"],
        )
        .and(own("24:00:00")),
        SampleColumn::new("timestamp without time zone", Timestamp { digits }, TIMESTAMPS)
            .and(own("-infinity")),
        SampleColumn::new("timestamp with time zone", Instant { digits }, &instants),
        SampleColumn::new("interval", LogicalType::TEXT, &["1 year 2 mons -3 days +04:05:06.789"]),
    ]
}

fn text() -> Vec<SampleColumn> {
    let up_to = |chars| Text { max_chars: Some(chars) };
    vec![
        SampleColumn::new("character(5)", up_to(5), &["ab   "]),
        SampleColumn::new("character varying(2)", up_to(2), &["😀😀"]),
        SampleColumn::new("character varying(40)", up_to(40), AWKWARD_TEXTS),
        SampleColumn::new("text", LogicalType::TEXT, &["", &large_text(9000)]),
    ]
}

fn other_types() -> Vec<SampleColumn> {
    let document = r#"{"a": [1, -2.5, null, true], "b": {"ж": "\"😀\\"}}"#;
    let array = |text, json| Sample::new(text).converted_to(json);
    let large = format!(r"\x{}", "00ff".repeat(4500));
    vec![
        SampleColumn::new("bytea", Binary { max_bytes: None }, &[r"\x", r"\x00ff", &large]),
        SampleColumn::new("uuid", Uuid, UUIDS),
        SampleColumn::new("json", Json, &[document, "[]"]),
        SampleColumn::new("jsonb", Json, &[document, "null", r#""""#]),
        SampleColumn::new("integer[]", Array { element: Element::Number }, &[])
            .and(array("{{1,2},{NULL,-4}}", "[[1,2],[null,-4]]"))
            .and(array("{}", "[]")),
        SampleColumn::new("text[]", Array { element: Element::Text }, &[])
            .and(array(r#"{"a b","NULL",NULL,"\""}"#, r#"["a b","NULL",null,"\""]"#)),
        SampleColumn::new("money", LogicalType::TEXT, &["-$92,233,720,368,547,758.08"]),
        SampleColumn::new("inet", LogicalType::TEXT, &["2001:db8::1/64"]),
        SampleColumn::new("bit varying(8)", LogicalType::TEXT, &["101"]),
        SampleColumn::new("int4range", LogicalType::TEXT, &["[1,5)", "empty"]),
        SampleColumn::new("point", LogicalType::TEXT, &["(1,-2.5)"]),
    ]
}
