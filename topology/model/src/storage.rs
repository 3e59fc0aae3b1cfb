//! How a checkpoint holds its weights, as far as its config tells.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::keys::{Keys, invalid};

/// For refusals.
pub(crate) const FORMATS: &str =
    "FP8, MXFP4, NVFP4, AWQ, GPTQ and compressed-tensors of 4 or 8 bits, GGUF files and unquantised checkpoints are";

/// The key under which a config made from a GGUF file has its [`Widths`].
pub const GGUF_KEY: &str = "baton_gguf";

/// The bytes that a weight takes in memory, on average.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Widths {
    /// For each layer and then the MTP head: outside the routed experts, and in them.
    pub layers: Vec<[f64; 2]>,
    /// Of the embedding and the LM head.
    pub tables: [f64; 2],
    /// Of the table of per-layer embeddings, if it may differ from the embedding's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer_table: Option<f64>,
}

/// Whose layout a `qweight` and its `qzeros` have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Qweight {
    Awq,
    /// Its zero points are stored less one.
    Gptq,
    GptqV2,
}

/// What a `quantization_config` says that the tensors' names, types and shapes don't.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quantizer {
    /// The rows and columns that may share a scale, besides a row and a matrix.
    pub scale_blocks: Vec<[usize; 2]>,
    pub qweight: Option<Qweight>,
    /// Whether every matrix of packed integers must come with these.
    pub has_zero_points: bool,
    pub has_activation_order: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Storage {
    /// Tensors have llama.cpp's names and layouts.
    pub is_gguf: bool,
    /// If the config names a quantisation scheme.
    pub quantizer: Option<Quantizer>,
    pub widths: Widths,
    /// A layer's modules that the family stores under other names, with `|` between alternatives.
    pub(crate) aliases: &'static [(&'static str, &'static str)],
    /// The same in GGUF, where they differ from the usual ones.
    pub(crate) gguf_aliases: &'static [(&'static str, &'static str)],
}

impl Storage {
    fn plain(widths: Widths) -> Self {
        Self { is_gguf: false, quantizer: None, widths, aliases: &[], gguf_aliases: &[] }
    }

    /// `text` is the language model's part of the config `outer`. Any quantisation is read once the layers are known.
    pub(crate) fn parse(outer: &Keys, text: &Keys, layers: usize) -> Result<Self, Error> {
        if let Some(widths) = outer.get::<Widths>(GGUF_KEY)? {
            let is_whole = widths.layers.len() == layers + 1;
            return is_whole.then_some(Self { is_gguf: true, ..Self::plain(widths) }).ok_or(invalid(GGUF_KEY));
        }
        // These families are older than the key, and were saved as F32.
        let is_old = matches!(
            text.0["model_type"].as_str(),
            Some("bert" | "roberta" | "xlm-roberta" | "t5" | "bart" | "m2m_100")
        );
        let dtype = text.0["dtype"].as_str().or(text.0["torch_dtype"].as_str());
        let plain = if dtype.map_or(is_old, |dtype| dtype == "float32") { 4.0 } else { 2.0 };
        outer.only("quantization", (), FORMATS)?;
        Ok(Self::plain(Widths { layers: vec![[plain; 2]; layers + 1], tables: [plain; 2], layer_table: None }))
    }
}
