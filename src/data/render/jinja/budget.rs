//! The limits on one rendering's work and memory. They grow with the row, so that a runaway template is stopped at once
//! on a small row, and a real one still has room on the largest. `docs/data.md` states them.

use std::cell::Cell;

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::{failure, pairs, size};

/// Reading or building this many bytes counts as one step of work, as it does in minijinja's own accounting.
pub const BYTES_PER_STEP: usize = 64;

const BASE_STEPS: usize = 10_000_000;
/// Some templates loop over a text's characters.
const STEPS_PER_BYTE: usize = 50;
/// Some templates look through all messages for each message.
const STEPS_PER_MESSAGE_PAIR: usize = 100;
/// Some templates copy all their text so far for each message.
const MESSAGES_PER_STEP_AND_BYTE: usize = 4;
const MAX_COUNTED_MESSAGES: usize = 2000;

const BASE_BYTES: usize = 16 << 20;
const BYTES_PER_INPUT_BYTE: usize = 16;

thread_local! {
    /// These belong to the rendering that this thread is doing. minijinja has no way to pass such figures to a filter.
    static MAX_BYTES: Cell<usize> = const { Cell::new(BASE_BYTES) };
    static WRITTEN: Cell<usize> = const { Cell::new(0) };
}

/// Resets this thread's limits for rendering `context`, and returns the steps (minijinja's fuel) that it may take.
pub fn reset(context: &Value) -> u64 {
    let mut bytes = 0;
    let mut messages = 0;
    for (_, variable) in pairs(context) {
        bytes += size::of_input(&variable).bytes;
        if variable.kind() == ValueKind::Seq {
            messages = messages.max(variable.len().unwrap_or(0).min(MAX_COUNTED_MESSAGES));
        }
    }
    MAX_BYTES.set(BASE_BYTES + BYTES_PER_INPUT_BYTE * bytes);
    WRITTEN.set(0);
    let steps_per_byte = STEPS_PER_BYTE + messages / MESSAGES_PER_STEP_AND_BYTE;
    (BASE_STEPS + steps_per_byte * bytes + STEPS_PER_MESSAGE_PAIR * messages * messages) as u64
}

pub fn max_bytes() -> usize {
    MAX_BYTES.get()
}

/// Refuses a value of this size, which need not have been built yet.
pub fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes > max_bytes() {
        return Err(too_large());
    }
    Ok(())
}

pub fn too_large() -> Error {
    failure(format!("the template builds a value past the limit of {} MiB", max_bytes() >> 20))
}

/// Counts text that goes to the output, or into a macro's result or a `set` block.
pub fn count_output(bytes: usize) -> Result<(), Error> {
    WRITTEN.set(WRITTEN.get() + bytes);
    if WRITTEN.get() > max_bytes() {
        return Err(failure(format!("the template writes more than the limit of {} MiB", max_bytes() >> 20)));
    }
    Ok(())
}
