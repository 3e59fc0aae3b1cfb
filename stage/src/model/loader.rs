//! Moving the tensors that a spec names from a file to a back end.

use std::ops::Range;

use baton_kernels::{Activation, Backend, Dtype, MatrixSpec, Norm, WeightSource};
use baton_model::{LOGITS_BIAS, Linear, ModelSpec, Rank, Scope, Weight};
use baton_topology::{Layout, Tensor, value_names};
use baton_wire::{Assignment, Quantization};

use super::source::{InMemory, Source};
use crate::Error;

/// Finds the tensor with a stored name, if there is one.
pub type Lookup<'a> = &'a mut dyn FnMut(&str) -> Result<Option<Tensor>, Error>;

pub struct Loader<'a, B> {
    pub backend: &'a mut B,
    pub spec: &'a ModelSpec,
    pub assignment: &'a Assignment,
    /// Whose share of each layer to load.
    pub rank: Rank,
    pub lookup: Lookup<'a>,
}

/// Some rows of a matrix, or some values of a bias.
pub struct Part {
    pub weight: Weight,
    pub rows: Vec<usize>,
}

impl Part {
    pub fn new(weight: &Weight, rows: impl IntoIterator<Item = usize>) -> Self {
        Self { weight: weight.clone(), rows: rows.into_iter().collect() }
    }
}

/// The columns of some heads.
pub fn columns(heads: Range<usize>, dim: usize) -> Range<usize> {
    heads.start * dim..heads.end * dim
}

/// The rows or columns of one head or expert.
pub fn nth(index: usize, size: usize) -> Range<usize> {
    index * size..(index + 1) * size
}

fn mismatch(problem: String) -> Error {
    baton_topology::Error::Mismatch(problem).into()
}

impl<B: Backend> Loader<'_, B> {
    /// Parts that read the same inputs, as one matrix. `biases` are for the same rows, or none. `gate` is as in
    /// [`MatrixSpec`].
    pub fn linear(&mut self, parts: &[Part], biases: &[Part], gate: Option<Activation>) -> Result<B::Matrix, Error> {
        let mut sources = Vec::new();
        for Part { weight, rows } in parts {
            sources.push(self.source(weight)?.rows(rows.iter().copied()));
        }
        let mut bias = None::<Vec<f32>>;
        for Part { weight, rows } in biases {
            let all = self.floats(weight)?;
            bias.get_or_insert_default().extend(rows.iter().map(|&row| all[row]));
        }
        self.matrix(&sources, bias, gate, self.quantizes())
    }

    /// A linear layer that every rank holds all of.
    pub fn whole(&mut self, linear: &Linear) -> Result<B::Matrix, Error> {
        let source = self.source(&linear.weight)?;
        let bias = linear.bias.as_ref().map(|bias| self.floats(bias)).transpose()?;
        self.matrix(&[source], bias, None, self.quantizes())
    }

    /// Some `columns` of a linear layer whose ranks' outputs are summed. The first rank adds its bias.
    pub fn output(
        &mut self,
        linear: &Linear,
        columns: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<B::Matrix, Error> {
        let source = self.source(&linear.weight)?.columns(columns);
        let bias = linear.bias.as_ref().filter(|_| self.rank.index == 0).map(|bias| self.floats(bias)).transpose()?;
        self.matrix(&[source], bias, None, self.quantizes())
    }

    /// This rank's inputs of a linear layer, where the matrix before it can give them in any order. Weights that were
    /// quantised in activation order then keep their groups whole, and no input need be moved at run time.
    pub fn own_inputs(&mut self, linear: &Linear) -> Result<Vec<usize>, Error> {
        let columns = self.source(&linear.weight)?.columns_by_group();
        Ok(columns[self.rank.columns(columns.len())].to_vec())
    }

    /// A matrix with a row for each token of the vocabulary, or for those of `only`.
    pub fn table(&mut self, name: &str, only: Option<&[u32]>) -> Result<B::Matrix, Error> {
        let all = self.source(&self.spec.table(name.into()))?;
        let source = only.map(|tokens| all.rows(tokens.iter().map(|&token| token as usize)));
        let bias = Weight { name: LOGITS_BIAS.into(), shape: vec![self.spec.vocab] };
        let has_bias = self.spec.encoder.is_some() && name == self.spec.table_names()[1] && self.has(&bias)?;
        let bias = has_bias.then(|| self.floats(&bias)).transpose()?;
        self.matrix(&[source.unwrap_or(all)], bias, None, self.quantizes())
    }

    /// A matrix of these `values`, with so many `columns`, which is never quantised.
    pub fn computed(&mut self, values: &[f32], columns: usize, bias: Option<Vec<f32>>) -> Result<B::Matrix, Error> {
        let bytes = bytemuck::cast_slice(values).to_vec();
        let source = InMemory { shape: (values.len() / columns, columns), dtype: Dtype::F32, bytes };
        Ok(self.backend.matrix(MatrixSpec { parts: &[&source], gate: None, bias, quantize: false })?)
    }

    pub fn takes_adapters(&self) -> bool {
        self.assignment.adapter_slots > 0
    }

    pub fn quantizes(&self) -> bool {
        self.assignment.quantization == Quantization::Q8_0
    }

    pub fn matrix(
        &mut self,
        sources: &[Source],
        bias: Option<Vec<f32>>,
        gate: Option<Activation>,
        quantize: bool,
    ) -> Result<B::Matrix, Error> {
        let parts: Vec<_> = sources.iter().map(|source| source as &dyn WeightSource).collect();
        Ok(self.backend.matrix(MatrixSpec { parts: &parts, gate, bias, quantize })?)
    }

    /// Adds a member to `grouped`.
    pub fn member(
        &mut self,
        grouped: &mut B::GroupedMatrix,
        parts: &[&dyn WeightSource],
        gate: Option<Activation>,
        quantize: bool,
    ) -> Result<(), Error> {
        Ok(self.backend.add_member(grouped, MatrixSpec { parts, gate, bias: None, quantize })?)
    }

    pub fn norm(&mut self, scope: &Scope, norm: &baton_model::Norm) -> Result<Norm<B>, Error> {
        let mut weight = self.floats(&norm.weight(scope))?;
        // GGUF's converter has added it already.
        let offset = if self.spec.storage.is_gguf { 0.0 } else { norm.offset };
        weight.iter_mut().for_each(|weight| *weight += offset);
        Ok(Norm { weight: self.backend.vector(weight)?, epsilon: norm.epsilon })
    }

    pub fn floats(&mut self, weight: &Weight) -> Result<Vec<f32>, Error> {
        Ok(self.source(weight)?.floats().map_err(baton_kernels::Error::from)?)
    }

    pub fn has(&mut self, weight: &Weight) -> Result<bool, Error> {
        let names = self.spec.stored_names(&weight.name);
        let mut names = names.iter().flat_map(|name| value_names(name));
        Ok(names.find_map(|name| (self.lookup)(&name).transpose()).transpose()?.is_some())
    }

    pub fn source(&mut self, weight: &Weight) -> Result<Source, Error> {
        let source = self.source_if_stored(weight)?;
        let usual_name = || self.spec.stored_names(&weight.name).remove(0);
        source.ok_or_else(|| mismatch(format!("the checkpoint has no tensor {}", usual_name())))
    }

    /// One of the runs of `width` columns that a large table consists of.
    pub fn nth_columns(&mut self, table: &Weight, index: usize, width: usize) -> Result<Source, Error> {
        let Some(mut layout) = self.layout(table)?.filter(|it| {
            it.scaling.is_none() && it.global_scale.is_none() && width.is_multiple_of(it.values.dtype.block)
        }) else {
            return Ok(self.source(table)?.columns([nth(index, width)]));
        };
        // With each run as a row of its own, the others are not read.
        let runs = layout.columns / width;
        layout.rows *= runs;
        layout.columns = width;
        layout.values = layout.values.in_rows_of(width);
        let rows = (index..layout.rows).step_by(runs);
        Ok(Source::new(layout).map_err(baton_kernels::Error::from)?.rows(rows))
    }

    pub fn source_if_stored(&mut self, weight: &Weight) -> Result<Option<Source>, Error> {
        Ok(self.layout(weight)?.map(Source::new).transpose().map_err(baton_kernels::Error::from)?)
    }

    fn layout(&mut self, Weight { name, shape }: &Weight) -> Result<Option<Layout<Tensor>>, Error> {
        let quantizer = self.spec.storage.quantizer.as_ref();
        let find = |name: String| Layout::find(&name, shape, quantizer, self.lookup).transpose();
        self.spec.stored_names(name).into_iter().find_map(find).transpose()
    }
}
