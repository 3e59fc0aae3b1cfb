//! Loading attention: which rows of which tensors this rank takes, in the order that the back ends want.

use baton_kernels::{Attention, Backend, Heads};
use baton_model::{self as spec, Rope, Scope, Weight};

use crate::Error;
use crate::model::loader::{Loader, Part, columns};

/// Which of a head's stored columns goes to `column`. Back ends pair the two halves of the columns that turn.
pub fn rotary_column(rope: &Rope, column: usize) -> usize {
    if rope.adjacent && column < rope.dim { column % (rope.dim / 2) * 2 + column / (rope.dim / 2) } else { column }
}

/// The matrix that gives queries, keys, values and any gates, and the one for the output.
pub fn load_matrices<B: Backend>(
    loader: &mut Loader<B>,
    scope: &Scope,
    spec: &spec::Attention,
) -> Result<[B::Matrix; 2], Error> {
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
    let mut wanted: Vec<(usize, Vec<usize>)> = vec![
        (0, queries.clone().map(|column| of_queries(0, turned(column))).collect()),
        (1, keys.clone().map(turned).collect()),
        (2, keys.collect()),
    ];
    wanted.extend(spec.gated.then(|| (0, queries.clone().map(|column| of_queries(1, column)).collect())));

    let mut parts = |apart: Vec<&Weight>, fused: &Weight| -> Result<Vec<Part>, Error> {
        let is_apart = loader.has(apart[0])?;
        let part = |(matrix, rows): &(usize, Vec<usize>)| {
            let above: usize = apart[..*matrix].iter().map(|weight| weight.shape[0]).sum();
            let (weight, first) = if is_apart { (apart[*matrix], 0) } else { (fused, above) };
            Part::new(weight, rows.iter().map(|row| first + row))
        };
        Ok(wanted.iter().map(part).collect())
    };
    let rows = parts(weights.qkv.iter().map(|linear| &linear.weight).collect(), &weights.fused.weight)?;
    let biases = weights.qkv.iter().flat_map(|linear| &linear.bias).collect();
    let biases = weights.fused.bias.as_ref().map(|fused| parts(biases, fused)).transpose()?;
    Ok([loader.linear(&rows, &biases.unwrap_or_default(), None)?, loader.output(&weights.output, [queries])?])
}

/// It has no pages yet.
pub fn load_core<B: Backend>(
    loader: &mut Loader<B>,
    scope: &Scope,
    spec: &spec::Attention,
) -> Result<(Attention<B>, Heads), Error> {
    let heads = Heads::new(loader.rank.heads(spec.heads).len(), loader.rank.heads(spec.kv_heads).len(), spec.head_dim);
    let norms = match &spec.qk_norms {
        Some([query, key]) => Some([loader.norm(scope, query)?, loader.norm(scope, key)?]),
        None => None,
    };
    let attention = Attention {
        cache: loader.backend.kv_cache(0, heads)?,
        norms,
        window: spec.window,
        first_key: 0,
        gated: spec.gated,
        scale: spec.scale,
        amplitude: spec.rope.as_ref().map_or(1.0, Rope::amplitude),
    };
    Ok((attention, heads))
}
