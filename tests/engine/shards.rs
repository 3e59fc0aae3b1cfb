//! Stages that divide their layers among several devices, here all CPUs.

use baton_wire::Quantization;

use crate::families::{FAMILIES, errors};
use crate::harness::{Setup, fixture};

#[test]
fn sharded_logits_match_transformers() {
    for (family, shards) in FAMILIES.into_iter().flat_map(|family| [(family, 2), (family, 4)]) {
        // It has too few recurrent heads.
        if (family, shards) == ("qwen3_5-text", 4) {
            continue;
        }
        let setup = Setup { shards, stages: 2, ..Setup::plain(fixture(family)) };
        let (mean, largest) = errors(&setup);
        assert!(mean < 0.002 && largest < 0.03, "{family}, {shards} shards: mean {mean}, largest {largest}");
        // A cut inside a block of Q8_0 gives its weights other scales than transformers was given.
        let (mean, _) = errors(&Setup { quantization: Quantization::Q8_0, ..setup });
        assert!(mean < 0.05, "{family}, {shards} shards, Q8_0: mean {mean}");
    }
}
