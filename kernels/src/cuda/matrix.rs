//! Loading a matrix through a small pinned buffer, and choosing the kernel that multiplies by it.

use super::arguments::{
    DTYPE_F16, DTYPE_F32, Embed, Operand, PACK_THREADS, Pack, Packed, Project, Ptr, ROW_THREADS, SLICES, Vector, int,
};
use super::compile::{Format, Unit};
use super::driver::{Kernel, Memory};
use super::{Cuda, Rows, rows};
use crate::{Dtype, Error, MatrixSpec, WeightSource, Write};

/// Outputs of a tile, inputs of a step, and rows of a group, as formats.cuh has them.
const TILE: usize = 16;
const STEP: usize = 64;
const GROUP: usize = 8;

/// What one block of a `project` kernel takes.
struct Tiling {
    rows: usize,
    tiles: usize,
    threads: usize,
    /// Buffers of shared memory. Without any, the weights stream straight into registers.
    stages: usize,
}

const TILINGS: [Tiling; 5] = [
    Tiling { rows: 8, tiles: 1, threads: 32 * SLICES, stages: 0 },
    Tiling { rows: 16, tiles: 2, threads: 32 * SLICES, stages: 0 },
    Tiling { rows: 32, tiles: 2, threads: 32 * SLICES, stages: 0 },
    Tiling { rows: 64, tiles: 4, threads: 128, stages: 4 },
    Tiling { rows: 128, tiles: 8, threads: 256, stages: 3 },
];

impl Tiling {
    fn shared_bytes(&self, format: Format) -> usize {
        let vectors = match self.stages {
            0 => self.tiles * self.rows / GROUP * SLICES * 32,
            stages => stages * (self.tiles * step_vectors(format) + self.rows * STEP / 8),
        };
        vectors * size_of::<Vector>()
    }

    fn grid(&self, rows: usize, tiles: usize) -> [usize; 3] {
        [rows.div_ceil(self.rows), tiles.div_ceil(self.tiles), 1]
    }
}

fn step_vectors(format: Format) -> usize {
    if format == Format::Q8 { TILE * STEP / 32 * 34 / 16 } else { TILE * STEP * 2 / 16 }
}

/// The 16-bit values that an operand of `rows` rows takes.
pub fn operand_length(rows: usize, width: usize) -> usize {
    rows.next_multiple_of(GROUP) * width.next_multiple_of(STEP)
}

/// Both dimensions are padded with zeros to whole tiles and steps.
pub struct Matrix {
    vectors: Memory<Vector>,
    format: Format,
    tiles: usize,
    inputs: usize,
    outputs: usize,
    gated: bool,
    bias: Option<Memory<f32>>,
    embed: Kernel,
    /// One for each of [`TILINGS`].
    project: Vec<Kernel>,
}

/// Where a part's row goes among the tiles' rows. `offset` is where its first one does.
fn place(gated: bool, offset: usize, row: usize) -> usize {
    offset + if gated { row / 8 * TILE + row % 8 } else { row }
}

impl Matrix {
    pub(super) fn load(gpu: &mut Cuda, spec: MatrixSpec<'_>) -> Result<Self, Error> {
        let (heights, inputs, gated) = (spec.heights(), spec.parts[0].shape().1, spec.gated);
        let outputs = if gated { heights[0] } else { heights.iter().sum() };
        let tiles = outputs.div_ceil(if gated { TILE / 2 } else { TILE });
        if tiles > usize::from(u16::MAX) {
            return Err(Error::Unavailable(format!("a matrix with {outputs} outputs is too tall for the GPU kernels")));
        }
        let format = match spec.parts.iter().all(|part| part.dtype() == Dtype::F16) {
            _ if spec.quantize => Format::Q8,
            true => Format::F16,
            false => Format::Bf16,
        };
        let offset = |part: usize| if gated { part * TILE / 2 } else { heights[..part].iter().sum() };
        let bias = spec.bias.map(|bias| {
            let mut placed = vec![0.0; tiles * TILE];
            let rows = heights.iter().enumerate().flat_map(|(part, &height)| (0..height).map(move |row| (part, row)));
            rows.zip(bias).for_each(|((part, row), value)| placed[place(gated, offset(part), row)] = value);
            gpu.floats(&placed)
        });

        let vectors = Memory::new(&gpu.queue.stream, tiles * inputs.div_ceil(STEP) * step_vectors(format))?;
        let module = gpu.module(Unit::Matrix(format))?;
        let project = |tiling: &Tiling| {
            module.kernel(&format!("project_{}", tiling.rows), tiling.threads, tiling.shared_bytes(format))
        };
        let project = TILINGS.iter().map(project).collect::<Result<_, _>>()?;
        let (embed, pack) = (module.kernel("embed", ROW_THREADS, 0)?, module.kernel("pack", PACK_THREADS, 0)?);
        let matrix = Self { vectors, format, tiles, inputs, outputs, gated, bias: bias.transpose()?, embed, project };
        for (index, part) in spec.parts.iter().enumerate() {
            matrix.pack(gpu, pack, *part, offset(index))?;
        }
        gpu.needs.operand_widths.insert(inputs);
        Ok(matrix)
    }

    fn packed(&self) -> Packed {
        Packed { vectors: self.vectors.ptr(), tiles: int(self.tiles), steps: int(self.inputs.div_ceil(STEP)) }
    }

    fn pack(&self, gpu: &mut Cuda, kernel: Kernel, part: &dyn WeightSource, offset: usize) -> Result<(), Error> {
        let (dtype, bytes) = match part.dtype() {
            Dtype::Bf16 => (0, 2),
            Dtype::F16 => (DTYPE_F16, 2),
            Dtype::F32 => (DTYPE_F32, 4),
        };
        let (height, row_bytes) = (part.shape().0, bytes * self.inputs);
        let at_once = (super::LOAD_BYTES / row_bytes).max(1);
        for first in (0..height).step_by(at_once) {
            let rows = at_once.min(height - first);
            let source = gpu.send(rows * row_bytes, |bytes| part.read_bytes(first, bytes))?;
            let [dtype, inputs, first_row, offset, gated] =
                [dtype, self.inputs, first, offset, self.gated.into()].map(int);
            let arguments =
                Pack { matrix: self.packed(), source, dtype, inputs, rows: int(rows), first_row, offset, gated };
            let blocks = (rows * 2 * self.inputs.div_ceil(STEP)).div_ceil(PACK_THREADS);
            gpu.queue.stream.launch(kernel, [blocks as u32, 1, 1], bytemuck::cast_slice(&[arguments]))?;
        }
        Ok(())
    }
}

/// `indices` are tokens, or if there are `samples`, places in those.
pub fn embed(gpu: &mut Cuda, table: &Matrix, indices: &[u32], samples: Option<Ptr<u32>>, out: &mut Rows) {
    assert!(!table.gated && out.width == table.inputs);
    assert!(samples.is_some() || indices.iter().all(|&token| (token as usize) < table.outputs));
    gpu.queue.make_room(size_of_val(indices));
    let (count, width, samples) = (indices.len(), int(out.width), samples.unwrap_or_default());
    let (matrix, indices, out) = (table.packed(), gpu.queue.table(indices), out.resize(count));
    gpu.queue.launch(table.embed, [count, 1, 1], Embed { matrix, indices, samples, out, width, spare: 0 });
}

pub fn project(gpu: &mut Cuda, input: &Rows, matrix: &Matrix, write: Write, out: &mut Rows) {
    assert!(input.width == matrix.inputs && out.width == matrix.outputs);
    assert!(write == Write::Replace || out.length == input.length);
    let (rows, packed, buffer) = (input.length, matrix.packed(), &gpu.operands[&matrix.inputs]);
    assert!(operand_length(rows, input.width) <= buffer.length, "a product exceeds the reserved limits");
    let operand = Operand { values: buffer.ptr(), steps: packed.steps, is_f16: (matrix.format != Format::Bf16).into() };
    if !gpu.queue.fuse(input.ptr(), operand) {
        rows::narrow(gpu, input, operand);
    }

    // Larger blocks are more efficient, once there are enough of them to occupy the card.
    let fills_card =
        |tiling: &Tiling| 4 * tiling.grid(rows, matrix.tiles).iter().product::<usize>() >= 3 * gpu.card().processors;
    let largest = TILINGS.iter().rposition(|tiling| tiling.stages == 0 || fills_card(tiling)).unwrap_or(0);
    let choice = TILINGS.iter().position(|tiling| rows <= tiling.rows).unwrap_or(largest).min(largest);
    let arguments = Project {
        operand: Operand::default(),
        matrix: packed,
        input: Ptr::new(operand.values.0),
        bias: matrix.bias.as_ref().map(Memory::ptr).unwrap_or_default(),
        out: out.resize(rows),
        rows: int(rows),
        outputs: int(matrix.outputs),
        gated: matrix.gated.into(),
        add: (write == Write::Add).into(),
    };
    let (kernel, grid) = (matrix.project[choice], TILINGS[choice].grid(rows, matrix.tiles));
    // There is one operand for each width, and a kernel can't fill the one that it reads.
    if matrix.inputs == matrix.outputs {
        gpu.queue.launch(kernel, grid, arguments);
    } else {
        gpu.queue.launch_emitter(kernel, grid, arguments, out.ptr());
    }
}
