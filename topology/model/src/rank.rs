//! Tensor parallelism: which heads, columns and experts each of a stage's devices takes.

use std::ops::Range;

/// An MLP is cut between blocks of quantised weights, if it has enough of them.
const MLP_BLOCK: usize = 32;

/// One of a stage's devices. The first one's share is the largest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

impl Rank {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    /// Its share of some heads. When ranks outnumber them, several hold the same one.
    pub fn heads(self, heads: usize) -> Range<usize> {
        self.index * heads / self.count..((self.index + 1) * heads).div_ceil(self.count)
    }

    /// Whether `heads`, and the `shared` ones that they read, divide evenly.
    pub(crate) fn divides_heads(self, heads: usize, shared: usize) -> bool {
        heads.is_multiple_of(self.count) && (shared.is_multiple_of(self.count) || self.count.is_multiple_of(shared))
    }

    /// Its share of an MLP's width.
    pub fn columns(self, width: usize) -> Range<usize> {
        self.cut(width, if width >= MLP_BLOCK * self.count { MLP_BLOCK } else { 1 })
    }

    /// Routed experts are held whole.
    pub fn experts(self, experts: usize) -> Range<usize> {
        self.cut(experts, 1)
    }

    fn cut(self, total: usize, block: usize) -> Range<usize> {
        let edge = |index: usize| total.min((index * total.div_ceil(block)).div_ceil(self.count) * block);
        edge(self.index)..edge(self.index + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families::tests::published;

    #[test]
    fn ranks_cover_a_published_model_and_replicate_its_four_kv_heads() {
        let spec = published("Qwen3.5-27B");
        let ranks = (0..8).map(|index| spec.rank(index, 8).unwrap());
        assert!(ranks.clone().flat_map(|rank| rank.heads(24)).eq(0..24));
        assert!(ranks.clone().flat_map(|rank| rank.heads(4)).eq([0, 0, 1, 1, 2, 2, 3, 3]));
        assert!(ranks.clone().flat_map(|rank| rank.columns(17_408)).eq(0..17_408));
        assert!(ranks.clone().all(|rank| rank.columns(17_408).start.is_multiple_of(MLP_BLOCK)));
        let refusal = spec.rank(0, 3).unwrap_err().to_string();
        assert!(refusal.contains("3 devices") && refusal.contains("[1, 2, 4, 8]"), "{refusal}");
    }
}
