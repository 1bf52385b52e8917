//! The tensors that one rank computes with, each made of its shards of one or more parameters.

use std::collections::HashMap;
use std::sync::Arc;

use tch::Tensor;

use super::parameter::{Format, Parameter, Unit};
use super::placement::{ExpertRank, TensorRank};
use super::table::ParameterTable;
use crate::mesh::Slice;
use crate::ops::nf4::PackedRow;

/// The slice of a parameter that one tensor rank holds.
#[derive(Clone, Debug)]
pub struct ParameterShard {
    pub parameter: Arc<Parameter>,
    pub slice: Slice,
}

/// A tensor on one rank: its shards, concatenated along the outputs. They agree in unit, format and being trained.
#[derive(Clone, Debug)]
pub struct LocalParameter {
    pub id: LocalId,
    pub shards: Vec<ParameterShard>,
}

/// A local parameter's handle. It is the same on every tensor rank of a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LocalId {
    index: usize,
    pub is_trained: bool,
    pub is_quantized: bool,
}

/// The values of the local parameters that a pass needs.
pub type Weights = HashMap<LocalId, Tensor>;

impl ParameterShard {
    /// The slice as it lies in memory. In a quantised matrix, its columns are the bytes of a packed row.
    pub fn held_slice(&self) -> Slice {
        if self.parameter.format != Format::Nf4 {
            return self.slice.clone();
        }
        Slice { rows: self.slice.rows.clone(), columns: 0..PackedRow { columns: self.slice.columns.len() }.bytes() }
    }
}

impl LocalParameter {
    pub fn first_parameter(&self) -> &Parameter {
        &self.shards[0].parameter
    }

    /// The elements of the tensor that holds it.
    pub fn elements(&self) -> usize {
        self.shards.iter().map(|shard| shard.held_slice().len()).sum()
    }

    pub fn shape(&self) -> Vec<i64> {
        let elements = self.elements() as i64;
        let columns = self.shards[0].held_slice().columns.len() as i64;
        if self.first_parameter().shape.len() == 2 { vec![elements / columns, columns] } else { vec![elements] }
    }
}

/// Collects the local parameters of one rank's modules while they are built.
///
/// Modules are built in the order of the forward pass, so the builder also knows whether anything below is trained.
pub struct Builder<'a> {
    pub table: &'a ParameterTable,
    pub rank: TensorRank,
    pub expert_rank: ExpertRank,
    locals: Vec<LocalParameter>,
    /// Keyed by the name of the first parameter.
    ids: HashMap<String, LocalId>,
    has_trained_below: bool,
}

impl<'a> Builder<'a> {
    pub fn new(table: &'a ParameterTable, rank: TensorRank, expert_rank: ExpertRank) -> Self {
        Self { table, rank, expert_rank, locals: Vec::new(), ids: HashMap::new(), has_trained_below: false }
    }

    /// Makes `unit` the next to be built, and notes whether an earlier one is trained, on this rank or another.
    pub fn start_at(&mut self, unit: Unit) {
        self.has_trained_below = self.table.has_trained_below(unit);
    }

    /// Whether anything up to this point of the forward pass is trained, so that gradients must flow back through it.
    pub fn has_trained_below(&self) -> bool {
        self.has_trained_below
    }

    pub fn shard(&self, name: &str) -> ParameterShard {
        let parameter = self.table.get(name).clone();
        ParameterShard { slice: parameter.placement.slice(&parameter.shape, self.rank), parameter }
    }

    /// This rank's shard of one parameter.
    pub fn local(&mut self, name: &str) -> LocalId {
        self.fused(&[name])
    }

    /// This rank's shards of several parameters, as one tensor. Asking again, as a tied head does, gives the same one.
    pub fn fused(&mut self, names: &[impl AsRef<str>]) -> LocalId {
        let shards = Vec::from_iter(names.iter().map(|name| self.shard(name.as_ref())));
        let first = &shards[0].parameter;
        assert!(shards.iter().all(|shard| shard.parameter.is_trained == first.is_trained), "{} is fused", first.name);
        self.has_trained_below |= first.is_trained;
        if let Some(&id) = self.ids.get(&first.name) {
            return id;
        }
        let is_quantized = first.format == Format::Nf4;
        let id = LocalId { index: self.locals.len(), is_trained: first.is_trained, is_quantized };
        self.ids.insert(first.name.clone(), id);
        self.locals.push(LocalParameter { id, shards });
        id
    }

    pub fn finish(self) -> Vec<LocalParameter> {
        self.locals
    }
}
