//! The CPU kernels against plain f64 arithmetic, and against themselves under every instruction set and batching.

use baton_kernels::check::cpu_bits;
use baton_kernels::cpu::{Cpu, Isa, Layout};
use baton_kernels::{Attention, Backend, Code, Dtype, Heads, MatrixSpec, SpanLayout, WeightSource, Write};
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

fn random(rng: &mut StdRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// Some are zero or tiny: none, a few, or too many for BF16's narrow form.
fn random_weights(rng: &mut StdRng, count: usize) -> Vec<f32> {
    let (odd, size) = ([0.0, 0.002, 0.3][rng.random_range(0..3)], [1.0, 1.0, 0.01, 0.0][rng.random_range(0..4)]);
    let scale = |rng: &mut StdRng| if rng.random_bool(odd) { [0.0, 1e-5, 1e-12][rng.random_range(0..3)] } else { size };
    random(rng, count).into_iter().map(|weight| weight * scale(rng)).collect()
}

/// Arm is tested under an emulator, which is some thirty times slower.
const THRIFT: u32 = if cfg!(target_arch = "aarch64") { 4 } else { 1 };

fn back_ends() -> impl Iterator<Item = Cpu> {
    let kinds = [(1, Layout::InOrderToL1), (3, Layout::Planes)];
    Isa::available().into_iter().flat_map(move |isa| kinds.map(|(threads, it)| Cpu::new(threads, isa).with_layout(it)))
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

struct Weights {
    bytes: Vec<u8>,
    shape: (usize, usize),
    dtype: Dtype,
}

impl Weights {
    fn new(values: &[f32], columns: usize, dtype: Dtype) -> Self {
        let encode = |&value: &f32| match dtype {
            Dtype::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        Self { bytes: values.iter().flat_map(encode).collect(), shape: (values.len() / columns, columns), dtype }
    }

    /// The values that a back end should hold. Q8_0 follows GGML's definition.
    fn stored(&self, quantize: bool) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.0 * self.shape.1];
        self.read(0, &mut values).unwrap();
        for block in values.chunks_mut(self.shape.1).flat_map(|row| row.chunks_mut(32)).filter(|_| quantize) {
            let scale = block.iter().fold(0f32, |most, value| most.max(value.abs())) / 127.0;
            block.iter_mut().for_each(|value| {
                *value = (*value * (1.0 / scale.max(f32::MIN_POSITIVE))).round() * f16::from_f32(scale).to_f32()
            });
        }
        values
    }
}

impl WeightSource for Weights {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn read_bytes(&self, first: usize, out: &mut [u8]) -> std::io::Result<()> {
        out.copy_from_slice(&self.bytes[first * self.bytes.len() / self.shape.0..][..out.len()]);
        Ok(())
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn dtype() -> impl Strategy<Value = Dtype> {
    prop::sample::select(&[Dtype::Bf16, Dtype::Bf16, Dtype::Bf16, Dtype::F16, Dtype::F32])
}

fn plain_attention(qkv: &[f32], heads: Heads, keys: impl Fn(usize) -> std::ops::Range<usize>) -> Vec<f64> {
    let (width, half) = ((heads.query + 2 * heads.kv) * heads.dim, heads.dim / 2);
    let head = |position: usize, head: usize| qkv[position * width + head * heads.dim..][..heads.dim].to_vec();
    let rotated = |position: usize, index: usize| {
        let mut values = head(position, index);
        for (i, frequency) in frequencies(heads).into_iter().enumerate() {
            let ((sin, cos), a, b) = ((position as f32 * frequency).sin_cos(), values[i], values[i + half]);
            (values[i], values[i + half]) = (a * cos - b * sin, b * cos + a * sin);
        }
        values
    };
    let count = qkv.len() / width;
    let all_keys: Vec<_> = (0..count * heads.kv).map(|i| rotated(i / heads.kv, heads.query + i % heads.kv)).collect();
    let mut out = Vec::new();
    for (position, index) in (0..count).flat_map(|position| (0..heads.query).map(move |index| (position, index))) {
        let (query, kv) = (rotated(position, index), index / (heads.query / heads.kv));
        let (mut total, mut sums) = (0.0, vec![0.0; heads.dim]);
        for key in keys(position) {
            let weight = (dot(&query, &all_keys[key * heads.kv + kv]) / (heads.dim as f64).sqrt()).exp();
            total += weight;
            let values = head(key, heads.query + heads.kv + kv);
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * f64::from(value));
        }
        out.extend(sums.iter().map(|sum| sum / total));
    }
    out
}

fn frequencies(heads: Heads) -> Vec<f32> {
    (0..heads.dim / 2).map(|i| 0.8f32.powi(i as i32)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96 / THRIFT, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn products_are_right_and_have_one_set_of_bits(
        seed: u64,
        (rows, columns, height) in (1..30usize, 1..140usize, 1..70usize),
        dtypes in [dtype(), dtype()],
        [quantize, gated, biased, add] in any::<[bool; 4]>(),
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let parts = dtypes.map(|dtype| Weights::new(&random_weights(rng, height * columns), columns, dtype));
        let outputs = if gated { height } else { 2 * height };
        let bias = biased.then(|| random(rng, 2 * height));
        let (input, before) = (random(rng, rows * columns), random(rng, rows * outputs));

        let mut results = Vec::new();
        for mut cpu in back_ends() {
            let spec = MatrixSpec { parts: &[&parts[0], &parts[1]], gate: gated.then_some(baton_kernels::Activation::Silu), bias: bias.clone(), quantize };
            let matrix = cpu.matrix(spec).unwrap();
            let (mut x, mut y) = (cpu.rows(rows, columns).unwrap(), cpu.rows(rows, outputs).unwrap());
            for batch in [rows, 1, rng.random_range(1..=rows)] {
                let mut result = Vec::new();
                for (input, before) in input.chunks(batch * columns).zip(before.chunks(batch * outputs)) {
                    cpu.upload(input, &mut x);
                    cpu.upload(before, &mut y);
                    cpu.project(&x, &matrix, if add { Write::Add } else { Write::Replace }, &mut y);
                    result.extend(cpu.download(&y).unwrap());
                }
                results.push(result);
            }
        }
        prop_assert!(results.iter().all(|result| bits(result) == bits(&results[0])));

        let weights = [parts[0].stored(quantize), parts[1].stored(quantize)].concat();
        for (index, &got) in results[0].iter().enumerate() {
            let (row, output) = (&input[index / outputs * columns..][..columns], index % outputs);
            let sum = |o: usize| dot(row, &weights[o * columns..]) + bias.as_ref().map_or(0.0, |bias| bias[o].into());
            let product = if gated { sum(output) / (1.0 + (-sum(output)).exp()) * sum(height + output) } else { sum(output) };
            let want = product + if add { before[index].into() } else { 0.0 };
            prop_assert!((f64::from(got) - want).abs() < if quantize { 3e-3 } else { 1e-4 }, "{got} for {want}");
        }
    }

    #[test]
    fn embedding_returns_the_stored_weights(seed: u64, columns in 1..70usize, dtype in dtype(), quantize: bool) {
        let table = Weights::new(&random_weights(&mut StdRng::seed_from_u64(seed), 50 * columns), columns, dtype);
        for mut cpu in back_ends() {
            let matrix = cpu.matrix(MatrixSpec { parts: &[&table], gate: None, bias: None, quantize }).unwrap();
            let mut out = cpu.rows(50, columns).unwrap();
            cpu.embed(&matrix, &(0..50).collect::<Vec<_>>(), &mut out);
            prop_assert_eq!(cpu.download(&out).unwrap(), table.stored(quantize));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24 / THRIFT, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn attention_is_right_and_has_one_set_of_bits(
        seed: u64,
        (kv, group, dim) in (1..3usize, 1..8usize, prop::sample::select(&[6, 16, 40, 80])),
        count in prop_oneof![1..60usize, 250..300usize, 520..530usize],
        window in prop::option::of(prop_oneof![1..20usize, 20..300usize]),
    ) {
        let (rng, heads) = (&mut StdRng::seed_from_u64(seed), Heads::new(kv * group, kv, dim));
        let (width, mut pages) = ((heads.query + 2 * kv) * dim, (0..count.div_ceil(16) as u32).collect::<Vec<_>>());
        let qkv = random(rng, count * width);

        let mut results = Vec::new();
        for (index, mut cpu) in back_ends().enumerate() {
            let cache = cpu.kv_cache(pages.len(), heads).unwrap();
            let mut layer = Attention { window, ..Attention::plain(cache, heads) };
            let mut batch = cpu.batch(frequencies(heads)).unwrap();
            let (mut rows, mut out) = (cpu.rows(count + 16, width).unwrap(), cpu.rows(count + 16, heads.query * dim).unwrap());
            let mut run = |values: &[f32], start: usize, pages: &[u32]| {
                cpu.arrange(&[SpanLayout::new(start..start + values.len() / width, pages.to_vec())], &mut batch);
                cpu.upload(values, &mut rows);
                cpu.attend(&mut rows, &mut layer, &batch, &mut out);
                cpu.download(&out).unwrap()
            };
            // What an earlier owner left in a page must never show.
            pages.iter().for_each(|&page| _ = run(&vec![f32::NAN; 16 * width], 0, &[page]));
            pages.shuffle(rng);
            let chunk = [count, 1, rng.random_range(2..40), 1, 7, 2][index % 6];
            let chunks = qkv.chunks(chunk * width).enumerate();
            results.push(chunks.flat_map(|(i, values)| run(values, i * chunk, &pages)).collect::<Vec<_>>());
        }
        prop_assert!(results.iter().all(|result| bits(result) == bits(&results[0])));

        let want = plain_attention(&qkv, heads, |at| (at + 1).saturating_sub(window.unwrap_or(count))..at + 1);
        prop_assert_eq!(want.len(), results[0].len());
        for (&got, want) in results[0].iter().zip(want) {
            prop_assert!((f64::from(got) - want).abs() < 1e-3, "{got} for {want}");
        }
    }
}

/// A huge input makes the smallest weights count, and shows any that was rounded away.
#[test]
fn tiny_bf16_weights_keep_their_value() {
    let mut weights = vec![1.0; 32 * 64];
    (weights[5], weights[64 + 5], weights[128 + 5]) = (0.0, -3.0 / 1048576.0, 1.0 / 32768.0);
    let weights = Weights::new(&weights, 64, Dtype::Bf16);
    for mut cpu in back_ends() {
        let matrix = cpu.matrix(MatrixSpec { parts: &[&weights], gate: None, bias: None, quantize: false }).unwrap();
        let (mut input, mut out) = (cpu.rows(1, 64).unwrap(), cpu.rows(1, 32).unwrap());
        cpu.upload(&std::array::from_fn::<_, 64, _>(|i| if i == 5 { 1048576.0 } else { 0.0 }), &mut input);
        cpu.project(&input, &matrix, Write::Replace, &mut out);
        assert_eq!(cpu.download(&out).unwrap()[..4], [0.0, -3.0, 32.0, 1048576.0]);
    }
}

/// Inputs that 8 bits hold lose nothing. The largest codes and inputs would show a sum that outgrows its 16 bits.
#[test]
fn k_quants_are_exact_for_inputs_of_eight_bits() {
    // Each with the bytes of its block, and where its F16 scales are.
    let types = [
        (Code::Q2K, 84, 80..84),
        (Code::Q3K, 110, 108..110),
        (Code::Q4K, 144, 0..4),
        (Code::Q5K, 176, 0..4),
        (Code::Q6K, 210, 208..210),
    ];
    let (rng, rows, outputs) = (&mut StdRng::seed_from_u64(1), 19, 40);
    let input = |index: usize| match index / 256 {
        0 => 127.0,
        1 => -127.0,
        _ if index.is_multiple_of(32) => [127.0, -127.0][index / 32 % 2],
        _ => f32::from(rng.random_range(-127..=127i8)),
    };
    let input: Vec<f32> = (0..rows * 256).map(input).collect();
    for (code, size, scales) in types {
        let mut bytes: Vec<u8> =
            (0..outputs * size).map(|at| [0, 255].get(at / size).copied().unwrap_or(rng.random())).collect();
        for block in bytes.chunks_mut(size) {
            block[scales.clone()]
                .chunks_mut(2)
                .for_each(|scale| scale.copy_from_slice(&f16::from_f32(0.01).to_le_bytes()));
        }
        let runs: Vec<_> = bytes.chunks(size).flat_map(|block| (0..8).map(|run| code.unpack(block, run))).collect();
        let bytes = bytemuck::cast_slice(&runs).to_vec();
        let weights = Weights { bytes, shape: (outputs, 256), dtype: Dtype::Coded { code, shift: 3 } };
        let stored = weights.stored(false);
        for mut cpu in back_ends() {
            let matrix =
                cpu.matrix(MatrixSpec { parts: &[&weights], gate: None, bias: None, quantize: false }).unwrap();
            let (mut x, mut y) = (cpu.rows(rows, 256).unwrap(), cpu.rows(rows, outputs).unwrap());
            for batch in [1, 2, 4, 8, rows] {
                cpu.upload(&input[..batch * 256], &mut x);
                cpu.project(&x, &matrix, Write::Replace, &mut y);
                for (index, &got) in cpu.download(&y).unwrap().iter().enumerate() {
                    let row = &stored[index % outputs * 256..][..256];
                    let want = dot(&input[index / outputs * 256..][..256], row);
                    let size: f64 = row.iter().map(|weight| f64::from(weight.abs()) * 127.0).sum();
                    assert!((f64::from(got) - want).abs() <= 1e-6 * size, "{code:?}, {batch} rows: {got} for {want}");
                }
            }
        }
    }
}

#[test]
fn every_case_of_the_doctor_has_one_set_of_bits() {
    let want = cpu_bits(&mut Cpu::new(1, Isa::available().pop().unwrap()), false).unwrap();
    for isa in Isa::available() {
        for (got, want) in cpu_bits(&mut Cpu::new(3, isa).with_layout(Layout::Planes), true).unwrap().iter().zip(&want)
        {
            assert!(got == want, "{}, with {}", want.0, isa.name());
        }
    }
}
