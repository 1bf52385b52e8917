//! The `[parallel]` table, checked against the rank count and the model.

use std::ops::Range;

use super::pipeline::{Schedule, stage_layers};
use crate::config::{self, PipelineSchedule};
use crate::error::{Error, Result};
use crate::mesh::{Axes, Mesh};
use crate::model::{Architecture, Share};

#[derive(Clone, Copy, Debug)]
pub struct Topology {
    pub mesh: Mesh,
    /// The ZeRO stage in effect: 0 where there is nobody to shard with.
    pub zero: u8,
    /// Data-parallel ranks that share one copy of the sharded state.
    pub shards: usize,
    pub schedule: Schedule,
    pub sequence: bool,
}

impl Topology {
    pub fn new(settings: &config::Parallel, architecture: &Architecture, ranks: usize, rank: usize) -> Result<Self> {
        let (tensor, pipeline) = (settings.tensor, settings.pipeline);
        let chunks = settings.chunks_per_rank();
        let refuse = |key: &str, problem: String| {
            let possible: Vec<_> = Self::possible_sizes(architecture, ranks, chunks)
                .map(|(tensor, pipeline)| format!("{tensor}x{pipeline}"))
                .collect();
            let possible =
                if possible.is_empty() { "none with these parallel.chunks".into() } else { possible.join(", ") };
            Err(Error::config(
                key,
                format!("{problem}. Sizes of tensor x pipeline that suit this model on {ranks} ranks: {possible}"),
            ))
        };
        if !ranks.is_multiple_of(tensor.saturating_mul(pipeline)) {
            return refuse(
                "parallel.tensor and parallel.pipeline",
                format!("{tensor} x {pipeline} does not divide the job's {ranks} ranks"),
            );
        }
        if !Share::is_possible(architecture, tensor) {
            let Architecture { heads, kv_heads, .. } = architecture;
            return refuse(
                "parallel.tensor",
                format!("{tensor} ranks cannot share {heads} heads with {kv_heads} KV heads"),
            );
        }
        if pipeline.saturating_mul(chunks) > architecture.layers {
            let stages = pipeline.saturating_mul(chunks);
            return refuse(
                "parallel.pipeline",
                format!("{stages} stages need a layer each, and the model has {}", architecture.layers),
            );
        }
        let data = ranks / (tensor * pipeline);
        let shards = if settings.zero == 0 { 1 } else { settings.zero_group.unwrap_or(data) };
        if !data.is_multiple_of(shards) {
            let possible: Vec<_> = divisors(data).map(|size| size.to_string()).collect();
            return Err(Error::config(
                "parallel.zero_group",
                format!("must divide the {data} data-parallel ranks: {}", possible.join(", ")),
            ));
        }
        Ok(Self {
            mesh: Mesh::new(Axes { pipeline, data, tensor }, rank),
            zero: if shards > 1 { settings.zero } else { 0 },
            shards,
            schedule: Schedule {
                ranks: pipeline,
                chunks,
                // One stage has no bubble to fill, and putting work off would only cost memory.
                splits_backward: settings.schedule == PipelineSchedule::ZeroBubble && pipeline > 1,
            },
            sequence: settings.sequence,
        })
    }

    /// Every tensor and pipeline size that suits a model and a rank count.
    pub fn possible_sizes(
        architecture: &Architecture,
        ranks: usize,
        chunks: usize,
    ) -> impl Iterator<Item = (usize, usize)> {
        let tensors = divisors(ranks).filter(|&tensor| Share::is_possible(architecture, tensor));
        let sizes = tensors.flat_map(move |tensor| divisors(ranks / tensor).map(move |pipeline| (tensor, pipeline)));
        sizes.filter(move |(_, pipeline)| pipeline.saturating_mul(chunks) <= architecture.layers)
    }

    /// A pipeline rank's runs of layers, one for each chunk.
    pub fn layers_of(&self, pipeline_rank: usize, architecture: &Architecture) -> Vec<Range<usize>> {
        let stages = stage_layers(architecture, self.schedule.stages());
        stages.into_iter().skip(pipeline_rank).step_by(self.schedule.ranks).collect()
    }

    pub fn shards_gradients(&self) -> bool {
        self.zero >= 2
    }

    pub fn shards_weights(&self) -> bool {
        self.zero >= 3
    }
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::toy;

    #[test]
    fn an_impossible_mesh_is_refused_with_those_that_work() {
        for (tensor, pipeline, ranks, words) in [
            (
                2,
                1,
                3,
                "does not divide the job's 3 ranks. Sizes of tensor x pipeline that suit this model on 3 ranks: 1x1, 1x3",
            ),
            (
                3,
                1,
                6,
                "3 ranks cannot share 6 heads with 2 KV heads. Sizes of tensor x pipeline that suit this model on 6 ranks: 1x1, 1x2, 1x3, 1x6, 2x1, 2x3, 6x1",
            ),
            (1, 9, 9, "the model has 8. Sizes of tensor x pipeline that suit this model on 9 ranks: 1x1, 1x3"),
        ] {
            let settings = config::Parallel { tensor, pipeline, ..Default::default() };
            let message = Topology::new(&settings, &toy("llama"), ranks, 0).unwrap_err().to_string();
            assert!(message.ends_with(words), "{message}");
        }
    }
}
