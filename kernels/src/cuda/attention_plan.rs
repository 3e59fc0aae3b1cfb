//! How a batch's attention is shared out among blocks, and the room that takes.

use std::borrow::Cow;

use super::arguments::{PageFork, Ptr, QueryTile, RowPlace, int};
use super::{Batch, Cuda};
use crate::{Heads, PAGE_TOKENS, SpanLayout};

/// Spans of up to the first size share out their segments. So do those up to the second, if they would leave the card idle.
const SPLIT_ROWS: [usize; 2] = [32, 128];
/// The same for every card, since the shards of a stage must all launch alike.
pub const BUSY_BLOCKS: usize = 256;
/// Beyond about so many blocks, each takes several segments, and fetches one while it works on another.
const SPLIT_BLOCKS: usize = 512;
const MOST_SPLITS: usize = 64;
/// Spans are split while their partial results fit: those of this many rows over a full cache, within these bytes.
const ROWS_OVER_CACHE: usize = 16;
const MOST_SPLIT_BYTES: usize = 512 << 20;
const LEAST_SPLIT_SLOTS: usize = 1024;

/// What one set of kernels serves.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    pub heads: Heads,
    pub is_sparse: bool,
}

impl Kind {
    /// The values of one row's partial results.
    fn slot_length(self) -> usize {
        self.heads.query * (self.form().dim + 2)
    }

    /// Beyond the one that every row has.
    fn split_slots(self, pages: usize) -> usize {
        let wanted = ROWS_OVER_CACHE * pages * PAGE_TOKENS / self.segment_keys();
        wanted.max(LEAST_SPLIT_SLOTS).min(MOST_SPLIT_BYTES / 4 / self.slot_length())
    }
}

pub fn scratch_length(kind: Kind, pages: usize, rows: usize) -> usize {
    (rows + kind.split_slots(pages)) * kind.slot_length()
}

pub fn table_bytes(kind: Kind, rows: usize, pages: usize) -> usize {
    let tasks = (rows * (kind.heads.query / kind.heads.kv).div_ceil(kind.task_queries())).next_power_of_two();
    rows * size_of::<RowPlace>()
        + rows.next_power_of_two() * size_of::<PageFork>()
        + tasks * size_of::<QueryTile>()
        + 4 * page_room(if kind.is_sparse { 0 } else { pages })
}

/// The list of pages grows in rare leaps, so that the tables after it seldom move and a graph lasts.
pub fn page_room(pages: usize) -> usize {
    pages.next_power_of_two().max(256)
}

/// A batch's tables, which serve every layer.
#[derive(Clone)]
pub struct AttentionPlan {
    /// The heads and the keys that it is for.
    pub kind: Kind,
    identity: Vec<u64>,
    pub rows: Ptr<RowPlace>,
    pub tasks: Ptr<QueryTile>,
    pub task_count: usize,
    pub pages: Ptr<u32>,
    pub splits: usize,
    pub merges: bool,
    pub forks: Ptr<PageFork>,
    pub fork_count: usize,
}

/// Consecutive rows of one sequence.
struct Stretch<'a> {
    /// That of sparse attention has no pages.
    layout: Cow<'a, SpanLayout>,
    has_axes: bool,
    /// The rows by which to judge whether it is worth sharing out its segments.
    batch_rows: usize,
}

pub fn plan_batch(gpu: &mut Cuda, kind: Kind, batch: &Batch, cache_pages: usize) -> AttentionPlan {
    plan(gpu, kind, &[batch.arrangement], cache_pages, || {
        let stretches = batch.spans.iter().map(|span| Stretch {
            layout: Cow::Borrowed(span),
            has_axes: batch.axes.is_some(),
            batch_rows: span.positions.len(),
        });
        stretches.collect()
    })
}

/// For sparse attention, in which each row has so many keys.
pub fn plan_rows(gpu: &mut Cuda, kind: Kind, identity: &[u64], counts: impl Fn() -> Vec<usize>) -> AttentionPlan {
    plan(gpu, kind, identity, 0, || {
        let counts = counts();
        let layouts = counts.iter().map(|&count| Cow::Owned(SpanLayout::new(count - 1..count, Vec::new())));
        layouts.map(|layout| Stretch { layout, has_axes: false, batch_rows: counts.len() }).collect()
    })
}

fn plan<'a>(
    gpu: &mut Cuda,
    kind: Kind,
    identity: &[u64],
    cache_pages: usize,
    stretches: impl FnOnce() -> Vec<Stretch<'a>>,
) -> AttentionPlan {
    let heads = kind.heads;
    if let Some(plan) = gpu.step_tables().attention.iter().find(|plan| plan.kind == kind && plan.identity == identity) {
        return plan.clone();
    }
    let mut rows = Vec::new();
    let mut tasks = Vec::new();
    let mut pages = Vec::new();
    let mut forks = Vec::new();
    let mut next_slot = 0;
    let mut spare_slots = kind.split_slots(cache_pages);
    let mut most_segments = 1;
    let mut split_blocks = 0;
    let size = kind.task_queries();
    for Stretch { layout: span, has_axes, batch_rows } in stretches() {
        let count = span.positions.len();
        if count == 0 {
            continue;
        }
        let end_key = span.keys.unwrap_or(span.positions.end);
        let segments = end_key.div_ceil(kind.segment_keys());
        let is_light = batch_rows * heads.query / size < BUSY_BLOCKS;
        let split = batch_rows <= SPLIT_ROWS[usize::from(is_light)] && count * (segments - 1) <= spare_slots;
        let slots = if split { segments } else { 1 };
        let queries = count * heads.query / heads.kv;
        spare_slots -= count * (slots - 1);
        if split {
            most_segments = most_segments.max(segments);
            split_blocks += segments * heads.kv * queries.div_ceil(size);
        }

        let [first_row, start, first_page] = [rows.len(), span.positions.start, pages.len()].map(int);
        let split = split.into();
        tasks.extend((0..queries).step_by(size).map(|first| {
            let [first_query, end_query] = [first, queries.min(first + size)].map(int);
            QueryTile {
                first_row,
                start,
                first_page,
                first_query,
                end_query,
                split,
                keys: int(span.keys.unwrap_or(0)),
                padding: 0,
            }
        }));
        let own_pages = if kind.is_sparse { &[] } else { &span.pages[..end_key.div_ceil(PAGE_TOKENS)] };
        for position in span.positions.clone() {
            let [time, height, width] = span.coordinates_at(position, has_axes).map(u32::cast_signed);
            rows.push(RowPlace {
                position: int(position),
                // Rows beyond the keys enter none.
                page: own_pages.get(position / PAGE_TOKENS).copied().unwrap_or(0),
                first_partial: int(next_slot),
                split,
                last_key: int(span.keys.map_or(position, |keys| keys - 1)),
                time,
                height,
                width,
            });
            next_slot += slots;
        }
        pages.extend(own_pages);
        forks.extend(span.fork().map(|(from, to, tokens)| PageFork { from, to, tokens: int(tokens) }));
    }
    assert!(pages.iter().chain(forks.iter().map(|fork| &fork.from)).all(|&page| (page as usize) < cache_pages));
    assert!(scratch_length(kind, cache_pages, rows.len()) <= gpu.scratch.length, "a batch exceeds the reserved limits");
    // The last tasks of a prompt see the most keys, so they start first.
    tasks.reverse();
    tasks.resize(tasks.len().next_power_of_two(), QueryTile::default());
    pages.resize(page_room(pages.len()), 0);
    if !forks.is_empty() {
        forks.resize(forks.len().next_power_of_two(), PageFork::default());
    }

    let queue = &mut gpu.queue;
    queue.make_room(
        size_of_val(&rows[..]) + size_of_val(&tasks[..]) + size_of_val(&pages[..]) + size_of_val(&forks[..]),
    );
    let block_segments = (split_blocks / SPLIT_BLOCKS).max(1);
    let plan = AttentionPlan {
        kind,
        identity: identity.to_vec(),
        rows: queue.table(&rows),
        tasks: queue.table(&tasks),
        task_count: tasks.len(),
        pages: queue.table(&pages),
        splits: most_segments.div_ceil(block_segments).next_power_of_two().min(MOST_SPLITS),
        merges: split_blocks > 0 || kind.form().is_wide(),
        forks: queue.table(&forks),
        fork_count: forks.len(),
    };
    gpu.step_tables().attention.push(plan.clone());
    plan
}
