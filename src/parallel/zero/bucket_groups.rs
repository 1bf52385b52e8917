//! The ranks that one bucket is sharded and replicated over.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::layout::BucketKey;
use crate::comm::Group;
use crate::model::params::{Parameter, Unit};
use crate::parallel::groups::Groups;
use crate::parallel::topology::Topology;

/// A bucket makes all its collectives on these, and knows no others. So parameters that are spread over other ranks
/// need only a key and groups of their own.
pub struct BucketGroups {
    /// The ranks that hold the bucket's other ZeRO shards.
    pub dp_shard: Rc<Group>,
    /// The data-parallel ranks that hold the same ZeRO shard.
    pub dp_replicate: Rc<Group>,
    /// The pipeline ranks that train the same bucket, as the first and the last do a tied embedding.
    pub tied: Rc<Group>,
    /// See [`Groups::tensor_replicas`].
    pub tensor_replicas: BTreeMap<usize, Rc<Group>>,
    tensor_ranks: usize,
}

impl BucketGroups {
    pub fn new(key: BucketKey, groups: &Groups, topology: &Topology) -> Self {
        // Frozen weights have no gradient or optimizer state, so there is nothing to shard below ZeRO 3.
        let is_sharded = key.is_trained || topology.shards_weights();
        let zero = if key.has_experts { &groups.expert_zero } else { &groups.zero };
        Self {
            dp_shard: if is_sharded { &zero.dp_shard } else { &groups.alone }.clone(),
            dp_replicate: zero.dp_replicate.clone(),
            tied: if key.unit == Unit::Embedding { &groups.tied } else { &groups.alone }.clone(),
            tensor_replicas: groups.tensor_replicas.clone(),
            tensor_ranks: groups.tensor.size,
        }
    }

    /// The tensor ranks that hold the same shard of a trained `parameter`, unless only this rank does.
    pub fn tensor_replicas_of(&self, parameter: &Parameter) -> Option<&Rc<Group>> {
        self.tensor_replicas.get(&parameter.placement.replicas(self.tensor_ranks))
    }
}
