//! The activations of the rows in hand, and how they come from the stage before and go to the next.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use baton_kernels::{Backend, Write};
use baton_model::{self as spec, ModelSpec, Rank};
use baton_wire::Assignment;

use super::experts::HostCpu;
use super::feed_forward::FeedForwardRows;
use super::layer_embedding::LayerEmbeddingRows;
use super::layouts::Layouts;
use super::mixer::{CrossRows, MixerRows};
use super::projection::AdapterRows;
use super::residual::Stream;
use super::stopwatch::Stopwatch;
use super::taps::Taps;
use crate::Error;

pub struct Workspace<B: Backend> {
    pub stream: Stream<B>,
    /// What passes from layer to layer beside it, as in [`ModelSpec::carried_width`].
    pub(super) carried: B::Rows,
    /// How much of that comes in with the residual stream.
    received_carried: usize,
    pub taps: Option<Taps<B>>,
    /// The residual stream with what is carried, and all that with the taps, if the next stage needs them.
    outgoing: [Option<B::Rows>; 2],
    /// What the mixer reads instead of the normed residual stream, in an EAGLE-3 head.
    pub mixer_input: Option<B::Rows>,
    residual_width: usize,
    pub(super) tokens: Vec<u32>,
    /// By the kind of block, as [`ModelSpec::kinds`] numbers them.
    pub(super) mixers: BTreeMap<usize, MixerRows<B>>,
    pub(super) feed_forwards: BTreeMap<usize, FeedForwardRows<B>>,
    pub(super) cross: Option<CrossRows<B>>,
    pub(super) embeddings: Option<LayerEmbeddingRows<B>>,
    pub(super) adapters: AdapterRows<B>,
    pub stopwatch: Stopwatch,
}

/// Whose share of which layers a [`Workspace`] is for.
pub struct Share<'a> {
    pub spec: &'a ModelSpec,
    pub assignment: &'a Assignment,
    pub layers: Range<usize>,
    pub rank: Rank,
    pub host: HostCpu,
}

impl<B: Backend> Workspace<B> {
    /// For up to `capacity` rows.
    pub fn new(backend: &mut B, share: Share, capacity: usize) -> Result<Self, Error> {
        let Share { spec, assignment, layers, rank, host } = share;
        let mut mixers = BTreeMap::new();
        let mut feed_forwards = BTreeMap::new();
        let mut cross = None;
        let mut are_plain = true;
        let embedding = spec.layer(layers.start).embedding;
        let mut carried_width = embedding.map_or(0, |_| spec.hidden);
        for index in layers.clone() {
            let layer = spec.layer(index).share(rank).expect("a rank is made only if every layer divides");
            let [mixer, feed_forward] = spec.kinds(index);
            if let Entry::Vacant(entry) = mixers.entry(mixer) {
                entry.insert(MixerRows::new(backend, &layer.mixer.body, capacity)?);
            }
            let rows = match feed_forwards.entry(feed_forward) {
                Entry::Vacant(entry) => entry.insert(FeedForwardRows::new(
                    backend,
                    &layer.feed_forward.body,
                    spec.hidden,
                    assignment.adapter_slots > 0,
                    capacity,
                )?),
                Entry::Occupied(entry) => entry.into_mut(),
            };
            if let (spec::FeedForward::Experts(experts), FeedForwardRows::Experts(rows), Some(host)) =
                (&layer.feed_forward.body, rows, host.of_layer(assignment, index))
            {
                rows.add_host(backend, host, experts, spec.hidden, capacity)?;
            }
            if let spec::Mixer::Latent(spec::LatentAttention { indexer: Some(indexer), .. }) = &layer.mixer.body {
                carried_width = indexer.top_k;
            }
            if let (Some(block), None) = (&layer.cross_attention, &cross) {
                cross = Some(CrossRows::new(backend, &block.body, capacity)?);
            }
            are_plain &= layer.mixer.is_plain() && layer.feed_forward.is_plain();
        }
        let sent_carried = spec.carried_width(layers.end);
        let is_head = layers.start == spec.layers.len();
        let taps = if rank.index == 0 && !is_head { Taps::new(backend, spec, &layers, capacity)? } else { None };
        let sent_taps = taps.as_ref().filter(|_| layers.end < spec.layers.len()).map_or(0, |taps| taps.width);
        let mut rows_if = |is_needed: bool, width| is_needed.then(|| backend.rows(capacity, width)).transpose();
        let with_carried = spec.residual_width() + sent_carried;
        Ok(Self {
            outgoing: [rows_if(sent_carried > 0, with_carried)?, rows_if(sent_taps > 0, with_carried + sent_taps)?],
            mixer_input: rows_if(is_head && spec.mtp.eagle.is_some(), 2 * spec.hidden)?,
            taps,
            stream: Stream::new(backend, spec, capacity, are_plain, rank.count > 1)?,
            carried: backend.rows(capacity, carried_width)?,
            received_carried: spec.carried_width(layers.start),
            residual_width: spec.residual_width(),
            tokens: Vec::new(),
            mixers,
            feed_forwards,
            cross,
            embeddings: embedding.map(|it| LayerEmbeddingRows::new(backend, &it, capacity)).transpose()?,
            adapters: AdapterRows::new(backend, assignment, capacity)?,
            stopwatch: Stopwatch::default(),
        })
    }

    /// The values that come from the stage before for each token.
    pub fn received_width(&self) -> usize {
        self.residual_width + self.received_carried + self.taps.as_ref().map_or(0, |taps| taps.received_width)
    }

    pub fn receive(&mut self, backend: &mut B, activations: &[f32]) {
        let width = self.received_width();
        if width == self.residual_width {
            return backend.upload(activations, &mut self.stream.residual);
        }
        let mut upload = |columns: Range<usize>, rows: &mut B::Rows| {
            let values: Vec<_> = activations.chunks(width).map(|row| &row[columns.clone()]).collect();
            backend.upload(&values.concat(), rows);
        };
        let with_carried = self.residual_width + self.received_carried;
        upload(0..self.residual_width, &mut self.stream.residual);
        if self.received_carried > 0 {
            upload(self.residual_width..with_carried, &mut self.carried);
        }
        if let Some(taps) = self.taps.as_mut().and_then(Taps::received) {
            upload(with_carried..width, taps);
        }
    }

    /// The residual stream is about to enter `layer`.
    pub fn tap(&mut self, backend: &mut B, layer: usize) {
        if layer == 0 && self.embeddings.is_some() {
            backend.scale(&self.stream.residual, 1.0, Write::Replace, &mut self.carried);
        }
        self.taps.iter_mut().for_each(|taps| taps.take(backend, layer, &self.stream.residual));
    }

    /// Gives every rank the first one's `length` rows of what was received.
    pub fn broadcast(&mut self, backend: &mut B, length: usize) {
        backend.broadcast(&mut self.stream.residual, length);
        if self.received_carried > 0 {
            backend.broadcast(&mut self.carried, length);
        }
    }

    /// Starts the download of what the next stage receives.
    pub fn send(&mut self, backend: &mut B) {
        let mut sent = &self.stream.residual;
        let further = [Some(&self.carried), self.taps.as_mut().map(|taps| &*taps.all())];
        for (joined, more) in
            self.outgoing.iter_mut().zip(further).filter_map(|(joined, more)| joined.as_mut().zip(more))
        {
            backend.concat(sent, more, joined);
            sent = joined;
        }
        backend.start_download(sent);
    }

    /// Says where the rows that the layers will be given lie.
    pub fn arrange(&mut self, backend: &mut B, layouts: &Layouts) {
        self.tokens.clone_from(&layouts.tokens);
        self.mixers.values_mut().for_each(|rows| rows.arrange(backend, layouts));
        self.cross.iter_mut().for_each(|rows| rows.arrange(backend, layouts));
        self.adapters.arrange(layouts);
    }
}
