//! Whether a checkpoint has the tensors that its config calls for, and no others that would change the arithmetic.

use std::collections::HashSet;

use baton_wire::TensorEntry;

use super::Checkpoint;
use crate::shapes::{EACH, Shaped};
use crate::tensors::check_shape;
use crate::{Drafting, Dtype, Error, ModelConfig};

/// The last parts of names that can be left out. They hold RoPE's frequencies, which the config gives too, or scales for
/// activations and the KV cache, which Baton never quantises.
const INERT: [&str; 12] = [
    "inv_freq",
    "cos_cached",
    "sin_cached",
    "input_scale",
    "input_scale_ub",
    "activation_scale",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
];

impl Checkpoint {
    /// That it has every tensor that `config` calls for, in a shape and a type that will load, and needs no other.
    pub fn check(&self, config: &ModelConfig, drafting: Drafting) -> Result<(), Error> {
        let find = |name: &str| config.stored_names(name).iter().find_map(|name| self.tensors.get(name));
        let experts = config.experts.as_ref().map_or(0, |experts| experts.count);
        let mut used = HashSet::new();
        let mut check = |(name, shape): Shaped| {
            let missing = || Error::Mismatch(format!("the checkpoint has no tensor {}", config.stored_names(&name)[0]));
            let entry = find(&name).ok_or_else(missing)?;
            let dtype = Dtype::named(&entry.dtype, &entry.stored_name, self.file_of(entry))?;
            used.insert(entry.name.clone());
            if dtype.is_scaled() {
                used.extend(Dtype::SCALE_SUFFIXES.map(|suffix| format!("{}{suffix}", entry.name)));
            }
            let stored: Vec<_> = entry.shape.iter().map(|&size| size as usize).collect();
            check_shape(&self.label(entry), dtype, &stored, &shape)
        };
        let layers = 0..config.layers() + usize::from(drafting == Drafting::Native);
        for forms in layers.flat_map(|layer| config.layer_shapes(layer)).chain(config.outer_shapes()) {
            let form = forms.iter().find(|form| find(&form[0].0.replace(EACH, "0")).is_some()).unwrap_or(&forms[0]);
            for (name, shape) in form {
                let copies = if name.contains(EACH) { experts } else { 1 };
                (0..copies).try_for_each(|expert| check((name.replace(EACH, &expert.to_string()), shape.clone())))?;
            }
        }
        self.check_unused(config, &used)
    }

    /// llama.cpp applies or refuses every tensor of a file. transformers passes over those that the config doesn't call
    /// for, which is wrong only for the parts of an adapter or of a quantisation scheme.
    fn check_unused(&self, config: &ModelConfig, used: &HashSet<String>) -> Result<(), Error> {
        let is_unused = |entry: &&TensorEntry| {
            let last = entry.name.rsplit('.').next().unwrap_or_default();
            // Drafts can't change an answer, and a vision tower sees no text.
            let is_aside = entry.name.starts_with(&config.layer_prefix(config.layers()))
                || entry.name.split('.').any(|part| ["mtp", "visual"].contains(&part));
            !(used.contains(&entry.name) || is_aside || INERT.contains(&last) || entry.name == "rope_freqs.weight")
        };
        let unused: Vec<_> = self.tensors.values().filter(is_unused).collect();
        for entry in &unused {
            let (module, last) = entry.name.rsplit_once('.').unwrap_or_default();
            let is_quantisers =
                config.storage.is_quantised && last != "bias" && used.contains(&format!("{module}.weight"));
            let instead = match () {
                () if entry.name.contains("lora_") => "merge the adapter into the weights",
                () if config.storage.is_gguf || is_quantisers => "use a model without it",
                () => continue,
            };
            return Err(Error::Unsupported { what: format!("the tensor {}", self.label(entry)), instead });
        }
        if let Some(first) = unused.first() {
            tracing::warn!("config.json has no use for {} tensors, such as {}", unused.len(), self.label(first));
        }
        Ok(())
    }

    fn file_of(&self, entry: &TensorEntry) -> &str {
        &self.shards[entry.file as usize].0.name
    }

    fn label(&self, entry: &TensorEntry) -> String {
        format!("{} in {}", entry.stored_name, self.file_of(entry))
    }
}
