//! A pickled list of lists of token ids.
//!
//! This follows only the opcodes that build such a list. So it never runs code from the file, and unlike a general
//! unpickler it can hand rows on as they come.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, Read};
use std::ops::ControlFlow;

use indicatif::ProgressBar;

use super::{MOST_ROW_TOKENS, Place, Record, Sink, Source, open, token_id, too_many_tokens};
use crate::data::Row;
use crate::error::Result;

const WRONG_SHAPE: &str = "a .pkl file must be a list of lists of plain integers (use .tolist() on arrays and tensors)";

pub fn read(source: &Source, bar: &ProgressBar, sink: Sink) -> Result<()> {
    // A row that is in the list twice is written once and then recalled. A first pass finds which rows to hold on to.
    let mut recalled = HashSet::new();
    let mut input = BufReader::new(open(&source.path, &ProgressBar::hidden())?);
    loop {
        match next_op(&mut input) {
            Ok(Op::Recall(slot)) => drop(recalled.insert(slot)),
            Ok(Op::Stop) | Err(_) => break,
            Ok(_) => {}
        }
    }
    let mut machine = Machine { recalled, sink, stack: Vec::new(), memo: HashMap::new(), slots: 0, rows: 0 };
    let mut input = BufReader::new(open(&source.path, bar)?);
    loop {
        let step = next_op(&mut input).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => "the file is cut short".into(),
            _ => error.to_string(),
        });
        match step.and_then(|op| machine.apply(op)) {
            Ok(ControlFlow::Continue(())) => {}
            Ok(ControlFlow::Break(()))
                if machine.stack.is_empty() && input.fill_buf().is_ok_and(|rest| !rest.is_empty()) =>
            {
                return Err(
                    source.error(Place::Row(machine.rows + 1), "another pickle follows the first; write one list")
                );
            }
            Ok(ControlFlow::Break(())) => return Ok(()),
            Err(problem) => return Err(source.error(Place::Row(machine.row_in_hand()), problem)),
        }
    }
}

enum Op {
    Nothing,
    Int(i64),
    Mark,
    EmptyList,
    /// Makes a list or a tuple of the top items: so many, or all down to the mark.
    Collect(Option<usize>),
    /// Moves the top items, counted likewise, into the list under them.
    Append(Option<usize>),
    /// In the given slot, or else the next.
    Remember(Option<i64>),
    Recall(i64),
    Stop,
}

fn next_op(input: &mut impl BufRead) -> io::Result<Op> {
    let wrong_shape = || io::Error::other(WRONG_SHAPE);
    let binary = |input: &mut dyn BufRead, width: usize, signed: bool| {
        let mut bytes = [0; 8];
        input.read_exact(bytes.get_mut(..width).ok_or_else(wrong_shape)?)?;
        if signed && width > 0 && bytes[width - 1] >= 0x80 {
            bytes[width..].fill(0xff);
        }
        io::Result::Ok(i64::from_le_bytes(bytes))
    };
    let decimal = |input: &mut dyn BufRead| {
        let mut line = String::new();
        input.take(32).read_line(&mut line)?;
        line.trim_end_matches(['\n', 'L']).parse().map_err(|_| wrong_shape())
    };
    Ok(match binary(input, 1, false)? as u8 {
        0x80 => binary(input, 1, false).map(|_protocol| Op::Nothing)?,
        0x95 => binary(input, 8, false).map(|_frame_length| Op::Nothing)?,
        b'K' => Op::Int(binary(input, 1, false)?),
        b'M' => Op::Int(binary(input, 2, false)?),
        b'J' => Op::Int(binary(input, 4, true)?),
        0x8a => Op::Int(binary(input, 1, false).and_then(|width| binary(input, width as usize, true))?),
        b'I' | b'L' => Op::Int(decimal(input)?),
        b'(' => Op::Mark,
        b']' | b')' => Op::EmptyList,
        b'l' | b't' => Op::Collect(None),
        code @ 0x85..=0x87 => Op::Collect(Some(usize::from(code - 0x84))),
        b'a' => Op::Append(Some(1)),
        b'e' => Op::Append(None),
        0x94 => Op::Remember(None),
        b'q' => Op::Remember(Some(binary(input, 1, false)?)),
        b'r' => Op::Remember(Some(binary(input, 4, false)?)),
        b'p' => Op::Remember(Some(decimal(input)?)),
        b'h' => Op::Recall(binary(input, 1, false)?),
        b'j' => Op::Recall(binary(input, 4, false)?),
        b'g' => Op::Recall(decimal(input)?),
        b'.' => Op::Stop,
        _ => return Err(wrong_shape()),
    })
}

enum Item {
    Mark,
    Id(u32),
    /// With the slot that it is remembered in. The outer list, at the bottom of the stack, stays empty.
    List(Vec<u32>, Option<i64>),
}

struct Machine<'a> {
    recalled: HashSet<i64>,
    sink: Sink<'a>,
    stack: Vec<Item>,
    memo: HashMap<i64, Vec<u32>>,
    slots: i64,
    rows: u64,
}

impl Machine<'_> {
    fn apply(&mut self, op: Op) -> Result<ControlFlow<()>, String> {
        match op {
            Op::Nothing => {}
            Op::Int(_) if self.stack.len() > 2 * MOST_ROW_TOKENS => return Err(too_many_tokens()),
            Op::Int(id) => self.stack.push(Item::Id(token_id(id)?)),
            Op::Mark => self.stack.push(Item::Mark),
            Op::EmptyList => self.stack.push(Item::List(Vec::new(), None)),
            Op::Collect(count) => {
                let items = self.pop(count)?;
                self.stack.push(Item::List(Vec::new(), None));
                return self.append(items);
            }
            Op::Append(count) => return self.pop(count).and_then(|items| self.append(items)),
            Op::Remember(slot) => {
                if let Some(Item::List(_, remembered)) = self.stack.last_mut() {
                    *remembered = Some(slot.unwrap_or(self.slots)).filter(|slot| self.recalled.contains(slot));
                }
                self.slots += 1;
            }
            Op::Recall(slot) => {
                let waiting = self.stack.iter().find_map(|item| match item {
                    Item::List(ids, remembered) if *remembered == Some(slot) => Some(ids),
                    _ => None,
                });
                let ids = waiting.or(self.memo.get(&slot)).ok_or(WRONG_SHAPE)?.clone();
                self.stack.push(Item::List(ids, None));
            }
            Op::Stop => {
                let is_whole = matches!(std::mem::take(&mut self.stack)[..], [Item::List(..)]);
                return if is_whole { Ok(ControlFlow::Break(())) } else { Err(WRONG_SHAPE.into()) };
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn pop(&mut self, count: Option<usize>) -> Result<Vec<Item>, String> {
        if let Some(count) = count {
            return Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(WRONG_SHAPE)?));
        }
        let mark = self.stack.iter().rposition(|item| matches!(item, Item::Mark)).ok_or(WRONG_SHAPE)?;
        Ok(self.stack.drain(mark..).skip(1).collect())
    }

    fn append(&mut self, items: Vec<Item>) -> Result<ControlFlow<()>, String> {
        for item in items {
            match (&mut self.stack[..], item) {
                ([Item::List(..)], Item::List(tokens, slot)) => {
                    self.memo.extend(slot.map(|slot| (slot, tokens.clone())));
                    self.rows += 1;
                    if (self.sink)(Record::tokens(self.rows, Row { mask: vec![1; tokens.len()], tokens })).is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                ([_, .., Item::List(ids, _)], Item::Id(_)) if ids.len() == MOST_ROW_TOKENS => {
                    return Err(too_many_tokens());
                }
                ([_, .., Item::List(ids, _)], Item::Id(id)) => ids.push(id),
                _ => return Err(WRONG_SHAPE.into()),
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn row_in_hand(&self) -> u64 {
        self.rows + self.stack.iter().skip(1).filter(|item| matches!(item, Item::List(..))).count().max(1) as u64
    }
}
