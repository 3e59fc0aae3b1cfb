//! The scheduler: a state machine with no socket and no clock. Jobs and verdicts go in; steps and events come out.
//!
//! It alone owns the KV pages and the recurrent states. Steps run in the same order on every stage, so a page freed now
//! may be used by the very next step, and nothing ever waits for a stage to confirm it.

mod adapters;
mod admission;
mod cost;
mod draft_model;
mod events;
mod fairness;
mod inheritance;
mod inputs;
mod job;
mod pages;
mod plan;
mod pool;
mod progress;
mod recovery;
mod searches;
mod sequence;
mod settings;
mod sliding;
mod speculation;
mod states;
mod tally;

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::time::Duration;

use adapters::Adapters;
use baton_wire::{Alternative, Command, Epoch, Outcome, Position, SequenceId, SpanKind, Step, StepId, Verdict};
use cost::Costs;
use draft_model::DraftModel;
pub use events::{Event, Failure, Finish, JobId};
use fairness::Turns;
pub use inheritance::Succession;
pub use inputs::Inputs;
pub use job::{BeamStep, ClientId, Job, RequestId};
use pages::Pages;
pub use progress::Progress;
use searches::Hold;
use sequence::Sequence;
pub use settings::{EncoderLimits, Settings};
pub use sliding::WindowCache;
use speculation::Speculator;
pub use speculation::{DraftSource, Prediction, Speculate};
pub(crate) use states::MAX_SNAPSHOTS;
use states::States;
pub(crate) use tally::{Origin, Tally};

/// The most steps that are ever in flight.
pub const MAX_STEPS_IN_FLIGHT: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// Held by running sequences. Pages that only the prefix cache keeps count as free.
    pub pages_used: usize,
    pub window_pages_used: usize,
    /// The share that is held of whichever kind of page is scarcer.
    pub kv_usage: f64,
    pub states_used: usize,
    /// The pages and states that they hold on the draft model's stage.
    pub draft_model_used: usize,
    pub preemptions: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("the terminal stage sent a verdict that doesn't fit its step")]
pub struct BadVerdict;

/// A step that awaits its verdict.
struct Flight {
    id: StepId,
    spans: Vec<SentSpan>,
    rows: usize,
    /// It holds windows that start with a committed token.
    decodes: bool,
    prefills: bool,
    draft_depth: u8,
    /// Stages load pieces of an adapter with it, or the first runs a picture. Its time then says nothing of its rows.
    loads: bool,
    has_picture: bool,
}

struct SentSpan {
    job: JobId,
    sequence: SequenceId,
    epoch: Epoch,
    positions: Range<usize>,
    kind: SpanKind,
    has_checkpoint: bool,
    /// It holds their pages until its verdict comes.
    alternatives: Vec<(DraftSource, Alternative)>,
}

pub struct Scheduler {
    settings: Settings,
    pages: Pages,
    states: States,
    adapters: Adapters,
    costs: Costs,
    speculator: Speculator,
    draft_model: Option<DraftModel>,
    waiting: BTreeMap<JobId, Sequence>,
    running: BTreeMap<JobId, Sequence>,
    holds: Vec<Hold>,
    turns: Turns,
    flights: VecDeque<Flight>,
    /// They ride at the head of the next step.
    commands: Vec<Command>,
    cancels: Vec<(SequenceId, Epoch)>,
    events: Vec<(JobId, Event)>,
    tally: Tally,
    steps_sent: u64,
    sequences_started: u64,
    preemptions: u64,
    may_have_suspects: bool,
    holds_suspects: bool,
    /// Whether this pipeline has been sent what grammars need.
    has_sent_vocabulary: bool,
    /// Of each kind, how many blocks the sequences held that were last interrupted.
    urgent_blocks: [usize; 3],
}

impl Scheduler {
    pub fn new(settings: Settings) -> Self {
        Self {
            pages: Pages::new(settings.kv_pages, settings.window_cache),
            states: States::new(settings.state_slots),
            adapters: Adapters::default(),
            costs: Costs::new(settings.longest_span()),
            speculator: Speculator::new(settings.speculate, settings.mtp_head, settings.draft_tokens),
            draft_model: None,
            settings,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            holds: Vec::new(),
            turns: Turns::default(),
            flights: VecDeque::new(),
            commands: Vec::new(),
            cancels: Vec::new(),
            events: Vec::new(),
            tally: Tally::default(),
            steps_sent: 0,
            sequences_started: 0,
            preemptions: 0,
            may_have_suspects: false,
            holds_suspects: false,
            has_sent_vocabulary: false,
            urgent_blocks: [0; 3],
        }
    }

    /// The first steps measure the pipeline. Once their verdicts are in, tokens have crossed the whole chain.
    pub fn is_ready(&self) -> bool {
        self.costs.next_probe().is_none()
    }

    pub fn submit(&mut self, id: JobId, mut job: Job) {
        if !job.is_shared(&self.settings) {
            // Its pages are cached all the same, for itself to find after a failover.
            job.namespace = BuildHasherDefault::<DefaultHasher>::default().hash_one((job.namespace, id));
        }
        if let Some(finish) = job.finish() {
            return self.events.push((id, Event::Finished(finish)));
        }
        self.may_have_suspects |= job.progress.crashes.make_suspect();
        self.enqueue(id, Sequence::new(job, self.turns.now()));
    }

    /// A job that was accepted for a longer context than this pipeline's runs for as long as it fits.
    fn enqueue(&mut self, id: JobId, mut sequence: Sequence) {
        sequence.context = self.settings.max_model_len;
        let cached = self.pages.lookup(&sequence.job.identity(), sequence.cacheable_tokens()).0.len();
        sequence.expected_prefill = sequence.known_tokens().len() - cached * baton_wire::PAGE_TOKENS;
        if sequence.is_cut_short() && sequence.known_tokens().len() >= sequence.context {
            self.events.push((id, Event::Failed(Failure::NoRoom)));
        } else {
            self.waiting.insert(id, sequence);
        }
    }

    /// Ends a job without another event. It may already have ended.
    pub fn abort(&mut self, id: JobId) {
        self.waiting.remove(&id);
        self.end(id);
    }

    /// Takes the verdict of the oldest step in flight, which came `round_trip` after that step was sent.
    pub fn on_verdict(&mut self, verdict: Verdict, round_trip: Duration) -> Result<(), BadVerdict> {
        let flight = self.flights.pop_front().filter(|flight| flight.id == verdict.step).ok_or(BadVerdict)?;
        let is_probe = !self.is_ready();
        if !is_probe && verdict.outcomes.len() != flight.spans.len() {
            return Err(BadVerdict);
        }
        if flight.rows > 0 && !flight.loads && !flight.has_picture && !verdict.outcomes.contains(&Outcome::Void) {
            self.costs.observe(flight.rows, &verdict, round_trip);
        }
        if !is_probe && !flight.prefills {
            let seconds = self.costs.period(flight.rows);
            self.speculator.observe_step(seconds, flight.spans.len(), flight.draft_depth, verdict.draft_micros);
        }
        self.speculator.drop_plan();
        self.events.reserve(flight.spans.len());
        let mut result = Ok(());
        for (mut span, outcome) in flight.spans.into_iter().zip(verdict.outcomes) {
            result = result.and_then(|()| self.settle(&mut span, outcome));
            span.alternatives.iter().for_each(|(_, alternative)| self.pages.release_spare(alternative));
        }
        result
    }

    /// Begins to use a draft model, whose stage holds nothing yet. Both models have the first `vocab` tokens.
    pub fn attach_draft_model(&mut self, settings: Settings, vocab: usize) {
        self.draft_model = Some(DraftModel::new(settings, vocab));
    }

    /// Its stage has been lost. Jobs go on without it.
    pub fn detach_draft_model(&mut self) {
        self.draft_model = None;
        self.speculator.drop_plan();
    }

    /// Whether there is one, and it has been measured.
    pub fn has_draft_model(&self) -> bool {
        self.draft_model.as_ref().is_some_and(|model| model.costs().is_some())
    }

    /// The step to send to its stage, if there is one, once [`next_step`](Self::next_step) has returned `None`.
    pub fn take_draft_step(&mut self) -> Option<Step> {
        self.draft_model.as_mut()?.take_step()
    }

    /// That step is taking too long. No window waits for drafts until it is back.
    pub fn stop_waiting_for_drafts(&mut self) {
        self.draft_model.iter_mut().for_each(DraftModel::stop_waiting);
    }

    pub fn on_draft_verdict(&mut self, verdict: Verdict, round_trip: Duration) -> Result<(), BadVerdict> {
        if self.has_draft_model() {
            self.speculator.observe_model_step(round_trip.as_secs_f64());
        } else {
            self.speculator.drop_plan();
        }
        self.draft_model.as_mut().ok_or(BadVerdict)?.on_verdict(&mut self.running, verdict, round_trip)
    }

    /// What has happened to jobs since the last call.
    pub fn take_events(&mut self) -> Vec<(JobId, Event)> {
        std::mem::take(&mut self.events)
    }

    /// Epochs whose windows in flight are void. Telling the stages saves work, and nothing depends on it.
    pub fn take_cancels(&mut self) -> Vec<(SequenceId, Epoch)> {
        std::mem::take(&mut self.cancels)
    }

    /// What has been counted since the last call.
    pub(crate) fn take_tally(&mut self) -> Tally {
        std::mem::take(&mut self.tally)
    }

    /// The jobs in the step whose verdict is next.
    pub(crate) fn oldest_flight(&self) -> impl Iterator<Item = JobId> {
        self.flights.front().into_iter().flat_map(|flight| &flight.spans).map(|span| span.job)
    }

    pub fn load(&self) -> Load {
        let [pages_used, window_pages_used] = self.pages.used();
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages_used,
            window_pages_used,
            kv_usage: self.pages.usage(),
            states_used: self.states.used(),
            draft_model_used: self.draft_model.as_ref().map_or(0, DraftModel::held),
            preemptions: self.preemptions,
        }
    }

    fn settle(&mut self, span: &mut SentSpan, outcome: Outcome) -> Result<(), BadVerdict> {
        let current = |sequence: &&mut Sequence| (sequence.id, sequence.epoch) == (span.sequence, span.epoch);
        let Some(sequence) = self.running.get_mut(&span.job).filter(current) else { return Ok(()) };
        let (scores, samples, drafts, pooled) = match outcome {
            Outcome::Done { scores, samples, drafts, pooled } => (scores, samples, drafts, pooled),
            // A window is only ever void after a mismatch, and that raised the epoch.
            Outcome::Void => return Err(BadVerdict),
            Outcome::NotFinite | Outcome::Stuck(_) => {
                let failure =
                    if let Outcome::Stuck(reason) = outcome { Failure::Stuck(reason) } else { Failure::NotFinite };
                self.events.push((span.job, Event::Failed(failure)));
                self.end(span.job);
                return Ok(());
            }
        };
        let expected = match span.kind {
            SpanKind::Prefill { next: Some(_), .. } | SpanKind::Encode => 0..=0,
            SpanKind::Prefill { next: None, .. } => 1..=1,
            SpanKind::Window => 1..=span.positions.len(),
        };
        let is_deferred = samples.is_empty() && !expected.contains(&0) && sequence.job.may_be_deferred();
        if !is_deferred && !expected.contains(&samples.len()) {
            return Err(BadVerdict);
        }

        sequence.add_prompt_scores(span.positions.start, scores, pooled);
        let kept = span.kind.kept(span.positions.len(), samples.len());
        let mut has_branched = false;
        for (source, alternative) in &mut span.alternatives {
            let is_accepted = alternative.is_accepted(&samples);
            self.tally.alternatives.push((*source, is_accepted));
            if is_accepted {
                Pages::adopt(&mut sequence.pages, span.positions.start + alternative.offset as usize, alternative);
                has_branched = true;
            }
        }
        if span.has_checkpoint && kept == span.positions.len() && !has_branched {
            self.commands.push(Command::Retire { sequence: sequence.id, start: Position::at(span.positions.start) });
        }
        sequence.windows_in_flight -= usize::from(span.kind == SpanKind::Window);
        if is_deferred {
            // Its next window computes the newest token again, and asks for the same sample.
            sequence.prefilled = None;
            self.tally.deferrals += 1;
            self.cancels.extend((sequence.windows_in_flight > 0).then_some((sequence.id, sequence.epoch)));
            self.commands.push(sequence.trim());
        } else if !samples.is_empty() || sequence.job.is_only_encoded() {
            let mut emit = |event| self.events.push((span.job, event));
            let overturned = sequence.commit(samples, &mut self.speculator, &mut self.tally, &mut emit);
            if !drafts.is_empty() {
                sequence.sources.mtp = drafts.into_iter().collect();
            }
            if !sequence.finished && (overturned || kept < span.positions.len()) {
                self.cancels.extend((sequence.windows_in_flight > 0).then_some((sequence.id, sequence.epoch)));
                self.commands.push(sequence.trim());
            }
        }
        // The newest token is committed, but its slot is either empty or holds a rejected draft.
        let computed =
            (span.positions.start + kept).max(sequence.job.inputs.decoder_start()).min(sequence.tokens.len());
        if !sequence.job.is_only_encoded() {
            self.pages.publish(&mut sequence.pages, &sequence.tokens[..computed]);
        }
        if sequence.finished && sequence.job.beam.is_some() && sequence.state.is_none() {
            self.pages.leave_tail(&sequence.pages, &sequence.tokens[..computed]);
        }
        if let Some(lease) = &mut sequence.state {
            self.states.publish(lease, computed, sequence.pages.prefix());
        }
        self.pages.slide(&mut sequence.pages, (span.positions.start + kept).min(sequence.tokens.len() - 1));
        if sequence.finished {
            self.holds.extend(Hold::after(sequence));
            self.end(span.job);
        }
        Ok(())
    }

    fn end(&mut self, id: JobId) {
        if let Some(sequence) = self.running.get(&id).filter(|sequence| !sequence.job.is_shared(&self.settings)) {
            self.pages.unpublish(&sequence.pages);
        }
        self.release(id);
    }

    /// Takes a running sequence off the stages and frees its pages.
    fn release(&mut self, id: JobId) -> Option<Sequence> {
        let mut sequence = self.running.remove(&id)?;
        self.cancels.extend((sequence.windows_in_flight > 0).then_some((sequence.id, sequence.epoch)));
        self.commands.push(Command::Release { sequence: sequence.id });
        self.draft_model.iter_mut().for_each(|model| model.release(id));
        self.pages.release(std::mem::take(&mut sequence.pages));
        if let Some(lease) = sequence.state.take() {
            self.states.release(lease);
        }
        Some(sequence)
    }

    /// Sends a running sequence back to the queue, from which it returns as a longer prompt.
    fn preempt(&mut self, id: JobId) {
        if let Some(sequence) = self.release(id) {
            self.preemptions += 1;
            self.enqueue(id, sequence);
        }
    }

    fn new_sequence_id(&mut self) -> SequenceId {
        self.sequences_started += 1;
        SequenceId(self.sequences_started)
    }
}
