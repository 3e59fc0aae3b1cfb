//! The product of activations and a packed matrix.
//!
//! A task takes one panel and passes over it once for each group of rows, so the weights come from memory only once.

use std::borrow::Cow;

use super::format::{Block, DEPTH, WIDTH};
use super::isa::{Isa, dispatch};
use super::math::{clamped_gate, gelu_tanh, silu};
use super::matrix::{Matrix, Section, padded, with_blocks};
use super::panel::{Lookahead, Panel};
use super::pool::Disjoint;
use super::simd::{LANES, Simd, keep_in_order, prefetch, prefetch_to_write};
use super::{Cpu, Rows};
use crate::{Activation, Write};

const MAX_GROUP_ROWS: usize = 8;

/// How many rows a block that is [`Block::FEW_ROWS_ONLY`] takes.
const FEW_ROWS: usize = 4;

/// With so few weights, activations cost more to pass between cores than weights do to read again. So each thread takes
/// rows of its own, at least so many.
const SMALL_MATRIX: usize = 3 << 20;
const SLAB_ROWS: usize = 96;

/// In vectors.
const SCALES_AHEAD: usize = 8;

/// A section, and the rows of the output that it gives.
pub struct Product<'a> {
    pub section: &'a Section,
    pub places: &'a [u32],
}

/// A product, with its rows in groups of nearly equal size, since a small one would use the processor badly.
struct Projection<'a> {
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
    let slabs = if matrix.inputs * matrix.outputs <= SMALL_MATRIX { input.length / SLAB_ROWS } else { 1 };
    let slabs = places.chunks(input.length.div_ceil(slabs.clamp(1, cpu.pool.threads())).max(1));
    let products = slabs.flat_map(|places| matrix.sections.iter().map(move |section| Product { section, places }));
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
    let isa = cpu.isa;
    let address = out.as_ptr().addr();
    let out = Disjoint::new(out);
    let mut words = 0;
    let mut ends = [0; 2];
    let job = |product: Product<'a>| {
        let section = product.section;
        let rows = product.places.len();
        let start = words;
        let (input_words, most_rows) = with_blocks!(section, blocks => input_shape(isa, blocks, rows));
        let row_words = section.depth * input_words;
        let group_rows = rows.div_ceil(rows.div_ceil(most_rows));
        words += rows * row_words;
        ends = [ends[0] + rows.div_ceil(group_rows), ends[1] + section.outputs.len().div_ceil(section.yields())];
        Projection { product, group_rows, start, row_words, ends }
    };
    let jobs: Vec<_> = products.filter(|product| !product.places.is_empty()).map(job).collect();
    let find = |kind: usize, task: usize| {
        let index = jobs.partition_point(|job| job.ends[kind] <= task);
        (&jobs[index], task - index.checked_sub(1).map_or(0, |before| jobs[before].ends[kind]))
    };
    let row = |job: &Projection, place: u32| {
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
        let row = |place| job.product.section.arranged(row(job, place));
        with_blocks!(job.product.section, blocks => prepare(isa, blocks, places, &row, room));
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
            // Where the next group's sums will go.
            for &place in places.iter().skip((group + 1) * job.group_rows).take(job.group_rows) {
                for column in columns.clone().step_by(LANES) {
                    prefetch_to_write(std::ptr::without_provenance(
                        address + size_of::<f32>() * (place as usize * width + column),
                    ));
                }
            }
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

/// For blocks like these: the words of one row's input to each, and the most of `rows` that go in a group.
fn input_shape<B: Block>(isa: Isa, _: &[B], rows: usize) -> (usize, usize) {
    let is_few = B::FEW_ROWS_ONLY && rows <= FEW_ROWS;
    (size_of::<B::Input>() / size_of::<u32>(), dispatch!(isa, simd => max_group_rows(simd, is_few)))
}

/// Puts a group's rows in the form and the order that blocks like these take.
fn prepare<'a, B: Block>(isa: Isa, _: &[B], places: &[u32], row: &dyn Fn(u32) -> Cow<'a, [f32]>, room: &mut [u32]) {
    let inputs = bytemuck::cast_slice_mut::<_, B::Input>(room);
    let height = places.len();
    dispatch!(isa, simd => for (r, &place) in places.iter().enumerate() {
        let row = &*row(place);
        let whole = row.as_chunks::<DEPTH>().0;
        let last = padded(row, whole.len());
        for block in 0..row.len().div_ceil(DEPTH) {
            inputs[block * height + r] = B::input(simd, whole.get(block).unwrap_or(&last));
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
    if const { B::ALWAYS_UNFOLDS } {
        let blocks = dispatch!(isa, simd => B::unfold(simd, panel)).expect("it has another form");
        return pass(isa, panel.with(&blocks), inputs, group_rows, deliver);
    }
    let inputs = bytemuck::cast_slice::<_, B::Input>(inputs);
    let depth = panel.depth;
    let groups = inputs.chunks(group_rows * depth);
    let mut sums = [[0.0; WIDTH]; MAX_GROUP_ROWS];
    let count = groups.len();
    dispatch!(isa, simd => {
        let unfolds = if B::FEW_ROWS_ONLY { inputs.len() > FEW_ROWS * depth } else { count > 2 };
        let unfolded = if unfolds { B::unfold(simd, panel) } else { None };
        for (group, inputs) in groups.enumerate() {
            let sums = &mut sums[..inputs.len() / depth];
            let ahead = panel.lookahead(group, count, unfolded.is_some());
            match &unfolded {
                Some(blocks) => multiply(simd, panel.with(blocks), inputs, ahead, sums),
                None => multiply(simd, panel, inputs, ahead, sums),
            }
            deliver(group, sums);
        }
    });
}

#[inline(always)]
fn max_group_rows<S: Simd>(_: S, is_few: bool) -> usize {
    match (S::MANY_REGISTERS, is_few) {
        _ if S::ONE_ROW_ONLY => 1,
        (true, _) => MAX_GROUP_ROWS,
        (false, true) => 2,
        (false, false) => 6,
    }
}

#[inline(always)]
fn finish(section: &Section, panel: usize, sums: &mut [f32; WIDTH], write: Write, out: &mut [f32]) {
    if let Some(bias) = &section.bias {
        for (sum, bias) in sums.iter_mut().zip(bias[panel]) {
            *sum += bias;
        }
    }
    match section.gate {
        Some(Activation::Silu) => {
            for lane in 0..LANES {
                sums[lane] = silu(sums[lane]) * sums[lane + LANES];
            }
        }
        Some(Activation::GeluTanh) => {
            for lane in 0..LANES {
                sums[lane] = gelu_tanh(sums[lane]) * sums[lane + LANES];
            }
        }
        Some(Activation::Clamped { limit, slope, shift }) => {
            for lane in 0..LANES {
                sums[lane] = clamped_gate(sums[lane], sums[lane + LANES], [limit, slope, shift]);
            }
        }
        Some(Activation::Gelu | Activation::Relu) => unreachable!("an activation that can't be fused"),
        None => {}
    }
    // Whole vectors apart from the rest, or a loop of unknown length would take one value at a time.
    let (vectors, rest) = out.as_chunks_mut::<LANES>();
    let whole = vectors.len() * LANES;
    for (out, sums) in vectors.iter_mut().zip(sums.as_chunks::<LANES>().0) {
        *out = if write == Write::Add { std::array::from_fn(|lane| out[lane] + sums[lane]) } else { *sums };
    }
    for (out, &sum) in rest.iter_mut().zip(&sums[whole..]) {
        *out = if write == Write::Add { *out + sum } else { sum };
    }
}

/// Picks the tile that fits the rows and the registers.
#[inline(always)]
fn multiply<S: Simd, B: Block>(
    simd: S,
    panel: Panel<'_, B>,
    inputs: &[B::Input],
    ahead: Lookahead,
    sums: &mut [[f32; WIDTH]],
) {
    macro_rules! tiles {
        ($($rows:literal)*) => {
            match sums.len() {
                $($rows if const { $rows == 1 || ($rows == 2 && !S::ONE_ROW_ONLY) || (S::MANY_REGISTERS && ($rows <= FEW_ROWS || !B::FEW_ROWS_ONLY)) } => {
                    fastest_tile::<S, B, $rows, 2, 1>(simd, panel, inputs, ahead, sums);
                }
                $rows if const { $rows <= 6 && !S::MANY_REGISTERS && !S::ONE_ROW_ONLY && !B::FEW_ROWS_ONLY } => {
                    fastest_tile::<S, B, $rows, 1, 2>(simd, panel, inputs, ahead, sums);
                })*
                rows => unreachable!("a group of {rows} rows"),
            }
        };
    }
    tiles!(1 2 3 4 5 6 7 8);
}

/// A [`tile`] with the instructions that suit it, of those that the processor has.
#[inline(always)]
fn fastest_tile<S: Simd, B: Block, const R: usize, const H: usize, const PARTS: usize>(
    simd: S,
    panel: Panel<'_, B>,
    inputs: &[B::Input],
    ahead: Lookahead,
    out: &mut [[f32; WIDTH]],
) {
    if const { B::FUSES && R > 1 }
        && let Some(fused) = simd.fused_across_rows()
    {
        return tile::<_, B, R, H, PARTS>(fused, &panel, inputs, &ahead, out);
    }
    // On x86-64, one or two rows wait for memory, and for the longer latency of a fused chain.
    if const { B::FUSES && (R > 2 || S::Fused::MULTIPLIES_BYTES) }
        && let Some(fused) = simd.fused()
    {
        return tile::<_, B, R, H, PARTS>(fused, &panel, inputs, &ahead, out);
    }
    tile::<S, B, R, H, PARTS>(simd, &panel, inputs, &ahead, out);
}

/// The products of `R` rows with a panel, each block of which is taken in `PARTS` parts of `H` halves.
#[inline(never)]
fn tile<S: Simd, B: Block, const R: usize, const H: usize, const PARTS: usize>(
    simd: S,
    panel: &Panel<'_, B>,
    inputs: &[B::Input],
    ahead: &Lookahead,
    out: &mut [[f32; WIDTH]],
) {
    simd.enable(
        #[inline(always)]
        move || {
            // These come by reference, since a copy in wide pieces would wait for all earlier stores to finish.
            let panel = *panel;
            let mut ahead = *ahead;
            // A part that is a whole block has too many prefetches to issue at once.
            let is_paced = PARTS == 1 && !B::IS_TRANSIENT;
            // This takes the choice out of the other tiles' loops.
            ahead.is_to_l1 &= R == 1;
            let mut sums = [[[simd.splat(0.0); H]; R]; PARTS];
            if PARTS > 1 {
                // They don't fit in registers. This keeps each in one place, or the compiler would copy them for every block.
                std::hint::black_box(&mut sums);
            }
            for (index, inputs) in inputs.as_chunks::<R>().0.iter().enumerate() {
                let block = panel.block(index);
                let shared = panel.shared(index);
                (0..B::SHARED).for_each(|line| prefetch(shared.as_ptr().wrapping_add(SCALES_AHEAD + line).cast()));
                macro_rules! parts {
                    ($($part:literal)*) => {$(
                        if let Some(sums) = sums.get_mut($part) {
                            if !is_paced {
                                ahead.fetch_lines($part, PARTS);
                            }
                            block.accumulate(simd, shared, inputs, $part * H, sums, |pace| {
                                if is_paced {
                                    ahead.fetch_pace::<B>(pace);
                                } else {
                                    keep_in_order();
                                }
                            });
                        }
                    )*};
                }
                // Written out, so that each part's half is a constant.
                parts!(0 1);
                if is_paced {
                    ahead.fetch_rest::<B>();
                }
                ahead.advance();
            }
            for r in 0..R {
                for half in 0..2 {
                    out[r].as_chunks_mut().0[half] = simd.store(sums[half / H][r][half % H]);
                }
            }
        },
    );
}
