use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tempfile::TempDir;

use super::*;

const ID: &str = "owner/model";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const INDEX: &str = r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#;
const FILES: [(&str, &str); 9] = [
    ("config.json", r#"{"model_type": "llama"}"#),
    ("tokenizer.json", "a tokenizer"),
    ("LICENSE", "a licence"),
    ("model.safetensors.index.json", INDEX),
    ("one.safetensors", "the first shard"),
    ("two.safetensors", "the second shard"),
    ("consolidated.safetensors", "all again"),
    ("pytorch_model.bin", "all once more"),
    ("onnx/model.onnx", "and for another runtime"),
];

#[derive(Clone, Copy, Default, PartialEq)]
enum Mood {
    #[default]
    Well,
    Down,
    /// Wants the token "key".
    Gated,
    /// Hangs up after each half of a file.
    Flaky,
    /// Sends other bytes than it listed.
    Wrong,
}

#[derive(Default)]
struct State {
    mood: Mood,
    requests: usize,
}

/// A hub on the loopback address, and an empty cache.
struct Hub {
    settings: Settings,
    state: Arc<Mutex<State>>,
    _home: TempDir,
}

impl Hub {
    fn start() -> Self {
        let (listener, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let variable = |name: &str| (name == "HF_ENDPOINT").then(|| endpoint.clone());
        let settings = Settings::from_variables(variable, Some(home.path().into())).unwrap();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        std::thread::spawn(move || listener.incoming().for_each(|stream| serve(stream.unwrap(), &shared)));
        Self { settings, state, _home: home }
    }

    fn set(&self, mood: Mood) {
        self.state.lock().unwrap().mood = mood;
    }

    fn requests(&self) -> usize {
        self.state.lock().unwrap().requests
    }

    fn fetch(&self, revision: &str, need: Need) -> Result<ModelFolder> {
        fetch(&self.settings, ID, revision, need)
    }

    fn refusal(&self, revision: &str, need: Need) -> String {
        let error = self.fetch(revision, need).unwrap_err();
        assert_eq!(error.exit_code(), 2);
        error.to_string()
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.to_lowercase().strip_prefix(name).map(str::to_owned));
    let url = head[0].split(' ').nth(1).unwrap();
    let mut state = state.lock().unwrap();
    state.requests += 1;
    let list = |range: std::ops::Range<usize>| {
        let item = |at: usize| {
            let (name, text) = FILES[at];
            json!({"type": "file", "path": name, "size": text.len(), "oid": format!("a{at}")})
        };
        json!(range.map(item).collect::<Vec<_>>()).to_string()
    };
    let file = FILES.iter().find(|(name, _)| url == format!("/{ID}/resolve/{COMMIT}/{name}"));
    let (status, body) = match (url.strip_prefix("/api/models/owner/model/"), file) {
        _ if state.mood == Mood::Down => return,
        (Some("revision/main" | "revision/refs%2Fpr%2F1"), _) => ("200 OK", json!({"sha": COMMIT}).to_string()),
        (Some(tree), _) if tree.ends_with("?cursor=2") => ("200 OK", list(2..FILES.len())),
        (Some(tree), _) if tree.starts_with("tree/") => ("200 OK\r\nLink: </tree?cursor=2>; rel=\"next\"", list(0..2)),
        (Some(_), _) => ("404 No\r\nX-Error-Code: RevisionNotFound", String::new()),
        (_, None) => ("401 No", String::new()),
        _ if state.mood == Mood::Gated && header("authorization: ").as_deref() != Some("bearer key") => {
            ("401 No\r\nX-Error-Code: GatedRepo", String::new())
        }
        _ if state.mood == Mood::Wrong => ("200 OK", "<html>Please log in to this network</html>".into()),
        (_, Some((_, text))) => match header("range: bytes=") {
            Some(range) => ("206 Partial", text[range.trim_end_matches('-').parse().unwrap()..].into()),
            None => ("200 OK", text.to_string()),
        },
    };
    let is_cut = state.mood == Mood::Flaky && file.is_some() && status == "200 OK";
    let sent = &body[..if is_cut { body.len() / 2 } else { body.len() }];
    write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{sent}", body.len()).ok();
}

fn assert_holds_first(folder: &ModelFolder, count: usize) {
    let read =
        |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read_to_string(entry.path()).unwrap());
    let found: BTreeMap<_, _> = fs::read_dir(&folder.dir).unwrap().flatten().map(read).collect();
    assert_eq!(found, FILES[..count].iter().map(|&(name, text)| (name.into(), text.into())).collect());
}

#[test]
fn each_need_brings_its_files_and_no_more_in_pythons_layout() {
    let hub = Hub::start();
    for (need, count) in [(Need::Config, 1), (Need::Tokenizer, 3), (Need::Weights, 6)] {
        assert_holds_first(&hub.fetch("main", need).unwrap(), count);
    }
    let (folder, repo) =
        (hub.fetch("refs/pr/1", Need::Config).unwrap(), hub.settings.cache.join("models--owner--model"));
    assert_eq!((&folder.dir, folder.revision.as_deref()), (&repo.join("snapshots").join(COMMIT), Some(COMMIT)));
    assert_eq!(fs::read_link(folder.dir.join("config.json")).unwrap(), Path::new("../../blobs/a0"));
    assert_eq!(fs::read_to_string(repo.join("refs/main")).unwrap(), COMMIT);
}

#[test]
fn a_cached_commit_takes_no_request_and_a_damaged_file_is_fetched_again() {
    let hub = Hub::start();
    let folder = hub.fetch("main", Need::Weights).unwrap();
    let before = hub.requests();
    hub.fetch(COMMIT, Need::Weights).unwrap();
    assert_eq!(hub.requests(), before);
    fs::write(folder.dir.join("one.safetensors"), "cut").unwrap();
    assert_holds_first(&hub.fetch(COMMIT, Need::Weights).unwrap(), 6);
}

#[test]
fn without_the_hub_the_cache_serves_or_says_what_it_lacks() {
    let mut hub = Hub::start();
    hub.fetch("main", Need::Tokenizer).unwrap();
    hub.set(Mood::Down);
    assert_holds_first(&hub.fetch("main", Need::Tokenizer).unwrap(), 3);
    assert!(hub.refusal("main", Need::Weights).contains("lacks its weights"));

    hub.settings.offline = true;
    let before = hub.requests();
    assert_holds_first(&hub.fetch("main", Need::Tokenizer).unwrap(), 3);
    assert!(hub.refusal("other", Need::Config).contains("HF_HUB_OFFLINE"));
    assert_eq!(hub.requests(), before);
}

#[test]
fn a_broken_download_goes_on_and_a_wrong_one_is_never_kept() {
    let hub = Hub::start();
    hub.set(Mood::Wrong);
    assert!(hub.refusal("main", Need::Config).contains("did not send"));
    assert_eq!(fs::read_dir(hub.settings.cache.join("models--owner--model/blobs")).unwrap().count(), 0);
    hub.set(Mood::Flaky);
    assert_holds_first(&hub.fetch("main", Need::Config).unwrap(), 1);
}

#[test]
fn jobs_that_start_together_all_get_whole_files() {
    let hub = Hub::start();
    let folders = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| hub.fetch("main", Need::Weights).unwrap())).map(|job| job.join().unwrap())
    });
    folders.iter().for_each(|folder| assert_holds_first(folder, 6));
}

#[test]
fn refusals_are_explained() {
    let mut hub = Hub::start();
    assert!(hub.refusal("v9", Need::Config).starts_with("model.revision"));
    assert!(hub.refusal("../x", Need::Config).starts_with("model.revision"));
    let absent = fetch(&hub.settings, "models/lama", "main", Need::Config).unwrap_err().to_string();
    assert!(absent.contains("no folder models/lama") && absent.contains("no such model"));
    hub.set(Mood::Gated);
    assert!(hub.refusal("main", Need::Config).contains("is gated"));
    hub.settings.token = Some("key".into());
    assert_holds_first(&hub.fetch("main", Need::Config).unwrap(), 1);
}

#[test]
fn a_path_is_never_taken_for_a_hub_id() {
    let (dir, _) = crate::hub::testing::folder_with(&[("config.json", "{}"), ("lora/adapter_config.json", "{}")]);
    let fetch =
        |name: &str, revision| ModelFolder::fetch(dir.path().join(name).to_str().unwrap(), revision, Need::Weights);
    assert_eq!(fetch("lora/..", None).unwrap().dir, dir.path().canonicalize().unwrap());
    for (name, revision, words) in [
        ("", Some("main"), "model.revision"),
        ("typo", None, "no folder"),
        ("config.json", None, "is a file"),
        ("lora", None, "lora.init_from"),
    ] {
        assert!(fetch(name, revision).unwrap_err().to_string().contains(words), "{name}");
    }
    assert!(["./a", "../a", "~/a", "a/b/c", "a/", "a b"].iter().all(|path| !is_hub_id(path)));
}

#[test]
fn the_environment_is_read_as_python_reads_it() {
    let (home, _) = crate::hub::testing::folder_with(&[("hf/token", "saved\n")]);
    let read = |variables: &[(&str, &str)]| {
        let get = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        let settings = Settings::from_variables(get, Some(home.path().into())).unwrap();
        (settings.cache, settings.token, settings.offline)
    };
    assert_eq!(read(&[("HF_HUB_OFFLINE", "0")]), (home.path().join(".cache/huggingface/hub"), None, false));
    assert_eq!(read(&[("HF_HOME", "~/hf")]), (home.path().join("hf/hub"), Some("saved".into()), false));
    let all = [("HF_HOME", "~/hf"), ("HF_HUB_CACHE", "/c"), ("HF_TOKEN", "given"), ("HF_HUB_OFFLINE", "True")];
    assert_eq!(read(&all), (PathBuf::from("/c"), Some("given".into()), true));
}
