//! A stage's share of the model, and how one step runs through it. It has no socket and no thread of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use baton_kernels::{Backend, Limits, MAX_EXPERTS};
use baton_model::{ModelSpec, Rank};
use baton_topology::{MtpHead, TensorFile, Weights};
use baton_wire::{
    Assignment, BlockKind, Command, Labels, PAGE_TOKENS, SequenceStart, Span, SpanKind, StageTime, Step, Verdict,
};

use crate::blocks::{Caches, Copying, ShardBytes};
use crate::decoding::assistant::Assistant;
use crate::decoding::drafter::Drafter;
use crate::decoding::pooling::Pooler;
use crate::decoding::terminal::Terminal;
use crate::decoding::verdict::{Awaited, Heads};
use crate::model::caches;
use crate::model::followers::Followers;
use crate::model::layouts::StepLayouts;
use crate::model::loader::Loader;
use crate::model::shards::{AdapterChanges, Identity};
use crate::model::stopwatch::micros_since;
use crate::model::trunk::Trunk;
use crate::runtime::check::{MAX_STEP_PAGES, check};
use crate::{Error, Ledger, Shards, Watchdog, require};

/// What a step becomes.
#[derive(Debug)]
pub enum Output {
    Forward(Step),
    Verdict(Verdict),
}

/// A step that has been started, and whose results are still on their way from the device.
struct Started {
    step: Step,
    /// On the terminal stage, once all the steps before it have finished.
    awaited: Option<Awaited>,
    arrival: Instant,
    start: Instant,
}

pub struct Executor<B: Backend> {
    /// First, so that it drops first: the followers may be waiting for its back end.
    trunk: Trunk<B>,
    followers: Followers<B>,
    identity: Option<Identity>,
    spec: ModelSpec,
    assignment: Assignment,
    embedding_name: String,
    ledger: Ledger,
    watchdog: Watchdog,
    started: VecDeque<Started>,
    last_finish: Instant,
    /// The terminal stage has one of these two.
    heads: Option<Heads<B>>,
    pooler: Option<Pooler<B>>,
}

impl<B: Backend> Executor<B> {
    /// Gives `shards` that have loaded `assignment` their caches, and the terminal stage its heads.
    pub fn new(
        shards: Shards<B>,
        assignment: &Assignment,
        weights: &Weights,
        mtp_head: Option<TensorFile>,
        ledger: Ledger,
        watchdog: Watchdog,
    ) -> Result<Self, Error> {
        let Shards { mut all, identity } = shards;
        let spec = ModelSpec::assigned(assignment)?;
        let is_terminal = assignment.layers.end as usize == spec.layers.len();
        let table_names = spec.table_names();
        let drafts = mtp_head.is_some() || assignment.native_mtp;
        require(
            !drafts || (is_terminal && all[0].tables.contains_key(&table_names[0])),
            "an MTP head for a stage that can't use it",
        )?;
        let mtp_head = mtp_head.map(|file| MtpHead::new(file, &assignment.weights.model, &spec)).transpose()?;

        let rank = spec.rank(0, all.len())?;
        let limits = limits(&spec, assignment, drafts);
        let mut trunk = Trunk::new(all.remove(0), &spec, rank, assignment, mtp_head.as_ref())?;
        let lookup = &mut |name: &str| match &mtp_head {
            Some(head) if name.starts_with("mtp.") => Ok(head.find(name)?),
            _ => Ok(weights.find(name)?),
        };
        let host = trunk.shard.host;
        let loader =
            &mut Loader { backend: &mut trunk.shard.backend, spec: &spec, assignment, rank: Rank::ONLY, lookup };
        let capacity = assignment.max_step_tokens as usize;
        let terminal = (is_terminal && spec.has_decoder()).then(|| Terminal::load(loader, capacity)).transpose()?;
        let pooler = (is_terminal && !spec.has_decoder()).then(|| Pooler::load(loader, capacity)).transpose()?;
        let vocab = mtp_head.as_ref().map(|head| &head.draft_vocab[..]);
        let has_layer = drafts && spec.mtp.assistant.is_none();
        let drafter =
            has_layer.then(|| Drafter::load(loader, vocab, &table_names[1], host, 2 * capacity)).transpose()?;
        let assistant = spec.mtp.assistant.as_ref().zip(mtp_head.as_ref()).map(|(assistant, head)| {
            let lookup = &mut |name: &str| Ok(head.tensors.find(name)?);
            let backend = &mut trunk.shard.backend;
            let loader = &mut Loader { backend, spec: &assistant.model, assignment, rank: Rank::ONLY, lookup };
            Assistant::load(loader, assistant, &spec)
        });
        let assistant = assistant.transpose()?;
        trunk.shard.backend.reserve(limits)?;
        let followers = Followers::start(all, &spec, assignment, mtp_head.as_ref(), limits)?;
        let assignment = assignment.clone();
        let started = VecDeque::new();
        let last_finish = Instant::now();
        Ok(Self {
            trunk,
            followers,
            identity,
            spec,
            assignment,
            embedding_name: table_names[0].clone(),
            ledger,
            watchdog,
            started,
            last_finish,
            heads: terminal.map(|terminal| Heads { terminal, drafter, assistant, table_names }),
            pooler,
        })
    }

    /// The shards with their weights and caches, unless a device has failed.
    pub fn unload(mut self) -> Option<Shards<B>> {
        while !self.is_idle() {
            self.finish().ok()?;
        }
        let others = self.followers.stop()?;
        self.trunk.shard.last_head = self.heads.and_then(|heads| heads.drafter).map(|drafter| drafter.head);
        Some(Shards {
            all: [self.trunk.into_shard().ok()?].into_iter().chain(others).collect(),
            identity: self.identity,
        })
    }

    /// Whether a step might be started before the last has finished. The host's work then overlaps the device's.
    pub fn has_room(&self) -> bool {
        // Experts on the host make a step wait in the middle of its layers.
        self.started.len() < if B::QUEUES_WORK && self.assignment.host_experts.is_empty() { 2 } else { 1 }
    }

    /// Whether this one may be.
    pub fn admits(&self, next: &Step) -> bool {
        let allows = |last: &Started| last.awaited.as_ref().is_some_and(|awaited| awaited.admits(&last.step, next));
        let changes_adapters =
            !next.adapter_pieces.is_empty() || next.commands.iter().any(|it| matches!(it, Command::DropAdapter(_)));
        self.has_room()
            && (self.is_idle() || !changes_adapters)
            && (self.heads.is_none() || self.started.iter().all(allows))
    }

    pub fn is_idle(&self) -> bool {
        self.started.is_empty()
    }

    /// Whether [`finish`](Self::finish) would return at once.
    pub fn can_finish(&self) -> bool {
        let backend = &self.trunk.shard.backend;
        if self.heads.is_some() { backend.samples_are_done() } else { backend.download_is_done() }
    }

    /// Starts a step that reached this stage at `arrival`, if it [`admits`](Self::admits) it.
    pub fn start(&mut self, mut step: Step, arrival: Instant) -> Result<(), Error> {
        let start = Instant::now();
        let [encoded, decoded] = self.trunk.received_rows(&self.spec, check(&step, &self.spec, &self.assignment)?);
        let width = self.trunk.rows.received_width();
        require(step.activations.len() == (encoded + decoded) * width, "the wrong number of activations")?;
        self.open(&step)?;
        self.change_adapters(&mut step)?;
        let is_carried = |span: &Span| decoded > 0 && !span.void && span.kind != SpanKind::Encode;
        let carried: Vec<_> = step.spans.iter().map(|span| if is_carried(span) { span.rows() } else { 0 }).collect();
        let folds = self.ledger.enter(&step.commands, &mut step.spans)?;
        let live: Vec<_> = step.spans.iter().filter(|span| !span.void).collect();
        let layouts = Arc::new(StepLayouts::new(&live, folds));

        self.watchdog.stepping(layouts.rows());
        // Shards must all wait for their devices at the same points, so one can't time its kernels.
        if step.timings.is_some() && !(B::QUEUES_WORK && self.trunk.is_sharded) {
            self.trunk.rows.stopwatch.start();
        }
        drop_void_rows(&mut step.activations, encoded * width, &step.spans, &carried, width);
        self.trunk.enter(&self.spec, &self.embedding_name, &layouts, &step.activations);
        self.insert_picture(&mut step.spans, layouts.rows());
        if self.trunk.is_sharded {
            // This may make a graph, which must not happen while the followers' cards wait for this one.
            self.trunk.shard.backend.submit()?;
        }
        self.followers.forward(&layouts);
        self.trunk.forward(&layouts, || self.watchdog.tick())?;

        let Trunk { shard, encoder, .. } = &mut self.trunk;
        match (&self.heads, self.pooler.as_mut().zip(encoder.as_ref())) {
            (Some(_), _) => shard.backend.submit()?,
            (_, Some((pooler, encoder))) => {
                pooler.start(&mut shard.backend, &encoder.rows.stream.residual, &step.spans)
            }
            _ => self.trunk.send(&layouts),
        }
        if let Some(timings) = step.timings.as_mut().filter(|_| self.heads.is_none()) {
            timings.extend(self.trunk.rows.stopwatch.stop(step.times.len()));
        }
        self.started.push_back(Started { step, awaited: None, arrival, start });
        self.advance()
    }

    /// Takes this stage's pieces out of the step.
    fn change_adapters(&mut self, step: &mut Step) -> Result<(), Error> {
        let dropped = |command: &Command| if let Command::DropAdapter(slot) = command { Some(*slot) } else { None };
        let dropped: Vec<_> = step.commands.iter().filter_map(dropped).collect();
        let pieces: Vec<_> =
            step.adapter_pieces.extract_if(.., |(_, it)| self.assignment.layers.contains(&it.layer)).collect();
        if dropped.is_empty() && pieces.is_empty() {
            return Ok(());
        }
        let changes = Arc::new(AdapterChanges { dropped, pieces });
        let others = self.followers.change_adapters(&changes);
        // Allocating waits for a device, so no rank may begin the step while another is still at it.
        self.watchdog.upkeep(|| [self.trunk.shard.change_adapters(&changes)].into_iter().chain(others).collect())
    }

    /// Takes any picture out of the spans, which have so many `rows`, and through the vision tower.
    fn insert_picture(&mut self, spans: &mut [Span], rows: usize) {
        let mut first_row = 0;
        for span in spans.iter_mut().filter(|span| !span.void) {
            if let Some((picture, vision)) = span.inputs.picture.take().zip(self.spec.vision.as_ref()) {
                let own = picture.positions();
                let shown = span.positions().zip(first_row..).filter(|(position, _)| own.contains(position));
                let pairs: Vec<_> = shown.map(|(position, row)| (position - own.start, row)).collect();
                self.watchdog.stepping(own.len() * vision.merge * vision.merge);
                self.trunk.insert(&picture, &pairs, rows, || self.watchdog.tick());
            }
            first_row += span.rows();
        }
    }

    /// On the terminal stage, takes the oldest step as far as its last wait, after which another may be admitted.
    pub fn advance(&mut self) -> Result<(), Error> {
        if let (Some(heads), Some(Started { step, awaited: awaited @ None, .. })) =
            (&mut self.heads, self.started.front_mut())
        {
            *awaited = Some(heads.begin(step, &mut self.trunk, &self.followers, &self.ledger, &self.watchdog)?);
        }
        Ok(())
    }

    /// Waits for the oldest step that was started. Panics if it [`is_idle`](Self::is_idle).
    pub fn finish(&mut self) -> Result<Output, Error> {
        self.advance()?;
        let Started { step, awaited, arrival, start } = self.started.pop_front().expect("no step was started");
        self.watchdog.tick();
        let mut output = match self.heads.as_mut().zip(awaited) {
            Some((heads, awaited)) => Output::Verdict(heads.end(step, awaited, &mut self.trunk, &self.ledger)?),
            None => {
                let activations = self.trunk.shard.backend.finish_download()?;
                match self.pooler.as_ref().map(|pooler| pooler.outcomes(&step, &activations)) {
                    Some(outcomes) => {
                        let timings = step.timings.unwrap_or_default();
                        Output::Verdict(Verdict {
                            step: step.id,
                            outcomes,
                            times: step.times,
                            draft_micros: 0,
                            timings,
                        })
                    }
                    None => Output::Forward(Step { activations, ..step }),
                }
            }
        };
        let (Output::Forward(Step { times, .. }) | Output::Verdict(Verdict { times, .. })) = &mut output;
        self.watchdog.step_done(self.trunk.shard.backend.graph_counts());
        let begun = start.max(std::mem::replace(&mut self.last_finish, Instant::now()));
        times.push(StageTime { compute_micros: micros_since(begun), held_micros: micros_since(arrival) });
        Ok(output)
    }

    /// Logs the labels of the sequences that begin, and on the terminal stage takes in their parameters.
    fn open(&mut self, step: &Step) -> Result<(), Error> {
        for SequenceStart { sequence, params, .. } in
            step.sequence_starts.iter().filter(|it| it.params.labels != Labels::default())
        {
            let request_id = params.labels.request_id.as_deref();
            let traceparent = params.labels.traceparent.as_deref();
            let layers = &self.assignment.layers;
            tracing::info!(request_id, traceparent, "sequence {} begins on layers {layers:?}", sequence.0);
        }
        // This may index a whole vocabulary for grammars.
        self.heads.as_mut().map_or(Ok(()), |heads| self.watchdog.upkeep(|| heads.terminal.requests.enter(step)))
    }
}

impl<B: Backend> Caches for Executor<B> {
    fn kinds(&mut self) -> Vec<(u32, BlockKind)> {
        let head = self.heads.as_mut().and_then(|heads| heads.drafter.as_mut()).map(|drafter| &mut drafter.head);
        caches::kinds(self.trunk.shard.layers.iter_mut(), head)
    }

    fn copy(&mut self, copying: Arc<Copying>) -> Result<Vec<ShardBytes>, Error> {
        let drafter = self.heads.as_mut().and_then(|heads| heads.drafter.as_mut());
        if let Some(drafter) = drafter.filter(|drafter| drafter.head.index == copying.layer as usize) {
            return Ok(vec![caches::copy(&mut self.trunk.shard.backend, Some(drafter.head.caches()), 0, &copying)?]);
        }
        let others = self.followers.copy(&copying);
        [self.trunk.shard.copy(0, &copying)].into_iter().chain(others).collect()
    }
}

/// The most that a step which passes the checks can ask of a back end.
fn limits(spec: &ModelSpec, assignment: &Assignment, drafts: bool) -> Limits {
    let tokens = assignment.max_step_tokens as usize;
    let span_pages =
        (spec.max_positions + usize::from(u8::MAX)).div_ceil(PAGE_TOKENS).min(assignment.kv_pages as usize);
    // The MTP head adds up to one row to each span.
    let rows = tokens * if drafts { 2 } else { 1 };
    let for_host = if assignment.host_experts.is_empty() { 0 } else { rows * spec.hidden.max(MAX_EXPERTS + 1) };
    let vision = spec.vision.as_ref().filter(|_| assignment.layers.start == 0);
    let patches = vision.map_or(0, |vision| vision.max_patches());
    let for_tower = vision.map_or(0, |vision| patches * vision.tower.hidden.max(3 * vision.patch * vision.patch));
    let adapters = assignment.adapter_slots as usize;
    Limits {
        rows: rows.max(patches),
        pages: (tokens * span_pages).max(patches).min(MAX_STEP_PAGES),
        transfer: (tokens * spec.link_width()).max(for_host).max(for_tower),
        part: tokens * spec.hidden,
        picks: tokens * Limits::TOP_PICK.max(u8::MAX.into()),
        // A layer has queries, gates, keys, values, their output and the three of its MLP.
        adapted: [8 * assignment.layers.len() * usize::from(adapters > 0), adapters],
    }
}

/// Removes the rows of spans that arrived with `carried` rows, from `start` on, and were voided here.
fn drop_void_rows(activations: &mut Vec<f32>, mut start: usize, spans: &[Span], carried: &[usize], width: usize) {
    for (span, rows) in spans.iter().zip(carried) {
        if span.void {
            activations.drain(start..start + rows * width);
        } else {
            start += rows * width;
        }
    }
}

#[cfg(test)]
mod tests;
