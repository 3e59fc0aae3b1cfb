//! The CUDA back end in this process, on the stand-in or on a real card.
#![expect(unsafe_code, reason = "loading the stand-in")]

#[path = "../standin/mod.rs"]
mod standin;

use std::ffi::{CString, c_char};
use std::path::Path;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use baton_coordinator::scheduler::{Event, Job, Speculate};
use baton_kernels::check::{self, Selection};
use baton_kernels::cuda::{self, Card, Cuda, Options};
use baton_kernels::{Backend, Limits, LowRankSpec};
use baton_wire::{CacheDtype, Quantization, Sampling, Token};
use libloading::Library;

use crate::families::{FAMILIES, errors};
use crate::harness::{Device, Seen, Setup, fixture, run, run_with_drafts};
use crate::same_answer::{answer, assert_nan_fails_only_its_job};
use crate::{assistant, eagle3};

/// Once it is loaded, the loader answers to NVIDIA's names with it.
fn library() -> Option<&'static Library> {
    static LOADED: OnceLock<Vec<Library>> = OnceLock::new();
    let load = || {
        // SAFETY: it is built from our own source.
        standin::LIBRARIES.iter().map(|name| unsafe { Library::new(standin::folder().join(name)) }.unwrap()).collect()
    };
    (!standin::is_real()).then(|| &LOADED.get_or_init(load)[0])
}

/// One of the stand-in's counters.
fn count(counter: &str, name: &str) -> Option<u64> {
    // SAFETY: both counters have this signature.
    unsafe {
        Some(library()?.get::<unsafe extern "C" fn(*const c_char) -> u64>(counter).unwrap()(
            CString::new(name).unwrap().as_ptr(),
        ))
    }
}

/// Real cards have no use for the stand-in, which takes long to build.
fn kernel_cache() -> &'static Path {
    if standin::is_real() { Path::new(concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels")) } else { standin::folder() }
}

pub fn open(shards: usize) -> Vec<Cuda> {
    Cuda::open(&cards()[..shards], kernel_cache(), Options::default()).unwrap()
}

fn cards() -> Vec<Card> {
    library();
    cuda::cards().unwrap()
}

fn on_gpu(family: &str) -> Setup {
    Setup { device: Device::Cuda, ..Setup::plain(fixture(family)) }
}

#[test]
fn the_stand_in_finds_the_faults_that_it_is_for() {
    standin::needs_standin!();
    let (folder, program) = (standin::folder(), tempfile::tempdir().unwrap());
    let program = program.path().join("faults");
    standin::compile(
        folder,
        [&format!("{}/faults.cpp", standin::SOURCES), "libstandin.so", "-o", program.to_str().unwrap()],
    );
    let output = std::process::Command::new(program).output().unwrap();
    assert!(output.status.success(), "{:?}: {}", output.status, String::from_utf8_lossy(&output.stderr));
}

#[test]
fn every_kernel_agrees_with_the_cpu_and_has_one_set_of_bits() {
    standin::needs_gpus!();
    let gpu = &mut open(1).remove(0);
    let selection = Selection { small: !standin::is_real(), ..Selection::default() };
    for comparison in check::comparisons(gpu, 1, selection).map(Result::unwrap) {
        println!("{comparison:?}");
        assert!(comparison.passed(), "{comparison:?}");
    }
    let sources = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/src/cuda/kernels")).unwrap();
    let sources: String = sources.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let names: Vec<_> = sources.lines().filter_map(|line| line.strip_prefix("KERNEL(")?.split(',').next()).collect();
    let unused: Vec<_> = names.iter().filter(|name| count("standin_launches", name) == Some(0)).collect();
    assert!(names.len() > 20 && unused.is_empty(), "{unused:?} of {names:?}");
}

/// BF16 operands leave more error than the F16 ones of Q8_0.
#[test]
fn logits_match_transformers() {
    standin::needs_gpus!();
    for (turn, family) in FAMILIES.into_iter().enumerate() {
        // Latent attention's per-head matrices aren't quantised, and so keep their BF16 operands.
        let is_latent =
            ["deepseek", "glm4_moe_lite", "glm_moe_dsa", "kimi"].iter().any(|start| family.starts_with(start));
        let both = [(Quantization::None, 0.03), (Quantization::Q8_0, if is_latent { 0.015 } else { 0.005 })];
        // On the stand-in, the families take turns at being quantised.
        for (quantization, allowed) in both.into_iter().cycle().skip(turn).take(1 + usize::from(standin::is_real())) {
            let (mean, largest) = errors(&Setup { quantization, stages: 2, ..on_gpu(family) });
            println!("{family}, {quantization:?}: mean {mean}, largest {largest}");
            // Rounding can change which keys an indexer chooses, and that moves one token's logits by much more.
            let chooses_keys = ["deepseek_v32", "deepseek_v4", "glm_moe_dsa"].contains(&family);
            assert!(mean < allowed && (chooses_keys || largest < 15.0 * allowed));
        }
    }
}

#[test]
fn experts_on_the_host_and_a_smaller_cache_match_transformers() {
    standin::needs_gpus!();
    let shards = cards().len().min(2);
    let (mean, largest) = errors(&Setup { shards, host_experts: vec![0, 2], ..on_gpu("qwen3_5_moe") });
    assert!(mean < 0.03 && largest < 0.45, "mean {mean}, largest {largest}");
    let (mean, _) = errors(&Setup { cache_dtype: CacheDtype::Fp8, ..on_gpu("gpt_oss") });
    assert!(mean < 0.1, "mean {mean}");
}

#[test]
fn a_model_of_every_quantised_type_matches_transformers() {
    standin::needs_gpus!();
    let (mean, largest) = errors(&Setup { stages: 2, ..on_gpu("quantised.gguf") });
    assert!(mean < 0.015 && largest < 0.2, "mean {mean}, largest {largest}");
}

fn jobs() -> Vec<Job> {
    let job = |(seed, (length, temperature)): (usize, (u32, f32))| Job {
        prompt: (0..length).map(|index| Token(3 + index % 7)).collect(),
        max_tokens: 14,
        sampling: Sampling { temperature, top_p: 0.9, seed: seed as u64, logprobs: Some(1), ..Sampling::GREEDY },
        stop_tokens: [].into(),
        ..Job::default()
    };
    [(35, 0.0), (1, 1.0), (40, 0.7), (35, 0.0)].into_iter().enumerate().map(job).collect()
}

/// The stages of a test share their cards, and real ones could deadlock if they were in two groups.
fn most_stages(shards: usize) -> usize {
    if standin::is_real() && shards > 1 { 1 } else { usize::MAX }
}

fn assert_one_answer(plain: &Setup) {
    let most_stages = most_stages(plain.shards);
    let (expected, mut seen) = (run(plain, &jobs(), &[], 0, &mut Seen::default()), Seen::default());
    let (mut accepted, mut rejected) = (0, 0);
    for (seed, (stages, max_step_tokens, kv_pages, speculate)) in
        [(2, 16, 64, Speculate::Mtp), (3, 100, 5, Speculate::Ngram)].into_iter().enumerate()
    {
        let mut setup = Setup { stages: most_stages.min(stages), link_ms: 20, ..plain.clone() };
        let settings = &mut setup.settings;
        (settings.max_step_tokens, settings.kv_pages, settings.state_slots) =
            (max_step_tokens, kv_pages, 8 * settings.state_slots);
        (settings.speculate, settings.mtp_head) = (speculate, speculate == Speculate::Mtp);
        (settings.max_sequences, settings.prefix_cache) = (4, true);
        for (got, want) in run(&setup, &jobs(), &[], seed as u64, &mut seen).iter().zip(&expected) {
            assert_eq!(answer(got), answer(want), "{setup:?}");
            for event in got {
                accepted += usize::from(matches!(event, Event::Token { drafted: true, .. }));
                rejected += usize::from(matches!(event, Event::Token { rejected: 1.., .. }));
            }
        }
    }
    let overlaps = most_stages == 1 || (seen.overlaps > seen.terminal_overlaps && seen.terminal_overlaps > 0);
    assert!(
        accepted > 0 && rejected > 0 && (overlaps || !plain.host_experts.is_empty()) && seen.graph_reuses > 0,
        "{accepted}, {rejected}, {seen:?}"
    );
}

#[test]
fn no_split_batch_cache_or_draft_changes_a_bit() {
    standin::needs_gpus!();
    assert_one_answer(&on_gpu("llama"));
    assert_one_answer(&Setup { quantization: Quantization::Q8_0, ..on_gpu("qwen3_5_moe") });
    assert_one_answer(&on_gpu("deepseek_v3-fp8"));
}

#[test]
fn nor_do_they_with_sparse_attention_and_experts_on_the_host() {
    standin::needs_gpus!();
    assert_one_answer(&Setup { host_experts: vec![0, 3], ..on_gpu("deepseek_v4") });
}

#[test]
fn nor_do_trees() {
    standin::needs_gpus!();
    crate::trees::assert_same_bits(&on_gpu("llama"), 2, 24);
}

#[test]
fn an_mtp_head_drafts_the_same_however_the_prompt_is_cut() {
    standin::needs_gpus!();
    for family in ["glm4_moe", "deepseek_v3"] {
        crate::mtp::assert_chunks_change_no_draft(&on_gpu(family));
    }
}

#[test]
fn an_eagle3_head_drafts_as_it_does_on_the_cpu() {
    standin::needs_gpus!();
    for (head, stages) in [("speculators", 5), ("normed", 2)] {
        let [got, want] =
            [on_gpu("llama"), Setup::plain(fixture("llama"))].map(|it| eagle3::drafts(&it, head, stages)[0]);
        assert!(got.token == want.token && (got.confidence / want.confidence - 1.0).abs() < 0.1, "{got:?}, {want:?}");
    }
}

#[test]
fn an_assistant_drafts_on_shards_as_it_does_on_the_cpu() {
    standin::needs_gpus!();
    let shards = cards().len().min(2);
    let got = assistant::drafts(&Setup { shards, ..on_gpu("gemma4-shared") }, most_stages(shards).min(2), 2);
    assistant::assert_alike(&got, &assistant::drafts(&Setup::plain(fixture("gemma4-shared")), 1, 1), 0.1);
}

#[test]
fn shards_match_transformers_and_keep_the_promise() {
    standin::needs_gpus!();
    for (family, shards) in
        [("llama-biased", 2), ("deepseek_v3.gguf", 2), ("minimax_m2", 2), ("glm_moe_dsa", 2), ("qwen3_5_moe", 4)]
    {
        if shards > cards().len() {
            crate::skip::skip(&format!("{family} needs {shards} cards"));
            continue;
        }
        let stages = most_stages(shards).min(if family == "glm_moe_dsa" { 2 } else { 1 });
        let (mean, largest) = errors(&Setup { shards, stages, ..on_gpu(family) });
        assert!(mean < 0.03 && largest < 0.45, "{family}: mean {mean}, largest {largest}");
    }
    if cards().len() >= 2 {
        assert_one_answer(&Setup { shards: 2, ..on_gpu("qwen3_5") });
    }
}

#[test]
fn logits_that_are_not_finite_fail_only_their_own_job() {
    standin::needs_gpus!();
    assert_nan_fails_only_its_job(Device::Cuda);
}

#[test]
fn a_step_allocates_nothing_and_decoding_replays_graphs() {
    standin::needs_gpus!();
    let mut setup = Setup { stages: 2, ..on_gpu("qwen3_5_moe") };
    (setup.settings.speculate, setup.settings.mtp_head) = (Speculate::Mtp, true);
    let forbidden =
        ["cuMemAlloc_v2", "cuMemHostAlloc", "cuMemFree_v2", "cuStreamSynchronize", "cuModuleLoadData", "cuEventCreate"];
    let (mut seen, mut watched) = (Seen::default(), Vec::new());
    let job = Job { max_tokens: 60, ..jobs().remove(1) };
    run_with_drafts(&setup, &[job], &[], 0, &mut seen, |_, _, _| {
        watched.push((forbidden.map(|name| count("standin_calls", name)), count("standin_calls", "cuLaunchKernel")));
    });
    assert!(watched.iter().all(|(counts, _)| *counts == watched[0].0 && !counts.contains(&Some(0))), "{watched:?}");
    // By then every shape has its graph, but for the few that a later position brings.
    let late = &watched[watched.len() / 2..];
    let unaided = late.windows(2).filter(|pair| pair[0].1 != pair[1].1).count();
    assert!(seen.graph_reuses > 50 && 2 * unaided < late.len(), "{seen:?}, {unaided} of {}", late.len());
}

type Rows = <Cuda as Backend>::Rows;

fn limits(rows: usize, width: usize) -> Limits {
    Limits { rows, transfer: rows * width, part: rows * width, ..Limits::default() }
}

#[test]
fn no_graph_outlives_the_memory_that_it_uses() {
    standin::needs_gpus!();
    let gpu = &mut open(1).remove(0);
    let [from, mut to] = [(); 2].map(|()| gpu.rows(1, 8).unwrap());
    let assert_captures_afresh = |gpu: &mut Cuda, to: &mut Rows| {
        let before = gpu.graph_counts();
        for _ in 0..4 {
            (0..4).for_each(|_| gpu.copy_rows(&from, &[(0, 0)], 1, to));
            assert_eq!(gpu.download(to).unwrap(), [0.0; 8]);
        }
        let after = gpu.graph_counts();
        assert_eq!((after.captures - before.captures, after.reuses - before.reuses), (1, 1));
    };
    // The tables and the rows come back at addresses that they have had before.
    for _ in 0..3 {
        gpu.reserve(limits(1, 8)).unwrap();
        assert_captures_afresh(gpu, &mut to);
    }
    drop(to);
    to = gpu.rows(1, 8).unwrap();
    assert_captures_afresh(gpu, &mut to);
}

#[test]
fn an_adapter_comes_and_goes_and_the_graphs_stay() {
    standin::needs_gpus!();
    let gpu = &mut open(1).remove(0);
    let [from, mut to] = [(); 2].map(|()| gpu.rows(1, 8).unwrap());
    gpu.reserve(limits(1, 8)).unwrap();
    for _ in 0..5 {
        (0..4).for_each(|_| gpu.copy_rows(&from, &[(0, 0)], 1, &mut to));
        gpu.download(&to).unwrap();
        gpu.low_rank(LowRankSpec { rank: 1, outputs: 0..8, down: &[1.0; 8], up: &[1.0; 8] }).unwrap();
    }
    assert_eq!((gpu.graph_counts().captures, gpu.graph_counts().reuses), (1, 2));
}

/// That would fail, and spoil the capture, while another model on the card captured a graph.
#[test]
fn a_back_end_never_waits_for_the_whole_context() {
    standin::needs_gpus!();
    let mut gpu = open(1).remove(0);
    let rows = gpu.rows(1, 8).unwrap();
    gpu.reserve(limits(1, 8)).unwrap();
    drop((rows, gpu));
    assert_eq!(count("standin_calls", "cuCtxSynchronize").unwrap_or(0), 0);
}

/// One member of a group, with rows to sum.
struct Rank {
    gpu: Cuda,
    sum: Rows,
    part: Rows,
}

/// None if there are too few cards.
fn group(size: usize, rows: usize, width: usize, options: Options) -> Option<Vec<Rank>> {
    let prepare = |mut gpu: Cuda| {
        let [sum, part] = [(); 2].map(|()| gpu.rows(rows, width).unwrap());
        gpu.reserve(limits(rows, width)).unwrap();
        Rank { gpu, sum, part }
    };
    Some(Cuda::open(cards().get(..size)?, kernel_cache(), options).unwrap().into_iter().map(prepare).collect())
}

fn on_each(ranks: &mut [Rank], work: impl Fn(usize, &mut Rank) + Sync) {
    let work = &work;
    std::thread::scope(|scope| {
        for (index, rank) in ranks.iter_mut().enumerate() {
            scope.spawn(move || work(index, rank));
        }
    });
}

/// Asserts the bits of two sums in rank order, with values for which another order gives others.
fn assert_sums(index: usize, Rank { gpu, sum, part }: &mut Rank, size: usize, values: usize) {
    let value = |rank: usize, place: usize| ((place * 31 + rank * 17) % 1009) as f32 / 7.0 - 70.3;
    let all = |rank| (0..values).map(|place| value(rank, place)).collect::<Vec<_>>();
    gpu.upload(&all(index), part);
    gpu.upload(&all(size), sum);
    (0..2).for_each(|_| gpu.add_parts(part, sum));
    let expected = |place| (0..2 * size).fold(value(size, place), |sum, rank| sum + value(rank % size, place));
    assert!(gpu.download(sum).unwrap().into_iter().map(f32::to_bits).eq((0..values).map(expected).map(f32::to_bits)));
}

/// The large steps come after the first capture, when the stand-in refuses a size that was not warmed up.
#[test]
fn large_sums_move_less_data_and_have_the_same_bits() {
    standin::needs_gpus!();
    for (size, rows, width, is_sliced) in
        [(4, 91, 4096, true), (3, 130, 6144, true), (3, 200, 4096, false), (2, 130, 4096, false)]
    {
        let Some(mut ranks) = group(size, rows, width, Options::default()) else { continue };
        on_each(&mut ranks, |index, rank| {
            (0..4).for_each(|_| assert_sums(index, rank, size, width));
            let received = || count("standin_calls", "bytes received");
            let before = received();
            assert_sums(index, rank, size, rows * width);
            let gathered = 2 * (size - 1) * 4 * rows * width;
            let expected = if is_sliced { 2 * gathered / size } else { gathered };
            assert_eq!(received(), before.map(|before| before + expected as u64));
            (0..3).for_each(|_| assert_sums(index, rank, size, rows * width));
            assert_eq!((rank.gpu.graph_counts().captures, rank.gpu.graph_counts().reuses), (2, 2));
        });
    }
}

#[test]
fn a_large_sum_takes_the_working_space_of_one_part() {
    standin::needs_gpus!();
    let Some(mut ranks) = group(4, 1, 64, Options::default()) else { return };
    let part = 8 << 20;
    let allocated = || count("standin_calls", "bytes allocated").unwrap_or(0) as usize;
    let before = allocated();
    ranks[0].gpu.reserve(Limits { part, ..limits(1, 64) }).unwrap();
    assert!(allocated() - before < 2 * part * size_of::<f32>());
}

/// Spoils the next group that this thread opens, in a way that the stand-in's nccl.cpp lists. False on real cards.
fn cause(trouble: &str) -> bool {
    let (Some(library), trouble) = (library(), CString::new(trouble).unwrap()) else { return false };
    // SAFETY: that is its signature.
    unsafe { library.get::<unsafe extern "C" fn(*const c_char)>("standin_trouble").unwrap()(trouble.as_ptr()) };
    true
}

fn assert_ends(work: impl FnOnce() + Send + 'static) {
    let (done, ended) = mpsc::channel();
    std::thread::spawn(move || {
        work();
        done.send(())
    });
    ended.recv_timeout(Duration::from_secs(240)).expect("it hung or failed");
}

#[test]
fn a_group_that_cannot_be_linked_is_an_error() {
    standin::needs_gpus!();
    assert_ends(|| {
        for (trouble, seconds, expected) in
            [("absent", 1, "while linking the GPUs"), ("stuck", 1, "timed out"), ("broken", 120, "a peer failed")]
        {
            if cause(trouble) {
                let options = Options { setup_timeout: Duration::from_secs(seconds), ..Options::default() };
                let error = Cuda::open(&cards()[..2], kernel_cache(), options).err().unwrap().to_string();
                assert!(error.contains(expected), "{trouble}: {error}");
            }
        }
    });
}

#[test]
fn a_shard_whose_peer_never_comes_times_out_and_ends_the_group() {
    standin::needs_gpus!();
    assert_ends(|| {
        let options = Options { exchange_timeout: Duration::from_millis(200), ..Options::default() };
        let Some(mut ranks) = group(2, 1, 64, options) else { return };
        let Rank { gpu, sum, part } = &mut ranks[0];
        gpu.add_parts(part, sum);
        let error = gpu.download(sum).unwrap_err().to_string();
        assert!(error.contains("shard 0 timed out"), "{error}");
        assert_eq!(ranks[1].gpu.submit().unwrap_err().to_string(), error);
    });
}

#[test]
fn a_shard_that_goes_frees_a_peer_that_the_driver_holds() {
    standin::needs_gpus!();
    assert_ends(|| {
        let Some(mut ranks) = group(2, 1, 64, Options::default()) else { return };
        // Both have graphs, which the last abort waits for.
        on_each(&mut ranks, |index, rank| (0..4).for_each(|_| assert_sums(index, rank, 2, 64)));
        let Rank { mut gpu, mut sum, part } = ranks.remove(0);
        gpu.add_parts(&part, &mut sum);
        gpu.start_download(&sum);
        std::thread::scope(|scope| {
            // Freeing memory waits for the card, and so for the collective.
            scope.spawn(|| drop(part));
            drop(ranks);
        });
        assert!(gpu.finish_download().unwrap_err().to_string().contains("another shard"));
    });
}

#[test]
fn if_one_shard_has_no_room_for_a_graph_all_do_without() {
    standin::needs_gpus!();
    if cause("no graphs") {
        on_each(&mut group(2, 1, 64, Options::default()).unwrap(), |index, rank| {
            (0..7).for_each(|_| assert_sums(index, rank, 2, 64));
            assert_eq!(rank.gpu.graph_counts().captures, 0);
        });
    }
}
