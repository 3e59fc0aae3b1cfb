//! What the coordinator knows of the model, and the shares and limits that it works out from it. It holds no weights.

use std::ops::Range;

use baton_topology::{Checkpoint, Drafting, Footprint, ModelConfig, ModelFiles, MtpHead, TensorFile};
use baton_wire::{Assignment, MAX_FRAME_BYTES, PAGE_TOKENS, StageInfo};

use crate::scheduler::{MAX_SNAPSHOTS, Settings, Speculate};
use crate::text::Text;
use crate::{Error, Options};

const DEFAULT_KV_TOKENS: usize = 65_536;
const MAX_GPU_KV_TOKENS: usize = 1 << 24;

/// The share of a stage's memory that weights and KV pages may take. The rest is for activations and the process.
const USABLE_MEMORY: f64 = 0.9;

pub struct Model {
    pub(crate) options: Options,
    pub(crate) text: Text,
    pub(crate) config: ModelConfig,
    pub(crate) split: Vec<Range<usize>>,
    config_text: String,
    files: ModelFiles,
    drafting: Drafting,
    footprint: Footprint,
}

/// How much a pipeline can hold.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub kv_pages: usize,
    pub state_slots: usize,
    pub max_model_len: usize,
}

impl Model {
    /// Reads the config and tokenizer of `name`, a folder or a hub id, and checks that `stages` can run it. Blocks.
    pub fn open(name: &str, stages: usize, mut options: Options) -> Result<Self, Error> {
        let files = ModelFiles::find(name)?;
        let config_text = files.text("config.json")?;
        let config = ModelConfig::parse(&config_text)?;
        let head =
            options.mtp_head.as_deref().map(|path| MtpHead::new(TensorFile::open(path)?, files.source(), &config));
        let drafting = match head.transpose()? {
            _ if !matches!(options.speculate, Speculate::Mtp | Speculate::Auto) => Drafting::None,
            Some(head) => Drafting::File { draft_vocab: head.draft_vocab.len() },
            None if config.claims_mtp && Checkpoint::open(&files)?.has_mtp_head()? => Drafting::Native,
            None => Drafting::None,
        };
        options.mtp_head.take_if(|_| drafting == Drafting::None);
        check(&options, &config, drafting)?;
        let footprint = Footprint::new(&config, options.quantization, drafting);
        let split = footprint.split(stages)?;
        let text = Text::load(&files, &config_text)?;
        Ok(Self { options, text, config, split, config_text, files, drafting, footprint })
    }

    /// Downloads all the weights and checks that they are whole, for stages on this machine to find. Blocks.
    pub fn fetch_weights(&self) -> Result<(), Error> {
        Ok(Checkpoint::open(&self.files)?.fetch_all()?)
    }

    /// The bytes that each stage's layers and a usual KV cache need.
    pub fn memory_needs(&self) -> Vec<f64> {
        let pages = (self.context() / PAGE_TOKENS) as f64;
        let (footprint, states) = (&self.footprint, MAX_SNAPSHOTS as f64);
        let need = |layers| {
            footprint.weight_bytes(layers) as f64
                + pages * footprint.page_bytes(layers) as f64
                + states * footprint.state_bytes(layers) as f64
        };
        self.split.iter().map(need).collect()
    }

    pub(super) fn capacity(&self, stages: &[(&str, &StageInfo)]) -> Result<Capacity, Error> {
        let Options { kv_cache_tokens, max_model_len, .. } = self.options;
        let usual = self.context().max(DEFAULT_KV_TOKENS);
        let all_gpus = stages.iter().all(|(_, info)| info.device.is_gpu);
        let wanted = if all_gpus {
            (self.context() * self.options.max_sequences).clamp(usual, MAX_GPU_KV_TOKENS)
        } else {
            usual
        };
        let mut kv_pages = kv_cache_tokens.unwrap_or(wanted).div_ceil(PAGE_TOKENS);
        let least_pages = kv_cache_tokens.or(max_model_len).unwrap_or(1).div_ceil(PAGE_TOKENS);
        let wanted_slots = self.options.max_sequences + if self.options.prefix_cache { MAX_SNAPSHOTS } else { 0 };
        let mut state_slots = if self.config.delta.is_some() { wanted_slots } else { 0 };
        let mut budgets = Vec::new();
        for ((address, info), layers) in stages.iter().zip(&self.split) {
            let shards = info.device.shards as usize;
            let footprint = Footprint::of_first_shard(&self.config, self.options.quantization, self.drafting, shards)?;
            let (page, state) = (footprint.page_bytes(layers) as f64, footprint.state_bytes(layers) as f64);
            let free = info.device.memory_bytes as f64 * USABLE_MEMORY - footprint.weight_bytes(layers) as f64;
            let spare = free - page * least_pages as f64 - state;
            if spare < 0.0 {
                let has = info.device.memory_bytes as f64;
                let [needed, has] = [has - spare / USABLE_MEMORY, has].map(|bytes| (bytes / f64::from(1 << 20)).ceil());
                let reason = format!(
                    "layers {layers:?} and their KV cache need {needed} MiB and it has {has}; \
                     add stages or memory, use --quantization q8_0, or lower --kv-cache-tokens or --max-model-len"
                );
                return Err(Error::Stage { address: (*address).into(), reason });
            }
            // Further states may take half of what is spare.
            state_slots = state_slots.min((1.0 + spare / 2.0 / state.max(1.0)) as usize);
            budgets.push((free, page, state));
        }
        for (free, page, state) in budgets.into_iter().filter(|(_, page, _)| *page > 0.0) {
            kv_pages = kv_pages.min(((free - state * state_slots as f64) / page) as usize);
        }
        Ok(Capacity { kv_pages, state_slots, max_model_len: self.context().min(kv_pages * PAGE_TOKENS) })
    }

    pub(super) fn assignment(&self, stage: usize, capacity: Capacity, next: Option<String>) -> Assignment {
        Assignment {
            model: self.files.source().clone(),
            config: self.config_text.clone(),
            layers: self.split[stage].start as u32..self.split[stage].end as u32,
            quantization: self.options.quantization,
            kv_pages: capacity.kv_pages as u32,
            state_slots: capacity.state_slots as u32,
            native_mtp: self.drafting == Drafting::Native && next.is_none(),
            max_step_tokens: self.options.max_step_tokens as u32,
            next,
        }
    }

    pub(super) fn settings(&self, capacity: Capacity) -> Settings {
        let Options { max_sequences, max_step_tokens, prefix_cache, speculate, draft_tokens, .. } = self.options;
        let (Capacity { kv_pages, state_slots, max_model_len }, mtp_head) = (capacity, self.drafting != Drafting::None);
        Settings {
            kv_pages,
            state_slots,
            max_model_len,
            max_sequences,
            max_step_tokens,
            prefix_cache,
            speculate,
            draft_tokens,
            mtp_head,
        }
    }

    pub(super) fn context(&self) -> usize {
        self.options.max_model_len.unwrap_or(self.config.max_positions)
    }
}

fn check(options: &Options, config: &ModelConfig, drafting: Drafting) -> Result<(), Error> {
    // Half a frame for activations leaves plenty for the spans.
    let step_limit = MAX_FRAME_BYTES / 2 / (config.hidden * size_of::<f32>());
    let problem = match (options.max_model_len, options.kv_cache_tokens) {
        _ if options.speculate == Speculate::Mtp && drafting == Drafting::None => {
            "--speculate mtp needs an MTP head, and the checkpoint has none; name one with --mtp-head".into()
        }
        _ if options.max_step_tokens > step_limit => {
            format!("--max-num-batched-tokens can be at most {step_limit} for this model")
        }
        (Some(length), _) if length > config.max_positions => {
            format!("--max-model-len can be at most {}, the model's max_position_embeddings", config.max_positions)
        }
        (Some(length), Some(tokens)) if length > tokens => "--kv-cache-tokens must be at least --max-model-len".into(),
        _ => return Ok(()),
    };
    Err(Error::Options(problem))
}
