//! Runs one layer of a model's spec. It is written once for every family and back end.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use baton_kernels::{Backend, Norm, Write};
use baton_model::{self as spec, ModelSpec, Rank, Scope};

use super::feed_forward::{FeedForward, FeedForwardRows};
use super::layouts::Layouts;
use super::loader::Loader;
use super::mixer::{Mixer, MixerRows};
use super::stopwatch::Stopwatch;
use crate::Error;

/// The activations of the rows in hand.
pub struct Workspace<B: Backend> {
    pub stream: Stream<B>,
    /// By the kind of block, as [`ModelSpec::kinds`] numbers them.
    mixers: BTreeMap<usize, MixerRows<B>>,
    feed_forwards: BTreeMap<usize, FeedForwardRows<B>>,
    pub stopwatch: Stopwatch,
}

/// The rows that are as wide as the residual stream.
pub struct Stream<B: Backend> {
    pub residual: B::Rows,
    /// Free between layers.
    pub normed: B::Rows,
    /// A block's output, unless that goes straight into the residual stream.
    output: B::Rows,
    is_parallel: bool,
}

impl<B: Backend> Workspace<B> {
    /// For that rank's share of those `layers`, and up to `capacity` rows.
    pub fn new(
        backend: &mut B,
        spec: &ModelSpec,
        layers: Range<usize>,
        rank: Rank,
        capacity: usize,
    ) -> Result<Self, Error> {
        let mut mixers = BTreeMap::new();
        let mut feed_forwards = BTreeMap::new();
        let mut are_plain = true;
        for index in layers {
            let layer = spec.layer(index).share(rank).expect("a rank is made only if every layer divides");
            let [mixer, feed_forward] = spec.kinds(index);
            if let Entry::Vacant(entry) = mixers.entry(mixer) {
                entry.insert(MixerRows::new(backend, &layer.mixer.body, capacity)?);
            }
            if let Entry::Vacant(entry) = feed_forwards.entry(feed_forward) {
                entry.insert(FeedForwardRows::new(backend, &layer.feed_forward.body, spec.hidden, capacity)?);
            }
            are_plain &= layer.mixer.is_plain() && layer.feed_forward.is_plain();
        }
        let is_parallel = rank.count > 1;
        let stream = Stream {
            residual: backend.rows(capacity, spec.hidden)?,
            normed: backend.rows(capacity, spec.hidden)?,
            output: backend.rows(if are_plain && !is_parallel { 0 } else { capacity }, spec.hidden)?,
            is_parallel,
        };
        Ok(Self { stream, mixers, feed_forwards, stopwatch: Stopwatch::default() })
    }

    /// Says where the rows that the layers will be given lie.
    pub fn arrange(&mut self, backend: &mut B, layouts: &Layouts) {
        self.mixers.values_mut().for_each(|rows| rows.arrange(backend, layouts));
    }
}

impl<B: Backend> Stream<B> {
    /// Starts the residual stream with the rows of `table` for `tokens`, times `scale`.
    pub fn embed(&mut self, backend: &mut B, table: &B::Matrix, tokens: &[u32], scale: f32) {
        if scale == 1.0 {
            backend.embed(table, tokens, &mut self.residual);
        } else {
            backend.embed(table, tokens, &mut self.normed);
            backend.scale(&self.normed, scale, Write::Replace, &mut self.residual);
        }
    }
}

pub struct Layer<B: Backend> {
    pub mixer: Mixer<B>,
    feed_forward: FeedForward<B>,
    /// Of each of those two.
    residuals: [Residual<B>; 2],
    kinds: [usize; 2],
}

/// How a block is joined to the residual stream.
struct Residual<B: Backend> {
    pre_norm: Norm<B>,
    post_norm: Option<Norm<B>>,
    scale: f32,
    is_plain: bool,
}

impl<B: Backend> Residual<B> {
    fn load<T>(loader: &mut Loader<B>, scope: &Scope, block: &spec::Block<T>) -> Result<Self, Error> {
        Ok(Self {
            pre_norm: loader.norm(scope, &block.pre_norm)?,
            post_norm: block.post_norm.map(|norm| loader.norm(scope, &norm)).transpose()?,
            scale: block.scale,
            is_plain: block.is_plain(),
        })
    }

    /// `body` takes the normed rows, and writes this rank's part of its output.
    fn add(
        &self,
        backend: &mut B,
        stream: &mut Stream<B>,
        stopwatch: &mut Stopwatch,
        body: impl FnOnce(&mut B, &B::Rows, (Write, &mut B::Rows), &mut Stopwatch),
    ) {
        let Stream { residual, normed, output, is_parallel } = stream;
        backend.rms_norm(residual, &self.pre_norm, normed);
        stopwatch.record(backend, "rms_norm");
        if self.is_plain && !*is_parallel {
            return body(backend, normed, (Write::Add, residual), stopwatch);
        }
        body(backend, normed, (Write::Replace, output), stopwatch);
        if self.is_plain {
            backend.add_parts(output, residual);
            return stopwatch.record(backend, "add_parts");
        }
        let mut spare = normed;
        let mut output = output;
        if *is_parallel {
            // The ranks' parts are summed by themselves first, from zero.
            backend.scale(output, 0.0, Write::Replace, spare);
            backend.add_parts(output, spare);
            std::mem::swap(&mut output, &mut spare);
        }
        if let Some(norm) = &self.post_norm {
            backend.rms_norm(output, norm, spare);
            output = spare;
        }
        backend.scale(output, self.scale, Write::Add, residual);
        stopwatch.record(backend, "add_residual");
    }
}

impl<B: Backend> Layer<B> {
    /// The layer after the last is the MTP head's.
    pub fn load(loader: &mut Loader<B>, index: usize) -> Result<Self, Error> {
        let spec::Layer { mixer, feed_forward } = loader.spec.layer(index);
        let scope = &loader.spec.layer_scope(index);
        // The MTP head has no row at position 0.
        let first_key = usize::from(index == loader.spec.layers.len());
        Ok(Self {
            mixer: Mixer::load(loader, scope, &mixer.body, first_key)?,
            residuals: [Residual::load(loader, scope, mixer)?, Residual::load(loader, scope, feed_forward)?],
            feed_forward: FeedForward::load(loader, scope, &feed_forward.body)?,
            kinds: loader.spec.kinds(index),
        })
    }

    /// Enters the rows into this layer's cache, for when nobody wants its output.
    pub fn fill_cache(&mut self, backend: &mut B, rows: &mut Workspace<B>) {
        let Workspace { stream, mixers, stopwatch, .. } = rows;
        backend.rms_norm(&stream.residual, &self.residuals[0].pre_norm, &mut stream.normed);
        self.mixer.mix(backend, &stream.normed, of_kind(mixers, self.kinds[0]), stopwatch);
    }

    /// Adds this layer's work to the residual stream.
    pub fn forward(&mut self, backend: &mut B, rows: &mut Workspace<B>) {
        let Workspace { stream, mixers, feed_forwards, stopwatch } = rows;
        self.residuals[0].add(backend, stream, stopwatch, |backend, normed, (write, out), stopwatch| {
            let mixed = self.mixer.mix(backend, normed, of_kind(mixers, self.kinds[0]), stopwatch);
            backend.project(mixed, &self.mixer.output, write, out);
            stopwatch.record(backend, "mixer_output");
        });
        self.residuals[1].add(backend, stream, stopwatch, |backend, normed, out, stopwatch| {
            self.feed_forward.forward(backend, normed, of_kind(feed_forwards, self.kinds[1]), out, stopwatch);
        });
    }
}

fn of_kind<T>(rows: &mut BTreeMap<usize, T>, kind: usize) -> &mut T {
    rows.get_mut(&kind).expect("a workspace has rows for each of its layers")
}
