//! The decoder layer that every family shares, written once for every back end.

use std::f64::consts::TAU;

use baton_kernels::{Backend, Norm, Write};
use baton_topology::{ModelConfig, RopeScaling, Share};

use crate::Error;
use crate::mixer::{Mixer, MixerRows};
use crate::stopwatch::Stopwatch;
use crate::weights::{Loader, Part};

/// The activations of the rows in hand.
pub struct Workspace<B: Backend> {
    pub residual: B::Rows,
    pub batch: B::Batch,
    /// Free between layers.
    pub normed: B::Rows,
    mixer: MixerRows<B>,
    gated: B::Rows,
    /// What this shard adds to the residual stream, if there are others.
    part: Option<B::Rows>,
    pub stopwatch: Stopwatch,
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &mut B, whole: &ModelConfig, share: &Share, capacity: usize) -> Result<Self, Error> {
        let config = &share.narrow(whole);
        Ok(Self {
            residual: backend.rows(capacity, config.hidden)?,
            batch: backend.batch(rope_frequencies(config))?,
            normed: backend.rows(capacity, config.hidden)?,
            mixer: MixerRows::new(backend, config, capacity)?,
            gated: backend.rows(capacity, config.intermediate)?,
            part: (share.shards > 1).then(|| backend.rows(capacity, config.hidden)).transpose()?,
            stopwatch: Stopwatch::default(),
        })
    }
}

pub struct Layer<B: Backend> {
    mixer_norm: Norm<B>,
    pub mixer: Mixer<B>,
    mlp_norm: Norm<B>,
    gate_up: B::Matrix,
    down: B::Matrix,
}

impl<B: Backend> Layer<B> {
    /// Loads the rest of the layer whose tensors are under `prefix`.
    pub fn load(loader: &mut Loader<B>, prefix: &str, mixer: Mixer<B>) -> Result<Self, Error> {
        let &ModelConfig { hidden, intermediate, mlp_bias: bias, .. } = loader.config;
        let (name, ffn) = (|name: &str| format!("{prefix}.mlp.{name}_proj"), loader.share.ffn.clone());
        let gate_up = ["gate", "up"].map(|kind| Part::new(name(kind), intermediate, ffn.clone()));
        Ok(Self {
            mixer_norm: loader.norm(&format!("{prefix}.input_layernorm"), hidden)?,
            mixer,
            mlp_norm: loader.norm(&format!("{prefix}.post_attention_layernorm"), hidden)?,
            gate_up: loader.linear(&gate_up, hidden, bias, true)?,
            down: loader.output(&name("down"), intermediate, ffn, bias)?,
        })
    }

    /// Adds this layer's work to the residual stream.
    pub fn forward(&mut self, backend: &mut B, rows: &mut Workspace<B>) {
        let Workspace { residual, batch, normed, mixer, gated, part, stopwatch } = rows;
        let mut add = |backend: &mut B, input: &B::Rows, weights: &B::Matrix, residual: &mut B::Rows| match part {
            None => backend.project(input, weights, Write::Add, residual),
            Some(part) => {
                backend.project(input, weights, Write::Replace, part);
                backend.add_parts(part, residual);
            }
        };
        backend.rms_norm(residual, &self.mixer_norm, normed);
        stopwatch.lap(backend, "rms_norm");
        let mixed = self.mixer.mix(backend, normed, batch, mixer, stopwatch);
        add(backend, mixed, &self.mixer.output, residual);
        stopwatch.lap(backend, "mixer_output");

        backend.rms_norm(residual, &self.mlp_norm, normed);
        stopwatch.lap(backend, "rms_norm");
        backend.project(normed, &self.gate_up, Write::Replace, gated);
        stopwatch.lap(backend, "mlp_gate_up");
        add(backend, gated, &self.down, residual);
        stopwatch.lap(backend, "mlp_down");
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
