//! Bringing a commit's listing and files into the cache, for a model or a data set.

use std::path::Path;

use ureq::http::StatusCode;

use super::partial::Partial;
use crate::files::Staged;
use crate::hub::cache::{Cache, Entry, Listing, has_size, is_commit};
use crate::hub::client::{Client, Failure, Refusal};

/// Smaller downloads finish too quickly to need a log line.
const MIN_LOGGED_BYTES: u64 = 10 << 20;
pub const GATED: &str = "GatedRepo";

/// The commit that `revision` stands for, and its files. A commit whose listing is cached takes no request.
pub fn resolve(client: &Client, cache: &Cache, revision: &str) -> Result<(String, Listing), Failure> {
    let commit = if is_commit(revision) { revision.into() } else { client.resolve(revision)? };
    if !is_commit(&commit) {
        return Err(Failure::Network(format!("the server gave {commit:?} as the commit")));
    }
    if let Some(listing) = cache.listing(&commit) {
        return Ok((commit, listing));
    }
    let listing = client.list(&commit)?;
    cache.set_listing(&commit, &listing)?;
    Ok((commit, listing))
}

pub fn fetch_file(client: &Client, cache: &Cache, commit: &str, name: &str, entry: &Entry) -> Result<(), Failure> {
    if has_size(&cache.snapshot(commit).join(name), entry.size) {
        return Ok(());
    }
    if entry.is_masked() {
        let refusal = Refusal { status: StatusCode::FORBIDDEN, code: GATED.into(), message: String::new() };
        return Err(Failure::Refused(refusal));
    }
    let blob = cache.blob(entry);
    if !has_size(&blob, entry.size) {
        if entry.size >= MIN_LOGGED_BYTES {
            log::info!("downloading {name} of {} ({})", client.repository.id(), indicatif::HumanBytes(entry.size));
        }
        let outcome = download_blob(client, commit, name, entry, &blob);
        // If another job finished first, it removed the file that this one was writing, which NFS reports as an
        // error. So an error counts only if the blob is still missing.
        if !has_size(&blob, entry.size) {
            outcome?;
        }
    }
    Partial::remove_for(&blob);
    Ok(cache.link(commit, name, entry)?)
}

fn download_blob(client: &Client, commit: &str, name: &str, entry: &Entry, blob: &Path) -> Result<(), Failure> {
    // Only large files come with a checksum, and without one the bytes that another job left cannot be trusted.
    if let Some(sha256) = &entry.lfs_sha256
        && let Some(mut partial) = Partial::try_lock(blob)
    {
        let is_resumed = !partial.is_empty()?;
        client.download(commit, name, entry.size, &mut partial.file)?;
        // A node that crashed may have left holes in the file.
        if is_resumed && partial.sha256()? != *sha256 {
            log::warn!("the unfinished download of {name} was damaged; starting it again");
            partial.clear()?;
            client.download(commit, name, entry.size, &mut partial.file)?;
        }
        return Ok(partial.finish(entry.size)?);
    }
    // Anything already at this path is damaged. It may be a dangling link, since Python's blobs can be links into a
    // store that all models share.
    let is_damaged = blob.symlink_metadata().is_ok();
    let mut staged = Staged::new(blob)?;
    client.download(commit, name, entry.size, staged.file())?;
    if is_damaged {
        staged.replace()?;
    } else {
        staged.publish()?;
    }
    Ok(())
}
