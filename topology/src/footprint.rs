//! What each part of a model costs in memory, and so in time.

use std::ops::Range;

use baton_wire::{MAX_UNSETTLED_TOKENS, PAGE_TOKENS, Quantization};

use crate::parameters::Counts;
use crate::{Error, LayerKind, ModelConfig, Share};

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
}

/// What a layer or a run of them has.
#[derive(Clone, Copy)]
enum Part {
    /// The bytes of all weights, and of those in routed experts.
    Weights,
    Routed,
    /// The weights that a token is multiplied by.
    Active,
    /// The bytes of a KV page, and of a state slot.
    Page,
    State,
}

type Parts = [u64; 5];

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
}

impl Footprint {
    fn new(config: &ModelConfig, quantization: Quantization, drafting: Drafting) -> Self {
        let (widths, hidden, active_share) = (&config.storage.widths, config.hidden, config.share_in_use(1));
        // Only floating-point types of 16 bits or more are quantised at load.
        let bytes = |weights: u64, width: f64| {
            (weights as f64 * if quantization == Quantization::Q8_0 && width >= 2.0 { 34.0 / 32.0 } else { width })
                as u64
        };
        let cached =
            config.latent.map_or(2 * config.kv_heads * config.head_dim, |latent| latent.rank + config.rope.dim);
        let layer = |index: usize, [dense_width, routed_width]: [f64; 2]| {
            let Counts { dense, routed, .. } = config.counts(index);
            let (page, state) = match (config.kinds.get(index), config.delta) {
                (Some(LayerKind::Recurrent), Some(delta)) => {
                    let values = delta.value_heads * delta.value_dim;
                    let logged = 2 * delta.key_heads * delta.key_dim + values + 2 * delta.value_heads;
                    (0, 4 * (values * delta.key_dim + (MAX_UNSETTLED_TOKENS + delta.taps - 1) * logged))
                }
                _ => (2 * cached * PAGE_TOKENS, 0),
            };
            let (routed_bytes, active) = (bytes(routed, routed_width), dense + (routed as f64 * active_share) as u64);
            [bytes(dense, dense_width) + routed_bytes, routed_bytes, active, page as u64, state as u64]
        };
        let add = |total: &mut Parts, layer: Parts| {
            *total = std::array::from_fn(|part| total[part].saturating_add(layer[part]));
            Some(*total)
        };
        let drafter = |widths_of_head: [f64; 2], rows: usize| {
            let shortlist = (rows * hidden) as u64;
            let more = [bytes(shortlist, widths.tables[1]), 0, 0, 4 * hidden as u64, 0];
            add(&mut layer(config.layers(), widths_of_head), more).unwrap_or_default()
        };
        let layers = (0..config.layers()).map(|index| layer(index, widths.layers[index]));
        let table_weights = (config.vocab * hidden) as u64;
        Self {
            before: [Parts::default()].into_iter().chain(layers.scan(Parts::default(), add)).collect(),
            tables: widths.tables.map(|width| bytes(table_weights, width)),
            table_weights,
            tied: config.tied,
            drafter: match drafting {
                Drafting::None => Parts::default(),
                Drafting::Native => drafter(widths.layers[config.layers()], 0),
                Drafting::File { draft_vocab } => drafter([2.0; 2], draft_vocab),
            },
            idle_share: 1.0 - active_share,
        }
    }

    /// What the first of a stage's `shards` holds: the largest share of each layer, and the tables and MTP head whole.
    pub(crate) fn of_first_shard(
        config: &ModelConfig,
        quantization: Quantization,
        drafting: Drafting,
        shards: usize,
    ) -> Result<Self, Error> {
        let before = Self::new(&Share::new(config, 0, shards)?.narrow(config), quantization, drafting).before;
        Ok(Self { before, ..Self::new(config, quantization, drafting) })
    }

    /// The bytes that a step of so many `rows` reads on the stage that has `layers`, and the weights that it multiplies
    /// each row by, with or without the LM head. The MTP head is left out, since a busy pipeline seldom drafts.
    pub(crate) fn step_work(&self, layers: &Range<usize>, heads: bool, rows: usize) -> [f64; 2] {
        let heads = heads && self.is_terminal(layers);
        let of = |part: Part| self.of_layers(layers, part) as f64;
        let [table_bytes, table_weights] = if heads { [self.tables[1], self.table_weights] } else { [0, 0] };
        let unread = of(Part::Routed) * self.idle_share.powi(rows as i32);
        [of(Part::Weights) - unread + table_bytes as f64, of(Part::Active) + table_weights as f64]
    }

    /// That stage's weights, a KV cache of `kv_tokens`, and so many recurrent states.
    pub fn least_bytes(&self, layers: &Range<usize>, Room { kv_tokens, states }: Room) -> u64 {
        let cache = self.page_bytes(layers).saturating_mul(kv_tokens.div_ceil(PAGE_TOKENS) as u64);
        self.weight_bytes(layers)
            .saturating_add(cache)
            .saturating_add(self.state_bytes(layers).saturating_mul(states as u64))
    }

    /// The weights of the stage that has `layers`.
    pub fn weight_bytes(&self, layers: &Range<usize>) -> u64 {
        let terminal = self.is_terminal(layers);
        let embeds = layers.start == 0 || (terminal && (self.tied || self.drafter[Part::Weights as usize] > 0));
        let tables = u64::from(embeds) * self.tables[0] + u64::from(terminal && !self.tied) * self.tables[1];
        self.sum(layers, Part::Weights).saturating_add(tables)
    }

    /// One KV page on that stage.
    pub fn page_bytes(&self, layers: &Range<usize>) -> u64 {
        self.sum(layers, Part::Page)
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
    use crate::config::tests::config;

    #[test]
    fn the_small_model_has_its_known_size() {
        let footprint = Footprint::new(&config(json!({})).unwrap(), Quantization::None, Drafting::None);
        // The checkpoint's 134,515,008 weights, less the 35,136 of its norms.
        assert_eq!(footprint.weight_bytes(&(0..30)), 2 * 134_479_872);
    }

    #[test]
    fn a_published_hybrid_config_has_its_known_sizes() {
        let config = ModelConfig::parse(include_str!("../../tests/fixtures/configs/Qwen3.5-27B.json")).unwrap();
        let (footprint, all) = (Footprint::new(&config, Quantization::None, Drafting::None), 0..64);
        // All of its 26,895,998,464 weights but the norms, convolutions and decays.
        assert!((2 * 26_893_000_000..2 * 26_895_998_464).contains(&footprint.weight_bytes(&all)));
        assert_eq!(footprint.page_bytes(&all), 16 * 65_536);
        assert_eq!(footprint.state_bytes(&all), 48 * 4 * (48 * 128 * 128 + 35 * (10_240 + 96)));
        assert!(config.claims_mtp && config.rope.dim == 64 && !config.tied);
    }

    fn published(name: &str) -> ModelConfig {
        let path = format!("{}/../tests/fixtures/configs/{name}.json", env!("CARGO_MANIFEST_DIR"));
        ModelConfig::parse(&std::fs::read_to_string(path).unwrap()).unwrap()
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
            let (config, counted) = (published(name), published(name).parameters());
            assert_eq!((counted.trunk, counted.routed, counted.mtp), (trunk, routed, mtp), "{name}");
            let footprint = Footprint::new(&config, Quantization::None, Drafting::None);
            assert_eq!(footprint.page_bytes(&(0..config.layers())), 16 * cached, "{name}");
        }
    }

    #[test]
    fn fp8_takes_a_byte_and_a_step_reads_only_the_experts_in_use() {
        let footprint = Footprint::new(&published("DeepSeek-V3"), Quantization::None, Drafting::None);
        let (held, read) =
            (footprint.weight_bytes(&(0..61)) as f64, |rows| footprint.step_work(&(0..61), true, rows)[0]);
        assert!((680e9..700e9).contains(&held) && (37e9..40e9).contains(&read(1)) && read(512) > 0.99 * held);
        // This one quantises only its experts.
        let widths = published("Qwen3.8-2.4T-A95B-FP8").storage.widths;
        assert!(widths.layers.iter().all(|&[dense, routed]| dense == 2.0 && routed < 1.1));
    }
}
