//! Tables with a header line, separated by commas, semicolons or tabs.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};

use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::{Content, DataFile, Location, NOT_UTF8, Record, RowLimit, Sink};
use crate::error::{Error, Result};
use crate::files;

/// A sentinel line that is added after the file's last. The parser silently closes a quote that is still open at the
/// end of the file, and we detect that by finding this line inside a cell.
const SENTINEL: &str = "\u{fdd0}";
const BUFFER_BYTES: usize = 1 << 16;

pub fn read(data_file: &DataFile, text: impl Read, sink: Sink) -> Result<()> {
    let in_header = |problem| Error::input(format!("{}, header", data_file.path.display()), problem);
    let row_bytes = Cell::new(0);
    let mut text = BufReader::new(RowLimitedReader { text, row_bytes: &row_bytes, limit: data_file.limit });
    let (delimiter, first_line) =
        detect_delimiter(&mut text).map_err(|error| in_header(files::read_problem(&error)))?;
    let ending = format!("\n{SENTINEL}\n");
    let mut table = ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .buffer_capacity(BUFFER_BYTES)
        .from_reader(first_line.as_slice().chain(text).chain(ending.as_bytes()));
    let mut record = ByteRecord::new();
    let mut header: Option<Vec<String>> = None;
    // The header is row 0.
    let mut number = 0;
    // Whether the header has a space after each separator.
    let mut is_spaced = false;
    loop {
        let refuse = |problem: String| match number {
            0 => in_header(problem),
            _ => data_file.error(Location::Row(number), problem),
        };
        row_bytes.set(0);
        let has_record = table.read_byte_record(&mut record).map_err(|error| refuse(problem(&error)))?;
        if !has_record || record.as_slice() == SENTINEL.as_bytes() {
            return Ok(());
        }
        if record.as_slice().ends_with(ending.as_bytes()) {
            return Err(refuse("a quote is opened and never closed".into()));
        }
        if record.as_slice().trim_ascii().is_empty() {
            continue;
        }
        let cells = record.iter().map(|cell| std::str::from_utf8(cell).map(|cell| cell.replace("\r\n", "\n")));
        let mut cells: Vec<_> = cells.collect::<Result<_, _>>().map_err(|_| refuse(NOT_UTF8.into()))?;
        match &header {
            None => {
                is_spaced = cells.iter().skip(1).all(|name| name.starts_with(' '));
                header = Some(column_names(cells).map_err(refuse)?);
            }
            Some(names) => {
                if is_spaced {
                    remove_spacing(&mut cells).map_err(refuse)?;
                }
                if cells.len() < names.len() || cells[names.len()..].iter().any(|cell| !cell.is_empty()) {
                    let found = cells.len();
                    let delimiter = char::from(delimiter);
                    return Err(refuse(format!(
                        "has {found} cells, but the header is {names:?}. The header must be the first line, and a cell \
                         with {delimiter:?} or a line break in it needs quotes"
                    )));
                }
                let values = cells.into_iter().map(Value::String);
                let content = Content::Fields(names.iter().cloned().zip(values).collect());
                if sink(Record { location: Location::Row(number), bytes: record.as_slice().len(), content }).is_break()
                {
                    return Ok(());
                }
            }
        }
        number += 1;
    }
}

fn problem(error: &csv::Error) -> String {
    match error.kind() {
        csv::ErrorKind::Io(error) => files::read_problem(error),
        _ => error.to_string(),
    }
}

/// Finds the separator, from Excel's `sep=;` line or else from the header. Also returns the bytes that this consumed
/// and that the parser still needs.
fn detect_delimiter(text: &mut impl BufRead) -> io::Result<(u8, Vec<u8>)> {
    let mut line = Vec::new();
    while text.read_until(b'\n', &mut line)? > 0 && line.trim_ascii().is_empty() {
        line.clear();
    }
    if let [b's', b'e', b'p', b'=', delimiter, rest @ ..] = line.trim_ascii_start()
        && rest.trim_ascii().is_empty()
    {
        return Ok((*delimiter, Vec::new()));
    }
    let header = line.trim_ascii_start().split(|&byte| byte == b'\r').next().unwrap_or_default();
    let unquoted = || header.split(|&byte| byte == b'"').step_by(2).flatten();
    // The last candidate wins a tie, so a header of one column is read with commas.
    let most_used = b"|\t;,".iter().max_by_key(|&delimiter| unquoted().filter(|&byte| byte == delimiter).count());
    Ok((*most_used.unwrap_or(&b','), line))
}

/// Removes the space after each separator, in a file whose header has such spaces.
fn remove_spacing(cells: &mut [String]) -> Result<(), String> {
    for cell in cells.iter_mut().skip(1).filter(|cell| cell.starts_with(' ')) {
        cell.remove(0);
        if cell.starts_with('"') {
            return Err("a space between a separator and a quote makes the quote part of the text; remove it".into());
        }
    }
    Ok(())
}

fn column_names(cells: Vec<String>) -> Result<Vec<String>, String> {
    let names: Vec<_> = cells.iter().map(|name| name.trim().to_owned()).collect();
    let mut seen = std::collections::HashSet::new();
    match names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
        Some(name) => Err(format!("two columns are named {name:?}")),
        None => Ok(names),
    }
}

/// A reader that fails once a row exceeds the size limit, so that a stray quote cannot draw a whole file into memory.
struct RowLimitedReader<'a, R> {
    text: R,
    row_bytes: &'a Cell<usize>,
    limit: RowLimit,
}

impl<R: Read> Read for RowLimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes.get() > self.limit.bytes() {
            let problem = format!("{}, or it has a quote that is never closed", self.limit.too_many_bytes());
            return Err(io::Error::other(problem));
        }
        let count = self.text.read(buffer)?;
        self.row_bytes.set(self.row_bytes.get() + count);
        Ok(count)
    }
}
