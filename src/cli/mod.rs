//! The command line and its arguments. A command that takes more than one call has a file of its own.

mod bench;
mod doctor;
mod eval;
mod export;
mod flags;
mod init;
mod inputs;
mod plan;
mod prepare;
mod sweep;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::comm::{World, failure};
use crate::error::{EXIT_STOPPED, Error, Result};
use crate::train::{self, Outcome, StopConditions};
use crate::{device, logging, report, track};
use inputs::{ConfigArgs, with_inputs};

/// Fine-tunes Hugging Face language models. Runs as one rank when started plainly, and as many under mpirun or srun.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 finished; 2 bad config, data, model or launch; 75 stopped with a checkpoint; 1 other."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Look at a model and a data set, and print a config that trains one on the other
    Init(init::Arguments),
    /// Train, or go on from output.dir's newest checkpoint, and export the model
    Train {
        #[command(flatten)]
        config: ConfigArgs,
        /// Save and stop after this step, as a preemption would
        #[arg(long, value_name = "STEP", value_parser = clap::value_parser!(u64).range(1..))]
        stop_after: Option<u64>,
        /// Resume even though settings that affect results have changed
        #[arg(long)]
        accept_changes: bool,
    },
    /// Tokenize the data, and show which tokens will be trained
    Prepare(prepare::Arguments),
    /// Print a model's loss and accuracy on data.validation, as JSON
    Eval(ConfigArgs),
    /// Turn a checkpoint into a Hugging Face model or a PEFT adapter
    Export(export::Arguments),
    /// Predict a run's memory, and list the layouts that fit
    Plan(plan::Arguments),
    /// Check the launch, the devices, the collectives and the kernels
    Doctor {
        /// train.device, parallel.backend and parallel.timeout may be set
        #[arg(value_name = "KEY=VALUE")]
        overrides: Vec<String>,
    },
    /// Time steps on random tokens, and print the speed as JSON
    Bench(ConfigArgs),
    /// Show the state of runs, and write a page of their curves
    Report {
        /// A run's output.dir, or a folder with runs at any depth
        #[arg(required = true, value_name = "RUN_DIR")]
        runs: Vec<PathBuf>,
        /// The page to write [default: report.html]
        #[arg(long, value_name = "FILE")]
        to: Option<PathBuf>,
    },
    /// Send runs' configs and metrics to Weights & Biases or MLflow, through their Python clients
    Track(track::Arguments),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn run() -> ExitCode {
    logging::start();
    failure::abort_on_panic();
    device::libraries::prepare_for_gpus();
    device::pool::install();
    let result = match Cli::try_parse() {
        Ok(cli) => dispatch(cli.command),
        Err(usage) => under_launcher(|world| report_usage(world, &usage)),
    };
    match result {
        Ok(code) => ExitCode::from(code),
        Err(error) => {
            if let Some(message) = error.message() {
                log::error!("{message}");
            }
            ExitCode::from(error.exit_code())
        }
    }
}

/// Handles bad arguments, `--help` and `--version`. Every rank has the same arguments, so only rank 0 prints.
fn report_usage(world: &World, usage: &clap::Error) -> Result<u8> {
    if let Some(problem) = flags::explain_unknown(usage, &Cli::command(), std::env::args_os()) {
        return world.on_rank_zero("reading the arguments", || Err(Error::Refused(problem)));
    }
    if world.is_rank_zero() {
        let _ = print_usage(usage);
    }
    Ok(usage.exit_code() as u8)
}

/// Runs a command, and returns its exit code.
fn dispatch(command: Command) -> Result<u8> {
    let result = match command {
        Command::Train { config, stop_after, accept_changes } => {
            let conditions = StopConditions::listen();
            let options = train::Options { stop_after, accept_changes };
            let outcome = under_launcher(|world| train::train(world, &config.load(world)?, &options, conditions))?;
            return Ok(if outcome == Outcome::Finished { 0 } else { EXIT_STOPPED });
        }
        Command::Eval(config) => under_launcher(|world| eval::run(world, &config.load(world)?)),
        Command::Bench(config) => under_launcher(|world| bench::run(world, &config.load(world)?)),
        Command::Doctor { overrides } => doctor::run(&overrides),
        Command::Init(arguments) => on_one_rank(|| init::run(&arguments)),
        Command::Track(arguments) => on_one_rank(|| track::run(&arguments)),
        Command::Prepare(arguments) => on_one_rank(|| prepare::run(arguments)),
        Command::Export(arguments) => on_one_rank(|| export::run(arguments)),
        Command::Plan(arguments) => on_one_rank(|| plan::run(arguments)),
        Command::Report { runs, to } => on_one_rank(|| print(report::run(&runs, to.as_deref())?.trim_end())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "meshtune", &mut script);
            print(String::from_utf8_lossy(&script))
        }
    };
    result.map(|()| 0)
}

/// Runs `command` on every rank of the job. An error that the ranks have not agreed on aborts the job, since the other
/// ranks may be waiting in a collective.
fn under_launcher<T>(command: impl FnOnce(&World) -> Result<T>) -> Result<T> {
    let world = World::start()?;
    if !world.is_rank_zero() {
        logging::log_errors_only();
    }
    match command(&world) {
        agreed @ Err(Error::Reported { .. }) => agreed,
        result => world.or_abort(result),
    }
}

/// Runs a command that needs only one process. If several ranks were launched, only rank 0 runs it.
fn on_one_rank(command: impl FnOnce() -> Result<()>) -> Result<()> {
    under_launcher(|world| world.on_rank_zero("the command", command))
}

/// Prints clap's help or error. An error quotes the user's arguments, so it is printed without colours: clap's escape
/// codes could not be told apart from any in the arguments, which must not reach the terminal.
fn print_usage(usage: &clap::Error) -> std::io::Result<()> {
    if usage.use_stderr() { write!(std::io::stderr(), "{}", logging::printable(usage.render())) } else { usage.print() }
}

/// Prints a command's result. It is not an error if the reader closes the pipe early, as `head` does.
fn print(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{}", logging::printable(text)) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::Failed(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}
