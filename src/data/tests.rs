use std::fs;

use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::hub::testing::{MARKERS, VOCAB_SIZE, model_with};

const LIMITS: ModelLimits = ModelLimits { vocab_size: VOCAB_SIZE, max_positions: 100 };
const PROMPT_AND_RESPONSE: [&str; 2] = ["data.prompt={{ q }}", "data.response={{ a }}"];

/// A model with ChatML's tokens and no template, in a folder that also holds the data and the cache.
struct Fixture {
    dir: TempDir,
    model: ModelFolder,
}

impl Fixture {
    fn new() -> Self {
        let (dir, model) = model_with(&MARKERS[..4]);
        let fixture = Self { dir, model };
        fixture
            .write("rows.jsonl", "{\"q\": \"why\", \"a\": \"so\"}\n{\"q\": \"and why is that\", \"a\": \"just so\"}\n");
        fixture
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.dir.path().join(name), text).unwrap();
    }

    /// In an override, `@` stands for the fixture's folder.
    fn prepare_on(&self, today: &str, overrides: &[&str]) -> Result<Prepared> {
        let all = ["model.path=m", "data.train=@/rows.jsonl", "data.cache_dir=@/cache"].iter().chain(overrides);
        let all: Vec<_> = all.map(|text| text.replace('@', self.dir.path().to_str().unwrap())).collect();
        let target = Target { model: &self.model, adapter: None, limits: LIMITS, wants_pairs: false, today };
        Ok(prepare::prepare(&config::Config::from_table(toml::Table::new(), &all)?.data, Split::Train, &target, "")?
            .unwrap())
    }

    /// Prepares the rows as prompts and responses.
    fn prepare(&self, overrides: &[&str]) -> Result<Prepared> {
        self.prepare_on("2025-01-01", &[&PROMPT_AND_RESPONSE, overrides].concat())
    }

    fn cached_files(&self) -> usize {
        fs::read_dir(self.dir.path().join("cache")).unwrap().count()
    }
}

#[test]
fn max_length_defaults_to_what_the_model_allows() {
    let length = |set, max_positions| {
        max_length(&config::Data { max_length: set, ..Default::default() }, ModelLimits { max_positions, ..LIMITS })
            .ok()
    };
    assert_eq!(length(None, 100), Some(100));
    assert_eq!(length(None, 9000), Some(4096));
    assert_eq!(length(Some(9000), 9000), Some(9000));
    assert_eq!(length(Some(101), 100), None);
}

#[test]
fn a_cache_hit_writes_nothing_and_gives_the_same_summary() {
    let fixture = Fixture::new();
    let first = fixture.prepare(&["data.max_length=30"]).unwrap();
    let written = || fs::metadata(&first.path).unwrap().modified().unwrap();
    let before = written();
    fs::rename(fixture.dir.path().join("rows.jsonl"), fixture.dir.path().join("moved.jsonl")).unwrap();
    let second = fixture.prepare(&["data.max_length=30", "data.train=@/moved.jsonl", "data.shuffle=false"]).unwrap();
    assert_eq!(written(), before);
    assert_eq!(fixture.cached_files(), 1);
    assert_eq!(json!(first), json!(second));
    let description = describe(&second, &fixture.model, &[], 3).unwrap();
    for part in ["rows: 1 of 2", "dropped: 1 with no label", "assistant\n⟦so<|im_end|>⟧"] {
        assert!(description.contains(part), "{description}");
    }
    assert_eq!(first.rows, 1);
    assert_eq!(first.tokens, 26);
    assert_eq!(first.summary.label_tokens, 3);
    assert_eq!(first.summary.template.unwrap().stop_tokens, [3]);
}

#[test]
fn the_cache_key_covers_everything_that_decides_the_rows() {
    let fixture = Fixture::new();
    let mut seen = std::collections::HashSet::new();
    let mut is_new = |today, overrides: &[&str]| {
        seen.insert(fixture.prepare_on(today, &[&PROMPT_AND_RESPONSE, overrides].concat()).unwrap().path)
    };
    assert!(is_new("2025-01-01", &[]) && !is_new("2025-01-02", &[]));
    for change in ["data.max_length=50", "data.truncation=left", "data.system=S", "data.response={{ a }}!"] {
        assert!(is_new("2025-01-01", &[change]), "{change}");
    }
    for (name, text) in [
        ("rows.jsonl", r#"{"q": "why", "a": "no"}"#),
        ("tokenizer_config.json", r#"{"tokenizer_class": "Qwen2Tokenizer"}"#),
        ("chat_template.jinja", "{{ strftime_now('%d') ~ x }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"),
    ] {
        fixture.write(name, text);
        assert!(is_new("2025-01-01", &[]), "{name}");
    }
    assert!(is_new("2025-01-02", &[]) && is_new("2025-01-02", &["data.template_args.x=1"]));
}

#[test]
fn jobs_that_start_together_after_a_killed_one_share_one_file() {
    let fixture = Fixture::new();
    let alone = fixture.prepare(&["data.cache_dir=@/elsewhere"]).unwrap();
    let mut killed = Staged::new(&fixture.dir.path().join("cache").join(alone.path.file_name().unwrap())).unwrap();
    std::io::Write::write_all(killed.file(), &fs::read(&alone.path).unwrap()[..100]).unwrap();
    let job = || {
        let prepared = fixture.prepare(&[]).unwrap();
        Dataset::open(&prepared.path).unwrap().fingerprint().unwrap()
    };
    std::thread::scope(|scope| {
        let jobs: Vec<_> = (0..8).map(|_| scope.spawn(job)).collect();
        for job in jobs {
            assert_eq!(job.join().unwrap(), alone.summary.fingerprint);
        }
    });
    drop(killed);
    assert_eq!(fixture.cached_files(), 1);
}

#[test]
fn a_damaged_cache_file_is_prepared_again() {
    let fixture = Fixture::new();
    let first = fixture.prepare(&[]).unwrap();
    let good = fs::read(&first.path).unwrap();
    let row = Dataset::open(&first.path).unwrap().row(0).unwrap();
    let tokens: &[u8] = bytemuck::cast_slice(&row.tokens);
    let mut flipped = good.clone();
    flipped[good.windows(tokens.len()).position(|window| window == tokens).unwrap()] ^= 1;
    for damaged in [&flipped[..], &good[..good.len() / 2]] {
        fs::write(&first.path, damaged).unwrap();
        assert_eq!(Dataset::open(&fixture.prepare(&[]).unwrap().path).unwrap().row(0).unwrap(), row);
    }
}

#[test]
fn a_prepared_file_as_input_keeps_its_template_and_needs_no_tokenizer() {
    let fixture = Fixture::new();
    let first = fixture.prepare(&[]).unwrap();
    copy_to(&first, &fixture.dir.path().join("out/train.h5")).unwrap();
    fs::remove_file(fixture.dir.path().join("tokenizer.json")).unwrap();
    let input = "data.train=@/out/train.h5";
    for again in [fixture.prepare(&[input]), fixture.prepare_on("2025-01-01", &[input])].map(Result::unwrap) {
        assert_eq!(again.summary.fingerprint, first.summary.fingerprint);
        assert_eq!(again.summary.template, first.summary.template);
        assert!(describe(&again, &fixture.model, &[], 3).unwrap().contains(", 3]⟧"));
    }
    assert_eq!(fixture.prepare(&[input, "data.max_length=9", "data.truncation=left"]).unwrap().tokens, 18);
    assert!(fixture.prepare(&[input, "data.system=S"]).unwrap_err().to_string().starts_with("data.system"));
    assert!(fixture.prepare(&[input, "data.system=S", "data.validation=@/rows.jsonl"]).is_ok());
}

#[test]
fn many_batches_keep_their_order_and_the_first_bad_row_is_the_one_named() {
    let fixture = Fixture::new();
    let ids = |row: usize| vec![row as u32 / 250, row as u32 % 250];
    let mut lines: Vec<_> = (0..20_000).map(|row| json!({"input_ids": ids(row)}).to_string()).collect();
    fixture.write("rows.jsonl", &lines.join("\n"));
    let dataset = Dataset::open(&fixture.prepare_on("2025-01-01", &[]).unwrap().path).unwrap();
    assert!(dataset.len() == 20_000 && (0..20_000).step_by(97).all(|row| dataset.row(row).unwrap().tokens == ids(row)));
    lines[9000] = json!({"input_ids": [1, VOCAB_SIZE]}).to_string();
    lines[9001] = "{}".into();
    lines[9002] = "oops".into();
    fixture.write("rows.jsonl", &lines.join("\n"));
    let message = fixture.prepare_on("2025-01-01", &[]).unwrap_err().to_string();
    assert!(message.contains("line 9001: token id 300"), "{message}");
    assert_eq!(fixture.cached_files(), 1);
}

#[test]
fn nothing_to_train_is_an_error() {
    let fixture = Fixture::new();
    assert!(fixture.prepare(&["data.max_length=3"]).unwrap_err().to_string().contains("data.max_length = 3"));
    fixture.write("rows.csv", "q,a\nwhy,\n");
    assert!(
        fixture
            .prepare(&["data.train=@/rows.csv"])
            .unwrap_err()
            .to_string()
            .contains("row 1: `data.response` is empty")
    );
    fixture.write("rows.jsonl", "\n");
    assert!(fixture.prepare(&[]).unwrap_err().to_string().contains("has no rows"));
}
