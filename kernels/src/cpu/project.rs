//! The product of activations and a packed matrix.
//!
//! A task takes one panel and passes over it once for each group of rows, so the weights come from memory only once.
#![expect(clippy::needless_range_loop, reason = "counted loops over register tiles unroll reliably")]

use super::format::{Block, DEPTH, Panel, WIDTH};
use super::math::silu;
use super::matrix::{Matrix, Section, padded, with_blocks};
use super::pool::Disjoint;
use super::simd::{Isa, LANES, Simd, dispatch, prefetch};
use super::{Cpu, Rows};
use crate::Write;

const MAX_GROUP_ROWS: usize = 8;
const CACHE_LINE: usize = 64;

/// How far the prefetches of a single pass run ahead of its reads.
const PREFETCH_BYTES: usize = 4096;
const SCALES_AHEAD: usize = 8;

/// A section, and the rows of the output that it gives.
pub struct Product<'a> {
    pub section: &'a Section,
    pub places: &'a [u32],
}

/// A product, with its rows in groups of nearly equal size, since a small one would use the processor badly.
struct Job<'a> {
    product: Product<'a>,
    group_rows: usize,
    /// Where its prepared inputs lie, and the words of each row there.
    start: usize,
    row_words: usize,
    /// The groups and the panels of all jobs up to and with this one.
    ends: [usize; 2],
}

pub fn project(cpu: &mut Cpu, input: &Rows, matrix: &Matrix, write: Write, out: &mut Rows) {
    assert!(input.width == matrix.inputs && out.width == matrix.outputs);
    assert!(write == Write::Replace || out.length == input.length);
    let places = &(0..input.length as u32).collect::<Vec<_>>();
    let products = matrix.sections.iter().map(|section| Product { section, places });
    run(cpu, input.values(), 1, products, write, out.resize(input.length), matrix.outputs);
}

/// Row i of `out`, which is `width` wide, comes from row `i / sharing` of `input`. No two products give the same values.
pub fn run<'a>(
    cpu: &mut Cpu,
    input: &[f32],
    sharing: usize,
    products: impl Iterator<Item = Product<'a>>,
    write: Write,
    out: &mut [f32],
    width: usize,
) {
    fn input_words<B: Block>(_: &[B]) -> usize {
        size_of::<B::Input>() / size_of::<u32>()
    }
    let (isa, out, mut words, mut ends) = (cpu.isa, Disjoint::new(out), 0, [0; 2]);
    let most_rows = dispatch!(isa, simd => max_group_rows(simd));
    let job = |product: Product<'a>| {
        let (section, rows, start) = (product.section, product.places.len(), words);
        let row_words = section.inputs.div_ceil(DEPTH) * with_blocks!(section, blocks => input_words(blocks));
        let group_rows = rows.div_ceil(rows.div_ceil(most_rows));
        words += rows * row_words;
        ends = [ends[0] + rows.div_ceil(group_rows), ends[1] + section.outputs.len().div_ceil(section.yields())];
        Job { product, group_rows, start, row_words, ends }
    };
    let jobs: Vec<_> = products.filter(|product| !product.places.is_empty()).map(job).collect();
    let find = |kind: usize, task: usize| {
        let index = jobs.partition_point(|job| job.ends[kind] <= task);
        (&jobs[index], task - index.checked_sub(1).map_or(0, |before| jobs[before].ends[kind]))
    };
    let row = |job: &Job, place: u32| {
        let inputs = job.product.section.inputs;
        &input[place as usize / sharing * inputs..][..inputs]
    };

    let prepared = super::scratch::<u32>(&mut cpu.scratch, words);
    let room = Disjoint::new(prepared);
    let prepare_group = |task: usize| {
        let (job, group) = find(0, task);
        let places = job.product.places.chunks(job.group_rows).nth(group).expect("a group");
        let start = job.start + group * job.group_rows * job.row_words;
        // SAFETY: each group has a place of its own.
        let room = unsafe { room.slice(start..start + places.len() * job.row_words) };
        with_blocks!(job.product.section, blocks => prepare(isa, blocks, places, &|place| row(job, place), room));
    };
    // A few rows are too little to share out.
    if words <= 1 << 14 {
        (0..ends[0]).for_each(prepare_group)
    } else {
        cpu.pool.run(ends[0], prepare_group)
    }

    let prepared = &*prepared;
    cpu.pool.run(ends[1], |task| {
        let (job, index) = find(1, task);
        let Product { section, places } = job.product;
        let first = section.outputs.start + index * section.yields();
        let columns = first..section.outputs.end.min(first + section.yields());
        let deliver = |group: usize, sums: &mut [[f32; WIDTH]]| {
            dispatch!(isa, _simd => for (&place, sums) in places[group * job.group_rows..].iter().zip(sums) {
                if let Some(restorer) = &section.restorer {
                    restorer.restore_sums(index, row(job, place), sums);
                }
                let at = place as usize * width;
                // SAFETY: only this task writes these columns of these rows, one row at a time.
                finish(section, index, sums, write, unsafe { out.slice(at + columns.start..at + columns.end) });
            });
        };
        let inputs = &prepared[job.start..][..places.len() * job.row_words];
        with_blocks!(section, blocks => pass(isa, section.panel(blocks, index), inputs, job.group_rows, &deliver));
    });
}

/// Puts a group's rows in the form and the order that blocks like these take.
fn prepare<'a, B: Block>(isa: Isa, _: &[B], places: &[u32], row: &dyn Fn(u32) -> &'a [f32], room: &mut [u32]) {
    let (inputs, height) = (bytemuck::cast_slice_mut::<_, B::Input>(room), places.len());
    dispatch!(isa, _simd => for (r, &place) in places.iter().enumerate() {
        let row = row(place);
        for block in 0..row.len().div_ceil(DEPTH) {
            inputs[block * height + r] = B::input(&padded(row, block));
        }
    });
}

/// Takes each group of rows through a panel, and hands its sums to `deliver`.
fn pass<B: Block>(
    isa: Isa,
    panel: Panel<'_, B>,
    inputs: &[u32],
    group_rows: usize,
    deliver: &dyn Fn(usize, &mut [[f32; WIDTH]]),
) {
    let (inputs, depth) = (bytemuck::cast_slice::<_, B::Input>(inputs), panel.blocks.len());
    let (groups, mut sums) = (inputs.chunks(group_rows * depth), [[0.0; WIDTH]; MAX_GROUP_ROWS]);
    let count = groups.len();
    dispatch!(isa, simd => {
        let unfolds = if B::FEW_ROWS_ONLY { inputs.len() > few_rows(simd) * depth } else { count > 2 };
        let unfolded = if unfolds { Some(B::unfold(simd, panel)) } else { None };
        for (group, inputs) in groups.enumerate() {
            let sums = &mut sums[..inputs.len() / depth];
            let ahead = |part, parts| Lookahead::new(panel.blocks, group * parts + part, count * parts, unfolds);
            match &unfolded {
                Some(blocks) => multiply(simd, Panel { blocks, scales: panel.scales, shift: panel.shift }, inputs, ahead, sums),
                None => multiply(simd, panel, inputs, ahead, sums),
            }
            deliver(group, sums);
        }
    });
}

/// How many rows a block that is [`Block::FEW_ROWS_ONLY`] takes.
#[inline(always)]
fn few_rows<S: Simd>(_: S) -> usize {
    if S::MANY_REGISTERS { 4 } else { 2 }
}

#[inline(always)]
fn max_group_rows<S: Simd>(_: S) -> usize {
    if S::MANY_REGISTERS { MAX_GROUP_ROWS } else { 5 }
}

#[inline(always)]
fn finish(section: &Section, panel: usize, sums: &mut [f32; WIDTH], write: Write, out: &mut [f32]) {
    if let Some(bias) = &section.bias {
        for (sum, bias) in sums.iter_mut().zip(bias[panel]) {
            *sum += bias;
        }
    }
    if section.gated {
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
    fn new<B>(panel: &[B], pass: usize, passes: usize, unfolded: bool) -> Self {
        let stride = size_of::<B>().div_ceil(passes);
        let ahead =
            if passes == 1 && !unfolded { PREFETCH_BYTES } else { size_of_val(panel) + pass * stride * panel.len() };
        Self { start: panel.as_ptr().cast::<u8>().wrapping_add(ahead), stride }
    }
}

/// Picks the tile that fits the rows and the registers. `ahead(i, n)` is for the i-th of the n passes that it makes.
#[inline(always)]
fn multiply<S: Simd, B: Block>(
    simd: S,
    panel: Panel<'_, B>,
    inputs: &[B::Input],
    ahead: impl Fn(usize, usize) -> Lookahead,
    sums: &mut [[f32; WIDTH]],
) {
    macro_rules! tiles {
        ($($rows:literal)*) => {
            match sums.len() {
                $($rows if const { $rows <= 2 || (S::MANY_REGISTERS && ($rows <= 4 || !B::FEW_ROWS_ONLY)) } => {
                    tile::<S, B, $rows, 2, 0>(simd, panel, inputs, ahead(0, 1), sums);
                }
                $rows if const { $rows <= 5 && !S::MANY_REGISTERS && !B::FEW_ROWS_ONLY } => {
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
    panel: Panel<'_, B>,
    inputs: &[B::Input],
    ahead: Lookahead,
    out: &mut [[f32; WIDTH]],
) {
    simd.enable(
        #[inline(always)]
        move || {
            // Enough prefetches to reach every line: some at each of a block's 16 paces, and then those left over.
            let lines = if B::IS_TRANSIENT { ahead.stride } else { size_of::<B>() }.div_ceil(CACHE_LINE);
            let per_pace = if B::IS_TRANSIENT { 0 } else { lines / 16 };
            let gap = ahead.stride / lines;
            let mut next = ahead.start;
            let mut sums = [[simd.splat(0.0); H]; R];
            for (index, (block, inputs)) in panel.blocks.iter().zip(inputs.as_chunks::<R>().0).enumerate() {
                let shared = panel.shared(index);
                (0..B::SHARED).for_each(|line| prefetch(shared.as_ptr().wrapping_add(SCALES_AHEAD + line).cast()));
                block.accumulate(simd, shared, inputs, FIRST, &mut sums, |pace| {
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
