"""Writes sbatch.jsonl: requests for cluster jobs, each answered by the sbatch command that makes it."""

import json
import random
from pathlib import Path

ROWS = 400
SYSTEM = "Answer with one command."
OPENINGS = ["Run {}", "Submit {}", "Please queue {}", "I need to run {}", "Start {}", "Launch {}", "Schedule {}"]
SCRIPTS = ["train", "align", "render", "climate", "fold", "solve", "index", "survey", "mesh", "sample", "fit", "scan"]
NUMBERS = {2: "two", 3: "three", 4: "four", 6: "six", 8: "eight", 12: "twelve", 16: "sixteen"}
DURATIONS = {
    "ten minutes": "10:00",
    "half an hour": "30:00",
    "45 minutes": "45:00",
    "an hour": "1:00:00",
    "90 minutes": "1:30:00",
    "two hours": "2:00:00",
    "6 hours": "6:00:00",
    "half a day": "12:00:00",
    "a day": "1-0",
    "three days": "3-0",
    "a week": "7-0",
}


def resources(draw: random.Random) -> list[tuple[str, str]]:
    """Each resource as a person asks for it and as sbatch takes it, in the order of the answers."""

    def counted(flag: str, *phrases: str) -> tuple[str, str]:
        number = draw.choice(list(NUMBERS))
        return draw.choice(phrases).format(draw.choice([number, NUMBERS[number]])), flag.format(number)

    queue = draw.choice(["debug", "long", "shared", "large"])
    duration = draw.choice(list(DURATIONS))
    memory = draw.choice([8, 16, 32, 64, 128])
    return [
        (draw.choice([f"in the {queue} queue", f"on the {queue} partition"]), f"--partition={queue}"),
        counted("--nodes={}", "on {} nodes", "across {} machines"),
        counted("--gpus={}", "with {} GPUs", "using {} graphics cards"),
        (draw.choice([f"with {memory} GB of memory", f"using {memory} gigs of RAM"]), f"--mem={memory}G"),
        (draw.choice([f"for {duration}", f"for at most {duration}"]), f"--time={DURATIONS[duration]}"),
        counted("--array=1-{}", "as an array of {} tasks", "{} times over"),
    ]


def conversation(draw: random.Random) -> list[dict[str, str]]:
    script, offered = f"{draw.choice(SCRIPTS)}.sh", resources(draw)
    asked = draw.sample(offered, draw.choice([2, 3, 3, 4]))
    request = " ".join([draw.choice(OPENINGS).format(script), *(phrase for phrase, _ in asked)])
    command = " ".join(["sbatch", *(flag for phrase, flag in offered if (phrase, flag) in asked), script])
    turns = {"system": SYSTEM, "user": f"{request}.", "assistant": command}
    return [{"role": role, "content": content} for role, content in turns.items()]


def lines() -> str:
    draw = random.Random(0)
    return "".join(json.dumps({"messages": conversation(draw)}) + "\n" for _ in range(ROWS))


if __name__ == "__main__":
    Path(__file__).with_name("sbatch.jsonl").write_text(lines())
