//! Runs one layer of a model's spec. It is written once for every family and back end.

use std::collections::BTreeMap;

use baton_kernels::{Attention, Backend};
use baton_model::{self as spec};

use super::embedding::Embedding;
use super::experts::HostCpu;
use super::feed_forward::FeedForward;
use super::layer_embedding::LayerEmbedding;
use super::loader::Loader;
use super::mixer::{CrossAttention, Earlier, Mixer};
use super::norm::StreamNorm;
use super::projection::Projection;
use super::residual::Residual;
use super::workspace::Workspace;
use crate::Error;

pub struct Layer<B: Backend> {
    pub mixer: Mixer<B>,
    feed_forward: FeedForward<B>,
    /// Of each of those two.
    residuals: [Residual<B>; 2],
    cross_attention: Option<(Residual<B>, CrossAttention<B>)>,
    own_embedding: Option<LayerEmbedding<B>>,
    /// What comes before it if it is the first of an encoder or a decoder, and after it if it is an encoder's last.
    pub embedding: Option<Embedding<B>>,
    final_norm: Option<StreamNorm<B>>,
    kinds: [usize; 2],
    /// Multiplies the residual stream at its end.
    scalar: Option<f32>,
    /// It was loaded to keep any routed experts in the host's memory.
    pub uses_host: bool,
}

impl<B: Backend> Layer<B> {
    /// The layer after the last is the MTP head's.
    pub fn load(loader: &mut Loader<B>, index: usize, host: HostCpu) -> Result<Self, Error> {
        let layer @ spec::Layer { mixer, feed_forward, .. } = loader.spec.layer(index);
        let scope = &loader.spec.layer_scope(index);
        let host = host.of_layer(loader.assignment, index);
        // The MTP head has no row at position 0.
        let first_key = usize::from(index == loader.spec.layers.len());
        let has_branches =
            matches!(&feed_forward.body, spec::FeedForward::Experts(experts) if experts.branches.is_some());
        let cross_attention = layer.cross_attention.as_ref().map(|block| {
            Ok::<_, Error>((
                Residual::load(loader, scope, block, false)?,
                CrossAttention::load(loader, scope, &block.body)?,
            ))
        });
        Ok(Self {
            cross_attention: cross_attention.transpose()?,
            own_embedding: LayerEmbedding::load(loader, index)?,
            embedding: Embedding::load_before(loader, index)?,
            final_norm: StreamNorm::load_outer(loader, loader.spec.norm_after(index))?,
            mixer: Mixer::load(loader, scope, &mixer.body, first_key)?,
            residuals: [
                Residual::load(loader, scope, mixer, false)?,
                Residual::load(loader, scope, feed_forward, has_branches)?,
            ],
            feed_forward: FeedForward::load(loader, scope, &feed_forward.body, host)?,
            kinds: loader.spec.kinds(index),
            scalar: layer.scalar(scope).map(|weight| loader.floats(&weight).map(|values| values[0])).transpose()?,
            uses_host: host.is_some(),
        })
    }

    /// Those that adapters may change.
    pub fn projections(&mut self) -> impl Iterator<Item = &mut Projection<B>> {
        self.mixer.projections().chain(self.feed_forward.projections())
    }

    /// In a decoder, enters the encoder's output into this layer's cache.
    pub fn store_sources(&mut self, backend: &mut B, encoded: &B::Rows, rows: &mut Workspace<B>) {
        if let Some(((_, cross), cross_rows)) = self.cross_attention.as_ref().zip(rows.cross.as_mut()) {
            cross.store(backend, encoded, self.mixer.attention(), cross_rows);
            rows.stopwatch.record(backend, "cross_attention_keys");
        }
    }

    /// Enters the rows into this layer's cache, for when nobody wants its output.
    pub fn fill_cache(&mut self, backend: &mut B, rows: &mut Workspace<B>) {
        let Workspace { stream, mixer_input, carried, mixers, adapters, stopwatch, .. } = rows;
        self.residuals[0].read(backend, stream);
        let input = mixer_input.as_ref().unwrap_or(&stream.normed);
        self.mixer.fill_cache(backend, input, of_kind(mixers, self.kinds[0]), carried, adapters, stopwatch);
    }

    /// Adds this layer's work to the residual stream. It is given the attention whose cache it shares, if it does.
    pub fn forward(&mut self, backend: &mut B, rows: &mut Workspace<B>, shared: Option<&mut Attention<B>>) {
        let Workspace {
            stream,
            mixer_input,
            carried,
            tokens,
            mixers,
            feed_forwards,
            cross,
            embeddings,
            adapters,
            stopwatch,
            ..
        } = rows;
        self.residuals[0].add(backend, stream, stopwatch, |backend, input, (write, out), stopwatch| {
            let input = mixer_input.as_ref().unwrap_or(input.normed);
            let earlier = Earlier { selection: carried, attention: shared };
            let mixed = self.mixer.mix(backend, input, of_kind(mixers, self.kinds[0]), earlier, adapters, stopwatch);
            self.mixer.output.apply(backend, mixed, adapters, write, out);
            stopwatch.record(backend, "mixer_output");
        });
        if let Some(((residual, attention), rows)) = self.cross_attention.as_ref().zip(cross.as_mut()) {
            residual.add(backend, stream, stopwatch, |backend, input, out, stopwatch| {
                attention.forward(backend, input.normed, self.mixer.attention(), rows, out);
                stopwatch.record(backend, "cross_attention");
            });
        }
        self.residuals[1].add(backend, stream, stopwatch, |backend, input, out, stopwatch| {
            self.feed_forward.forward(
                backend,
                input,
                tokens,
                (of_kind(feed_forwards, self.kinds[1]), adapters),
                out,
                stopwatch,
            );
        });
        if let Some((embedding, rows)) = self.own_embedding.as_ref().zip(embeddings.as_mut()) {
            embedding.add(backend, tokens, carried, rows, stream);
            stopwatch.record(backend, "per_layer_embedding");
        }
        if let Some(scalar) = self.scalar {
            stream.multiply(backend, scalar);
        }
        self.final_norm.iter().for_each(|norm| norm.apply_in_place(backend, &mut stream.residual));
    }
}

fn of_kind<T>(rows: &mut BTreeMap<usize, T>, kind: usize) -> &mut T {
    rows.get_mut(&kind).expect("a workspace has rows for each of its layers")
}
