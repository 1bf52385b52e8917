"""Published models' shapes with random weights: `python -m bench.shapes NAME FOLDER` saves one."""

import sys
from typing import Any

from .job import MODEL

SHAPES: dict[str, dict[str, Any]] = {
    # Qwen3.5-0.8B, with a third of its layers and a third of its vocabulary.
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "vocab_size": 81_920,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    # Gemma 3 270M, whole.
    "gemma3": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    # Granite 3.1 1B-A400M, with a quarter of its layers.
    "experts": {
        "model_type": "granitemoe",
        "vocab_size": 49_155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 6,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "attention_multiplier": 1 / 64,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
}


def save(name: str, folder: str) -> None:
    """It gets the standard job's tokenizer, so that the rows have the same lengths."""
    # Imported here, since a child's peak memory starts from that of the process that reads `SHAPES`.
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[name])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    # The generic class keeps transformers from imposing the rules of the model's own family.
    transformers.TokenizersBackend.from_pretrained(MODEL).save_pretrained(folder)


if __name__ == "__main__":
    save(*sys.argv[1:])
