//! The scheduler's side of a draft model: a smaller model that runs each sequence a little ahead, on a stage of its own.
//!
//! That stage is an ordinary one with all the layers, and has its own pages and states. It gets one step at a time. Each
//! span is a chunk of prefill that ends with the sequence's newest draft, and its sample is the next draft.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use baton_wire::{
    Command, Draft, Epoch, MAX_UNSETTLED_TOKENS, Outcome, Position, Sampling, SequenceId, Span, SpanKind, Step, StepId,
    Token, Verdict,
};

use super::admission::allocate;
use super::cost::Costs;
use super::pages::{PageTable, Pages};
use super::plan::probe_span;
use super::sequence::Sequence;
use super::speculation::ModelUse;
use super::states::{StateLease, States};
use super::{BadVerdict, JobId, Settings};

/// No window waits for a sequence that has more committed tokens than this still to be computed here.
const MOST_BEHIND: usize = 32;

/// The rows that such sequences get in a step that others wait for.
const CATCH_UP_ROWS: usize = 16;

/// The most drafts that a chain may have. A recurrent state's log may also hold as many that are committed already.
const MOST_AHEAD: usize = 64;
const MOST_AHEAD_OF_STATE: usize = MAX_UNSETTLED_TOKENS / 2;

/// A prompt is computed here only if that takes at most this share of what its longest answer would without drafts.
const PROMPT_SHARE: f64 = 0.3;

/// One sequence, as the draft model's stage has it.
struct Follower {
    id: SequenceId,
    epoch: Epoch,
    pages: PageTable,
    state: Option<StateLease>,
    /// It has been sent so many committed tokens, and then these others.
    settled: usize,
    tentative: Vec<Token>,
    /// The spans that those came in.
    checkpoints: VecDeque<Range<usize>>,
}

impl Follower {
    fn sent(&self) -> usize {
        self.settled + self.tentative.len()
    }

    /// How many of its tokens are committed by now, and where its next span must start.
    fn standing(&self, sequence: &Sequence) -> (usize, usize) {
        let expected = sequence.tokens[self.settled..].iter().copied().chain(sequence.sources.model.tokens());
        let agreed = self.settled + self.tentative.iter().zip(expected).take_while(|(sent, due)| *sent == due).count();
        let settled = agreed.min(sequence.tokens.len());
        // A Trim commits all that it leaves, so it may leave no draft.
        (settled, if agreed == self.sent() { agreed } else { settled })
    }

    /// Retires what has been committed, and trims what has failed.
    fn settle(&mut self, sequence: &Sequence, commands: &mut Vec<Command>) {
        let (settled, start) = self.standing(sequence);
        self.tentative.drain(..settled - self.settled);
        self.settled = settled;
        if start < self.sent() {
            self.epoch.0 += 1;
            self.tentative.clear();
            self.checkpoints.clear();
            commands.push(Command::Trim { sequence: self.id, length: Position::at(start), epoch: self.epoch });
        }
        while let Some(span) = self.checkpoints.pop_front_if(|span| span.end <= settled) {
            commands.push(Command::Retire { sequence: self.id, start: Position::at(span.start) });
        }
    }
}

/// The step that awaits its verdict.
struct DraftFlight {
    id: StepId,
    jobs: Vec<(JobId, SequenceId)>,
    rows: usize,
    is_late: bool,
}

pub struct DraftModel {
    settings: Settings,
    /// The tokens that both models have. The rest is padding.
    vocab: usize,
    pages: Pages,
    states: States,
    costs: Costs,
    /// `None` for a job that has been given up.
    followers: BTreeMap<JobId, Option<Follower>>,
    /// No more fit until one is released.
    is_full: bool,
    commands: Vec<Command>,
    flight: Option<DraftFlight>,
    unsent: Option<Step>,
    steps_sent: u64,
    sequences_started: u64,
}

/// The position of the next draft that the draft model could make for it.
fn tip(sequence: &Sequence) -> usize {
    sequence.tokens.len() + sequence.sources.model.length()
}

impl DraftModel {
    pub fn new(settings: Settings, vocab: usize) -> Self {
        Self {
            pages: Pages::new(settings.kv_pages, settings.window_cache),
            states: States::new(settings.state_slots),
            costs: Costs::new(settings.longest_span()),
            settings,
            vocab,
            followers: BTreeMap::new(),
            is_full: false,
            commands: Vec::new(),
            flight: None,
            unsent: None,
            steps_sent: 0,
            sequences_started: 0,
        }
    }

    /// Once it has been measured.
    pub fn costs(&self) -> Option<&Costs> {
        self.costs.next_probe().is_none().then_some(&self.costs)
    }

    /// The pages and states that sequences hold.
    pub fn held(&self) -> usize {
        self.pages.used().iter().sum::<usize>() + self.states.used()
    }

    pub fn take_step(&mut self) -> Option<Step> {
        self.unsent.take()
    }

    pub fn stop_waiting(&mut self) {
        self.flight.iter_mut().for_each(|flight| flight.is_late = true);
    }

    /// Whether the job's next draft is being made, or would be in the next step if it were wanted.
    pub fn can_draft(&self, id: JobId, sequence: &Sequence) -> bool {
        let Some(Some(follower)) = self.followers.get(&id) else { return false };
        let start = follower.standing(sequence).1;
        let is_under_way = || self.flight.as_ref().is_some_and(|flight| flight.jobs.contains(&(id, follower.id)));
        self.flight.as_ref().is_none_or(|flight| !flight.is_late)
            && self.has_room_ahead(sequence)
            && start + MOST_BEHIND >= sequence.tokens.len()
            && (start < tip(sequence) || is_under_way())
    }

    fn has_room_ahead(&self, sequence: &Sequence) -> bool {
        let most = if self.settings.state_slots > 0 { MOST_AHEAD_OF_STATE } else { MOST_AHEAD };
        sequence.sources.model.length() < most.min(sequence.room() - 1) && tip(sequence) <= self.settings.max_model_len
    }

    /// Makes the next step, if the stage is free and has work. Returns whether it gave a job up for lack of pages.
    /// `round` is the time that the pipeline needs for a token without drafts.
    pub fn advance(&mut self, running: &BTreeMap<JobId, Sequence>, usage: ModelUse, round: f64) -> bool {
        if self.flight.is_some() {
            return false;
        }
        if let Some(rows) = self.costs.next_probe() {
            let sequence = self.new_sequence_id();
            self.launch(Vec::new(), vec![probe_span(&self.settings, sequence, rows)]);
            self.commands.push(Command::Release { sequence });
            return false;
        }
        let (served, depth) = match usage {
            ModelUse::None => (0, 0),
            ModelUse::Trial => (1, 1),
            ModelUse::Depth(depth) => (usize::MAX, depth),
        };
        let mut due = Vec::new();
        let hopeful = running.iter().filter(|(id, _)| !matches!(self.followers.get(id), Some(None)));
        for (&id, sequence) in hopeful.take(served).collect::<Vec<_>>() {
            self.admit(id, sequence, round);
            let Some(Some(follower)) = self.followers.get(&id) else { continue };
            let start = follower.standing(sequence).1;
            let is_behind = start + MOST_BEHIND < sequence.tokens.len();
            let is_next = sequence.windows_in_flight == 0 || usage == ModelUse::Trial;
            let is_wanted = sequence.wants_draft || (is_next && sequence.sources.model.length() < depth);
            if (is_wanted || is_behind) && start < tip(sequence) && self.has_room_ahead(sequence) {
                due.push((is_behind, !sequence.wants_draft, id, tip(sequence) - start));
            }
        }
        due.sort_unstable();
        let backlog = due.iter().map(|(.., rows)| rows).sum();
        let is_awaited = due.first().is_some_and(|(is_behind, ..)| !is_behind);
        let mut spare_rows =
            if is_awaited || backlog == 0 { CATCH_UP_ROWS } else { self.costs.chunk_size(backlog, true) };
        let mut room = self.settings.max_step_tokens;
        let mut jobs = Vec::new();
        let mut spans = Vec::new();
        let mut gave_up = false;
        for (is_behind, _, id, _) in due {
            let limit = if is_behind { room.min(spare_rows) } else { room };
            if limit == 0 {
                break;
            }
            let Some(span) = self.span(id, &running[&id], limit) else {
                self.give_up(id);
                gave_up = true;
                continue;
            };
            room -= span.tokens.len();
            spare_rows -= if is_behind { span.tokens.len() } else { 0 };
            jobs.push((id, span.sequence));
            spans.push(span);
        }
        // Releases wait for company unless none is coming.
        if !spans.is_empty() || (running.is_empty() && !self.commands.is_empty()) {
            self.launch(jobs, spans);
        }
        gave_up
    }

    fn admit(&mut self, id: JobId, sequence: &Sequence, round: f64) {
        if self.is_full || self.followers.contains_key(&id) {
            return;
        }
        let Settings { state_slots, max_model_len, prefix_cache, .. } = self.settings;
        let cached = self.pages.lookup(&sequence.job.identity(), sequence.cacheable_tokens()).0.len();
        let prefill = sequence.tokens.len() - cached * baton_wire::PAGE_TOKENS;
        let is_too_dear = self.costs.latency(prefill) > PROMPT_SHARE * round * sequence.room() as f64;
        if sequence.tokens.len() >= max_model_len || sequence.room() < 3 || is_too_dear {
            self.followers.insert(id, None);
            return;
        }
        let states = (state_slots > 0).then_some(&mut self.states);
        let housed = match states.as_ref().is_some_and(|states| states.used() == state_slots) {
            true => None,
            false => allocate(sequence, &mut self.pages, states, 0, prefix_cache || sequence.job.has_siblings),
        };
        let Some((pages, state, settled)) = housed else {
            self.is_full = true;
            return;
        };
        let follower = Follower {
            id: self.new_sequence_id(),
            epoch: Epoch::default(),
            pages,
            state,
            settled,
            tentative: Vec::new(),
            checkpoints: VecDeque::new(),
        };
        self.followers.insert(id, Some(follower));
    }

    /// At most `limit` of the tokens that the job's next draft needs, unless there is no page for any.
    fn span(&mut self, id: JobId, sequence: &Sequence, limit: usize) -> Option<Span> {
        let follower = self.followers.get_mut(&id)?.as_mut()?;
        follower.settle(sequence, &mut self.commands);
        let start = follower.sent();
        let snapshot = follower.state.as_ref().and_then(|lease| lease.stops.front().copied());
        let end = snapshot.unwrap_or(tip(sequence)).min(start + limit);
        let end = end.min(self.pages.grow(&mut follower.pages, end));
        if end <= start {
            return None;
        }
        let committed = sequence.tokens.len().clamp(start, end);
        let all = sequence.tokens.iter().copied().chain(sequence.sources.model.tokens());
        let mut rest = all.skip(start);
        let tokens: Vec<_> = rest.by_ref().take(end - start).collect();
        follower.settled += committed - start;
        follower.tentative.extend(&tokens[committed - start..]);
        follower.checkpoints.extend((committed < end).then_some(start..end));
        let known = |token: Token| if (token.0 as usize) < self.vocab { token } else { Token(0) };
        Some(Span {
            sequence: follower.id,
            epoch: follower.epoch,
            start: Position::at(start),
            tokens: tokens.into_iter().map(known).collect(),
            tentative: (end - committed) as u32,
            alternatives: Vec::new(),
            pages: follower.pages.ids().to_vec(),
            window_pages: follower.pages.window().cloned(),
            state: follower.state.as_mut().map(|lease| self.states.use_for(lease, end)),
            inputs: Default::default(),
            kind: SpanKind::Prefill { next: rest.next().map(known), score: false },
            // With the same noise, a draft at any temperature is as likely to hold as it can be.
            sampling: Sampling {
                logprobs: Some(1 + Draft::RUNNERS_UP as u32),
                entropy: false,
                ..sequence.job.sampling
            },
            draft_depth: 0,
            void: false,
        })
    }

    fn launch(&mut self, jobs: Vec<(JobId, SequenceId)>, spans: Vec<Span>) {
        let id = StepId(self.steps_sent);
        self.steps_sent += 1;
        self.flight =
            Some(DraftFlight { id, jobs, rows: spans.iter().map(|span| span.tokens.len()).sum(), is_late: false });
        self.unsent = Some(Step { id, commands: std::mem::take(&mut self.commands), spans, ..Step::default() });
    }

    pub fn on_verdict(
        &mut self,
        running: &mut BTreeMap<JobId, Sequence>,
        verdict: Verdict,
        round_trip: Duration,
    ) -> Result<(), BadVerdict> {
        let flight = self.flight.take().filter(|flight| flight.id == verdict.step).ok_or(BadVerdict)?;
        if self.costs().is_some() && verdict.outcomes.len() != flight.jobs.len() {
            return Err(BadVerdict);
        }
        if flight.rows > 0 {
            self.costs.observe(flight.rows, &verdict, round_trip);
        }
        for ((id, run), outcome) in flight.jobs.into_iter().zip(verdict.outcomes) {
            let follower = self.followers.get_mut(&id).and_then(Option::as_mut).filter(|follower| follower.id == run);
            let Some((follower, sequence)) = follower.zip(running.get_mut(&id)) else { continue };
            let Outcome::Done { samples, .. } = outcome else {
                self.give_up(id);
                continue;
            };
            let (settled, start) = follower.standing(sequence);
            if let Some(sample) = samples.first().filter(|_| start == follower.sent() && start == tip(sequence)) {
                let is_known = |token: Token| (token.0 as usize) < self.vocab;
                let mut draft = if is_known(sample.token) { Draft::from(sample) } else { Draft::new(Token(0), 0.0) };
                draft.runners_up = draft.runners_up.map(|other| other.filter(|(token, _)| is_known(*token)));
                sequence.sources.model.push(draft);
                sequence.wants_draft = false;
            }
            if self.settings.prefix_cache || sequence.job.has_siblings {
                self.pages.publish(&mut follower.pages, &sequence.tokens[..settled]);
                if let Some(lease) = &mut follower.state {
                    self.states.publish(lease, settled, follower.pages.prefix());
                }
            }
            self.pages.slide(&mut follower.pages, settled);
        }
        Ok(())
    }

    fn give_up(&mut self, id: JobId) {
        self.release(id);
        self.followers.insert(id, None);
    }

    pub fn release(&mut self, id: JobId) {
        self.is_full = false;
        let Some(Some(follower)) = self.followers.remove(&id) else { return };
        self.commands.push(Command::Release { sequence: follower.id });
        self.pages.release(follower.pages);
        follower.state.into_iter().for_each(|lease| self.states.release(lease));
    }

    fn new_sequence_id(&mut self) -> SequenceId {
        self.sequences_started += 1;
        SequenceId(self.sequences_started)
    }
}
