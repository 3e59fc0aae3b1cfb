//! How many weights a model has.

use crate::ModelConfig;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parameters {
    pub trunk: u64,
    /// The part of the trunk that is in routed experts, and how much of all of it one token uses.
    pub routed: u64,
    pub active: u64,
    /// If the config claims an MTP head.
    pub mtp: u64,
}

/// One layer's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    /// In matrices that every token uses, in the routed experts, and in norms, biases and the like.
    pub dense: u64,
    pub routed: u64,
    small: u64,
}

impl ModelConfig {
    /// The layer after the last is the MTP head.
    pub(crate) fn counts(&self, layer: usize) -> Counts {
        let mut counts = Counts::default();
        for (name, shape) in self.layer_shapes(layer).iter().flat_map(|forms| &forms[0]) {
            let total = match shape.len() {
                _ if name.contains(".experts.") => &mut counts.routed,
                2 => &mut counts.dense,
                _ => &mut counts.small,
            };
            *total += shape.iter().map(|&size| size as u64).product::<u64>();
        }
        counts
    }

    /// The share of the routed experts that so many rows are expected to use between them.
    pub(crate) fn share_in_use(&self, rows: usize) -> f64 {
        let of_one = self.experts.as_ref().map_or(0.0, |experts| experts.chosen as f64 / experts.count as f64);
        1.0 - (1.0 - of_one).powi(rows as i32)
    }

    pub fn parameters(&self) -> Parameters {
        let total = |Counts { dense, routed, small }| dense + routed + small;
        let sum = |part: &dyn Fn(Counts) -> u64| {
            (0..self.layers()).map(|layer| part(self.counts(layer))).fold(0, u64::saturating_add)
        };
        let tables = (self.vocab * if self.tied { 1 } else { 2 } + 1) as u64 * self.hidden as u64;
        let (trunk, routed) = (sum(&total).saturating_add(tables), sum(&|counts| counts.routed));
        let active = trunk - routed + (routed as f64 * self.share_in_use(1)) as u64;
        Parameters { trunk, routed, active, mtp: if self.claims_mtp { total(self.counts(self.layers())) } else { 0 } }
    }
}
