//! The three requests that we make of the hub.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::PathBuf;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Deserialize;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::{Entry, Listing};
use crate::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const LEAST_READ_TIMEOUT: u64 = 30;
/// Failures in a row, with no byte gained, that end a download.
const ATTEMPTS: u32 = 3;

/// What the environment says, read as Python's `huggingface_hub` reads it.
pub struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub read_timeout: Duration,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok(), std::env::home_dir())
    }

    pub fn from_variables(get: impl Fn(&str) -> Option<String>, user_home: Option<PathBuf>) -> Result<Self> {
        let text = |name| get(name).filter(|value| !value.is_empty());
        let path = |name| {
            text(name).map(|value| match (value.strip_prefix("~/"), &user_home) {
                (Some(rest), Some(home)) => home.join(rest),
                _ => PathBuf::from(value),
            })
        };
        let is_set =
            |name| text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home.as_ref()?.join("hub")))
            .and_then(|cache| std::path::absolute(cache).ok())
            .ok_or_else(|| Error::Launch("there is no home folder for the hub's cache: set HF_HOME".into()))?;
        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));
        let token = text("HF_TOKEN").or_else(|| std::fs::read_to_string(token_file?).ok());
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse::<u32>().ok());
        Ok(Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            cache,
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: is_set("HF_HUB_OFFLINE") || is_set("TRANSFORMERS_OFFLINE"),
            read_timeout: Duration::from_secs(seconds.map_or(0, u64::from).max(LEAST_READ_TIMEOUT)),
        })
    }
}

pub enum Failure {
    /// The server's answer, with its `X-Error-Code`.
    Refused {
        status: u16,
        code: String,
    },
    /// No answer, a broken one, or a server in trouble. Another try may work.
    Network(String),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

fn network(error: impl ToString) -> Failure {
    Failure::Network(error.to_string())
}

pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    id: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, id: &'a str) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("meshtune/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // The hub redirects to itself, which needs the token, and to storage hosts, which must not see it.
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.read_timeout))
            .build();
        Self { agent: config.into(), settings, id }
    }

    /// The commit that a branch, a tag or a short hash stands for.
    pub fn resolve(&self, revision: &str) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        let url = format!("{}/api/models/{}/revision/{}", self.settings.endpoint, self.id, escape(revision, ""));
        Ok(self.get(&url, 0)?.body_mut().read_json::<Info>().map_err(network)?.sha)
    }

    pub fn list(&self, commit: &str) -> Result<Listing, Failure> {
        #[derive(Deserialize)]
        struct Item {
            r#type: String,
            path: String,
            oid: String,
            #[serde(default)]
            size: u64,
            lfs: Option<Large>,
        }
        #[derive(Deserialize)]
        struct Large {
            oid: String,
        }
        let mut files = BTreeMap::new();
        let mut page = Some(format!("{}/api/models/{}/tree/{commit}?recursive=true", self.settings.endpoint, self.id));
        while let Some(url) = page {
            let mut response = self.get(&url, 0)?;
            page = self.next_page(&response, &url);
            let items: Vec<Item> = response.body_mut().read_json().map_err(network)?;
            files.extend(items.into_iter().filter(|item| item.r#type == "file").map(|item| {
                (item.path, Entry { size: item.size, blob_id: item.oid, lfs_sha256: item.lfs.map(|large| large.oid) })
            }));
        }
        Ok(Listing::new(files))
    }

    /// Takes only the cursor from the link, since a mirror passes on links that name the hub itself.
    fn next_page(&self, response: &Response<Body>, url: &str) -> Option<String> {
        let links = response.headers().get("link")?.to_str().ok()?;
        let link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
        let query = link.split_once('?')?.1.split_once('>')?.0;
        Some(format!("{}?{query}", url.split_once('?')?.0))
    }

    /// Fills the empty file `to` with exactly `size` bytes, going on from where a connection broke.
    pub fn download(&self, commit: &str, name: &str, size: u64, to: &mut File) -> Result<(), Failure> {
        let url = format!("{}/{}/resolve/{commit}/{}", self.settings.endpoint, self.id, escape(name, "/"));
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}").expect("a valid style");
        let bar = ProgressBar::new(size).with_style(style).with_message(name.to_owned());
        let bar = bar.with_finish(ProgressFinish::AndClear);
        let (mut failures, mut furthest) = (0, 0);
        loop {
            match self.download_rest(&url, size, to, &bar) {
                Err(Failure::Network(cause)) => {
                    failures = if bar.position() > furthest { 1 } else { failures + 1 };
                    furthest = furthest.max(bar.position());
                    if failures == ATTEMPTS {
                        return Err(network(format!("{name}: {cause}")));
                    }
                    std::thread::sleep(Duration::from_millis(500) * failures);
                }
                outcome => return outcome,
            }
        }
    }

    fn download_rest(&self, url: &str, size: u64, to: &mut File, bar: &ProgressBar) -> Result<(), Failure> {
        let disk =
            |error: io::Error| Error::Failed(format!("cannot write in {}: {error}", self.settings.cache.display()));
        let from = if bar.position() < size { bar.position() } else { 0 };
        let response = self.get(url, from)?;
        if response.status() != 206 {
            to.set_len(0).and_then(|()| to.rewind()).map_err(disk)?;
            bar.set_position(0);
        }
        // One byte too many is enough to tell that this is not the file.
        let mut body = response.into_body().into_reader().take(size - bar.position() + 1);
        let mut buffer = vec![0; 1 << 18];
        loop {
            let count = body.read(&mut buffer).map_err(network)?;
            if count == 0 {
                break;
            }
            io::Write::write_all(to, &buffer[..count]).map_err(disk)?;
            bar.inc(count as u64);
        }
        if bar.position() == size { Ok(()) } else { Err(network(format!("the server did not send its {size} bytes"))) }
    }

    fn get(&self, url: &str, from_byte: u64) -> Result<Response<Body>, Failure> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.settings.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from_byte > 0 {
            request = request.header("Range", format!("bytes={from_byte}-"));
        }
        let response = request.call().map_err(network)?;
        match response.status().as_u16() {
            200..300 => Ok(response),
            429 | 500.. => Err(network(format!("the server answered {}", response.status()))),
            status => {
                let code = response.headers().get("x-error-code").and_then(|code| code.to_str().ok());
                Err(Failure::Refused { status, code: code.unwrap_or_default().into() })
            }
        }
    }
}

/// Percent-encodes all but a URL's unreserved characters and those in `keep`.
fn escape(text: &str, keep: &str) -> String {
    let is_plain =
        |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) || keep.as_bytes().contains(&byte);
    text.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}
