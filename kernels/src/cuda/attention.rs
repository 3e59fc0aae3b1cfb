//! The paged F16 cache, and how a batch's attention is shared out among blocks.

use super::arguments::{
    ATTEND_THREADS, Attend, Operand, Ptr, RowPlace, SEGMENT_KEYS, Task, Vector, WIDEST_QUERY_IN_REGISTERS, int,
};
use super::compile::Unit;
use super::driver::{Kernel, Memory};
use super::{Batch, Cuda, Rows};
use crate::{Attention, Error, Heads, PAGE_TOKENS};

const WARPS: usize = ATTEND_THREADS / 32;

/// Spans of up to the first size share out their segments. So do those up to the second, if they would leave the card idle.
const SPLIT_ROWS: [usize; 2] = [32, 128];
/// The same for every card, since the shards of a stage must all launch alike.
const BUSY_BLOCKS: usize = 256;
const MOST_SPLITS: usize = 64;
/// Spans are split while their partial results fit: those of this many rows over a full cache, within these bytes.
const ROWS_OVER_CACHE: usize = 16;
const MOST_SPLIT_BYTES: usize = 512 << 20;
const LEAST_SPLIT_SLOTS: usize = 1024;

pub struct KvCache {
    vectors: Memory<Vector>,
    pages: usize,
    heads: Heads,
    /// `enter`, `attend` and `merge`.
    kernels: [Kernel; 3],
}

fn padded(heads: Heads) -> usize {
    heads.dim.next_multiple_of(if heads.latent == 0 { 16 } else { 32 })
}

fn task_queries(heads: Heads) -> usize {
    WARPS * if heads.latent == 0 { 16 } else { 8 }
}

/// The values of one row's partial results.
fn slot_length(heads: Heads) -> usize {
    heads.query * (padded(heads) + 2)
}

/// Beyond the one that every row has.
fn split_slots(heads: Heads, pages: usize) -> usize {
    let wanted = ROWS_OVER_CACHE * pages * PAGE_TOKENS / SEGMENT_KEYS;
    wanted.max(LEAST_SPLIT_SLOTS).min(MOST_SPLIT_BYTES / 4 / slot_length(heads))
}

pub fn scratch_length(heads: Heads, pages: usize, rows: usize) -> usize {
    (rows + split_slots(heads, pages)) * slot_length(heads)
}

pub fn table_bytes(heads: Heads, rows: usize, pages: usize) -> usize {
    let tasks = (rows * (heads.query / heads.kv).div_ceil(task_queries(heads))).next_power_of_two();
    rows * size_of::<RowPlace>() + tasks * size_of::<Task>() + 4 * page_room(pages)
}

/// The list of pages grows in rare leaps, so that the tables after it seldom move and a graph lasts.
fn page_room(pages: usize) -> usize {
    pages.next_power_of_two().max(256)
}

impl KvCache {
    pub(super) fn new(gpu: &mut Cuda, pages: usize, heads: Heads) -> Result<Self, Error> {
        heads.check();
        let (dim, latent) = (padded(heads), heads.latent > 0);
        // Buffers of F16 keys and values, and for wide heads the queries too.
        let page_bytes = PAGE_TOKENS * dim * if latent { 2 } else { 4 };
        let queries = if dim <= WIDEST_QUERY_IN_REGISTERS { 0 } else { task_queries(heads) * dim * 2 };
        let shared = queries + page_bytes * if latent { 3 } else { 2 * (2 + usize::from(queries == 0)) };
        let module = gpu.module(if latent { Unit::Latent(dim) } else { Unit::Attention(dim) })?;
        let kernel = |name, shared| module.kernel(name, ATTEND_THREADS, shared);
        let kernels = [kernel("enter", 0)?, kernel("attend", shared)?, kernel("merge", 0)?];
        gpu.needs.heads.insert(heads, pages);
        // Zeroed, since values are multiplied even where their weight is zero.
        let vectors =
            Memory::new(&gpu.queue.stream, pages.saturating_mul(heads.kv * page_bytes / size_of::<Vector>()))?;
        Ok(Self { vectors, pages, heads, kernels })
    }
}

/// A batch's tables, which serve every layer.
#[derive(Clone, Copy)]
pub struct Plan {
    /// The arrangement, the submission and the heads that it is for.
    key: (u64, u64, Heads),
    rows: Ptr<RowPlace>,
    tasks: Ptr<Task>,
    pages: Ptr<u32>,
    task_count: usize,
    splits: usize,
}

fn plan(gpu: &mut Cuda, batch: &Batch, cache: &KvCache) -> Plan {
    let heads = cache.heads;
    if let Some(plan) = gpu.attention_plan.filter(|plan| plan.key == (batch.arrangement, gpu.queue.submissions, heads))
    {
        return plan;
    }
    assert!(
        scratch_length(heads, cache.pages, batch.rows()) <= gpu.scratch.length,
        "a batch exceeds the reserved limits"
    );
    let (mut rows, mut tasks, mut pages) = (Vec::new(), Vec::new(), Vec::new());
    let (mut next_slot, mut spare_slots, mut splits) = (0, split_slots(heads, cache.pages), 1);
    for span in batch.spans.iter().filter(|span| !span.positions.is_empty()) {
        let (count, segments) = (span.positions.len(), span.positions.end.div_ceil(SEGMENT_KEYS));
        let is_sparse = count * heads.query / task_queries(heads) < BUSY_BLOCKS;
        let split = count <= SPLIT_ROWS[usize::from(is_sparse)] && count * (segments - 1) <= spare_slots;
        let slots = if split { segments } else { 1 };
        (spare_slots, splits) = (spare_slots - count * (slots - 1), splits.max(slots));

        let [first_row, start, first_page] = [rows.len(), span.positions.start, pages.len()].map(int);
        let (queries, split) = (count * heads.query / heads.kv, split.into());
        tasks.extend((0..queries).step_by(task_queries(heads)).map(|first| {
            let [first_query, end_query] = [first, queries.min(first + task_queries(heads))].map(int);
            Task { first_row, start, first_page, first_query, end_query, split }
        }));
        for position in span.positions.clone() {
            let page = span.pages[position / PAGE_TOKENS];
            rows.push(RowPlace { position: int(position), page, first_partial: int(next_slot), split });
            next_slot += slots;
        }
        pages.extend(&span.pages[..span.positions.end.div_ceil(PAGE_TOKENS)]);
    }
    assert!(pages.iter().all(|&page| (page as usize) < cache.pages));
    // The last tasks of a prompt see the most keys, so they start first.
    tasks.reverse();
    tasks.resize(tasks.len().next_power_of_two(), Task::default());
    pages.resize(page_room(pages.len()), 0);

    let queue = &mut gpu.queue;
    queue.make_room(size_of_val(&rows[..]) + size_of_val(&tasks[..]) + size_of_val(&pages[..]));
    *gpu.attention_plan.insert(Plan {
        key: (batch.arrangement, queue.submissions, heads),
        rows: queue.table(&rows),
        tasks: queue.table(&tasks),
        pages: queue.table(&pages),
        task_count: tasks.len(),
        splits: splits.next_power_of_two().min(MOST_SPLITS),
    })
}

pub fn attend(gpu: &mut Cuda, qkv: &Rows, layer: &Attention<Cuda>, batch: &Batch, out: &mut Rows) {
    let (heads, rows, [enter, attend, merge]) = (layer.cache.heads, qkv.length, layer.cache.kernels);
    assert!(qkv.width == heads.inputs(layer.gated) && out.width == heads.outputs());
    assert!(rows == batch.rows() && 2 * batch.frequencies.length <= heads.dim);
    let out = out.resize(rows);
    if rows == 0 {
        return;
    }
    let plan = plan(gpu, batch, &layer.cache);
    let norms = layer.norms.as_ref().map(|norms| norms.each_ref().map(|norm| (norm.weight.ptr(), norm.epsilon)));
    let [(query_norm, query_epsilon), (key_norm, key_epsilon)] = norms.unwrap_or_default();
    let arguments = Attend {
        operand: Operand::default(),
        qkv: qkv.ptr(),
        cache: layer.cache.vectors.ptr(),
        rows: plan.rows,
        tasks: plan.tasks,
        pages: plan.pages,
        frequencies: batch.frequencies.ptr(),
        query_norm,
        key_norm,
        partials: gpu.scratch.ptr(),
        out,
        width: int(qkv.width),
        heads: int(heads.query),
        kv_heads: int(heads.kv),
        dim: int(heads.dim),
        pairs: int(batch.frequencies.length),
        window: layer.window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
        first_key: int(layer.first_key),
        gated: layer.gated.into(),
        query_epsilon,
        key_epsilon,
        scale: std::f32::consts::LOG2_E * layer.scale,
        amplitude: layer.amplitude,
        value_dim: int(heads.value_dim()),
        spare: 0,
    };
    gpu.queue.launch(enter, [rows, (heads.query + heads.kv).div_ceil(WARPS), 1], arguments);
    gpu.queue.launch(attend, [plan.task_count, heads.kv, plan.splits], arguments);
    gpu.queue.launch_emitter(merge, [rows, heads.query.div_ceil(WARPS), 1], arguments, out);
}
