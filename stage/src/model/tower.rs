//! A vision tower. The first shard of the first stage runs all of it, for one picture at a time.

use baton_kernels::{Activation, Backend, Write};
use baton_model::{Rank, Vision};
use baton_wire::{Assignment, Picture};

use super::experts::HostCpu;
use super::layer::Layer;
use super::layouts::Layouts;
use super::loader::Loader;
use super::workspace::{Share, Workspace};
use crate::Error;

pub struct Tower<B: Backend> {
    spec: Vision,
    patch_embedding: B::Matrix,
    /// It stays on the host, which stretches it over each picture.
    positions: Vec<f32>,
    layers: Vec<Layer<B>>,
    connector: Vec<B::Matrix>,
}

pub struct TowerRows<B: Backend> {
    patches: B::Rows,
    workspace: Workspace<B>,
    /// A token's patches side by side, and as many values within the connector.
    joined: [B::Rows; 2],
    /// A row for each of the picture's tokens.
    pub embeddings: B::Rows,
}

/// A tower takes no adapters.
fn without_adapters(assignment: &Assignment) -> Assignment {
    Assignment { adapter_slots: 0, adapter_rank: 0, host_experts: Vec::new(), ..assignment.clone() }
}

impl<B: Backend> TowerRows<B> {
    /// For a language model that is `hidden` wide.
    pub fn new(backend: &mut B, spec: &Vision, assignment: &Assignment, hidden: usize) -> Result<Self, Error> {
        let tower = &spec.tower;
        let assignment = &without_adapters(assignment);
        let layers = 0..tower.layers.len();
        let share = Share { spec: tower, assignment, layers, rank: Rank::ONLY, host: HostCpu::default() };
        let joined = spec.merge * spec.merge * tower.hidden;
        Ok(Self {
            patches: backend.rows(spec.max_patches(), 3 * spec.patch * spec.patch)?,
            workspace: Workspace::new(backend, share, spec.max_patches())?,
            joined: [backend.rows(spec.max_tokens, joined)?, backend.rows(spec.max_tokens, joined)?],
            embeddings: backend.rows(spec.max_tokens, hidden)?,
        })
    }
}

impl<B: Backend> Tower<B> {
    pub fn load(Loader { backend, assignment, lookup, .. }: &mut Loader<B>, spec: &Vision) -> Result<Self, Error> {
        let assignment = &without_adapters(assignment);
        let loader =
            &mut Loader { backend: &mut **backend, spec: &spec.tower, assignment, rank: Rank::ONLY, lookup: *lookup };
        let area = spec.patch * spec.patch;
        let kernel = loader.floats(&spec.patch_embedding.weight)?;
        // Every frame has the same pixels, so their weights add up.
        let frames = kernel.len() / (3 * area * spec.tower.hidden);
        let summed =
            |colour: &[f32]| Vec::from_iter((0..area).map(|pixel| colour[pixel..].iter().step_by(area).sum::<f32>()));
        let kernel: Vec<_> = kernel.chunks(frames * area).flat_map(summed).collect();
        let bias = spec.patch_embedding.bias.as_ref().map(|bias| loader.floats(bias)).transpose()?;
        let layers = (0..spec.tower.layers.len()).map(|index| Layer::load(loader, index, HostCpu::default()));
        Ok(Self {
            layers: layers.collect::<Result<_, _>>()?,
            patch_embedding: loader.computed(&kernel, 3 * area, bias)?,
            positions: loader.floats(&spec.positions)?,
            connector: spec.connector.iter().map(|linear| loader.whole(linear)).collect::<Result<_, _>>()?,
            spec: spec.clone(),
        })
    }

    /// Each patch's row and column, with those of one token together.
    fn places(&self, [rows, columns]: [usize; 2]) -> Vec<[usize; 2]> {
        let merge = self.spec.merge;
        let place = |patch: usize| {
            let token = patch / (merge * merge);
            [token / columns * merge + patch / merge % merge, token % columns * merge + patch % merge]
        };
        (0..rows * columns * merge * merge).map(place).collect()
    }

    /// Each patch by colour, row and column. The picture is `width` pixels wide.
    fn patches(&self, pixels: &[u8], width: usize, places: &[[usize; 2]]) -> Vec<f32> {
        let side = self.spec.patch;
        let mut values = Vec::with_capacity(pixels.len());
        for [row, column] in places {
            for (colour, [factor, term]) in self.spec.normalization.into_iter().enumerate() {
                for line in row * side..(row + 1) * side {
                    let bytes = pixels[3 * (line * width + column * side) + colour..].iter().step_by(3).take(side);
                    values.extend(bytes.map(|&byte| f32::from(byte) * factor + term));
                }
            }
        }
        values
    }

    /// By bilinear interpolation, with the table's corners at those of so many rows and columns of patches.
    fn stretched_positions(&self, size: [usize; 2], places: &[[usize; 2]]) -> Vec<f32> {
        let side = self.spec.grid_side;
        let hidden = self.spec.tower.hidden;
        let neighbours = |index: usize, count: usize| {
            let exact = (index * (side - 1)) as f32 / (count - 1).max(1) as f32;
            [(exact as usize, 1.0 - exact.fract()), ((exact as usize + 1).min(side - 1), exact.fract())]
        };
        let mut values = vec![0.0; places.len() * hidden];
        for (out, &[row, column]) in values.chunks_mut(hidden).zip(places) {
            for (row, share) in neighbours(row, size[0]) {
                for (column, other) in neighbours(column, size[1]).into_iter().filter(|it| share * it.1 > 0.0) {
                    let learnt = &self.positions[(row * side + column) * hidden..][..hidden];
                    out.iter_mut().zip(learnt).for_each(|(out, value)| *out += share * other * value);
                }
            }
        }
        values
    }

    /// Leaves the picture's embeddings in `rows`, and calls `tick` after each layer.
    pub fn encode(&mut self, backend: &mut B, picture: &Picture, rows: &mut TowerRows<B>, tick: impl Fn()) {
        let TowerRows { patches, workspace, joined: [joined, inner], embeddings } = rows;
        let merge = self.spec.merge;
        let grid = picture.grid.map(|count| count as usize);
        let places = self.places(grid);
        backend.upload(
            &self.stretched_positions(grid.map(|count| count * merge), &places),
            &mut workspace.stream.residual,
        );
        backend.upload(&self.patches(&picture.pixels, grid[1] * self.spec.token_side(), &places), patches);
        backend.project(patches, &self.patch_embedding, Write::Add, &mut workspace.stream.residual);

        let mut layouts = Layouts::default();
        layouts.add_whole(places.len(), places.iter().map(|&[row, column]| [0, row as u32, column as u32]).collect());
        workspace.arrange(backend, &layouts);
        for layer in &mut self.layers {
            layer.forward(backend, workspace, None);
            tick();
        }

        let stream = &mut workspace.stream;
        let hidden = self.spec.tower.hidden;
        for piece in 0..merge * merge {
            let pairs: Vec<_> = (0..grid[0] * grid[1]).map(|token| (token * merge * merge + piece, token)).collect();
            backend.copy_rows(&stream.residual, &pairs, pairs.len(), &mut stream.normed);
            backend.scatter(&stream.normed, 1, piece * hidden, hidden, joined);
        }
        let (last, earlier) = self.connector.split_last().expect("a connector has a layer");
        for matrix in earlier {
            backend.project(joined, matrix, Write::Replace, inner);
            backend.activate(inner, Activation::Gelu, joined);
        }
        backend.project(joined, last, Write::Replace, embeddings);
    }
}
