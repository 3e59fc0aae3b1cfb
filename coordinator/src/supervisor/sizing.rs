//! What a model takes of its stages' memory, and the limits that follow from what they have.

use std::ops::Range;

use baton_model::{Drafting, Footprint, LoadOptions, ModelSpec, Room};
use baton_topology::planner::{Host, Links, Order, Planner, Terms, USABLE_MEMORY};
use baton_wire::{DeviceInfo, MAX_FRAME_BYTES, ModelId, PAGE_TOKENS, Speed};

use super::page_counts::{self, PageBudget, PageCounts};
use super::placement::Capacity;
use crate::scheduler::{EncoderLimits, MAX_SNAPSHOTS, Settings, WindowCache};
use crate::{Error, Options};

const DEFAULT_KV_TOKENS: usize = 65_536;
const MAX_GPU_KV_TOKENS: usize = 1 << 24;
const FREE_PAGES_PER_WINDOW_PAGE: usize = 16;
/// The size of step that every plan has room for, unless another is asked for.
pub const DEFAULT_STEP_TOKENS: usize = 512;
/// A GPU needs steps this large to give each expert of a mixture enough rows.
const MAX_GPU_STEP_TOKENS: usize = 4096;
/// Of the memory that the plan leaves free on a GPU, what larger steps may take.
const STEP_SHARE: f64 = 0.125;

/// For stages that are all alike, any figure gives the same cut.
pub(super) const UNMEASURED: Speed = Speed { bytes_per_second: 1e10, flops: [1e11; 2] };
/// If those are GPUs, their hosts are about this much slower.
pub(super) const UNMEASURED_HOST: Speed = Speed { bytes_per_second: 1e9, flops: [2e9; 2] };

/// All that plans depend on of a model. It has no files.
pub struct Sizing {
    pub id: ModelId,
    /// A digest of the settings that turn a request into tokens and sampling parameters.
    pub defaults: u64,
    pub options: Options,
    pub spec: ModelSpec,
    /// The one that was asked for.
    pub split: Option<Vec<Range<usize>>>,
    pub drafting: Drafting,
}

impl Sizing {
    /// The bytes that each of so many equal stages needs, with a usual KV cache.
    pub fn memory_needs(&self, stages: usize) -> Result<Vec<f64>, Error> {
        let room = Room { kv_tokens: self.context(), states: MAX_SNAPSHOTS };
        let planner = self.planner(vec![Host::new(u64::MAX, UNMEASURED); stages], Links::uniform(stages, 0.0))?;
        let Some(plan) = planner.plan(Terms { split: self.split.as_deref(), ..Terms::new(Order::Given, room) }) else {
            return Ok(vec![1.0; stages]);
        };
        let stages = plan.stages.iter().zip(planner.footprints(&plan));
        Ok(stages.map(|((_, layers), footprint)| footprint.least_bytes(layers, room) as f64).collect())
    }

    pub(super) fn load_options(&self) -> LoadOptions {
        let Options { quantization, cache_dtype, .. } = self.options;
        LoadOptions { quantization, cache_dtype, drafting: self.drafting, adapters: self.options.lora.room() }
    }

    pub(super) fn planner(&self, hosts: Vec<Host>, links: Links) -> Result<Planner, baton_topology::Error> {
        Planner::new(&self.spec, self.load_options(), hosts, links)
    }

    /// Of stages that each have room for their layers and `least`.
    pub(super) fn capacity(&self, stages: &[(&DeviceInfo, &Footprint, &Range<usize>)], least: Room) -> Capacity {
        let usual = self.context().max(DEFAULT_KV_TOKENS);
        let all_gpus = stages.iter().all(|(device, ..)| device.is_gpu);
        let wanted = if all_gpus {
            (self.context() * self.options.max_sequences).clamp(usual, MAX_GPU_KV_TOKENS)
        } else {
            usual
        };
        let wanted_pages = self.options.kv_cache_tokens.unwrap_or(wanted).div_ceil(PAGE_TOKENS);
        let wanted_slots = self.options.max_sequences + if self.options.prefix_cache { MAX_SNAPSHOTS } else { 0 };
        let mut state_slots = if self.spec.is_recurrent() { wanted_slots } else { 0 };
        let step_tokens = if all_gpus { self.gpu_step_tokens(stages, least) } else { self.least_step_tokens() };
        let usable = |device: &DeviceInfo| device.memory_bytes as f64 * USABLE_MEMORY - self.further_bytes(step_tokens);
        for (device, footprint, layers) in stages {
            // Further states may take half of what is spare.
            let spare = usable(device) - footprint.least_bytes(layers, least) as f64;
            state_slots = state_slots
                .min((least.states as f64 + spare / 2.0 / footprint.state_bytes(layers).max(1) as f64) as usize);
        }
        let budget = |(device, footprint, layers): &(&DeviceInfo, &Footprint, &Range<usize>)| PageBudget {
            free: usable(device)
                - (footprint.weight_bytes(layers) + state_slots as u64 * footprint.state_bytes(layers)) as f64,
            full: footprint.page_bytes(layers) as f64,
            window: footprint.window_page_bytes(layers) as f64,
        };
        let budgets: Vec<_> = stages.iter().map(budget).collect();
        let window_pages =
            |tokens, sequences| stages.first().map_or(0, |(_, footprint, _)| footprint.window_pages(tokens, sequences));
        let context_pages = self.context().div_ceil(PAGE_TOKENS);
        let first = PageCounts { full: context_pages, window: window_pages(least.kv_tokens, Room::WINDOWS) };
        // Without a prefix cache, pages that no running sequence can hold would never be used.
        let users = if self.options.prefix_cache { usize::MAX } else { 2 * self.options.max_sequences };
        let wanted = PageCounts { full: wanted_pages, window: window_pages(wanted_pages * PAGE_TOKENS, users) };
        let PageCounts { mut full, window } = page_counts::divide(&budgets, first, wanted);

        let mut cache_tokens = full * PAGE_TOKENS;
        if budgets.iter().all(|budget| budget.full == 0.0) && window > 0 {
            // Every layer slides, so the other pages take no memory and need not be scarce.
            cache_tokens = window * PAGE_TOKENS;
            full = context_pages.max((FREE_PAGES_PER_WINDOW_PAGE * window).min(MAX_GPU_KV_TOKENS / PAGE_TOKENS));
        }
        let mut max_model_len = self.context().min(full * PAGE_TOKENS);
        if window < window_pages(max_model_len, 1) {
            max_model_len = window * PAGE_TOKENS;
        }
        Capacity { kv_pages: full, window_pages: window, cache_tokens, state_slots, max_model_len, step_tokens }
    }

    /// The size of step that every plan has room for.
    fn least_step_tokens(&self) -> usize {
        self.options.max_step_tokens.unwrap_or(DEFAULT_STEP_TOKENS.max(self.spec.indivisible_rows(self.context())))
    }

    /// Unless the size was set, it doubles while every stage has the memory to spare.
    fn gpu_step_tokens(&self, stages: &[(&DeviceInfo, &Footprint, &Range<usize>)], least: Room) -> usize {
        let most = self.options.max_step_tokens.unwrap_or(MAX_GPU_STEP_TOKENS.min(step_limit(&self.spec)));
        let spare = stages.iter().map(|(device, footprint, layers)| {
            device.memory_bytes as f64 * USABLE_MEMORY - footprint.least_bytes(layers, least) as f64
        });
        let allowed = STEP_SHARE * spare.fold(f64::MAX, f64::min);
        let mut tokens = self.least_step_tokens();
        while 2 * tokens <= most && self.further_bytes(2 * tokens) <= allowed {
            tokens *= 2;
        }
        tokens
    }

    /// What a GPU allocates for the rows of the step that every plan has room for. A CPU touches only what it uses.
    pub fn working_bytes(&self) -> u64 {
        (self.row_bytes() * self.least_step_tokens()) as u64
    }

    pub(crate) fn keep_back_working_space(&self, device: &mut DeviceInfo) {
        device.memory_bytes = device.memory_bytes.saturating_sub(if device.is_gpu { self.working_bytes() } else { 0 });
    }

    /// What it allocates beyond that for steps of so many tokens.
    fn further_bytes(&self, step_tokens: usize) -> f64 {
        (self.row_bytes() * (step_tokens - self.least_step_tokens())) as f64
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.load_options().row_bytes(&self.spec)
    }

    pub fn settings(&self, capacity: Capacity) -> Settings {
        let Options { max_sequences, prefix_cache, speculate, draft_tokens, .. } = self.options;
        let Capacity { kv_pages, window_pages, state_slots, max_model_len, step_tokens, .. } = capacity;
        let mtp_head = self.drafting != Drafting::None;
        Settings {
            kv_pages,
            window_cache: self.spec.window().map(|window| WindowCache { window, pages: window_pages }),
            state_slots,
            max_model_len,
            max_sequences,
            max_step_tokens: step_tokens,
            prefix_cache,
            speculate,
            draft_tokens,
            mtp_head,
            verifies_trees: self.spec.verifies_trees(),
            encoder: self
                .spec
                .encoder
                .as_ref()
                .map(|it| EncoderLimits { source: it.max_positions, decoder: self.spec.decoder_positions() }),
            adapter_slots: self.options.lora.room().slots,
        }
    }

    /// What plans try to leave room for.
    pub(super) fn usual_context(&self) -> usize {
        self.context().min(Room::USUAL.kv_tokens)
    }

    pub fn context(&self) -> usize {
        self.options.max_model_len.unwrap_or(self.spec.max_positions)
    }
}

/// Half a frame for activations leaves plenty for the spans.
pub(crate) fn step_limit(spec: &ModelSpec) -> usize {
    MAX_FRAME_BYTES / 2 / (spec.link_width() * size_of::<f32>())
}
