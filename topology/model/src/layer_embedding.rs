//! Per-layer embeddings: each layer has a narrow embedding of the token, which it gates and adds to the residual stream.

use crate::limits::{MAX_DIMENSION, within};
use crate::{Activation, Error, Forms, Linear, ModelSpec, Norm, Scope, Weight};

/// A layer's input is `(norm(mix(e) / sqrt(hidden)) + table[token] * sqrt(width)) / sqrt(2)`, where `e` is what entered the
/// first layer. It adds `post_norm(output(activation(gate(x)) * input))` to the residual stream `x`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerEmbedding {
    pub width: usize,
    pub activation: Activation,
    pub post_norm: Norm,
}

/// The tensors that all layers share. Each layer has `width` columns of the table, and as many rows of `mix`.
pub struct LayerTables {
    pub table: Weight,
    pub mix: Weight,
    pub norm: Norm,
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

impl ModelSpec {
    /// If its layers have embeddings of their own. Either all do or none.
    pub fn layer_tables(&self) -> Option<LayerTables> {
        let LayerEmbedding { width, post_norm, .. } = self.layers[0].embedding?;
        let scope = self.head_scope();
        let columns = self.layers.len() * width;
        Some(LayerTables {
            table: scope.weight("embed_tokens_per_layer", &[self.vocab, columns]),
            mix: scope.weight("per_layer_model_projection", &[columns, self.hidden]),
            norm: Norm { width, ..post_norm.named("per_layer_projection_norm") },
        })
    }

    pub fn layer_table_tensors(&self) -> Vec<Forms> {
        let weights = self.layer_tables().map(|it| [it.table, it.mix, it.norm.weight(&self.head_scope())]);
        weights.into_iter().flatten().map(Weight::required).collect()
    }
}
