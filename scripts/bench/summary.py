"""Turns the contestants' runs into a table, ratios, and a verdict on whether they all did the same work."""

from statistics import median

from .job import Result

Runs = dict[str, list[Result]]
GIB = 2**30
# The expected losses have four decimals, and the order of fp32 sums moves the last by one.
TOLERANCE = 2e-4


def seconds(results: list[Result]) -> float:
    return median(result.seconds for result in results)


def memory(results: list[Result]) -> float:
    return median(result.peak_memory_bytes for result in results)


def table(runs: Runs) -> list[str]:
    lines = [f"{'median':<12}{'seconds':>9}{'tokens/s':>11}{'(range)':>20}{'peak GiB':>10}"]
    for name, results in runs.items():
        speeds = [result.tokens / result.seconds for result in results if result.tokens]
        speed, spread = (f"{median(speeds):.1f}", f"({min(speeds):.0f} to {max(speeds):.0f})") if speeds else ("", "")
        lines.append(f"{name:<12}{seconds(results):>9.3f}{speed:>11}{spread:>20}{memory(results) / GIB:>10.2f}")
    return lines


def ratios(runs: Runs) -> list[str]:
    ours = [name for name in runs if name.startswith("meshtune")]
    lines = []
    for name, other in ((name, other) for name in ours for other in runs if other not in ours):
        time = seconds(runs[name]) / seconds(runs[other])
        speed = f"{1 / time:.2f}x the speed, " if any(result.tokens for result in runs[name]) else ""
        size = memory(runs[name]) / memory(runs[other])
        lines.append(f"{name} / {other}: {speed}{time:.2f}x the time, {size:.2f}x the peak memory")
    return lines


def disagreements(runs: Runs, expected_losses: list[float]) -> list[str]:
    """Compares every run's first losses with those expected and with each other's, and their token counts."""
    everyone = [(name, result) for name, results in runs.items() for result in results]
    first_name, first = everyone[0]
    count = len(expected_losses)
    problems = []
    for name, result in everyone:
        if result.tokens != first.tokens:
            problems.append(f"{name} handled {result.tokens} tokens and {first_name} {first.tokens}")
        for source, wanted in (("the standard job", expected_losses), (first_name, first.losses[:count])):
            got = result.losses[:count]
            if len(got) != len(wanted) or not all(abs(a - b) <= TOLERANCE for a, b in zip(got, wanted, strict=True)):
                problems.append(f"{name} gave the losses {got} and {source} {wanted}")
    return list(dict.fromkeys(problems))
