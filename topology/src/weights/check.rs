//! Whether a checkpoint has the tensors that its config calls for, and no others that would change the arithmetic.

use std::collections::HashSet;

use baton_wire::TensorEntry;

use super::Checkpoint;
use crate::{Described, Dtype, Error, Layout, value_names};
use baton_model::{Drafting, ModelSpec};
use baton_model::{FeedForward, LOGITS_BIAS, Weight};

/// The last parts of names that can be left out. They hold RoPE's frequencies, which the config gives too, or scales for
/// activations and the KV cache, which Baton never quantises.
const INERT: [&str; 14] = [
    "inv_freq",
    "cos_cached",
    "sin_cached",
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
];

/// Modules that no answer to a text depends on, unless the spec calls for them.
const ASIDE: [&str; 15] = [
    "pooler",
    "predictions",
    "seq_relationship",
    "position_ids",
    "vision_model",
    "connector",
    "mtp",
    "visual",
    "vision_tower",
    "multi_modal_projector",
    "mm_projector",
    "embed_vision",
    "vision_embedder",
    "audio_tower",
    "embed_audio",
];

struct TensorInfo {
    label: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Described for TensorInfo {
    fn label(&self) -> &str {
        &self.label
    }

    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }
}

impl Checkpoint {
    /// That it has every tensor that `spec` calls for, in a shape and a type that will load, and needs no other.
    pub fn check(&self, spec: &ModelSpec, drafting: Drafting) -> Result<(), Error> {
        let mut used = HashSet::from([LOGITS_BIAS.to_owned()]);
        let mut check = |spec: &ModelSpec, Weight { name, shape }: Weight| {
            let lookup = &mut |name: &str| {
                let Some(entry) = self.tensors.get(name) else { return Ok::<_, Error>(None) };
                used.insert(entry.name.clone());
                let dtype = Dtype::named(&entry.dtype, &entry.stored_name, self.file_of(entry))?;
                let shape = entry.shape.iter().map(|&size| size as usize).collect();
                Ok(Some(TensorInfo { label: self.label(entry), dtype, shape }))
            };
            let names = spec.stored_names(&name);
            for stored in &names {
                if Layout::find(stored, &shape, spec.storage.quantizer.as_ref(), lookup)?.is_some() {
                    return Ok(());
                }
            }
            Err(Error::Mismatch(format!("the checkpoint has no tensor {}", names[0])))
        };
        let layers = 0..spec.layers.len() + usize::from(drafting == Drafting::Native);
        let experts = |layer| match spec.layer(layer).feed_forward.body {
            FeedForward::Experts(experts) => experts.count,
            FeedForward::Dense(_) => 0,
        };
        let groups = layers.map(|layer| (spec, spec.layer_tensors(layer), experts(layer)));
        let tower = spec.vision.iter().map(|vision| (&vision.tower, vision.tensors(), 0));
        for (spec, tensors, experts) in groups.chain([(spec, spec.outer_tensors(), 0)]).chain(tower) {
            for forms in tensors {
                let form = forms.iter().find(|form| self.has(spec, &form[0].of_expert(0).name)).unwrap_or(&forms[0]);
                for weight in form {
                    let copies = if weight.name.contains(Weight::EACH) { experts } else { 1 };
                    (0..copies).try_for_each(|expert| check(spec, weight.of_expert(expert)))?;
                }
            }
        }
        self.check_unused(spec, &used)
    }

    /// llama.cpp applies or refuses every tensor of a file. transformers passes over those that the config doesn't call
    /// for, which is wrong only for the parts of an adapter or of a quantisation scheme.
    fn check_unused(&self, spec: &ModelSpec, used: &HashSet<String>) -> Result<(), Error> {
        // Some files have a copy of an indexer in the layers that only reuse its choice.
        let reusing = (0..spec.layers.len()).filter(|&layer| spec.reused_keys(layer) > 0);
        let reusing: Vec<_> = reusing.map(|layer| spec.layer_prefix(layer)).collect();
        // Others have the keys and values of layers that share another's.
        let mut unshared = Vec::new();
        for layer in (0..spec.layers.len()).filter(|&layer| spec.layers[layer].mixer.body.keys_from().is_some()) {
            let name = |module| spec.stored_names(&format!("model.layers.{layer}.self_attn.{module}"));
            unshared.extend(["k_proj", "v_proj", "k_norm"].into_iter().flat_map(name));
        }
        let is_unused = |entry: &&TensorEntry| {
            let last = entry.name.rsplit('.').next().unwrap_or_default();
            // Drafts can't change an answer, and a vision tower sees no text.
            let is_aside = entry.name.starts_with(&spec.layer_prefix(spec.layers.len()))
                || entry.name.split('.').any(|part| ASIDE.contains(&part))
                || entry.name.rsplit_once('.').is_some_and(|(module, _)| unshared.iter().any(|it| it == module))
                || entry.name.contains(".indexer.") && reusing.iter().any(|prefix| entry.name.starts_with(prefix));
            !(used.contains(&entry.name) || is_aside || INERT.contains(&last) || entry.name.starts_with("rope_f"))
        };
        let unused: Vec<_> = self.tensors.values().filter(is_unused).collect();
        let is_used = |module: &str| value_names(&format!("{module}.weight")).any(|name| used.contains(&name));
        for entry in &unused {
            let (module, last) = entry.name.rsplit_once('.').unwrap_or_default();
            let is_quantisers = spec.storage.quantizer.is_some() && last != "bias" && is_used(module);
            let instead = match () {
                () if entry.name.contains("lora_") => "merge the adapter into the weights",
                () if spec.storage.is_gguf || is_quantisers => "use a model without it",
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
