"""Rows as other tools save them, under the templates that models are published with."""

import itertools
import json
import re
import shutil
from importlib.metadata import distribution

import datasets
import h5py
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from launch import Job, assert_identical, write_rows
from test_data import CHATML, chat, jsonl, make_model, prepared, run_prepare
from tiny import CHATML_TOKENS, save_model, save_tokenizer

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A name"}}, "required": ["port"]}
TIDE = {"type": "function", "function": {"name": "tide", "description": "The water level", "parameters": PORT}}


def tool_chat(arguments, result):
    call = {"id": "abc123xyz", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [
        {"role": "user", "content": "How high?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "tide", "tool_call_id": "abc123xyz", "content": result},
        {"role": "assistant", "content": "Six metres."},
    ]


def trained_runs(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda token: token[1])
    return [tokenizer.decode([token for token, _ in run]) for is_trained, run in runs if is_trained]


def with_published_template(folder, name):
    """TRL ships these. Whatever looks like a control token in one becomes a token."""
    template = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")
    markers = sorted(set(re.findall(r"<\|\w+\|>|<｜[^<>]+｜>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]", template)))
    tokenizer = save_tokenizer(folder, markers, template)
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "vocab_size": 400, "max_position_embeddings": 4096})
    )
    return tokenizer


# For each template, these are the token that ends an earlier answer and the one that ends the last answer.
PUBLISHED = {
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "qwen3_training": ("<|im_end|>", "<|im_end|>"),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "mistral_medium_3_5": ("</s>", "</s>"),
    "gptoss": ("<|end|>", "<|return|>"),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_template(tmp_path, name):
    tokenizer = with_published_template(tmp_path, name)
    turns = chat(("Q1", "First."), ("Q2", "Context."), ("Q3", "Last."))
    calls = tool_chat({"port": "Brest"}, "Result")
    marked = [turn | {"weight": 0} if turn["content"] == "Context." else turn for turn in turns]
    respelt = {"messages": tool_chat('{"port": "Brest"}', "Result"), "functions": json.dumps([TIDE["function"]])}
    (plain_ids, plain_mask), (call_ids, call_mask) = prepared(
        tmp_path, jsonl(tmp_path, [{"messages": marked, "tools": []}, respelt])
    )

    assert plain_ids == tokenizer.apply_chat_template(turns, return_dict=False)
    first, last = trained_runs(tokenizer, plain_ids, plain_mask)
    earlier_end, last_end = PUBLISHED[name]
    assert first.rstrip().endswith(f"First.{earlier_end}") and last.rstrip().endswith(f"Last.{last_end}")
    assert "Q" not in first + last

    assert call_ids == tokenizer.apply_chat_template(calls, tools=[TIDE], return_dict=False)
    call, answer = trained_runs(tokenizer, call_ids, call_mask)
    assert "Brest" in call and "Six metres." in answer and "Result" not in call + answer


def test_tool_calls_that_datasets_saved_as_parquet(tmp_path):
    """Where rows differ in their keys or types, `datasets` stores values under Parquet's JSON type."""
    make_model(tmp_path)
    rows = [
        {"messages": tool_chat({"port": "Brest"}, {"metres": 6.1}), "tools": [TIDE]},
        {"messages": tool_chat({"port": ["Cork", 2], "day": 1}, "low"), "tools": [TIDE, {"name": "now"}]},
        {"messages": chat(("Say 12.", "12")), "tools": []},
    ]
    source = jsonl(tmp_path, rows)
    settings = {"data.chat_template": "chatml_tools"}
    datasets.Dataset.from_json(str(source), cache_dir=tmp_path / "datasets").to_parquet(tmp_path / "rows.parquet")
    assert "JSON" in str(pq.ParquetFile(tmp_path / "rows.parquet").schema)
    assert prepared(tmp_path, tmp_path / "rows.parquet", settings) == prepared(tmp_path, source, settings)


def test_parquets_json_type_is_decoded_at_any_depth(tmp_path):
    tokenizer = make_model(tmp_path)

    def as_json(*values):
        return pa.array([json.dumps(value) for value in values], pa.json_())

    listed = pa.ListArray.from_arrays([0, 2], as_json("b", {"n": "c"}))
    columns = {
        "flat": as_json("a"),
        "nested": pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 1], listed), as_json(None)], ["list", "no"]),
        "map": pa.MapArray.from_arrays([0, 1], ["key"], as_json("d")),
        "text": ['"e"'],
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    text = "{{ flat }}{{ nested.list[0][0] }}{{ nested.list[0][1].n }}{{ nested.no or '' }}{{ map.key }}{{ text }}"
    [(ids, _)] = prepared(tmp_path, tmp_path / "rows.parquet", {"data.text": text})
    assert tokenizer.decode(ids) == '<s>abcd"e"</s>'


def test_hdf5_with_labels_under_another_name_is_refused(tmp_path):
    make_model(tmp_path)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["tokens"] = [5, 6, 7]
        file["labels"] = [-100, -100, 7]
        file["offsets"] = [0, 3]
    done = run_prepare(tmp_path, tmp_path / "rows.h5")
    assert done.returncode == 2 and "/labels" in done.stderr and "/loss_mask" in done.stderr


def test_an_adapter_brings_its_template_and_a_resume_keeps_it(tmp_path):
    save_tokenizer(save_model(tmp_path / "model"), CHATML_TOKENS, CHATML)
    write_rows(tmp_path / "rows.jsonl", [{"messages": chat((f"{n}?", f"{n}!"))} for n in range(9)])
    own = CHATML.replace("<|im_start|>", "<|im_start|>From ")
    (tmp_path / "own.jinja").write_text(own)
    job = Job(tmp_path, {"train.max_steps": 2})
    job.train("lora.rank=2", "data.chat_template=own.jinja", to="first")
    start = "lora.init_from=first/final"

    assert "From user" in job.command("prepare", start).stdout
    assert "From user" not in job.command("prepare", start, "data.chat_template=chatml").stdout
    whole = job.train(start, to="whole")
    assert (whole.folder / "final" / "chat_template.jinja").read_text() == own
    job.train(start, "--stop-after", "1", code=75)
    shutil.rmtree(tmp_path / "first")
    assert_identical(job.train(start), whole)
