//! The MTP head's input: a token's embedding, joined with the hidden state before it.

use baton_kernels::{Backend, Norm, PieceNorm, Write};

use crate::Error;
use crate::model::loader::{Loader, nth};
use crate::model::streams::repeat;
use crate::model::workspace::Workspace;

pub struct Join<B: Backend> {
    embedding_norm: Norm<B>,
    method: Method<B>,
    /// The two halves of the rows about to run.
    pub embedded: B::Rows,
    pub previous: B::Rows,
}

enum Method<B: Backend> {
    Whole {
        hidden_norm: Norm<B>,
        fc: B::Matrix,
        joined: B::Rows,
    },
    /// Each of several streams is joined with the embedding, by the same two matrices.
    ByStream {
        hidden_norm: PieceNorm<B>,
        of_embedding: B::Matrix,
        of_streams: B::GroupedMatrix,
        hidden: usize,
    },
    /// EAGLE-3 leaves the joining to its attention.
    SideBySide {
        hidden_norm: Norm<B>,
        norms_residual: bool,
        norms_output: bool,
        /// These make its `state` from what it reads of the trunk.
        input_norms: Vec<PieceNorm<B>>,
        fc: B::Matrix,
        state: B::Rows,
    },
}

impl<B: Backend> Method<B> {
    fn hidden_state<'a>(&self, [before, after]: [&'a B::Rows; 2]) -> &'a B::Rows {
        match self {
            Self::Whole { .. } | Self::SideBySide { norms_output: true, .. } => after,
            Self::ByStream { .. } | Self::SideBySide { .. } => before,
        }
    }
}

impl<B: Backend> Join<B> {
    pub fn load(loader: &mut Loader<B>, capacity: usize) -> Result<Self, Error> {
        let spec = loader.spec;
        let weights = spec.mtp_weights();
        let hidden_norm = loader.norm(&weights.scope, &weights.hidden_norm)?;
        let method = if let Some(eagle) = &spec.mtp.eagle {
            let mut input_norms = Vec::new();
            for (part, weight) in eagle.weights(&weights.scope).input_norms.iter().enumerate() {
                let weight = loader.floats(weight)?;
                let norm = Norm { weight: loader.backend.vector(weight)?, epsilon: eagle.norm.epsilon };
                input_norms.push(PieceNorm { norm, first: part * spec.hidden, pieces: 1, bias: None });
            }
            Method::SideBySide {
                hidden_norm,
                norms_residual: eagle.norms_residual,
                norms_output: eagle.norms_output,
                input_norms,
                fc: loader.whole(&weights.fc)?,
                state: loader.backend.rows(capacity, spec.hidden)?,
            }
        } else if let Some(hyper) = spec.head.hyper {
            let [for_embedding, for_stream] = match loader.source_if_stored(&weights.fc.weight)? {
                Some(fc) => [0, 1].map(|half| fc.clone().columns([nth(half, spec.hidden)])),
                None => [loader.source(&weights.fc_halves[0].weight)?, loader.source(&weights.fc_halves[1].weight)?],
            };
            let quantize = loader.quantizes();
            let mut of_streams = loader.backend.grouped_matrix(hyper.streams, hyper.streams);
            (0..hyper.streams).try_for_each(|_| loader.member(&mut of_streams, &[&for_stream], None, quantize))?;
            Method::ByStream {
                hidden_norm: PieceNorm { norm: hidden_norm, first: 0, pieces: hyper.streams, bias: None },
                of_embedding: loader.matrix(&[for_embedding], None, None, quantize)?,
                of_streams,
                hidden: spec.hidden,
            }
        } else {
            let joined = loader.backend.rows(capacity, 2 * spec.hidden)?;
            Method::Whole { hidden_norm, fc: loader.whole(&weights.fc)?, joined }
        };
        Ok(Self {
            embedding_norm: loader.norm(&weights.scope, &weights.embedding_norm)?,
            method,
            embedded: loader.backend.rows(capacity, spec.hidden)?,
            previous: loader.backend.rows(capacity, spec.residual_width())?,
        })
    }

    /// Which of the rows before and after a final norm it takes.
    pub fn hidden_state<'a>(&self, [before, after]: [&'a B::Rows; 2]) -> &'a B::Rows {
        self.method.hidden_state([before, after])
    }

    /// Works out the states of the trunk's rows, which `hidden` has after their final norm. Returns those, and `previous`.
    pub fn trunk_states<'a>(
        &'a mut self,
        backend: &mut B,
        trunk: &'a mut Workspace<B>,
        hidden: &'a B::Rows,
    ) -> (&'a B::Rows, &'a mut B::Rows) {
        let states = match (&mut self.method, &mut trunk.taps) {
            (Method::SideBySide { input_norms, fc, state, .. }, Some(taps)) => {
                input_norms.iter().for_each(|norm| backend.norm_pieces(taps.all(), norm, None));
                backend.project(taps.all(), fc, Write::Replace, state);
                state
            }
            (method, _) => method.hidden_state([&trunk.stream.residual, hidden]),
        };
        (states, &mut self.previous)
    }

    /// Starts the residual stream. It overwrites both halves.
    pub fn apply(&mut self, backend: &mut B, rows: &mut Workspace<B>) {
        let Workspace { stream, mixer_input, .. } = rows;
        backend.rms_norm(&self.embedded, &self.embedding_norm, &mut stream.normed);
        match &mut self.method {
            Method::Whole { hidden_norm, fc, joined } => {
                backend.rms_norm(&self.previous, hidden_norm, &mut stream.residual);
                backend.concat(&stream.normed, &stream.residual, joined);
                backend.project(joined, fc, Write::Replace, &mut stream.residual);
            }
            Method::SideBySide { hidden_norm, norms_residual, .. } => {
                backend.rms_norm(&self.previous, hidden_norm, &mut stream.residual);
                mixer_input.iter_mut().for_each(|joined| backend.concat(&stream.normed, &stream.residual, joined));
                if !*norms_residual {
                    backend.scale(&self.previous, 1.0, Write::Replace, &mut stream.residual);
                }
            }
            Method::ByStream { hidden_norm, of_embedding, of_streams, hidden } => {
                backend.project(&stream.normed, of_embedding, Write::Replace, &mut self.embedded);
                backend.norm_pieces(&mut self.previous, hidden_norm, None);
                backend.project_each(&self.previous, of_streams, None, &mut stream.residual);
                repeat(backend, &self.embedded, [hidden_norm.pieces, *hidden], &mut self.previous);
                backend.scale(&self.previous, 1.0, Write::Add, &mut stream.residual);
            }
        }
    }
}
