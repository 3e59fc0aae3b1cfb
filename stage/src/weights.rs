//! Moving named tensors from a file to a back end.

use std::io;
use std::ops::Range;

use baton_kernels::{Backend, Dtype, MatrixSpec, Norm, WeightSource};
use baton_topology::{ModelConfig, Share, Tensor};
use baton_wire::{Assignment, Quantization};

use crate::Error;

/// Finds the tensor with a name, and checks its shape.
pub type Lookup<'a> = &'a mut dyn FnMut(&str, &[usize]) -> Result<Tensor, Error>;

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
    only: Vec<u32>,
}

impl Part {
    pub fn new(name: String, outputs: usize, only: impl IntoIterator<Item = usize>) -> Self {
        Self { name, outputs, only: only.into_iter().map(|output| output as u32).collect() }
    }
}

/// The columns of some heads.
pub fn columns(heads: &Range<usize>, dim: usize) -> Range<usize> {
    heads.start * dim..heads.end * dim
}

impl<B: Backend> Loader<'_, B> {
    /// Linear layers that read the same `inputs`, as one matrix. `gated` is as in [`MatrixSpec`].
    pub fn linear(&mut self, parts: &[Part], inputs: usize, bias: bool, gated: bool) -> Result<B::Matrix, Error> {
        let (mut sources, mut biases) = (Vec::new(), Vec::new());
        for Part { name, outputs, only } in parts {
            sources.push(Source { only: Some(only), ..self.source(&format!("{name}.weight"), &[*outputs, inputs])? });
            if bias {
                let all = self.floats(&format!("{name}.bias"), &[*outputs])?;
                biases.extend(only.iter().map(|&row| all[row as usize]));
            }
        }
        self.matrix(&sources, bias.then_some(biases), gated)
    }

    /// The `columns` of a linear layer that adds to the residual stream. Of several shards, the first adds its bias.
    pub fn output(&mut self, name: &str, inputs: usize, columns: Range<usize>, bias: bool) -> Result<B::Matrix, Error> {
        let hidden = self.config.hidden;
        let source = Source { columns, ..self.source(&format!("{name}.weight"), &[hidden, inputs])? };
        let bias = (bias && self.share.rank == 0).then(|| self.floats(&format!("{name}.bias"), &[hidden]));
        self.matrix(&[source], bias.transpose()?, false)
    }

    /// A matrix with a row for each token of the vocabulary, or for those of `only`.
    pub fn table(&mut self, name: &str, only: Option<&[u32]>) -> Result<B::Matrix, Error> {
        let source = Source { only, ..self.source(name, &[self.config.vocab, self.config.hidden])? };
        self.matrix(&[source], None, false)
    }

    fn matrix(&mut self, sources: &[Source], bias: Option<Vec<f32>>, gated: bool) -> Result<B::Matrix, Error> {
        let parts: Vec<_> = sources.iter().map(|source| source as &dyn WeightSource).collect();
        let quantize = self.assignment.quantization == Quantization::Q8_0;
        Ok(self.backend.matrix(MatrixSpec { parts: &parts, gated, bias, quantize })?)
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Result<Norm<B>, Error> {
        let mut weight = self.floats(&format!("{name}.weight"), &[width])?;
        weight.iter_mut().for_each(|weight| *weight += self.config.norm_offset);
        Ok(Norm { weight: self.backend.vector(weight)?, epsilon: self.config.norm_epsilon })
    }

    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>, Error> {
        let source = self.source(name, shape)?;
        let mut values = vec![0.0; shape.iter().product()];
        source.read(0, &mut values).map_err(baton_kernels::Error::from)?;
        Ok(values)
    }

    fn source(&mut self, name: &str, shape: &[usize]) -> Result<Source<'static>, Error> {
        let tensor = (self.lookup)(name, shape)?;
        Ok(Source { columns: 0..tensor.columns, tensor, only: None })
    }
}

struct Source<'a> {
    tensor: Tensor,
    only: Option<&'a [u32]>,
    columns: Range<usize>,
}

impl WeightSource for Source<'_> {
    fn shape(&self) -> (usize, usize) {
        (self.only.map_or(self.tensor.rows, <[_]>::len), self.columns.len())
    }

    fn dtype(&self) -> Dtype {
        match self.tensor.dtype {
            baton_topology::Dtype::Bf16 => Dtype::Bf16,
            baton_topology::Dtype::F16 => Dtype::F16,
            baton_topology::Dtype::F32 => Dtype::F32,
        }
    }

    fn read_bytes(&self, first: usize, out: &mut [u8]) -> io::Result<()> {
        let row_bytes = self.columns.len() * self.tensor.value_bytes();
        let row = |index: usize| self.only.map_or(first + index, |rows| rows[first + index] as usize);
        let (count, is_whole, mut start) = (out.len() / row_bytes, self.columns.len() == self.tensor.columns, 0);
        // One read for each run of rows that lie together in the file.
        for end in (1..=count).filter(|&end| end == count || !is_whole || row(end) != row(end - 1) + 1) {
            self.tensor.read_from(row(start), self.columns.start, &mut out[start * row_bytes..end * row_bytes])?;
            start = end;
        }
        Ok(())
    }
}
