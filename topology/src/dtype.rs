//! The types that weights are stored in.

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dtype {
    /// As safetensors or GGUF names it.
    pub name: &'static str,
    /// So many weights of a row take so many bytes.
    pub block: usize,
    pub block_bytes: usize,
    /// Of a weight in a stage's memory.
    pub(crate) held_bits: f64,
    ggml_id: Option<u32>,
}

const fn ggml(id: u32, name: &'static str, block: usize, block_bytes: usize, held_bits: f64) -> Dtype {
    Dtype { name, block, block_bytes, held_bits, ggml_id: Some(id) }
}

const SUPPORTED: [Dtype; 16] = [
    ggml(0, "F32", 1, 4, 32.0),
    ggml(1, "F16", 1, 2, 16.0),
    ggml(30, "BF16", 1, 2, 16.0),
    ggml(8, "Q8_0", 32, 34, 8.5),
    ggml(2, "Q4_0", 32, 18, 4.5),
    ggml(3, "Q4_1", 32, 20, 5.0),
    ggml(6, "Q5_0", 32, 22, 5.5),
    ggml(7, "Q5_1", 32, 24, 6.0),
    ggml(10, "Q2_K", 256, 84, 3.125),
    ggml(11, "Q3_K", 256, 110, 3.5625),
    ggml(12, "Q4_K", 256, 144, 4.625),
    ggml(13, "Q5_K", 256, 176, 5.625),
    ggml(14, "Q6_K", 256, 210, 6.5625),
    ggml(20, "IQ4_NL", 32, 18, 4.5),
    ggml(23, "IQ4_XS", 256, 136, 4.3125),
    Dtype { name: "F8_E4M3", block: 1, block_bytes: 1, held_bits: 8.25, ggml_id: None },
];

/// GGML's other types, so that they can be refused by name.
const OTHERS: [(u32, &str); 19] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
    (40, "NVFP4"),
    (41, "Q1_0"),
];

impl Dtype {
    /// What follows the name of FP8 weights in that of their scales.
    pub const SCALE_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];

    /// Whether its scales are a tensor of their own.
    pub fn is_scaled(self) -> bool {
        self.ggml_id.is_none()
    }

    /// `tensor` and `file` are for the refusal.
    pub(crate) fn named(name: &str, tensor: &str, file: &str) -> Result<Self, Error> {
        SUPPORTED.into_iter().find(|dtype| dtype.name == name).ok_or_else(|| Error::Unsupported {
            what: format!("type {name} of {tensor:?} in {file}"),
            instead: "F32, F16, BF16, F8_E4M3, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K to Q6_K, IQ4_NL and IQ4_XS are",
        })
    }

    pub(crate) fn of_ggml(id: u32, tensor: &str, file: &str) -> Result<Self, Error> {
        let known = SUPPORTED.iter().find(|dtype| dtype.ggml_id == Some(id)).map(|dtype| dtype.name);
        let name = known.or(OTHERS.iter().find(|(other, _)| *other == id).map(|(_, name)| *name));
        Self::named(name.unwrap_or(&format!("number {id}")), tensor, file)
    }

    /// `weights` must be whole blocks.
    pub fn bytes(self, weights: usize) -> usize {
        weights / self.block * self.block_bytes
    }
}
