//! The modules obey the parameter table, whatever it says is trained.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use tch::{Device, Kind, Tensor};

use super::params::{ExpertRank, TensorRank};
use super::tensor_parallel::TensorParallel;
use super::testing::{PlainStore, family_names, lora_on, micro_batch, partly_frozen, toy, toy_with};
use super::{Batch, ContextParallel, ExpertContext, LabelScorer, Model, ModelSpec, StageContext, Tiling};
use crate::config::Recompute;
use crate::data::Row;
use crate::device::TensorExt;
use crate::ops::Kernels;

fn specs() -> Vec<ModelSpec> {
    let with_two_layers = |family, key: &str| toy_with(family, json!({"num_hidden_layers": 2, key: false}));
    vec![
        with_two_layers("qwen2", "use_cache"),
        with_two_layers("qwen3", "tie_word_embeddings"),
        with_two_layers("opt", "do_layer_norm_before"),
        with_two_layers("olmo2", "use_cache"),
        with_two_layers("gpt_neox", "tie_word_embeddings"),
        toy_with("qwen3_5_text", json!({"num_hidden_layers": 4})),
        toy_with("gemma4_text", json!({"num_hidden_layers": 4})),
        toy_with("gemma4_text", json!({"num_hidden_layers": 2, "enable_moe_block": true})),
        with_two_layers("gpt_oss", "use_cache"),
        with_two_layers("qwen3_5_moe_text", "use_cache"),
    ]
}

/// Runs one micro-batch with the given objective, and returns each trained parameter's gradient by name.
fn gradients_with(model: &Model, objective: &mut dyn FnMut(&mut LabelScorer)) -> BTreeMap<String, Tensor> {
    let local = model.build_whole(TensorRank::ONLY, ExpertRank::ONLY);
    let store = PlainStore::new(&local.parameters, Kind::Float);
    let rows =
        [Row { tokens: vec![3, 9, 4, 20, 7], mask: vec![0, 0, 1, 0, 1] }, Row { tokens: vec![5, 6], mask: vec![0, 1] }];
    let host = micro_batch(model, &rows);
    let batch =
        Batch::new(&host, &model.spec, TensorParallel::default(), ContextParallel::default(), None, Device::Cpu);
    let context = StageContext {
        kernels: &Kernels::Cpu,
        kind: Kind::Float,
        tensor_parallel: TensorParallel::default(),
        experts: ExpertContext::default(),
        context_parallel: ContextParallel::default(),
        tiling: Tiling::new(&model.spec, false),
        host_pool: None,
        store: &store,
        recompute: Recompute::Selective,
        is_training: true,
    };
    let (_, activations) = local.stages[0].forward(context, batch, None, objective);
    local.stages[0].backward(context, activations, None);

    let mut by_name = BTreeMap::new();
    for parameter in local.parameters.iter().filter(|parameter| parameter.id.is_trained) {
        let sizes = Vec::from_iter(parameter.shards.iter().map(|shard| shard.slice.len() as i64));
        let parts = store.gradients.borrow()[&parameter.id].view([-1]).split_with_sizes(sizes, 0);
        by_name.extend(parameter.shards.iter().map(|shard| shard.parameter.name.clone()).zip(parts));
    }
    by_name
}

fn gradients(model: &Model) -> BTreeMap<String, Tensor> {
    gradients_with(model, &mut |scorer| drop(scorer.score_and_backward(&Tensor::from_slice(&[1_f32, 1.0, 1.0]))))
}

fn assert_close(name: &str, got: &Tensor, want: &Tensor) {
    assert!(got.allclose(want, 1e-4, 1e-6, false), "{name}: {got} against {want}");
}

#[test]
fn the_modules_use_every_parameter_in_the_table_once() {
    for spec in specs().into_iter().chain(family_names().into_iter().map(toy)) {
        let model = Model::new(spec.clone(), Some(lora_on(&spec, "all-linear", 0.0)));
        let local = model.build_whole(TensorRank::ONLY, ExpertRank::ONLY);
        let shards = local.parameters.iter().flat_map(|parameter| &parameter.shards);
        let mut used = Vec::from_iter(shards.map(|shard| &shard.parameter.name));
        used.sort();
        assert!(used.into_iter().eq(BTreeSet::from_iter(model.parameters.all().map(|parameter| &parameter.name))));
    }
}

#[test]
fn freezing_some_parameters_leaves_the_gradients_of_the_others() {
    let mut random = fastrand::Rng::with_seed(6);
    for spec in specs() {
        let full = Model::new(spec.clone(), None);
        let want = gradients(&full);
        for trained_fraction in [0.05, 0.1, 0.5, 0.9].repeat(8) {
            let partly_frozen =
                Model { parameters: partly_frozen(&spec, trained_fraction, &mut random), ..full.clone() };
            let got = gradients(&partly_frozen);
            assert_eq!(got.len(), partly_frozen.parameters.trained().count());
            for (name, gradient) in got {
                assert_close(&name, &gradient, &want[&name]);
            }
        }
    }
}

#[test]
fn adapters_of_different_ranks_give_the_same_gradients_fused_or_apart() {
    let spec = toy("llama");
    let with_dropout = |dropout: f64| {
        let mut table = lora_on(&spec, "v_proj", dropout).adapt(spec.parameters());
        // Twice the rank and twice the alpha keep the scale, so that the two can be fused.
        let mut wider = lora_on(&spec, "q_proj", dropout);
        wider.rank *= 2;
        wider.alpha *= 2.0;
        let wider = wider.adapt(spec.parameters());
        for weight in wider.base() {
            if let Some(adapter) = wider.adapter_of(&weight.name) {
                table.add_adapter(&weight.name, adapter.clone());
            }
        }
        Model { parameters: table, ..Model::new(spec.clone(), None) }
    };
    // A dropout rate keeps the adapters apart, and does nothing else in a pass that has no dropout key.
    let apart = with_dropout(0.5);
    let fused = with_dropout(0.0);
    assert!(
        fused.build_whole(TensorRank::ONLY, ExpertRank::ONLY).parameters.len()
            < apart.build_whole(TensorRank::ONLY, ExpertRank::ONLY).parameters.len()
    );
    let want = gradients(&apart);
    for (name, gradient) in gradients(&fused) {
        assert_close(&name, &gradient, &want[&name]);
    }
}

#[test]
fn an_objective_may_score_first_and_weigh_each_label_by_itself() {
    let model = Model::new(toy("llama"), None);
    let with_weights = |weights: [f32; 3]| {
        gradients_with(&model, &mut |scorer| drop(scorer.score_and_backward(&Tensor::from_slice(&weights))))
    };
    let first_row = with_weights([1.0, 1.0, 0.0]);
    let second_row = with_weights([0.0, 0.0, 1.0]);
    let got = gradients_with(&model, &mut |scorer| {
        let before = scorer.score().log_probs;
        let after = scorer.score_and_backward(&Tensor::from_slice(&[0.5_f32, 0.5, -2.0])).log_probs;
        assert!(before.row_count() == 3 && before.equal(&after));
    });
    for (name, gradient) in got {
        assert_close(&name, &gradient, &(&first_row[&name] * 0.5 - &second_row[&name] * 2.0));
    }
}

#[test]
fn the_estimated_flops_are_the_textbook_ones() {
    let spec = toy("llama");
    let in_layers = 8 * 12 * (2 * (6 + 2) * 4 + 3 * 20);
    let matrices = (in_layers + 37 * 12) as f64;
    // For 10 tokens: 55 pairs in each of 8 layers, with a score and a weighted value of 6 heads of 4.
    let attention = 3.0 * 2.0 * (55 * 8 * 2 * 6 * 4) as f64;
    assert_eq!(Model::new(spec.clone(), None).training_flops(10), 6.0 * matrices * 10.0 + attention);
    let adapted = Model::new(spec.clone(), Some(lora_on(&spec, "all-linear", 0.0)));
    let adapters = adapted.parameters.trained_elements() as f64;
    assert_eq!(adapted.training_flops(10), (4.0 * matrices + 6.0 * adapters) * 10.0 + attention);
}

#[test]
fn only_the_experts_that_a_token_goes_to_count() {
    let model = Model::new(toy("mixtral"), None);
    let matrices = 8 * 12 * (2 * (6 + 2) * 4 + 5 + 2 * 3 * 20) + 37 * 12;
    let attention = 3.0 * 2.0 * (55 * 8 * 2 * 6 * 4) as f64;
    assert_eq!(model.training_flops(10), 6.0 * matrices as f64 * 10.0 + attention);
    let norms = (2 * 8 + 1) * 12;
    assert_eq!(model.active_elements(), matrices + norms);
}
