use std::fs::File;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use super::axis::{Axis, LOG_SPAN, Tick};
use super::curve::{Curve, Sample};
use super::*;
use crate::run_dir::status::{RunState, RunStatus};

fn write(dir: &Path, name: &str, text: &str) {
    fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
    fs::write(dir.join(name), text).unwrap();
}

fn step(step: u64, loss: &str) -> String {
    format!(r#"{{"step":{step},"loss":{loss},"lr":1e-5,"grad_norm":2,"tokens":6000,"seconds":40,"new":[1]}}"#) + "\n"
}

fn cells(dir: &Path) -> Vec<String> {
    table::cells(&Run::read(dir).unwrap())[1..].to_vec()
}

#[test]
fn the_table_shows_the_last_whole_step_and_the_last_committed_checkpoint() {
    let folder = TempDir::new().unwrap();
    let dir = folder.path();
    RunStatus::new(9, RunState::Stopped).write(dir).unwrap();
    assert_eq!(cells(dir), ["stopped", "0/9", "-", "-", "-", "-", "0:00:00", "-", "-", "-"]);

    let lines = step(1, "3") + "{\"step\":1,\"val_loss\":2.75,\"val_accuracy\":0.5}\r\n\n" + &step(2, "2.5");
    write(dir, "metrics.jsonl", &(lines.clone() + &step(3, "1")[..20]));
    write(dir, "checkpoints/step-000001/manifest.json", "{}");
    write(dir, "checkpoints/step-000002/rank-00000.safetensors", "");
    assert_eq!(cells(dir), ["stopped", "2/9", "1", "2.5000", "2.7500", "150", "0:01:20", "2.7500", "1", "-"]);

    write(dir, "metrics.jsonl", &(lines.clone() + &step(3, "null")));
    assert_eq!(cells(dir)[3], "NaN");
    write(dir, "metrics.jsonl", &(lines + "{\"step\n" + &step(4, "1")));
    assert!(Run::read(dir).err().unwrap().to_string().contains("metrics.jsonl, line 5"));
}

#[test]
fn a_run_is_running_only_while_its_heartbeat_is_fresh() {
    let folder = TempDir::new().unwrap();
    let dir = folder.path();
    RunStatus::new(9, RunState::Running).write(dir).unwrap();
    assert_eq!(cells(dir)[0], "interrupted");
    let now = SystemTime::now();
    let seconds = Duration::from_secs;
    write(dir, "lock/owner.json", "{}");
    for (heartbeat, state) in
        [(now - seconds(65), "interrupted"), (now - seconds(30), "running"), (now + seconds(9), "running")]
    {
        File::open(dir.join("lock/owner.json")).unwrap().set_modified(heartbeat).unwrap();
        assert_eq!(cells(dir)[0], state);
    }
    RunStatus::new(9, RunState::Failed).write(dir).unwrap();
    assert_eq!(cells(dir)[0], "failed");
}

#[test]
fn a_folder_that_is_not_a_run_is_refused_by_name() {
    let folder = TempDir::new().unwrap();
    for dir in [folder.path().to_owned(), folder.path().join("absent")] {
        let error = run(std::slice::from_ref(&dir), Some(&folder.path().join("page.html"))).unwrap_err();
        assert!(error.to_string().starts_with(dir.to_str().unwrap()) && error.exit_code() == 2, "{error}");
    }
}

#[test]
fn a_sweeps_folder_gives_its_runs_in_numeric_order() {
    let sweep = TempDir::new().unwrap();
    for file in ["task-10/train.log", "task-2/train.log", "notes/plan.txt", "slurm-7.out"] {
        write(sweep.path(), file, "");
    }
    assert_eq!(folder::runs_at(sweep.path()).unwrap(), ["task-2", "task-10"].map(|name| sweep.path().join(name)));
}

#[test]
fn runs_at_any_depth_are_named_by_their_settings_and_show_their_best_loss() {
    let root = TempDir::new().unwrap();
    for (dir, lr, weight) in [("a", "1e-5", 1), ("a/sweep/task-1", "3e-5", 1), ("b/c/d", "1e-4", 2)] {
        let config = format!(
            "optimizer.lr = {lr}\noutput.dir = '{dir}'\ndata.sources = [{{ name = 'math', weight = {weight} }}]"
        );
        write(&root.path().join(dir), "config.toml", &config);
        let line = |(step, loss)| format!("{{\"step\":{step},\"val_loss\":{loss},\"val_loss/math\":2}}\n");
        write(
            &root.path().join(dir),
            "metrics.jsonl",
            &[(1, "null"), (2, "1.5"), (3, "1.5"), (4, "2")].map(line).concat(),
        );
    }
    write(root.path(), "a/checkpoints/step-000001/config.toml", "");
    write(root.path(), "b/tool/config.toml", "");
    std::os::unix::fs::symlink(root.path(), root.path().join("b/circle")).unwrap();
    let page = root.path().join("page.html");
    let table = run(&[root.path().into()], Some(&page)).unwrap();
    let ends =
        Vec::from_iter(table.lines().skip(1).map(|line| Vec::from_iter(line.split_whitespace().skip(8)).join(" ")));
    let label = |(lr, weight)| format!("1.5000 2 optimizer.lr={lr} data.sources.math.weight={weight}");
    assert_eq!(ends, [("1e-5", 1), ("3e-5", 1), ("1e-4", 2)].map(label));
    assert!(fs::read_to_string(page).unwrap().contains("Validation loss: math"));
}

#[test]
fn a_damaged_run_does_not_hide_the_others() {
    for file in ["metrics.jsonl", "run.json", "config.toml"] {
        let sweep = TempDir::new().unwrap();
        write(sweep.path(), &format!("task-1/{file}"), "{damaged\n");
        write(sweep.path(), "task-2/metrics.jsonl", &step(7, "3"));
        let page = sweep.path().join("page.html");
        let table = run(&[sweep.path().into(), sweep.path().join("absent")], Some(&page)).unwrap();
        let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().skip(1).take(2).collect()).collect();
        assert_eq!(rows[1..], [["unreadable", "0/?"], ["interrupted", "7/?"]]);
        assert!(fs::read_to_string(&page).unwrap().contains("task-2"));
        assert!(run(&[sweep.path().join("task-1")], Some(&page)).unwrap_err().to_string().contains(file));
    }
}

#[test]
fn names_and_settings_are_escaped() {
    let folder = TempDir::new().unwrap();
    let dirs = ["<b>a&\"\n", "模型"].map(|name| folder.path().join(name));
    for (dir, prompt) in dirs.iter().zip(["<i>{{ 6 * 7 }}", "b"]) {
        write(dir, "config.toml", &format!("data.prompt = '{prompt}'\ntrain.seed = 1"));
        write(dir, "metrics.jsonl", &step(1, "3"));
    }
    let to = folder.path().join("new/page.html");
    run(&dirs, Some(&to)).unwrap();
    let page = fs::read_to_string(to).unwrap();
    for present in ["&lt;b&gt;a&amp;&quot;?", "&lt;i&gt;{{ 6 * 7 }}", "data.prompt", "class=\"dots\" d=\"M440.0,"] {
        assert!(page.contains(present), "{present}");
    }
    for absent in ["<b>", "<i>", "<script", "://", "train.seed", "NaN"] {
        assert!(!page.contains(absent), "{absent}");
    }
    let text = table::as_text(&dirs.map(|dir| Run::read(&dir).unwrap()));
    let widths: Vec<_> =
        text.lines().map(|line| unicode_width::UnicodeWidthStr::width(line.rsplit_once(' ').unwrap().0)).collect();
    assert_eq!(widths, [widths[0]; 3]);
}

#[test]
fn a_long_curve_is_downsampled_and_keeps_its_spikes() {
    let sample = |step| Sample { step, value: if step == 654_321 { 900.0 } else { 1.0 } };
    let curve = Curve::new((1..=1_000_000).map(sample).collect());
    assert!((120..300).contains(&curve.points.len()));
    let spikes: Vec<_> = curve.points.iter().filter(|point| point.high > 1.0).collect();
    assert!(spikes.len() == 1 && spikes[0].high == 900.0 && (spikes[0].step - 654_321.0).abs() <= 1e6 / 120.0 / 2.0);
}

#[test]
fn axes_have_round_labels() {
    let labels = |axis: Axis| axis.ticks.into_iter().map(|tick| tick.label).collect::<Vec<_>>().join(" ");
    assert_eq!(labels(Axis::steps(1.0)), "0 1");
    assert_eq!(labels(Axis::steps(70_001.0)), "0 20k 40k 60k");
    assert_eq!(labels(Axis::values(0.0, 2e-5)), "0 0.5e-5 1.0e-5 1.5e-5 2.0e-5");
    assert_eq!(labels(Axis::values(1.23, 1.61)), "1.2 1.3 1.4 1.5 1.6 1.7");
    assert_eq!(labels(Axis::logarithmic(0.02, 2e4)), "0.01 0.1 1 10 100 1000 10k");
}

#[test]
fn any_range_gets_a_few_distinct_ticks_whose_labels_match_their_values() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..5000 {
        let max_exponent = if random.bool() { 8 } else { 290 };
        let low = (random.f64() - 0.2) * 10f64.powi(random.i32(-max_exponent..max_exponent));
        let high = low + low.abs() * random.f64() * 10f64.powi(random.i32(-20..9));
        let mut axes = vec![Axis::values(low, high)];
        if low > 0.0 && high >= low * LOG_SPAN {
            axes.push(Axis::logarithmic(low, high));
        }
        for axis in axes {
            assert!((2..=9).contains(&axis.ticks.len()), "{low} to {high}: {:?}", axis.ticks);
            assert!(
                0.0 <= axis.fraction(low) && axis.fraction(low) <= axis.fraction(high) && axis.fraction(high) <= 1.0
            );
            for Tick { value, label } in &axis.ticks {
                let parsed: f64 = label.replace('k', "e3").replace('M', "e6").parse().unwrap();
                assert!((parsed - value).abs() <= value.abs() * 1e-9, "{label} for {value}");
            }
        }
    }
}
