//! A stage with the real ledger, and a model that is only a hash of the context.
//!
//! Each stage works that hash out from its own KV pages, and again from its own recurrent state. A stale, shared or
//! misplaced page or state therefore changes the answer, as it would in a real model.

use std::ops::Range;

use baton_coordinator::scheduler::Settings;
use baton_stage::Ledger;
use baton_wire::{Draft, Outcome, PAGE_TOKENS, Position, Scored, Span, SpanKind, Step, Token};

/// Few enough for suffixes to match by chance.
pub const VOCAB: u32 = 4;
/// A prompt with this token in it crashes any stage that computes it.
pub const POISON: Token = Token(99);
const LOG_ROWS: usize = baton_wire::MAX_UNSETTLED_TOKENS;
const UNSET: Token = Token(u32::MAX);

pub fn fold(hash: u64, token: Token) -> u64 {
    let mixed = (hash ^ u64::from(token.0 ^ 0x5bd1)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ mixed >> 29
}

/// Every token has the hash as its log-probability, so that a wrong context shows even where the token is the same.
pub fn sample(context: u64, seed: u64) -> Scored {
    let token = Token((fold(context ^ seed, UNSET) % 7 % u64::from(VOCAB)) as u32);
    Scored { token, logprob: Some((context % (1 << 24)) as f32), ..Scored::default() }
}

#[derive(Clone)]
struct State {
    hash: u64,
    log: [Token; LOG_ROWS],
}

/// A step, and for each span the context's hash after each token.
pub struct Packet {
    pub step: Step,
    pub hashes: Vec<Vec<u64>>,
}

pub struct Stage {
    pub ledger: Ledger,
    cache: Vec<Token>,
    /// For a sliding-window layer: the hash up to each token.
    window_cache: Vec<u64>,
    window: usize,
    states: Vec<State>,
}

impl Stage {
    pub fn new(settings: &Settings) -> Self {
        let states = vec![State { hash: 1, log: [UNSET; LOG_ROWS] }; settings.state_slots];
        Self {
            ledger: Ledger::default(),
            cache: vec![UNSET; settings.kv_pages * PAGE_TOKENS],
            window_cache: vec![0; settings.window_cache.map_or(0, |cache| cache.pages) * PAGE_TOKENS],
            window: settings.window_cache.map_or(0, |cache| cache.window),
            states,
        }
    }

    pub fn run(&mut self, Packet { step, hashes }: &mut Packet) {
        let folds = self.ledger.enter(&step.commands, &mut step.spans).unwrap();
        hashes.resize(step.spans.len(), Vec::new());
        let live = step.spans.iter().zip(hashes).filter(|(span, _)| !span.void);
        for ((span, hashes), folding) in live.zip(folds) {
            let mut ours = self.attend(span);
            let is_in_window = self.slide(span, &ours);
            ours.drain(..span.start.index());
            let agree = is_in_window
                && self.recur(span, folding).is_none_or(|hash| Some(&hash) == ours.last())
                && (hashes.is_empty() || *hashes == ours);
            *hashes = if agree { ours } else { vec![0xbad; ours.len()] };
        }
    }

    /// The hash after each token from the first.
    fn attend(&mut self, span: &Span) -> Vec<u64> {
        let (start, slot) =
            (span.start.index(), |at: usize| span.pages[at / PAGE_TOKENS].0 as usize * PAGE_TOKENS + at % PAGE_TOKENS);
        (start..).zip(&span.tokens).for_each(|(at, token)| self.cache[slot(at)] = *token);
        let hashes = (0..start + span.tokens.len()).scan(0, |hash, at| {
            *hash = fold(*hash, self.cache[slot(at)]);
            Some(*hash)
        });
        hashes.collect()
    }

    /// Whether the pages of the sliding window hold what they should.
    fn slide(&mut self, span: &Span, hashes: &[u64]) -> bool {
        let Some(pages) = &span.window_pages else { return true };
        let slot =
            |at: usize| pages.ids[at / PAGE_TOKENS - pages.first as usize].0 as usize * PAGE_TOKENS + at % PAGE_TOKENS;
        span.positions().for_each(|at| self.window_cache[slot(at)] = hashes[at]);
        let first = (span.start.index() + 1).saturating_sub(self.window);
        (first..hashes.len()).all(|at| self.window_cache[slot(at)] == hashes[at])
    }

    /// The hash after the span's last token.
    fn recur(&mut self, span: &Span, folding: Range<usize>) -> Option<u64> {
        let (usage, start) = (span.state?, span.start.index());
        let mut state = self.states[usage.restore.unwrap_or(usage.slot).0 as usize].clone();
        let mut hash = if folding.start == 0 { 0 } else { state.hash };
        state.hash = hash;
        for at in folding.start..start + span.tokens.len() {
            let token = if at < start { state.log[at % LOG_ROWS] } else { span.tokens[at - start] };
            (state.log[at % LOG_ROWS], hash) = (token, fold(hash, token));
            if at < folding.end {
                state.hash = hash;
            }
        }
        usage.save.into_iter().chain([usage.slot]).for_each(|slot| self.states[slot.0 as usize] = state.clone());
        Some(hash)
    }

    /// As the terminal stage when a grammar is not ready. `None` if the span has no sample to defer.
    pub fn defer(&self, span: &Span) -> Option<Outcome> {
        let kept = span.kind.kept(span.tokens.len(), 0);
        let again = *span.tokens.get(kept).filter(|_| !span.void)?;
        self.ledger.sampled(span.sequence, Position::at(span.start.index() + kept), again);
        Some(Outcome::Done { scores: Vec::new(), samples: Vec::new(), drafts: Vec::new(), pooled: Vec::new() })
    }

    /// As the terminal stage, whose drafts are right for as long as `guesses_right` says.
    pub fn judge(&self, span: &Span, hashes: &[u64], mut guesses_right: impl FnMut() -> bool) -> Outcome {
        let pick = |hash: &u64| sample(*hash, span.sampling.seed);
        let (samples, kept): (Vec<_>, _) = match span.kind {
            _ if span.void => return Outcome::Void,
            SpanKind::Prefill { next: Some(_), .. } => (Vec::new(), hashes.len()),
            SpanKind::Prefill { next: None, .. } => (hashes.last().map(pick).into_iter().collect(), hashes.len()),
            SpanKind::Window => {
                let accepted = hashes
                    .iter()
                    .zip(&span.tokens[1..])
                    .take_while(|(hash, draft)| pick(hash).token == **draft)
                    .count();
                (hashes[..=accepted].iter().map(pick).collect(), accepted + 1)
            }
        };
        let mut drafts = Vec::new();
        if let Some(last) = samples.last() {
            self.ledger.sampled(span.sequence, Position::at(span.start.index() + kept), last.token);
            let mut hash = fold(hashes[kept - 1], last.token);
            for _ in 0..span.draft_depth {
                let token = Token((pick(&hash).token.0 + u32::from(!guesses_right())) % VOCAB);
                hash = fold(hash, token);
                drafts.push(Draft { token, confidence: 0.9 });
            }
        }
        Outcome::Done { scores: Vec::new(), samples, drafts, pooled: Vec::new() }
    }
}
