//! Penalties, masks and drafts, over a vocabulary of single bytes.

use baton_wire::{Dry, Penalties, Vocabulary};

use super::*;

const END: u8 = 0;

/// A token for each byte.
fn tokens(text: &str) -> Vec<Token> {
    text.bytes().map(|byte| Token(byte.into())).collect()
}

fn state(logits_params: LogitsParams, prompt: &str, answer: &str) -> ProcessorState {
    let spell = |byte| if byte == END { b"\xff<end>".to_vec() } else { vec![byte] };
    let vocabulary = Vocabulary { tokens: (0..127).map(spell).collect(), end_tokens: vec![Token(END.into())] };
    let matcher =
        logits_params.grammar.as_ref().map(|grammar| Grammars::new(&vocabulary, 127).unwrap().get(grammar).compiled());
    let sequence_start = SequenceStart {
        tokens: tokens(&[prompt, answer].concat()),
        prompt_tokens: prompt.len() as u32,
        ..SequenceStart::default()
    };
    ProcessorState::new(
        LogitsParams { stop_tokens: vocabulary.end_tokens, ..logits_params },
        &sequence_start,
        matcher,
        127,
    )
}

fn allowed(edit: &LogitsEdit) -> String {
    (0..127)
        .filter(|&byte| edit.allows(byte.into()))
        .map(|byte: u8| if byte == END { '$' } else { byte.into() })
        .collect()
}

#[test]
fn repetition_counts_the_prompt_and_the_other_penalties_do_not() {
    let penalties = Penalties { repetition: 1.5, presence: 0.25, frequency: 2.0 };
    let logits_params =
        LogitsParams { penalties, bias: vec![(Token(97), 7.0), (Token(100), -1.0)], ..LogitsParams::default() };
    let changes = state(logits_params, "ab", "bcc").changes();
    let changes: Vec<_> = changes.iter().map(|it| (it.column, it.bias, it.repetition, it.penalty)).collect();
    assert_eq!(changes, [(97, 7.0, 1.5, 0.0), (98, 0.0, 1.5, 2.25), (99, 0.0, 1.5, 4.25), (100, -1.0, 1.0, 0.0)]);
}

#[test]
fn dry_penalises_what_would_extend_a_repeat_by_its_length() {
    let penalties = |text: &str, window: u32| {
        let dry = Dry { multiplier: 0.5, base: 2.0, allowed_length: 2, window, breakers: tokens(":") };
        dry::penalties(&dry, &tokens(text)).map(|(token, penalty)| (token.0 as u8 as char, penalty)).collect::<Vec<_>>()
    };
    assert_eq!(penalties("abcdX bcdY cdZ dW cdX abcd", 99), [('X', 2.0), ('Y', 1.0), ('Z', 0.5)]);
    assert_eq!(penalties("abcdX bcdY abcd", 8), [('Y', 0.5)]);
    assert_eq!(penalties("ab:cdX cd: ab:cd", 99), [('X', 0.5)]);
    assert_eq!(penalties("ab:X ab:", 99), []);
    assert_eq!(penalties("aaaa", 99), [('a', 1.0)]);
}

#[test]
fn an_answer_cannot_end_early_unless_its_grammar_has() {
    let logits_params = |grammar: Option<&str>| LogitsParams {
        min_tokens: 3,
        grammar: grammar.map(Into::into),
        ..LogitsParams::default()
    };
    let may_end = |edit: &LogitsEdit| edit.allows(END.into());
    let edits = state(logits_params(None), "prompt", "a").edits(&tokens("bc")).unwrap();
    assert_eq!((edits.iter().map(may_end).collect(), allowed(&edits[0]).len()), (vec![false, false, true], 126));
    let edits = state(logits_params(Some("start: /ab?/")), "prompt", "").edits(&tokens("ab")).unwrap();
    assert_eq!(edits.iter().map(allowed).collect::<Vec<_>>(), ["a", "b", "$"]);
}

#[test]
fn drafts_are_tried_only_while_the_grammar_allows_them_and_leave_no_trace() {
    let mut state =
        state(LogitsParams { grammar: Some("start: /[ab]c[de]/".into()), ..LogitsParams::default() }, "x", "");
    for (drafts, masks) in [("acd", &["ab", "c", "de", "$"][..]), ("bxd", &["ab", "c"]), ("", &["ab"])] {
        assert_eq!(state.edits(&tokens(drafts)).unwrap().iter().map(allowed).collect::<Vec<_>>(), masks);
    }
    state.advance(Token(b'z'.into()));
    assert!(state.edits(&[]).is_err());
}

#[test]
fn a_draft_with_a_dead_end_leaves_the_answer_where_it_was() {
    let grammar = Some("start: \"a\" (\"b\" dead | \"cd\")\ndead: dead".into());
    let mut state = state(LogitsParams { grammar, ..LogitsParams::default() }, "x", "a");
    for (drafts, masks) in [("b", &["bc"][..]), ("cd", &["bc", "d", "$"])] {
        assert_eq!(state.edits(&tokens(drafts)).unwrap().iter().map(allowed).collect::<Vec<_>>(), masks);
    }
}

#[test]
fn a_grammar_is_compiled_once_for_choices_in_a_row() {
    let vocabulary = Vocabulary { tokens: vec![b"\xff<end>".into(), b"a".into()], end_tokens: vec![Token(0)] };
    let mut grammars = Grammars::new(&vocabulary, 2).unwrap();
    let [first, second, other] = ["start: /a/", "start: /a/", "start: /a+/"].map(|text| grammars.get(text).compiled());
    assert!(Arc::ptr_eq(&first, &second) && !Arc::ptr_eq(&first, &other));
}

#[test]
fn the_lowest_bias_rules_a_token_out() {
    let logits_params =
        LogitsParams { bias: vec![(Token(97), f32::MIN), (Token(98), -100.0)], ..LogitsParams::default() };
    let edit = state(logits_params, "x", "").edit().unwrap();
    assert_eq!((edit.allows(97), allowed(&edit).len()), (false, 126));
}

#[test]
fn reasoning_is_free_until_its_budget_and_then_the_grammar_begins() {
    let thinking =
        Thinking { open: Token(b'('.into()), close: Token(b')'.into()), phase: Phase::Before(1), budget: Some(2) };
    let logits_params =
        LogitsParams { grammar: Some("start: \"ok\"".into()), thinking: Some(thinking), ..LogitsParams::default() };
    let next = |answer: &str| allowed(&state(logits_params.clone(), "x", answer).edit().unwrap());
    assert_eq!(["", "o", "(hm", "(hm)", "()ok"].map(next), ["(o", "k", ")", "o", "$"]);
    assert!(next("(h").len() == 126 && !next("(h").starts_with('$'));
}
