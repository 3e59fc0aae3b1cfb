//! A pipeline in virtual time. One seed decides its shape, its jobs, its delays and its faults.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use baton_coordinator::scheduler::{
    ClientId, Event, Failure, Job, JobId, Prediction, RequestId, Scheduler, Settings, Speculate, Succession,
    WindowCache,
};
use baton_wire::{
    Epoch, LogitsParams, Mirroring, Outcome, PAGE_TOKENS, RequestParams, Sampling, SequenceId, Span, StageCounts,
    StageTime, Token, Verdict,
};
use rand::rngs::StdRng;
use rand::seq::{IndexedMutRandom, IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use crate::checker::Checker;
use crate::copies::Transfer;
use crate::model::{POISON, Packet, Stage, VOCAB, drafted};

/// Jobs arrive and faults happen until then. Times are in microseconds.
const CALM: u64 = 600_000;
const MOST_HAPPENINGS: usize = 200_000;
const LAYERS: u32 = 4;
const LONGEST_JOB: usize = 130;

enum Happening {
    Submit(usize),
    Abort(usize),
    Lose,
    Form,
    HoldSuspects(bool),
    /// These three are lost with the generation that they were sent in.
    Arrive(usize, Packet),
    Cancel(usize, SequenceId, Epoch),
    Verdict(Verdict),
    AttachDraftModel,
    /// These two are lost with it.
    DraftVerdict(Verdict, Duration),
    DraftIsLate,
    LoseDraftModel,
}

/// How often each thing happened, so that the test can show that it did.
pub type Tally = BTreeMap<&'static str, u64>;

pub struct World<'a> {
    rng: StdRng,
    now: u64,
    /// By time, then by the order of planning.
    agenda: BTreeMap<(u64, u64), Happening>,
    planned: u64,
    settings: Settings,
    scheduler: Scheduler,
    /// Those of the last pipeline come first, in order.
    hosts: Vec<Stage>,
    /// How many that had, or zero between a loss and the next forming.
    stages: usize,
    /// Each stage's mirror, and the most blocks that one sends after a step.
    mirrors: Vec<Transfer>,
    mirror_rate: usize,
    /// When the last thing sent over each link arrives, and when each stage is next free.
    link_free: Vec<u64>,
    stage_free: Vec<u64>,
    link_micros: u64,
    /// That of the sliding-window layers, in a model that is not recurrent.
    window: Option<usize>,
    draft_skill: f64,
    draft_stage: Option<Stage>,
    departures: VecDeque<u64>,
    /// The sequences whose samples the terminal stage may defer.
    may_defer: BTreeSet<SequenceId>,
    checkers: Vec<Checker>,
    tally: &'a mut Tally,
}

fn random_jobs(rng: &mut StdRng) -> Vec<Job> {
    let mut jobs = Vec::<Job>::new();
    for _ in 0..rng.random_range(1..12) {
        let earlier = jobs.choose(rng).filter(|_| rng.random_bool(0.6)).map(|job| job.prompt.clone());
        let mut prompt =
            earlier.as_ref().map_or(Vec::new(), |prompt| prompt[..rng.random_range(0..=prompt.len().min(50))].to_vec());
        prompt.extend((0..rng.random_range(1..40)).map(|_| Token(rng.random_range(0..VOCAB))));
        prompt.extend(rng.random_ratio(1, 60).then_some(POISON));
        let (request, logits_params) =
            (rng.random_range(0..4), LogitsParams { grammar: Some(String::new()), ..LogitsParams::default() });
        let predicted: Vec<_> = (0..20).map(|_| Token(rng.random_range(0..VOCAB))).collect();
        // The job may get an earlier prompt instead, and must not then draft this one's poison.
        let harmless: Vec<_> = prompt.iter().copied().filter(|token| *token != POISON).collect();
        jobs.push(Job {
            prediction: rng.random_bool(0.5).then(|| Prediction::new(&harmless, &predicted)),
            client: ClientId(request / 2),
            priority: i32::from(request == 3),
            request: RequestId(request),
            params: rng
                .random_bool(0.3)
                .then(|| RequestParams { logits_params: Some(logits_params), ..RequestParams::default() }.into()),
            prompt: earlier.filter(|_| rng.random_bool(0.3)).unwrap_or(prompt.into()),
            max_tokens: rng.random_range(1..40),
            sampling: Sampling { seed: rng.random_range(0..3), ..Sampling::GREEDY },
            stop_tokens: Arc::from_iter(rng.random_ratio(1, 6).then_some(Token(3))),
            ..Job::default()
        });
    }
    jobs
}

/// `window` is that of the sliding-window layers, unless the model is recurrent.
fn draw_caches(rng: &mut StdRng, settings: &mut Settings, window: Option<usize>) {
    settings.kv_pages = *[4, 9, 9, 12, 20, 100].choose(rng).unwrap();
    settings.max_model_len = LONGEST_JOB.min(settings.kv_pages * PAGE_TOKENS);
    settings.state_slots = settings.state_slots.min(1) * [1, 2, 5, 40].choose(rng).unwrap();
    settings.window_cache = window.filter(|_| settings.state_slots == 0).map(|window| {
        let least = (window - 1).div_ceil(PAGE_TOKENS) + 1;
        WindowCache { window, pages: settings.kv_pages.min(least + [0, 1, 4, 40].choose(rng).unwrap()) }
    });
}

impl<'a> World<'a> {
    pub fn new(seed: u64, tally: &'a mut Tally) -> Self {
        use Speculate::{Auto, DraftModel, Mtp, Ngram, Off};
        let mut rng = StdRng::seed_from_u64(seed);
        let speculate = *[Off, Ngram, Mtp, DraftModel, DraftModel, Auto, Auto].choose(&mut rng).unwrap();
        let state_slots = rng.random_range(0..2);
        let settings = Settings {
            kv_pages: 0,
            window_cache: None,
            state_slots,
            verifies_trees: state_slots == 0,
            max_model_len: LONGEST_JOB,
            max_sequences: *[1, 3, 16, 16].choose(&mut rng).unwrap(),
            max_step_tokens: *[3, 16, 64].choose(&mut rng).unwrap(),
            prefix_cache: rng.random_bool(0.8),
            speculate,
            draft_tokens: *[None, Some(1), Some(20)].choose(&mut rng).unwrap(),
            mtp_head: speculate == Mtp || (speculate == Auto && rng.random()),
            encoder: None,
            adapter_slots: 0,
        };
        let mut world = Self {
            checkers: random_jobs(&mut rng).into_iter().map(Checker::new).collect(),
            link_micros: *[20, 2000, 15_000].choose(&mut rng).unwrap(),
            window: *[None, None, Some(1), Some(7), Some(17), Some(40)].choose(&mut rng).unwrap(),
            draft_skill: *[0.3, 0.9, 1.0].choose(&mut rng).unwrap(),
            scheduler: Scheduler::new(settings.clone()),
            rng,
            now: 0,
            agenda: BTreeMap::new(),
            planned: 0,
            settings,
            hosts: (0..LAYERS).map(|_| Stage::default()).collect(),
            stages: 0,
            mirrors: Vec::new(),
            mirror_rate: 0,
            draft_stage: None,
            link_free: Vec::new(),
            stage_free: Vec::new(),
            departures: VecDeque::new(),
            may_defer: BTreeSet::new(),
            tally,
        };
        world.plan(0, Happening::Form);
        for job in 0..world.checkers.len() {
            let (at, abort_after) = (world.rng.random_range(0..CALM / 3), world.rng.random_range(1..8 * CALM));
            world.plan(at, Happening::Submit(job));
            if at + abort_after < CALM {
                world.plan(at + abort_after, Happening::Abort(job));
            }
        }
        for _ in 0..world.rng.random_range(0..6) {
            let at = world.rng.random_range(1..CALM);
            world.plan(at, Happening::Lose);
        }
        if speculate == DraftModel || (speculate == Auto && world.rng.random_bool(0.7)) {
            world.plan(0, Happening::AttachDraftModel);
            let at = world.rng.random_range(1..CALM);
            world.plan(at, Happening::LoseDraftModel);
        }
        world
    }

    fn plan(&mut self, at: u64, happening: Happening) {
        self.planned += 1;
        self.agenda.insert((at, self.planned), happening);
    }

    fn count(&mut self, what: &'static str, times: u64) {
        *self.tally.entry(what).or_default() += times;
    }

    fn delay(&mut self) -> u64 {
        self.link_micros * if self.rng.random_ratio(1, 30) { 10 } else { 1 }
            + self.rng.random_range(0..=self.link_micros / 4)
    }

    /// A link keeps its order, however long each thing takes.
    fn send(&mut self, link: usize, leaves: u64, happening: Happening) {
        self.link_free[link] = self.link_free[link].max(leaves + self.delay());
        self.plan(self.link_free[link], happening);
    }

    pub fn run(mut self) {
        for _ in 0..MOST_HAPPENINGS {
            let Some(((now, _), happening)) = self.agenda.pop_first() else { return self.check_calm() };
            self.now = now;
            self.happen(happening);
            if self.stages > 0 {
                self.send_steps();
            }
            for (id, event) in self.scheduler.take_events() {
                self.checkers[id.0 as usize].see(&event, self.settings.max_model_len);
                let is_foreseen = self.settings.speculate == Speculate::DraftModel && self.draft_skill == 1.0;
                let what = match event {
                    Event::Token { rejected: 1.., .. } if is_foreseen => panic!("the draft model had a wrong context"),
                    Event::Token { drafted: true, .. } if is_foreseen => "drafts of a perfect draft model",
                    Event::Token { drafted: true, rejected: 1.., .. } => "accepted alternatives",
                    Event::Token { drafted: true, .. } => "accepted drafts",
                    Event::Token { rejected: 1.., .. } => "rejections",
                    Event::Started { cached_tokens: 1.., .. } => "cache hits",
                    Event::Failed(Failure::Crashes) => "jobs blamed",
                    Event::Failed(Failure::NoRoom) => "jobs without room",
                    _ => "other events",
                };
                self.count(what, 1);
            }
        }
        panic!("it never came to rest");
    }

    fn send_steps(&mut self) {
        for (sequence, epoch) in self.scheduler.take_cancels() {
            for stage in 0..self.stages {
                let at = self.now + self.delay();
                self.plan(at, Happening::Cancel(stage, sequence, epoch));
            }
        }
        while let Some(step) = self.scheduler.next_step() {
            self.departures.push_back(self.now);
            self.send(0, self.now, Happening::Arrive(0, Packet { step, hashes: Vec::new() }));
        }
        if let Some(step) = self.scheduler.take_draft_step() {
            self.draft(Packet { step, hashes: Vec::new() });
        }
    }

    /// The draft model is the same hash, in pages and states of its own.
    fn attach_draft_model(&mut self) {
        let mut settings = Settings { state_slots: self.rng.random_range(0..2), ..self.settings.clone() };
        let window = *[None, Some(1), Some(17)].choose(&mut self.rng).unwrap();
        draw_caches(&mut self.rng, &mut settings, window);
        self.draft_stage = Some(Stage::new(&settings));
        // The poison is padding to it.
        self.scheduler.attach_draft_model(settings, VOCAB as usize);
    }

    fn draft(&mut self, mut packet: Packet) {
        let stage = self.draft_stage.as_mut().unwrap();
        stage.run(&mut packet);
        assert!(packet.step.spans.iter().map(|span| span.tokens.len()).sum::<usize>() <= self.settings.max_step_tokens);
        let judge = |(span, hashes): (&Span, &Vec<u64>)| {
            let mut outcome = stage.judge(span, hashes, || true);
            let Outcome::Done { samples, .. } = &mut outcome else { panic!("{outcome:?}") };
            for sample in samples {
                *sample = drafted(Token(sample.token.0 + u32::from(!self.rng.random_bool(self.draft_skill))));
            }
            outcome
        };
        let outcomes = packet.step.spans.iter().zip(&packet.hashes).map(judge).collect();
        let is_late = self.rng.random_ratio(1, 100);
        let micros = if is_late { 30_000 } else { 100 };
        if is_late {
            self.plan(self.now + 10_000, Happening::DraftIsLate);
        }
        let times = vec![StageTime { compute_micros: micros, held_micros: micros }];
        let verdict = Verdict { step: packet.step.id, outcomes, times, ..Verdict::default() };
        self.plan(self.now + u64::from(micros), Happening::DraftVerdict(verdict, Duration::from_micros(micros.into())));
    }

    fn lose_draft_model(&mut self) {
        self.agenda.retain(|_, happening| !matches!(happening, Happening::DraftVerdict(..) | Happening::DraftIsLate));
        self.draft_stage = None;
        self.scheduler.detach_draft_model();
        if self.rng.random() {
            self.plan(self.now + 20_000, Happening::AttachDraftModel);
        }
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Submit(job) => self.scheduler.submit(JobId(job as u64), self.checkers[job].job.clone()),
            Happening::Abort(job) => {
                self.scheduler.abort(JobId(job as u64));
                let had_ended = std::mem::replace(&mut self.checkers[job].has_ended, true);
                self.count("aborts", u64::from(!had_ended));
            }
            Happening::Lose => {
                let crashed = self.rng.random_bool(0.7);
                self.checkers.iter_mut().for_each(|checker| checker.mishaps += u32::from(crashed));
                self.lose(crashed);
            }
            Happening::Form => self.form(),
            Happening::AttachDraftModel => self.attach_draft_model(),
            Happening::DraftVerdict(verdict, round_trip) => {
                self.scheduler.on_draft_verdict(verdict, round_trip).unwrap()
            }
            Happening::DraftIsLate => self.scheduler.stop_waiting_for_drafts(),
            Happening::LoseDraftModel => self.lose_draft_model(),
            Happening::HoldSuspects(hold) => self.scheduler.hold_suspects(hold),
            Happening::Arrive(stage, packet) => self.compute(stage, packet),
            Happening::Cancel(stage, sequence, epoch) => self.hosts[stage].ledger.cancel(sequence, epoch),
            Happening::Verdict(verdict) => {
                self.count(
                    "void windows",
                    verdict.outcomes.iter().filter(|outcome| **outcome == Outcome::Void).count() as u64,
                );
                let round_trip = Duration::from_micros(self.now - self.departures.pop_front().unwrap());
                self.scheduler.on_verdict(verdict, round_trip).unwrap();
            }
        }
    }

    fn lose(&mut self, crashed: bool) {
        if std::mem::take(&mut self.stages) == 0 {
            return;
        }
        self.mirrors.clear();
        if crashed {
            self.kill();
        }
        self.count("sequences replayed", self.scheduler.load().running as u64);
        self.agenda.retain(|_, happening| {
            !matches!(happening, Happening::Arrive(..) | Happening::Cancel(..) | Happening::Verdict(_))
        });
        self.departures.clear();
        self.scheduler.interrupt(crashed);
        let at = self.now + self.rng.random_range(1..20_000);
        self.plan(at, Happening::Form);
        self.plan(at, Happening::HoldSuspects(crashed));
        self.plan(at + 50_000, Happening::HoldSuspects(false));
    }

    fn kill(&mut self) {
        *self.hosts.choose_mut(&mut self.rng).unwrap() = Stage::default();
    }

    fn form(&mut self) {
        if self.settings.kv_pages == 0 || self.rng.random() {
            draw_caches(&mut self.rng, &mut self.settings, self.window);
        }
        while !self.try_to_form() {
            self.count("second losses while restoring", 1);
            self.kill();
        }
        self.link_free = vec![0; self.stages + 1];
        self.stage_free = vec![0; self.stages];
        self.mirror_rate = *[0, 1, 100, 100].choose(&mut self.rng).unwrap();
        self.scheduler.set_mirror_share(*[0.3, 1.0, 1.0].choose(&mut self.rng).unwrap());
        let mirror = |stage: usize| self.hosts[stage].transfer((stage + 1) % self.hosts.len(), 0..LAYERS, false);
        self.mirrors = (0..self.stages).map(mirror).collect();
    }

    fn try_to_form(&mut self) -> bool {
        let rng = &mut self.rng;
        if rng.random() {
            self.hosts.shuffle(rng);
        }
        let ends: Vec<_> = (1..=LAYERS).filter(|&end| end == LAYERS || rng.random()).collect();
        let lineage = u64::from(rng.random_ratio(1, 20));
        let succession = Succession { lineage, cached_share: *[0.1, 1.0].choose(rng).unwrap(), expected: Vec::new() };
        let inheritance = self.scheduler.resume(self.settings.clone(), succession);
        let host_caches: Vec<_> = self.hosts.iter().map(|host| host.block_store.host_cache.clone()).collect();
        let mirroring = Mirroring { budget: *[2000, 1 << 30, 1 << 30].choose(rng).unwrap(), ..Mirroring::default() };
        host_caches.iter().for_each(|host_cache| host_cache.obey(&mirroring, &inheritance.blocks));
        for (stage, host) in self.hosts.iter_mut().enumerate().take(ends.len()) {
            host.assign(
                &self.settings,
                stage.checked_sub(1).map_or(0, |before| ends[before])..ends[stage],
                &inheritance,
            );
        }
        let mut missing = BTreeSet::new();
        let mut damaged = 0;
        for host in self.hosts.iter_mut().take(ends.len()).filter(|_| !inheritance.blocks.is_empty()) {
            let batches = if rng.random_ratio(1, 10) { rng.random_range(0..2) } else { usize::MAX };
            let damages = || rng.random_ratio(1, 100).then(|| damaged += 1).is_some();
            let Some(lacking) = host.restore(&inheritance.blocks, &host_caches, batches, damages) else { return false };
            missing.extend(lacking);
        }
        self.count("blocks restored", (inheritance.blocks.len() - missing.len()) as u64);
        self.count("blocks lost", missing.len() as u64);
        self.count("damaged copies", damaged);
        self.scheduler.forget(&Vec::from_iter(missing));
        self.stages = ends.len();
        true
    }

    fn compute(&mut self, index: usize, mut packet: Packet) {
        if packet.step.spans.iter().any(|span| span.tokens.contains(&POISON)) {
            return self.lose(true);
        }
        self.hosts[index].run(&mut packet);
        let host_cache = self.hosts[self.mirrors[index].to].block_store.host_cache.clone();
        self.hosts[index].send(&self.mirrors[index], &host_cache, self.mirror_rate);
        let rows: usize = packet.step.spans.iter().filter(|span| !span.void).map(Span::rows).sum();
        assert!(rows <= self.settings.max_step_tokens);
        let micros = 500 + 20 * rows as u32;
        let done = self.now.max(self.stage_free[index]) + u64::from(micros);
        self.stage_free[index] = done;
        packet.step.times.push(StageTime { compute_micros: micros, held_micros: (done - self.now) as u32 });
        if index + 1 < self.stages {
            return self.send(index + 1, done, Happening::Arrive(index + 1, packet));
        }
        let may_defer =
            packet.step.sequence_starts.iter().filter(|sequence_start| sequence_start.params.logits_params.is_some());
        self.may_defer.extend(may_defer.map(|sequence_start| sequence_start.sequence));
        let judge = |(span, hashes): (&Span, &Vec<u64>)| {
            if self.may_defer.contains(&span.sequence)
                && self.rng.random_bool(0.3)
                && let Some(outcome) = self.hosts[index].defer(span)
            {
                *self.tally.entry("deferred samples").or_default() += 1;
                return outcome;
            }
            self.hosts[index].judge(span, hashes, || self.rng.random_bool(self.draft_skill))
        };
        let outcomes = packet.step.spans.iter().zip(&packet.hashes).map(judge).collect();
        self.send(
            index + 1,
            done,
            Happening::Verdict(Verdict {
                step: packet.step.id,
                outcomes,
                times: packet.step.times,
                ..Verdict::default()
            }),
        );
    }

    /// Once nothing more happens, every job has ended and nothing is held.
    fn check_calm(mut self) {
        let load = self.scheduler.load();
        assert!(self.checkers.iter().all(|checker| checker.has_ended), "a job was forgotten");
        assert_eq!(
            (
                load.running,
                load.waiting,
                load.pages_used + load.window_pages_used,
                load.states_used + load.draft_model_used
            ),
            (0, 0, 0, 0)
        );
        let mut stages = self.hosts[..self.stages].iter().chain(&self.draft_stage);
        assert!(stages.all(|stage| stage.ledger.counts() == StageCounts::default()), "a stage leaked");
        self.count("pre-emptions", load.preemptions);
    }
}
