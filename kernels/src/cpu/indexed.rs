//! Blocks of weights that are points of a [`Grid`].
//!
//! Each panel is expanded to four-bit codes just before it is multiplied, so all the grids share one set of tiles.
#![expect(clippy::needless_range_loop, reason = "counted loops over lanes vectorise reliably")]

use bytemuck::{Pod, Zeroable, must_cast_mut, must_cast_ref};
use half::f16;

use super::coded::{Summed, Wide, accumulate_codes, widen};
use super::format::{Block, DEPTH, FromRuns, Sums, WIDTH};
use super::panel::Panel;
use super::simd::{LANES, Simd, Words, prefetch};
use crate::Run;
use crate::grids::{Fields, Grid, Record, signs_of};

const BLOCKS_AHEAD: usize = 16;

/// The records of [`Grid::ALL`]`[GRID]`, by byte and then output. Its shared vector is the F16 scales.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Indexed<const GRID: usize, const BYTES: usize>([[u8; WIDTH]; BYTES]);

/// The block for a [`Grid`].
macro_rules! indexed {
    ($grid:ident) => {
        $crate::cpu::indexed::Indexed<{ $crate::Grid::$grid as usize }, { $crate::Grid::$grid.fields().bytes() }>
    };
}
pub(super) use indexed;

impl<const G: usize, const B: usize> Indexed<G, B> {
    const GRID: Grid = Grid::ALL[G];
    const FIELDS: Fields = Self::GRID.fields();

    #[inline(always)]
    fn record(&self, output: usize) -> Record {
        let mut record = [0; 4];
        for byte in 0..B {
            record[byte / 4] |= u32::from(self.0[byte][output]) << (byte % 4 * 8);
        }
        record
    }

    /// The look-ups have a loop of their own, so that the rest vectorises on processors that gather slowly.
    #[inline(always)]
    fn expand<S: Simd>(&self, simd: S, shared: &[Words], out: &mut Expanded) {
        let mut indices = [[0u32; WIDTH]; 8];
        let mut signs = [0; WIDTH];
        let mut steps = [[0.0; WIDTH]; 2];
        for output in 0..WIDTH {
            let record = self.record(output);
            for number in 0..Self::FIELDS.indices {
                indices[number][output] = Self::FIELDS.index(&record, number);
            }
            signs[output] = Self::FIELDS.signs(&record);
            for group in 0..2 {
                steps[group][output] = Self::FIELDS.step(&record, group) as i32 as f32;
            }
        }
        let points = Self::GRID.points();
        let point = |number: usize, output: usize| points[indices[number][output] as usize % points.len()];
        for octet in 0..4 {
            let codes = must_cast_mut::<_, [u32; WIDTH]>(&mut out.codes[octet]);
            for output in 0..WIDTH {
                let unsigned = match Self::FIELDS.indices {
                    4 => point(octet, output),
                    _ => point(2 * octet, output) | point(2 * octet + 1, output) << 8,
                };
                codes[output] = unsigned | signs_of(signs[output], octet);
            }
        }
        let unit = simd.splat(1.0 / f32::from(Self::GRID.divisor()));
        for half in 0..2 {
            let scales = simd.mul(simd.load_f16(&must_cast_ref::<_, [[f16; LANES]; 2]>(&shared[0])[half]), unit);
            for group in 0..2 {
                out.scales[group][half] = simd.store(simd.mul(scales, simd.load(&steps[group].as_chunks().0[half])));
            }
        }
        out.levels = [Self::GRID.levels(); 4];
    }
}

impl<const G: usize, const B: usize> FromRuns for Indexed<G, B> {
    #[inline(always)]
    fn set_run(&mut self, shared: &mut [Words], output: usize, run: &Run) {
        self.0.iter_mut().zip(run.codes).for_each(|(bytes, byte)| bytes[output] = byte);
        must_cast_mut::<_, [u16; WIDTH]>(&mut shared[0])[output] = run.scales as u16;
    }
}

impl<const G: usize, const B: usize> Block for Indexed<G, B> {
    type Input = Summed;
    type Unfolded = Expanded;
    const SHARED: usize = 1;
    const FEW_ROWS_ONLY: bool = true;
    const ALWAYS_UNFOLDS: bool = true;

    #[inline(always)]
    fn unfold<S: Simd>(simd: S, panel: Panel<'_, Self>) -> Option<Vec<Expanded>> {
        let mut expanded = vec![Expanded::zeroed(); panel.depth];
        for (index, out) in expanded.iter_mut().enumerate() {
            let block = panel.block(index);
            let ahead = std::ptr::from_ref(block).wrapping_add(BLOCKS_AHEAD).cast::<[u8; 64]>();
            (0..B.div_ceil(2)).for_each(|line| prefetch(ahead.wrapping_add(line).cast()));
            block.expand(simd, panel.shared(index), out);
        }
        Some(expanded)
    }

    fn weights(&self, shared: &[Words], output: usize) -> [f32; DEPTH] {
        let scale = must_cast_ref::<_, [f16; WIDTH]>(&shared[0])[output].to_f32();
        std::array::from_fn(|input| Self::GRID.weight(&self.record(output), scale, input))
    }

    #[inline(always)]
    fn input<S: Simd>(simd: S, values: &[f32; DEPTH]) -> Summed {
        Summed::new(simd, values)
    }

    fn accumulate<S: Simd, const R: usize, const H: usize>(
        &self,
        _: S,
        _: &[Words],
        _: &[Summed; R],
        _: usize,
        _: &mut Sums<S, R, H>,
        _: impl Fn(usize),
    ) {
        unreachable!("it is expanded first")
    }
}

/// An [`Indexed`] block as codes, with the levels that they stand for.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Expanded {
    /// By octet and half.
    codes: [[Words; 2]; 4],
    /// By group and half.
    scales: [[[f32; LANES]; 2]; 2],
    /// Repeated, to fill a cache line.
    levels: [[i8; 16]; 4],
}

impl Expanded {
    #[inline(always)]
    fn pair<S: Simd>(&self, simd: S, pair: usize, half: usize) -> S::Ints {
        simd.look_up(simd.load_words(&self.codes[pair / 4][half]), pair % 4 * 4, self.levels[0])
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S, group: usize, half: usize) -> [S::Floats; 2] {
        [simd.load(&self.scales[group][half]), simd.splat(0.0)]
    }
}

impl Block for Expanded {
    type Input = Summed;
    type Unfolded = Wide<2, false>;
    const FEW_ROWS_ONLY: bool = true;

    #[inline(always)]
    fn unfold<S: Simd>(simd: S, panel: Panel<'_, Self>) -> Option<Vec<Self::Unfolded>> {
        Some(widen(
            simd,
            panel,
            #[inline(always)]
            |block, pair, half| block.pair(simd, pair, half),
            #[inline(always)]
            |block, _, group, half| block.factors(simd, group, half),
        ))
    }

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
        _: impl Fn(usize),
    ) {
        accumulate_codes(
            simd,
            (2, false),
            inputs,
            sums,
            // It has only just been written, so there is nothing to prefetch.
            |_| {},
            #[inline(always)]
            |pair, h| self.pair(simd, pair, first_half + h),
            #[inline(always)]
            |group, h| self.factors(simd, group, first_half + h),
        );
    }
}
