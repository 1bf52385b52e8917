//! The two layouts of `torch.save`: a zip archive since PyTorch 1.6, and a sequence of pickles and raw storages before.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};

use zip::read::ZipFile;
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::objects::{Objects, Value};
use super::{ParseError, pickle};

/// The bytes of the magic number that the older layout pickles first.
const LEGACY_MAGIC: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];
/// The size of a zip's end record with the longest possible comment.
const ZIP_TAIL_BYTES: u64 = 22 + 0xffff;

type Reader = BufReader<File>;

pub struct Contents {
    pub objects: Objects,
    pub root: Value,
    /// The byte position of each of `objects.storages`, all of which lie wholly inside the file.
    pub storage_starts: Vec<u64>,
}

pub fn read_zip(mut file: Reader, length: u64) -> Result<Contents, ParseError> {
    // The zip crate would search all of a truncated file's gigabytes for the end record.
    let mut tail = Vec::new();
    file.seek(SeekFrom::Start(length.saturating_sub(ZIP_TAIL_BYTES)))?;
    file.read_to_end(&mut tail)?;
    if !tail.windows(4).any(|bytes| bytes == b"PK\x05\x06") {
        return Err(ParseError::damaged("the zip archive has no end"));
    }
    let mut archive = ZipArchive::new(file)?;
    let folder = archive.file_names().flatten().find_map(|name| Some(name.strip_suffix("/data.pkl")?.to_owned()));
    let folder =
        folder.ok_or_else(|| ParseError::Refused("this zip archive has no data.pkl from torch.save".into()))?;

    let mut objects = Objects::default();
    let state_dict = member(&mut archive, &format!("{folder}/data.pkl"))?;
    let root = pickle::load(BufReader::new(state_dict), &mut objects)?;
    let byte_order = format!("{folder}/byteorder");
    if archive.index_for_name(&byte_order).is_some() {
        let mut word = Vec::new();
        member(&mut archive, &byte_order)?.take(8).read_to_end(&mut word)?;
        if word != b"little" {
            return Err(ParseError::Refused(
                "the tensors are not little-endian; save them again on this machine".into(),
            ));
        }
    }

    let mut storage_starts = Vec::new();
    for storage in &objects.storages {
        let name = format!("{folder}/data/{}", storage.key);
        let data = member(&mut archive, &name)?;
        let too_short = || ParseError::damaged(format!("{name:?} is too short"));
        let start = data.data_start().ok_or_else(too_short)?;
        if data.size() < storage.bytes || length.saturating_sub(start) < storage.bytes {
            return Err(too_short());
        }
        storage_starts.push(start);
    }
    Ok(Contents { objects, root, storage_starts })
}

fn member<'a>(archive: &'a mut ZipArchive<Reader>, name: &str) -> Result<ZipFile<'a, Reader>, ParseError> {
    let index = archive.index_for_name(name).ok_or_else(|| ParseError::damaged(format!("{name:?} is missing")))?;
    let member = archive.by_index_raw(index)?;
    if member.compression() != CompressionMethod::Stored || member.encrypted() {
        let advice = "load the file with PyTorch and save it again";
        return Err(ParseError::Refused(format!("the zip entry {name:?} is compressed or encrypted; {advice}")));
    }
    Ok(member)
}

impl From<ZipError> for ParseError {
    fn from(error: ZipError) -> Self {
        match error {
            ZipError::Io(error) => error.into(),
            other => Self::damaged(other),
        }
    }
}

pub fn read_legacy(mut file: Reader, length: u64) -> Result<Contents, ParseError> {
    if !file.fill_buf()?.windows(LEGACY_MAGIC.len()).take(16).any(|bytes| bytes == LEGACY_MAGIC) {
        return Err(ParseError::Refused("this is not a file that torch.save wrote".into()));
    }
    let mut objects = Objects::default();
    // Skip the pickles of the magic number, the layout's version and a description of the machine.
    for _ in 0..3 {
        pickle::load(&mut file, &mut objects)?;
    }
    let root = pickle::load(&mut file, &mut objects)?;
    let keys = pickle::load(&mut file, &mut objects)?;

    // Each storage follows in the order of `keys`: its element count, then its elements.
    let mut storage_starts = vec![None; objects.storages.len()];
    let mut position = file.stream_position()?;
    for &key in objects.sequence(keys)? {
        let key = objects.text(key)?;
        let index = objects.storage_index(key).ok_or_else(|| ParseError::damaged(format!("no tensor uses {key:?}")))?;
        let storage = &objects.storages[index];
        let mut count = [0; 8];
        file.seek(SeekFrom::Start(position))?;
        file.read_exact(&mut count)?;
        position += 8;
        if u64::from_le_bytes(count) != storage.count || length.saturating_sub(position) < storage.bytes {
            return Err(ParseError::damaged(format!("the storage {key:?} is not whole")));
        }
        storage_starts[index] = Some(position);
        position += storage.bytes;
    }
    let storage_starts =
        storage_starts.into_iter().collect::<Option<_>>().ok_or_else(|| ParseError::damaged("a storage is missing"))?;
    Ok(Contents { objects, root, storage_starts })
}
