use std::path::Path;

use piste_model::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::catalog::Catalog;
use crate::database_type::{
    CONNECTTIMEOUT, ConnectionKind, DBNAME, IOTIMEOUT, PASSWORD, SERVER, USER, port,
};
use crate::database_types::ALL;
use crate::{Connection, DatabaseType, Home, Parameter, Process, ProcessKind, Settings, Subject};

const APPLY: Subject = Subject::Process(ProcessKind::Apply);

fn all_parameters() -> Vec<&'static Parameter> {
    Catalog::new(APPLY, ALL).all_parameters().collect()
}

fn update(mut settings: Settings, words: &str) -> Result<Settings> {
    let pairs = words.split(' ').map(|word| word.split_once('=').unwrap());
    let pairs: Vec<_> = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    settings.update(&pairs, Path::new("/"))?;
    Ok(settings)
}

fn refusal(subject: Subject, words: &str) -> String {
    update(Settings::new(subject, ALL), words).err().unwrap().to_string()
}

fn temporary_home() -> (tempfile::TempDir, Home) {
    let directory = tempfile::tempdir().unwrap();
    let home = Home::locate(Some(directory.path().into())).unwrap();
    (directory, home)
}

#[test]
fn the_manual_lists_every_parameter_with_its_default() {
    let manual = include_str!("../../../docs/parameters.md");
    for Parameter { name, default, .. } in all_parameters() {
        let default_cell = default.map(|value| format!("`{value}` ")).unwrap_or_default();
        let start = format!("| `{name}` | ");
        let mut rows = manual.lines().filter_map(|line| line.strip_prefix(&start));
        let is_listed = rows.any(|row| {
            row.starts_with(&format!("{default_cell}|"))
                || default.is_some_and(|value| row.contains(&format!("the default is {value} ")))
        });
        assert!(is_listed, "docs/parameters.md lacks {name} with the default {default:?}");
    }
}

#[test]
fn every_default_is_valid() {
    for parameter in all_parameters() {
        if let Some(default) = parameter.default {
            assert_eq!(parameter.normalise(default, Path::new("/")), Ok(default.to_owned()));
        }
    }
}

#[test]
fn defaults_follow_the_type_of_database() {
    let defaults = |dbtype: &str| {
        let settings = update(Settings::new(APPLY, ALL), &format!("dbtype={dbtype}")).unwrap();
        ["port", "ddlprocessing", "applymode"]
            .map(|name| settings.get(name).unwrap_or("-").to_owned())
    };
    assert_eq!(defaults("MSSQL"), ["1433", "native", "-"]);
    assert_eq!(defaults("postgres"), ["5432", "dictionary", "-"]);
    assert_eq!(defaults("snowflake"), ["-", "dictionary", "direct"]);
}

#[test]
fn a_parameter_of_another_type_is_refused_with_the_types_that_take_it() {
    assert_eq!(
        refusal(APPLY, "dbtype=snowflake server=db"),
        "server is a parameter of dbtype=mssql and postgres only"
    );
    assert_eq!(
        refusal(APPLY, "dbtype=postgres applymode=staging"),
        "applymode is a parameter of process=apply with dbtype=snowflake only"
    );
    assert_eq!(
        refusal(Subject::Source, "dbtype=snowflake"),
        "dbtype must be mssql or postgres here, not 'snowflake'"
    );
    assert_eq!(
        refusal(APPLY, "authtype=0 privatekey=key"),
        "a private key has an effect only with authtype=1"
    );
}

#[test]
fn a_new_type_of_database_needs_only_its_declaration() {
    const NEW_TYPE: DatabaseType = DatabaseType {
        name: "newdb",
        other_names: &[],
        title: "NewDB",
        connection: ConnectionKind::Host { needs_password: true, takes_several_hosts: false },
        connection_parameters: &[
            SERVER,
            port("3306"),
            DBNAME,
            USER,
            PASSWORD,
            CONNECTTIMEOUT,
            IOTIMEOUT,
        ],
        variables: &[],
        apply_parameters: &[],
        defaults: &[("chunkrows", "7")],
        constraints: &[],
        source: None,
        public_schema: None,
        can_be_promoted: false,
        has_merge_controller: false,
        has_removal_options: false,
    };
    let words = "capturename=shop dbtype=newdb server=db dbname=shop user=rep";
    let settings = update(Settings::new(APPLY, &[&NEW_TYPE]), words).unwrap();
    assert_eq!(settings.connection().unwrap_err().to_string(), "password is not set");

    let config = update(settings, "password=x").unwrap().apply_config(1).unwrap();
    assert_eq!(config.chunk_rows, 7);
    assert!(
        matches!(config.connection, Connection::Host { dbtype: "newdb", host } if host.port == 3306)
    );
}

#[test]
fn a_secret_in_place_of_a_path_or_a_name_is_refused_and_not_quoted() {
    let body = "SECRET/0123456789".repeat(100);
    for secret in ["-----BEGIN\nSECRET", &body, "eyJhbGc.SECRET.c2ln"] {
        for start in ["privatekeyfile=", "tlsca=", "privatekey=file:", "password=env:"] {
            let message = refusal(APPLY, &format!("dbtype=snowflake {start}{secret}"));
            assert!(message.contains("must name a"), "{message}");
            assert!(!message.contains("SECRET"), "{message}");
        }
    }
}

#[test]
fn other_spellings_give_the_same_settings() {
    let settings = |words| update(Settings::new(APPLY, ALL), words).unwrap();
    let own = "dbtype=postgres server=db dbname=shop user=rep tls=verifyca tlsca=ca flushinterval=300 \
               iotimeout=3600 autostart=1";
    let times = "flushinterval=5M iotimeout=1h autostart=true";
    let words =
        "DBTYPE=PostgreSQL Host=db database=shop username=rep sslmode=require sslrootcert=ca";
    let url = "url=postgresql://rep@db/shop?sslmode=verify-ca&sslrootcert=ca";
    for other in [words, url] {
        assert!(update(settings(other), times).unwrap() == settings(own), "{other}");
    }
    assert!(settings("dbtype=postgres tls=strict") == settings("dbtype=postgres tls=verify"));
}

#[test]
fn a_value_of_another_type_of_database_is_refused_whenever_it_is_set() {
    let early = update(Settings::new(APPLY, ALL), "identifiers=fold").unwrap();
    assert!(update(early.clone(), "dbtype=snowflake").is_ok());
    let expected = "identifiers must be preserve or lower, not 'fold'";
    assert_eq!(update(early, "dbtype=postgres").err().unwrap().to_string(), expected);
    assert_eq!(refusal(APPLY, "identifiers=fold dbtype=postgres"), expected);
    assert!(refusal(APPLY, "url=sqlserver://db/shop?sslmode=prefer").starts_with("tls must be"));
}

#[test]
fn only_a_list_may_be_an_array_in_a_file() {
    let (_directory, home) = temporary_home();
    let process = Process::capture(1);
    home.save_settings(process, &home.new_settings(Subject::Process(process.kind))).unwrap();
    let read = |text: &str| {
        std::fs::write(home.config_file(process), text).unwrap();
        home.settings(process).map_err(|error| error.to_string())
    };
    let settings = read("DmlInclude = ['a.%', 'b.%']\nskipapply = [1, 2]").unwrap();
    assert_eq!(settings.get("dmlinclude"), Some("a.%,b.%"));
    assert_eq!(settings.get("skipapply"), Some("1,2"));
    assert!(read("dbname = ['a']").err().unwrap().ends_with("dbname cannot be a TOML array"));
    assert!(read("dmlinclud = ['a.%']").err().unwrap().ends_with("did you mean dmlinclude?"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..Default::default() })]

    #[test]
    fn what_is_accepted_reads_back_from_its_file(
        parameter in proptest::sample::select(all_parameters()),
        value in r#"-?[0-9]{1,4}(\.[0-9])?|(env:|file:|cmd:|literal:)?[a-z"'\\ .%\n=#é]{0,10}|off|nan|inf"#,
        process in proptest::sample::select(vec![Process::capture(1), Process::apply(1)]),
    ) {
        let (_directory, home) = temporary_home();
        let mut settings = home.new_settings(Subject::Process(process.kind));
        let pair = (parameter.name.to_uppercase(), value);
        if settings.update(&[pair], Path::new("/base")).is_ok() {
            home.save_settings(process, &settings).unwrap();
            prop_assert!(home.settings(process).unwrap() == settings);
        }
    }
}
