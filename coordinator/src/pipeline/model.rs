//! What the coordinator knows of the model, and the shares and limits that it works out from it. It holds no weights.

use std::ops::Range;

use baton_topology::{Checkpoint, Footprint, ModelConfig, ModelFiles, MtpHead, TensorFile};
use baton_wire::{Assignment, MAX_FRAME_BYTES, PAGE_TOKENS, StageInfo};

use crate::scheduler::{Settings, Speculate};
use crate::text::Text;
use crate::{Error, Options};

const DEFAULT_KV_TOKENS: usize = 65_536;

/// The share of a stage's memory that weights and KV pages may take. The rest is for activations and the process.
const USABLE_MEMORY: f64 = 0.9;

pub struct Model {
    pub(crate) options: Options,
    pub(crate) text: Text,
    pub(crate) config: ModelConfig,
    pub(crate) split: Vec<Range<usize>>,
    config_text: String,
    files: ModelFiles,
    footprint: Footprint,
}

/// How much a pipeline can hold.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub kv_pages: usize,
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
        let head = head.transpose()?.filter(|_| matches!(options.speculate, Speculate::Mtp | Speculate::Auto));
        options.mtp_head.take_if(|_| head.is_none());
        check(&options, &config)?;
        let footprint = Footprint::new(&config, options.quantization, head.map(|head| head.draft_vocab.len()));
        let split = footprint.split(stages)?;
        let text = Text::load(&files, &config_text)?;
        Ok(Self { options, text, config, split, config_text, files, footprint })
    }

    /// Downloads all the weights and checks that they are whole, for stages on this machine to find. Blocks.
    pub fn fetch_weights(&self) -> Result<(), Error> {
        Ok(Checkpoint::open(&self.files)?.fetch_all()?)
    }

    /// Each stage's fraction of the memory that the model and a usual KV cache need.
    pub fn memory_shares(&self) -> Vec<f64> {
        let pages = (self.context() / PAGE_TOKENS) as f64;
        let need =
            |layers| self.footprint.weight_bytes(layers) as f64 + pages * self.footprint.page_bytes(layers) as f64;
        let total: f64 = self.split.iter().map(need).sum();
        self.split.iter().map(|layers| need(layers) / total).collect()
    }

    pub(super) fn capacity(&self, stages: &[(&str, &StageInfo)]) -> Result<Capacity, Error> {
        let Options { kv_cache_tokens, max_model_len, .. } = self.options;
        let mut kv_pages = kv_cache_tokens.unwrap_or(self.context().max(DEFAULT_KV_TOKENS)).div_ceil(PAGE_TOKENS);
        let least_pages = kv_cache_tokens.or(max_model_len).unwrap_or(1).div_ceil(PAGE_TOKENS);
        for ((address, info), layers) in stages.iter().zip(&self.split) {
            let (weights, page) = (self.footprint.weight_bytes(layers), self.footprint.page_bytes(layers));
            let fits = ((info.memory_bytes as f64 * USABLE_MEMORY) as u64).saturating_sub(weights) / page;
            if fits < least_pages as u64 {
                let needed = (weights as f64 + page as f64 * least_pages as f64) / USABLE_MEMORY;
                let [needed, has] = [needed, info.memory_bytes as f64].map(|bytes| (bytes / f64::from(1 << 20)).ceil());
                let reason = format!(
                    "layers {layers:?} and their KV cache need {needed} MiB and it has {has}; \
                     add stages or memory, use --quantization q8_0, or lower --kv-cache-tokens or --max-model-len"
                );
                return Err(Error::Stage { address: (*address).into(), reason });
            }
            kv_pages = kv_pages.min(fits as usize);
        }
        Ok(Capacity { kv_pages, max_model_len: self.context().min(kv_pages * PAGE_TOKENS) })
    }

    pub(super) fn assignment(&self, stage: usize, capacity: Capacity, next: Option<String>) -> Assignment {
        Assignment {
            model: self.files.source().clone(),
            config: self.config_text.clone(),
            layers: self.split[stage].start as u32..self.split[stage].end as u32,
            quantization: self.options.quantization,
            kv_pages: capacity.kv_pages as u32,
            max_step_tokens: self.options.max_step_tokens as u32,
            next,
        }
    }

    pub(super) fn settings(&self, capacity: Capacity) -> Settings {
        let Options { max_sequences, max_step_tokens, prefix_cache, speculate, .. } = self.options;
        let mtp_head = self.options.mtp_head.is_some();
        Settings { kv_pages: capacity.kv_pages, max_sequences, max_step_tokens, prefix_cache, speculate, mtp_head }
    }

    pub(super) fn context(&self) -> usize {
        self.options.max_model_len.unwrap_or(self.config.max_positions)
    }
}

fn check(options: &Options, config: &ModelConfig) -> Result<(), Error> {
    // Half a frame for activations leaves plenty for the spans.
    let step_limit = MAX_FRAME_BYTES / 2 / (config.hidden * size_of::<f32>());
    let problem = match (options.max_model_len, options.kv_cache_tokens) {
        _ if options.speculate == Speculate::Mtp && options.mtp_head.is_none() => {
            "--speculate mtp needs an MTP head; name one with --mtp-head".into()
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
