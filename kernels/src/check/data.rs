//! Random tensors, the same on any back end for one seed.

use half::{bf16, f16};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::{Backend, DeltaShape, Dtype, Error, MatrixSpec, Norm, Recurrence, WeightSource};

/// A large matrix repeats this many values. It is prime, so that rows still differ.
const DISTINCT_WEIGHTS: usize = 100_003;

pub struct Random(pub StdRng);

/// How a matrix is made.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub dtype: Dtype,
    pub quantize: bool,
    pub gated: bool,
    pub bias: bool,
}

impl Recipe {
    pub const BF16: Self = Self { dtype: Dtype::Bf16, quantize: false, gated: false, bias: false };
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    /// Uniform, within `size` of zero.
    pub fn values(&mut self, count: usize, size: f32) -> Vec<f32> {
        (0..count).map(|_| self.0.random_range(-size..size)).collect()
    }

    pub fn matrix<B: Backend>(
        &mut self,
        backend: &mut B,
        inputs: usize,
        outputs: usize,
        recipe: Recipe,
    ) -> Result<B::Matrix, Error> {
        let Recipe { dtype, quantize, gated, bias } = recipe;
        let heights = if gated { [outputs; 2] } else { [outputs / 3, outputs - outputs / 3] };
        let [first, second] = heights.map(|height| {
            let mut bytes = Vec::new();
            for value in self.values((height * inputs).min(DISTINCT_WEIGHTS), (3.0 / inputs as f32).sqrt()) {
                match dtype {
                    Dtype::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
                    Dtype::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
                    Dtype::F32 => bytes.extend(value.to_le_bytes()),
                }
            }
            Weights { bytes, shape: (height, inputs), dtype }
        });
        let bias = bias.then(|| self.values(heights.iter().sum(), 1.0));
        backend.matrix(MatrixSpec { parts: &[&first, &second], gated, bias, quantize })
    }

    pub fn norm<B: Backend>(&mut self, backend: &mut B, width: usize) -> Result<Norm<B>, Error> {
        let weight = self.values(width, 0.5).into_iter().map(|value| 1.0 + value).collect();
        Ok(Norm { weight: backend.vector(weight)?, epsilon: self.0.random_range(1e-6..1e-2) })
    }

    pub fn recurrence<B: Backend>(
        &mut self,
        backend: &mut B,
        slots: usize,
        shape: DeltaShape,
    ) -> Result<Recurrence<B>, Error> {
        Ok(Recurrence {
            states: backend.states(slots, shape)?,
            convolution: backend.vector(self.values(shape.taps * shape.channels(), 1.0))?,
            decay_rates: backend.vector(self.values(shape.value_heads, 0.1).into_iter().map(f32::abs).collect())?,
            decay_biases: backend.vector(self.values(shape.value_heads, 1.0))?,
            norm: self.norm(backend, shape.value_dim)?,
        })
    }
}

struct Weights {
    bytes: Vec<u8>,
    shape: (usize, usize),
    dtype: Dtype,
}

impl WeightSource for Weights {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn read_bytes(&self, first: usize, out: &mut [u8]) -> std::io::Result<()> {
        let start = first * self.shape.1 * if self.dtype == Dtype::F32 { 4 } else { 2 };
        let (before, after) = self.bytes.split_at(start % self.bytes.len());
        for piece in out.chunks_mut(self.bytes.len()) {
            let (head, tail) = piece.split_at_mut(after.len().min(piece.len()));
            head.copy_from_slice(&after[..head.len()]);
            tail.copy_from_slice(&before[..tail.len()]);
        }
        Ok(())
    }
}
