//! What the environment says of the hub, read as Python's `huggingface_hub` reads it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use regex::{Captures, Regex};

use crate::error::{Error, Result};
use crate::files;

const MIN_READ_TIMEOUT: u64 = 30;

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

    pub fn from_variables(
        get: impl Fn(&str) -> Option<String>,
        user_home: Option<PathBuf>,
        user_cache: Option<PathBuf>,
    ) -> Result<Self> {
        let first = |names: &[&str]| names.iter().find_map(|name| get(name).filter(|value| !value.is_empty()));
        let is_on = |names: &[&str]| {
            first(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };
        let expand = |path: String| expand(&path, &get, user_home.as_deref());
        let usual_home = user_cache.map(|cache| cache.join("huggingface").to_string_lossy().into());
        let home = first(&["HF_HOME"]).or(usual_home).map(expand);
        let path = |names: &[&str], usual| first(names).map(expand).or_else(|| Some(home.as_ref()?.join(usual)));
        let cache = path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"], "hub")
            .and_then(|cache| std::path::absolute(cache).ok())
            .ok_or_else(|| Error::Refused("there is no home folder for the hub's cache: set HF_HOME".into()))?;
        // Python would hold back HF_TOKEN too, but there a token can be passed as an argument.
        let token_file = path(&["HF_TOKEN_PATH"], "token").filter(|_| !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]));
        let clean = |token: String| Some(token.trim().to_owned()).filter(|token| !token.is_empty());
        let token = first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean);
        let seconds = first(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|value| value.parse::<u32>().ok());
        let endpoint = first(&["HF_ENDPOINT"]);
        Ok(Self {
            endpoint: endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            cache,
            token: token.or_else(|| clean(std::fs::read_to_string(token_file?).ok()?)),
            offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            read_timeout: Duration::from_secs(seconds.map_or(0, u64::from).max(MIN_READ_TIMEOUT)),
        })
    }
}

/// Fills in `~`, `$NAME` and `${NAME}`, which a module file or a container's definition leaves as they are.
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
            let settings = Settings::from_variables(get, Some(home.path().into()), Some("/caches".into())).unwrap();
            (settings.cache, settings.token, settings.offline)
        };
        let own_home = ("HF_HOME", "~/hf");
        assert_eq!(read(&[]), ("/caches/huggingface/hub".into(), None, false));
        assert_eq!(read(&[own_home]), (home.path().join("hf/hub"), Some("saved".into()), false));
        let all = [own_home, ("HF_HUB_CACHE", "/c"), ("HF_TOKEN", "given"), ("HF_HUB_OFFLINE", "True")];
        assert_eq!(read(&all), ("/c".into(), Some("given".into()), true));

        let nested = [("HF_HOME", "$SCRATCH/${USER}/$UNSET"), ("SCRATCH", "/s"), ("USER", "me")];
        assert_eq!(read(&nested).0, Path::new("/s/me/$UNSET/hub"));
        assert_eq!(read(&[own_home, ("HUGGING_FACE_HUB_TOKEN", "older")]).1.unwrap(), "older");
        assert_eq!(read(&[own_home, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).1, None);
        assert!(read(&[("TRANSFORMERS_OFFLINE", "1")]).2);
        assert!(!read(&[("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")]).2);
    }
}
