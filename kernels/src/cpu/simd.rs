//! Sixteen-lane vectors.
//!
//! Every operation is exact or rounds as IEEE 754 says, so all instruction sets give the same bits.

use std::sync::atomic::{Ordering, compiler_fence};

use half::f16;

pub const LANES: usize = 16;

/// The pairs of inputs in the smallest group of weights that has a scale of its own.
pub const GROUP_PAIRS: usize = 8;

pub type Words = [u32; LANES];

/// A value of such a type proves that the processor has its instructions.
pub trait Simd: Copy + Send + Sync {
    type Floats: Copy;
    /// Sixteen i32, sixteen pairs of i16, or sixteen quads of bytes.
    type Ints: Copy;
    type Fused: Simd;
    type FusedAcrossRows: Simd;
    /// Whether some thirty vectors fit in registers, rather than eight.
    const MANY_REGISTERS: bool;
    /// Products take one row at a time, so that no tiles for more are compiled.
    const ONE_ROW_ONLY: bool = false;
    /// Integer weights, which all fit a byte, go through [`dot_bytes`](Self::dot_bytes).
    const MULTIPLIES_BYTES: bool = false;
    /// [`dot_quads`](Self::dot_quads) has a sum of 16 bits, which wraps, for each half of a quad.
    const SPLITS_QUADS: bool;

    /// Runs `work`, which must be `#[inline(always)]`, compiled for these instructions. Plain loops in it vectorise.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;

    /// These instructions with one more for integer dot products, if the processor has it.
    #[inline(always)]
    fn fused(self) -> Option<Self::Fused> {
        None
    }

    /// The same with one that takes two rows at once.
    #[inline(always)]
    fn fused_across_rows(self) -> Option<Self::FusedAcrossRows> {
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

    /// The same vector, which the compiler must compute before it goes on. With few registers it would otherwise spill.
    #[inline(always)]
    fn settled(self, vector: Self::Floats) -> Self::Floats {
        vector
    }

    /// The largest magnitude, or NaN if there is one: its bits are the largest.
    #[inline(always)]
    fn magnitude(self, values: &[f32; 2 * LANES]) -> f32 {
        // Given the length, the compiler may unroll this into a chain of single values.
        let values = std::hint::black_box(&values[..]);
        f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
    }

    /// The low 16 bits of each float.
    #[inline(always)]
    fn low_halves(self, vectors: [Self::Floats; 2]) -> [[i16; LANES]; 2] {
        let mut halves = [[0; LANES]; 2];
        for (halves, vector) in halves.iter_mut().zip(vectors) {
            halves.iter_mut().zip(self.store(vector)).for_each(|(half, value)| *half = value.to_bits() as i16);
        }
        halves
    }

    fn splat_pair(self, pair: [i16; 2]) -> Self::Ints;
    fn load_pairs(self, pairs: &[[i8; 2]; LANES]) -> Self::Ints;
    /// `sum` plus the dot product of each lane's pairs.
    fn dot_pairs(self, a: Self::Ints, b: Self::Ints, sum: Self::Ints) -> Self::Ints;
    /// Adds to each row's sums the dot products of its `inputs` with the `weights`.
    fn dot_bytes<const R: usize>(
        self,
        _weights: [Self::Ints; GROUP_PAIRS],
        _inputs: [[[i16; 2]; GROUP_PAIRS]; R],
        _sums: &mut [Self::Ints; R],
    ) {
        unreachable!("these instructions don't multiply bytes")
    }
    /// `sum` plus the dot product of each lane's quads. The weights are from 0 to 127.
    fn dot_quads(self, weights: Self::Ints, inputs: Self::Ints, sum: Self::Ints) -> Self::Ints;
    fn to_floats(self, ints: Self::Ints) -> Self::Floats;

    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    /// As [`fp8_as_f16`](crate::codes::fp8_as_f16) reads them.
    fn load_fp8(self, codes: &[u8; LANES]) -> Self::Floats;
    fn load_words(self, words: &[u32; LANES]) -> Self::Ints;
    fn store_words(self, ints: Self::Ints) -> [u32; LANES];
    /// In each 16 bits, moves bit `from` to `to`, and sets those of `mask` in `into`.
    fn move_field(self, words: Self::Ints, from: usize, to: usize, mask: i32, into: Self::Ints) -> Self::Ints;
    /// Replaces each 16 bits with the entry in `table` for their nibble at `from`, a multiple of four.
    fn look_up(self, words: Self::Ints, from: usize, table: [i8; 16]) -> Self::Ints;
    /// The floats whose bits are those of `mask` in each word.
    fn mask_floats(self, words: Self::Ints, mask: u32) -> Self::Floats;
    /// The floats that have these exponents and no other bits.
    fn load_exponents(self, exponents: &[u8; LANES]) -> Self::Floats;
    fn subtract_pairs(self, pairs: Self::Ints, amount: i16) -> Self::Ints;
}

/// Without it, the compiler starts on all of an unrolled loop's loads at once, and spills them.
#[inline(always)]
pub fn keep_in_order() {
    compiler_fence(Ordering::SeqCst);
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// The same, all the way into the first-level cache.
#[inline(always)]
pub fn prefetch_to_l1(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

/// The same for a line that is about to be written, which another core may hold.
#[inline(always)]
pub fn prefetch_to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it never faults, and processors that lack it pass over it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}
