//! Masks and rules, from their text to what they match and make.

use std::sync::Arc;

use piste_model::{
    CellState, Column, LoadOption, LogicalType, Result, RowsBuilder, TableDef, TableName,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Filter, LoadMasks, Mapping, Masks, Place, Projection, Rule};

fn matches(masks: &str, schema: &str, table: &str) -> bool {
    masks.parse::<Masks>().unwrap().matches(&TableName::new(schema, table))
}

#[test]
fn percent_is_any_run_and_underscore_is_itself() {
    assert!(matches("dbo.%", "dbo", "orders"));
    assert!(matches("%.rep%,%.tmp%", "sales", "tmp1"));
    assert!(matches("report.%#", "report", "x#"));
    assert!(!matches("dbo.a_c", "dbo", "abc"));
    assert!(!matches("dbo.ab%ba", "dbo", "aba"));
    assert!(!matches("dbo.[100%]", "dbo", "1000"));
}

#[test]
fn untidy_typing_means_the_same() {
    for masks in [" DBO . Order Details ,", "x.y;[dbo].\"order details\"", "x.y\r\n\r\ndbo.order%"]
    {
        assert!(matches(masks, "dbo", "Order Details"), "{masks}");
    }
}

#[test]
fn the_first_matching_load_mask_gives_the_option() {
    let masks: LoadMasks = "dbo.big : t, dbo.%, report.%:A".parse().unwrap();
    let option = |schema, table| masks.option_for(&TableName::new(schema, table));
    assert_eq!(option("dbo", "big"), Some(LoadOption::Truncate));
    assert_eq!(option("dbo", "other"), Some(LoadOption::Unstated));
    assert_eq!(option("report", "x"), Some(LoadOption::Append));
    assert_eq!(option("hr", "x"), None);
}

#[test]
fn errors_point_at_the_place() {
    for (text, expected) in [
        (
            "dbo.a,orders",
            "'orders' has no schema: write schema.table, as in dbo.% (at character 7)",
        ),
        ("dbo.a dbo.b", "(at character 10)"),
        ("dbo.[a", "the closing ] is missing (at character 5)"),
        ("dbo.*", "the wildcard is %"),
        ("dbo.", "a name is missing"),
        ("dbo.%:T", "takes no option"),
    ] {
        let error = text.parse::<Masks>().unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
    let error = "dbo.%:CT".parse::<LoadMasks>().unwrap_err().to_string();
    assert!(error.contains("'CT' is no load option"), "{error}");
}

#[test]
fn malformed_rules_point_at_the_place() {
    for (text, expected) in [
        ("rule=(a.b:c.d)", "must start with an id"),
        ("1,rule=(a.b c.d)", ": is missing"),
        ("1,rule=(a.b:c.d", ") is missing: write ID,rule=(SOURCE:TARGET) (at character 16)"),
        ("1,rule=(a.b:c.d.e)", "both sides"),
        ("1,rule=(a.%:c.%_%)", "more % signs"),
        (
            "1,rule=(a.b.c:a.b.c,type=blob)",
            "'blob' is no type that a rule can give; the manual lists them (at character 21)",
        ),
        ("1,rule=(a.b.c:a.b.c,value=f(x);y)", "semicolon"),
        ("1,rule=(a.b.NULL:a.b.c)", "needs a type or a value"),
    ] {
        let error = text.parse::<Rule>().unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
    let error = r#"1,rule=(a.b;DELETE;"x=1) OR (1=1")"#.parse::<Filter>().unwrap_err().to_string();
    assert!(error.contains("unmatched"), "{error}");
}

/// `s.t (id int PRIMARY KEY, name varchar(10))`.
fn table() -> Arc<TableDef> {
    let columns = vec![
        Column::new(1, "id", LogicalType::Int32, "int", false),
        Column::new(2, "name", LogicalType::Text { max_chars: Some(10) }, "varchar(10)", true),
    ];
    Arc::new(TableDef::new(1, TableName::new("s", "t"), columns, vec![0]))
}

/// A mapping of rules that are given as `SOURCE:TARGET`, and numbered from 1.
fn mapping(rules: &[&str], place: Place) -> Mapping {
    let parse = |(id, rule)| format!("{id},rule=({rule})").parse().unwrap();
    Mapping::new((1..).zip(rules).map(parse).collect(), place)
}

fn project(rules: &[&str], place: Place) -> Result<Projection> {
    Ok(mapping(rules, place).project(&table())?.unwrap())
}

#[test]
fn a_value_that_its_new_type_cannot_hold_is_cut_only_on_request() {
    let mut builder = RowsBuilder::new(&table().columns);
    builder.push_texts([Some("7"), Some("Annabel")]);
    let rows = builder.finish();

    let cut = project(&["s.t.name:s.t.name,length=3,value=cut"], Place::Capture).unwrap();
    assert_eq!(cut.rows(&rows).text(LogicalType::TEXT, 0, 1).unwrap(), "Ann");
    let shortened = project(&["s.t.name:s.t.name,length=3"], Place::Capture).unwrap();
    assert_eq!(shortened.rows(&rows).cell_state(0, 1), Some(CellState::Raw("Annabel")));
}

#[test]
fn a_constant_that_a_rule_declares_as_key_joins_the_key() {
    let mapped = project(&["s.t.NULL:s.t.site,value='north',key=1"], Place::Capture).unwrap();
    assert_eq!(mapped.table.key, [0, 2]);
    assert_eq!(mapped.table.declared_key, None);
}

#[test]
fn only_the_capture_can_leave_out_a_key_column() {
    let mapped = project(&["s.t.id:NULL"], Place::Capture).unwrap();
    assert!(mapped.needs_old_rows && mapped.table.is_keyless());
    let error = project(&["s.t.id:NULL"], Place::Apply("postgres".into())).unwrap_err();
    assert!(error.to_string().ends_with("Put these rules on the capture"), "{error}");
}

#[test]
fn a_formula_cannot_read_what_the_capture_hides() {
    let rules = ["s.t.name:s.t.name,value=hash", "s.t.NULL:s.t.loud,value=upper(name)"];
    let error = project(&rules, Place::Capture).unwrap_err();
    assert!(error.to_string().contains("keep name out of the trail"), "{error}");
}

#[test]
fn rules_that_decide_nothing_are_reported() {
    let rules = mapping(&["s.%:x.%", "s.t.name:NULL", "other.%:NULL"], Place::Capture);
    assert_eq!(
        rules.unused_rules(&[table()]),
        ["map=2 is shadowed by map=1: the first matching rule wins", "map=3 matches nothing"]
    );
}

/// A slow matcher that is plainly right, to compare with.
fn matches_by_backtracking(pattern: &[u8], name: &[u8]) -> bool {
    match pattern.split_first() {
        None => name.is_empty(),
        Some((b'%', rest)) => (0..=name.len()).any(|n| matches_by_backtracking(rest, &name[n..])),
        Some((c, rest)) => name.first() == Some(c) && matches_by_backtracking(rest, &name[1..]),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_name_can_be_written_in_brackets(
        schema in ".{1,8}",
        table in r#"[a-z.,:%\[\]" ]{1,8}"#,
    ) {
        let mask = format!("[{}].[{}]", schema.replace(']', "]]"), table.replace(']', "]]"));
        prop_assert!(matches(&mask, &schema, &table));
        let longer = table + "x";
        prop_assert!(!matches(&mask, &schema, &longer));
    }

    #[test]
    fn any_name_can_be_written_in_a_rule(name in r#"[a-z.,:;%()\[\]"' ]{1,8}"#) {
        let bracketed = name.replace(']', "]]");
        let quoted = name.replace('"', "\"\"");
        let rule = format!("s.t.id:s.[{bracketed}].\"{quoted}\"");
        let mapped = project(&[&rule], Place::Capture).unwrap().table;
        prop_assert_eq!(&mapped.name.table, &name);
        prop_assert_eq!(&mapped.columns[0].name, &name);
    }

    #[test]
    fn matching_agrees_with_backtracking(pattern in "[ab%]{1,6}", name in "[ab]{1,6}") {
        let expected = matches_by_backtracking(pattern.as_bytes(), name.as_bytes());
        prop_assert_eq!(matches(&format!("s.{pattern}"), "s", &name), expected);
    }

    #[test]
    fn a_mask_parses_again_as_it_is_shown(text in r#"[aé.,:%\[\]"* ]{0,12}"#) {
        if let Ok(masks) = text.parse::<Masks>() {
            let shown: Vec<_> = masks.iter().map(ToString::to_string).collect();
            prop_assert_eq!(shown.join(",").parse(), Ok(masks));
        }
    }
}
