//! Finds out how an account's stages behave, for `piste selftest`.

use piste_connector::WriteBatch;
use piste_model::{Column, LogicalType, Result, RowsBuilder, TableDef, TableName};
use serde_json::Value;

use crate::client::SnowflakeSession;
use crate::sql::literal;
use crate::{parquet_file, upload};

/// The fields of a stage's description that say how to reach it, and hold no name or secret.
const SHOWN_FIELDS: [&str; 6] = [
    "locationType",
    "region",
    "isClientSideEncrypted",
    "useS3RegionalUrl",
    "useRegionalUrl",
    "useVirtualUrl",
];
/// Of these it is only said that they are given.
const NAMED_FIELDS: [&str; 2] = ["endPoint", "presignedUrl"];

/// Says in which cloud a stage is, and how Snowflake asks for files to be sent there.
/// `stage` is quoted.
pub async fn describe_stage_storage(session: &SnowflakeSession, stage: &str) -> Result<String> {
    let folder = literal(&format!("@{stage}/"));
    let statement = format!("PUT 'file:///piste/probe' {folder} AUTO_COMPRESS = FALSE");
    Ok(describe(&session.request_upload(&statement).await?["stageInfo"]))
}

fn describe(stage_info: &Value) -> String {
    let mut facts = Vec::new();
    for field in SHOWN_FIELDS {
        if !stage_info[field].is_null() {
            facts.push(format!("{field}={}", stage_info[field]));
        }
    }
    for field in NAMED_FIELDS {
        if stage_info[field].as_str().is_some_and(|value| !value.is_empty()) {
            facts.push(format!("{field} given"));
        }
    }
    let azure_token = stage_info["creds"]["AZURE_SAS_TOKEN"].as_str().unwrap_or_default();
    if let Some(version) = azure_token.split(['?', '&']).find_map(|part| part.strip_prefix("sv=")) {
        facts.push(format!("Azure token version {version}"));
    }
    facts.join(", ")
}

/// Whether a COPY with PURGE deletes its file while its transaction is still open. This creates a
/// stage and a table of the given names, which are quoted, and leaves them.
pub async fn is_purged_before_commit(
    session: &SnowflakeSession,
    stage: &str,
    table: &str,
) -> Result<bool> {
    session.execute(&format!("CREATE STAGE {stage}")).await?;
    session.execute(&format!("CREATE TABLE {table} (C0 NUMBER(9,0))")).await?;
    let folder = literal(&format!("@{stage}/"));
    for contents in parquet_file::encode(&one_row())? {
        upload::put(session, &folder, "probe.parquet", contents).await?;
    }
    let copy = format!(
        "COPY INTO {table} (C0) FROM (SELECT $1:C0::NUMBER(9,0) FROM {folder}) \
         FILE_FORMAT = (TYPE = PARQUET USE_VECTORIZED_SCANNER = TRUE) FORCE = TRUE PURGE = TRUE"
    );
    session.execute("BEGIN TRANSACTION").await?;
    let files_after_copy = async {
        session.execute(&copy).await?;
        session.query(&format!("LIST {folder}")).await
    }
    .await;
    session.execute("ROLLBACK").await?;
    Ok(files_after_copy?.rows().next().is_none())
}

fn one_row() -> WriteBatch {
    let nullable = false;
    let columns = vec![Column::new(1, "id", LogicalType::Int32, "int", nullable)];
    let mut rows = RowsBuilder::new(&columns);
    rows.push_texts([Some("1")]);
    let table = TableDef::new(0, TableName::new("", ""), columns, Vec::new());
    WriteBatch::plain(&table, vec![rows.finish()])
}

#[cfg(test)]
#[test]
fn a_stage_is_described_without_its_address_and_credentials() {
    let stage_info = serde_json::json!({
        "locationType": "AZURE",
        "location": "container/folder/",
        "endPoint": "blob.example.com",
        "presignedUrl": null,
        "creds": { "AZURE_SAS_TOKEN": "?sv=2020-08-04&sig=secret" },
    });
    let expected = r#"locationType="AZURE", endPoint given, Azure token version 2020-08-04"#;
    assert_eq!(describe(&stage_info), expected);
}
