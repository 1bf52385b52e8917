//! `meshtune plan`.

use std::num::NonZero;

use bytesize::ByteSize;
use indicatif::HumanCount;
use tch::Device;

use super::{ConfigArgs, print, with_inputs};
use crate::comm::World;
use crate::config::DeviceChoice;
use crate::data::{self, Order, Position, Split};
use crate::device::{self, gpu, memory};
use crate::error::Result;
use crate::model::ALLOWED_IMBALANCE;
use crate::parallel::Topology;
use crate::plan::{Estimate, Planner, RowLengths, checkpoint_bytes};

const ASSUMED_GPU: ByteSize = ByteSize::gib(80);
const MAX_RANKS: i64 = 1 << 20;
const LISTED_LAYOUTS: usize = 12;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigArgs,
    /// The job's ranks, over all nodes
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_RANKS))]
    ranks: u32,
    /// What each rank may use, such as 80GiB [default: this machine's; 80GiB for train.device=cuda with no GPU here]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut config = arguments.config.read()?;
    let ranks = arguments.ranks as usize;
    let has_gpu = config.train.device != DeviceChoice::Cpu && gpu::visible().is_ok_and(|gpus| !gpus.is_empty());
    let on_gpu = has_gpu || config.train.device == DeviceChoice::Cuda;
    // A GPU that is not here is taken to be a recent one.
    let has_bf16 = if has_gpu { device::has_bf16(Device::Cuda(0)) } else { on_gpu };
    config.train.precision = config.train.precision.resolve(has_bf16);
    let capacity = if let Some(size) = arguments.memory {
        size.as_u64()
    } else if has_gpu {
        memory::capacity_bytes(Device::Cuda(0))
    } else if on_gpu {
        ASSUMED_GPU.as_u64()
    } else {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        memory::capacity_bytes(Device::Cpu) / ranks.min(cores) as u64
    };
    with_inputs(&World::alone(), &config, |inputs| {
        let model = &inputs.model;
        let topology = Topology::new(&config.parallel, model, ranks, 0)?;
        let rows;
        let steps;
        if config.data.train.is_some() {
            let data = inputs.prepare(Split::Train)?;
            rows = RowLengths::of(&data);
            steps = Some(Order::new(&config, data.rows)?.total_steps(&config.train, 0, Position::default()));
        } else {
            rows = RowLengths::full(data::max_length(&config.data, model.spec.limits())?);
            steps = config.train.max_steps;
        }
        let validation = inputs.prepare_validation().unwrap_or_else(|_already_printed| {
            log::warn!("train would refuse data.validation, and this plan leaves its rows out");
            None
        });
        let validation = validation.as_ref().map(RowLengths::of);
        let planner = Planner { config: &config, model, rows, validation, on_gpu, trains: true, capacity };
        let own = planner.estimate(topology);
        let layouts = planner.alternatives(ranks);
        if !arguments.json {
            return print(describe(&planner, steps, &own, &layouts));
        }
        let mut result = serde_json::json!({
            "steps": steps,
            "peak_memory_bytes": own.peak_memory_bytes,
            "host_memory_bytes": own.footprint.host,
            "fits": planner.fits(&own),
            "micro_batch_tokens": own.micro_batch_tokens,
            "checkpoint_bytes": checkpoint_bytes(model),
            "device": if on_gpu { "cuda" } else { "cpu" },
            "precision": config.train.precision,
            "layouts": layouts,
        });
        if model.spec.mixture().is_some() {
            result["active_parameters"] = model.active_elements().into();
            result["all_to_all_bytes"] = own.all_to_all_bytes.into();
            result["allowed_imbalance"] = ALLOWED_IMBALANCE.into();
        }
        print(result)
    })
}

fn describe(planner: &Planner, steps: Option<u64>, own: &Estimate, layouts: &[Estimate]) -> String {
    let Planner { config, rows, .. } = planner;
    let device = if planner.on_gpu { "GPUs" } else { "CPUs (train.device=cuda plans for GPUs)" };
    let steps = steps.map_or("unknown without data.train".into(), |steps| steps.to_string());
    let mut text = format!(
        "Device:      {device}, {} a rank, {}\n\
         Steps:       {steps}; up to {} rows each, of {} tokens on average and {} at most\n\
         Checkpoint:  {}\nThis layout: {}; it {}\n",
        ByteSize(planner.capacity),
        config.train.precision,
        config.train.global_batch_size,
        rows.mean,
        rows.longest,
        ByteSize(checkpoint_bytes(planner.model)),
        own.footprint,
        if planner.fits(own) { "fits" } else { "does not fit" },
    );
    if planner.on_gpu {
        text += &format!(
            "Host memory: {} a rank, for the optimizer's state when it is offloaded or saved\n",
            ByteSize(own.footprint.host)
        );
    }
    if planner.model.spec.mixture().is_some() {
        text += &format!(
            "Experts:     a token uses {} parameters. In this layout a rank's all-to-alls move {} a step.\n\
             Imbalance:   with parallel.expert above 1, the memory allows for a rank that gets {ALLOWED_IMBALANCE} times \
             its even share of tokens. It computes any more in further rounds, which take time and no memory for activations.\n",
            HumanCount(planner.model.active_elements() as u64),
            ByteSize(own.all_to_all_bytes),
        );
    }
    text += "\n";
    let Some(fastest) = layouts.first() else {
        return text + "No layout fits. More ranks, shorter rows, LoRA or optimizer.offload=true would help.";
    };
    text += "Layouts that fit. Their time is a rough estimate, relative to the first:\n     memory   time  overrides";
    for layout in layouts.iter().take(LISTED_LAYOUTS) {
        let Estimate { tensor, pipeline, zero, recompute, micro_batch_tokens, .. } = layout;
        let expert =
            planner.model.spec.mixture().map_or(String::new(), |_| format!(" parallel.expert={}", layout.expert));
        let memory = ByteSize(layout.peak_memory_bytes).to_string();
        let time = layout.estimated_step_seconds / fastest.estimated_step_seconds;
        text += &format!(
            "\n{memory:>11}  {time:5.2}  parallel.tensor={tensor} parallel.pipeline={pipeline}{expert} \
             parallel.zero={zero} train.recompute={recompute} train.micro_batch_tokens={micro_batch_tokens}"
        );
    }
    if layouts.len() > LISTED_LAYOUTS {
        text += &format!("\nand {} slower ones, which --json lists", layouts.len() - LISTED_LAYOUTS);
    }
    text
}
