//! What the terminal stage keeps for the sequences that came with a brief.

use std::collections::HashMap;
use std::sync::Arc;

use baton_wire::{Command, MAX_GRAMMAR_BYTES, Opening, Readout, SequenceId, Span, SpanKind, Steering, Step, Token};

use crate::steering::{Grammars, Processor, Workers};
use crate::{Error, require};

#[derive(Default)]
pub struct Briefed {
    pub processor: Option<Processor>,
    pub readout: Option<Readout>,
    /// Of the hidden states so far, added in the order of their positions, so that chunking changes no bit.
    sum: Vec<f64>,
}

pub struct Briefs {
    vocab: usize,
    grammars: Option<Grammars>,
    /// Started when they are first needed.
    workers: Option<Arc<Workers>>,
    sequences: HashMap<SequenceId, Briefed>,
}

impl Briefs {
    pub fn new(vocab: usize) -> Self {
        Self { vocab, grammars: None, workers: None, sequences: HashMap::new() }
    }

    /// Takes in what a step says beside its spans.
    pub fn enter(&mut self, step: &Step) -> Result<(), Error> {
        if let Some(lexicon) = &step.lexicon {
            self.grammars = Some(Grammars::new(lexicon, self.vocab)?);
        }
        for opening in &step.openings {
            self.check(opening)?;
            let processor = opening.brief.steering.as_ref().map(|it| self.processor(it, opening)).transpose()?;
            let briefed = Briefed { processor, readout: opening.brief.readout.clone(), sum: Vec::new() };
            self.sequences.insert(opening.sequence, briefed);
        }
        for command in &step.commands {
            if let Command::Release { sequence } = command {
                self.sequences.remove(sequence);
            }
        }
        Ok(())
    }

    fn processor(&mut self, steering: &Steering, opening: &Opening) -> Result<Processor, Error> {
        if steering.may_be_slow() && self.workers.is_none() {
            self.workers = Some(Workers::start().map_err(|_| Error::ComputeStopped)?.into());
        }
        let grammar = steering.grammar.as_ref().zip(self.grammars.as_mut()).map(|(text, all)| all.get(text));
        let workers = self.workers.clone().filter(|_| steering.may_be_slow());
        Ok(Processor::new(steering.clone(), opening, grammar, workers, self.vocab))
    }

    pub fn get(&mut self, sequence: SequenceId) -> Option<&mut Briefed> {
        self.sequences.get_mut(&sequence)
    }

    pub fn are_steering(&self) -> bool {
        self.sequences.values().any(|briefed| briefed.processor.is_some())
    }

    fn check(&self, Opening { brief, tokens, prompt_tokens, .. }: &Opening) -> Result<(), Error> {
        let mut named = tokens.clone();
        if let Some(steering) = &brief.steering {
            require(*prompt_tokens as usize <= tokens.len(), "a prompt longer than its sequence")?;
            require(steering.grammar.is_none() || self.grammars.is_some(), "a grammar before any lexicon")?;
            require(steering.grammar.as_ref().map_or(0, String::len) <= MAX_GRAMMAR_BYTES, "too long a grammar")?;
            named.extend(steering.bias.iter().map(|(token, _)| token).chain(&steering.stop_tokens));
            named.extend(steering.thinking.iter().flat_map(|thinking| [thinking.open, thinking.close]));
        }
        if let Some(Readout::Logprobs(candidates)) = &brief.readout {
            require(candidates.len() <= MAX_CANDIDATES, "too many tokens to read out")?;
            named.extend(candidates);
        }
        require(named.iter().all(|token| (token.0 as usize) < self.vocab), "an unknown token")
    }
}

/// Their picks must fit the room that is kept for one row's.
const MAX_CANDIDATES: usize = 16;

impl Briefed {
    /// The tokens to score at the span's last row.
    pub fn candidates(&self, span: &Span) -> &[Token] {
        match &self.readout {
            Some(Readout::Logprobs(candidates)) if ends_prompt(span) => candidates,
            _ => &[],
        }
    }

    pub fn pools(&self, span: &Span) -> bool {
        match self.readout {
            Some(Readout::MeanState) => span.kind != SpanKind::Window,
            Some(Readout::LastState) => ends_prompt(span),
            _ => false,
        }
    }

    /// Takes the hidden states of a span that it [`pools`](Self::pools). The result is empty until the prompt's last.
    pub fn pool(&mut self, span: &Span, states: &[f32]) -> Vec<f32> {
        let width = states.len() / span.tokens.len();
        if self.readout == Some(Readout::LastState) {
            return states[states.len() - width..].to_vec();
        }
        self.sum.resize(width, 0.0);
        for state in states.chunks(width) {
            self.sum.iter_mut().zip(state).for_each(|(sum, &value)| *sum += f64::from(value));
        }
        let count = (span.start.index() + span.tokens.len()) as f64;
        self.sum.iter().filter(|_| ends_prompt(span)).map(|sum| (sum / count) as f32).collect()
    }
}

fn ends_prompt(span: &Span) -> bool {
    matches!(span.kind, SpanKind::Prefill { next: None, .. })
}
