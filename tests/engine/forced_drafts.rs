//! Verification and roll-back, with drafts forced right, wrong at each position, or random.

use baton_coordinator::scheduler::{Event, Job, Speculate};
use baton_wire::{Draft, Sampling, Span, Token};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::families::VOCAB;
use crate::harness::{Seen, Setup, fixture, run, run_with_drafts};
use crate::same_answer::{answer, tokens};

const CONTEXT: usize = 80;
const WINDOW_ROWS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Forced {
    Right,
    WrongAt(usize),
    Random,
}

/// Answers that end inside a window: at `max_tokens`, at the context's end, and at an end token. Also their texts.
fn jobs(plain: &Setup) -> (Vec<Job>, Vec<Vec<Token>>) {
    let job = |(seed, (prompt, max_tokens)): (usize, (u32, usize))| Job {
        prompt: (3..3 + prompt).map(Token).collect(),
        max_tokens,
        sampling: Sampling { temperature: 1.5, seed: seed as u64, logprobs: Some(1), ..Sampling::GREEDY },
        stop_tokens: [].into(),
        ..Job::default()
    };
    let mut jobs: Vec<_> = [(2, 45), (21, CONTEXT - 21), (35, 30)].into_iter().enumerate().map(job).collect();
    let answers = run(plain, &jobs, &[], 0, &mut Seen::default());
    let texts: Vec<Vec<_>> = jobs
        .iter()
        .zip(&answers)
        .map(|(job, events)| job.prompt.iter().copied().chain(tokens(events)).collect())
        .collect();
    jobs[2].stop_tokens = [texts[2][35 + 13]].into();
    (jobs, texts)
}

fn check(family: &str) {
    let mut setup = Setup { link_ms: 100, ..Setup::plain(fixture(family)) };
    let (jobs, texts) = jobs(&setup);
    let expected = run(&setup, &jobs, &[], 0, &mut Seen::default());
    let settings = &mut setup.settings;
    (settings.speculate, settings.max_sequences, settings.prefix_cache) = (Speculate::Mtp, 3, true);
    (settings.max_model_len, settings.state_slots) = (CONTEXT, 5 * settings.state_slots);

    let mut rng = StdRng::seed_from_u64(0);
    for (stages, windows) in (1..=4).flat_map(|stages| (1..=4).map(move |windows| (stages, windows))) {
        let (setup, depth, mut seen) = (Setup { stages, ..setup.clone() }, windows * WINDOW_ROWS - 1, Seen::default());
        for forced in (0..depth).map(Forced::WrongAt).chain([Forced::Right, Forced::Random]) {
            let seed = rng.random();
            let forge = |span: &Span, first: usize, drafts: &mut Vec<Draft>| {
                let right = texts[span.sampling.seed as usize].iter().skip(first).take(depth);
                let draft = |(index, token): (usize, &Token)| {
                    let wrong =
                        forced == Forced::WrongAt(index) || (forced == Forced::Random && rng.random_ratio(1, 6));
                    Draft::new(Token((token.0 + u32::from(wrong)) % VOCAB as u32), 1.0)
                };
                *drafts = right.enumerate().map(draft).collect();
            };
            let got = run_with_drafts(&setup, &jobs, &[], seed, &mut seen, forge);
            let case = format!("{stages} stages, {windows} windows, {forced:?}, seed {seed}");
            assert!(got.iter().map(|events| answer(events)).eq(expected.iter().map(|events| answer(events))), "{case}");

            let any = |test: fn(&Event) -> bool| got.iter().flatten().any(test);
            let accepted = any(|event| matches!(event, Event::Token { drafted: true, .. }));
            let rejected = any(|event| matches!(event, Event::Token { rejected: 1.., .. }));
            assert_eq!((accepted, rejected), (forced != Forced::WrongAt(0), forced != Forced::Right), "{case}");
        }
        assert!(seen.most_windows_in_flight >= windows && (seen.void_windows > 0) == (windows > 1), "{seen:?}");
    }
}

#[test]
fn on_an_attention_model() {
    check("llama");
}

#[test]
fn on_a_hybrid_model() {
    check("qwen3_5");
}
