//! The executor on its own: MTP heads against their references, and steps that break the protocol.

use std::ops::Range;
use std::path::{Path, PathBuf};

use baton_kernels::cpu::{Cpu, Isa};
use baton_model::Drafting;
use baton_topology::{Checkpoint, ModelFiles, Need, Store};
use baton_wire::{
    Alternative, Command, Epoch, Outcome, PageId, Position, Quantization, Sampling, SequenceId, StateSlot, StateUse,
    Token, WindowPages,
};

use super::*;

const SAMPLE: SpanKind = SpanKind::Prefill { next: None, score: false };

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn load(model: &str, layers: Range<u32>, head: Option<&str>) -> Executor<Cpu> {
    let checkpoint = Checkpoint::open(ModelFiles::find(model).unwrap(), true).unwrap();
    let mut text = checkpoint.files().text("config.json").unwrap();
    let head = head.map(in_repository).or(checkpoint.files().assistant().unwrap());
    let (head, published) = head.map(|head| MtpHead::open(&head).unwrap()).unzip();
    published.flatten().iter().for_each(|config| text = baton_model::config_with_head(&text, config).unwrap());
    let config = ModelSpec::parse(&text).unwrap();
    let range = layers.start as usize..layers.end as usize;
    let assignment = Assignment {
        adapter_slots: 0,
        adapter_rank: 0,
        generation: Default::default(),
        state_slots: 2,
        native_mtp: config.mtp.claimed,
        weights: checkpoint.manifest(&config, &range, Drafting::Native),
        config: text,
        layers,
        quantization: Quantization::None,
        cache_dtype: Default::default(),
        host_experts: Vec::new(),
        kv_pages: 32,
        window_pages: 4,
        max_step_tokens: 128,
        next: None,
        timeout_millis: 0,
    };
    let weights = Store::new(Path::new(""), 0).gather(&assignment.weights, Need::All, &checkpoint, &|_| true).unwrap();
    let mut shards = Shards::new(vec![Cpu::new(2, Isa::available().pop().unwrap())]);
    let endless = Assignment { layers: 0..9999, ..assignment.clone() };
    assert!(shards.carry_over(&endless, &Default::default(), &Default::default(), || ()).is_err());
    shards.load(&assignment, &weights, &|| true).unwrap();
    Executor::new(shards, &assignment, &weights, head, Ledger::default(), Watchdog::default()).unwrap()
}

fn run(executor: &mut Executor<Cpu>, step: Step) -> Result<Output, Error> {
    executor.start(step, Instant::now()).and_then(|()| executor.finish())
}

fn span(start: usize, tokens: &[Token], kind: SpanKind, draft_depth: u8) -> Span {
    Span {
        inputs: Default::default(),
        sequence: SequenceId(1),
        epoch: Epoch(0),
        start: Position::at(start),
        tokens: tokens.to_vec(),
        pages: (0..16).map(PageId).collect(),
        window_pages: None,
        state: None,
        tentative: 0,
        alternatives: Vec::new(),
        kind,
        sampling: Sampling::GREEDY,
        draft_depth,
        void: false,
    }
}

/// Runs `spans` as a new sequence. Returns the last one's final sample, its drafts and the last draft's logits.
fn draft(executor: &mut Executor<Cpu>, spans: &[Span]) -> (Option<Token>, Vec<Token>, Vec<f32>) {
    let mut commands = vec![Command::Release { sequence: SequenceId(1) }];
    let mut last = None;
    for span in spans {
        let step = Step { commands: std::mem::take(&mut commands), spans: vec![span.clone()], ..Step::default() };
        last = Some(run(executor, step).unwrap());
    }
    let Some(Output::Verdict(mut verdict)) = last else { panic!("no verdict") };
    let Some(Outcome::Done { samples, drafts, .. }) = verdict.outcomes.pop() else { panic!("no outcome") };
    let Heads { drafter, assistant, .. } = executor.heads.as_ref().unwrap();
    let picker = drafter.as_ref().map(|drafter| {
        drafter.picker.as_ref().filter(|_| !drafter.shortlist.suits_answers()).unwrap_or(&drafter.shortlist.picker)
    });
    let picker = picker.or(assistant.as_ref().map(|assistant| &assistant.picker)).unwrap();
    let logits = executor.trunk.shard.backend.download(&picker.logits).unwrap();
    (samples.last().map(|sample| sample.token), drafts.iter().map(|draft| draft.token).collect(), logits)
}

#[test]
fn drafts_match_the_reference_however_the_context_arrived() {
    let head = Some("tests/fixtures/smollm2/reference-head.safetensors");
    let executor = &mut load("HuggingFaceTB/SmolLM2-135M-Instruct", 0..30, head);
    let reference = std::fs::read(in_repository("tests/fixtures/smollm2/drafts.json")).unwrap();
    let cases: Vec<serde_json::Value> = serde_json::from_slice(&reference).unwrap();
    assert_eq!(cases.len(), 8);
    for case in cases {
        let ids = |name: &str| {
            case[name].as_array().unwrap().iter().map(|id| Token(id.as_u64().unwrap() as u32)).collect::<Vec<_>>()
        };
        let mut context = ids("committed_ids");
        let want = ids("draft_ids");
        let last = context.pop();
        let end = context.len();
        let mut whole = Default::default();
        for depth in 1..=3 {
            whole = draft(executor, &[span(0, &context, SAMPLE, depth as u8)]);
            assert_eq!((whole.0, &whole.1[..]), (last, &want[..depth]));
            let got = whole.2.iter().copied().fold(f32::MIN, f32::max);
            let want = case["draft_logits"][depth - 1].as_f64().unwrap();
            assert!((f64::from(got) - want).abs() < 0.03, "draft {depth} has logit {got}, not {want}");
        }

        // From pages that another sequence computed.
        assert!(draft(executor, &[span(32, &context[32..], SAMPLE, 3)]) == whole);
        // In chunks, the first of which has no row of its own.
        let chunk = |start: usize, end: usize| {
            span(start, &context[start..end], SpanKind::Prefill { next: Some(context[end]), score: false }, 3)
        };
        let chunks = [chunk(0, 1), chunk(1, 21), chunk(21, end - 1)];
        assert!(draft(executor, &[&chunks[..], &[span(end - 1, &context[end - 1..], SAMPLE, 3)]].concat()) == whole);
        // By a window whose drafts are rejected.
        let window = span(end - 1, &[context[end - 1], Token(7), Token(8)], SpanKind::Window, 3);
        assert!(draft(executor, &[&chunks[..], &[window]].concat()) == whole);
    }
}

fn with_state(span: Span) -> Span {
    Span { state: Some(StateUse::default()), ..span }
}

#[test]
fn native_heads_match_transformers_for_three_chained_drafts() {
    for name in ["glm4_moe", "glm4_moe-fp8", "deepseek_v3", "deepseek_v3-fp8"] {
        assert_drafts_match(&format!("tiny/{name}"), name);
    }
    // DeepSeek-V4's head is in a GGUF file of its own.
    for name in ["qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"]
    {
        assert_drafts_match(&format!("tiny/{name}"), name);
        assert_drafts_match(&format!("gguf/{name}.gguf"), name);
    }
    assert_drafts_match("gguf/glm4_moe-00001-of-00003.gguf", "glm4_moe");
}

#[test]
fn eagle3_heads_match_speculators_for_three_chained_drafts() {
    for name in ["speculators", "original", "normed"] {
        let folder = format!("tests/fixtures/eagle3/{name}");
        let executor = &mut load(in_repository("tests/fixtures/tiny/llama").to_str().unwrap(), 0..5, Some(&folder));
        let expected = std::fs::read(in_repository(&folder).join("expected.json")).unwrap();
        let (context, drafts, logits): (Vec<u32>, Vec<u32>, Vec<Vec<f32>>) = serde_json::from_slice(&expected).unwrap();
        let context: Vec<_> = context.into_iter().map(Token).collect();
        for (depth, want) in (1..).zip(logits) {
            let (_, tokens, got) = draft(executor, &[span(0, &context, SAMPLE, depth)]);
            let error = got.iter().zip(&want).map(|(got, want)| (got - want).abs()).fold(0.0, f32::max);
            assert!(got.len() == want.len() && error < 0.02, "{name}, draft {depth}: {error}");
            assert!(tokens.iter().map(|token| token.0).eq(drafts[..depth.into()].iter().copied()), "{name}");
        }
    }
}

#[test]
fn a_native_head_drafts_from_the_common_tokens_only_while_answers_keep_to_them() {
    let executor = &mut load(in_repository("tests/fixtures/tiny/glm4_moe").to_str().unwrap(), 0..3, None);
    let common: Vec<_> = executor.spec.common_tokens().collect();
    let mut after = |token: u32| {
        let drafter = executor.heads.as_mut().and_then(|heads| heads.drafter.as_mut()).unwrap();
        (0..100).for_each(|_| drafter.shortlist.observe(Token(token)));
        draft(executor, &[span(0, &[Token(5), Token(6)], SAMPLE, 1)])
    };
    let (_, drafts, some) = after(3);
    let (_, _, all) = after(200);
    assert_eq!((all.len(), some), (270, common.iter().map(|&token| all[token as usize]).collect()));
    let best = common.iter().max_by(|a, b| all[**a as usize].total_cmp(&all[**b as usize])).unwrap();
    assert_eq!(drafts, [Token(*best)]);
}

#[test]
fn an_assistant_matches_transformers_for_three_chained_drafts() {
    let head = "tests/fixtures/tiny/gemma4-shared/assistant";
    // In GGUF it is found beside its model.
    for (model, named) in [("tiny/gemma4-shared", Some(head)), ("gguf/gemma4-shared.gguf", None)] {
        let executor = &mut load(in_repository(&format!("tests/fixtures/{model}")).to_str().unwrap(), 0..6, named);
        assert_drafts_are(executor, &in_repository("tests/fixtures/tiny/gemma4-shared"), &in_repository(head));
    }
}

fn assert_drafts_match(model: &str, reference: &str) {
    let folder = in_repository(&format!("tests/fixtures/tiny/{reference}"));
    let layers = 3 + u32::from(["qwen3_5", "glm_moe_dsa"].contains(&reference));
    let executor = &mut load(in_repository(&format!("tests/fixtures/{model}")).to_str().unwrap(), 0..layers, None);
    assert_drafts_are(executor, &folder, &folder);
}

/// The context is that of `folder`, and the drafts' logits are in `references`.
fn assert_drafts_are(executor: &mut Executor<Cpu>, folder: &Path, references: &Path) {
    let model = format!("{:?}", executor.assignment.weights.files[0]);
    let window_pages = executor.spec.window().map(|_| WindowPages { first: 0, ids: (0..4).map(PageId).collect() });
    let state = executor.spec.is_recurrent().then(StateUse::default);
    let suited = |span| Span { state, window_pages: window_pages.clone(), ..span };
    let expected: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let context: Vec<_> =
        expected["tokens"].as_array().unwrap().iter().map(|id| Token(id.as_u64().unwrap() as u32)).collect();
    let reference =
        TensorFile::open(&references.join("logits.safetensors")).unwrap().tensor("drafts", &[3, 270]).unwrap();
    for depth in 0..3 {
        let (_, _, got) = draft(executor, &[suited(span(0, &context, SAMPLE, depth as u8 + 1))]);
        let mut want = [0; 4 * 270];
        reference.read_rows(depth, &mut want).unwrap();
        let errors = got.iter().zip(want.as_chunks().0).map(|(got, want)| (got - f32::from_le_bytes(*want)).abs());
        assert!(
            got.len() == 270 && errors.clone().all(|error| error < 0.02),
            "{model}, draft {depth}: {}",
            errors.fold(0.0, f32::max)
        );
    }
}

#[test]
fn a_state_used_wrongly_is_an_error_and_not_a_panic() {
    let faults: [fn(&mut Span); 7] = [
        |span| span.state = None,
        |span| span.start = Position(16),
        |span| span.state.as_mut().unwrap().slot = StateSlot(2),
        |span| span.tentative = 33,
        |span| span.tentative = 41,
        |span| span.state.as_mut().unwrap().save = Some(StateSlot(0)),
        |span| span.state.as_mut().unwrap().restore = Some(StateSlot(1)),
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        let executor = &mut load(in_repository("tests/fixtures/tiny/qwen3_5").to_str().unwrap(), 0..4, None);
        let mut span = with_state(span(0, &[Token(1); 40], SAMPLE, 0));
        fault(&mut span);
        let step = Step { spans: vec![span], ..Step::default() };
        assert!(matches!(run(executor, step), Err(Error::Protocol(_))), "fault {index}");
    }
}

#[test]
fn window_pages_that_do_not_cover_the_window_are_an_error() {
    let executor = &mut load(in_repository("tests/fixtures/tiny/mistral").to_str().unwrap(), 0..2, None);
    // Its window is 7 tokens, so position 37 is the last to need page 1.
    for (start, first, ids, fits) in
        [(37, 2, vec![0], false), (37, 1, vec![0], false), (38, 2, vec![4], false), (38, 2, vec![3], true)]
    {
        let window_pages = Some(WindowPages { first, ids: ids.into_iter().map(PageId).collect() });
        let step =
            Step { spans: vec![Span { window_pages, ..span(start, &[Token(1)], SAMPLE, 0) }], ..Step::default() };
        assert_eq!(run(executor, step).is_ok(), fits, "at {start}");
    }
}

#[test]
fn an_alternative_needs_a_draft_and_pages_of_its_own() {
    let window_pages = Some(WindowPages { first: 0, ids: vec![PageId(0)] });
    let good = Alternative { offset: 1, token: Token(2), page: PageId(20), window_page: Some(PageId(1)) };
    let cases = [
        good,
        Alternative { offset: 0, ..good },
        Alternative { offset: 2, ..good },
        Alternative { token: Token(1), ..good },
        Alternative { token: Token(270), ..good },
        Alternative { page: PageId(0), ..good },
        Alternative { page: PageId(32), ..good },
        Alternative { window_page: None, ..good },
        Alternative { window_page: Some(PageId(0)), ..good },
        Alternative { window_page: Some(PageId(4)), ..good },
    ];
    for alternative in cases {
        let executor = &mut load(in_repository("tests/fixtures/tiny/mistral").to_str().unwrap(), 0..1, None);
        let step = |span| Step { spans: vec![Span { window_pages: window_pages.clone(), ..span }], ..Step::default() };
        run(executor, step(span(0, &[Token(1)], SAMPLE, 0))).unwrap();
        let window = Span { alternatives: vec![alternative], ..span(1, &[Token(1); 2], SpanKind::Window, 0) };
        assert_eq!(run(executor, step(window)).is_ok(), alternative == good, "{alternative:?}");
    }
}

#[test]
fn a_step_that_does_not_fit_is_an_error_and_not_a_panic() {
    let executor = &mut load(in_repository("tests/fixtures/tiny/llama").to_str().unwrap(), 1..5, None);
    let good = Step { spans: vec![span(0, &[Token(1); 2], SAMPLE, 0)], activations: vec![0.5; 80], ..Step::default() };
    let faults: [fn(&mut Step); 11] = [
        |step| step.spans[0].pages = vec![PageId(0); 33],
        |step| step.spans[0].sampling.logprobs = Some(513),
        |step| step.activations.push(0.0),
        |step| step.spans[0].tokens[1] = Token(270),
        |step| step.spans[0].kind = SpanKind::Prefill { next: Some(Token(270)), score: true },
        |step| step.spans[0].pages[3] = PageId(32),
        |step| step.spans[0].start = Position(255),
        |step| step.spans[0].sampling.temperature = f32::NAN,
        |step| (step.spans[0].tokens, step.activations) = (vec![], vec![]),
        |step| (step.spans[0].tokens, step.activations) = (vec![Token(1); 129], vec![0.0; 129 * 40]),
        |step| (step.spans, step.activations) = (vec![step.spans[0].clone(); 2], vec![0.0; 160]),
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        let mut step = good.clone();
        fault(&mut step);
        assert!(matches!(run(executor, step), Err(Error::Protocol(_))), "fault {index}");
    }
    assert!(run(executor, good).is_ok());
}
