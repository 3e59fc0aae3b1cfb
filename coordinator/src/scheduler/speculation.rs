//! Which drafts to send. They change how fast an answer comes and never what it is.

use std::collections::VecDeque;

use baton_wire::Token;

use super::cost::Costs;
use super::suffix::SuffixIndex;

/// Drafts in one window.
const MAX_DRAFTS: usize = 15;
const MAX_MTP_DEPTH: usize = 4;

/// What the modes that always draft ask for.
const FIXED_SUFFIX_DRAFTS: usize = 7;
const FIXED_MTP_DEPTH: u8 = 3;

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
    pub mtp_drafts: VecDeque<Token>,
}

/// What holds for all the windows of a step.
pub struct Plan {
    pub mtp_depth: u8,
    /// Seconds per round of decoding, by the number of drafts in each window.
    cycles: Vec<f64>,
}

pub struct Speculator {
    mode: Speculate,
    mtp_head: bool,
    /// Moving averages: how often a draft holds when those before it did, and what the head needs for each.
    suffix_acceptance: [f64; MATCH_CLASSES.len()],
    mtp_acceptance: f64,
    mtp_seconds: f64,
    /// Rows in recent windows.
    window: f64,
    mtp_depth: u8,
    plans: u64,
}

fn blend(average: &mut f64, value: impl Into<f64>, rate: f64) {
    *average += (value.into() - *average) * rate;
}

fn class(match_length: usize) -> usize {
    MATCH_CLASSES.iter().rposition(|(shortest, _)| match_length >= *shortest).unwrap_or(0)
}

/// The number of drafts that yields most tokens per second, and that rate. `odds` gives each draft's chance of holding.
fn best_length(odds: impl Iterator<Item = f64>, seconds: impl Fn(usize) -> f64) -> (usize, f64) {
    let (mut best, mut reach, mut tokens) = ((0, 1.0 / seconds(0)), 1.0, 1.0);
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
    pub fn new(mode: Speculate, mtp_head: bool) -> Self {
        Self {
            mode,
            mtp_head,
            suffix_acceptance: MATCH_CLASSES.map(|(_, acceptance)| acceptance),
            mtp_acceptance: 0.5,
            mtp_seconds: 0.0,
            window: 1.0,
            mtp_depth: if mtp_head && matches!(mode, Speculate::Mtp | Speculate::Auto) { FIXED_MTP_DEPTH } else { 0 },
            plans: 0,
        }
    }

    pub fn usual_window(&self) -> usize {
        self.window.round() as usize
    }

    /// The depth to ask for at the end of a prompt.
    pub fn first_mtp_depth(&self) -> u8 {
        self.mtp_depth
    }

    pub fn plan(&mut self, costs: &Costs, decoding: usize) -> Plan {
        if self.mode != Speculate::Auto {
            return Plan { mtp_depth: self.mtp_depth, cycles: Vec::new() };
        }
        let cycles: Vec<_> = (0..=MAX_DRAFTS).map(|drafts| costs.decode_groups(decoding, drafts + 1).1).collect();
        self.plans += 1;
        let odds = std::iter::repeat_n(self.mtp_acceptance, if self.mtp_head { MAX_MTP_DEPTH } else { 0 });
        self.mtp_depth = best_length(odds, |depth| cycles[depth] + depth as f64 * self.mtp_seconds).0 as u8;
        let probes = self.mtp_head && self.plans.is_multiple_of(PROBE_INTERVAL);
        Plan { mtp_depth: self.mtp_depth.max(probes.into()), cycles }
    }

    /// At most `limit` drafts to follow `tokens`.
    pub fn drafts(&mut self, plan: &Plan, hints: &mut Hints, tokens: &[Token], limit: usize) -> Vec<Token> {
        let limit = limit.min(MAX_DRAFTS);
        let mut from_head: Vec<_> = hints.mtp_drafts.iter().copied().take(limit).collect();
        let drafts = match self.mode {
            Speculate::Off => Vec::new(),
            Speculate::Mtp => from_head,
            Speculate::Ngram => hints
                .suffixes
                .find(tokens, &[], limit.min(FIXED_SUFFIX_DRAFTS))
                .map_or(Vec::new(), |found| found.drafts),
            Speculate::Auto => {
                let seconds = |drafts: usize| plan.cycles[drafts];
                let (length, head_rate) =
                    best_length(std::iter::repeat_n(self.mtp_acceptance, from_head.len()), seconds);
                from_head.truncate(length);
                let from_suffix = hints.suffixes.find(tokens, &[], limit).and_then(|mut found| {
                    // Each draft that holds makes the match one longer.
                    let odds = (found.length..).take(limit).map(|length| self.suffix_acceptance[class(length)]);
                    let (length, rate) = best_length(odds, seconds);
                    found.drafts.truncate(length);
                    (rate > head_rate).then_some(found.drafts)
                });
                from_suffix.unwrap_or(from_head)
            }
        };
        blend(&mut self.window, drafts.len() as f64 + 1.0, 0.1);
        drafts
    }

    /// At most `limit` drafts to follow those in flight, or none if they would probably be wasted.
    pub fn further_drafts(&self, hints: &mut Hints, tokens: &[Token], ahead: &[Token], limit: usize) -> Vec<Token> {
        if !self.uses_suffixes() {
            return Vec::new();
        }
        let found = hints.suffixes.find(tokens, ahead, limit.min(FIXED_SUFFIX_DRAFTS + 1)).filter(|found| {
            let first = found.length.saturating_sub(ahead.len());
            let odds = (first..=first + ahead.len()).map(|length| self.suffix_acceptance[class(length)]);
            odds.product::<f64>() >= FOLLOW_ON_CONFIDENCE
        });
        found.map_or(Vec::new(), |found| found.drafts)
    }

    /// `next` is about to follow `tokens`. Both sources are marked against it, whether or not their draft was sent.
    pub fn observe_token(&mut self, hints: &mut Hints, tokens: &[Token], next: Token) {
        if let Some(draft) = hints.mtp_drafts.pop_front() {
            blend(&mut self.mtp_acceptance, draft == next, 0.02);
            if draft != next {
                hints.mtp_drafts.clear();
            }
        }
        if let Some(found) = self.uses_suffixes().then(|| hints.suffixes.find(tokens, &[], 1)).flatten() {
            blend(&mut self.suffix_acceptance[class(found.length)], found.drafts == [next], 0.02);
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
        let mut speculator = Speculator::new(Speculate::Auto, true);
        for index in 0..500 {
            let mut hints = Hints { mtp_drafts: [Token(0)].into(), ..Hints::default() };
            speculator.observe_token(&mut hints, &[], Token((index % 10 >= right_in_ten).into()));
            speculator.observe_drafting(1, 500);
        }
        speculator.plan(costs, streams).mtp_depth
    }

    #[test]
    fn auto_drafts_deep_over_slow_links_and_not_at_all_when_it_does_not_pay() {
        let (near, far) = (measured(2, |_| 100), measured(2, |_| 40_000));
        assert!(depth_after(6, &far, 1) >= 3);
        assert_eq!(depth_after(0, &near, 1), 0);
        assert_eq!(depth_after(6, &near, 64), 0);
    }
}
