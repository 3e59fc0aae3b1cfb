//! What each part of a model costs in memory, and so in time.

use std::ops::Range;

use baton_wire::{PAGE_TOKENS, Quantization};

use crate::parameters::Counts;
use crate::{Cache, Error, Forms, ModelSpec};

/// The least that a cache for sliding windows holds beyond one window.
const WINDOW_PREFILL_TOKENS: usize = 512;

/// The MTP head on the terminal stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drafting {
    None,
    /// The checkpoint's own, which drafts with the whole LM head.
    Native,
    /// One from a file, with a copy of this many rows of the LM head.
    File {
        draft_vocab: usize,
    },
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

/// What a layer or a run of them has.
#[derive(Clone, Copy)]
enum Part {
    /// The bytes of all weights, and of those in routed experts.
    Weights,
    Routed,
    /// The weights that a token is multiplied by.
    Active,
    /// The bytes of a KV page for full attention, of one for sliding windows, and of a state slot.
    Page,
    WindowPage,
    State,
}

type Parts = [u64; 6];

/// Sizes in bytes. A decode step reads every weight that it uses once, so they stand for time as well as memory.
pub struct Footprint {
    /// For each layer and the end, the totals of the layers before it.
    before: Vec<Parts>,
    /// The embedding table and the LM head.
    tables: [u64; 2],
    table_weights: u64,
    tied: bool,
    /// The MTP head's, or zeros.
    drafter: Parts,
    /// The share of the routed experts that one token doesn't use.
    idle_share: f64,
    window: Option<usize>,
}

impl Footprint {
    /// What the first of a stage's `ranks` holds: the largest share of each layer, and the tables and MTP head whole.
    pub fn new(spec: &ModelSpec, quantization: Quantization, drafting: Drafting, ranks: usize) -> Result<Self, Error> {
        let rank = spec.rank(0, ranks)?;
        let widths = &spec.storage.widths;
        let active_share = spec.active_share();
        // Only floating-point types of 16 bits or more are quantised at load.
        let bytes = |weights: u64, width: f64| {
            (weights as f64 * if quantization == Quantization::Q8_0 && width >= 2.0 { 34.0 / 32.0 } else { width })
                as u64
        };
        let parts = |tensors: &[Forms], cache: Cache, [dense_width, routed_width]: [f64; 2]| {
            let Counts { dense, routed, .. } = Counts::of(tensors);
            let mut parts = Parts::default();
            parts[Part::Routed as usize] = bytes(routed, routed_width);
            parts[Part::Weights as usize] = bytes(dense, dense_width) + parts[Part::Routed as usize];
            parts[Part::Active as usize] = dense + (routed as f64 * active_share) as u64;
            let (part, bytes) = match cache {
                Cache::Paged { values, window: None } => (Part::Page, 2 * values * PAGE_TOKENS),
                Cache::Paged { values, .. } => (Part::WindowPage, 2 * values * PAGE_TOKENS),
                Cache::Recurrent { values } => (Part::State, 4 * values),
            };
            parts[part as usize] = bytes as u64;
            parts
        };
        let drafter = |widths_of_head: [f64; 2], shortlist_rows: usize| {
            let tensors = spec.layer_tensors(spec.layers.len());
            let mut parts = parts(&tensors, spec.mtp.layer.mixer.body.cache(), widths_of_head);
            parts[Part::Weights as usize] += bytes((shortlist_rows * spec.hidden) as u64, widths.tables[1]);
            // It keeps one hidden state with each page.
            parts[Part::Page as usize] += 4 * spec.hidden as u64;
            parts
        };
        let mut before = vec![Parts::default()];
        for (index, layer) in spec.layers.iter().filter_map(|layer| layer.share(rank)).enumerate() {
            let own = parts(&layer.tensors(&spec.layer_scope(index)), layer.mixer.body.cache(), widths.layers[index]);
            before.push(std::array::from_fn(|part| before[index][part].saturating_add(own[part])));
        }
        let table_weights = (spec.vocab * spec.hidden) as u64;
        Ok(Self {
            before,
            tables: widths.tables.map(|width| bytes(table_weights, width)),
            table_weights,
            tied: spec.head.tied,
            drafter: match drafting {
                Drafting::None => Parts::default(),
                Drafting::Native => drafter(widths.layers[spec.layers.len()], 0),
                Drafting::File { draft_vocab } => drafter([2.0; 2], draft_vocab),
            },
            idle_share: 1.0 - active_share,
            window: spec.window(),
        })
    }

    /// The bytes that a step of so many `rows` reads on the stage that has `layers`, and the weights that it multiplies
    /// each row by, with or without the LM head. The MTP head is left out, since a busy pipeline seldom drafts.
    pub fn step_work(&self, layers: &Range<usize>, heads: bool, rows: usize) -> [f64; 2] {
        let heads = heads && self.is_terminal(layers);
        let of = |part: Part| self.of_layers(layers, part) as f64;
        let [table_bytes, table_weights] = if heads { [self.tables[1], self.table_weights] } else { [0, 0] };
        let unread = of(Part::Routed) * self.idle_share.powi(rows as i32);
        [of(Part::Weights) - unread + table_bytes as f64, of(Part::Active) + table_weights as f64]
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

    /// The weights of the stage that has `layers`.
    pub fn weight_bytes(&self, layers: &Range<usize>) -> u64 {
        let terminal = self.is_terminal(layers);
        let embeds = layers.start == 0 || (terminal && (self.tied || self.drafter[Part::Weights as usize] > 0));
        let tables = u64::from(embeds) * self.tables[0] + u64::from(terminal && !self.tied) * self.tables[1];
        self.sum(layers, Part::Weights).saturating_add(tables)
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

    fn of_layers(&self, layers: &Range<usize>, part: Part) -> u64 {
        self.before[layers.end][part as usize] - self.before[layers.start][part as usize]
    }

    fn sum(&self, layers: &Range<usize>, part: Part) -> u64 {
        self.of_layers(layers, part).saturating_add(if self.is_terminal(layers) {
            self.drafter[part as usize]
        } else {
            0
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::families::tests::{config, published};

    fn whole(spec: &ModelSpec) -> Footprint {
        Footprint::new(spec, Quantization::None, Drafting::None, 1).unwrap()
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
    fn fp8_takes_a_byte_and_a_step_reads_only_the_experts_in_use() {
        let footprint = whole(&published("DeepSeek-V3"));
        let held = footprint.weight_bytes(&(0..61)) as f64;
        let read = |rows| footprint.step_work(&(0..61), true, rows)[0];
        assert!((680e9..700e9).contains(&held) && (37e9..40e9).contains(&read(1)) && read(512) > 0.99 * held);
        // This one quantises only its experts.
        let widths = published("Qwen3.8-2.4T-A95B-FP8").storage.widths;
        assert!(widths.layers.iter().all(|&[dense, routed]| dense == 2.0 && routed < 1.1));
    }
}
