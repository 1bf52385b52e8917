//! Other trainers take their settings as flags. Such a flag gets advice, in place of clap's usage message.

use std::ffi::OsString;

use clap::error::ErrorKind;

use crate::config::{explain_unknown_keys, is_typo_of};

/// Returns `None` where clap's own message is better: the command takes no settings, or a real flag is misspelt.
pub fn explain_unknown(
    error: &clap::Error,
    program: &clap::Command,
    arguments: impl Iterator<Item = OsString>,
) -> Option<String> {
    if error.kind() != ErrorKind::UnknownArgument {
        return None;
    }
    let mut arguments = arguments.skip(1).map(|argument| argument.to_string_lossy().into_owned()).peekable();
    // Other trainers' scripts have no subcommands, so arguments that start with a flag are taken to be for `train`.
    let subcommand = arguments.next_if(|argument| !argument.starts_with('-'));
    let command = program.find_subcommand(subcommand.as_deref().unwrap_or("train"))?;
    let takes_settings = command.get_positionals().any(|positional| positional.get_id() == "overrides");
    if !takes_settings {
        return None;
    }
    let real_flags = Vec::from_iter(command.get_arguments().filter_map(clap::Arg::get_long).chain(["help", "version"]));

    let mut unknown = Vec::new();
    for argument in arguments.take_while(|argument| argument != "--") {
        let Some(name) = argument.strip_prefix("--").and_then(|flag| flag.split('=').next()) else { continue };
        if real_flags.contains(&name) {
            continue;
        }
        if real_flags.iter().any(|real| is_typo_of(name, real) || real.starts_with(name)) {
            return None;
        }
        unknown.push(format!("--{name}"));
    }
    if unknown.is_empty() {
        return None;
    }
    let name = command.get_name();
    Some(format!(
        "settings are not flags. They go in a TOML file, or after it, as in `meshtune {name} my.toml KEY=VALUE`\n  {}",
        explain_unknown_keys(&unknown)
    ))
}
