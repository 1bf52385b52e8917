//! The hub's environment variables, read as Python's `huggingface_hub` reads them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use regex::{Captures, Regex};

use crate::error::{Error, Result};
use crate::files;

const MIN_READ_TIMEOUT_SECONDS: u64 = 30;

pub struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub read_timeout: Duration,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok(), std::env::home_dir(), files::user_cache())
    }

    /// What to do when the hub denies access.
    pub fn token_advice(&self) -> &'static str {
        match self.token {
            Some(_) => "check that your token is valid and may read it",
            None => "set HF_TOKEN or run `hf auth login`",
        }
    }

    pub fn from_variables(
        get: impl Fn(&str) -> Option<String>,
        user_home: Option<PathBuf>,
        user_cache: Option<PathBuf>,
    ) -> Result<Self> {
        // Some variables have an older name too. The first that is set and not empty wins.
        let first_set = |names: &[&str]| names.iter().find_map(|name| get(name).filter(|value| !value.is_empty()));
        let is_on = |names: &[&str]| {
            first_set(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
        };
        let expand = |path: String| expand(&path, &get, user_home.as_deref());

        let default_home = user_cache.map(|cache| cache.join("huggingface").to_string_lossy().into());
        let home = first_set(&["HF_HOME"]).or(default_home).map(expand);
        let path_or_default = |names: &[&str], name_in_home: &str| match first_set(names) {
            Some(path) => Some(expand(path)),
            None => home.as_ref().map(|home| home.join(name_in_home)),
        };
        let cache = path_or_default(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"], "hub")
            .and_then(|cache| std::path::absolute(cache).ok())
            .ok_or_else(|| Error::Refused("there is no home folder for the hub's cache: set HF_HOME".into()))?;

        let mut token = first_set(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(trim_token);
        // In Python this flag disables HF_TOKEN too, but there a token can still be passed as an argument.
        if token.is_none()
            && !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])
            && let Some(token_file) = path_or_default(&["HF_TOKEN_PATH"], "token")
        {
            token = std::fs::read_to_string(token_file).ok().and_then(trim_token);
        }

        let timeout = first_set(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|value| value.parse::<u32>().ok());
        let endpoint = first_set(&["HF_ENDPOINT"]);
        Ok(Self {
            endpoint: endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            cache,
            token,
            offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            read_timeout: Duration::from_secs(timeout.map_or(0, u64::from).max(MIN_READ_TIMEOUT_SECONDS)),
        })
    }
}

/// A blank token counts as no token.
fn trim_token(token: String) -> Option<String> {
    let token = token.trim();
    (!token.is_empty()).then(|| token.to_owned())
}

/// Expands `~`, `$NAME` and `${NAME}`, which a module file or a container's definition may leave unexpanded.
fn expand(path: &str, get: impl Fn(&str) -> Option<String>, user_home: Option<&Path>) -> PathBuf {
    let variable = Regex::new(r"\$(?:(\w+)|\{(\w+)\})").expect("a valid pattern");
    let path = variable.replace_all(path, |found: &Captures| {
        let (whole, [name]) = found.extract();
        get(name).unwrap_or_else(|| whole.into())
    });
    match (Path::new(&*path).strip_prefix("~"), user_home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => PathBuf::from(&*path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_is_read_as_python_reads_it() {
        let (home, _) = crate::hub::testing::folder_with(&[("hf/token", "saved\n")]);
        let read = |variables: &[(&str, &str)]| {
            let get = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
            Settings::from_variables(get, Some(home.path().into()), Some("/caches".into())).unwrap()
        };
        let defaults = read(&[]);
        assert_eq!(defaults.cache, Path::new("/caches/huggingface/hub"));
        assert_eq!(defaults.token, None);
        assert!(!defaults.offline);

        let own_home = ("HF_HOME", "~/hf");
        let with_home = read(&[own_home]);
        assert_eq!(with_home.cache, home.path().join("hf/hub"));
        assert_eq!(with_home.token.unwrap(), "saved");
        assert!(!with_home.offline);

        let all_set = read(&[own_home, ("HF_HUB_CACHE", "/c"), ("HF_TOKEN", "given"), ("HF_HUB_OFFLINE", "True")]);
        assert_eq!(all_set.cache, Path::new("/c"));
        assert_eq!(all_set.token.unwrap(), "given");
        assert!(all_set.offline);

        let nested = [("HF_HOME", "$SCRATCH/${USER}/$UNSET"), ("SCRATCH", "/s"), ("USER", "me")];
        assert_eq!(read(&nested).cache, Path::new("/s/me/$UNSET/hub"));
        assert_eq!(read(&[own_home, ("HUGGING_FACE_HUB_TOKEN", "older")]).token.unwrap(), "older");
        assert_eq!(read(&[own_home, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).token, None);
        assert!(read(&[("TRANSFORMERS_OFFLINE", "1")]).offline);
        assert!(!read(&[("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")]).offline);
    }
}
