use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::files::Staged;

const ID: &str = "owner/model";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const INDEX: &str = r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#;
/// Names and contents. The config needs the first file, the tokenizer the first three, and the weights the first six.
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
enum Behaviour {
    #[default]
    Healthy,
    Down,
    /// Requires the token "key". Without it, the listing masks the weights' hashes.
    Gated,
    /// Closes the connection halfway through a file, unless the request is for a range.
    CutsFiles,
    /// Breaks two of every three connections: one before it answers, and one in the middle of its answer.
    DropsConnections,
    /// Sends the first bytes of a shard, and then refuses the rest.
    RefusesToResume,
    /// Sends other bytes than it listed.
    WrongContent,
    /// Answers 429 with these headers to the next `requests` requests.
    Busy {
        requests: usize,
        headers: &'static str,
    },
    /// Redirects each request for a file to this port, under another host name.
    Redirecting(u16),
}

#[derive(Default)]
struct State {
    behaviour: Behaviour,
    requests: usize,
    tokens_seen: usize,
    /// The bytes of shards that have been sent.
    shard_bytes: usize,
}

/// A hub on the loopback address, and an empty cache.
struct MockHub {
    settings: Settings,
    state: Arc<Mutex<State>>,
    _home: TempDir,
}

impl MockHub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let home = tempfile::tempdir().unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let variable = |name: &str| (name == "HF_ENDPOINT").then(|| endpoint.clone());
        let settings = Settings::from_variables(variable, None, Some(home.path().into())).unwrap();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                serve(stream.unwrap(), &shared);
            }
        });
        Self { settings, state, _home: home }
    }

    fn set(&self, behaviour: Behaviour) {
        self.state.lock().unwrap().behaviour = behaviour;
    }

    fn requests(&self) -> usize {
        self.state.lock().unwrap().requests
    }

    fn fetch(&self, revision: &str, need: Need) -> Result<ModelFolder> {
        fetch(&self.settings, ID, revision, None, need)
    }

    fn refusal(&self, revision: &str, need: Need) -> String {
        let error = self.fetch(revision, need).unwrap_err();
        assert_eq!(error.exit_code(), 2);
        error.to_string()
    }
}

fn sha256(text: &str) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `status` may be followed by header lines. A `body` shorter than `length` looks like a broken connection.
fn respond(stream: &mut TcpStream, status: &str, length: usize, body: &str) -> std::io::Result<()> {
    write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}")
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.to_lowercase().strip_prefix(name).map(str::to_owned));
    // A client may try several addresses of a host at once, and drop all but one of the connections.
    let Some(url) = head.first().and_then(|line| line.split(' ').nth(1)) else { return };
    let mut state = state.lock().unwrap();
    state.requests += 1;
    state.tokens_seen += usize::from(header("authorization: ").is_some());
    let behaviour = state.behaviour;
    let lacks_access = behaviour == Behaviour::Gated && header("authorization: ").as_deref() != Some("bearer key");
    let mut respond_empty = |status: String| respond(&mut stream, &status, 0, "").unwrap();
    match behaviour {
        Behaviour::Busy { requests: left @ 1.., headers } => {
            state.behaviour = Behaviour::Busy { requests: left - 1, headers };
            return respond_empty(format!("429 Busy\r\nX-Error-Message: Slow down\r\n{headers}"));
        }
        Behaviour::Redirecting(port) if url.contains("/resolve/") => {
            return respond_empty(format!("302 Found\r\nLocation: http://localhost:{port}{url}"));
        }
        Behaviour::DropsConnections if state.requests % 3 == 1 => return,
        Behaviour::RefusesToResume if header("range: ").is_some() => return respond_empty("400 No".into()),
        _ => {}
    }
    let list = |range: std::ops::Range<usize>| {
        let item = |at: usize| {
            let (name, text) = FILES[at];
            let hash = if lacks_access { "*".repeat(64) } else { sha256(text) };
            let lfs = name.ends_with(".safetensors").then(|| json!({"oid": hash}));
            json!({"type": "file", "path": name, "size": text.len(), "oid": format!("a{at}"), "lfs": lfs})
        };
        json!(range.map(item).collect::<Vec<_>>()).to_string()
    };
    let file = FILES.iter().find(|(name, _)| url == format!("/{ID}/resolve/{COMMIT}/{name}"));
    let (status, body) = match (url.strip_prefix("/api/models/owner/model/"), file) {
        _ if state.behaviour == Behaviour::Down => return,
        (Some("revision/main" | "revision/refs%2Fpr%2F1"), _) => ("200 OK", json!({"sha": COMMIT}).to_string()),
        (Some(tree), _) if tree.ends_with("?cursor=2") => ("200 OK", list(2..FILES.len())),
        (Some(tree), _) if tree.starts_with("tree/") => ("200 OK\r\nLink: </tree?cursor=2>; rel=\"next\"", list(0..2)),
        (Some(_), _) => ("404 No\r\nX-Error-Code: RevisionNotFound", String::new()),
        (_, None) => ("401 No", String::new()),
        _ if lacks_access => ("401 No\r\nX-Error-Code: GatedRepo", String::new()),
        _ if state.behaviour == Behaviour::WrongContent => {
            ("200 OK", "<html>Please log in to this network</html>".into())
        }
        (_, Some((_, text))) => match header("range: bytes=") {
            Some(range) => ("206 Partial", text[range.trim_end_matches('-').parse().unwrap()..].into()),
            None => ("200 OK", text.to_string()),
        },
    };
    let is_shard = url.ends_with(".safetensors");
    let is_cut = match behaviour {
        Behaviour::CutsFiles => file.is_some() && status == "200 OK",
        Behaviour::DropsConnections => state.requests % 3 == 2,
        Behaviour::RefusesToResume => is_shard,
        _ => false,
    };
    let sent = &body[..if is_cut { body.len() / 2 } else { body.len() }];
    if is_shard {
        state.shard_bytes += sent.len();
    }
    respond(&mut stream, status, body.len(), sent).ok();
}

fn assert_has_first_files(folder: &ModelFolder, count: usize) {
    let read =
        |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read_to_string(entry.path()).unwrap());
    let found: BTreeMap<_, _> = fs::read_dir(&folder.dir).unwrap().flatten().map(read).collect();
    assert_eq!(found, FILES[..count].iter().map(|&(name, text)| (name.into(), text.into())).collect());
}

#[test]
fn each_need_downloads_only_its_files_in_pythons_layout() {
    let hub = MockHub::start();
    for (need, count) in [(Need::Config, 1), (Need::Tokenizer, 3), (Need::Weights, 6)] {
        assert_has_first_files(&hub.fetch("main", need).unwrap(), count);
    }
    let folder = hub.fetch("refs/pr/1", Need::Config).unwrap();
    let repo = hub.settings.cache.join("models--owner--model");
    assert_eq!(folder.dir, repo.join("snapshots").join(COMMIT));
    assert_eq!(folder.revision.as_deref(), Some(COMMIT));
    assert_eq!(fs::read_link(folder.dir.join("config.json")).unwrap(), Path::new("../../blobs/a0"));
    assert_eq!(fs::read_to_string(repo.join("refs/main")).unwrap(), COMMIT);
}

#[test]
fn a_cached_index_reaches_no_file_outside_its_snapshot() {
    let snapshot = TempDir::new().unwrap();
    for (shard, is_accepted) in [("one.safetensors", true), ("../one.safetensors", false), ("/one.safetensors", false)]
    {
        let index = json!({"weight_map": {"a": shard}}).to_string();
        fs::write(snapshot.path().join("model.safetensors.index.json"), index).unwrap();
        assert_eq!(cached_weights(snapshot.path()).is_some(), is_accepted, "{shard}");
    }
}

#[test]
fn a_branch_points_to_a_complete_snapshot_until_a_newer_one_is_complete() {
    let hub = MockHub::start();
    let older = "f".repeat(40);
    let cache = Cache::new(&hub.settings.cache, Repository::Model(ID));
    for name in [CONFIG, "model.safetensors"] {
        Staged::write(&cache.snapshot(&older).join(name), b"{}").unwrap();
    }
    cache.set_commit("main", &older).unwrap();
    assert_eq!(hub.fetch("main", Need::Config).unwrap().revision.unwrap(), COMMIT);
    for (need, expected) in [(Need::Tokenizer, &*older), (Need::Weights, COMMIT)] {
        fetch(&hub.settings, ID, "main", Some(COMMIT), need).unwrap();
        assert_eq!(cache.commit("main").unwrap(), expected);
    }
}

#[test]
fn a_cached_commit_takes_no_request_and_a_damaged_file_is_fetched_again() {
    let hub = MockHub::start();
    let folder = hub.fetch("main", Need::Weights).unwrap();
    let before = hub.requests();
    hub.fetch(COMMIT, Need::Weights).unwrap();
    assert_eq!(hub.requests(), before);
    fs::write(folder.dir.join("one.safetensors"), "cut").unwrap();
    assert_has_first_files(&hub.fetch(COMMIT, Need::Weights).unwrap(), 6);
    let blob = folder.dir.join("two.safetensors").canonicalize().unwrap();
    fs::remove_file(&blob).unwrap();
    std::os::unix::fs::symlink("../../blobs/gone", blob).unwrap();
    assert_has_first_files(&hub.fetch(COMMIT, Need::Weights).unwrap(), 6);
}

#[test]
fn files_that_python_downloaded_are_used_offline() {
    let entry = json!({"size": 2, "blob_id": "a0"});
    let files = json!({"config.json": entry, "tokenizer.json": entry, "vocab.json": entry, "LICENSE": entry});
    let (dir, _) = crate::hub::testing::folder_with(&[
        ("models--owner--model/refs/main", COMMIT),
        (
            &format!("models--owner--model/trees/{COMMIT}.json"),
            &json!({"format_version": 1, "files": files}).to_string(),
        ),
        (&format!("models--owner--model/snapshots/{COMMIT}/config.json"), "{}"),
    ]);
    let mut hub = MockHub::start();
    hub.settings.cache = dir.path().into();
    hub.settings.offline = true;
    assert!(hub.refusal("main", Need::Tokenizer).contains("lacks its tokenizer.json"));
    fs::write(hub.fetch("main", Need::Config).unwrap().dir.join("tokenizer.json"), "{}").unwrap();
    assert_eq!(hub.fetch("main", Need::Tokenizer).unwrap().revision.unwrap(), COMMIT);
}

#[test]
fn without_the_hub_the_cache_is_used_or_the_error_names_what_it_lacks() {
    let mut hub = MockHub::start();
    hub.fetch("main", Need::Tokenizer).unwrap();
    hub.set(Behaviour::Down);
    assert_has_first_files(&hub.fetch("main", Need::Tokenizer).unwrap(), 3);
    assert!(hub.refusal("main", Need::Weights).contains("lacks its weights"));

    hub.settings.offline = true;
    let before = hub.requests();
    assert_has_first_files(&hub.fetch("main", Need::Tokenizer).unwrap(), 3);
    assert!(hub.refusal("other", Need::Config).contains("HF_HUB_OFFLINE"));
    assert_eq!(hub.requests(), before);
}

#[test]
fn a_broken_download_resumes_and_a_wrong_one_is_never_kept() {
    let hub = MockHub::start();
    hub.set(Behaviour::WrongContent);
    assert!(hub.refusal("main", Need::Config).contains("did not send"));
    assert_eq!(fs::read_dir(hub.settings.cache.join("models--owner--model/blobs")).unwrap().count(), 0);
    hub.set(Behaviour::CutsFiles);
    assert_has_first_files(&hub.fetch("main", Need::Config).unwrap(), 1);
}

#[test]
fn api_requests_are_retried_unless_the_model_is_cached() {
    let hub = MockHub::start();
    hub.set(Behaviour::DropsConnections);
    assert_has_first_files(&hub.fetch("main", Need::Config).unwrap(), 1);
    // The commit, the two pages of the listing and the file each take three attempts.
    assert_eq!(hub.requests(), 3 * 4);
    assert_has_first_files(&hub.fetch("main", Need::Config).unwrap(), 1);
    assert_eq!(hub.requests(), 3 * 4 + 1);
}

/// Runs a job that ends in the middle of the first shard, and returns the file that it leaves.
fn leave_a_partial_shard(hub: &MockHub) -> PathBuf {
    hub.set(Behaviour::RefusesToResume);
    hub.refusal("main", Need::Weights);
    hub.set(Behaviour::Healthy);
    hub.state.lock().unwrap().shard_bytes = 0;
    let name = format!("models--owner--model/blobs/{}.meshtune.incomplete", sha256("the first shard"));
    let partial = hub.settings.cache.join(name);
    assert_eq!(fs::read_to_string(&partial).unwrap(), "the fir");
    partial
}

#[test]
fn the_next_job_resumes_a_download_if_its_bytes_are_correct() {
    let first = "the first shard".len();
    let second = "the second shard".len();
    for (left_over, sent_of_first) in [
        ("the fir", first - 7),
        ("the first shard", 0),
        ("the\0\0\0\0", first - 7 + first),
        ("the first shard and more", first),
    ] {
        let hub = MockHub::start();
        let partial = leave_a_partial_shard(&hub);
        fs::write(&partial, left_over).unwrap();
        assert_has_first_files(&hub.fetch("main", Need::Weights).unwrap(), 6);
        assert_eq!(hub.state.lock().unwrap().shard_bytes, sent_of_first + second, "{left_over:?}");
        assert!(!partial.exists());
    }
}

#[test]
fn a_download_that_another_job_has_locked_is_neither_waited_for_nor_written_to() {
    let hub = MockHub::start();
    let held = fs::File::open(leave_a_partial_shard(&hub)).unwrap();
    held.lock().unwrap();
    assert_has_first_files(&hub.fetch("main", Need::Weights).unwrap(), 6);
    assert_eq!(std::io::read_to_string(held).unwrap(), "the fir");
}

#[test]
fn jobs_that_start_together_all_get_complete_files() {
    let hub = MockHub::start();
    let folders = std::thread::scope(|scope| {
        let jobs: Vec<_> = (0..4).map(|_| scope.spawn(|| hub.fetch("main", Need::Weights).unwrap())).collect();
        jobs.into_iter().map(|job| job.join().unwrap()).collect::<Vec<_>>()
    });
    for folder in &folders {
        assert_has_first_files(folder, 6);
    }
}

#[test]
fn refusals_are_explained() {
    let hub = MockHub::start();
    assert!(hub.refusal("v9", Need::Config).starts_with("model.revision"));
    assert!(hub.refusal("../x", Need::Config).starts_with("model.revision"));
    let absent = fetch(&hub.settings, "models/lama", "main", None, Need::Config).unwrap_err().to_string();
    assert!(absent.contains("no folder models/lama") && absent.contains("no such model"));
    hub.set(Behaviour::Gated);
    assert!(hub.refusal("main", Need::Config).contains("is gated"));
}

#[test]
fn a_gated_model_is_downloaded_once_there_is_a_token() {
    let mut hub = MockHub::start();
    hub.set(Behaviour::Gated);
    hub.refusal("main", Need::Config);
    hub.settings.token = Some("key".into());
    assert_has_first_files(&hub.fetch("main", Need::Weights).unwrap(), 6);
}

#[test]
fn a_busy_hub_is_waited_for_only_when_the_model_is_not_cached() {
    let hub = MockHub::start();
    hub.set(Behaviour::Busy { requests: usize::MAX, headers: "Retry-After: 0" });
    assert!(hub.refusal("main", Need::Config).contains("answered 429 Too Many Requests: Slow down"));
    assert_eq!(hub.requests(), 4);

    hub.set(Behaviour::Busy { requests: 1, headers: "Retry-After: 0\r\nRateLimit: \"api\";r=0;t=1" });
    let start = std::time::Instant::now();
    assert_has_first_files(&hub.fetch("main", Need::Config).unwrap(), 1);
    assert!(start.elapsed().as_secs() >= 2);

    hub.set(Behaviour::Busy { requests: usize::MAX, headers: "Retry-After: 0" });
    let before = hub.requests();
    assert_has_first_files(&hub.fetch("main", Need::Config).unwrap(), 1);
    assert_eq!(hub.requests(), before + 1);
}

#[test]
fn a_storage_host_gets_the_range_and_never_the_token() {
    let mut hub = MockHub::start();
    let storage = MockHub::start();
    hub.settings.token = Some("key".into());
    let (_, storage_port) = storage.settings.endpoint.rsplit_once(':').unwrap();
    hub.set(Behaviour::Redirecting(storage_port.parse().unwrap()));
    storage.set(Behaviour::CutsFiles);
    assert_has_first_files(&hub.fetch("main", Need::Config).unwrap(), 1);
    let seen = storage.state.lock().unwrap();
    assert_eq!(seen.requests, 2);
    assert_eq!(seen.tokens_seen, 0);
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
    assert!(["./a", "../a", "~/a", "a/b/c", "a/", "a b", "a--b"].iter().all(|path| !is_hub_id(path)));
}
