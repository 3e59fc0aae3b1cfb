//! Windows with alternatives, whose drafts are forced wrong with the right token among their runners-up.

use std::collections::HashMap;

use baton_coordinator::scheduler::{Event, Job, Speculate};
use baton_wire::{CacheDtype, Draft, Sampling, Span, Token};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::families::VOCAB;
use crate::harness::{Seen, Setup, fixture, has_own_head, run_with_drafts};
use crate::same_answer::{answer, tokens};

/// Neither the answers nor the first of a head's own drafts may change a bit.
pub fn assert_same_bits(plain: &Setup, stages: usize, max_tokens: usize) {
    let job = |(seed, length): (u64, u32)| Job {
        prompt: (3..3 + length).map(Token).collect(),
        max_tokens,
        sampling: Sampling { temperature: 1.5, seed, logprobs: Some(1), ..Sampling::GREEDY },
        stop_tokens: [].into(),
        ..Job::default()
    };
    let jobs = [(0, 2), (1, 27)].map(job);
    let mut setup = Setup { link_ms: 100, ..plain.clone() };
    setup.settings.mtp_head = plain.model.ends_with("llama") || has_own_head(&plain.model);
    setup.settings.max_sequences = 2;
    setup.settings.prefix_cache = true;
    setup.settings.speculate = Speculate::Mtp;
    setup.settings.draft_tokens = Some(1);
    let mut own_drafts = HashMap::new();
    let note = |span: &Span, position: usize, drafts: &mut Vec<Draft>| {
        own_drafts.extend(drafts.drain(..).map(|draft| ((span.sampling.seed, position), draft)));
    };
    let expected = run_with_drafts(&setup, &jobs, &[], 0, &mut Seen::default(), note);
    assert_eq!(own_drafts.is_empty(), !setup.settings.mtp_head);
    let texts = [0, 1].map(|job| Vec::from_iter(jobs[job].prompt.iter().copied().chain(tokens(&expected[job]))));

    setup.stages = stages;
    setup.settings.speculate = Speculate::Auto;
    setup.settings.draft_tokens = None;
    let mut rng = StdRng::seed_from_u64(0);
    let forge = |span: &Span, position: usize, drafts: &mut Vec<Draft>| {
        let own = drafts.first().zip(own_drafts.get(&(span.sampling.seed, position)));
        own.into_iter().for_each(|(got, want)| assert_eq!(got, want, "at {position}, {plain:?}"));
        // Some chains are doubtful only at the end of a window, so that the next one follows it with the right token.
        let is_sure = rng.random_ratio(1, 4);
        let draft = |(index, right): (usize, &Token)| {
            if is_sure && index != 14 {
                return Draft::new(*right, 0.99);
            }
            let rank = if is_sure { 1 } else { rng.random_range(0..8usize).saturating_sub(4) };
            let token = |place: usize| Token(((right.0 as usize + VOCAB + place - rank) % VOCAB) as u32);
            Draft { token: token(0), confidence: 0.6, runners_up: [Some((token(1), 0.2)), Some((token(2), 0.2)), None] }
        };
        *drafts = texts[span.sampling.seed as usize].iter().skip(position).take(20).enumerate().map(draft).collect();
    };
    let got = run_with_drafts(&setup, &jobs, &[], 0, &mut Seen::default(), forge);
    assert!(got.iter().map(|events| answer(events)).eq(expected.iter().map(|events| answer(events))), "{plain:?}");
    let is_alternative = |event: &&Event| matches!(event, Event::Token { drafted: true, rejected: 1.., .. });
    let accepted = got.iter().flatten().filter(is_alternative).count();
    assert!(
        if plain.settings.verifies_trees { accepted >= max_tokens / 12 } else { accepted == 0 },
        "{accepted}, {plain:?}"
    );
}

#[test]
fn an_accepted_alternative_changes_no_bit_of_an_answer_or_of_later_drafts() {
    let plain = |family| Setup::plain(fixture(family));
    for family in ["llama", "deepseek_v3", "glm4_moe", "mistral", "gpt_oss", "gemma4-shared"] {
        assert!(plain(family).settings.verifies_trees);
        assert_same_bits(&plain(family), 2, 100);
    }
    assert_same_bits(&Setup { eagle: Some(fixture("../eagle3/speculators")), ..plain("llama") }, 4, 100);
    assert_same_bits(&Setup { shards: 2, cache_dtype: CacheDtype::Q8_0, ..plain("llama") }, 1, 100);
    assert_same_bits(&Setup { threads: 2, cache_dtype: CacheDtype::Fp8, ..plain("deepseek_v3") }, 1, 100);
}

#[test]
fn recurrent_and_sparse_models_keep_to_chains() {
    for family in ["qwen3_5", "glm_moe_dsa", "deepseek_v4"] {
        assert_same_bits(&Setup::plain(fixture(family)), 2, 20);
    }
}
