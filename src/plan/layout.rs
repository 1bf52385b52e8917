//! The settings that say how a job is laid out, and that do not affect its results.

use serde::{Deserialize, Serialize};

use crate::config::{self, Config, PipelineSchedule, Recompute};
use crate::model::Model;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub tensor: usize,
    pub context: usize,
    pub pipeline: usize,
    pub expert: usize,
    pub zero: u8,
    pub zero_group: Option<usize>,
    pub sequence: bool,
    pub schedule: PipelineSchedule,
    pub recompute: Recompute,
    pub offload: bool,
}

impl Layout {
    pub fn of(config: &Config) -> Self {
        let config::Parallel { tensor, context, pipeline, expert, zero, zero_group, sequence, schedule, .. } =
            config.parallel;
        let recompute = config.train.recompute;
        let offload = config.optimizer.offload;
        Self { tensor, context, pipeline, expert, zero, zero_group, sequence, schedule, recompute, offload }
    }

    /// The `given` table with this layout's values.
    pub fn parallel(self, given: &config::Parallel) -> config::Parallel {
        let Self { tensor, context, pipeline, expert, zero, zero_group, sequence, schedule, .. } = self;
        config::Parallel {
            auto: false,
            tensor,
            context,
            pipeline,
            expert,
            zero,
            zero_group,
            sequence,
            schedule,
            ..*given
        }
    }

    pub fn apply_to(self, config: &mut Config) {
        config.parallel = self.parallel(&config.parallel);
        config.train.recompute = self.recompute;
        config.optimizer.offload = self.offload;
    }

    /// The overrides that give `config` this layout. The rarer keys are there only where one of the two has them.
    pub fn overrides(self, config: &Config, model: &Model) -> String {
        let has_experts = model.spec.mixture().is_some();
        let Self { tensor, context, pipeline, expert, zero, zero_group, sequence, schedule, recompute, offload } = self;
        let all = [
            Some(format!("parallel.tensor={tensor} parallel.pipeline={pipeline}")),
            (context > 1 || config.parallel.context > 1).then(|| format!("parallel.context={context}")),
            has_experts.then(|| format!("parallel.expert={expert}")),
            Some(format!("parallel.zero={zero}")),
            zero_group.map(|size| format!("parallel.zero_group={size}")),
            (sequence || config.parallel.sequence).then(|| format!("parallel.sequence={sequence}")),
            [schedule, config.parallel.schedule]
                .iter()
                .any(|&schedule| schedule != PipelineSchedule::OneForwardOneBackward)
                .then(|| format!("parallel.schedule={schedule}")),
            (offload || config.optimizer.offload).then(|| format!("optimizer.offload={offload}")),
            Some(format!("train.recompute={recompute}")),
        ];
        Vec::from_iter(all.into_iter().flatten()).join(" ")
    }
}
