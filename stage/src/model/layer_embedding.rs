//! Per-layer embeddings, as [`spec::LayerEmbedding`] defines them. Every rank has them whole, so they need no exchange.

use std::f32::consts::FRAC_1_SQRT_2;

use baton_kernels::{Activation, Backend, Norm, Write};
use baton_model::{self as spec, LayerTables};

use super::loader::{Loader, Part, nth};
use super::mlp::activation;
use super::residual::Stream;
use crate::Error;

pub struct LayerEmbedding<B: Backend> {
    table: B::Matrix,
    mix: B::Matrix,
    /// For the outputs of those two.
    scales: [f32; 2],
    norm: Norm<B>,
    gate: B::Matrix,
    activation: Activation,
    output: B::Matrix,
    post_norm: Norm<B>,
}

/// The working space of all a stage's layers.
pub struct LayerEmbeddingRows<B: Backend> {
    narrow: [B::Rows; 2],
    /// The gates and then the input.
    joined: B::Rows,
}

impl<B: Backend> LayerEmbeddingRows<B> {
    pub fn new(backend: &mut B, spec: &spec::LayerEmbedding, capacity: usize) -> Result<Self, Error> {
        let mut rows = |width| backend.rows(capacity, width);
        Ok(Self { narrow: [rows(spec.width)?, rows(spec.width)?], joined: rows(2 * spec.width)? })
    }
}

impl<B: Backend> LayerEmbedding<B> {
    /// That of the layer with this number, if it has one.
    pub fn load(loader: &mut Loader<B>, index: usize) -> Result<Option<Self>, Error> {
        let model = loader.spec;
        let Some((spec, LayerTables { table, mix, norm })) = model.layer(index).embedding.zip(model.layer_tables())
        else {
            return Ok(None);
        };
        let scope = &model.layer_scope(index);
        let [gate, output] = spec.weights(scope);
        let table = loader.nth_columns(&table, index, spec.width)?;
        Ok(Some(Self {
            table: loader.matrix(&[table], None, None, loader.quantizes())?,
            mix: loader.linear(&[Part::new(&mix, nth(index, spec.width))], &[], None)?,
            scales: [(spec.width as f32).sqrt(), 1.0 / (model.hidden as f32).sqrt()],
            norm: loader.norm(&model.head_scope(), &norm)?,
            gate: loader.whole(&gate)?,
            activation: activation(spec.activation),
            output: loader.whole(&output)?,
            post_norm: loader.norm(scope, &spec.post_norm)?,
        }))
    }

    /// `embedded` is what entered the first layer for these `tokens`.
    pub fn add(
        &self,
        backend: &mut B,
        tokens: &[u32],
        embedded: &B::Rows,
        LayerEmbeddingRows { narrow: [one, other], joined }: &mut LayerEmbeddingRows<B>,
        stream: &mut Stream<B>,
    ) {
        let [table_scale, mix_scale] = self.scales;
        backend.project(embedded, &self.mix, Write::Replace, one);
        backend.scale(one, mix_scale, Write::Replace, other);
        backend.rms_norm(other, &self.norm, one);
        backend.embed(&self.table, tokens, other);
        backend.scale(other, table_scale, Write::Add, one);
        backend.scale(one, FRAC_1_SQRT_2, Write::Replace, other);

        backend.project(&stream.residual, &self.gate, Write::Replace, one);
        backend.concat(one, other, joined);
        backend.activate(joined, self.activation, one);
        backend.project(one, &self.output, Write::Replace, &mut stream.normed);
        stream.add_through(backend, &self.post_norm);
    }
}
