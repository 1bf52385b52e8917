//! Arrow tables: the streams that `datasets` saves, and Arrow or Feather files. They give the values that Parquet does.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatchReader};
use arrow_cast::display::array_value_to_string;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType, Field};
use indicatif::ProgressBar;
use serde_json::Value;

use super::{Content, DataFile, Fields, Location, Record, RowLimit, Sink, warn_of_bytes};
use crate::error::{Error, FileContext, Result};

/// A stream has no such mark.
const FILE_MARK: [u8; 6] = *b"ARROW1";
const JSON_EXTENSION: &str = "arrow.json";

pub fn read(data_file: &DataFile, bar: &ProgressBar, sink: Sink) -> Result<()> {
    let path = &data_file.path;
    let file = File::open(path).in_file(path)?;
    bar.set_length(file.metadata().in_file(path)?.len());
    let mut start = [0; FILE_MARK.len()];
    file.read_exact_at(&mut start, 0).in_file(path)?;
    let bytes = BufReader::new(bar.wrap_read(file));
    let unreadable = |error: ArrowError| Error::input(path.display(), format!("cannot be read as Arrow: {error}"));
    let batches: Box<dyn RecordBatchReader> = if start == FILE_MARK {
        Box::new(FileReader::try_new(bytes, None).map_err(unreadable)?)
    } else {
        Box::new(StreamReader::try_new(bytes, None).map_err(unreadable)?)
    };
    let mut number = 0;
    for batch in batches {
        let batch = batch.map_err(unreadable)?;
        for row in 0..batch.num_rows() {
            number += 1;
            let location = Location::Row(number);
            let mut converter = Converter { limit: data_file.limit, ..Converter::default() };
            let mut fields = Fields::new();
            for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
                let in_column = |problem| data_file.error(location, format!("column {}: {problem}", field.name()));
                fields.insert(field.name().clone(), converter.value(field, column, row).map_err(in_column)?);
                if std::mem::take(&mut converter.has_undecodable_bytes) {
                    warn_of_bytes(data_file, field.name(), location);
                }
            }
            if sink(Record { location, content: Content::Fields(fields), bytes: converter.bytes }).is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Converts one row's values to JSON.
#[derive(Default)]
struct Converter {
    limit: RowLimit,
    bytes: usize,
    has_undecodable_bytes: bool,
}

impl Converter {
    fn count(&mut self, bytes: usize) -> Result<(), String> {
        self.bytes += bytes;
        if self.bytes > self.limit.bytes() { Err(self.limit.too_many_bytes()) } else { Ok(()) }
    }

    fn value(&mut self, field: &Field, array: &dyn Array, row: usize) -> Result<Value, String> {
        self.count(4)?;
        if array.is_null(row) {
            return Ok(Value::Null);
        }
        match array.data_type() {
            DataType::Null => Ok(Value::Null),
            DataType::Utf8 => self.text(field, array.as_string::<i32>().value(row)),
            DataType::LargeUtf8 => self.text(field, array.as_string::<i64>().value(row)),
            DataType::Utf8View => self.text(field, array.as_string_view().value(row)),
            DataType::Binary => self.bytes(field, array.as_binary::<i32>().value(row)),
            DataType::LargeBinary => self.bytes(field, array.as_binary::<i64>().value(row)),
            DataType::BinaryView => self.bytes(field, array.as_binary_view().value(row)),
            DataType::List(item) => self.list(item, &array.as_list::<i32>().value(row)),
            DataType::LargeList(item) => self.list(item, &array.as_list::<i64>().value(row)),
            DataType::FixedSizeList(item, _) => self.list(item, &array.as_fixed_size_list().value(row)),
            DataType::Struct(fields) => {
                let mut object = Fields::new();
                for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                    object.insert(field.name().clone(), self.value(field, column, row)?);
                }
                // Every struct in a column has the same keys, with null for those that one did not have.
                object.retain(|_, value| !value.is_null());
                Ok(object.into())
            }
            DataType::Map(..) => {
                let entries = array.as_map().value(row);
                let mut object = Fields::new();
                for entry in 0..entries.len() {
                    let value = self.value(&entries.fields()[1], entries.column(1), entry)?;
                    object.insert(written(entries.column(0), entry)?, value);
                }
                Ok(object.into())
            }
            DataType::Dictionary(..) => {
                let entry = array.slice(row, 1);
                let dictionary = entry.as_any_dictionary();
                self.value(field, dictionary.values(), dictionary.normalized_keys()[0])
            }
            // Going through its decimal digits keeps an fp32 0.1 from becoming 0.10000000149. NaN becomes null.
            kind if kind.is_integer() || kind.is_floating() || *kind == DataType::Boolean => {
                Ok(written(array, row)?.parse().unwrap_or_default())
            }
            // Time zones go by names that only a database knows, so the time is given in UTC.
            DataType::Timestamp(unit, Some(_)) => {
                let in_utc = arrow_cast::cast(&array.slice(row, 1), &DataType::Timestamp(*unit, None));
                self.text(field, &format!("{}Z", written(&in_utc.map_err(|error| error.to_string())?, 0)?))
            }
            kind if kind.is_nested() => Err(format!("the type {kind} cannot be read; drop the column")),
            _ => self.text(field, &written(array, row)?),
        }
    }

    fn list(&mut self, item: &Field, items: &dyn Array) -> Result<Value, String> {
        (0..items.len()).map(|index| self.value(item, items, index)).collect()
    }

    fn text(&mut self, field: &Field, text: &str) -> Result<Value, String> {
        self.count(text.len())?;
        if field.extension_type_name() != Some(JSON_EXTENSION) {
            return Ok(text.into());
        }
        serde_json::from_str(text).map_err(|error| format!("has Arrow's JSON type, but is not valid JSON: {error}"))
    }

    fn bytes(&mut self, field: &Field, bytes: &[u8]) -> Result<Value, String> {
        let Ok(text) = std::str::from_utf8(bytes) else {
            self.has_undecodable_bytes = true;
            return Ok(Value::Null);
        };
        self.text(field, text)
    }
}

fn written(array: &dyn Array, row: usize) -> Result<String, String> {
    array_value_to_string(array, row).map_err(|error| error.to_string())
}
