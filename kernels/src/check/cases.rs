//! Small pieces of work that between them use every kernel, written once for any back end.

use super::data::{Random, Recipe};
use super::run::{Cuts, Run};
use crate::{Backend, Code, DeltaShape, Dtype, Error, Heads, Write};

#[derive(Clone, Copy)]
pub enum Case {
    Embed(Recipe),
    Product {
        recipe: Recipe,
        write: Write,
        inputs: usize,
        outputs: usize,
    },
    /// The operations around a matrix, fused as they are in a model.
    Chain(Recipe),
    /// `extras` are norms, gates, partial rotation and a position without a key.
    Attention {
        heads: Heads,
        positions: usize,
        window: Option<usize>,
        extras: bool,
    },
    /// Routing, two banks and mixing. `grouped` is DeepSeek's way to route, on a shard that holds some of the experts.
    Experts {
        recipe: Recipe,
        grouped: bool,
    },
    /// A bank with a member for each head, whose outputs are then scattered.
    Heads(Recipe),
    Recurrence(DeltaShape),
    Sample {
        vocab: usize,
        shortlisted: bool,
    },
}

impl Case {
    pub fn all(processors: usize) -> Vec<Self> {
        let (bf16, q8) = (Recipe::BF16, Recipe { quantize: true, ..Recipe::BF16 });
        let (f16, f32) = (Recipe { dtype: Dtype::F16, ..bf16 }, Recipe { dtype: Dtype::F32, ..bf16 });
        // Wide enough for the largest blocks to be chosen.
        let wide = 64 * processors + 5;
        let attention = |query, kv, dim, positions, window, extras| Self::Attention {
            heads: Heads::new(query, kv, dim),
            positions,
            window,
            extras,
        };
        let delta = |key_heads, value_heads, key_dim, value_dim, taps| {
            Self::Recurrence(DeltaShape { key_heads, value_heads, key_dim, value_dim, taps })
        };
        let mut cases =
            vec![Self::Embed(bf16), Self::Embed(f16), Self::Embed(q8), Self::Embed(Recipe { dtype: Dtype::F32, ..q8 })];
        for recipe in [bf16, f16, q8] {
            let fused = Recipe { gated: true, bias: true, ..recipe };
            cases.push(Self::Product { recipe, write: Write::Replace, inputs: 2400, outputs: 43 });
            cases.push(Self::Product { recipe: fused, write: Write::Add, inputs: 570, outputs: wide / 2 });
            cases.push(Self::Chain(recipe));
        }
        for recipe in Code::ALL.map(Recipe::coded) {
            cases.extend([
                Self::Embed(recipe),
                Self::Product { recipe, write: Write::Replace, inputs: 288, outputs: 21 },
            ]);
        }
        let [q4, q6, fp8] = [Code::Q4K, Code::Q6K, Code::Fp8].map(Recipe::coded);
        let mixed =
            |first: Recipe, second: Recipe, gated| Recipe { second: Some(second.dtype), gated, bias: true, ..first };
        let latent = |query, dim, latent, positions| Self::Attention {
            heads: Heads { query, kv: 1, dim, latent },
            positions,
            window: None,
            extras: false,
        };
        cases.extend([
            Self::Product { recipe: mixed(q4, q6, false), write: Write::Add, inputs: 300, outputs: 3 * wide / 2 },
            Self::Product { recipe: mixed(fp8, bf16, false), write: Write::Replace, inputs: 150, outputs: 3 * wide },
            Self::Product { recipe: mixed(q4, q6, true), write: Write::Replace, inputs: 70, outputs: 20 },
            Self::Experts { recipe: q4, grouped: false },
            Self::Experts { recipe: bf16, grouped: true },
            Self::Heads(f16),
            latent(3, 40, 32, 290),
            latent(1, 576, 512, 45),
            Self::Product { recipe: Recipe { bias: true, ..f32 }, write: Write::Add, inputs: 7, outputs: wide },
            attention(6, 2, 64, 530, None, false),
            attention(5, 1, 128, 290, None, true),
            attention(2, 2, 10, 600, Some(280), false),
            attention(2, 1, 256, 70, Some(19), true),
            delta(1, 2, 128, 128, 4),
            delta(2, 6, 10, 20, 3),
            Self::Sample { vocab: 9001, shortlisted: false },
            Self::Sample { vocab: 70, shortlisted: true },
        ]);
        cases
    }

    /// Its name, and how far it may be from the CPU.
    pub fn describe(self) -> (String, f32) {
        let name = |dtype: Dtype| match dtype {
            Dtype::Coded { code, .. } => code.name().to_owned(),
            _ => format!("{dtype:?}").to_uppercase(),
        };
        let stored = |recipe: Recipe| match recipe.second {
            Some(second) => format!("{} and {}", name(recipe.dtype), name(second)),
            None => name(recipe.dtype) + if recipe.quantize { " as Q8_0" } else { "" },
        };
        // BF16 operands have 8 bits, and F16 ones 11.
        let rounding = |Recipe { dtype, second, quantize, gated, .. }| {
            let is_bf16 = matches!(second.unwrap_or(dtype), Dtype::Bf16 | Dtype::F32) || (gated && second.is_some());
            if is_bf16 && !quantize { 0.04 } else { 0.006 }
        };
        match self {
            Self::Embed(recipe) => (format!("embed, {}", stored(recipe)), 0.0),
            Self::Product { recipe, inputs, outputs, .. } => {
                let gated = if recipe.gated { ", gated" } else { "" };
                (format!("product, {}, {inputs} to {outputs}{gated}", stored(recipe)), rounding(recipe))
            }
            Self::Chain(recipe) => (format!("norm, copy, concat and FFN, {}", stored(recipe)), 2.0 * rounding(recipe)),
            Self::Experts { recipe, .. } => (format!("experts, {}", stored(recipe)), 2.0 * rounding(recipe)),
            Self::Heads(recipe) => (format!("product by head, {}", stored(recipe)), rounding(recipe)),
            Self::Attention { heads: Heads { query, latent: rank @ 1.., .. }, .. } => {
                (format!("latent attention, {query} heads of {rank}"), 0.01)
            }
            Self::Attention { heads: Heads { query, kv, dim, .. }, window, .. } => (
                format!("attention, {query}/{kv} heads of {dim}{}", if window.is_some() { ", windowed" } else { "" }),
                0.01,
            ),
            Self::Recurrence(shape) => (format!("recurrence, {} by {}", shape.key_dim, shape.value_dim), 0.001),
            Self::Sample { vocab, .. } => (format!("sampling, {vocab} tokens"), 0.001),
        }
    }

    pub fn error(self, want: &[f32], got: &[f32]) -> f32 {
        let typical = (want.iter().map(|value| value * value).sum::<f32>() / want.len() as f32).sqrt();
        // Tokens and log-probabilities are compared as they are.
        let size = |value: f32| if matches!(self, Self::Sample { .. }) { 1.0 } else { typical + value.abs() };
        let errors = want.iter().zip(got).map(|(&want, got)| ((want - got) / size(want)).abs());
        errors.max_by(f32::total_cmp).filter(|_| want.len() == got.len()).unwrap_or(f32::NAN)
    }

    pub fn run<B: Backend>(self, backend: &mut B, seed: u64, cuts: Cuts) -> Result<Vec<f32>, Error> {
        let mut run = Run { backend, random: Random::new(seed), cuts, seed, results: Vec::new() };
        match self {
            Self::Embed(recipe) => run.embed(recipe),
            Self::Product { recipe, write, inputs, outputs } => run.product(recipe, write, inputs, outputs),
            Self::Chain(recipe) => run.chain(recipe),
            Self::Attention { heads, positions, window, extras } => run.attention(heads, positions, window, extras),
            Self::Experts { recipe, grouped } => run.experts(recipe, grouped),
            Self::Heads(recipe) => run.heads(recipe),
            Self::Recurrence(shape) => run.recurrence(shape),
            Self::Sample { vocab, shortlisted } => run.sample(vocab, shortlisted),
        }?;
        Ok(run.results)
    }
}
