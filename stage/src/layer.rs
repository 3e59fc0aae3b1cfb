//! The decoder layer that Llama, Mistral, Qwen2 and Qwen3 share, written once for every back end.

use std::f64::consts::TAU;

use baton_kernels::{Attention, Backend, Heads, Norm, Write};
use baton_topology::{ModelConfig, RopeScaling};

use crate::Error;
use crate::weights::{Linear, Loader};

/// The activations of the rows in hand.
pub struct Workspace<B: Backend> {
    pub residual: B::Rows,
    pub batch: B::Batch,
    /// Free between layers.
    pub normed: B::Rows,
    qkv: B::Rows,
    attended: B::Rows,
    gated: B::Rows,
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &mut B, config: &ModelConfig, capacity: usize) -> Result<Self, Error> {
        Ok(Self {
            residual: backend.rows(capacity, config.hidden)?,
            batch: backend.batch(rope_frequencies(config))?,
            normed: backend.rows(capacity, config.hidden)?,
            qkv: backend.rows(capacity, (config.heads + 2 * config.kv_heads) * config.head_dim)?,
            attended: backend.rows(capacity, config.heads * config.head_dim)?,
            gated: backend.rows(capacity, config.intermediate)?,
        })
    }
}

pub struct Layer<B: Backend> {
    attention_norm: Norm<B>,
    qkv: B::Matrix,
    attention: Attention<B>,
    output: B::Matrix,
    mlp_norm: Norm<B>,
    gate_up: B::Matrix,
    down: B::Matrix,
}

impl<B: Backend> Layer<B> {
    /// Loads the tensors under `prefix`. `window` and `first_key` are as in [`Attention`].
    pub fn load(loader: &mut Loader<B>, prefix: &str, window: Option<usize>, first_key: usize) -> Result<Self, Error> {
        let &ModelConfig { hidden, intermediate, heads, kv_heads, head_dim, .. } = loader.config;
        let &ModelConfig { qkv_bias, output_bias, mlp_bias, qk_norm, .. } = loader.config;
        let attn = |name: &str, outputs: usize| (format!("{prefix}.self_attn.{name}_proj"), outputs);
        let mlp = |name: &str, outputs: usize| (format!("{prefix}.mlp.{name}_proj"), outputs);
        let qkv = [attn("q", heads * head_dim), attn("k", kv_heads * head_dim), attn("v", kv_heads * head_dim)];
        let gate_up = [mlp("gate", intermediate), mlp("up", intermediate)];
        let mut head_norm = |name: &str| loader.norm(&format!("{prefix}.self_attn.{name}_norm"), head_dim);
        let norms = if qk_norm { Some([head_norm("q")?, head_norm("k")?]) } else { None };
        // In the order of use, so that the prefetches at the end of one matrix run on into the next.
        Ok(Self {
            attention_norm: loader.norm(&format!("{prefix}.input_layernorm"), hidden)?,
            qkv: loader.linear(Linear { parts: &qkv, inputs: hidden, bias: qkv_bias, gated: false })?,
            output: loader.linear(Linear {
                parts: &[attn("o", hidden)],
                inputs: heads * head_dim,
                bias: output_bias,
                gated: false,
            })?,
            mlp_norm: loader.norm(&format!("{prefix}.post_attention_layernorm"), hidden)?,
            gate_up: loader.linear(Linear { parts: &gate_up, inputs: hidden, bias: mlp_bias, gated: true })?,
            down: loader.linear(Linear {
                parts: &[mlp("down", hidden)],
                inputs: intermediate,
                bias: mlp_bias,
                gated: false,
            })?,
            attention: Attention {
                cache: loader.backend.kv_cache(loader.kv_pages, Heads { query: heads, kv: kv_heads, dim: head_dim })?,
                norms,
                window,
                first_key,
            },
        })
    }

    /// Adds this layer's work to the residual stream.
    pub fn forward(&mut self, backend: &mut B, rows: &mut Workspace<B>) {
        backend.rms_norm(&rows.residual, &self.attention_norm, &mut rows.normed);
        backend.project(&rows.normed, &self.qkv, Write::Replace, &mut rows.qkv);
        backend.attend(&mut rows.qkv, &mut self.attention, &rows.batch, &mut rows.attended);
        backend.project(&rows.attended, &self.output, Write::Add, &mut rows.residual);

        backend.rms_norm(&rows.residual, &self.mlp_norm, &mut rows.normed);
        backend.project(&rows.normed, &self.gate_up, Write::Replace, &mut rows.gated);
        backend.project(&rows.gated, &self.down, Write::Add, &mut rows.residual);
    }
}

/// `libm` rather than the system's `pow`, whose last bit differs between hosts.
fn rope_frequencies(config: &ModelConfig) -> Vec<f32> {
    let frequency = |pair: usize| {
        let plain = libm::pow(config.rope_theta, -2.0 * pair as f64 / config.head_dim as f64);
        match config.rope_scaling {
            None => plain,
            Some(RopeScaling::Linear { factor }) => plain / factor,
            // Pairs that turn often within the original context keep their rate, slow ones are scaled, the rest blend.
            Some(RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: context,
            }) => {
                let kept = ((context * plain / TAU - low) / (high - low)).clamp(0.0, 1.0);
                plain * (kept + (1.0 - kept) / factor)
            }
        }
    };
    (0..config.head_dim / 2).map(|pair| frequency(pair) as f32).collect()
}
