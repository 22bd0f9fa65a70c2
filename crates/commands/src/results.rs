//! The parts that the results of several commands share.

use piste_home::Process;
use piste_model::{Error, Result};
use piste_ops::output::Output;
use serde_json::{Value, json};

/// A JSON object with the fields `process` and `id`, and then those of `details`.
pub(crate) fn json_about(process: Process, details: Value) -> Value {
    let mut result = json!(process);
    if let (Some(result), Value::Object(details)) = (result.as_object_mut(), details) {
        result.extend(details);
    }
    result
}

/// Prints SQL for a DBA to run.
pub(crate) fn print_script(statements: &[String], output: &mut Output) -> Result<()> {
    output.result(&json!({ "script": statements }), statements.join("\n"))
}

pub(crate) fn messages_of(errors: &[Error]) -> Vec<String> {
    errors.iter().map(Error::to_string).collect()
}
