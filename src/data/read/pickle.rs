//! A pickled list of lists of token ids.
//!
//! This follows only the instructions that build such a list. So it never runs code from the file, and unlike a general
//! unpickler it can hand rows on as they come.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader, ErrorKind};
use std::ops::ControlFlow;

use indicatif::ProgressBar;

use super::{MAX_ROW_TOKENS, Place, Record, Sink, Source, open, token_id, too_many_tokens};
use crate::data::Row;
use crate::error::Result;
use crate::pickle::{Items, Op, next_op};

const WRONG_SHAPE: &str = "a .pkl file must be a list of lists of plain integers (use .tolist() on arrays and tensors)";

pub fn read(source: &Source, bar: &ProgressBar, sink: Sink) -> Result<()> {
    // A row that is in the list twice is written once and then recalled. A first pass finds which rows to hold on to.
    let mut recalled = HashSet::new();
    let mut input = BufReader::new(open(&source.path, &ProgressBar::hidden())?);
    loop {
        match next_op(&mut input) {
            Ok(Op::Recall(slot)) => drop(recalled.insert(slot)),
            Ok(Op::Stop | Op::Unknown(_)) | Err(_) => break,
            Ok(_) => {}
        }
    }
    let (stack, memo) = (Vec::new(), HashMap::new());
    let mut machine = Machine { recalled, sink, stack, memo, slots: 0, rows: 0 };
    let mut input = BufReader::new(open(&source.path, bar)?);
    loop {
        let step = next_op(&mut input).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => "the file is cut short".into(),
            ErrorKind::InvalidData => WRONG_SHAPE.into(),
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

enum Item {
    Mark,
    Id(u32),
    /// With the slot that it is remembered in. The outer list, at the bottom of the stack, stays empty.
    List(Vec<u32>, Option<usize>),
}

/// A row that will be recalled.
enum Kept {
    /// It is at this height of the stack, and may still grow.
    Waiting(usize),
    Done(Vec<u32>),
}

struct Machine<'a> {
    recalled: HashSet<usize>,
    sink: Sink<'a>,
    stack: Vec<Item>,
    memo: HashMap<usize, Kept>,
    slots: usize,
    rows: u64,
}

impl Machine<'_> {
    fn apply(&mut self, op: Op) -> Result<ControlFlow<()>, String> {
        match op {
            Op::Nothing => {}
            Op::Int(_) if self.stack.len() > 2 * MAX_ROW_TOKENS => return Err(too_many_tokens()),
            Op::Int(id) => self.stack.push(Item::Id(token_id(id)?)),
            Op::Mark => self.stack.push(Item::Mark),
            Op::Collect(items) => {
                let items = self.pop(items)?;
                self.stack.push(Item::List(Vec::new(), None));
                return self.append(items);
            }
            Op::Append(items) => return self.pop(items).and_then(|items| self.append(items)),
            Op::Remember(slot) => {
                let (slot, height) = (slot.unwrap_or(self.slots), self.stack.len());
                if let Some(Item::List(_, remembered)) = self.stack.last_mut()
                    && self.recalled.contains(&slot)
                {
                    *remembered = Some(slot);
                    self.memo.insert(slot, Kept::Waiting(height - 1));
                }
                self.slots += 1;
            }
            Op::Recall(slot) => {
                let ids = match self.memo.get(&slot).ok_or(WRONG_SHAPE)? {
                    Kept::Done(ids) => ids.clone(),
                    Kept::Waiting(height) => match self.stack.get(*height) {
                        Some(Item::List(ids, remembered)) if *remembered == Some(slot) => ids.clone(),
                        _ => return Err(WRONG_SHAPE.into()),
                    },
                };
                self.stack.push(Item::List(ids, None));
            }
            Op::Stop => {
                let is_whole = matches!(std::mem::take(&mut self.stack)[..], [Item::List(..)]);
                return if is_whole { Ok(ControlFlow::Break(())) } else { Err(WRONG_SHAPE.into()) };
            }
            _ => return Err(WRONG_SHAPE.into()),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn pop(&mut self, items: Items) -> Result<Vec<Item>, String> {
        if let Items::Top(count) = items {
            return Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(WRONG_SHAPE)?));
        }
        let mark = self.stack.iter().rposition(|item| matches!(item, Item::Mark)).ok_or(WRONG_SHAPE)?;
        Ok(self.stack.drain(mark..).skip(1).collect())
    }

    fn append(&mut self, items: Vec<Item>) -> Result<ControlFlow<()>, String> {
        for item in items {
            match (&mut self.stack[..], item) {
                ([Item::List(..)], Item::List(tokens, slot)) => {
                    self.memo.extend(slot.map(|slot| (slot, Kept::Done(tokens.clone()))));
                    self.rows += 1;
                    if (self.sink)(Record::tokens(self.rows, Row { mask: vec![1; tokens.len()], tokens })).is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                ([_, .., Item::List(ids, _)], Item::Id(_)) if ids.len() == MAX_ROW_TOKENS => {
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
