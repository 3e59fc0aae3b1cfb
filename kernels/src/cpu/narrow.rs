//! BF16 weights in twelve bits, without loss.
//!
//! Decoding runs at the speed of memory, and BF16 spends eight bits on exponents that hardly vary. Scaled by a power of
//! two for each output, all but about one weight in 5,000 lie within sixteen binades, which take four. The others are
//! listed apart, and their products are corrected after the sum, in order of input.

use bytemuck::{Pod, Zeroable};

use super::format::{Bf16Line, Block, DEPTH, FromFloats, Sums, WIDTH, accumulate_lines, add};
use super::panel::Panel;
use super::simd::{LANES, Simd, Words};

/// The smallest scaled weight that twelve bits hold. It stands in for those that they don't.
const SMALLEST: f32 = 1.0 / 32768.0;

/// Of two BF16 in a word: the bits that vary, and the value of the four that don't.
const KEPT: u32 = 0x87ff_87ff;
const IMPLIED: u32 = 0x3800_3800;

/// A matrix with more exceptions than one in this many weights, as a pruned one has, is better left as it is.
const WEIGHTS_PER_EXCEPTION: usize = 256;

/// Four lines in the space of three: the fourth takes the bits that the others leave.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Narrow([[Bf16Line; 3]; DEPTH / 4]);

#[inline(always)]
fn widen([a, b, c]: &[Bf16Line; 3], line: usize) -> Bf16Line {
    let mut words = [0; LANES];
    for i in 0..LANES {
        let fourth = (a[i] >> 11 & 0x000f_000f)
            | (b[i] >> 7 & 0x00f0_00f0)
            | (c[i] >> 3 & 0x0700_0700)
            | (c[i] << 1 & 0x8000_8000);
        words[i] = [a[i] & KEPT, b[i] & KEPT, c[i] & KEPT, fourth][line] | IMPLIED;
    }
    words
}

impl FromFloats for Narrow {
    /// The weights must already be scaled.
    #[inline(always)]
    fn set(&mut self, output: usize, weights: &[f32; DEPTH]) {
        for (lines, weights) in self.0.iter_mut().zip(weights.as_chunks::<4>().0) {
            let bits = |weight: f32| (if weight.abs() >= SMALLEST { weight } else { SMALLEST }.to_bits() >> 16) & KEPT;
            let [a, b, c, d] = weights.map(bits);
            let halves = [a | (d & 0xf) << 11, b | (d & 0xf0) << 7, c | (d & 0x700) << 3 | (d & 0x8000) >> 1];
            for (line, half) in lines.iter_mut().zip(halves) {
                bytemuck::must_cast_mut::<_, [u16; 2]>(&mut line[output % LANES])[output / LANES] = half as u16;
            }
        }
    }
}

impl Block for Narrow {
    type Input = [f32; DEPTH];
    type Unfolded = [Bf16Line; DEPTH];

    #[inline(always)]
    fn unfold<S: Simd>(_: S, panel: Panel<'_, Self>) -> Option<Vec<Self::Unfolded>> {
        let mut unfolded = vec![[[0; LANES]; DEPTH]; panel.depth];
        for (index, lines) in unfolded.iter_mut().enumerate() {
            for (three, four) in panel.block(index).0.iter().zip(lines.as_chunks_mut().0) {
                *four = [widen(three, 0), widen(three, 1), widen(three, 2), widen(three, 3)];
            }
        }
        Some(unfolded)
    }

    fn weights(&self, _: &[Words], output: usize) -> [f32; DEPTH] {
        std::array::from_fn(|input| {
            f32::from_bits(widen(&self.0[input / 4], input % 4)[output % LANES] >> (16 * (output / LANES)) << 16)
        })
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
            |four, line| widen(&self.0[four], line),
        );
        add(simd, sums, &dots);
    }
}

#[derive(Clone, Copy)]
struct Exception {
    slot: u32,
    input: u32,
    weight: f32,
}

/// What narrowing one panel would take.
#[derive(Clone, Default)]
pub struct Survey {
    scales: [f32; WIDTH],
    exceptions: Vec<Exception>,
    hopeless: bool,
}

impl Survey {
    /// Notes the weights of the panel's output `slot`.
    #[inline(always)]
    pub fn add(&mut self, slot: usize, row: &[f32]) {
        let largest = row.iter().fold(0, |largest, weight| largest.max(weight.abs().to_bits()));
        let scale = f32::from_bits(largest & 0x7f80_0000);
        self.scales[slot] = scale;
        let is_exception = |weight: &f32| weight.abs() < scale * SMALLEST;
        let count = row.iter().filter(|weight| is_exception(weight)).count();
        // The range keeps scaling exact, and shuts out what is not finite.
        self.hopeless |= (largest > 0 && !(1e-20..1e20).contains(&scale)) || self.exceptions.len() + count > row.len();
        if count > 0 && !self.hopeless {
            let found = (0..).zip(row).filter(|(_, weight)| is_exception(weight));
            self.exceptions.extend(found.map(|(input, &weight)| Exception { slot: slot as u32, input, weight }));
        }
    }
}

/// What turns the sums of [`Narrow`] blocks into those of the true weights. It is read in the same order as they are.
pub struct Restorer {
    /// For each panel: its outputs' scales, and where its exceptions lie.
    panels: Vec<([f32; WIDTH], std::ops::Range<usize>)>,
    exceptions: Vec<Exception>,
}

impl Restorer {
    /// `None` unless narrowing pays.
    pub fn new(surveys: Vec<Survey>, weights: usize) -> Option<Self> {
        let count: usize = surveys.iter().map(|survey| survey.exceptions.len()).sum();
        if count > weights / WEIGHTS_PER_EXCEPTION || surveys.iter().any(|survey| survey.hopeless) {
            return None;
        }
        let mut exceptions = Vec::with_capacity(count);
        let panel = |survey: Survey| {
            let start = exceptions.len();
            exceptions.extend(survey.exceptions);
            (survey.scales, start..exceptions.len())
        };
        Some(Self { panels: surveys.into_iter().map(panel).collect(), exceptions })
    }

    /// Scales one output's weights for [`Narrow::set`].
    #[inline(always)]
    pub fn prepare(&self, panel: usize, slot: usize, row: &mut [f32]) {
        let inverse = 1.0 / self.panels[panel].0[slot].max(f32::MIN_POSITIVE);
        row.iter_mut().for_each(|weight| *weight *= inverse);
    }

    /// Undoes [`prepare`](Self::prepare) and the narrowing.
    pub fn restore_weights(&self, panel: usize, slot: usize, row: &mut [f32]) {
        let (scales, range) = &self.panels[panel];
        row.iter_mut().for_each(|weight| *weight *= scales[slot]);
        for exception in self.exceptions[range.clone()].iter().filter(|exception| exception.slot as usize == slot) {
            row[exception.input as usize] = exception.weight;
        }
    }

    #[inline(always)]
    pub fn restore_sums(&self, panel: usize, input: &[f32], sums: &mut [f32; WIDTH]) {
        let (scales, range) = &self.panels[panel];
        for (sum, scale) in sums.iter_mut().zip(scales) {
            *sum *= scale;
        }
        for exception in &self.exceptions[range.clone()] {
            let slot = exception.slot as usize;
            sums[slot] =
                (exception.weight - scales[slot] * SMALLEST).mul_add(input[exception.input as usize], sums[slot]);
        }
    }
}
