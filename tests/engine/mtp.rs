//! A model's own MTP head.

use baton_coordinator::scheduler::{Job, Speculate};
use baton_wire::Token;

use crate::harness::{Seen, Setup, fixture, run_with_drafts};

/// A prompt in one step goes through all of the head. Its earlier chunks, if it has any, only enter the head's cache.
pub fn assert_chunks_change_no_draft(plain: &Setup) {
    let [whole, chunked] = [16, 4].map(|max_step_tokens| {
        let mut setup = plain.clone();
        setup.settings.speculate = Speculate::Mtp;
        setup.settings.mtp_head = true;
        setup.settings.max_step_tokens = max_step_tokens;
        let jobs = [Job { prompt: (3..17).map(Token).collect(), max_tokens: 3, ..Job::default() }];
        let mut first = None;
        run_with_drafts(&setup, &jobs, &[], 0, &mut Seen::default(), |span, _, drafts| {
            first = first.or(drafts.first().map(|draft| (span.start.index(), *draft)));
        });
        first.expect("a draft")
    });
    assert!(whole.0 == 0 && chunked.0 > 0, "{whole:?}, {chunked:?}");
    assert_eq!(chunked.1, whole.1, "{plain:?}");
}

#[test]
fn its_drafts_have_the_same_bits_however_the_prompt_is_cut() {
    for family in ["glm4_moe", "qwen3_5", "deepseek_v3", "deepseek_v32", "deepseek_v4"] {
        assert_chunks_change_no_draft(&Setup::plain(fixture(family)));
    }
}
