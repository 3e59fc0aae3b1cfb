//! Sixteen-lane vectors, and the run-time choice of instructions for them.
//!
//! Every operation is exact or rounds as IEEE 754 says, so all instruction sets give the same bits.

use half::f16;

use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};

pub const LANES: usize = 16;

/// The bits that [`Simd::move_field`] sets in a word.
#[inline(always)]
pub fn field_mask(width: usize, to: usize) -> i32 {
    (((1 << width) - 1) << to) * 0x1_0001
}

/// A value of such a type proves that the processor has its instructions.
pub trait Simd: Copy + Send + Sync {
    type Floats: Copy;
    /// Sixteen i32, or sixteen pairs of i16.
    type Ints: Copy;
    type Fused: Simd;
    /// Whether some thirty vectors fit in registers, rather than eight.
    const MANY_REGISTERS: bool;

    /// Runs `work`, which must be `#[inline(always)]`, compiled for these instructions. Plain loops in it vectorise.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;

    /// These instructions with a [`dot_pairs`](Self::dot_pairs) that takes only one, if the processor has it.
    #[inline(always)]
    fn fused(self) -> Option<Self::Fused> {
        None
    }

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    /// The low or high BF16 of each word.
    fn load_bf16(self, words: &[u32; LANES], high: bool) -> Self::Floats;
    fn store(self, vector: Self::Floats) -> [f32; LANES];
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    fn splat_pair(self, pair: [i16; 2]) -> Self::Ints;
    fn load_pairs(self, pairs: &[[i8; 2]; LANES]) -> Self::Ints;
    /// `sum` plus the dot product of each lane's pairs.
    fn dot_pairs(self, a: Self::Ints, b: Self::Ints, sum: Self::Ints) -> Self::Ints;
    fn to_floats(self, ints: Self::Ints) -> Self::Floats;

    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    /// As [`fp8_as_f16`](crate::codes::fp8_as_f16) reads them.
    fn load_fp8(self, codes: &[u8; LANES]) -> Self::Floats;
    fn load_words(self, words: &[u32; LANES]) -> Self::Ints;
    fn store_words(self, ints: Self::Ints) -> [u32; LANES];
    /// In each 16 bits, adds the field of `width` bits at `from` to `into`, at `to`.
    fn move_field(self, words: Self::Ints, from: usize, width: usize, to: usize, into: Self::Ints) -> Self::Ints;
    /// Replaces each 16 bits, which must be under 16, with their entry in `table`.
    fn look_up(self, codes: Self::Ints, table: [u8; 16]) -> Self::Ints;
    fn subtract_pairs(self, pairs: Self::Ints, amount: i16) -> Self::Ints;
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Isa {
    /// The fastest comes last.
    pub fn available() -> Vec<Self> {
        let sets = [
            Some(Self::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
        ];
        sets.into_iter().flatten().collect()
    }

    /// Whether weights come faster from [planes](super::panel) than in order. They do on Zen 3, but not on Zen 5.
    /// On Skylake they beat a plain scan.
    pub(super) fn prefers_planes(self) -> bool {
        match self {
            Self::Portable(_) => false,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => true,
            // Only AMD's processors have this set.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => !is_x86_feature_detected!("sse4a"),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
        }
    }
}

/// Evaluates `$body` compiled for `$isa`, with `$simd` bound to its [`Simd`].
macro_rules! dispatch {
    ($isa:expr, $simd:ident => $body:expr) => {{
        use $crate::cpu::simd::{Isa, Simd};
        match $isa {
            Isa::Portable($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $body,
            ),
        }
    }};
}
pub(crate) use dispatch;
