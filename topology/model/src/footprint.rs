//! What each part of a model costs in memory, and so in time.

use std::ops::Range;

use baton_wire::{CacheDtype, PAGE_TOKENS, Quantization};

use crate::parameters::Counts;
use crate::{AdapterRoom, Assistant, Cache, Error, FeedForward, Layer, Mixer, ModelSpec, Widths};

/// The least that a cache for sliding windows holds beyond one window.
const WINDOW_PREFILL_TOKENS: usize = 512;

/// The MTP head on the terminal stage.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Drafting {
    #[default]
    None,
    /// The checkpoint's own, with a copy of the LM head's rows for the commonest tokens.
    Native,
    /// One from a file, with a copy of this many rows of the LM head.
    File { draft_vocab: usize },
}

/// The choices that decide how much memory a model takes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LoadOptions {
    pub quantization: Quantization,
    pub cache_dtype: CacheDtype,
    pub drafting: Drafting,
    pub adapters: AdapterRoom,
}

impl LoadOptions {
    /// What a GPU allocates for each row of a step.
    pub fn row_bytes(self, spec: &ModelSpec) -> usize {
        // The MTP head has rows of its own, and twice as many.
        let copies = if self.drafting == Drafting::None { 1 } else { 3 };
        // With adapters, an MLP's gates and values are written out.
        spec.working_bytes() * (copies + usize::from(self.adapters.slots > 0))
    }
}

/// What every stage must hold besides its weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room {
    pub kv_tokens: usize,
    /// Each running sequence of a model with recurrent layers needs one.
    pub states: usize,
}

impl Room {
    /// What a plan tries for, unless told.
    pub const USUAL: Self = Self { kv_tokens: 32_768, states: 32 };
    /// How many sequences' sliding windows a plan leaves room for, unless `kv_tokens` is less.
    pub const WINDOWS: usize = 8;
}

/// What a device reads and computes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub bytes: f64,
    pub multiply_adds: f64,
}

/// What a layer or a run of them has.
#[derive(Clone, Copy)]
enum Part {
    /// The bytes of the weights outside the routed experts, and how many weights they are.
    Dense,
    DenseWeights,
    /// The bytes of the first rank's routed experts, and how many of their weights a token is multiplied by.
    Routed,
    RoutedActive,
    /// The same for all ranks together.
    AllRouted,
    AllRoutedActive,
    /// The bytes of a KV page for full attention, of one for sliding windows, and of a state slot.
    Page,
    WindowPage,
    State,
    /// The bytes that are kept free for adapters.
    Adapters,
    /// The bytes of the tables of per-layer embeddings, of which a token reads only a row.
    Tables,
}

type Parts = [u64; 11];

/// A mixer that some layers have.
#[derive(Clone)]
struct MixerKind {
    mixer: Mixer,
    /// Of each value in its main cache.
    value_bytes: f64,
    layers: Vec<usize>,
}

/// Sizes in bytes. A decode step reads every weight that it uses once, so they stand for time as well as memory.
#[derive(Clone)]
pub struct Footprint {
    /// For each layer and the end, the totals of the layers before it.
    before: Vec<Parts>,
    /// The layers whose routed experts are in host memory, in order, and `before` for those alone.
    host_experts: Vec<usize>,
    hosted_before: Vec<Parts>,
    /// The embedding table and the LM head.
    tables: [u64; 2],
    table_weights: u64,
    tied: bool,
    /// The decoder's first layer, if it has one, and what a vision tower takes on the first stage.
    decoder_start: Option<usize>,
    vision: u64,
    /// The MTP head's, or zeros.
    drafter: Parts,
    mixers: Vec<MixerKind>,
    /// The share of the routed experts that one token doesn't use.
    idle_share: f64,
    /// How many of a layer's routed experts the first rank holds.
    held_experts: usize,
    ranks: usize,
    window: Option<usize>,
}

/// What a mixer's caches take.
fn cache_parts(mixer: &Mixer, dtype: CacheDtype) -> Parts {
    let mut parts = Parts::default();
    for cache in mixer.caches() {
        let part = match cache {
            Cache::Paged { window: None, .. } => Part::Page,
            Cache::Paged { .. } => Part::WindowPage,
            Cache::Recurrent { .. } => Part::State,
        };
        parts[part as usize] += cache.bytes(dtype) as u64;
    }
    parts
}

/// The totals before each of some layers, and after the last.
fn running_totals(layers: impl Iterator<Item = Parts>) -> Vec<Parts> {
    let mut before = vec![Parts::default()];
    for (index, own) in layers.enumerate() {
        before.push(std::array::from_fn(|part| before[index][part].saturating_add(own[part])));
    }
    before
}

fn between(before: &[Parts], layers: &Range<usize>, part: Part) -> u64 {
    before[layers.end][part as usize] - before[layers.start][part as usize]
}

/// Those of the `sorted` layers that are in `range`.
fn among<'a>(sorted: &'a [usize], range: &Range<usize>) -> &'a [usize] {
    &sorted[sorted.partition_point(|&layer| layer < range.start)..sorted.partition_point(|&layer| layer < range.end)]
}

impl Footprint {
    /// What the first of a stage's `ranks` holds: the largest share of each layer, and the tables and MTP head whole.
    pub fn new(spec: &ModelSpec, options: LoadOptions, ranks: usize) -> Result<Self, Error> {
        let LoadOptions { quantization, cache_dtype, drafting, adapters } = options;
        let rank = spec.rank(0, ranks)?;
        let shares: Vec<_> = spec.layers.iter().filter_map(|layer| layer.share(rank)).collect();
        let widths = &spec.storage.widths;
        let active_share = spec.active_share();
        // Only floating-point types of 16 bits or more are quantised at load.
        let bytes = |weights: u64, width: f64| {
            (weights as f64 * if quantization == Quantization::Q8_0 && width >= 2.0 { 34.0 / 32.0 } else { width })
                as u64
        };
        let parts = |index: usize, share: Option<&Layer>, [dense_width, routed_width]: [f64; 2]| {
            let all = Counts::of(&spec.layer_tensors(index));
            let own = share.map_or(all, |share| Counts::of(&share.tensors(&spec.layer_scope(index))));
            let mut parts = cache_parts(&share.unwrap_or(spec.layer(index)).mixer.body, cache_dtype);
            let embedded = spec.layer(index).embedding.map_or(0, |embedding| embedding.width as u64);
            let dense = own.dense + embedded * spec.hidden as u64;
            parts[Part::Dense as usize] = bytes(dense, dense_width);
            parts[Part::DenseWeights as usize] = dense;
            parts[Part::Tables as usize] =
                bytes(embedded * spec.vocab as u64, widths.layer_table.unwrap_or(widths.tables[0]));
            parts[Part::Adapters as usize] = share.map_or(0, |_| spec.adapter_bytes(index, adapters));
            parts[Part::Routed as usize] = bytes(own.routed, routed_width);
            parts[Part::RoutedActive as usize] = (own.routed as f64 * active_share) as u64;
            parts[Part::AllRouted as usize] = bytes(all.routed, routed_width);
            parts[Part::AllRoutedActive as usize] = (all.routed as f64 * active_share) as u64;
            parts
        };
        let drafter = |widths_of_head: [f64; 2], shortlist_rows: usize| {
            let mut parts = parts(spec.layers.len(), None, widths_of_head);
            parts[Part::Dense as usize] += bytes((shortlist_rows * spec.hidden) as u64, widths.tables[1]);
            // It keeps one hidden state with each page.
            parts[Part::Page as usize] += 4 * spec.residual_width() as u64;
            parts
        };
        let assistant = |assistant: &Assistant| {
            let mut parts = Parts::default();
            let Widths { layers, tables, .. } = &assistant.model.storage.widths;
            let width = layers.iter().map(|[dense, _]| *dense).fold(tables[1], f64::max);
            parts[Part::Dense as usize] = bytes(Counts::of(&assistant.tensors()).dense, width);
            parts
        };
        let mut mixers = Vec::<MixerKind>::new();
        for (index, mixer) in shares.iter().map(|layer| &layer.mixer.body).enumerate() {
            match mixers.iter_mut().find(|kind| kind.mixer == *mixer) {
                Some(kind) => kind.layers.push(index),
                None => {
                    let holder = mixer.keys_from().map_or(mixer, |layer| &shares[layer].mixer.body);
                    let value_bytes = holder.caches().first().map_or(2.0, |cache| cache.value_bytes(cache_dtype));
                    mixers.push(MixerKind { mixer: mixer.clone(), value_bytes, layers: vec![index] });
                }
            }
        }
        let held = |layer: &Layer| if let FeedForward::Experts(it) = &layer.feed_forward.body { it.held } else { 0 };
        let table_weights = (spec.vocab * spec.hidden) as u64;
        Ok(Self {
            before: running_totals((0..shares.len()).map(|it| parts(it, Some(&shares[it]), widths.layers[it]))),
            host_experts: Vec::new(),
            hosted_before: vec![Parts::default(); shares.len() + 1],
            tables: widths.tables.map(|width| bytes(table_weights, width)),
            table_weights,
            tied: spec.head.tied,
            decoder_start: spec.has_decoder().then(|| spec.encoder_layers()),
            vision: spec.vision.as_ref().map_or(0, |it| {
                let working = it.tower.working_bytes() * it.max_patches();
                bytes(Counts::of(&it.tensors()).dense, widths.tables[0].max(2.0)) + working as u64
            }),
            drafter: match drafting {
                Drafting::None => Parts::default(),
                Drafting::Native => drafter(widths.layers[spec.layers.len()], spec.common_tokens().count()),
                Drafting::File { draft_vocab } => {
                    spec.mtp.assistant.as_deref().map_or_else(|| drafter([2.0; 2], draft_vocab), assistant)
                }
            },
            mixers,
            idle_share: 1.0 - active_share,
            held_experts: shares.iter().map(held).max().unwrap_or(0),
            ranks,
            window: spec.window(),
        })
    }

    /// The same, with the routed experts of just these layers in host memory. The MTP head's is the one after the last.
    pub fn with_host_experts(&self, layers: &[usize]) -> Self {
        let hosted = |layer: usize| match layers.contains(&layer) {
            true => std::array::from_fn(|part| self.before[layer + 1][part] - self.before[layer][part]),
            false => Parts::default(),
        };
        let mut host_experts = layers.to_vec();
        host_experts.sort_unstable();
        Self { host_experts, hosted_before: running_totals((0..self.before.len() - 1).map(hosted)), ..self.clone() }
    }

    /// Those of them that the stage with `layers` has.
    pub fn host_experts(&self, layers: &Range<usize>) -> &[usize] {
        among(&self.host_experts, &(layers.start..layers.end + usize::from(self.is_terminal(layers))))
    }

    /// What those take, for all its ranks together.
    pub fn host_bytes(&self, layers: &Range<usize>) -> u64 {
        self.hosted(layers, Part::AllRouted)
    }

    /// The products of a step of so many `rows` on each device of the stage that has `layers`, with or without the LM
    /// head. The MTP head is left out, since a busy pipeline seldom drafts.
    pub fn step_work(&self, layers: &Range<usize>, heads: bool, rows: usize) -> Work {
        let heads = heads && self.is_terminal(layers) && self.decoder_start.is_some();
        let on_device =
            |part| (between(&self.before, layers, part) - between(&self.hosted_before, layers, part)) as f64;
        let all = |part| between(&self.before, layers, part) as f64;
        let [table_bytes, table_weights] = if heads { [self.tables[1], self.table_weights] } else { [0, 0] };
        Work {
            bytes: all(Part::Dense) + on_device(Part::Routed) * self.busiest_share(rows) + table_bytes as f64,
            multiply_adds: rows as f64
                * (all(Part::DenseWeights) + on_device(Part::RoutedActive) + table_weights as f64),
        }
    }

    /// Those that its host does instead.
    pub fn host_work(&self, layers: &Range<usize>, rows: usize) -> Work {
        let hosted = |part| between(&self.hosted_before, layers, part) as f64;
        Work {
            bytes: hosted(Part::AllRouted) * self.used_share(rows),
            multiply_adds: rows as f64 * hosted(Part::AllRoutedActive),
        }
    }

    /// The attention, on each of its devices, of one token that has `context` tokens to look at.
    pub fn attention_work(&self, layers: &Range<usize>, context: usize) -> Work {
        let mut work = Work::default();
        for kind in &self.mixers {
            let count = among(&kind.layers, layers).len() as f64;
            let [multiply_adds, values] = kind.mixer.attended(context);
            work.bytes += count * values * kind.value_bytes;
            work.multiply_adds += count * multiply_adds;
        }
        work
    }

    /// The share of the routed experts that some of so many rows choose, if all are equally likely.
    fn used_share(&self, rows: usize) -> f64 {
        1.0 - self.idle_share.powi(rows as i32)
    }

    /// The same for the rank that has most of them to read, since the others wait for it.
    fn busiest_share(&self, rows: usize) -> f64 {
        let used = self.used_share(rows);
        if self.ranks == 1 || self.held_experts == 0 {
            return used;
        }
        // The largest of n normal values, for n up to 16, lies about 0.7 ln n deviations over their mean.
        let deviation = (used * (1.0 - used) / self.held_experts as f64).sqrt();
        (used + 0.7 * libm::log(self.ranks as f64) * deviation).min(1.0)
    }

    /// That stage's weights, a KV cache of `kv_tokens`, and so many recurrent states.
    pub fn least_bytes(&self, layers: &Range<usize>, Room { kv_tokens, states }: Room) -> u64 {
        let caches = [
            (self.page_bytes(layers), kv_tokens.div_ceil(PAGE_TOKENS)),
            (self.window_page_bytes(layers), self.window_pages(kv_tokens, Room::WINDOWS)),
            (self.state_bytes(layers), states),
        ];
        let caches = caches.into_iter().map(|(bytes, count)| bytes.saturating_mul(count as u64));
        caches.fold(self.weight_bytes(layers), u64::saturating_add)
    }

    /// The pages that sliding-window layers need for so many `tokens` in so many `sequences`. Each sequence needs a
    /// window, and room to prefill.
    pub fn window_pages(&self, tokens: usize, sequences: usize) -> usize {
        self.window.map_or(0, |window| {
            tokens.min(sequences.saturating_mul(window + WINDOW_PREFILL_TOKENS)).div_ceil(PAGE_TOKENS)
        })
    }

    /// The weights on the first device of the stage that has `layers`.
    pub fn weight_bytes(&self, layers: &Range<usize>) -> u64 {
        let terminal = self.is_terminal(layers) && self.decoder_start.is_some();
        let takes_tokens = layers.start == 0 || self.decoder_start.is_some_and(|first| layers.contains(&first));
        let embeds = takes_tokens || (terminal && (self.tied || self.drafter[Part::Dense as usize] > 0));
        let tables = u64::from(embeds) * self.tables[0] + u64::from(terminal && !self.tied) * self.tables[1];
        let routed = self.sum(layers, Part::Routed).saturating_sub(self.hosted(layers, Part::Routed));
        let tables = tables + self.sum(layers, Part::Tables);
        let others = tables + u64::from(layers.start == 0) * self.vision + self.sum(layers, Part::Adapters);
        self.sum(layers, Part::Dense).saturating_add(routed).saturating_add(others)
    }

    /// One KV page of its layers with full attention.
    pub fn page_bytes(&self, layers: &Range<usize>) -> u64 {
        self.sum(layers, Part::Page)
    }

    /// One of its layers with a sliding window.
    pub fn window_page_bytes(&self, layers: &Range<usize>) -> u64 {
        self.sum(layers, Part::WindowPage)
    }

    /// One sequence's recurrent state on that stage, with the log that its checkpoints are kept in.
    pub fn state_bytes(&self, layers: &Range<usize>) -> u64 {
        self.sum(layers, Part::State)
    }

    fn is_terminal(&self, layers: &Range<usize>) -> bool {
        layers.end + 1 == self.before.len()
    }

    fn sum(&self, layers: &Range<usize>, part: Part) -> u64 {
        let drafter = if self.is_terminal(layers) { self.drafter[part as usize] } else { 0 };
        between(&self.before, layers, part).saturating_add(drafter)
    }

    fn hosted(&self, layers: &Range<usize>, part: Part) -> u64 {
        let has_drafter = self.is_terminal(layers) && self.host_experts.last() == Some(&layers.end);
        let drafter = if has_drafter { self.drafter[part as usize] } else { 0 };
        between(&self.hosted_before, layers, part).saturating_add(drafter)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::families::tests::{config, published};

    fn whole(spec: &ModelSpec) -> Footprint {
        Footprint::new(spec, LoadOptions::default(), 1).unwrap()
    }

    #[test]
    fn the_small_model_has_its_known_size() {
        let footprint = whole(&config(json!({})).unwrap());
        // The checkpoint's 134,515,008 weights, less the 35,136 of its norms.
        assert_eq!(footprint.weight_bytes(&(0..30)), 2 * 134_479_872);
    }

    #[test]
    fn a_published_hybrid_config_has_its_known_sizes() {
        let config = published("Qwen3.5-27B");
        let footprint = whole(&config);
        let all = 0..64;
        // All of its 26,895,998,464 weights but the norms, convolutions and decays.
        assert!((2 * 26_893_000_000..2 * 26_895_998_464).contains(&footprint.weight_bytes(&all)));
        assert_eq!(footprint.page_bytes(&all), 16 * 65_536);
        assert_eq!(footprint.state_bytes(&all), 48 * 4 * (48 * 128 * 128 + 35 * (10_240 + 96)));
        assert!(config.mtp.claimed && config.layers[3].mixer.body.rope().unwrap().dim == 64 && !config.head.tied);
    }

    #[test]
    fn a_sliding_window_layer_needs_room_for_a_few_windows_and_not_for_the_context() {
        let footprint = whole(&config(json!({"model_type": "gemma3_text", "sliding_window": 512})).unwrap());
        let cache = |kv_tokens| {
            footprint.least_bytes(&(0..30), Room { kv_tokens, states: 0 }) - footprint.weight_bytes(&(0..30))
        };
        // Every sixth layer has full attention, and a token takes 3,072 bytes in each layer.
        assert_eq!(cache(131_072), 3072 * (5 * 131_072 + 25 * 8 * (512 + 512)));
        assert_eq!(cache(256), 3072 * 30 * 256);
    }

    #[test]
    fn published_models_have_their_known_parameters_and_caches() {
        for (name, trunk, routed, mtp, cached) in [
            ("Qwen3.5-27B", 26_895_998_464, 0, 424_699_392, 65_536),
            ("Qwen3.6-35B-A3B", 34_660_610_688, 32_212_254_720, 844_640_768, 20_480),
            ("Qwen3.5-122B-A10B", 122_111_526_912, 115_964_116_992, 2_523_679_232, 24_576),
            ("GLM-4.5-Air", 106_852_251_264, 99_656_663_040, 2_375_059_584, 188_416),
            ("DeepSeek-V3", 671_026_419_200, 653_908_770_816, 11_610_068_224, 70_272),
        ] {
            let config = published(name);
            let counted = published(name).parameters();
            assert_eq!((counted.trunk, counted.routed, counted.mtp), (trunk, routed, mtp), "{name}");
            let footprint = whole(&config);
            assert_eq!(footprint.page_bytes(&(0..config.layers.len())), 16 * cached, "{name}");
        }
    }

    #[test]
    fn the_cache_type_shrinks_pages_and_what_attention_reads_but_not_recurrent_states() {
        let spec = published("Qwen3.5-27B");
        // 16 layers cache 2,048 values for a token, and 48 have a state of 48 heads of 128 by 128.
        for (cache_dtype, token_bytes) in
            [(CacheDtype::F16, 65_536), (CacheDtype::Fp8, 33_024), (CacheDtype::Q8_0, 34_816)]
        {
            let footprint = Footprint::new(&spec, LoadOptions { cache_dtype, ..Default::default() }, 1).unwrap();
            assert_eq!(footprint.page_bytes(&(0..64)), 16 * token_bytes);
            assert_eq!(footprint.state_bytes(&(0..64)), whole(&spec).state_bytes(&(0..64)));
            let state = 48 * 48 * 128 * 128;
            let Work { bytes, multiply_adds } = footprint.attention_work(&(0..64), 1000);
            assert_eq!(
                [bytes as u64, multiply_adds as u64],
                [1000 * token_bytes + 4 * state, 1000 * 16 * 24 * 512 + 3 * state]
            );
        }
    }

    #[test]
    fn a_host_takes_every_ranks_routed_experts_and_leaves_the_rest_on_the_cards() {
        let spec = published("GLM-4.5-Air");
        let cards = Footprint::new(&spec, LoadOptions { drafting: Drafting::Native, ..Default::default() }, 4).unwrap();
        let hosted = cards.with_host_experts(&[46, 3, 30]);
        let layer_bytes = 128 * 3 * 1408 * 4096 * 2;
        for (layers, expected) in [(0..3, &[][..]), (3..30, &[3]), (30..45, &[30])] {
            assert_eq!(hosted.host_experts(&layers), expected);
            assert_eq!(hosted.host_bytes(&layers), expected.len() as u64 * layer_bytes);
            assert_eq!(cards.weight_bytes(&layers) - hosted.weight_bytes(&layers), hosted.host_bytes(&layers) / 4);
        }
        // The first card would have held the MTP head whole.
        assert_eq!(hosted.host_experts(&(45..46)), [46]);
        assert_eq!(cards.weight_bytes(&(45..46)) - hosted.weight_bytes(&(45..46)), layer_bytes);
        // A token uses 8 of the 128.
        assert_eq!(hosted.host_work(&(0..46), 1).bytes, 2.0 * layer_bytes as f64 / 16.0);
    }

    #[test]
    fn fp8_takes_a_byte_and_a_step_reads_only_the_experts_in_use() {
        let footprint = whole(&published("DeepSeek-V3"));
        let held = footprint.weight_bytes(&(0..61)) as f64;
        let read = |rows| footprint.step_work(&(0..61), true, rows).bytes;
        assert!((680e9..700e9).contains(&held) && (37e9..40e9).contains(&read(1)) && read(512) > 0.99 * held);
        // This one quantises only its experts.
        let widths = published("Qwen3.8-2.4T-A95B-FP8").storage.widths;
        assert!(widths.layers.iter().all(|&[dense, routed]| dense == 2.0 && routed < 1.1));
    }
}
