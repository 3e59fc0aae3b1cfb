//! Activations, and the operations that take them a row at a time.

use super::Cuda;
use super::arguments::{AddNorm, Concat, CopyRows, Operand, Ptr, ROW_THREADS, Scale, Scatter, int};
use super::driver::{Kernel, Memory, Module};
use super::nccl::Collective;
use super::queue::Op;
use crate::{Error, Norm, Write};

pub struct Rows {
    pub(super) memory: Memory<f32>,
    pub(super) width: usize,
    pub(super) length: usize,
    /// As [`crate::Backend::transient_rows`] has it.
    pub(super) is_transient: bool,
}

impl Rows {
    pub(super) fn ptr(&self) -> Ptr<f32> {
        self.memory.ptr()
    }

    pub(super) fn values(&self) -> usize {
        self.length * self.width
    }

    pub(super) fn resize(&mut self, length: usize) -> Ptr<f32> {
        self.length = length;
        assert!(self.values() <= self.memory.length, "more rows than there is room for");
        self.ptr()
    }
}

pub struct RowKernels {
    copy_rows: Kernel,
    scatter: Kernel,
    concat: Kernel,
    scale: Kernel,
    add_norm: Kernel,
}

impl RowKernels {
    pub fn new(module: &Module) -> Result<Self, Error> {
        Ok(Self {
            copy_rows: module.kernel("copy_rows", ROW_THREADS, 0)?,
            scatter: module.kernel("scatter", ROW_THREADS, 0)?,
            concat: module.kernel("concat", ROW_THREADS, 0)?,
            scale: module.kernel("scale", ROW_THREADS, 0)?,
            add_norm: module.kernel("add_norm", ROW_THREADS, 4 * ROW_THREADS / 32)?,
        })
    }
}

pub fn copy_rows(gpu: &mut Cuda, from: &Rows, pairs: &[(usize, usize)], length: usize, out: &mut Rows) {
    assert!(from.width == out.width && pairs.iter().all(|&(source, target)| source < from.length && target < length));
    let table: Vec<_> = pairs.iter().flat_map(|&(source, target)| [source as u32, target as u32]).collect();
    gpu.queue.make_room(4 * table.len());
    let to = out.resize(length);
    let width = int(from.width);
    let arguments = CopyRows { from: from.ptr(), to, pairs: gpu.queue.table(&table), width, spare: 0 };
    gpu.queue.launch(gpu.row_kernels.copy_rows, [pairs.len(), 1, 1], arguments);
}

pub fn scatter(gpu: &mut Cuda, from: &Rows, pieces: usize, first: usize, stride: usize, out: &mut Rows) {
    let piece = from.width / pieces;
    assert!(piece * pieces == from.width && first + (pieces - 1) * stride + piece <= out.width);
    let to = out.resize(from.length).skip(first);
    let [piece, stride, width] = [piece, stride, out.width].map(int);
    let arguments = Scatter { from: from.ptr(), to, piece, stride, width, spare: 0 };
    gpu.queue.launch(gpu.row_kernels.scatter, [from.length, pieces, 1], arguments);
}

fn left_only(left: &Rows) -> Concat {
    Concat { left: left.ptr(), left_width: int(left.width), ..Concat::default() }
}

pub fn concat(gpu: &mut Cuda, left: &Rows, right: &Rows, out: &mut Rows) {
    assert!(left.length == right.length && out.width == left.width + right.width);
    let out = out.resize(left.length);
    let arguments = Concat { right: right.ptr(), right_width: int(right.width), out, ..left_only(left) };
    gpu.queue.launch_emitter(gpu.row_kernels.concat, [left.length, 1, 1], arguments, out);
}

/// Rounds rows for a matrix kernel, which takes them `width` at a time, when the kernel that wrote them couldn't.
pub fn narrow(gpu: &mut Cuda, rows: &Rows, width: usize, operand: Operand) {
    let arguments = Concat { operand, left_width: int(width), ..left_only(rows) };
    gpu.queue.launch(gpu.row_kernels.concat, [rows.values() / width, 1, 1], arguments);
}

pub fn scale(gpu: &mut Cuda, input: &Rows, factor: f32, write: Write, out: &mut Rows) {
    assert!(input.width == out.width && (write == Write::Replace || input.length == out.length));
    let add = (write == Write::Add).into();
    let arguments =
        Scale { from: input.ptr(), to: out.resize(input.length), width: int(input.width), add, factor, spare: 0 };
    gpu.queue.launch(gpu.row_kernels.scale, [input.length, 1, 1], arguments);
}

fn neither(residual: &Rows) -> AddNorm {
    AddNorm { residual: residual.ptr(), rows: int(residual.length), width: int(residual.width), ..AddNorm::default() }
}

pub fn rms_norm(gpu: &mut Cuda, input: &Rows, norm: &Norm<Cuda>, out: &mut Rows) {
    assert!(input.width == out.width && input.width == norm.weight.length);
    let kernel = gpu.row_kernels.add_norm;
    let out = out.resize(input.length);
    let is_its_sum =
        |last: &AddNorm| (last.residual.0, last.rows, last.weight.0) == (input.ptr().0, int(input.length), 0);
    let sum = gpu.queue.last(kernel).filter(is_its_sum).inspect(|_| gpu.queue.pop()).unwrap_or(neither(input));
    let arguments = AddNorm { weight: norm.weight.ptr(), epsilon: norm.epsilon, out, ..sum };
    gpu.queue.launch_emitter(kernel, [input.length, 1, 1], arguments, out);
}

/// Whether to sum by slices, which takes a second collective. A rank then receives `2 (n - 1) / n` parts, not `n - 1`.
fn is_worth_slicing(part: &Rows, shards: usize) -> bool {
    /// About what NVLink moves in the time that a collective takes to start. It is an estimate.
    const LEAST_SAVED_BYTES: usize = 2 << 20;
    let saved_bytes = 4 * part.values() * (shards - 1) * shards.saturating_sub(2) / shards;
    // Slices stay aligned to 16 bytes.
    saved_bytes >= LEAST_SAVED_BYTES && part.width.is_multiple_of(4 * shards)
}

/// Each value of `out`, which is the same on every rank, gets the parts added in rank order, whichever rank does it.
pub fn add_parts(gpu: &mut Cuda, part: &Rows, out: &Rows) {
    let shards = gpu.shards();
    let parts = gpu.scratch.ptr();
    let count = part.values();
    assert!((part.width, part.length) == (out.width, out.length) && shards * count <= gpu.scratch.length);
    let kernel = gpu.row_kernels.add_norm;
    let grid = [out.length, 1, 1];
    let sum = AddNorm { parts, shards: int(shards), ..neither(out) };
    if is_worth_slicing(part, shards) {
        // A sum doesn't care where rows end, so a slice is taken as shorter rows, and any number of rows divides evenly.
        let count = count / shards;
        let rank = gpu.queue.member.as_ref().map_or(0, |member| member.rank);
        let slice = out.ptr().skip(rank * count);
        gpu.queue.push(Op::Collective(Collective::AllToAll { from: part.ptr().0, to: parts.0, count }));
        gpu.queue.launch(kernel, grid, AddNorm { residual: slice, width: int(out.width / shards), ..sum });
        gpu.queue.push(Op::Collective(Collective::AllGather { from: slice.0, to: out.ptr().0, count }));
    } else if count > 0 {
        gpu.queue.push(Op::Collective(Collective::AllGather { from: part.ptr().0, to: parts.0, count }));
        gpu.queue.launch(kernel, grid, sum);
    }
}
