//! Packed weight blocks, and the micro-kernel of each.
//!
//! A block holds 32 inputs' weights for 32 outputs, arranged so that one vector lane owns one output. No sum ever
//! crosses lanes, so the same kernel and the same order of additions serve one row and five hundred.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::math::ROUNDER;
use super::panel::Panel;
use super::portable::Portable;
use super::simd::{GROUP_PAIRS, LANES, Simd, Words};
use crate::Run;

/// Inputs of a block.
pub const DEPTH: usize = 32;
/// Outputs of a block: two halves of one vector each.
pub const WIDTH: usize = 2 * LANES;

/// Running sums for `R` rows and `H` halves.
pub type Sums<S, const R: usize, const H: usize> = [[<S as Simd>::Floats; H]; R];

pub trait FromFloats: Block {
    fn set(&mut self, output: usize, weights: &[f32; DEPTH]);
}

pub trait FromRuns: Block {
    fn set_run(&mut self, shared: &mut [Words], output: usize, run: &Run);
}

pub trait Block: Pod + Send + Sync {
    /// One row's 32 inputs, in the form that this block multiplies.
    type Input: Pod + Send + Sync;
    /// A block that gives the same bits, and is quicker to read again and again.
    type Unfolded: Block<Input = Self::Input>;
    /// How many vectors of scales it shares with its neighbours.
    const SHARED: usize = 0;
    /// Any more rows than a few always take the unfolded form.
    const FEW_ROWS_ONLY: bool = false;
    /// So do a few, and it has no tiles of its own.
    const ALWAYS_UNFOLDS: bool = false;
    /// It exists only while a panel is in hand, and is several times the size of what is being prefetched.
    const IS_TRANSIENT: bool = false;
    /// Its integer products gain from [`Simd::fused`] instructions.
    const FUSES: bool = false;

    /// `None` if there is no other form.
    #[inline(always)]
    fn unfold<S: Simd>(_: S, _: Panel<'_, Self>) -> Option<Vec<Self::Unfolded>> {
        None
    }

    fn weights(&self, shared: &[Words], output: usize) -> [f32; DEPTH];
    fn input<S: Simd>(simd: S, values: &[f32; DEPTH]) -> Self::Input;

    /// Adds this block's part of the products to `sums`, for `H` halves from `first_half`.
    /// Calls `pace` with each of `0..16` along the way, so that the caller can spread its prefetches.
    fn accumulate<S: Simd, const R: usize, const H: usize>(
        &self,
        simd: S,
        shared: &[Words],
        inputs: &[Self::Input; R],
        first_half: usize,
        sums: &mut Sums<S, R, H>,
        pace: impl Fn(usize),
    );
}

impl<'a, B: Block> Panel<'a, B> {
    #[inline(always)]
    pub fn shared(&self, block: usize) -> &'a [Words] {
        &self.scales[(block >> self.shift) * B::SHARED..][..B::SHARED]
    }
}

/// The values of GGML's Q8_0. Activations are rounded to 16 bits, which loses next to nothing and keeps the sum exact.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8 {
    /// By pair of inputs, half and lane.
    pairs: [[[[i8; 2]; LANES]; 2]; DEPTH / 2],
    scales: [[f16; LANES]; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q16 {
    pub pairs: [[i16; 2]; DEPTH / 2],
    pub scale: f32,
}

impl Q16 {
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, values: &[f32; DEPTH]) -> Self {
        let scale = simd.magnitude(values) / 32767.0;
        let mut rounded = [simd.splat(ROUNDER); 2];
        for (rounded, values) in rounded.iter_mut().zip(values.as_chunks().0) {
            *rounded = simd.fma(simd.load(values), simd.splat(inverse(scale)), *rounded);
        }
        Self { pairs: bytemuck::must_cast(simd.low_halves(rounded)), scale }
    }
}

#[inline(always)]
pub fn inverse(scale: f32) -> f32 {
    if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 }
}

impl FromFloats for Q8 {
    #[inline(always)]
    fn set(&mut self, output: usize, weights: &[f32; DEPTH]) {
        let scale = Portable.magnitude(weights) / 127.0;
        let mut run = Run { scales: f16::from_f32(scale).to_bits().into(), ..Run::default() };
        for (code, weight) in run.codes.iter_mut().zip(weights) {
            *code = ((weight * inverse(scale)).round() + ROUNDER).to_bits() as u8 ^ 128;
        }
        self.set_run(&mut [], output, &run);
    }
}

impl FromRuns for Q8 {
    #[inline(always)]
    fn set_run(&mut self, _: &mut [Words], output: usize, run: &Run) {
        let half = output / LANES;
        let lane = output % LANES;
        self.scales[half][lane] = f16::from_bits(run.scales as u16);
        for (pairs, pair) in self.pairs.iter_mut().zip(run.codes.as_chunks::<2>().0) {
            pairs[half][lane] = pair.map(|code| (code ^ 128).cast_signed());
        }
    }
}

/// Adds a block's `GROUP` of pairs to `dots`, with instructions that [multiply bytes](Simd::MULTIPLIES_BYTES).
#[inline(always)]
pub fn add_bytes<'a, S: Simd, const R: usize, const H: usize, const GROUP: usize>(
    simd: S,
    dots: &mut [[S::Ints; H]; R],
    pace: impl Fn(usize),
    weights: impl Fn(usize, usize) -> S::Ints,
    input: impl Fn(usize) -> &'a Q16,
) {
    // Written out, so that each field's place is a constant.
    macro_rules! pairs {
        ($function:ident $(, $half:ident)?) => {{
            let first = GROUP * GROUP_PAIRS;
            [
                $function(first $(, $half)?), $function(first + 1 $(, $half)?),
                $function(first + 2 $(, $half)?), $function(first + 3 $(, $half)?),
                $function(first + 4 $(, $half)?), $function(first + 5 $(, $half)?),
                $function(first + 6 $(, $half)?), $function(first + 7 $(, $half)?),
            ]
        }};
    }
    pairs!(pace);
    let mut inputs = [[[0; 2]; GROUP_PAIRS]; R];
    for (r, inputs) in inputs.iter_mut().enumerate() {
        *inputs = input(r).pairs.as_chunks().0[GROUP];
    }
    macro_rules! halves {
        ($($half:literal)*) => {$(
            let h = $half;
            if h < H {
                let mut sums = [dots[0][h]; R];
                for r in 0..R {
                    sums[r] = dots[r][h];
                }
                simd.dot_bytes(pairs!(weights, h), inputs, &mut sums);
                for r in 0..R {
                    dots[r][h] = sums[r];
                }
            }
        )*};
    }
    halves!(0 1);
}

impl Block for Q8 {
    type Input = Q16;
    type Unfolded = Self;
    const FUSES: bool = true;

    fn weights(&self, _: &[Words], output: usize) -> [f32; DEPTH] {
        let half = output / LANES;
        let lane = output % LANES;
        let scale = self.scales[half][lane].to_f32();
        std::array::from_fn(|input| f32::from(self.pairs[input / 2][half][lane][input % 2]) * scale)
    }

    #[inline(always)]
    fn input<S: Simd>(simd: S, values: &[f32; DEPTH]) -> Q16 {
        Q16::new(simd, values)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const H: usize>(
        &self,
        simd: S,
        _: &[Words],
        inputs: &[Q16; R],
        first_half: usize,
        sums: &mut Sums<S, R, H>,
        pace: impl Fn(usize),
    ) {
        let zero = simd.splat_pair([0, 0]);
        let mut dots = [[zero; H]; R];
        if S::MULTIPLIES_BYTES {
            macro_rules! add_groups {
                ($($group:literal)*) => {$(
                    add_bytes::<S, R, H, $group>(
                        simd,
                        &mut dots,
                        &pace,
                        #[inline(always)]
                        |pair, h| simd.load_pairs(&self.pairs[pair][first_half + h]),
                        #[inline(always)]
                        |r| &inputs[r],
                    );
                )*};
            }
            add_groups!(0 1);
        }
        // Written out, so that the plane of each pace's prefetch is a constant.
        macro_rules! add_pairs {
            ($($pair:literal)*) => {$(
                pace($pair);
                let mut weights = [zero; H];
                for h in 0..H {
                    weights[h] = simd.load_pairs(&self.pairs[$pair][first_half + h]);
                }
                for r in 0..R {
                    let input = simd.splat_pair(inputs[r].pairs[$pair]);
                    for h in 0..H {
                        dots[r][h] = simd.dot_pairs(weights[h], input, dots[r][h]);
                    }
                }
            )*};
        }
        if !S::MULTIPLIES_BYTES {
            add_pairs!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        }
        for h in 0..H {
            let scales = simd.load_f16(&self.scales[first_half + h]);
            for r in 0..R {
                let scale = simd.mul(scales, simd.splat(inputs[r].scale));
                sums[r][h] = simd.fma(simd.to_floats(dots[r][h]), scale, sums[r][h]);
            }
        }
    }
}

/// One input's weights for all 32 outputs, in a floating-point type.
pub trait Line: Pod + Send + Sync {
    fn load<S: Simd>(&self, simd: S, half: usize) -> S::Floats;
}

/// A line that needs no scale.
pub trait PlainLine: Line {
    fn set(&mut self, output: usize, weight: f32);
}

/// Each word holds a lane's weight for both halves, so that widening is one shift or one mask.
pub type Bf16Line = [u32; LANES];
pub type F16Line = [[f16; LANES]; 2];
pub type F32Line = [[f32; LANES]; 2];

impl PlainLine for Bf16Line {
    #[inline(always)]
    fn set(&mut self, output: usize, weight: f32) {
        bytemuck::must_cast_mut::<_, [bf16; 2]>(&mut self[output % LANES])[output / LANES] = bf16::from_f32(weight);
    }
}

impl Line for Bf16Line {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, half: usize) -> S::Floats {
        simd.load_bf16(self, half == 1)
    }
}

impl PlainLine for F16Line {
    #[inline(always)]
    fn set(&mut self, output: usize, weight: f32) {
        self[output / LANES][output % LANES] = f16::from_f32(weight);
    }
}

impl Line for F16Line {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, half: usize) -> S::Floats {
        simd.load_f16(&self[half])
    }
}

impl PlainLine for F32Line {
    #[inline(always)]
    fn set(&mut self, output: usize, weight: f32) {
        self[output / LANES][output % LANES] = weight;
    }
}

impl Line for F32Line {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, half: usize) -> S::Floats {
        simd.load(&self[half])
    }
}

impl<L: PlainLine> FromFloats for [L; DEPTH] {
    #[inline(always)]
    fn set(&mut self, output: usize, weights: &[f32; DEPTH]) {
        for (line, &weight) in self.iter_mut().zip(weights) {
            line.set(output, weight);
        }
    }
}

impl<L: PlainLine> Block for [L; DEPTH] {
    type Input = [f32; DEPTH];
    type Unfolded = Self;

    fn weights(&self, _: &[Words], output: usize) -> [f32; DEPTH] {
        self.each_ref().map(|line| line.load(Portable, output / LANES)[output % LANES])
    }

    #[inline(always)]
    fn input<S: Simd>(_: S, values: &[f32; DEPTH]) -> Self::Input {
        *values
    }

    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const H: usize>(
        &self,
        simd: S,
        _: &[Words],
        inputs: &[Self::Input; R],
        first_half: usize,
        sums: &mut Sums<S, R, H>,
        pace: impl Fn(usize),
    ) {
        let dots = accumulate_lines(
            simd,
            inputs,
            first_half,
            pace,
            #[inline(always)]
            |four, line| self[4 * four + line],
        );
        add(simd, sums, &dots);
    }
}

/// One block's products, for floating-point weights. `line(i, j)` gives those of input `4 * i + j`.
#[inline(always)]
pub fn accumulate_lines<S: Simd, L: Line, const R: usize, const H: usize>(
    simd: S,
    inputs: &[[f32; DEPTH]; R],
    first_half: usize,
    pace: impl Fn(usize),
    line: impl Fn(usize, usize) -> L,
) -> Sums<S, R, H> {
    // A sum per block shortens the chain of dependent additions, which helps both speed and accuracy.
    let zero = simd.splat(0.0);
    let mut dots = [[zero; H]; R];
    for four in 0..DEPTH / 4 {
        // Written out, so that each line's place among the four is a constant.
        macro_rules! add_lines {
            ($($offset:literal)*) => {$(
                let loaded = line(four, $offset);
                let mut weights = [zero; H];
                for (h, weights) in weights.iter_mut().enumerate() {
                    *weights = loaded.load(simd, first_half + h);
                }
                for r in 0..R {
                    let input = simd.splat(inputs[r][4 * four + $offset]);
                    for h in 0..H {
                        dots[r][h] = simd.fma(weights[h], input, dots[r][h]);
                    }
                }
            )*};
        }
        pace(2 * four);
        add_lines!(0 1);
        pace(2 * four + 1);
        add_lines!(2 3);
    }
    dots
}

#[inline(always)]
pub fn add<S: Simd, const R: usize, const H: usize>(simd: S, sums: &mut Sums<S, R, H>, dots: &Sums<S, R, H>) {
    for r in 0..R {
        for h in 0..H {
            sums[r][h] = simd.add(sums[r][h], dots[r][h]);
        }
    }
}
