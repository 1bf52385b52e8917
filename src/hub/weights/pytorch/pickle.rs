//! The part of pickle's stack machine that state dicts use.

use std::collections::HashMap;
use std::io::{BufRead, ErrorKind};

use super::ParseError;
use super::objects::{Global, Objects, Value};
use crate::pickle::{Items, Op, next_op};

/// A tensor takes about 150 bytes of pickle, so this allows some 50,000 tensors. It also bounds the memory used.
pub const MAX_PICKLE_BYTES: u64 = 8 << 20;

/// Reads one pickle, and nothing after it.
pub fn load(reader: impl BufRead, objects: &mut Objects) -> Result<Value, ParseError> {
    let mut input = reader.take(MAX_PICKLE_BYTES);
    let mut unpickler = Unpickler { objects, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
    unpickler.run(&mut input).map_err(|error| match input.limit() {
        0 => ParseError::Refused(format!(
            "the pickle is over {} MiB, too large for a state dict",
            MAX_PICKLE_BYTES >> 20
        )),
        _ => error,
    })
}

struct Unpickler<'a> {
    objects: &'a mut Objects,
    stack: Vec<Value>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: HashMap<usize, Value>,
}

fn malformed() -> ParseError {
    ParseError::damaged("its pickle is malformed")
}

impl Unpickler<'_> {
    fn run(&mut self, input: &mut impl BufRead) -> Result<Value, ParseError> {
        loop {
            match next_op(input) {
                Ok(Op::Stop) => return self.top(),
                Ok(op) => self.apply(op)?,
                Err(error) if error.kind() == ErrorKind::InvalidData => return Err(malformed()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn apply(&mut self, op: Op) -> Result<(), ParseError> {
        match op {
            Op::Nothing | Op::Stop => {}
            Op::Mark => self.marks.push(self.stack.len()),
            Op::Build => {
                // Attributes, such as a state dict's _metadata, are of no use here.
                let [_attributes] = self.pop()?;
            }
            Op::MemoPut(index) => {
                self.memo.insert(index.unwrap_or(self.memo.len()), self.top()?);
            }
            Op::MemoGet(index) => self.stack.push(*self.memo.get(&index).ok_or_else(malformed)?),
            Op::Append(items) | Op::SetItems(items) => {
                let items = self.take(items)?;
                self.objects.extend(self.top()?, items)?;
            }
            Op::OtherScalar => self.stack.push(Value::Ignored),
            Op::Int(number) => self.stack.push(Value::Int(number)),
            Op::Text(text) => self.stack.push(self.objects.new_text(text)),
            Op::EmptyDict => self.stack.push(self.objects.new_dict()),
            Op::Collect(items) => {
                let items = self.take(items)?;
                self.stack.push(self.objects.new_sequence(items));
            }
            Op::Global { module, name } => self.stack.push(Value::Global(Global::named(&module, &name)?)),
            Op::StackGlobal => {
                let [module, name] = self.pop()?;
                let global = Global::named(self.objects.text(module)?, self.objects.text(name)?)?;
                self.stack.push(Value::Global(global));
            }
            Op::Reduce => {
                let [function, arguments] = self.pop()?;
                self.stack.push(self.objects.call(function, arguments)?);
            }
            Op::PersistentId => {
                let [id] = self.pop()?;
                self.stack.push(self.objects.storage(id)?);
            }
            Op::Unknown(code) => {
                return Err(ParseError::Refused(format!("the pickle's instruction {code:#04x} is not a state dict's")));
            }
        }
        Ok(())
    }

    fn top(&self) -> Result<Value, ParseError> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop<const N: usize>(&mut self) -> Result<[Value; N], ParseError> {
        self.take(Items::Top(N))?.try_into().map_err(|_| malformed())
    }

    fn take(&mut self, items: Items) -> Result<Vec<Value>, ParseError> {
        let start = match items {
            Items::Top(count) => self.stack.len().checked_sub(count),
            Items::DownToMark => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
        };
        Ok(self.stack.split_off(start.ok_or_else(malformed)?))
    }
}
