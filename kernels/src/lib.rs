//! The arithmetic that models are made of, behind one trait.
//!
//! Every operation computes each output row from that row's inputs alone, and adds in one fixed order. A row's bits
//! therefore don't depend on its neighbours, on how rows are tiled or on the thread count.

mod cache_dtype;
pub mod check;
mod codes;
pub mod cpu;
pub mod cuda;
mod grids;
mod low_rank;
mod paged;
mod pick;
mod pieces;
mod sparse;
mod weights;

use std::ops::Range;

pub use cache_dtype::CacheDtype;
pub use codes::{Code, RUN, Run, e4m3, e8m0};
pub use grids::Grid;
pub use low_rank::{LowRankSpec, RANK_STEP, Update};
pub use paged::Paged;
pub use pick::*;
pub use pieces::{HyperConnection, MAX_STREAMS, PieceNorm};
pub use sparse::{Compressor, Keys, MAX_INDEX_VALUES, Rotation, RowShape, RowUse, SparseAttention};
pub use weights::{Activation, Dtype, MatrixSpec, NO_INPUT, WeightSource};

/// Token slots in one KV page.
pub const PAGE_TOKENS: usize = 16;

/// How many rows of a sequence may lie beyond its settled recurrent state.
pub const MAX_UNSETTLED_TOKENS: usize = 32;

/// The widest attention head that a back end must handle.
pub const MAX_HEAD_DIM: usize = 512;
/// The same for latent attention.
pub const MAX_LATENT_DIM: usize = 576;

/// The most experts that a router may choose among.
pub const MAX_EXPERTS: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot allocate {bytes} bytes: {reason}")]
    OutOfMemory { bytes: usize, reason: std::io::Error },
    #[error("cannot read weights: {0}")]
    Read(#[from] std::io::Error),
    /// A driver, library or card that is missing, too old or too small. It says what to do.
    #[error("{0}")]
    Unavailable(String),
    /// A fault while running, after which the back end is of no more use.
    #[error("{0}")]
    Failed(String),
}

/// A device that holds tensors and computes on them.
///
/// Tensors are opaque and stay on the device, and all are allocated at load. Operations may be queued: only
/// [`finish_download`](Self::finish_download) and [`finish_samples`](Self::finish_samples) wait, and they report any fault since the
/// last wait. Callers validate shapes and indices, and a back end panics on ones that don't fit.
pub trait Backend: Send + 'static {
    /// Whether operations return before they have run, so that the caller can start more meanwhile.
    const QUEUES_WORK: bool;
    /// Rows of logits worth holding at once. A large vocabulary makes each most of a megabyte.
    const LOGIT_ROWS: usize;

    /// Weights that map rows of one width to rows of another.
    type Matrix: Send;
    /// Matrices of one shape: experts, or one for each head.
    type GroupedMatrix: Send;
    /// What an adapter adds to some of a matrix's outputs.
    type LowRank: Send;
    /// Each row's experts and their weights.
    type Routes: Send;
    /// Weights with one value per column.
    type Vector: Send;
    /// F32 activations, a row per token. Writing to it sets how many rows it holds, up to its capacity.
    type Rows: Send;
    /// One attention layer's keys and values, in pages.
    type KvCache: Send;
    /// One of the paged caches of a layer with sparse attention.
    type RowCache: Send;
    /// One recurrent layer's F32 states, in slots, each with a log of its latest inputs.
    type States: Send;
    /// Where each row of a step lies in its sequence and in the cache.
    type Batch: Send;

    fn matrix(&mut self, spec: MatrixSpec<'_>) -> Result<Self::Matrix, Error>;
    /// With room for so many `members`, of which a row uses `slots`.
    fn grouped_matrix(&mut self, members: usize, slots: usize) -> Self::GroupedMatrix;
    /// All members have the types of the first, and a bias if it has one.
    fn add_member(&mut self, grouped: &mut Self::GroupedMatrix, spec: MatrixSpec<'_>) -> Result<(), Error>;
    /// Unlike other tensors, it may be made and dropped between steps, while nothing is queued.
    fn low_rank(&mut self, spec: LowRankSpec<'_>) -> Result<Self::LowRank, Error>;
    fn routes(&mut self, capacity: usize, slots: usize) -> Result<Self::Routes, Error>;
    fn vector(&mut self, values: Vec<f32>) -> Result<Self::Vector, Error>;
    /// Holds `capacity` rows of zeros at first.
    fn rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows, Error>;
    /// The same for rows that only one product reads, right after the operation that writes them. A back end may then
    /// hand them over in a form of its own, and never store them.
    fn transient_rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows, Error> {
        self.rows(capacity, width)
    }
    fn kv_cache(&mut self, pages: usize, heads: Heads) -> Result<Self::KvCache, Error>;
    fn row_cache(&mut self, pages: usize, shape: RowShape) -> Result<Self::RowCache, Error>;
    fn states(&mut self, slots: usize, shape: DeltaShape) -> Result<Self::States, Error>;
    /// `frequencies` are the rotary angles per position, one for each pair of a head's leading columns, if any turn.
    fn batch(&mut self, frequencies: Vec<f32>) -> Result<Self::Batch, Error>;
    /// For each pair, which of a row's [`coordinates`](SpanLayout::coordinates) it turns by.
    fn set_axes(&mut self, batch: &mut Self::Batch, axes: Vec<u8>) -> Result<(), Error>;
    /// Allocates working space for the tensors made so far. It comes after them and before any operation.
    fn reserve(&mut self, _limits: Limits) -> Result<(), Error> {
        Ok(())
    }

    /// A cache that was made for an earlier [`reserve`](Self::reserve) is to be used after the next one too.
    fn reuse(&mut self, _cache: Paged<Self>) {}

    /// So many query heads are to read this cache too. It comes before [`reserve`](Self::reserve).
    fn add_readers(&mut self, _cache: &Self::KvCache, _heads: usize) {}

    /// Appends each of these blocks to its place in `out`. It waits for the copy, but not for queued operations, so
    /// none may be writing to them.
    fn export(&mut self, cache: Paged<Self>, indices: &[u32], out: &mut [Vec<u8>]) -> Result<(), Error>;
    /// Takes what an export of the same kind of device gave from the front of each of `blocks`. Nothing may be queued.
    fn import(&mut self, cache: Paged<Self>, indices: &[u32], blocks: &mut [&[u8]]) -> Result<(), Error>;

    /// Describes the rows that [`attend`](Self::attend) and [`recur`](Self::recur) will be given: those of `spans`.
    fn arrange(&mut self, spans: &[SpanLayout], batch: &mut Self::Batch);
    fn upload(&mut self, values: &[f32], out: &mut Self::Rows);
    /// Two downloads may be under way at once. They finish in the order they started.
    fn start_download(&mut self, rows: &Self::Rows);
    fn finish_download(&mut self) -> Result<Vec<f32>, Error>;
    /// Whether the oldest download would finish without waiting.
    fn download_is_done(&self) -> bool {
        true
    }
    fn download(&mut self, rows: &Self::Rows) -> Result<Vec<f32>, Error> {
        self.start_download(rows);
        self.finish_download()
    }
    /// Copies row `source` of `from` to row `target` of `out` for each pair, and makes `out` hold `length` rows.
    fn copy_rows(&mut self, from: &Self::Rows, pairs: &[(usize, usize)], length: usize, out: &mut Self::Rows);
    /// Each row of `left` followed by the same row of `right`.
    fn concat(&mut self, left: &Self::Rows, right: &Self::Rows, out: &mut Self::Rows);
    /// Cuts each row of `from` into `pieces`, and copies piece i to the same row of `out` at `first + i * stride`.
    fn scatter(&mut self, from: &Self::Rows, pieces: usize, first: usize, stride: usize, out: &mut Self::Rows);
    /// The weight rows that `tokens` index.
    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], out: &mut Self::Rows);
    /// The same for tokens that were sampled but not yet collected, by their place in that list.
    fn embed_samples(&mut self, table: &Self::Matrix, samples: &[usize], out: &mut Self::Rows);
    fn rms_norm(&mut self, input: &Self::Rows, norm: &Norm<Self>, out: &mut Self::Rows);
    /// In place. A column of `mean_squares` may stand in for a piece's own.
    fn norm_pieces(
        &mut self,
        rows: &mut Self::Rows,
        norm: &PieceNorm<Self>,
        mean_squares: Option<(&Self::Rows, usize)>,
    );
    /// For each of two runs of `columns`, `factor` times the mean of their squares.
    fn mean_squares(&mut self, rows: &Self::Rows, columns: [Range<usize>; 2], factor: f32, out: &mut Self::Rows);
    /// The weighted sum of each row's streams.
    fn merge_streams(
        &mut self,
        streams: &Self::Rows,
        logits: &Self::Rows,
        connection: &HyperConnection<Self>,
        out: &mut Self::Rows,
    );
    /// Mixes each row's streams, and adds a share of its `output` to each.
    fn spread_streams(
        &mut self,
        output: &Self::Rows,
        logits: &Self::Rows,
        connection: &HyperConnection<Self>,
        streams: &mut Self::Rows,
    );
    /// Each value becomes `cap * tanh(value / cap)`.
    fn soft_cap(&mut self, rows: &mut Self::Rows, cap: f32);
    /// Each value times `factor`.
    fn scale(&mut self, input: &Self::Rows, factor: f32, write: Write, out: &mut Self::Rows);
    fn project(&mut self, input: &Self::Rows, weights: &Self::Matrix, write: Write, out: &mut Self::Rows);
    /// If `input` is twice as wide as `out`, its rows are gates and then values. The bits are then those of a gated matrix.
    fn activate(&mut self, input: &Self::Rows, activation: Activation, out: &mut Self::Rows);
    /// The first half of each update: a row of `low` for each of its rows, one update after another.
    fn shrink(&mut self, input: &Self::Rows, updates: &[Update<Self>], low: &mut Self::Rows);
    /// The second half, which is added to `out`. No two updates have the same output of the same row.
    fn expand(&mut self, low: &Self::Rows, updates: &[Update<Self>], out: &mut Self::Rows);
    /// A row of `logits` has one for each expert, and may end with the gate of a shared expert.
    /// If the experts are `given`, by their numbers, the router only weighs them.
    fn route(
        &mut self,
        logits: &Self::Rows,
        given: Option<&Self::Rows>,
        router: &Router<Self>,
        routes: &mut Self::Routes,
    );
    /// A row of `out` has a product for each slot: by the expert that `routes` gives it, or without them by the member
    /// of its own number. A row of `input` is one input for all its slots, or one for each.
    fn project_each(
        &mut self,
        input: &Self::Rows,
        grouped: &Self::GroupedMatrix,
        routes: Option<&Self::Routes>,
        out: &mut Self::Rows,
    );
    /// The weighted sum of each row's slots, in order, and last of the shared expert's output.
    fn mix_experts(
        &mut self,
        parts: &Self::Rows,
        routes: &Self::Routes,
        shared: Option<&Self::Rows>,
        write: Write,
        out: &mut Self::Rows,
    );
    /// Attention. A row of `qkv` holds a token's query, key and value heads, and may be overwritten.
    /// Keys and values enter the cache first.
    fn attend(&mut self, qkv: &mut Self::Rows, layer: &mut Attention<Self>, batch: &Self::Batch, out: &mut Self::Rows);
    /// Only the entering, for rows as `attend` takes them, or of key and value heads alone.
    fn store_keys(&mut self, kv: &mut Self::Rows, layer: &mut Attention<Self>, batch: &Self::Batch);
    /// Only the attending, for rows of query heads, with no norm and no bias. They may be another number than the cache
    /// was made for, if it was given those [as readers](Self::add_readers).
    fn attend_stored(
        &mut self,
        queries: &mut Self::Rows,
        layer: &mut Attention<Self>,
        batch: &Self::Batch,
        out: &mut Self::Rows,
    );
    fn rotate(&mut self, rows: &mut Self::Rows, rotation: Rotation, batch: &Self::Batch);
    /// Enters the rows that end a group of the cache's.
    fn store(&mut self, rows: &Self::Rows, cache: &mut Self::RowCache, batch: &Self::Batch);
    /// For a row that ends a group, that group's `recent` rows, pooled. The other rows are zeros.
    fn compress(
        &mut self,
        recent: &Self::RowCache,
        compressor: &Compressor<Self>,
        batch: &Self::Batch,
        out: &mut Self::Rows,
    );
    /// The numbers of each row's best entries, in order. An entry's score is the sum, over the heads, of a head's weight
    /// times the positive part of its query's product with the entry. The earlier of two equal ones wins.
    fn select(&mut self, queries: &Self::Rows, weights: &Self::Rows, keys: &Keys<Self>, out: &mut Self::Rows);
    /// Latent attention to one or two lists of `keys`, which have at least one key between them. The queries have been
    /// rotated, and may be overwritten.
    fn attend_sparse(
        &mut self,
        queries: &mut Self::Rows,
        layer: &SparseAttention<Self>,
        keys: &[Keys<Self>],
        out: &mut Self::Rows,
    );
    /// Gated DeltaNet, token by token. A row of `input` holds a token's queries, keys and values, then each value head's
    /// write strength, each one's decay, and the output's gates.
    fn recur(&mut self, input: &Self::Rows, layer: &mut Recurrence<Self>, batch: &Self::Batch, out: &mut Self::Rows);
    /// Picks a token from each row. Column i is token `tokens[i]`, or i itself.
    fn sample(&mut self, logits: &Self::Rows, tokens: Option<&[u32]>, picks: &[Pick]);
    /// Starts to collect what was picked since the last time. Nothing more may be picked until that has finished.
    fn start_samples(&mut self) {}
    /// `None` where a logit was not finite.
    fn finish_samples(&mut self) -> Result<Vec<Option<Sample>>, Error>;
    /// Whether that would return without waiting.
    fn samples_are_done(&self) -> bool {
        true
    }
    fn samples(&mut self) -> Result<Vec<Option<Sample>>, Error> {
        self.start_samples();
        self.finish_samples()
    }

    /// Among back ends that were opened as a group, gives each the first one's `length` rows. All must call it.
    fn broadcast(&mut self, rows: &mut Self::Rows, length: usize);
    /// Adds every group member's `part` to `out`, in rank order. All must call it.
    fn add_parts(&mut self, part: &Self::Rows, out: &mut Self::Rows);
    /// Sets queued work going, without waiting for it. From one call to the next, the members of a group must queue
    /// the same operations or none that involves the others.
    fn submit(&mut self) -> Result<(), Error>;

    fn graph_counts(&self) -> GraphCounts {
        GraphCounts::default()
    }
}

/// The most that a back end will be asked to do at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// In one batch.
    pub rows: usize,
    /// Of all a batch's spans together, counting a shared page each time.
    pub pages: usize,
    /// Values in one upload or download.
    pub transfer: usize,
    /// Values in one member's part of a sum.
    pub part: usize,
    /// Picks not yet collected. One that lists top tokens counts [`Limits::TOP_PICK`] times.
    pub picks: usize,
    /// Matrices that adapters may update in one step, and how many adapters may share it.
    pub adapted: [usize; 2],
}

impl Limits {
    pub const TOP_PICK: usize = 1 + MAX_TOP_TOKENS;
}

/// How often a run of operations was recorded for replay, and how often one was replayed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GraphCounts {
    pub captures: u64,
    pub reuses: u64,
}

/// What an operation does with what is already in its output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Write {
    Replace,
    Add,
}

pub struct Norm<B: Backend + ?Sized> {
    pub weight: B::Vector,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub query: usize,
    /// Divides `query`.
    pub kv: usize,
    /// Even, and at most [`MAX_HEAD_DIM`].
    pub dim: usize,
    /// If not 0, there are no value heads: so many of a key's last columns are its value, and the cache holds them once.
    /// `dim` may then reach [`MAX_LATENT_DIM`].
    pub latent: usize,
    /// Of their cache.
    pub dtype: CacheDtype,
    /// Their layer may have a [`RelativeBias`].
    pub is_biased: bool,
}

/// Which heads the rows that enter attention have.
#[derive(Clone, Copy, PartialEq)]
enum Entering {
    All,
    Keys,
    Queries,
}

impl Heads {
    pub const fn new(query: usize, kv: usize, dim: usize) -> Self {
        Self { query, kv, dim, latent: 0, dtype: CacheDtype::F16, is_biased: false }
    }

    /// With as many queries as rows of that `width` have, if they have nothing else.
    fn reading(self, entering: Entering, width: usize) -> Self {
        if entering == Entering::Queries { Self { query: width / self.dim, ..self } } else { self }
    }

    /// What rows of that `width` have, if they have keys.
    fn stored_from(self, width: usize, gated: bool) -> Entering {
        if width == self.inputs(gated) { Entering::All } else { Entering::Keys }
    }

    fn only(self, entering: Entering) -> Self {
        match entering {
            Entering::All => self,
            Entering::Keys => Self { query: 0, ..self },
            Entering::Queries => Self { kv: 0, ..self },
        }
    }

    /// The width of a row that enters attention.
    pub fn inputs(self, gated: bool) -> usize {
        (self.query * (1 + usize::from(gated)) + self.kv * (1 + usize::from(self.latent == 0))) * self.dim
    }

    pub fn value_dim(self) -> usize {
        if self.latent == 0 { self.dim } else { self.latent }
    }

    pub fn outputs(self) -> usize {
        self.query * self.value_dim()
    }

    fn check(self) {
        assert!(self.dim <= if self.latent == 0 { MAX_HEAD_DIM } else { MAX_LATENT_DIM } && self.latent <= self.dim);
        assert!(self.dim.is_multiple_of(2) && self.query.is_multiple_of(self.kv));
    }
}

/// What turns a router's logits into scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// How a layer chooses experts.
pub struct Router<B: Backend + ?Sized> {
    pub experts: usize,
    pub chosen: usize,
    pub scoring: Scoring,
    /// Added to the scores for the choice, but not for the weights.
    pub bias: Option<B::Vector>,
    /// Experts are chosen from the best of so many equal groups, by the sum of each one's top two scores.
    pub groups: usize,
    pub chosen_groups: usize,
    /// The chosen scores are divided by their sum, before they are scaled.
    pub normalize: bool,
    pub scale: f32,
    /// A further scale for each expert.
    pub expert_scales: Option<B::Vector>,
    /// The experts in this back end's grouped matrices. The slots of others are skipped.
    pub held: Range<usize>,
}

/// One layer's attention: its cache and its options.
pub struct Attention<B: Backend + ?Sized> {
    pub cache: B::KvCache,
    /// Applied to each query head and each key head before rotation.
    pub norms: Option<[Norm<B>; 2]>,
    /// A token sees this many tokens at most, itself included.
    pub window: Option<usize>,
    /// Positions before this one hold no key.
    pub first_key: usize,
    /// A row ends with a gate for each output, whose sigmoid multiplies it.
    pub gated: bool,
    /// Multiplies the product of a query and a key.
    pub scale: f32,
    /// Multiplies the columns that rotate, in both.
    pub amplitude: f32,
    /// For each query head, the score of one more key, whose value is zero.
    pub sinks: Option<B::Vector>,
    /// It needs a `scale` of 1.
    pub bias: Option<RelativeBias<B>>,
}

/// Added to a score by how far the key lies after the query.
pub struct RelativeBias<B: Backend + ?Sized> {
    /// For each query head, a value for each distance from `-reach` to `reach`. Further keys take the nearer end's.
    pub table: B::Vector,
    pub reach: usize,
}

impl<B: Backend + ?Sized> Attention<B> {
    /// With none of the options.
    pub fn plain(cache: B::KvCache, heads: Heads) -> Self {
        let scale = 1.0 / (heads.dim as f32).sqrt();
        Self {
            cache,
            norms: None,
            window: None,
            first_key: 0,
            gated: false,
            scale,
            amplitude: 1.0,
            sinks: None,
            bias: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaShape {
    pub key_heads: usize,
    /// A multiple of `key_heads`.
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The length of the causal convolution.
    pub taps: usize,
}

impl DeltaShape {
    /// Of the queries, keys and values together, which are what is convolved.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.outputs()
    }

    pub fn inputs(self) -> usize {
        self.logged() + self.outputs()
    }

    /// An input row without its gates, which don't affect the state.
    fn logged(self) -> usize {
        self.channels() + 2 * self.value_heads
    }

    /// A slot's log also holds the rows that the convolution still needs.
    fn log_rows(self) -> usize {
        MAX_UNSETTLED_TOKENS + self.taps - 1
    }

    pub fn outputs(self) -> usize {
        self.value_heads * self.value_dim
    }
}

/// One Gated DeltaNet layer: its states and its small weights.
pub struct Recurrence<B: Backend + ?Sized> {
    pub states: B::States,
    /// By tap, oldest first, then by channel.
    pub convolution: B::Vector,
    /// For each value head, the state decays by `exp(-rate * softplus(input + bias))`.
    pub decay_rates: B::Vector,
    pub decay_biases: B::Vector,
    /// Applied to each head's output, before its gate.
    pub norm: Norm<B>,
}

/// How a span uses its recurrent state. The rows from `folded` to the span's start are replayed from the slot's log.
#[derive(Clone, Copy, Debug)]
pub struct StateLayout {
    /// No two spans of a batch share one, or save to one in use.
    pub slot: usize,
    /// The position that the state stands at, and the one to leave it at. The span ends at most
    /// [`MAX_UNSETTLED_TOKENS`] after that. At position 0 the state is empty, whatever the slot holds.
    pub folded: usize,
    pub settled: usize,
    /// Slots to copy from first, and to copy to last.
    pub restore: Option<usize>,
    pub save: Option<usize>,
}

/// Consecutive rows of one sequence.
#[derive(Clone, Debug, Default)]
pub struct SpanLayout {
    pub positions: Range<usize>,
    /// The sequence's pages from position 0, covering `positions`.
    pub pages: Vec<u32>,
    pub state: Option<StateLayout>,
    /// If attention is not causal, every row sees so many keys from position 0, and `pages` need cover only those.
    pub keys: Option<usize>,
    /// For a batch with axes, what each row turns by in place of its position. It may be empty.
    pub coordinates: Vec<[u32; 3]>,
    /// Its first row's page gets the tokens before that row from this other page, once all the batch's keys have
    /// entered. Only a [`Backend::KvCache`] can be forked.
    pub forked_from: Option<u32>,
}

impl SpanLayout {
    pub fn new(positions: Range<usize>, pages: Vec<u32>) -> Self {
        Self { positions, pages, ..Self::default() }
    }

    /// The page to copy from, the page to copy to, and how many of their first tokens.
    fn fork(&self) -> Option<(u32, u32, usize)> {
        let from = self.forked_from?;
        let to = self.pages[self.positions.start / PAGE_TOKENS];
        assert_ne!(from, to, "a page forks from itself");
        Some((from, to, self.positions.start % PAGE_TOKENS))
    }

    fn coordinates_at(&self, position: usize, has_axes: bool) -> [u32; 3] {
        let given = self.coordinates.get(position - self.positions.start).filter(|_| has_axes);
        given.copied().unwrap_or([position as u32; 3])
    }
}

/// Each span's use of its state. Panics if one breaks the rules of [`StateLayout`].
fn checked_states(spans: &[SpanLayout]) -> Vec<StateLayout> {
    let mut slots = std::collections::HashSet::new();
    let checked = |SpanLayout { positions, state, .. }: &SpanLayout| {
        let state = state.expect("a recurrent layer needs a state");
        assert!(state.folded <= positions.start.min(state.settled) && state.settled <= positions.end);
        assert!((positions.start - state.folded).max(positions.end - state.settled) <= MAX_UNSETTLED_TOKENS);
        assert!(slots.insert(state.slot), "two spans share a state");
        state
    };
    spans.iter().map(checked).collect()
}
