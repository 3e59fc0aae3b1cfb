//! Where one sequence's drafts come from. Each source is asked the same question: which token follows this context?

use std::collections::VecDeque;
use std::sync::Arc;

use baton_wire::{Draft, Token};
use rkyv::{Archive, Deserialize, Serialize};

use super::suffix::{Context, MAX_MATCH, Match, Shift, SuffixIndex};

/// Each source sorts its proposals into this many classes, from doubtful to sure.
pub const CLASSES: usize = 8;

/// The shortest suffix match of each class.
const MATCH_LENGTHS: [usize; CLASSES] = [1, 2, 3, 4, 6, 9, 12, 24];

/// A draft that several propose counts for the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DraftSource {
    Mtp,
    Model,
    Prediction,
    Ngram,
}

impl DraftSource {
    pub const ALL: [Self; 4] = [Self::Mtp, Self::Model, Self::Prediction, Self::Ngram];

    pub fn name(self) -> &'static str {
        match self {
            Self::Mtp => "mtp",
            Self::Model => "draft_model",
            Self::Prediction => "prediction",
            Self::Ngram => "ngram",
        }
    }
}

#[derive(Clone, Copy)]
pub struct DraftProposal {
    pub token: Token,
    pub class: usize,
    /// A network's other likely tokens, each with its probability.
    pub runners_up: [Option<(Token, f32)>; Draft::RUNNERS_UP],
}

impl From<Match> for DraftProposal {
    fn from(Match { length, next }: Match) -> Self {
        let class = MATCH_LENGTHS.partition_point(|&shortest| shortest <= length) - 1;
        Self { token: next, class, runners_up: Default::default() }
    }
}

impl From<Draft> for DraftProposal {
    fn from(Draft { token, confidence, runners_up }: Draft) -> Self {
        Self { token, class: ((confidence * CLASSES as f32) as usize).min(CLASSES - 1), runners_up }
    }
}

trait Proposer {
    /// The committed tokens only grow from call to call.
    fn propose(&mut self, context: Context) -> Option<DraftProposal>;
}

/// What a network has drafted to follow the committed tokens.
#[derive(Default)]
pub struct Chain(VecDeque<ChainEntry>);

#[derive(Clone, Copy)]
struct ChainEntry {
    /// The network's own guess, if it made one here.
    draft: Option<Draft>,
    /// What the chain goes on from, which may be another source's draft.
    token: Token,
}

impl Chain {
    pub fn length(&self) -> usize {
        self.0.len()
    }

    pub fn tokens(&self) -> impl Iterator<Item = Token> {
        self.0.iter().map(|link| link.token)
    }

    pub fn push(&mut self, draft: Draft) {
        self.0.push_back(ChainEntry { draft: Some(draft), token: draft.token });
    }

    /// Has it go on from `drafts`, and drops what it had after the first that differs.
    pub fn follow(&mut self, drafts: &[Token]) {
        let common = self.tokens().zip(drafts).take_while(|(own, draft)| own == *draft).count();
        let Some(&token) = drafts.get(common) else { return };
        let draft = self.0.get(common).and_then(|link| link.draft);
        self.0.truncate(common);
        self.0.push_back(ChainEntry { draft, token });
        self.0.extend(drafts[common + 1..].iter().map(|&token| ChainEntry { draft: None, token }));
    }

    fn commit(&mut self, token: Token) {
        if self.0.pop_front().is_some_and(|link| link.token != token) {
            self.0.clear();
        }
    }
}

impl FromIterator<Draft> for Chain {
    fn from_iter<T: IntoIterator<Item = Draft>>(drafts: T) -> Self {
        let mut chain = Self::default();
        drafts.into_iter().for_each(|draft| chain.push(draft));
        chain
    }
}

impl Proposer for Chain {
    fn propose(&mut self, Context { ahead, .. }: Context) -> Option<DraftProposal> {
        let draft = self.0.get(ahead.len())?.draft?;
        self.tokens().zip(ahead).all(|(own, draft)| own == *draft).then(|| draft.into())
    }
}

/// What followed the last time that the sequence ended like this.
#[derive(Default)]
struct NgramSource {
    index: SuffixIndex,
    shift: Shift,
    /// For so many committed tokens alone. It is asked for both to draft and to be marked.
    known: Option<(usize, Option<DraftProposal>)>,
}

impl Proposer for NgramSource {
    fn propose(&mut self, context: Context) -> Option<DraftProposal> {
        self.index.extend(context.tokens);
        let mut find = || {
            self.index.find(context, context, &mut self.shift).filter(|found| found.length > 1).map(DraftProposal::from)
        };
        if !context.ahead.is_empty() {
            return find();
        }
        self.known.take_if(|(length, _)| *length != context.tokens.len());
        self.known.get_or_insert_with(|| (context.tokens.len(), find())).1
    }
}

/// A text that the client expects the answer to be like. After each difference, a suffix match finds its place again.
#[derive(Archive, Serialize, Deserialize, Debug)]
pub struct Prediction {
    /// It begins with the prompt's end, so that the answer's start matches its own.
    text: Vec<Token>,
    index: SuffixIndex,
}

impl Prediction {
    /// All the choices of a prompt share one.
    pub fn new(prompt: &[Token], predicted: &[Token]) -> Arc<Self> {
        let text = [&prompt[prompt.len().saturating_sub(MAX_MATCH)..], predicted].concat();
        let mut index = SuffixIndex::default();
        index.extend(&text);
        Self { text, index }.into()
    }
}

impl Proposer for (Arc<Prediction>, Shift) {
    fn propose(&mut self, context: Context) -> Option<DraftProposal> {
        let (prediction, shift) = self;
        prediction.index.find(Context::of(&prediction.text), context, shift).map(DraftProposal::from)
    }
}

#[derive(Default)]
pub struct Sources {
    pub mtp: Chain,
    pub model: Chain,
    prediction: Option<(Arc<Prediction>, Shift)>,
    history: NgramSource,
    /// Nothing is drafted after one of these.
    pub stop_tokens: Arc<[Token]>,
    /// Whether the answer has a temperature. Drafts then hold less often.
    pub is_sampled: bool,
}

impl Sources {
    pub fn new(
        prompt: &[Token],
        prediction: Option<Arc<Prediction>>,
        stop_tokens: Arc<[Token]>,
        is_sampled: bool,
    ) -> Self {
        let prediction = prediction.map(|it| (it, Some(-(prompt.len().saturating_sub(MAX_MATCH) as isize))));
        Self { prediction, stop_tokens, is_sampled, ..Self::default() }
    }

    pub fn propose(&mut self, source: DraftSource, context: Context) -> Option<DraftProposal> {
        match source {
            DraftSource::Mtp => self.mtp.propose(context),
            DraftSource::Model => self.model.propose(context),
            DraftSource::Prediction => self.prediction.as_mut()?.propose(context),
            DraftSource::Ngram => self.history.propose(context),
        }
    }

    /// `token` is about to join the committed ones.
    pub fn commit(&mut self, token: Token) {
        self.mtp.commit(token);
        self.model.commit(token);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(text: &str) -> Vec<Token> {
        text.chars().map(|letter| Token(letter.into())).collect()
    }

    #[test]
    fn a_prediction_is_drafted_from_its_start_and_found_again_after_each_edit() {
        let mut text = tokens("prompt:");
        let mut sources =
            Sources::new(&text, Some(Prediction::new(&text, &tokens("abcdefghijklmnop"))), Arc::default(), false);
        let mut mark = |letter: char| {
            let proposal = sources.propose(DraftSource::Prediction, Context::of(&text));
            text.push(Token(letter.into()));
            if proposal.is_some_and(|proposal| proposal.token.0 == u32::from(letter)) { letter } else { '.' }
        };
        // A replacement, an insertion and a deletion.
        assert_eq!("abXdefYYghimnop".chars().map(&mut mark).collect::<String>(), "ab..ef....i..op");
    }

    #[test]
    fn a_chain_keeps_its_own_guess_where_it_is_overruled_and_drops_what_followed() {
        let mut chain: Chain = tokens("abc").into_iter().map(|token| Draft::new(token, 0.5)).collect();
        let mut after = |ahead: &str, followed: &str| {
            chain.follow(&tokens(followed));
            chain.propose(Context { tokens: &[], ahead: &tokens(ahead) }).and_then(|it| char::from_u32(it.token.0))
        };
        assert_eq!([after("ab", "a"), after("ax", "")], [Some('c'), None]);
        assert_eq!([after("a", "axy"), after("ab", ""), after("ax", "")], [Some('b'), None, None]);
        assert!(chain.tokens().eq(tokens("axy")));
    }
}
