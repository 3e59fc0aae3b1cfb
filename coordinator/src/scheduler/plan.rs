//! Putting the next step together: admission, decode windows, pre-emption and prefill chunks.

use std::sync::Arc;

use baton_wire::{
    Command, Opening, PAGE_TOKENS, PageId, Position, Sampling, Span, SpanKind, StateUse, Step, StepId, Token,
};

use super::cost::MOST_SCORED_ROWS;
use super::pages::{PageTable, Pages};
use super::sequence::Sequence;
use super::states::{StateLease, States};
use super::{Flight, JobId, MAX_STEPS_IN_FLIGHT, Scheduler, SentSpan};

/// No further sequence begins in a step whose openings come to this much, so that it fits a frame.
const MAX_OPENING_BYTES: usize = 16 << 20;

/// A step under construction.
#[derive(Default)]
struct Batch {
    spans: Vec<(JobId, Span)>,
    rows: usize,
    openings: Vec<Opening>,
    opening_bytes: usize,
}

impl Batch {
    fn push(&mut self, job: JobId, span: Span) {
        self.rows += span.tokens.len();
        self.spans.push((job, span));
    }
}

impl Scheduler {
    /// The next step to send now, if any. Call it until it returns `None` after every change.
    pub fn next_step(&mut self) -> Option<Step> {
        if let Some(rows) = self.costs.next_probe() {
            return self.flights.is_empty().then(|| self.probe(rows));
        }
        if self.flights.len() >= MAX_STEPS_IN_FLIGHT {
            return None;
        }
        self.admit();
        let mut batch = Batch::default();
        let decoding = self.running.values().filter(|sequence| sequence.is_decoding()).count();
        let has_prompts = decoding < self.running.len();
        let decodes = self.add_windows(&mut batch, decoding);
        let prefills = has_prompts && self.add_chunks(&mut batch);
        if batch.spans.is_empty() {
            self.add_follow_on_windows(&mut batch);
        }
        // Commands wait for company unless none is coming.
        if batch.spans.is_empty() && (self.commands.is_empty() || !self.flights.is_empty()) {
            return None;
        }
        let sent = |(job, span): &(JobId, Span)| SentSpan {
            job: *job,
            sequence: span.sequence,
            epoch: span.epoch,
            positions: span.start.index()..span.start.index() + span.tokens.len(),
            kind: span.kind,
        };
        let sent = batch.spans.iter().map(sent).collect();
        let mut jobs = batch.spans.iter().filter_map(|(id, _)| Some(&self.running.get(id)?.job));
        let laps = jobs.clone().any(|job| job.is_timed).then(Vec::new);
        let lexicon = if self.has_lexicon { None } else { jobs.find_map(|job| job.lexicon.as_deref()).cloned() };
        self.has_lexicon |= lexicon.is_some();
        let step = self.launch(batch.spans.into_iter().map(|(_, span)| span).collect(), sent, decodes, prefills);
        Some(Step { openings: batch.openings, lexicon, laps, ..step })
    }

    fn launch(&mut self, spans: Vec<Span>, sent: Vec<SentSpan>, decodes: bool, prefills: bool) -> Step {
        let id = StepId(self.steps_sent);
        self.steps_sent += 1;
        let rows = spans.iter().map(|span| span.tokens.len()).sum();
        let draft_depth = spans.iter().map(|span| span.draft_depth).max().unwrap_or(0);
        self.flights.push_back(Flight { id, spans: sent, rows, decodes, prefills, draft_depth });
        Step { id, commands: std::mem::take(&mut self.commands), spans, ..Step::default() }
    }

    /// A step of `rows` rows. Nobody reads it, so one page does for all.
    fn probe(&mut self, rows: usize) -> Step {
        let sequence = self.new_sequence_id();
        let span = Span {
            sequence,
            epoch: Default::default(),
            start: Position(0),
            tokens: vec![Token(0); rows],
            pages: vec![PageId(0); rows.div_ceil(PAGE_TOKENS)],
            state: (self.settings.state_slots > 0)
                .then(|| StateUse { settled: Position::at(rows), ..StateUse::default() }),
            kind: SpanKind::Prefill { next: None, score: rows <= MOST_SCORED_ROWS },
            sampling: Sampling::GREEDY,
            draft_depth: 0,
            void: false,
        };
        let step = self.launch(vec![span], Vec::new(), false, false);
        self.commands.push(Command::Release { sequence });
        step
    }

    /// Starts waiting jobs, oldest first, while all their known tokens fit.
    fn admit(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        let suspect = self.suspect();
        // Only as much as the next steps can take: a job that waits a little longer may find its prefix cached.
        let mut backlog: usize = self.running.values().map(Sequence::unsent_prefill).sum();
        let mut passed = None;
        while self.running.len() < self.settings.max_sequences.min(self.settings.max_step_tokens)
            && backlog < self.settings.max_step_tokens
        {
            let after = passed.map_or(std::ops::Bound::Unbounded, std::ops::Bound::Excluded);
            let Some((&id, sequence)) = self.waiting.range((after, std::ops::Bound::Unbounded)).next() else { return };
            passed = Some(id);
            if suspect.is_some_and(|suspect| suspect != id) || self.awaits_sibling(sequence) {
                continue;
            }
            // A page of headroom for each running sequence, so that admitting one doesn't at once pre-empt another.
            let states = (self.settings.state_slots > 0).then_some(&mut self.states);
            let Some((pages, state, cached)) = house(
                sequence,
                &mut self.pages,
                states,
                self.running.len(),
                self.settings.prefix_cache || sequence.job.has_siblings,
            ) else {
                return;
            };
            let run = self.new_sequence_id();
            if let Some(mut sequence) = self.waiting.remove(&id) {
                sequence.start(run, pages, cached);
                sequence.state = state;
                backlog += sequence.unsent_prefill();
                self.running.insert(id, sequence);
                self.tally.admitted.push(id);
            }
        }
    }

    /// Whether another choice of the same prompt is computing pages that this one could then share.
    fn awaits_sibling(&self, sequence: &Sequence) -> bool {
        let shareable = sequence.cacheable_tokens().len().min(sequence.job.prompt.len() - 1) / PAGE_TOKENS;
        let computes = |other: &Sequence| {
            Arc::ptr_eq(&other.job.prompt, &sequence.job.prompt) && other.pages.published() < shareable
        };
        (self.settings.prefix_cache || sequence.job.has_siblings) && self.running.values().any(computes)
    }

    /// Adds a window for decoding sequences that have none in flight: as many as make one of the groups that the
    /// pipeline is best filled with.
    fn add_windows(&mut self, batch: &mut Batch, decoding: usize) -> bool {
        let idle = |sequence: &Sequence| sequence.is_decoding() && sequence.windows_in_flight == 0;
        let groups = self.costs.decode_groups(decoding, self.speculator.usual_window(), 0.0).0;
        if self.flights.iter().filter(|flight| flight.decodes).count() >= groups {
            return false;
        }
        let ready = self.running.iter().filter(|(_, sequence)| idle(sequence)).map(|(id, _)| *id);
        let ready: Vec<_> = ready.take(decoding.div_ceil(groups)).collect();
        if ready.is_empty() {
            return false;
        }
        let plan = self.speculator.plan(&self.costs, decoding);
        let share = self.settings.max_step_tokens / ready.len();
        batch.spans.reserve(ready.len());
        for id in ready {
            let Some(mut sequence) = self.running.get_mut(&id) else { break };
            if self.pages.grow(&mut sequence.pages, sequence.tokens.len()) < sequence.tokens.len() {
                self.make_room(id);
                let Some(survivor) = self.running.get_mut(&id) else { break };
                sequence = survivor;
            }
            let limit = sequence.draft_room().min(share - 1);
            let mut drafts = self.speculator.drafts(&plan, &mut sequence.hints, &sequence.tokens, limit);
            // Drafts use pages that are to spare, and never cause a pre-emption.
            let wanted = sequence.tokens.len() + drafts.len() + usize::from(plan.mtp_depth);
            drafts.truncate(self.pages.grow(&mut sequence.pages, wanted) - sequence.tokens.len());
            batch.push(id, sequence.window(&mut self.states, drafts, plan.mtp_depth));
        }
        !batch.spans.is_empty()
    }

    /// Pre-empts the youngest sequences until `id` has a slot for its newest token, or has been pre-empted itself.
    fn make_room(&mut self, id: JobId) {
        while let Some(sequence) = self.running.get_mut(&id)
            && self.pages.grow(&mut sequence.pages, sequence.tokens.len()) < sequence.tokens.len()
            && let Some(&youngest) = self.running.keys().next_back()
            && let Some(sequence) = self.release(youngest)
        {
            self.preemptions += 1;
            self.waiting.insert(youngest, sequence);
        }
    }

    /// Adds prompt tokens, oldest job first, unless the stages already have enough chunks to keep them all busy.
    fn add_chunks(&mut self, batch: &mut Batch) -> bool {
        let backlog: usize = self.running.values().map(Sequence::unsent_prefill).sum();
        if backlog == 0 {
            return false;
        }
        let streaming = self.running.values().any(Sequence::is_decoding);
        let size = self.costs.chunk_size(backlog, streaming);
        let in_flight = self.flights.iter().filter(|flight| flight.prefills).count();
        if in_flight as f64 >= self.costs.depth(size) {
            return false;
        }
        let (before, limit) = (batch.rows, self.settings.max_step_tokens.min(batch.rows + size));
        let draft_depth = self.speculator.mtp_depth();
        for (&id, sequence) in self.running.iter_mut().filter(|(_, sequence)| sequence.unsent_prefill() > 0) {
            if batch.rows == limit || batch.opening_bytes >= MAX_OPENING_BYTES {
                break;
            }
            if let Some(opening) = sequence.briefing() {
                let grammar = opening.brief.steering.as_ref().and_then(|steering| steering.grammar.as_ref());
                let breakers = opening
                    .brief
                    .steering
                    .as_ref()
                    .and_then(|steering| steering.dry.as_ref())
                    .map_or(0, |dry| dry.breakers.len());
                batch.opening_bytes +=
                    grammar.map_or(0, String::len) + (opening.tokens.len() + breakers) * size_of::<Token>();
                batch.openings.push(opening);
            }
            batch.push(id, sequence.chunk(&mut self.states, limit - batch.rows, draft_depth));
        }
        batch.rows > before
    }

    /// Gives idle stages the next windows of sequences whose drafts in flight are likely all to hold.
    fn add_follow_on_windows(&mut self, batch: &mut Batch) {
        let window = self.speculator.usual_window();
        if (self.flights.len() + 1) as f64 > self.costs.depth(window).round() {
            return;
        }
        for (&id, sequence) in self.running.iter_mut().filter(|(_, sequence)| !sequence.ahead.is_empty()) {
            let start = sequence.window_start();
            let limit = sequence.draft_room().min(self.settings.max_step_tokens - batch.rows);
            let ahead = sequence.ahead.make_contiguous();
            let mut drafts = self.speculator.further_drafts(&mut sequence.hints, &sequence.tokens, ahead, limit);
            let depth = self.speculator.mtp_depth();
            drafts.truncate(self.pages.grow(&mut sequence.pages, start + drafts.len() + usize::from(depth)) - start);
            if !drafts.is_empty() {
                batch.push(id, sequence.window(&mut self.states, drafts, depth));
            }
        }
    }
}

/// Pages and a state for all that a sequence knows, and how many of its tokens they already cover.
fn house(
    sequence: &Sequence,
    pages: &mut Pages,
    states: Option<&mut States>,
    headroom: usize,
    share: bool,
) -> Option<(PageTable, Option<StateLease>, usize)> {
    let (known, cacheable, namespace) =
        (sequence.known_tokens().len(), sequence.cacheable_tokens(), sequence.job.namespace);
    let Some(states) = states else {
        return pages.acquire(namespace, cacheable, known, headroom).map(|(table, cached)| (table, None, cached));
    };
    // As if nothing were cached, because taking a slot may evict a snapshot and so must not be in vain.
    if pages.available() < known.div_ceil(PAGE_TOKENS) + headroom {
        return None;
    }
    let prefixes: Vec<_> = pages.lookup(namespace, cacheable).map(|(_, prefix)| prefix).collect();
    let (lease, skipped) = states.acquire(&prefixes, if share { known - 1 } else { 0 })?;
    pages.acquire(namespace, &cacheable[..skipped], known, headroom).map(|(table, cached)| (table, Some(lease), cached))
}
