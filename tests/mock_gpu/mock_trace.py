"""Reads the mock driver's trace, in which each line is a call, its stream and its details."""

from dataclasses import dataclass

from mock_models import LAYERS

COMPUTE_STREAM = "0"
LAUNCHES = ("kernel", "gemm", "copy", "fill", "upload")
COLLECTIVES = ("all-reduce", "reduce-scatter", "all-gather")
# A step ends by downloading three fp64 values: the loss, the count of correct predictions and the squared norm.
STEP_END = ["download", COMPUTE_STREAM, "24"]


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
    waited_at = {line[2]: index for index, line in reversed([*enumerate(step)]) if line[:2] == ["wait", COMPUTE_STREAM]}
    for index, (verb, stream, *details) in enumerate(step):
        if verb in verbs:
            done = next(step[at][2] for at in range(index, len(step)) if step[at][:2] == ["record", stream])
            if done in waited_at:
                meanwhile = step[index : waited_at[done]]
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


def bytes_sent(step, ranks, verbs=(*COLLECTIVES, "send")):
    """What this rank sends if all its groups have this many `ranks`, and each collective is a ring."""
    copies = {"all-reduce": 2 * (ranks - 1) / ranks, "reduce-scatter": ranks - 1, "all-gather": ranks - 1, "send": 1}
    calls = [(verb, details) for verb, _, *details in step if verb in verbs]
    return sum(copies[verb] * int(size[0]) * (int(size[2]) if "of" in size else 1) for verb, size in calls)
