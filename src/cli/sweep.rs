//! Where a task of `slurm/sweep.sh` writes. The script cannot read a config, so it leaves that to the binary.

use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::files::{read_text, readable_entries};

/// The subfolder of `remote.dir` for this task, so that tasks do not upload over each other.
const REMOTE_SUBFOLDER: &str = "MESHTUNE_REMOTE_SUBFOLDER";
/// Set if the `output.dir` on the command line is only the script's default.
const HAS_DEFAULT_FOLDER: &str = "MESHTUNE_SWEEP_DEFAULT_FOLDER";
const TASK_PREFIX: &str = "task-";

/// `config` was read from `file`.
pub fn place_task(config: &mut Config, file: &Path) {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    if let (Some(dir), Some(subfolder)) = (&mut config.remote.dir, variable(REMOTE_SUBFOLDER))
        && !dir.is_empty()
    {
        *dir = format!("{}/{subfolder}", dir.trim_end_matches('/'));
    }
    if variable(HAS_DEFAULT_FOLDER).is_some()
        && let Some(default) = &config.output.dir
        && let Some(configured) = output_dir_in(file)
    {
        config.output.dir = Some(task_folder(default, &configured));
    }
}

fn output_dir_in(file: &Path) -> Option<PathBuf> {
    let table: toml::Table = read_text(file).ok()?.parse().ok()?;
    table.get("output")?.get("dir")?.as_str().filter(|dir| !dir.is_empty()).map(PathBuf::from)
}

/// `default` is `runs/SWEEP/TASK`. The last two parts go below the `configured` folder, so that one config can have
/// several sweeps. A sweep that has begun in the default place stays there.
fn task_folder(default: &Path, configured: &Path) -> PathBuf {
    let moved = configured.join(default.iter().skip(1).collect::<PathBuf>());
    let has_begun = |task: &Path| {
        let mut neighbours = readable_entries(task.parent().unwrap_or(task));
        neighbours.any(|entry| entry.file_name().to_string_lossy().starts_with(TASK_PREFIX))
    };
    if has_begun(default) && !has_begun(&moved) { default.into() } else { moved }
}
