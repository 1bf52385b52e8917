//! The part of pickle's stack machine (protocols 2 to 5) that state dicts use.
//!
//! The pickle crates know no persistent ids, which is how a tensor names its storage.

use std::collections::HashMap;
use std::io::{BufRead, Read, Take};

use super::Fault;
use super::objects::{Global, Objects, Value};

/// A tensor takes about 150 bytes, so this is some 50,000 of them. It also bounds the memory that is used.
pub const MAX_PICKLE_BYTES: u64 = 8 << 20;
const MAX_TEXT_BYTES: usize = 4096;

/// Reads one pickle, and nothing after it.
pub fn load(reader: impl BufRead, objects: &mut Objects) -> Result<Value, Fault> {
    let input = reader.take(MAX_PICKLE_BYTES);
    let mut machine = Machine { input, objects, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
    machine.run().map_err(|fault| match machine.input.limit() {
        0 => Fault::Refused(format!("the pickle is over {} MiB, too large for a state dict", MAX_PICKLE_BYTES >> 20)),
        _ => fault,
    })
}

struct Machine<'a, R> {
    input: Take<R>,
    objects: &'a mut Objects,
    stack: Vec<Value>,
    /// The stack's height at each open MARK.
    marks: Vec<usize>,
    memo: HashMap<usize, Value>,
}

fn malformed() -> Fault {
    Fault::damaged("its pickle is malformed")
}

impl<R: BufRead> Machine<'_, R> {
    fn run(&mut self) -> Result<Value, Fault> {
        loop {
            match self.bytes::<1>()? {
                [b'.'] => return self.top(), // STOP
                [opcode] => self.execute(opcode)?,
            }
        }
    }

    fn execute(&mut self, opcode: u8) -> Result<(), Fault> {
        match opcode {
            0x80 => self.bytes::<1>().map(drop)?,         // PROTO
            0x95 => self.bytes::<8>().map(drop)?,         // FRAME
            b'(' => self.marks.push(self.stack.len()),    // MARK
            b'b' => self.pop::<1>().map(drop)?,           // BUILD: attributes, such as a state dict's _metadata
            b'q' | b'r' | 0x94 => self.remember(opcode)?, // BINPUT, LONG_BINPUT, MEMOIZE
            b'a' | b's' | b'e' | b'u' => {
                let items = match opcode {
                    b'a' => self.pop::<1>()?.to_vec(), // APPEND
                    b's' => self.pop::<2>()?.to_vec(), // SETITEM
                    _ => self.pop_to_mark()?,          // APPENDS, SETITEMS
                };
                self.objects.extend(self.top()?, items)?;
            }
            _ => {
                let value = self.produce(opcode)?;
                self.stack.push(value);
            }
        }
        Ok(())
    }

    /// The instructions that leave one new value on the stack.
    fn produce(&mut self, opcode: u8) -> Result<Value, Fault> {
        Ok(match opcode {
            b'N' | 0x88 | 0x89 => Value::Ignored,               // NONE, NEWTRUE, NEWFALSE
            b'G' => self.bytes::<8>().map(|_| Value::Ignored)?, // BINFLOAT
            b'K' => Value::Int(u8::from_le_bytes(self.bytes()?).into()), // BININT1
            b'M' => Value::Int(u16::from_le_bytes(self.bytes()?).into()), // BININT2
            b'J' => Value::Int(i32::from_le_bytes(self.bytes()?).into()), // BININT
            0x8a => self.long()?,                               // LONG1
            b'}' => self.objects.new_dict(),                    // EMPTY_DICT
            b')' | b']' => self.objects.new_sequence(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST
            b't' | 0x85..=0x87 => {
                let items = match opcode {
                    0x85 => self.pop::<1>()?.to_vec(), // TUPLE1
                    0x86 => self.pop::<2>()?.to_vec(), // TUPLE2
                    0x87 => self.pop::<3>()?.to_vec(), // TUPLE3
                    _ => self.pop_to_mark()?,          // TUPLE
                };
                self.objects.new_sequence(items)
            }
            // SHORT_BINUNICODE, BINUNICODE
            0x8c | b'X' => {
                let length = self.number(opcode == b'X')?;
                let text = String::from_utf8(self.string(length)?).map_err(|_| malformed())?;
                self.objects.new_text(text)
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let slot = self.number(opcode == b'j')?;
                *self.memo.get(&slot).ok_or_else(malformed)?
            }
            // GLOBAL
            b'c' => Value::Global(Global::named(&self.line()?, &self.line()?)?),
            // STACK_GLOBAL
            0x93 => {
                let [module, name] = self.pop()?;
                Value::Global(Global::named(self.objects.text(module)?, self.objects.text(name)?)?)
            }
            // REDUCE
            b'R' => {
                let [function, arguments] = self.pop()?;
                self.objects.call(function, arguments)?
            }
            // BINPERSID
            b'Q' => {
                let [id] = self.pop()?;
                self.objects.storage(id)?
            }
            _ => return Err(Fault::Refused(format!("the pickle's instruction {opcode:#04x} is not a state dict's"))),
        })
    }

    fn remember(&mut self, opcode: u8) -> Result<(), Fault> {
        let slot = if opcode == 0x94 { self.memo.len() } else { self.number(opcode == b'r')? };
        self.memo.insert(slot, self.top()?);
        Ok(())
    }

    fn top(&self) -> Result<Value, Fault> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop<const N: usize>(&mut self) -> Result<[Value; N], Fault> {
        let values = *self.stack.last_chunk().ok_or_else(malformed)?;
        self.stack.truncate(self.stack.len() - N);
        Ok(values)
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Value>, Fault> {
        let mark = self.marks.pop().filter(|&mark| mark <= self.stack.len()).ok_or_else(malformed)?;
        Ok(self.stack.split_off(mark))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// A length or a memo slot, of four bytes or one.
    fn number(&mut self, wide: bool) -> Result<usize, Fault> {
        Ok(if wide { u32::from_le_bytes(self.bytes()?) as usize } else { self.bytes::<1>()?[0].into() })
    }

    fn string(&mut self, length: usize) -> Result<Vec<u8>, Fault> {
        if length > MAX_TEXT_BYTES {
            return Err(Fault::damaged(format!("its pickle has a name of over {MAX_TEXT_BYTES} bytes")));
        }
        let mut bytes = vec![0; length];
        self.input.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn line(&mut self) -> Result<String, Fault> {
        let mut line = Vec::new();
        (&mut self.input).take(MAX_TEXT_BYTES as u64).read_until(b'\n', &mut line)?;
        Ok(String::from_utf8_lossy(line.strip_suffix(b"\n").ok_or_else(malformed)?).into_owned())
    }

    /// A two's complement integer of any length. Those beyond 64 bits are never a size.
    fn long(&mut self) -> Result<Value, Fault> {
        let length = self.number(false)?;
        let digits = self.string(length)?;
        let mut bytes = [if digits.last().is_some_and(|top| *top >= 0x80) { 0xff } else { 0 }; 8];
        let Some(low) = bytes.get_mut(..length) else { return Ok(Value::Ignored) };
        low.copy_from_slice(&digits);
        Ok(Value::Int(i64::from_le_bytes(bytes)))
    }
}
