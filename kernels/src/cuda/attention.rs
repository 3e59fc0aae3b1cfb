//! The paged KV cache, and the launches that fill it and attend to it.

use super::arguments::{ATTEND_THREADS, Attend, NARROW_SEGMENT_KEYS, Vector, WIDE_SEGMENT_KEYS, int};
use super::attention_plan::{AttentionPlan, BUSY_BLOCKS, Kind, plan_batch};
use super::driver::{Kernel, Memory};
use super::modules::Modules;
use super::paged::Array;
use super::queue::FusableProducer;
use super::variants::{HeadForm, KernelModule};
use super::{Batch, Cuda, Rows};
use crate::{Attention, Entering, Error, Heads, PAGE_TOKENS};

const WARPS: usize = ATTEND_THREADS / 32;

pub struct KvCache {
    vectors: Memory<Vector>,
    pages: usize,
    pub(super) heads: Heads,
}

#[derive(Clone, Copy)]
pub struct Kernels {
    rope_and_cache: Kernel,
    fork_pages: Kernel,
    attend: Kernel,
    merge: Kernel,
}

impl Kind {
    /// Notes that it will be used, on a cache of so many `pages`.
    pub(super) fn request(self, gpu: &mut Cuda, pages: usize) {
        self.heads.check();
        gpu.modules.request(KernelModule::Attention(self.form()));
        // A cache is emptied before it gets another size.
        let most = gpu.sizes.heads.entry(self).or_default();
        *most = if pages == 0 { 0 } else { pages.max(*most) };
    }

    pub(super) fn form(self) -> HeadForm {
        let Heads { dim, latent, dtype, is_biased, .. } = self.heads;
        let form = HeadForm { dim, is_latent: latent > 0, is_sparse: self.is_sparse, is_biased, dtype };
        HeadForm { dim: dim.next_multiple_of(16 * form.column_warps()), ..form }
    }

    pub(super) fn segment_keys(self) -> usize {
        if self.form().is_wide() { WIDE_SEGMENT_KEYS } else { NARROW_SEGMENT_KEYS }
    }

    /// The keys and the values of one head in a page, as rows.
    fn page_rows(self) -> usize {
        PAGE_TOKENS * if self.heads.latent == 0 { 2 } else { 1 }
    }

    pub(super) fn task_queries(self) -> usize {
        16 * WARPS / self.form().column_warps()
    }
}

impl Kernels {
    pub(super) fn load(modules: &mut Modules, kind: Kind) -> Result<Self, Error> {
        let form = kind.form();
        let module = modules.get(KernelModule::Attention(form))?;
        let (name, shared_rows) = if form.is_wide() {
            // Buffers of chunks, and then the queries.
            let pages = if form.is_latent { 3 } else { 4 / form.column_warps() };
            ("attend_wide", pages * kind.page_rows() + kind.task_queries())
        } else {
            ("attend", NARROW_SEGMENT_KEYS / PAGE_TOKENS * kind.page_rows())
        };
        Ok(Self {
            rope_and_cache: module.kernel("rope_and_cache", ATTEND_THREADS, 0)?,
            fork_pages: module.kernel("fork_pages", ATTEND_THREADS, 0)?,
            attend: module.kernel(name, ATTEND_THREADS, 2 * shared_rows * form.dim)?,
            merge: module.kernel("merge", ATTEND_THREADS, 0)?,
        })
    }
}

impl KvCache {
    pub(super) fn new(gpu: &mut Cuda, pages: usize, heads: Heads) -> Result<Self, Error> {
        let kind = Kind { heads, is_sparse: false };
        kind.request(gpu, pages);
        let dim = kind.form().dim;
        let page_bytes = kind.page_rows() * (dim * heads.dtype.value_bytes() + 2 * heads.dtype.scales(dim));
        // Zeroed, since values are multiplied even where their weight is zero.
        let length = pages.saturating_mul(heads.kv * page_bytes / size_of::<Vector>());
        Ok(Self { vectors: Memory::new(&gpu.queue.stream, length)?, pages, heads })
    }

    pub(super) fn request(&self, gpu: &mut Cuda) {
        self.request_for(gpu, self.heads.query);
    }

    pub(super) fn request_for(&self, gpu: &mut Cuda, query: usize) {
        Kind { heads: Heads { query, ..self.heads }, is_sparse: false }.request(gpu, self.pages);
    }

    pub(super) fn array(&self) -> Array {
        Array::of(&self.vectors, self.pages)
    }
}

/// With no cache, and none of the options.
pub fn arguments(
    gpu: &Cuda,
    plan: &AttentionPlan,
    qkv: &Rows,
    scale: f32,
    sinks: Option<&Memory<f32>>,
    out: &Rows,
) -> Attend {
    let heads = plan.kind.heads;
    assert!(sinks.is_none_or(|sinks| sinks.length == heads.query));
    Attend {
        qkv: qkv.ptr(),
        rows: plan.rows,
        tasks: plan.tasks,
        pages: plan.pages,
        forks: plan.forks,
        sinks: sinks.map(Memory::ptr).unwrap_or_default(),
        partials: gpu.scratch.ptr(),
        out: out.ptr(),
        width: int(qkv.width),
        heads: int(heads.query),
        kv_heads: int(heads.kv),
        dim: int(heads.dim),
        window: i32::MAX,
        scale: std::f32::consts::LOG2_E * scale,
        value_dim: int(heads.value_dim()),
        entering: int(heads.query),
        ..Attend::default()
    }
}

/// Norms and turns the heads, and puts keys and values in the cache.
fn launch_entry(gpu: &mut Cuda, plan: &AttentionPlan, rows: usize, arguments: Attend) {
    let heads = plan.kind.heads;
    let kernels = gpu.attentions[&plan.kind];
    // With rows enough to fill the card, a warp works out its rotations once for several heads.
    let head_blocks = (heads.query + heads.kv).div_ceil(WARPS).min((8 * BUSY_BLOCKS).div_ceil(rows));
    gpu.queue.launch(kernels.rope_and_cache, [rows, head_blocks, 1], arguments);
    if plan.fork_count > 0 && arguments.entering > arguments.heads {
        gpu.queue.launch(kernels.fork_pages, [plan.fork_count, heads.kv, 1], arguments);
    }
}

pub fn launch(gpu: &mut Cuda, plan: &AttentionPlan, rows: usize, arguments: Attend) {
    let heads = plan.kind.heads;
    let kernels = gpu.attentions[&plan.kind];
    launch_entry(gpu, plan, rows, arguments);
    gpu.queue.launch(kernels.attend, [plan.task_count * heads.kv, plan.splits, 1], arguments);
    if plan.merges {
        gpu.queue.launch(kernels.merge, [rows, heads.outputs().div_ceil(ATTEND_THREADS), 1], arguments);
    }
    let launches = 1 + usize::from(plan.merges);
    gpu.queue.note_producer(FusableProducer {
        rows: arguments.out,
        width: heads.outputs(),
        launches,
        may_skip_rows: true,
    });
}

/// With no `out`, the rows only enter the cache.
pub fn attend(
    gpu: &mut Cuda,
    qkv: &Rows,
    entering: Entering,
    layer: &Attention<Cuda>,
    batch: &Batch,
    mut out: Option<&mut Rows>,
) {
    let heads = layer.cache.heads.reading(entering, qkv.width);
    let entered = heads.only(entering);
    let rows = qkv.length;
    let bias = layer.bias.as_ref().filter(|_| entering == Entering::All);
    assert!(qkv.width == entered.inputs(layer.gated) && out.as_ref().is_none_or(|out| out.width == entered.outputs()));
    assert!(rows == batch.rows() && 2 * batch.frequencies.length <= heads.dim);
    assert!(
        bias.is_none_or(|it| heads.is_biased
            && layer.scale == 1.0
            && it.table.length == heads.query * (2 * it.reach + 1))
    );
    out.iter_mut().for_each(|out| _ = out.resize(rows));
    if rows == 0 {
        return;
    }
    let plan = plan_batch(gpu, Kind { heads, is_sparse: false }, batch, layer.cache.pages);
    let norms = layer.norms.as_ref().filter(|_| entering != Entering::Queries);
    let norms = norms.map(|norms| norms.each_ref().map(|norm| (norm.weight.ptr(), norm.epsilon)));
    let [(query_norm, query_epsilon), (key_norm, key_epsilon)] = norms.unwrap_or_default();
    let arguments = Attend {
        cache: layer.cache.vectors.ptr(),
        frequencies: batch.frequencies.ptr(),
        axes: batch.axes.as_ref().map(Memory::ptr).unwrap_or_default(),
        bias: bias.map(|bias| bias.table.ptr()).unwrap_or_default(),
        reach: int(bias.map_or(0, |bias| bias.reach)),
        heads: int(entered.query),
        entering: int(entered.query + entered.kv),
        query_norm,
        key_norm,
        pairs: int(batch.frequencies.length),
        window: layer.window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
        first_key: int(layer.first_key),
        gated: layer.gated.into(),
        query_epsilon,
        key_epsilon,
        amplitude: layer.amplitude,
        ..arguments(gpu, &plan, qkv, layer.scale, layer.sinks.as_ref(), out.as_deref().unwrap_or(qkv))
    };
    if out.is_some() { launch(gpu, &plan, rows, arguments) } else { launch_entry(gpu, &plan, rows, arguments) }
}
