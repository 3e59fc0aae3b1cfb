//! Loading a mixer: which rows of which tensors this shard takes, in the order that the back ends want.

use baton_kernels::{Attention, Backend, DeltaShape, Heads, Norm, Recurrence};
use baton_topology::{DeltaConfig, LayerKind, ModelConfig, Rope};

use super::{Core, Mixer, shape};
use crate::Error;
use crate::model::latent::Latent;
use crate::model::weights::{Loader, Part, columns, nth};

/// Which of a head's stored columns goes to `column`. Back ends pair the two halves of the columns that turn.
pub fn rotary_column(rope: &Rope, column: usize) -> usize {
    if rope.adjacent && column < rope.dim { column % (rope.dim / 2) * 2 + column / (rope.dim / 2) } else { column }
}

/// With the model's scales, and no pages yet.
pub fn attention<B: Backend>(loader: &mut Loader<B>, heads: Heads) -> Result<Attention<B>, Error> {
    let (plain, config) = (Attention::plain(loader.backend.kv_cache(0, heads)?, heads), loader.config);
    Ok(Attention { scale: config.score_scale, amplitude: config.rope.amplitude(), ..plain })
}

impl<B: Backend> Mixer<B> {
    /// Of layer number `index`, whose tensors are under `prefix`.
    pub fn load(loader: &mut Loader<B>, prefix: &str, index: usize) -> Result<Self, Error> {
        // The MTP head has no row at position 0.
        let (config, first_key) = (loader.config, usize::from(index == loader.config.layers()));
        match (config.kinds.get(index), config.delta, config.latent) {
            (Some(LayerKind::Recurrent), Some(delta), _) => Self::recurrence(loader, prefix, delta),
            (_, _, Some(latent)) => {
                let (name, values) =
                    (format!("{prefix}.self_attn.o_proj"), columns(&loader.share.heads, latent.value_dim));
                let output = loader.output(&name, config.heads * latent.value_dim, [values], false)?;
                Ok(Self { output, core: Core::Latent(Latent::load(loader, prefix, latent, first_key)?.into()) })
            }
            (Some(&LayerKind::Attention { window }), ..) => Self::attention(loader, prefix, window, first_key),
            _ => Self::attention(loader, prefix, None, first_key),
        }
    }

    /// `window` and `first_key` are as in [`Attention`].
    fn attention(loader: &mut Loader<B>, prefix: &str, window: Option<usize>, first_key: usize) -> Result<Self, Error> {
        let &ModelConfig { hidden, heads, kv_heads, head_dim, qkv_bias, output_bias, attention_gate: gated, .. } =
            loader.config;
        let (name, share) = (|name: &str| format!("{prefix}.self_attn.{name}_proj"), loader.share.clone());
        let (queries, keys) = (columns(&share.heads, head_dim), columns(&share.kv_heads, head_dim));
        let rope = &loader.config.rope;
        let turned = |column: usize| column / head_dim * head_dim + rotary_column(rope, column % head_dim);
        // With gates, the checkpoint follows each head's queries with that head's gates.
        let kinds = 1 + usize::from(gated);
        let heights = [kinds * heads, kv_heads, kv_heads].map(|heads| heads * head_dim);
        let parts = |is_fused: bool| -> Vec<_> {
            let part = |index: usize, rows: &mut dyn Iterator<Item = usize>| {
                let start: usize = heights[..index].iter().sum();
                match is_fused {
                    true => Part::new(name("qkv"), heights.iter().sum(), rows.map(|row| start + row)),
                    false => Part::new(name(["q", "k", "v"][index]), heights[index], rows),
                }
            };
            let of_q = |kind: usize| {
                let columns = queries.clone().map(|column| if kind == 0 { turned(column) } else { column });
                part(0, &mut columns.map(|column| (column / head_dim * kinds + kind) * head_dim + column % head_dim))
            };
            let [k, v] = [part(1, &mut keys.clone().map(turned)), part(2, &mut keys.clone())];
            [of_q(0), k, v].into_iter().chain(gated.then(|| of_q(1))).collect()
        };
        let mut stored = |kind: &str| loader.has(&format!("{}.{kind}", name("q"))).map(|is_apart| parts(!is_apart));
        let (weights, biases) = (stored("weight")?, qkv_bias.then(|| stored("bias")).transpose()?);
        let input = loader.linear_of(&weights, biases.as_deref(), hidden, false)?;
        let output = loader.output(&name("o"), heads * head_dim, [queries], output_bias)?;
        let has_norms = loader.config.qk_norm;
        let mut norm = |name: &str| loader.norm(&format!("{prefix}.self_attn.{name}_norm"), head_dim);
        let norms = if has_norms { Some([norm("q")?, norm("k")?]) } else { None };
        let heads = Heads::new(share.heads.len(), share.kv_heads.len(), head_dim);
        let attention = Attention { norms, window, first_key, gated, ..attention(loader, heads)? };
        Ok(Self { output, core: Core::Attention(input, attention, heads) })
    }

    fn recurrence(loader: &mut Loader<B>, prefix: &str, config: DeltaConfig) -> Result<Self, Error> {
        let (whole, share, is_gguf) = (shape(config), loader.share.clone(), loader.config.storage.is_gguf);
        // GGUF deals the value heads out to the key heads in turn, where the checkpoint gives each a run of them.
        let group = whole.value_heads / whole.key_heads;
        let stored = |head: usize| if is_gguf { head % group * whole.key_heads + head / group } else { head };
        let heads: Vec<_> = share.value_heads.clone().map(stored).collect();
        let pieces = || heads.iter().map(|&head| nth(head, whole.value_dim));
        let (keys, all_keys) = (columns(&share.key_heads, whole.key_dim), whole.key_heads * whole.key_dim);
        let values = |start: usize| pieces().flatten().map(move |row| start + row);
        let channels = keys.clone().chain(keys.map(|row| all_keys + row)).chain(values(2 * all_keys));
        let name = |name: &str| format!("{prefix}.linear_attn.{name}");
        // Some GGUF files join two matrices into one. This gives each one's name, height and first row.
        let mut pair = |joined: &str, kinds: [&str; 2], [first, second]: [usize; 2]| {
            Ok::<_, Error>(match is_gguf && loader.has(&name(&format!("{joined}.weight")))? {
                true => [0, first].map(|start| (name(joined), first + second, start)),
                false => [(name(kinds[0]), first, 0), (name(kinds[1]), second, 0)],
            })
        };
        let [qkv, z] = pair("in_proj_qkvz", ["in_proj_qkv", "in_proj_z"], [whole.channels(), whole.outputs()])?;
        let [b, a] = pair("in_proj_ba", ["in_proj_b", "in_proj_a"], [whole.value_heads; 2])?
            .map(|(name, height, start)| Part::new(name, height, heads.iter().map(|head| start + head)));
        let parts = [Part::new(qkv.0, qkv.1, channels.clone()), b, a, Part::new(z.0, z.1, values(z.2))];
        let input = loader.linear(&parts, loader.config.hidden, false, false)?;
        let output = loader.output(&name("out_proj"), whole.outputs(), pieces(), false)?;

        let by_channel = &loader.floats(&name("conv1d.weight"), &[whole.channels(), 1, whole.taps])?;
        let of_tap = |tap| channels.clone().map(move |channel| by_channel[channel * whole.taps + tap]);
        let by_tap = (0..whole.taps).flat_map(of_tap).collect();
        let mut by_head = |kind| {
            loader
                .floats(&name(kind), &[whole.value_heads])
                .map(|all| heads.iter().map(|&head| all[head]).collect::<Vec<_>>())
        };
        // GGUF has the rates themselves, negated.
        let rate = |stored: f32| if is_gguf { -stored } else { libm::expf(stored) };
        let (rates, biases) = (by_head("A_log")?.into_iter().map(rate).collect(), by_head("dt_bias")?);
        let norm = loader.floats(&name("norm.weight"), &[whole.value_dim])?;
        let shape = DeltaShape { key_heads: share.key_heads.len(), value_heads: heads.len(), ..whole };
        let backend = &mut *loader.backend;
        let recurrence = Recurrence {
            states: backend.states(0, shape)?,
            convolution: backend.vector(by_tap)?,
            decay_rates: backend.vector(rates)?,
            decay_biases: backend.vector(biases)?,
            norm: Norm { weight: backend.vector(norm)?, epsilon: loader.config.norm_epsilon },
        };
        Ok(Self { output, core: Core::Recurrence(input, recurrence, shape) })
    }
}
