"""Where the tasks of a sweep write."""

from launch import BINARY, ROOT, execute


def test_tasks_go_below_the_configs_folder_unless_their_sweep_began_elsewhere(job):
    (job.folder / "slurm").mkdir()
    (job.folder / "slurm/train.sh").write_text(f'exec {BINARY} train "$@"')
    (job.folder / "seeds").write_text("grid train.seed=1 train.seed=2 train.seed=3\n")

    def run_task(task, *overrides):
        before = set(job.folder.rglob("run.json"))
        env = {"SLURM_ARRAY_TASK_ID": task, "MESHTUNE_ROOT": job.folder}
        execute([ROOT / "slurm/sweep.sh", "job.toml", "seeds", "train.max_steps=1", *overrides], job.folder, env=env)
        (new,) = set(job.folder.rglob("run.json")) - before
        return str(new.parent.relative_to(job.folder))

    assert run_task(1) == "run/seeds/task-1"
    assert run_task(1, "output.dir=runs/seeds") == "runs/seeds/task-1"
    assert run_task(2) == "run/seeds/task-2"
    (job.folder / "run").rename(job.folder / "moved")
    assert run_task(3) == "runs/seeds/task-3"
