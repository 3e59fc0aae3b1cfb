//! Moving named tensors from a file to a back end.

use std::ops::Range;

use baton_kernels::{Backend, MatrixSpec, Norm, WeightSource};
use baton_topology::{Dtype, ModelConfig, Share, Tensor};
use baton_wire::{Assignment, Quantization};

use crate::Error;
use crate::model::source::{Scales, Source};

/// Finds the tensor with a stored name, if there is one.
pub type Lookup<'a> = &'a mut dyn FnMut(&str) -> Result<Option<Tensor>, Error>;

/// Its methods take names as [`ModelConfig::stored_names`] does.
pub struct Loader<'a, B> {
    pub backend: &'a mut B,
    pub config: &'a ModelConfig,
    pub assignment: &'a Assignment,
    /// What to load of each layer.
    pub share: Share,
    pub lookup: Lookup<'a>,
}

/// One linear layer of a checkpoint.
pub struct Part {
    name: String,
    outputs: usize,
    /// Those of its outputs to take.
    only: Vec<usize>,
}

impl Part {
    pub fn new(name: String, outputs: usize, only: impl IntoIterator<Item = usize>) -> Self {
        Self { name, outputs, only: only.into_iter().collect() }
    }
}

/// The columns of some heads.
pub fn columns(heads: &Range<usize>, dim: usize) -> Range<usize> {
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
    /// Linear layers that read the same `inputs`, as one matrix. `gated` is as in [`MatrixSpec`].
    pub fn linear(&mut self, parts: &[Part], inputs: usize, bias: bool, gated: bool) -> Result<B::Matrix, Error> {
        self.linear_of(parts, bias.then_some(parts), inputs, gated)
    }

    /// The same where weights and biases are stored apart, as when only the weights are fused.
    pub fn linear_of(
        &mut self,
        weights: &[Part],
        biases: Option<&[Part]>,
        inputs: usize,
        gated: bool,
    ) -> Result<B::Matrix, Error> {
        let (mut sources, mut bias) = (Vec::new(), Vec::new());
        for Part { name, outputs, only } in weights {
            sources.push(self.source(&format!("{name}.weight"), &[*outputs, inputs])?.rows(only.iter().copied()));
        }
        for Part { name, outputs, only } in biases.unwrap_or_default() {
            let all = self.floats(&format!("{name}.bias"), &[*outputs])?;
            bias.extend(only.iter().map(|&row| all[row]));
        }
        self.matrix(&sources, biases.map(|_| bias), gated, self.quantizes())
    }

    /// Some `columns` of a linear layer that adds to the residual stream. Of several shards, the first adds its bias.
    pub fn output(
        &mut self,
        name: &str,
        inputs: usize,
        columns: impl IntoIterator<Item = Range<usize>>,
        bias: bool,
    ) -> Result<B::Matrix, Error> {
        let hidden = self.config.hidden;
        let source = self.source(&format!("{name}.weight"), &[hidden, inputs])?.columns(columns);
        let bias = (bias && self.share.rank == 0).then(|| self.floats(&format!("{name}.bias"), &[hidden]));
        self.matrix(&[source], bias.transpose()?, false, self.quantizes())
    }

    /// A matrix with a row for each token of the vocabulary, or for those of `only`.
    pub fn table(&mut self, name: &str, only: Option<&[u32]>) -> Result<B::Matrix, Error> {
        let all = self.source(name, &[self.config.vocab, self.config.hidden])?;
        let source = only.map(|tokens| all.rows(tokens.iter().map(|&token| token as usize)));
        self.matrix(&[source.unwrap_or(all)], None, false, self.quantizes())
    }

    pub fn quantizes(&self) -> bool {
        self.assignment.quantization == Quantization::Q8_0
    }

    pub fn matrix(
        &mut self,
        sources: &[Source],
        bias: Option<Vec<f32>>,
        gated: bool,
        quantize: bool,
    ) -> Result<B::Matrix, Error> {
        let parts: Vec<_> = sources.iter().map(|source| source as &dyn WeightSource).collect();
        Ok(self.backend.matrix(MatrixSpec { parts: &parts, gated, bias, quantize })?)
    }

    /// Adds a member to `grouped`. Two `parts` are gates and the values that they gate.
    pub fn member(
        &mut self,
        grouped: &mut B::GroupedMatrix,
        parts: &[&dyn WeightSource],
        quantize: bool,
    ) -> Result<(), Error> {
        Ok(self.backend.add_member(grouped, MatrixSpec { parts, gated: parts.len() == 2, bias: None, quantize })?)
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Result<Norm<B>, Error> {
        let mut weight = self.floats(&format!("{name}.weight"), &[width])?;
        // GGUF's converter has added it already.
        let offset = if self.config.storage.is_gguf { 0.0 } else { self.config.norm_offset };
        weight.iter_mut().for_each(|weight| *weight += offset);
        Ok(Norm { weight: self.backend.vector(weight)?, epsilon: self.config.norm_epsilon })
    }

    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>, Error> {
        Ok(self.source(name, shape)?.floats().map_err(baton_kernels::Error::from)?)
    }

    /// The tensor and its stored name.
    fn find(&mut self, name: &str) -> Result<Option<(Tensor, String)>, Error> {
        let found = |name: String| (self.lookup)(&name).transpose().map(|tensor| Ok((tensor?, name)));
        self.config.stored_names(name).into_iter().find_map(found).transpose()
    }

    pub fn has(&mut self, name: &str) -> Result<bool, Error> {
        Ok(self.find(name)?.is_some())
    }

    pub fn source(&mut self, name: &str, shape: &[usize]) -> Result<Source, Error> {
        let Some((tensor, name)) = self.find(name)? else {
            return Err(mismatch(format!("the checkpoint has no tensor {}", self.config.stored_names(name)[0])));
        };
        let tensor = tensor.shaped(shape)?;
        let height = shape.iter().rev().nth(1).copied().unwrap_or(1);
        let scales = tensor.dtype.is_scaled().then(|| self.scales(&tensor, &name, height));
        Ok(Source::new(tensor, scales.transpose()?))
    }

    /// Of FP8 `weights`, which are matrices of `height` rows: by block, by row or for a whole matrix. Despite one of
    /// their names, weights are multiplied by them.
    fn scales(&mut self, weights: &Tensor, name: &str, height: usize) -> Result<Scales, Error> {
        let found =
            Dtype::SCALE_SUFFIXES.into_iter().find_map(|end| (self.lookup)(&format!("{name}{end}")).transpose());
        let found = found.transpose()?.filter(|scales| scales.dtype.block_bytes > 1);
        let scales =
            found.ok_or_else(|| mismatch(format!("{} is FP8 and has no {name}_scale_inv or _scale", weights.label)))?;
        let (matrices, width) = (weights.rows / height, weights.columns);
        let fits = |[rows, columns]: &[usize; 2]| {
            let across = width.div_ceil(*columns);
            scales.rows * scales.columns == matrices * height.div_ceil(*rows) * across
                && (across == 1 || across == scales.columns)
        };
        let block = self.config.storage.fp8_block.into_iter().chain([[1, width], [height, width]]).find(fits);
        let misfit = || {
            mismatch(format!("{} has shape {:?}, which doesn't fit {:?}", scales.label, scales.shape, weights.shape))
        };
        let block = block.ok_or_else(misfit)?;
        Ok(Scales {
            values: Source::new(scales, None).floats().map_err(baton_kernels::Error::from)?.into(),
            block,
            height,
        })
    }
}
