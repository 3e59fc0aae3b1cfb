//! What the coordinator knows of a model: its text, its layers and where its weights lie. It holds no weights.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use baton_model::{
    Drafting, ModelSpec, config_for_context, config_with_head, config_with_tied_head, config_with_vision,
    is_head_config,
};
use baton_topology::planner::{self, HostExperts};
use baton_topology::{Adapter, Checkpoint, ModelFiles, MtpHead, Sink, Supplier};
use baton_wire::{Assignment, ContentId, Generation, Manifest, ModelId};

use crate::cluster::Source;
use crate::cluster::identity::{digest, model_id};
use crate::scheduler::{DraftSource, Speculate};
use crate::supervisor::{DEFAULT_STEP_TOKENS, Placement, Sizing, step_limit};
use crate::text::{SentenceConfig, Text};
use crate::{Error, LoraOptions, Options, Replicas};

pub struct Model {
    pub id: ModelId,
    /// As in [`Sizing`]. It is no part of the id, so that a coordinator with other defaults can take the stages over.
    defaults: u64,
    pub options: Options,
    /// A draft model has that of the model that it drafts for.
    pub(crate) text: Arc<Text>,
    pub draft: Option<Arc<Model>>,
    pub(crate) spec: ModelSpec,
    checkpoint: Checkpoint,
    /// The one that was asked for.
    split: Option<Vec<Range<usize>>>,
    /// Kept open, so that every terminal stage gets the one that was checked.
    pub(crate) head_file: Option<Arc<File>>,
    config_text: String,
    drafting: Drafting,
    /// Or why it can't embed as its files say.
    pub(crate) sentences: Result<SentenceConfig, String>,
    /// It is no embedding model and no classifier.
    pub(crate) generates: bool,
    /// Those of its options, in their order.
    pub(crate) first_adapters: Vec<Arc<Adapter>>,
    /// All that are loaded or still in use.
    adapters: Mutex<HashMap<ContentId, Weak<Adapter>>>,
}

impl Model {
    /// Whether it has a chat template, working or not, or is an encoder-decoder and needs none.
    pub(crate) fn can_chat(&self) -> bool {
        self.generates && (self.text.has_template() || self.spec.encoder.is_some())
    }

    pub(crate) fn takes_images(&self) -> bool {
        self.spec.vision.is_some()
    }

    /// Reads the config, tokenizer and index of `name`, a folder, GGUF file or hub id, and checks that so many named
    /// `stages` can run it.
    /// For local stages it also downloads the weights. Blocks.
    pub fn open(name: &str, source: Source, stages: usize, options: Options) -> Result<Self, Error> {
        if options.draft_model.is_some() && !options.speculate.uses(DraftSource::Model) {
            tracing::warn!("--draft-model has no effect unless --speculate is auto or draft_model");
        }
        if options.mtp_head.is_some() && !options.speculate.uses(DraftSource::Mtp) {
            tracing::warn!("--mtp-head has no effect unless --speculate is auto or mtp");
        }
        let load = |files: &ModelFiles, config: &str, vocab, options: &Options| {
            Ok(Text::load(files, config, vocab, &options.chat)?.into())
        };
        let mut model = Self::open_with(name, source, stages, options, load)?;
        if let Some(name) =
            model.options.draft_model.as_ref().filter(|_| model.options.speculate.uses(DraftSource::Model))
        {
            let draft = model.open_draft(name).map_err(|error| Error::DraftModel(error.to_string()))?;
            model.draft = Some(draft.into());
        }
        let LoraOptions { max_rank, modules, .. } = &model.options.lora;
        let open = |(name, path): &(String, String)| {
            let opened = model.open_adapter(path, max_rank.unwrap_or(LoraOptions::MAX_RANK));
            opened.map_err(|error| Error::Options(format!("the adapter {name:?}: {error}")))
        };
        model.first_adapters = modules.iter().map(open).collect::<Result<_, _>>()?;
        let ranks = model.first_adapters.iter().flat_map(|adapter| &adapter.pieces).map(|piece| piece.rank as usize);
        model.options.lora.max_rank.get_or_insert(ranks.fold(LoraOptions::USUAL_RANK, usize::max));
        Ok(model)
    }

    /// Blocks.
    pub(crate) fn open_adapter(&self, path: &str, max_rank: usize) -> Result<Arc<Adapter>, baton_topology::Error> {
        let adapter = Adapter::open(path, &self.spec, max_rank)?;
        let adapter = self.adapter(adapter.id).unwrap_or(adapter.into());
        let mut adapters = self.adapters.lock().unwrap_or_else(PoisonError::into_inner);
        adapters.retain(|_, adapter| adapter.strong_count() > 0);
        adapters.insert(adapter.id, Arc::downgrade(&adapter));
        Ok(adapter)
    }

    pub(crate) fn adapter(&self, id: ContentId) -> Option<Arc<Adapter>> {
        self.adapters.lock().unwrap_or_else(PoisonError::into_inner).get(&id)?.upgrade()
    }

    fn open_draft(&self, name: &str) -> Result<Self, Error> {
        let own = &self.options;
        let options = Options {
            served_model_name: None,
            revision: None,
            speculate: Speculate::Off,
            mtp_head: None,
            draft_model: None,
            max_model_len: None,
            max_step_tokens: None,
            kv_cache_tokens: None,
            host_experts: HostExperts::Fewest,
            split: None,
            replicas: Replicas::Fixed(1),
            min_stages: None,
            memory_share: None,
            lora: LoraOptions::default(),
            language_model_only: true,
            ..own.clone()
        };
        let share = |files: &ModelFiles, _: &str, vocab, _: &Options| {
            let difference = self.text.vocabulary_difference(files, vocab)?;
            let refusal =
                |it| Error::Options(format!("{name} has another vocabulary: {it}; use a model of the same family"));
            difference.map_or(Ok(self.text.clone()), |difference| Err(refusal(difference)))
        };
        let mut draft = Self::open_with(name, Source::Local, 1, options, share)?;
        if draft.spec.encoder.is_some() {
            return Err(Error::Options(format!("{name} has an encoder; use a causal language model")));
        }
        // Unlike an option, this is only a limit: with less memory, it takes a smaller cache and is not refused.
        draft.spec.max_positions =
            draft.spec.max_positions.min(self.sizing().context()).min(own.kv_cache_tokens.unwrap_or(usize::MAX));
        Ok(draft)
    }

    /// `text` is given the model's files, its config and the size of its vocabulary.
    fn open_with(
        name: &str,
        source: Source,
        stages: usize,
        mut options: Options,
        text: impl FnOnce(&ModelFiles, &str, usize, &Options) -> Result<Arc<Text>, Error>,
    ) -> Result<Self, Error> {
        let find = || ModelFiles::find_at(name, options.revision.as_deref());
        let files = find()?;
        let mut config_text = files.config_text()?;
        if let Some(context) = options.max_model_len {
            config_text = config_for_context(config_text, context).map_err(baton_topology::Error::from)?;
        }
        if is_head_config(&config_text) {
            return Err(Error::Options(format!(
                "{name} is a head for drafts and no whole model; give it to --mtp-head"
            )));
        }
        let mut spec = ModelSpec::parse(&config_text).map_err(baton_topology::Error::from)?;
        let sentences = SentenceConfig::read(&files, &config_text);
        let sentences = if spec.has_decoder() { sentences.map_err(|error| error.to_string()) } else { Ok(sentences?) };
        let head = match &options.mtp_head {
            _ if !options.speculate.uses(DraftSource::Mtp) => None,
            None => files.assistant()?,
            named => named.clone(),
        };
        let (head, head_config) = head.as_deref().map(MtpHead::open).transpose()?.unzip();
        // The head changes no answer, so it is no part of the model's identity.
        let mut stage_config = config_text.clone();
        if let Some(head_config) = head_config.flatten() {
            let refusal = |error| Error::Options(format!("--mtp-head: {error}"));
            stage_config = config_with_head(&config_text, &head_config).map_err(refusal)?;
            spec = ModelSpec::parse(&stage_config).map_err(refusal)?;
        }
        let named = options.stages_per_replica(source, stages)?;
        let stages = named.unwrap_or(options.least_stages());
        let most = spec.most_stages();
        if !(1..=most).contains(&stages) {
            return Err(baton_topology::Error::StageCount { layers: spec.layers.len(), stages, most }.into());
        }
        let split = options.split.as_deref().map(|counts| planner::split(counts, &spec, named)).transpose()?;
        let head = head.map(|tensors| MtpHead::new(tensors, files.source(), &spec)).transpose()?;
        let text = text(&files, &config_text, spec.vocab, &options)?;
        let processor = if options.language_model_only { None } else { files.image_processor(&config_text)? };
        let checkpoint = match Checkpoint::open(files, false) {
            // A mirror may serve only whole files.
            Err(baton_topology::Error::NoRanges(_)) if source == Source::Local => Checkpoint::open(find()?, true)?,
            opened => opened?,
        };
        let pools = spec.encoder.is_none() && sentences.as_ref().is_ok_and(|it| it.pooling.is_some());
        // Some embedding models are published without their LM head.
        if pools && !spec.head.tied && !checkpoint.has(&spec, &spec.table_names()[1]) {
            stage_config = config_with_tied_head(&stage_config).map_err(baton_topology::Error::from)?;
            spec.head.tied = true;
        }
        let only_embeds = pools || !spec.has_decoder();
        if let Some(most) = sentences.as_ref().ok().and_then(|it| it.max_tokens).filter(|_| only_embeds) {
            options.max_model_len.get_or_insert(most.min(spec.max_positions));
        }
        if let Some(processor) = &processor {
            let refusal =
                |error| Error::Options(format!("the vision tower: {error}; --language-model-only leaves it out"));
            let config = config_with_vision(&stage_config, processor).map_err(refusal)?;
            let seeing = ModelSpec::parse(&config).map_err(refusal)?;
            // Many copies of these models have had their tower taken out.
            if seeing.vision.iter().any(|vision| checkpoint.has(&vision.tower, &vision.positions.name)) {
                stage_config = config;
                spec = seeing;
            }
        }
        let head_file = head.as_ref().map(|head| head.tensors.file.clone());
        let drafting = match head {
            _ if !options.speculate.uses(DraftSource::Mtp) => Drafting::None,
            Some(head) => Drafting::File { draft_vocab: head.draft_vocab.len() },
            None if spec.mtp.claimed && checkpoint.has_mtp_head(&spec) => Drafting::Native,
            None => Drafting::None,
        };
        check(&options, &spec, drafting != Drafting::None)?;
        options.host_experts.check(&spec, drafting != Drafting::None)?;
        checkpoint.check(&checkpoint.resolve(&spec), drafting)?;
        let checkpoint = if source == Source::Local { checkpoint.downloaded()? } else { checkpoint };
        let spec = checkpoint.resolve(&spec);
        let [tokenizer, template] =
            ["tokenizer.json", "chat_template.jinja"].map(|it| text.file(it).unwrap_or_default());
        let id =
            model_id(options.served_model_name.as_deref(), &[&config_text, tokenizer, template], &spec, &checkpoint)?;
        let settings = format!("{sentences:?} {processor:?} {:?}", options.chat.tool_format);
        let files = text.files.iter().filter(|(name, _)| name.ends_with("_config.json"));
        Ok(Self {
            id,
            defaults: digest(files.map(|(_, text)| text).chain([&settings])),
            options,
            text,
            draft: None,
            sentences,
            generates: !only_embeds,
            first_adapters: Vec::new(),
            adapters: Mutex::default(),
            spec,
            checkpoint,
            split,
            head_file,
            config_text: stage_config,
            drafting,
        })
    }

    pub fn sizing(&self) -> Sizing {
        let Self { id, defaults, options, spec, split, drafting, .. } = self;
        Sizing {
            id: *id,
            defaults: *defaults,
            options: options.clone(),
            spec: spec.clone(),
            split: split.clone(),
            drafting: *drafting,
        }
    }

    pub(crate) fn manifest(&self, layers: &Range<usize>) -> Manifest {
        self.checkpoint.manifest(&self.spec, layers, self.drafting)
    }

    pub(crate) fn assignment(
        &self,
        generation: Generation,
        placement: &Placement,
        stage: usize,
        stage_timeout: Duration,
    ) -> Assignment {
        let layers = &placement.stages[stage].1;
        let next = placement.stages.get(stage + 1).map(|(address, _)| address.clone());
        Assignment {
            generation,
            weights: self.manifest(layers),
            config: self.config_text.clone(),
            layers: layers.start as u32..layers.end as u32,
            quantization: self.options.quantization,
            cache_dtype: self.options.cache_dtype,
            host_experts: placement.hosted[stage].layers.iter().map(|&layer| layer as u32).collect(),
            kv_pages: placement.capacity.kv_pages as u32,
            window_pages: placement.capacity.window_pages as u32,
            state_slots: placement.capacity.state_slots as u32,
            native_mtp: self.drafting == Drafting::Native && next.is_none(),
            adapter_slots: self.options.lora.room().slots as u32,
            adapter_rank: self.options.lora.room().rank as u32,
            max_step_tokens: placement.capacity.step_tokens as u32,
            next,
            timeout_millis: stage_timeout.as_millis() as u32,
        }
    }
}

fn check(options: &Options, spec: &ModelSpec, has_head: bool) -> Result<(), Error> {
    let step_limit = step_limit(spec);
    let indivisible = spec.indivisible_rows(options.max_model_len.unwrap_or(spec.max_positions));
    let problem = match (options.max_model_len, options.kv_cache_tokens) {
        _ if spec.encoder.is_some() && (has_head || options.draft_model.is_some() || options.lora.slots > 0) => {
            "a model with an encoder takes no MTP head, draft model or LoRA adapter".into()
        }
        _ if options.max_step_tokens.is_some_and(|tokens| tokens < indivisible) => {
            let reason = match spec.encoder {
                Some(_) => "an encoder's input goes in one step",
                None => "a picture goes in one step; --language-model-only leaves pictures out",
            };
            format!("--max-num-batched-tokens must be at least {indivisible}, since {reason}")
        }
        _ if indivisible > step_limit => format!("--max-model-len can be at most {step_limit} for this model"),
        (Some(..=32), _) if spec.encoder.is_some() && spec.has_decoder() => {
            "--max-model-len must be over 32 for an encoder-decoder".into()
        }
        _ if options.speculate == Speculate::Mtp && !has_head => {
            "--speculate mtp needs an MTP head, and the checkpoint has none; name one with --mtp-head".into()
        }
        _ if options.speculate == Speculate::DraftModel && options.draft_model.is_none() => {
            "--speculate draft_model needs a --draft-model".into()
        }
        _ if options.max_step_tokens.unwrap_or(DEFAULT_STEP_TOKENS) > step_limit => {
            format!("--max-num-batched-tokens can be at most {step_limit} for this model")
        }
        (Some(length), _) if length > spec.max_positions => {
            format!("--max-model-len can be at most {}, the model's max_position_embeddings", spec.max_positions)
        }
        (Some(length), Some(tokens)) if length > tokens => "--kv-cache-tokens must be at least --max-model-len".into(),
        _ => return Ok(()),
    };
    Err(Error::Options(problem))
}

impl Supplier for Model {
    fn read(&self, file: u32, start: u64, bytes: u64, sink: Sink) -> Result<(), baton_topology::Error> {
        self.checkpoint.read(file, start, bytes, sink)
    }

    fn digest(&self, tensor: &str) -> Result<Option<Vec<u8>>, baton_topology::Error> {
        self.checkpoint.digest(tensor)
    }
}
