//! The part of pickle's stack machine that state dicts use.

use std::collections::HashMap;
use std::io::{BufRead, ErrorKind};

use super::Fault;
use super::objects::{Global, Objects, Value};
use crate::pickle::{Items, Op, next_op};

/// A tensor takes about 150 bytes, so this is some 50,000 of them. It also bounds the memory that is used.
pub const MAX_PICKLE_BYTES: u64 = 8 << 20;

/// Reads one pickle, and nothing after it.
pub fn load(reader: impl BufRead, objects: &mut Objects) -> Result<Value, Fault> {
    let mut input = reader.take(MAX_PICKLE_BYTES);
    let mut machine = Machine { objects, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
    machine.run(&mut input).map_err(|fault| match input.limit() {
        0 => Fault::Refused(format!("the pickle is over {} MiB, too large for a state dict", MAX_PICKLE_BYTES >> 20)),
        _ => fault,
    })
}

struct Machine<'a> {
    objects: &'a mut Objects,
    stack: Vec<Value>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: HashMap<usize, Value>,
}

fn malformed() -> Fault {
    Fault::damaged("its pickle is malformed")
}

impl Machine<'_> {
    fn run(&mut self, input: &mut impl BufRead) -> Result<Value, Fault> {
        loop {
            match next_op(input) {
                Ok(Op::Stop) => return self.top(),
                Ok(op) => {
                    let produced = self.apply(op)?;
                    self.stack.extend(produced);
                }
                Err(error) if error.kind() == ErrorKind::InvalidData => return Err(malformed()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// The value that the instruction leaves on the stack, if any.
    fn apply(&mut self, op: Op) -> Result<Option<Value>, Fault> {
        Ok(Some(match op {
            Op::Nothing | Op::Stop => return Ok(None),
            Op::Mark => {
                self.marks.push(self.stack.len());
                return Ok(None);
            }
            // Attributes, such as a state dict's _metadata, are of no use here.
            Op::Build => return self.pop::<1>().map(|_| None),
            Op::Remember(slot) => {
                self.memo.insert(slot.unwrap_or(self.memo.len()), self.top()?);
                return Ok(None);
            }
            Op::Append(items) | Op::SetItems(items) => {
                let items = self.take(items)?;
                return self.objects.extend(self.top()?, items).map(|()| None);
            }
            Op::OtherScalar => Value::Ignored,
            Op::Int(number) => Value::Int(number),
            Op::Text(text) => self.objects.new_text(text),
            Op::EmptyDict => self.objects.new_dict(),
            Op::Collect(items) => {
                let items = self.take(items)?;
                self.objects.new_sequence(items)
            }
            Op::Recall(slot) => *self.memo.get(&slot).ok_or_else(malformed)?,
            Op::Global(module, name) => Value::Global(Global::named(&module, &name)?),
            Op::StackGlobal => {
                let [module, name] = self.pop()?;
                Value::Global(Global::named(self.objects.text(module)?, self.objects.text(name)?)?)
            }
            Op::Reduce => {
                let [function, arguments] = self.pop()?;
                self.objects.call(function, arguments)?
            }
            Op::PersistentId => {
                let [id] = self.pop()?;
                self.objects.storage(id)?
            }
            Op::Unknown(code) => {
                return Err(Fault::Refused(format!("the pickle's instruction {code:#04x} is not a state dict's")));
            }
        }))
    }

    fn top(&self) -> Result<Value, Fault> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop<const N: usize>(&mut self) -> Result<[Value; N], Fault> {
        self.take(Items::Top(N))?.try_into().map_err(|_| malformed())
    }

    fn take(&mut self, items: Items) -> Result<Vec<Value>, Fault> {
        let start = match items {
            Items::Top(count) => self.stack.len().checked_sub(count),
            Items::DownToMark => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
        };
        Ok(self.stack.split_off(start.ok_or_else(malformed)?))
    }
}
