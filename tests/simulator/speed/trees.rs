//! What one deep tree of drafts on each trip would give, on the same machines and traces.
//!
//! The tree grows a level with each step of the draft model, and keeps its likeliest nodes. One window is in flight at a
//! time, so its stages never compete for a core.

use super::trace::{Trace, any_guess};
use super::{Machine, Report};

#[derive(Clone, Copy)]
struct Node {
    probability: f64,
    depth: usize,
    is_right: bool,
    key: u64,
}

/// The tokens that one trip commits after the first `done` of the answer, and the rows of each step of the draft model.
fn trip(traces: &[Trace], trace: &Trace, done: usize, nodes: usize, levels: usize) -> (usize, Vec<usize>) {
    let mut tree = vec![Node { probability: 1.0, depth: 0, is_right: true, key: done as u64 }];
    let mut steps = Vec::new();
    for level in 0..levels {
        let leaves: Vec<_> = tree.iter().copied().filter(|node| node.depth == level).collect();
        steps.extend((!leaves.is_empty()).then_some(leaves.len()));
        for Node { probability, is_right, key, .. } in leaves {
            let known = trace.guesses.get(done + level).filter(|_| is_right);
            let guess = known.unwrap_or(any_guess(traces, key));
            tree.extend(guess.probabilities.iter().enumerate().map(|(rank, own)| Node {
                probability: probability * own,
                depth: level + 1,
                is_right: known.is_some() && rank == guess.rank,
                key: key.wrapping_mul(31).wrapping_add(1 + rank as u64),
            }));
        }
        tree.sort_by(|a, b| b.probability.total_cmp(&a.probability));
        tree.truncate(1 + nodes);
    }
    (tree.iter().filter(|node| node.is_right).count(), steps)
}

fn run(machine: Machine, traces: &[Trace], nodes: usize, levels: usize) -> Report {
    let Machine { stages, model, draft, link, hop, .. } = machine;
    let crossings = if stages > 1 { stages as f64 * link } else { 0.0 } + (stages + 1) as f64 * hop;
    let mut report = Report::default();
    for trace in traces {
        let mut done = 1;
        while done < trace.guesses.len() {
            let (tokens, steps) = trip(traces, trace, done, nodes, levels);
            let tokens = tokens.min(trace.guesses.len() - done);
            let drafting: f64 = steps.into_iter().map(|rows| draft.seconds(rows) + 2.0 * hop).sum();
            done += tokens;
            report.tokens += tokens as f64;
            report.trips += 1.0;
            report.decode_seconds += drafting + model.seconds(1 + nodes) + crossings;
            report.busy_seconds += model.seconds(1 + nodes) / stages as f64;
        }
    }
    report
}

/// The number of drafts in the fastest tree, and its report.
pub fn best(machine: Machine, traces: &[Trace]) -> (usize, Report) {
    let shapes = [3, 7, 15, 31, 63].into_iter().flat_map(|nodes| (1..=10).map(move |levels| (nodes, levels)));
    let reports = shapes.map(|(nodes, levels)| (nodes, run(machine, traces, nodes, levels)));
    reports.max_by(|a, b| a.1.rate().total_cmp(&b.1.rate())).unwrap()
}
