//! A text file, which is one document.

use std::io::Read;

use super::{Content, DataFile, Fields, Location, Record, Sink};
use crate::error::Result;
use crate::files;

pub fn read(data_file: &DataFile, text: impl Read, sink: Sink) -> Result<()> {
    let location = Location::Line(1);
    let limit = data_file.limit;
    let mut bytes = Vec::new();
    if let Err(error) = text.take((limit.bytes() as u64).saturating_add(1)).read_to_end(&mut bytes) {
        let line = 1 + bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        return Err(data_file.error(Location::Line(line), files::read_problem(&error)));
    }
    if bytes.len() > limit.bytes() {
        let problem = format!("a .txt file is one row, and {}; cut it into several files", limit.too_many_bytes());
        return Err(data_file.error(location, problem));
    }
    let document = String::from_utf8(bytes).expect("the reader has decoded it").replace("\r\n", "\n");
    if !document.trim().is_empty() {
        let bytes = document.len();
        let content = Content::Fields(Fields::from_iter([("text".into(), document.into())]));
        // There is no later record for the sink to ask for.
        let _ = sink(Record { location, content, bytes });
    }
    Ok(())
}
