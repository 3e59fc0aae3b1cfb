//! Small pieces of work that between them use every kernel, written once for any back end.

use std::ops::Range;

use rand::seq::SliceRandom;

use super::data::{Random, Recipe};
use crate::{
    Attention, Backend, Code, DeltaShape, Dtype, Error, Heads, Limits, MAX_UNSETTLED_TOKENS, PAGE_TOKENS, SpanLayout,
    StateLayout, Write,
};

/// How a case's rows are divided into batches.
#[derive(Clone, Copy)]
pub enum Cuts {
    None,
    /// Into sizes that reach every variant of a kernel.
    Random,
}

impl Cuts {
    pub fn of(self, count: usize, seed: u64) -> Vec<Range<usize>> {
        let (mut sizes, mut start) = ([1, 1, 2, 5, 13, 30, 50], 0);
        sizes.shuffle(&mut Random::new(!seed).0);
        let next = |size: usize| {
            let end = if matches!(self, Self::None) { count } else { count.min(start + size) };
            (start < count).then(|| std::mem::replace(&mut start, end)..end)
        };
        sizes.into_iter().cycle().map_while(next).collect()
    }
}

#[derive(Clone, Copy)]
pub enum Case {
    Embed(Recipe),
    Product {
        recipe: Recipe,
        write: Write,
        inputs: usize,
        outputs: usize,
    },
    /// The operations around a matrix, fused as they are in a model.
    Chain(Recipe),
    /// `extras` are norms, gates, partial rotation and a position without a key.
    Attention {
        heads: Heads,
        positions: usize,
        window: Option<usize>,
        extras: bool,
    },
    /// Routing, two banks and mixing. `grouped` is DeepSeek's way to route, on a shard that holds some of the experts.
    Experts {
        recipe: Recipe,
        grouped: bool,
    },
    /// A bank with a member for each head, whose outputs are then scattered.
    Heads(Recipe),
    Recurrence(DeltaShape),
    Sample {
        vocab: usize,
        shortlisted: bool,
    },
}

pub const ROWS: usize = 150;

pub fn limits(rows: usize, width: usize) -> Limits {
    Limits { rows, pages: 256, part: 0, transfer: rows * width, picks: rows * Limits::TOP_PICK }
}

impl Case {
    pub fn all(processors: usize) -> Vec<Self> {
        let (bf16, q8) = (Recipe::BF16, Recipe { quantize: true, ..Recipe::BF16 });
        let (f16, f32) = (Recipe { dtype: Dtype::F16, ..bf16 }, Recipe { dtype: Dtype::F32, ..bf16 });
        // Wide enough for the largest blocks to be chosen.
        let wide = 64 * processors + 5;
        let attention = |query, kv, dim, positions, window, extras| Self::Attention {
            heads: Heads::new(query, kv, dim),
            positions,
            window,
            extras,
        };
        let delta = |key_heads, value_heads, key_dim, value_dim, taps| {
            Self::Recurrence(DeltaShape { key_heads, value_heads, key_dim, value_dim, taps })
        };
        let mut cases =
            vec![Self::Embed(bf16), Self::Embed(f16), Self::Embed(q8), Self::Embed(Recipe { dtype: Dtype::F32, ..q8 })];
        for recipe in [bf16, f16, q8] {
            let fused = Recipe { gated: true, bias: true, ..recipe };
            cases.push(Self::Product { recipe, write: Write::Replace, inputs: 2400, outputs: 43 });
            cases.push(Self::Product { recipe: fused, write: Write::Add, inputs: 570, outputs: wide / 2 });
            cases.push(Self::Chain(recipe));
        }
        for recipe in Code::ALL.map(Recipe::coded) {
            cases.extend([
                Self::Embed(recipe),
                Self::Product { recipe, write: Write::Replace, inputs: 288, outputs: 21 },
            ]);
        }
        let [q4, q6, fp8] = [Code::Q4K, Code::Q6K, Code::Fp8].map(Recipe::coded);
        let mixed =
            |first: Recipe, second: Recipe, gated| Recipe { second: Some(second.dtype), gated, bias: true, ..first };
        let latent = |query, dim, latent, positions| Self::Attention {
            heads: Heads { query, kv: 1, dim, latent },
            positions,
            window: None,
            extras: false,
        };
        cases.extend([
            Self::Product { recipe: mixed(q4, q6, false), write: Write::Add, inputs: 300, outputs: 3 * wide / 2 },
            Self::Product { recipe: mixed(fp8, bf16, false), write: Write::Replace, inputs: 150, outputs: 3 * wide },
            Self::Product { recipe: mixed(q4, q6, true), write: Write::Replace, inputs: 70, outputs: 20 },
            Self::Experts { recipe: q4, grouped: false },
            Self::Experts { recipe: bf16, grouped: true },
            Self::Heads(f16),
            latent(3, 40, 32, 290),
            latent(1, 576, 512, 45),
            Self::Product { recipe: Recipe { bias: true, ..f32 }, write: Write::Add, inputs: 7, outputs: wide },
            attention(6, 2, 64, 530, None, false),
            attention(5, 1, 128, 290, None, true),
            attention(2, 2, 10, 600, Some(280), false),
            attention(2, 1, 256, 70, Some(19), true),
            delta(1, 2, 128, 128, 4),
            delta(2, 6, 10, 20, 3),
            Self::Sample { vocab: 9001, shortlisted: false },
            Self::Sample { vocab: 70, shortlisted: true },
        ]);
        cases
    }

    /// Its name, and how far it may be from the CPU.
    pub fn describe(self) -> (String, f32) {
        let name = |dtype: Dtype| match dtype {
            Dtype::Coded { code, .. } => code.name().to_owned(),
            _ => format!("{dtype:?}").to_uppercase(),
        };
        let stored = |recipe: Recipe| match recipe.second {
            Some(second) => format!("{} and {}", name(recipe.dtype), name(second)),
            None => name(recipe.dtype) + if recipe.quantize { " as Q8_0" } else { "" },
        };
        // BF16 operands have 8 bits, and F16 ones 11.
        let rounding = |Recipe { dtype, second, quantize, gated, .. }| {
            let is_bf16 = matches!(second.unwrap_or(dtype), Dtype::Bf16 | Dtype::F32) || (gated && second.is_some());
            if is_bf16 && !quantize { 0.04 } else { 0.006 }
        };
        match self {
            Self::Embed(recipe) => (format!("embed, {}", stored(recipe)), 0.0),
            Self::Product { recipe, inputs, outputs, .. } => {
                let gated = if recipe.gated { ", gated" } else { "" };
                (format!("product, {}, {inputs} to {outputs}{gated}", stored(recipe)), rounding(recipe))
            }
            Self::Chain(recipe) => (format!("norm, copy, concat and FFN, {}", stored(recipe)), 2.0 * rounding(recipe)),
            Self::Experts { recipe, .. } => (format!("experts, {}", stored(recipe)), 2.0 * rounding(recipe)),
            Self::Heads(recipe) => (format!("product by head, {}", stored(recipe)), rounding(recipe)),
            Self::Attention { heads: Heads { query, latent: rank @ 1.., .. }, .. } => {
                (format!("latent attention, {query} heads of {rank}"), 0.01)
            }
            Self::Attention { heads: Heads { query, kv, dim, .. }, window, .. } => (
                format!("attention, {query}/{kv} heads of {dim}{}", if window.is_some() { ", windowed" } else { "" }),
                0.01,
            ),
            Self::Recurrence(shape) => (format!("recurrence, {} by {}", shape.key_dim, shape.value_dim), 0.001),
            Self::Sample { vocab, .. } => (format!("sampling, {vocab} tokens"), 0.001),
        }
    }

    pub fn error(self, want: &[f32], got: &[f32]) -> f32 {
        let typical = (want.iter().map(|value| value * value).sum::<f32>() / want.len() as f32).sqrt();
        // Tokens and log-probabilities are compared as they are.
        let size = |value: f32| if matches!(self, Self::Sample { .. }) { 1.0 } else { typical + value.abs() };
        let errors = want.iter().zip(got).map(|(&want, got)| ((want - got) / size(want)).abs());
        errors.max_by(f32::total_cmp).filter(|_| want.len() == got.len()).unwrap_or(f32::NAN)
    }

    pub fn run<B: Backend>(self, backend: &mut B, seed: u64, cuts: Cuts) -> Result<Vec<f32>, Error> {
        let mut run = Run { backend, random: Random::new(seed), cuts, seed, results: Vec::new() };
        match self {
            Self::Embed(recipe) => run.embed(recipe),
            Self::Product { recipe, write, inputs, outputs } => run.product(recipe, write, inputs, outputs),
            Self::Chain(recipe) => run.chain(recipe),
            Self::Attention { heads, positions, window, extras } => run.attention(heads, positions, window, extras),
            Self::Experts { recipe, grouped } => run.experts(recipe, grouped),
            Self::Heads(recipe) => run.heads(recipe),
            Self::Recurrence(shape) => run.recurrence(shape),
            Self::Sample { vocab, shortlisted } => run.sample(vocab, shortlisted),
        }?;
        Ok(run.results)
    }
}

pub struct Run<'a, B> {
    pub backend: &'a mut B,
    pub random: Random,
    pub cuts: Cuts,
    pub seed: u64,
    pub results: Vec<f32>,
}

pub fn rows_of<'a>(values: &'a [f32], rows: &Range<usize>, width: usize) -> &'a [f32] {
    &values[rows.start * width..rows.end * width]
}

impl<B: Backend> Run<'_, B> {
    fn embed(&mut self, recipe: Recipe) -> Result<(), Error> {
        let Self { backend, random, .. } = self;
        let (table, mut out) = (random.matrix(*backend, 300, ROWS, recipe)?, backend.rows(ROWS, 300)?);
        backend.reserve(limits(ROWS, 300))?;
        for rows in self.cuts.of(ROWS, self.seed) {
            backend.embed(&table, &rows.map(|row| (row * 7 % ROWS) as u32).collect::<Vec<_>>(), &mut out);
            self.results.extend(backend.download(&out)?);
        }
        Ok(())
    }

    fn product(&mut self, recipe: Recipe, write: Write, inputs: usize, outputs: usize) -> Result<(), Error> {
        let Self { backend, random, .. } = self;
        let matrix = random.matrix(*backend, inputs, outputs, recipe)?;
        let (values, before) = (random.values(ROWS * inputs, 2.0), random.values(ROWS * outputs, 1.0));
        let (mut input, mut out) = (backend.rows(ROWS, inputs)?, backend.rows(ROWS, outputs)?);
        backend.reserve(limits(ROWS, inputs.max(outputs)))?;
        for rows in self.cuts.of(ROWS, self.seed) {
            backend.upload(rows_of(&values, &rows, inputs), &mut input);
            backend.upload(rows_of(&before, &rows, outputs), &mut out);
            backend.project(&input, &matrix, write, &mut out);
            self.results.extend(backend.download(&out)?);
        }
        Ok(())
    }

    fn chain(&mut self, recipe: Recipe) -> Result<(), Error> {
        const WIDTH: usize = 72;
        let Self { backend, random, .. } = self;
        let mut matrix = |inputs, outputs, gated| random.matrix(*backend, inputs, outputs, Recipe { gated, ..recipe });
        let (join, square) = (matrix(2 * WIDTH, WIDTH, false)?, matrix(WIDTH, WIDTH, false)?);
        let (up, down) = (matrix(WIDTH, 100, true)?, matrix(100, WIDTH, false)?);
        let (norm, values) = (random.norm(*backend, WIDTH)?, random.values(ROWS * WIDTH, 2.0));
        let [all, x, y, joined, wide] = [WIDTH, WIDTH, WIDTH, 2 * WIDTH, 100].map(|width| backend.rows(ROWS, width));
        let [all, x, y, joined, wide] = &mut [all?, x?, y?, joined?, wide?];
        backend.reserve(limits(ROWS, WIDTH))?;
        backend.upload(&values, all);
        for rows in self.cuts.of(ROWS, self.seed) {
            let pairs: Vec<_> = rows.enumerate().map(|(to, row)| (ROWS - 1 - row, to)).collect();
            backend.copy_rows(all, &pairs, pairs.len(), x);
            backend.rms_norm(x, &norm, y);
            backend.concat(x, y, joined);
            backend.project(joined, &join, Write::Replace, y);
            backend.project(y, &square, Write::Add, x);
            backend.project(x, &square, Write::Add, y);
            backend.rms_norm(y, &norm, x);
            backend.project(x, &up, Write::Replace, wide);
            backend.project(wide, &down, Write::Add, y);
            self.results.extend(backend.download(y)?);
        }
        Ok(())
    }

    /// Two sequences with the same tokens share each batch, the second with only its early positions.
    fn attention(&mut self, heads: Heads, positions: usize, window: Option<usize>, extras: bool) -> Result<(), Error> {
        const SHORT: usize = 40;
        let Self { backend, random, .. } = self;
        let (outputs, width, first_key) = (heads.outputs(), heads.inputs(extras), usize::from(extras));
        let mut pages: Vec<_> = (0..(positions + SHORT) as u32 / 16 + 2).collect();
        pages.shuffle(&mut random.0);
        let norms =
            if extras { Some([random.norm(*backend, heads.dim)?, random.norm(*backend, heads.dim)?]) } else { None };
        let (plain, amplitude) =
            (Attention::plain(backend.kv_cache(pages.len(), heads)?, heads), if extras { 1.2 } else { 1.0 });
        let mut layer = Attention { norms, window, first_key, gated: extras, amplitude, ..plain };
        let pairs =
            if heads.latent > 0 { (heads.dim - heads.latent) / 2 } else { heads.dim / if extras { 8 } else { 2 } };
        let mut batch = backend.batch((0..pairs).map(|pair| 0.8f32.powi(pair as i32)).collect())?;
        let (values, room) = (random.values(positions * width, 2.0), pages.len() * PAGE_TOKENS);
        let (mut qkv, mut out) = (backend.rows(room, width)?, backend.rows(room, outputs)?);
        backend.reserve(limits(room, width))?;
        let mut attend = |spans: &[SpanLayout], values: &[f32]| {
            backend.arrange(spans, &mut batch);
            backend.upload(values, &mut qkv);
            backend.attend(&mut qkv, &mut layer, &batch, &mut out);
            backend.download(&out)
        };
        let span = |positions, pages: &[u32]| SpanLayout { positions, pages: pages.to_vec(), state: None };

        // What an earlier owner left in a page must never show.
        let spoiled: Vec<_> = pages.iter().map(|&page| span(first_key..PAGE_TOKENS, &[page])).collect();
        attend(&spoiled, &vec![f32::NAN; pages.len() * (PAGE_TOKENS - first_key) * width])?;
        let ((short_pages, long_pages), mut short_results) = (pages.split_at(SHORT.div_ceil(PAGE_TOKENS)), Vec::new());
        for long in self.cuts.of(positions, self.seed) {
            let long = long.start.max(first_key)..long.end;
            let short = long.start.min(SHORT)..long.end.min(SHORT);
            let input = [rows_of(&values, &short, width), rows_of(&values, &long, width)].concat();
            let mut results = attend(&[span(short.clone(), short_pages), span(long, long_pages)], &input)?;
            self.results.extend(results.split_off(short.len() * outputs));
            short_results.extend(results);
        }
        self.results.extend(short_results);
        Ok(())
    }

    /// When cut, small batches are followed by drafts that are rejected, and others move to a new slot by a snapshot.
    fn recurrence(&mut self, shape: DeltaShape) -> Result<(), Error> {
        const DRAFTS: usize = 2;
        let Self { backend, random, .. } = self;
        let (mut layer, values) =
            (random.recurrence(*backend, 3, shape)?, random.values((ROWS + DRAFTS) * shape.inputs(), 2.0));
        let (mut input, mut out) = (backend.rows(ROWS, shape.inputs())?, backend.rows(ROWS, shape.outputs())?);
        let mut batch = backend.batch(Vec::new())?;
        backend.reserve(limits(ROWS, shape.inputs()))?;
        let mut state = StateLayout { slot: 0, folded: 0, settled: 0, restore: None, save: None };
        for rows in self.cuts.of(ROWS, self.seed) {
            let drafts = if rows.len() + DRAFTS <= MAX_UNSETTLED_TOKENS { DRAFTS } else { 0 };
            let (slot, restore) = state.save.map_or((state.slot, None), |snapshot| (1 - state.slot, Some(snapshot)));
            let save = (drafts == 0 && restore.is_none()).then_some(2);
            state = StateLayout {
                slot,
                restore,
                save,
                folded: state.settled,
                settled: if drafts > 0 { rows.start } else { rows.end },
            };
            let span = SpanLayout { positions: rows.start..rows.end + drafts, pages: vec![0; 16], state: Some(state) };
            backend.arrange(&[span], &mut batch);
            backend.upload(
                &[rows_of(&values, &rows, shape.inputs()), rows_of(&values, &(0..drafts), shape.inputs())].concat(),
                &mut input,
            );
            backend.recur(&input, &mut layer, &batch, &mut out);
            self.results.extend(&backend.download(&out)?[..rows.len() * shape.outputs()]);
        }
        Ok(())
    }
}
