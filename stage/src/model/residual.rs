//! The residual stream, and how a block is joined to it.

use baton_kernels::{Backend, Norm, Write};
use baton_model::{self as spec, ModelSpec, NormPlace, Scope};

use super::loader::Loader;
use super::norm::StreamNorm;
use super::stopwatch::Stopwatch;
use super::streams::{Connection, ConnectionRows, repeat};
use crate::Error;

pub struct Stream<B: Backend> {
    /// With all its streams, if it has several.
    pub residual: B::Rows,
    /// Free between layers.
    pub normed: B::Rows,
    /// A block's output, unless that goes straight into the residual stream.
    output: B::Rows,
    connection: Option<ConnectionRows<B>>,
    /// How many streams there are, and their width.
    shape: [usize; 2],
    is_parallel: bool,
}

/// What a block's body is given.
pub struct Input<'a, B: Backend> {
    /// Before and after the block's norm.
    pub raw: &'a B::Rows,
    pub normed: &'a B::Rows,
    /// Whether other ranks have parts of its output.
    pub is_parallel: bool,
}

/// The sum of all ranks' `part`, and then whichever of the two rows is free.
pub fn sum_parts<'a, B: Backend>(
    backend: &mut B,
    is_parallel: bool,
    part: &'a mut B::Rows,
    spare: &'a mut B::Rows,
) -> [&'a mut B::Rows; 2] {
    if !is_parallel {
        return [part, spare];
    }
    backend.scale(part, 0.0, Write::Replace, spare);
    backend.add_parts(part, spare);
    [spare, part]
}

impl<B: Backend> Stream<B> {
    /// `are_plain` says whether every block's output can go straight into it.
    pub fn new(
        backend: &mut B,
        spec: &ModelSpec,
        capacity: usize,
        are_plain: bool,
        is_parallel: bool,
    ) -> Result<Self, Error> {
        let connection =
            spec.layers[0].mixer.hyper.map(|hyper| ConnectionRows::new(backend, &hyper, spec.hidden, capacity));
        Ok(Self {
            connection: connection.transpose()?,
            residual: backend.rows(capacity, spec.residual_width())?,
            normed: backend.rows(capacity, spec.hidden)?,
            output: backend.rows(if are_plain && !is_parallel { 0 } else { capacity }, spec.hidden)?,
            shape: [spec.residual_width() / spec.hidden, spec.hidden],
            is_parallel,
        })
    }

    /// Starts it with the rows of `table` for `tokens`, times `scale`.
    pub fn embed(&mut self, backend: &mut B, table: &B::Matrix, tokens: &[u32], scale: f32) {
        if self.connection.is_none() && scale == 1.0 {
            return backend.embed(table, tokens, &mut self.residual);
        }
        backend.embed(table, tokens, &mut self.normed);
        if self.connection.is_none() {
            return backend.scale(&self.normed, scale, Write::Replace, &mut self.residual);
        }
        backend.scale(&self.normed, scale, Write::Replace, &mut self.output);
        repeat(backend, &self.output, self.shape, &mut self.residual);
    }

    /// Adds what is in `normed`, after that norm. It is for a model with one stream, whose blocks aren't plain.
    pub fn add_through(&mut self, backend: &mut B, norm: &Norm<B>) {
        backend.rms_norm(&self.normed, norm, &mut self.output);
        backend.scale(&self.output, 1.0, Write::Add, &mut self.residual);
    }

    /// For a model with one stream.
    pub fn multiply(&mut self, backend: &mut B, factor: f32) {
        backend.scale(&self.residual, factor, Write::Replace, &mut self.normed);
        backend.scale(&self.normed, 1.0, Write::Replace, &mut self.residual);
    }
}

/// How a block is joined to the residual stream.
pub struct Residual<B: Backend> {
    connection: Option<Connection<B>>,
    norm: StreamNorm<B>,
    norm_place: NormPlace,
    post_norm: Option<Norm<B>>,
    scale: f32,
    is_plain: bool,
    /// The body sums the ranks' parts itself.
    is_summed: bool,
}

impl<B: Backend> Residual<B> {
    pub fn load<T>(
        loader: &mut Loader<B>,
        scope: &Scope,
        block: &spec::Block<T>,
        is_summed: bool,
    ) -> Result<Self, Error> {
        Ok(Self {
            connection: block.hyper.map(|hyper| Connection::load(loader, scope, &hyper)).transpose()?,
            norm: StreamNorm::load(loader, scope, &block.norm)?,
            norm_place: block.norm_place,
            post_norm: block.post_norm.map(|norm| loader.norm(scope, &norm)).transpose()?,
            scale: block.scale,
            is_plain: block.is_plain() && !is_summed,
            is_summed,
        })
    }

    /// Leaves the body's input in `stream.normed`.
    pub fn read(&self, backend: &mut B, stream: &mut Stream<B>) {
        match self.connection.as_ref().zip(stream.connection.as_mut()) {
            Some((connection, rows)) => {
                connection.merge(backend, &stream.residual, rows);
                self.norm.apply(backend, &rows.merged, &mut stream.normed);
            }
            // The body may write to the residual stream while it reads its input.
            None if self.norm_place == NormPlace::Sum => {
                backend.scale(&stream.residual, 1.0, Write::Replace, &mut stream.normed)
            }
            None => self.norm.apply(backend, &stream.residual, &mut stream.normed),
        }
    }

    /// `body` writes this rank's part of its output. Only one that is not plain may read its raw input.
    pub fn add(
        &self,
        backend: &mut B,
        stream: &mut Stream<B>,
        stopwatch: &mut Stopwatch,
        body: impl FnOnce(&mut B, Input<B>, (Write, &mut B::Rows), &mut Stopwatch),
    ) {
        self.read(backend, stream);
        stopwatch.record(backend, "rms_norm");
        self.write(backend, stream, stopwatch, body);
        if self.norm_place == NormPlace::Sum {
            self.norm.apply_in_place(backend, &mut stream.residual);
            stopwatch.record(backend, "layer_norm");
        }
    }

    fn write(
        &self,
        backend: &mut B,
        stream: &mut Stream<B>,
        stopwatch: &mut Stopwatch,
        body: impl FnOnce(&mut B, Input<B>, (Write, &mut B::Rows), &mut Stopwatch),
    ) {
        let Stream { residual, normed, output, connection, is_parallel, .. } = stream;
        let is_parallel = *is_parallel;
        if self.is_plain && !is_parallel {
            return body(backend, Input { raw: normed, normed, is_parallel }, (Write::Add, residual), stopwatch);
        }
        body(backend, Input { raw: residual, normed, is_parallel }, (Write::Replace, output), stopwatch);
        if self.is_plain {
            backend.add_parts(output, residual);
            return stopwatch.record(backend, "add_parts");
        }
        let [mut output, spare] = sum_parts(backend, is_parallel && !self.is_summed, output, normed);
        if let Some(norm) = &self.post_norm {
            backend.rms_norm(output, norm, spare);
            output = spare;
        }
        match self.connection.as_ref().zip(connection.as_ref()) {
            Some((connection, rows)) => connection.spread(backend, output, rows, residual),
            None => backend.scale(output, self.scale, Write::Add, residual),
        }
        stopwatch.record(backend, "add_residual");
    }
}
