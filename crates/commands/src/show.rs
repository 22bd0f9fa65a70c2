//! `show` prints the settings of a process, with defaults and without secrets.

use piste_home::Home;
use piste_model::Result;
use piste_ops::output::Output;
use serde_json::json;

use crate::parameters::Parameters;
use crate::results::json_about;

pub fn run(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&["process", "id"])?;
    let process = parameters.take_process()?;
    let shown = home.settings(process)?.shown();
    let result = json_about(process, json!({ "parameters": shown }));
    output.result(&result, shown.to_string().trim_end())
}
