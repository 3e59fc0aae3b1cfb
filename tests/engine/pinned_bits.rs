//! Every family gives the bits that were noted for it, on any processor. Other tests show that those are right.

use baton_coordinator::scheduler::Job;
use baton_wire::{Quantization, Sampling, Token};

use crate::families::{FAMILIES, VOCAB};
use crate::harness::{Seen, Setup, fixture, run};
use crate::same_answer::answer;

const NOTED: &str = include_str!("../fixtures/pinned_bits.txt");

#[test]
fn every_family_has_the_noted_bits() {
    let sampling = Sampling { temperature: 0.8, seed: 1, logprobs: Some(2), ..Sampling::GREEDY };
    // It reaches into a second page.
    let prompt = (0..17).map(|index| Token((3 + 41 * index) % VOCAB as u32)).collect();
    let jobs = [Job { prompt, max_tokens: 3, sampling, score_prompt: true, ..Job::default() }];
    let mut found = String::new();
    let families = FAMILIES.into_iter().zip([Quantization::None, Quantization::Q8_0].into_iter().cycle());
    for (family, quantization) in families.chain([("quantised.gguf", Quantization::None)]) {
        let setup = Setup { quantization, stages: 2, ..Setup::plain(fixture(family)) };
        let text = answer(&run(&setup, &jobs, &[], 0, &mut Seen::default())[0]).concat();
        let digest = text.bytes().fold(0u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        found += &format!("{family} {digest:016x}\n");
    }
    assert!(
        found == NOTED,
        "if bits are meant to change, say so in CHANGELOG.md and put this in pinned_bits.txt:\n{found}"
    );
}
