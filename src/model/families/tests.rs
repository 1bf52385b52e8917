use serde_json::{Value, json};

use super::*;

fn read(model_type: &str, mut json: Value) -> Result<ModelSpec, String> {
    json["model_type"] = model_type.into();
    spec_from_config(HfConfig::new("config.json".as_ref(), &json)).map_err(|error| error.to_string())
}

#[test]
fn an_absurd_size_is_refused_by_its_key() {
    let shared = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"];
    let llama = ["head_dim", "num_key_value_heads", "intermediate_size", "original_max_position_embeddings"];
    let families: [(&str, &[&str]); 4] = [
        ("llama", &llama),
        ("mistral", &["sliding_window"]),
        ("qwen3", &["sliding_window", "max_window_layers"]),
        ("opt", &["ffn_dim", "word_embed_proj_dim"]),
    ];
    for (model_type, own) in families {
        for key in shared.iter().chain(own) {
            for size in [json!(1 << 28), json!(1u64 << 62), json!(u64::MAX), json!(1e30), json!(-1)] {
                let problem = read(model_type, json!({*key: size, "use_sliding_window": true})).unwrap_err();
                assert!(problem.starts_with(&format!("config.json: {key}: ")), "{key} = {size}: {problem}");
            }
        }
    }
}

#[test]
fn every_family_refuses_absurd_sizes_and_reads_its_defaults() {
    let own_keys = |model_type: &str| match model_type {
        "gemma3_text" => vec!["sliding_window", "sliding_window_pattern"],
        "gemma4_text" => {
            vec!["global_head_dim", "hidden_size_per_layer_input", "num_kv_shared_layers", "num_global_key_value_heads"]
        }
        "glm4_moe" => vec!["n_routed_experts", "n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"],
        "qwen3_moe" => vec!["num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "decoder_sparse_step"],
        "qwen3_5_moe_text" => vec!["num_experts", "shared_expert_intermediate_size"],
        "gpt2" => vec!["n_embd", "n_head", "n_inner", "n_layer", "n_positions"],
        "qwen3_5_text" => vec![
            "linear_conv_kernel_dim",
            "linear_key_head_dim",
            "linear_value_head_dim",
            "linear_num_key_heads",
            "linear_num_value_heads",
            "full_attention_interval",
        ],
        _ => Vec::new(),
    };
    for (model_type, _) in FAMILIES {
        // GLM's default sizes leave RoPE an odd number of elements. Its published configs give a head size.
        let valid = if model_type == "glm4_moe" { json!({"head_dim": 128}) } else { json!({}) };
        read(model_type, valid.clone()).unwrap();
        let shared =
            ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"];
        for key in shared.into_iter().chain(own_keys(model_type)) {
            let mut absurd = valid.clone();
            absurd[key] = json!(1_u64 << 40);
            let problem = read(model_type, absurd).unwrap_err();
            assert!(problem.starts_with(&format!("config.json: {key}: ")), "{model_type}: {problem}");
        }
    }
}

#[test]
fn a_key_that_would_change_the_result_is_refused_by_name() {
    for (model_type, changes, key) in [
        ("gemma3_text", json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping"),
        ("gemma3_text", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("gemma3_text", json!({"rope_parameters": {"rope_theta": 1e4}}), "rope_parameters"),
        ("gemma3", json!({"text_config": {"final_logit_softcapping": 30}}), "text_config: final_logit_softcapping"),
        ("gemma3", json!({"text_config": {"model_type": "llama"}}), "text_config: model_type"),
        ("gemma4", json!({}), "text_config"),
        ("gemma4_text", json!({"enable_moe_block": true}), "num_experts"),
        ("glm4_moe", json!({"n_group": 3}), "n_group"),
        ("glm4_moe", json!({"n_group": 32}), "topk_group"),
        ("gpt_oss", json!({"quantization_config": {"quant_method": "fp8"}}), "quantization_config"),
        ("mixtral", json!({"router_jitter_noise": 0.01}), "router_jitter_noise"),
        ("mixtral", json!({"num_experts_per_tok": 9}), "num_experts_per_tok"),
        ("mixtral", json!({"num_experts": 4, "num_local_experts": 8}), "num_local_experts"),
        ("olmoe", json!({"clip_qkv": 8}), "clip_qkv"),
        ("qwen3_moe", json!({"num_experts": 4096, "num_hidden_layers": 1024}), "num_experts"),
        ("qwen3_moe", json!({"quantization_config": {"quant_method": "mxfp4"}}), "quantization_config"),
        ("gemma4_text", json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        ("gemma4_text", json!({"per_layer_config": {"3": {"sliding_window": 9}}}), "per_layer_config"),
        ("gemma4_text", json!({"num_kv_shared_layers": 28}), "num_kv_shared_layers"),
        ("gemma4_text", json!({"vocab_size_per_layer_input": 9}), "vocab_size_per_layer_input"),
        ("gpt2", json!({"add_cross_attention": true}), "add_cross_attention"),
        ("gpt_neox", json!({"rotary_pct": 0.01}), "partial_rotary_factor"),
        ("granite", json!({"hidden_act": "relu2"}), "hidden_act"),
        ("llama", json!({"is_causal": false}), "is_causal"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", json!({"per_layer_config": {"0": {"head_dim": 8}}}), "per_layer_config"),
        (
            "mistral3",
            json!({"text_config": {"head_dim": 8}, "quantization_config": {"bits": 8}}),
            "quantization_config",
        ),
        ("llama", json!({"quantization_config": {"quant_method": "gptq"}}), "quantization_config"),
        ("llama", json!({"quantization_config": {"load_in_4bit": true}}), "quantization_config"),
        (
            "llama",
            json!({"quantization_config": {"load_in_8bit": true, "bnb_4bit_quant_type": "nf4"}}),
            "quantization_config",
        ),
        ("olmo3", json!({"rope_theta": 1e4}), "rope_theta"),
        ("phi3", json!({"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}), "long_factor"),
        ("qwen3_5_text", json!({"attn_output_gate": false}), "attn_output_gate"),
        ("qwen3_5_text", json!({"layer_types": ["sliding_attention"]}), "layer_types"),
        ("qwen3_5_text", json!({"linear_num_key_heads": 5}), "linear_num_key_heads"),
        ("smollm3", json!({"no_rope_layers": [1, 0]}), "no_rope_layers"),
    ] {
        let problem = read(model_type, changes).unwrap_err();
        assert!(problem.starts_with(&format!("config.json: {key}: ")), "{model_type}: {problem}");
    }
}

#[test]
fn products_of_sizes_are_bounded_too() {
    let wide = json!({"num_hidden_layers": 1024, "hidden_size": 1 << 17, "intermediate_size": 1 << 20});
    assert!(read("llama", wide).unwrap_err().contains("parameters, and the limit is"));
    let long = json!({"hidden_size": 1 << 17, "num_attention_heads": 1 << 10, "max_position_embeddings": 1 << 27});
    assert!(read("opt", long).unwrap_err().contains("parameters, and the limit is"));
    let one_head = json!({"hidden_size": 1 << 13, "num_attention_heads": 1});
    assert!(read("opt", one_head).unwrap_err().contains("num_attention_heads: must be at most 4096"));
    let stretched = json!({"rope_scaling": {"rope_type": "yarn", "factor": 1e30}});
    assert!(read("llama", stretched).unwrap_err().contains("factor: stretches"));
}

#[test]
fn the_largest_real_sizes_are_taken() {
    let llama_405b = json!({
        "num_hidden_layers": 126, "hidden_size": 16_384, "intermediate_size": 53_248, "num_attention_heads": 128,
        "num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 10_485_760,
    });
    assert_eq!(read("llama", llama_405b).unwrap().layers.len(), 126);
}
