//! The specs of projections and norms, which larger specs are made of.

use crate::model::params::{Init, Parameter, Partition, Placement, Role, Unit, bias_name, weight_name};
use crate::ops::norm::NormKind;

/// A linear module.
#[derive(Clone, Debug)]
pub struct ProjectionSpec {
    /// The module's full name in transformers.
    pub module: String,
    pub outputs: usize,
    pub inputs: usize,
    pub has_bias: bool,
    pub placement: Placement,
}

#[derive(Clone, Debug)]
pub struct NormSpec {
    pub module: String,
    pub width: usize,
    pub kind: NormKind,
    pub eps: f64,
}

/// The parameters that specs have declared so far.
pub(super) struct Declarations {
    pub parameters: Vec<Parameter>,
    /// The unit that the next parameters belong to.
    pub unit: Unit,
    /// The standard deviation of a random matrix's elements.
    pub init_std: f32,
}

impl Declarations {
    pub fn matrix(&mut self, module: &str, outputs: usize, inputs: usize, role: Role, placement: Placement) {
        let init = Init::Normal { std: self.init_std };
        let shape = vec![outputs, inputs];
        self.parameters.push(Parameter::new(weight_name(module), shape, role, self.unit, placement, init));
    }

    fn vector(&mut self, name: String, length: usize, role: Role, placement: Placement, value: f32) {
        self.parameters.push(Parameter::new(name, vec![length], role, self.unit, placement, Init::Constant(value)));
    }
}

impl ProjectionSpec {
    /// Tensor ranks divide its outputs, so it begins a tensor-parallel region.
    pub fn column_parallel(module: String, inputs: usize, outputs: Partition, has_bias: bool) -> Self {
        Self { module, outputs: outputs.size(), inputs, has_bias, placement: Placement::ShardedOutputs(outputs) }
    }

    /// Tensor ranks divide its inputs, so it ends a tensor-parallel region.
    pub fn row_parallel(module: String, inputs: Partition, outputs: usize, has_bias: bool) -> Self {
        Self { module, outputs, inputs: inputs.size(), has_bias, placement: Placement::ShardedInputs(inputs) }
    }

    /// Every tensor rank holds all of it. It has no bias.
    pub fn replicated(module: String, inputs: usize, outputs: usize) -> Self {
        Self { module, outputs, inputs, has_bias: false, placement: Placement::Replicated }
    }

    pub(super) fn declare(&self, declarations: &mut Declarations) {
        declarations.matrix(&self.module, self.outputs, self.inputs, Role::Projection, self.placement);
        if self.has_bias {
            let is_row_parallel = matches!(self.placement, Placement::ShardedInputs(_));
            let placement = if is_row_parallel { Placement::FirstRank } else { self.placement };
            declarations.vector(bias_name(&self.module), self.outputs, Role::Bias, placement, 0.0);
        }
    }
}

impl NormSpec {
    pub fn has_bias(&self) -> bool {
        self.kind == NormKind::Layer
    }

    pub(super) fn declare(&self, declarations: &mut Declarations, placement: Placement) {
        declarations.vector(weight_name(&self.module), self.width, Role::NormWeight, placement, 1.0);
        if self.has_bias() {
            declarations.vector(bias_name(&self.module), self.width, Role::Bias, placement, 0.0);
        }
    }
}
