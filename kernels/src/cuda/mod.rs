//! The CUDA back end. It queues operations, and launches them together when their results are asked for.
//!
//! The kernels are in `kernels/`. Matrix products take activations rounded to 16 bits; all else is as on the CPU.
#![expect(unsafe_code, reason = "calls to NVIDIA's libraries")]

mod activations;
mod arguments;
mod attention;
mod attention_plan;
mod baseline;
mod compile;
mod delta;
mod driver;
mod experts;
mod graphs;
mod group;
mod hyper_connections;
mod libraries;
mod low_rank;
mod matrix;
mod modules;
mod nccl;
mod norms;
mod packing;
mod paged;
mod queue;
mod reorder;
mod rows;
mod sample;
mod sparse;
mod staging;
mod step_tables;
mod sums;
mod tilings;
mod transfer;
mod upload;
mod variants;
mod workspace;

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use activations::ActivationKernels;
pub use baseline::cublas;
pub use compile::Compiled;
use driver::{Context, Kernel, Memory};
use hyper_connections::ConnectionKernels;
pub use libraries::{Card, Version, card, cards, check_compiler, driver, has_driver, nvrtc};
use modules::Modules;
use nccl::Collective;
pub use nccl::nccl;
use norms::NormKernels;
use queue::{Op, Queue};
use rows::{RowKernels, Rows};
use rustc_hash::FxHashMap;
use sample::Sampler;
use tilings::Tiling;
use transfer::Transfers;
use upload::UploadBuffers;
pub use variants::{Format, HeadForm, KernelModule, Weights};
use workspace::WorkspaceSizes;

use crate::{
    Activation, Attention, Backend, Compressor, DeltaShape, Entering, Error, GraphCounts, Heads, HyperConnection, Keys,
    Limits, LowRankSpec, MatrixSpec, Norm, Paged, Pick, PieceNorm, Recurrence, Rotation, Router, RowShape, Sample,
    SpanLayout, SparseAttention, Update, Write,
};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether runs of kernels that keep coming back become CUDA graphs.
    pub graphs: bool,
    /// How long a rank of a group waits for the others while they are linked.
    pub setup_timeout: Duration,
    /// How long it waits after that, which must allow for the steps that are queued.
    pub exchange_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { graphs: true, setup_timeout: Duration::from_secs(120), exchange_timeout: Duration::from_secs(300) }
    }
}

pub struct Cuda {
    /// First, so that it drops first.
    queue: Queue,
    modules: Modules,
    row_kernels: RowKernels,
    norm_kernels: NormKernels,
    activation_kernels: ActivationKernels,
    connection_kernels: ConnectionKernels,
    sparse_kernels: Option<sparse::SparseKernels>,
    /// These two are filled once all the tensors are known.
    products: FxHashMap<(Weights, Tiling), Kernel>,
    attentions: FxHashMap<attention_plan::Kind, attention::Kernels>,
    sizes: WorkspaceSizes,
    /// While loading.
    upload_buffers: Option<UploadBuffers>,
    /// By width. Their padding stays zero.
    operands: HashMap<usize, Memory<u16>>,
    /// Working space for one operation at a time.
    scratch: Memory<f32>,
    transfers: Transfers,
    copier: paged::Copier,
    sampler: Sampler,
    arrangements: u64,
    /// To be read through `step_tables()`, which empties them when they are stale.
    last_tables: step_tables::StepTables,
    /// Last, so that it outlasts the group.
    claim: Option<Arc<()>>,
}

pub struct Batch {
    frequencies: Memory<f32>,
    axes: Option<Memory<f32>>,
    spans: Vec<SpanLayout>,
    arrangement: u64,
}

impl Batch {
    fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.positions.len()).sum()
    }
}

impl Cuda {
    /// A back end for each card. Several form a group, and each must then be driven by a thread of its own.
    /// Compiled kernels are kept under `cache`.
    pub fn open(cards: &[Card], cache: &Path, options: Options) -> Result<Vec<Self>, Error> {
        check_compiler()?;
        let contexts = cards.iter().cloned().map(Context::new).collect::<Result<Vec<_>, _>>()?;
        let mut ranks = if cards.len() > 1 { group::form(&contexts, &options)? } else { Vec::new() }.into_iter();
        contexts.iter().map(|context| Self::new(Queue::new(context, ranks.next(), options.graphs)?, cache)).collect()
    }

    fn new(queue: Queue, cache: &Path) -> Result<Self, Error> {
        let mut modules = Modules::new(&queue.stream.context, cache);
        [KernelModule::Sample, KernelModule::Elementwise].into_iter().for_each(|module| modules.request(module));
        Ok(Self {
            row_kernels: RowKernels::new(modules.get(KernelModule::Rows)?)?,
            norm_kernels: NormKernels::new(modules.get(KernelModule::Elementwise)?)?,
            activation_kernels: ActivationKernels::new(modules.get(KernelModule::Elementwise)?)?,
            connection_kernels: ConnectionKernels::new(modules.get(KernelModule::Elementwise)?)?,
            sparse_kernels: None,
            sampler: Sampler::new(&queue, modules.get(KernelModule::Sample)?, 0)?,
            modules,
            products: FxHashMap::default(),
            attentions: FxHashMap::default(),
            sizes: WorkspaceSizes::default(),
            upload_buffers: None,
            operands: HashMap::new(),
            scratch: Memory::new(&queue.stream, 0)?,
            transfers: Transfers::new(&queue, 0)?,
            copier: paged::Copier::new(&queue)?,
            arrangements: 0,
            last_tables: Default::default(),
            claim: None,
            queue,
        })
    }

    /// Keeps `claim` until it is dropped, so that whoever opened it can tell whether its cards are still in use.
    pub fn hold(&mut self, claim: Arc<()>) {
        self.claim = Some(claim);
    }

    pub fn card(&self) -> &Card {
        &self.queue.stream.context.card
    }

    pub fn free_bytes(&self) -> Result<u64, Error> {
        self.queue.stream.context.free_bytes()
    }

    pub(crate) fn has_picks(&self) -> bool {
        self.sampler.has_picks()
    }

    fn shards(&self) -> usize {
        self.queue.rank.as_ref().map_or(1, |rank| rank.size)
    }

    /// Everything that makes a tensor which a kernel's arguments may point to goes through this. The tensor may get the
    /// address of one that was dropped, and the graphs that were captured for that one would then match its runs.
    fn allocating(&mut self) -> &mut Self {
        self.queue.forget_graphs();
        self
    }
}

impl Backend for Cuda {
    const QUEUES_WORK: bool = true;
    const LOGIT_ROWS: usize = 128;

    type Matrix = matrix::Matrix;
    type GroupedMatrix = experts::GroupedMatrix;
    type LowRank = low_rank::LowRank;
    type Routes = experts::Routes;
    type Vector = Memory<f32>;
    type Rows = Rows;
    type KvCache = attention::KvCache;
    type RowCache = sparse::RowCache;
    type States = delta::States;
    type Batch = Batch;

    fn matrix(&mut self, spec: MatrixSpec<'_>) -> Result<Self::Matrix, Error> {
        matrix::Matrix::load(self.allocating(), spec)
    }

    fn grouped_matrix(&mut self, members: usize, slots: usize) -> Self::GroupedMatrix {
        experts::GroupedMatrix::new(members, slots)
    }

    fn add_member(&mut self, grouped: &mut Self::GroupedMatrix, spec: MatrixSpec<'_>) -> Result<(), Error> {
        grouped.add(self.allocating(), spec)
    }

    fn low_rank(&mut self, spec: LowRankSpec<'_>) -> Result<Self::LowRank, Error> {
        low_rank::LowRank::new(self, spec)
    }

    fn routes(&mut self, capacity: usize, slots: usize) -> Result<Self::Routes, Error> {
        experts::Routes::new(self.allocating(), capacity, slots)
    }

    fn vector(&mut self, values: Vec<f32>) -> Result<Self::Vector, Error> {
        self.allocating().floats(&values)
    }

    fn rows(&mut self, capacity: usize, width: usize) -> Result<Rows, Error> {
        self.sizes.widest_rows = self.sizes.widest_rows.max(width);
        let memory = Memory::new(&self.allocating().queue.stream, capacity * width)?;
        Ok(Rows { memory, width, length: capacity, is_transient: false })
    }

    fn transient_rows(&mut self, capacity: usize, width: usize) -> Result<Rows, Error> {
        Ok(Rows { is_transient: true, ..self.rows(capacity, width)? })
    }

    fn kv_cache(&mut self, pages: usize, heads: Heads) -> Result<Self::KvCache, Error> {
        attention::KvCache::new(self.allocating(), pages, heads)
    }

    fn row_cache(&mut self, pages: usize, shape: RowShape) -> Result<Self::RowCache, Error> {
        sparse::RowCache::new(self.allocating(), pages, shape)
    }

    fn states(&mut self, slots: usize, shape: DeltaShape) -> Result<Self::States, Error> {
        delta::States::new(self.allocating(), slots, shape)
    }

    fn reuse(&mut self, cache: Paged<Self>) {
        match cache {
            Paged::Kv(cache) => cache.request(self),
            Paged::Sparse(cache) => cache.request(self),
            Paged::States(_) | Paged::Rows(_) => {}
        }
    }

    fn add_readers(&mut self, cache: &Self::KvCache, heads: usize) {
        cache.request_for(self, heads);
    }

    fn export(&mut self, cache: Paged<Self>, indices: &[u32], out: &mut [Vec<u8>]) -> Result<(), Error> {
        self.copier.export(&self.queue, cache, indices, out)
    }

    fn import(&mut self, cache: Paged<Self>, indices: &[u32], blocks: &mut [&[u8]]) -> Result<(), Error> {
        self.copier.import(&self.queue, cache, indices, blocks)
    }

    fn batch(&mut self, frequencies: Vec<f32>) -> Result<Batch, Error> {
        Ok(Batch {
            frequencies: self.allocating().floats(&frequencies)?,
            axes: None,
            spans: Vec::new(),
            arrangement: 0,
        })
    }

    fn set_axes(&mut self, batch: &mut Batch, axes: Vec<u8>) -> Result<(), Error> {
        assert_eq!(axes.len(), batch.frequencies.length);
        batch.axes = Some(self.allocating().floats(&Vec::from_iter(axes.into_iter().map(f32::from)))?);
        Ok(())
    }

    fn reserve(&mut self, limits: Limits) -> Result<(), Error> {
        workspace::reserve(self, limits)
    }

    fn arrange(&mut self, spans: &[SpanLayout], batch: &mut Batch) {
        self.arrangements += 1;
        batch.spans = spans.to_vec();
        batch.arrangement = self.arrangements;
    }

    fn upload(&mut self, values: &[f32], out: &mut Rows) {
        self.queue.submit();
        out.resize(values.len() / out.width);
        let outcome = self.transfers.upload(&self.queue, values, out);
        self.queue.note(outcome);
    }

    fn start_download(&mut self, rows: &Rows) {
        self.queue.submit();
        let outcome = self.transfers.start_download(&self.queue, rows);
        self.queue.note(outcome);
    }

    fn finish_download(&mut self) -> Result<Vec<f32>, Error> {
        self.transfers.finish_download(&self.queue)
    }

    fn download_is_done(&self) -> bool {
        self.queue.check().is_err() || self.transfers.download_is_done()
    }

    fn copy_rows(&mut self, from: &Rows, pairs: &[(usize, usize)], length: usize, out: &mut Rows) {
        rows::copy_rows(self, from, pairs, length, out);
    }

    fn concat(&mut self, left: &Rows, right: &Rows, out: &mut Rows) {
        rows::concat(self, left, right, out);
    }

    fn scatter(&mut self, from: &Rows, pieces: usize, first: usize, stride: usize, out: &mut Rows) {
        rows::scatter(self, from, pieces, first, stride, out);
    }

    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], out: &mut Rows) {
        matrix::embed(self, table, tokens, None, out);
    }

    fn embed_samples(&mut self, table: &Self::Matrix, samples: &[usize], out: &mut Rows) {
        let (results, indices) = self.sampler.tokens(samples);
        matrix::embed(self, table, &indices, Some(results), out);
    }

    fn rms_norm(&mut self, input: &Rows, norm: &Norm<Self>, out: &mut Rows) {
        norms::rms_norm(self, input, norm, out);
    }

    fn norm_pieces(&mut self, rows: &mut Rows, norm: &PieceNorm<Self>, mean_squares: Option<(&Rows, usize)>) {
        norms::norm_pieces(self, rows, norm, mean_squares);
    }

    fn mean_squares(&mut self, rows: &Rows, columns: [Range<usize>; 2], factor: f32, out: &mut Rows) {
        norms::mean_squares(self, rows, columns, factor, out);
    }

    fn merge_streams(&mut self, streams: &Rows, logits: &Rows, connection: &HyperConnection<Self>, out: &mut Rows) {
        hyper_connections::merge_streams(self, streams, logits, connection, out);
    }

    fn spread_streams(&mut self, output: &Rows, logits: &Rows, connection: &HyperConnection<Self>, streams: &mut Rows) {
        hyper_connections::spread_streams(self, output, logits, connection, streams);
    }

    fn soft_cap(&mut self, rows: &mut Rows, cap: f32) {
        activations::soft_cap(self, rows, cap);
    }

    fn scale(&mut self, input: &Rows, factor: f32, write: Write, out: &mut Rows) {
        rows::scale(self, input, factor, write, out);
    }

    fn project(&mut self, input: &Rows, weights: &Self::Matrix, write: Write, out: &mut Rows) {
        matrix::project(self, input, weights, write, out);
    }

    fn activate(&mut self, input: &Rows, activation: Activation, out: &mut Rows) {
        activations::activate(self, input, activation, out);
    }

    fn shrink(&mut self, input: &Rows, updates: &[Update<Self>], low: &mut Rows) {
        low_rank::shrink(self, input, updates, low);
    }

    fn expand(&mut self, low: &Rows, updates: &[Update<Self>], out: &mut Rows) {
        low_rank::expand(self, low, updates, out);
    }

    fn route(&mut self, logits: &Rows, given: Option<&Rows>, router: &Router<Self>, routes: &mut Self::Routes) {
        experts::route(self, logits, given, router, routes);
    }

    fn project_each(
        &mut self,
        input: &Rows,
        grouped: &Self::GroupedMatrix,
        routes: Option<&Self::Routes>,
        out: &mut Rows,
    ) {
        experts::project_each(self, input, grouped, routes, out);
    }

    fn mix_experts(
        &mut self,
        parts: &Rows,
        routes: &Self::Routes,
        shared: Option<&Rows>,
        write: Write,
        out: &mut Rows,
    ) {
        experts::mix(self, parts, routes, shared, write, out);
    }

    fn attend(&mut self, qkv: &mut Rows, layer: &mut Attention<Self>, batch: &Batch, out: &mut Rows) {
        attention::attend(self, qkv, Entering::All, layer, batch, Some(out));
    }

    fn store_keys(&mut self, kv: &mut Rows, layer: &mut Attention<Self>, batch: &Batch) {
        let entering = layer.cache.heads.stored_from(kv.width, layer.gated);
        attention::attend(self, kv, entering, layer, batch, None);
    }

    fn attend_stored(&mut self, queries: &mut Rows, layer: &mut Attention<Self>, batch: &Batch, out: &mut Rows) {
        attention::attend(self, queries, Entering::Queries, layer, batch, Some(out));
    }

    fn rotate(&mut self, rows: &mut Rows, rotation: Rotation, batch: &Batch) {
        sparse::rotate(self, rows, rotation, batch);
    }

    fn store(&mut self, rows: &Rows, cache: &mut Self::RowCache, batch: &Batch) {
        sparse::store(self, rows, cache, batch);
    }

    fn compress(&mut self, recent: &Self::RowCache, compressor: &Compressor<Self>, batch: &Batch, out: &mut Rows) {
        sparse::compress(self, recent, compressor, batch, out);
    }

    fn select(&mut self, queries: &Rows, weights: &Rows, keys: &Keys<Self>, out: &mut Rows) {
        sparse::select(self, queries, weights, keys, out);
    }

    fn attend_sparse(
        &mut self,
        queries: &mut Rows,
        layer: &SparseAttention<Self>,
        keys: &[Keys<Self>],
        out: &mut Rows,
    ) {
        sparse::attend(self, queries, layer, keys, out);
    }

    fn recur(&mut self, input: &Rows, layer: &mut Recurrence<Self>, batch: &Batch, out: &mut Rows) {
        delta::recur(self, input, layer, batch, out);
    }

    fn sample(&mut self, logits: &Rows, tokens: Option<&[u32]>, picks: &[Pick]) {
        self.sampler.sample(&mut self.queue, logits, tokens, picks);
    }

    fn start_samples(&mut self) {
        self.queue.submit();
        let outcome = self.queue.check().and_then(|()| self.sampler.start_collecting(&self.queue));
        self.queue.note(outcome);
    }

    fn finish_samples(&mut self) -> Result<Vec<Option<Sample>>, Error> {
        self.sampler.collect(&self.queue)
    }

    fn samples_are_done(&self) -> bool {
        self.queue.check().is_err() || self.sampler.is_done()
    }

    fn broadcast(&mut self, rows: &mut Rows, length: usize) {
        let values = rows.resize(length).0;
        if length > 0 {
            self.queue.push(Op::Collective(Collective::Broadcast { values, count: rows.values() }));
        }
    }

    fn add_parts(&mut self, part: &Rows, out: &mut Rows) {
        sums::add_parts(self, part, out);
    }

    fn submit(&mut self) -> Result<(), Error> {
        self.queue.submit();
        self.queue.check()
    }

    fn graph_counts(&self) -> GraphCounts {
        self.queue.counts
    }
}
