//! The arithmetic of attention over one segment of keys.
#![expect(clippy::needless_range_loop, reason = "counted loops over register tiles unroll reliably")]

use std::ops::Range;

use super::KvCache;
use super::kv::Halves;
use super::math::{self, exp};
use super::simd::{LANES, Simd, prefetch};
use crate::PAGE_TOKENS;

pub const SEGMENT_KEYS: usize = 256;
const SEGMENT_PAGES: usize = SEGMENT_KEYS / PAGE_TOKENS;
const TILE_QUERIES: usize = 6;

/// How many vectors a query's sums take at once, where registers allow.
const WIDE: usize = 4;

pub struct Query<'a> {
    /// Rotated and scaled.
    pub values: &'a [f32],
    /// The positions that it may see.
    pub keys: Range<usize>,
}

/// A query's unfinished result, as floats: the weighted sum of values, then the highest score, then the sum of the
/// weights, which are relative to that score. All zeros is the result of no keys.
pub struct Partial;

impl Partial {
    pub fn size(dim: usize) -> usize {
        dim.next_multiple_of(LANES) + 2
    }

    #[inline(always)]
    pub fn fold(total: &mut [f32], next: &[f32]) {
        let [values @ .., peak, weight] = &mut *total else { return };
        let [next_values @ .., next_peak, next_weight] = next else { return };
        if *weight == 0.0 {
            total.copy_from_slice(next);
        } else if *next_weight != 0.0 {
            let highest = peak.max(*next_peak);
            let keep = exp(*peak - highest);
            let take = exp(next_peak - highest);
            for (value, next) in values.iter_mut().zip(next_values) {
                *value = next.mul_add(take, *value * keep);
            }
            *peak = highest;
            *weight = next_weight.mul_add(take, *weight * keep);
        }
    }

    /// Gives the columns from `first` on.
    pub fn finish(total: &[f32], first: usize, out: &mut [f32]) {
        let scale = 1.0 / total[total.len() - 1];
        out.iter_mut().zip(&total[first..]).for_each(|(out, value)| *out = value * scale);
    }
}

/// The keys and values of one head at positions `index * SEGMENT_KEYS` and on.
pub struct Segment<'a> {
    cache: &'a KvCache,
    pages: &'a [u32],
    head: usize,
    index: usize,
    transposed: Vec<Halves>,
}

impl<'a> Segment<'a> {
    /// `pages` are the sequence's, from its start to the last one that will be read.
    pub fn new(cache: &'a KvCache, pages: &'a [u32], head: usize, index: usize) -> Self {
        let own = &pages[index * SEGMENT_PAGES..pages.len().min((index + 1) * SEGMENT_PAGES)];
        Self { cache, pages, head, index, transposed: cache.transposed(own, head) }
    }

    /// Writes a [`Partial`] for each query. The queries' ranges of keys must not go backwards.
    #[inline(always)]
    pub fn attend<S: Simd>(&self, simd: S, queries: &[Query], partials: &mut [f32]) {
        let size = Partial::size(self.cache.heads.dim);
        let tile = queries.len().div_ceil(queries.len().div_ceil(TILE_QUERIES));
        for (queries, partials) in queries.chunks(tile).zip(partials.chunks_mut(tile * size)) {
            macro_rules! tiles {
                ($($count:literal)*) => {
                    match queries.len() {
                        $($count => simd.enable(#[inline(always)] || self.tile::<S, $count>(simd, queries, partials)),)*
                        count => unreachable!("a tile of {count} queries"),
                    }
                };
            }
            tiles!(1 2 3 4 5 6);
        }
    }

    #[inline(always)]
    fn tile<S: Simd, const Q: usize>(&self, simd: S, queries: &[Query], partials: &mut [f32]) {
        let size = Partial::size(self.cache.heads.dim);
        let partials = &mut partials[..Q * size];
        partials.fill(0.0);
        let local = |key: usize| key.saturating_sub(self.index * SEGMENT_KEYS).min(SEGMENT_KEYS);
        let keys: [_; Q] = std::array::from_fn(|q| local(queries[q].keys.start)..local(queries[q].keys.end));
        let pages = keys[0].start / PAGE_TOKENS..keys[Q - 1].end.div_ceil(PAGE_TOKENS);

        let mut scores = [[0.0; SEGMENT_KEYS]; Q];
        let mut page = pages.start;
        while S::MANY_REGISTERS && page + WIDE <= pages.end {
            self.score::<S, Q, WIDE>(simd, queries, page, &mut scores);
            page += WIDE;
        }
        for page in page..pages.end {
            self.score::<S, Q, 1>(simd, queries, page, &mut scores);
        }

        for q in (0..Q).filter(|&q| !keys[q].is_empty()) {
            // Whole pages, with the other lanes masked, since those may hold anything.
            let whole = keys[q].start / PAGE_TOKENS * PAGE_TOKENS..keys[q].end.next_multiple_of(PAGE_TOKENS);
            scores[q][whole.start..keys[q].start].fill(f32::NEG_INFINITY);
            scores[q][keys[q].end..whole.end].fill(f32::NEG_INFINITY);
            let scores = &mut scores[q][whole];
            let peak = math::max(scores);
            for chunk in scores.as_chunks_mut::<LANES>().0 {
                for score in chunk {
                    *score = exp(*score - peak);
                }
            }
            partials[(q + 1) * size - 2..][..2].copy_from_slice(&[peak, math::sum(scores)]);
        }

        // Each query adds its values in order of position: those it alone sees first, the shared ones, then the rest.
        let shared = keys[Q - 1].start..keys[0].end.max(keys[Q - 1].start);
        for (q, partial) in partials.chunks_mut(size).enumerate() {
            self.mix::<S, 1>(simd, keys[q].start..keys[q].end.min(shared.start), &scores[q..], partial);
        }
        self.mix::<S, Q>(simd, shared.clone(), &scores, partials);
        for (q, partial) in partials.chunks_mut(size).enumerate() {
            self.mix::<S, 1>(simd, shared.end..keys[q].end, &scores[q..], partial);
        }
    }

    /// Scores `Q` queries against `W` pages from `first`, and meanwhile prefetches those pages' values.
    #[inline(always)]
    fn score<S: Simd, const Q: usize, const W: usize>(
        &self,
        simd: S,
        queries: &[Query],
        first: usize,
        scores: &mut [[f32; SEGMENT_KEYS]; Q],
    ) {
        let dim = self.cache.heads.dim;
        let pages = &self.pages[self.index * SEGMENT_PAGES + first..];
        let mut keys = [&[][..]; W];
        for w in 0..W {
            keys[w] = &match self.transposed.is_empty() {
                true => self.cache.keys(pages[w], self.head),
                false => &self.transposed[(first + w) * dim..],
            }[..dim];
        }
        let mut factors = [&[][..]; Q];
        for q in 0..Q {
            factors[q] = &queries[q].values[..dim];
        }
        let mut sums = [[simd.splat(0.0); W]; Q];
        for column in 0..dim {
            let mut vectors = [simd.splat(0.0); W];
            for w in 0..W {
                prefetch(keys[w].as_ptr().wrapping_add(dim + column).cast());
                vectors[w] = simd.load_f16(&keys[w][column]);
            }
            for q in 0..Q {
                add_scaled(simd, &mut sums[q], &vectors, factors[q][column]);
            }
        }
        for q in 0..Q {
            for w in 0..W {
                scores[q].as_chunks_mut().0[first + w] = simd.store(sums[q][w]);
            }
        }
    }

    /// Adds the weighted values of `keys` to `Q` partials.
    #[inline(always)]
    fn mix<S: Simd, const Q: usize>(
        &self,
        simd: S,
        keys: Range<usize>,
        weights: &[[f32; SEGMENT_KEYS]],
        partials: &mut [f32],
    ) {
        let vectors = self.cache.heads.dim.div_ceil(LANES);
        let mut first = 0;
        while !keys.is_empty() && first < vectors {
            if S::MANY_REGISTERS && first + WIDE <= vectors {
                self.mix_columns::<S, Q, WIDE>(simd, keys.clone(), &weights[..Q], first, partials);
                first += WIDE;
            } else {
                self.mix_columns::<S, Q, 1>(simd, keys.clone(), &weights[..Q], first, partials);
                first += 1;
            }
        }
    }

    /// [`mix`](Self::mix) for `W` vectors of columns from `first`. Meanwhile it prefetches the next segment's keys.
    #[inline(always)]
    fn mix_columns<S: Simd, const Q: usize, const W: usize>(
        &self,
        simd: S,
        keys: Range<usize>,
        weights: &[[f32; SEGMENT_KEYS]],
        first: usize,
        partials: &mut [f32],
    ) {
        let size = Partial::size(self.cache.heads.dim);
        let vectors = self.cache.heads.dim.div_ceil(LANES);
        let mut sums = [[simd.splat(0.0); W]; Q];
        for q in 0..Q {
            for w in 0..W {
                sums[q][w] = simd.load(&partials[q * size..].as_chunks().0[first + w]);
            }
        }
        let pages = &self.pages[self.index * SEGMENT_PAGES..];
        for page in keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS) {
            let values = self.cache.values(pages[page], self.head);
            let ahead = self.cache.keys(*pages.get(page + SEGMENT_PAGES).unwrap_or(&pages[page]), self.head).as_ptr();
            for key in keys.start.max(page * PAGE_TOKENS)..keys.end.min((page + 1) * PAGE_TOKENS) {
                let at = key % PAGE_TOKENS * vectors + first;
                let mut loaded = [simd.splat(0.0); W];
                for (w, halves) in values[at..at + W].iter().enumerate() {
                    prefetch(ahead.wrapping_add(at + w).cast());
                    loaded[w] = simd.load_f16(halves);
                }
                for q in 0..Q {
                    add_scaled(simd, &mut sums[q], &loaded, weights[q][key % SEGMENT_KEYS]);
                }
            }
        }
        for q in 0..Q {
            for w in 0..W {
                partials[q * size..].as_chunks_mut().0[first + w] = simd.store(sums[q][w]);
            }
        }
    }
}

#[inline(always)]
fn add_scaled<S: Simd, const W: usize>(simd: S, sums: &mut [S::Floats; W], vectors: &[S::Floats; W], factor: f32) {
    let factor = simd.splat(factor);
    for w in 0..W {
        sums[w] = simd.fma(vectors[w], factor, sums[w]);
    }
}
