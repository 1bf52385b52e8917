//! Tables with a header line, separated by commas, semicolons or tabs.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};

use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::{Content, MAX_ROW_BYTES, NOT_UTF8, Place, Record, Sink, Source, too_many_bytes};
use crate::error::{Error, Result};
use crate::files;

/// A line that we add after the file's last. The parser takes an open quote at the end as closed, and that shows as
/// this line being swallowed.
const END: &str = "\u{fdd0}";
const BUFFER: usize = 1 << 16;

pub fn read(source: &Source, text: impl Read, sink: Sink) -> Result<()> {
    let in_header = |problem| Error::input(format!("{}, header", source.path.display()), problem);
    let row_bytes = Cell::new(0);
    let mut text = BufReader::new(Limited { text, row_bytes: &row_bytes });
    let (delimiter, first_line) = delimiter(&mut text).map_err(|error| in_header(files::read_problem(&error)))?;
    let ending = format!("\n{END}\n");
    let mut table = ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .buffer_capacity(BUFFER)
        .from_reader(first_line.as_slice().chain(text).chain(ending.as_bytes()));
    let (mut record, mut header, mut number) = (ByteRecord::new(), None::<Vec<String>>, 0);
    let mut is_spaced = false;
    loop {
        let refuse = |problem: String| match number {
            0 => in_header(problem),
            _ => source.error(Place::Row(number), problem),
        };
        row_bytes.set(0);
        if !table.read_byte_record(&mut record).map_err(|error| refuse(problem(&error)))?
            || record.as_slice() == END.as_bytes()
        {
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
                header = Some(names(cells).map_err(refuse)?);
            }
            Some(names) => {
                if is_spaced {
                    remove_spacing(&mut cells).map_err(refuse)?;
                }
                if cells.len() < names.len() || cells[names.len()..].iter().any(|cell| !cell.is_empty()) {
                    let (found, delimiter) = (cells.len(), char::from(delimiter));
                    return Err(refuse(format!(
                        "has {found} cells, but the header is {names:?}. The header must be the first line, and a cell \
                         with {delimiter:?} or a line break in it needs quotes"
                    )));
                }
                let content =
                    Content::Fields(names.iter().cloned().zip(cells.into_iter().map(Value::String)).collect());
                if sink(Record { place: Place::Row(number), bytes: record.as_slice().len(), content }).is_break() {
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

/// The separator, from Excel's `sep=;` line or else from the header, and what was read that is still to be parsed.
fn delimiter(text: &mut impl BufRead) -> io::Result<(u8, Vec<u8>)> {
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
    // The last of equals wins, so a header of one column is read with commas.
    let most_used = b"|\t;,".iter().max_by_key(|&delimiter| unquoted().filter(|&byte| byte == delimiter).count());
    Ok((*most_used.unwrap_or(&b','), line))
}

/// For a file that has, like its header, a space after each separator.
fn remove_spacing(cells: &mut [String]) -> Result<(), String> {
    for cell in cells.iter_mut().skip(1).filter(|cell| cell.starts_with(' ')) {
        cell.remove(0);
        if cell.starts_with('"') {
            return Err("a space between a separator and a quote makes the quote part of the text; remove it".into());
        }
    }
    Ok(())
}

fn names(cells: Vec<String>) -> Result<Vec<String>, String> {
    let names: Vec<_> = cells.iter().map(|name| name.trim().to_owned()).collect();
    let mut seen = std::collections::HashSet::new();
    match names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
        Some(name) => Err(format!("two columns are named {name:?}")),
        None => Ok(names),
    }
}

/// Fails once a row has taken too much, so that a stray quote cannot draw a whole file into memory.
struct Limited<'a, R> {
    text: R,
    row_bytes: &'a Cell<usize>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes.get() > MAX_ROW_BYTES {
            return Err(io::Error::other(format!("{}, or it has a quote that is never closed", too_many_bytes())));
        }
        let count = self.text.read(buffer)?;
        self.row_bytes.set(self.row_bytes.get() + count);
        Ok(count)
    }
}
