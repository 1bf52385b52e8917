"""Each top-level module uses only those before it, as docs/architecture.md says."""

import re
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"
ORDER = [
    *("error", "logging", "random", "files", "pickle"),
    *("config", "device", "mesh", "comm", "ops", "hub", "remote", "data", "model", "objective"),
    *("parallel", "optim", "checkpoint", "plan", "run_dir", "train", "report", "cli"),
]


def modules_used(text, depth):
    """The first names of the paths that start at the crate's root, in a file that lies `depth` modules below it."""
    code = re.sub(r"//.*", "", text)
    for root in re.finditer(rf"\b(?:crate::|(?:super::){{{depth},}})", code):
        nesting, is_first = 0, True
        for token in re.findall(r"\w+|[{},]", code[root.end() :].partition(";")[0]):
            nesting += {"{": 1, "}": -1}.get(token, 0)
            if is_first and token in ORDER:
                yield token
            if nesting == 0:
                break
            is_first = nesting == 1 and token in "{,"


def test_every_way_to_name_a_module_is_seen():
    text = "use crate::{cli, data::{config, mesh}, hub::X};\n// crate::ops\nf(crate::train::g(a, comm)); super::optim;"
    assert list(modules_used(text, depth=1)) == ["cli", "data", "hub", "train", "optim"]
    assert "optim" not in modules_used(text, depth=2)


def test_imports_run_one_way():
    assert sorted(ORDER) == sorted(re.findall(r"^mod (\w+);", (SOURCE / "lib.rs").read_text(), re.MULTILINE))
    backwards = []
    for file in SOURCE.rglob("*.rs"):
        parts = [part for part in file.relative_to(SOURCE).with_suffix("").parts if part != "mod"]
        if parts[0] in ORDER:
            later = ORDER[ORDER.index(parts[0]) + 1 :]
            backwards += [f"{file}: {used}" for used in modules_used(file.read_text(), len(parts)) if used in later]
    assert backwards == []
