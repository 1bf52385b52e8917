//! Checks that are put between a compiled template's instructions.
//!
//! minijinja bounds a rendering's work with "fuel", which it charges for each instruction and for most allocations. It
//! does not see a value that is huge or deep because it shares its parts or is lazy, nor the time it takes to read one.
//! So the checks measure every value that is built, and charge fuel for every operand that is read through.
//! The checks are filters, because those are the only code of ours that an instruction can call.

use std::collections::HashSet;

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};

use super::{budget, filters, size};

/// The filter that measures a value that was just built.
pub const BUILT: &str = "_built";
/// The filter that checks a value before it is stored in a namespace.
const STORED: &str = "_stored";
/// The filter that charges for reading all of an instruction's operands.
const READ: &str = "_read";
/// The same for an instruction that indexes its first operand, or calls a method of it.
const INDEXED: &str = "_indexed";

/// These do not read through a value, and give a number or a value that exists already.
const CHEAP_FILTERS: [&str; 7] = ["length", "count", "default", "d", "first", "last", BUILT];
/// These methods are as cheap, if their argument is a short constant.
const CHEAP_METHODS: [&str; 6] = ["get", "startswith", "endswith", "strip", "lstrip", "rstrip"];
/// minijinja itself charges for the text that these read and give, and neither makes a text longer.
const TEXT_FILTERS: [&str; 2] = ["string", "trim"];
/// An operand up to this size, or an index up to this number, costs no more than an instruction does.
const MAX_CHEAP_CONSTANT: usize = 256;
/// minijinja remembers this many of a template's filters by number, and looks the rest up by name.
const MAX_FILTER_IDS: usize = 50;

pub fn add_to(environment: &mut Environment) {
    environment.add_filter(BUILT, size::materialize);
    environment.add_filter(STORED, |value: &Value| {
        size::check_storable(value)?;
        Ok::<_, Error>(value.clone())
    });
    environment
        .add_filter(READ, |state: &State, operands: Rest<ValueOrKwargs>| charge(state, operands.into_values(), 0));
    // Taking an item or calling a method reads a text through, but not a list or a dict.
    environment.add_filter(INDEXED, |state: &State, operands: Rest<ValueOrKwargs>| {
        let is_text = operands.first().is_some_and(|subject| subject.kind() == ValueKind::String);
        let free = if is_text { 0 } else { 1 };
        charge(state, operands.into_values(), free)
    });
}

/// Charges fuel for reading the operands after the first `free`, and returns them all.
fn charge(state: &State, operands: Vec<Value>, free: usize) -> Result<Vec<Value>, Error> {
    for operand in operands.iter().skip(free) {
        state.consume_fuel((size::of(state, operand)?.bytes / budget::BYTES_PER_STEP) as u64)?;
    }
    Ok(operands)
}

/// Returns the same program with the checks inserted.
pub fn insert<'source>(unguarded: &Instructions<'source>) -> Instructions<'source> {
    let mut originals: Vec<_> = (0..).map_while(|index| unguarded.get(index).cloned()).collect();
    let jump_targets: HashSet<u32> = originals.iter_mut().filter_map(|jump| target_of(jump).copied()).collect();
    let mut guarded = Instructions::new(unguarded.name(), unguarded.source());
    let mut new_index = Vec::new();
    let mut length = 0;
    for (index, original) in (0u32..).zip(&originals) {
        new_index.push(length);
        for instruction in with_guards(original.clone(), Constants::before(index, unguarded, &jump_targets)) {
            length += 1;
            match unguarded.get_span(index) {
                Some(span) => guarded.add_with_span(instruction, span),
                None => guarded.add_with_line(instruction, unguarded.get_line(index).unwrap_or(0) as u16),
            };
        }
    }
    new_index.push(length);

    // The insertions have moved the jump targets and added filters, so both are numbered again.
    let mut filter_names = Vec::new();
    for index in 0..length {
        let instruction = guarded.get_mut(index).expect("it was added above");
        if let Some(target) = target_of(instruction) {
            *target = new_index[*target as usize];
        }
        if let Instruction::ApplyFilter(name, _, id) = instruction {
            if !filter_names.contains(name) && filter_names.len() < MAX_FILTER_IDS {
                filter_names.push(*name);
            }
            *id = filter_names.iter().position(|known| known == name).map_or(u8::MAX, |position| position as u8);
        }
    }
    guarded
}

fn target_of<'a>(instruction: &'a mut Instruction) -> Option<&'a mut u32> {
    use Instruction::*;
    match instruction {
        Jump(target)
        | JumpIfFalse(target)
        | JumpIfFalseOrPop(target)
        | JumpIfTrueOrPop(target)
        | Iterate(target)
        | BuildMacro(_, target, _) => Some(target),
        _ => None,
    }
}

/// Those of an instruction's two operands that the preceding instructions show to be constants.
struct Constants<'a> {
    first: Option<&'a Value>,
    last: Option<&'a Value>,
}

impl<'a> Constants<'a> {
    fn before(index: u32, unguarded: &'a Instructions, jump_targets: &HashSet<u32>) -> Self {
        use Instruction::*;
        // These are the instructions that always run before this one, the nearest first.
        let earlier = (1..=index).rev().take_while(|index| !jump_targets.contains(index));
        let earlier = earlier.filter_map(|index| unguarded.get(index - 1));
        let constant = |instruction: Option<&'a Instruction>| match instruction {
            Some(LoadConst(constant)) => Some(constant),
            _ => None,
        };
        // The first operand is known only where the last is a variable or a short path into one.
        let mut from_variable = earlier.clone().take(8).skip_while(|instruction| matches!(instruction, GetAttr(_)));
        let first = match from_variable.next() {
            Some(Lookup(_)) => constant(from_variable.next()),
            _ => None,
        };
        Self { first, last: constant(earlier.clone().next()) }
    }
}

/// The instructions that replace one instruction: itself, with its checks before and after it.
fn with_guards<'source>(instruction: Instruction<'source>, constants: Constants) -> Vec<Instruction<'source>> {
    use Instruction::*;
    let filter = |name, operands| ApplyFilter(name, Some(operands), 0);
    // A call with `*args` has no fixed count of operands. It finds the count on the stack, where unpacking puts it.
    let charge = |name, operands: Option<u16>| {
        let mut instructions = vec![ApplyFilter(name, operands, 0), UnpackLists(1)];
        if operands.is_some() {
            instructions.push(DiscardTop);
        }
        instructions
    };
    let is_short = |constant: &Value| {
        constant.as_object().is_none() && constant.as_str().is_none_or(|text| text.len() <= MAX_CHEAP_CONSTANT)
    };
    let is_short_scalar = constants.last.is_some_and(is_short);
    let is_cheap_key = constants.last.is_some_and(|key| match key.kind() {
        ValueKind::Number => key.as_usize().is_some_and(|index| index <= MAX_CHEAP_CONSTANT),
        _ => is_short_scalar,
    });

    let is_cheap_filter =
        |name, operands| CHEAP_FILTERS.contains(&name) || (TEXT_FILTERS.contains(&name) && operands == Some(1));

    let mut instructions = match instruction {
        Eq | Ne | Lt | Lte | Gt | Gte if is_short_scalar => vec![],
        // minijinja itself charges for the search.
        In if constants.first.is_some_and(is_short) => vec![],
        CallMethod(name, Some(2)) if is_short_scalar && CHEAP_METHODS.contains(&name) => vec![],
        Eq | Ne | Lt | Lte | Gt | Gte | In | CompareAndPreserve(_) | StringConcat => charge(READ, Some(2)),
        GetItem if !is_cheap_key => charge(INDEXED, Some(2)),
        Slice => charge(INDEXED, Some(4)),
        PushLoop(_) => charge(INDEXED, Some(1)),
        CallMethod(_, operands) => charge(INDEXED, operands),
        PerformTest(_, operands, _) if operands != Some(1) => charge(READ, operands),
        PerformTest("lower" | "upper", operands, _) => charge(READ, operands),
        ApplyFilter(name, operands, _) if !is_cheap_filter(name, operands) => charge(READ, operands),
        SetAttr(_) => vec![Swap, filter(STORED, 1), Swap],
        _ => vec![],
    };
    let builds = match instruction {
        Add => !is_short_scalar,
        ApplyFilter(name, operands, _) => !is_cheap_filter(name, operands),
        CallMethod(name, Some(2)) if is_short_scalar && CHEAP_METHODS.contains(&name) => false,
        Mul | Slice | BuildList(_) | BuildTuple(_) | BuildMap(_) => true,
        CallFunction(..) | CallMethod(..) | CallObject(_) => true,
        _ => false,
    };
    match instruction {
        // The formatter counts what is written. A safe string passes through it unchanged.
        EmitRaw(text) => instructions.extend([LoadConst(Value::from_safe_string(text.into())), Emit]),
        // minijinja's versions of these two operators do not treat text as Python does.
        StringConcat => instructions.push(filter(filters::CONCAT, 2)),
        Rem => instructions.push(filter(filters::MODULO, 2)),
        other => instructions.push(other),
    }
    if builds {
        instructions.push(filter(BUILT, 1));
    }
    instructions
}
