"""The configs of the small models that train on the mock driver, by model type."""

LAYERS = 4
SIZES = {"vocab_size": 1003, "hidden_size": 256, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
GATED = SIZES | {"intermediate_size": 768, "num_key_value_heads": 2, "tie_word_embeddings": True}
MIXTURE = GATED | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS = {
    "llama": GATED,
    "mistral": GATED | {"sliding_window": 20},
    "qwen3": GATED | {"head_dim": 128},
    "opt": SIZES | {"ffn_dim": 1024, "dropout": 0.1, "attention_dropout": 0.1},
    "qwen3_5_text": GATED | {"head_dim": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gemma4_text": GATED
    | {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 20,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
        "final_logit_softcapping": 30,
    },
    "gemma3_text": GATED | {"sliding_window": 20, "sliding_window_pattern": 2},
    "phi3": GATED
    | {
        "original_max_position_embeddings": 200,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1] * 24, "long_factor": [2] * 24},
    },
    "olmo3": GATED | {"sliding_window": 20},
    "granite": GATED | {"residual_multiplier": 0.2, "embedding_multiplier": 12, "logits_scaling": 8},
    "smollm3": GATED,
    "ministral3": GATED | {"original_max_position_embeddings": 100},
    "gpt2": SIZES,
    "gpt_neox": SIZES | {"intermediate_size": 1024},
}
MODELS |= {
    "qwen3_moe": MIXTURE,
    "gpt_oss": MIXTURE | {"sliding_window": 20},
    "glm4_moe": MIXTURE | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 0},
    "qwen3_5_moe_text": MODELS["qwen3_5_text"] | MIXTURE | {"shared_expert_intermediate_size": 128},
}
