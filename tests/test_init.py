"""`meshtune init` looks at the model, the data and the hardware."""

import json
import os
import tomllib

import pytest
from launch import Run, meshtune, only_error, write_rows
from test_configs import CHATML
from tiny import CHATML_TOKENS, save_model, save_tokenizer

from bench.plan import LLAMA_3_70B

PROBLEMS = [{"Question": f"What is {n} + 1?", "answer": f"It is {n + 1}.", "level": n} for n in range(120)]


def init(folder, *arguments):
    text = meshtune("init", *arguments, cwd=folder).stdout
    (folder / "job.toml").write_text(text)
    return tomllib.loads(text)


def train(folder):
    meshtune("train", "job.toml", "train.max_steps=2", "output.dir=run", cwd=folder)
    return Run(folder / "run")


def test_a_base_model_and_unusual_columns_train_as_written(tmp_path):
    name = 'odd "name"\n[x]'
    save_tokenizer(save_model(tmp_path / name))
    write_rows(tmp_path / "rows.jsonl", PROBLEMS)
    config = init(tmp_path, name, "rows.jsonl")
    assert config["model"] == {"path": name, "add_tokens": list(CHATML_TOKENS)}
    assert (config["data"]["prompt"], config["data"]["response"]) == ("{{ Question }}", "{{ answer }}")
    assert config["data"]["validation_split"] == 0.05 and config["lora"] == {"rank": 16}
    assert (train(tmp_path).folder / "best/adapter_config.json").exists()


def test_a_folders_own_split_and_an_unlearnt_end_of_turn_are_used(tmp_path):
    save_tokenizer(save_model(tmp_path / "model"), CHATML_TOKENS, CHATML)
    (tmp_path / "data").mkdir()
    for name in ("train", "test"):
        turns = [{"from": "human", "value": name}, {"from": "gpt", "value": "Yes."}]
        write_rows(tmp_path / f"data/{name}.jsonl", [{"dialog": turns}] * 9)
    config = init(tmp_path, "model", "data")
    assert (config["data"]["messages"], config["data"]["validation"]) == ("dialog", "data")
    assert config["lora"]["train_tokens"] == ["<|im_end|>"] and train(tmp_path).steps("val_loss") == [2]


@pytest.mark.parametrize(("ranks", "method"), [(1, "QLoRA"), (4, "LoRA"), (32, "full")])
def test_the_method_is_the_first_that_fits(tmp_path, ranks, method):
    save_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B))
    write_rows(tmp_path / "books.jsonl", [{"input_ids": [7] * 100_000}])
    for copy in range(200):
        os.link(tmp_path / "books.jsonl", tmp_path / f"books-{copy}.jsonl")
    config = init(tmp_path, ".", "books*", "--ranks", ranks, "--gpu", "h100")
    assert ("quantize" in config["model"], "lora" in config) == (method == "QLoRA", method != "full")
    assert (config["data"]["max_length"], config["data"]["truncation"]) == (4096, "split")


def test_a_guess_keeps_the_context_and_names_what_it_leaves_out(tmp_path):
    save_tokenizer(save_model(tmp_path / "model"), CHATML_TOKENS, CHATML)
    row = {"system_prompt": "S", "instruction": "I", "context": "C", "options": ["x", "y"], "response": "R", "a\n\0": 1}
    write_rows(tmp_path / "rows.jsonl", [row, row | {"context": None, "system_prompt": ""}])
    init(tmp_path, "model", "rows.jsonl")
    assert r'leaves out ["a\n\0"]' in (tmp_path / "job.toml").read_text().replace("\n#", "")
    shown = meshtune("prepare", "job.toml", cwd=tmp_path).stdout
    assert "system\nS<" in shown and "user\nI\n\nC\n- x\n- y<" in shown and "user\nI\n- x\n- y<" in shown


def test_columns_that_cannot_be_guessed_are_named(tmp_path):
    save_tokenizer(save_model(tmp_path / "model"))
    write_rows(tmp_path / "rows.jsonl", [{"left": "a", "right": "b"}])
    assert "right" in only_error(meshtune("init", "model", "rows.jsonl", cwd=tmp_path, code=2).stderr)
