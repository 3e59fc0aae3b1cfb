//! Latent attention, which caches for each token only a short vector and one rotated key.
//!
//! Every head's key and value are linear in that vector. So the keys' matrix is applied to the queries instead, all heads
//! attend to the cached rows as they are, and the values' matrix comes last. Prefill does the same, for the same bits.

use baton_kernels::{Attention, Backend, Heads, Norm, Write};
use baton_topology::{LatentConfig, ModelConfig};

use crate::Error;
use crate::model::mixer::{attention, rotary_column};
use crate::model::stopwatch::Stopwatch;
use crate::model::weights::{Loader, Part, nth};

/// The inner norms don't follow the config.
const NORM_EPSILON: f32 = 1e-6;

pub struct Latent<B: Backend> {
    query_down: Option<(B::Matrix, Norm<B>)>,
    /// Each gives the columns that turn, and then the others.
    queries: [B::Matrix; 2],
    key: [B::Matrix; 2],
    key_norm: Norm<B>,
    /// By head: from a query into the latent space, and from there to a value.
    into_latent: B::GroupedMatrix,
    from_latent: B::GroupedMatrix,
    pub attention: Attention<B>,
    pub heads: Heads,
}

pub struct LatentRows<B: Backend> {
    /// Before and after their norms.
    short_query: [B::Rows; 2],
    short_key: [B::Rows; 2],
    queries: [B::Rows; 2],
    rotary_key: B::Rows,
    /// Each head's query, and later its result.
    latents: B::Rows,
    entering: B::Rows,
    values: B::Rows,
}

/// A head is the columns that turn, and then the latent ones.
fn heads(query: usize, config: &ModelConfig, latent: LatentConfig) -> Heads {
    Heads { query, kv: 1, dim: config.rope.dim + latent.rank, latent: latent.rank }
}

impl<B: Backend> LatentRows<B> {
    pub fn new(backend: &mut B, config: &ModelConfig, latent: LatentConfig, capacity: usize) -> Result<Self, Error> {
        let (heads, query_rank) = (heads(config.heads, config, latent), latent.query_rank.unwrap_or(0));
        let mut rows = |width| backend.rows(capacity, width);
        Ok(Self {
            short_query: [rows(query_rank)?, rows(query_rank)?],
            short_key: [rows(latent.rank)?, rows(latent.rank)?],
            queries: [rows(heads.query * config.rope.dim)?, rows(heads.query * latent.still_dim)?],
            rotary_key: rows(config.rope.dim)?,
            latents: rows(heads.outputs())?,
            entering: rows(heads.inputs(false))?,
            values: rows(heads.query * latent.value_dim)?,
        })
    }
}

impl<B: Backend> Latent<B> {
    /// `first_key` is as in [`Attention`].
    pub fn load(loader: &mut Loader<B>, prefix: &str, latent: LatentConfig, first_key: usize) -> Result<Self, Error> {
        let (config, own, LatentConfig { query_rank, rank, still_dim, value_dim }) =
            (loader.config, loader.share.heads.clone(), latent);
        let (&ModelConfig { hidden, heads: all, head_dim, .. }, name) =
            (config, |name: &str| format!("{prefix}.self_attn.{name}"));
        let turning =
            |first: usize| (0..config.rope.dim).map(move |column| first + rotary_column(&config.rope, column));
        let norm = |loader: &mut Loader<B>, kind, width| {
            loader.norm(&name(kind), width).map(|norm| Norm { epsilon: NORM_EPSILON, ..norm })
        };
        let linear = |loader: &mut Loader<B>, kind, [outputs, inputs]: [usize; 2], rows: Vec<usize>| {
            loader.linear(&[Part::new(name(kind), outputs, rows)], inputs, false, false)
        };

        let down = |rank| {
            Ok::<_, Error>((
                linear(loader, "q_a_proj", [rank, hidden], (0..rank).collect())?,
                norm(loader, "q_a_layernorm", rank)?,
            ))
        };
        let query_down = query_rank.map(down).transpose()?;
        let (kind, shape) =
            (if query_rank.is_some() { "q_b_proj" } else { "q_proj" }, [all * head_dim, query_rank.unwrap_or(hidden)]);
        let queries = [
            linear(loader, kind, shape, own.clone().flat_map(|head| turning(head * head_dim + still_dim)).collect())?,
            linear(
                loader,
                kind,
                shape,
                own.clone().flat_map(|head| head * head_dim..head * head_dim + still_dim).collect(),
            )?,
        ];
        let (kind, shape) = ("kv_a_proj_with_mqa", [rank + config.rope.dim, hidden]);
        let key =
            [linear(loader, kind, shape, turning(rank).collect())?, linear(loader, kind, shape, (0..rank).collect())?];

        // These two are small, and are never quantised at load. Newer GGUF files have them in the form that is needed.
        let [mut into_latent, mut from_latent] = [(); 2].map(|()| loader.backend.grouped_matrix(own.len(), own.len()));
        if loader.has(&name("k_b_proj.weight"))? {
            let keys = loader.source(&name("k_b_proj.weight"), &[all, rank, still_dim])?;
            let values = loader.source(&name("v_b_proj.weight"), &[all, value_dim, rank])?;
            for head in own.clone() {
                loader.member(&mut into_latent, &[&keys.rows(nth(head, rank))], false)?;
                loader.member(&mut from_latent, &[&values.rows(nth(head, value_dim))], false)?;
            }
        } else {
            let both = loader.source(&name("kv_b_proj.weight"), &[all * (still_dim + value_dim), rank])?;
            for rows in own.clone().map(|head| nth(head, still_dim + value_dim)) {
                let keys = both.rows(rows.clone().take(still_dim)).transposed().map_err(baton_kernels::Error::from)?;
                loader.member(&mut into_latent, &[&keys], false)?;
                loader.member(&mut from_latent, &[&both.rows(rows.skip(still_dim))], false)?;
            }
        }
        let (heads, key_norm) = (heads(own.len(), config, latent), norm(loader, "kv_a_layernorm", rank)?);
        let attention = Attention { first_key, ..attention(loader, heads)? };
        Ok(Self { query_down, queries, key, key_norm, into_latent, from_latent, attention, heads })
    }

    pub fn mix<'a>(
        &mut self,
        backend: &mut B,
        normed: &B::Rows,
        batch: &B::Batch,
        rows: &'a mut LatentRows<B>,
        stopwatch: &mut Stopwatch,
    ) -> &'a B::Rows {
        let LatentRows { short_query, short_key, queries, rotary_key, latents, entering, values } = rows;
        let mut shorten = |matrix, norm, [raw, out]: &mut [B::Rows; 2]| {
            backend.project(normed, matrix, Write::Replace, raw);
            backend.rms_norm(raw, norm, out);
        };
        shorten(&self.key[1], &self.key_norm, short_key);
        self.query_down.iter().for_each(|(matrix, norm)| shorten(matrix, norm, short_query));
        for (matrix, out) in self.queries.iter().zip(&mut *queries) {
            backend.project(
                if self.query_down.is_some() { &short_query[1] } else { normed },
                matrix,
                Write::Replace,
                out,
            );
        }
        backend.project(normed, &self.key[0], Write::Replace, rotary_key);
        backend.project_each(&queries[1], &self.into_latent, None, latents);

        let Heads { query: heads, dim, latent, .. } = self.heads;
        backend.scatter(&queries[0], heads, 0, dim, entering);
        backend.scatter(latents, heads, dim - latent, dim, entering);
        backend.scatter(rotary_key, 1, heads * dim, dim, entering);
        backend.scatter(&short_key[1], 1, heads * dim + dim - latent, dim, entering);
        stopwatch.record(backend, "mixer_input");
        backend.attend(entering, &mut self.attention, batch, latents);
        backend.project_each(latents, &self.from_latent, None, values);
        stopwatch.record(backend, "attention");
        values
    }
}
