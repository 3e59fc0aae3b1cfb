//! Times the scheduler alone, on made-up verdicts: `cargo run --release -p baton-coordinator --example scheduling`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use baton_coordinator::scheduler::{BadVerdict, Job, JobId, Scheduler, Settings, Speculate};
use baton_wire::{Outcome, PAGE_TOKENS, Scored, Span, SpanKind, StageTime, Step, Token, Verdict};

const STAGES: usize = 2;
const STEPS: usize = 400;

/// Text in which a pair of tokens sometimes comes again.
fn token(position: usize) -> Token {
    Token(((position as u64).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as u32)
}

/// Equal stages that need 10 ms to read their weights, and 0.2 ms for a row.
fn run(step: Step) -> (Verdict, Duration) {
    let micros = 10_000 + 200 * step.spans.iter().map(|span| span.rows() as u32).sum::<u32>();
    let outcome = |span: &Span| {
        let start = span.start.index();
        let right = span.tokens.iter().zip(start..).take_while(|&(sent, position)| *sent == token(position)).count();
        let sampled = match span.kind {
            SpanKind::Prefill { next, .. } => span.tokens.len()..span.tokens.len() + usize::from(next.is_none()),
            SpanKind::Encode => 0..0,
            SpanKind::Window => 1..right + 1,
        };
        let sample = |offset| Scored { token: token(start + offset), logprob: None, top: Vec::new(), entropy: None };
        let scores = Default::default();
        let drafts = Default::default();
        let pooled = Default::default();
        Outcome::Done { samples: sampled.map(sample).collect(), scores, drafts, pooled }
    };
    let times = vec![StageTime { compute_micros: micros, held_micros: micros }; STAGES];
    let verdict =
        Verdict { step: step.id, outcomes: step.spans.iter().map(outcome).collect(), times, ..Verdict::default() };
    (verdict, Duration::from_micros(u64::from(micros) * STAGES as u64 + 400))
}

/// The median time from a verdict to the steps that follow it, once every sequence is decoding; and the spans of such a step.
fn measure(sequences: usize, prompt_tokens: usize, speculate: Speculate) -> Result<(Duration, usize), BadVerdict> {
    let max_tokens = 16 * STEPS;
    let mut scheduler = Scheduler::new(Settings {
        kv_pages: sequences * (prompt_tokens + max_tokens).div_ceil(PAGE_TOKENS),
        window_cache: None,
        state_slots: 0,
        max_model_len: prompt_tokens + max_tokens,
        max_sequences: sequences,
        max_step_tokens: 2 * sequences.max(256),
        prefix_cache: true,
        speculate,
        draft_tokens: None,
        mtp_head: false,
        verifies_trees: true,
        encoder: None,
        adapter_slots: 0,
    });
    for id in 0..sequences as u64 {
        let prompt = (0..prompt_tokens).map(token).collect();
        scheduler.submit(JobId(id), Job { prompt, max_tokens, namespace: id, ..Job::default() });
    }
    let mut steps = VecDeque::from_iter(scheduler.next_step());
    let mut times = Vec::new();
    while let Some(step) = steps.pop_front().filter(|_| times.len() < STEPS) {
        let spans = step.spans.len();
        let only_decodes = step.spans.iter().all(|span| span.kind == SpanKind::Window);
        let (verdict, round_trip) = run(step);
        let start = Instant::now();
        scheduler.on_verdict(verdict, round_trip)?;
        steps.extend(std::iter::from_fn(|| scheduler.next_step()));
        let time = start.elapsed();
        scheduler.take_events();
        times.extend((only_decodes && scheduler.load().running == sequences).then_some((time, spans)));
    }
    times.sort();
    Ok(times[times.len() / 2])
}

fn main() -> Result<(), BadVerdict> {
    println!("| Sequences | Prompt tokens | Speculation | Spans in a step | µs |\n| --- | --- | --- | --- | --- |");
    for (sequences, prompt_tokens) in [(256, 512), (256, 5120), (2560, 512)] {
        for speculate in [Speculate::Off, Speculate::Auto] {
            let (time, spans) = measure(sequences, prompt_tokens, speculate)?;
            println!("| {sequences} | {prompt_tokens} | {speculate:?} | {spans} | {} |", time.as_micros());
        }
    }
    Ok(())
}
