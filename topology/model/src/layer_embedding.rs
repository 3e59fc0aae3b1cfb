//! Per-layer embeddings: each layer has a narrow embedding of the token, which it gates and adds to the residual stream.

use crate::limits::{MAX_DIMENSION, within};
use crate::{Activation, Error, Forms, Linear, Norm, Scope};

/// A layer's input is `(norm(mix(e) / sqrt(hidden)) + table[token] * sqrt(width)) / sqrt(2)`, where `e` is what entered the
/// first layer. It adds `post_norm(output(activation(gate(x)) * input))` to the residual stream `x`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerEmbedding {
    pub width: usize,
    pub activation: Activation,
    pub post_norm: Norm,
}

impl LayerEmbedding {
    /// The gate and the output.
    pub fn weights(&self, scope: &Scope) -> [Linear; 2] {
        [
            scope.linear("per_layer_input_gate", [self.width, scope.hidden], false),
            scope.linear("per_layer_projection", [scope.hidden, self.width], false),
        ]
    }

    pub(crate) fn tensors(&self, scope: &Scope) -> impl Iterator<Item = Forms> + use<> {
        self.weights(scope).into_iter().flat_map(Linear::required).chain(self.post_norm.tensors(scope))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        within("hidden_size_per_layer_input", self.width, 1..=MAX_DIMENSION / crate::MAX_LAYERS)
    }
}
