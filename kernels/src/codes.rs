//! Quantised weights: GGML's block types and FP8, all brought to one form that the back ends pack from.
//!
//! A weight is `scale * step * (code - offset) - least * least_step`. Codes have 2 to 8 bits, steps belong to a group of
//! 16 or 32 weights, and `scale` and `least` to a whole block of the file.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use half::f16;

/// Weights in a [`Run`].
pub const RUN: usize = 32;

/// What the codes of IQ4_NL and IQ4_XS stand for, plus 128.
pub(crate) const LEVELS: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    /// E4M3 with an F32 scale.
    Fp8,
}

/// Consecutive weights of one output.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    pub codes: [u8; RUN],
    /// For each half of the codes: the step of the scale, and that of the least value.
    pub steps: [[i8; 2]; 2],
    /// The scale and above it the least value, as F16. For FP8, the scale alone as F32.
    pub scales: u32,
}

/// What a type's runs hold, which decides how they are packed.
#[derive(Clone, Copy)]
pub(crate) struct Scheme {
    pub bits: usize,
    pub offset: i16,
    /// How many sets of steps a run has. With none, they are all 1.
    pub groups: usize,
    pub has_least: bool,
    /// Codes index [`LEVELS`].
    pub has_levels: bool,
}

impl Scheme {
    /// Codes are split into two fields, whose widths are powers of two.
    pub const fn low_bits(self) -> usize {
        1 << self.bits.ilog2()
    }

    /// The bytes of steps in a run.
    pub const fn step_bytes(self) -> usize {
        self.groups * (1 + self.has_least as usize)
    }
}

impl Code {
    pub const ALL: [Self; 13] = {
        use Code::*;
        [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs, Fp8]
    };

    /// As files name it.
    pub fn name(self) -> &'static str {
        let names = [
            "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS",
            "F8_E4M3",
        ];
        names[self as usize]
    }

    pub(crate) const fn scheme(self) -> Scheme {
        let (bits, offset, groups, has_least) = match self {
            Self::Q8_0 => (8, 128, 0, false),
            Self::Q4_0 => (4, 8, 0, false),
            Self::Q4_1 => (4, 0, 0, true),
            Self::Q5_0 => (5, 16, 0, false),
            Self::Q5_1 => (5, 0, 0, true),
            Self::Q2K => (2, 0, 2, true),
            Self::Q3K => (3, 4, 2, false),
            Self::Q4K => (4, 0, 1, true),
            Self::Q5K => (5, 0, 1, true),
            Self::Q6K => (6, 32, 2, false),
            Self::Iq4Nl => (4, 128, 0, false),
            Self::Iq4Xs => (4, 128, 1, false),
            Self::Fp8 => (8, 0, 0, false),
        };
        Scheme { bits, offset, groups, has_least, has_levels: matches!(self, Self::Iq4Nl | Self::Iq4Xs) }
    }

    /// The runs in one block of a file.
    pub fn block_runs(self) -> usize {
        if self.scheme().groups > 0 { 8 } else { 1 }
    }

    /// Run number `index` of one of GGML's blocks.
    #[inline]
    pub fn unpack(self, block: &[u8], index: usize) -> Run {
        let half = |at: usize| u32::from(u16::from_le_bytes([block[at], block[at + 1]]));
        let bytes = |at: usize| *block[at..].first_chunk::<RUN>().expect("a whole block");
        // One field from each of 32 bytes, and the two nibbles of each of 16.
        let fields = |at: usize, shift: usize, mask: u8| bytes(at).map(|byte| byte >> shift & mask);
        let nibbles = |at: usize| {
            let packed = block[at..].first_chunk::<16>().expect("a whole block");
            bytemuck::must_cast([packed.map(|byte| byte & 15), packed.map(|byte| byte >> 4)])
        };
        let fifth_bits = |at: usize| {
            let word = half(at) | half(at + 2) << 16;
            from_fn(|i| (word >> i & 1) as u8)
        };
        let join = |low: [u8; RUN], high: [u8; RUN], shift: u32| from_fn(|i| low[i] | high[i] << shift);
        let both = |at: usize| half(at) | half(at + 2) << 16;
        let six_bit_steps = || {
            let table = &block[4..16];
            let steps = match index {
                0..4 => [table[index] & 63, table[index + 4] & 63],
                _ => {
                    [table[index + 4] & 15 | table[index - 4] >> 6 << 4, table[index + 4] >> 4 | table[index] >> 6 << 4]
                }
            };
            [steps.map(u8::cast_signed); 2]
        };
        let signed_step = |low: u8, high: u8| [(low & 15 | (high & 3) << 4).cast_signed() - 32, 0];
        // These types add their least value, where the others subtract it.
        const NEGATED: u32 = 1 << 31;
        const ONES: [[i8; 2]; 2] = [[1; 2]; 2];
        let (codes, steps, scales) = match self {
            Self::Q8_0 => (bytes(2).map(|byte| byte ^ 128), ONES, half(0)),
            Self::Q4_0 | Self::Iq4Nl => (nibbles(2), ONES, half(0)),
            Self::Q4_1 => (nibbles(4), ONES, both(0) ^ NEGATED),
            Self::Q5_0 => (join(nibbles(6), fifth_bits(2), 4), ONES, half(0)),
            Self::Q5_1 => (join(nibbles(8), fifth_bits(4), 4), ONES, both(0) ^ NEGATED),
            Self::Q2K => {
                let steps = from_fn(|g| [block[2 * index + g] & 15, block[2 * index + g] >> 4].map(u8::cast_signed));
                (fields(16 + index / 4 * 32, index % 4 * 2, 3), steps, both(80))
            }
            Self::Q3K => {
                let step = |g: usize| signed_step(block[96 + g % 8] >> (g / 8 * 4), block[104 + g % 4] >> (g / 4 * 2));
                let codes = join(fields(32 + index / 4 * 32, index % 4 * 2, 3), fields(0, index, 1), 2);
                (codes, from_fn(|g| step(2 * index + g)), half(108))
            }
            Self::Q4K => (fields(16 + index / 2 * 32, index % 2 * 4, 15), six_bit_steps(), both(0)),
            Self::Q5K => (
                join(fields(48 + index / 2 * 32, index % 2 * 4, 15), fields(16, index, 1), 4),
                six_bit_steps(),
                both(0),
            ),
            Self::Q6K => {
                let low = fields(index / 4 * 64 + index % 2 * 32, index % 4 / 2 * 4, 15);
                let steps = from_fn(|g| [block[192 + 2 * index + g].cast_signed(), 0]);
                (join(low, fields(128 + index / 4 * 32, index % 4 * 2, 3), 4), steps, half(208))
            }
            Self::Iq4Xs => {
                let step = signed_step(block[4 + index / 2] >> (index % 2 * 4), (half(2) >> (2 * index)) as u8);
                (nibbles(8 + 16 * index), [step; 2], half(0))
            }
            Self::Fp8 => unreachable!("FP8 has no blocks"),
        };
        Run { codes, steps, scales }
    }

    /// Exactly as GGML and PyTorch compute it.
    #[inline]
    pub fn weight(self, run: &Run, input: usize) -> f32 {
        let scheme = self.scheme();
        let code = run.codes[input];
        if self == Self::Fp8 {
            let value = if code & 0x7f == 0x7f { f32::NAN } else { fp8_as_f16(code).to_f32() * FP8_OVER_F16 };
            return value * f32::from_bits(run.scales);
        }
        let [scale, least] = [0, 1]
            .map(|i| f16::from_bits((run.scales >> (16 * i)) as u16).to_f32() * f32::from(run.steps[input / 16][i]));
        let level = if scheme.has_levels { LEVELS[usize::from(code)] } else { code };
        let weight = scale * f32::from(i16::from(level) - scheme.offset);
        if scheme.has_least { weight - least } else { weight }
    }
}

/// E4M3's bits make an F16 that is this many times smaller, subnormal ones too.
pub(crate) const FP8_OVER_F16: f32 = 256.0;

#[inline(always)]
pub(crate) fn fp8_as_f16(code: u8) -> f16 {
    f16::from_bits((i16::from(code.cast_signed()) << 7).cast_unsigned() & 0xbf80)
}
