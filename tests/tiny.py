"""Models of a few thousand parameters, saved by transformers, and seeded rows for them."""

import random

import tokenizers
import torch
import transformers
from launch import write_rows
from safetensors.torch import load_file, save_file

# This is a prime, so that no tensor-parallel size divides it.
VOCAB_SIZE = 283
NOT_TRAINED = -100
LLAMA3_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]


def save_model(folder, family="llama", **settings):
    """Every parameter is random, biases and norm weights too, so that leaving one out shows."""
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 24, "num_hidden_layers": 4, "max_position_embeddings": 256}
    if family == "opt":
        sizes |= {"num_attention_heads": 3, "ffn_dim": 37, "dropout": 0.0}
    else:
        sizes |= {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8, "intermediate_size": 37}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | settings))
    randomize(model.named_parameters())
    model.save_pretrained(folder)
    return folder


def randomize(named_parameters):
    generator = torch.Generator().manual_seed(5)
    for name, parameter in named_parameters:
        parameter.data.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.15, generator=generator)


def edit_weights(folder, edit):
    """Calls `edit` on the dictionary of a model's tensors, and saves it."""
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(weights)
    save_file(weights, path, {"format": "pt"})


def save_tokenizer(folder, special_tokens=(), chat_template=None):
    """Saves a tokenizer that has one token for each byte."""
    alphabet = ["<s>", "<pad>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([*alphabet[:3], *special_tokens])
    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **names)
    tokenizer.save_pretrained(folder)
    return tokenizer


def token_rows(count=19, prefixes=((),), seed=0):
    """Rows of uneven length. Each is one of `prefixes` and a short prompt, which are not trained, and an answer."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        prompt = [*rng.choice(prefixes), *rng.choices(range(3, 40), k=rng.randint(1, 5))]
        answer = rng.choices(range(3, VOCAB_SIZE), k=rng.randint(1, 24))
        rows.append({"input_ids": prompt + answer, "labels": [NOT_TRAINED] * len(prompt) + answer})
    return rows


def save_inputs(folder, family="llama", rows=None, **settings):
    """Writes the model/ and rows.jsonl that a `Job` in this folder reads."""
    save_model(folder / "model", family, **settings)
    write_rows(folder / "rows.jsonl", rows or token_rows())
