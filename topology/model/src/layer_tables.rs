//! The tables from which per-layer embeddings are made.

use crate::{Forms, LayerEmbedding, ModelSpec, Norm, Weight};

/// The tensors that all layers share. Each layer has `width` columns of the table, and as many rows of `mix`.
pub struct LayerTables {
    pub table: Weight,
    pub mix: Weight,
    pub norm: Norm,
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
