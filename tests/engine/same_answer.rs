//! The same-answer promise: nothing about how a job is run may change a bit of its result.

use baton_coordinator::scheduler::{Event, Failure, Job, Settings, Speculate, WindowCache};
use baton_kernels::cpu::Isa;
use baton_wire::{Quantization, Sampling, Token};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::families::{FAMILIES, VOCAB};
use crate::harness::{Device, Seen, Setup, fixture, has_own_head, run};

/// The events without the counts that may differ. Distinct floats print differently, so this compares bits.
pub fn answer(events: &[Event]) -> Vec<String> {
    let show = |event: &Event| match event {
        Event::Started { prompt_scores, pooled, .. } => format!("{prompt_scores:?} {pooled:?}"),
        Event::Token { scored, .. } => format!("{scored:?}"),
        other => format!("{other:?}"),
    };
    events.iter().map(show).collect()
}

pub fn tokens(events: &[Event]) -> impl Iterator<Item = Token> {
    events.iter().filter_map(|event| if let Event::Token { scored, .. } = event { Some(scored.token) } else { None })
}

fn random_job(rng: &mut StdRng, prompt: Vec<Token>) -> Job {
    let sampling = Sampling {
        temperature: *[0.0, 0.0, 0.3, 1.0].choose(rng).unwrap(),
        top_k: *[0, 5].choose(rng).unwrap(),
        top_p: *[1.0, 0.8].choose(rng).unwrap(),
        seed: rng.random(),
        logprobs: Some(2),
        ..Sampling::GREEDY
    };
    let stop_tokens = (0..rng.random_range(0..4)).map(|_| Token(rng.random_range(0..VOCAB as u32))).collect();
    Job {
        prompt: prompt.into(),
        max_tokens: rng.random_range(0..90),
        sampling,
        stop_tokens,
        score_prompt: rng.random_ratio(1, 5),
        ..Job::default()
    }
}

/// Fresh prompts, further choices of them, and prompts that carry on from earlier answers as a chat's turns do.
fn workload(plain: &Setup, rng: &mut StdRng) -> Vec<Job> {
    let mut jobs = Vec::new();
    for length in [1, 16, 17, 33, 70, 260] {
        let prompt = (0..length).map(|_| Token(rng.random_range(0..VOCAB as u32))).collect();
        jobs.push(random_job(rng, prompt));
    }
    let answers = run(plain, &jobs, &[], 0, &mut Seen::default());
    for (job, events) in jobs.clone().into_iter().zip(answers) {
        jobs.push(random_job(rng, job.prompt.iter().copied().chain(tokens(&events)).chain([Token(9)]).collect()));
        jobs.push(Job { prompt: job.prompt, ..random_job(rng, Vec::new()) });
    }
    jobs
}

pub fn random_setup(plain: &Setup, jobs: &[Job], rng: &mut StdRng) -> Setup {
    let is_llama = plain.model.ends_with("llama");
    let has_head = is_llama || has_own_head(&plain.model);
    let speculate = *[Speculate::Off, Speculate::Ngram, Speculate::Auto, Speculate::Mtp][..3 + usize::from(has_head)]
        .choose(rng)
        .unwrap();
    let fewest_pages = jobs.iter().map(|job| (job.prompt.len() + job.max_tokens.max(1)).div_ceil(16)).max().unwrap();
    // One draw for every processor. The portable path, which comes first, is twenty times as slow as the others.
    let (sets, rank) = (Isa::available(), *[0, 1, 1, 1, 2, 2, 2].choose(rng).unwrap());
    Setup {
        stages: *if is_llama { &[1, 2, 3, 5][..] } else { &[1, 2] }.choose(rng).unwrap(),
        threads: rng.random_range(1..=2),
        isa: sets[rank.min(sets.len() - 1)],
        link_ms: *[0, 5, 100].choose(rng).unwrap(),
        settings: Settings {
            adapter_slots: 0,
            encoder: None,
            kv_pages: *[fewest_pages, fewest_pages + 5, 400].choose(rng).unwrap(),
            window_cache: plain.settings.window_cache.map(|WindowCache { window, .. }| WindowCache {
                window,
                pages: window.div_ceil(16) + [1, 3, 12, 400].choose(rng).unwrap(),
            }),
            max_sequences: *[1, 3, 64, 64].choose(rng).unwrap(),
            max_step_tokens: *[1, 2, 7, 16, 50, 512, 512].choose(rng).unwrap(),
            prefix_cache: rng.random_ratio(3, 4),
            speculate,
            state_slots: plain.settings.state_slots * [1, 2, 5, 50].choose(rng).unwrap(),
            max_model_len: 1024,
            verifies_trees: plain.settings.verifies_trees,
            draft_tokens: *[None, Some(1), Some(20)].choose(rng).unwrap(),
            mtp_head: has_head && matches!(speculate, Speculate::Mtp | Speculate::Auto),
        },
        ..plain.clone()
    }
}

#[test]
fn no_split_batch_chunk_cache_draft_or_preemption_changes_a_bit() {
    assert_same_bits(Quantization::None);
}

#[test]
fn no_split_batch_chunk_cache_draft_or_preemption_changes_a_bit_in_q8_0() {
    assert_same_bits(Quantization::Q8_0);
}

/// What random setups exercised.
#[derive(Default)]
pub struct Coverage {
    seen: Seen,
    cached: usize,
    accepted: usize,
    overturned: usize,
}

impl Coverage {
    /// Runs the workload of that `round` in so many setups, and compares with `plain`.
    pub fn assert_one_answer(&mut self, plain: &Setup, round: u64, setups: usize) {
        let jobs = workload(plain, &mut StdRng::seed_from_u64(round));
        let expected = run(plain, &jobs, &[], 0, &mut Seen::default());
        for seed in (100 * round..).take(setups) {
            let rng = &mut StdRng::seed_from_u64(seed);
            let setup = random_setup(plain, &jobs, rng);
            let aborted = [0; 2].map(|_| rng.random_range(0..jobs.len()));
            for (index, events) in run(&setup, &jobs, &aborted, seed, &mut self.seen).iter().enumerate() {
                let mut want = answer(&expected[index]);
                want.truncate(if aborted.contains(&index) { events.len() } else { usize::MAX });
                assert_eq!(answer(events), want, "job {index} with seed {seed}, {setup:?}");
                events.iter().for_each(|event| self.count(event));
            }
        }
    }

    fn count(&mut self, event: &Event) {
        match event {
            Event::Started { cached_tokens, .. } => self.cached += cached_tokens,
            Event::Token { drafted, rejected, .. } => {
                self.accepted += usize::from(*drafted);
                self.overturned += rejected;
            }
            _ => {}
        }
    }
}

/// The models take turns at being quantised.
fn assert_same_bits(quantization: Quantization) {
    let mut coverage = Coverage::default();
    let sharded =
        [("llama", 4), ("qwen3_5_moe", 2), ("deepseek_v3", 2), ("qwen3_5", 2), ("glm_moe_dsa", 2), ("deepseek_v4", 2)];
    let rounds = FAMILIES.into_iter().chain(["quantised.gguf"]).map(|family| (family, 1)).chain(sharded);
    for (round, (family, shards)) in (0..).zip(rounds).skip(usize::from(quantization == Quantization::Q8_0)).step_by(2)
    {
        // Those with caches of their own kind get more tries.
        let setups = match family {
            "qwen3_5" | "qwen3_5_moe" | "deepseek_v4" if shards == 1 => 8,
            "llama" | "glm_moe_dsa" => 4,
            _ => 2,
        };
        coverage.assert_one_answer(&Setup { quantization, shards, ..Setup::plain(fixture(family)) }, round, setups);
    }
    let Coverage { seen, cached, accepted, overturned } = coverage;
    let covered = [
        cached,
        accepted,
        overturned,
        seen.preemptions as usize,
        seen.void_windows,
        seen.skipped_early,
        seen.most_steps_in_flight,
    ];
    assert!(
        covered.iter().all(|&count| count >= 10) && seen.restores > 2,
        "too little was exercised: {covered:?}, {seen:?}"
    );
}

#[test]
fn at_ten_times_its_window_a_sliding_layer_holds_only_the_window_and_no_bit_changes() {
    let plain = Setup::plain(fixture("gemma3"));
    let window = plain.settings.window_cache.unwrap().window;
    let sampling = Sampling { logprobs: Some(2), ..Sampling::GREEDY };
    let prompt: Vec<_> = (0..10 * window as u32).map(|index| Token(index * 7 % VOCAB as u32)).collect();
    let whole = Job { prompt: prompt.into(), max_tokens: 1, sampling, score_prompt: true, ..Job::default() };
    let answered = Job { prompt: whole.prompt[..3].into(), max_tokens: 10 * window - 3, ..whole.clone() };
    let jobs = [whole, answered];
    let mut seen = Seen::default();
    let expected = run(&plain, &jobs, &[], 0, &mut seen);
    assert_eq!(seen.most_pages[0], 10 * window / 16);

    let mut tight = Setup { stages: 3, ..plain.clone() };
    tight.settings.window_cache = Some(WindowCache { window, pages: window / 16 + 1 });
    assert_eq!(run(&tight, &jobs, &[], 0, &mut Seen::default()), expected);
    // With pages to spare, an answer still gives up those behind its window.
    let mut seen = Seen::default();
    run(&plain, &jobs[1..], &[], 0, &mut seen);
    assert_eq!(seen.most_pages, [10 * window / 16, window / 16 + 1]);
}

#[test]
fn logits_that_are_not_finite_fail_only_their_own_job() {
    assert_nan_fails_only_its_job(Device::Cpu);
}

pub fn assert_nan_fails_only_its_job(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(fixture("llama-biased")).unwrap().flatten() {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let mut bytes = std::fs::read(folder.path().join("model.safetensors")).unwrap();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: serde_json::Value = serde_json::from_slice(&bytes[8..data]).unwrap();
    let token_zero = data + header["model.embed_tokens.weight"]["data_offsets"][0].as_u64().unwrap() as usize;
    bytes[token_zero..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    std::fs::write(folder.path().join("model.safetensors"), bytes).unwrap();

    let job = |first| Job {
        prompt: [first, 5, 6].map(Token).into(),
        max_tokens: 20,
        sampling: Sampling::GREEDY,
        stop_tokens: [].into(),
        ..Job::default()
    };
    let jobs = [job(4), job(0), job(7), job(0), job(8)];
    for quantization in [Quantization::None, Quantization::Q8_0] {
        let mut setup = Setup { quantization, device, stages: 2, ..Setup::plain(fixture("llama-biased")) };
        let mut expected = run(&setup, &jobs, &[], 0, &mut Seen::default());
        (expected[1], expected[3]) = (vec![Event::Failed(Failure::NotFinite)], vec![Event::Failed(Failure::NotFinite)]);
        (setup.model, setup.settings.max_sequences) = (folder.path().into(), 8);
        assert_eq!(run(&setup, &jobs, &[], 0, &mut Seen::default()), expected);
    }
}
