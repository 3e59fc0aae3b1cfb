//! Packing a matrix into panels: runs of blocks that hold all the weights of 32 outputs, in the order they are read.

use std::ops::Range;
use std::sync::OnceLock;

use super::Cpu;
use super::format::{Bf16Line, Block, DEPTH, F16Line, F32Line, Q8, WIDTH};
use super::memory::Buffer;
use super::narrow::{Narrow, Restorer, Survey};
use super::pool::Pool;
use super::simd::{LANES, dispatch};
use crate::{Dtype, Error, MatrixSpec};

pub enum Blocks {
    Q8(Buffer<Q8>),
    Narrow(Buffer<Narrow>, Restorer),
    Bf16(Buffer<[Bf16Line; DEPTH]>),
    F16(Buffer<[F16Line; DEPTH]>),
    F32(Buffer<[F32Line; DEPTH]>),
}

/// Evaluates `$body` with `$blocks` bound to the matrix's blocks, whatever their type.
macro_rules! with_blocks {
    ($matrix:expr, $blocks:ident => $body:expr) => {
        match &$matrix.blocks {
            $crate::cpu::matrix::Blocks::Q8($blocks) => $body,
            $crate::cpu::matrix::Blocks::Narrow($blocks, _) => $body,
            $crate::cpu::matrix::Blocks::Bf16($blocks) => $body,
            $crate::cpu::matrix::Blocks::F16($blocks) => $body,
            $crate::cpu::matrix::Blocks::F32($blocks) => $body,
        }
    };
}
pub(super) use with_blocks;

/// Both dimensions are padded with zeros to whole blocks.
pub struct Matrix {
    pub(super) blocks: Blocks,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// A panel's first half holds 16 gates and its second the values that they gate, so it yields 16 outputs.
    pub(super) gated: bool,
    /// By panel.
    pub(super) bias: Option<Vec<[f32; WIDTH]>>,
}

/// Consecutive rows of one part, and the first of the panel's outputs that they fill.
struct Run {
    part: usize,
    rows: Range<usize>,
    slot: usize,
}

impl Matrix {
    pub(super) fn load(cpu: &mut Cpu, spec: MatrixSpec<'_>) -> Result<Self, Error> {
        let (heights, inputs, dtype) = (spec.heights(), spec.parts[0].shape().1, spec.parts[0].dtype());
        let outputs = if spec.gated { heights[0] } else { heights.iter().sum() };
        let panels = outputs.div_ceil(if spec.gated { LANES } else { WIDTH });
        let runs: Vec<_> = (0..panels).map(|panel| runs(&heights, spec.gated, panel)).collect();

        let uniform = spec.parts.iter().all(|part| part.dtype() == dtype);
        let blocks = match dtype {
            _ if spec.quantize => Blocks::Q8(pack(cpu, &spec, &runs, None)?),
            Dtype::Bf16 if uniform => match survey(cpu, &spec, &runs)? {
                Some(restorer) => Blocks::Narrow(pack(cpu, &spec, &runs, Some(&restorer))?, restorer),
                None => Blocks::Bf16(pack(cpu, &spec, &runs, None)?),
            },
            Dtype::F16 if uniform => Blocks::F16(pack(cpu, &spec, &runs, None)?),
            _ => Blocks::F32(pack(cpu, &spec, &runs, None)?),
        };
        let bias = spec.bias.map(|bias| {
            let mut packed = vec![[0.0; WIDTH]; panels];
            for (packed, runs) in packed.iter_mut().zip(&runs) {
                for Run { part, rows, slot } in runs {
                    let of_part = &bias[heights[..*part].iter().sum()..];
                    packed[*slot..][..rows.len()].copy_from_slice(&of_part[rows.clone()]);
                }
            }
            packed
        });
        Ok(Self { blocks, inputs, outputs, gated: spec.gated, bias })
    }

    /// The weights of one output.
    pub(super) fn unpack(&self, output: usize, out: &mut [f32]) {
        assert!(!self.gated && output < self.outputs && out.len() == self.inputs);
        let first = output / WIDTH * self.inputs.div_ceil(DEPTH);
        with_blocks!(self, blocks => {
            for (input, out) in out.iter_mut().enumerate() {
                *out = blocks[first + input / DEPTH].get(output % WIDTH, input % DEPTH);
            }
        });
        if let Blocks::Narrow(_, restorer) = &self.blocks {
            restorer.restore_weights(output / WIDTH, output % WIDTH, out);
        }
    }
}

fn runs(heights: &[usize], gated: bool, panel: usize) -> Vec<Run> {
    if gated {
        let rows = panel * LANES..heights[0].min((panel + 1) * LANES);
        return (0..2).map(|part| Run { part, rows: rows.clone(), slot: part * LANES }).collect();
    }
    let (mut runs, mut above) = (Vec::new(), 0);
    for (part, height) in heights.iter().enumerate() {
        let (start, end) = (above.max(panel * WIDTH), (above + height).min((panel + 1) * WIDTH));
        if start < end {
            runs.push(Run { part, rows: start - above..end - above, slot: start % WIDTH });
        }
        above += height;
    }
    runs
}

/// Calls `visit` with each panel's index and `size` items of `out`, a run's first slot, and that run's rows.
fn read_panels<T: Send>(
    pool: &mut Pool,
    spec: &MatrixSpec<'_>,
    runs: &[Vec<Run>],
    (out, size): (&mut [T], usize),
    visit: impl Fn(usize, &mut [T], usize, &mut [f32]) + Sync,
) -> Result<(), Error> {
    let failure = OnceLock::new();
    pool.for_chunks(out, size, |index, out| {
        for run in &runs[index] {
            let mut rows = vec![0.0; run.rows.len() * spec.parts[0].shape().1];
            match spec.parts[run.part].read(run.rows.start, &mut rows) {
                Ok(()) => visit(index, out, run.slot, &mut rows),
                Err(error) => _ = failure.set(error),
            }
        }
    });
    failure.into_inner().map_or(Ok(()), |error| Err(error.into()))
}

fn survey(cpu: &mut Cpu, spec: &MatrixSpec<'_>, runs: &[Vec<Run>]) -> Result<Option<Restorer>, Error> {
    let (inputs, isa, mut surveys) = (spec.parts[0].shape().1, cpu.isa, vec![Survey::default(); runs.len()]);
    read_panels(&mut cpu.pool, spec, runs, (&mut surveys, 1), |_, survey, first, rows| {
        dispatch!(isa, _simd => for (slot, row) in (first..).zip(rows.chunks(inputs)) {
            survey[0].add(slot, row);
        });
    })?;
    Ok(Restorer::new(surveys, runs.len() * WIDTH * inputs))
}

fn pack<B: Block>(
    cpu: &mut Cpu,
    spec: &MatrixSpec<'_>,
    runs: &[Vec<Run>],
    restorer: Option<&Restorer>,
) -> Result<Buffer<B>, Error> {
    let (inputs, isa) = (spec.parts[0].shape().1, cpu.isa);
    let mut blocks = cpu.arena.allocate::<B>(runs.len() * inputs.div_ceil(DEPTH))?;
    read_panels(&mut cpu.pool, spec, runs, (&mut blocks, inputs.div_ceil(DEPTH)), |index, panel, first, rows| {
        dispatch!(isa, _simd => {
            if let Some(restorer) = restorer {
                (first..).zip(rows.chunks_mut(inputs)).for_each(|(slot, row)| restorer.prepare(index, slot, row));
            }
            for (index, block) in panel.iter_mut().enumerate() {
                for (slot, row) in (first..).zip(rows.chunks(inputs)) {
                    block.set(slot, &padded(row, index));
                }
            }
        });
    })?;
    Ok(blocks)
}

/// The values of `row` that block number `block` multiplies.
#[inline(always)]
pub(super) fn padded(row: &[f32], block: usize) -> [f32; DEPTH] {
    let rest = &row[block * DEPTH..];
    rest.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0.0)))
}
