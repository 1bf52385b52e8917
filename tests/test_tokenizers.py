"""Each tokenizer class gives the ids that it gives in transformers."""

import json

import h5py
import pytest
import tokenizers
import transformers
from launch import Job, write_rows
from tokenizers import normalizers, pre_tokenizers

SPECIAL = ["<unk>", "<s>", "</s>"]
CORPUS = ["The total is  123456, isn't it?\n\n  def f(x):\treturn x.  Café 12 34"] * 3
TEXTS = [CORPUS[0], " is</s>is<s> the  total", "Cafe\u0301 東東 x", "▁<PRE> def <|endoftext|> <mask>▁<EOT>"]


def save_core(folder, kind):
    """Its own rules differ from every class's, so that it shows whose were followed."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    alphabet = []
    if kind == "bytes":
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    core.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=len(alphabet) + 50, **options))
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<unk> $A", special_tokens=[("<unk>", 0)])
    core.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("model_type", "kind", "settings"),
    [
        ("llama", "pieces", {"tokenizer_class": "CodeLlamaTokenizerFast", "legacy": True}),
        ("llama", "pieces", {"tokenizer_class": "CodeLlamaTokenizer", "add_prefix_space": False, "fill_token": None}),
        ("llama", "pieces", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("llama", "pieces", {"tokenizer_class": "GemmaTokenizer"}),
        ("llama", "bytes", {"tokenizer_class": "GPTNeoXTokenizer"}),
        ("llama", "bytes", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", "pieces", {}),
        ("mistral", "pieces", {"tokenizer_class": "CodeLlamaTokenizer"}),
        ("qwen2", "bytes", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("qwen3", "bytes", {}),
        ("opt", "bytes", {}),
        ("gpt2", "bytes", {}),
        ("gpt_neox", "bytes", {}),
        ("granite", "bytes", {"tokenizer_class": "GPT2Tokenizer"}),
        ("mistral3", "pieces", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("phi3", "pieces", {"tokenizer_class": "LlamaTokenizer"}),
        ("opt", "bytes", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
    ids=lambda part: part if isinstance(part, str) else part.get("tokenizer_class", "none"),
)
def test_class_gives_transformers_ids(tmp_path, model_type, kind, settings):
    folder = tmp_path / "model"
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
    save_core(folder, kind)
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | settings))
    write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in TEXTS])
    Job(tmp_path).command("prepare", "--to", "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with h5py.File(tmp_path / "out" / "train.h5") as file:
        got = file["tokens"][:].tolist()
    assert got == [token for text in TEXTS for token in [*tokenizer.encode(text), tokenizer.eos_token_id]]
