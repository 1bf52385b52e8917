//! A pickled list of lists of token ids.
//!
//! This follows only the instructions that build such a list. So it never runs code from the file, and unlike a general
//! unpickler it can stream the rows.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader, ErrorKind};
use std::ops::ControlFlow;

use indicatif::ProgressBar;

use super::{DataFile, Location, Record, RowLimit, Sink, open, token_id};
use crate::data::Row;
use crate::error::Result;
use crate::pickle::{Items, Op, next_op};

const WRONG_SHAPE: &str = "a .pkl file must be a list of lists of plain integers (use .tolist() on arrays and tensors)";

pub fn read(data_file: &DataFile, bar: &ProgressBar, sink: Sink) -> Result<()> {
    let recalled = recalled_memo_keys(data_file)?;
    let mut unpickler = Unpickler {
        limit: data_file.limit,
        recalled,
        sink,
        stack: Vec::new(),
        memo: HashMap::new(),
        next_memo_key: 0,
        rows: 0,
    };
    let mut input = BufReader::new(open(&data_file.path, bar)?);
    loop {
        let step = next_op(&mut input).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => "the file is cut short".into(),
            ErrorKind::InvalidData => WRONG_SHAPE.into(),
            _ => error.to_string(),
        });
        match step.and_then(|op| unpickler.apply(op)) {
            Ok(ControlFlow::Continue(())) => {}
            Ok(ControlFlow::Break(())) => break,
            Err(problem) => return Err(data_file.error(Location::Row(unpickler.current_row()), problem)),
        }
    }
    // The stack is empty only if the pickle has ended, and not if the sink wanted no more rows.
    if unpickler.stack.is_empty() && input.fill_buf().is_ok_and(|rest| !rest.is_empty()) {
        return Err(
            data_file.error(Location::Row(unpickler.rows + 1), "another pickle follows the first; write one list")
        );
    }
    Ok(())
}

/// A row that is in the list twice is written once, and then recalled from pickle's memo. This first pass finds the
/// keys that are recalled, so that only those rows are kept in memory.
fn recalled_memo_keys(data_file: &DataFile) -> Result<HashSet<usize>> {
    let mut recalled = HashSet::new();
    let mut input = BufReader::new(open(&data_file.path, &ProgressBar::hidden())?);
    loop {
        match next_op(&mut input) {
            Ok(Op::MemoGet(key)) => {
                recalled.insert(key);
            }
            Ok(Op::Stop | Op::Unknown(_)) | Err(_) => return Ok(recalled),
            Ok(_) => {}
        }
    }
}

enum Item {
    Mark,
    Id(u32),
    /// The outer list, at the bottom of the stack, stays empty: its rows go to the sink.
    List {
        ids: Vec<u32>,
        memo_key: Option<usize>,
    },
}

/// A row that will be recalled.
enum MemoEntry {
    /// The row is at this index of the stack, and may still grow.
    OnStack(usize),
    Complete(Vec<u32>),
}

/// Pickle's stack machine, for the few instructions that a list of lists needs.
struct Unpickler<'a> {
    limit: RowLimit,
    recalled: HashSet<usize>,
    sink: Sink<'a>,
    stack: Vec<Item>,
    memo: HashMap<usize, MemoEntry>,
    next_memo_key: usize,
    /// How many rows have gone to the sink.
    rows: u64,
}

impl Unpickler<'_> {
    fn apply(&mut self, op: Op) -> Result<ControlFlow<()>, String> {
        match op {
            Op::Nothing => {}
            Op::Int(_) if self.stack.len() / 2 > self.limit.tokens() => return Err(self.limit.too_many_tokens()),
            Op::Int(id) => self.stack.push(Item::Id(token_id(id)?)),
            Op::Mark => self.stack.push(Item::Mark),
            Op::Collect(items) => {
                let items = self.pop(items)?;
                self.stack.push(Item::List { ids: Vec::new(), memo_key: None });
                return self.append(items);
            }
            Op::Append(items) => {
                let items = self.pop(items)?;
                return self.append(items);
            }
            Op::MemoPut(key) => {
                let key = key.unwrap_or(self.next_memo_key);
                if let Some(Item::List { memo_key, .. }) = self.stack.last_mut()
                    && self.recalled.contains(&key)
                {
                    *memo_key = Some(key);
                    self.memo.insert(key, MemoEntry::OnStack(self.stack.len() - 1));
                }
                self.next_memo_key += 1;
            }
            Op::MemoGet(key) => {
                let ids = match self.memo.get(&key).ok_or(WRONG_SHAPE)? {
                    MemoEntry::Complete(ids) => ids.clone(),
                    MemoEntry::OnStack(index) => match self.stack.get(*index) {
                        Some(Item::List { ids, memo_key }) if *memo_key == Some(key) => ids.clone(),
                        _ => return Err(WRONG_SHAPE.into()),
                    },
                };
                self.stack.push(Item::List { ids, memo_key: None });
            }
            Op::Stop => {
                let is_one_list = matches!(self.stack[..], [Item::List { .. }]);
                self.stack.clear();
                return if is_one_list { Ok(ControlFlow::Break(())) } else { Err(WRONG_SHAPE.into()) };
            }
            _ => return Err(WRONG_SHAPE.into()),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn pop(&mut self, items: Items) -> Result<Vec<Item>, String> {
        if let Items::Top(count) = items {
            let start = self.stack.len().checked_sub(count).ok_or(WRONG_SHAPE)?;
            return Ok(self.stack.split_off(start));
        }
        let mark = self.stack.iter().rposition(|item| matches!(item, Item::Mark)).ok_or(WRONG_SHAPE)?;
        Ok(self.stack.drain(mark..).skip(1).collect())
    }

    fn append(&mut self, items: Vec<Item>) -> Result<ControlFlow<()>, String> {
        for item in items {
            match (&mut self.stack[..], item) {
                // A list that is appended to the outer list is a finished row.
                ([Item::List { .. }], Item::List { ids, memo_key }) => {
                    if let Some(key) = memo_key {
                        self.memo.insert(key, MemoEntry::Complete(ids.clone()));
                    }
                    self.rows += 1;
                    let row = Row { mask: vec![1; ids.len()], tokens: ids };
                    if (self.sink)(Record::tokens(self.rows, row)).is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                ([_, .., Item::List { ids, .. }], Item::Id(_)) if ids.len() == self.limit.tokens() => {
                    return Err(self.limit.too_many_tokens());
                }
                ([_, .., Item::List { ids, .. }], Item::Id(id)) => ids.push(id),
                _ => return Err(WRONG_SHAPE.into()),
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The number of the row that is being read. Rows may wait on the stack before they are appended to the outer list.
    fn current_row(&self) -> u64 {
        let on_stack = self.stack.iter().skip(1).filter(|item| matches!(item, Item::List { .. })).count();
        self.rows + on_stack.max(1) as u64
    }
}
