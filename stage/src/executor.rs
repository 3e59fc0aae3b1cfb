//! A stage's share of the model, and how one step runs through it. It has no socket and no thread of its own.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Instant;

use baton_kernels::{Backend, SpanLayout, StateLayout};
use baton_topology::{Checkpoint, LayerKind, ModelConfig, ModelFiles, MtpHead, TensorFile};
use baton_wire::{
    Assignment, Outcome, PAGE_TOKENS, Position, Quantization, Span, SpanKind, StageTime, StateSlot, Step, Verdict,
};

use crate::drafter::{Drafter, Tables};
use crate::layer::{Layer, Workspace};
use crate::mixer::Mixer;
use crate::terminal::Terminal;
use crate::weights::Loader;
use crate::{Error, Ledger, require};

/// What a step becomes.
#[derive(Debug)]
pub enum Output {
    Forward(Step),
    Verdict(Verdict),
}

pub struct Executor<B: Backend> {
    backend: B,
    config: ModelConfig,
    ledger: Ledger,
    is_first: bool,
    kv_pages: usize,
    state_slots: usize,
    max_step_tokens: usize,
    rows: Workspace<B>,
    layers: Vec<Layer<B>>,
    /// On the first stage, and wherever an MTP head is.
    embedding: Option<B::Matrix>,
    /// On the terminal stage, unless it is the same as `embedding`.
    lm_head: Option<B::Matrix>,
    terminal: Option<Terminal<B>>,
    drafter: Option<Drafter<B>>,
}

impl<B: Backend> Executor<B> {
    /// Loads the assigned layers and nothing else. `mtp_head` is for the terminal stage.
    pub fn load(
        mut backend: B,
        assignment: &Assignment,
        mtp_head: Option<TensorFile>,
        ledger: Ledger,
    ) -> Result<Self, Error> {
        let config = ModelConfig::parse(&assignment.config)?;
        let range = assignment.layers.start as usize..assignment.layers.end as usize;
        let (is_first, is_terminal) = (range.start == 0, range.end == config.layers());
        let (kv_pages, max_step_tokens) = (assignment.kv_pages as usize, assignment.max_step_tokens as usize);
        require(!range.is_empty() && range.end <= config.layers(), "layers that the model doesn't have")?;
        let (state_slots, drafts) = (assignment.state_slots as usize, mtp_head.is_some() || assignment.native_mtp);
        require(is_terminal || !drafts, "an MTP head for a stage that is not the last")?;
        let mtp_head = mtp_head.map(|file| MtpHead::new(file, &assignment.model, &config)).transpose()?;

        let files = ModelFiles::at(assignment.model.clone())?;
        let mut checkpoint = Checkpoint::open(&files)?;
        let loader = &mut Loader {
            backend: &mut backend,
            config: &config,
            quantize: assignment.quantization == Quantization::Q8_0,
            kv_pages,
            state_slots,
            lookup: &mut |name, shape| match &mtp_head {
                Some(head) if name.starts_with("mtp.") => head.tensors.tensor(name, shape),
                _ => checkpoint.tensor(name, shape),
            },
        };
        let layer = |index: usize| {
            let prefix = format!("{}.layers.{index}", config.prefix);
            let mixer = match (config.kinds[index], config.delta) {
                (LayerKind::Attention { window }, _) => Mixer::attention(loader, &prefix, window, 0)?,
                (LayerKind::Recurrent, Some(delta)) => Mixer::recurrence(loader, &prefix, delta)?,
                (LayerKind::Recurrent, None) => unreachable!("a config with recurrent layers has their shape"),
            };
            Layer::load(loader, &prefix, mixer)
        };
        let layers = range.map(layer).collect::<Result<_, _>>()?;
        let embedding_name = format!("{}.embed_tokens.weight", config.prefix);
        let head_name = if config.tied { &embedding_name } else { "lm_head.weight" };
        let embeds = is_first || drafts;
        let lm_head = (is_terminal && !(config.tied && embeds)).then(|| loader.table(head_name, None)).transpose()?;
        let embedding = embeds.then(|| loader.table(&embedding_name, None)).transpose()?;
        let terminal = is_terminal.then(|| Terminal::load(loader, max_step_tokens)).transpose()?;
        // The MTP head adds up to one row to each span.
        let capacity = max_step_tokens * if drafts { 2 } else { 1 };
        let vocab = mtp_head.as_ref().map(|head| &head.draft_vocab[..]);
        let drafter = drafts.then(|| Drafter::load(loader, vocab, head_name, capacity)).transpose()?;
        let rows = Workspace::new(&mut backend, &config, capacity)?;
        Ok(Self {
            backend,
            config,
            ledger,
            is_first,
            kv_pages,
            state_slots,
            max_step_tokens,
            rows,
            layers,
            embedding,
            lm_head,
            terminal,
            drafter,
        })
    }

    /// Runs a step that reached this stage at `arrival`.
    pub fn run(&mut self, mut step: Step, arrival: Instant) -> Result<Output, Error> {
        let start = Instant::now();
        self.check(&step)?;
        let carried: Vec<_> = step.spans.iter().map(|span| if span.void { 0 } else { span.tokens.len() }).collect();
        let folded = self.ledger.enter(&step.commands, &mut step.spans)?;
        let live: Vec<_> = step.spans.iter().filter(|span| !span.void).collect();

        let Self { backend, rows, .. } = self;
        match &self.embedding {
            Some(table) if self.is_first => {
                let tokens: Vec<_> = live.iter().flat_map(|span| &span.tokens).map(|token| token.0).collect();
                backend.embed(table, &tokens, &mut rows.residual);
            }
            _ => {
                drop_void_rows(&mut step.activations, &step.spans, &carried, self.config.hidden);
                backend.upload(&step.activations, &mut rows.residual);
            }
        }
        let layouts: Vec<_> = live.iter().zip(folded).map(|(span, folded)| trunk_layout(span, folded)).collect();
        backend.arrange(&layouts, &mut rows.batch);
        for layer in &mut self.layers {
            layer.forward(backend, rows);
        }

        let time = || StageTime { compute_micros: micros_since(start), held_micros: micros_since(arrival) };
        let (Some(terminal), Some(lm_head)) = (&mut self.terminal, self.lm_head.as_ref().or(self.embedding.as_ref()))
        else {
            step.activations = backend.download(&rows.residual);
            step.times.push(time());
            return Ok(Output::Forward(step));
        };
        let mut judged = terminal.judge(backend, lm_head, &rows.residual, &live, &self.ledger);
        let drafting = Instant::now();
        if let (Some(drafter), Some(embedding)) = (&mut self.drafter, &self.embedding) {
            drafter.extend(backend, rows, Tables { embedding, lm_head }, terminal.hidden(), &live, &mut judged);
        }
        let draft_micros = micros_since(drafting);
        let mut judged = judged.into_iter();
        let outcomes = step
            .spans
            .iter()
            .map(|span| if span.void { None } else { judged.next() }.unwrap_or(Outcome::Void))
            .collect();
        step.times.push(time());
        Ok(Output::Verdict(Verdict { step: step.id, outcomes, times: step.times, draft_micros }))
    }

    /// A step comes from a peer, and the back end takes its indices on trust.
    fn check(&self, step: &Step) -> Result<(), Error> {
        let (mut sequences, mut slots) = (HashSet::new(), HashSet::new());
        for span in &step.spans {
            require(
                span.state.is_some() == self.config.delta.is_some(),
                "a span that doesn't suit the model's layers",
            )?;
            if let Some(state) = span.state {
                let exists = |slot: &StateSlot| (slot.0 as usize) < self.state_slots;
                let mut written = [state.slot].into_iter().chain(state.save);
                require(
                    state.restore.iter().all(exists) && written.all(|slot| exists(&slot) && slots.insert(slot)),
                    "a bad state slot",
                )?;
            }
            let next = if let SpanKind::Prefill { next, .. } = &span.kind { next.as_ref() } else { None };
            let sampling = span.sampling;
            require(sequences.insert(span.sequence), "two spans of one sequence in a step")?;
            require(!span.tokens.is_empty(), "an empty span")?;
            require(
                span.tokens.iter().chain(next).all(|token| (token.0 as usize) < self.config.vocab),
                "an unknown token",
            )?;
            require(span.pages.iter().all(|page| (page.0 as usize) < self.kv_pages), "an unknown page")?;
            require(
                end(span) <= self.config.max_positions.min(span.pages.len() * PAGE_TOKENS),
                "a span beyond its pages",
            )?;
            require(
                sampling.temperature >= 0.0 && sampling.top_p > 0.0 && sampling.top_p <= 1.0,
                "bad sampling settings",
            )?;
        }
        let rows: usize = step.spans.iter().filter(|span| !span.void).map(|span| span.tokens.len()).sum();
        require(rows <= self.max_step_tokens, "too many tokens in a step")?;
        require(
            step.activations.len() == if self.is_first { 0 } else { rows * self.config.hidden },
            "the wrong number of activations",
        )
    }
}

fn end(span: &Span) -> usize {
    span.start.index() + span.tokens.len()
}

pub(crate) fn layout(span: &Span, positions: Range<usize>) -> SpanLayout {
    SpanLayout { positions, pages: span.pages.iter().map(|page| page.0).collect(), state: None }
}

fn trunk_layout(span: &Span, folded: Position) -> SpanLayout {
    let index = |slot: StateSlot| slot.0 as usize;
    let state = span.state.map(|state| StateLayout {
        slot: index(state.slot),
        folded: folded.index(),
        settled: state.settled.index(),
        restore: state.restore.map(index),
        save: state.save.map(index),
    });
    SpanLayout { state, ..layout(span, span.start.index()..end(span)) }
}

/// Removes the rows of spans that arrived with `carried` rows and were voided here.
fn drop_void_rows(activations: &mut Vec<f32>, spans: &[Span], carried: &[usize], width: usize) {
    let mut start = 0;
    for (span, rows) in spans.iter().zip(carried) {
        if span.void {
            activations.drain(start..start + rows * width);
        } else {
            start += rows * width;
        }
    }
}

fn micros_since(start: Instant) -> u32 {
    start.elapsed().as_micros().try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests;
