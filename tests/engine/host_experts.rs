//! Routed experts in the host's memory. Here the device is a CPU too, so moving them must change no bit.

use baton_coordinator::scheduler::{Job, Speculate};
use baton_wire::{Sampling, Token};

use crate::harness::{Seen, Setup, fixture, has_own_head, run};

#[test]
fn experts_on_the_host_give_what_they_give_on_the_device() {
    let sampling = Sampling { logprobs: Some(2), ..Sampling::GREEDY };
    let jobs = [Job { prompt: (3..30).map(Token).collect(), max_tokens: 12, sampling, ..Job::default() }];
    // A gated shared expert, biases, branches with their own norms, and experts that are chosen by token.
    for (family, shards) in [("qwen3_5_moe", 2), ("gpt_oss-mxfp4", 1), ("gemma4", 2), ("deepseek_v4", 1)] {
        let mut setup = Setup { shards, stages: 2, ..Setup::plain(fixture(family)) };
        if has_own_head(&setup.model) {
            setup.settings.speculate = Speculate::Mtp;
            setup.settings.mtp_head = true;
        }
        let expected = run(&setup, &jobs, &[], 0, &mut Seen::default());
        setup.host_experts = vec![0, 2, 3];
        assert_eq!(run(&setup, &jobs, &[], 0, &mut Seen::default()), expected, "{family}");
    }
}
