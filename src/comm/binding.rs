//! Which device each rank gets, worked out from what all of them can see. No I/O.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::config::{BackendChoice, DeviceChoice};
use crate::device::card::Card;
use crate::error::{Error, Result};

/// What one rank finds where it was started.
#[derive(Clone, Serialize, Deserialize)]
pub struct Surroundings {
    pub host: String,
    pub cpus: Vec<usize>,
    /// The cards by index, or why none can be used.
    pub cards: Result<Vec<Card>, String>,
    /// The variable by which Slurm says that it granted GPUs.
    pub grant: Option<String>,
    /// NCCL takes ranks with different values for ranks on different hosts, and then lets them share a card.
    pub nccl_host_id: Option<String>,
}

impl Surroundings {
    pub fn cards(&self) -> &[Card] {
        self.cards.as_deref().unwrap_or_default()
    }
}

/// The first of Slurm's variables that shows a grant of GPUs, with its value.
pub fn slurm_grant(variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    // The first two list indices, where 0 is a card. The others are counts, which may follow a type and a colon.
    let lists = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"];
    let counts = ["SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_NODE", "SLURM_GPUS"];
    lists.into_iter().chain(counts).find_map(|name| {
        let value = variable(name).filter(|value| !value.is_empty())?;
        (lists.contains(&name) || value.rsplit(':').next() != Some("0")).then(|| format!("{name}={value}"))
    })
}

/// Each rank's index among its own cards, or None if the job runs on CPUs.
pub fn decide(ranks: &[Surroundings], device: DeviceChoice, backend: BackendChoice) -> Result<Option<Vec<usize>>> {
    if !uses_gpus(ranks, device)? {
        if backend == BackendChoice::Nccl {
            return Err(Error::config(
                "parallel.backend",
                "\"nccl\" needs GPUs, and this job runs on CPUs; use \"auto\"",
            ));
        }
        return Ok(None);
    }
    let indices = deal(ranks);
    let mut holders = HashMap::new();
    for (rank, (own, &index)) in ranks.iter().zip(&indices).enumerate() {
        let (host, Card { uuid, name, capability: (major, minor), .. }) = (&own.host, &own.cards()[index]);
        if !own.cards()[index].is_supported() {
            return Err(Error::Refused(format!(
                "rank {rank} on {host} has a {name} (compute capability {major}.{minor}), and CUDA 13 needs 7.5 or \
                 later. Choose other cards, or set train.device = \"cpu\"."
            )));
        }
        if let Some(other) = holders.insert((uuid, &own.nccl_host_id), rank)
            && backend != BackendChoice::Mpi
        {
            return Err(Error::Refused(format!(
                "ranks {other} and {rank} on {host} would share one GPU ({name}, UUID {uuid}), which NCCL does not \
                 allow. Rank {rank} sees {} GPU(s). Start one rank for each GPU, and check CUDA_VISIBLE_DEVICES and \
                 Slurm's --gpus-per-node or --gpus-per-task; or set parallel.backend = \"mpi\" to share the card.",
                own.cards().len()
            )));
        }
    }
    Ok(Some(indices))
}

fn uses_gpus(ranks: &[Surroundings], device: DeviceChoice) -> Result<bool> {
    if device == DeviceChoice::Cpu {
        return Ok(false);
    }
    let Some(rank) = ranks.iter().position(|own| own.cards().is_empty()) else { return Ok(true) };
    let cause = ranks[rank].cards.as_ref().err().map_or("CUDA lists none", String::as_str);
    let lack = format!("rank {rank} on {} has no GPU: {cause}", ranks[rank].host);
    if device == DeviceChoice::Cuda {
        return Err(Error::config("train.device", format!("is \"cuda\", but {lack}")));
    }
    let granted = ranks.iter().find_map(|own| own.grant.as_ref()).map(|grant| format!("Slurm granted GPUs ({grant})"));
    let holder = ranks.iter().position(|own| !own.cards().is_empty()).map(|other| format!("rank {other} has a GPU"));
    match holder.or(granted) {
        Some(reason) => Err(Error::Refused(format!("{reason}, but {lack}. Set train.device = \"cpu\" to use none."))),
        None => Ok(false),
    }
}

/// Each rank takes the first of its cards that the fewest have taken, and ranks with less choice go first.
///
/// Ranks that see the same cards thus take them in order. As cards are told apart by UUID, the same rule serves
/// ranks that each see a card of their own as number 0.
fn deal(ranks: &[Surroundings]) -> Vec<usize> {
    let mut order: Vec<_> = (0..ranks.len()).collect();
    order.sort_by_key(|&rank| ranks[rank].cards().len());
    let (mut takers, mut indices) = (HashMap::<&str, usize>::new(), vec![0; ranks.len()]);
    for rank in order {
        let cards = ranks[rank].cards().iter().enumerate();
        let (index, card) = cards
            .min_by_key(|(_, card)| (!card.is_supported(), takers.get(card.uuid.as_str()).copied()))
            .expect("every rank has a card");
        *takers.entry(&card.uuid).or_default() += 1;
        indices[rank] = index;
    }
    indices
}

#[cfg(test)]
mod tests {
    use BackendChoice::{Auto as Any, Mpi, Nccl};
    use DeviceChoice::{Auto, Cpu, Cuda};

    use super::*;

    /// A word for each rank, with a letter for each card that it sees. `o` is an old card, `-` stands for no driver,
    /// `!` for a grant from Slurm, and a digit is the rank's NCCL_HOSTID.
    fn ranks(words: &str) -> Vec<Surroundings> {
        let card = |letter: char| Card {
            uuid: letter.into(),
            name: "card".into(),
            capability: if letter == 'o' { (7, 0) } else { (9, 0) },
            memory_bytes: 1,
        };
        let rank = |word: &str| Surroundings {
            host: "node".into(),
            cpus: Vec::new(),
            cards: match word.contains('-') {
                true => Err("no driver".into()),
                false => Ok(word.chars().filter(char::is_ascii_alphabetic).map(card).collect()),
            },
            grant: word.contains('!').then(|| "SLURM_GPUS=1".into()),
            nccl_host_id: word.chars().find(char::is_ascii_digit).map(String::from),
        };
        words.split(' ').map(rank).collect()
    }

    #[test]
    fn ranks_get_the_cards_that_the_launch_meant() {
        for (launch, words, device, backend, expected) in [
            ("--gpus-per-node", "AB! AB! CD! CD!", Auto, Any, Some(vec![0, 1, 0, 1])),
            ("ranks dealt round the nodes", "AB CD AB CD", Cuda, Nccl, Some(vec![0, 0, 1, 1])),
            ("--gpus-per-task", "A! B! C! D!", Auto, Any, Some(vec![0, 0, 0, 0])),
            ("--gpu-bind=closest", "AB AB CD CD", Auto, Any, Some(vec![0, 1, 0, 1])),
            ("CUDA_VISIBLE_DEVICES rotated for each rank", "ABC BCA CAB", Auto, Any, Some(vec![0, 0, 0])),
            ("one rank with less choice", "AB A", Auto, Any, Some(vec![1, 0])),
            ("cards to spare", "ABCD ABCD", Auto, Any, Some(vec![0, 1])),
            ("an old card for the display", "oA", Auto, Any, Some(vec![1])),
            ("sharing over MPI", "AB AB AB AB AB", Auto, Mpi, Some(vec![0, 1, 0, 1, 0])),
            ("sharing as two hosts", "A1 A2", Cuda, Nccl, Some(vec![0, 0])),
            ("no GPUs", "- -", Auto, Any, None),
            ("CPUs by choice", "A! -!", Cpu, Mpi, None),
        ] {
            assert_eq!(decide(&ranks(words), device, backend).unwrap(), expected, "{launch}");
        }
    }

    #[test]
    fn launches_that_cannot_work_are_explained() {
        for (words, device, backend, expected) in [
            ("AB AB AB", Auto, Any, "ranks 0 and 2 on node would share one GPU (card, UUID A)"),
            ("A1 A2 A1", Auto, Nccl, "ranks 0 and 2 on node would share"),
            ("A -", Cuda, Any, "train.device: is \"cuda\", but rank 1 on node has no GPU: no driver"),
            ("- A", Auto, Mpi, "rank 1 has a GPU, but rank 0 on node has no GPU"),
            ("-! -!", Auto, Any, "Slurm granted GPUs (SLURM_GPUS=1), but rank 0"),
            ("!", Auto, Any, "CUDA lists none"),
            ("-", Auto, Nccl, "parallel.backend: \"nccl\" needs GPUs"),
            ("A B", Cpu, Nccl, "parallel.backend: \"nccl\" needs GPUs"),
            ("A o", Auto, Any, "rank 1 on node has a card (compute capability 7.0)"),
        ] {
            let error = decide(&ranks(words), device, backend).unwrap_err();
            assert!(error.to_string().contains(expected) && error.exit_code() == 2, "{words}: {error}");
        }
    }

    #[test]
    fn ranks_that_see_the_same_cards_in_any_order_load_them_evenly() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let mut letters: Vec<_> = ('A'..).take(random.usize(1..9)).collect();
            let words = (0..random.usize(1..20)).map(|_| {
                random.shuffle(&mut letters);
                String::from_iter(&letters)
            });
            let ranks = ranks(&words.collect::<Vec<_>>().join(" "));
            let taken: Vec<_> = ranks.iter().zip(deal(&ranks)).map(|(own, index)| &own.cards()[index].uuid).collect();
            let takers = |uuid| taken.iter().filter(|&other| other == uuid).count();
            assert_eq!(taken.iter().map(takers).max(), Some(ranks.len().div_ceil(letters.len())));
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
