//! A step's way through the terminal stage, from its last layer to its verdict.
//!
//! Its last wait for the device, for samples or for drafts, is a phase of its own. The next step's layers can be queued
//! during that, so the device has work while the host makes this verdict and sends it.

use std::time::Instant;

use baton_kernels::Backend;
use baton_wire::{Command, Outcome, SequenceId, Span, SpanKind, Step, Verdict};

use crate::decoding::assistant::Assistant;
use crate::decoding::drafter::{self, Drafter, Tables};
use crate::decoding::terminal::{Asked, Edits, Terminal};
use crate::model::followers::Followers;
use crate::model::shards::Shard;
use crate::model::stopwatch::micros_since;
use crate::model::trunk::Trunk;
use crate::model::workspace::Workspace;
use crate::{Error, Ledger, Watchdog};

/// What follows the layers.
pub struct Heads<B: Backend> {
    pub terminal: Terminal<B>,
    /// It has at most one of these two.
    pub drafter: Option<Drafter<B>>,
    pub assistant: Option<Assistant<B>>,
    /// Those of the embedding and the LM head.
    pub table_names: [String; 2],
}

/// What a step awaits from the device.
pub enum Awaited {
    Samples(Asked),
    /// The step has been judged. Each draft is for the outcome that `owners` gives.
    Drafts {
        outcomes: Vec<Outcome>,
        owners: Vec<usize>,
        since: Instant,
    },
}

/// Those that have rows in the decoder.
fn live(step: &Step) -> Vec<&Span> {
    step.spans.iter().filter(|span| !span.void && span.kind != SpanKind::Encode).collect()
}

impl Awaited {
    /// Whether `next` can be entered in the ledger and computed, while `step` awaits this.
    pub fn admits(&self, step: &Step, next: &Step) -> bool {
        let span_of = |sequence: SequenceId| step.spans.iter().find(|span| span.sequence == sequence);
        // A sample decides where its sequence goes on.
        let is_undecided = |span: &Span| !matches!(span.kind, SpanKind::Prefill { next: Some(_), .. });
        let follows_sample = next.spans.iter().any(|span| span_of(span.sequence).is_some_and(is_undecided));
        let changes_sequence = next.commands.iter().any(|command| match *command {
            Command::Trim { sequence, .. } | Command::Release { sequence } => span_of(sequence).is_some(),
            Command::Retire { .. } | Command::Seal(_) | Command::Mirror { .. } | Command::DropAdapter(_) => false,
        });
        let is_timed = step.timings.is_some() || next.timings.is_some();
        !is_timed && (matches!(self, Self::Drafts { .. }) || !(follows_sample || changes_sequence))
    }
}

impl<B: Backend> Heads<B> {
    /// Takes a step whose layers are the last that `trunk` was given as far as its last wait.
    pub fn begin(
        &mut self,
        step: &Step,
        trunk: &mut Trunk<B>,
        followers: &Followers<B>,
        ledger: &Ledger,
        watchdog: &Watchdog,
    ) -> Result<Awaited, Error> {
        let Self { terminal, drafter, assistant, table_names: [embedding, lm_head] } = self;
        let Shard { backend, tables, .. } = &mut trunk.shard;
        let Workspace { stream, stopwatch, .. } = &mut trunk.rows;
        let live = live(step);
        let mut edits = vec![Edits::Nothing; live.len()];
        if terminal.requests.have_processors() {
            // The wait for grammars is bounded, and is no sign of a hung device.
            edits = watchdog.waiting(|| terminal.edits(&live));
            stopwatch.record(backend, "logits_processors");
        }
        let asked = terminal.ask(backend, &tables[lm_head], &stream.residual, &live, edits);
        if drafter.is_none() && (assistant.is_none() || live.iter().all(|span| span.draft_depth == 0)) {
            return Ok(Awaited::Samples(asked));
        }
        let outcomes = terminal.judge(backend, &live, asked, ledger)?;
        stopwatch.record(backend, "lm_head_and_sample");
        watchdog.tick();
        let since = Instant::now();
        let mut owners = Vec::new();
        if let Some(drafter) = drafter {
            let tables = Tables { embedding: &tables[embedding], lm_head: &tables[lm_head] };
            owners = drafter.extend(backend, tables, (&mut trunk.rows, terminal.hidden()), &live, &outcomes);
        } else if let Some(assistant) = assistant {
            owners = assistant.draft((trunk, followers), embedding, terminal.hidden(), &live, &outcomes)?;
        }
        Ok(Awaited::Drafts { outcomes, owners, since })
    }

    pub fn end(
        &mut self,
        step: Step,
        awaited: Awaited,
        trunk: &mut Trunk<B>,
        ledger: &Ledger,
    ) -> Result<Verdict, Error> {
        let backend = &mut trunk.shard.backend;
        let stopwatch = &mut trunk.rows.stopwatch;
        let (judged, kernel, draft_micros) = match awaited {
            Awaited::Samples(asked) => {
                (self.terminal.judge(backend, &live(&step), asked, ledger)?, "lm_head_and_sample", 0)
            }
            Awaited::Drafts { mut outcomes, owners, since } => {
                drafter::collect(backend, owners, &mut outcomes)?;
                (outcomes, "draft", micros_since(since))
            }
        };
        stopwatch.record(backend, kernel);
        let mut judged = judged.into_iter();
        let outcome = |span: &Span| match span.kind {
            SpanKind::Encode => Outcome::pooled(Vec::new()),
            _ => if span.void { None } else { judged.next() }.unwrap_or(Outcome::Void),
        };
        let outcomes = step.spans.iter().map(outcome).collect();
        let timings = step.timings.into_iter().flatten().chain(stopwatch.stop(step.times.len())).collect();
        Ok(Verdict { step: step.id, outcomes, times: step.times, draft_micros, timings })
    }
}
