"""Models of a few thousand parameters, saved by transformers, and seeded rows for them."""

import copy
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
GATED = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8, "intermediate_size": 37}
NO_SPECIAL_IDS = {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 2}
GEMMA = GATED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 = GEMMA | {
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
    "rms_norm_eps": 1e-2,
}
DELTA_RULE = {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 5,
}
QWEN3_5 = GATED | DELTA_RULE | {"rms_norm_eps": 1e-2}
# No number of expert ranks but 5 divides the experts.
EXPERTS = 5
MIXTURE = GATED | {"num_experts_per_tok": 2}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 11}
# Each family's sizes, with the features of its published models switched on.
FAMILIES = {
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 11},
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": VOCAB_SIZE},
    "gemma4_unified_text": GEMMA4,
    "glm4_moe": MIXTURE
    | {"n_routed_experts": EXPERTS, "moe_intermediate_size": 11, "routed_scaling_factor": 2.5, "attention_bias": True},
    "gpt2": NO_SPECIAL_IDS | {"n_head": 3, "n_inner": 37, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {"num_attention_heads": 3, "intermediate_size": 37},
    "gpt_oss": MIXTURE | {"num_local_experts": EXPERTS, "sliding_window": 5},
    "granite": GATED
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    "granitemoe": MIXTURE | {"num_local_experts": EXPERTS, "residual_multiplier": 0.6, "attention_multiplier": 0.2},
    "llama": GATED,
    "ministral3": GATED
    | {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 8,
            "llama_4_scaling_beta": 0.3,
        }
    },
    "mistral": GATED,
    "mixtral": MIXTURE | {"num_local_experts": EXPERTS},
    "olmo2": GATED | NO_SPECIAL_IDS,
    "olmo3": GATED | NO_SPECIAL_IDS | {"sliding_window": 5},
    "olmoe": MIXTURE | NO_SPECIAL_IDS | {"num_experts": EXPERTS, "head_dim": 4},
    "opt": {"num_attention_heads": 3, "ffn_dim": 37, "dropout": 0.0},
    "phi3": NO_SPECIAL_IDS | {"num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 37},
    "qwen2": GATED,
    "qwen3": GATED,
    "qwen3_5_moe_text": QWEN3_5
    | MIXTURE
    | {"num_experts": EXPERTS, "moe_intermediate_size": 11, "shared_expert_intermediate_size": 13},
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": MIXTURE | {"num_experts": EXPERTS, "moe_intermediate_size": 11, "norm_topk_prob": True},
    "smollm3": GATED | NO_SPECIAL_IDS | {"no_rope_layer_interval": 2},
}


def make_config(family, **settings):
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 24, "num_hidden_layers": 4, "max_position_embeddings": 256}
    # transformers changes the tables and lists that it is given.
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes | FAMILIES[family] | settings))


def save_model(folder, family="llama", **settings):
    """Every parameter is random, biases, norm weights and stored scalars too, so that leaving one out shows."""
    model = transformers.AutoModelForCausalLM.from_config(make_config(family, **settings))
    for index, (name, buffer) in enumerate(model.named_buffers()):
        if name.endswith("layer_scalar"):
            buffer.fill_(0.7 + 0.1 * index)
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.linspace(-0.1, 0.1, len(buffer)).roll(index))
    randomize(model.named_parameters())
    tame(model, family)
    model.save_pretrained(folder)
    return folder


def randomize(named_parameters):
    generator = torch.Generator().manual_seed(5)
    for name, parameter in named_parameters:
        parameter.data.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.15, generator=generator)


def tame(model, family):
    """As drawn, these parameters would make training chaotic, so that rounding grew past any bound."""
    for name, parameter in model.named_parameters():
        # These norms add 1 to their weights.
        if family.startswith(("gemma3", "qwen3_5")) and name.endswith("norm.weight") and "linear_attn" not in name:
            parameter.data -= 1
        # Gemma 4's scores have no scale.
        if family.startswith("gemma4") and name.endswith("q_norm.weight"):
            parameter.data *= 0.2
        if name.endswith(("router.scale", "router.per_expert_scale")):
            parameter.data += 1
        # A state that decays at once leaves outputs near zero, which the norm after it then magnifies.
        if name.endswith("A_log"):
            parameter.data -= 3
        if name.endswith("conv1d.weight"):
            parameter.data *= 4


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


def token_pairs(count=19, prefixes=((),), seed=0):
    """Preference pairs of uneven length. Each prompt starts with one of `prefixes`."""
    rng = random.Random(seed)

    def tokens(most):
        return rng.choices(range(3, VOCAB_SIZE), k=rng.randint(1, most))

    return [
        {"prompt_ids": [*rng.choice(prefixes), *tokens(9)], "chosen_ids": tokens(12), "rejected_ids": tokens(12)}
        for _ in range(count)
    ]


def save_inputs(folder, family="llama", rows=None, **settings):
    """Writes the model/ and rows.jsonl that a `Job` in this folder reads."""
    save_model(folder / "model", family, **settings)
    write_rows(folder / "rows.jsonl", rows or token_rows())
