//! The decoder layer that every family shares, written once for every back end.

use baton_kernels::{Backend, Norm, Write};
use baton_topology::{ModelConfig, Share};

use crate::Error;
use crate::model::ffn::{Ffn, FfnRows};
use crate::model::mixer::{Mixer, MixerRows};
use crate::model::stopwatch::Stopwatch;
use crate::model::weights::Loader;

/// The activations of the rows in hand.
pub struct Workspace<B: Backend> {
    pub residual: B::Rows,
    pub batch: B::Batch,
    /// Free between layers.
    pub normed: B::Rows,
    mixer: MixerRows<B>,
    ffn: FfnRows<B>,
    /// What this shard adds to the residual stream, if there are others.
    part: Option<B::Rows>,
    pub stopwatch: Stopwatch,
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &mut B, whole: &ModelConfig, share: &Share, capacity: usize) -> Result<Self, Error> {
        let config = &share.narrow(whole);
        Ok(Self {
            residual: backend.rows(capacity, config.hidden)?,
            batch: backend.batch(config.rope.frequencies())?,
            normed: backend.rows(capacity, config.hidden)?,
            mixer: MixerRows::new(backend, config, capacity)?,
            ffn: FfnRows::new(backend, config, capacity)?,
            part: (share.shards > 1).then(|| backend.rows(capacity, config.hidden)).transpose()?,
            stopwatch: Stopwatch::default(),
        })
    }
}

pub struct Layer<B: Backend> {
    mixer_norm: Norm<B>,
    pub mixer: Mixer<B>,
    mlp_norm: Norm<B>,
    ffn: Ffn<B>,
}

impl<B: Backend> Layer<B> {
    /// The layer after the last is the MTP head's.
    pub fn load(loader: &mut Loader<B>, index: usize) -> Result<Self, Error> {
        let (prefix, hidden) = (&loader.config.layer_name(index), loader.config.hidden);
        Ok(Self {
            mixer: Mixer::load(loader, prefix, index)?,
            mixer_norm: loader.norm(&format!("{prefix}.input_layernorm"), hidden)?,
            mlp_norm: loader.norm(&format!("{prefix}.post_attention_layernorm"), hidden)?,
            ffn: Ffn::load(loader, prefix, index)?,
        })
    }

    /// Enters the rows into this layer's cache, for when nobody wants its output.
    pub fn remember(&mut self, backend: &mut B, rows: &mut Workspace<B>) {
        let Workspace { residual, batch, normed, mixer, stopwatch, .. } = rows;
        backend.rms_norm(residual, &self.mixer_norm, normed);
        self.mixer.mix(backend, normed, batch, mixer, stopwatch);
    }

    /// Adds this layer's work to the residual stream.
    pub fn forward(&mut self, backend: &mut B, rows: &mut Workspace<B>) {
        let Workspace { residual, batch, normed, mixer, ffn, part, stopwatch } = rows;
        let write = if part.is_some() { Write::Replace } else { Write::Add };
        backend.rms_norm(residual, &self.mixer_norm, normed);
        stopwatch.record(backend, "rms_norm");
        let mixed = self.mixer.mix(backend, normed, batch, mixer, stopwatch);
        backend.project(mixed, &self.mixer.output, write, part.as_mut().unwrap_or(residual));
        part.iter().for_each(|part| backend.add_parts(part, residual));
        stopwatch.record(backend, "mixer_output");

        backend.rms_norm(residual, &self.mlp_norm, normed);
        stopwatch.record(backend, "rms_norm");
        self.ffn.forward(backend, normed, ffn, (write, part.as_mut().unwrap_or(residual)), stopwatch);
        if let Some(part) = part {
            backend.add_parts(part, residual);
            stopwatch.record(backend, "add_parts");
        }
    }
}
