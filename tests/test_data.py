"""`meshtune prepare` gives the ids that transformers gives, and the labels that docs/data.md promises."""

import csv
import datetime
import json
import pickle
import subprocess

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers
from launch import BINARY, write_config, write_rows

VOCAB_SIZE = 600
MARKERS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
PAIRS = [
    ("What's 1250 + 25?  Show\n\n  2 steps.", "It's 1275.\n\nCheck: 1275 - 25 = 1250"),
    ("Traduis « café » en 日本語", '"喫茶店"; or, カフェ ☕'),
    ("Is {{ x }} <b>Jinja</b>, cafe\u0301?", "Yes\tit is"),
]
PROMPT_AND_RESPONSE = {"data.prompt": "{{ q }}", "data.response": "{{ a }}"}

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
# Each template is paired with the text that ends a turn in it.
TEMPLATES = {
    "chatml": (CHATML, "<|im_end|>"),
    "no-prompt": (CHATML.split("{% if add")[0], "<|im_end|>"),
    "brackets": (
        "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[ASK] {{ m.content.strip() }} [/ASK]"
        "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}",
        " </s>",
    ),
    "lines": (
        "{% for m in messages %}\n  {% if true %}\n<|{{ m.role }}|>\n{{ m.content + eos_token }}\n  {% endif %}\n"
        "{% if loop.last and add_generation_prompt %}\n<|assistant|>\n{% endif %}\n{% endfor %}\n",
        "</s>",
    ),
}


def make_model(folder, template=CHATML, style="bytes", **settings):
    """A config and a tokenizer, whose file splits text in a way that no tokenizer class does."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=style != "bytes"))
    extra = {}
    if style == "bytes":
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        extra = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    else:
        normalizers = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        core.normalizer = tokenizers.normalizers.Sequence(normalizers)
        core.decoder = tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=340, special_tokens=MARKERS, show_progress=False, **extra)
    core.train_from_iterator([text for pair in PAIRS for text in pair] + ["user assistant"], trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    transformers.LlamaConfig(vocab_size=VOCAB_SIZE, max_position_embeddings=2048).save_pretrained(folder)
    core.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | names | settings))
    return transformers.AutoTokenizer.from_pretrained(folder)


def run_prepare(folder, data, settings=None):
    settings = {"model.path": folder, "data.train": data, "data.cache_dir": folder / "cache"} | (settings or {})
    command = [BINARY, "prepare", write_config(folder / "job.toml", settings), "--to", folder / "out"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def prepared(folder, data, settings=None):
    """Each row as (ids, mask)."""
    done = run_prepare(folder, data, settings)
    assert done.returncode == 0, done.stderr
    with h5py.File(folder / "out" / "train.h5") as file:
        arrays = [file[name] for name in ("tokens", "loss_mask", "offsets")]
        assert [array.dtype for array in arrays] == [np.uint32, np.uint8, np.uint64]
        tokens, mask, offsets = (array[:].tolist() for array in arrays)
    return [(tokens[a:b], mask[a:b]) for a, b in zip(offsets, offsets[1:], strict=False)]


def jsonl(folder, rows):
    return write_rows(folder / "rows.jsonl", rows)


def chat(*pairs):
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def expected(tokenizer, messages, end="<|im_end|>"):
    """The labels are the tokens that touch an answer or the end of its turn."""
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    answers = [message["content"] + end for message in messages if message["role"] == "assistant"]
    spans = [(text.index(answer), text.index(answer) + len(answer)) for answer in answers]
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    mask = [int(any(left < stop and right > start for start, stop in spans)) for left, right in offsets]
    return tokenizer.apply_chat_template(messages, return_dict=False), mask


@pytest.mark.parametrize("name", TEMPLATES)
def test_template(tmp_path, name):
    template, end = TEMPLATES[name]
    tokenizer = make_model(tmp_path, template)
    [(ids, mask)] = prepared(tmp_path, jsonl(tmp_path, [{"messages": chat(*PAIRS)}]))
    assert ids == tokenizer.apply_chat_template(chat(*PAIRS), return_dict=False)
    trained = tokenizer.decode([token for token, label in zip(ids, mask, strict=True) if label])
    assert trained == "".join((" " if name == "brackets" else "") + answer + end for _, answer in PAIRS)


@pytest.mark.parametrize(
    ("style", "settings"),
    [
        ("bytes", {}),
        ("bytes", {"tokenizer_class": "GPT2Tokenizer"}),
        ("bytes", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("bytes", {"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": ["<b>"]}),
        ("bytes", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("pieces", {}),
        ("pieces", {"tokenizer_class": "LlamaTokenizer"}),
        ("pieces", {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_bos_token": False}),
        ("pieces", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ],
)
def test_tokenizer_class(tmp_path, style, settings):
    tokenizer = make_model(tmp_path, style=style, **settings)
    rows = prepared(tmp_path, jsonl(tmp_path, [{"messages": chat(*PAIRS)}]))
    assert [ids for ids, _ in rows] == [tokenizer.apply_chat_template(chat(*PAIRS), return_dict=False)]
    texts = [text for pair in PAIRS for text in pair]
    rows = prepared(tmp_path, jsonl(tmp_path, [{"text": text} for text in texts]))
    assert [ids for ids, _ in rows] == [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in texts]


def test_generation_blocks_and_the_template_for_tools(tmp_path):
    for_tools = (
        "{{ tools | tojson(indent=2) }}{% for m in messages %}<|im_start|>{% if m.role == 'assistant' %}\n"
        "  {% generation %}\n{{ m.get('tool_calls', m.content) | tojson }}<|im_end|>{% endgeneration %}\n"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": for_tools}]
    tokenizer = make_model(tmp_path, named)
    tools = [{"type": "function", "function": {"name": "add", "description": "a < b & é"}}]
    arguments = {"b": 1e-7, "a": [2.0, None]}

    def call(arguments):
        made = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
        return [{"role": "user", "content": "Add."}, made]

    rows = [{"messages": call(json.dumps(arguments)), "tools": tools}, {"messages": chat(PAIRS[0])}]
    want = tokenizer.apply_chat_template(call(arguments), tools=tools, return_assistant_tokens_mask=True)
    assert prepared(tmp_path, jsonl(tmp_path, rows)) == [
        (want["input_ids"], want["assistant_masks"]),
        expected(tokenizer, chat(PAIRS[0])),
    ]


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_nested_parquet(tmp_path, compression):
    tokenizer = make_model(tmp_path)
    path = tmp_path / "rows.parquet"
    extra = {"when": datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC), "image": b"\xff\x00", "none": None, "tags": []}
    rows = [{"info": {"dialog": chat(*PAIRS[: count + 1])}} | extra for count in range(3)]
    pq.write_table(pa.Table.from_pylist(rows), path, compression=compression, row_group_size=2)
    want = [expected(tokenizer, row["info"]["dialog"]) for row in rows]
    assert prepared(tmp_path, path, {"data.messages": "info.dialog"}) == want


def test_parquet_bytes_that_are_no_text_are_warned_of_once(tmp_path):
    make_model(tmp_path)
    hints = ["café".encode(encoding) for encoding in ("utf-8", "latin-1", "latin-1")]
    pq.write_table(pa.table({"q": ["Why?"] * 3, "a": ["So."] * 3, "hint": hints}), tmp_path / "rows.parquet")
    done = run_prepare(tmp_path, tmp_path / "rows.parquet", PROMPT_AND_RESPONSE | {"data.system": "{{ hint or '' }}"})
    assert done.returncode == 0 and done.stderr.count("not UTF-8") == done.stderr.count("row 2: column hint") == 1


def test_setting_that_neither_remote_split_uses_is_refused(tmp_path):
    make_model(tmp_path)
    write_rows(tmp_path / "plain.jsonl", [{"text": "It is plain."}])
    write_rows(tmp_path / "chats.jsonl", [{"messages": chat(PAIRS[0])}])
    fetch = ["sh", "-c", f'cp "{tmp_path}/${{0#store://}}" "$1"', "{from}", "{to}"]
    settings = {"remote.fetch": fetch, "data.chat_template": "chatml"}
    for validation, code in (("chats", 0), ("plain", 2)):
        done = run_prepare(
            tmp_path, "store://plain.jsonl", settings | {"data.validation": f"store://{validation}.jsonl"}
        )
        assert (done.returncode, "would have no effect" in done.stderr) == (code, code == 2), done.stderr


def test_files_of_several_kinds_follow_each_other(tmp_path):
    tokenizer = make_model(tmp_path)
    paths = [tmp_path / "a.csv", tmp_path / "b.json"]
    with open(paths[0], "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([("id", "q", "a"), (), *((1, *pair) for pair in PAIRS), ("", "", "")])
    paths[1].write_text(json.dumps([{"q": "Half of 7?", "a": 3.5, "score": float("nan")}], indent=1))
    want = [expected(tokenizer, chat(pair)) for pair in [*PAIRS, ("Half of 7?", "3.5")]]
    assert prepared(tmp_path, paths, PROMPT_AND_RESPONSE) == want


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickle(tmp_path, protocol):
    make_model(tmp_path)
    rows = [[at % VOCAB_SIZE for at in range(length, 2 * length)] for length in (2, 3, 1001, 2000)]
    rows += [(row % 500, 7) for row in range(1100)] + rows
    (tmp_path / "rows.pkl").write_bytes(pickle.dumps(rows, protocol))
    assert prepared(tmp_path, tmp_path / "rows.pkl") == [(list(row), [0] + [1] * (len(row) - 1)) for row in rows]


@pytest.mark.parametrize(
    ("ids", "flags", "compression"), [("int16", "bool", "lzf"), (">u8", "int64", "gzip"), ("int32", None, None)]
)
def test_hdf5_from_h5py(tmp_path, ids, flags, compression):
    make_model(tmp_path)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("tokens", data=np.arange(300, 309).astype(ids), compression=compression)
        file["offsets"] = np.array([0, 4, 4, 6, 9], ids)
        if flags:
            file["loss_mask"] = np.array([1, 0, 1, 1, 1, 0, 0, 1, 1], flags)
    masked = [([300, 301, 302], [0, 0, 1]), ([306, 307, 308], [0, 1, 1])]
    unmasked = [([300, 301, 302], [0, 1, 1]), ([304, 305], [0, 1]), masked[1]]
    assert prepared(tmp_path, tmp_path / "rows.h5", {"data.max_length": 3}) == (masked if flags else unmasked)


def save_linked(path, source, way):
    """A data set of one row, whose three tokens are those of the file `source`."""
    with h5py.File(path, "w") as file:
        file["offsets"] = [0, 3]
        if way == "link":
            file["tokens"] = h5py.ExternalLink(source, "tokens")
        else:
            layout = h5py.VirtualLayout((3,), int)
            layout[:] = h5py.VirtualSource(source, "tokens", (3,))
            file.create_virtual_dataset("tokens", layout)


@pytest.mark.parametrize("way", ["link", "virtual"])
def test_the_cache_follows_the_files_that_hdf5_refers_to(tmp_path, way):
    make_model(tmp_path)
    save_linked(tmp_path / "rows.h5", "shard.h5", way)
    for ids in ([5, 6, 7], [7, 8, 9]):
        with h5py.File(tmp_path / "shard.h5", "w") as file:
            file["tokens"] = ids
        assert prepared(tmp_path, tmp_path / "rows.h5") == [(ids, [0, 1, 1])]


def test_bad_files_are_refused_by_name(tmp_path):
    make_model(tmp_path)
    (tmp_path / "arrays.pkl").write_bytes(pickle.dumps([np.arange(3)]))
    with h5py.File(tmp_path / "floats.h5", "w") as file:
        file["tokens"] = [1.0, 2.5]
        file["offsets"] = [0, 2]
    pq.write_table(pa.table({"text": ["a", None]}), tmp_path / "null.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "null.parquet").read_bytes()[:-20])
    (tmp_path / "text.h5").write_text("not HDF5")
    save_linked(tmp_path / "virtual.h5", "gone.h5", "virtual")
    with h5py.File(tmp_path / "filtered.h5", "w") as file:
        # HDF5 keeps this number for tests, so no plugin has it.
        tokens = file.create_dataset("tokens", (2,), int, chunks=(2,), compression=511, allow_unknown_filter=True)
        tokens.id.write_direct_chunk((0,), b"packed")
        file["offsets"] = [0, 2]
    with h5py.File(tmp_path / "group.h5", "w") as file:
        file["tokens/train"] = [1, 2]
        file["offsets"] = [0, 2]
    causes = {
        "virtual.h5": "row 1: the virtual /tokens has only its fill value",
        "filtered.h5": "filter 511",
        "group.h5": "/tokens cannot be opened as an array",
        "arrays.pkl": "tolist",
        "floats.h5": "integers",
        "null.parquet": "row 2: the field `text`",
        "cut.parquet": "footer",
        "text.h5": "HDF5",
    }
    for name, cause in causes.items():
        done = run_prepare(tmp_path, tmp_path / name)
        assert done.returncode == 2 and name in done.stderr and cause in done.stderr, done.stderr
