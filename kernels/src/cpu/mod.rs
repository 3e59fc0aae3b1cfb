//! The CPU back end. It runs each operation at once, on a pool of threads.
#![expect(unsafe_code, reason = "vector instructions, huge pages and the thread pool")]

mod activation;
mod attention;
mod coded;
mod delta;
mod experts;
mod format;
mod group;
mod indexed;
mod isa;
mod k_quant;
mod kv;
mod layout;
mod low_rank;
mod math;
mod matrix;
mod memory;
mod narrow;
#[cfg(target_arch = "aarch64")]
mod neon;
mod paged;
mod panel;
mod pieces;
mod pool;
mod portable;
mod project;
mod row_cache;
mod sample;
mod segment;
mod simd;
mod sparse;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::collections::VecDeque;
use std::ops::Range;

use bytemuck::Pod;
pub use delta::States;
pub use experts::Routes;
use group::Group;
pub use isa::Isa;
use isa::dispatch;
pub use kv::{Batch, KvCache};
pub use low_rank::LowRank;
pub use matrix::Matrix;
use memory::{Arena, Buffer};
pub use panel::Layout;
use pool::Pool;
pub use row_cache::RowCache;

use crate::{
    Activation, Attention, Backend, Compressor, DeltaShape, Entering, Error, Heads, HyperConnection, Keys, LowRankSpec,
    MatrixSpec, Norm, Paged, Pick, PieceNorm, Recurrence, Rotation, Router, RowShape, Sample, SpanLayout,
    SparseAttention, Update, Write,
};

/// Row-wise work is too light to share out in smaller pieces.
const ROWS_PER_TASK: usize = 8;

pub struct Cpu {
    isa: Isa,
    /// Without one, the fastest.
    layout: Option<Layout>,
    widens_k_quants: bool,
    pool: Pool,
    arena: Arena,
    scratch: Vec<u32>,
    downloads: VecDeque<Vec<f32>>,
    samples: Vec<Option<Sample>>,
    group: Group,
}

impl Cpu {
    pub fn new(threads: usize, isa: Isa) -> Self {
        let pool = Pool::new(threads);
        let arena = Arena::default();
        let group = Group::default();
        Self {
            isa,
            layout: None,
            widens_k_quants: false,
            pool,
            arena,
            scratch: Vec::new(),
            downloads: VecDeque::new(),
            samples: Vec::new(),
            group,
        }
    }

    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..self }
    }

    /// To check another back end against. It holds K-quants in F32, so that it need not round their inputs to 8 bits.
    pub fn into_reference(self) -> Self {
        Self { widens_k_quants: true, ..self }
    }

    /// Back ends that share a stage's work as several GPUs would, each to be driven by a thread of its own.
    pub fn group(shards: usize, threads: usize, isa: Isa) -> Vec<Self> {
        Group::of(shards).into_iter().map(|group| Self { group, ..Self::new(threads, isa) }).collect()
    }

    /// Calls `work` with the number and the values of each row.
    fn for_rows(&mut self, rows: &mut Rows, work: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let width = rows.width;
        self.pool.for_chunks(rows.values_mut(), ROWS_PER_TASK * width, |task, rows| {
            (task * ROWS_PER_TASK..).zip(rows.chunks_mut(width)).for_each(|(index, row)| work(index, row));
        });
    }
}

/// `length` values of working space, with whatever the last operation left there.
fn scratch<T: Pod>(words: &mut Vec<u32>, length: usize) -> &mut [T] {
    let needed = length * size_of::<T>() / size_of::<u32>();
    words.resize(words.len().max(needed), 0);
    bytemuck::cast_slice_mut(&mut words[..needed])
}

pub struct Rows {
    buffer: Buffer<f32>,
    width: usize,
    length: usize,
}

impl Rows {
    #[inline(always)]
    fn values(&self) -> &[f32] {
        &self.buffer[..self.length * self.width]
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &[f32] {
        &self.values()[index * self.width..][..self.width]
    }

    fn values_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[..self.length * self.width]
    }

    fn resize(&mut self, length: usize) -> &mut [f32] {
        self.length = length;
        self.values_mut()
    }
}

impl Backend for Cpu {
    const QUEUES_WORK: bool = false;
    const LOGIT_ROWS: usize = 32;

    type Matrix = Matrix;
    type GroupedMatrix = Vec<Matrix>;
    type LowRank = LowRank;
    type Routes = Routes;
    type Vector = Vec<f32>;
    type Rows = Rows;
    type KvCache = KvCache;
    type RowCache = RowCache;
    type States = States;
    type Batch = Batch;

    fn matrix(&mut self, spec: MatrixSpec<'_>) -> Result<Matrix, Error> {
        let layout = layout::suiting(self, &spec)?;
        Matrix::load(self, spec, layout)
    }

    fn grouped_matrix(&mut self, members: usize, _slots: usize) -> Vec<Matrix> {
        Vec::with_capacity(members)
    }

    fn add_member(&mut self, grouped: &mut Vec<Matrix>, spec: MatrixSpec<'_>) -> Result<(), Error> {
        self.matrix(spec).map(|member| grouped.push(member))
    }

    fn low_rank(&mut self, spec: LowRankSpec<'_>) -> Result<LowRank, Error> {
        Ok(LowRank::new(spec))
    }

    fn routes(&mut self, _capacity: usize, _slots: usize) -> Result<Routes, Error> {
        Ok(Routes::default())
    }

    fn vector(&mut self, values: Vec<f32>) -> Result<Vec<f32>, Error> {
        Ok(values)
    }

    fn rows(&mut self, capacity: usize, width: usize) -> Result<Rows, Error> {
        Ok(Rows { buffer: self.arena.allocate(capacity * width)?, width, length: capacity })
    }

    fn kv_cache(&mut self, pages: usize, heads: Heads) -> Result<KvCache, Error> {
        KvCache::new(self, pages, heads)
    }

    fn row_cache(&mut self, pages: usize, shape: RowShape) -> Result<RowCache, Error> {
        RowCache::new(self, pages, shape)
    }

    fn export(&mut self, cache: Paged<Self>, indices: &[u32], out: &mut [Vec<u8>]) -> Result<(), Error> {
        paged::export(cache, indices, out)
    }

    fn import(&mut self, cache: Paged<Self>, indices: &[u32], blocks: &mut [&[u8]]) -> Result<(), Error> {
        paged::import(cache, indices, blocks)
    }

    fn states(&mut self, slots: usize, shape: DeltaShape) -> Result<States, Error> {
        States::new(self, slots, shape)
    }

    fn batch(&mut self, frequencies: Vec<f32>) -> Result<Batch, Error> {
        Ok(Batch::new(frequencies))
    }

    fn set_axes(&mut self, batch: &mut Batch, axes: Vec<u8>) -> Result<(), Error> {
        batch.axes = axes;
        Ok(())
    }

    fn arrange(&mut self, spans: &[SpanLayout], batch: &mut Batch) {
        batch.arrange(spans);
    }

    fn upload(&mut self, values: &[f32], out: &mut Rows) {
        out.resize(values.len() / out.width).copy_from_slice(values);
    }

    fn start_download(&mut self, rows: &Rows) {
        self.downloads.push_back(rows.values().to_vec());
    }

    fn finish_download(&mut self) -> Result<Vec<f32>, Error> {
        self.submit()?;
        Ok(self.downloads.pop_front().expect("no download was started"))
    }

    fn copy_rows(&mut self, from: &Rows, pairs: &[(usize, usize)], length: usize, out: &mut Rows) {
        let width = out.width;
        let out = out.resize(length);
        for &(source, target) in pairs {
            out[target * width..][..width].copy_from_slice(from.row(source));
        }
    }

    fn concat(&mut self, left: &Rows, right: &Rows, out: &mut Rows) {
        let width = out.width;
        for (index, row) in out.resize(left.length).chunks_mut(width).enumerate() {
            row[..left.width].copy_from_slice(left.row(index));
            row[left.width..].copy_from_slice(right.row(index));
        }
    }

    fn scatter(&mut self, from: &Rows, pieces: usize, first: usize, stride: usize, out: &mut Rows) {
        let width = out.width;
        for (index, row) in out.resize(from.length).chunks_mut(width).enumerate() {
            for (piece, values) in from.row(index).chunks(from.width / pieces).enumerate() {
                row[first + piece * stride..][..values.len()].copy_from_slice(values);
            }
        }
    }

    fn embed(&mut self, table: &Matrix, tokens: &[u32], out: &mut Rows) {
        let width = out.width;
        self.pool.for_chunks(out.resize(tokens.len()), width, |index, row| table.unpack(tokens[index] as usize, row));
    }

    fn embed_samples(&mut self, table: &Matrix, samples: &[usize], out: &mut Rows) {
        let token = |&index: &usize| self.samples[index].as_ref().map_or(0, |sample| sample.token);
        self.embed(table, &samples.iter().map(token).collect::<Vec<_>>(), out);
    }

    fn rms_norm(&mut self, input: &Rows, norm: &Norm<Self>, out: &mut Rows) {
        let width = out.width;
        let isa = self.isa;
        self.pool.for_chunks(out.resize(input.length), ROWS_PER_TASK * width, |task, rows| {
            dispatch!(isa, _simd => for (index, row) in (task * ROWS_PER_TASK..).zip(rows.chunks_mut(width)) {
                row.copy_from_slice(input.row(index));
                math::rms_norm(row, &norm.weight, norm.epsilon);
            });
        });
    }

    fn norm_pieces(&mut self, rows: &mut Rows, norm: &PieceNorm<Self>, mean_squares: Option<(&Rows, usize)>) {
        pieces::norm(self, rows, norm, mean_squares);
    }

    fn mean_squares(&mut self, rows: &Rows, columns: [Range<usize>; 2], factor: f32, out: &mut Rows) {
        pieces::mean_squares(self, rows, columns, factor, out);
    }

    fn merge_streams(&mut self, streams: &Rows, logits: &Rows, connection: &HyperConnection<Self>, out: &mut Rows) {
        pieces::merge_streams(self, streams, logits, connection, out);
    }

    fn spread_streams(&mut self, output: &Rows, logits: &Rows, connection: &HyperConnection<Self>, streams: &mut Rows) {
        pieces::spread_streams(self, output, logits, connection, streams);
    }

    fn soft_cap(&mut self, rows: &mut Rows, cap: f32) {
        const TASK_VALUES: usize = 1 << 14;
        let isa = self.isa;
        self.pool.for_chunks(rows.values_mut(), TASK_VALUES, |_, values| {
            dispatch!(isa, _simd => for value in values {
                *value = cap * (2.0 * math::sigmoid(*value * (2.0 / cap)) - 1.0);
            });
        });
    }

    fn scale(&mut self, input: &Rows, factor: f32, write: Write, out: &mut Rows) {
        assert!(input.width == out.width && (write == Write::Replace || input.length == out.length));
        for (out, value) in out.resize(input.length).iter_mut().zip(input.values()) {
            *out = if write == Write::Add { *out + factor * value } else { factor * value };
        }
    }

    fn project(&mut self, input: &Rows, weights: &Matrix, write: Write, out: &mut Rows) {
        project::project(self, input, weights, write, out);
    }

    fn activate(&mut self, input: &Rows, activation: Activation, out: &mut Rows) {
        activation::activate(self, input, activation, out);
    }

    fn shrink(&mut self, input: &Rows, updates: &[Update<Self>], low: &mut Rows) {
        low_rank::shrink(self, input, updates, low);
    }

    fn expand(&mut self, low: &Rows, updates: &[Update<Self>], out: &mut Rows) {
        low_rank::expand(self, low, updates, out);
    }

    fn route(&mut self, logits: &Rows, given: Option<&Rows>, router: &Router<Self>, routes: &mut Routes) {
        experts::route(self, logits, given, router, routes);
    }

    fn project_each(&mut self, input: &Rows, grouped: &Vec<Matrix>, routes: Option<&Routes>, out: &mut Rows) {
        experts::project_each(self, input, grouped, routes, out);
    }

    fn mix_experts(&mut self, parts: &Rows, routes: &Routes, shared: Option<&Rows>, write: Write, out: &mut Rows) {
        experts::mix(self, parts, routes, shared, write, out);
    }

    fn attend(&mut self, qkv: &mut Rows, layer: &mut Attention<Self>, batch: &Batch, out: &mut Rows) {
        kv::enter(self, qkv, Entering::All, layer, batch);
        attention::attend(self, qkv, Entering::All, layer, batch, out);
    }

    fn store_keys(&mut self, kv: &mut Rows, layer: &mut Attention<Self>, batch: &Batch) {
        let entering = layer.cache.heads.stored_from(kv.width, layer.gated);
        kv::enter(self, kv, entering, layer, batch);
    }

    fn attend_stored(&mut self, queries: &mut Rows, layer: &mut Attention<Self>, batch: &Batch, out: &mut Rows) {
        kv::enter(self, queries, Entering::Queries, layer, batch);
        attention::attend(self, queries, Entering::Queries, layer, batch, out);
    }

    fn rotate(&mut self, rows: &mut Rows, rotation: Rotation, batch: &Batch) {
        row_cache::rotate(self, rows, rotation, batch);
    }

    fn store(&mut self, rows: &Rows, cache: &mut RowCache, batch: &Batch) {
        cache.store(rows, batch);
    }

    fn compress(&mut self, recent: &RowCache, compressor: &Compressor<Self>, batch: &Batch, out: &mut Rows) {
        row_cache::compress(self, recent, compressor, batch, out);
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
        let first = self.samples.len();
        let isa = self.isa;
        self.samples.resize(first + picks.len(), None);
        self.pool.for_chunks(&mut self.samples[first..], 1, |row, out| {
            out[0] = dispatch!(isa, _simd => sample::sample(logits.row(row), tokens, &picks[row]));
        });
    }

    fn finish_samples(&mut self) -> Result<Vec<Option<Sample>>, Error> {
        self.submit()?;
        Ok(std::mem::take(&mut self.samples))
    }

    fn broadcast(&mut self, rows: &mut Rows, length: usize) {
        let values = rows.resize(length);
        if let Some(first) = self.group.gather(values).first() {
            values.copy_from_slice(first);
        }
    }

    fn add_parts(&mut self, part: &Rows, out: &mut Rows) {
        for part in self.group.gather(part.values()) {
            out.values_mut().iter_mut().zip(&*part).for_each(|(sum, value)| *sum += value);
        }
    }

    fn submit(&mut self) -> Result<(), Error> {
        self.group.check()
    }
}
