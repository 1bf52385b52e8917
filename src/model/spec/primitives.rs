//! The specs of projections and norms, which larger specs are made of.

use std::ops::Range;

use crate::model::params::{
    FileLayout, FileView, Init, Parameter, Partition, Placement, Role, Unit, bias_name, weight_name,
};
use crate::ops::norm::NormKind;

/// A linear module, or a part of one that tensor ranks split in its own way.
#[derive(Clone, Debug)]
pub struct ProjectionSpec {
    /// The module's full name in transformers. A part has a name that transformers does not know.
    pub module: String,
    pub outputs: usize,
    pub inputs: usize,
    pub has_bias: bool,
    pub placement: Placement,
    pub role: Role,
    /// Whether the files store the matrix as `[inputs, outputs]`.
    pub is_transposed: bool,
    part_of: Option<FusedModule>,
}

/// The module that a projection is a part of. The other fields are those of [`FileView`].
#[derive(Clone, Debug)]
struct FusedModule {
    module: String,
    group_size: usize,
    range_in_group: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct NormSpec {
    pub module: String,
    pub width: usize,
    pub kind: NormKind,
    pub scale: NormScale,
    pub eps: f64,
}

/// What a norm multiplies its result by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormScale {
    Weight,
    OnePlusWeight,
    /// The norm has no weight.
    One,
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
    pub fn add(
        &mut self,
        name: String,
        shape: Vec<usize>,
        role: Role,
        placement: Placement,
        init: Init,
    ) -> &mut Parameter {
        self.parameters.push(Parameter::new(name, shape, role, self.unit, placement, init));
        self.parameters.last_mut().expect("it has just been added")
    }

    pub fn matrix(
        &mut self,
        module: &str,
        outputs: usize,
        inputs: usize,
        role: Role,
        placement: Placement,
    ) -> &mut Parameter {
        self.add(weight_name(module), vec![outputs, inputs], role, placement, Init::Normal { std: self.init_std })
    }
}

/// Makes the `parts` one `module` in the files and for LoRA. Its outputs are this many `groups`, each with an equal
/// share of every part in turn: 1 for parts that lie end to end, or the head count for parts interleaved by head.
pub fn fuse<const N: usize>(module: &str, parts: [&mut ProjectionSpec; N], groups: usize) {
    let group_size = parts.iter().map(|part| part.outputs / groups).sum();
    let mut start = 0;
    for part in parts {
        let range_in_group = start..start + part.outputs / groups;
        start = range_in_group.end;
        part.part_of = Some(FusedModule { module: module.into(), group_size, range_in_group });
    }
}

impl ProjectionSpec {
    /// Tensor ranks divide its outputs, so it begins a tensor-parallel region.
    pub fn column_parallel(module: String, inputs: usize, outputs: Partition, has_bias: bool) -> Self {
        let placement = Placement::ShardedOutputs(outputs);
        Self { has_bias, placement, ..Self::replicated(module, inputs, outputs.size()) }
    }

    /// Tensor ranks divide its inputs, so it ends a tensor-parallel region.
    pub fn row_parallel(module: String, inputs: Partition, outputs: usize, has_bias: bool) -> Self {
        let placement = Placement::ShardedInputs(inputs);
        Self { has_bias, placement, ..Self::replicated(module, inputs.size(), outputs) }
    }

    /// Every tensor rank holds all of it. It has no bias.
    pub fn replicated(module: String, inputs: usize, outputs: usize) -> Self {
        let placement = Placement::Replicated;
        Self {
            module,
            outputs,
            inputs,
            has_bias: false,
            placement,
            role: Role::Projection,
            is_transposed: false,
            part_of: None,
        }
    }

    /// A router or a gate, which every tensor rank holds and uses inside a tensor-parallel region.
    pub fn weighing_experts(module: String, inputs: usize, outputs: usize, role: Role) -> Self {
        Self { role, placement: Placement::ReplicatedPartialGrad, ..Self::replicated(module, inputs, outputs) }
    }

    fn view(&self, name: fn(&str) -> String) -> FileView {
        let whole = FileView::whole(&name(&self.module), &[self.outputs]);
        match self.part_of.clone() {
            Some(FusedModule { module, group_size, range_in_group }) => {
                FileView { tensor: name(&module), group_size, range_in_group, ..whole }
            }
            None => whole,
        }
    }

    pub(super) fn weight_view(&self) -> FileView {
        let layout = if self.is_transposed { FileLayout::Transposed } else { FileLayout::Plain };
        FileView { layout, ..self.view(weight_name) }
    }

    /// Returns its weight, and then any bias.
    pub(super) fn declare<'a>(&self, declarations: &'a mut Declarations) -> &'a mut [Parameter] {
        let first = declarations.parameters.len();
        let weight = declarations.matrix(&self.module, self.outputs, self.inputs, self.role, self.placement);
        weight.file = self.weight_view();
        if self.has_bias {
            let is_row_parallel = matches!(self.placement, Placement::ShardedInputs(_));
            let placement = if is_row_parallel { Placement::FirstRank } else { self.placement };
            let bias = declarations.add(
                bias_name(&self.module),
                vec![self.outputs],
                Role::Bias,
                placement,
                Init::Constant(0.0),
            );
            bias.file = self.view(bias_name);
        }
        &mut declarations.parameters[first..]
    }
}

impl NormSpec {
    pub fn layer_norm(module: String, width: usize, eps: f64) -> Self {
        Self { module, width, kind: NormKind::Layer, scale: NormScale::Weight, eps }
    }

    pub fn has_bias(&self) -> bool {
        self.kind == NormKind::Layer
    }

    pub(super) fn declare(&self, declarations: &mut Declarations, placement: Placement) {
        let mut vector = |name: String, role: Role, value: f32| {
            declarations.add(name, vec![self.width], role, placement, Init::Constant(value));
        };
        match self.scale {
            NormScale::Weight => vector(weight_name(&self.module), Role::NormWeight, 1.0),
            NormScale::OnePlusWeight => vector(weight_name(&self.module), Role::NormWeight, 0.0),
            NormScale::One => {}
        }
        if self.has_bias() {
            vector(bias_name(&self.module), Role::Bias, 0.0);
        }
    }
}
