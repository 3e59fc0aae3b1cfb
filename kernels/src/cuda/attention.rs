//! The paged F16 cache, and how a batch's attention is shared out among blocks.

use super::arguments::{
    ATTEND_THREADS, Attend, NARROW_SEGMENT_KEYS, Operand, Ptr, RowPlace, Task, Vector, WIDE_SEGMENT_KEYS, int,
};
use super::compile::Unit;
use super::driver::{Kernel, Memory};
use super::modules::Modules;
use super::queue::Emitter;
use super::{Batch, Cuda, Rows};
use crate::{Attention, Error, Heads, PAGE_TOKENS};

const WARPS: usize = ATTEND_THREADS / 32;

/// Spans of up to the first size share out their segments. So do those up to the second, if they would leave the card idle.
const SPLIT_ROWS: [usize; 2] = [32, 128];
/// The same for every card, since the shards of a stage must all launch alike.
const BUSY_BLOCKS: usize = 256;
/// Beyond about so many blocks, each takes several segments, and fetches one while it works on another.
const SPLIT_BLOCKS: usize = 512;
const MOST_SPLITS: usize = 64;
/// Spans are split while their partial results fit: those of this many rows over a full cache, within these bytes.
const ROWS_OVER_CACHE: usize = 16;
const MOST_SPLIT_BYTES: usize = 512 << 20;
const LEAST_SPLIT_SLOTS: usize = 1024;

pub struct KvCache {
    vectors: Memory<Vector>,
    pages: usize,
    heads: Heads,
}

#[derive(Clone, Copy)]
pub struct Kernels {
    enter: Kernel,
    attend: Kernel,
    merge: Kernel,
}

impl Kernels {
    pub(super) fn load(modules: &mut Modules, heads: Heads) -> Result<Self, Error> {
        let module = modules.get(unit(heads))?;
        let (name, shared) = if unit(heads).has_wide_heads() {
            // Buffers of chunks, and then the queries.
            let pages = if heads.latent == 0 { 4 } else { 3 };
            ("attend_wide", pages * page_bytes(heads) + task_queries(heads) * padded(heads) * 2)
        } else {
            ("attend", NARROW_SEGMENT_KEYS / PAGE_TOKENS * page_bytes(heads))
        };
        Ok(Self {
            enter: module.kernel("enter", ATTEND_THREADS, 0)?,
            attend: module.kernel(name, ATTEND_THREADS, shared)?,
            merge: module.kernel("merge", ATTEND_THREADS, 0)?,
        })
    }
}

fn unit(heads: Heads) -> Unit {
    if heads.latent == 0 { Unit::Attention(padded(heads)) } else { Unit::Latent(padded(heads)) }
}

fn segment_keys(heads: Heads) -> usize {
    if unit(heads).has_wide_heads() { WIDE_SEGMENT_KEYS } else { NARROW_SEGMENT_KEYS }
}

/// Of one head's F16 keys and values.
fn page_bytes(heads: Heads) -> usize {
    PAGE_TOKENS * padded(heads) * if heads.latent == 0 { 4 } else { 2 }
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
    let wanted = ROWS_OVER_CACHE * pages * PAGE_TOKENS / segment_keys(heads);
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
        gpu.modules.request(unit(heads));
        // Caches are emptied between plans.
        let most = gpu.needs.heads.entry(heads).or_default();
        *most = if pages == 0 { 0 } else { pages.max(*most) };
        // Zeroed, since values are multiplied even where their weight is zero.
        let length = pages.saturating_mul(heads.kv * page_bytes(heads) / size_of::<Vector>());
        Ok(Self { vectors: Memory::new(&gpu.queue.stream, length)?, pages, heads })
    }
}

/// A batch's tables, which serve every layer.
#[derive(Clone, Copy)]
pub struct AttentionPlan {
    /// The arrangement, the submission and the heads that it is for.
    key: (u64, u64, Heads),
    rows: Ptr<RowPlace>,
    tasks: Ptr<Task>,
    task_count: usize,
    pages: Ptr<u32>,
    splits: usize,
    merges: bool,
}

fn plan(gpu: &mut Cuda, batch: &Batch, cache: &KvCache) -> AttentionPlan {
    let heads = cache.heads;
    gpu.attention_plans.retain(|plan| plan.key.1 == gpu.queue.submissions);
    if let Some(plan) = gpu.attention_plans.iter().find(|plan| (plan.key.0, plan.key.2) == (batch.arrangement, heads)) {
        return *plan;
    }
    assert!(
        scratch_length(heads, cache.pages, batch.rows()) <= gpu.scratch.length,
        "a batch exceeds the reserved limits"
    );
    let mut rows = Vec::new();
    let mut tasks = Vec::new();
    let mut pages = Vec::new();
    let mut next_slot = 0;
    let mut spare_slots = split_slots(heads, cache.pages);
    let mut most_segments = 1;
    let mut split_blocks = 0;
    for span in batch.spans.iter().filter(|span| !span.positions.is_empty()) {
        let count = span.positions.len();
        let segments = span.positions.end.div_ceil(segment_keys(heads));
        let is_sparse = count * heads.query / task_queries(heads) < BUSY_BLOCKS;
        let split = count <= SPLIT_ROWS[usize::from(is_sparse)] && count * (segments - 1) <= spare_slots;
        let slots = if split { segments } else { 1 };
        let queries = count * heads.query / heads.kv;
        spare_slots -= count * (slots - 1);
        if split {
            most_segments = most_segments.max(segments);
            split_blocks += segments * heads.kv * queries.div_ceil(task_queries(heads));
        }

        let [first_row, start, first_page] = [rows.len(), span.positions.start, pages.len()].map(int);
        let size = task_queries(heads);
        let split = split.into();
        tasks.extend((0..queries).step_by(size).map(|first| {
            let [first_query, end_query] = [first, queries.min(first + size)].map(int);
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
    let block_segments = (split_blocks / SPLIT_BLOCKS).max(1);
    *gpu.attention_plans.push_mut(AttentionPlan {
        key: (batch.arrangement, queue.submissions, heads),
        rows: queue.table(&rows),
        tasks: queue.table(&tasks),
        task_count: tasks.len(),
        pages: queue.table(&pages),
        splits: most_segments.div_ceil(block_segments).next_power_of_two().min(MOST_SPLITS),
        merges: split_blocks > 0 || unit(heads).has_wide_heads(),
    })
}

pub fn attend(gpu: &mut Cuda, qkv: &Rows, layer: &Attention<Cuda>, batch: &Batch, out: &mut Rows) {
    let heads = layer.cache.heads;
    let rows = qkv.length;
    let kernels = gpu.attentions[&layer.cache.heads];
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
    // With rows enough to fill the card, a warp works out its rotations once for several heads.
    let head_blocks = (heads.query + heads.kv).div_ceil(WARPS).min((8 * BUSY_BLOCKS).div_ceil(rows));
    gpu.queue.launch(kernels.enter, [rows, head_blocks, 1], arguments);
    gpu.queue.launch(kernels.attend, [plan.task_count * heads.kv, plan.splits, 1], arguments);
    if plan.merges {
        gpu.queue.launch(kernels.merge, [rows, heads.outputs().div_ceil(ATTEND_THREADS), 1], arguments);
    }
    gpu.queue.note_emitter(Emitter { rows: out, launches: 1 + usize::from(plan.merges), may_skip_rows: true });
}
