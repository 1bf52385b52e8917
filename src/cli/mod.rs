//! The command line: its arguments, and a file for each command that is more than one call.

mod bench;
mod doctor;
mod eval;
mod export;
mod flags;
mod inputs;
mod plan;
mod prepare;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::comm::{World, failure};
use crate::error::{EXIT_STOPPED, Error, Result};
use crate::train::{self, Outcome, StopConditions};
use crate::{device, logging, report};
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
    /// Train, or go on from output.dir's newest checkpoint, and export the model
    Train {
        #[command(flatten)]
        config: ConfigArgs,
        /// Save and stop after this step, as a preemption would
        #[arg(long, value_name = "STEP", value_parser = clap::value_parser!(u64).range(1..))]
        stop_after: Option<u64>,
        /// Resume even though settings that alter the arithmetic have changed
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
        /// A run's output.dir, or a folder of runs such as a sweep's
        #[arg(required = true, value_name = "RUN_DIR")]
        runs: Vec<PathBuf>,
        /// The page to write [default: report.html]
        #[arg(long, value_name = "FILE")]
        to: Option<PathBuf>,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn run() -> ExitCode {
    logging::start();
    failure::abort_on_panic();
    device::libraries::prepare_for_gpus();
    device::pool::install();
    let code = match Cli::try_parse() {
        Ok(cli) => dispatch(cli.command),
        // Under a launcher every rank has the same complaint, and one of them makes it.
        Err(usage) => under_launcher(|world| {
            if let Some(problem) = flags::explain_unknown(&usage, &Cli::command(), std::env::args_os()) {
                return world.on_rank_zero("reading the arguments", || Err(Error::Refused(problem)));
            }
            drop(world.is_rank_zero().then(|| print_usage(&usage)));
            Ok(usage.exit_code() as u8)
        }),
    };
    ExitCode::from(code.unwrap_or_else(|error| {
        if let Some(message) = error.message() {
            log::error!("{message}");
        }
        error.exit_code()
    }))
}

fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Train { config, stop_after, accept_changes } => {
            let (conditions, options) = (StopConditions::listen(), train::Options { stop_after, accept_changes });
            let outcome = under_launcher(|world| train::train(world, &config.load(world)?, &options, conditions))?;
            return Ok(if outcome == Outcome::Finished { 0 } else { EXIT_STOPPED });
        }
        Command::Eval(config) => under_launcher(|world| eval::run(world, &config.load(world)?)),
        Command::Bench(config) => under_launcher(|world| bench::run(world, &config.load(world)?)),
        Command::Doctor { overrides } => doctor::run(&overrides),
        Command::Prepare(arguments) => on_one_rank(|| prepare::run(arguments)),
        Command::Export(arguments) => on_one_rank(|| export::run(arguments)),
        Command::Plan(arguments) => on_one_rank(|| plan::run(arguments)),
        Command::Report { runs, to } => on_one_rank(|| print(report::run(&runs, to.as_deref())?.trim_end())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "meshtune", &mut script);
            print(String::from_utf8_lossy(&script))
        }
    }
    .map(|()| 0)
}

fn under_launcher<T>(command: impl FnOnce(&World) -> Result<T>) -> Result<T> {
    let world = World::start()?;
    if !world.is_rank_zero() {
        logging::keep_to_errors();
    }
    match command(&world) {
        agreed @ Err(Error::Reported { .. }) => agreed,
        result => world.or_abort(result),
    }
}

/// For a command that needs one process. Started on several, it is still done once.
fn on_one_rank(command: impl FnOnce() -> Result<()>) -> Result<()> {
    under_launcher(|world| world.on_rank_zero("the command", command))
}

/// A complaint quotes the user's arguments, so it goes without colours: their codes could not be told from any in those.
fn print_usage(usage: &clap::Error) -> std::io::Result<()> {
    if usage.use_stderr() { write!(std::io::stderr(), "{}", logging::printable(usage.render())) } else { usage.print() }
}

/// Prints a command's result. A reader that has seen enough, such as `head`, is no error.
fn print(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{}", logging::printable(text)) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::Failed(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}
