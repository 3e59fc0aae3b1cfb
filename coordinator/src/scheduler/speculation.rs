//! Which drafts to send. They change how fast an answer comes and never what it is.

use std::collections::VecDeque;

use baton_wire::{Draft, Token};

use super::cost::Costs;
use super::suffix::SuffixIndex;

/// The most drafts that `Auto` puts in one window.
const MAX_DRAFTS: usize = 15;

/// The rows of any other window. A longer run of drafts is cut into several, so that they overlap across stages.
const WINDOW_ROWS: usize = 8;

/// How far to draft, unless told.
const SUFFIX_DRAFTS: u8 = 7;
const MTP_DEPTH: u8 = 3;
const AUTO_MTP_DEPTH: u8 = 8;

/// The head's drafts are tracked in this many equal classes of its confidence.
const CONFIDENCE_CLASSES: usize = 8;

/// While the MTP head doesn't pay, it still drafts one token in this many steps, to see whether that has changed.
const PROBE_INTERVAL: u64 = 16;

/// A window follows others only if all the drafts before it are at least this likely to hold.
const FOLLOW_ON_CONFIDENCE: f64 = 0.3;

/// The shortest suffix match of each class whose drafts are tracked together, and the first guess at how they fare.
const MATCH_CLASSES: [(usize, f64); 5] = [(2, 0.3), (3, 0.5), (4, 0.65), (6, 0.8), (12, 0.95)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Speculate {
    Off,
    /// Always draft from suffix matches.
    Ngram,
    /// Always draft from the MTP head.
    Mtp,
    /// Use whichever source and length is predicted to be fastest, which may be none.
    Auto,
}

/// What one sequence's drafts come from.
#[derive(Default)]
pub struct Hints {
    suffixes: SuffixIndex,
    /// The head's guess at what follows the committed tokens.
    pub mtp_drafts: VecDeque<Draft>,
}

/// What holds for all the windows of a step.
pub struct DraftPlan {
    pub mtp_depth: u8,
    /// Seconds per round of decoding, by the number of drafts in each window.
    cycles: Vec<f64>,
}

pub struct Speculator {
    mode: Speculate,
    /// The most tokens to ask of the MTP head, which is none if there isn't one.
    deepest: u8,
    suffix_drafts: usize,
    /// Moving averages: how often a draft holds when those before it did, and what the head needs for each.
    suffix_acceptance: [f64; MATCH_CLASSES.len()],
    confidence_acceptance: [f64; CONFIDENCE_CLASSES],
    mtp_acceptance: f64,
    mtp_seconds: f64,
    /// Rows in recent windows.
    window: f64,
    mtp_depth: u8,
    plans: u64,
}

/// Drafts, and each one's chance of holding if those before it do.
trait Chain: Iterator<Item = (Token, f64)> + Clone {}

impl<T: Iterator<Item = (Token, f64)> + Clone> Chain for T {}

fn take(chain: impl Chain, count: usize) -> Vec<Token> {
    chain.take(count).map(|(token, _)| token).collect()
}

fn blend(average: &mut f64, value: impl Into<f64>, rate: f64) {
    *average += (value.into() - *average) * rate;
}

fn class(match_length: usize) -> usize {
    MATCH_CLASSES.iter().rposition(|(shortest, _)| match_length >= *shortest).unwrap_or(0)
}

fn confidence_class(draft: &Draft) -> usize {
    ((draft.confidence * CONFIDENCE_CLASSES as f32) as usize).min(CONFIDENCE_CLASSES - 1)
}

/// The number of drafts that yields most tokens per second, and that rate. `odds` gives each draft's chance of holding.
fn best_length(odds: impl Iterator<Item = f64>, seconds: impl Fn(usize) -> f64) -> (usize, f64) {
    let mut best = (0, 1.0 / seconds(0));
    let mut reach = 1.0;
    let mut tokens = 1.0;
    for (length, odds) in (1..).zip(odds) {
        reach *= odds;
        tokens += reach;
        if tokens / seconds(length) > best.1 {
            best = (length, tokens / seconds(length));
        }
    }
    best
}

impl Speculator {
    pub fn new(mode: Speculate, mtp_head: bool, draft_tokens: Option<u8>) -> Self {
        let deepest = match mode {
            Speculate::Mtp if mtp_head => draft_tokens.unwrap_or(MTP_DEPTH),
            Speculate::Auto if mtp_head => draft_tokens.unwrap_or(AUTO_MTP_DEPTH).min(MAX_DRAFTS as u8),
            _ => 0,
        };
        Self {
            mode,
            deepest,
            suffix_drafts: draft_tokens.unwrap_or(SUFFIX_DRAFTS).into(),
            confidence_acceptance: std::array::from_fn(|class| (class as f64 + 0.5) / CONFIDENCE_CLASSES as f64),
            suffix_acceptance: MATCH_CLASSES.map(|(_, acceptance)| acceptance),
            mtp_acceptance: 0.5,
            mtp_seconds: 0.0,
            window: 1.0,
            mtp_depth: if mode == Speculate::Auto { deepest.min(MTP_DEPTH) } else { deepest },
            plans: 0,
        }
    }

    pub fn usual_window(&self) -> usize {
        self.window.round() as usize
    }

    /// The depth last planned.
    pub fn mtp_depth(&self) -> u8 {
        self.mtp_depth
    }

    pub fn plan(&mut self, costs: &Costs, decoding: usize) -> DraftPlan {
        if self.mode != Speculate::Auto {
            return DraftPlan { mtp_depth: self.mtp_depth, cycles: Vec::new() };
        }
        let cycles: Vec<_> = (0..=MAX_DRAFTS).map(|drafts| costs.decode_groups(decoding, drafts + 1, 0.0).1).collect();
        self.plans += 1;
        let odds = std::iter::repeat_n(self.mtp_acceptance, self.deepest.into());
        let cycle = |depth: usize| costs.decode_groups(decoding, depth + 1, depth as f64 * self.mtp_seconds).1;
        self.mtp_depth = best_length(odds, cycle).0 as u8;
        let probes = self.deepest > 0 && self.plans.is_multiple_of(PROBE_INTERVAL);
        DraftPlan { mtp_depth: self.mtp_depth.max(probes.into()), cycles }
    }

    /// At most `limit` drafts to follow `tokens`.
    pub fn drafts(&mut self, plan: &DraftPlan, hints: &mut Hints, tokens: &[Token], limit: usize) -> Vec<Token> {
        let drafts = match self.mode {
            Speculate::Off => Vec::new(),
            Speculate::Mtp => take(self.head_chain(&hints.mtp_drafts), limit.min(WINDOW_ROWS - 1)),
            Speculate::Ngram => {
                take(self.suffix_chain(&mut hints.suffixes, tokens, &[]), limit.min(self.suffix_drafts))
            }
            Speculate::Auto => self.best_drafts(plan, hints, tokens, limit.min(MAX_DRAFTS)),
        };
        blend(&mut self.window, drafts.len() as f64 + 1.0, 0.1);
        drafts
    }

    /// The better of a suffix match, and the head's drafts extended by one; each cut where it stops paying.
    fn best_drafts(&self, plan: &DraftPlan, hints: &mut Hints, tokens: &[Token], limit: usize) -> Vec<Token> {
        let seconds = |drafts: usize| plan.cycles[drafts];
        let from_suffix = self.suffix_chain(&mut hints.suffixes, tokens, &[]);
        let (suffix_length, suffix_rate) = best_length(from_suffix.clone().take(limit).map(|(_, odds)| odds), seconds);
        let guesses = take(self.head_chain(&hints.mtp_drafts), limit);
        if !guesses.is_empty() {
            let extension = self.suffix_chain(&mut hints.suffixes, tokens, &guesses);
            let from_head = self.head_chain(&hints.mtp_drafts).chain(extension);
            let (length, rate) = best_length(from_head.clone().take(limit).map(|(_, odds)| odds), seconds);
            if rate > suffix_rate {
                return take(from_head, length);
            }
        }
        take(from_suffix, suffix_length)
    }

    fn head_chain(&self, drafts: &VecDeque<Draft>) -> impl Chain {
        drafts.iter().map(|draft| (draft.token, self.confidence_acceptance[confidence_class(draft)]))
    }

    /// Each draft that holds makes the match one longer. It has no end, unless it is empty.
    fn suffix_chain<'a>(
        &'a self,
        index: &mut SuffixIndex,
        tokens: &'a [Token],
        ahead: &'a [Token],
    ) -> impl Chain + use<'a> {
        index.find(tokens, ahead).into_iter().flat_map(|found| {
            found.drafts(tokens, ahead).zip((found.length..).map(|length| self.suffix_acceptance[class(length)]))
        })
    }

    /// At most `limit` drafts to follow those in flight, or none if they would probably be wasted.
    pub fn further_drafts(&self, hints: &mut Hints, tokens: &[Token], ahead: &[Token], limit: usize) -> Vec<Token> {
        let reach = ahead.len() + limit.min(WINDOW_ROWS);
        let likely = |odds: &[f64]| odds.iter().take(ahead.len() + 1).product::<f64>() >= FOLLOW_ON_CONFIDENCE;
        let rest = |(drafts, odds): (Vec<Token>, Vec<f64>)| {
            let wanted = self.mode == Speculate::Mtp || likely(&odds);
            drafts.strip_prefix(ahead).filter(|rest| wanted && !rest.is_empty()).map(<[_]>::to_vec)
        };
        let from_suffix = || rest(self.suffix_chain(&mut hints.suffixes, tokens, &[]).take(reach).unzip());
        let from_head = || rest(self.head_chain(&hints.mtp_drafts).take(reach).unzip());
        self.uses_suffixes().then(from_suffix).flatten().or_else(from_head).unwrap_or_default()
    }

    /// `next` is about to follow `tokens`. Both sources are marked against it, whether or not their draft was sent.
    pub fn observe_token(&mut self, hints: &mut Hints, tokens: &[Token], next: Token) {
        if let Some(draft) = hints.mtp_drafts.pop_front() {
            blend(&mut self.mtp_acceptance, draft.token == next, 0.02);
            blend(&mut self.confidence_acceptance[confidence_class(&draft)], draft.token == next, 0.02);
            if draft.token != next {
                hints.mtp_drafts.clear();
            }
        }
        if let Some(found) = self.uses_suffixes().then(|| hints.suffixes.find(tokens, &[])).flatten() {
            blend(
                &mut self.suffix_acceptance[class(found.length)],
                found.drafts(tokens, &[]).next() == Some(next),
                0.02,
            );
        }
    }

    /// The head took `micros` over a step of windows that asked for `depth` drafts.
    pub fn observe_drafting(&mut self, depth: u8, micros: u32) {
        if depth > 0 {
            blend(&mut self.mtp_seconds, f64::from(micros) / 1e6 / f64::from(depth), 0.1);
        }
    }

    fn uses_suffixes(&self) -> bool {
        matches!(self.mode, Speculate::Ngram | Speculate::Auto)
    }
}

#[cfg(test)]
mod tests {
    use super::super::cost::tests::measured;
    use super::*;

    fn depth_after(right_in_ten: u32, costs: &Costs, streams: usize) -> u8 {
        let mut speculator = Speculator::new(Speculate::Auto, true, None);
        for index in 0..500 {
            let mut hints =
                Hints { mtp_drafts: [Draft { token: Token(0), confidence: 0.5 }].into(), ..Hints::default() };
            speculator.observe_token(&mut hints, &[], Token((index % 10 >= right_in_ten).into()));
            speculator.observe_drafting(1, 500);
        }
        speculator.plan(costs, streams).mtp_depth
    }

    #[test]
    fn auto_cuts_a_chain_at_a_doubtful_draft_and_extends_a_sure_one() {
        let mut speculator = Speculator::new(Speculate::Auto, true, None);
        let costs = measured(2, |_| 100);
        let tokens: Vec<_> = (0..20).chain([99]).map(Token).collect();
        let mut drafts = |confidences: &[f32], streams| {
            let mtp_drafts =
                (0..).zip(confidences).map(|(id, &confidence)| Draft { token: Token(id), confidence }).collect();
            let plan = speculator.plan(&costs, streams);
            speculator.drafts(&plan, &mut Hints { mtp_drafts, ..Hints::default() }, &tokens, 100)
        };
        assert_eq!(drafts(&[0.99, 0.01, 0.99], 8), tokens[..1]);
        assert_eq!(drafts(&[0.99; 3], 1)[..4], tokens[..4]);
    }

    #[test]
    fn auto_drafts_deep_over_slow_links_and_not_at_all_when_it_does_not_pay() {
        let near = measured(2, |_| 100);
        let far = measured(2, |_| 40_000);
        assert!(depth_after(6, &far, 1) >= 3);
        assert_eq!(depth_after(0, &near, 1), 0);
        assert_eq!(depth_after(6, &near, 64), 0);
    }
}
