//! The real scheduler and supervisor, and the stages' real ledgers, under seeded faults in virtual time.
//!
//! `BATON_SEEDS=FIRST..END` runs other seeds.

mod checker;
mod copies;
mod fleet;
mod model;
mod sharing;
mod speed;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

use world::{Tally, World};

/// Runs so many seeds on all cores. Unless others were chosen, each of so many `kinds` of thing must happen `often`.
fn run_seeds(count: u64, kinds: usize, often: u64, run: impl Fn(u64, &mut Tally) + Sync) {
    let chosen = std::env::var("BATON_SEEDS").ok();
    let range = chosen.as_deref().map(|range| range.split_once("..").expect("FIRST..END"));
    let seeds = &range.map_or(0..count, |(first, end)| first.parse().unwrap()..end.parse().unwrap());
    let threads = std::thread::available_parallelism().unwrap().get();
    let run_share = |first| {
        let mut tally = Tally::new();
        for seed in seeds.clone().skip(first).step_by(threads) {
            let passed = catch_unwind(AssertUnwindSafe(|| run(seed, &mut tally))).is_ok();
            assert!(passed, "run it again with BATON_SEEDS={seed}..{}", seed + 1);
        }
        tally
    };
    let mut tally = Tally::new();
    std::thread::scope(|scope| {
        for thread in (0..threads).map(|first| scope.spawn(move || run_share(first))).collect::<Vec<_>>() {
            thread.join().unwrap().into_iter().for_each(|(what, count)| *tally.entry(what).or_default() += count);
        }
    });
    println!("{tally:#?}");
    let is_enough = tally.len() == kinds && tally.values().all(|&count| count >= often);
    assert!(chosen.is_some() || is_enough, "too little was exercised");
}

#[test]
fn answers_are_right_nothing_leaks_and_it_comes_to_rest() {
    run_seeds(2000, 17, 100, |seed, tally| World::new(seed, tally).run());
}
