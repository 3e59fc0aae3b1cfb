//! Some rows and columns of a stored tensor, in the form that a back end packs.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use baton_kernels::{Code, Dtype, RUN, Run, WeightSource};
use baton_topology::Tensor;
use half::{bf16, f16};

/// The scales of FP8 weights.
#[derive(Clone)]
pub struct Scales {
    pub values: Arc<[f32]>,
    /// The rows and columns that share one.
    pub block: [usize; 2],
    /// The rows of each matrix, in a stack of them.
    pub height: usize,
}

#[derive(Clone)]
pub struct Source {
    tensor: Tensor,
    code: Option<Code>,
    scales: Option<Scales>,
    /// `None` is all.
    rows: Option<Vec<u32>>,
    columns: Vec<Range<usize>>,
}

impl Source {
    /// FP8 weights must have `scales`.
    pub fn new(tensor: Tensor, scales: Option<Scales>) -> Self {
        let code = Code::ALL.into_iter().find(|code| code.name() == tensor.dtype.name);
        Self { code, scales, rows: None, columns: std::iter::once(0..tensor.columns).collect(), tensor }
    }

    /// Only these rows of the tensor, in this order.
    pub fn rows(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        Self { rows: Some(rows.into_iter().map(|row| row as u32).collect()), ..self.clone() }
    }

    /// The same for runs of its columns.
    pub fn columns(self, pieces: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut columns: Vec<Range<usize>> = Vec::new();
        for piece in pieces {
            match columns.last_mut() {
                Some(last) if last.end == piece.start => last.end = piece.end,
                _ => columns.push(piece),
            }
        }
        Self { columns, ..self }
    }

    pub fn floats(&self) -> io::Result<Vec<f32>> {
        let mut values = vec![0.0; self.shape().0 * self.shape().1];
        self.read(0, &mut values).map(|()| values)
    }

    /// Quantised weights can't be transposed as they are, and become F16.
    pub fn transposed(&self) -> io::Result<impl WeightSource + use<>> {
        let (rows, columns) = self.shape();
        let values = self.floats()?;
        let values = (0..columns * rows).map(|index| values[index % rows * columns + index / rows]);
        let (dtype, bytes) = match self.tensor.dtype.name {
            "F32" => (Dtype::F32, values.flat_map(f32::to_le_bytes).collect()),
            "BF16" => (Dtype::Bf16, values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect()),
            _ => (Dtype::F16, values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect()),
        };
        Ok(InMemory { shape: (columns, rows), dtype, bytes })
    }

    /// How many runs may share their scales, as a shift. `None` if the columns are cut within a run.
    fn shift(&self, code: Code) -> Option<u32> {
        let width = self.scales.as_ref().map_or(code.block_runs() * RUN, |scales| scales.block[1]);
        let width = if width >= self.tensor.columns { width.next_power_of_two().max(RUN) } else { width };
        let ends = self.columns.iter().rev().skip(1).map(|piece| piece.end);
        let edges = self.columns.iter().map(|piece| piece.start).chain(ends).chain([width]);
        edges.map(usize::trailing_zeros).min()?.checked_sub(RUN.ilog2())
    }

    /// The run from column `first` of a row whose stored `bytes` are given. Its scale is that of column `scaled`.
    #[inline]
    fn run(&self, code: Code, row: usize, bytes: &[u8], first: usize, scaled: usize) -> Run {
        let Some(Scales { values, block: [rows, columns], height }) = &self.scales else {
            let index = first / RUN;
            let runs = code.block_runs();
            return code.unpack(&bytes[index / runs * self.tensor.dtype.block_bytes..], index % runs);
        };
        let line = row / height * height.div_ceil(*rows) + row % height / rows;
        let scales = values[line * bytes.len().div_ceil(*columns) + scaled / columns].to_bits();
        let mut run = Run { scales, ..Run::default() };
        let count = RUN.min(bytes.len() - first);
        run.codes[..count].copy_from_slice(&bytes[first..first + count]);
        run
    }

    /// From the stored `bytes` of `row` to the form of `dtype`.
    fn convert(&self, dtype: Dtype, row: usize, bytes: &[u8], out: &mut [u8]) {
        let pieces = self.columns.iter().cloned();
        match (self.code, dtype) {
            (Some(code), Dtype::Coded { .. }) => {
                for (out, first) in
                    bytemuck::cast_slice_mut(out).iter_mut().zip(pieces.flat_map(|piece| piece.step_by(RUN)))
                {
                    *out = self.run(code, row, bytes, first, first);
                }
            }
            (Some(code), _) => {
                let mut last: Option<(usize, Run)> = None;
                for (out, column) in bytemuck::cast_slice_mut(out).iter_mut().zip(pieces.flatten()) {
                    // A block of FP8 scales may end anywhere.
                    let known = last.filter(|(index, _)| *index == column / RUN && self.scales.is_none());
                    let found =
                        known.unwrap_or_else(|| (column / RUN, self.run(code, row, bytes, column / RUN * RUN, column)));
                    *out = code.weight(&last.insert(found).1, column % RUN);
                }
            }
            (None, _) => {
                let mut rest = out;
                for piece in pieces.map(|piece| &bytes[dtype.row_bytes(piece.start)..dtype.row_bytes(piece.end)]) {
                    rest.split_off_mut(..piece.len()).expect("room for a row").copy_from_slice(piece);
                }
            }
        }
    }
}

impl WeightSource for Source {
    fn shape(&self) -> (usize, usize) {
        (self.rows.as_ref().map_or(self.tensor.rows, Vec::len), self.columns.iter().map(Range::len).sum())
    }

    fn dtype(&self) -> Dtype {
        match (self.code, self.tensor.dtype.name) {
            (Some(code), _) => self.shift(code).map_or(Dtype::F32, |shift| Dtype::Coded { code, shift }),
            (None, "BF16") => Dtype::Bf16,
            (None, "F16") => Dtype::F16,
            (None, _) => Dtype::F32,
        }
    }

    fn read_bytes(&self, first: usize, out: &mut [u8]) -> io::Result<()> {
        const MOST_ROWS: usize = 64;
        let dtype = self.dtype();
        let stored_bytes = self.tensor.dtype.bytes(self.tensor.columns);
        let row_bytes = dtype.row_bytes(self.shape().1);
        let is_as_stored = self.code.is_none() && self.columns[0].len() == self.tensor.columns;
        let row = |index: usize| self.rows.as_ref().map_or(first + index, |rows| rows[first + index] as usize);
        let count = out.len() / row_bytes;
        let mut start = 0;
        let mut stored = Vec::new();
        // One read for each run of rows that lie together in the file.
        for end in (1..=count).filter(|&end| end == count || end % MOST_ROWS == 0 || row(end) != row(end - 1) + 1) {
            let out = &mut out[start * row_bytes..end * row_bytes];
            if is_as_stored {
                self.tensor.read_rows(row(start), out)?;
            } else {
                stored.resize((end - start) * stored_bytes, 0);
                self.tensor.read_rows(row(start), &mut stored)?;
                for (row, (bytes, out)) in
                    (row(start)..).zip(stored.chunks(stored_bytes).zip(out.chunks_mut(row_bytes)))
                {
                    self.convert(dtype, row, bytes, out);
                }
            }
            start = end;
        }
        Ok(())
    }
}

struct InMemory {
    shape: (usize, usize),
    dtype: Dtype,
    bytes: Vec<u8>,
}

impl WeightSource for InMemory {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn read_bytes(&self, first: usize, out: &mut [u8]) -> io::Result<()> {
        out.copy_from_slice(&self.bytes[first * self.dtype.row_bytes(self.shape.1)..][..out.len()]);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use baton_kernels::cpu::{Cpu, Isa};
    use baton_kernels::{Backend, MatrixSpec};
    use baton_topology::TensorFile;

    use super::*;

    /// What a back end holds after packing.
    fn held(source: &Source) -> Vec<f32> {
        let mut cpu = Cpu::new(1, Isa::available()[0]);
        let (rows, columns) = source.shape();
        let table = cpu.matrix(MatrixSpec { parts: &[source], gate: None, bias: None, quantize: false }).unwrap();
        let mut out = cpu.rows(rows, columns).unwrap();
        cpu.embed(&table, &(0..rows as u32).collect::<Vec<_>>(), &mut out);
        cpu.download(&out).unwrap()
    }

    #[test]
    fn every_type_has_the_values_that_the_gguf_package_gives_however_it_is_cut() {
        let file =
            TensorFile::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/types.gguf").as_ref()).unwrap();
        let source = |name: &str| Source::new(file.find(name).unwrap().unwrap(), None);
        let codes = Code::ALL.into_iter().filter(|&code| code != Code::Fp8).map(Code::name);
        for name in codes.chain(["F16", "BF16"]) {
            let cuts = [[0..256, 256..512], [384..512, 128..256], [32..96, 480..500], [5..50, 300..301]];
            for (pieces, stays_coded) in cuts.into_iter().zip([true, true, true, false]) {
                let cut = |source: Source| source.rows([2, 0, 1]).columns(pieces.clone());
                let stored = cut(source(name));
                let want = cut(source(&format!("{name}.values"))).floats().unwrap();
                let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
                assert_eq!(bits(&stored.floats().unwrap()), bits(&want), "{name}, {pieces:?}");
                assert_eq!(held(&stored), want, "{name}, {pieces:?}");
                assert_eq!(matches!(stored.dtype(), Dtype::Coded { .. }), stays_coded && name.contains('Q'));
            }
        }
    }
}
