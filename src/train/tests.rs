//! Every mesh's ranks make calls that match under NCCL's rules.

use tch::Device;

use super::trainer::Trainer;
use crate::comm::recording::{self, Log, Recorder};
use crate::config::Config;
use crate::data::{Packer, Row};
use crate::model::{Lora, Model, toy};
use crate::ops::Kernels;
use crate::parallel::Topology;

/// Two steps, the second of a single row, and an evaluation.
fn record(config: &Config, model: &Model, ranks: usize, rank: usize, rows: &[Row]) -> Log {
    let (topology, recorder) =
        (Topology::new(&config.parallel, &model.architecture, ranks, rank).unwrap(), Recorder::default());
    let mut trainer = Trainer::new(config, model, topology, &recorder, Kernels::Cpu, Device::Cpu, true).unwrap();
    let size = topology.mesh.size;
    let packer = Packer {
        ranks: size.data,
        token_budget: 12,
        min_micro_batches: size.pipeline,
        share_prefixes: !model.has_dropout(),
        cost: model.architecture.cost(),
    };
    trainer.store.publish();
    for (step, rows) in [(1, rows), (2, &rows[..1])] {
        trainer.attempt(step, 0.1, &packer.pack(rows, topology.mesh.at.data), &mut || ());
    }
    trainer.evaluate(&packer.pack(rows, topology.mesh.at.data));
    drop(trainer);
    assert_eq!(*recorder.in_flight.borrow(), 0, "a call was never waited for");
    recorder.log.take()
}

#[test]
fn the_ranks_calls_match_on_any_mesh() {
    let mut random = fastrand::Rng::with_seed(9);
    let mut meshes = Vec::new();
    for (data, tensor, pipeline) in [
        (2, 1, 1),
        (3, 1, 1),
        (1, 2, 1),
        (1, 4, 1),
        (1, 1, 2),
        (1, 1, 4),
        (2, 2, 1),
        (2, 1, 3),
        (1, 2, 2),
        (2, 2, 2),
        (4, 1, 2),
    ] {
        meshes.extend((0..4).map(|zero| (data, tensor, pipeline, zero)));
    }
    for (data, tensor, pipeline, zero) in meshes {
        let mut overrides = vec![
            "model.path=toy".to_owned(),
            format!("parallel.tensor={tensor}"),
            format!("parallel.pipeline={pipeline}"),
            format!("parallel.zero={zero}"),
        ];
        let mut pick =
            |key: &str, values: &[&str]| overrides.push(format!("{key}={}", values[random.usize(..values.len())]));
        pick("parallel.schedule", &["1f1b", "interleaved", "zero-bubble"]);
        pick("parallel.sequence", &["true", "false"]);
        pick("train.recompute", &["none", "selective", "full"]);
        pick("train.precision", &["fp32", "bf16"]);
        pick("optimizer.offload", &["true", "false"]);
        if data == 4 && zero > 0 {
            pick("parallel.zero_group", &["2"]);
        }
        if zero % 2 == 1 {
            pick("lora.targets", &["all-linear", "layers.5.self_attn.v_proj"]);
        }
        let config = Config::from_table(toml::Table::new(), &overrides).unwrap();
        let architecture = toy(["llama", "qwen2", "qwen3", "opt"][random.usize(..4)]);
        let model =
            Model { lora: config.lora.as_ref().map(|lora| Lora::resolve(lora, &architecture).unwrap()), architecture };
        let row = |length: usize| Row {
            tokens: (0..length as u32).collect(),
            mask: (0..length).map(|at| u8::from(2 * at >= length)).collect(),
        };
        let rows: Vec<_> = (0..random.usize(1..10)).map(|_| row(random.usize(2..12))).collect();

        let ranks = data * tensor * pipeline;
        let logs: Vec<_> = (0..ranks).map(|rank| record(&config, &model, ranks, rank, &rows)).collect();
        assert!(logs.iter().all(|log| log.len() > 3));
        recording::play(logs).unwrap_or_else(|stuck| panic!("{overrides:?} on {ranks} ranks:\n{stuck}"));
    }
}

#[test]
fn each_zero_stage_frees_what_it_shards() {
    let model = Model { architecture: toy("llama"), lora: None };
    let held = |zero: u8| {
        let overrides = ["model.path=toy".into(), "train.precision=fp32".into(), format!("parallel.zero={zero}")];
        let config = Config::from_table(toml::Table::new(), &overrides).unwrap();
        let topology = Topology::new(&config.parallel, &model.architecture, 4, 1).unwrap();
        let mut trainer =
            Trainer::new(&config, &model, topology, &Recorder::default(), Kernels::Cpu, Device::Cpu, true).unwrap();
        let packer = Packer {
            ranks: 1,
            token_budget: 9,
            min_micro_batches: 1,
            share_prefixes: false,
            cost: model.architecture.cost(),
        };
        trainer.attempt(1, 0.1, &packer.pack(&[Row { tokens: vec![1, 2, 3], mask: vec![0, 1, 1] }], 0), &mut || ());
        let buckets = &trainer.store.buckets;
        buckets.iter().map(|bucket| bucket.elements_held()).sum::<usize>() as f64
            / buckets.iter().map(|bucket| bucket.layout.len).sum::<usize>() as f64
    };
    assert_eq!([0, 1, 2, 3].map(held), [4.0, 2.5, 1.75, 1.0]);
}
