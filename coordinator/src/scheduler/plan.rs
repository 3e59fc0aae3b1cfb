//! Putting the next step together: decode windows, pre-emption and prefill chunks.

use baton_wire::{
    Alternative, Command, MAX_STEP_SOURCES, PAGE_TOKENS, PageId, Position, Sampling, SequenceId, SequenceStart, Source,
    Span, SpanInputs, SpanKind, StateUse, Step, StepId, Token, WindowPages,
};

use super::cost::MOST_SCORED_ROWS;
use super::inputs::Room;
use super::sequence::Sequence;
use super::speculation::{DraftChoice, DraftSource, Leaf};
use super::{Flight, JobId, MAX_STEPS_IN_FLIGHT, Scheduler, SentSpan, Settings};

/// No further sequence begins in a step whose sequence starts come to this much, so that it fits a frame.
const MAX_START_BYTES: usize = 16 << 20;

/// Steps with pieces of adapters.
const LOADS_IN_FLIGHT: usize = 2;

/// A step under construction.
#[derive(Default)]
struct Batch {
    spans: Vec<Span>,
    sent: Vec<SentSpan>,
    rows: usize,
    sequence_starts: Vec<SequenceStart>,
    start_bytes: usize,
    sources: usize,
    has_picture: bool,
}

impl Batch {
    /// `sources` are those of the span's alternatives.
    fn push(&mut self, job: JobId, span: Span, sources: impl IntoIterator<Item = DraftSource>) {
        self.sent.push(SentSpan {
            job,
            sequence: span.sequence,
            epoch: span.epoch,
            positions: span.positions(),
            kind: span.kind,
            has_checkpoint: span.tentative > 0,
            alternatives: sources.into_iter().zip(span.alternatives.iter().copied()).collect(),
        });
        self.rows += span.rows();
        self.sources += usize::from(span.kind == SpanKind::Encode);
        self.has_picture |= span.inputs.picture.is_some();
        self.spans.push(span);
    }
}

/// A span that is only there to be timed. Nobody reads it, so one page does for all its rows.
pub(super) fn probe_span(settings: &Settings, sequence: SequenceId, rows: usize) -> Span {
    let decodes = settings.encoder.is_none_or(|limits| limits.decoder > 0);
    let source = settings.encoder.map(|_| Source { tokens: if decodes { 1 } else { rows as u32 }, first_text: 0 });
    let start = source.filter(|_| decodes).map_or(0, Source::end);
    let pages = vec![PageId(0); (start + rows).div_ceil(PAGE_TOKENS)];
    Span {
        sequence,
        epoch: Default::default(),
        start: Position::at(start),
        tokens: vec![Token(0); rows],
        tentative: 0,
        alternatives: Vec::new(),
        window_pages: settings.window_cache.map(|_| WindowPages { first: 0, ids: pages.clone() }),
        pages,
        state: (settings.state_slots > 0).then(StateUse::default),
        inputs: SpanInputs { source, ..SpanInputs::default() },
        kind: if decodes {
            SpanKind::Prefill { next: None, score: rows <= MOST_SCORED_ROWS }
        } else {
            SpanKind::Encode
        },
        sampling: Sampling::GREEDY,
        draft_depth: 0,
        void: false,
    }
}

impl Scheduler {
    /// The next step to send now, if any. Call it until it returns `None` after every change.
    pub fn next_step(&mut self) -> Option<Step> {
        loop {
            if let Some(step) = self.pipeline_step() {
                return Some(step);
            }
            let usage = self.speculator.model_use();
            // Probes of both at once would spoil each other's times.
            let is_ready = self.is_ready();
            // A window may be waiting for a job that the draft model has to give up.
            if !self.draft_model.as_mut().filter(|_| is_ready)?.advance(&self.running, usage, self.costs.latency(1)) {
                return None;
            }
        }
    }

    fn pipeline_step(&mut self) -> Option<Step> {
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
        let model_costs = self.draft_model.as_ref().and_then(|model| model.costs());
        self.speculator.plan(&self.costs, model_costs, self.running.len().max(1));
        let decodes = self.add_windows(&mut batch, decoding);
        let prefills = has_prompts && self.add_chunks(&mut batch);
        if batch.spans.is_empty() {
            self.add_follow_on_windows(&mut batch);
        }
        self.pages.give_commands(&mut self.commands);
        self.states.give_commands(&mut self.commands);
        let has_room = self.flights.iter().filter(|flight| flight.loads).count() < LOADS_IN_FLIGHT;
        let adapter_pieces = if has_room { self.adapters.take_pieces() } else { Vec::new() };
        // Commands wait for company unless none is coming.
        if batch.spans.is_empty() && adapter_pieces.is_empty() && (self.commands.is_empty() || !self.flights.is_empty())
        {
            return None;
        }
        let mut jobs = batch.sent.iter().filter_map(|span| Some(&self.running.get(&span.job)?.job));
        let timings = jobs.clone().any(|job| job.is_timed).then(Vec::new);
        let vocabulary =
            if self.has_sent_vocabulary { None } else { jobs.find_map(|job| job.vocabulary.as_deref()).cloned() };
        self.has_sent_vocabulary |= vocabulary.is_some();
        let step = self.launch(batch.spans, batch.sent, decodes, prefills);
        self.flights.back_mut().into_iter().for_each(|flight| flight.loads = !adapter_pieces.is_empty());
        Some(Step { sequence_starts: batch.sequence_starts, adapter_pieces, vocabulary, timings, ..step })
    }

    fn launch(&mut self, spans: Vec<Span>, sent: Vec<SentSpan>, decodes: bool, prefills: bool) -> Step {
        let id = StepId(self.steps_sent);
        self.steps_sent += 1;
        let rows = spans.iter().map(Span::rows).sum();
        let draft_depth = spans.iter().map(|span| span.draft_depth).max().unwrap_or(0);
        let has_picture = spans.iter().any(|span| span.inputs.picture.is_some());
        self.flights.push_back(Flight {
            id,
            spans: sent,
            rows,
            decodes,
            prefills,
            draft_depth,
            loads: false,
            has_picture,
        });
        Step { id, commands: std::mem::take(&mut self.commands), spans, ..Step::default() }
    }

    fn probe(&mut self, rows: usize) -> Step {
        let longest = match self.settings.encoder {
            Some(limits) if limits.decoder == 0 => limits.source.min(self.settings.max_model_len),
            Some(limits) => limits.decoder.min(self.settings.max_model_len.saturating_sub(PAGE_TOKENS)).max(1),
            None => rows,
        };
        let lengths = (0..rows).step_by(longest).map(|first| longest.min(rows - first)).take(MAX_STEP_SOURCES);
        let runs: Vec<_> = lengths.map(|length| (self.new_sequence_id(), length)).collect();
        let spans = runs.iter().map(|&(sequence, length)| probe_span(&self.settings, sequence, length)).collect();
        let step = self.launch(spans, Vec::new(), false, false);
        self.commands.extend(runs.into_iter().map(|(sequence, _)| Command::Release { sequence }));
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
        let share = self.settings.max_step_tokens / ready.len();
        // First, since it may pre-empt any of them.
        ready.iter().for_each(|&id| self.make_room(id));
        let choices: Vec<_> =
            ready.into_iter().filter_map(|id| Some((id, self.choose_drafts(id, share - 1)?))).collect();
        // The group leaves together, so it waits for the draft model only while most of it would gain.
        if 2 * choices.iter().filter(|(_, choice)| choice.waits).count() >= choices.len() {
            return false;
        }
        batch.spans.reserve(choices.len());
        batch.sent.reserve(choices.len());
        choices.into_iter().for_each(|(id, choice)| self.add_window(batch, id, &choice));
        self.speculator.observe_windows(batch.spans.iter().map(Span::rows));
        true
    }

    fn choose_drafts(&mut self, id: JobId, limit: usize) -> Option<DraftChoice> {
        let sequence = self.running.get_mut(&id)?;
        let model_can_draft = self.draft_model.as_ref().is_some_and(|model| model.can_draft(id, sequence));
        Some(sequence.choose_drafts(&self.speculator, limit, model_can_draft, self.settings.verifies_trees))
    }

    /// Drafts use pages that are to spare, and never cause a pre-emption.
    fn add_window(&mut self, batch: &mut Batch, id: JobId, DraftChoice { drafts, leaves, .. }: &DraftChoice) {
        let headroom = self.running.len();
        let Some(sequence) = self.running.get_mut(&id) else { return };
        let is_first = sequence.windows_in_flight == 0;
        let start = sequence.window_start() + usize::from(is_first);
        let depth = self.speculator.mtp_depth();
        let room = self.pages.grow(&mut sequence.pages, start + drafts.len() + usize::from(depth)) - start;
        let drafts = &drafts[..room.min(drafts.len())];
        if !is_first && drafts.is_empty() {
            return;
        }
        let leaves = leaves.iter().filter(|leaf| leaf.draft < drafts.len());
        let house = |leaf: &Leaf| {
            let (page, window_page) = self.pages.take_spare(headroom)?;
            let offset = leaf.draft as u32 + u32::from(is_first);
            Some(Alternative { offset, token: leaf.guess.token, page, window_page })
        };
        let alternatives = leaves.clone().map_while(house).collect();
        let span = Span { alternatives, ..sequence.window(&mut self.states, drafts, depth) };
        batch.push(id, span, leaves.map(|leaf| leaf.guess.source));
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
            let room = Room {
                rows: self.settings.max_step_tokens - batch.rows,
                takes_source: batch.sources < MAX_STEP_SOURCES,
                takes_picture: !batch.has_picture,
            };
            let rows = sequence.job.inputs.chunk_rows(sent, rows, room);
            // The first in line gets a step to itself, so that smaller ones can't keep it waiting.
            if rows == 0 && batch.rows == before {
                break;
            }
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
            batch.push(id, sequence.chunk(&mut self.states, rows, draft_depth), []);
        }
        batch.rows > before
    }

    /// Gives idle stages the next windows of sequences whose drafts in flight are likely all to hold.
    fn add_follow_on_windows(&mut self, batch: &mut Batch) {
        let window = self.speculator.usual_window();
        let rows = self.flights.iter().map(|flight| flight.rows);
        let busy: f64 = rows.clone().map(|rows| self.costs.period(rows)).sum();
        let idle = self.costs.latency(rows.max().unwrap_or(0).max(window)) - busy;
        // Large steps of many sequences can keep the stages busy, though there are few of them.
        let is_crowded = self.running.len() > 1 && idle < self.costs.period(window);
        if is_crowded || (self.flights.len() + 1) as f64 > self.costs.depth(window).round() {
            return;
        }
        let in_flight = self.running.iter().filter(|(_, sequence)| sequence.windows_in_flight > 0);
        for id in in_flight.map(|(id, _)| *id).collect::<Vec<_>>() {
            let choice = self.choose_drafts(id, self.settings.max_step_tokens - batch.rows);
            if let Some(choice) = choice.filter(|choice| !choice.waits && !choice.drafts.is_empty()) {
                self.add_window(batch, id, &choice);
            }
        }
    }
}
