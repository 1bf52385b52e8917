//! One repository's folder in the hub cache, laid out as Python's `huggingface_hub` does, so that the two share files.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::files::stays_inside;
use super::repository::Repository;
use crate::error::{FileContext, Result};
use crate::files::Staged;

const LISTING_VERSION: u32 = 1;
const OWN_LISTING_DIR: &str = ".meshtune/trees";
/// Python's listings have fields that ours lack, so we read this folder but never write to it.
const PYTHON_LISTING_DIR: &str = "trees";

/// The files of one commit.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    format_version: u32,
    pub files: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub size: u64,
    pub blob_id: String,
    pub lfs_sha256: Option<String>,
}

impl Listing {
    /// Drops each file whose name or hash, which come from the server, is not safe to use as a path in the cache.
    pub fn new(mut files: BTreeMap<String, Entry>) -> Self {
        files.retain(|name, entry| stays_inside(name) && (is_hash(entry.blob_name()) || entry.is_masked()));
        Self { format_version: LISTING_VERSION, files }
    }

    fn has_masked_entries(&self) -> bool {
        self.files.values().any(Entry::is_masked)
    }
}

impl Entry {
    /// The hub lists a gated model for anyone, but gives asterisks for a large file's hash to those without access.
    pub fn is_masked(&self) -> bool {
        self.blob_name().starts_with('*')
    }

    fn blob_name(&self) -> &str {
        self.lfs_sha256.as_deref().unwrap_or(&self.blob_id)
    }
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn is_commit(revision: &str) -> bool {
    matches!(revision.len(), 40 | 64) && is_hash(revision)
}

pub fn has_size(path: &Path, size: u64) -> bool {
    fs::metadata(path).is_ok_and(|found| found.len() == size)
}

pub struct Cache {
    dir: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: Repository) -> Self {
        Self { dir: root.join(repository.full_name().replace('/', "--")) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit)
    }

    pub fn blob(&self, entry: &Entry) -> PathBuf {
        self.dir.join("blobs").join(entry.blob_name())
    }

    /// The commit that `revision` stood for when it was last fetched.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.dir.join("refs").join(revision)).ok()?;
        let commit = text.trim();
        is_commit(commit).then(|| commit.to_owned())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        Staged::write(&self.dir.join("refs").join(revision), commit.as_bytes())
    }

    pub fn listing(&self, commit: &str) -> Option<Listing> {
        self.read_listing(OWN_LISTING_DIR, commit).or_else(|| self.read_listing(PYTHON_LISTING_DIR, commit))
    }

    fn read_listing(&self, dir: &str, commit: &str) -> Option<Listing> {
        let bytes = fs::read(self.listing_file(dir, commit)).ok()?;
        let listing: Listing = serde_json::from_slice(&bytes).ok()?;
        // A listing with masked hashes must be requested again, since the user may have gained access.
        if listing.format_version != LISTING_VERSION || listing.has_masked_entries() {
            return None;
        }
        Some(Listing::new(listing.files))
    }

    pub fn set_listing(&self, commit: &str, listing: &Listing) -> Result<()> {
        let text = serde_json::to_vec(listing).expect("a listing is plain data");
        Staged::write(&self.listing_file(OWN_LISTING_DIR, commit), &text)
    }

    fn listing_file(&self, dir: &str, commit: &str) -> PathBuf {
        self.dir.join(dir).join(format!("{commit}.json"))
    }

    /// Makes a complete blob appear in a snapshot as `name`.
    pub fn link(&self, commit: &str, name: &str, entry: &Entry) -> Result<()> {
        let link = self.snapshot(commit).join(name);
        let dir = link.parent().expect("it is inside the snapshot");
        fs::create_dir_all(dir).while_trying("create", dir)?;
        // The link is relative, so it first climbs out of `snapshots/COMMIT` and any folders in `name`.
        let depth = 2 + name.matches('/').count();
        let blob = format!("{}blobs/{}", "../".repeat(depth), entry.blob_name());
        match std::os::unix::fs::symlink(blob, &link) {
            Ok(()) => Ok(()),
            Err(error) if error.kind() == ErrorKind::AlreadyExists && has_size(&link, entry.size) => Ok(()),
            // Either a damaged file is in the way or the file system has no symbolic links, so copy the blob.
            Err(_) => {
                let staged = Staged::new(&link)?;
                fs::copy(self.blob(entry), staged.path()).while_trying("write", &link)?;
                staged.replace()
            }
        }
    }
}
