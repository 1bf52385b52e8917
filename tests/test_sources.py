"""Mixes of data sets, held-out rows, long documents, and the files that data is published in."""

import gzip
import json
import random

import datasets
import h5py
import pyarrow as pa
import pyarrow.feather
import pytest
from launch import Job, assert_identical, only_error, write_rows
from test_configs import CHATML, SUMS
from tiny import CHATML_TOKENS, save_model, save_tokenizer

CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in SUMS]
MIX = """
[[data.sources]]
name = "sums"
train = "sums.jsonl"
prompt = "{{ q }}"
response = "{{ a }}"
weight = 0.75
validation_split = 2

[[data.sources]]
name = "books"
train = "books"
weight = 0.25
max_length = 20
truncation = "split"
"""


@pytest.fixture
def job(tmp_path):
    save_tokenizer(save_model(tmp_path / "model"), CHATML_TOKENS, CHATML)
    write_rows(tmp_path / "rows.jsonl", CHATS)
    return Job(tmp_path)


@pytest.fixture
def mix(job):
    write_rows(job.folder / "sums.jsonl", [{"q": q, "a": a} for q, a in SUMS])
    (job.folder / "books").mkdir()
    (job.folder / "books/one.txt").write_text("Once upon a time. " * 6)
    config = job.folder / "job.toml"
    config.write_text(config.read_text().replace('data.train = "rows.jsonl"', "data.shuffle = true") + MIX)
    return job


def prepared(job, *settings, name="train"):
    job.command("prepare", *settings, "--to", "prepared")
    with h5py.File(job.folder / "prepared" / f"{name}.h5") as file:
        tokens, offsets = file["tokens"][:].tolist(), file["offsets"][:].tolist()
    return [tokens[start:end] for start, end in zip(offsets, offsets[1:], strict=False)]


def test_prepare_shows_each_source_and_how_often_it_is_seen(mix):
    shown = mix.command("prepare", "data.chat_template=chatml", "--to", "out").stdout
    # Four steps take two epochs of 12 rows.
    for words in ["data.train, sums\nrows: 6 of 6", "75.0% of the rows", "seen 3.00 times", "⟦It is", "split: 1 into"]:
        assert words in shown, shown
    assert "data.validation, sums\nrows: 2 of 2" in shown and "seen 1.00 times" in shown
    assert {file.stem for file in (mix.folder / "out").iterdir()} == {"train-sums", "train-books", "validation-sums"}


def test_a_mix_resumes_exactly_and_only_with_its_weights(mix):
    settings = ["data.validation=rows.jsonl", "train.max_steps=7", "parallel.pipeline=2"]
    whole = mix.train(*settings, to="whole", ranks=2)
    mix.train(*settings, "--stop-after", 3, ranks=2, code=75)
    error = only_error(mix.command("train", *settings[:2], "data.sources.books.weight=1", code=2).stderr)
    assert "data.sources was" in error
    run = mix.train(*settings, "data.sources.books.weight=1", "data.sources.sums.weight=3", ranks=2)
    assert_identical(run, whole)
    assert run.curve("loss/books") == whole.curve("loss/books") and len(run.curve("loss/sums")) == 7
    last = run.records("val_loss")[-1]
    assert (
        set(last) == {"step", "val_loss", "val_accuracy", "val_loss/sums"} and last["val_loss"] != last["val_loss/sums"]
    )
    scored = json.loads(mix.command("eval", "model.path=run/final").stdout)
    assert [scored["val_loss"], scored["val_loss/sums"]] == pytest.approx([last["val_loss/sums"]] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("data.messages=turns", "data.messages: would have no effect on any"),
        ("data.sources.books.chat_template=chatml", '"books": data.chat_template: would have no effect'),
        ("data.sources.books.validation=books", "books has no splits"),
        ("data.sources.sums.train=absent.jsonl", '"sums": data.train: absent.jsonl'),
        ("data.sources.sums.validation_split=8", "leaves none to train on"),
        ("data.sources.sums.validation_split=0.01", "rounds to no rows"),
    ],
)
def test_a_bad_source_is_refused_by_name(mix, setting, words):
    assert words in only_error(mix.command("prepare", "data.sources.books.text={{ text }}", setting, code=2).stderr)


def test_held_out_rows_depend_on_their_content_alone(job):
    held = prepared(job, "data.validation_split=3", name="validation")
    rows = [chat | {"id": number} for number, chat in enumerate(CHATS)]
    random.Random(0).shuffle(rows)
    datasets.Dataset.from_list(rows).to_parquet(job.folder / "rows.parquet")
    again = prepared(job, "data.train=rows.parquet", "data.validation_split=0.4", name="validation")
    assert len(held) == 3 and sorted(again) == sorted(held)


def test_truncation_says_what_it_costs(job):
    write_rows(job.folder / "rows.jsonl", [{"input_ids": [5] * 100}, {"input_ids": [6] * 10}])
    log = job.command("prepare", "data.max_length=10").stderr
    assert "costs 90 tokens and 90 labels, or 83.3% of all labels" in log and '"split"' in log
    log = job.command("prepare", "data.max_length=90").stderr
    assert "costs 10 tokens" in log and '"split"' not in log


def write_arrow(path, table):
    with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table, max_chunksize=3)


def test_other_containers_give_the_same_rows(job):
    expected = prepared(job)
    folder = job.folder
    text = (folder / "rows.jsonl").read_text()
    (folder / "a.JSON.GZ").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-16")))
    halves = [text[:100].encode(), text[100:].encode()]
    (folder / "b.jsonl.zst").write_bytes(b"".join(pa.compress(half, "zstd", asbytes=True) for half in halves))
    (folder / "c.csv.gz").write_bytes(gzip.compress("\n".join(map(",".join, [("prompt", "response"), *SUMS])).encode()))
    table = pa.table({"prompt": pa.array(q for q, _ in SUMS).dictionary_encode()})
    table = table.append_column("response", pa.array([a for _, a in SUMS], pa.large_string()))
    table = table.append_column("day", pa.array(range(8), pa.timestamp("s", "Europe/Oslo")))
    pyarrow.feather.write_feather(table.append_column("image", pa.array([b"\xff"] * 8)), folder / "d.feather")
    as_json = pa.array([json.dumps(turn) for chat in CHATS for turn in chat["messages"]], pa.json_())
    write_arrow(folder / "e.arrow", pa.table({"messages": pa.ListArray.from_arrays(range(0, 17, 2), as_json)}))
    datasets.Dataset.from_list(CHATS).save_to_disk(folder / "f")
    datasets.load_from_disk(folder / "f").map(lambda row: {"leaves": "a cache file"})
    assert len(list((folder / "f").glob("*.arrow"))) == 2
    names = ["a.JSON.GZ", "b.jsonl.zst", "c.csv.gz", "d.feather", "e.arrow", "f"]
    assert prepared(job, f"data.train={json.dumps(names)}") == expected * len(names)


def test_a_text_file_is_one_document_however_it_was_saved(job):
    write_rows(job.folder / "rows.jsonl", [{"text": "Café\n\nau lait\n"}])
    (job.folder / "a.txt").write_bytes("Café\r\n\r\nau lait\r\n".encode("utf-8-sig"))
    (job.folder / "b.txt").write_text("\n")
    assert prepared(job, "data.train=*.txt") == prepared(job)


def test_damaged_and_oversized_files_are_refused_by_name(job):
    huge = "a" * (17 << 20)
    whole = gzip.compress((job.folder / "rows.jsonl").read_bytes())
    write_arrow(job.folder / "huge.arrow", pa.table({"text": [huge]}))
    write_arrow(job.folder / "whole.arrow", pa.Table.from_pylist(CHATS))
    for name, content, words in [
        ("cut.jsonl.gz", whole[:-20], "line"),
        ("plain.jsonl.gz", b"{}" * 20, "gzip"),
        ("cut.jsonl.zst", pa.compress(json.dumps(CHATS).encode(), "zstd", asbytes=True)[:-9], "incomplete"),
        ("cut.arrow", (job.folder / "whole.arrow").read_bytes()[:-99], "Arrow"),
        ("huge.jsonl.gz", gzip.compress(json.dumps({"text": huge}).encode(), 1), "limit of 16 MiB"),
        ("huge.txt.gz", gzip.compress(huge.encode(), 1), "limit of 16 MiB"),
        ("huge.arrow", None, "limit of 16 MiB"),
        ("rows.jsonl.xz", b"", "must end in"),
    ]:
        if content is not None:
            (job.folder / name).write_bytes(content)
        error = only_error(job.command("prepare", f"data.train={name}", code=2).stderr)
        assert name in error and words in error, error
