//! Turns a hub id into a snapshot folder in the cache. Missing files are downloaded, and if that fails, a snapshot
//! that is already cached is used.

mod dataset;
mod partial;
mod snapshot;
#[cfg(test)]
mod tests;

use std::path::Path;

use self::snapshot::GATED;
use super::cache::{Cache, Listing, has_size};
use super::client::{Client, Failure, Refusal};
use super::files::{MODEL_WEIGHTS, affects_tokens, is_side_file, stays_inside, weight_files};
use super::repository::Repository;
use super::settings::Settings;
use super::{CONFIG, ModelFolder, Need};
use crate::error::{Error, Result};
pub use dataset::DatasetRepository;

/// Whether `text` has the form "name" or "owner/name". It may not contain "--", which the cache uses for the slash.
pub fn is_hub_id(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
    };
    !text.contains("--") && text.split('/').count() <= 2 && text.split('/').all(is_name)
}

/// `requested` is the branch, tag or commit that the user asked for. `resolved` is the commit that it gave in an
/// earlier call, if any, so that all of a model's files come from one commit.
pub fn fetch(
    settings: &Settings,
    id: &str,
    requested: &str,
    resolved: Option<&str>,
    need: Need,
) -> Result<ModelFolder> {
    if !stays_inside(requested) {
        return Err(Error::config("model.revision", format!("{requested:?} is not a branch, a tag or a commit")));
    }
    let cache = Cache::new(&settings.cache, Repository::Model(id));
    let revision = resolved.unwrap_or(requested);
    let download = Download { settings, id, requested, revision, need, cache: &cache };
    let commit = if settings.offline {
        download.cached_commit().map_err(|missing| download.unavailable("HF_HUB_OFFLINE is set", &missing))?
    } else {
        download.run().or_else(|failure| download.fall_back_to_cache(failure))?
    };
    Ok(ModelFolder::new(cache.snapshot(&commit), Some(commit)))
}

struct Download<'a> {
    settings: &'a Settings,
    id: &'a str,
    /// The branch, tag or commit that the user asked for.
    requested: &'a str,
    /// What to fetch: `requested`, or the commit that it has already been resolved to.
    revision: &'a str,
    need: Need,
    cache: &'a Cache,
}

impl Download<'_> {
    /// Downloads what the cache lacks and returns the commit. A pinned commit that is fully cached takes no request.
    fn run(&self) -> Result<String, Failure> {
        // A busy hub is worth waiting for only if there is no cached snapshot to fall back to.
        let should_retry = self.cached_commit().is_err();
        let client = Client::new(self.settings, Repository::Model(self.id), should_retry);
        let (commit, listing) = snapshot::resolve(&client, self.cache, self.revision)?;
        let fetch_file = |name: &str| self.fetch_file(&client, &commit, &listing, name);
        fetch_file(CONFIG)?;
        if self.need >= Need::Tokenizer {
            for (name, entry) in &listing.files {
                if is_side_file(name, entry.size) {
                    fetch_file(name)?;
                }
            }
        }
        if self.need >= Need::Weights {
            let Some(entry) = MODEL_WEIGHTS.entry_file(|name| listing.files.contains_key(name)) else {
                return Err(self.not_in_model("weights as safetensors or pytorch_model.bin").into());
            };
            fetch_file(&entry)?;
            for name in weight_files(&self.cache.snapshot(&commit), &entry)? {
                fetch_file(&name)?;
            }
        }
        // A node with no network finds its snapshot through the cached branch or tag. So that is moved to this commit
        // only once this snapshot is at least as complete as the one that it points to.
        if self.max_cached_need(&commit) >= self.max_cached_need(self.requested) {
            self.cache.set_commit(self.requested, &commit)?;
        }
        Ok(commit)
    }

    /// The highest level of need for which the cache has all the files of `revision`.
    fn max_cached_need(&self, revision: &str) -> Option<Need> {
        let is_cached = |&need: &Need| Download { revision, need, ..*self }.cached_commit().is_ok();
        [Need::Weights, Need::Tokenizer, Need::Config].into_iter().find(is_cached)
    }

    fn fetch_file(&self, client: &Client, commit: &str, listing: &Listing, name: &str) -> Result<(), Failure> {
        let entry = listing.files.get(name).ok_or_else(|| self.not_in_model(name))?;
        snapshot::fetch_file(client, self.cache, commit, name, entry)
    }

    /// The cached commit, if its snapshot has every file that is needed. Otherwise the error is the words that complete
    /// "the cache lacks ...". Side files such as the licence are not required, since Python does not download them.
    fn cached_commit(&self) -> Result<String, String> {
        let commit = self.cache.commit(self.revision).ok_or("it")?;
        let dir = self.cache.snapshot(&commit);
        // Without a listing, the tokenizer's files and all sizes are unknown.
        let listed = self.cache.listing(&commit).map(|listing| listing.files).unwrap_or_default();
        let mut needed = vec![CONFIG.to_owned()];
        if self.need >= Need::Tokenizer {
            // If a model has tokenizer.json, transformers may not download the two files that it replaces.
            let has_tokenizer_json = listed.contains_key("tokenizer.json");
            let is_redundant = |name: &str| has_tokenizer_json && ["vocab.json", "merges.txt"].contains(&name);
            needed.extend(listed.keys().filter(|name| affects_tokens(name) && !is_redundant(name)).cloned());
        }
        if self.need >= Need::Weights {
            needed.extend(cached_weights(&dir).ok_or("its weights")?);
        }
        for name in needed {
            let is_complete = match listed.get(&name) {
                Some(entry) => has_size(&dir.join(&name), entry.size),
                None => dir.join(&name).is_file(),
            };
            if !is_complete {
                return Err(format!("its {name}"));
            }
        }
        Ok(commit)
    }

    fn fall_back_to_cache(&self, failure: Failure) -> Result<String> {
        let endpoint = &self.settings.endpoint;
        let cause = failure.describe(endpoint);
        match (self.cached_commit(), failure) {
            (Ok(commit), _) => {
                log::warn!("{cause}; using {} from the cache, at commit {commit}", self.id);
                Ok(commit)
            }
            (Err(_), Failure::Refused(refusal)) if refusal.is_final() => Err(self.explain_refusal(&refusal)),
            (Err(_), Failure::Other(error)) => Err(error),
            (Err(missing), _) => Err(self.unavailable(&cause, &missing)),
        }
    }

    fn not_in_model(&self, what: &str) -> Error {
        Error::config("model.path", format!("{} has no {what} at revision {}", self.id, self.revision))
    }

    fn unavailable(&self, cause: &str, missing: &str) -> Error {
        let id = self.id;
        let cache = self.settings.cache.display();
        let problem = format!(
            "there is no folder {id}. As a hub id it cannot be fetched: {cause}, and the cache {cache} lacks \
             {missing}. Fetch it where there is a network, as with `hf download {id} --revision {}`",
            self.revision
        );
        Error::config("model.path", problem)
    }

    fn explain_refusal(&self, refusal: &Refusal) -> Error {
        let id = self.id;
        let endpoint = &self.settings.endpoint;
        let token_advice = self.settings.token_advice();
        let problem = match &*refusal.code {
            "RevisionNotFound" => return Error::config("model.revision", format!("{id} has no {:?}", self.revision)),
            GATED => format!("{id} is gated: accept its terms at {endpoint}/{id}, and {token_advice}"),
            _ => format!(
                "there is no folder {id}, and {endpoint} has no such model at revision {} (it answered {refusal}). \
                 If the model is private or gated, {token_advice}",
                self.revision
            ),
        };
        Error::config("model.path", problem)
    }
}

/// The names of the weight files of the snapshot `dir`, including the index. Some shards may still be missing.
fn cached_weights(dir: &Path) -> Option<Vec<String>> {
    let entry = MODEL_WEIGHTS.entry_file(|name| dir.join(name).is_file())?;
    let mut names = Vec::from_iter(weight_files(dir, &entry).ok()?);
    if !names.iter().all(|name| stays_inside(name)) {
        return None;
    }
    names.push(entry);
    Some(names)
}
