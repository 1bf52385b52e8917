//! Chooses each rank's device from what all the ranks can see. It does no I/O.

use std::collections::HashMap;

use super::environment::RankEnvironment;
use super::peers;
use crate::config::{BackendChoice, DeviceChoice};
use crate::device::gpu::GpuInfo;
use crate::error::{Error, Result};

/// The GPUs of a job that runs on them.
#[derive(Debug)]
pub struct Assignment {
    /// Each rank's index among its own GPUs.
    pub indices: Vec<usize>,
    pub warnings: Vec<String>,
}

/// The first of Slurm's variables that shows a grant of GPUs, with its value.
pub fn slurm_grant(variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    // The first two list indices, where 0 is a GPU. The others are counts, which may follow a type and a colon.
    let lists = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"];
    let counts = ["SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_NODE", "SLURM_GPUS"];
    for name in lists.into_iter().chain(counts) {
        let value = variable(name).unwrap_or_default();
        let is_zero_count = counts.contains(&name) && value.rsplit(':').next() == Some("0");
        if !value.is_empty() && !is_zero_count {
            return Some(format!("{name}={value}"));
        }
    }
    None
}

/// Returns `None` if the job runs on CPUs.
pub fn decide(ranks: &[RankEnvironment], device: DeviceChoice, backend: BackendChoice) -> Result<Option<Assignment>> {
    if !uses_gpus(ranks, device)? {
        if backend == BackendChoice::Nccl {
            return Err(Error::config(
                "parallel.backend",
                "\"nccl\" needs GPUs, and this job runs on CPUs; use \"auto\"",
            ));
        }
        return Ok(None);
    }
    let indices = assign(ranks);
    for (rank, (own, &index)) in ranks.iter().zip(&indices).enumerate() {
        let GpuInfo { name, capability: (major, minor), is_supported, .. } = &own.gpus()[index];
        if !is_supported {
            return Err(Error::Refused(format!(
                "rank {rank} on {} has a {name} (compute capability {major}.{minor}). PyTorch's builds for CUDA 12.8 \
                 and 13 need 7.5 or later, and that for CUDA 12.6 takes 7.0 to 9.0. Choose another build or other \
                 GPUs, or set train.device = \"cpu\".",
                own.host
            )));
        }
    }
    let mut warnings = Vec::new();
    if backend != BackendChoice::Mpi && ranks.len() > 1 {
        if let Some(warning) = peers::check(ranks, &indices)? {
            warnings.push(warning);
        }
        if let Some(rank) = ranks.iter().position(|own| own.cpus.len() == 1) {
            warnings.push(format!(
                "rank {rank} may use only one CPU, and NCCL's network thread needs another. Give srun \
                 --cpus-per-task=2 or more, or mpirun --bind-to none."
            ));
        }
    }
    Ok(Some(Assignment { indices, warnings }))
}

fn uses_gpus(ranks: &[RankEnvironment], device: DeviceChoice) -> Result<bool> {
    if device == DeviceChoice::Cpu {
        return Ok(false);
    }
    let Some(rank) = ranks.iter().position(|own| own.gpus().is_empty()) else { return Ok(true) };
    let cause = ranks[rank].gpus.as_ref().err().map_or("CUDA lists none", String::as_str);
    let missing_gpu = format!("rank {rank} on {} has no GPU: {cause}", ranks[rank].host);
    if device == DeviceChoice::Cuda {
        return Err(Error::config("train.device", format!("is \"cuda\", but {missing_gpu}")));
    }
    let granted =
        ranks.iter().find_map(|own| own.slurm_grant.as_ref()).map(|grant| format!("Slurm granted GPUs ({grant})"));
    let other_has_gpu =
        ranks.iter().position(|own| !own.gpus().is_empty()).map(|other| format!("rank {other} has a GPU"));
    match other_has_gpu.or(granted) {
        Some(reason) => {
            Err(Error::Refused(format!("{reason}, but {missing_gpu}. Set train.device = \"cpu\" to use none.")))
        }
        None => Ok(false),
    }
}

/// Each rank takes the first of its GPUs that has the fewest ranks so far. Ranks that see fewer GPUs choose first.
///
/// Ranks that see the same GPUs thus take them in order. As GPUs are told apart by bus id, the same rule serves ranks
/// that each see a GPU of their own as number 0. MIG slices are taken from different GPUs where there is a choice.
fn assign(ranks: &[RankEnvironment]) -> Vec<usize> {
    let mut order: Vec<_> = (0..ranks.len()).collect();
    order.sort_by_key(|&rank| ranks[rank].gpus().len());
    let mut ranks_by_bus = HashMap::<(&String, &String), usize>::new();
    let mut ranks_by_uuid = HashMap::<&String, usize>::new();
    let mut indices = vec![0; ranks.len()];
    for rank in order {
        let host = &ranks[rank].host;
        let candidates = ranks[rank].gpus().iter().enumerate();
        let (index, gpu) = candidates
            .min_by_key(|(_, gpu)| {
                let ranks_on_bus = ranks_by_bus.get(&(host, &gpu.bus_id)).copied().unwrap_or(0);
                let ranks_on_gpu = ranks_by_uuid.get(&gpu.uuid).copied().unwrap_or(0);
                (!gpu.is_supported, ranks_on_bus, ranks_on_gpu)
            })
            .expect("every rank has a GPU");
        *ranks_by_bus.entry((host, &gpu.bus_id)).or_default() += 1;
        *ranks_by_uuid.entry(&gpu.uuid).or_default() += 1;
        indices[rank] = index;
    }
    indices
}

#[cfg(test)]
mod tests {
    use BackendChoice::{Auto as Any, Mpi, Nccl};
    use DeviceChoice::{Auto, Cpu, Cuda};

    use super::*;

    /// Builds ranks from a word each, which has a letter for each GPU that the rank sees and a digit for its
    /// NCCL_HOSTID.
    ///
    /// `o` is an old GPU. `m` and `n` are MIG slices of one GPU, and `p` is a slice of another. `-` stands for no
    /// driver, `!` for a grant from Slurm, `@` for a second host, `=` for a CUDA_VISIBLE_DEVICES that lists the GPUs,
    /// `~` for NCCL_P2P_DISABLE and `.` for a single CPU.
    fn ranks(words: &str) -> Vec<RankEnvironment> {
        let gpu = |letter: char| GpuInfo {
            uuid: letter.into(),
            bus_id: match letter {
                'n' => "m".into(),
                // The second host's GPUs are in the same slots as the first's.
                'X' => "A".into(),
                'Y' => "B".into(),
                other => other.into(),
            },
            name: if "mnp".contains(letter) { "Tesla MIG 1g" } else { "Tesla" }.into(),
            capability: if letter == 'o' { (7, 0) } else { (9, 0) },
            is_supported: letter != 'o',
            memory_bytes: 1,
        };
        let rank = |word: &str| RankEnvironment {
            host: if word.contains('@') { "other" } else { "node" }.into(),
            cpus: if word.contains('.') { vec![0] } else { vec![0, 1] },
            gpus: if word.contains('-') {
                Err("no driver".into())
            } else {
                Ok(word.chars().filter(char::is_ascii_alphabetic).map(gpu).collect())
            },
            slurm_grant: word.contains('!').then(|| "SLURM_GPUS=1".into()),
            nccl_host_id: word.chars().find(char::is_ascii_digit).map(String::from),
            nccl_p2p_disabled: word.contains('~'),
            visible_devices: word.contains('=').then(|| word.into()),
        };
        words.split(' ').map(rank).collect()
    }

    #[test]
    fn ranks_get_the_gpus_that_the_launch_meant() {
        for (launch, words, device, backend, expected) in [
            ("--gpus-per-node", "AB! AB! XY@! XY@!", Auto, Any, Some(vec![0, 1, 0, 1])),
            ("ranks placed round-robin on the nodes", "AB XY@ AB XY@", Cuda, Nccl, Some(vec![0, 0, 1, 1])),
            ("--gpus-per-task with a rank on each node", "A! X@!", Auto, Any, Some(vec![0, 0])),
            ("--gpus-per-task without peer access", "A~! B~!", Auto, Any, Some(vec![0, 0])),
            ("--gpu-bind=closest over MPI", "AB AB CD CD", Auto, Mpi, Some(vec![0, 1, 0, 1])),
            ("CUDA_VISIBLE_DEVICES rotated for each rank", "ABC= BCA= CAB=", Auto, Any, Some(vec![0, 0, 0])),
            ("one rank with less choice", "AB A", Auto, Mpi, Some(vec![1, 0])),
            ("GPUs to spare", "ABCD ABCD", Auto, Any, Some(vec![0, 1])),
            ("an old GPU for the display", "oA", Auto, Any, Some(vec![1])),
            ("sharing over MPI", "AB AB AB AB AB", Auto, Mpi, Some(vec![0, 1, 0, 1, 0])),
            ("sharing as two hosts", "A1 A2", Cuda, Nccl, Some(vec![0, 0])),
            ("slices of two GPUs", "m p", Auto, Any, Some(vec![0, 0])),
            ("a choice of slices", "mnp mnp", Auto, Any, Some(vec![0, 2])),
            ("slices of one GPU over MPI", "mn mn", Auto, Mpi, Some(vec![0, 1])),
            ("one rank on one CPU", "A.", Auto, Any, Some(vec![0])),
            ("no GPUs", "- -", Auto, Any, None),
            ("CPUs by choice", "A! -!", Cpu, Mpi, None),
        ] {
            let assignment = decide(&ranks(words), device, backend).unwrap();
            assert!(assignment.as_ref().is_none_or(|assignment| assignment.warnings.is_empty()), "{launch}");
            assert_eq!(assignment.map(|assignment| assignment.indices), expected, "{launch}");
        }
    }

    #[test]
    fn launches_that_may_fail_or_be_slow_get_one_warning() {
        for (words, expected) in [
            ("A= B= C=", "ranks 0 and 1 on node cannot see each other's GPUs"),
            ("AB AB.", "rank 1 may use only one CPU"),
        ] {
            let warnings = decide(&ranks(words), Auto, Any).unwrap().unwrap().warnings;
            assert!(warnings.len() == 1 && warnings[0].contains(expected), "{words}: {warnings:?}");
        }
    }

    #[test]
    fn launches_that_cannot_work_are_explained() {
        for (words, device, backend, expected) in [
            ("AB AB AB", Auto, Any, "ranks 0 and 2 on node would share one GPU (Tesla, UUID A)"),
            ("A1 A2 A1", Auto, Nccl, "ranks 0 and 2 on node would share"),
            ("A! B!", Auto, Any, "ranks 0 and 1 on node cannot see each other's GPUs"),
            ("AB AB CD CD", Auto, Nccl, "--gpu-bind=none"),
            ("AB AB X@ Y@", Auto, Any, "ranks 2 and 3 on other cannot see"),
            ("AB A", Auto, Any, "cannot see"),
            ("m n", Auto, Any, "ranks 0 and 1 on node have MIG slices of one GPU (Tesla MIG 1g, bus id m)"),
            ("A -", Cuda, Any, "train.device: is \"cuda\", but rank 1 on node has no GPU: no driver"),
            ("- A", Auto, Mpi, "rank 1 has a GPU, but rank 0 on node has no GPU"),
            ("-! -!", Auto, Any, "Slurm granted GPUs (SLURM_GPUS=1), but rank 0"),
            ("!", Auto, Any, "CUDA lists none"),
            ("-", Auto, Nccl, "parallel.backend: \"nccl\" needs GPUs"),
            ("A B", Cpu, Nccl, "parallel.backend: \"nccl\" needs GPUs"),
            ("A o", Auto, Any, "rank 1 on node has a Tesla (compute capability 7.0)"),
        ] {
            let error = decide(&ranks(words), device, backend).unwrap_err();
            assert!(error.to_string().contains(expected) && error.exit_code() == 2, "{words}: {error}");
        }
    }

    #[test]
    fn ranks_that_see_the_same_gpus_in_any_order_load_them_evenly() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let mut letters: Vec<_> = ('A'..).take(random.usize(1..9)).collect();
            let words = (0..random.usize(1..20)).map(|_| {
                random.shuffle(&mut letters);
                String::from_iter(&letters)
            });
            let ranks = ranks(&words.collect::<Vec<_>>().join(" "));
            let taken: Vec<_> = ranks.iter().zip(assign(&ranks)).map(|(own, index)| &own.gpus()[index].uuid).collect();
            let users = |uuid| taken.iter().filter(|&other| other == uuid).count();
            assert_eq!(taken.iter().map(users).max(), Some(ranks.len().div_ceil(letters.len())));
        }
    }

    #[test]
    fn a_grant_is_any_index_or_a_count_above_zero() {
        for (name, value, granted) in [
            ("SLURM_JOB_GPUS", "0", true),
            ("SLURM_GPUS_ON_NODE", "10", true),
            ("SLURM_GPUS_PER_NODE", "h100:4", true),
            ("SLURM_GPUS_ON_NODE", "0", false),
            ("SLURM_GPUS", "a100:0", false),
            ("SLURM_STEP_GPUS", "", false),
        ] {
            assert_eq!(slurm_grant(|asked| (asked == name).then(|| value.into())).is_some(), granted, "{name}={value}");
        }
    }
}
