//! Moving named tensors from a file to a back end.

use std::io;

use baton_kernels::{Backend, Dtype, MatrixSpec, Norm, WeightSource};
use baton_topology::{ModelConfig, Tensor};

use crate::Error;

/// Finds the tensor with a name, and checks its shape.
pub type Lookup<'a> = &'a mut dyn FnMut(&str, &[usize]) -> Result<Tensor, baton_topology::Error>;

pub struct Loader<'a, B> {
    pub backend: &'a mut B,
    pub config: &'a ModelConfig,
    pub quantize: bool,
    pub kv_pages: usize,
    pub state_slots: usize,
    pub lookup: Lookup<'a>,
}

/// One linear layer of a checkpoint.
pub struct Part {
    name: String,
    outputs: usize,
    /// Those of its outputs to take, if not all.
    only: Option<Vec<u32>>,
}

impl Part {
    pub fn new(name: String, outputs: usize) -> Self {
        Self { name, outputs, only: None }
    }

    /// Of a layer whose outputs alternate between two kinds in runs of `run`, only kind `which`.
    pub fn alternate(self, run: usize, which: usize) -> Self {
        Self {
            only: Some((0..self.outputs as u32).filter(|&output| output as usize / run % 2 == which).collect()),
            ..self
        }
    }
}

/// Linear layers that read the same input, and so load as one matrix.
pub struct Linear<'a> {
    pub parts: &'a [Part],
    pub inputs: usize,
    pub bias: bool,
    pub gated: bool,
}

impl<B: Backend> Loader<'_, B> {
    pub fn linear(&mut self, linear: Linear) -> Result<B::Matrix, Error> {
        let (mut sources, mut bias) = (Vec::new(), Vec::new());
        for Part { name, outputs, only } in linear.parts {
            let source = self.source(&format!("{name}.weight"), &[*outputs, linear.inputs])?;
            sources.push(Source { only: only.as_deref(), ..source });
            if linear.bias {
                let all = self.floats(&format!("{name}.bias"), &[*outputs])?;
                bias.extend(
                    only.as_ref().map(|rows| rows.iter().map(|&row| all[row as usize]).collect()).unwrap_or(all),
                );
            }
        }
        let parts: Vec<_> = sources.iter().map(|source| source as &dyn WeightSource).collect();
        let spec = MatrixSpec {
            parts: &parts,
            gated: linear.gated,
            bias: linear.bias.then_some(bias),
            quantize: self.quantize,
        };
        Ok(self.backend.matrix(spec)?)
    }

    /// A matrix with a row for each token of the vocabulary, or for those of `only`.
    pub fn table(&mut self, name: &str, only: Option<&[u32]>) -> Result<B::Matrix, Error> {
        let source = Source { only, ..self.source(name, &[self.config.vocab, self.config.hidden])? };
        Ok(self.backend.matrix(MatrixSpec { parts: &[&source], gated: false, bias: None, quantize: self.quantize })?)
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
        Ok(Source { tensor: (self.lookup)(name, shape)?, only: None })
    }
}

struct Source<'a> {
    tensor: Tensor,
    only: Option<&'a [u32]>,
}

impl WeightSource for Source<'_> {
    fn shape(&self) -> (usize, usize) {
        (self.only.map_or(self.tensor.rows, <[_]>::len), self.tensor.columns)
    }

    fn dtype(&self) -> Dtype {
        match self.tensor.dtype {
            baton_topology::Dtype::Bf16 => Dtype::Bf16,
            baton_topology::Dtype::F16 => Dtype::F16,
            baton_topology::Dtype::F32 => Dtype::F32,
        }
    }

    fn read_bytes(&self, first: usize, out: &mut [u8]) -> io::Result<()> {
        let Some(rows) = self.only else { return self.tensor.read_rows(first, out) };
        let mut rows = rows[first..].iter().zip(out.chunks_mut(self.tensor.row_bytes()));
        rows.try_for_each(|(&row, out)| self.tensor.read_rows(row as usize, out))
    }
}
