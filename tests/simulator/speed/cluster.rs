//! The real scheduler over stages that only take time. Their answers and drafts come from traces.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use baton_coordinator::scheduler::{Event, Job, JobId, Scheduler, Settings, Speculate};
use baton_stage::Ledger;
use baton_wire::{
    Alternative, Epoch, Outcome, Position, Sampling, Scored, SequenceId, Span, SpanKind, StageTime, Step, Token,
    Verdict,
};

use super::trace::{Trace, any_guess};
use super::{Cost, Machine, Report};

const VOCAB: u32 = 1 << 20;

#[derive(Default)]
struct Worker {
    ledger: Ledger,
    /// Each with its time of arrival.
    queue: VecDeque<(Step, f64)>,
    task: Option<Task>,
    busy: f64,
}

struct Task {
    step: Step,
    arrival: f64,
    start: f64,
    /// The seconds that it still needs if it runs alone, and the share of them in which it reads memory.
    left: f64,
    reading: f64,
}

enum Message {
    Step(usize, Step),
    Cancel(usize, SequenceId, Epoch),
    Verdict(Verdict),
    DraftVerdict(Verdict),
}

pub struct Cluster<'a> {
    machine: Machine,
    traces: &'a [Trace],
    /// Whether the draft model is ever right.
    is_skilled: bool,
    scheduler: Scheduler,
    now: f64,
    /// The stages, and then the draft model.
    workers: Vec<Worker>,
    /// In the order of their arrival.
    messages: VecDeque<(f64, Message)>,
    departures: VecDeque<f64>,
    draft_departure: f64,
    draft_contexts: HashMap<SequenceId, Vec<Token>>,
}

impl<'a> Cluster<'a> {
    pub fn new(machine: Machine, traces: &'a [Trace], speculate: Speculate, is_skilled: bool) -> Self {
        let settings = Settings {
            kv_pages: 4096,
            window_cache: None,
            state_slots: 0,
            max_model_len: 4096,
            max_sequences: 256,
            max_step_tokens: 512,
            prefix_cache: false,
            speculate,
            draft_tokens: None,
            mtp_head: false,
            verifies_trees: machine.verifies_trees,
            encoder: None,
            adapter_slots: 0,
        };
        let mut scheduler = Scheduler::new(settings.clone());
        scheduler.attach_draft_model(settings, VOCAB as usize);
        let mut cluster = Self {
            machine,
            traces,
            is_skilled,
            scheduler,
            now: 0.0,
            workers: (0..=machine.stages).map(|_| Worker::default()).collect(),
            messages: VecDeque::new(),
            departures: VecDeque::new(),
            draft_departure: 0.0,
            draft_contexts: HashMap::new(),
        };
        while cluster.advance() {}
        cluster
    }

    /// Answers every prompt, so many at a time, as `baton bench` does.
    pub fn run(&mut self, streams: usize) -> Report {
        let count = self.traces.len().next_multiple_of(streams);
        let mut report = Report::default();
        let start = self.now;
        for wave in (0..count).step_by(streams) {
            for id in wave..wave + streams {
                let index = id % self.traces.len();
                let Trace { prompt_tokens, tokens, guesses } = &self.traces[index];
                let sampling = Sampling { seed: index as u64, ..Sampling::GREEDY };
                let prompt = tokens[..*prompt_tokens].into();
                self.scheduler
                    .submit(JobId(id as u64), Job { prompt, max_tokens: guesses.len(), sampling, ..Job::default() });
            }
            let mut firsts = HashMap::new();
            while self.advance() {
                let busy: f64 = self.workers[..self.machine.stages].iter().map(|stage| stage.busy).sum();
                for (id, event) in self.scheduler.take_events() {
                    match event {
                        Event::Token { drafted, .. } if firsts.contains_key(&id) => {
                            report.tokens += 1.0;
                            report.trips += f64::from(!drafted);
                        }
                        Event::Token { .. } => _ = firsts.insert(id, (self.now, busy)),
                        Event::Finished(_) => {
                            report.decode_seconds += self.now - firsts[&id].0;
                            report.busy_seconds += (busy - firsts[&id].1) / self.machine.stages as f64;
                        }
                        _ => {}
                    }
                }
            }
        }
        Report { seconds: self.now - start, ..report }
    }

    /// The coordinator shares the first host.
    fn send(&mut self, is_remote: bool, message: Message) {
        let arrival = self.now + self.machine.hop + if is_remote { self.machine.link } else { 0.0 };
        self.messages.insert(self.messages.partition_point(|(other, _)| *other <= arrival), (arrival, message));
    }

    /// Goes on to the next thing that happens, if anything does.
    fn advance(&mut self) -> bool {
        for (sequence, epoch) in self.scheduler.take_cancels() {
            (0..self.machine.stages).for_each(|stage| self.send(stage > 0, Message::Cancel(stage, sequence, epoch)));
        }
        while let Some(step) = self.scheduler.next_step() {
            self.departures.push_back(self.now);
            self.send(false, Message::Step(0, step));
        }
        if let Some(step) = self.scheduler.take_draft_step() {
            self.draft_departure = self.now;
            self.send(false, Message::Step(self.machine.stages, step));
        }
        (0..self.workers.len()).for_each(|worker| self.start(worker));

        let tasks: Vec<_> = self.workers.iter().flat_map(|worker| &worker.task).collect();
        let reading: f64 = tasks.iter().map(|task| task.reading).sum();
        let speed = (self.machine.cores / tasks.len() as f64).min(self.machine.bus / reading).min(1.0);
        let ends = tasks.iter().map(|task| self.now + task.left / speed);
        let Some(next) = ends.chain(self.messages.front().map(|(arrival, _)| *arrival)).reduce(f64::min) else {
            return false;
        };
        let passed = next - std::mem::replace(&mut self.now, next);
        for index in 0..self.workers.len() {
            let Worker { task, busy, .. } = &mut self.workers[index];
            task.iter_mut().for_each(|task| task.left -= passed * speed);
            *busy += if task.is_some() { passed } else { 0.0 };
            task.take_if(|task| task.left < 1e-9).into_iter().for_each(|task| self.finish(index, task));
        }
        while let Some((_, message)) = self.messages.pop_front_if(|(arrival, _)| *arrival <= next) {
            let since = |departure: f64| Duration::from_secs_f64(next - departure);
            match message {
                Message::Step(worker, step) => self.workers[worker].queue.push_back((step, next)),
                Message::Cancel(stage, sequence, epoch) => self.workers[stage].ledger.cancel(sequence, epoch),
                Message::Verdict(it) => {
                    self.scheduler.on_verdict(it, since(self.departures.pop_front().unwrap())).unwrap()
                }
                Message::DraftVerdict(it) => self.scheduler.on_draft_verdict(it, since(self.draft_departure)).unwrap(),
            }
        }
        true
    }

    fn start(&mut self, index: usize) {
        let Machine { stages, model, draft, .. } = self.machine;
        let worker = &mut self.workers[index];
        let Some((mut step, arrival)) = worker.queue.pop_front_if(|_| worker.task.is_none()) else { return };
        worker.ledger.enter(&step.commands, &mut step.spans).unwrap();
        let rows = step.spans.iter().filter(|span| !span.void).map(Span::rows).sum();
        let (cost, share): (Cost, _) = if index == stages { (draft, 1.0) } else { (model, 1.0 / stages as f64) };
        let left = if rows == 0 { 0.0 } else { share * cost.seconds(rows) };
        worker.task =
            Some(Task { step, arrival, start: self.now, left, reading: cost.seconds(1) / cost.seconds(rows.max(1)) });
    }

    fn finish(&mut self, index: usize, Task { mut step, arrival, start, .. }: Task) {
        let micros = |since: f64| ((self.now - since) * 1e6) as u32;
        step.times.push(StageTime { compute_micros: micros(start), held_micros: micros(arrival) });
        let stages = self.machine.stages;
        if index + 1 < stages {
            return self.send(true, Message::Step(index + 1, step));
        }
        let outcome = |span: &Span| {
            if span.void {
                return Outcome::Void;
            }
            let samples = if index == stages { self.draft(span) } else { self.verify(span) };
            let end = span.start.index() + span.kind.kept(span.tokens.len(), samples.len());
            samples
                .last()
                .iter()
                .for_each(|last| self.workers[index].ledger.sampled(span.sequence, Position::at(end), last.token));
            if span.alternatives.iter().any(|alternative| alternative.is_accepted(&samples)) {
                self.workers[index].ledger.cancel(span.sequence, span.epoch);
            }
            Outcome::Done { scores: Vec::new(), samples, drafts: Vec::new(), pooled: Vec::new() }
        };
        let verdict = Verdict {
            step: step.id,
            outcomes: step.spans.iter().map(outcome).collect(),
            times: step.times,
            ..Verdict::default()
        };
        match index == stages {
            true => self.send(false, Message::DraftVerdict(verdict)),
            false => self.send(stages > 1, Message::Verdict(verdict)),
        }
    }

    fn verify(&self, span: &Span) -> Vec<Scored> {
        let right = |position: usize| self.traces[span.sampling.seed as usize].tokens.get(position).copied();
        let Range { start, end } = span.positions();
        let sampled = match span.kind {
            SpanKind::Prefill { next, .. } => end..end + usize::from(next.is_none()),
            SpanKind::Encode => end..end,
            SpanKind::Window => {
                let held = (start..).zip(&span.tokens).take_while(|(at, token)| right(*at) == Some(**token)).count();
                let is_right = |it: &Alternative| it.offset as usize == held && right(start + held) == Some(it.token);
                start + 1..start + 1 + held + usize::from(span.alternatives.iter().any(is_right))
            }
        };
        sampled.map(|at| Scored { token: right(at).unwrap_or(Token(0)), ..Scored::default() }).collect()
    }

    fn draft(&mut self, span: &Span) -> Vec<Scored> {
        let context = self.draft_contexts.entry(span.sequence).or_default();
        context.truncate(span.start.index());
        context.extend(&span.tokens);
        let SpanKind::Prefill { next: None, .. } = span.kind else { return Vec::new() };
        let Trace { prompt_tokens, tokens, guesses } = &self.traces[span.sampling.seed as usize];
        let key = context.iter().copied().fold(0, crate::model::fold);
        let known = context.len().checked_sub(*prompt_tokens).and_then(|at| guesses.get(at));
        let known = known.filter(|_| self.is_skilled && tokens.starts_with(context));
        let choice = |(rank, probability): (usize, &f64)| {
            let wrong = Token(VOCAB - 1 - (key as u32).wrapping_add(rank as u32) % (VOCAB / 2));
            let is_right = known.is_some_and(|guess| guess.rank == rank);
            (if is_right { tokens[context.len()] } else { wrong }, probability.ln() as f32)
        };
        let guess = known.unwrap_or(any_guess(self.traces, key));
        let top: Vec<_> = guess.probabilities.iter().enumerate().map(choice).collect();
        vec![Scored { token: top[0].0, logprob: Some(top[0].1), top, entropy: None }]
    }
}
