//! The process groups that this rank belongs to.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use tch::Device;

use super::topology::Topology;
use crate::comm::{Backend, Group, PIPELINE_GROUP};
use crate::device::Stopwatch;
use crate::error::Result;
use crate::mesh::Axes;
use crate::model::Model;
use crate::model::params::Unit;

pub struct Groups {
    pub tensor: Rc<Group>,
    /// The tensor ranks that hold the same shard of a parameter as this one, keyed by how many they are. It has the
    /// whole tensor group, for replicated parameters, and a smaller group for each way of replicating KV heads.
    pub tensor_replicas: BTreeMap<usize, Rc<Group>>,
    pub context: Rc<Group>,
    pub pipeline: Rc<Group>,
    /// The first and the last pipeline rank, where both train a tied embedding. Otherwise only this rank.
    pub tied: Rc<Group>,
    /// The data-parallel and context ranks that hold the other experts.
    pub expert: Rc<Group>,
    pub zero: ZeroGroups,
    /// The same for experts, among the ranks that hold the same ones.
    pub expert_zero: ZeroGroups,
    pub world: Rc<Group>,
    /// Only this rank, so that its collectives do nothing.
    pub alone: Rc<Group>,
    /// The time spent on communication that no computation overlapped.
    pub exposed_time: Rc<Stopwatch>,
}

#[derive(Clone)]
pub struct ZeroGroups {
    /// The data-parallel and context ranks that hold the other ZeRO shards.
    pub dp_shard: Rc<Group>,
    /// Those that hold the same ZeRO shard.
    pub dp_replicate: Rc<Group>,
}

impl Groups {
    /// All ranks connect their groups in the same order, since connecting is a collective.
    pub fn connect(backend: &dyn Backend, topology: &Topology, model: &Model, device: Device) -> Result<Self> {
        let mesh = topology.mesh;
        let exposed_time = Rc::new(Stopwatch::new(device));
        // A group is the ranks whose coordinates give the same key as this rank's.
        let group = |name, key: &dyn Fn(Axes) -> Axes| {
            Group::new(backend, name, &mesh.ranks_with_same(key), mesh.rank(), exposed_time.clone()).map(Rc::new)
        };

        let tensor = group("tensor", &|coords| Axes { tensor: 0, ..coords })?;
        let replica_counts: BTreeSet<_> =
            model.parameters.trained().map(|parameter| parameter.placement.replicas(tensor.size)).collect();
        let mut tensor_replicas = BTreeMap::new();
        for count in replica_counts.into_iter().filter(|&count| count > 1) {
            let replicas = if count == tensor.size {
                tensor.clone()
            } else {
                group("KV head", &|coords| Axes { tensor: coords.tensor / count, ..coords })?
            };
            tensor_replicas.insert(count, replicas);
        }

        let trains_tied =
            model.spec.head.is_tied && model.parameters.trained().any(|trained| trained.unit == Unit::Embedding);
        let joins_first_stage = |coords: Axes| trains_tied && coords.pipeline + 1 == mesh.size.pipeline;
        let by_replica = |name, key: &dyn Fn(usize) -> usize| {
            group(name, &|coords| Axes { data: key(mesh.replica_at(coords)), context: 0, ..coords })
        };
        let &Topology { dp_shard_size, expert_size, .. } = topology;
        let zero = ZeroGroups {
            dp_shard: by_replica("ZeRO shard", &|replica| replica / dp_shard_size)?,
            dp_replicate: by_replica("data replica", &|replica| replica % dp_shard_size)?,
        };
        // One copy of all the experts' state spans this many consecutive ranks.
        let span = dp_shard_size.max(expert_size);
        let expert_zero = if expert_size == 1 {
            zero.clone()
        } else {
            ZeroGroups {
                dp_shard: by_replica("experts' ZeRO shard", &|replica| replica / span * span + replica % expert_size)?,
                dp_replicate: by_replica("experts' replica", &|replica| replica % span)?,
            }
        };
        Ok(Self {
            tensor,
            tensor_replicas,
            context: group("context", &|coords| Axes { context: 0, ..coords })?,
            pipeline: group(PIPELINE_GROUP, &|coords| Axes { pipeline: 0, ..coords })?,
            tied: group("tied embedding", &|coords| {
                if joins_first_stage(coords) { Axes { pipeline: 0, ..coords } } else { coords }
            })?,
            expert: by_replica("expert", &|replica| replica / expert_size)?,
            zero,
            expert_zero,
            world: group("world", &|_| mesh.coords)?,
            alone: group("single rank", &|coords| coords)?,
            exposed_time,
        })
    }
}
