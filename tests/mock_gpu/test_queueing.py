"""What a step queues on the GPU, what overlaps, and where the host waits."""

import json

import pytest
from mock_models import GATED, LAYERS, SIZES
from mock_trace import LAUNCHES, collectives, last_step, step_end_with, waits_during

NOT_READY = 600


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
        ("qwen3_5_text", ["parallel.context=2", "train.recompute=offload"], 2, 90),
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


def test_tensor_sums_wait_for_no_queue_of_gathers(run, tmp_path):
    run("bench", "parallel.zero=1", "parallel.tensor=2", ranks=4)
    calls = list(collectives(last_step(tmp_path)))
    # Only the gathers of the embedding and of the first layer come before the first sum.
    assert [call.verb for call in calls[:3]] == ["all-gather", "all-gather", "all-reduce"]
    tensor_stream = calls[2].stream
    assert sum(call.is_overlapped for call in calls if call.stream == tensor_stream) == 2 * LAYERS


def test_bench_shows_a_gpu_that_waits_for_the_host(run):
    def idle_share(status):
        done = run("bench", "train.micro_batch_tokens=512", MOCK_STREAM_STATUS=status)
        return json.loads(done.stdout)["gpu_idle_share"]

    assert idle_share(0) > 0.5 and idle_share(NOT_READY) == 0


def test_an_adapter_is_gathered_before_its_frozen_weights(run, tmp_path):
    run("bench", "parallel.zero=3", "lora.rank=8", ranks=2)
    sizes = [int(line[2]) for line in last_step(tmp_path) if line[0] == "all-gather"]
    # The embedding has no adapter, and then come the layers.
    adapter, frozen = sizes[1:3]
    assert adapter < frozen / 10 and sizes[1 : 1 + 2 * LAYERS] == [adapter, frozen] * LAYERS
