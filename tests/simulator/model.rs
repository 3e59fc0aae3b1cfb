//! A stage with the real ledger and seals, and a model that is only a hash of the context.
//!
//! Each layer works that hash out from its own KV pages, and again from its own recurrent state. A stale, shared or
//! misplaced page or state therefore changes the answer, as it would in a real model.

use std::collections::BTreeMap;
use std::ops::Range;

use baton_coordinator::scheduler::Settings;
use baton_stage::Ledger;
use baton_stage::blocks::BlockStore;
use baton_wire::{BlockKind, Draft, Outcome, PAGE_TOKENS, Position, Scored, Span, SpanKind, Step, Token};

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

/// A network's guess. If that is one too high, the right token is its runner-up.
pub fn drafted(token: Token) -> Scored {
    let top = [VOCAB - 1, 1].map(|shift| (Token((token.0 + shift) % VOCAB), -1.5)).into();
    Scored { token, logprob: Some(-0.1), top, entropy: None }
}

/// A step, and for each span the context's hash after each row.
pub struct Packet {
    pub step: Step,
    pub hashes: Vec<Vec<u64>>,
}

/// A hash, and then the log.
const STATE_VALUES: usize = 1 + LOG_ROWS;

pub struct Layer {
    /// It is in all that the layer stores, so that another's pages would not do.
    salt: u64,
    cache: Vec<u64>,
    /// For a sliding window: the hash up to each token.
    window_cache: Vec<u64>,
    window: usize,
    states: Vec<u64>,
}

impl Layer {
    pub fn new(index: u32, settings: &Settings) -> Self {
        Self {
            salt: u64::from(index) << 8,
            cache: vec![u64::MAX; settings.kv_pages * PAGE_TOKENS],
            window_cache: vec![0; settings.window_cache.map_or(0, |cache| cache.pages) * PAGE_TOKENS],
            window: settings.window_cache.map_or(0, |cache| cache.window),
            states: vec![u64::MAX; settings.state_slots * STATE_VALUES],
        }
    }

    pub fn sizes(&self) -> [usize; 3] {
        [&self.cache, &self.window_cache, &self.states].map(Vec::len)
    }

    pub fn kinds(&self) -> impl Iterator<Item = BlockKind> + use<> {
        let all = [BlockKind::Page, BlockKind::WindowPage, BlockKind::State].into_iter().zip(self.sizes());
        all.filter(|(_, size)| *size > 0).map(|(kind, _)| kind)
    }

    pub fn block(&mut self, kind: BlockKind, index: u32) -> &mut [u64] {
        let (values, size) = match kind {
            BlockKind::Page => (&mut self.cache, PAGE_TOKENS),
            BlockKind::WindowPage => (&mut self.window_cache, PAGE_TOKENS),
            BlockKind::State => (&mut self.states, STATE_VALUES),
        };
        &mut values[index as usize * size..][..size]
    }

    /// The hash after each of the span's rows, unless the caches disagree.
    fn run(&mut self, span: &Span, folding: Range<usize>) -> Option<Vec<u64>> {
        let mut hashes = self.run_chain(span, folding)?;
        for alternative in &span.alternatives {
            let position = span.start.index() + alternative.offset as usize;
            let number = position / PAGE_TOKENS;
            let windows = span.window_pages.as_ref().map(|it| it.page(number)).zip(alternative.window_page);
            let forks = windows.map(|pair| (BlockKind::WindowPage, pair));
            for (kind, (from, to)) in
                forks.into_iter().chain([(BlockKind::Page, (span.pages[number], alternative.page))])
            {
                let earlier = self.block(kind, from.0)[..position % PAGE_TOKENS].to_vec();
                self.block(kind, to.0)[..earlier.len()].copy_from_slice(&earlier);
            }
            let leaf =
                Span { start: Position::at(position), tokens: vec![alternative.token], ..span.branch(alternative) };
            hashes.extend(self.run_chain(&leaf, 0..0)?);
        }
        Some(hashes)
    }

    fn run_chain(&mut self, span: &Span, folding: Range<usize>) -> Option<Vec<u64>> {
        let mut hashes = self.attend(span);
        let is_in_window = self.slide(span, &hashes);
        hashes.drain(..span.start.index());
        (self.recur(span, folding).is_none_or(|hash| Some(&hash) == hashes.last()) && is_in_window).then_some(hashes)
    }

    /// The hash after each token from the first.
    fn attend(&mut self, span: &Span) -> Vec<u64> {
        let slot = |at: usize| span.pages[at / PAGE_TOKENS].0 as usize * PAGE_TOKENS + at % PAGE_TOKENS;
        span.positions()
            .zip(&span.tokens)
            .for_each(|(at, token)| self.cache[slot(at)] = u64::from(token.0) ^ self.salt);
        let hashes = (0..span.positions().end).scan(0, |hash, at| {
            *hash = fold(*hash, Token((self.cache[slot(at)] ^ self.salt) as u32));
            Some(*hash)
        });
        hashes.collect()
    }

    /// Whether the pages of the sliding window hold what they should.
    fn slide(&mut self, span: &Span, hashes: &[u64]) -> bool {
        let Some(pages) = &span.window_pages else { return true };
        let slot =
            |at: usize| pages.ids[at / PAGE_TOKENS - pages.first as usize].0 as usize * PAGE_TOKENS + at % PAGE_TOKENS;
        span.positions().for_each(|at| self.window_cache[slot(at)] = hashes[at] ^ self.salt);
        let first = (span.start.index() + 1).saturating_sub(self.window);
        (first..hashes.len()).all(|at| self.window_cache[slot(at)] == hashes[at] ^ self.salt)
    }

    /// The hash after the span's last token.
    fn recur(&mut self, span: &Span, folding: Range<usize>) -> Option<u64> {
        let usage = span.state?;
        let start = span.start.index();
        let mut state = self.block(BlockKind::State, usage.restore.unwrap_or(usage.slot).0).to_vec();
        let (stored, log) = state.split_first_mut().unwrap();
        let mut hash = if folding.start == 0 { 0 } else { *stored ^ self.salt };
        *stored = hash ^ self.salt;
        for at in folding.start..span.positions().end {
            let token = if at < start { Token(log[at % LOG_ROWS] as u32) } else { span.tokens[at - start] };
            log[at % LOG_ROWS] = token.0.into();
            hash = fold(hash, token);
            if at < folding.end {
                *stored = hash ^ self.salt;
            }
        }
        let slots = usage.save.into_iter().chain([usage.slot]);
        slots.for_each(|slot| self.block(BlockKind::State, slot.0).copy_from_slice(&state));
        Some(hash)
    }
}

#[derive(Default)]
pub struct Stage {
    pub ledger: Ledger,
    pub block_store: BlockStore,
    pub layers: BTreeMap<u32, Layer>,
}

impl Stage {
    /// With one layer.
    pub fn new(settings: &Settings) -> Self {
        Self { layers: [(0, Layer::new(0, settings))].into(), ..Self::default() }
    }

    pub fn run(&mut self, Packet { step, hashes }: &mut Packet) {
        self.block_store.seals.enter(step);
        let folds = self.ledger.enter(&step.commands, &mut step.spans).unwrap();
        hashes.resize(step.spans.len(), Vec::new());
        let live = step.spans.iter().zip(hashes).filter(|(span, _)| !span.void);
        for ((span, hashes), folding) in live.zip(folds) {
            for layer in self.layers.values_mut() {
                let ours = layer.run(span, folding.clone()).filter(|ours| hashes.is_empty() || hashes == ours);
                *hashes = ours.unwrap_or_else(|| vec![0xbad; span.rows()]);
            }
        }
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
        // The hashes of the rows that are sampled.
        let path = match span.kind {
            _ if span.void => return Outcome::Void,
            SpanKind::Encode | SpanKind::Prefill { next: Some(_), .. } => Vec::new(),
            SpanKind::Prefill { next: None, .. } => hashes[hashes.len() - 1..].to_vec(),
            SpanKind::Window => {
                let drafts = hashes.iter().zip(&span.tokens[1..]);
                let held = 1 + drafts.take_while(|(hash, draft)| pick(hash).token == **draft).count();
                let wanted = (held as u32, pick(&hashes[held - 1]).token);
                let leaf = span.alternatives.iter().position(|it| (it.offset, it.token) == wanted);
                leaf.inspect(|_| self.ledger.cancel(span.sequence, span.epoch));
                hashes[..held].iter().copied().chain(leaf.map(|leaf| hashes[span.tokens.len() + leaf])).collect()
            }
        };
        let samples: Vec<_> = path.iter().map(pick).collect();
        let mut drafts = Vec::new();
        if let Some((last, hash)) = samples.last().zip(path.last()) {
            let kept = span.kind.kept(span.tokens.len(), samples.len());
            self.ledger.sampled(span.sequence, Position::at(span.start.index() + kept), last.token);
            let mut hash = fold(*hash, last.token);
            for _ in 0..span.draft_depth {
                let token = Token((pick(&hash).token.0 + u32::from(!guesses_right())) % VOCAB);
                hash = fold(hash, token);
                drafts.push(Draft::from(&drafted(token)));
            }
        }
        Outcome::Done { scores: Vec::new(), samples, drafts, pooled: Vec::new() }
    }
}
