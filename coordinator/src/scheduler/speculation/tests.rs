//! What the controller chooses for pipelines of known costs.

use baton_wire::Draft;

use super::super::cost::tests::measured;
use super::sources::Chain;
use super::*;

fn chain(confidences: &[f32]) -> Chain {
    (0..).zip(confidences).map(|(id, &confidence)| Draft::new(Token(id), confidence)).collect()
}

fn first_slot(tokens: &[Token]) -> Slot<'_> {
    Slot { tokens, ahead: &[], reach: 1.0, is_first: true, limit: 100, tree_limit: 100, model_can_draft: false }
}

fn with_head(right_in_ten: u32) -> Speculator {
    let mut speculator = Speculator::new(Speculate::Auto, true, None);
    for index in 0..500 {
        let mut sources = Sources::default();
        sources.mtp = chain(&[0.5]);
        speculator.observe_token(&mut sources, &[], Token((index % 10 >= right_in_ten).into()));
        speculator.observe_step(0.0, 1, 1, 500);
    }
    speculator
}

fn depth_after(right_in_ten: u32, costs: &Costs, streams: usize) -> u8 {
    let mut speculator = with_head(right_in_ten);
    speculator.plan(costs, None, streams);
    speculator.mtp_depth
}

#[test]
fn auto_cuts_a_chain_at_a_doubtful_draft_and_extends_a_sure_one() {
    let mut speculator = Speculator::new(Speculate::Auto, true, None);
    let tokens: Vec<_> = (0..20).chain([99]).map(Token).collect();
    let mut drafts = |confidences: &[f32], streams| {
        let mut sources = Sources::default();
        sources.mtp = chain(confidences);
        speculator.plan(&measured(2, |_| 100), None, streams);
        let drafts = speculator.choose(&mut sources, &first_slot(&tokens)).drafts;
        drafts.iter().map(|guess| (guess.token.0, guess.source)).collect::<Vec<_>>()
    };
    assert_eq!(drafts(&[0.99, 0.01, 0.99], 8), [(0, DraftSource::Mtp)]);
    assert_eq!(drafts(&[0.99; 3], 1)[2..4], [(2, DraftSource::Mtp), (3, DraftSource::Ngram)]);
}

#[test]
fn auto_drafts_deep_over_slow_links_and_not_at_all_when_it_does_not_pay() {
    let near = measured(2, |_| 100);
    let far = measured(2, |_| 40_000);
    assert!(depth_after(6, &far, 1) >= 3);
    assert_eq!(depth_after(0, &near, 1), 0);
    assert_eq!(depth_after(6, &near, 64), 0);
}

#[test]
fn what_the_head_cost_in_a_crowd_does_not_stop_it_drafting_for_the_last_stream() {
    let costs = measured(2, |_| 100);
    let mut speculator = with_head(6);
    (0..100).for_each(|_| speculator.observe_step(0.0, 32, 1, 16_000));
    speculator.plan(&costs, None, 1);
    assert!(speculator.mtp_depth > 0 && speculator.mtp_depth == depth_after(6, &costs, 1));
}

#[test]
fn a_head_that_does_not_pay_is_probed_less_often_in_a_crowd() {
    let mut speculator = with_head(0);
    speculator.plan(&measured(2, |_| 100), None, 64);
    let mut probes = |windows| {
        let step = |_: &usize| {
            let drafts = speculator.mtp_depth() > 0;
            speculator.observe_windows(std::iter::repeat_n(1, windows));
            drafts
        };
        (0..256).filter(step).count()
    };
    assert_eq!([probes(32), probes(1)], [2, 16]);
}

#[test]
fn a_window_waits_for_the_draft_model_only_while_its_drafts_are_likely() {
    let mut speculator = Speculator::new(Speculate::Auto, false, None);
    speculator.plan(&measured(1, |_| 100_000), Some(&measured(1, |_| 100)), 1);
    let waits = |confidences: &[f32], model_can_draft| {
        let mut sources = Sources::default();
        sources.model = chain(confidences);
        let slot = Slot { model_can_draft, limit: 7, ..first_slot(&[Token(99)]) };
        speculator.choose(&mut sources, &slot).waits
    };
    assert_eq!([waits(&[], true), waits(&[], false), waits(&[0.1, 0.1], true)], [true, false, false]);
}

#[test]
fn leaves_are_added_only_where_rows_are_cheap_against_a_trip() {
    let leaves = |costs: &Costs, streams, context: u32, tree_limit| {
        let mut speculator = Speculator::new(Speculate::Auto, true, None);
        speculator.plan(costs, None, streams);
        let draft = |id| Draft { token: Token(id), confidence: 0.6, runners_up: [Some((Token(50), 0.3)), None, None] };
        let mut sources = Sources::default();
        sources.mtp = (0..3).map(draft).collect();
        let tokens: Vec<_> = (100..100 + context).map(Token).collect();
        let choice = speculator.choose(&mut sources, &Slot { tree_limit, ..first_slot(&tokens) });
        choice.leaves.iter().map(|leaf| (leaf.draft, leaf.guess.token.0)).collect::<Vec<_>>()
    };
    let far = measured(2, |_| 100_000);
    assert_eq!(leaves(&far, 1, 1, 100), [(0, 50), (1, 50), (2, 50)]);
    assert_eq!(leaves(&far, 1, 1, 4), [(0, 50)]);
    assert_eq!(leaves(&far, 1, 20_000, 100), [(0, 50)]);
    assert_eq!(leaves(&measured(2, |_| 100), 64, 1, 100), []);
}
