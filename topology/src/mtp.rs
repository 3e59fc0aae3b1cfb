//! An MTP head's file: safetensors whose metadata names the format, its version and the model that it was made for.

use baton_wire::ModelSource;

use crate::{Error, TensorFile};
use baton_model::ModelSpec;

const FORMAT: &str = "baton-mtp";
const VERSION: &str = "1";

pub struct MtpHead {
    pub tensors: TensorFile,
    /// The tokens that it may draft.
    pub draft_vocab: Vec<u32>,
}

impl MtpHead {
    pub fn new(tensors: TensorFile, model: &ModelSource, spec: &ModelSpec) -> Result<Self, Error> {
        let refuse = |problem: String| Err(Error::Head(format!("{} {problem}", tensors.name())));
        match (tensors.metadata("format"), tensors.metadata("version")) {
            (Some(FORMAT), Some(VERSION)) => {}
            (Some(FORMAT), version) => {
                let version = version.unwrap_or_default();
                return refuse(format!("is an MTP head of version {version:?}; this Baton reads version {VERSION}"));
            }
            _ => return refuse(format!("is not an MTP head: its metadata doesn't give the format {FORMAT}")),
        }
        let base = tensors.metadata("base_model").unwrap_or_default();
        // A folder has no name to compare, so its head is judged by shape alone.
        let named_otherwise = matches!(model, ModelSource::Hub { id, .. } if !id.eq_ignore_ascii_case(base));
        let fc = spec.mtp_weights().fc.weight;
        if named_otherwise || tensors.tensor(&fc.name, &fc.shape).is_err() {
            return refuse(format!("is an MTP head for {base:?}; use one made for this model, or none"));
        }
        let token = |token: i32| u32::try_from(token).ok().filter(|&token| (token as usize) < spec.vocab);
        match tensors.integers("mtp.draft_vocab")?.into_iter().map(token).collect::<Option<Vec<_>>>() {
            Some(draft_vocab) if (1..=spec.vocab).contains(&draft_vocab.len()) => Ok(Self { tensors, draft_vocab }),
            _ => refuse("has an mtp.draft_vocab that is not a part of this model's vocabulary".into()),
        }
    }
}
