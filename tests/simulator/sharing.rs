//! Who is served when, and who is blamed. One slow stage runs each step as it comes, in virtual time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use baton_coordinator::scheduler::{
    BeamStep, ClientId, Event, Failure, Job, JobId, RequestId, Scheduler, Settings, Speculate, Succession,
};
use baton_wire::{StageTime, Step, Token, Verdict};

use crate::model::{Packet, Stage};

/// About SmolLM2-135M on one thread.
const STEP_MICROS: u32 = 10_000;
const ROW_MICROS: u32 = 4_000;
const ENDLESS: usize = 4000;

struct Server {
    settings: Settings,
    scheduler: Scheduler,
    stage: Stage,
    steps: VecDeque<Step>,
    now: Duration,
    /// The request of each job.
    jobs: Vec<RequestId>,
    /// Of the clients that don't have the default.
    priorities: BTreeMap<u64, i32>,
    tokens: BTreeMap<RequestId, usize>,
    ends: BTreeMap<RequestId, Event>,
}

impl Server {
    fn new(max_sequences: usize, kv_pages: usize) -> Self {
        let settings = Settings {
            kv_pages,
            window_cache: None,
            state_slots: 0,
            max_model_len: 4096,
            max_sequences,
            max_step_tokens: 512,
            prefix_cache: true,
            speculate: Speculate::Off,
            draft_tokens: None,
            mtp_head: false,
            verifies_trees: false,
            encoder: None,
            adapter_slots: 0,
        };
        let (scheduler, stage) = (Scheduler::new(settings.clone()), Stage::new(&settings));
        let (steps, now, jobs, priorities, tokens, ends) = Default::default();
        let mut server = Self { settings, scheduler, stage, steps, now, jobs, priorities, tokens, ends };
        server.probe();
        server
    }

    fn probe(&mut self) {
        while !self.scheduler.is_ready() {
            self.step();
        }
    }

    fn submit(&mut self, client: u64, choices: usize, prompt_tokens: usize, max_tokens: usize) -> RequestId {
        let request = RequestId(self.jobs.len() as u64);
        let prompt = vec![Token(1); prompt_tokens].into();
        let priority = self.priorities.get(&client).copied().unwrap_or(0);
        let job = Job {
            client: ClientId(client),
            priority,
            request,
            prompt,
            max_tokens,
            namespace: request.0,
            ..Job::default()
        };
        for _ in 0..choices {
            self.scheduler.submit(JobId(self.jobs.len() as u64), job.clone());
            self.jobs.push(request);
        }
        request
    }

    fn step(&mut self) {
        self.steps.extend(std::iter::from_fn(|| self.scheduler.next_step()));
        let mut packet = Packet { step: self.steps.pop_front().expect("nothing runs"), hashes: Vec::new() };
        self.stage.run(&mut packet);
        let spans = &packet.step.spans;
        let micros = STEP_MICROS + ROW_MICROS * spans.iter().map(|span| span.tokens.len() as u32).sum::<u32>();
        let outcomes = spans.iter().zip(&packet.hashes).map(|(span, hashes)| self.stage.judge(span, hashes, || true));
        let times = vec![StageTime { compute_micros: micros, held_micros: micros }];
        let verdict = Verdict { step: packet.step.id, outcomes: outcomes.collect(), times, ..Verdict::default() };
        let round_trip = Duration::from_micros(u64::from(micros) + 200);
        self.now += round_trip;
        self.scheduler.on_verdict(verdict, round_trip).unwrap();
        self.take_events();
    }

    fn take_events(&mut self) {
        for (id, event) in self.scheduler.take_events() {
            let request = self.jobs[id.0 as usize];
            match event {
                Event::Token { .. } => *self.tokens.entry(request).or_default() += 1,
                Event::Started { .. } => {}
                end => _ = self.ends.insert(request, end),
            }
        }
    }

    fn run(&mut self, steps: usize) {
        (0..steps).for_each(|_| self.step());
    }

    /// How many of each of these lists of requests get tokens, once the queue has settled.
    fn running<const N: usize>(&mut self, lists: [&[RequestId]; N]) -> [usize; N] {
        self.run(20);
        self.tokens.clear();
        self.run(10);
        lists.map(|requests| requests.iter().filter(|it| self.tokens.contains_key(it)).count())
    }

    /// The steps until one of its choices has ended.
    fn finish(&mut self, request: RequestId) -> usize {
        (1..=10_000).find(|_| (self.step(), self.ends.contains_key(&request)).1).expect("it never ended")
    }

    /// With whatever would be sent next in flight.
    fn crash(&mut self) {
        while self.scheduler.next_step().is_some() {}
        self.steps.clear();
        self.scheduler.interrupt(true);
        self.take_events();
        self.stage = Stage::new(&self.settings);
        self.scheduler.forget_all();
        self.scheduler
            .resume(self.settings.clone(), Succession { lineage: 0, cached_share: 0.0, expected: Vec::new() });
        self.probe();
    }
}

#[test]
fn a_short_request_passes_a_long_prompt_and_a_queue_of_them() {
    let mut server = Server::new(256, 4096);
    let long = [0; 5].map(|_| server.submit(0, 1, 3000, 1));
    server.step();
    let (start, short) = (server.now, server.submit(0, 1, 20, 4));
    server.finish(short);
    assert!(server.now - start < Duration::from_secs(3), "{:?}", server.now - start);
    server.finish(long[0]);
    assert_eq!(server.ends.len(), 2, "long prompts end one after another");
}

#[test]
fn a_long_prompt_ends_although_short_ones_never_stop_coming() {
    let mut server = Server::new(256, 4096);
    let long = server.submit(0, 1, 3000, 1);
    for _ in 0..100 {
        (0..10).for_each(|_| _ = server.submit(0, 1, 30, 1));
        server.step();
    }
    assert!(server.ends.contains_key(&long));
}

#[test]
fn two_keys_share_the_sequences_equally_whoever_came_first() {
    let mut server = Server::new(8, 4096);
    let first: Vec<_> = (0..100).map(|_| server.submit(0, 1, 5, ENDLESS)).collect();
    server.run(10);
    let second: Vec<_> = (0..10).map(|_| server.submit(1, 1, 5, ENDLESS)).collect();
    server.run(10);
    server.tokens.clear();
    server.run(10);
    let running = |requests: &[RequestId]| requests.iter().filter(|it| server.tokens.contains_key(it)).count();
    assert_eq!((running(&first), running(&second), server.scheduler.load().preemptions), (4, 4, 4));
}

#[test]
fn an_earlier_priority_takes_the_sequences_of_a_later_one_and_shares_them_equally() {
    let mut server = Server::new(8, 4096);
    server.priorities = [(1, -1), (2, -1), (3, 1)].into();
    let submit = |server: &mut Server, client, requests| -> Vec<_> {
        (0..requests).map(|_| server.submit(client, 1, 5, ENDLESS)).collect()
    };
    let batch = submit(&mut server, 3, 20);
    assert_eq!(server.running([&batch]), [8]);
    let usual = submit(&mut server, 0, 6);
    assert_eq!(server.running([&usual, &batch]), [6, 2]);
    let first = submit(&mut server, 1, 20);
    assert_eq!(server.running([&first, &usual, &batch]), [8, 0, 0]);
    let second = submit(&mut server, 2, 20);
    assert_eq!(server.running([&first, &second, &usual, &batch]), [4, 4, 0, 0]);
    assert_eq!(server.scheduler.load().preemptions, 6 + 8 + 4);
}

#[test]
fn the_last_priority_gives_up_its_pages_first_and_still_ends() {
    let mut server = Server::new(256, 64);
    server.priorities = [(1, 1)].into();
    // Each fits alone. By equal shares the first, which holds more, would be the one to wait.
    let usual = server.submit(0, 1, 600, 300);
    let batch = server.submit(1, 1, 100, 300);
    assert!(server.finish(usual) < 310 && !server.ends.contains_key(&batch));
    server.finish(batch);
    assert_eq!((server.tokens[&batch], server.scheduler.load().preemptions), (300, 1));
}

#[test]
fn a_long_prompt_of_an_earlier_priority_passes_shorter_ones() {
    let mut server = Server::new(256, 4096);
    server.priorities = [(9, -1)].into();
    (0..4).for_each(|client| _ = server.submit(client, 1, 1000, 1));
    server.step();
    let urgent = server.submit(9, 1, 3000, 1);
    server.finish(urgent);
    assert_eq!(server.ends.len(), 1);
}

#[test]
fn keys_take_turns_with_a_single_sequence() {
    let mut server = Server::new(1, 4096);
    (0..100).for_each(|_| _ = server.submit(0, 1, 5, 3));
    server.step();
    let other = server.submit(1, 1, 5, 3);
    server.finish(other);
    assert_eq!(server.ends.len(), 2);
}

#[test]
fn a_key_that_fills_the_kv_cache_makes_room_for_another() {
    let mut server = Server::new(256, 256);
    (0..20).for_each(|_| _ = server.submit(0, 1, 480, 3000));
    server.run(200);
    let other = server.submit(1, 1, 900, 2);
    assert!(server.finish(other) < 100);
}

#[test]
fn a_request_passes_the_many_choices_of_earlier_ones_with_the_same_key() {
    let mut server = Server::new(256, 1 << 14);
    (0..9).for_each(|_| _ = server.submit(0, 256, 2, ENDLESS));
    server.run(40);
    let late = server.submit(0, 1, 2, 2);
    assert!(server.finish(late) < 10);
}

#[test]
fn crashes_at_different_places_in_a_prompt_are_not_its_fault() {
    let mut server = Server::new(256, 4096);
    let request = server.submit(0, 1, 3000, 1);
    for steps in [1, 8, 1, 8, 1, 8] {
        server.run(steps);
        server.crash();
    }
    server.finish(request);
    assert!(matches!(server.ends[&request], Event::Finished(_)));
}

#[test]
fn a_request_is_blamed_only_if_the_stages_do_not_crash_without_it() {
    let mut server = Server::new(256, 4096);
    let request = server.submit(0, 1, 3000, 1);
    server.scheduler.hold_suspects(true);
    (0..10).for_each(|_| server.crash());
    assert!(server.ends.is_empty());
    server.scheduler.hold_suspects(false);
    (0..3).for_each(|_| server.crash());
    assert_eq!(server.ends[&request], Event::Failed(Failure::Crashes));
}

#[test]
fn a_search_keeps_its_pages_between_its_steps_and_not_after_them() {
    let mut server = Server::new(4, 16);
    let beam = |server: &mut Server, number: u32| {
        let request = RequestId(server.jobs.len() as u64);
        let prompt = vec![Token(2); 161 + number as usize].into();
        let beam = Some(BeamStep { search: 7, number });
        server.scheduler.submit(JobId(request.0), Job { request, prompt, max_tokens: 1, beam, ..Job::default() });
        server.jobs.push(request);
        server.finish(request);
    };
    beam(&mut server, 0);
    let large = server.submit(1, 1, 200, 1);
    for number in 1..5 {
        server.scheduler.on_tick();
        server.steps.extend(std::iter::from_fn(|| server.scheduler.next_step()));
        let start = server.now;
        beam(&mut server, number);
        assert!(server.now - start < Duration::from_micros((20 * ROW_MICROS).into()), "the prompt is computed again");
    }
    assert!(!server.ends.contains_key(&large));
    (0..2).for_each(|_| server.scheduler.on_tick());
    server.finish(large);
    assert_eq!(server.scheduler.load().pages_used, 0);
}
