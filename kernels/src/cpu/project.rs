//! The product of activations and a packed matrix.
//!
//! A task takes one panel and passes over it once for each group of rows, so the weights come from memory only once.
#![expect(clippy::needless_range_loop, reason = "counted loops over register tiles unroll reliably")]

use super::format::{Block, DEPTH, WIDTH};
use super::math::silu;
use super::matrix::{Blocks, Matrix, padded};
use super::pool::Disjoint;
use super::simd::{LANES, Simd, dispatch, prefetch};
use super::{Cpu, Rows};
use crate::Write;

const MAX_GROUP_ROWS: usize = 8;
const CACHE_LINE: usize = 64;

/// How far the prefetches of a single pass run ahead of its reads.
const PREFETCH_BYTES: usize = 4096;

pub fn project<B: Block>(cpu: &mut Cpu, input: &Rows, matrix: &Matrix, blocks: &[B], write: Write, out: &mut Rows) {
    assert!(input.width == matrix.inputs && out.width == matrix.outputs);
    assert!(write == Write::Replace || out.length == input.length);
    let (rows, depth, isa) = (input.length, matrix.inputs.div_ceil(DEPTH), cpu.isa);
    let out = Disjoint::new(out.resize(rows));
    if rows == 0 {
        return;
    }
    // Groups of nearly equal size, since a small one would use the processor badly.
    let groups = rows.div_ceil(dispatch!(isa, simd => max_group_rows(simd)));
    let group_rows = rows.div_ceil(groups);

    let inputs = super::scratch::<B::Input>(&mut cpu.scratch, rows * depth);
    cpu.pool.for_chunks(inputs, group_rows * depth, |group, inputs| {
        let height = inputs.len() / depth;
        dispatch!(isa, _simd => for r in 0..height {
            let row = input.row(group * group_rows + r);
            for block in 0..depth {
                inputs[block * height + r] = B::input(&padded(row, block));
            }
        });
    });

    let inputs = &*inputs;
    cpu.pool.run(blocks.len() / depth, |index| {
        let panel = &blocks[index * depth..][..depth];
        let yields = if matrix.gated { LANES } else { WIDTH };
        let columns = index * yields..matrix.outputs.min((index + 1) * yields);
        let mut sums = [[0.0; WIDTH]; MAX_GROUP_ROWS];
        dispatch!(isa, simd => {
            let unfolded = if groups > 2 { Some(B::unfold(panel)) } else { None };
            for (group, inputs) in inputs.chunks(group_rows * depth).enumerate() {
                let sums = &mut sums[..inputs.len() / depth];
                let ahead = |part, parts| Lookahead::new(panel, group * parts + part, groups * parts);
                match &unfolded {
                    Some(unfolded) => multiply(simd, unfolded, inputs, ahead, sums),
                    None => multiply(simd, panel, inputs, ahead, sums),
                }
                for (row, sums) in (group * group_rows..).zip(sums) {
                    if let Blocks::Narrow(_, restorer) = &matrix.blocks {
                        restorer.restore_sums(index, input.row(row), sums);
                    }
                    let at = row * matrix.outputs;
                    // SAFETY: only this task writes these columns, one row at a time.
                    finish(matrix, index, sums, write, unsafe { out.slice(at + columns.start..at + columns.end) });
                }
            }
        });
    });
}

#[inline(always)]
fn max_group_rows<S: Simd>(_: S) -> usize {
    if S::MANY_REGISTERS { MAX_GROUP_ROWS } else { 5 }
}

#[inline(always)]
fn finish(matrix: &Matrix, panel: usize, sums: &mut [f32; WIDTH], write: Write, out: &mut [f32]) {
    if let Some(bias) = &matrix.bias {
        for (sum, bias) in sums.iter_mut().zip(bias[panel]) {
            *sum += bias;
        }
    }
    if matrix.gated {
        for lane in 0..LANES {
            sums[lane] = silu(sums[lane]) * sums[lane + LANES];
        }
    }
    for (out, &sum) in out.iter_mut().zip(&*sums) {
        *out = if write == Write::Add { *out + sum } else { sum };
    }
}

/// The addresses that one pass prefetches: from `start`, evenly, `stride` bytes for each block that it reads.
#[derive(Clone, Copy)]
struct Lookahead {
    start: *const u8,
    stride: usize,
}

impl Lookahead {
    /// A lone pass runs just ahead of itself. Several share out the next panel, so that memory is never left idle.
    #[inline(always)]
    fn new<B>(panel: &[B], pass: usize, passes: usize) -> Self {
        let stride = size_of::<B>().div_ceil(passes);
        let ahead = if passes == 1 { PREFETCH_BYTES } else { size_of_val(panel) + pass * stride * panel.len() };
        Self { start: panel.as_ptr().cast::<u8>().wrapping_add(ahead), stride }
    }
}

/// Picks the tile that fits the rows and the registers. `ahead(i, n)` is for the i-th of the n passes that it makes.
#[inline(always)]
fn multiply<S: Simd, B: Block>(
    simd: S,
    panel: &[B],
    inputs: &[B::Input],
    ahead: impl Fn(usize, usize) -> Lookahead,
    sums: &mut [[f32; WIDTH]],
) {
    macro_rules! tiles {
        ($($rows:literal)*) => {
            match sums.len() {
                $($rows if const { S::MANY_REGISTERS || $rows <= 2 } => {
                    tile::<S, B, $rows, 2, 0>(simd, panel, inputs, ahead(0, 1), sums);
                }
                $rows if const { $rows <= 5 } => {
                    tile::<S, B, $rows, 1, 0>(simd, panel, inputs, ahead(0, 2), sums);
                    tile::<S, B, $rows, 1, 1>(simd, panel, inputs, ahead(1, 2), sums);
                })*
                rows => unreachable!("a group of {rows} rows"),
            }
        };
    }
    tiles!(1 2 3 4 5 6 7 8);
}

/// The products of `R` rows with `H` halves of a panel, from half `FIRST`.
#[inline(never)]
fn tile<S: Simd, B: Block, const R: usize, const H: usize, const FIRST: usize>(
    simd: S,
    panel: &[B],
    inputs: &[B::Input],
    ahead: Lookahead,
    out: &mut [[f32; WIDTH]],
) {
    simd.enable(
        #[inline(always)]
        move || {
            // Enough prefetches to reach every line: some at each of a block's 16 paces, and then those left over.
            let lines = size_of::<B>() / CACHE_LINE;
            let per_pace = lines / 16;
            let gap = ahead.stride / lines;
            let mut next = ahead.start;
            let mut sums = [[simd.splat(0.0); H]; R];
            for (block, inputs) in panel.iter().zip(inputs.as_chunks::<R>().0) {
                block.accumulate(simd, inputs, FIRST, &mut sums, |pace| {
                    (0..per_pace).for_each(|line| prefetch(next.wrapping_add((pace * per_pace + line) * gap)));
                });
                (16 * per_pace..lines).for_each(|line| prefetch(next.wrapping_add(line * gap)));
                next = next.wrapping_add(ahead.stride);
            }
            for r in 0..R {
                for h in 0..H {
                    out[r].as_chunks_mut().0[FIRST + h] = simd.store(sums[r][h]);
                }
            }
        },
    );
}
