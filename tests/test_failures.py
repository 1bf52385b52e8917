"""What goes wrong is reported once, with the correct exit code, and damages nothing."""

import json
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from launch import BINARY, TIMEOUT, Job, Run, execute, only_error, write_rows
from safetensors.torch import load_file, save_file
from slurm_cluster import wait_for
from tiny import edit_weights, save_inputs, token_rows

TRAIN = [BINARY, "train", "job.toml"]
TENSOR = "model.layers.3.mlp.up_proj.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def two_ranks(first, second):
    return ["mpirun", "-np", 1, *first, ":", "-np", 1, *second]


def limited(option):
    """The training command under a ulimit. A write past it fails, instead of killing the rank."""
    return ["sh", "-c", f'trap "" XFSZ; ulimit {option}; exec "$@"', "sh", *TRAIN]


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


CORRUPT_MODELS = {
    "missing-tensor": (lambda model: edit_weights(model, lambda weights: weights.pop(TENSOR)), f"{TENSOR} is missing"),
    "misshapen-tensor": (
        lambda model: edit_weights(model, lambda weights: weights.update({TENSOR: weights[TENSOR][:-1]})),
        f"{TENSOR} has shape [36, 24]",
    ),
    "unknown-rope": (lambda model: edit_config(model, rope_parameters={"rope_type": "spiral"}), "spiral"),
    "rope-as-text": (lambda model: edit_config(model, rope_scaling="llama3"), "rope_scaling"),
    "no-rope-base": (lambda model: edit_config(model, rope_parameters={"rope_theta": 0}), "rope_theta"),
    "negative-epsilon": (lambda model: edit_config(model, rms_norm_eps=-1e-6), "rms_norm_eps"),
    "lfs-pointer": (lambda model: (model / "model.safetensors").write_text(LFS_POINTER), "git lfs pull"),
}


@pytest.mark.parametrize(("corrupt", "words"), CORRUPT_MODELS.values(), ids=CORRUPT_MODELS)
def test_bad_model_is_refused_once(job, corrupt, words):
    corrupt(job.folder / "model")
    run = job.train("parallel.pipeline=2", ranks=2, code=2)
    assert words in only_error(run.log)
    assert not run.folder.exists()


def test_tied_head_is_refused_only_if_it_differs(tmp_path):
    # The embedding has more rows than the sample that meshtune compares.
    save_inputs(tmp_path, vocab_size=100_000, tie_word_embeddings=True)
    job = Job(tmp_path, {"train.max_steps": 1})
    embedding = "model.embed_tokens.weight"
    edit_weights(tmp_path / "model", lambda weights: weights.update({"lm_head.weight": weights[embedding].double()}))
    job.train(to="same-in-another-type")
    edit_weights(tmp_path / "model", lambda weights: weights["lm_head.weight"][-1].add_(1))
    assert "tie_word_embeddings" in only_error(job.train(code=2).log)


def test_adapter_that_cannot_be_continued_is_refused(job):
    adapter = job.train("lora.rank=2", to="first").folder / "final"
    for key, bad, good in [
        ("init_lora_weights", "PiSSA_niter_4", "Gaussian"),
        ("init_lora_weights", "lora_ga", True),
        ("lora_alpha", -4, 4),
    ]:
        edit_config(adapter, "adapter_config.json", **{key: bad})
        assert key in only_error(job.train("lora.init_from=first/final", code=2).log)
        edit_config(adapter, "adapter_config.json", **{key: good})
        job.command("plan", "lora.init_from=first/final", "--ranks", 1)


def test_impossible_mesh_is_refused_with_those_that_work(job):
    run = job.train("parallel.tensor=2", ranks=3, code=2)
    assert "parallel.tensor" in only_error(run.log) and "1x1, 1x3, 3x1" in run.log
    assert not run.folder.exists()


def test_ranks_that_disagree_are_refused(job):
    done = execute(two_ranks(TRAIN, [*TRAIN, "optimizer.lr=0.5"]), job.folder, code=2)
    assert "optimizer.lr: the ranks disagree" in only_error(done.stderr)
    assert not (job.folder / "run").exists()


def test_output_folder_that_a_rank_cannot_see_is_refused(job):
    elsewhere = job.folder / "elsewhere"
    elsewhere.mkdir()
    train = [BINARY, "train", job.folder / "job.toml"]
    done = execute(two_ranks(train, ["-wdir", elsewhere, *train]), job.folder, code=2)
    assert "rank 1: output.dir" in only_error(done.stderr)
    assert not (job.folder / "run").exists() and not any(elsewhere.iterdir())


def train_with_one_rank_elsewhere(job, *overrides, code):
    """Rank 1 works in elsewhere/, which simulates another node's own disk."""
    shared = [f"model.path={job.folder / 'model'}", f"output.dir={job.folder / 'run'}"]
    train = [BINARY, "train", job.folder / "job.toml", *shared, *overrides]
    return execute(two_ranks(train, ["-wdir", job.folder / "elsewhere", *train]), job.folder, code=code).stderr


def test_ranks_that_see_other_data_are_refused(job):
    rows = job.folder / "rows.jsonl"
    copy = job.folder / "elsewhere" / "rows.jsonl"
    copy.parent.mkdir()
    assert "rank 1: data.train: the ranks disagree" in only_error(train_with_one_rank_elsewhere(job, code=2))
    copy.write_text("".join(reversed(rows.read_text().splitlines(keepends=True))))
    log = train_with_one_rank_elsewhere(job, f"data.train={rows}", "data.validation=*.jsonl", code=2)
    assert "rank 1: data.validation: the ranks disagree" in only_error(log)
    assert not (job.folder / "run").exists() and not (job.folder / "cache").exists()

    shutil.copy(rows, copy)
    # This absolute path exists only in rank 0's working directory.
    staged = f"data.validation=/proc/self/cwd/{shutil.copy(rows, job.folder / 'staged.jsonl').name}"
    train_with_one_rank_elsewhere(job, staged, code=0)
    assert Run(job.folder / "run").state() == "finished"


def test_ranks_that_see_other_weights_are_refused(job):
    adapter = job.train("lora.rank=2", to="first").folder / "final"
    (file,) = shutil.copytree(adapter, job.folder / "elsewhere" / "first" / "final").glob("*.safetensors")
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file)
    paths = [f"data.train={job.folder / 'rows.jsonl'}", "lora.init_from=first/final"]
    log = train_with_one_rank_elsewhere(job, *paths, code=2)
    assert "rank 1: lora.init_from: the ranks disagree" in only_error(log)
    assert not (job.folder / "run").exists()


def test_gradient_that_is_not_finite_never_reaches_a_checkpoint(tmp_path):
    zero_token = 0
    rows = token_rows(28)
    # A row that starts with a zero vector has a finite loss, but each norm multiplies its gradient by 1e15.
    rows[14]["input_ids"][0] = zero_token
    save_inputs(tmp_path, rows=rows, rms_norm_eps=1e-30)
    edit_weights(tmp_path / "model", lambda weights: weights["model.embed_tokens.weight"][zero_token].zero_())
    run = Job(tmp_path, {"data.shuffle": False, "checkpoint.every_steps": 1}).train(ranks=2, code=1)
    assert "step 3 is not finite" in only_error(run.log) and "loss NaN" not in run.log
    assert (run.steps(), run.state(), run.checkpoints()) == ([1, 2], "failed", ["step-000001", "step-000002"])
    tensors = [tensor for shard in run.checkpoint(2).glob("rank-*") for tensor in load_file(shard).values()]
    assert tensors and all(tensor.isfinite().all() for tensor in tensors)
    assert not (run.folder / "final").exists()


def test_one_rank_that_cannot_write_fails_the_job_once(job):
    # The limit would also stop Open MPI from creating its shared memory.
    over_loopback = {"OMPI_MCA_btl": "self,tcp"}
    done = execute(two_ranks(TRAIN, limited("-f 8")), job.folder, code=1, env=over_loopback)
    assert only_error(done.stderr).startswith("rank 1: cannot write") and "rank-00001" in done.stderr
    run = Run(job.folder / "run")
    assert (run.state(), run.checkpoints()) == ("failed", [])


def test_memory_that_one_rank_lacks_in_a_step_ends_the_job_with_advice(job):
    # The weights take 20 MB, and one row's first MLP takes 1.6 GB.
    edit_config(job.folder / "model", num_hidden_layers=1, intermediate_size=50_000, max_position_embeddings=4096)
    write_rows(job.folder / "rows.jsonl", [{"input_ids": [5] * 4096}, {"input_ids": [5, 6]}])
    done = execute(["mpirun", "-np", 2, *limited("-d 1500000"), "model.init=random"], job.folder, code=1)
    assert "out of memory" in only_error(done.stderr) and "train.recompute=full" in done.stderr
    assert Run(job.folder / "run").steps() == []


def test_weights_that_fit_on_no_rank_give_advice_once(job):
    # The embedding alone takes 3 GB.
    edit_config(job.folder / "model", vocab_size=3_000_000, hidden_size=256)
    done = execute(["mpirun", "-np", 2, *limited("-d 1500000"), "model.init=random"], job.folder, code=1)
    error = only_error(done.stderr)
    assert "out of memory" in error and "parallel.zero=3" in error and "meshtune plan" in error


def test_second_job_is_refused_and_a_stalled_rank_ends_the_first(job):
    endless = [*TRAIN, "train.max_steps=1000000", "parallel.timeout=10s", "data.cache_dir=cache"]
    log = job.folder / "first.log"
    with log.open("w") as output:
        launcher = psutil.Popen(
            ["mpirun", "-np", "2", *endless], cwd=job.folder, stdin=subprocess.DEVNULL, stderr=output
        )
    try:
        wait_for(lambda: "step 2/" in log.read_text(), log.read_text)
        assert "another live job" in only_error(execute(endless, job.folder, code=2).stderr)
        launcher.children()[-1].suspend()
        assert launcher.wait(TIMEOUT) == 1
    finally:
        if launcher.poll() is None:
            for process in [*launcher.children(), launcher]:
                process.kill()
    assert "took longer than parallel.timeout" in log.read_text()


def test_slow_work_on_rank_0_is_no_stall(tmp_path):
    save_inputs(tmp_path)
    script = 'for second in $(seq 10); do echo >> "$2"; sleep 1; done; cp "${1#slow://}" "$2"'
    slow_copy = ["sh", "-c", script, "sh", "{from}", "{to}"]
    job = Job(tmp_path, {"data.train": "slow://rows.jsonl", "remote.fetch": slow_copy, "parallel.timeout": "8s"})
    assert job.train(ranks=2).steps() == [1, 2, 3, 4]


def test_fetch_that_prompts_on_the_terminal_fails_at_once(tmp_path):
    save_inputs(tmp_path)
    Job(tmp_path, {"data.train": "x://rows.jsonl", "remote.fetch": ["sh", "-c", "read a </dev/tty", "{from}", "{to}"]})
    on_terminal = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
    assert "/dev/tty" in execute([sys.executable, "-c", on_terminal, *TRAIN], tmp_path, 2).stdout


@pytest.mark.parametrize("bound", ["timeout", "allocation"])
def test_hung_upload_does_not_hold_the_job(tmp_path, bound):
    save_inputs(tmp_path)
    tool = ["sh", "-c", '[ -e fixed ] || exec sleep 600; install -D "$1" "$2"', "sh", "{from}", "{to}"]
    job = Job(tmp_path, {"remote.upload": tool, "remote.dir": "store", "train.max_steps": 2})
    if bound == "timeout":
        run = job.train("parallel.timeout=1s")
        assert "upload of final" in run.log and "was killed" in run.log
    else:
        ends = int(time.time()) + 17
        run = job.train(env={"SLURM_JOB_ID": 12, "SLURM_JOB_END_TIME": ends}, code=75)
        assert time.time() < ends and "upload of checkpoints/step-000001" in run.log
    assert not (tmp_path / "store").exists()
    (tmp_path / "fixed").touch()
    job.train()
    assert (tmp_path / "store" / "final" / "config.json").exists()
