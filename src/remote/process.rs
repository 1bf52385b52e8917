//! Runs a program within a time limit, and ends it together with its children.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, io, thread};

use super::{files_below, max_transfer_time};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A folder is listed only this many times within an idle timeout, to keep the load on a shared file system low.
const LISTINGS_PER_TIMEOUT: u32 = 10;

#[derive(Clone, Copy)]
pub enum Timeout<'a> {
    Total(Duration),
    /// The timer restarts whenever the files in `folder` show [`Progress`].
    Idle {
        duration: Duration,
        folder: &'a Path,
    },
}

/// Describes how a program exceeded the timeout, in words that follow its name.
impl fmt::Display for Timeout<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Total(duration) => write!(formatter, "had not finished after {} s", duration.as_secs()),
            Self::Idle { duration, .. } => {
                write!(formatter, "wrote nothing new for {} s (parallel.timeout)", duration.as_secs())
            }
        }
    }
}

/// A command for [`run`], which starts `program` in a session of its own. There it has no terminal, so a prompt for a
/// password fails instead of waiting.
pub fn command(program: &str) -> Command {
    // Calling setsid(2) ourselves would take a fork, which is not safe while a network card writes to our memory.
    let mut command = Command::new("setsid");
    command.args(["--", program]);
    command
}

/// Returns the program's exit status, or `None` if it had to be killed.
pub fn run(mut command: Command, timeout: Timeout) -> io::Result<Option<ExitStatus>> {
    let mut watchdog = Watchdog::start()?;
    let mut child = command.spawn()?;
    watchdog.watch_session_of(&child)?;
    let status = wait(&mut child, timeout)?;
    if status.is_some() {
        watchdog.disarm()?;
    } else {
        // The watchdog alone would miss a child that has not yet started its session.
        child.kill()?;
        drop(watchdog);
        // A thread reaps the child, since a process that is stuck in a file system may never exit.
        thread::spawn(move || child.wait());
    }
    Ok(status)
}

fn wait(child: &mut Child, timeout: Timeout) -> io::Result<Option<ExitStatus>> {
    let (Timeout::Total(duration) | Timeout::Idle { duration, .. }) = timeout;
    let mut started = Instant::now();
    let mut last_listing = started;
    let mut progress = Progress::new();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        if let Timeout::Idle { folder, .. } = timeout
            && last_listing.elapsed() > duration / LISTINGS_PER_TIMEOUT
        {
            last_listing = Instant::now();
            // A listing fails if a file is renamed during it. The next listing will see any progress.
            if progress.update(folder).unwrap_or(false) {
                started = last_listing;
            }
        }
        if started.elapsed() > duration {
            return Ok(None);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// What a program has written into a folder so far.
struct Progress {
    max_bytes: u64,
    max_blocks: u64,
    last_growth: Instant,
    last_write: Option<SystemTime>,
}

impl Progress {
    fn new() -> Self {
        Self { max_bytes: 0, max_blocks: 0, last_growth: Instant::now(), last_write: None }
    }

    /// Lists the folder, and returns whether there has been progress since the last call.
    ///
    /// Growth of the files is progress. Some tools give a file its whole size at the start, so a write without growth
    /// counts too, but only for as long as filling the files may take. Later ones come from a tool that keeps retrying.
    fn update(&mut self, folder: &Path) -> io::Result<bool> {
        let files = files_below(folder)?.iter().map(|file| file.metadata()).collect::<io::Result<Vec<_>>>()?;
        let bytes: u64 = files.iter().map(MetadataExt::size).sum();
        let blocks: u64 = files.iter().map(MetadataExt::blocks).sum();
        let last_write = files.iter().filter_map(|file| file.modified().ok()).max();
        let was_written = self.last_write != last_write;
        self.last_write = last_write;
        if bytes <= self.max_bytes && blocks <= self.max_blocks {
            return Ok(was_written && self.last_growth.elapsed() < max_transfer_time(self.max_bytes));
        }
        self.max_bytes = self.max_bytes.max(bytes);
        self.max_blocks = self.max_blocks.max(blocks);
        self.last_growth = Instant::now();
        Ok(true)
    }
}

/// Kills a session when this is dropped, or when our own process dies in any way.
///
/// A signal to our process group does not reach another session. So the watchdog is a shell that waits until a pipe
/// from us closes, and then kills each process group of the session. There may be several groups, since a wrapper such
/// as `timeout` starts its own.
struct Watchdog {
    shell: Child,
}

/// The script ignores signals, since Slurm sends its warnings to every process of a job step. In `/proc/PID/stat`, a
/// process's name is followed by its state, parent, group ($3) and session ($4).
const WATCHDOG_SCRIPT: &str = r#"
    trap '' HUP INT TERM USR1 USR2
    read -r session || exit
    read -r nothing
    for file in /proc/[0-9]*/stat; do
        read -r stat < "$file" || continue
        set -- ${stat##*) }
        [ "$4" != "$session" ] || kill -s KILL -- "-$3"
    done
"#;

impl Watchdog {
    fn start() -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", WATCHDOG_SCRIPT]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // The shell gets its own process group, so that it survives when ours is killed.
        Ok(Self { shell: shell.process_group(0).spawn()? })
    }

    fn watch_session_of(&mut self, child: &Child) -> io::Result<()> {
        writeln!(self.shell.stdin.as_ref().expect("it is a pipe"), "{}", child.id())
    }

    /// Lets the session's processes live, such as a daemon that keeps a connection open for the next command.
    fn disarm(&mut self) -> io::Result<()> {
        self.shell.kill()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // `wait` first closes the pipe, which is what sets off the script.
        self.shell.wait().ok();
    }
}
