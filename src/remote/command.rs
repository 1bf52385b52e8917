//! The site's copy command: a list of arguments with `{from}` and `{to}` in it, run without a shell.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use super::has_scheme;
use super::process::{self, Timeout};
use crate::error::{Error, Result};

const FROM: &str = "{from}";
const TO: &str = "{to}";
/// The launcher's variables are removed, since a child that links MPI would otherwise believe that it is this rank.
const LAUNCHER_PREFIXES: [&str; 5] = ["PMI_", "PMIX_", "OMPI_", "ORTE_", "PRTE_"];
/// How much of a failed command's output is quoted, from its end.
const QUOTED_BYTES: u64 = 2000;

pub struct CopyCommand {
    program: String,
    arguments: Vec<String>,
}

impl CopyCommand {
    pub fn for_fetch(configured: Option<&[String]>, from: &str) -> Result<Self> {
        Self::new("remote.fetch", configured, from, &["hdfs", "dfs", "-get", FROM, TO])
    }

    pub fn for_upload(configured: Option<&[String]>, to: &str) -> Result<Self> {
        Self::new("remote.upload", configured, to, &["hdfs", "dfs", "-put", "-f", FROM, TO])
    }

    fn new(key: &str, configured: Option<&[String]>, remote: &str, hdfs_default: &[&str]) -> Result<Self> {
        let example = format!("as in [\"rclone\", \"copyto\", \"{FROM}\", \"{TO}\"]");
        let words = match configured {
            Some(words) => words.to_vec(),
            None if has_scheme(remote, "hdfs") => hdfs_default.iter().map(|word| word.to_string()).collect(),
            None => return Err(Error::config(key, format!("is needed for {remote}, {example}"))),
        };
        let Some((program, arguments)) = words.split_first() else {
            return Err(Error::config(key, format!("is empty; give a program and its arguments, {example}")));
        };
        for placeholder in [FROM, TO] {
            if !arguments.iter().any(|word| word.contains(placeholder)) {
                return Err(Error::config(
                    key,
                    format!("has no argument with {placeholder}; list each one, {example}"),
                ));
            }
        }
        if which::which(program).is_err() {
            return Err(Error::config(key, format!("cannot find the program {program:?}, needed for {remote}")));
        }
        Ok(Self { program: program.clone(), arguments: arguments.to_vec() })
    }

    /// The command is killed if it exceeds `timeout`.
    pub fn copy(&self, from: impl AsRef<OsStr>, to: impl AsRef<OsStr>, timeout: Timeout) -> io::Result<()> {
        let arguments = self.arguments.iter().map(|word| substitute(word, from.as_ref(), to.as_ref()));
        run(&self.program, arguments, timeout)
    }

    /// Hadoop's `-put` creates no folders, so we do, with the same program and options. Other tools create their own.
    pub fn create_folder(&self, folder: &str, timeout: Duration) -> io::Result<()> {
        let Some(verb) = self.arguments.iter().position(|word| word == "-put" || word == "-copyFromLocal") else {
            return Ok(());
        };
        let options = self.arguments[..verb].iter().map(String::as_str);
        run(&self.program, options.chain(["-mkdir", "-p", folder]), Timeout::Total(timeout))
    }
}

/// Replaces the placeholders in one pass, so that a path that itself contains `{from}` or `{to}` stays as it is.
fn substitute(template: &str, from: &OsStr, to: &OsStr) -> OsString {
    let with_to = |part: &str| part.split(TO).map(OsStr::new).collect::<Vec<_>>().join(to);
    template.split(FROM).map(with_to).collect::<Vec<_>>().join(from)
}

fn run(program: &str, arguments: impl Iterator<Item: AsRef<OsStr>>, timeout: Timeout) -> io::Result<()> {
    // The output goes to a file, since a pipe would stay open as long as any daemon that the command leaves behind.
    let mut output = tempfile::tempfile()?;
    let mut command = process::command(program);
    command.args(arguments).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
    for (name, _) in std::env::vars_os() {
        if LAUNCHER_PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            command.env_remove(name);
        }
    }
    let status = process::run(command, timeout)
        .map_err(|error| io::Error::other(format!("cannot run setsid {program}: {error}")))?;
    let failure = match status {
        Some(status) if status.success() => return Ok(()),
        Some(status) => format!("failed ({status})"),
        None => format!("{timeout}, and was killed"),
    };
    let mut tail = Vec::new();
    output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(QUOTED_BYTES)))?;
    output.take(QUOTED_BYTES).read_to_end(&mut tail)?;
    let message = format!("{program} {failure}\n{}", String::from_utf8_lossy(&tail));
    // Slurm warns of the time limit by sending USR1 to every process of a job step, which kills most programs.
    let killed_by_usr1 = status.is_some_and(|status| status.signal() == Some(libc::SIGUSR1));
    let kind = if killed_by_usr1 { io::ErrorKind::Interrupted } else { io::ErrorKind::Other };
    Err(io::Error::new(kind, message.trim_end()))
}
