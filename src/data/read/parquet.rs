//! Parquet tables, nested or flat.

use std::fs::File;

use indicatif::ProgressBar;
use parquet::basic::{ConvertedType, Repetition};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::{Content, DataFile, Fields, Location, Record, Sink, warn_of_bytes};
use crate::error::{Error, FileContext, Result};

/// How many values of each column are decoded ahead.
const READ_AHEAD: usize = 256;

pub fn read(data_file: &DataFile, bar: &ProgressBar, sink: Sink) -> Result<()> {
    let path = &data_file.path;
    let file = SerializedFileReader::new(File::open(path).in_file(path)?).in_file(path)?;
    let metadata = file.metadata().file_metadata();
    // The library's row reader panics on this type.
    if let Some(column) =
        metadata.schema_descr().columns().iter().find(|column| column.converted_type() == ConvertedType::INTERVAL)
    {
        return Err(Error::input(
            path.display(),
            format!("the interval column {} cannot be read; drop it", column.path()),
        ));
    }
    let json_columns = JsonValues::in_group(metadata.schema());
    bar.set_length(metadata.num_rows().unsigned_abs());
    for (number, row) in (1..).zip(RowIter::from_file_into(Box::new(file)).with_batch_size(READ_AHEAD)) {
        let location = Location::Row(number);
        let row = row.map_err(|error| data_file.error(location, error))?;
        for (name, _) in row.get_column_iter().filter(|(_, field)| is_undecodable(field)) {
            warn_of_bytes(data_file, name, location);
        }
        let mut bytes = 0;
        let mut fields = fields(&row, &mut bytes);
        if bytes > data_file.limit.bytes() {
            return Err(data_file.error(location, data_file.limit.too_many_bytes()));
        }
        for (name, values) in &json_columns {
            let problem = |error| format!("column {name} has Parquet's JSON type, but is not valid JSON: {error}");
            values.decode(&mut fields[name]).map_err(|error| data_file.error(location, problem(error)))?;
        }
        bar.inc(1);
        if sink(Record { location, content: Content::Fields(fields), bytes }).is_break() {
            break;
        }
    }
    Ok(())
}

/// Where a column has values of Parquet's JSON type, which the row reader gives as text.
enum JsonValues {
    Here,
    /// In these fields of a struct, by name.
    InFields(Vec<(String, JsonValues)>),
    /// In each item of a list, or each value of a map.
    InItems(Box<JsonValues>),
}

impl JsonValues {
    fn in_group(group: &Type) -> Vec<(String, Self)> {
        group.get_fields().iter().filter_map(|field| Some((field.name().into(), Self::of(field)?))).collect()
    }

    fn of(field: &Type) -> Option<Self> {
        let found = Self::of_one(field)?;
        let is_repeated = field.get_basic_info().repetition() == Repetition::REPEATED;
        Some(if is_repeated { Self::InItems(Box::new(found)) } else { found })
    }

    /// As [`Self::of`], but for one occurrence of a field that may be repeated.
    fn of_one(field: &Type) -> Option<Self> {
        let kind = field.get_basic_info().converted_type();
        if field.is_primitive() {
            return (kind == ConvertedType::JSON).then_some(Self::Here);
        }
        if let ConvertedType::LIST | ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE = kind {
            // Parquet nests a repeated group in here, which holds a list's item, or a map's key and value. Lists in the
            // legacy layouts have no such group.
            let repeated = field.get_fields().first()?;
            let children = if repeated.is_group() { repeated.get_fields() } else { &[] };
            let item = match children {
                [item] if repeated.name() != "array" && !repeated.name().ends_with("_tuple") => Self::of(item),
                [_, value] if kind != ConvertedType::LIST => Self::of(value),
                _ => Self::of_one(repeated),
            };
            return item.map(|item| Self::InItems(Box::new(item)));
        }
        let fields = Self::in_group(field);
        (!fields.is_empty()).then_some(Self::InFields(fields))
    }

    fn decode(&self, value: &mut Value) -> serde_json::Result<()> {
        match (self, &mut *value) {
            (Self::Here, Value::String(text)) => *value = serde_json::from_str(text)?,
            (Self::InFields(by_name), Value::Object(fields)) => {
                for (name, inner) in by_name {
                    if let Some(field) = fields.get_mut(name) {
                        inner.decode(field)?;
                    }
                }
                fields.retain(|_, field| !field.is_null());
            }
            (Self::InItems(inner), Value::Array(items)) => {
                for item in items {
                    inner.decode(item)?;
                }
            }
            (Self::InItems(inner), Value::Object(map)) => {
                for item in map.values_mut() {
                    inner.decode(item)?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn is_undecodable(field: &Field) -> bool {
    match field {
        Field::Bytes(value) => std::str::from_utf8(value.data()).is_err(),
        Field::Group(row) => row.get_column_iter().any(|(_, field)| is_undecodable(field)),
        Field::ListInternal(list) => list.elements().iter().any(is_undecodable),
        _ => false,
    }
}

fn fields(row: &Row, bytes: &mut usize) -> Fields {
    row.get_column_iter().map(|(name, field)| (name.clone(), value(field, bytes))).collect()
}

/// Converts a field to JSON, and adds its size to `bytes`.
fn value(field: &Field, bytes: &mut usize) -> Value {
    *bytes += 4;
    let mut text = |text: &str| {
        *bytes += text.len();
        Value::from(text)
    };
    match field {
        Field::Null => Value::Null,
        Field::Bool(value) => (*value).into(),
        Field::Byte(value) => (*value).into(),
        Field::Short(value) => (*value).into(),
        Field::Int(value) => (*value).into(),
        Field::Long(value) => (*value).into(),
        Field::UByte(value) => (*value).into(),
        Field::UShort(value) => (*value).into(),
        Field::UInt(value) => (*value).into(),
        Field::ULong(value) => (*value).into(),
        // It is converted through its decimal digits, so that 0.1 does not become 0.10000000149.
        Field::Float(value) => value.to_string().parse::<f64>().ok().into(),
        Field::Double(value) => (*value).into(),
        Field::Str(value) => text(value),
        // Some writers store text with no annotation. Other bytes, such as images, are of no use here.
        Field::Bytes(value) => std::str::from_utf8(value.data()).map_or(Value::Null, text),
        // Parquet gives every struct in a column the same keys, and fills with null those that one did not have.
        Field::Group(row) => fields(row, bytes).into_iter().filter(|(_, value)| !value.is_null()).collect(),
        Field::ListInternal(list) => list.elements().iter().map(|element| value(element, bytes)).collect(),
        Field::MapInternal(map) => {
            let name = |key: &Field| if let Field::Str(key) = key { key.clone() } else { key.to_string() };
            map.entries().iter().map(|(key, entry)| (name(key), value(entry, bytes))).collect()
        }
        other => text(&other.to_string()),
    }
}
