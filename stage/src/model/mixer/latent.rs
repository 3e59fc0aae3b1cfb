//! Latent attention, which caches for each token only a short vector and one rotated key.
//!
//! Every head's key and value are linear in that vector. So the keys' matrix is applied to the queries instead, all heads
//! attend to the cached rows as they are, and the values' matrix comes last. Prefill does the same, for the same bits.

use baton_kernels::{Attention, Backend, Heads, Norm, Paged, Write};
use baton_model::{LatentAttention, Linear, Scope};
use baton_wire::BlockKind;

use super::attention::rotary_column;
use super::indexed::{Indexed, IndexedRows};
use super::sizes::{CacheSizes, LayerCaches};
use crate::Error;
use crate::model::loader::{Loader, Part, columns, nth};
use crate::model::stopwatch::Stopwatch;

pub struct Latent<B: Backend> {
    query_down: Option<(B::Matrix, Norm<B>)>,
    /// Each gives the columns that turn, and then the others.
    queries: [B::Matrix; 2],
    key: [B::Matrix; 2],
    key_norm: Norm<B>,
    /// By head: from a query into the latent space, and from there to a value.
    into_latent: B::GroupedMatrix,
    from_latent: B::GroupedMatrix,
    reach: Reach<B>,
    heads: Heads,
}

/// Which earlier tokens are attended to.
enum Reach<B: Backend> {
    All(Attention<B>),
    Chosen(Box<Indexed<B>>),
}

pub struct LatentRows<B: Backend> {
    /// Before and after their norms.
    short_query: [B::Rows; 2],
    short_key: [B::Rows; 2],
    queries: [B::Rows; 2],
    rotary_key: B::Rows,
    /// Each head's query, and later its result.
    latents: B::Rows,
    indexed: Option<IndexedRows<B>>,
}

/// A head is the columns that turn, and then the latent ones.
fn heads(query: usize, spec: &LatentAttention) -> Heads {
    Heads { latent: spec.rank(), ..Heads::new(query, 1, spec.rope.dim + spec.rank()) }
}

/// The width of the rows that enter attention. Sparse attention takes its key apart from them.
pub fn entering_width(spec: &LatentAttention) -> usize {
    (spec.heads + usize::from(spec.indexer.is_none())) * heads(spec.heads, spec).dim
}

pub fn load_output<B: Backend>(
    loader: &mut Loader<B>,
    scope: &Scope,
    spec: &LatentAttention,
) -> Result<B::Matrix, Error> {
    loader.output(&spec.weights(scope).output, [columns(loader.rank.heads(spec.heads), spec.value_dim)])
}

impl<B: Backend> LatentRows<B> {
    pub fn new(backend: &mut B, spec: &LatentAttention, capacity: usize) -> Result<Self, Error> {
        let query_rank = spec.query_rank();
        let indexed =
            spec.indexer.map(|indexer| IndexedRows::new(backend, &indexer, heads(spec.heads, spec), capacity));
        let mut rows = |width| backend.rows(capacity, width);
        Ok(Self {
            short_query: [rows(query_rank)?, rows(query_rank)?],
            short_key: [rows(spec.rank())?, rows(spec.rank())?],
            queries: [rows(spec.heads * spec.rope.dim)?, rows(spec.heads * spec.nope_dim)?],
            rotary_key: rows(spec.rope.dim)?,
            latents: rows(spec.heads * spec.rank())?,
            indexed: indexed.transpose()?,
        })
    }
}

impl<B: Backend> Latent<B> {
    /// `first_key` is as in [`Attention`].
    pub fn load(
        loader: &mut Loader<B>,
        scope: &Scope,
        spec: &LatentAttention,
        first_key: usize,
    ) -> Result<Self, Error> {
        let weights = spec.weights(scope);
        let own = loader.rank.heads(spec.heads);
        let starts = own.clone().map(|head| head * spec.head_dim());
        let turning = |first: usize| (0..spec.rope.dim).map(move |column| first + rotary_column(&spec.rope, column));
        let rows_of = |loader: &mut Loader<B>, linear: &Linear, rows: Vec<usize>| {
            loader.linear(&[Part::new(&linear.weight, rows)], &[], None)
        };

        let query_down = match weights.query_down.zip(spec.query_norm) {
            Some((down, norm)) => Some((loader.whole(&down)?, loader.norm(scope, &norm)?)),
            None => None,
        };
        let queries = [
            rows_of(loader, &weights.queries, starts.clone().flat_map(|at| turning(at + spec.nope_dim)).collect())?,
            rows_of(loader, &weights.queries, starts.flat_map(|at| at..at + spec.nope_dim).collect())?,
        ];
        let key = [
            rows_of(loader, &weights.latent, turning(spec.rank()).collect())?,
            rows_of(loader, &weights.latent, (0..spec.rank()).collect())?,
        ];

        // These two are small, and are never quantised at load. Newer GGUF files have them in the form that is needed.
        let [mut into_latent, mut from_latent] = [(); 2].map(|()| loader.backend.grouped_matrix(own.len(), own.len()));
        if loader.has(&weights.kv_up)? {
            let both = loader.source(&weights.kv_up)?;
            for rows in own.clone().map(|head| nth(head, spec.nope_dim + spec.value_dim)) {
                let keys = both.rows(rows.clone().take(spec.nope_dim)).transposed();
                loader.member(&mut into_latent, &[&keys.map_err(baton_kernels::Error::from)?], None, false)?;
                loader.member(&mut from_latent, &[&both.rows(rows.skip(spec.nope_dim))], None, false)?;
            }
        } else {
            let keys = loader.source(&weights.kv_up_by_head[0])?;
            let values = loader.source(&weights.kv_up_by_head[1])?;
            for head in own.clone() {
                loader.member(&mut into_latent, &[&keys.rows(nth(head, spec.rank()))], None, false)?;
                loader.member(&mut from_latent, &[&values.rows(nth(head, spec.value_dim))], None, false)?;
            }
        }
        let heads = Heads { dtype: CacheSizes::assigned(loader.assignment).dtype, ..heads(own.len(), spec) };
        let reach = if spec.indexer.is_some() {
            Reach::Chosen(Indexed::load(loader, scope, spec, heads, first_key)?.into())
        } else {
            let plain = Attention::plain(loader.backend.kv_cache(0, heads)?, heads);
            Reach::All(Attention { first_key, scale: spec.scale, amplitude: spec.rope.amplitude(), ..plain })
        };
        let key_norm = loader.norm(scope, &spec.latent_norm)?;
        Ok(Self { query_down, queries, key, key_norm, into_latent, from_latent, reach, heads })
    }

    pub fn resize(&mut self, backend: &mut B, sizes: CacheSizes) -> Result<(), Error> {
        match &mut self.reach {
            Reach::All(it) => it.cache = backend.kv_cache(sizes.pages, Heads { dtype: sizes.dtype, ..self.heads })?,
            Reach::Chosen(indexed) => indexed.caches().try_for_each(|cache| cache.resize(backend, sizes))?,
        }
        Ok(())
    }

    pub fn caches(&mut self) -> LayerCaches<'_, B> {
        match &mut self.reach {
            Reach::All(it) => vec![(BlockKind::Page, Paged::Kv(&mut it.cache))],
            Reach::Chosen(indexed) => indexed.caches().map(|cache| cache.paged()).collect(),
        }
    }

    /// Makes the rows that enter attention.
    fn project(&self, backend: &mut B, normed: &B::Rows, rows: &mut LatentRows<B>, entering: &mut B::Rows) {
        let LatentRows { short_query, short_key, queries, rotary_key, latents, indexed } = rows;
        let mut shorten = |matrix, norm, [raw, out]: &mut [B::Rows; 2]| {
            backend.project(normed, matrix, Write::Replace, raw);
            backend.rms_norm(raw, norm, out);
        };
        shorten(&self.key[1], &self.key_norm, short_key);
        self.query_down.iter().for_each(|(matrix, norm)| shorten(matrix, norm, short_query));
        let query_input = if self.query_down.is_some() { &short_query[1] } else { normed };
        for (matrix, out) in self.queries.iter().zip(&mut *queries) {
            backend.project(query_input, matrix, Write::Replace, out);
        }
        backend.project(normed, &self.key[0], Write::Replace, rotary_key);
        backend.project_each(&queries[1], &self.into_latent, None, latents);

        let Heads { query: heads, dim, latent, .. } = self.heads;
        backend.scatter(&queries[0], heads, 0, dim, entering);
        backend.scatter(latents, heads, dim - latent, dim, entering);
        let (key, first) = indexed.as_mut().map_or((entering, heads * dim), |rows| (&mut rows.key, 0));
        backend.scatter(rotary_key, 1, first, dim, key);
        backend.scatter(&short_key[1], 1, first + dim - latent, dim, key);
    }

    /// Sparse attention takes the `selection`, and makes it first if it has an indexer.
    pub fn mix(
        &mut self,
        backend: &mut B,
        normed: &B::Rows,
        batch: &B::Batch,
        rows: &mut LatentRows<B>,
        [selection, entering, values]: [&mut B::Rows; 3],
        stopwatch: &mut Stopwatch,
    ) {
        self.project(backend, normed, rows, entering);
        stopwatch.record(backend, "mixer_input");
        match &mut self.reach {
            Reach::All(attention) => backend.attend(entering, attention, batch, &mut rows.latents),
            Reach::Chosen(indexed) => {
                let own = rows.indexed.as_mut().expect("sparse attention has rows of its own");
                indexed.select(backend, [normed, &rows.short_query[1]], batch, own, selection);
                stopwatch.record(backend, "indexer");
                indexed.attend(backend, [entering, &mut own.key], batch, selection, &mut rows.latents);
            }
        }
        backend.project_each(&rows.latents, &self.from_latent, None, values);
        stopwatch.record(backend, "attention");
    }

    pub fn is_dense(&self) -> bool {
        matches!(self.reach, Reach::All(_))
    }

    /// Enters the rows into the cache, if it [`is_dense`](Self::is_dense).
    pub fn store(
        &mut self,
        backend: &mut B,
        normed: &B::Rows,
        batch: &B::Batch,
        rows: &mut LatentRows<B>,
        entering: &mut B::Rows,
    ) {
        self.project(backend, normed, rows, entering);
        if let Reach::All(attention) = &mut self.reach {
            backend.store_keys(entering, attention, batch);
        }
    }
}
