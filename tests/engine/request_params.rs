//! Logits processors and pooling keep the same-answer promise too.

use std::sync::Arc;

use baton_coordinator::scheduler::{Event, Job};
use baton_wire::{Dry, LogitsParams, Penalties, Phase, Pooling, RequestParams, Sampling, Thinking, Token, Vocabulary};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::families::VOCAB;
use crate::harness::{Seen, Setup, fixture, run};
use crate::same_answer::{answer, random_setup, tokens};

/// Each is there twice, with two seeds and one prompt, so that the second may start from the cache.
fn jobs(max_tokens: usize) -> Vec<Job> {
    let spell = |id: usize| {
        if (3..128).contains(&id) { vec![id as u8] } else { format!("\u{ff}{id}").chars().map(|it| it as u8).collect() }
    };
    let vocabulary = Arc::new(Vocabulary { tokens: (0..VOCAB).map(spell).collect(), end_tokens: vec![Token(2)] });
    let logits_params = LogitsParams { stop_tokens: vec![Token(2)], ..LogitsParams::default() };
    let grammar = Some(r#"start: ("key: " /[ab]{1,3}/ "; ")+"#.to_owned());
    let thinking = Some(Thinking { open: Token(200), close: Token(201), phase: Phase::Within(0), budget: Some(5) });
    let dry = Some(Dry { multiplier: 0.3, base: 1.2, allowed_length: 2, window: 40, breakers: vec![Token(9)] });
    let penalties = Penalties { repetition: 1.1, presence: -0.5, frequency: 0.1 };
    let processed = [
        LogitsParams { grammar: grammar.clone(), min_tokens: 60, ..logits_params.clone() },
        LogitsParams { grammar, thinking, penalties, min_tokens: 30, ..logits_params.clone() },
        LogitsParams { penalties, dry, bias: vec![(Token(5), 9.0), (Token(6), 9.0)], ..logits_params },
    ];
    let processed =
        processed.map(|logits_params| RequestParams { logits_params: Some(logits_params), ..RequestParams::default() });
    let poolings = [Pooling::LastState, Pooling::MeanState, Pooling::Logprobs(vec![Token(7), Token(8)])];
    let all_params = processed
        .into_iter()
        .chain(poolings.map(|pooling| RequestParams { pooling: Some(pooling), ..RequestParams::default() }));
    let job = |(seed, params): (u64, RequestParams)| Job {
        prompt: (0..37).map(|index| Token(3 + index % 7)).collect(),
        max_tokens: if params.pooling.is_some() { 0 } else { max_tokens },
        sampling: Sampling {
            temperature: (seed % 2) as f32,
            min_p: 0.05,
            seed,
            logprobs: Some(2),
            entropy: true,
            ..Sampling::GREEDY
        },
        stop_tokens: [Token(2)].into(),
        vocabulary: params
            .logits_params
            .as_ref()
            .and_then(|logits_params| logits_params.grammar.as_ref())
            .map(|_| vocabulary.clone()),
        params: Some(params.into()),
        ..Job::default()
    };
    (0..).zip(all_params.flat_map(|params| [params.clone(), params])).map(job).collect()
}

/// The grammar was followed, and each pooled output has its length.
fn assert_obeyed(answers: &[Vec<Event>]) {
    assert_eq!(tokens(&answers[0]).take(5).map(|token| token.0 as u8).collect::<Vec<_>>(), b"key: ");
    assert_eq!(tokens(&answers[2]).skip(5).take(2).collect::<Vec<_>>(), [Token(201), Token(b'k'.into())]);
    let length = |events: &Vec<Event>| if let Event::Started { pooled, .. } = &events[0] { pooled.len() } else { 0 };
    assert_eq!(answers[6..].iter().map(length).collect::<Vec<_>>(), [40, 40, 40, 40, 2, 2]);
}

#[test]
fn no_split_chunk_cache_draft_or_preemption_changes_logits_processors_or_pooling() {
    let (jobs, mut seen, mut accepted) = (jobs(90), Seen::default(), 0);
    for family in ["llama", "qwen3_5"] {
        let plain = Setup::plain(fixture(family));
        let expected = run(&plain, &jobs, &[], 0, &mut Seen::default());
        assert_obeyed(&expected);
        for seed in 0..16 {
            let setup = random_setup(&plain, &jobs, &mut StdRng::seed_from_u64(seed));
            for (got, want) in run(&setup, &jobs, &[], seed, &mut seen).iter().zip(&expected) {
                assert_eq!(answer(got), answer(want), "seed {seed}, {setup:?}");
                accepted += got.iter().filter(|event| matches!(event, Event::Token { drafted: true, .. })).count();
            }
        }
    }
    assert!(accepted > 0 && seen.preemptions > 0 && seen.void_windows > 0 && seen.restores > 0, "{accepted}, {seen:?}");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn on_a_gpu_neither_drafts_nor_timing_each_kernel_change_an_answer_with_logits_processors() {
    let (plain, mut jobs) =
        (Setup { device: crate::harness::Device::Cuda, ..Setup::plain(fixture("llama")) }, jobs(12));
    let expected = run(&plain, &jobs, &[], 0, &mut Seen::default());
    assert_obeyed(&expected);
    let mut setup = Setup { stages: 2, ..plain };
    (setup.settings.speculate, setup.settings.mtp_head) = (baton_coordinator::scheduler::Speculate::Mtp, true);
    (setup.settings.max_sequences, setup.settings.prefix_cache) = (12, true);
    jobs.iter_mut().for_each(|job| job.is_timed = true);
    for (got, want) in run(&setup, &jobs, &[], 1, &mut Seen::default()).iter().zip(&expected) {
        assert_eq!(answer(got), answer(want));
    }
}
