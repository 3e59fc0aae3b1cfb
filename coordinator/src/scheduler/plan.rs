//! Putting the next step together: decode windows, pre-emption and prefill chunks.

use baton_wire::{
    Command, PAGE_TOKENS, PageId, Position, Sampling, SequenceStart, Span, SpanKind, StateUse, Step, StepId, Token,
    WindowPages,
};

use super::cost::MOST_SCORED_ROWS;
use super::sequence::Sequence;
use super::{Flight, JobId, MAX_STEPS_IN_FLIGHT, Scheduler, SentSpan};

/// No further sequence begins in a step whose sequence starts come to this much, so that it fits a frame.
const MAX_START_BYTES: usize = 16 << 20;

/// A step under construction.
#[derive(Default)]
struct Batch {
    spans: Vec<(JobId, Span)>,
    rows: usize,
    sequence_starts: Vec<SequenceStart>,
    start_bytes: usize,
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
        self.unblock_prompts();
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
            positions: span.positions(),
            kind: span.kind,
            has_checkpoint: span.tentative > 0,
        };
        let sent = batch.spans.iter().map(sent).collect();
        let mut jobs = batch.spans.iter().filter_map(|(id, _)| Some(&self.running.get(id)?.job));
        let timings = jobs.clone().any(|job| job.is_timed).then(Vec::new);
        let vocabulary =
            if self.has_sent_vocabulary { None } else { jobs.find_map(|job| job.vocabulary.as_deref()).cloned() };
        self.has_sent_vocabulary |= vocabulary.is_some();
        let step = self.launch(batch.spans.into_iter().map(|(_, span)| span).collect(), sent, decodes, prefills);
        Some(Step { sequence_starts: batch.sequence_starts, vocabulary, timings, ..step })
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
        let pages = vec![PageId(0); rows.div_ceil(PAGE_TOKENS)];
        let span = Span {
            sequence,
            epoch: Default::default(),
            start: Position(0),
            tokens: vec![Token(0); rows],
            tentative: 0,
            window_pages: self.settings.window_cache.map(|_| WindowPages { first: 0, ids: pages.clone() }),
            pages,
            state: (self.settings.state_slots > 0).then(StateUse::default),
            kind: SpanKind::Prefill { next: None, score: rows <= MOST_SCORED_ROWS },
            sampling: Sampling::GREEDY,
            draft_depth: 0,
            void: false,
        };
        let step = self.launch(vec![span], Vec::new(), false, false);
        self.commands.push(Command::Release { sequence });
        step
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
        // First, since it may pre-empt any of them.
        ready.iter().for_each(|&id| self.make_room(id));
        for id in ready {
            let Some(sequence) = self.running.get_mut(&id) else { continue };
            let limit = sequence.draft_room().min(share - 1);
            let mut drafts = self.speculator.drafts(&plan, &mut sequence.hints, &sequence.tokens, limit);
            // Drafts use pages that are to spare, and never cause a pre-emption.
            let wanted = sequence.tokens.len() + drafts.len() + usize::from(plan.mtp_depth);
            drafts.truncate(self.pages.grow(&mut sequence.pages, wanted) - sequence.tokens.len());
            batch.push(id, sequence.window(&mut self.states, drafts, plan.mtp_depth));
        }
        !batch.spans.is_empty()
    }

    /// Pre-empts sequences until `id` has a slot for its newest token, or has been pre-empted itself.
    fn make_room(&mut self, id: JobId) {
        while let Some(sequence) = self.running.get_mut(&id)
            && self.pages.grow(&mut sequence.pages, sequence.tokens.len()) < sequence.tokens.len()
            && let Some(victim) = self.victim_for_page()
        {
            self.preempt(victim);
        }
    }

    /// Gives each prompt a sliding-window page for its next token. One with chunks in flight will free some itself.
    /// This comes before a step has any span, since it may pre-empt.
    fn unblock_prompts(&mut self) {
        if self.settings.window_cache.is_none() {
            return;
        }
        let prompts = self.running.iter().filter(|(_, sequence)| sequence.unsent_prefill() > 0);
        for id in prompts.map(|(id, _)| *id).collect::<Vec<_>>() {
            while let Some(sequence) = self.running.get_mut(&id)
                && let Some(sent) = sequence.prefilled
                && self.pages.grow_window(&mut sequence.pages, sent + 1, 0) <= sent
                && !self.flights.iter().flat_map(|flight| &flight.spans).any(|span| span.sequence == sequence.id)
                && let Some(victim) = self.victim_for_page()
            {
                self.preempt(victim);
            }
        }
    }

    /// Adds prompt tokens, unless the stages already have enough chunks to keep them all busy.
    fn add_chunks(&mut self, batch: &mut Batch) -> bool {
        let backlog: usize = self.running.values().map(Sequence::unsent_prefill).sum();
        if backlog == 0 {
            return false;
        }
        let streaming = self.running.values().any(Sequence::is_decoding);
        let size = self.costs.chunk_size(backlog, streaming);
        let in_flight = self.flights.iter().filter(|flight| flight.prefills).count();
        if in_flight as f64 >= self.costs.chunks_in_flight(size) {
            return false;
        }
        let before = batch.rows;
        let limit = self.settings.max_step_tokens.min(batch.rows + size);
        let draft_depth = self.speculator.mtp_depth();
        let others = self.running.len() - 1;
        for (id, rows) in self.divide_prefill(limit - before) {
            let Some(sequence) = self.running.get_mut(&id).filter(|_| batch.start_bytes < MAX_START_BYTES) else {
                break;
            };
            let sent = sequence.tokens.len() - sequence.unsent_prefill();
            let rows = rows.min(self.pages.grow_window(&mut sequence.pages, sent + rows, others) - sent);
            if rows == 0 {
                continue;
            }
            if let Some(sequence_start) = sequence.take_start() {
                let grammar = sequence_start
                    .params
                    .logits_params
                    .as_ref()
                    .and_then(|logits_params| logits_params.grammar.as_ref());
                let breakers = sequence_start
                    .params
                    .logits_params
                    .as_ref()
                    .and_then(|logits_params| logits_params.dry.as_ref())
                    .map_or(0, |dry| dry.breakers.len());
                batch.start_bytes +=
                    grammar.map_or(0, String::len) + (sequence_start.tokens.len() + breakers) * size_of::<Token>();
                batch.sequence_starts.push(sequence_start);
            }
            batch.push(id, sequence.chunk(&mut self.states, rows, draft_depth));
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
