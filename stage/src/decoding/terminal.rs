//! The end of the model: sampling, scoring, and the judgement of verify windows.

use std::time::{Duration, Instant};

use baton_kernels::{Backend, Pick, Sample, Write};
use baton_model::ModelSpec;
use baton_wire::{Alternative, Outcome, Position, Scored, Span, SpanKind, Token};

use crate::decoding::logits::{Masks, Processor};
use crate::decoding::requests::RequestStates;
use crate::model::loader::Loader;
use crate::model::streams::FinalNorm;
use crate::{Error, Ledger};

/// The longest that a step waits for grammars. The samples of those that take longer are deferred.
const MASK_WAIT: Duration = Duration::from_millis(20);

/// Turns chosen rows of hidden states into tokens.
pub struct Sampler<B: Backend> {
    chosen: B::Rows,
    /// The model's scale for logits, if it has one, and the same rows times that.
    scaled: Option<(f32, B::Rows)>,
    soft_cap: Option<f32>,
    pub logits: B::Rows,
}

impl<B: Backend> Sampler<B> {
    pub fn new(backend: &mut B, spec: &ModelSpec, vocab: usize) -> Result<Self, Error> {
        let mut rows = |width| backend.rows(B::LOGIT_ROWS, width);
        let scale = spec.head.logit_scale;
        let scaled = if scale == 1.0 { None } else { Some((scale, rows(spec.hidden)?)) };
        Ok(Self { chosen: rows(spec.hidden)?, scaled, soft_cap: spec.head.soft_cap, logits: rows(vocab)? })
    }

    /// Has the back end sample for each (row of `hidden`, pick). `tokens` is as in [`Backend::sample`].
    pub fn pick(
        &mut self,
        backend: &mut B,
        head: &B::Matrix,
        tokens: Option<&[u32]>,
        hidden: &B::Rows,
        picks: &[(usize, Pick)],
    ) {
        for chunk in picks.chunks(B::LOGIT_ROWS) {
            let (pairs, picks): (Vec<_>, Vec<_>) =
                chunk.iter().enumerate().map(|(to, &(from, pick))| ((from, to), pick)).unzip();
            backend.copy_rows(hidden, &pairs, pairs.len(), &mut self.chosen);
            if let Some((scale, scaled)) = &mut self.scaled {
                backend.scale(&self.chosen, *scale, Write::Replace, scaled);
            }
            let input = self.scaled.as_ref().map_or(&self.chosen, |(_, scaled)| scaled);
            backend.project(input, head, Write::Replace, &mut self.logits);
            self.soft_cap.iter().for_each(|&cap| backend.soft_cap(&mut self.logits, cap));
            backend.sample(&self.logits, tokens, &picks);
        }
    }
}

/// How the token at `position` of a span's sequence is sampled, with or without drafts.
pub fn pick_at(span: &Span, position: usize) -> Pick<'static> {
    let sampling = span.sampling;
    Pick {
        forced: None,
        temperature: sampling.temperature,
        top_k: sampling.top_k as usize,
        top_p: sampling.top_p,
        min_p: sampling.min_p,
        top_n_sigma: sampling.top_n_sigma,
        seed: sampling.seed,
        position: position as u32,
        logprobs: sampling.logprobs.map(|count| count as usize),
        entropy: sampling.entropy,
        edit: None,
    }
}

pub struct Terminal<B: Backend> {
    norm: FinalNorm<B>,
    hidden: B::Rows,
    picker: Sampler<B>,
    pub requests: RequestStates,
}

/// What changes the logits of the rows of a span that are sampled.
#[derive(Clone)]
pub enum Edits {
    Nothing,
    /// For as many rows as are worth it.
    Ready(Masks),
    Deferred,
}

/// What the device has been asked to pick for some spans.
pub struct Asked {
    edits: Vec<Edits>,
    /// For each span: its first row, and how many picks are its own and how many are for candidates.
    counts: Vec<(usize, usize, usize)>,
    rows: usize,
    pools: bool,
}

impl<B: Backend> Terminal<B> {
    pub fn load(loader: &mut Loader<B>, capacity: usize) -> Result<Self, Error> {
        let spec = loader.spec;
        Ok(Self {
            norm: FinalNorm::load(loader, &spec.head_scope(), &spec.head, capacity)?,
            hidden: loader.backend.rows(capacity, spec.hidden)?,
            picker: Sampler::new(loader.backend, spec, spec.vocab)?,
            requests: RequestStates::new(spec.vocab),
        })
    }

    /// The last judged step's rows, after the final norm.
    pub fn hidden(&self) -> &B::Rows {
        &self.hidden
    }

    /// What [`ask`](Self::ask) needs for each span. It is worked out on the host, while a device runs the layers.
    pub fn edits(&mut self, spans: &[&Span]) -> Vec<Edits> {
        let mut is_any_on_time = false;
        for span in spans {
            let processor = self.processor(span);
            is_any_on_time |= processor.is_none_or(|(processor, drafts)| {
                processor.request(drafts);
                !processor.is_lagging()
            });
        }
        let start = Instant::now();
        let collect = |span: &&Span| {
            let Some((processor, drafts)) = self.processor(span) else { return Edits::Nothing };
            // A step of nothing but laggards waits for them, or else the pipeline would spin.
            let deadline = if processor.is_lagging() && is_any_on_time { start } else { start + MASK_WAIT };
            processor.collect(drafts, deadline).map_or(Edits::Deferred, Edits::Ready)
        };
        spans.iter().map(collect).collect()
    }

    /// That of a span which samples and has logits processors, and the span's drafts.
    fn processor<'a>(&mut self, span: &'a Span) -> Option<(&mut Processor, &'a [Token])> {
        let processor = self.requests.get(span.sequence)?.processor.as_mut()?;
        match span.kind {
            SpanKind::Prefill { next: Some(_), .. } | SpanKind::Encode => None,
            SpanKind::Prefill { next: None, .. } => Some((processor, &[])),
            SpanKind::Window => Some((processor, &span.tokens[1..])),
        }
    }

    /// Sets the device picking tokens for the spans, whose rows are in `residual`.
    pub fn ask(
        &mut self,
        backend: &mut B,
        lm_head: &B::Matrix,
        residual: &B::Rows,
        spans: &[&Span],
        edits: Vec<Edits>,
    ) -> Asked {
        self.norm.apply(backend, residual, &mut self.hidden);
        let mut picks = Vec::new();
        let mut counts = Vec::new();
        let mut rows = 0;
        let mut pools = false;
        for (span, edits) in spans.iter().zip(&edits) {
            let before = picks.len();
            let request = self.requests.get(span.sequence);
            picks.extend((0..span.tokens.len()).filter_map(|at| Some((rows + at, wanted(span, at, edits)?))));
            // Logits processors follow only the chain.
            let alternatives = span.alternatives.iter().filter(|_| matches!(edits, Edits::Nothing));
            let pick = |it: &Alternative| pick_at(span, span.start.index() + it.offset as usize + 1);
            picks.extend((rows + span.tokens.len()..).zip(alternatives.map(pick)));
            let own = picks.len() - before;
            let candidates = request.as_ref().map_or(&[][..], |it| it.candidates(span));
            let score = |token: &Token| Pick { forced: Some(token.0), logprobs: Some(0), ..Pick::GREEDY };
            picks.extend(candidates.iter().map(|token| (rows + span.tokens.len() - 1, score(token))));
            counts.push((rows, own, candidates.len()));
            pools |= request.is_some_and(|request| request.pools(span));
            rows += span.rows();
        }
        self.picker.pick(backend, lm_head, None, &self.hidden, &picks);
        backend.start_samples();
        Asked { edits, counts, rows, pools }
    }

    /// Waits for the picks, and gives the outcome of each span. Drafts are left for the MTP head to add.
    pub fn judge(
        &mut self,
        backend: &mut B,
        spans: &[&Span],
        asked: Asked,
        ledger: &Ledger,
    ) -> Result<Vec<Outcome>, Error> {
        let Asked { edits, counts, rows, pools } = asked;
        let mut samples = backend.finish_samples()?.into_iter();
        let states = if pools { backend.download(&self.hidden)? } else { Vec::new() };

        let mut outcomes = Vec::new();
        for ((span, edits), (first_row, own, candidates)) in spans.iter().zip(edits).zip(counts) {
            let picked = samples.by_ref().take(own).map(|sample| sample.map(scored)).collect();
            let logprobs = samples.by_ref().take(candidates).filter_map(|sample| sample?.logprob).collect();
            let mut outcome = match edits {
                Edits::Ready(Err(reason)) => Outcome::Stuck(reason),
                Edits::Deferred => deferred(picked),
                _ => outcome(span, picked),
            };
            if let Outcome::Done { samples, pooled, .. } = &mut outcome {
                // After a deferral, the next window begins with the token that the sample was to follow.
                let kept = span.kind.kept(span.tokens.len(), samples.len());
                if let Some(next) = samples.last().map(|last| last.token).or(span.tokens.get(kept).copied()) {
                    ledger.sampled(span.sequence, Position::at(span.start.index() + kept), next);
                }
                // The windows behind it follow the draft that was rejected, even if they begin with the last sample.
                if span.alternatives.iter().any(|alternative| alternative.is_accepted(samples)) {
                    ledger.cancel(span.sequence, span.epoch);
                }
                if let Some(request) = self.requests.get(span.sequence) {
                    if let Some(processor) = &mut request.processor {
                        samples.iter().for_each(|sample| processor.advance(sample.token));
                    }
                    let width = states.len() / rows;
                    let own = &states[first_row * width..][..span.tokens.len() * width];
                    *pooled = if request.pools(span) { request.pool(span, own) } else { logprobs };
                }
            }
            outcomes.push(outcome);
        }
        Ok(outcomes)
    }
}

/// What the span wants from the logits of its row `offset`, if anything.
fn wanted<'a>(span: &Span, offset: usize, edits: &'a Edits) -> Option<Pick<'a>> {
    let pick = pick_at(span, span.start.index() + offset + 1);
    let sample = |index: usize| match edits {
        Edits::Nothing => Some(pick),
        Edits::Ready(edits) => Some(Pick { edit: Some(edits.as_ref().ok()?.get(index)?), ..pick }),
        Edits::Deferred => None,
    };
    let SpanKind::Prefill { next, score } = span.kind else { return sample(offset) };
    match span.tokens.get(offset + 1).copied().or(next) {
        Some(known) => score.then_some(Pick { forced: Some(known.0), ..pick }),
        None => sample(0),
    }
}

/// Only a prompt's known tokens were picked.
fn deferred(picked: Vec<Option<Scored>>) -> Outcome {
    let Some(scores) = picked.into_iter().collect() else { return Outcome::NotFinite };
    Outcome::Done { scores, samples: Vec::new(), drafts: Vec::new(), pooled: Vec::new() }
}

fn outcome(span: &Span, mut picked: Vec<Option<Scored>>) -> Outcome {
    let (scores, samples) = match span.kind {
        SpanKind::Prefill { next, .. } => {
            let Some(mut scores) = picked.into_iter().collect::<Option<Vec<_>>>() else { return Outcome::NotFinite };
            let samples = scores.split_off(scores.len() - usize::from(next.is_none()));
            (scores, samples)
        }
        SpanKind::Encode => (Vec::new(), Vec::new()),
        SpanKind::Window => {
            let of_alternatives = picked.split_off(picked.len().min(span.tokens.len()));
            // A row that is not finite ends the window early. It fails the request only once it comes first in one,
            // which is when it would have without drafts.
            let mut samples: Vec<_> = picked.into_iter().map_while(|sample| sample).collect();
            let accepted =
                samples.iter().zip(&span.tokens[1..]).take_while(|(sample, draft)| sample.token == **draft).count();
            samples.truncate(accepted + 1);
            let Some(last) = samples.last() else { return Outcome::NotFinite };
            let wanted = (samples.len() as u32, last.token);
            let taken = span.alternatives.iter().zip(of_alternatives).find(|(it, _)| (it.offset, it.token) == wanted);
            samples.extend(taken.and_then(|(_, sample)| sample));
            (Vec::new(), samples)
        }
    };
    Outcome::Done { scores, samples, drafts: Vec::new(), pooled: Vec::new() }
}

pub fn scored(sample: Sample) -> Scored {
    let top = sample.top.into_iter().map(|(token, logprob)| (Token(token), logprob)).collect();
    Scored { token: Token(sample.token), logprob: sample.logprob, top, entropy: sample.entropy }
}
