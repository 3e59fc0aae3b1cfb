//! Loading a matrix through a small pinned buffer, and choosing the kernel that multiplies by it.

use super::arguments::{
    DTYPE_F16, DTYPE_F32, DTYPE_RUNS, Embed, Operand, PACK_THREADS, Pack, Packed, Project, Ptr, ROW_THREADS, SLICES,
    Vector, int,
};
use super::compile::{Format, Unit};
use super::driver::{Kernel, Memory};
use super::experts::{SHARE_ROWS, emitted};
use super::{Cuda, Rows, rows};
use crate::{Code, Dtype, Error, MatrixSpec, RUN, Write};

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

/// The tilings of the `project_each` kernels.
const EACH_TILINGS: [usize; SHARE_ROWS.len()] = [0, 2];

fn step_vectors(format: Format) -> usize {
    let run_bytes = match format {
        Format::Bf16 | Format::F16 => 2 * RUN,
        Format::Coded(Code::Q8_0) => RUN + 2,
        Format::Coded(code) => code.scheme().bits * RUN / 8 + code.scheme().step_bytes(),
    };
    TILE * STEP / RUN * run_bytes / size_of::<Vector>()
}

/// Of one set of a tile's shared scales.
fn shared_words(format: Format) -> usize {
    match format {
        Format::Bf16 | Format::F16 | Format::Coded(Code::Q8_0) => 0,
        Format::Coded(code) if code == Code::Fp8 || code.scheme().has_least => TILE,
        Format::Coded(_) => TILE / 2,
    }
}

/// The 16-bit values that an operand of `rows` rows takes.
pub fn operand_length(rows: usize, width: usize) -> usize {
    rows.next_multiple_of(GROUP) * width.next_multiple_of(STEP)
}

pub struct Matrix {
    /// Each with its first output.
    sections: Vec<(usize, Section)>,
    outputs: usize,
}

/// Outputs whose weights have one type, for each member of a bank. Both dimensions are padded with zeros to whole
/// tiles and steps.
pub struct Section {
    vectors: Memory<Vector>,
    scales: Memory<u32>,
    form: (Format, u32),
    tiles: usize,
    pub inputs: usize,
    pub outputs: usize,
    gated: bool,
    bias: Option<Memory<f32>>,
    pack: Kernel,
    embed: Kernel,
    /// One for each of [`TILINGS`], and then of [`EACH_TILINGS`].
    project: Vec<Kernel>,
}

/// How its weights will be held, and the shift that says how many blocks share their scales.
fn form(spec: &MatrixSpec<'_>) -> (Format, u32) {
    match spec.dtype() {
        Dtype::Coded { code, shift } => (Format::Coded(code), shift),
        _ if spec.quantize => (Format::Coded(Code::Q8_0), 0),
        Dtype::F16 => (Format::F16, 0),
        _ => (Format::Bf16, 0),
    }
}

/// Where each part's first row goes among the tiles' rows.
fn offsets(spec: &MatrixSpec<'_>) -> Vec<usize> {
    let heights = spec.heights();
    (0..heights.len()).map(|part| if spec.gated { part * TILE / 2 } else { heights[..part].iter().sum() }).collect()
}

/// Where a part's row goes among the tiles' rows. `offset` is where its first one does.
fn place(gated: bool, offset: usize, row: usize) -> usize {
    offset + if gated { row / 8 * TILE + row % 8 } else { row }
}

impl Matrix {
    pub(super) fn load(gpu: &mut Cuda, spec: MatrixSpec<'_>) -> Result<Self, Error> {
        let load = |(first, spec): (usize, MatrixSpec<'_>)| {
            let section = Section::new(gpu, &spec, 1, 1)?;
            section.pack(gpu, &spec, 0).map(|()| (first, section))
        };
        Ok(Self { sections: spec.sections().into_iter().map(load).collect::<Result<_, _>>()?, outputs: spec.outputs() })
    }
}

impl Section {
    /// With room for `members` like `spec`, and for inputs that are cut into `slots`.
    pub(super) fn new(gpu: &mut Cuda, spec: &MatrixSpec<'_>, members: usize, slots: usize) -> Result<Self, Error> {
        let (inputs, outputs, gated, form @ (format, shift)) = (spec.inputs(), spec.outputs(), spec.gated, form(spec));
        let (tiles, steps) = (outputs.div_ceil(if gated { TILE / 2 } else { TILE }), inputs.div_ceil(STEP));
        if tiles > usize::from(u16::MAX) {
            return Err(Error::Unavailable(format!("a matrix with {outputs} outputs is too tall for the GPU kernels")));
        }
        let bias = spec.bias.as_ref().map(|bias| {
            let mut placed = vec![0.0; tiles * TILE];
            let places = |(offset, height)| (0..height).map(move |row| place(gated, offset, row));
            let places = offsets(spec).into_iter().zip(spec.heights()).flat_map(places);
            places.zip(bias).for_each(|(place, &value)| placed[place] = value);
            gpu.floats(&placed)
        });
        let vectors = Memory::new(&gpu.queue.stream, members * tiles * steps * step_vectors(format))?;
        let scales = Memory::new(&gpu.queue.stream, members * tiles * spans(steps, shift) * shared_words(format))?;
        let most_slots = gpu.needs.operands.entry(inputs).or_default();
        *most_slots = slots.max(*most_slots);

        let module = gpu.module(Unit::Matrix(format))?;
        let project = |(name, tiling): (&str, &Tiling)| {
            module.kernel(&format!("{name}_{}", tiling.rows), tiling.threads, tiling.shared_bytes(format))
        };
        let each = EACH_TILINGS.map(|index| ("project_each", &TILINGS[index]));
        let project =
            TILINGS.iter().map(|tiling| ("project", tiling)).chain(each).map(project).collect::<Result<_, _>>()?;
        let (embed, pack) = (module.kernel("embed", ROW_THREADS, 0)?, module.kernel("pack", PACK_THREADS, 0)?);
        Ok(Self { vectors, scales, form, tiles, inputs, outputs, gated, bias: bias.transpose()?, pack, embed, project })
    }

    fn packed(&self) -> Packed {
        let (steps, shift) = (self.inputs.div_ceil(STEP), self.form.1);
        let [tiles, steps, spans, shift] = [self.tiles, steps, spans(steps, shift), shift as usize].map(int);
        Packed { vectors: self.vectors.ptr(), scales: self.scales.ptr(), tiles, steps, spans, shift }
    }

    pub(super) fn pack(&self, gpu: &mut Cuda, spec: &MatrixSpec<'_>, member: usize) -> Result<(), Error> {
        if (form(spec), spec.inputs(), spec.outputs()) != (self.form, self.inputs, self.outputs) {
            return Err(Error::Unavailable("on a GPU, the experts of a layer must all have one type".into()));
        }
        for (part, offset) in spec.parts.iter().zip(offsets(spec)) {
            let (read_as, dtype) = match part.dtype() {
                Dtype::Bf16 => (Dtype::Bf16, 0),
                Dtype::F16 => (Dtype::F16, DTYPE_F16),
                coded @ Dtype::Coded { .. } if coded == spec.dtype() => (coded, DTYPE_RUNS),
                _ => (Dtype::F32, DTYPE_F32),
            };
            let (height, row_bytes, offset) =
                (part.shape().0, read_as.row_bytes(self.inputs), offset + member * self.tiles * TILE);
            let at_once = (super::LOAD_BYTES / row_bytes).max(1);
            for first in (0..height).step_by(at_once) {
                let rows = at_once.min(height - first);
                let source = gpu.send(rows * row_bytes, |bytes| match read_as {
                    Dtype::F32 => part.read(first, bytemuck::cast_slice_mut(bytes)),
                    _ => part.read_bytes(first, bytes),
                })?;
                let [dtype, inputs, first_row, offset, gated] =
                    [dtype, self.inputs, first, offset, self.gated.into()].map(int);
                let arguments =
                    Pack { matrix: self.packed(), source, dtype, inputs, rows: int(rows), first_row, offset, gated };
                let blocks = (rows * self.inputs.div_ceil(RUN)).div_ceil(PACK_THREADS);
                gpu.queue.stream.launch(self.pack, [blocks as u32, 1, 1], bytemuck::cast_slice(&[arguments]))?;
            }
        }
        Ok(())
    }

    /// For `rows` that replace what is in `out`, `stride` apart.
    pub(super) fn arguments(&self, input: Operand, rows: usize, out: Ptr<f32>, stride: usize) -> Project {
        Project {
            matrix: self.packed(),
            input: Ptr::new(input.values.0),
            bias: self.bias.as_ref().map(Memory::ptr).unwrap_or_default(),
            out,
            rows: int(rows),
            outputs: int(self.outputs),
            gated: self.gated.into(),
            stride: int(stride),
            ..Project::default()
        }
    }

    /// The kernel and grid for so many shares of `SHARE_ROWS[size]` rows.
    pub(super) fn each(&self, size: usize, shares: usize) -> (Kernel, [usize; 3]) {
        (self.project[TILINGS.len() + size], [shares, self.tiles.div_ceil(TILINGS[EACH_TILINGS[size]].tiles), 1])
    }
}

fn spans(steps: usize, shift: u32) -> usize {
    (steps * STEP / RUN).div_ceil(1 << shift)
}

/// `indices` are tokens, or if there are `samples`, places in those.
pub fn embed(gpu: &mut Cuda, table: &Matrix, indices: &[u32], samples: Option<Ptr<u32>>, out: &mut Rows) {
    let [(_, table)] = &table.sections[..] else { panic!("a table has one type") };
    assert!(!table.gated && out.width == table.inputs);
    assert!(samples.is_some() || indices.iter().all(|&token| (token as usize) < table.outputs));
    gpu.queue.make_room(size_of_val(indices));
    let (count, width, samples) = (indices.len(), int(out.width), samples.unwrap_or_default());
    let (matrix, indices, out) = (table.packed(), gpu.queue.table(indices), out.resize(count));
    gpu.queue.launch(table.embed, [count, 1, 1], Embed { matrix, indices, samples, out, width, spare: 0 });
}

/// Has `input` rounded for a product by `section`.
pub fn operand_for(gpu: &mut Cuda, input: &Rows, section: &Section) -> Operand {
    let (width, buffer) = (section.inputs, &gpu.operands[&section.inputs]);
    assert!(operand_length(input.values() / width, width) <= buffer.length, "a product exceeds the reserved limits");
    let operand = Operand {
        values: buffer.ptr(),
        steps: section.packed().steps,
        is_f16: (section.form.0 != Format::Bf16).into(),
    };
    if !gpu.queue.fuse(emitted(input, width), operand) {
        rows::narrow(gpu, input, width, operand);
    }
    operand
}

pub fn project(gpu: &mut Cuda, input: &Rows, matrix: &Matrix, write: Write, out: &mut Rows) {
    assert!(out.width == matrix.outputs && (write == Write::Replace || out.length == input.length));
    let (rows, start, mut rounded) = (input.length, out.resize(input.length), None);
    for (first, section) in &matrix.sections {
        assert!(input.width == section.inputs);
        let is_bf16 = section.form.0 == Format::Bf16;
        let same = rounded.filter(|(was_bf16, _)| *was_bf16 == is_bf16);
        let (_, operand) = *rounded.insert(same.unwrap_or_else(|| (is_bf16, operand_for(gpu, input, section))));

        // Larger blocks are more efficient, once there are enough of them to occupy the card.
        let fills_card = |tiling: &Tiling| {
            4 * tiling.grid(rows, section.tiles).iter().product::<usize>() >= 3 * gpu.card().processors
        };
        let largest = TILINGS.iter().rposition(|tiling| tiling.stages == 0 || fills_card(tiling)).unwrap_or(0);
        let choice = TILINGS.iter().position(|tiling| rows <= tiling.rows).unwrap_or(largest).min(largest);
        let arguments = Project {
            add: (write == Write::Add).into(),
            ..section.arguments(operand, rows, start.skip(*first), out.width)
        };
        let (kernel, grid) = (section.project[choice], TILINGS[choice].grid(rows, section.tiles));
        // There is one operand for each width, and a kernel can't fill the one that it reads.
        if section.inputs == matrix.outputs || matrix.sections.len() > 1 {
            gpu.queue.launch(kernel, grid, arguments);
        } else {
            gpu.queue.launch_emitter(kernel, grid, arguments, start);
        }
    }
}
