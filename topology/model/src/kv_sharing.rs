//! What follows from layers that read the KV cache of an earlier one.

use crate::{Assistant, Forms, Linear, ModelSpec, Weight};

impl Assistant {
    pub fn lm_head(&self) -> Weight {
        let [_, name] = self.model.table_names();
        self.model.table(name)
    }

    /// All of them, by its own names.
    pub fn tensors(&self) -> Vec<Forms> {
        let layers = (0..self.model.layers.len()).flat_map(|layer| self.model.layer_tensors(layer));
        let projections = self.projections.clone().into_iter().flat_map(Linear::required);
        layers.chain(projections).chain(self.model.head_tensors()).chain([self.lm_head().required()]).collect()
    }
}

impl ModelSpec {
    /// Those of the model and of any assistant.
    pub(crate) fn sharded_layers(&self) -> impl Iterator<Item = &crate::Layer> {
        self.layers.iter().chain(self.mtp.assistant.iter().flat_map(|assistant| &assistant.model.layers))
    }

    /// The last layer that a stage may begin with. A cache never crosses a link, so one that is shared must be on the
    /// terminal stage with all its readers.
    pub fn last_start(&self) -> usize {
        self.sharded_layers().filter_map(|layer| layer.mixer.body.keys_from()).fold(self.layers.len() - 1, usize::min)
    }

    pub fn most_stages(&self) -> usize {
        self.last_start() + 1
    }
}
