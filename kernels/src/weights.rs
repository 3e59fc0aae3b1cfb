//! How weights are handed to a back end.

use std::io;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

/// A row-major matrix that can be read a few rows at a time, so that loading never holds a second copy of it.
pub trait WeightSource: Sync {
    /// Rows (outputs) and columns (inputs).
    fn shape(&self) -> (usize, usize);
    fn dtype(&self) -> Dtype;
    /// Fills `out` with whole rows from `first` on, little-endian.
    fn read_bytes(&self, first: usize, out: &mut [u8]) -> io::Result<()>;

    /// Fills `out` with whole rows from `first` on. Every [`Dtype`] widens without loss.
    fn read(&self, first: usize, out: &mut [f32]) -> io::Result<()> {
        if self.dtype() == Dtype::F32 {
            return self.read_bytes(first, bytemuck::cast_slice_mut(out));
        }
        let mut halves = vec![0u16; out.len()];
        self.read_bytes(first, bytemuck::cast_slice_mut(&mut halves))?;
        match self.dtype() {
            Dtype::Bf16 => bytemuck::cast_slice::<_, bf16>(&halves).convert_to_f32_slice(out),
            _ => bytemuck::cast_slice::<_, f16>(&halves).convert_to_f32_slice(out),
        }
        Ok(())
    }
}

const _: () = assert!(cfg!(target_endian = "little"), "weights are read in place as little-endian");

/// A matrix to load, made of parts that have the same number of columns.
pub struct MatrixSpec<'a> {
    /// Their outputs follow one another, unless `gated`.
    pub parts: &'a [&'a dyn WeightSource],
    /// There are two parts of one shape, and the output is `silu(first · x) * (second · x)`.
    pub gated: bool,
    /// One value for each row of each part, added to its product.
    pub bias: Option<Vec<f32>>,
    /// Store Q8_0 instead of the parts' own type.
    pub quantize: bool,
}

impl MatrixSpec<'_> {
    /// Each part's rows. Panics if the parts don't go together.
    pub(crate) fn heights(&self) -> Vec<usize> {
        let heights: Vec<_> = self.parts.iter().map(|part| part.shape().0).collect();
        assert!(self.parts.iter().all(|part| part.shape().1 == self.parts[0].shape().1));
        assert!(!self.gated || matches!(heights[..], [gates, values] if gates == values));
        heights
    }
}
