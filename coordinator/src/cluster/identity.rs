//! Short digests that tell one model from another, and one way of computing it from another.

use baton_model::{Drafting, ModelSpec};
use baton_topology::{Checkpoint, Error, Supplier};
use baton_wire::{Manifest, ModelId, ModelSource, Quantization};
use ring::digest::{Context, SHA256};

/// Fine-tunes of one model share its config, so a folder is also known by the ends of some of its tensors.
const SAMPLED_TENSORS: usize = 32;
const SAMPLE_BYTES: u64 = 4096;

fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> u64 {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.as_ref().len() as u64).to_le_bytes());
        context.update(part.as_ref());
    }
    u64::from_le_bytes(context.finish().as_ref().as_chunks().0[0])
}

/// The same for a copy of the model in another folder or on another host.
pub fn model_id(name: Option<&str>, text: &str, spec: &ModelSpec, weights: &Checkpoint) -> Result<ModelId, Error> {
    let last_layer = spec.layers.len() - 1..spec.layers.len();
    let Manifest { model, files, tensors, .. } = weights.manifest(spec, &last_layer, Drafting::None);
    let mut sample = Vec::new();
    if matches!(model, ModelSource::Hub { .. }) {
        // The hub's versions are digests of the files.
        sample.extend(files.iter().flat_map(|file| file.version.bytes()));
    } else {
        for tensor in tensors.iter().take(SAMPLED_TENSORS) {
            let bytes = tensor.bytes.min(SAMPLE_BYTES);
            weights.read(tensor.file, tensor.start + tensor.bytes - bytes, bytes, &mut |piece| {
                std::io::Write::write_all(&mut sample, piece)
            })?;
        }
    }
    Ok(ModelId(digest([name.unwrap_or_default().as_bytes(), text.as_bytes(), &sample])))
}

/// Stands for all that decides an answer's bits, beside the request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fingerprint(u64);

impl Fingerprint {
    /// `kinds` has the kind of device of each layer.
    pub(crate) fn new(model: ModelId, quantization: Quantization, kinds: &[String]) -> Self {
        let run = format!("{} {} {quantization:?}", env!("CARGO_PKG_VERSION"), model.0);
        Self(digest([&run].into_iter().chain(kinds)))
    }

    /// That of an answer which began under this one and went on under `later`.
    pub(crate) fn then(self, later: Self) -> Self {
        Self(digest([self.0, later.0].map(u64::to_le_bytes)))
    }
}

impl std::fmt::Display for Fingerprint {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "fp_{:016x}", self.0)
    }
}
