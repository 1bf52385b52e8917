//! One or more linear modules that read the same input, as one matrix, with their biases and LoRA adapters.

use std::ops::Range;

use tch::Tensor;

use super::lora::Lora;
use super::parameters::{Builder, Contribution, Fill, Piece, Sharing, SlotId};
use super::pass::{DropoutSite, Pass, Tokens};
use crate::device::TensorExt;
use crate::mesh::Slice;
use crate::ops::matmul::{Addend, product};

/// How the tensor ranks divide a matrix.
#[derive(Clone, Copy, PartialEq)]
pub enum Split {
    /// By output: its input enters a tensor-parallel slice.
    Outputs,
    /// By input: its output leaves the slice.
    Inputs,
    None,
}

/// A Hugging Face module, and the part of its `[outputs, inputs]` weight that this rank holds.
pub struct Module {
    pub name: String,
    pub shape: [usize; 2],
    pub slice: Slice,
    pub sharing: Sharing,
}

pub struct Linear {
    split: Split,
    tokens: Tokens,
    weight: SlotId,
    bias: Option<SlotId>,
    adapters: Vec<Adapters>,
    /// The global index of the input's first column.
    first_input: usize,
}

/// LoRA adapters that see the same input, so that their A factors are one matrix.
struct Adapters {
    down: SlotId,
    /// Each adapter's B factor, with the output columns that it adds to.
    ups: Vec<(SlotId, Range<usize>)>,
    scale: f64,
    dropout: Option<DropoutSite>,
}

/// For each [`Adapters`], its input times A, scaled.
pub struct Saved(Vec<Tensor>);

impl Module {
    /// This rank holds all of it.
    pub fn whole(name: String, shape: [usize; 2]) -> Self {
        Self { name, shape, slice: Slice::whole(&shape), sharing: Sharing::Outside }
    }

    pub fn outputs(name: String, shape: [usize; 2], rows: Range<usize>, sharing: Sharing) -> Self {
        Self { name, shape, slice: Slice { rows, columns: 0..shape[1] }, sharing }
    }

    pub fn inputs(name: String, shape: [usize; 2], columns: Range<usize>) -> Self {
        Self { name, shape, slice: Slice { rows: 0..shape[0], columns }, sharing: Sharing::Nobody }
    }

    pub fn weight(&self, fill: Fill) -> Piece {
        Piece {
            name: format!("{}.weight", self.name),
            shape: self.shape.to_vec(),
            slice: self.slice.clone(),
            sharing: self.sharing,
            fill,
        }
    }

    fn bias(&self, held: bool) -> Piece {
        let slice = Slice { rows: 0..1, columns: if held { self.slice.rows.clone() } else { 0..0 } };
        Piece {
            name: format!("{}.bias", self.name),
            shape: vec![self.shape[0]],
            slice,
            sharing: self.sharing,
            fill: Fill::Constant(0.0),
        }
    }

    /// The factor on the side that is split is split alike. The other is whole on every rank.
    fn lora_factors(&self, lora: &Lora, split: Split) -> [Piece; 2] {
        let ([outputs, inputs], rank, [down, up]) = (self.shape, lora.rank, Lora::tensor_names(&self.name));
        let sharing = |unsplit_under: Split| if split == unsplit_under { Sharing::Inside } else { self.sharing };
        let down_region = Slice { rows: 0..rank, columns: self.slice.columns.clone() };
        let up_region = Slice { rows: self.slice.rows.clone(), columns: 0..rank };
        let bound = (inputs as f32).sqrt().recip();
        [
            Piece {
                name: down,
                shape: vec![rank, inputs],
                slice: down_region,
                sharing: sharing(Split::Outputs),
                fill: Fill::Uniform { bound },
            },
            Piece {
                name: up,
                shape: vec![outputs, rank],
                slice: up_region,
                sharing: sharing(Split::Inputs),
                fill: Fill::Constant(0.0),
            },
        ]
    }
}

impl Linear {
    pub fn new(builder: &mut Builder, modules: &[Module], split: Split, biased: bool, tokens: Tokens) -> Self {
        let weight = builder.base(modules.iter().map(|module| module.weight(builder.matrix_fill())).collect());
        let holds_bias = split != Split::Inputs || builder.share.is_first;
        // Declared even where it is empty, so that slots have the same ids on all ranks.
        let bias = biased.then(|| builder.base(modules.iter().map(|module| module.bias(holds_bias)).collect()));
        let adapters = builder.lora.map_or_else(Vec::new, |lora| Adapters::declare(builder, lora, modules, split));
        Self {
            split,
            tokens,
            weight,
            bias: bias.filter(|_| holds_bias),
            adapters,
            first_input: modules[0].slice.columns.start,
        }
    }

    /// Whether the backward pass needs the input.
    pub fn is_trained(&self) -> bool {
        self.weight.trained || !self.adapters.is_empty()
    }

    fn entered_if(&self, split: Split, pass: &Pass, x: &Tensor) -> Tensor {
        if self.split == split { pass.enter(x, self.tokens) } else { x.shallow_clone() }
    }

    fn left_if(&self, split: Split, pass: &Pass, x: Tensor) -> Box<dyn FnOnce() -> Tensor> {
        if self.split == split { pass.seams.leave(x) } else { Box::new(|| x) }
    }

    fn dropped(&self, pass: &Pass, adapters: &Adapters, x: &Tensor) -> Tensor {
        pass.dropout(adapters.dropout, x, self.tokens, self.first_input)
    }

    pub fn forward(&self, pass: &Pass, input: &Tensor) -> (Tensor, Saved) {
        let input = self.entered_if(Split::Outputs, pass, input);
        let narrow = |adapters: &Adapters| {
            pass.product(&self.dropped(pass, adapters, &input), &pass.weight(adapters.down).tr()) * adapters.scale
        };
        let saved = Saved(self.adapters.iter().map(narrow).collect());
        let ups = self.adapters.iter().zip(&saved.0).flat_map(|(adapters, narrow)| adapters.each_up(narrow));
        let addends: Vec<_> = ups.map(|(up, columns, a)| Addend { columns, a, b: pass.weight(up).tr() }).collect();
        let bias = self.bias.map(|bias| pass.weight(bias));
        let output = product(pass.kernels, &input, &pass.weight(self.weight).tr(), bias, &addends);
        (self.left_if(Split::Inputs, pass, output)(), saved)
    }

    /// Returns the input's gradient if `needs_input_grad`. `input` is called only if something here is trained.
    pub fn backward(
        &self,
        pass: &Pass,
        input: impl FnOnce() -> Tensor,
        saved: Saved,
        grad: &Tensor,
        needs_input_grad: bool,
    ) -> Option<Tensor> {
        let grad = self.entered_if(Split::Inputs, pass, grad);
        let input = self.is_trained().then(|| self.entered_if(Split::Outputs, pass, &input()));
        let grad_narrows: Vec<_> = self.adapters.iter().map(|adapters| adapters.grad_narrow(pass, &grad)).collect();
        let grad_input =
            needs_input_grad.then(|| self.left_if(Split::Outputs, pass, self.grad_input(pass, &grad, &grad_narrows)));

        // The weights' gradients are computed while the ranks sum the input's.
        if let Some(input) = input {
            pass.contribute_product(self.weight, &grad, &input);
            self.bias.into_iter().for_each(|bias| pass.contribute(bias, || Contribution::RowSum(grad.shallow_clone())));
            for ((adapters, narrow), grad_narrow) in self.adapters.iter().zip(saved.0).zip(grad_narrows) {
                pass.contribute_product(adapters.down, &grad_narrow, &self.dropped(pass, adapters, &input));
                for (up, columns, narrow) in adapters.each_up(&narrow) {
                    pass.contribute_product(up, &grad.columns(columns), &narrow);
                }
            }
        }
        grad_input.map(|summed| summed())
    }

    /// This rank's term of the input's gradient.
    fn grad_input(&self, pass: &Pass, grad: &Tensor, grad_narrows: &[Tensor]) -> Tensor {
        let weight = pass.weight(self.weight);
        let (plain, masked): (Vec<_>, Vec<_>) =
            self.adapters.iter().zip(grad_narrows).partition(|(adapters, _)| adapters.dropout.is_none());
        let addend = |(adapters, grad_narrow): (&Adapters, &Tensor)| Addend {
            columns: 0..weight.column_count(),
            a: grad_narrow.shallow_clone(),
            b: pass.weight(adapters.down).shallow_clone(),
        };
        let total = product(pass.kernels, grad, weight, None, &Vec::from_iter(plain.into_iter().map(addend)));
        for (adapters, grad_narrow) in masked {
            total.accumulate(&self.dropped(pass, adapters, &pass.product(grad_narrow, pass.weight(adapters.down))));
        }
        total
    }
}

impl Adapters {
    fn declare(builder: &mut Builder, lora: &Lora, modules: &[Module], split: Split) -> Vec<Self> {
        let mut end = 0;
        let placed = modules.iter().map(|module| {
            end += module.slice.rows.len();
            (module, end - module.slice.rows.len()..end)
        });
        let adapted: Vec<_> = placed.filter(|(module, _)| lora.modules.contains(&module.name)).collect();
        // Under dropout each adapter has a mask of its own, and so an input of its own.
        let together = if lora.dropout > 0.0 { 1 } else { modules.len() };
        let declare = |group: &[(&Module, Range<usize>)]| {
            let (downs, ups): (Vec<_>, Vec<_>) =
                group.iter().map(|(module, _)| module.lora_factors(lora, split).into()).unzip();
            Self {
                dropout: DropoutSite::new(lora.dropout, &downs[0].name),
                down: builder.adapter(downs),
                ups: ups
                    .into_iter()
                    .zip(group)
                    .map(|(up, (_, columns))| (builder.adapter(vec![up]), columns.clone()))
                    .collect(),
                scale: lora.scale(),
            }
        };
        adapted.chunks(together).map(declare).collect()
    }

    /// Each B factor, with its output columns and its part of the input times A.
    fn each_up(&self, narrow: &Tensor) -> impl Iterator<Item = (SlotId, Range<usize>, Tensor)> {
        let parts = narrow.chunk(self.ups.len() as i64, 1);
        self.ups.iter().zip(parts).map(|((up, columns), part)| (*up, columns.clone(), part))
    }

    /// The gradient of the input times A.
    fn grad_narrow(&self, pass: &Pass, grad: &Tensor) -> Tensor {
        let parts: Vec<_> = self
            .ups
            .iter()
            .map(|(up, columns)| pass.product(&grad.columns(columns.clone()), pass.weight(*up)))
            .collect();
        Tensor::cat(&parts, 1) * self.scale
    }
}
