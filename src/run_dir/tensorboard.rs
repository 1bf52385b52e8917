//! TensorBoard event files: one per job, which together show each step once.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use prost::Message;

use super::journal::Journal;
use crate::error::{FileContext, Result};

pub const FOLDER: &str = "tensorboard";
const NAME_PREFIX: &str = "events.out.tfevents.";
const NAME_SUFFIX: &str = ".meshtune";
/// A record's length and that length's checksum come before its payload, and the payload's checksum after.
const HEADER_BYTES: usize = 12;
const FOOTER_BYTES: usize = 4;
const SESSION_START: i32 = 1;

/// The fields that we use of TensorBoard's `Event`, and of the messages inside it.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// This is optional so that a zero is written too. Protobuf leaves out a plain field that has its default value.
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub struct EventFile {
    pub journal: Journal,
}

impl EventFile {
    /// Starts a file in `dir`, and drops what earlier jobs wrote after step `resumed_after` (with `None`, all of it).
    pub fn create(dir: &Path, resumed_after: Option<u64>) -> Result<Self> {
        let first_step = resumed_after.map_or(0, |step| step + 1);
        fs::create_dir_all(dir).while_trying("create", dir)?;
        // Readers take the files in the order of their names, so ours must be last whatever this host's clock says.
        let mut stamp = now().as_secs();
        for (earlier, path) in earlier_files(dir).while_trying("list", dir)? {
            stamp = stamp.max(earlier.saturating_add(1));
            // TensorBoard's default loader ignores a restart marker, so the repeated steps must be removed.
            truncate_from(&path, first_step).while_trying("shorten", &path)?;
        }
        let path = dir.join(format!("{NAME_PREFIX}{stamp:010}{NAME_SUFFIX}"));
        let mut events = Self { journal: Journal::open(&path)? };
        events.write(Event { file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        // This marker is for a reader that is already running, and has the dropped steps in memory.
        let session_log = Some(SessionLog { status: SESSION_START });
        events.write(Event { step: first_step, session_log, ..Event::default() })?;
        Ok(events)
    }

    /// Writes to the file without buffering. `step` must not be below that of an earlier call.
    pub fn scalars(&mut self, step: u64, values: &[(impl AsRef<str>, f64)]) -> Result<()> {
        let values =
            values.iter().map(|(tag, value)| Scalar { tag: tag.as_ref().into(), value: Some(*value as f32) }).collect();
        self.write(Event { step, summary: Some(Summary { values }), ..Event::default() })
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let payload = Event { wall_time: now().as_secs_f64(), ..event }.encode_to_vec();
        let length = (payload.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &payload, &checksum(&payload)].concat();
        self.journal.append(&record)
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// Our own files in `dir`, each with the time in its name.
fn earlier_files(dir: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let stamp = |name: &str| name.strip_prefix(NAME_PREFIX)?.strip_suffix(NAME_SUFFIX)?.parse().ok();
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if let Some(stamp) = entry.file_name().to_str().and_then(stamp) {
            files.push((stamp, entry.path()));
        }
    }
    Ok(files)
}

/// Truncates a file before its first event from `step` on, or before a record that a killed job left incomplete.
fn truncate_from(path: &Path, step: u64) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let mut reader = BufReader::new(&file);
    let mut kept = 0;
    while let Some(Record { event, bytes }) = next_record(&mut reader)? {
        // A restart marker for `step` is kept, since the validation of the step before it may follow the marker.
        let is_kept = event.step < step || (event.step == step && event.session_log.is_some());
        if !is_kept {
            break;
        }
        kept += bytes;
    }
    if kept < file.metadata()?.len() { file.set_len(kept) } else { Ok(()) }
}

/// An event, and the size that it takes in its file.
struct Record {
    event: Event,
    bytes: u64,
}

/// Returns `None` at the end of the file, and at a record that is incomplete or damaged.
fn next_record(reader: &mut impl Read) -> io::Result<Option<Record>> {
    let mut read = |count: u64| {
        let mut bytes = Vec::new();
        reader.by_ref().take(count).read_to_end(&mut bytes).map(|_| bytes)
    };
    let header = read(HEADER_BYTES as u64)?;
    let Some((length, length_checksum)) = header.split_first_chunk() else { return Ok(None) };
    if length_checksum != checksum(length) {
        return Ok(None);
    }
    let payload = read(u64::from_le_bytes(*length))?;
    if read(FOOTER_BYTES as u64)? != checksum(&payload) {
        return Ok(None);
    }
    let bytes = (HEADER_BYTES + payload.len() + FOOTER_BYTES) as u64;
    Ok(Event::decode(payload.as_slice()).ok().map(|event| Record { event, bytes }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every step and value that a reader sees if it takes the files in name order and ignores restart markers.
    fn shown(dir: &Path) -> Vec<(u64, f32)> {
        let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        let mut points = Vec::new();
        for path in paths {
            let bytes = fs::read(path).unwrap();
            let mut rest = bytes.as_slice();
            while !rest.is_empty() {
                let event = next_record(&mut rest).unwrap().expect("every record is complete").event;
                if let Some(summary) = event.summary {
                    points.extend(summary.values.iter().map(|scalar| (event.step, scalar.value.unwrap())));
                }
            }
        }
        points
    }

    #[test]
    fn the_encoding_is_tensorboards() {
        // Both expected values are what the tensorboard package gives.
        let summary = Some(Summary { values: vec![Scalar { tag: "a".into(), value: Some(0.0) }] });
        let payload = Event { step: 3, summary, ..Event::default() }.encode_to_vec();
        assert_eq!(payload, b"\x10\x03\x2a\x0a\x0a\x08\x0a\x01a\x15\0\0\0\0");
        assert_eq!(checksum(&payload), 0x751e_806a_u32.to_le_bytes());
    }

    #[test]
    fn each_step_shows_once_after_any_restarts() {
        let mut random = fastrand::Rng::with_seed(2);
        let folder = tempfile::tempdir().unwrap();
        let dir = folder.path().join("tensorboard");
        let mut expected: Vec<(u64, f32)> = Vec::new();
        for job in 0..60u8 {
            let resumed_after = match expected.last() {
                Some(&(last, _)) if job % 9 != 0 => Some(random.u64(last / 2..=last)),
                _ => None,
            };
            let first = resumed_after.map_or(0, |step| step + 1);
            expected.truncate(first as usize);
            let mut events = EventFile::create(&dir, resumed_after).unwrap();
            for step in first..first + random.u64(..9) {
                events.scalars(step, &[("train/loss", job.into())]).unwrap();
                expected.push((step, job.into()));
            }
            assert_eq!(shown(&dir), expected, "job {job}");
            let record = fs::read(&events.journal.path).unwrap();
            events.journal.append(&record[..random.usize(..30)]).unwrap();
        }
    }

    #[test]
    fn a_job_sorts_after_one_whose_clock_ran_ahead() {
        let folder = tempfile::tempdir().unwrap();
        let mut first = EventFile::create(folder.path(), None).unwrap();
        first.scalars(1, &[("train/loss", 1.0)]).unwrap();
        fs::rename(&first.journal.path, folder.path().join("events.out.tfevents.9000000000.meshtune")).unwrap();
        EventFile::create(folder.path(), Some(1)).unwrap().scalars(2, &[("train/loss", 2.0)]).unwrap();
        assert_eq!(shown(folder.path()), [(1, 1.0), (2, 2.0)]);
    }
}
