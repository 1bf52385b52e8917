"""Templates give the text that they give in transformers, and a runaway one is refused."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import h5py
import pytest
from launch import BINARY, Job, execute, only_error, write_rows
from tiny import save_model, save_tokenizer

VALUES = {
    "reals": [1e-7, 1e-4, 0.1, -0.0, 2.0, 1e15, 1e16, 1.5e300, 123456789.125],
    "texts": ["it's", 'say "it\'s"', "a\\b\n\t\r\0\x7f", "é東😀\xa0\xad\u200b\u2028\U000e0001"],
    "schema": {"type": "array", "items": {"minimum": 1e-7}, "keys": [True, [], {}]},
}
EXPRESSIONS = [
    *(f"{value}{way}" for value in [*VALUES, "reals[0]", "1e-7"] for way in ["", " | string", " ~ ''", " | trim"]),
    *["reals | join(' ')", "[schema, none] | join", "[schema] | join(attribute='type')", "reals[1:3]", "(1,)"],
    *["(1e-7, 'a')", "reals + [1e-9]", "schema | dictsort", "schema.items() | list", "schema.keys() | list"],
    *["'%s %s' % (reals[0], texts)", "'%s|%5.2f' | format(reals[6], 1)", "'{} {}'.format(reals[0], reals)"],
    *["'%(type)s' % schema", "reals[0] | upper", "reals[0] | replace('e', 'E')", "reals[1:] is sequence"],
    *["[7 % 3, -7 % 3, 7 % -3, 7.5 % -2, -7.5 % 2, 6 % -3]", "2 * 3 ** 2 * -1 ~ 1", "'ab' | center(7)"],
    *["reals.index(0.1)", "[1, 2, 1].index(1, 1)", "reals[1:].count(2)", "texts.copy()", "schema.copy()"],
    *["schema.get('absent')", "schema.get('absent', 1)", "'a b c'.split(maxsplit=1)", "'a,b'.rsplit(sep=',')"],
    *["'a\\nb' | indent(2, true)", "'-'.join(texts)", "'²'.isdigit()", "'½'.isdigit()", "'²'.isdecimal()"],
]
LETTERS = ["a", "a", "B", "é", "東", " ", " ", ",", "\n", "\r\n", "\x1c", "\u2028", "-", "1", "'"]
# A last marked word makes the labels independent of where a template's turns lie.
MARKED_END = "{% generation %}end{% endgeneration %}"
TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1 << 20)


@pytest.fixture(scope="module")
def tokenizer(model):
    return save_tokenizer(model)


def prepared_text(folder, model, tokenizer, row, template):
    write_rows(folder / "rows.jsonl", [row])
    (folder / "chat.jinja").write_text(template)
    settings = {"model.path": model, "data.max_length": 1 << 20, "data.chat_template": "chat.jinja"}
    Job(folder, settings).command("prepare", "--to", "out")
    with h5py.File(folder / "out" / "train.h5") as file:
        return tokenizer.decode(file["tokens"][:].tolist())


def string_calls(rng):
    def text(longest, shortest=0):
        return json.dumps("".join(rng.choices(LETTERS, k=rng.randint(shortest, longest))))

    def bounds():
        return "".join(f", {rng.randint(-9, 9)}" for _ in range(rng.randint(0, 2)))

    arguments = {
        "find rfind count startswith endswith": lambda: text(1) + bounds(),
        "startswith endswith": lambda: f"({text(1)}, {text(2)})",
        "split rsplit": lambda: f"{rng.choice(['none', text(1, 1)])}, {rng.randint(-1, 3)}",
        "partition rpartition removeprefix removesuffix": lambda: text(1, 1),
        "strip lstrip rstrip": lambda: rng.choice(["", text(4)]),
        "splitlines": lambda: rng.choice(["", "true"]),
        "center ljust rjust": lambda: f"{rng.randint(-1, 12)}, 'é'",
        "zfill": lambda: rng.randint(0, 12),
        "replace": lambda: f"{text(1)}, {text(2)}, {rng.randint(-1, 2)}",
        "title istitle swapcase capitalize isspace isdigit isalpha isalnum islower isupper": lambda: "",
    }
    for methods, make in arguments.items():
        for method in methods.split():
            yield from (f"[{text(8)}.{method}({make()})]" for _ in range(25))
    for method in ["index", "rindex"]:
        yield from (f"({text(4)} ~ 'a' ~ {text(4)}).{method}('a')" for _ in range(10))


def test_expressions_are_pythons(tmp_path, model, tokenizer):
    expressions = [*EXPRESSIONS, *string_calls(random.Random(1))]
    source = "".join(f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}" for name, value in VALUES.items())
    source += "".join(f"{{{{ {expression} }}}}§" for expression in expressions)
    source += "{% for message in messages %}{{ message.content }}{% endfor %}" + MARKED_END
    row = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    got = prepared_text(tmp_path, model, tokenizer, row, source).split("§")
    want = tokenizer.apply_chat_template(row["messages"], chat_template=source, tokenize=False).split("§")
    assert [case for case in zip(expressions, got, want, strict=False) if case[1] != case[2]] == []
    assert len(got) == len(want)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "glm4moe", "gemma4", "nemotron_3_nano"])
def test_real_template_with_a_call(tmp_path, model, tokenizer, name):
    properties = {"rate": {"type": "number", "description": "It's small.", "default": 1e-7}}
    function = {"name": "fit", "description": "Fits.", "parameters": {"type": "object", "properties": properties}}
    call = {"name": "fit", "arguments": {"rate": 1e-7, "rates": [1e16, 2.0], "notes": {"a": "it's"}}}
    messages = [
        {"role": "user", "content": "Fit it."},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
    ]
    row = {"messages": messages, "tools": [{"type": "function", "function": function}]}
    source = (TRL_TEMPLATES / f"{name}.jinja").read_text() + MARKED_END
    got = prepared_text(tmp_path, model, tokenizer, row, source)
    assert got == tokenizer.apply_chat_template(messages, row["tools"], chat_template=source, tokenize=False)


@pytest.mark.parametrize("key", ["data.chat_template", "data.prompt"])
def test_runaway_template_is_refused(tmp_path, model, tokenizer, key):
    source = "{% set n = namespace(v=[1]) %}{% for i in range(99) %}{% set n.v = [n.v, n.v] %}{% endfor %}{{ n.v }}"
    (tmp_path / "chat.jinja").write_text(source)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b"}])
    settings = {"data.chat_template": "chatml", "data.prompt": "{{ prompt }}", "data.response": "{{ response }}"}
    Job(tmp_path, {"model.path": model} | settings | {key: source if key == "data.prompt" else "chat.jinja"})
    done = execute(["prlimit", "--cpu=60", "--data=4000000000", BINARY, "prepare", "job.toml"], tmp_path, code=2)
    assert "the template builds a value past the limit of 16 MiB" in only_error(done.stderr)
