//! JSON objects, one after another or in one array, on one line each or on many.

use std::io::{BufRead, BufReader, Read};

use super::{Content, DataFile, Fields, Location, NOT_UTF8, Record, RowLimit, Sink};
use crate::error::Result;
use crate::files;

pub fn parse(text: &[u8]) -> Result<Fields, String> {
    let text = std::str::from_utf8(text).map_err(|_| NOT_UTF8)?;
    serde_json::from_str(text).map_err(|error| {
        // The parser counts lines from the row's start, which would mislead beside the file's line.
        let message = error.to_string();
        match message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause) {
            "recursion limit exceeded" => "the row is nested deeper than the limit of 127 levels".into(),
            cause if error.line() == 1 => format!("is not valid JSON: {cause}, at byte {} of the row", error.column()),
            cause => format!("is not valid JSON: {cause}, {} lines further down", error.line() - 1),
        }
    })
}

pub fn read(data_file: &DataFile, text: impl Read, sink: Sink) -> Result<()> {
    let mut text = BufReader::with_capacity(1 << 16, text);
    let mut splitter = Splitter { limit: data_file.limit, ..Splitter::default() };
    loop {
        let block = text
            .fill_buf()
            .map_err(|error| data_file.error(splitter.location_of_next_byte(), files::read_problem(&error)))?;
        if block.is_empty() {
            return splitter.finish().map_err(|problem| data_file.error(splitter.location(), problem));
        }
        for &byte in block {
            if splitter.push(byte).map_err(|problem| data_file.error(splitter.location(), problem))? {
                let row = std::mem::take(&mut splitter.row);
                if sink(Record { location: splitter.location(), bytes: row.len(), content: Content::Json(row) })
                    .is_break()
                {
                    return Ok(());
                }
            }
        }
        let length = block.len();
        text.consume(length);
    }
}

/// Where the splitter is with respect to an array that holds the rows.
#[derive(Clone, Copy, Default, PartialEq)]
enum OuterArray {
    #[default]
    Absent,
    Open,
    Closed,
}

/// Finds where rows begin and end, which takes only the brackets and the quotes.
#[derive(Default)]
struct Splitter {
    limit: RowLimit,
    row: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
    outer_array: OuterArray,
    newlines: u64,
    /// The number and first line of the current row, or of the byte that should have begun one.
    number: u64,
    line: u64,
}

impl Splitter {
    fn location(&self) -> Location {
        if self.outer_array == OuterArray::Open {
            Location::RowAtLine { row: self.number, line: self.line }
        } else {
            Location::Line(self.line)
        }
    }

    fn location_of_next_byte(&self) -> Location {
        let line = self.newlines + 1;
        match self.outer_array {
            OuterArray::Open if self.depth > 0 => Location::RowAtLine { row: self.number, line },
            _ => Location::Line(line),
        }
    }

    /// True if the byte completes a row.
    #[inline]
    fn push(&mut self, byte: u8) -> Result<bool, String> {
        self.newlines += u64::from(byte == b'\n');
        if self.depth == 0 {
            self.between_rows(byte)?;
            return Ok(false);
        }
        if self.row.len() >= self.limit.bytes() {
            return Err(format!("{}, or it lacks a closing bracket", self.limit.too_many_bytes()));
        }
        self.row.push(byte);
        if self.in_string {
            match byte {
                b'\n' => return Err("is not valid JSON: a line ends inside a string".into()),
                b'"' if !self.escaped => self.in_string = false,
                _ => {}
            }
            self.escaped = byte == b'\\' && !self.escaped;
            return Ok(false);
        }
        match byte {
            b'"' => self.in_string = true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth -= 1,
            // These are the last bytes of `NaN` and `Infinity`.
            b'N' | b'y' => self.nullify_non_number(),
            _ => {}
        }
        Ok(self.depth == 0)
    }

    /// Python's `json` writes `NaN` and `Infinity`, which are not JSON. They become null, since pandas uses `NaN` for a
    /// missing value.
    fn nullify_non_number(&mut self) {
        if let Some(word) = ["NaN", "-Infinity", "Infinity"].iter().find(|word| self.row.ends_with(word.as_bytes())) {
            self.row.truncate(self.row.len() - word.len());
            self.row.extend(b"null");
        }
    }

    fn between_rows(&mut self, byte: u8) -> Result<(), String> {
        match (byte, self.outer_array) {
            // Files that were joined with `cat` have their byte-order marks here.
            (b' ' | b'\t' | b'\r' | b'\n' | b',' | 0xef | 0xbb | 0xbf, _) => {}
            (b'[', OuterArray::Absent | OuterArray::Closed) => self.outer_array = OuterArray::Open,
            (b']', OuterArray::Open) => self.outer_array = OuterArray::Closed,
            _ => {
                self.number += 1;
                self.line = self.newlines + 1;
                if byte != b'{' {
                    return Err(format!("a row must be a JSON object, but this begins with `{}`", byte.escape_ascii()));
                }
                self.row.push(byte);
                self.depth = 1;
            }
        }
        Ok(())
    }

    fn finish(&self) -> Result<(), String> {
        match (self.depth, self.outer_array) {
            (0, OuterArray::Open) => {
                Err("the file ends after this row, without the array's `]`; is it cut short?".into())
            }
            (0, _) => Ok(()),
            _ => Err("is not valid JSON: the row is not closed by the end of the file".into()),
        }
    }
}
