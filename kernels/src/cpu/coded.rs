//! Blocks of weights that a file quantised, kept in about as many bits.
//!
//! As in [`Q8`](super::format::Q8), a lane multiplies pairs of 16-bit integers and the sum is exact. A few rows take the
//! codes straight from their fields. More rows share the work of widening them, for the same bits.
#![expect(clippy::needless_range_loop, reason = "counted loops over register tiles unroll reliably")]

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, must_cast, must_cast_mut, must_cast_ref};
use half::f16;

use super::format::{Block, DEPTH, FromRuns, Line, Q16, Sums, accumulate_lines, add_bytes};
use super::panel::Panel;
use super::simd::{LANES, Simd, Words};
use crate::codes::{FP8_OVER_F16, Scaling, Scheme, ZERO_POINT};
use crate::{Code, Run};

const PAIRS: usize = DEPTH / 2;

/// Inputs with their sums, which the least values multiply: of each half, and of all.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Summed {
    inputs: Q16,
    sums: [f32; 3],
}

impl Summed {
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, values: &[f32; DEPTH]) -> Self {
        let inputs = Q16::new(simd, values);
        let halves: [[i16; DEPTH / 2]; 2] = must_cast(inputs.pairs);
        let [first, second] = halves.map(|half| half.iter().map(|&value| i32::from(value)).sum::<i32>());
        Self { inputs, sums: [first, second, first + second].map(|sum| sum as f32 * inputs.scale) }
    }
}

/// [`Block::accumulate`] for integer weights. `factors(group, half)` gives the scale, and the least value negated.
#[inline(always)]
pub fn accumulate_codes<S: Simd, const R: usize, const H: usize>(
    simd: S,
    (groups, has_least): (usize, bool),
    inputs: &[Summed; R],
    sums: &mut Sums<S, R, H>,
    pace: impl Fn(usize),
    weights: impl Fn(usize, usize) -> S::Ints,
    factors: impl Fn(usize, usize) -> [S::Floats; 2],
) {
    let zero = simd.splat_pair([0, 0]);
    let mut dots = [[zero; H]; R];
    // Written out, so that each field's place is a constant.
    macro_rules! add_pairs {
        ($($pair:literal)*) => {$(
            pace($pair);
            let mut loaded = [zero; H];
            for h in 0..H {
                loaded[h] = weights($pair, h);
            }
            for r in 0..R {
                let input = simd.splat_pair(inputs[r].inputs.pairs[$pair]);
                for h in 0..H {
                    dots[r][h] = simd.dot_pairs(loaded[h], input, dots[r][h]);
                }
            }
        )*};
    }
    macro_rules! settle {
        ($group:expr, $sum:expr) => {
            for h in 0..H {
                let [scales, least] = factors($group, h);
                for r in 0..R {
                    let scale = simd.mul(scales, simd.splat(inputs[r].inputs.scale));
                    sums[r][h] = simd.fma(simd.to_floats(dots[r][h]), scale, sums[r][h]);
                    if has_least {
                        sums[r][h] = simd.fma(least, simd.splat(inputs[r].sums[$sum]), sums[r][h]);
                    }
                }
            }
        };
    }
    macro_rules! add_group {
        ($group:literal: $($pair:literal)*) => {
            if S::MULTIPLIES_BYTES {
                add_bytes::<S, R, H, $group>(simd, &mut dots, &pace, &weights, |r| &inputs[r].inputs);
            } else {
                add_pairs!($($pair)*);
            }
        };
    }
    add_group!(0: 0 1 2 3 4 5 6 7);
    if groups == 2 {
        settle!(0, 0);
        dots = [[zero; H]; R];
    }
    add_group!(1: 8 9 10 11 12 13 14 15);
    settle!(groups - 1, 3 - groups);
}

/// Codes of [`Code::ALL`]`[CODE]`. A word has an equal share for each input of a pair, or for K-quants of a quad.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Coded<const CODE: usize, const BITS: usize, const STEPS: usize, const GROUPS: usize, const LEAST: bool> {
    /// Low fields, then high ones. By half.
    fields: [[Words; 2]; BITS],
    /// By group, then scale or least value.
    steps: [[[i8; LANES]; 2]; STEPS],
}

/// Whether its products have a term in the inputs' sum. A zero point is taken as a least value.
pub const fn subtracts(code: Code) -> bool {
    code.scheme().has_least || matches!(code.scheme().scaling, Scaling::ZeroPoint)
}

/// The block for a [`Code`].
macro_rules! coded {
    ($code:ident) => {
        $crate::cpu::coded::Coded<
            { $crate::Code::$code.number() },
            { $crate::Code::$code.scheme().bits },
            { $crate::Code::$code.scheme().step_bytes() },
            { 1 + ($crate::Code::$code.scheme().groups == 2) as usize },
            { $crate::cpu::coded::subtracts($crate::Code::$code) },
        >
    };
}
pub(super) use coded;

// SAFETY: it is arrays of integers, and the second's size is a multiple of the first's alignment.
unsafe impl<const C: usize, const B: usize, const T: usize, const G: usize, const L: bool> Zeroable
    for Coded<C, B, T, G, L>
{
}
// SAFETY: as above.
unsafe impl<const C: usize, const B: usize, const T: usize, const G: usize, const L: bool> Pod
    for Coded<C, B, T, G, L>
{
}

impl<const C: usize, const B: usize, const T: usize, const G: usize, const L: bool> Coded<C, B, T, G, L> {
    const SCHEME: Scheme = Code::ALL[C].scheme();
    /// The bits of each input's share of a word.
    const SHARE: usize = if Code::ALL[C].is_k_quant() { 8 } else { 16 };
    /// Of the low field and the high one: its first vector, which is also its place in a code, and its width.
    const FIELDS: [(usize, usize); 2] =
        [(0, Self::SCHEME.low_bits()), (Self::SCHEME.low_bits(), B - Self::SCHEME.low_bits())];
    /// Steps in a group.
    const KINDS: usize = 1 + Self::SCHEME.has_least as usize;
    /// Its shared vectors are a word for each output. Otherwise each has 16 bits for every output.
    const SHARES_WORDS: bool = Self::SCHEME.shared_bytes() == 4 && !Self::SCHEME.has_least;
    /// A look-up is quicker than a mask and a subtraction.
    const LEVELS: Option<[i8; 16]> = match Self::SCHEME.offset {
        8 => Some([-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7]),
        _ => Self::SCHEME.levels,
    };

    #[inline(always)]
    fn weights<S: Simd>(&self, simd: S, pair: usize, half: usize) -> S::Ints {
        if let Some(levels) = Self::LEVELS {
            return simd.look_up(simd.load_words(&self.fields[pair / 4][half]), pair % 4 * 4, levels);
        }
        let codes = self.codes(simd, pair, half);
        if Self::SCHEME.offset == 0 { codes } else { simd.subtract_pairs(codes, Self::SCHEME.offset) }
    }

    /// Of the pair or quad of inputs with this `number`.
    #[inline(always)]
    pub(super) fn codes<S: Simd>(&self, simd: S, number: usize, half: usize) -> S::Ints {
        let mut codes = simd.splat_pair([0, 0]);
        for field in 0..if Self::FIELDS[1].1 > 0 { 2 } else { 1 } {
            let (first, width) = Self::FIELDS[field];
            let words = simd.load_words(&self.fields[first + number * width / Self::SHARE][half]);
            let mask = (((1 << width) - 1) << first) * (u32::MAX / ((1 << Self::SHARE) - 1));
            codes = simd.move_field(words, number * width % Self::SHARE, first, mask.cast_signed(), codes);
        }
        codes
    }

    /// Where an input's field of this `width` begins in its word.
    #[inline(always)]
    fn first_bit(input: usize, width: usize) -> usize {
        let inputs = 32 / Self::SHARE;
        input / inputs * width % Self::SHARE + input % inputs * Self::SHARE
    }

    #[inline(always)]
    pub(super) fn factors<S: Simd>(&self, simd: S, shared: &[Words], group: usize, half: usize) -> [S::Floats; 2] {
        let mut factors = [simd.splat(0.0); 2];
        // FP4's levels are doubled.
        match Self::SCHEME.scaling {
            Scaling::F16 => {
                for kind in 0..Self::KINDS {
                    factors[kind] = simd.load_f16(&must_cast_ref::<_, [[f16; LANES]; 2]>(&shared[kind])[half]);
                    if T > 0 {
                        let steps = simd.load_i8(&self.steps[group * Self::KINDS + kind][half]);
                        factors[kind] = simd.mul(factors[kind], steps);
                    }
                }
            }
            Scaling::Bf16 => factors[0] = simd.load_bf16(&shared[0], half == 1),
            Scaling::F32 => factors[0] = simd.load(must_cast_ref(&shared[half])),
            Scaling::ZeroPoint => {
                let words = simd.load_words(&shared[half]);
                let zeros = simd.store(simd.mask_floats(words, ZERO_POINT));
                let zeros = simd.mul(simd.to_floats(simd.load_words(must_cast_ref(&zeros))), simd.splat(-1.0));
                factors[0] = simd.mask_floats(words, !ZERO_POINT);
                factors[1] = simd.mul(factors[0], zeros);
            }
            Scaling::E8M0 => {
                factors[0] = simd.mul(simd.load_exponents(must_cast_ref(&self.steps[group][half])), simd.splat(0.5));
            }
            Scaling::E4M3 => {
                let scales = simd.mul(simd.load(must_cast_ref(&shared[half])), simd.splat(FP8_OVER_F16 / 2.0));
                factors[0] = simd.mul(simd.load_fp8(must_cast_ref(&self.steps[group][half])), scales);
            }
        }
        factors
    }

    /// Where a shared vector has an output's 16 bits.
    #[inline(always)]
    fn place(output: usize) -> usize {
        if Self::SCHEME.scaling == Scaling::Bf16 { output % LANES * 2 + output / LANES } else { output }
    }
}

/// Least values are held negated.
const SIGNS: u32 = 1 << 31;

impl<const C: usize, const B: usize, const T: usize, const G: usize, const L: bool> FromRuns for Coded<C, B, T, G, L> {
    #[inline(always)]
    fn set_run(&mut self, shared: &mut [Words], output: usize, run: &Run) {
        let half = output / LANES;
        let lane = output % LANES;
        for (first, width) in Self::FIELDS.into_iter().filter(|(_, width)| *width > 0) {
            for (vector, codes) in run.codes.chunks(DEPTH / width).enumerate() {
                let field = |(i, code): (usize, &u8)| {
                    (u32::from(code >> first) & ((1 << width) - 1)) << Self::first_bit(i, width)
                };
                self.fields[first + vector][half][lane] = codes.iter().enumerate().map(field).sum();
            }
        }
        for (index, steps) in self.steps.iter_mut().enumerate() {
            steps[half][lane] = run.steps[index / Self::KINDS][index % Self::KINDS];
        }
        if Self::SHARES_WORDS {
            shared[half][lane] = run.scales;
            return;
        }
        for kind in 0..Self::SHARED {
            must_cast_mut::<_, [u16; 2 * LANES]>(&mut shared[kind])[Self::place(output)] =
                ((run.scales ^ SIGNS) >> (16 * kind)) as u16;
        }
    }
}

impl<const C: usize, const B: usize, const T: usize, const G: usize, const L: bool> Block for Coded<C, B, T, G, L> {
    type Input = Summed;
    type Unfolded = Wide<G, L>;
    const SHARED: usize = Self::SCHEME.shared_bytes() / 2;
    const FEW_ROWS_ONLY: bool = true;

    #[inline(always)]
    fn unfold<S: Simd>(simd: S, panel: Panel<'_, Self>) -> Option<Vec<Wide<G, L>>> {
        Some(widen(
            simd,
            panel,
            #[inline(always)]
            |block, pair, half| block.weights(simd, pair, half),
            #[inline(always)]
            |block, shared, group, half| block.factors(simd, shared, group, half),
        ))
    }

    fn weights(&self, shared: &[Words], output: usize) -> [f32; DEPTH] {
        let half = output / LANES;
        let lane = output % LANES;
        let field = |input: usize, (first, width): (usize, usize)| {
            let word = self.fields.get(first + input * width / DEPTH).map_or(0, |words| words[half][lane]);
            ((word >> Self::first_bit(input, width) & ((1 << width) - 1)) << first) as u8
        };
        let step = |index: usize| self.steps.get(index).map_or(1, |steps| steps[half][lane]);
        let scale = |kind: usize| {
            u32::from(must_cast_ref::<_, [u16; 2 * LANES]>(&shared[kind])[Self::place(output)]) << (16 * kind)
        };
        let run = Run {
            codes: from_fn(|input| field(input, Self::FIELDS[0]) | field(input, Self::FIELDS[1])),
            steps: from_fn(|group| from_fn(|kind| step(group % G * Self::KINDS + kind))),
            scales: if Self::SHARES_WORDS {
                shared[half][lane]
            } else {
                (0..Self::SHARED).map(scale).sum::<u32>() ^ SIGNS
            },
        };
        from_fn(|input| Code::ALL[C].weight(&run, input))
    }

    #[inline(always)]
    fn input<S: Simd>(simd: S, values: &[f32; DEPTH]) -> Summed {
        Summed::new(simd, values)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const H: usize>(
        &self,
        simd: S,
        shared: &[Words],
        inputs: &[Summed; R],
        first_half: usize,
        sums: &mut Sums<S, R, H>,
        pace: impl Fn(usize),
    ) {
        accumulate_codes(
            simd,
            (G, L),
            inputs,
            sums,
            pace,
            #[inline(always)]
            |pair, h| self.weights(simd, pair, first_half + h),
            #[inline(always)]
            |group, h| self.factors(simd, shared, group, first_half + h),
        );
    }
}

/// The wide form of a panel. The functions are as for [`accumulate_codes`], with a block first.
#[inline(always)]
pub fn widen<S: Simd, B: Block, const G: usize, const L: bool>(
    simd: S,
    panel: Panel<'_, B>,
    weights: impl Fn(&B, usize, usize) -> S::Ints,
    factors: impl Fn(&B, &[Words], usize, usize) -> [S::Floats; 2],
) -> Vec<Wide<G, L>> {
    let depth = panel.depth;
    let mut unfolded = Vec::with_capacity(depth);
    for (index, wide) in unfolded.spare_capacity_mut()[..depth].iter_mut().enumerate() {
        let block = panel.block(index);
        let wide: *mut Wide<G, L> = wide.as_mut_ptr();
        for half in 0..2 {
            macro_rules! widen {
                ($($pair:literal)*) => {$(
                    // SAFETY: this is a place within the spare capacity.
                    unsafe { (*wide).pairs[$pair][half] = simd.store_words(weights(block, $pair, half)) };
                )*};
            }
            widen!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
            for group in 0..G {
                let [scales, least] = factors(block, panel.shared(index), group, half);
                // SAFETY: as above.
                unsafe { (*wide).factors[group][half] = [simd.store(scales), simd.store(least)] };
            }
        }
    }
    // SAFETY: every field of that many has been written.
    unsafe { unfolded.set_len(depth) };
    unfolded
}

/// A [`Coded`] block with 16-bit weights and whole factors.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Wide<const GROUPS: usize, const LEAST: bool> {
    pairs: [[Words; 2]; PAIRS],
    /// By group and half.
    factors: [[[[f32; LANES]; 2]; 2]; GROUPS],
}

// SAFETY: it is arrays of numbers, each a multiple of its alignment long.
unsafe impl<const G: usize, const L: bool> Zeroable for Wide<G, L> {}
// SAFETY: as above.
unsafe impl<const G: usize, const L: bool> Pod for Wide<G, L> {}

impl<const G: usize, const L: bool> Block for Wide<G, L> {
    type Input = Summed;
    type Unfolded = Self;
    const IS_TRANSIENT: bool = true;
    const FUSES: bool = true;

    fn weights(&self, _: &[Words], _: usize) -> [f32; DEPTH] {
        unreachable!("no matrix is held in this form")
    }

    #[inline(always)]
    fn input<S: Simd>(simd: S, values: &[f32; DEPTH]) -> Summed {
        Summed::new(simd, values)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const H: usize>(
        &self,
        simd: S,
        _: &[Words],
        inputs: &[Summed; R],
        first_half: usize,
        sums: &mut Sums<S, R, H>,
        pace: impl Fn(usize),
    ) {
        accumulate_codes(
            simd,
            (G, L),
            inputs,
            sums,
            pace,
            #[inline(always)]
            |pair, h| simd.load_words(&self.pairs[pair][first_half + h]),
            #[inline(always)]
            |group, h| {
                let [scales, least] = &self.factors[group][first_half + h];
                [simd.load(scales), simd.load(least)]
            },
        );
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Fp8Line([[u8; LANES]; 2]);

impl Line for Fp8Line {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, half: usize) -> S::Floats {
        simd.load_fp8(&self.0[half])
    }
}

/// Its shared vectors are the F32 scales of each half.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Fp8([Fp8Line; DEPTH]);

impl FromRuns for Fp8 {
    #[inline(always)]
    fn set_run(&mut self, shared: &mut [Words], output: usize, run: &Run) {
        for (line, code) in self.0.iter_mut().zip(run.codes) {
            line.0[output / LANES][output % LANES] = code;
        }
        shared[output / LANES][output % LANES] = run.scales;
    }
}

impl Block for Fp8 {
    type Input = [f32; DEPTH];
    type Unfolded = Self;
    const SHARED: usize = 2;

    fn weights(&self, shared: &[Words], output: usize) -> [f32; DEPTH] {
        let half = output / LANES;
        let lane = output % LANES;
        let run = Run { codes: self.0.map(|line| line.0[half][lane]), scales: shared[half][lane], ..Run::default() };
        from_fn(|input| Code::Fp8.weight(&run, input))
    }

    #[inline(always)]
    fn input<S: Simd>(_: S, values: &[f32; DEPTH]) -> Self::Input {
        values.map(|value| value * FP8_OVER_F16)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const H: usize>(
        &self,
        simd: S,
        shared: &[Words],
        inputs: &[Self::Input; R],
        first_half: usize,
        sums: &mut Sums<S, R, H>,
        pace: impl Fn(usize),
    ) {
        let dots: Sums<S, R, H> = accumulate_lines(
            simd,
            inputs,
            first_half,
            pace,
            #[inline(always)]
            |four, line| self.0[4 * four + line],
        );
        for h in 0..H {
            let scales = simd.load(must_cast_ref(&shared[first_half + h]));
            for r in 0..R {
                sums[r][h] = simd.fma(dots[r][h], scales, sums[r][h]);
            }
        }
    }
}
