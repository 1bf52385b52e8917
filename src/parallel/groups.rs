//! The groups of ranks that this one exchanges tensors with.

use std::rc::Rc;

use tch::Device;

use super::Topology;
use crate::comm::{Backend, Group, PIPELINE_GROUP};
use crate::device::Stopwatch;
use crate::error::Result;
use crate::mesh::Axes;
use crate::model::{Model, Share};

pub struct Groups {
    pub tensor: Group,
    /// The tensor ranks that hold this rank's KV head.
    pub kv_replicas: Group,
    pub pipeline: Group,
    /// The first and the last stage, where both train the token table.
    pub tied: Group,
    /// The data-parallel ranks that hold the other shards.
    pub shards: Group,
    /// The data-parallel ranks that hold the same shard.
    pub replicas: Group,
    pub world: Group,
    /// The time spent on any of them that no computation hid.
    pub exposed: Rc<Stopwatch>,
}

impl Groups {
    pub fn connect(backend: &dyn Backend, topology: &Topology, model: &Model, device: Device) -> Result<Self> {
        let (mesh, exposed) = (topology.mesh, Rc::new(Stopwatch::new(device)));
        let group = |name, key: &dyn Fn(Axes) -> Axes| {
            Group::new(backend, name, &mesh.ranks_with_same(key), mesh.rank(), exposed.clone())
        };
        let (kv_replicas, shards) = (Share::kv_replicas(&model.architecture, mesh.size.tensor), topology.shards);
        let trains_tied_table = model.architecture.tied && model.lora.is_none();
        let joins_first_stage = |at: Axes| trains_tied_table && at.pipeline + 1 == mesh.size.pipeline;
        Ok(Self {
            tensor: group("tensor", &|at| Axes { tensor: 0, ..at })?,
            kv_replicas: group("KV head", &|at| Axes { tensor: at.tensor / kv_replicas, ..at })?,
            pipeline: group(PIPELINE_GROUP, &|at| Axes { pipeline: 0, ..at })?,
            tied: group("tied embedding", &|at| if joins_first_stage(at) { Axes { pipeline: 0, ..at } } else { at })?,
            shards: group("ZeRO shard", &|at| Axes { data: at.data / shards, ..at })?,
            replicas: group("data replica", &|at| Axes { data: at.data % shards, ..at })?,
            world: group("world", &|_| mesh.at)?,
            exposed,
        })
    }
}
