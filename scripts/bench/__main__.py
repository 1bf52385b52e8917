"""Measures meshtune beside its peers, by default on SmolLM2-135M-Instruct and GSM8K, 8 rows a step, in fp32.

Contestants run in turn, each in a process of its own, and the figures are medians. Peak memory is that of the largest
process. Exits 1 if the contestants' losses or token counts differ.
"""

import argparse
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from . import contestants, curves, dpo, layout, long_rows, plan, recurrence, rounds, save, scaling, unpacking
from .job import MIXTURE_MODEL, MODEL, ROWS_PER_STEP, STEPS, Job
from .shapes import SHAPES


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).absolute()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)

    def add(
        name: str, purpose: str, *, steps: int = 0, rounds: int = 0, only: list[str] | None = None, model: str = MODEL
    ) -> argparse.ArgumentParser:
        command = benchmarks.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(steps=STEPS, earlier=None)
        command.add_argument("data", type=existing_file, help="GSM8K's train.jsonl")
        command.add_argument("--model", default=model, help="a folder or hub id, of the same family as %(default)s")
        command.add_argument("--cores", type=positive, default=2, help="default: 2")
        command.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="for meshtune")
        if steps:
            command.add_argument("--steps", type=positive, default=steps, help="default: %(default)s")
        if rounds:
            command.add_argument("--rounds", type=positive, default=rounds, help="default: %(default)s")
        if only:
            names = f"the ones to run, of {', '.join(only)} (default: all)"
            if name in contestants.BENCHMARKS:
                command.add_argument(
                    "--earlier", type=existing_file, help="another meshtune, to run in the same rounds"
                )
            command.add_argument("--only", nargs="+", choices=only, default=only, metavar="NAME", help=names)
        return command

    names = {benchmark: [*entrants] for benchmark, entrants in contestants.BENCHMARKS.items()}
    suffixes = "(-2, -zero3, -tensor2, fsdp2: on two ranks; -rows: one row a pass; -held: and unsharded in a step)"
    add(
        "train",
        f"a full fine-tune, and its share of a matmul's FLOP/s {suffixes}",
        steps=STEPS,
        rounds=3,
        only=names["train"],
    )
    add("lora", "the same with LoRA rank 16 on all projections", steps=STEPS, rounds=3, only=names["lora"])
    add("qlora", "that LoRA on a base in NF4", steps=STEPS, rounds=3, only=names["qlora"])
    add("qwen3.5", "a full fine-tune of a third of Qwen3.5-0.8B's shape", steps=STEPS, rounds=3, only=names["qwen3.5"])
    add("gemma3", "a full fine-tune of Gemma 3 270M's shape", steps=STEPS, rounds=3, only=names["gemma3"])
    purpose = "a full fine-tune of a quarter of Granite 1B-A400M's shape, and its share of a matmul's FLOP/s"
    add("experts", purpose, steps=STEPS, rounds=3, only=names["experts"])
    purpose = "Granite 1B-A400M with LoRA rank 16 on attention (the peers that pack a step's rows need 18 GiB)"
    add("experts-lora", purpose, steps=STEPS, rounds=3, only=names["experts-lora"], model=MIXTURE_MODEL)
    add("recurrence", "delta-rule layers at ten times the row length", rounds=3)
    add("prefix", "a 1,000-token system prompt on every row, shared or not", steps=1, rounds=3, only=names["prefix"])

    purpose = "one long row under full recomputation, on one rank and on two context ranks"
    command = add("long-rows", purpose, rounds=2, only=[*long_rows.contestants(long_rows.LENGTH)])
    command.add_argument("--length", type=positive, default=long_rows.LENGTH, help="default: %(default)s")

    purpose = "one epoch of DPO (trl-pairs: one pair a pass, scored ahead; trl-batch: a step a pass, with two models)"
    command = add("dpo", purpose, steps=dpo.STEPS, rounds=2, only=[*dpo.CONTESTANTS])
    command.add_argument("--prompt-tokens", type=positive, default=0, help="lengthens each prompt to about this many")
    command = add("dpo-curves", "the reward accuracy on held-out pairs, beside TRL's", steps=dpo.CURVE_STEPS)
    command.add_argument("test", type=existing_file, help="GSM8K's test.jsonl")
    command.add_argument("--test-pairs", type=positive, default=dpo.TEST_PAIRS, help="default: %(default)s")

    command = add("prepare", "tokenizing the file, repeated", rounds=3, only=names["prepare"])
    command.add_argument("--repeat", type=positive, default=20, help="copies of the file (default: 20)")
    growth = "meshtune runs once more on this many times the data, for its memory (default: 10; 1: no run)"
    command.add_argument("--growth", type=positive, default=10, help=growth)

    command = add("unpacking", "tokenizing a gzip file, and ten times as much", rounds=3)
    command.add_argument("--repeat", type=positive, default=3, help="copies of the file (default: 3)")

    add("layout", "the layout of parallel.auto against all others, on two ranks and three models", steps=3, rounds=3)

    add("save", "the time for which training is blocked at a checkpoint", rounds=3, only=names["save"])
    command = add(
        "save-cost", "all the time that a checkpoint costs, and the memory of loading, resuming and exporting"
    )
    command.add_argument("--saves", type=positive, default=4, help="each takes three steps (default: 4)")

    add("plan", "predicted against measured memory on seven layouts, and the time to plan for 512 GPUs")

    command = add("scaling", "ten times the rows of a step, and ten times their length", rounds=1)
    command.add_argument(
        "--rows", type=positive, default=ROWS_PER_STEP, help="in the usual step (default: %(default)s)"
    )

    command = add(
        "curves",
        "the loss curves of one fine-tune on two ranks and by transformers",
        steps=curves.STEPS,
        only=[*curves.SIDES],
    )
    command.add_argument("test", type=existing_file, help="GSM8K's test.jsonl")
    command.add_argument(
        "--to", type=Path, required=True, help="keeps the results; a side that has one is not run again"
    )
    command.add_argument("--test-rows", type=positive, default=curves.TEST_ROWS, help="default: %(default)s")

    # Options may also stand before the benchmark's name.
    words = sys.argv[1:]
    at = next((at for at, word in enumerate(words) if word in benchmarks.choices), 0)
    arguments = parser.parse_args(words[at:] + words[:at])
    if arguments.cores > len(os.sched_getaffinity(0)):
        parser.error(f"only {len(os.sched_getaffinity(0))} cores are available: lower --cores")
    if arguments.benchmark in ("train", "lora", "qlora", "experts-lora", *SHAPES) and arguments.steps < 2:
        parser.error("the first step is not timed, so --steps must be at least 2")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
    if arguments.benchmark != "curves":
        # The variable would limit meshtune, but not its peers, to fewer threads than --cores.
        os.environ.pop("OMP_NUM_THREADS", None)
    with TemporaryDirectory(prefix="meshtune-benchmark-") as temporary:
        folder = getattr(arguments, "to", Path(temporary)).absolute()
        job = Job(arguments.model, arguments.data, folder, arguments.steps, tuple(arguments.set), arguments.earlier)
        match arguments.benchmark:
            case "train" | "lora" | "experts-lora" | "prefix":
                rounds.train(job, arguments.benchmark, arguments.only, arguments.rounds)
            case "qlora":
                rounds.qlora(job, arguments.only, arguments.rounds)
            case "qwen3.5" | "gemma3" | "experts":
                rounds.shape(job, arguments.benchmark, arguments.only, arguments.rounds)
            case "recurrence":
                recurrence.run(job, arguments.rounds)
            case "long-rows":
                long_rows.run(job, arguments.only, arguments.rounds, arguments.length)
            case "dpo":
                dpo.run(job, arguments.only, arguments.rounds, arguments.prompt_tokens)
            case "dpo-curves":
                dpo.curves(job, arguments.test, arguments.test_pairs)
            case "prepare":
                rounds.prepare(job, arguments.only, arguments.rounds, arguments.repeat, arguments.growth)
            case "unpacking":
                unpacking.run(job, arguments.repeat, arguments.rounds)
            case "layout":
                layout.run(job, arguments.rounds)
            case "save":
                rounds.compete(job, "save", arguments.only, arguments.rounds)
            case "save-cost":
                save.run(job, arguments.saves)
            case "plan":
                plan.run(job)
            case "scaling":
                scaling.run(job, arguments.rows, arguments.rounds)
            case "curves":
                curves.run(job, arguments.test, arguments.test_rows, arguments.only)


if __name__ == "__main__":
    main()
