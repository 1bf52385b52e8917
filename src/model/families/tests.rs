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
