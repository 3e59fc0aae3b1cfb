//! A pipeline without a network. One seed decides which stage, verdict or Cancel moves next.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use baton_coordinator::scheduler::{Event, Job, JobId, Scheduler, Settings, Speculate, WindowCache};
use baton_kernels::Backend;
use baton_kernels::cpu::{Cpu, Isa};
use baton_model::{Drafting, ModelSpec};
use baton_stage::{Executor, Ledger, Output, Shards, Watchdog};
use baton_topology::{Checkpoint, ModelFiles, MtpHead, Need, Store, TensorFile, Weights};
use baton_wire::{
    Assignment, CacheDtype, Draft, Epoch, Outcome, Quantization, SequenceId, Span, SpanKind, StageCounts, StageTime,
    Step, Verdict,
};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(if name.ends_with(".gguf") { "gguf" } else { "tiny" })
        .join(name)
}

fn open(model: &Path) -> (Checkpoint, String, ModelSpec) {
    let checkpoint = Checkpoint::open(ModelFiles::find(model.to_str().unwrap()).unwrap(), false).unwrap();
    let text = checkpoint.files().config_text().unwrap();
    let config = checkpoint.resolve(&ModelSpec::parse(&text).unwrap());
    checkpoint
        .check(&config, if checkpoint.has_mtp_head(&config) { Drafting::Native } else { Drafting::None })
        .unwrap();
    (checkpoint, text, config)
}

pub fn has_own_head(model: &Path) -> bool {
    let (checkpoint, _, config) = open(model);
    checkpoint.has_mtp_head(&config) || model.join("assistant").exists()
}

#[derive(Clone, Copy, Debug)]
pub enum Device {
    Cpu,
    /// It doesn't round the inputs of K-quants to 8 bits.
    ReferenceCpu,
    Cuda,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub model: PathBuf,
    pub quantization: Quantization,
    pub cache_dtype: CacheDtype,
    pub host_experts: Vec<u32>,
    pub stages: usize,
    pub device: Device,
    pub shards: usize,
    pub threads: usize,
    pub isa: Isa,
    /// The link time that the scheduler is told of, against a millisecond of compute on each stage.
    pub link_ms: u64,
    pub settings: Settings,
    /// The folder of an EAGLE-3 head, to use instead of the model's MTP head.
    pub eagle: Option<PathBuf>,
    /// One stage, for a model with the same vocabulary.
    pub draft_model: Option<Box<Setup>>,
}

impl Setup {
    /// One stage and one sequence at a time, with nothing clever.
    pub fn plain(model: PathBuf) -> Self {
        let spec = open(&model).2;
        let settings = Settings {
            kv_pages: 64,
            window_cache: spec.window().map(|window| WindowCache { window, pages: 64 }),
            state_slots: spec.is_recurrent().into(),
            max_model_len: 1024,
            draft_tokens: None,
            max_sequences: 1,
            max_step_tokens: 512,
            prefix_cache: false,
            speculate: Speculate::Off,
            mtp_head: false,
            verifies_trees: spec.verifies_trees(),
            encoder: None,
            adapter_slots: 0,
        };
        Self {
            model,
            quantization: Quantization::None,
            cache_dtype: CacheDtype::F16,
            host_experts: Vec::new(),
            stages: 1,
            device: Device::Cpu,
            shards: 1,
            threads: 1,
            isa: Isa::available().pop().unwrap(),
            link_ms: 0,
            settings,
            eagle: None,
            draft_model: None,
        }
    }
}

/// What happened on the way, so that a test can show that it covered it.
#[derive(Debug, Default)]
pub struct Seen {
    pub preemptions: u64,
    pub void_windows: usize,
    pub skipped_early: usize,
    pub most_steps_in_flight: usize,
    pub most_windows_in_flight: usize,
    pub restores: usize,
    /// The most that running sequences held, for full attention and for sliding windows.
    pub most_pages: [usize; 2],
    /// Steps that started before the last had finished.
    pub overlaps: usize,
    pub terminal_overlaps: usize,
    pub graph_reuses: u64,
}

/// Starts what it has room for from the queue, and finishes one step, as a stage's compute thread does.
type Advance = Box<dyn FnMut(&mut VecDeque<Step>, &mut Seen) -> Option<Output>>;

fn driving<B: Backend>(
    backends: Vec<B>,
    assignment: &Assignment,
    weights: &Weights,
    head: Option<TensorFile>,
    ledger: &Ledger,
) -> Advance {
    let (mut shards, watchdog, mut reuses) = (Shards::new(backends), Watchdog::default(), 0);
    shards.load(assignment, weights, &|| true).unwrap();
    let mut executor = Executor::new(shards, assignment, weights, head, ledger.clone(), watchdog.clone()).unwrap();
    let is_terminal = assignment.layers.end as usize == ModelSpec::parse(&assignment.config).unwrap().layers.len();
    Box::new(move |queue, seen| {
        executor.advance().unwrap();
        while let Some(step) = queue.pop_front_if(|step| executor.admits(step)) {
            seen.overlaps += usize::from(!executor.is_idle());
            seen.terminal_overlaps += usize::from(!executor.is_idle() && is_terminal);
            executor.start(step, Instant::now()).unwrap();
        }
        seen.graph_reuses +=
            watchdog.heartbeat().graph_reuses - std::mem::replace(&mut reuses, watchdog.heartbeat().graph_reuses);
        (!executor.is_idle()).then(|| executor.finish().unwrap())
    })
}

struct Stage {
    advance: Advance,
    ledger: Ledger,
    queue: VecDeque<Step>,
    cancels: VecDeque<(SequenceId, Epoch)>,
}

fn load(setup: &Setup) -> Vec<Stage> {
    let (checkpoint, mut text, config) = open(&setup.model);
    let assistant = Some(setup.model.join("assistant")).filter(|folder| setup.settings.mtp_head && folder.exists());
    let published = setup.eagle.clone().or(assistant);
    if let Some(folder) = &published {
        text = baton_model::config_with_head(&text, &MtpHead::open(folder).unwrap().1.unwrap()).unwrap();
    }
    let head_path = published.unwrap_or(setup.model.join("mtp.safetensors"));
    let stage = |index: usize| {
        let start = |index: usize| match setup.stages - index {
            0 => config.layers.len(),
            left => (index * config.layers.len() / setup.stages).min(config.most_stages() - left),
        };
        let layers = start(index)..start(index + 1);
        let drafts = setup.settings.mtp_head && index + 1 == setup.stages;
        let native_mtp = drafts && checkpoint.has_mtp_head(&config);
        let assignment = Assignment {
            adapter_slots: 0,
            adapter_rank: 0,
            native_mtp,
            state_slots: setup.settings.state_slots as u32,
            generation: Default::default(),
            weights: checkpoint.manifest(&config, &layers, if drafts { Drafting::Native } else { Drafting::None }),
            config: text.clone(),
            layers: layers.start as u32..layers.end as u32,
            quantization: setup.quantization,
            cache_dtype: setup.cache_dtype,
            host_experts: setup.host_experts.clone(),
            kv_pages: setup.settings.kv_pages as u32,
            window_pages: setup.settings.window_cache.map_or(0, |cache| cache.pages as u32),
            max_step_tokens: setup.settings.max_step_tokens as u32,
            next: None,
            timeout_millis: 0,
        };
        let head = (drafts && !native_mtp).then(|| MtpHead::open(&head_path).unwrap().0);
        let ledger = Ledger::default();
        let weights =
            Store::new(Path::new(""), 0).gather(&assignment.weights, Need::All, &checkpoint, &|_| true).unwrap();
        let advance = match setup.device {
            Device::Cpu => {
                driving(Cpu::group(setup.shards, setup.threads, setup.isa), &assignment, &weights, head, &ledger)
            }
            Device::ReferenceCpu => {
                let shards = Cpu::group(setup.shards, setup.threads, setup.isa).into_iter().map(Cpu::into_reference);
                driving(shards.collect(), &assignment, &weights, head, &ledger)
            }
            Device::Cuda => driving(crate::gpu::open(setup.shards), &assignment, &weights, head, &ledger),
        };
        Stage { advance, ledger, queue: VecDeque::new(), cancels: VecDeque::new() }
    };
    (0..setup.stages).map(stage).collect()
}

/// Each job's events. Those in `aborted` are dropped at a random moment. Panics if anything is left behind.
pub fn run(setup: &Setup, jobs: &[Job], aborted: &[usize], seed: u64, seen: &mut Seen) -> Vec<Vec<Event>> {
    run_with_drafts(setup, jobs, aborted, seed, seen, |_, _, _| {})
}

/// `forge` may change the drafts of each verdict. It is given the span, and the position of the first draft.
pub fn run_with_drafts(
    setup: &Setup,
    jobs: &[Job],
    aborted: &[usize],
    seed: u64,
    seen: &mut Seen,
    mut forge: impl FnMut(&Span, usize, &mut Vec<Draft>),
) -> Vec<Vec<Event>> {
    let (mut rng, mut stages) = (StdRng::seed_from_u64(seed), load(setup));
    let mut scheduler = Scheduler::new(setup.settings.clone());
    let (mut events, mut verdicts) = (vec![Vec::new(); jobs.len()], VecDeque::<Verdict>::new());
    let (mut unsent, mut doomed) = (jobs.iter().cloned().enumerate(), BTreeMap::new());
    let mut in_flight = VecDeque::<Vec<Span>>::new();
    let mut draft_stage = setup.draft_model.as_ref().map(|draft| {
        scheduler.attach_draft_model(draft.settings.clone(), crate::families::VOCAB);
        load(draft).remove(0)
    });
    for turn in 0.. {
        assert!(turn < 1_000_000, "no progress with seed {seed}");
        while let Some(step) = scheduler.next_step() {
            in_flight.push_back(step.spans.clone());
            for span in &step.spans {
                let fellow = |other: &&Span| {
                    (other.sequence, other.epoch, other.kind) == (span.sequence, span.epoch, SpanKind::Window)
                };
                seen.most_windows_in_flight =
                    seen.most_windows_in_flight.max(in_flight.iter().flatten().filter(fellow).count());
                seen.restores += usize::from(span.state.is_some_and(|state| state.restore.is_some()));
            }
            stages[0].queue.push_back(step);
        }
        draft_stage.iter_mut().for_each(|stage| stage.queue.extend(scheduler.take_draft_step()));
        seen.most_steps_in_flight = seen.most_steps_in_flight.max(in_flight.len());
        let load = scheduler.load();
        seen.most_pages = [seen.most_pages[0].max(load.pages_used), seen.most_pages[1].max(load.window_pages_used)];
        let cancels = scheduler.take_cancels();
        stages.iter_mut().for_each(|stage| stage.cancels.extend(&cancels));
        scheduler.take_events().into_iter().for_each(|(id, event)| events[id.0 as usize].push(event));
        let drafting = draft_stage.as_mut().filter(|stage| !stage.queue.is_empty());
        if in_flight.is_empty() && unsent.len() == 0 && drafting.is_none() {
            break;
        }
        if let Some(stage) = drafting.filter(|_| rng.random()) {
            let Some(Output::Verdict(mut verdict)) = (stage.advance)(&mut stage.queue, seen) else {
                panic!("no drafts")
            };
            verdict.times.fill(StageTime { compute_micros: 100, held_micros: 100 });
            scheduler.on_draft_verdict(verdict, Duration::from_micros(120)).unwrap();
            continue;
        }

        let index = rng.random_range(0..stages.len());
        let stage = &mut stages[index];
        match rng.random_range(0..40) {
            0 => {
                if let Some((id, job)) = unsent.next() {
                    scheduler.submit(JobId(id as u64), job);
                    doomed.extend(aborted.contains(&id).then(|| (id, turn + rng.random_range(0..300))));
                }
            }
            1..10 => {
                stage.cancels.pop_front().into_iter().for_each(|(sequence, epoch)| stage.ledger.cancel(sequence, epoch))
            }
            10..20 => {
                if let Some(mut verdict) = verdicts.pop_front() {
                    seen.void_windows += verdict.outcomes.iter().filter(|outcome| **outcome == Outcome::Void).count();
                    let spans = in_flight.pop_front().unwrap();
                    for (span, outcome) in spans.iter().zip(&mut verdict.outcomes) {
                        if let Outcome::Done { samples, drafts, .. } = outcome {
                            let kept = if span.kind == SpanKind::Window { samples.len() } else { span.tokens.len() };
                            forge(span, span.start.index() + kept + 1, drafts);
                        }
                    }
                    // Real times would make the run depend on the machine.
                    let micros = 1000 + 30 * spans.iter().map(|span| span.rows() as u32).sum::<u32>();
                    verdict.times.fill(StageTime { compute_micros: micros, held_micros: micros });
                    verdict.draft_micros = 0;
                    let round_trip =
                        Duration::from_micros(u64::from(micros) * setup.stages as u64 + 1000 * setup.link_ms);
                    scheduler.on_verdict(verdict, round_trip).unwrap();
                }
            }
            _ => match (stage.advance)(&mut stage.queue, seen) {
                Some(Output::Forward(step)) => {
                    seen.skipped_early +=
                        step.spans.iter().filter(|span| span.void && span.kind == SpanKind::Window).count();
                    stages[index + 1].queue.push_back(step);
                }
                Some(Output::Verdict(verdict)) => verdicts.push_back(verdict),
                None => {}
            },
        }
        doomed.extract_if(.., |_, due| *due <= turn).for_each(|(id, _)| scheduler.abort(JobId(id as u64)));
    }

    let load = scheduler.load();
    assert_eq!(
        (
            load.running,
            load.waiting,
            load.pages_used + load.window_pages_used,
            load.states_used + load.draft_model_used
        ),
        (0, 0, 0, 0),
        "seed {seed}"
    );
    assert!(
        stages.iter().chain(&draft_stage).all(|stage| stage.ledger.counts() == StageCounts::default()),
        "a stage leaked with seed {seed}"
    );
    seen.preemptions += load.preemptions;
    events
}
