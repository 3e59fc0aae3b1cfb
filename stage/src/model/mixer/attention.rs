//! Attention with grouped queries: which rows of which tensors this rank takes, and the norms that
//! the back ends' attention doesn't have.

use std::ops::Range;

use baton_kernels::{Attention, Backend, Heads, Norm, PieceNorm, RelativeBias, Write};
use baton_model::{self as spec, Rope, Scope, Weight};

use super::sizes::CacheSizes;
use crate::Error;
use crate::model::loader::{Loader, Part, columns};
use crate::model::projection::{AdapterRows, Projection};
use crate::model::residual::sum_parts;
use crate::model::streams::unweighted;

/// Which of a head's stored columns goes to `column`. Back ends pair the two halves of the columns that turn.
pub fn rotary_column(rope: &Rope, column: usize) -> usize {
    if rope.adjacent && column < rope.dim { column % (rope.dim / 2) * 2 + column / (rope.dim / 2) } else { column }
}

/// The matrix that gives queries, keys, values and any gates, and the one for the output.
pub fn load_matrices<B: Backend>(
    loader: &mut Loader<B>,
    scope: &Scope,
    spec: &spec::Attention,
) -> Result<[Projection<B>; 2], Error> {
    let weights = spec.weights(scope);
    let dim = spec.head_dim;
    let queries = columns(loader.rank.heads(spec.heads), dim);
    let keys = columns(loader.rank.heads(spec.kv_heads), dim);
    let turned = |column: usize| {
        spec.rope.as_ref().map_or(column, |rope| column / dim * dim + rotary_column(rope, column % dim))
    };
    // With gates, the checkpoint follows each head's queries with that head's gates.
    let kinds = 1 + usize::from(spec.gated);
    let of_queries = |kind: usize, column: usize| (column / dim * kinds + kind) * dim + column % dim;
    // Which of the three stored matrices, and its rows.
    let wanted = |turned: &dyn Fn(usize) -> usize| {
        let mut wanted: Vec<(usize, Vec<usize>)> = vec![
            (0, queries.clone().map(|column| of_queries(0, turned(column))).collect()),
            (1, keys.clone().map(turned).collect()),
            (2, keys.clone().collect()),
        ];
        wanted.extend(spec.gated.then(|| (0, queries.clone().map(|column| of_queries(1, column)).collect())));
        if spec.keys_from.is_some() {
            wanted.truncate(1);
        }
        wanted
    };
    let parts = |wanted: &[(usize, Vec<usize>)], apart: &[&Weight], fused: &Weight, is_apart: bool| {
        let part = |(matrix, rows): &(usize, Vec<usize>)| {
            let above: usize = apart[..*matrix].iter().map(|weight| weight.shape[0]).sum();
            let (weight, first) = if is_apart { (apart[*matrix], 0) } else { (fused, above) };
            Part::new(weight, rows.iter().map(|row| first + row))
        };
        Vec::from_iter(wanted.iter().map(part))
    };
    let stored = wanted(&turned);
    let matrices = weights.qkv.each_ref().map(|linear| &linear.weight);
    let rows = parts(&stored, &matrices, &weights.fused.weight, loader.has(matrices[0])?);
    let biases: Vec<_> = weights.qkv.iter().flat_map(|linear| &linear.bias).collect();
    let biases = match &weights.fused.bias {
        Some(fused) => parts(&stored, &biases, fused, loader.has(biases[0])?),
        None => Vec::new(),
    };
    let input = loader.linear(&rows, &biases, None)?;
    let output = loader.output(&weights.output, [queries.clone()])?;
    if !loader.takes_adapters() {
        return Ok([input, output].map(Projection::fixed));
    }
    // Only GGUF's converter reorders the rows, and an adapter has them as they were before.
    let original = wanted(&|column| column);
    let forms = [true, false].map(|is_apart| parts(&original, &matrices, &weights.fused.weight, is_apart));
    let whole = vec![Part::new(&weights.output.weight, 0..scope.hidden)];
    Ok([Projection::new(input, forms, None), Projection::new(output, [whole], Some(queries.collect()))])
}

/// Of a rank's share, with an F16 cache.
pub fn heads(spec: &spec::Attention) -> Heads {
    Heads { is_biased: spec.relative_bias.is_some(), ..Heads::new(spec.heads, spec.kv_heads, spec.head_dim) }
}

fn load_bias<B: Backend>(loader: &mut Loader<B>, spec: &spec::Attention) -> Result<Option<RelativeBias<B>>, Error> {
    let Some(bias) = spec.relative_bias else { return Ok(None) };
    let by_bucket = &loader.floats(&bias.weight(spec.heads))?;
    let reach = bias.reach as isize;
    let of_head = |head| (-reach..=reach).map(move |it| by_bucket[bias.bucket(it, spec.is_causal) * spec.heads + head]);
    let table = loader.rank.heads(spec.heads).flat_map(of_head).collect();
    Ok(Some(RelativeBias { table: loader.backend.vector(table)?, reach: bias.reach }))
}

/// Over all of a rank's queries and all its keys, and the columns of each.
type SpanningNorms<B> = ([PieceNorm<B>; 2], [Range<usize>; 2]);

pub struct Grouped<B: Backend> {
    pub input: Projection<B>,
    spanning_norms: Option<SpanningNorms<B>>,
    value_norm: Option<PieceNorm<B>>,
    ranks: usize,
    pub attention: Attention<B>,
    heads: Heads,
    /// Otherwise it has no pages of its own.
    pub is_causal: bool,
}

impl<B: Backend> Grouped<B> {
    /// With the matrix for its output. It has no pages yet. `first_key` is as in [`Attention`].
    pub fn load(
        loader: &mut Loader<B>,
        scope: &Scope,
        spec: &spec::Attention,
        first_key: usize,
    ) -> Result<(Self, Projection<B>), Error> {
        let [input, output] = load_matrices(loader, scope, spec)?;
        let dim = spec.head_dim;
        let [queries, keys] = [spec.heads, spec.kv_heads].map(|heads| loader.rank.heads(heads));
        let heads = Heads {
            dtype: CacheSizes::assigned(loader.assignment).dtype,
            query: queries.len(),
            kv: keys.len(),
            ..heads(spec)
        };
        let mut norms = None;
        let mut spanning_norms = None;
        match &spec.qk_norms {
            Some([query, key]) if spec.norms_span_heads => {
                let places = [0..heads.query, heads.query..heads.query + heads.kv].map(|heads| columns(heads, dim));
                let mut share = |norm: &spec::Norm, own: &Range<usize>, first| {
                    let weight = loader.floats(&norm.weight(scope))?[columns(own.clone(), dim)].to_vec();
                    let norm = Norm { weight: loader.backend.vector(weight)?, epsilon: norm.epsilon };
                    Ok::<_, Error>(PieceNorm { norm, first, pieces: 1, bias: None })
                };
                spanning_norms = Some(([share(query, &queries, 0)?, share(key, &keys, places[1].start)?], places));
            }
            Some([query, key]) => norms = Some([loader.norm(scope, query)?, loader.norm(scope, key)?]),
            None => {}
        }
        let value_norm = spec.qk_norms.filter(|_| spec.norms_values).map(|[_, key]| {
            let norm = unweighted(loader.backend, dim, key.epsilon)?;
            Ok::<_, Error>(PieceNorm { norm, first: (heads.query + heads.kv) * dim, pieces: heads.kv, bias: None })
        });
        let sinks = spec.weights(scope).sinks.map(|sinks| loader.floats(&sinks)).transpose()?;
        let attention = Attention {
            cache: loader.backend.kv_cache(0, heads)?,
            bias: load_bias(loader, spec)?,
            norms,
            window: spec.window,
            first_key,
            gated: spec.gated,
            scale: spec.scale,
            amplitude: spec.rope.as_ref().map_or(1.0, Rope::amplitude),
            sinks: sinks.map(|sinks| loader.backend.vector(sinks[queries].to_vec())).transpose()?,
        };
        let value_norm = value_norm.transpose()?;
        Ok((
            Self {
                input,
                spanning_norms,
                value_norm,
                ranks: loader.rank.count,
                attention,
                heads,
                is_causal: spec.is_causal,
            },
            output,
        ))
    }

    pub fn resize(&mut self, backend: &mut B, sizes: CacheSizes) -> Result<(), Error> {
        if !self.is_causal {
            return Ok(());
        }
        let pages = if self.attention.window.is_some() { sizes.window_pages } else { sizes.pages };
        self.attention.cache = backend.kv_cache(pages, Heads { dtype: sizes.dtype, ..self.heads })?;
        Ok(())
    }

    /// Makes the rows that enter attention. The two `spare` rows are two wide.
    pub fn project(
        &self,
        backend: &mut B,
        normed: &B::Rows,
        [part, spare]: &mut [B::Rows; 2],
        adapters: &mut AdapterRows<B>,
        entering: &mut B::Rows,
    ) {
        self.input.apply(backend, normed, adapters, Write::Replace, entering);
        if let Some((norms, places)) = &self.spanning_norms {
            // Every head is on as many ranks as any other, so the mean of the ranks' means is that of all heads.
            backend.mean_squares(entering, places.clone(), 1.0 / self.ranks as f32, part);
            let [means, _] = sum_parts(backend, self.ranks > 1, part, spare);
            norms
                .iter()
                .enumerate()
                .for_each(|(column, norm)| backend.norm_pieces(entering, norm, Some((means, column))));
        }
        self.value_norm.iter().for_each(|norm| backend.norm_pieces(entering, norm, None));
    }
}
