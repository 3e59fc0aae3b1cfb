//! Attention over the paged cache: how it is shared out among threads.
//!
//! Keys are taken in segments fixed by absolute position. Each gives a query a partial result, and those are folded in
//! order. One task may do all of a query's segments or several tasks one each; the arithmetic is the same.

use std::ops::Range;

use super::isa::dispatch;
use super::math::sigmoid;
use super::pool::Disjoint;
use super::segment::{Bias, Partial, Query, SEGMENT_KEYS};
use super::{Batch, Cpu, Rows};
use crate::{Attention, Entering, PAGE_TOKENS, RelativeBias, SpanLayout};

/// The queries of a task share each segment while it is in cache.
const TASK_QUERIES: usize = 24;
/// More, since they also share the work of transposing it.
pub const LATENT_TASK_QUERIES: usize = 132;

/// Some of the queries that read one KV head in one span. They are numbered by row, then by query head.
struct Task<'a> {
    span: &'a SpanLayout,
    first_row: usize,
    head: usize,
    queries: Range<usize>,
}

pub fn attend(cpu: &mut Cpu, qkv: &Rows, entering: Entering, layer: &Attention<Cpu>, batch: &Batch, out: &mut Rows) {
    let heads = layer.cache.heads.reading(entering, qkv.width);
    let bias = layer.bias.as_ref().filter(|_| entering == Entering::All);
    let isa = cpu.isa;
    let group = heads.query / heads.kv;
    let task_queries = if heads.latent == 0 { TASK_QUERIES } else { LATENT_TASK_QUERIES };
    assert!(out.width == heads.outputs() && (bias.is_none() || layer.scale == 1.0));
    let out = Disjoint::new(out.resize(qkv.length));

    let mut tasks = Vec::new();
    let mut first_row = 0;
    for span in &batch.spans {
        let count = span.positions.len() * group;
        for head in 0..heads.kv {
            let chunks = (0..count).step_by(task_queries).map(|first| first..count.min(first + task_queries));
            tasks.extend(chunks.map(|queries| Task { span, first_row, head, queries }));
        }
        first_row += span.positions.len();
    }

    let place = |task: &Task, query: usize| (task.first_row + query / group, task.head * group + query % group);
    let keys = |task: &Task, query: usize| {
        let end = task.span.keys.unwrap_or(task.span.positions.start + query / group + 1);
        layer.first_key.max(end.saturating_sub(layer.window.unwrap_or(end)))..end
    };
    let segments = |task: usize| {
        let task = &tasks[task];
        keys(task, task.queries.start).start / SEGMENT_KEYS..keys(task, task.queries.end - 1).end.div_ceil(SEGMENT_KEYS)
    };
    let compute = |task: usize, segment: usize, partials: &mut [f32]| {
        let task = &tasks[task];
        let query = |query| {
            let (row, head) = place(task, query);
            let bias = bias.map(|RelativeBias { table, reach }| Bias {
                by_distance: &table[head * (2 * reach + 1)..][..2 * reach + 1],
                position: task.span.positions.start + query / group,
            });
            Query { values: &qkv.row(row)[head * heads.dim..][..heads.dim], keys: keys(task, query), bias }
        };
        let queries: Vec<_> = task.queries.clone().map(query).collect();
        let pages = &task.span.pages[..keys(task, task.queries.end - 1).end.div_ceil(PAGE_TOKENS)];
        layer.cache.attend(isa, pages, task.head, segment, &queries, partials);
    };
    let finish = |task: usize, query: usize, total: &[f32]| {
        let (row, head) = place(&tasks[task], tasks[task].queries.start + query);
        let start = (row * heads.query + head) * heads.value_dim();
        // SAFETY: each query belongs to one task, which finishes it once.
        let out = unsafe { out.slice(start..start + heads.value_dim()) };
        Partial::finish(total, layer.sinks.as_ref().map(|sinks| sinks[head]), heads.dim - heads.value_dim(), out);
        if layer.gated {
            let gates = &qkv.row(row)[(heads.query + 2 * heads.kv + head) * heads.dim..];
            dispatch!(isa, _simd => for (out, gate) in out.iter_mut().zip(gates) {
                *out *= sigmoid(*gate);
            });
        }
    };
    let queries = &|task: usize| tasks[task].queries.len();
    Sharing { tasks: tasks.len(), dim: heads.dim, queries, segments: &segments, compute: &compute, finish: &finish }
        .run(cpu);
}

/// Tasks of attention. Each function takes a task's number first.
pub struct Sharing<'a> {
    pub tasks: usize,
    pub dim: usize,
    pub queries: &'a (dyn Fn(usize) -> usize + Sync),
    pub segments: &'a (dyn Fn(usize) -> Range<usize> + Sync),
    /// Writes each query's [`Partial`] for one segment.
    pub compute: &'a (dyn Fn(usize, usize, &mut [f32]) + Sync),
    /// Takes one query's for all segments.
    pub finish: &'a (dyn Fn(usize, usize, &[f32]) + Sync),
}

impl Sharing<'_> {
    pub fn run(self, cpu: &mut Cpu) {
        let Self { tasks, dim, queries, segments, compute, finish } = self;
        let isa = cpu.isa;
        let size = Partial::size(dim);
        let fold = |totals: &mut [f32], partials: &[f32]| {
            dispatch!(isa, _simd => for (total, partial) in totals.chunks_mut(size).zip(partials.chunks(size)) {
                Partial::fold(total, partial);
            });
        };
        let finish = |task: usize, totals: &[f32]| {
            totals.chunks(size).enumerate().for_each(|(query, total)| finish(task, query, total));
        };
        let threads = cpu.pool.threads();
        if threads == 1 || tasks >= 4 * threads {
            return cpu.pool.run(tasks, |task| {
                let mut totals = vec![0.0; 2 * queries(task) * size];
                let (totals, partials) = totals.split_at_mut(queries(task) * size);
                for segment in segments(task) {
                    compute(task, segment, partials);
                    fold(totals, partials);
                }
                finish(task, totals);
            });
        }

        // Too few tasks to keep the threads level, as when one sequence decodes: share out single segments.
        let pieces: Vec<_> = (0..tasks).flat_map(|task| segments(task).map(move |segment| (task, segment))).collect();
        let stride = size * (0..tasks).map(queries).max().unwrap_or(1);
        let partials = super::scratch::<f32>(&mut cpu.scratch, pieces.len() * stride);
        cpu.pool.for_chunks(partials, stride, |index, partials| compute(pieces[index].0, pieces[index].1, partials));
        let mut partials = partials.chunks(stride);
        for task in 0..tasks {
            let mut totals = vec![0.0; queries(task) * size];
            partials.by_ref().take(segments(task).len()).for_each(|partials| fold(&mut totals, partials));
            finish(task, &totals);
        }
    }
}
