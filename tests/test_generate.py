"""The example in docs/checkpoints.md makes an export answer and stop, though its base knows nothing of chats."""

import json
import re

import pytest
import transformers
from launch import ROOT, Job, write_rows
from tiny import CHATML_TOKENS, edit_weights, save_model, save_tokenizer

(EXAMPLE,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/checkpoints.md").read_text(), re.DOTALL)
QUESTION = "What is 6 times 7?"
ANSWER = "It is 42."
MEMORIZE = {"train.max_steps": 60, "train.global_batch_size": 1, "optimizer.lr": 0.02, "optimizer.eps": 1e-8}
REMOTE_BASE = {"model.path": "store://model", "remote.fetch": ["sh", "-c", 'cp -r model "$1"', "{from}", "{to}"]}


def save_base(folder, family):
    """It has no chat template, and its EOS is not the token that ends a turn."""
    tokenizer = save_tokenizer(save_model(folder, family, hidden_size=48, num_hidden_layers=2), CHATML_TOKENS)
    assert tokenizer.chat_template is None and tokenizer.eos_token not in CHATML_TOKENS
    if family == "opt":
        # As OPT is published: only the model's config tells transformers which tokenizer these files are for.
        tokenizer.backend_tokenizer.model.save(str(folder))
        (folder / "tokenizer.json").unlink()
        settings = {"eos_token": "</s>", "bos_token": "</s>", "unk_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(
            json.dumps(settings | {"additional_special_tokens": CHATML_TOKENS})
        )
    return tokenizer.convert_tokens_to_ids("<|im_end|>")


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(settings):
        """Trains, checks the answer that the example prints, and returns the token that stopped it."""
        write_rows(tmp_path / "rows.jsonl", [{"prompt": QUESTION, "completion": ANSWER}] * 60)
        Job(tmp_path, MEMORIZE | settings).train(to="runs/mine")
        monkeypatch.chdir(tmp_path)
        capsys.readouterr()
        exec(EXAMPLE, variables := {})
        # The tokenizer has one token for each byte.
        assert (capsys.readouterr().out, len(variables["answer"])) == (ANSWER + "\n", len(ANSWER))
        return variables["output"][0, -1].item()

    return run


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", {"lora.rank": 16}), ("opt", {"lora.rank": 16} | REMOTE_BASE)],
    ids=["full", "adapter", "adapter-of-remote-base-with-no-tokenizer-class"],
)
def test_the_documented_example_answers_and_stops(run_example, tmp_path, family, settings):
    end_of_turn = save_base(tmp_path / "model", family)
    assert run_example(settings) == end_of_turn


def test_an_adapter_stops_though_its_head_cannot_tell_the_end_of_a_turn_from_other_tokens(run_example, tmp_path):
    """As in the base SmolLM2-135M, where a few words that it never saw have the same row as the chat tokens."""
    end_of_turn = save_base(tmp_path / "model", "llama")
    unseen_word = 200

    def forget(weights):
        head = weights["lm_head.weight"]
        head[end_of_turn - 1] = head[end_of_turn]
        # This row is a little longer, so its token is always the likelier of the two.
        head[unseen_word] = 1.01 * head[end_of_turn]

    edit_weights(tmp_path / "model", forget)
    assert run_example({"lora.rank": 16}) == unseen_word
    stop_tokens = transformers.GenerationConfig.from_pretrained("runs/mine/final").eos_token_id
    assert stop_tokens == [2, end_of_turn, unseen_word, end_of_turn - 1]


def test_an_adapter_has_stop_tokens_even_without_a_template_or_the_bases_file(job):
    (job.folder / "model/generation_config.json").unlink()
    final = job.train("lora.rank=2").folder / "final"
    base = transformers.AutoConfig.from_pretrained(job.folder / "model")
    assert transformers.GenerationConfig.from_pretrained(final).eos_token_id == base.eos_token_id == 2
