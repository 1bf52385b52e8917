use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use tempfile::TempDir;

use super::*;
use crate::config::Remote;

const RCLONE: [&str; 4] = ["rclone", "copyto", "{from}", "{to}"];
const CHECKPOINT: [&str; 4] =
    ["manifest.json", "model/config.json", "rank-00000.safetensors", "rank-00001.safetensors"];

const LONG_LIMITS: UploadLimits = UploadLimits { timeout: Duration::from_secs(600), deadline: None };

fn fetch(settings: &Remote, from: &str, into: &Path) -> crate::error::Result<PathBuf> {
    super::fetch(settings, from, into, LONG_LIMITS.timeout)
}

fn words(words: &[&str]) -> Option<Vec<String>> {
    Some(words.iter().map(|word| word.to_string()).collect())
}

/// A command that runs `script` with `{from}` as $1, `{to}` as $2 and `dir` as $3.
fn script(script: &str, dir: &Path) -> Option<Vec<String>> {
    words(&["sh", "-ec", script, "sh", "{from}", "{to}", dir.to_str().unwrap()])
}

/// Writes files that hold their own names.
fn write_files(dir: &Path, names: &[&str]) {
    for name in names {
        fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
        fs::write(dir.join(name), name).unwrap();
    }
}

fn assert_has_files(dir: &Path, names: &[&str]) {
    let mut files = files_below(dir).unwrap();
    files.sort();
    assert_eq!(files, names.iter().map(|name| dir.join(name)).collect::<Vec<_>>());
    for name in names {
        assert_eq!(fs::read_to_string(dir.join(name)).unwrap(), *name);
    }
}

/// Runs `body` as a rank would run: in a process with a launcher's variables and something on its standard input.
/// There, both `hdfs:///` and rclone's `store://` lead to the folder that `body` is given.
fn as_a_rank(body: impl FnOnce(&Path)) {
    if env::var_os("MESHTUNE_TEST_RANK").is_some()
        && let Some(root) = env::var_os("HDFS_ROOT")
    {
        return body(Path::new(&root));
    }
    let store = TempDir::new().unwrap();
    let home = TempDir::new().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .current_dir(&home)
        .stdin(fs::File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).unwrap())
        .env("PATH", format!("{}/tests/fixtures/bin:{}", env!("CARGO_MANIFEST_DIR"), env::var("PATH").unwrap()))
        .envs([("HDFS_ROOT", store.path()), ("RCLONE_CONFIG_STORE_REMOTE", store.path())])
        .envs([("RCLONE_CONFIG_STORE_TYPE", "alias"), ("RCLONE_CONFIG", "/dev/null"), ("MESHTUNE_TEST_RANK", "1")])
        .envs([("PMI_RANK", "0"), ("PMIX_NAMESPACE", "job"), ("OMPI_COMM_WORLD_SIZE", "2")])
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
}

#[test]
fn only_a_leading_scheme_is_remote() {
    for path in ["hdfs:///a", "s3://bucket/a.jsonl", "my_store://a", "git+ssh://host/a"] {
        assert!(is_remote(path), "{path}");
    }
    for path in ["Qwen/Qwen2.5-0.5B", "/data/a://b", "./s3://a", "://a", "a:b", ""] {
        assert!(!is_remote(path), "{path}");
    }
}

#[test]
fn files_and_folders_are_fetched_once_under_their_own_names() {
    as_a_rank(|store| {
        write_files(&store.join("models/base"), &["config.json", "sub/weights"]);
        let odd = "a {to} $(b) 'c'.jsonl";
        write_files(store, &[&format!("one/{odd}"), &format!("two/{odd}")]);
        for (root, command) in [("store://", words(&RCLONE)), ("hdfs:///", None)] {
            let settings = Remote { fetch: command, ..Remote::default() };
            let get = |path: &str| fetch(&settings, &format!("{root}{path}"), Path::new("-run:1/fetched"));
            let model = get("models/base/").unwrap();
            assert!(model.ends_with("base"));
            assert_has_files(&model, &["config.json", "sub/weights"]);
            for path in [format!("one/{odd}"), format!("two/{odd}")] {
                let local = get(&path).unwrap();
                assert!(local.ends_with(odd));
                assert_eq!(fs::read_to_string(local).unwrap(), path);
            }
            fs::rename(store.join("models"), store.join("away")).unwrap();
            assert_eq!(get("models/base").unwrap(), model);
            fs::rename(store.join("away"), store.join("models")).unwrap();

            let error = get("absent.jsonl").unwrap_err();
            assert!(error.to_string().starts_with(&format!("{root}absent.jsonl: ")), "{error}");
            assert!(["not found", "No such file"].iter().any(|words| error.to_string().contains(words)), "{error}");
            assert_eq!(error.exit_code(), 2);
        }
    });
}

#[test]
fn a_partial_fetch_is_never_used() {
    let folder = TempDir::new().unwrap();
    let into = folder.path().join("fetched");
    let get = |text| fetch(&Remote { fetch: script(text, &into), ..Remote::default() }, "x://a/b.csv", &into);
    // The script copies its folder, to imitate the partial download that a killed job would leave.
    let failure = get(r#"echo half > "$2"; cp -R "${2%/*}" "${2%/*}-killed"; echo no quota >&2; exit 3"#);
    assert!(failure.unwrap_err().to_string().ends_with("(exit status: 3)\nno quota"));
    assert!(get("true").unwrap_err().to_string().contains("brought no file"));
    let local = get(r#"echo whole > "$2""#).unwrap();
    assert_eq!(fs::read_to_string(&local).unwrap(), "whole\n");
    assert_eq!(files_below(&into).unwrap(), [local]);
}

#[test]
fn a_fetch_needs_a_name_and_a_command() {
    let folder = TempDir::new().unwrap();
    let settings = Remote { fetch: script(r#"echo > "$2""#, folder.path()), ..Remote::default() };
    assert!(fetch(&settings, "https://host.invalid/a.csv?key=1/2", folder.path()).unwrap().ends_with("a.csv"));
    for (from, words) in [("x:///", "must end in"), ("x://a/..", "must end in"), ("x://a/*.csv", "pattern")] {
        assert!(fetch(&settings, from, folder.path()).unwrap_err().to_string().contains(words), "{from}");
    }
    let error = fetch(&Remote::default(), "s3://a/b", folder.path()).unwrap_err();
    assert!(error.to_string().starts_with("remote.fetch: is needed for s3://a/b"));
}

#[test]
fn a_command_gets_neither_the_launchers_variables_nor_its_input() {
    as_a_rank(|store| {
        let settings = Remote { fetch: script(r#"{ env; cat; } > "$2""#, store), ..Remote::default() };
        let seen = fs::read_to_string(fetch(&settings, "x://seen", store).unwrap()).unwrap();
        assert!(seen.contains("HDFS_ROOT="));
        for absent in ["PMI_RANK", "PMIX_NAMESPACE", "OMPI_COMM_WORLD_SIZE", "[dependencies]"] {
            assert!(!seen.contains(absent), "{absent}");
        }
    });
}

#[test]
fn an_upload_that_cannot_work_is_refused_at_the_start() {
    let run = TempDir::new().unwrap();
    let cases = [
        (None, "s3://runs", "remote.upload: is needed"),
        (words(&[]), "hdfs:///runs", "remote.upload: is empty"),
        (words(&["cp", "{from}"]), "x://runs", "no argument with {to}"),
        (words(&["cp {from} {to}"]), "x://runs", "no argument with {from}"),
        (words(&["no-such-program", "{from}", "{to}"]), "x://runs", "\"no-such-program\""),
        (words(&RCLONE), "", "remote.dir: is empty"),
    ];
    for (upload, dir, message) in cases {
        let error = Uploader::start(&Remote { fetch: None, upload, dir: Some(dir.into()) }, run.path(), LONG_LIMITS)
            .err()
            .unwrap();
        assert!(error.to_string().contains(message) && error.exit_code() == 2, "{error}");
    }
}

#[test]
fn a_killed_jobs_links_are_cleared_even_without_uploads() {
    let run = TempDir::new().unwrap();
    write_files(&run.path().join(upload::STAGING), &["1/final/config.json"]);
    assert!(Uploader::start(&Remote::default(), run.path(), LONG_LIMITS).unwrap().is_none());
    assert!(!run.path().join(upload::STAGING).exists());
}

#[test]
fn sending_twice_gives_one_copy() {
    as_a_rank(|store| {
        let run = Path::new("-run {to}:1");
        let checkpoint = Path::new("checkpoints/step-000010");
        write_files(&run.join(checkpoint), &CHECKPOINT);
        write_files(&run.join("final"), &["config.json"]);
        let hadoop = words(&["hdfs", "dfs", "-put", "-f", "{from}", "{to}"]);
        let cases = [("store://a", "a", words(&RCLONE)), ("hdfs:///b/c/", "b/c", None), ("hdfs:///d", "d", hadoop)];
        for (dir, folder, upload) in cases {
            let settings = Remote { fetch: None, upload, dir: Some(dir.into()) };
            for _ in 0..2 {
                write_files(&run.join(checkpoint), &CHECKPOINT);
                let uploader = Uploader::start(&settings, run, LONG_LIMITS).unwrap().unwrap();
                uploader.send(checkpoint);
                uploader.send(Path::new("final"));
                uploader.finish();
                assert_has_files(&store.join(folder).join(checkpoint), &CHECKPOINT);
                assert_has_files(&store.join(folder).join("final"), &["config.json"]);
                fs::write(store.join(folder).join(checkpoint).join(CHECKPOINT[2]), "torn").unwrap();
            }
        }
    });
}

#[test]
fn a_slow_upload_survives_rotation_and_skips_to_the_newest_checkpoint() {
    let run = TempDir::new().unwrap();
    let store = TempDir::new().unwrap();
    let gated = r#"echo "${2#"$3"/}" >> "$3/log"
        until [ -e "$3/open" ]; do [ -d "$3" ]; sleep 0.01; done
        install -D "$1" "$2""#;
    let settings =
        Remote { fetch: None, upload: script(gated, store.path()), dir: store.path().to_str().map(Into::into) };
    let uploader = Uploader::start(&settings, run.path(), LONG_LIMITS).unwrap().unwrap();
    for relative in ["checkpoints/step-1", "checkpoints/step-2", "checkpoints/step-3", "final"] {
        let files: &[&str] = if relative == "final" { &["config.json", "weights"] } else { &CHECKPOINT };
        write_files(&run.path().join(relative), files);
        let handle = uploader.clone();
        thread::spawn(move || handle.send(Path::new(relative))).join().unwrap();
        fs::remove_dir_all(run.path().join(relative)).unwrap();
        let start = Instant::now();
        while !store.path().join("log").exists() {
            assert!(start.elapsed() < Duration::from_secs(60), "the first upload never began");
            thread::sleep(Duration::from_millis(5));
        }
    }
    fs::write(store.path().join("open"), "").unwrap();
    uploader.finish();

    let manifest_last = ["model/config.json", "rank-00000.safetensors", "rank-00001.safetensors", "manifest.json"];
    let in_order = |step| manifest_last.map(|file| format!("checkpoints/step-{step}/{file}\n")).concat();
    let log = fs::read_to_string(store.path().join("log")).unwrap();
    assert_eq!(log, in_order(1) + &in_order(3) + "final/weights\nfinal/config.json\n");
    assert_has_files(&store.path().join("checkpoints/step-1"), &CHECKPOINT);
    assert_has_files(&store.path().join("checkpoints/step-3"), &CHECKPOINT);
    assert!(!run.path().join(upload::STAGING).exists());
}

#[test]
fn a_failed_upload_leaves_no_manifest_and_does_not_stop_later_ones() {
    let run = TempDir::new().unwrap();
    let store = TempDir::new().unwrap();
    write_files(&run.path().join("checkpoints/step-1"), &CHECKPOINT);
    write_files(&run.path().join("final"), &["config.json"]);
    let flaky = script(r#"case $1 in *rank-00001*) exit 1; esac; install -D "$1" "$2""#, store.path());
    let settings = Remote { fetch: None, upload: flaky, dir: store.path().to_str().map(Into::into) };
    let uploader = Uploader::start(&settings, run.path(), LONG_LIMITS).unwrap().unwrap();
    for relative in ["checkpoints/step-1", "absent", "final"] {
        uploader.send(Path::new(relative));
    }
    uploader.finish();
    assert_has_files(&store.path().join("checkpoints/step-1"), &CHECKPOINT[1..3]);
    assert_has_files(&store.path().join("final"), &["config.json"]);
}

#[test]
fn the_model_is_uploaded_even_if_slurms_warning_kills_the_tool() {
    let run = TempDir::new().unwrap();
    let store = TempDir::new().unwrap();
    write_files(&run.path().join("final"), &["config.json"]);
    let warned_once = script(r#"! mkdir "$3/warned" || kill -USR1 $$; install -D "$1" "$2""#, store.path());
    let settings = Remote { fetch: None, upload: warned_once, dir: store.path().to_str().map(Into::into) };
    let uploader = Uploader::start(&settings, run.path(), LONG_LIMITS).unwrap().unwrap();
    uploader.send(Path::new("final"));
    assert_eq!(uploader.finish(), Some("final".into()));
    assert_has_files(&store.path().join("final"), &["config.json"]);
}

/// Starts an orphan, a child, and a child in a process group of its own. Writes their ids to `$3/ids`, and hangs.
const HANG: &str = r#"(sleep 600 & echo $! >> "$3/ids")
    sleep 600 & echo $! >> "$3/ids"
    timeout 600 sh -c 'echo $$ >> "$0/ids"; exec sleep 600' "$3""#;

fn assert_all_exit(ids: &Path) {
    let ids = fs::read_to_string(ids).unwrap();
    assert_eq!(ids.lines().count(), 3);
    let start = Instant::now();
    // A process that has ended but is not yet reaped has no command line.
    while ids.lines().any(|id| fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|line| !line.is_empty())) {
        assert!(start.elapsed() < Duration::from_secs(60), "one of {ids:?} is still running");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_hung_upload_is_killed_with_its_children() {
    let run = TempDir::new().unwrap();
    let store = TempDir::new().unwrap();
    write_files(&run.path().join("final"), &["config.json"]);
    let settings = Remote { fetch: None, upload: script(HANG, store.path()), dir: Some("x://runs".into()) };
    let limits = UploadLimits { timeout: Duration::from_secs(3), deadline: None };
    let uploader = Uploader::start(&settings, run.path(), limits).unwrap().unwrap();
    uploader.send(Path::new("final"));
    assert_eq!(uploader.finish(), None);
    assert_all_exit(&store.path().join("ids"));
}

#[test]
fn a_fetch_is_killed_only_when_it_stops_writing() {
    let folder = TempDir::new().unwrap();
    let get = |text: &str| {
        let settings = Remote { fetch: script(text, folder.path()), ..Remote::default() };
        super::fetch(&settings, "x://a/b.csv", folder.path(), Duration::from_secs(3))
    };
    let error = get(&format!(r#"echo half > "$2"; {HANG}"#)).unwrap_err();
    assert!(error.to_string().contains("wrote nothing new for 3 s") && error.exit_code() == 2, "{error}");
    assert_all_exit(&folder.path().join("ids"));
    let retrying = get(r#"for try in $(seq 600); do echo half > "$2"; sleep 0.1; done"#).unwrap_err();
    assert!(retrying.to_string().contains("wrote nothing new"), "{retrying}");
    let slow = get(r#"for part in $(seq 40); do printf x >> "$2.part"; sleep 0.1; done; mv "$2.part" "$2""#);
    assert_eq!(fs::read_to_string(slow.unwrap()).unwrap(), "x".repeat(40));
}

#[test]
fn a_fetch_may_fill_a_file_that_has_its_whole_size_from_the_start() {
    let folder = TempDir::new().unwrap();
    let filling = r#"truncate -s 100M "$2"; for part in $(seq 50); do printf x 1<> "$2"; sleep 0.1; done"#;
    let settings = Remote { fetch: script(filling, folder.path()), ..Remote::default() };
    super::fetch(&settings, "x://a/b.csv", folder.path(), Duration::from_secs(3)).unwrap();
}
