//! How fast a draft model makes answers, in virtual time. `cargo test --test simulator speed -- --nocapture` prints it.

mod cluster;
mod trace;
mod trees;

use baton_coordinator::scheduler::Speculate;
use cluster::Cluster;
use trace::{Trace, traces};

/// The milliseconds that a whole model needs for a step of 1, 2, 4, 8, 16 and 64 rows.
#[derive(Clone, Copy)]
struct Cost([f64; 6]);

impl Cost {
    fn seconds(self, rows: usize) -> f64 {
        const ROWS: [usize; 6] = [1, 2, 4, 8, 16, 64];
        let below = ROWS[1..5].partition_point(|&knot| knot < rows);
        let part = (rows - ROWS[below]) as f64 / (ROWS[below + 1] - ROWS[below]) as f64;
        (self.0[below] + part * (self.0[below + 1] - self.0[below])) / 1e3
    }
}

/// Times are in seconds.
#[derive(Clone, Copy)]
struct Machine {
    stages: usize,
    model: Cost,
    draft: Cost,
    /// One way between two hosts, and from one process to another wherever they are.
    link: f64,
    hop: f64,
    /// If all processes share one host: its cores, and how many can read memory at their full speed.
    cores: f64,
    bus: f64,
    verifies_trees: bool,
}

/// SmolLM2-1.7B and 135M in Q8_0, each on one thread of Zen 5, over four hosts. `overheads.py rows` measures them.
const CPUS: Machine = Machine {
    stages: 4,
    model: Cost([122.5, 105.3, 108.0, 140.5, 276.1, 875.7]),
    draft: Cost([8.9, 9.1, 9.7, 13.4, 25.0, 100.0]),
    link: 0.0105,
    hop: 0.0003,
    cores: f64::INFINITY,
    bus: f64::INFINITY,
    verifies_trees: true,
};

/// The same on the two cores of the benchmark's machine.
const SHARED: Machine = Machine { cores: 2.0, bus: 1.3, ..CPUS };

/// Assumed, for 70 GB and 2 GB of weights that are read at 2.5 TB/s.
const GPUS: Machine = Machine {
    model: Cost([28.0, 28.0, 28.0, 28.5, 29.0, 32.0]),
    draft: Cost([1.5, 1.5, 1.5, 1.55, 1.6, 1.8]),
    hop: 0.00015,
    ..CPUS
};

/// It leaves out each answer's first token, except in `seconds`.
#[derive(Default)]
struct Report {
    tokens: f64,
    /// The tokens that no draft had right, each of which took a whole trip.
    trips: f64,
    decode_seconds: f64,
    /// Of the mean stage, meanwhile.
    busy_seconds: f64,
    seconds: f64,
}

impl Report {
    fn rate(&self) -> f64 {
        self.tokens / self.decode_seconds
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let busy = 100.0 * self.busy_seconds / self.decode_seconds;
        write!(formatter, "{:.1}; {:.2}; {busy:.0}%", self.rate(), self.tokens / self.trips)
    }
}

/// The second of two runs, by which the controller has learnt how good the drafts are.
fn warm_run(machine: Machine, traces: &[Trace], mode: Speculate, is_skilled: bool, streams: usize) -> Report {
    let mut cluster = Cluster::new(machine, traces, mode, is_skilled);
    cluster.run(8);
    cluster.run(streams)
}

#[test]
fn a_draft_model_makes_four_distant_hosts_twice_as_fast_and_faster_than_one() {
    let traces = &traces();
    println!("| Machine | No drafts | Chains | Chains with leaves | One deep tree | Its drafts |");
    for (name, machine) in [
        ("Four stages on two cores", SHARED),
        ("Four CPU hosts", CPUS),
        ("One CPU host", Machine { stages: 1, ..CPUS }),
        ("Four GPU hosts, 0.1 ms links", Machine { link: 0.0001, ..GPUS }),
        ("Four GPU hosts", GPUS),
        ("Four GPU hosts, 50 ms links", Machine { link: 0.05, ..GPUS }),
    ] {
        let [plain, auto] = [Speculate::Off, Speculate::Auto].map(|mode| warm_run(machine, traces, mode, true, 1));
        let chains = warm_run(Machine { verifies_trees: false, ..machine }, traces, Speculate::Auto, true, 1);
        let (nodes, deep) = trees::best(machine, traces);
        println!("| {name} | {:.1} | {chains} | {auto} | {deep} | {nodes} |", plain.rate());
        let rows_are_cheap = machine.model.seconds(16) < 1.1 * machine.model.seconds(1);
        assert!(auto.rate() > chains.rate() * if rows_are_cheap { 1.05 } else { 0.98 }, "{name}");
        let alone = warm_run(Machine { stages: 1, ..machine }, traces, Speculate::Off, true, 1);
        assert!(machine.stages == 1 || auto.rate() > 2.0 * plain.rate(), "{name}");
        assert!(machine.link > 0.02 || auto.rate() > 1.4 * alone.rate(), "{name}");
    }
}

#[test]
fn auto_costs_under_three_percent_with_many_streams_or_a_useless_draft_model() {
    let traces = &traces();
    for machine in [Machine { stages: 1, ..SHARED }, Machine { stages: 2, link: 0.0, ..SHARED }, CPUS, GPUS] {
        for (streams, is_skilled) in [(1, false), (8, false), (8, true), (56, true), (64, true)] {
            let [plain, auto] =
                [Speculate::Off, Speculate::Auto].map(|mode| warm_run(machine, traces, mode, is_skilled, streams));
            let gain = plain.seconds / auto.seconds;
            assert!(gain > 0.97, "{} stages, {streams} streams: {gain}", machine.stages);
        }
    }
}
