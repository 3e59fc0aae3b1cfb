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

/// Keeps the compiler from regrouping a chain of integer additions, which would spill every operand to the stack.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut sum: __m256i) -> __m256i {
    // SAFETY: it is no instruction at all.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

impl Simd for Avx2 {
    type Floats = [__m256; 2];
    type Ints = [__m256i; 2];
    type Fused = Self;
    type FusedAcrossRows = Self;
    const MANY_REGISTERS: bool = false;
    const SPLITS_QUADS: bool = true;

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
    fn settled(self, vector: Self::Floats) -> Self::Floats {
        cast(proven!([opaque(cast(vector[0])), opaque(cast(vector[1]))]))
    }

    #[inline(always)]
    fn magnitude(self, values: &[f32; 2 * LANES]) -> f32 {
        let mut largest = proven!(_mm256_setzero_si256());
        for quarter in cast::<_, [__m256i; 4]>(*values) {
            largest = proven!(_mm256_max_epu32(largest, _mm256_and_si256(quarter, _mm256_set1_epi32(i32::MAX))));
        }
        let four = proven!(_mm_max_epu32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256::<1>(largest)));
        let two = proven!(_mm_max_epu32(four, _mm_shuffle_epi32::<0b1110>(four)));
        cast(proven!(_mm_cvtsi128_si32(_mm_max_epu32(two, _mm_shuffle_epi32::<1>(two)))))
    }

    #[inline(always)]
    fn low_halves(self, vectors: [Self::Floats; 2]) -> [[i16; LANES]; 2] {
        let mut halves = proven!([_mm256_setzero_si256(); 2]);
        for (halves, vector) in halves.iter_mut().zip(vectors) {
            let [first, second] = cast(self.mask_floats(cast(vector), 0xffff));
            *halves = proven!(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(first, second)));
        }
        cast(halves)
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
            opaque(_mm256_add_epi32(sum[0], _mm256_madd_epi16(a[0], b[0]))),
            opaque(_mm256_add_epi32(sum[1], _mm256_madd_epi16(a[1], b[1])))
        ])
    }

    #[inline(always)]
    fn dot_quads(self, weights: Self::Ints, inputs: Self::Ints, sum: Self::Ints) -> Self::Ints {
        proven!([
            opaque(_mm256_add_epi16(sum[0], _mm256_maddubs_epi16(weights[0], inputs[0]))),
            opaque(_mm256_add_epi16(sum[1], _mm256_maddubs_epi16(weights[1], inputs[1])))
        ])
    }

    #[inline(always)]
    fn to_floats(self, ints: Self::Ints) -> Self::Floats {
        proven!([_mm256_cvtepi32_ps(ints[0]), _mm256_cvtepi32_ps(ints[1])])
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats {
        let halves: [i64; 2] = cast(*values);
        self.to_floats(proven!([
            _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(halves[0])),
            _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(halves[1]))
        ]))
    }

    #[inline(always)]
    fn load_fp8(self, codes: &[u8; LANES]) -> Self::Floats {
        self.load_f16(&cast(proven!(_mm256_and_si256(
            _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(*codes))),
            _mm256_set1_epi16(0xbf80u16.cast_signed())
        ))))
    }

    #[inline(always)]
    fn load_words(self, words: &[u32; LANES]) -> Self::Ints {
        cast(*words)
    }

    #[inline(always)]
    fn store_words(self, ints: Self::Ints) -> [u32; LANES] {
        cast(ints)
    }

    #[inline(always)]
    fn move_field(self, words: Self::Ints, from: usize, to: usize, mask: i32, into: Self::Ints) -> Self::Ints {
        let left = cast([to.saturating_sub(from) as u64, 0]);
        let right = cast([from.saturating_sub(to) as u64, 0]);
        let mut moved = into;
        for (moved, words) in moved.iter_mut().zip(words) {
            let shifted = proven!(_mm256_srl_epi16(_mm256_sll_epi16(words, left), right));
            *moved = proven!(_mm256_or_si256(*moved, _mm256_and_si256(shifted, _mm256_set1_epi32(mask))));
        }
        moved
    }

    #[inline(always)]
    fn look_up(self, words: Self::Ints, from: usize, table: [i8; 16]) -> Self::Ints {
        // Both bytes are looked up, so that two nibbles share all but the last step.
        let right = cast([(from % 8) as u64, 0]);
        let mut levels = words;
        for levels in &mut levels {
            let nibbles = proven!(_mm256_and_si256(_mm256_srl_epi16(*levels, right), _mm256_set1_epi8(15)));
            let bytes = proven!(_mm256_shuffle_epi8(cast([table; 2]), nibbles));
            // A product with one widens the low byte in one instruction, and leaves the shifters free.
            *levels = proven!(if from < 8 {
                _mm256_maddubs_epi16(_mm256_set1_epi16(1), bytes)
            } else {
                _mm256_srai_epi16::<8>(bytes)
            });
        }
        levels
    }

    #[inline(always)]
    fn mask_floats(self, words: Self::Ints, mask: u32) -> Self::Floats {
        let mask = proven!(_mm256_set1_epi32(mask.cast_signed()));
        cast(proven!([_mm256_and_si256(words[0], mask), _mm256_and_si256(words[1], mask)]))
    }

    #[inline(always)]
    fn load_exponents(self, exponents: &[u8; LANES]) -> Self::Floats {
        let halves: [i64; 2] = cast(*exponents);
        cast(proven!([
            _mm256_slli_epi32::<23>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(halves[0]))),
            _mm256_slli_epi32::<23>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(halves[1])))
        ]))
    }

    #[inline(always)]
    fn subtract_pairs(self, pairs: Self::Ints, amount: i16) -> Self::Ints {
        let amount = proven!(_mm256_set1_epi16(amount));
        proven!([_mm256_sub_epi16(pairs[0], amount), _mm256_sub_epi16(pairs[1], amount)])
    }
}

/// AVX-512. Only a value whose `has_vnni` is set can be [`FUSED`](Simd::fused).
#[derive(Clone, Copy, Debug)]
pub struct Avx512<const FUSED: bool = false> {
    has_vnni: bool,
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl");
        present.then_some(Self { has_vnni: is_x86_feature_detected!("avx512vnni") })
    }
}

/// As [`opaque`].
#[inline]
#[target_feature(enable = "avx512f")]
fn opaque_512(mut sum: __m512i) -> __m512i {
    // SAFETY: it is no instruction at all.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// In assembly, since the compiler splits a chain of the intrinsic into products and additions.
macro_rules! vnni {
    ($name:ident) => {
        /// # Safety
        /// The processor must have VNNI.
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn $name(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
            // SAFETY: it touches only these registers.
            unsafe {
                std::arch::asm!(concat!(stringify!($name), " {}, {}, {}"), inout(zmm_reg) sum, in(zmm_reg) a,
                    in(zmm_reg) b, options(nomem, nostack, preserves_flags));
            }
            sum
        }
    };
}

vnni!(vpdpwssd);
// The bytes of `a` are unsigned.
vnni!(vpdpbusd);

impl<const FUSED: bool> Simd for Avx512<FUSED> {
    type Floats = __m512;
    type Ints = __m512i;
    type Fused = Avx512<true>;
    type FusedAcrossRows = Self;
    const MANY_REGISTERS: bool = true;
    const SPLITS_QUADS: bool = !FUSED;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        proven!(enabled(work))
    }

    #[inline(always)]
    fn fused(self) -> Option<Self::Fused> {
        self.has_vnni.then_some(Avx512 { has_vnni: true })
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
    fn magnitude(self, values: &[f32; 2 * LANES]) -> f32 {
        let [first, second]: [__m512; 2] = cast(*values);
        let larger = proven!(_mm512_max_epu32(cast(_mm512_abs_ps(first)), cast(_mm512_abs_ps(second))));
        f32::from_bits(proven!(_mm512_reduce_max_epu32(larger)))
    }

    #[inline(always)]
    fn low_halves(self, [first, second]: [Self::Floats; 2]) -> [[i16; LANES]; 2] {
        let [first, second] = proven!([_mm512_cvtepi32_epi16(cast(first)), _mm512_cvtepi32_epi16(cast(second))]);
        cast(proven!(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(first), second)))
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
        proven!(if FUSED { vpdpwssd(sum, a, b) } else { opaque_512(_mm512_add_epi32(sum, _mm512_madd_epi16(a, b))) })
    }

    #[inline(always)]
    fn dot_quads(self, weights: Self::Ints, inputs: Self::Ints, sum: Self::Ints) -> Self::Ints {
        proven!(if FUSED {
            vpdpbusd(sum, weights, inputs)
        } else {
            opaque_512(_mm512_add_epi16(sum, _mm512_maddubs_epi16(weights, inputs)))
        })
    }

    #[inline(always)]
    fn to_floats(self, ints: Self::Ints) -> Self::Floats {
        proven!(_mm512_cvtepi32_ps(ints))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats {
        self.to_floats(proven!(_mm512_cvtepi8_epi32(cast(*values))))
    }

    #[inline(always)]
    fn load_fp8(self, codes: &[u8; LANES]) -> Self::Floats {
        self.load_f16(&cast(proven!(_mm256_and_si256(
            _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(*codes))),
            _mm256_set1_epi16(0xbf80u16.cast_signed())
        ))))
    }

    #[inline(always)]
    fn load_words(self, words: &[u32; LANES]) -> Self::Ints {
        cast(*words)
    }

    #[inline(always)]
    fn store_words(self, ints: Self::Ints) -> [u32; LANES] {
        cast(ints)
    }

    #[inline(always)]
    fn move_field(self, words: Self::Ints, from: usize, to: usize, mask: i32, into: Self::Ints) -> Self::Ints {
        let left = cast([to.saturating_sub(from) as u64, 0]);
        let right = cast([from.saturating_sub(to) as u64, 0]);
        let shifted = proven!(_mm512_srl_epi16(_mm512_sll_epi16(words, left), right));
        proven!(_mm512_or_si512(into, _mm512_and_si512(shifted, _mm512_set1_epi32(mask))))
    }

    #[inline(always)]
    fn look_up(self, words: Self::Ints, from: usize, table: [i8; 16]) -> Self::Ints {
        // The instruction reads five bits. With the table there twice, the fifth needs no masking.
        let table = proven!(_mm512_cvtepi8_epi16(_mm256_broadcastsi128_si256(cast(table))));
        proven!(_mm512_permutexvar_epi16(_mm512_srl_epi16(words, cast([from as u64, 0])), table))
    }

    #[inline(always)]
    fn mask_floats(self, words: Self::Ints, mask: u32) -> Self::Floats {
        cast(proven!(_mm512_and_si512(words, _mm512_set1_epi32(mask.cast_signed()))))
    }

    #[inline(always)]
    fn load_exponents(self, exponents: &[u8; LANES]) -> Self::Floats {
        cast(proven!(_mm512_slli_epi32::<23>(_mm512_cvtepu8_epi32(cast(*exponents)))))
    }

    #[inline(always)]
    fn subtract_pairs(self, pairs: Self::Ints, amount: i16) -> Self::Ints {
        proven!(_mm512_sub_epi16(pairs, _mm512_set1_epi16(amount)))
    }
}
