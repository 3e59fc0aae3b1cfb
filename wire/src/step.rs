//! The messages of the token path: a step goes down the pipeline, and its verdict comes back.

use std::ops::Range;

use rkyv::{Archive, Deserialize, Serialize};

use crate::{
    AdapterPiece, AdapterSlot, Block, Epoch, PAGE_TOKENS, PageId, Position, Sealed, SequenceId, SequenceStart,
    SpanInputs, StateSlot, StepId, Token, Vocabulary,
};

/// A micro-batch. Every stage applies its commands, then computes its spans together.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Step {
    pub id: StepId,
    pub commands: Vec<Command>,
    pub spans: Vec<Span>,
    /// For the sequences with request parameters whose first span this step has.
    pub sequence_starts: Vec<SequenceStart>,
    pub vocabulary: Option<Vocabulary>,
    /// They are loaded after the commands. An adapter is used only once all its pieces have been sent.
    pub adapter_pieces: Vec<(AdapterSlot, AdapterPiece)>,
    /// The residual stream: the rows of each span that isn't void. Empty on the way to the first stage.
    /// The encoder's rows come first, and the decoder's have none before its first layer.
    pub activations: Vec<f32>,
    /// One entry from each stage passed so far.
    pub times: Vec<StageTime>,
    /// Present if the stages are to time each kernel, and add those times here.
    pub timings: Option<Vec<KernelTiming>>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum Command {
    /// Cut the sequence back to `length` tokens, drop its checkpoints and enter `epoch`.
    Trim { sequence: SequenceId, length: Position, epoch: Epoch },
    /// The span that began at `start` was accepted whole: commit its tentative tokens, and free its checkpoint.
    Retire { sequence: SequenceId, start: Position },
    /// Forget the sequence.
    Release { sequence: SequenceId },
    /// The block has this content, until a span writes to it.
    Seal(Sealed),
    /// Whether the stage's mirror should have a copy of the block.
    Mirror { block: Block, is_wanted: bool },
    /// Empty the slot.
    DropAdapter(AdapterSlot),
}

/// Consecutive tokens of one sequence.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Span {
    pub sequence: SequenceId,
    pub epoch: Epoch,
    pub start: Position,
    pub tokens: Vec<Token>,
    /// How many of those, at the end, a Trim may still cut. If there are any, the span has a checkpoint.
    pub tentative: u32,
    /// They make a window a tree. Their rows follow those of `tokens`.
    pub alternatives: Vec<Alternative>,
    /// The sequence's pages from position 0. They cover the span, and as much of `draft_depth` as could be spared.
    pub pages: Vec<PageId>,
    /// Present if the model has sliding-window layers.
    pub window_pages: Option<WindowPages>,
    /// Present if the model has recurrent layers.
    pub state: Option<StateUse>,
    pub inputs: SpanInputs,
    pub kind: SpanKind,
    pub sampling: Sampling,
    /// How many tokens the MTP head should draft after the span's last sample.
    pub draft_depth: u8,
    /// Set by a stage that skipped the span.
    pub void: bool,
}

impl Span {
    pub fn positions(&self) -> Range<usize> {
        self.start.index()..self.start.index() + self.tokens.len()
    }

    pub fn rows(&self) -> usize {
        self.tokens.len() + self.alternatives.len()
    }

    /// The chain that ends in this alternative, with the pages that it sees.
    pub fn branch(&self, alternative: &Alternative) -> Self {
        let mut branch = Self { alternatives: Vec::new(), ..self.clone() };
        let offset = alternative.offset as usize;
        branch.tokens.splice(offset.., [alternative.token]);
        branch.inputs.coordinates.truncate(offset + 1);
        let number = (self.start.index() + offset) / PAGE_TOKENS;
        branch.pages[number] = alternative.page;
        if let Some((window, page)) = branch.window_pages.as_mut().zip(alternative.window_page) {
            *window.page_mut(number) = page;
        }
        branch
    }
}

/// A leaf of a window's tree: another draft for the place of one of its tokens.
///
/// It has a page of its own, into which each layer copies the earlier tokens of that place's page. Attention then finds
/// every key where plain decoding would. If it is accepted, that page replaces the sequence's.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Alternative {
    /// That of the span's token that it stands in for, which is not the first.
    pub offset: u32,
    pub token: Token,
    pub page: PageId,
    /// Present if the model has sliding-window layers.
    pub window_page: Option<PageId>,
}

impl Alternative {
    /// Whether the last of its window's `samples` came from its row.
    pub fn is_accepted(&self, samples: &[Scored]) -> bool {
        samples.len() == self.offset as usize + 1 && matches!(samples, [.., own, _] if own.token == self.token)
    }
}

/// A sequence's pages in the cache of the sliding-window layers. They cover a span and the window before it.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct WindowPages {
    /// How many pages before them have left the window.
    pub first: u32,
    pub ids: Vec<PageId>,
}

impl WindowPages {
    /// The sequence's page with this `number`, counted from position 0.
    pub fn page(&self, number: usize) -> PageId {
        self.ids[number - self.first as usize]
    }

    pub fn page_mut(&mut self, number: usize) -> &mut PageId {
        &mut self.ids[number - self.first as usize]
    }
}

/// Where a span's recurrent state is.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct StateUse {
    pub slot: StateSlot,
    /// A snapshot to begin from. A sequence's first span needs one, unless it starts at 0.
    pub restore: Option<StateSlot>,
    /// Where to leave a snapshot of the state after the span, which must have no tentative tokens.
    pub save: Option<StateSlot>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum SpanKind {
    /// Known tokens. `next` is the token after the span; without one, the terminal stage samples it.
    /// With `score`, each known token that follows one of the span's tokens gets its log-probability.
    Prefill { next: Option<Token>, score: bool },
    /// The token that should be the last one sampled, then drafts. Plain decoding has no drafts.
    Window,
    /// All of a source, for the encoder.
    Encode,
}

impl SpanKind {
    /// How many of a span's `tokens` stand once it has given so many `samples`. A deferred sample's own row doesn't.
    pub fn kept(self, tokens: usize, samples: usize) -> usize {
        match self {
            Self::Prefill { next: Some(_), .. } | Self::Encode => tokens,
            Self::Prefill { next: None, .. } => tokens - 1 + samples,
            Self::Window => samples,
        }
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero is no limit.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// Zero is no limit.
    pub top_n_sigma: f32,
    pub seed: u64,
    /// Report each token's log-probability, and this many of the likeliest alternatives.
    pub logprobs: Option<u32>,
    /// With those, report the entropy.
    pub entropy: bool,
}

impl Sampling {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        top_n_sigma: 0.0,
        seed: 0,
        logprobs: None,
        entropy: false,
    };
}

impl Default for Sampling {
    fn default() -> Self {
        Self::GREEDY
    }
}

/// How long one kernel took.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct KernelTiming {
    pub stage: u32,
    pub layer: Option<u32>,
    pub kernel: String,
    pub nanos: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct StageTime {
    /// Spent on the step's own arithmetic, drafting included.
    pub compute_micros: u32,
    /// From arrival to departure, which includes waiting behind other steps.
    pub held_micros: u32,
}

/// The terminal stage's answer to one step.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    pub step: StepId,
    /// One for each span, in order.
    pub outcomes: Vec<Outcome>,
    pub times: Vec<StageTime>,
    /// The part of the terminal stage's compute time that the MTP head took.
    pub draft_micros: u32,
    pub timings: Vec<KernelTiming>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The window was skipped or didn't continue its sequence, and changed nothing.
    Void,
    /// The logits were not finite.
    NotFinite,
    /// The sequence's grammar can't go on, for this reason.
    Stuck(String),
    Done {
        /// The known tokens that a prefill span asked to have scored.
        scores: Vec<Scored>,
        /// New tokens: the accepted drafts, then one more. None if the sample is deferred, and must be asked for again.
        samples: Vec<Scored>,
        /// The MTP head's guess at what follows the samples.
        drafts: Vec<Draft>,
        /// What the sequence's pooling asked for, if this is the last span of its prompt.
        pooled: Vec<f32>,
    },
}

impl Outcome {
    /// That of a source, which has no samples.
    pub fn pooled(pooled: Vec<f32>) -> Self {
        Self::Done { scores: Vec::new(), samples: Vec::new(), drafts: Vec::new(), pooled }
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Draft {
    pub token: Token,
    /// The probability that the head gave it.
    pub confidence: f32,
    /// The likeliest other tokens, with theirs.
    pub runners_up: [Option<(Token, f32)>; Self::RUNNERS_UP],
}

impl Draft {
    pub const RUNNERS_UP: usize = 3;

    pub fn new(token: Token, confidence: f32) -> Self {
        Self { token, confidence, runners_up: Default::default() }
    }
}

impl From<&Scored> for Draft {
    fn from(scored: &Scored) -> Self {
        let mut others = scored.top.iter().filter(|(token, _)| *token != scored.token);
        let runners_up = std::array::from_fn(|_| others.next().map(|(token, logprob)| (*token, logprob.exp())));
        Self { token: scored.token, confidence: scored.logprob.map_or(0.0, f32::exp), runners_up }
    }
}

/// A token with the model's log-probabilities at its position, before temperature and thresholds.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Scored {
    pub token: Token,
    /// Present when [`Sampling::logprobs`] is.
    pub logprob: Option<f32>,
    /// The likeliest tokens, best first.
    pub top: Vec<(Token, f32)>,
    pub entropy: Option<f32>,
}
