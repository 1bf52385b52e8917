//! The two layouts of `torch.save`: a zip archive since PyTorch 1.6, and a row of pickles and raw storages before.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};

use zip::read::ZipFile;
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::objects::{Objects, Value};
use super::{Fault, pickle};

/// The number that the older layout pickles first, as it stands in the file.
const LEGACY_MAGIC: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];
/// A zip's end record, with the longest comment.
const ZIP_TAIL_BYTES: u64 = 22 + 0xffff;

type Reader = BufReader<File>;

pub struct Contents {
    pub objects: Objects,
    pub root: Value,
    /// The byte position of each of `objects.storages`, all of which lie wholly inside the file.
    pub starts: Vec<u64>,
}

pub fn read_zip(mut file: Reader, length: u64) -> Result<Contents, Fault> {
    // The zip crate would search all of a truncated file's gigabytes for the end record.
    let mut tail = Vec::new();
    file.seek(SeekFrom::Start(length.saturating_sub(ZIP_TAIL_BYTES)))?;
    file.read_to_end(&mut tail)?;
    if !tail.windows(4).any(|bytes| bytes == b"PK\x05\x06") {
        return Err(Fault::damaged("the zip archive has no end"));
    }
    let mut archive = ZipArchive::new(file)?;
    let folder = archive.file_names().flatten().find_map(|name| Some(name.strip_suffix("/data.pkl")?.to_owned()));
    let folder = folder.ok_or_else(|| Fault::Refused("this zip archive has no data.pkl from torch.save".into()))?;

    let mut objects = Objects::default();
    let root = pickle::load(BufReader::new(member(&mut archive, &format!("{folder}/data.pkl"))?), &mut objects)?;
    let order = format!("{folder}/byteorder");
    if archive.index_for_name(&order).is_some() {
        let mut word = Vec::new();
        member(&mut archive, &order)?.take(8).read_to_end(&mut word)?;
        if word != b"little" {
            return Err(Fault::Refused("the tensors are not little-endian; save them again on this machine".into()));
        }
    }

    let mut starts = Vec::new();
    for storage in &objects.storages {
        let name = format!("{folder}/data/{}", storage.key);
        let data = member(&mut archive, &name)?;
        let whole = |start: &u64| data.size() >= storage.bytes && length.saturating_sub(*start) >= storage.bytes;
        starts.push(data.data_start().filter(whole).ok_or_else(|| Fault::damaged(format!("{name:?} is too short")))?);
    }
    Ok(Contents { objects, root, starts })
}

fn member<'a>(archive: &'a mut ZipArchive<Reader>, name: &str) -> Result<ZipFile<'a, Reader>, Fault> {
    let number = archive.index_for_name(name).ok_or_else(|| Fault::damaged(format!("{name:?} is missing")))?;
    let member = archive.by_index_raw(number)?;
    if member.compression() != CompressionMethod::Stored || member.encrypted() {
        let advice = "load the file with PyTorch and save it again";
        return Err(Fault::Refused(format!("the zip entry {name:?} is compressed or encrypted; {advice}")));
    }
    Ok(member)
}

impl From<ZipError> for Fault {
    fn from(error: ZipError) -> Self {
        match error {
            ZipError::Io(error) => error.into(),
            other => Self::damaged(other),
        }
    }
}

pub fn read_legacy(mut file: Reader, length: u64) -> Result<Contents, Fault> {
    if !file.fill_buf()?.windows(LEGACY_MAGIC.len()).take(16).any(|bytes| bytes == LEGACY_MAGIC) {
        return Err(Fault::Refused("this is not a file that torch.save wrote".into()));
    }
    let mut objects = Objects::default();
    // The magic number, the layout's version, and a description of the machine.
    for _ in 0..3 {
        pickle::load(&mut file, &mut objects)?;
    }
    let root = pickle::load(&mut file, &mut objects)?;
    let keys = pickle::load(&mut file, &mut objects)?;

    // Each storage follows in the order of `keys`: its element count, then its elements.
    let mut starts = vec![None; objects.storages.len()];
    let mut position = file.stream_position()?;
    for &key in objects.sequence(keys)? {
        let key = objects.text(key)?;
        let number = objects.storage_named(key).ok_or_else(|| Fault::damaged(format!("no tensor uses {key:?}")))?;
        let storage = &objects.storages[number];
        let mut count = [0; 8];
        file.seek(SeekFrom::Start(position))?;
        file.read_exact(&mut count)?;
        position += 8;
        if u64::from_le_bytes(count) != storage.count || length.saturating_sub(position) < storage.bytes {
            return Err(Fault::damaged(format!("the storage {key:?} is not whole")));
        }
        starts[number] = Some(position);
        position += storage.bytes;
    }
    let starts = starts.into_iter().collect::<Option<_>>().ok_or_else(|| Fault::damaged("a storage is missing"))?;
    Ok(Contents { objects, root, starts })
}
