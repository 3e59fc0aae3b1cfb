//! A head's file. It is a published EAGLE-3 head or Gemma 4 assistant, or an MTP head whose metadata names the format, its
//! version and the model that it was made for.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;

use baton_wire::ModelSource;

use crate::gguf::header::GgufHeader;
use crate::{Error, Layout, ModelFiles, Tensor, TensorFile, gguf};
use baton_model::{Assistant, ModelSpec, is_head_config};

/// The name of the head that is part of the program.
const BUNDLED: &str = "bundled";
static BUNDLED_HEAD: &[u8] = include_bytes!("../../ops/heads/smollm2-135m-instruct.safetensors");

const FORMAT: &str = "baton-mtp";
const VERSION: &str = "1";

pub struct MtpHead {
    pub tensors: TensorFile,
    /// The tokens that it may draft. An assistant has no such list.
    pub draft_vocab: Vec<u32>,
}

fn in_vocabulary(tokens: impl IntoIterator<Item = i64>, spec: &ModelSpec) -> Option<Vec<u32>> {
    tokens.into_iter().map(|token| u32::try_from(token).ok().filter(|&token| (token as usize) < spec.vocab)).collect()
}

impl MtpHead {
    /// The weights in a file, or those of a published head in a folder or on the hub, with the text of its config.
    pub fn open(name: &Path) -> Result<(TensorFile, Option<String>), Error> {
        if name == Path::new(BUNDLED) {
            let copy = || tempfile::tempfile().and_then(|mut file| file.write_all(BUNDLED_HEAD).map(|()| file));
            let file = copy().map_err(Error::io(&std::env::temp_dir()))?;
            return Ok((TensorFile::new(file, "the bundled head".into())?, None));
        } else if name.is_file() && name.to_string_lossy().ends_with(gguf::EXTENSION) {
            let tensors = TensorFile::open(name)?;
            let file = File::open(name).map_err(Error::io(name))?;
            let bytes = file.metadata().map_err(Error::io(name))?.len();
            let header = GgufHeader::read(tensors.name(), BufReader::new(file), bytes)?;
            let read = |tensor: &str| {
                tensors.find(tensor)?.map_or(Ok(Vec::new()), |it| it.read_all().map_err(Error::io(name)))
            };
            let config = gguf::assistant::config(tensors.name(), header, read)?;
            let advice = "is not a Gemma 4 assistant; any other head in GGUF is found beside its model, with no flag";
            return Ok((tensors, Some(config.ok_or_else(|| Error::Head(format!("{} {advice}", name.display())))?)));
        } else if name.is_file() || name.extension().is_some_and(|extension| extension == "safetensors") {
            return Ok((TensorFile::open(name)?, None));
        }
        let files = ModelFiles::find(&name.to_string_lossy())?;
        let config = files.text("config.json")?;
        let refusal = |problem: &str| Error::Head(format!("{} {problem}", name.display()));
        if !is_head_config(&config) {
            return Err(refusal(
                "is not an EAGLE-3 head or a Gemma 4 assistant; if it is a whole model, give it to --draft-model",
            ));
        }
        let missing = || refusal("has no model.safetensors; convert a pytorch_model.bin with `speculators convert`");
        Ok((TensorFile::open(&files.optional("model.safetensors")?.ok_or_else(missing)?)?, Some(config)))
    }

    /// The tensor that a spec calls `name`.
    pub fn find(&self, name: &str) -> Result<Option<Tensor>, Error> {
        let in_eagle = name.trim_start_matches("mtp.");
        let names = [name, in_eagle, &in_eagle.replacen("layers.0", "midlayer", 1)];
        names.into_iter().find_map(|name| self.tensors.find(name).transpose()).transpose()
    }

    fn eagle3(tensors: TensorFile, spec: &ModelSpec, draft_vocab: usize) -> Result<Self, Error> {
        // Each row's token is that far beyond its own number.
        let has_offsets = tensors.index.tensors.contains_key("d2t");
        let offsets = if has_offsets { tensors.integers("d2t")? } else { vec![0; spec.vocab] };
        let tokens = (0..).zip(offsets).map(|(row, offset): (i64, _)| row.saturating_add(offset));
        let tokens = in_vocabulary(tokens, spec).filter(|tokens| tokens.len() == draft_vocab);
        let refusal =
            |problem: String| Error::Head(format!("{} {problem}; use a head made for this model", tensors.name()));
        let draft_vocab = tokens.ok_or_else(|| refusal("has a d2t that doesn't fit the vocabulary".into()))?;
        let head = Self { tensors, draft_vocab };
        let own = spec.mtp.eagle.iter().map(|eagle| eagle.weights(&spec.mtp_weights().scope));
        let own = own.flat_map(|weights| {
            // Some have no LM head of their own.
            let has_lm_head = head.tensors.index.tensors.contains_key("lm_head.weight");
            weights.input_norms.into_iter().chain(has_lm_head.then_some(weights.lm_head))
        });
        for weight in spec.layer_tensors(spec.layers.len()).into_iter().flat_map(|mut forms| forms.remove(0)).chain(own)
        {
            let missing =
                || Error::Head(format!("{} has no tensor {}", head.tensors.name(), &weight.name["mtp.".len()..]));
            head.find(&weight.name)?.ok_or_else(missing)?.shaped(&weight.shape)?;
        }
        Ok(head)
    }

    fn assistant(tensors: TensorFile, assistant: &Assistant) -> Result<Self, Error> {
        let model = &assistant.model;
        for weight in assistant.tensors().into_iter().flat_map(|mut forms| forms.remove(0)) {
            let names = model.stored_names(&weight.name);
            let lookup = &mut |name: &str| tensors.find(name);
            let find =
                |name: &String| Layout::find(name, &weight.shape, model.storage.quantizer.as_ref(), lookup).transpose();
            let missing = || Error::Head(format!("{} has no tensor {}", tensors.name(), names[0]));
            names.iter().find_map(find).ok_or_else(missing)??;
        }
        Ok(Self { tensors, draft_vocab: Vec::new() })
    }

    pub fn new(tensors: TensorFile, model: &ModelSource, spec: &ModelSpec) -> Result<Self, Error> {
        if let Some(eagle) = &spec.mtp.eagle {
            return Self::eagle3(tensors, spec, eagle.draft_vocab);
        } else if let Some(assistant) = &spec.mtp.assistant {
            return Self::assistant(tensors, assistant);
        }
        let refuse = |problem: String| Err(Error::Head(format!("{} {problem}", tensors.name())));
        match (tensors.metadata("format"), tensors.metadata("version")) {
            (Some(FORMAT), Some(VERSION)) => {}
            (Some(FORMAT), version) => {
                let version = version.unwrap_or_default();
                return refuse(format!("is an MTP head of version {version:?}; this Baton reads version {VERSION}"));
            }
            _ => {
                return refuse(format!(
                    "is not an MTP head of the format {FORMAT}; for an EAGLE-3 head or an assistant, name its folder"
                ));
            }
        }
        let base = tensors.metadata("base_model").unwrap_or_default();
        // A folder has no name to compare, so its head is judged by shape alone.
        let named_otherwise = matches!(model, ModelSource::Hub { id, .. } if !id.eq_ignore_ascii_case(base));
        let fc = spec.mtp_weights().fc.weight;
        if named_otherwise || tensors.tensor(&fc.name, &fc.shape).is_err() {
            return refuse(format!("is an MTP head for {base:?}; use one made for this model, or none"));
        }
        match in_vocabulary(tensors.integers("mtp.draft_vocab")?, spec) {
            Some(draft_vocab) if (1..=spec.vocab).contains(&draft_vocab.len()) => Ok(Self { tensors, draft_vocab }),
            _ => refuse("has an mtp.draft_vocab that is not a part of this model's vocabulary".into()),
        }
    }
}
