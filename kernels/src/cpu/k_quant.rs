//! GGML's K-quants, whose codes are small enough to multiply as bytes, at twice the rate of 16-bit integers.
//!
//! Inputs are rounded to 8 bits, with a scale for every 32 of them. GGML has one for every 256.

use bytemuck::{Pod, Zeroable, must_cast};

use super::coded::Coded;
use super::format::{Block, DEPTH, FromRuns, Sums, inverse};
use super::math::ROUNDER;
use super::panel::Panel;
use super::simd::{LANES, Simd, Words};
use crate::Run;

const QUADS: usize = DEPTH / 4;

/// One row's inputs to a block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Bytes {
    quads: [[i8; 4]; QUADS],
    scale: f32,
    /// By group: what its least value multiplies.
    sums: [f32; 2],
    /// By group and half of a quad: what the dot product starts from, so that it comes out as that of centred codes.
    starts: [[i16; 2]; 2],
}

impl Bytes {
    #[inline(always)]
    fn new<S: Simd>(simd: S, values: &[f32; DEPTH], groups: usize, centre: i16) -> Self {
        let scale = simd.magnitude(values) / 127.0;
        let inverse = inverse(scale);
        // Each has its integer in the low 16 bits.
        let mut words = [0; DEPTH];
        for i in 0..DEPTH {
            words[i] = values[i].mul_add(inverse, ROUNDER).to_bits();
        }
        // Without these the compiler shapes each loop after the narrow sums at the end, and takes one value at a time.
        let words = std::hint::black_box(&words);
        let mut rounded = [0i8; DEPTH];
        for i in 0..DEPTH {
            rounded[i] = words[i] as i8;
        }
        let mut places = [[0u32; 4]; 2];
        for (half, quads) in words.as_chunks::<4>().0.as_chunks::<4>().0.iter().enumerate() {
            for i in 0..4 {
                places[half][i] =
                    quads[0][i].wrapping_add(quads[1][i]).wrapping_add(quads[2][i]).wrapping_add(quads[3][i]);
            }
        }
        let (rounded, places) = std::hint::black_box((&rounded, &places));
        let mut bytes = Self { quads: must_cast(*rounded), scale, sums: [0.0; 2], starts: [[0; 2]; 2] };
        for group in 0..groups {
            let place = |i: usize| places[group][i] as i16 + if groups == 1 { places[1][i] as i16 } else { 0 };
            let halves = [place(0) + place(1), place(2) + place(3)];
            bytes.sums[group] = f32::from(halves[0] + halves[1]) * scale;
            bytes.starts[group] = [halves[0].wrapping_mul(-centre), halves[1].wrapping_mul(-centre)];
        }
        bytes
    }
}

/// [`Block::accumulate`] for codes in bytes. `factors(group, half)` gives the scale, and the least value negated.
#[inline(always)]
fn accumulate_quads<S: Simd, const R: usize, const H: usize>(
    simd: S,
    (groups, has_least, is_centred): (usize, bool, bool),
    inputs: &[Bytes; R],
    sums: &mut Sums<S, R, H>,
    pace: impl Fn(usize),
    codes: impl Fn(usize, usize) -> S::Ints,
    factors: impl Fn(usize, usize) -> [S::Floats; 2],
) {
    let zero = simd.splat_pair([0, 0]);
    let ones = simd.splat_pair([1, 1]);
    let mut dots = [[zero; H]; R];
    macro_rules! start {
        ($group:literal) => {
            for r in 0..R {
                let halves = if is_centred { simd.splat_pair(inputs[r].starts[$group]) } else { zero };
                dots[r] = [if is_centred && !S::SPLITS_QUADS { simd.dot_pairs(halves, ones, zero) } else { halves }; H];
            }
        };
    }
    // Written out, so that each field's place is a constant.
    macro_rules! add_quads {
        ($($quad:literal)*) => {$(
            pace(2 * $quad);
            pace(2 * $quad + 1);
            let mut loaded = [zero; H];
            for h in 0..H {
                loaded[h] = codes($quad, h);
            }
            for r in 0..R {
                let input = simd.splat_pair(must_cast(inputs[r].quads[$quad]));
                for h in 0..H {
                    dots[r][h] = simd.dot_quads(loaded[h], input, dots[r][h]);
                }
            }
        )*};
    }
    macro_rules! settle {
        ($group:expr) => {
            for h in 0..H {
                for r in 0..if S::SPLITS_QUADS { R } else { 0 } {
                    dots[r][h] = simd.dot_pairs(dots[r][h], ones, zero);
                }
                let [scales, least] = factors($group, h);
                for r in 0..R {
                    let scale = simd.mul(scales, simd.splat(inputs[r].scale));
                    sums[r][h] = simd.fma(simd.to_floats(dots[r][h]), scale, sums[r][h]);
                    if has_least {
                        sums[r][h] = simd.fma(least, simd.splat(inputs[r].sums[$group]), sums[r][h]);
                    }
                }
            }
        };
    }
    start!(0);
    add_quads!(0 1 2 3);
    if groups == 2 {
        settle!(0);
        start!(1);
    }
    add_quads!(4 5 6 7);
    settle!(groups - 1);
}

/// Whether a type's codes are centred. Those of Q2_K and Q4_K are small enough as they are.
pub const fn is_centred(code: crate::Code) -> bool {
    code.scheme().offset > 0 || code.scheme().bits > 4
}

/// A [`Coded`] block of a K-quant.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct KQuant<const C: usize, const B: usize, const T: usize, const G: usize, const L: bool, const CENTRED: bool>(
    Coded<C, B, T, G, L>,
);

/// The block for a K-quant's [`Code`](crate::Code).
macro_rules! k_quant {
    ($code:ident) => {
        $crate::cpu::k_quant::KQuant<
            { $crate::Code::$code.number() },
            { $crate::Code::$code.scheme().bits },
            { $crate::Code::$code.scheme().step_bytes() },
            { $crate::Code::$code.scheme().groups },
            { $crate::Code::$code.scheme().has_least },
            { $crate::cpu::k_quant::is_centred($crate::Code::$code) },
        >
    };
}
pub(super) use k_quant;

impl<const C: usize, const B: usize, const T: usize, const G: usize, const L: bool, const Z: bool>
    KQuant<C, B, T, G, L, Z>
{
    /// What is taken off each code. Half of a group's products then have a sum that fits 16 bits.
    const CENTRE: i16 = if Z { 1 << (B - 1) } else { 0 };

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S, shared: &[Words], group: usize, half: usize) -> [S::Floats; 2] {
        const { assert!((DEPTH / G / 2) as i32 * 127 * if Z { 1 << (B - 1) } else { (1 << B) - 1 } <= i16::MAX as i32) };
        let [scales, least] = self.0.factors(simd, shared, group, half);
        // A type without least values has its centre as its offset.
        [scales, if L && Z { simd.fma(scales, simd.splat(Self::CENTRE.into()), least) } else { least }]
    }
}

impl<const C: usize, const B: usize, const T: usize, const G: usize, const L: bool, const Z: bool> FromRuns
    for KQuant<C, B, T, G, L, Z>
{
    #[inline(always)]
    fn set_run(&mut self, shared: &mut [Words], output: usize, run: &Run) {
        self.0.set_run(shared, output, run);
    }
}

impl<const C: usize, const B: usize, const T: usize, const G: usize, const L: bool, const Z: bool> Block
    for KQuant<C, B, T, G, L, Z>
{
    type Input = Bytes;
    type Unfolded = Unpacked<G, L, Z>;
    const SHARED: usize = Coded::<C, B, T, G, L>::SHARED;
    const FUSES: bool = true;

    #[inline(always)]
    fn unfold<S: Simd>(simd: S, panel: Panel<'_, Self>) -> Option<Vec<Self::Unfolded>> {
        let mut unfolded = Vec::with_capacity(panel.depth);
        for (index, unpacked) in unfolded.spare_capacity_mut()[..panel.depth].iter_mut().enumerate() {
            let block = panel.block(index);
            let unpacked: *mut Self::Unfolded = unpacked.as_mut_ptr();
            for half in 0..2 {
                macro_rules! unpack {
                    ($($quad:literal)*) => {$(
                        // SAFETY: this is a place within the spare capacity.
                        unsafe { (*unpacked).quads[half][$quad] = simd.store_words(block.0.codes(simd, $quad, half)) };
                    )*};
                }
                unpack!(0 1 2 3 4 5 6 7);
                for group in 0..G {
                    let [scales, least] = block.factors(simd, panel.shared(index), group, half);
                    // SAFETY: as above.
                    unsafe { (*unpacked).factors[half][group] = [simd.store(scales), simd.store(least)] };
                }
            }
        }
        // SAFETY: every field of that many has been written.
        unsafe { unfolded.set_len(panel.depth) };
        Some(unfolded)
    }

    fn weights(&self, shared: &[Words], output: usize) -> [f32; DEPTH] {
        Block::weights(&self.0, shared, output)
    }

    #[inline(always)]
    fn input<S: Simd>(simd: S, values: &[f32; DEPTH]) -> Bytes {
        Bytes::new(simd, values, G, Self::CENTRE)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const H: usize>(
        &self,
        simd: S,
        shared: &[Words],
        inputs: &[Bytes; R],
        first_half: usize,
        sums: &mut Sums<S, R, H>,
        pace: impl Fn(usize),
    ) {
        accumulate_quads(
            simd,
            (G, L, Z),
            inputs,
            sums,
            pace,
            #[inline(always)]
            |quad, h| self.0.codes(simd, quad, first_half + h),
            #[inline(always)]
            |group, h| self.factors(simd, shared, group, first_half + h),
        );
    }
}

/// A [`KQuant`] block with a byte for each code, and whole factors. Both are by half.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Unpacked<const GROUPS: usize, const LEAST: bool, const CENTRED: bool> {
    quads: [[Words; QUADS]; 2],
    factors: [[[[f32; LANES]; 2]; GROUPS]; 2],
}

// SAFETY: it is arrays of numbers, each a multiple of its alignment long.
unsafe impl<const G: usize, const L: bool, const Z: bool> Zeroable for Unpacked<G, L, Z> {}
// SAFETY: as above.
unsafe impl<const G: usize, const L: bool, const Z: bool> Pod for Unpacked<G, L, Z> {}

impl<const G: usize, const L: bool, const Z: bool> Block for Unpacked<G, L, Z> {
    type Input = Bytes;
    type Unfolded = Self;
    const IS_TRANSIENT: bool = true;
    const FUSES: bool = true;

    fn weights(&self, _: &[Words], _: usize) -> [f32; DEPTH] {
        unreachable!("no matrix is held in this form")
    }

    fn input<S: Simd>(_: S, _: &[f32; DEPTH]) -> Bytes {
        unreachable!("no matrix is held in this form")
    }

    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const H: usize>(
        &self,
        simd: S,
        _: &[Words],
        inputs: &[Bytes; R],
        first_half: usize,
        sums: &mut Sums<S, R, H>,
        pace: impl Fn(usize),
    ) {
        accumulate_quads(
            simd,
            (G, L, Z),
            inputs,
            sums,
            pace,
            #[inline(always)]
            |quad, h| simd.load_words(&self.quads[first_half + h][quad]),
            #[inline(always)]
            |group, h| {
                let [scales, least] = &self.factors[first_half + h][group];
                [simd.load(scales), simd.load(least)]
            },
        );
    }
}
