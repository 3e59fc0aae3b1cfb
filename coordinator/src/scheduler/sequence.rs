//! One job's tokens, and how far the stages have got with them.

use std::collections::VecDeque;

use baton_wire::{
    AdapterSlot, Command, Epoch, MAX_UNSETTLED_TOKENS, Pooling, Position, Scored, SequenceId, Span, SpanKind, Token,
};

use super::pages::PageTable;
use super::recovery::Crashes;
use super::speculation::{DraftChoice, Guess, Slot, Sources, Speculator};
use super::states::{StateLease, States};
use super::{Event, Failure, Finish, Job, Origin, Progress, Tally};

/// Lower ones are served first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn(pub u64);

pub struct Sequence {
    pub job: Job,
    /// The prompt and the committed answer. Everything on the stages can be rebuilt from these.
    pub tokens: Vec<Token>,
    pub sources: Sources,
    pub finished: bool,
    /// The most tokens that the pipeline can hold of it.
    pub context: usize,
    pub crashes: Crashes,
    /// Its place in its client's queue.
    pub turn: Turn,
    /// Its tokens that were not in the prefix cache when it joined the queue.
    pub expected_prefill: usize,
    /// What `Started` will carry, until it is sent.
    prompt_output: Option<PromptOutput>,

    // The rest describes the current run on the stages.
    pub id: SequenceId,
    pub epoch: Epoch,
    pub pages: PageTable,
    pub state: Option<StateLease>,
    pub adapter: Option<AdapterSlot>,
    /// How many tokens have been sent as prefill or found in the cache, until the run's first sample arrives.
    pub prefilled: Option<usize>,
    /// The drafts in flight, which follow `tokens`.
    ahead: VecDeque<Token>,
    /// Of each of those, with its chance of holding if those before it do.
    origins: VecDeque<(Origin, f64)>,
    pub windows_in_flight: usize,
    /// Its next window could use another draft from the draft model.
    pub wants_draft: bool,
    has_sent_params: bool,
}

#[derive(Default)]
struct PromptOutput {
    cached_tokens: Option<usize>,
    prompt_scores: Vec<Scored>,
    pooled: Vec<f32>,
}

impl Sequence {
    /// Its tokens are filled in when it first runs, so that a queue of choices shares one prompt.
    pub fn new(mut job: Job, turn: Turn) -> Self {
        let Progress { answer, crashes } = std::mem::take(&mut job.progress);
        Self {
            prompt_output: answer.is_none().then(PromptOutput::default),
            tokens: answer.map_or(Vec::new(), |answer| [&job.prompt[..], &answer].concat()),
            job,
            sources: Sources::default(),
            finished: false,
            context: usize::MAX,
            crashes,
            turn,
            expected_prefill: 0,
            id: SequenceId::default(),
            epoch: Epoch::default(),
            pages: PageTable::default(),
            state: None,
            adapter: None,
            prefilled: None,
            ahead: VecDeque::new(),
            origins: VecDeque::new(),
            windows_in_flight: 0,
            wants_draft: false,
            has_sent_params: false,
        }
    }

    pub fn known_tokens(&self) -> &[Token] {
        if self.tokens.is_empty() { &self.job.prompt } else { &self.tokens }
    }

    /// The tokens that may come from the prefix cache: not the last, whose logits are needed, nor any to be scored
    /// or pooled.
    pub fn cacheable_tokens(&self) -> &[Token] {
        let known = self.known_tokens();
        let pooling = self.job.params.as_ref().and_then(|params| params.pooling.as_ref());
        if self.needs_scores() || pooling.is_some_and(Pooling::reads_every_state) || self.job.is_only_encoded() {
            &[]
        } else {
            &known[..known.len() - 1]
        }
    }

    /// Begins a run whose first `cached` tokens are already in `pages`.
    pub fn start(&mut self, id: SequenceId, pages: PageTable, cached: usize) {
        if self.tokens.is_empty() {
            self.tokens = self.job.prompt.to_vec();
        }
        if self.id == SequenceId::default() {
            let Job { prompt, prediction, stop_tokens, sampling, .. } = &self.job;
            self.sources = Sources::new(prompt, prediction.clone(), stop_tokens.clone(), sampling.temperature > 0.0);
        }
        if let Some(prompt_output) = &mut self.prompt_output {
            prompt_output.cached_tokens.get_or_insert(cached);
        }
        self.id = id;
        self.epoch = Epoch::default();
        self.pages = pages;
        self.prefilled = Some(cached);
        self.ahead.clear();
        self.origins.clear();
        self.windows_in_flight = 0;
        self.has_sent_params = false;
    }

    /// What must go with the run's first span, the first time that it is asked for.
    pub fn take_start(&mut self) -> Option<baton_wire::SequenceStart> {
        let params =
            self.job.params.as_deref().filter(|_| !std::mem::replace(&mut self.has_sent_params, true))?.clone();
        // Logits processors see only the decoder's tokens.
        let start = self.job.inputs.decoder_start().min(self.job.prompt.len());
        let tokens = if params.logits_params.is_some() { self.tokens[start..].to_vec() } else { Vec::new() };
        Some(baton_wire::SequenceStart {
            sequence: self.id,
            params,
            tokens,
            prompt_tokens: (self.job.prompt.len() - start) as u32,
        })
    }

    pub fn unsent_prefill(&self) -> usize {
        self.prefilled.map_or(0, |sent| self.tokens.len() - sent)
    }

    pub fn is_decoding(&self) -> bool {
        self.prefilled.is_none()
    }

    /// How many more tokens the answer may have.
    pub fn room(&self) -> usize {
        (self.job.prompt.len() + self.job.max_tokens).min(self.context) - self.tokens.len()
    }

    pub fn is_cut_short(&self) -> bool {
        self.job.prompt.len() + self.job.max_tokens > self.context
    }

    /// How many more drafts may be put in flight.
    fn draft_room(&self) -> usize {
        // The log of a recurrent state may also hold the newest committed token.
        let most = if self.state.is_some() { MAX_UNSETTLED_TOKENS - 1 } else { usize::MAX };
        let before_snapshot =
            self.state.as_ref().map_or(usize::MAX, |it| it.next_milestone.saturating_sub(self.tokens.len() + 1));
        (self.room() - 1).min(most).min(before_snapshot).saturating_sub(self.ahead.len())
    }

    /// The next chunk of prefill, of at most `limit` tokens.
    pub fn chunk(&mut self, states: &mut States, limit: usize, draft_depth: u8) -> Span {
        let start = self.tokens.len() - self.unsent_prefill();
        if let Some(source) = self.job.inputs.source.filter(|_| start == 0) {
            self.prefilled = Some(source.end().min(self.tokens.len()));
            return self.span(states, 0, self.tokens[..source.tokens as usize].to_vec(), SpanKind::Encode, 0);
        }
        let snapshot = self.state.as_ref().and_then(|lease| lease.stops.front().copied());
        let end = snapshot.unwrap_or(self.tokens.len()).min(start + limit);
        self.prefilled = Some(end);
        let kind = SpanKind::Prefill { next: self.tokens.get(end).copied(), score: self.needs_scores() };
        self.span(states, start, self.tokens[start..end].to_vec(), kind, draft_depth)
    }

    /// Where the next window starts: at the last committed token, or after the windows in flight.
    pub fn window_start(&self) -> usize {
        self.tokens.len() + self.ahead.len() - usize::from(self.windows_in_flight == 0)
    }

    /// At most `limit` drafts and alternatives for that window.
    pub fn choose_drafts(
        &mut self,
        speculator: &Speculator,
        limit: usize,
        model_can_draft: bool,
        verifies_trees: bool,
    ) -> DraftChoice {
        let has_processors = self.job.params.as_ref().is_some_and(|params| params.logits_params.is_some());
        let slot = Slot {
            tokens: &self.tokens,
            reach: self.origins.iter().map(|(_, odds)| odds).product(),
            is_first: self.windows_in_flight == 0,
            limit: limit.min(self.draft_room()),
            tree_limit: if verifies_trees && !has_processors { limit } else { 0 },
            model_can_draft,
            ahead: self.ahead.make_contiguous(),
        };
        let choice = speculator.choose(&mut self.sources, &slot);
        self.wants_draft = choice.wants_more;
        choice
    }

    pub fn window(&mut self, states: &mut States, drafts: &[Guess], draft_depth: u8) -> Span {
        let start = self.window_start();
        let origin = |(position, guess): (usize, &Guess)| (Origin { source: guess.source, position }, guess.odds);
        self.origins.extend(drafts.iter().enumerate().map(origin));
        let drafts = drafts.iter().map(|guess| guess.token);
        self.ahead.extend(drafts.clone());
        self.wants_draft = false;
        self.windows_in_flight += 1;
        let committed = self.tokens.get(start).copied();
        self.span(states, start, committed.into_iter().chain(drafts).collect(), SpanKind::Window, draft_depth)
    }

    /// Takes the scores of a chunk that began at `start`. A run after pre-emption repeats those of the one before.
    pub fn add_prompt_scores(&mut self, start: usize, scores: Vec<Scored>, pooled: Vec<f32>) {
        if let Some(prompt_output) = &mut self.prompt_output {
            prompt_output.prompt_scores.truncate(start);
            prompt_output.prompt_scores.extend(scores);
            prompt_output.pooled = pooled;
        }
    }

    /// Appends samples until the answer ends. Returns whether one of them overturned a draft.
    pub fn commit(
        &mut self,
        samples: Vec<Scored>,
        speculator: &mut Speculator,
        tally: &mut Tally,
        emit: &mut impl FnMut(Event),
    ) -> bool {
        self.prefilled = None;
        self.crashes = Crashes::default();
        if let Some(PromptOutput { cached_tokens, prompt_scores, pooled }) = self.prompt_output.take() {
            emit(Event::Started { cached_tokens: cached_tokens.unwrap_or(0), prompt_scores, pooled });
        }
        let mut overturned = false;
        let mut stopped = false;
        let count = samples.len();
        for (index, scored) in samples.into_iter().enumerate().take(self.room()) {
            let token = scored.token;
            // A beam is never drafted for, and would index its whole prompt for each token.
            if self.job.beam.is_none() {
                speculator.observe_token(&mut self.sources, &self.tokens, token);
            }
            self.tokens.push(token);
            let drafted = self.ahead.pop_front_if(|draft| *draft == token).is_some();
            let rejected = if drafted { 0 } else { std::mem::take(&mut self.ahead).len() };
            let settled = self.origins.drain(..usize::from(drafted) + rejected);
            tally.drafts.extend(settled.map(|(origin, _)| (origin, drafted)));
            overturned |= rejected > 0;
            // A sample can follow a rejected draft only from an alternative's row.
            emit(Event::Token { scored, drafted: drafted || index + 1 < count, rejected });
            stopped = self.job.stop_tokens.contains(&token);
            if stopped {
                break;
            }
        }
        self.finished = stopped || self.room() == 0;
        match self.finished {
            true if stopped => emit(Event::Finished(Finish::Stop)),
            true if self.is_cut_short() => emit(Event::Failed(Failure::NoRoom)),
            true => emit(Event::Finished(Finish::Length)),
            false => {}
        }
        overturned
    }

    /// Gives up the windows in flight. The command cuts the stages back to just before the newest token.
    pub fn trim(&mut self) -> Command {
        self.epoch.0 += 1;
        self.ahead.clear();
        self.origins.clear();
        self.windows_in_flight = 0;
        Command::Trim { sequence: self.id, length: Position::at(self.tokens.len() - 1), epoch: self.epoch }
    }

    /// Committed tokens that stay out of the recurrent state: the newest, if it may have to be computed again.
    fn held_back(&self) -> usize {
        usize::from(self.state.is_some() && self.job.may_be_deferred())
    }

    fn needs_scores(&self) -> bool {
        self.job.score_prompt && self.prompt_output.is_some()
    }

    fn span(&mut self, states: &mut States, start: usize, tokens: Vec<Token>, kind: SpanKind, draft_depth: u8) -> Span {
        let end = start + tokens.len();
        let first_tentative = (self.tokens.len() - self.held_back()).clamp(start, end);
        Span {
            sequence: self.id,
            epoch: self.epoch,
            start: Position::at(start),
            state: self.state.as_mut().map(|lease| states.use_for(lease, end)),
            tokens,
            tentative: (end - first_tentative) as u32,
            alternatives: Vec::new(),
            pages: self.pages.ids().to_vec(),
            window_pages: self.pages.window().cloned(),
            inputs: self.job.inputs.of_span(start..end, self.adapter),
            kind,
            sampling: self.job.sampling,
            draft_depth,
            void: false,
        }
    }
}
