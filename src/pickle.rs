//! Decodes the instructions of Python's pickle format. Nothing here runs them.
//!
//! Token lists (`data/read`) and state dicts (`hub/weights`) each interpret only the few instructions that they need.
//! The pickle crates can neither stream rows nor read persistent ids, which is how a tensor names its storage.

use std::io::{self, BufRead, ErrorKind, Read};

const MAX_TEXT_BYTES: usize = 4096;

/// How many items an instruction takes off the stack.
#[derive(Clone, Copy)]
pub enum Items {
    Top(usize),
    DownToMark,
}

pub enum Op {
    /// The protocol's version or a frame's length, neither of which affects the result.
    Nothing,
    Int(i64),
    /// `None`, a bool, a float, or an integer beyond 64 bits.
    OtherScalar,
    Text(String),
    Mark,
    EmptyDict,
    /// Makes a list or a tuple.
    Collect(Items),
    /// Moves items into the list under them.
    Append(Items),
    /// Moves keys and values into the dict under them.
    SetItems(Items),
    /// Stores the top item in the memo, at the given index or else at the next free one.
    MemoPut(Option<usize>),
    /// Pushes the item at this index of the memo.
    MemoGet(usize),
    /// Pushes a class or a function.
    Global {
        module: String,
        name: String,
    },
    /// Like `Global`, but takes the module and the name from the stack.
    StackGlobal,
    /// Calls a function with a tuple.
    Reduce,
    /// Gives an object its attributes.
    Build,
    PersistentId,
    Stop,
    /// An unsupported opcode. The length of its operands is unknown, so decoding cannot continue.
    Unknown(u8),
}

/// A malformed instruction is an error of the kind `InvalidData`.
pub fn next_op(input: &mut impl BufRead) -> io::Result<Op> {
    let [code] = bytes(input)?;
    Ok(match code {
        0x80 => bytes::<1>(input).map(|_| Op::Nothing)?,           // PROTO
        0x95 => bytes::<8>(input).map(|_| Op::Nothing)?,           // FRAME
        b'K' => Op::Int(u8::from_le_bytes(bytes(input)?).into()),  // BININT1
        b'M' => Op::Int(u16::from_le_bytes(bytes(input)?).into()), // BININT2
        b'J' => Op::Int(i32::from_le_bytes(bytes(input)?).into()), // BININT
        0x8a => long(input)?,                                      // LONG1
        b'I' | b'L' => Op::Int(decimal(input)?),                   // INT, LONG
        b'N' | 0x88 | 0x89 => Op::OtherScalar,                     // NONE, NEWTRUE, NEWFALSE
        b'G' => bytes::<8>(input).map(|_| Op::OtherScalar)?,       // BINFLOAT
        0x8c | b'X' => Op::Text(text(input, code == b'X')?),       // SHORT_BINUNICODE, BINUNICODE
        b'(' => Op::Mark,
        b'}' => Op::EmptyDict,
        b']' | b')' => Op::Collect(Items::Top(0)), // EMPTY_LIST, EMPTY_TUPLE
        b'l' | b't' => Op::Collect(Items::DownToMark), // LIST, TUPLE
        0x85..=0x87 => Op::Collect(Items::Top(usize::from(code - 0x84))), // TUPLE1 to TUPLE3
        b'a' => Op::Append(Items::Top(1)),
        b'e' => Op::Append(Items::DownToMark),
        b's' => Op::SetItems(Items::Top(2)),
        b'u' => Op::SetItems(Items::DownToMark),
        0x94 => Op::MemoPut(None),                                      // MEMOIZE
        b'q' | b'r' => Op::MemoPut(Some(number(input, code == b'r')?)), // BINPUT, LONG_BINPUT
        b'p' => Op::MemoPut(Some(decimal(input)?)),                     // PUT
        b'h' | b'j' => Op::MemoGet(number(input, code == b'j')?),       // BINGET, LONG_BINGET
        b'g' => Op::MemoGet(decimal(input)?),                           // GET
        b'c' => Op::Global { module: line(input)?, name: line(input)? },
        0x93 => Op::StackGlobal,
        b'R' => Op::Reduce,
        b'b' => Op::Build,
        b'Q' => Op::PersistentId,
        b'.' => Op::Stop,
        _ => Op::Unknown(code),
    })
}

fn bytes<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Reads a length or a memo index, which has four bytes if `wide` and otherwise one.
fn number(input: &mut impl Read, wide: bool) -> io::Result<usize> {
    Ok(if wide { u32::from_le_bytes(bytes(input)?) as usize } else { bytes::<1>(input)?[0].into() })
}

/// Reads a length, and then that many bytes.
fn length_prefixed(input: &mut impl Read, wide: bool) -> io::Result<Vec<u8>> {
    let length = number(input, wide)?;
    if length > MAX_TEXT_BYTES {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; length];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn text(input: &mut impl Read, wide: bool) -> io::Result<String> {
    String::from_utf8(length_prefixed(input, wide)?).map_err(|_| ErrorKind::InvalidData.into())
}

/// Reads a little-endian two's complement integer of any length.
fn long(input: &mut impl Read) -> io::Result<Op> {
    let digits = length_prefixed(input, false)?;
    if digits.len() > 8 {
        return Ok(Op::OtherScalar);
    }
    let is_negative = digits.last().is_some_and(|top| *top >= 0x80);
    let mut bytes = if is_negative { [0xff; 8] } else { [0; 8] };
    bytes[..digits.len()].copy_from_slice(&digits);
    Ok(Op::Int(i64::from_le_bytes(bytes)))
}

fn line(input: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    input.take(MAX_TEXT_BYTES as u64).read_line(&mut line)?;
    match line.strip_suffix('\n') {
        Some(line) => Ok(line.into()),
        None if line.len() < MAX_TEXT_BYTES => Err(ErrorKind::UnexpectedEof.into()),
        None => Err(ErrorKind::InvalidData.into()),
    }
}

fn decimal<T: std::str::FromStr>(input: &mut impl BufRead) -> io::Result<T> {
    line(input)?.trim_end_matches('L').parse().map_err(|_| ErrorKind::InvalidData.into())
}
