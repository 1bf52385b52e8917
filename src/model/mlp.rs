//! A layer's MLP, gated or plain.

use tch::Tensor;

use super::layer::Branch;
use super::linear::{self, Linear, Module, Split};
use super::parameters::{Builder, Sharing};
use super::pass::{Pass, Tokens};
use crate::ops::activation::Activation;

pub struct Mlp {
    input: Linear,
    activation: Activation,
    output: Linear,
}

pub struct Saved {
    input: linear::Saved,
    wide: Tensor,
    activated: Option<Tensor>,
    output: linear::Saved,
}

impl Mlp {
    pub fn new(builder: &mut Builder, layer: usize, tokens: Tokens) -> Self {
        let (model, share) = (builder.architecture, builder.share.mlp.clone());
        let input = |name: &&str| {
            Module::outputs(
                model.layer_module(layer, name),
                [model.mlp_width, model.hidden],
                share.clone(),
                Sharing::Nobody,
            )
        };
        let inputs: Vec<_> = model.names.mlp_inputs.iter().map(input).collect();
        let output =
            Module::inputs(model.layer_module(layer, model.names.mlp_output), [model.hidden, model.mlp_width], share);
        Self {
            input: Linear::new(builder, &inputs, Split::Outputs, model.biases.mlp, tokens),
            activation: model.activation,
            output: Linear::new(builder, &[output], Split::Inputs, model.biases.mlp, tokens),
        }
    }
}

impl Branch for Mlp {
    type Saved = Saved;

    fn needs_input(&self) -> bool {
        self.input.is_trained()
    }

    fn forward(&self, pass: &Pass, x: &Tensor) -> (Tensor, Saved) {
        let (wide, input) = self.input.forward(pass, x);
        let activated = self.activation.forward(pass.kernels, &wide);
        let (result, output) = self.output.forward(pass, &activated);
        let activated = (pass.saves_cheap_outputs && self.output.is_trained()).then_some(activated);
        (result, Saved { input, wide, activated, output })
    }

    fn backward(
        &self,
        pass: &Pass,
        x: impl FnOnce() -> Tensor,
        saved: Saved,
        grad: &Tensor,
        needs_input_grad: bool,
    ) -> Option<Tensor> {
        let Saved { input, wide, activated, output } = saved;
        let activated = || activated.unwrap_or_else(|| self.activation.forward(pass.kernels, &wide));
        let grad = self.output.backward(pass, activated, output, grad, needs_input_grad || self.input.is_trained())?;
        self.input.backward(pass, x, input, &self.activation.backward(pass.kernels, &wide, &grad), needs_input_grad)
    }
}
