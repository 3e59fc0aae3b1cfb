//! What a model would take in a format other than its own, from its config alone.

use std::str::FromStr;

use baton_model::{ModelSpec, Widths, has_gguf};
use serde_json::{Value, json};

use super::mixtures::{MIXTURES, MatrixPlace, Mixture};
use crate::{Dtype, Error};

/// Gives the `quantization_config` that a format's tools usually write, which is then read like any other.
type Scheme = fn() -> Value;

const SCHEMES: [(&str, Scheme); 8] = [
    ("BF16", || Value::Null),
    ("FP8", || json!({"quant_method": "fp8", "weight_block_size": [128, 128]})),
    ("W8A8", || compressed("int-quantized", json!({"num_bits": 8, "strategy": "channel"}))),
    ("W4A16", || compressed("pack-quantized", json!({"num_bits": 4, "strategy": "group", "group_size": 128}))),
    ("AWQ", || json!({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": true, "version": "gemm"})),
    ("GPTQ", || json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": true, "desc_act": false})),
    ("NVFP4", || json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]})),
    ("MXFP4", || json!({"quant_method": "mxfp4"})),
];

fn compressed(format: &str, mut weights: Value) -> Value {
    weights["type"] = "int".into();
    weights["symmetric"] = true.into();
    let groups = json!({"group_0": {"targets": ["Linear"], "weights": weights}});
    json!({"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ["lm_head"]})
}

/// A way to store a whole model: a scheme for safetensors, or one of llama.cpp's mixtures of types.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format(&'static str);

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::all()
            .find(|format| format.0.eq_ignore_ascii_case(text))
            .ok_or_else(|| format!("expected one of {}", Self::all().map(Self::name).collect::<Vec<_>>().join(", ")))
    }
}

impl Format {
    pub fn all() -> impl Iterator<Item = Self> {
        SCHEMES.iter().map(|(name, _)| *name).chain(MIXTURES.map(|mixture| mixture.name)).map(Self)
    }

    pub fn name(self) -> &'static str {
        self.0
    }

    /// The model that `config` describes, with its weights in this format whatever they are in now.
    pub fn apply(self, config: &str) -> Result<ModelSpec, Error> {
        let scheme = SCHEMES.iter().find(|(name, _)| *name == self.0).map_or(Value::Null, |(_, scheme)| scheme());
        let mut spec = ModelSpec::parse(&with_scheme(config, scheme).unwrap_or(config.into()))?;
        if let Some(&mixture) = MIXTURES.iter().find(|mixture| mixture.name == self.0) {
            let config: Value = serde_json::from_str(config).unwrap_or_default();
            if !has_gguf(&config) {
                let what = format!("GGUF for model_type {}", config["model_type"]);
                return Err(Error::Unsupported { what, instead: "try a format of safetensors, such as AWQ" });
            }
            spec.storage.widths = widths(&spec, mixture)?;
        } else if spec.storage.is_gguf {
            let what = format!("--format {} for a GGUF file", self.0);
            return Err(Error::Unsupported {
                what,
                instead: "give the model's config.json, or a format such as Q4_K_M",
            });
        } else if self.0 == "MXFP4" && spec.expert_layers(false).is_empty() {
            let what = "--format MXFP4 for a model without routed experts".into();
            return Err(Error::Unsupported { what, instead: "it applies only to those, so try NVFP4" });
        }
        Ok(spec)
    }
}

/// `None` if `config` is not a JSON object, which parsing it will report.
fn with_scheme(config: &str, scheme: Value) -> Option<String> {
    let mut config: Value = serde_json::from_str(config).ok()?;
    for pointer in ["", "/text_config"] {
        if let Some(keys) = config.pointer_mut(pointer).and_then(Value::as_object_mut) {
            for key in ["quantization", "quantization_config", "compression_config", "dtype", "torch_dtype"] {
                keys.remove(key);
            }
        }
    }
    config.as_object_mut()?.extend((!scheme.is_null()).then(|| ("quantization_config".into(), scheme)));
    Some(config.to_string())
}

fn widths(spec: &ModelSpec, mixture: Mixture) -> Result<Widths, Error> {
    let mut tables = [None; 2];
    // Bytes and weights, in the shape of the result.
    let mut totals = vec![[[0.0; 2]; 2]; spec.layers.len() + 1];
    for matrix in mixture.matrices(spec) {
        let width = Dtype::named(matrix.dtype, "some matrices", mixture.name)?.held_bits / 8.0;
        match matrix.place {
            MatrixPlace::Embedding => tables[0] = Some(width),
            MatrixPlace::LmHead => tables[1] = Some(width),
            MatrixPlace::Layer { index, is_routed } => {
                let [bytes, weights] = &mut totals[index][usize::from(is_routed)];
                *bytes += width * matrix.weights as f64;
                *weights += matrix.weights as f64;
            }
        }
    }
    Ok(Widths {
        layers: totals.into_iter().map(|totals| totals.map(|[bytes, weights]| bytes / weights.max(1.0))).collect(),
        tables: tables.map(|width| width.or(tables[1]).unwrap_or_default()),
        layer_table: None,
    })
}
