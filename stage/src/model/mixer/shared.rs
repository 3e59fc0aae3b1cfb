//! Attention that has only queries, and reads the cache of an earlier layer.

use baton_kernels::{Attention, Backend, PieceNorm, Write};
use baton_model::{self as spec, Scope};

use super::attention::load_matrices;
use crate::Error;
use crate::model::loader::Loader;
use crate::model::projection::{AdapterRows, Projection};

pub struct SharedKv<B: Backend> {
    pub queries: Projection<B>,
    norm: Option<PieceNorm<B>>,
    /// The layer that holds the cache.
    pub holder: usize,
    /// This rank's.
    pub heads: usize,
}

impl<B: Backend> SharedKv<B> {
    /// With the matrix for its output.
    pub fn load(
        loader: &mut Loader<B>,
        scope: &Scope,
        spec: &spec::Attention,
        holder: usize,
    ) -> Result<(Self, Projection<B>), Error> {
        let [queries, output] = load_matrices(loader, scope, spec)?;
        let heads = loader.rank.heads(spec.heads).len();
        let norm = spec.qk_norms.map(|[norm, _]| loader.norm(scope, &norm)).transpose()?;
        let norm = norm.map(|norm| PieceNorm { norm, first: 0, pieces: heads, bias: None });
        Ok((Self { queries, norm, holder, heads }, output))
    }

    /// The window and the scale are those of the `holder`.
    pub fn attend(
        &self,
        backend: &mut B,
        normed: &B::Rows,
        (holder, batch): (&mut Attention<B>, &B::Batch),
        adapters: &mut AdapterRows<B>,
        [entering, leaving]: [&mut B::Rows; 2],
    ) {
        self.queries.apply(backend, normed, adapters, Write::Replace, entering);
        self.norm.iter().for_each(|norm| backend.norm_pieces(entering, norm, None));
        backend.attend_stored(entering, holder, batch, leaving);
    }
}
