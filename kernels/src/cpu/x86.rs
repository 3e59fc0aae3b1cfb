//! The vector instructions of x86-64.

use std::arch::x86_64::*;

use bytemuck::must_cast as cast;
use half::f16;

use super::simd::{LANES, Simd};

/// Uses instructions of the set that `self` stands for. They take values, never pointers.
macro_rules! proven {
    ($instructions:expr) => {
        // SAFETY: the only way to obtain `self` is `detect`, which found these instructions.
        unsafe { $instructions }
    };
}

/// AVX2 with FMA and F16C. A vector takes two registers.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Floats = [__m256; 2];
    type Ints = [__m256i; 2];
    const MANY_REGISTERS: bool = false;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        proven!(enabled(work))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        proven!([_mm256_set1_ps(value); 2])
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats {
        let halves: [__m128i; 2] = cast(*values);
        proven!([_mm256_cvtph_ps(halves[0]), _mm256_cvtph_ps(halves[1])])
    }

    #[inline(always)]
    fn load_bf16(self, words: &[u32; LANES], high: bool) -> Self::Floats {
        let words: [__m256i; 2] = cast(*words);
        if high {
            let mask = proven!(_mm256_set1_epi32(-1 << 16));
            cast(proven!([_mm256_and_si256(words[0], mask), _mm256_and_si256(words[1], mask)]))
        } else {
            cast(proven!([_mm256_slli_epi32::<16>(words[0]), _mm256_slli_epi32::<16>(words[1])]))
        }
    }

    #[inline(always)]
    fn store(self, vector: Self::Floats) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        proven!([_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])])
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        proven!([_mm256_mul_ps(a[0], b[0]), _mm256_mul_ps(a[1], b[1])])
    }

    #[inline(always)]
    fn fma(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        proven!([_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])])
    }

    #[inline(always)]
    fn splat_pair(self, pair: [i16; 2]) -> Self::Ints {
        proven!([_mm256_set1_epi32(cast(pair)); 2])
    }

    #[inline(always)]
    fn load_pairs(self, pairs: &[[i8; 2]; LANES]) -> Self::Ints {
        let halves: [__m128i; 2] = cast(*pairs);
        proven!([_mm256_cvtepi8_epi16(halves[0]), _mm256_cvtepi8_epi16(halves[1])])
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Ints, b: Self::Ints, sum: Self::Ints) -> Self::Ints {
        proven!([
            _mm256_add_epi32(sum[0], _mm256_madd_epi16(a[0], b[0])),
            _mm256_add_epi32(sum[1], _mm256_madd_epi16(a[1], b[1]))
        ])
    }

    #[inline(always)]
    fn to_floats(self, ints: Self::Ints) -> Self::Floats {
        proven!([_mm256_cvtepi32_ps(ints[0]), _mm256_cvtepi32_ps(ints[1])])
    }
}

/// AVX-512 with VNNI.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Ints = __m512i;
    const MANY_REGISTERS: bool = true;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        proven!(enabled(work))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        proven!(_mm512_set1_ps(value))
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats {
        proven!(_mm512_cvtph_ps(cast(*values)))
    }

    #[inline(always)]
    fn load_bf16(self, words: &[u32; LANES], high: bool) -> Self::Floats {
        if high {
            cast(proven!(_mm512_and_si512(cast(*words), _mm512_set1_epi32(-1 << 16))))
        } else {
            cast(proven!(_mm512_slli_epi32::<16>(cast(*words))))
        }
    }

    #[inline(always)]
    fn store(self, vector: Self::Floats) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        proven!(_mm512_add_ps(a, b))
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        proven!(_mm512_mul_ps(a, b))
    }

    #[inline(always)]
    fn fma(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        proven!(_mm512_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn splat_pair(self, pair: [i16; 2]) -> Self::Ints {
        proven!(_mm512_set1_epi32(cast(pair)))
    }

    #[inline(always)]
    fn load_pairs(self, pairs: &[[i8; 2]; LANES]) -> Self::Ints {
        proven!(_mm512_cvtepi8_epi16(cast(*pairs)))
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Ints, b: Self::Ints, sum: Self::Ints) -> Self::Ints {
        proven!(_mm512_dpwssd_epi32(sum, a, b))
    }

    #[inline(always)]
    fn to_floats(self, ints: Self::Ints) -> Self::Floats {
        proven!(_mm512_cvtepi32_ps(ints))
    }
}
