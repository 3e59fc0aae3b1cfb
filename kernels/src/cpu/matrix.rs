//! Packing a matrix into panels, each of which has all the weights of 32 outputs.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use super::Cpu;
use super::coded::{Fp8, coded};
use super::format::{Bf16Line, Block, DEPTH, F16Line, F32Line, FromFloats, FromRuns, Q8, WIDTH};
use super::indexed::indexed;
use super::isa::dispatch;
use super::k_quant::k_quant;
use super::memory::Buffer;
use super::narrow::{Narrow, Restorer, Survey};
use super::panel::{Dealer, Layout, Panel, room};
use super::pool::{Disjoint, Pool};
use super::simd::{LANES, Words};
use crate::{Activation, Code, Dtype, Error, Grid, MatrixSpec};

/// Declares [`Blocks`] and what must list all its variants. The first argument is a dollar sign.
macro_rules! blocks {
    ($d:tt plain { $($plain:ident: $floats:ty,)* } coded { $($code:ident: $runs:ty,)* } indexed { $($grid:ident)* }) => {
        pub enum Blocks {
            $($plain(Buffer<$floats>),)*
            $($code(Buffer<$runs>),)*
            $($grid(Buffer<indexed!($grid)>),)*
        }

        /// Evaluates the body with the name bound to a section's blocks, whatever their type.
        macro_rules! with_blocks {
            ($d section:expr, $d blocks:ident => $d body:expr) => {
                match &$d section.blocks {
                    $($crate::cpu::matrix::Blocks::$plain($d blocks) => $d body,)*
                    $($crate::cpu::matrix::Blocks::$code($d blocks) => $d body,)*
                    $($crate::cpu::matrix::Blocks::$grid($d blocks) => $d body,)*
                }
            };
        }
        pub(super) use with_blocks;

        impl Packer<'_> {
            fn pack_code(&mut self, code: Code, shift: u32) -> Result<Blocks, Error> {
                Ok(match code {
                    $(Code::$code => Blocks::$code(self.pack_runs(shift)?),)*
                    $(Code::Indexed(Grid::$grid) => Blocks::$grid(self.pack_runs(shift)?),)*
                })
            }
        }
    };
}

blocks! {
    $
    plain {
        Narrow: Narrow,
        Bf16: [Bf16Line; DEPTH],
        F16: [F16Line; DEPTH],
        F32: [F32Line; DEPTH],
    }
    coded {
        Q8_0: Q8,
        Q4_0: coded!(Q4_0),
        Q4_1: coded!(Q4_1),
        Q5_0: coded!(Q5_0),
        Q5_1: coded!(Q5_1),
        Q2K: k_quant!(Q2K),
        Q3K: k_quant!(Q3K),
        Q4K: k_quant!(Q4K),
        Q5K: k_quant!(Q5K),
        Q6K: k_quant!(Q6K),
        Iq4Nl: coded!(Iq4Nl),
        Iq4Xs: coded!(Iq4Xs),
        Fp8: Fp8,
        Mxfp4: coded!(Mxfp4),
        Nvfp4: coded!(Nvfp4),
        Int4: coded!(Int4),
        Int4Bf16: coded!(Int4Bf16),
        Int8: coded!(Int8),
    }
    indexed { Iq1S Iq1M Iq2Xxs Iq2Xs Iq2S Iq3Xxs Iq3S }
}

pub struct Matrix {
    pub(super) sections: Vec<Section>,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
}

/// Outputs whose weights have one type. Both dimensions are padded with zeros to whole blocks.
pub struct Section {
    pub blocks: Blocks,
    pub layout: Layout,
    /// As in [`Panel`], one panel after another.
    scales: Buffer<Words>,
    shift: u32,
    /// For narrow blocks.
    pub restorer: Option<Restorer>,
    pub inputs: usize,
    column_order: Option<Vec<u32>>,
    /// The blocks of a panel.
    pub depth: usize,
    pub outputs: Range<usize>,
    /// A panel's first half holds 16 gates and its second the values that they gate, so it yields 16 outputs.
    pub gate: Option<Activation>,
    /// By panel.
    pub bias: Option<Vec<[f32; WIDTH]>>,
}

/// Consecutive rows of one part, and the first of the panel's outputs that they fill.
struct Strip {
    part: usize,
    rows: Range<usize>,
    slot: usize,
}

impl Matrix {
    pub(super) fn load(cpu: &mut Cpu, spec: MatrixSpec<'_>, layout: Layout) -> Result<Self, Error> {
        let sections = spec.sections().into_iter().map(|(first, spec)| Section::load(cpu, first, spec, layout));
        Ok(Self { sections: sections.collect::<Result<_, _>>()?, inputs: spec.inputs(), outputs: spec.outputs() })
    }

    /// Q8_0 zeros that take up memory, and so are the same in any layout. Both sizes are whole blocks.
    pub(super) fn blank(cpu: &mut Cpu, inputs: usize, outputs: usize) -> Result<Self, Error> {
        let depth = inputs / DEPTH;
        let mut blocks = cpu.arena.allocate::<Q8>(room(outputs / WIDTH * depth))?;
        cpu.pool.for_chunks(&mut blocks, depth, |_, panel| bytemuck::fill_zeroes(panel));
        let section = Section {
            blocks: Blocks::Q8_0(blocks),
            layout: Layout::InOrder,
            scales: cpu.arena.allocate(0)?,
            shift: 0,
            restorer: None,
            inputs,
            column_order: None,
            depth,
            outputs: 0..outputs,
            gate: None,
            bias: None,
        };
        Ok(Self { sections: vec![section], inputs, outputs })
    }

    /// The weights of one output.
    pub(super) fn unpack(&self, output: usize, out: &mut [f32]) {
        let section = self.sections.iter().find(|section| section.outputs.contains(&output)).expect("an output");
        assert!(section.gate.is_none() && section.column_order.is_none() && out.len() == self.inputs);
        let index = (output - section.outputs.start) / WIDTH;
        let slot = (output - section.outputs.start) % WIDTH;
        with_blocks!(section, blocks => {
            let panel = section.panel(blocks, index);
            for (block, out) in out.chunks_mut(DEPTH).enumerate() {
                out.copy_from_slice(&panel.block(block).weights(panel.shared(block), slot)[..out.len()]);
            }
        });
        section.restorer.iter().for_each(|restorer| restorer.restore_weights(index, slot, out));
    }
}

impl Section {
    fn load(cpu: &mut Cpu, first: usize, spec: MatrixSpec<'_>, layout: Layout) -> Result<Self, Error> {
        let heights = spec.heights();
        let inputs = spec.inputs();
        let outputs = spec.outputs();
        let gated = spec.is_gated();
        let panels = outputs.div_ceil(if gated { LANES } else { WIDTH });
        let strips: Vec<_> = (0..panels).map(|panel| strips(&heights, gated, panel)).collect();
        let widens = cpu.widens_k_quants;
        let mut packer = Packer { scales: cpu.arena.allocate(0)?, layout, cpu, spec: &spec, strips: &strips };
        let restorer = if spec.dtype() == Dtype::Bf16 && !spec.quantize { packer.survey()? } else { None };
        let (blocks, shift) = match spec.dtype() {
            Dtype::Coded { code, .. } if widens && code.is_k_quant() => (Blocks::F32(packer.pack(None)?), 0),
            Dtype::Coded { code, shift } => (packer.pack_code(code, shift)?, shift),
            _ if spec.quantize => (Blocks::Q8_0(packer.pack(None)?), 0),
            Dtype::Bf16 if restorer.is_some() => (Blocks::Narrow(packer.pack(restorer.as_ref())?), 0),
            Dtype::Bf16 => (Blocks::Bf16(packer.pack(None)?), 0),
            Dtype::F16 => (Blocks::F16(packer.pack(None)?), 0),
            Dtype::F32 => (Blocks::F32(packer.pack(None)?), 0),
        };
        let bias = spec.bias.as_ref().map(|bias| {
            let mut packed = vec![[0.0; WIDTH]; panels];
            for (packed, strips) in packed.iter_mut().zip(&strips) {
                for Strip { part, rows, slot } in strips {
                    let of_part = &bias[heights[..*part].iter().sum()..];
                    packed[*slot..][..rows.len()].copy_from_slice(&of_part[rows.clone()]);
                }
            }
            packed
        });
        Ok(Self {
            blocks,
            layout,
            scales: packer.scales,
            shift,
            restorer,
            inputs,
            column_order: spec.column_order().map(<[u32]>::to_vec),
            depth: spec.columns().div_ceil(DEPTH),
            outputs: first..first + outputs,
            gate: spec.gate,
            bias,
        })
    }

    /// How many outputs a panel gives.
    #[inline(always)]
    pub fn yields(&self) -> usize {
        if self.gate.is_some() { LANES } else { WIDTH }
    }

    /// A row of inputs in the order of its columns.
    pub fn arranged<'a>(&self, row: &'a [f32]) -> Cow<'a, [f32]> {
        match &self.column_order {
            Some(order) => order.iter().map(|&input| row.get(input as usize).copied().unwrap_or(0.0)).collect(),
            None => row.into(),
        }
    }

    /// `blocks` are its own. The scales of later panels follow, for prefetching.
    #[inline(always)]
    pub fn panel<'a, B: Block>(&'a self, blocks: &'a [B], index: usize) -> Panel<'a, B> {
        let depth = self.depth;
        let scales = &self.scales[index * depth.div_ceil(1 << self.shift) * B::SHARED..];
        Panel { blocks, layout: self.layout, first: index * depth, depth, scales, shift: self.shift }
    }
}

fn strips(heights: &[usize], gated: bool, panel: usize) -> Vec<Strip> {
    if gated {
        let rows = panel * LANES..heights[0].min((panel + 1) * LANES);
        return (0..2).map(|part| Strip { part, rows: rows.clone(), slot: part * LANES }).collect();
    }
    let mut strips = Vec::new();
    let mut above = 0;
    for (part, height) in heights.iter().enumerate() {
        let (start, end) = (above.max(panel * WIDTH), (above + height).min((panel + 1) * WIDTH));
        if start < end {
            strips.push(Strip { part, rows: start - above..end - above, slot: start % WIDTH });
        }
        above += height;
    }
    strips
}

/// Calls `visit` with each strip's panel, its first slot, and what `read` gives for it. One task visits all of a panel.
fn read_panels<V>(
    pool: &mut Pool,
    strips: &[Vec<Strip>],
    read: impl Fn(&Strip) -> std::io::Result<Vec<V>> + Sync,
    visit: impl Fn(usize, usize, &mut [V]) + Sync,
) -> Result<(), Error> {
    let failure = OnceLock::new();
    pool.run(strips.len(), |index| {
        for strip in &strips[index] {
            match read(strip) {
                Ok(mut rows) => visit(index, strip.slot, &mut rows),
                Err(error) => _ = failure.set(error),
            }
        }
    });
    failure.into_inner().map_or(Ok(()), |error| Err(error.into()))
}

fn floats(spec: &MatrixSpec<'_>, strip: &Strip) -> std::io::Result<Vec<f32>> {
    let mut rows = vec![0.0; strip.rows.len() * spec.inputs()];
    spec.parts[strip.part].read(strip.rows.start, &mut rows).map(|()| rows)
}

struct Packer<'a> {
    cpu: &'a mut Cpu,
    layout: Layout,
    spec: &'a MatrixSpec<'a>,
    /// By panel.
    strips: &'a [Vec<Strip>],
    scales: Buffer<Words>,
}

impl Packer<'_> {
    fn survey(&mut self) -> Result<Option<Restorer>, Error> {
        let spec = self.spec;
        let isa = self.cpu.isa;
        let mut surveys = vec![Survey::default(); self.strips.len()];
        let by_panel = Disjoint::new(&mut surveys);
        let read = |strip: &Strip| floats(spec, strip);
        read_panels(&mut self.cpu.pool, self.strips, read, |index, first, rows| {
            // SAFETY: only this task surveys this panel.
            let survey = unsafe { by_panel.slice(index..index + 1) };
            dispatch!(isa, _simd => for (slot, row) in (first..).zip(rows.chunks(spec.inputs())) {
                survey[0].add(slot, row);
            });
        })?;
        Ok(Restorer::new(surveys, self.strips.len() * WIDTH * spec.inputs()))
    }

    fn pack<B: FromFloats>(&mut self, restorer: Option<&Restorer>) -> Result<Buffer<B>, Error> {
        let spec = self.spec;
        let inputs = self.spec.inputs();
        let isa = self.cpu.isa;
        let mut blocks = self.cpu.arena.allocate::<B>(room(self.strips.len() * inputs.div_ceil(DEPTH)))?;
        let dealer = Dealer::new(&mut blocks, inputs.div_ceil(DEPTH), self.layout == Layout::Planes);
        let read = |strip: &Strip| floats(spec, strip);
        read_panels(&mut self.cpu.pool, self.strips, read, |index, first, rows| {
            // SAFETY: only this task packs this panel.
            let panel = unsafe { dealer.panel(index) };
            dispatch!(isa, _simd => {
                if let Some(restorer) = restorer {
                    (first..).zip(rows.chunks_mut(inputs)).for_each(|(slot, row)| restorer.prepare(index, slot, row));
                }
                for (index, block) in panel.enumerate() {
                    for (slot, row) in (first..).zip(rows.chunks(inputs)) {
                        block.set(slot, &padded(row, index));
                    }
                }
            });
        })?;
        Ok(blocks)
    }

    fn pack_runs<B: FromRuns>(&mut self, shift: u32) -> Result<Buffer<B>, Error> {
        let spec = self.spec;
        let depth = self.spec.columns().div_ceil(DEPTH);
        let panels = self.strips.len();
        let mut blocks = self.cpu.arena.allocate::<B>(room(panels * depth))?;
        let size = depth.div_ceil(1 << shift) * B::SHARED;
        self.scales = self.cpu.arena.allocate(panels * size)?;
        let scales = Disjoint::new(&mut self.scales);
        let read = |strip: &Strip| spec.parts[strip.part].read_runs(strip.rows.clone());
        let dealer = Dealer::new(&mut blocks, depth, self.layout == Layout::Planes);
        read_panels(&mut self.cpu.pool, self.strips, read, |index, first, rows| {
            // SAFETY: only this task packs this panel.
            let (panel, scales) = unsafe { (dealer.panel(index), scales.slice(index * size..(index + 1) * size)) };
            for (index, block) in panel.enumerate() {
                for (slot, row) in (first..).zip(rows.chunks(depth)) {
                    block.set_run(&mut scales[(index >> shift) * B::SHARED..], slot, &row[index]);
                }
            }
        })?;
        Ok(blocks)
    }
}

/// The values of `row` that block number `block` multiplies.
#[inline(always)]
pub(super) fn padded(row: &[f32], block: usize) -> [f32; DEPTH] {
    let rest = &row[block * DEPTH..];
    rest.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0.0)))
}
