//! Log lines, to standard error and to the run's `train.log`, and the progress bar that shares the terminal.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle, WeakProgressBar};
use log::{Level, LevelFilter};

use crate::error::{FileContext, Result};

struct Sink {
    file: Option<File>,
    /// What was logged before the file was opened.
    backlog: Vec<u8>,
    bar: Option<WeakProgressBar>,
}

static SINK: Mutex<Sink> = Mutex::new(Sink { file: None, backlog: Vec::new(), bar: None });

fn sink() -> MutexGuard<'static, Sink> {
    SINK.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sink {
    fn record(&mut self, line: &[u8]) {
        match &mut self.file {
            // A log that cannot be written is no reason to lose a run.
            Some(file) => drop(file.write_all(line)),
            None => self.backlog.extend(line),
        }
    }
}

/// Writes each line to the log file and to standard error.
struct Tee;

impl Write for Tee {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut sink = sink();
        sink.record(line);
        let print = || io::stderr().write_all(line);
        match sink.bar.as_ref().and_then(WeakProgressBar::upgrade) {
            Some(bar) => bar.suspend(print)?,
            None => print()?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Escapes control characters, so that text from data, configs and file names cannot send commands to a terminal.
/// The escapes are JSON's, so a line of JSON keeps its meaning.
pub fn printable(text: impl std::fmt::Display) -> String {
    let mut escaped = String::new();
    for character in text.to_string().chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

fn timestamped(message: impl std::fmt::Display) -> String {
    format!("{} {}\n", humantime::format_rfc3339_seconds(SystemTime::now()), printable(message))
}

pub fn start() {
    let mut builder = env_logger::Builder::new();
    builder
        .filter_module("meshtune", LevelFilter::Info)
        .parse_env("MESHTUNE_LOG")
        .target(env_logger::Target::Pipe(Box::new(Tee)));
    builder.format(|out, record| {
        let label = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        out.write_all(timestamped(format_args!("{label}{}", record.args())).as_bytes())
    });
    builder.init();
}

/// Logs only errors from here on. Every rank but rank 0 calls this, since their other lines would repeat rank 0's.
pub fn log_errors_only() {
    log::set_max_level(LevelFilter::Error);
}

pub fn append_to(path: &Path) -> Result<()> {
    let file = File::options().create(true).append(true).open(path).while_trying("write", path)?;
    let mut sink = sink();
    sink.file = Some(file);
    let backlog = std::mem::take(&mut sink.backlog);
    sink.record(&backlog);
    Ok(())
}

/// Logs a line whose content the progress bar already shows on the terminal.
pub fn write_to_file_only(message: &str) {
    sink().record(timestamped(message).as_bytes());
}

/// Shows how far long work has come: as a bar on a terminal, and otherwise as a line now and then.
pub struct Progress {
    bar: ProgressBar,
    verb: &'static str,
    noun: &'static str,
    last_line: Option<Instant>,
}

impl Progress {
    const LINE_INTERVAL: Duration = Duration::from_secs(30);

    pub fn new(verb: &'static str, total: usize, noun: &'static str) -> Self {
        let bar = progress_bar(total as u64, &format!("{verb} {{pos}}/{{len}} {noun} {{bar:24}} {{eta}} left"));
        Self { bar, verb, noun, last_line: None }
    }

    pub fn advance(&mut self, count: usize) {
        self.set(self.bar.position() as usize + count);
    }

    pub fn set(&mut self, done: usize) {
        let Self { bar, verb, noun, .. } = self;
        bar.set_position(done as u64);
        if bar.is_hidden() && self.last_line.is_none_or(|last| last.elapsed() > Self::LINE_INTERVAL) {
            let total = bar.length().unwrap_or_default();
            let seconds_left = bar.elapsed().as_secs_f64() * (total - done as u64) as f64 / done.max(1) as f64;
            let left = humantime::format_duration(Duration::from_secs(seconds_left as u64));
            log::info!("{verb} {done}/{total} {noun}  {left} left");
            self.last_line = Some(Instant::now());
        }
    }
}

/// A bar that log lines scroll above. It is drawn only on a terminal, and is cleared when it is dropped.
/// A name in its message must first be made [`printable`].
pub fn progress_bar(length: u64, template: &str) -> ProgressBar {
    // mpirun gives each rank a pipe and copies it to its own standard error, so check whether that is a terminal.
    let launcher_has_terminal = || {
        let output = std::fs::read_link(format!("/proc/{}/fd/2", std::os::unix::process::parent_id()));
        std::env::var_os("OMPI_COMM_WORLD_RANK").is_some() && output.is_ok_and(|path| path.starts_with("/dev/pts"))
    };
    let on_terminal = std::env::var("TERM").is_ok_and(|term| term != "dumb")
        && (io::stderr().is_terminal() || launcher_has_terminal());
    let target = if on_terminal {
        ProgressDrawTarget::term_like_with_hz(Box::new(console::Term::stderr()), 10)
    } else {
        ProgressDrawTarget::hidden()
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar =
        ProgressBar::with_draw_target(Some(length), target).with_style(style).with_finish(ProgressFinish::AndClear);
    sink().bar = Some(bar.downgrade());
    bar
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_as_in_json() {
        let text = "é\x1b[2J\r\x7f\u{9b}\n\t";
        assert_eq!(printable(text), "é\\u001b[2J\\u000d\\u007f\\u009b\n\t");
        assert_eq!(serde_json::from_str::<String>(&printable(serde_json::json!(text))).unwrap(), text);
    }
}
