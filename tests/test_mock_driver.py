"""The host's side of GPU runs, on mock_driver.cpp, which computes nothing: what is queued, and who waits."""

import json
import random
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from launch import BINARY, Job, Run, execute, only_error, with_mount, write_rows
from tiny import save_tokenizer

from gpu_check import benchmarks, models, node, parts, training
from gpu_check.report import Report

TOOLKIT = Path(torch.__file__).parents[1] / "nvidia/cu13"
LAYERS = 4
SIZES = {"vocab_size": 1003, "hidden_size": 256, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
GATED = SIZES | {"intermediate_size": 768, "num_key_value_heads": 2, "tie_word_embeddings": True}
MIXTURE = GATED | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS = {
    "llama": GATED,
    "mistral": GATED | {"sliding_window": 20},
    "qwen3": GATED | {"head_dim": 128},
    "opt": SIZES | {"ffn_dim": 1024, "dropout": 0.1, "attention_dropout": 0.1},
    "qwen3_5_text": GATED | {"head_dim": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gemma4_text": GATED
    | {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 20,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
        "final_logit_softcapping": 30,
    },
    "gemma3_text": GATED | {"sliding_window": 20, "sliding_window_pattern": 2},
    "phi3": GATED
    | {
        "original_max_position_embeddings": 200,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1] * 24, "long_factor": [2] * 24},
    },
    "olmo3": GATED | {"sliding_window": 20},
    "granite": GATED | {"residual_multiplier": 0.2, "embedding_multiplier": 12, "logits_scaling": 8},
    "smollm3": GATED,
    "ministral3": GATED | {"original_max_position_embeddings": 100},
    "gpt2": SIZES,
    "gpt_neox": SIZES | {"intermediate_size": 1024},
}
MODELS |= {
    "qwen3_moe": MIXTURE,
    "gpt_oss": MIXTURE | {"sliding_window": 20},
    "glm4_moe": MIXTURE | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 0},
    "qwen3_5_moe_text": MODELS["qwen3_5_text"] | MIXTURE | {"shared_expert_intermediate_size": 128},
}
COMPUTE_STREAM = "0"
LAUNCHES = ("kernel", "gemm", "copy", "fill", "upload")
COLLECTIVES = ("all-reduce", "reduce-scatter", "all-gather")
# A step ends by downloading three fp64 values: the loss, the count of correct predictions and the squared norm.
STEP_END = ["download", COMPUTE_STREAM, "24"]
STUB_LIBRARY = 34
NOT_READY = 600
ILLEGAL_ADDRESS = 700


@pytest.fixture(scope="session")
def mock_driver(tmp_path_factory):
    """The variables that preload the mock driver into a process."""
    folder = tmp_path_factory.mktemp("driver")
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").touch()
    # meshtune looks for NVRTC beside the runtime.
    for library in TOOLKIT.glob("lib/libnvrtc*"):
        (folder / library.name).symlink_to(library)
    flags = [
        "-std=c++17",
        "-O1",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-I",
        folder,
        "-I",
        TOOLKIT / "include",
    ]
    subprocess.run(
        ["c++", *flags, Path(__file__).with_name("mock_driver.cpp"), "-o", folder / "libcuda.so.1"], check=True
    )
    return {"LD_PRELOAD": folder / "libcuda.so.1", "XDG_CACHE_HOME": folder, "MOCK_TRACE": "trace"}


@pytest.fixture
def run(mock_driver, tmp_path):
    def run(command, *settings, family="llama", model=None, rows=8, ranks=1, code=0, **variables):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(MODELS[family] | {"model_type": family} | (model or {})))
        if any("train_tokens" in str(setting) for setting in settings):
            save_tokenizer(tmp_path / "model")
        rng = random.Random(1)
        answers = [rng.choices(range(1000), k=rng.randint(2, 400)) for _ in range(100)]
        write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * 30 + a, "labels": [-100] * 30 + a} for a in answers])
        usual = {"model.init": "random", "train.device": "cuda", "train.precision": "bf16", "data.max_length": 512}
        Job(tmp_path, usual | {"train.global_batch_size": rows})
        arguments = [command, *settings] if command == "doctor" else [command, "job.toml", *settings]
        launcher = ["mpirun", "-np", ranks] if ranks > 1 else []
        preload = ["env", *(f"{name}={value}" for name, value in (mock_driver | variables).items())]
        return execute([*launcher, *preload, BINARY, *arguments], tmp_path, code)

    return run


def trace(folder):
    return [line.split() for line in (folder / "trace.0").read_text().splitlines()]


def step_end_with(experts):
    """With experts in every layer, the balance loss and each expert's count of tokens come along."""
    return ["download", COMPUTE_STREAM, str(8 * (4 + LAYERS * experts))]


def last_step(folder, step_end=STEP_END):
    """The last step's trace. It starts where the previous update ends, so it has the gathers of the updated weights."""
    lines = trace(folder)
    *_, before, end = (index for index, line in enumerate(lines) if line == step_end)
    return lines[max(index for index in range(before) if lines[index][0] == "kernel") + 1 : end]


@dataclass
class Collective:
    verb: str
    stream: str
    elements: int
    # Whether the compute stream queued a matmul before it waited for this call.
    is_overlapped: bool


def collectives(step, verbs=COLLECTIVES):
    for index, (verb, stream, *details) in enumerate(step):
        if verb in verbs:
            done = next(line[2] for line in step[index:] if line[:2] == ["record", stream])
            if ["wait", COMPUTE_STREAM, done] in step:
                meanwhile = step[index : step.index(["wait", COMPUTE_STREAM, done])]
                yield Collective(verb, stream, int(details[0]), is_overlapped=any(map(is_matmul, meanwhile)))


def is_matmul(line):
    """libtorch's grouped product is a kernel of CUTLASS's."""
    return line[0] == "gemm" or (line[0] == "kernel" and "GroupProblemShape" in line[2])


def waits_during(step, step_end=STEP_END):
    """What the host waits for, from the step's first launch on."""
    work = step[step.index(step_end) :]
    work = work[next(index for index, line in enumerate(work) if line[0] in LAUNCHES) :]
    assert work[-1][0] == "host-waits"
    return [line[2] for line in work if line[0] == "host-waits"]


@pytest.mark.parametrize(
    ("family", "settings", "ranks", "capability"),
    [
        ("llama", [], 1, 90),
        ("llama", ["train.precision=fp32", "train.deterministic=true"], 1, 86),
        ("llama", ["train.precision=fp16"], 1, 75),
        ("mistral", ["train.kernels=reference"], 1, 90),
        ("mistral", ["lora.rank=8", "lora.dropout=0.1", "train.recompute=full"], 1, 90),
        ("llama", ["lora.train_tokens=a,b", "model.quantize=nf4", "parallel.zero=3"], 2, 90),
        ("opt", ["train.deterministic=true"], 1, 90),
        ("qwen3", ["parallel.tensor=2", "parallel.pipeline=2", "parallel.zero=1", "parallel.sequence=true"], 8, 90),
        ("qwen3_5_text", [], 1, 90),
        ("qwen3_5_text", ["lora.rank=8", "train.precision=fp16", "train.deterministic=true"], 1, 86),
        ("gemma4_text", ["parallel.tensor=2", "parallel.pipeline=2", "parallel.sequence=true"], 4, 90),
        ("olmo3", ["parallel.tensor=2"], 2, 90),
        *(
            (family, [], 1, 90)
            for family in ("gemma3_text", "phi3", "granite", "smollm3", "ministral3", "gpt2", "gpt_neox")
        ),
    ],
)
def test_the_host_waits_only_for_a_steps_result(run, tmp_path, family, settings, ranks, capability):
    run("train", "train.micro_batch_tokens=500", *settings, family=family, ranks=ranks, MOCK_CAPABILITY=capability)
    assert waits_during(last_step(tmp_path)) == ["pageable"]


@pytest.mark.parametrize(
    ("family", "settings", "ranks", "capability", "waits_per_layer"),
    [
        ("qwen3_moe", ["train.balance_loss=0.01"], 1, 90, 0),
        ("gpt_oss", ["lora.rank=6", "model.quantize=nf4", "train.recompute=full"], 1, 90, 0),
        ("glm4_moe", ["train.deterministic=true", "parallel.zero=3"], 2, 90, 0),
        ("qwen3_5_moe_text", ["parallel.expert=2", "train.recompute=full"], 2, 90, 1),
        ("gpt_oss", ["parallel.expert=2", "parallel.tensor=2", "train.precision=fp16"], 4, 90, 1),
        # An A100 has no grouped kernel, so the host must learn each expert's rows.
        ("qwen3_moe", ["train.recompute=full"], 1, 80, 1),
    ],
)
def test_a_layer_of_experts_waits_at_most_once(run, tmp_path, family, settings, ranks, capability, waits_per_layer):
    run("train", "train.micro_batch_tokens=4096", *settings, family=family, ranks=ranks, MOCK_CAPABILITY=capability)
    step_end = step_end_with(8)
    # A download to pageable memory is traced as two waits: the copy, and then the stream.
    waits = waits_during(last_step(tmp_path, step_end), step_end)
    assert waits == ["pageable", "stream"] * LAYERS * waits_per_layer + ["pageable"]


@pytest.mark.parametrize("settings", [[], ["lora.rank=8", "model.quantize=nf4"]], ids=["full", "qlora"])
def test_launches_do_not_grow_with_the_experts(run, tmp_path, settings):
    def launches(experts):
        run("bench", *settings, family="qwen3_moe", model={"num_experts": experts})
        return sum(line[0] in LAUNCHES for line in last_step(tmp_path, step_end_with(experts)))

    assert launches(8) == launches(64)


@pytest.mark.parametrize(("family", "hidden_per_layer"), [("qwen3_moe", 0), ("qwen3_5_moe_text", 2)])
def test_tokens_travel_while_the_shared_expert_is_computed(run, tmp_path, family, hidden_per_layer):
    run("bench", "parallel.expert=2", "train.micro_batch_tokens=4096", family=family, ranks=2)
    step = last_step(tmp_path, step_end_with(8))
    # The mock's counts are all zero, which means that every token goes to the last rank. Rank 0 sends it the rows in
    # the forward pass, and their gradients in the backward pass.
    rows = [call for call in collectives(step, ["send"]) if call.elements % SIZES["hidden_size"] == 0]
    assert len(rows) >= 2 * LAYERS and sum(call.is_overlapped for call in rows) == hidden_per_layer * LAYERS


def test_the_experts_of_gpu_check_run(mock_driver, tmp_path, monkeypatch):
    preload = " ".join(f"{name}={value}" for name, value in mock_driver.items())
    (tmp_path / "meshtune").write_text(f'#!/bin/sh\n{preload} exec {BINARY} "$@"\n')
    (tmp_path / "meshtune").chmod(0o755)
    monkeypatch.setattr(node, "BIN", tmp_path)
    # This GPU's losses are all zero, so there is no use in a CPU's.
    monkeypatch.setattr(training.Trainer, "follows_cpu", train_and_count_steps)
    # Two layers of narrower experts, and a smaller vocabulary, spare the host drawing 3 billion weights.
    smaller = {"num_hidden_layers": 2, "moe_intermediate_size": 32, "vocab_size": 1003}
    benchmark = replace(benchmarks.EXPERTS, model=benchmarks.EXPERTS.model | smaller)
    report = Report()
    with (tmp_path / "log").open("w") as log:
        gpu = node.Node(on_gpu=True, scratch=tmp_path, log=log)
        parts.experts(report, training.Trainer(gpu))
        assert len(report.outcomes) > 10 and not report.failures(), report.table()
        job = models.write_model(gpu.new_folder(), benchmark.model)
        assert benchmarks.time_meshtune(gpu, benchmark, job)["flops_per_s"] > 0


def train_and_count_steps(trainer, family, precision, settings):
    assert len(trainer.train(family, settings | {"train.precision": precision}).column("loss")) == models.STEPS
    return "it ran"


@pytest.mark.parametrize(("settings", "max_launches"), [([], 42), (["lora.rank=16"], 76)])
def test_a_layer_takes_few_launches(run, tmp_path, settings, max_launches):
    def launches(layers, rows):
        run("bench", "train.micro_batch_tokens=512", *settings, model={"num_hidden_layers": layers}, rows=rows)
        return sum(line[0] in LAUNCHES for line in last_step(tmp_path))

    assert 0 < (launches(3, 2) - launches(3, 1)) - (launches(2, 2) - launches(2, 1)) <= max_launches


def test_delta_rule_launches_do_not_grow_with_the_rows_or_their_length(run, tmp_path):
    def launches(rows, length):
        run("bench", "train.micro_batch_tokens=4096", f"data.max_length={length}", family="qwen3_5_text", rows=rows)
        return sum(line[0] in LAUNCHES for line in last_step(tmp_path))

    assert launches(2, 100) == launches(40, 100) == launches(2, 2000)


def test_heads_of_512_never_hold_a_whole_score_matrix(run):
    def peak(length):
        settings = [f"data.max_length={length}", f"train.micro_batch_tokens={length}", "train.max_steps=1"]
        return json.loads(run("bench", *settings, family="gemma4_text", rows=1).stdout)["peak_memory_bytes"]

    # The four heads' scores of the longer row would take 8 GiB in bf16.
    assert peak(32_768) < 8 * peak(4096)


def test_one_long_row_among_many_short_ones_takes_no_more_memory_than_planned(run, tmp_path):
    write_rows(tmp_path / "uneven.jsonl", [{"input_ids": [7] * length} for length in [4000, *[20] * 200]])
    settings = ["data.train=uneven.jsonl", "data.max_length=4000", "train.micro_batch_tokens=8192", "train.max_steps=1"]
    sizes = {"family": "gemma4_text", "rows": 201}
    planned = json.loads(run("plan", *settings, "--ranks", 1, "--json", **sizes).stdout)["peak_memory_bytes"]
    run("train", *settings, **sizes)
    (step,) = Run(tmp_path / "run").records("loss")
    assert step["peak_memory_bytes"] <= planned


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "gpt_oss", "qwen3_5_moe_text"])
def test_the_plan_holds_for_the_newer_kinds_of_layer(run, tmp_path, family):
    write_rows(tmp_path / "full.jsonl", [{"input_ids": [7] * 512}] * 16)
    settings = ["train.micro_batch_tokens=8192", "train.max_steps=1"]
    planned = json.loads(
        run("plan", *settings, "data.train=full.jsonl", "--ranks", 1, "--json", family=family, rows=16).stdout
    )
    measured = json.loads(run("bench", *settings, family=family, rows=16).stdout)
    assert measured["peak_memory_bytes"] <= planned["peak_memory_bytes"] < 1.3 * measured["peak_memory_bytes"]


def test_zero_3_overlaps_communication_with_matmuls(run, tmp_path):
    run("bench", "parallel.zero=3", ranks=2)
    exposed = [call.verb for call in collectives(last_step(tmp_path)) if not call.is_overlapped]
    # The gathers of the embedding and of the first layer are exposed, because an embedding lookup has no matmul to
    # overlap with. So are the reductions of the same two gradients, and the sum of the step's totals.
    assert exposed == ["all-gather"] * 2 + ["reduce-scatter"] * 2 + ["all-reduce"]


def test_zero_1_overlaps_reductions_with_the_next_layers_matmuls(run, tmp_path):
    run("bench", ranks=2)
    reductions = [call for call in collectives(last_step(tmp_path)) if call.verb == "reduce-scatter"]
    assert sum(call.is_overlapped for call in reductions) >= LAYERS - 1


def test_products_that_cannot_affect_the_result_are_skipped(run, tmp_path):
    def sizes(*settings, to):
        """The three sizes of each product with the MLP's fused gate and up weights, or with their gradient."""
        run("train", "train.max_steps=2", f"output.dir={to}", *settings)
        products = [[*map(int, line[2:5])] for line in last_step(tmp_path) if line[0] == "gemm"]
        step = json.loads((tmp_path / to / "metrics.jsonl").read_text().splitlines()[-1])
        return [product for product in products if 2 * GATED["intermediate_size"] in product], step

    products, step = sizes("train.share_prefix=false", to="full")
    counts = [sum(step[tokens] in product for product in products) for tokens in ("computed_tokens", "label_tokens")]
    assert counts == [3 * (LAYERS - 1), 3]
    # Every layer runs its forward pass, and only the last layer runs its backward pass.
    products, _ = sizes(f"lora.targets=layers.{LAYERS - 1}.self_attn.v_proj", to="lora")
    assert len(products) == LAYERS + 1


def test_a_job_that_cannot_fit_is_warned_of(run):
    warning = "likely to run out of memory"
    assert warning not in run("bench").stderr
    assert warning in run("bench", MOCK_MEMORY_MIB=100).stderr


def micro_batch_tokens(log):
    return int(re.search(r"micro-batches of up to (\d+) tokens", log)[1])


@pytest.mark.parametrize("split", ["train", "validation"])
def test_the_plan_holds_for_the_fullest_step(run, tmp_path, split):
    # The long rows all come in the first step.
    write_rows(tmp_path / "uneven.jsonl", [{"input_ids": [7] * length} for length in [500] * 16 + [8] * 300])
    write_rows(tmp_path / "short.jsonl", [{"input_ids": [7] * 8}] * 16)
    settings = ["data.train=short.jsonl", f"data.{split}=uneven.jsonl", "data.shuffle=false", "train.max_steps=1"]
    settings += ["train.validate_first=true"] if split == "validation" else []
    sizes = {"model": {"intermediate_size": 16_384}, "rows": 16}
    planned = json.loads(run("plan", *settings, "--ranks", 1, "--json", **sizes).stdout)["peak_memory_bytes"]
    run("train", *settings, **sizes)
    (step,) = Run(tmp_path / "run").records("loss")
    assert step["peak_memory_bytes"] <= planned < 1.3 * step["peak_memory_bytes"]


def test_a_resume_keeps_its_micro_batches_unless_they_no_longer_fit(run):
    def resumed(step, mebibytes):
        sizes = {"model": {"intermediate_size": 4096}, "rows": 48, "MOCK_MEMORY_MIB": mebibytes}
        log = run("train", "train.epochs=9", "--stop-after", step, code=75, **sizes).stderr
        assert "likely to run out of memory" not in log
        return micro_batch_tokens(log)

    on_large = resumed(1, 8000)
    on_small = resumed(2, 1200)
    on_large_again = resumed(3, 8000)
    assert on_large > on_small == on_large_again


def test_cpu_nodes_with_and_without_a_driver_choose_one_micro_batch_size(mock_driver, job):
    # A node with a driver loads more libraries, and this memory leaves no room for them.
    settings = ["train.global_batch_size=19", "train.max_steps=1", "data.train=long.jsonl"]
    write_rows(job.folder / "long.jsonl", [{"input_ids": [7] * 100}] * 19)
    plan = json.loads(job.command("plan", *settings, "--ranks", 2, "--json").stdout)
    (job.folder / "meminfo").write_text(f"MemTotal: {2 * plan['peak_memory_bytes'] // 1024 + 1000} kB\n")
    train = [BINARY, "train", "job.toml", *settings]
    with_driver = ["env", *(f"{name}={value}" for name, value in mock_driver.items())]
    ranks = ["mpirun", "-np", 1, *train, ":", "-np", 1, *with_driver, *train]
    log = execute(with_mount("meminfo /proc/meminfo", ranks), job.folder).stderr
    assert micro_batch_tokens(log) < plan["micro_batch_tokens"]


def test_tensor_sums_wait_for_no_queue_of_gathers(run, tmp_path):
    run("bench", "parallel.zero=1", "parallel.tensor=2", ranks=4)
    calls = list(collectives(last_step(tmp_path)))
    # Only the gathers of the embedding and of the first layer come before the first sum.
    assert [call.verb for call in calls[:3]] == ["all-gather", "all-gather", "all-reduce"]
    tensor_stream = calls[2].stream
    assert sum(call.is_overlapped for call in calls if call.stream == tensor_stream) == 2 * LAYERS


def test_uneven_rows_do_not_fragment_gpu_memory(run, tmp_path):
    def held_over_used(**variables):
        folder = f"run{len(variables)}"
        settings = ["train.max_steps=12", "train.epochs=9", "train.share_prefix=false", f"output.dir={folder}"]
        run("train", *settings, model={"intermediate_size": 4096}, rows=48, **variables)
        used = json.loads((tmp_path / folder / "metrics.jsonl").read_text().splitlines()[-1])["peak_memory_bytes"]
        return max(int(line[2]) for line in trace(tmp_path) if line[0] == "allocate") / used

    assert held_over_used() < 1.15
    assert held_over_used(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:False") > 1.5


def test_bench_shows_a_gpu_that_waits_for_the_host(run):
    def idle_share(status):
        done = run("bench", "train.micro_batch_tokens=512", MOCK_STREAM_STATUS=status)
        return json.loads(done.stdout)["gpu_idle_share"]

    assert idle_share(0) > 0.5 and idle_share(NOT_READY) == 0


def test_a_failed_gpu_ends_the_job(run):
    log = run("bench", ranks=2, code=1, MOCK_EVENT_STATUS=ILLEGAL_ADDRESS).stderr
    assert "work on the GPU has failed" in only_error(log)


def test_nccl_may_not_return_before_it_has_queued_a_call(run):
    assert "NCCL_COMM_BLOCKING=0" in only_error(run("bench", ranks=2, code=2, NCCL_COMM_BLOCKING=0).stderr)


def test_an_adapter_is_gathered_before_its_frozen_weights(run, tmp_path):
    run("bench", "parallel.zero=3", "lora.rank=8", ranks=2)
    sizes = [int(line[2]) for line in last_step(tmp_path) if line[0] == "all-gather"]
    # The embedding has no adapter, and then come the layers.
    adapter, frozen = sizes[1:3]
    assert adapter < frozen / 10 and sizes[1 : 1 + 2 * LAYERS] == [adapter, frozen] * LAYERS


@pytest.mark.parametrize(
    ("launch", "words"), [("MOCK_ISOLATED", "--gpu-bind=none"), ("MOCK_SLICES", "MIG slices of one GPU")]
)
def test_gpus_that_nccl_cannot_join_are_refused_before_the_run_starts(run, tmp_path, launch, words):
    assert words in only_error(run("train", ranks=2, code=2, **{launch: 1}).stderr)
    assert not (tmp_path / "run").exists()


def test_pytorch_for_cuda_12_trains_on_driver_535(run, mock_driver, tmp_path):
    assert "build for CUDA 12" in only_error(run("train", code=2, MOCK_DRIVER=12020).stderr)

    # These folders imitate CUDA 12's wheels, with CUDA 13's NVRTC under CUDA 12's file name.
    runtime = tmp_path / "nvidia/cuda_runtime/lib"
    nvrtc = tmp_path / "nvidia/cuda_nvrtc/lib"
    runtime.mkdir(parents=True)
    nvrtc.mkdir(parents=True)
    (nvrtc / "libnvrtc.so.12").symlink_to(TOOLKIT / "lib/libnvrtc.so.13")
    for library in TOOLKIT.glob("lib/libnvrtc-builtins.so*"):
        (nvrtc / library.name).symlink_to(library)
    preload = shutil.copy(mock_driver["LD_PRELOAD"], runtime)
    run("train", "train.max_steps=2", MOCK_DRIVER=12020, MOCK_RUNTIME=12080, LD_PRELOAD=preload)
    assert any(line[0] == "gemm" for line in last_step(tmp_path))


def test_a_toolkit_on_the_library_path_is_not_taken_for_pytorchs_libraries(run, tmp_path):
    stubs = tmp_path / "stubs"
    stubs.mkdir()
    source = "".join(f"int {name}() {{ return {STUB_LIBRARY}; }}" for name in ("cuDriverGetVersion", "nvrtcVersion"))
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", stubs / "libcuda.so"], input=source.encode(), check=True
    )
    for name in ("libnvrtc.so", "libnccl.so"):
        shutil.copy(stubs / "libcuda.so", stubs / name)
    run("bench", ranks=2, LD_LIBRARY_PATH=stubs)
    assert {"gemm", "all-reduce"} <= {line[0] for line in trace(tmp_path)}

    # Under the driver's own name, the stub hides the driver from PyTorch too.
    shutil.copy(stubs / "libcuda.so", stubs / "libcuda.so.1")
    settings = ["train.device=auto", "train.precision=fp32", "train.max_steps=1", "data.max_length=40"]
    log = run("train", *settings, rows=1, LD_LIBRARY_PATH=stubs, LD_PRELOAD="").stderr
    assert f"running on CPUs, as {stubs}/libcuda.so.1 is a CUDA toolkit's stub" in log


@pytest.mark.parametrize("network", ["Socket", "AWS Libfabric"])
def test_doctor_names_nccls_network(run, network):
    # It fails, as this GPU computes nothing.
    done = run("doctor", ranks=2, code=1, MOCK_NETWORK=network, NCCL_DEBUG="VERSION")
    assert re.search(rf"NCCL's network between nodes\n  {network}  on \S+\n\n", done.stdout), done.stdout
    assert ("plain TCP" in done.stderr) == (network == "Socket")
    assert done.stderr.count("NCCL says: no adapter") == 1


def test_doctor_keeps_nccls_warnings_when_connecting_fails(run):
    done = run("doctor", ranks=2, code=1, MOCK_NETWORK="Socket", MOCK_CONNECT_STATUS=2, NCCL_DEBUG="WARN")
    assert "connecting in the" in done.stderr and "NCCL says: no adapter" in done.stderr
