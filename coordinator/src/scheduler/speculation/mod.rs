//! Which drafts to send. They change how fast an answer comes and never what it is.
//!
//! For each position, all the `sources` propose a token, and the one with the best `odds` is drafted. The `timing` of the
//! pipeline then says how many of those drafts a window takes, and whether to wait for the draft model to make more.
//! Where rows are cheap against a trip, the tokens that came second are added to that chain, and make it a `tree`.

mod head;
mod odds;
mod sources;
mod suffix;
#[cfg(test)]
mod tests;
mod timing;
mod tree;

use baton_wire::Token;
use head::HeadCosts;
pub use odds::Guess;
use odds::{Odds, Proposals};
pub use sources::{DraftSource, Prediction, Sources};
use suffix::Context;
use timing::{DraftTiming, FOLLOW_ON_ODDS, MAX_ROWS};
pub use tree::Leaf;

use super::cost::Costs;

/// The rows of a window in the modes that always draft. A longer chain is cut into several, which overlap across stages.
const WINDOW_ROWS: usize = 8;

/// How far to draft, unless told.
const SUFFIX_DRAFTS: u8 = 7;
const FIXED_DEPTH: u8 = 3;
const AUTO_DEPTH: u8 = 8;

/// How many drafts `Auto` looks at, if windows can follow one another.
const HORIZON: usize = 3 * MAX_ROWS;

/// The draft model may share cores with a stage, and must also compute the prompts. So it has to gain this much,
/// with drafts so good that the gain doesn't rest on small errors in the costs.
const LEAST_MODEL_GAIN: f64 = 1.1;
const LEAST_MODEL_ODDS: f64 = 0.35;

/// If it would with such odds, at such a share of its measured cost, it may take a share of the time to be measured again.
const GOOD_ODDS: f64 = 0.8;
const GOOD_COST: f64 = 0.25;
const TRIAL_SHARE: f64 = 0.005;

/// It drafts on top of the windows in flight while all its drafts are at least this likely to hold.
const RUN_AHEAD_ODDS: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Speculate {
    Off,
    /// Always draft from suffix matches, in the sequence or in its prediction.
    Ngram,
    /// Always draft from the MTP head.
    Mtp,
    /// Always draft from the draft model.
    DraftModel,
    /// Use whichever sources and length are predicted to be fastest, which may be none.
    Auto,
}

impl Speculate {
    pub fn uses(self, source: DraftSource) -> bool {
        use DraftSource::{Model, Mtp, Ngram, Prediction};
        matches!(
            (self, source),
            (Self::Auto, _) | (Self::Ngram, Ngram | Prediction) | (Self::Mtp, Mtp) | (Self::DraftModel, Model)
        )
    }
}

/// The place for a sequence's next window.
pub struct Slot<'a> {
    pub tokens: &'a [Token],
    /// The drafts in flight, and the chance that all of them hold.
    pub ahead: &'a [Token],
    pub reach: f64,
    /// No window is in flight.
    pub is_first: bool,
    /// The most drafts that there is room for.
    pub limit: usize,
    /// The most drafts and leaves together, or 0 if it must be a chain.
    pub tree_limit: usize,
    /// Whether the draft model could add to its chain soon.
    pub model_can_draft: bool,
}

#[derive(Default)]
pub struct DraftChoice {
    pub drafts: Vec<Guess>,
    /// The most useful first.
    pub leaves: Vec<Leaf>,
    /// The window would be better sent with more.
    pub waits: bool,
    /// The draft model should make another, for this window or a later one.
    pub wants_more: bool,
}

/// What the draft model is to do, beyond the drafts that windows want.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModelUse {
    None,
    /// Make single drafts for one sequence, only to be marked.
    Trial,
    /// Have so many drafts ready for each sequence that has no window in flight.
    Depth(usize),
}

pub struct Speculator {
    mode: Speculate,
    /// How far the modes that always draft do so, and the most that `Auto` plans for.
    depth: u8,
    has_head: bool,
    odds: Odds,
    timing: DraftTiming,
    /// The number of sequences that the plan is for, until it is out of date.
    planned_for: Option<usize>,
    mtp_depth: u8,
    /// The draft model's, and whether it would have one if its drafts were good and cheap.
    model_depth: usize,
    model_might_pay: bool,
    /// What it may still spend on trials.
    trial_seconds: f64,
    head_costs: HeadCosts,
    /// The moving average of the rows of a first window.
    window: f64,
}

fn blend(average: &mut f64, value: f64) {
    *average += (value - *average) * 0.1;
}

/// The length of chain that yields most tokens in a second, and its gain over none.
fn best_depth(odds: f64, most: u8, seconds: impl Fn(usize) -> f64) -> (usize, f64) {
    let plain = seconds(0);
    let mut tokens = 1.0;
    let gains = (1..=usize::from(most).min(MAX_ROWS - 1)).map(|depth| {
        tokens = 1.0 + odds * tokens;
        (depth, tokens * plain / seconds(depth))
    });
    gains.fold((0, 1.0), |best, next| if next.1 > best.1 { next } else { best })
}

impl Speculator {
    pub fn new(mode: Speculate, mtp_head: bool, draft_tokens: Option<u8>) -> Self {
        let depth = draft_tokens.unwrap_or(match mode {
            Speculate::Ngram => SUFFIX_DRAFTS,
            Speculate::Auto => AUTO_DEPTH,
            _ => FIXED_DEPTH,
        });
        let has_head = mtp_head && mode.uses(DraftSource::Mtp);
        Self {
            mode,
            depth,
            has_head,
            odds: Odds::new(),
            timing: DraftTiming::default(),
            planned_for: None,
            mtp_depth: if has_head { depth } else { 0 },
            model_depth: if mode == Speculate::DraftModel { depth.into() } else { 0 },
            model_might_pay: false,
            trial_seconds: 0.0,
            head_costs: HeadCosts::default(),
            window: 1.0,
        }
    }

    pub fn usual_window(&self) -> usize {
        self.window.round() as usize
    }

    /// How many drafts to ask of the MTP head in the next step.
    pub fn mtp_depth(&self) -> u8 {
        self.mtp_depth.max((self.has_head && self.head_costs.wants_probe()).into())
    }

    pub fn model_use(&self) -> ModelUse {
        match self.model_depth {
            0 if self.model_might_pay && self.trial_seconds > 0.0 => ModelUse::Trial,
            0 => ModelUse::None,
            depth => ModelUse::Depth(depth),
        }
    }

    /// Works out what holds for all windows, with the costs of the pipeline and of the draft model.
    pub fn plan(&mut self, costs: &Costs, model_costs: Option<&Costs>, decoding: usize) {
        if self.mode != Speculate::Auto || self.planned_for.replace(decoding) == Some(decoding) {
            return;
        }
        let round = |each: f64| move |depth: usize| costs.decode_groups(decoding, depth + 1, depth as f64 * each).1;
        let group = decoding.div_ceil(costs.decode_groups(decoding, self.usual_window(), 0.0).0);
        if self.has_head {
            let seconds = round(self.head_costs.seconds(group));
            self.mtp_depth = best_depth(self.odds.usual(DraftSource::Mtp), self.depth, seconds).0 as u8;
        }
        let draft_seconds = model_costs.map(|costs| costs.latency(group));
        let model_depth = |odds, share: f64| {
            let (depth, gain) = best_depth(odds, self.depth, round(share * draft_seconds?));
            (gain >= LEAST_MODEL_GAIN && odds >= LEAST_MODEL_ODDS).then_some(depth)
        };
        self.model_depth = model_depth(self.odds.usual(DraftSource::Model), 1.0).unwrap_or(0);
        self.model_might_pay = self.model_depth == 0 && model_depth(GOOD_ODDS, GOOD_COST).is_some();
        self.timing = DraftTiming::new(costs, decoding, draft_seconds.unwrap_or(0.0));
    }

    /// Costs have changed.
    pub fn drop_plan(&mut self) {
        self.planned_for = None;
    }

    pub fn choose(&self, sources: &mut Sources, slot: &Slot) -> DraftChoice {
        let depth = usize::from(self.depth);
        let rows = WINDOW_ROWS - usize::from(slot.is_first);
        let length = match self.mode {
            Speculate::Off => return DraftChoice::default(),
            Speculate::Auto => return self.choose_fastest(sources, slot),
            Speculate::Ngram if slot.is_first => depth,
            Speculate::Ngram | Speculate::Mtp => rows,
            Speculate::DraftModel => rows.min(depth.saturating_sub(slot.ahead.len())),
        };
        let (drafts, is_open) = self.chain(sources, slot, length, 0.0);
        let is_unlikely = drafts.first().is_some_and(|first| slot.reach * first.odds < FOLLOW_ON_ODDS);
        if self.mode == Speculate::Ngram && !slot.is_first && is_unlikely {
            return DraftChoice::default();
        }
        DraftChoice { drafts, leaves: Vec::new(), waits: is_open, wants_more: is_open }
    }

    fn choose_fastest(&self, sources: &mut Sources, slot: &Slot) -> DraftChoice {
        let length = if self.timing.overlaps(1) { HORIZON } else { MAX_ROWS - 1 }.min(slot.limit);
        let (mut drafts, is_open) = self.chain(sources, slot, length, self.timing.least_odds());
        let mut odds: Vec<_> = drafts.iter().map(|guess| guess.odds).collect();
        let reach = slot.reach * odds.iter().product::<f64>();
        let runs_ahead = is_open && !slot.is_first && drafts.len() < WINDOW_ROWS && reach >= RUN_AHEAD_ODDS;
        if is_open {
            odds.resize(length, self.odds.usual(DraftSource::Model));
        }
        let is_likely = odds.first().is_some_and(|first| slot.is_first || slot.reach * first >= FOLLOW_ON_ODDS);
        let (best, rate) =
            if is_likely { self.timing.best_length(&odds, drafts.len(), slot.is_first) } else { (0, 0.0) };
        let waits = best > drafts.len();
        drafts.truncate(best);
        let alternatives = |index: usize| {
            let ahead: Vec<_> = slot.ahead.iter().copied().chain(drafts[..index].iter().map(|it| it.token)).collect();
            let proposals = self.proposals(sources, Context { tokens: slot.tokens, ahead: &ahead });
            let mut guesses = self.odds.alternatives(&proposals, sources.is_sampled, drafts[index]);
            guesses.retain(|guess| !sources.stop_tokens.contains(&guess.token));
            guesses
        };
        let leaves = tree::grow(&self.timing, slot, &drafts, rate, alternatives);
        DraftChoice { drafts, leaves, waits, wants_more: waits || runs_ahead }
    }

    /// Up to `length` drafts that are at least `least_odds` likely to be reached, and whether they end only because the
    /// draft model has not got further.
    fn chain(&self, sources: &mut Sources, slot: &Slot, length: usize, least_odds: f64) -> (Vec<Guess>, bool) {
        let has_model = slot.model_can_draft && self.model_depth > 0;
        let mut ahead = slot.ahead.to_vec();
        let mut drafts = Vec::new();
        let mut reach = slot.reach;
        while drafts.len() < length.min(slot.limit)
            && reach >= least_odds
            && ahead.last().is_none_or(|last| !sources.stop_tokens.contains(last))
        {
            let proposals = self.proposals(sources, Context { tokens: slot.tokens, ahead: &ahead });
            let guess = self.odds.best(&proposals, sources.is_sampled);
            if has_model {
                sources.model.follow(&ahead);
                let is_worse = guess.is_none_or(|guess| guess.odds < self.odds.usual(DraftSource::Model));
                if sources.model.length() == ahead.len() && is_worse {
                    return (drafts, true);
                }
            }
            let Some(guess) = guess else { break };
            reach *= guess.odds;
            ahead.push(guess.token);
            drafts.push(guess);
        }
        (drafts, false)
    }

    fn proposals(&self, sources: &mut Sources, context: Context) -> Proposals {
        DraftSource::ALL.map(|source| self.mode.uses(source).then(|| sources.propose(source, context)).flatten())
    }

    /// `next` is about to follow `tokens`. Every source is marked against it, whether or not its draft was sent.
    pub fn observe_token(&mut self, sources: &mut Sources, tokens: &[Token], next: Token) {
        let proposals = self.proposals(sources, Context::of(tokens));
        self.odds.learn(&proposals, sources.is_sampled, next);
        sources.commit(next);
    }

    /// A step has left with first windows of so many rows each.
    pub fn observe_windows(&mut self, rows: impl ExactSizeIterator<Item = usize>) {
        self.head_costs.count_step(rows.len(), self.mtp_depth() > 0);
        rows.for_each(|rows| blend(&mut self.window, rows as f64));
    }

    /// A step of so many `windows` took the slowest stage `seconds`. The head spent `micros` on `depth` drafts for each.
    pub fn observe_step(&mut self, seconds: f64, windows: usize, depth: u8, micros: u32) {
        if depth > 0 {
            self.head_costs.observe(windows, f64::from(micros) / 1e6 / f64::from(depth));
        }
        if self.trial_seconds <= 0.0 {
            self.trial_seconds += TRIAL_SHARE * seconds;
        }
    }

    /// The draft model took `seconds` over a step.
    pub fn observe_model_step(&mut self, seconds: f64) {
        if self.model_depth == 0 {
            self.trial_seconds -= seconds;
        }
    }
}
