//! A Gemma 4 assistant, which reads the trunk's cache on every shard.

use baton_coordinator::scheduler::{Job, Speculate};
use baton_wire::{Draft, Sampling, Token};

use crate::harness::{Seen, Setup, fixture, run, run_with_drafts};
use crate::same_answer::{Coverage, answer};

/// The drafts of each of two sequences, once their answers are found to be the plain ones.
pub fn drafts(plain: &Setup, stages: usize, max_sequences: usize) -> [Vec<Draft>; 2] {
    let sampling = Sampling { logprobs: Some(1), ..Sampling::GREEDY };
    let jobs =
        [3..40, 50..54].map(|ids| Job { prompt: ids.map(Token).collect(), max_tokens: 8, sampling, ..Job::default() });
    let mut setup = Setup { stages, ..plain.clone() };
    setup.settings.speculate = Speculate::Mtp;
    setup.settings.mtp_head = true;
    setup.settings.max_step_tokens = 20;
    setup.settings.max_sequences = max_sequences;
    let mut all = [Vec::new(), Vec::new()];
    let note = |_: &_, position: usize, drafts: &mut Vec<Draft>| all[usize::from(position < 30)].extend(&*drafts);
    let got = run_with_drafts(&setup, &jobs, &[], 0, &mut Seen::default(), note);
    let want = run(plain, &jobs, &[], 0, &mut Seen::default());
    assert!(got.iter().map(|it| answer(it)).eq(want.iter().map(|it| answer(it))));
    all
}

pub fn assert_alike(got: &[Vec<Draft>; 2], want: &[Vec<Draft>; 2], tolerance: f32) {
    for (got, want) in got.iter().zip(want).flat_map(|(got, want)| got[..3].iter().zip(want)) {
        assert!(
            got.token == want.token && (got.confidence / want.confidence - 1.0).abs() < tolerance,
            "{got:?}, {want:?}"
        );
    }
}

#[test]
fn its_drafts_depend_on_no_split_or_neighbour_and_hardly_on_shards() {
    let plain = Setup::plain(fixture("gemma4-shared"));
    let whole = drafts(&plain, 1, 1);
    assert!(whole.iter().all(|drafts| drafts.len() > 15));
    assert_eq!(drafts(&plain, 3, 2), whole);
    assert_alike(&drafts(&Setup { shards: 2, ..plain }, 2, 2), &whole, 0.01);
}

#[test]
fn it_changes_no_answer_on_shards() {
    Coverage::default().assert_one_answer(&Setup { shards: 2, ..Setup::plain(fixture("gemma4-shared")) }, 0, 4);
}
