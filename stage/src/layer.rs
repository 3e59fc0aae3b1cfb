//! The decoder layer that every family shares, written once for every back end.

use std::f64::consts::TAU;

use baton_kernels::{Backend, Norm, Write};
use baton_topology::{ModelConfig, RopeScaling};

use crate::Error;
use crate::mixer::{Mixer, MixerRows};
use crate::weights::{Linear, Loader, Part};

/// The activations of the rows in hand.
pub struct Workspace<B: Backend> {
    pub residual: B::Rows,
    pub batch: B::Batch,
    /// Free between layers.
    pub normed: B::Rows,
    pub mixer: MixerRows<B>,
    gated: B::Rows,
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &mut B, config: &ModelConfig, capacity: usize) -> Result<Self, Error> {
        Ok(Self {
            residual: backend.rows(capacity, config.hidden)?,
            batch: backend.batch(rope_frequencies(config))?,
            normed: backend.rows(capacity, config.hidden)?,
            mixer: MixerRows::new(backend, config, capacity)?,
            gated: backend.rows(capacity, config.intermediate)?,
        })
    }
}

pub struct Layer<B: Backend> {
    mixer_norm: Norm<B>,
    mixer: Mixer<B>,
    mlp_norm: Norm<B>,
    gate_up: B::Matrix,
    down: B::Matrix,
}

impl<B: Backend> Layer<B> {
    /// Loads the rest of the layer whose tensors are under `prefix`.
    pub fn load(loader: &mut Loader<B>, prefix: &str, mixer: Mixer<B>) -> Result<Self, Error> {
        let &ModelConfig { hidden, intermediate, mlp_bias: bias, .. } = loader.config;
        let part = |name: &str, outputs: usize| Part::new(format!("{prefix}.mlp.{name}_proj"), outputs);
        let gate_up = [part("gate", intermediate), part("up", intermediate)];
        Ok(Self {
            mixer_norm: loader.norm(&format!("{prefix}.input_layernorm"), hidden)?,
            mixer,
            mlp_norm: loader.norm(&format!("{prefix}.post_attention_layernorm"), hidden)?,
            gate_up: loader.linear(Linear { parts: &gate_up, inputs: hidden, bias, gated: true })?,
            down: loader.linear(Linear { parts: &[part("down", hidden)], inputs: intermediate, bias, gated: false })?,
        })
    }

    /// Adds this layer's work to the residual stream.
    pub fn forward(&mut self, backend: &mut B, rows: &mut Workspace<B>) {
        backend.rms_norm(&rows.residual, &self.mixer_norm, &mut rows.normed);
        self.mixer.forward(backend, rows);

        backend.rms_norm(&rows.residual, &self.mlp_norm, &mut rows.normed);
        backend.project(&rows.normed, &self.gate_up, Write::Replace, &mut rows.gated);
        backend.project(&rows.gated, &self.down, Write::Add, &mut rows.residual);
    }
}

/// `libm` rather than the system's `pow`, whose last bit differs between hosts.
fn rope_frequencies(config: &ModelConfig) -> Vec<f32> {
    let frequency = |pair: usize| {
        let plain = libm::pow(config.rope_theta, -2.0 * pair as f64 / config.rotary_dim as f64);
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
    (0..config.rotary_dim / 2).map(|pair| frequency(pair) as f32).collect()
}
