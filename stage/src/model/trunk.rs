//! Running a stage's layers, on one device or divided among several.
//!
//! Every shard holds the whole residual stream and its share of each layer. The first also does all that lies outside
//! the layers; the others are its [followers](super::followers).

use std::ops::Range;

use baton_kernels::Backend;
use baton_model::{ModelSpec, Rank};
use baton_topology::MtpHead;
use baton_wire::{Assignment, Picture};

use crate::Error;
use crate::model::assistant::AssistantLayers;
use crate::model::layouts::{Layouts, StepLayouts};
use crate::model::loader::Loader;
use crate::model::mixer::CacheSizes;
use crate::model::shards::Shard;
use crate::model::tower::TowerRows;
use crate::model::workspace::{Share, Workspace};

/// A shard, with what it needs for one plan.
pub struct Trunk<B: Backend> {
    pub shard: Shard<B>,
    /// Those of the decoder, which most models consist of.
    pub rows: Workspace<B>,
    pub encoder: Option<EncoderRows<B>>,
    tower: Option<TowerRows<B>>,
    pub assistant: Option<AssistantLayers<B>>,
    /// Its layers of the encoder, and of the decoder.
    halves: [Range<usize>; 2],
    pub is_sharded: bool,
}

pub struct EncoderRows<B: Backend> {
    /// After the encoder's last layer, its residual stream is what the decoder's layers store.
    pub rows: Workspace<B>,
    /// Those rows and then the decoder's, for the next stage.
    outgoing: B::Rows,
}

impl<B: Backend> Trunk<B> {
    /// Of the `head`, it takes only the layers of an assistant.
    pub fn new(
        mut shard: Shard<B>,
        spec: &ModelSpec,
        rank: Rank,
        assignment: &Assignment,
        head: Option<&MtpHead>,
    ) -> Result<Self, Error> {
        shard.retain_adapters(|_| false);
        let sizes = CacheSizes::assigned(assignment);
        shard.layers.values_mut().try_for_each(|layer| layer.mixer.resize(&mut shard.backend, sizes))?;
        let caches = shard.layers.values_mut().flat_map(|layer| layer.mixer.caches());
        caches.for_each(|(_, cache)| shard.backend.reuse(cache));
        let backend = &mut shard.backend;
        let halves = spec.halves(&(assignment.layers.start as usize..assignment.layers.end as usize));
        let capacity = assignment.max_step_tokens as usize;
        let share = |half: usize| Share { spec, assignment, layers: halves[half].clone(), rank, host: shard.host };
        let encoder = spec.encoder.as_ref().map(|_| {
            let outgoing = backend.rows(capacity, spec.hidden)?;
            Workspace::new(backend, share(0), capacity).map(|rows| EncoderRows { rows, outgoing })
        });
        let vision = spec.vision.as_ref().filter(|_| shard.tower.is_some());
        let tower = vision.map(|vision| TowerRows::new(backend, vision, assignment, spec.hidden));
        let rows = Workspace::new(backend, share(1), capacity)?;
        let assistant = spec.mtp.assistant.as_ref().zip(head).map(|(assistant, head)| {
            let lookup = &mut |name: &str| Ok(head.tensors.find(name)?);
            let loader = &mut Loader { backend, spec: &assistant.model, assignment, rank, lookup };
            AssistantLayers::load(loader, &mut shard.layers)
        });
        Ok(Self {
            assistant: assistant.transpose()?,
            shard,
            rows,
            encoder: encoder.transpose()?,
            tower: tower.transpose()?,
            halves,
            is_sharded: rank.count > 1,
        })
    }

    /// Gives up all but the weights and the caches.
    pub fn into_shard(self) -> Result<Shard<B>, Error> {
        let mut shard = self.shard;
        shard.backend.submit()?;
        Ok(shard)
    }

    /// How many of the encoder's rows and the decoder's come from the stage before.
    pub fn received_rows(&self, spec: &ModelSpec, [encoder, decoder]: [usize; 2]) -> [usize; 2] {
        let first = self.halves[0].start;
        [if first > 0 { encoder } else { 0 }, if first > spec.encoder_layers() { decoder } else { 0 }]
    }

    /// Starts the first shard's residual streams, from the stage before or from the tokens.
    pub fn enter(&mut self, spec: &ModelSpec, table: &str, layouts: &StepLayouts, activations: &[f32]) {
        let Shard { backend, tables, layers, .. } = &mut self.shard;
        let first = self.halves[0].start;
        let (encoded, decoded) = activations.split_at(activations.len().min(layouts.encoder.rows() * spec.hidden));
        let mut enter = |rows: &mut Workspace<B>, layouts: &Layouts, start: usize, activations: &[f32]| {
            if first > start {
                rows.receive(backend, activations);
            } else if let Some(layer) = layers.get(&start) {
                rows.stream.embed(backend, &tables[table], &layouts.tokens, spec.embedding_scale);
                layer.embedding.iter().for_each(|embedding| embedding.apply(backend, layouts, &mut rows.stream));
            }
        };
        self.encoder.iter_mut().for_each(|encoder| enter(&mut encoder.rows, &layouts.encoder, 0, encoded));
        enter(&mut self.rows, &layouts.decoder, spec.encoder_layers(), decoded);
        self.rows.stopwatch.record(backend, if first == 0 { "embed" } else { "upload" });
    }

    /// Puts the embeddings of some of a picture's tokens in the residual stream: each pair is a token and its row, of `rows`.
    pub fn insert(&mut self, picture: &Picture, pairs: &[(usize, usize)], rows: usize, tick: impl Fn()) {
        let backend = &mut self.shard.backend;
        if let Some((tower, tower_rows)) = self.shard.tower.as_mut().zip(self.tower.as_mut()) {
            tower.encode(backend, picture, tower_rows, tick);
            backend.copy_rows(&tower_rows.embeddings, pairs, rows, &mut self.rows.stream.residual);
            self.rows.stopwatch.record(backend, "vision_tower");
        }
    }

    /// Takes the first shard's residual streams through the layers, and calls `tick` after each.
    pub fn forward(&mut self, layouts: &StepLayouts, tick: impl Fn()) -> Result<(), Error> {
        let Shard { backend, layers, .. } = &mut self.shard;
        let mut encoder = self.encoder.as_mut().map(|it| &mut it.rows).filter(|_| layouts.encoder.rows() > 0);
        if self.is_sharded {
            backend.submit()?;
            encoder.iter_mut().for_each(|rows| rows.broadcast(backend, layouts.encoder.rows()));
            self.rows.broadcast(backend, layouts.decoder.rows());
        }
        if let Some(rows) = &mut encoder {
            std::mem::swap(&mut rows.stopwatch, &mut self.rows.stopwatch);
            rows.arrange(backend, &layouts.encoder);
            for (&index, layer) in layers.range_mut(self.halves[0].clone()) {
                rows.stopwatch.layer = Some(index as u32);
                layer.forward(backend, rows, None);
                tick();
            }
            std::mem::swap(&mut rows.stopwatch, &mut self.rows.stopwatch);
        }
        self.rows.arrange(backend, &layouts.decoder);
        for index in self.halves[1].clone() {
            let first = layers[&index].mixer.holder().map_or(index, |(holder, _)| holder);
            let mut ends = layers.range_mut(first..=index).map(|(_, layer)| layer);
            let layer = ends.next_back().expect("a stage has its layers");
            self.rows.stopwatch.layer = Some(index as u32);
            self.rows.tap(backend, index);
            encoder.iter().for_each(|encoded| layer.store_sources(backend, &encoded.stream.residual, &mut self.rows));
            layer.forward(backend, &mut self.rows, ends.next().map(|holder| holder.mixer.attention()));
            tick();
        }
        self.rows.tap(backend, self.halves[1].end);
        self.rows.stopwatch.layer = None;
        if self.is_sharded {
            backend.submit()?;
        }
        Ok(())
    }

    /// Takes the first shard's rows of the assistant through that one's layers.
    pub fn assist(&mut self, layouts: &Layouts) -> Result<(), Error> {
        let Shard { backend, layers, .. } = &mut self.shard;
        let Some(assistant) = &mut self.assistant else { return Ok(()) };
        if self.is_sharded {
            backend.submit()?;
            assistant.rows.broadcast(backend, layouts.rows());
        }
        assistant.forward(backend, layers, layouts);
        if self.is_sharded {
            backend.submit()?;
        }
        Ok(())
    }

    /// Starts the download of what the next stage receives.
    pub fn send(&mut self, layouts: &StepLayouts) {
        let backend = &mut self.shard.backend;
        let Some(EncoderRows { rows, outgoing }) = &mut self.encoder else { return self.rows.send(backend) };
        let encoded = layouts.encoder.rows();
        let decoded = if self.halves[1].is_empty() { 0 } else { layouts.decoder.rows() };
        for (rows, first, count) in [(&*rows, 0, encoded), (&self.rows, encoded, decoded)] {
            let pairs: Vec<_> = (0..count).zip(first..).collect();
            backend.copy_rows(&rows.stream.residual, &pairs, encoded + decoded, outgoing);
        }
        backend.start_download(outgoing);
    }
}
