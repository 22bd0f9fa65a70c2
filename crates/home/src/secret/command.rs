//! Runs the command of a `cmd:` secret. No error quotes the command, or what it has printed.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use piste_model::{Error, ErrorClass, Result};
use rustix::process::{Pid, Signal, kill_process_group};

/// Less than the silence after which a worker counts as stalled.
const TIMEOUT: Duration = Duration::from_secs(25);
/// Far above any key or token.
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// The shell's exit codes for a command that it cannot run, or cannot find.
const CANNOT_RUN: [i32; 2] = [126, 127];

/// What the command prints, without the spaces and line ends round it.
pub(super) fn output_of(command: &str) -> Result<String> {
    output_within(command, TIMEOUT)
}

fn output_within(command: &str, timeout: Duration) -> Result<String> {
    // It runs in one folder whoever starts it, so that what works in a check works in a worker.
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", command]).current_dir("/").process_group(0);
    shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let child = shell.spawn().map_err(Error::transient)?;
    let group = Pid::from_child(&child);
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(read_to_exit(child)));
    let Ok(outcome) = receiver.recv_timeout(timeout) else {
        // It may have ended just now.
        let _ = kill_process_group(group, Signal::KILL);
        return Err(Error::transient(format!("it has not ended within {} s", timeout.as_secs())));
    };
    let (status, output) = outcome.map_err(Error::transient)?;
    if output.len() as u64 > MAX_OUTPUT_BYTES {
        return Err(Error::config("it has printed over 1 MiB"));
    }
    if !status.success() {
        // A vault that is out of reach may come back.
        let is_wrong = status.code().is_some_and(|code| CANNOT_RUN.contains(&code));
        let class = if is_wrong { ErrorClass::Config } else { ErrorClass::Transient };
        let advice = "To see why, run it by hand in the folder /";
        return Err(Error::new(class, format!("it has failed with {status}")).advice(advice));
    }
    let text =
        String::from_utf8(output).map_err(|_| Error::config("what it prints is not UTF-8"))?;
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err(Error::transient("it has printed nothing")),
        secret => Ok(secret.to_owned()),
    }
}

fn read_to_exit(mut child: Child) -> io::Result<(ExitStatus, Vec<u8>)> {
    let mut output = Vec::new();
    if let Some(stdout) = child.stdout.take() {
        stdout.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut output)?;
    }
    Ok((child.wait()?, output))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_has_its_class_and_quotes_nothing() {
        assert_eq!(output_of("printf ' hush\\r\\n'").unwrap(), "hush");
        for (command, class) in [
            ("echo hush; echo hush >&2; exit 2", ErrorClass::Transient),
            ("true hush", ErrorClass::Transient),
            ("hush-is-no-program", ErrorClass::Config),
            ("yes hush", ErrorClass::Config),
        ] {
            let error = output_of(command).unwrap_err();
            assert_eq!(error.class, class, "{command}");
            assert!(!error.to_string().contains("hush"), "{error}");
        }
    }

    #[test]
    fn a_command_that_does_not_end_is_ended() {
        let error = output_within("sleep 600", Duration::from_millis(1)).unwrap_err();
        assert!(error.is_transient() && error.to_string().contains("has not ended"));
    }
}
