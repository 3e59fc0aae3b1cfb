//! How a checkpoint holds its weights, as far as its config tells.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;
use crate::keys::{Keys, invalid};

/// The bytes of an FP8 weight in memory, with its share of the scales.
const FP8_BYTES: f64 = 1.0 + 4.0 / 128.0;

const INSTEAD: &str = "FP8, GGUF files and unquantised checkpoints are";

/// The key under which a config made from a GGUF file has its [`Widths`].
pub const GGUF_KEY: &str = "baton_gguf";

/// The bytes that a weight takes in memory, on average.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Widths {
    /// For each layer and then the MTP head: outside the routed experts, and in them.
    pub layers: Vec<[f64; 2]>,
    /// Of the embedding and the LM head.
    pub tables: [f64; 2],
}

#[derive(Clone, Debug, PartialEq)]
pub struct Storage {
    /// Tensors have llama.cpp's names and layouts.
    pub is_gguf: bool,
    /// The config names a quantisation scheme.
    pub is_quantised: bool,
    /// The rows and columns that share a scale, if FP8 weights are scaled by blocks.
    pub fp8_block: Option<[usize; 2]>,
    pub widths: Widths,
    /// The MTP head is stored as one more layer, rather than under `mtp.`.
    pub(crate) mtp_follows_layers: bool,
    /// A layer's modules that the family stores under other names, with `|` between alternatives.
    pub(crate) aliases: &'static [(&'static str, &'static str)],
}

impl Storage {
    fn plain(widths: Widths) -> Self {
        Self { is_gguf: false, is_quantised: false, fp8_block: None, widths, mtp_follows_layers: false, aliases: &[] }
    }

    /// `text` is the language model's part of the config `outer`.
    pub(crate) fn parse(outer: &Keys, text: &Keys, layers: usize) -> Result<Self, Error> {
        if let Some(widths) = outer.get::<Widths>(GGUF_KEY)? {
            let is_whole = widths.layers.len() == layers + 1;
            return is_whole.then_some(Self { is_gguf: true, ..Self::plain(widths) }).ok_or(invalid(GGUF_KEY));
        }
        let plain = if text.0["dtype"] == "float32" || text.0["torch_dtype"] == "float32" { 4.0 } else { 2.0 };
        let mut widths = Widths { layers: vec![[plain; 2]; layers + 1], tables: [plain; 2] };
        outer.only("quantization", (), INSTEAD)?;
        let names = "quantization_config|compression_config";
        let Some(scheme) = outer.get::<Value>(names)?.or(text.get(names)?).filter(names_a_scheme) else {
            return Ok(Self::plain(widths));
        };
        let scheme = Keys(&scheme);
        let mut left_plain = vec![false; layers];
        let fp8_block = fp8_block(&scheme)?;
        // Some checkpoints quantise only their experts.
        for name in
            scheme.or::<Vec<String>>("modules_to_not_convert|ignored_layers|ignore|exclude_modules", Vec::new())?
        {
            let mixer = name.strip_suffix(".self_attn.o_proj").or(name.strip_suffix(".linear_attn.out_proj"));
            let layer = mixer
                .filter(|_| !name.starts_with("mtp."))
                .and_then(|name| name.rsplit('.').next()?.parse::<usize>().ok());
            layer.and_then(|layer| left_plain.get_mut(layer)).into_iter().for_each(|is_plain| *is_plain = true);
        }
        for (layer, widths) in widths.layers.iter_mut().enumerate() {
            *widths = [if left_plain[layer.min(layers - 1)] { plain } else { FP8_BYTES }, FP8_BYTES];
        }
        Ok(Self { is_quantised: true, fp8_block, ..Self::plain(widths) })
    }
}

/// ModelOpt writes a null algorithm where it quantised only the KV cache.
fn names_a_scheme(scheme: &Value) -> bool {
    scheme.get("quant_algo") != Some(&Value::Null)
}

/// Refuses every scheme but FP8 weights. Activations are never quantised, whatever it says of them.
fn fp8_block(scheme: &Keys) -> Result<Option<[usize; 2]>, Error> {
    let refuse =
        |what: String| Err(Error::Unsupported { what: format!("quantization_config with {what}"), instead: INSTEAD });
    let block: Option<[usize; 2]> = match scheme.0["quant_method"].as_str() {
        Some("fp8" | "fbgemm_fp8") if scheme.or("fmt", "e4m3".to_owned())? == "e4m3" => {
            scheme.get("weight_block_size")?
        }
        Some("fp8") => return refuse(format!("fmt {}", scheme.0["fmt"])),
        // NVIDIA's ModelOpt.
        _ if let Some(algorithm) = scheme.0["quant_algo"].as_str() => match algorithm {
            "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => None,
            _ => return refuse(format!("quant_algo {algorithm}")),
        },
        Some("compressed-tensors") => {
            if scheme.0["transform_config"].as_object().is_some_and(|transforms| !transforms.is_empty()) {
                return refuse("a transform_config".into());
            }
            let groups = scheme.0["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
            let mut block: Option<[usize; 2]> = None;
            for weights in groups.map(|group| &group["weights"]) {
                let is_scaled = ["channel", "tensor", "block"].iter().any(|known| weights["strategy"] == *known);
                if !(is_scaled && weights["type"] == "float" && weights["num_bits"] == 8) {
                    let [bits, kind, strategy] = ["num_bits", "type", "strategy"].map(|key| &weights[key]);
                    return refuse(format!("compressed-tensors weights of {bits}-bit {kind} by {strategy}"));
                }
                block = block.or(Keys(weights).get("block_structure")?);
            }
            block
        }
        _ => return refuse(format!("quant_method {}", scheme.0["quant_method"])),
    };
    match block {
        Some([0, _] | [_, 0]) => Err(invalid("the FP8 block size must be positive")),
        block => Ok(block),
    }
}
