//! What a fleet does in particular cases, in virtual time.

use std::time::Duration;

use baton_coordinator::scheduler::{ClientId, Job, Speculate};
use baton_coordinator::{Options, Replicas, Source};
use baton_topology::membership::{Roster, Standby};
use baton_wire::{Machine, Sampling, Token};

use super::stage::{Host, address};
use super::{Fleet, SECOND, Setup, sizing};
use crate::model::{POISON, VOCAB, fold};
use crate::world::Tally;

const ROOMY: u64 = 64 << 20;

/// It is ready.
fn fleet(tally: &mut Tally, layers: usize, hosts: Vec<Host>, replicas: Replicas, min_stages: usize) -> Fleet<'_> {
    fleet_with(tally, layers, hosts, 1, Options { replicas, min_stages: Some(min_stages), ..Options::default() })
}

fn fleet_with(tally: &mut Tally, layers: usize, hosts: Vec<Host>, coordinators: usize, options: Options) -> Fleet<'_> {
    let options = Options { rebalance_delay: Some(Duration::from_secs(10)), speculate: Speculate::Off, ..options };
    let recovery_timeout = Duration::from_secs(60);
    let setup = Setup { source: Source::Discovered, sizing: sizing(layers, options), recovery_timeout, is_roomy: true };
    let mut fleet = Fleet::new(setup, hosts, coordinators, tally);
    assert!(fleet.run_until(60, |fleet| fleet.status().not_ready.is_none()), "{:?}", fleet.status().not_ready);
    fleet
}

fn hosts(count: usize, memory_bytes: u64) -> Vec<Host> {
    (0..count).map(|_| Host::new(memory_bytes)).collect()
}

/// Each `topic` has a prompt of its own.
fn job(topic: u64, prompt_tokens: u32, max_tokens: usize) -> Job {
    let prompt = (0..prompt_tokens).map(|index| Token((fold(topic << 32, Token(index)) >> 20) as u32 % VOCAB));
    Job { client: ClientId(topic), prompt: prompt.collect(), max_tokens, sampling: Sampling::GREEDY, ..Job::default() }
}

impl Fleet<'_> {
    /// Each replica's stages' counts of layers.
    fn shape(&self) -> Vec<Vec<usize>> {
        let stages = self.status().stages;
        let counts =
            |stages: &[baton_coordinator::StageStatus]| stages.iter().map(|it| it.layers[1] - it.layers[0]).collect();
        stages.chunk_by(|a, b| a.replica == b.replica).map(counts).collect()
    }

    fn layers_of(&self, stage: usize) -> usize {
        let mut stages = self.status().stages.into_iter();
        stages.find(|status| status.address == address(stage)).map_or(0, |status| status.layers[1] - status.layers[0])
    }

    fn routed(&self) -> Vec<u64> {
        self.status().replicas.iter().map(|replica| replica.routed).collect()
    }

    fn keep_busy(&mut self, seconds: u64) {
        for _ in 0..seconds {
            if self.is_done() {
                self.submit(0, vec![job(self.now, 10, 100)]);
            }
            self.run_for(SECOND);
        }
    }
}

#[test]
fn auto_makes_as_many_replicas_as_leave_room_for_their_streams() {
    let tally = &mut Tally::new();
    // The weights take 1.3 MB, and the cache of 32 of the planner's requests 75.
    let lengths = |memory| fleet(tally, 12, hosts(4, memory), Replicas::Auto, 1).shape().iter().map(Vec::len).collect();
    let lengths: [Vec<_>; 3] = [200 << 20, 1100 << 10, 550 << 10].map(lengths);
    assert_eq!([&lengths[0], &lengths[2]], [&[1; 4][..], &[4]]);
    assert!(lengths[1].iter().all(|&length| length > 1), "{lengths:?}");
}

#[test]
fn replicas_get_the_same_kinds_of_device() {
    let tally = &mut Tally::new();
    let mut hosts = hosts(4, ROOMY);
    hosts[2..].iter_mut().for_each(|host| host.kind = "gpu");
    let stages = fleet(tally, 12, hosts, Replicas::Fixed(2), 2).status().stages;
    let kinds: Vec<_> = stages.iter().map(|stage| (stage.device.clone(), stage.layers)).collect();
    assert_eq!(kinds[..2], kinds[2..]);
}

#[test]
fn a_conversation_stays_with_its_cache_and_a_crowd_spreads() {
    let tally = &mut Tally::new();
    let mut fleet = fleet(tally, 12, hosts(2, ROOMY), Replicas::Fixed(2), 1);
    for length in [40, 60, 80] {
        fleet.submit(0, vec![job(1, length, 5)]);
        assert!(fleet.run_until(60, Fleet::is_done));
    }
    assert_eq!(fleet.routed(), [3, 0]);
    (0..40).for_each(|_| fleet.submit(0, vec![job(1, 80, 5)]));
    assert!(fleet.routed().iter().all(|&count| count > 12), "{:?}", fleet.routed());
}

#[test]
fn replicas_whose_links_were_timed_in_a_bad_moment_get_equal_work_once_it_has_passed() {
    let tally = &mut Tally::new();
    let mut hosts = hosts(4, ROOMY);
    hosts[3].delay = SECOND / 4;
    let mut fleet = fleet(tally, 2, hosts, Replicas::Fixed(2), 2);
    let imbalance = |fleet: &mut Fleet, topics: std::ops::Range<u64>| {
        let before = fleet.routed();
        topics.for_each(|topic| fleet.submit(0, vec![job(topic, 10, 5)]));
        let after = fleet.routed();
        assert!(fleet.run_until(60, Fleet::is_done));
        (after[0] - before[0]).abs_diff(after[1] - before[1])
    };
    let generation = fleet.status().generation;
    assert!(imbalance(&mut fleet, 0..100) >= 15);
    fleet.hosts[3].delay = fleet.hosts[0].delay;
    fleet.run_for(SECOND);
    // The one that has had fewer may get a tenth more.
    assert!(imbalance(&mut fleet, 100..200) <= 5);
    assert_eq!(fleet.status().generation, generation);
}

#[test]
fn a_lost_replica_s_answers_go_on_in_the_other_and_it_is_whole_again_when_its_stage_returns() {
    let tally = &mut Tally::new();
    let mut fleet = fleet(tally, 12, hosts(4, 1100 << 10), Replicas::Fixed(2), 2);
    (0..4).for_each(|topic| fleet.submit(0, vec![job(topic, 4, 25)]));
    fleet.run_for(SECOND / 5);
    fleet.stop_stage(3);
    assert!(fleet.run_until(60, Fleet::is_done));
    let status = fleet.status();
    assert_eq!((fleet.shape().len(), status.spares.len(), status.not_ready), (1, 2, None));
    fleet.start_stage(3);
    assert!(fleet.run_until(5, |fleet| fleet.shape() == [[6, 6]; 2]), "{:?}", fleet.shape());
}

#[test]
fn answers_wait_for_the_replica_that_has_their_pages_if_that_is_quicker_than_a_replay() {
    let tally = &mut Tally::new();
    let mut hosts = hosts(4, 16 * ROOMY);
    hosts.iter_mut().for_each(|host| host.layer_micros = 10_000);
    let mut fleet = fleet(tally, 12, hosts, Replicas::Fixed(2), 2);
    (0..32).for_each(|topic| fleet.submit(0, vec![job(topic, 64, 60)]));
    fleet.run_for(9 * SECOND);
    let before = fleet.routed();
    let home = fleet.status().stages.iter().find(|stage| stage.address == address(3)).unwrap().replica.unwrap();
    fleet.stop_stage(3);
    assert!(fleet.run_until(60, |fleet| fleet.routed()[home] > before[home]));
    assert_eq!(fleet.routed()[1 - home], before[1 - home]);
    assert!(fleet.run_until(120, Fleet::is_done));
    assert!(fleet.tally["blocks restored"] >= 4 * before[home], "{:?}", fleet.tally);
}

#[test]
fn a_long_request_waits_for_the_only_replica_that_has_room_for_it() {
    let tally = &mut Tally::new();
    let mut fleet = fleet(tally, 5, vec![Host::new(ROOMY), Host::new(730 << 10)], Replicas::Fixed(2), 1);
    let shortest = fleet.status().replicas.iter().map(|replica| replica.max_model_len).min().unwrap();
    assert!(shortest + 16 <= fleet.status().max_model_len, "{shortest}");
    fleet.submit(0, vec![job(0, shortest as u32 + 1, 15)]);
    fleet.run_for(SECOND / 5);
    fleet.stop_stage(0);
    assert!(!fleet.run_until(10, Fleet::is_done));
    fleet.start_stage(0);
    assert!(fleet.run_until(60, Fleet::is_done));
    assert_eq!(fleet.tally["answers"], 1);
}

#[test]
fn a_coordinator_with_two_replicas_stays_healthy_while_it_hands_over() {
    let tally = &mut Tally::new();
    let mut fleet = fleet(tally, 12, hosts(2, ROOMY), Replicas::Fixed(2), 1);
    fleet.drive(fleet.lock[0], |supervisor| {
        supervisor.on_roster(&Roster { members: Vec::new(), term: Err(Standby::Outdone) })
    });
    assert!(fleet.coordinators[0].as_ref().unwrap().supervisor.status().is_handing_over);
}

#[test]
fn a_mirror_is_on_another_machine() {
    let tally = &mut Tally::new();
    let stages = fleet(tally, 12, hosts(4, ROOMY), Replicas::Fixed(1), 4).status().stages;
    let machine = |address: &str| address.split_once(':').unwrap().0.to_owned();
    assert!(stages.iter().all(|stage| machine(stage.mirror.as_ref().unwrap()) != machine(&stage.address)));
}

#[test]
fn a_spare_that_comes_and_goes_does_not_clear_a_request_that_crashes_stages() {
    let tally = &mut Tally::new();
    let hosts = vec![Host::new(ROOMY), Host::new(ROOMY), Host::new(1 << 10)];
    let mut fleet = fleet(tally, 12, hosts, Replicas::Fixed(1), 2);
    fleet.submit(0, vec![Job { prompt: [Token(1), POISON].into(), ..job(0, 1, 5) }]);
    for is_isolated in [true, false].repeat(50) {
        fleet.hosts[2].is_isolated = is_isolated;
        fleet.hosts[2].release();
        fleet.run_for(3 * SECOND);
    }
    assert!(fleet.is_done() && fleet.tally["crashes by a request"] == 3, "{:?}", fleet.tally);
}

/// Four stages that have served one long prompt.
fn with_a_cached_prompt(tally: &mut Tally) -> Fleet<'_> {
    let mut fleet = fleet(tally, 12, hosts(4, 16 * ROOMY), Replicas::Fixed(1), 4);
    fleet.submit(0, vec![job(1, 100, 2)]);
    fleet.run_for(5 * SECOND);
    fleet
}

#[test]
fn a_stage_that_drains_while_its_replica_loads_costs_no_page() {
    let tally = &mut Tally::new();
    let mut fleet = with_a_cached_prompt(tally);
    fleet.hosts.iter_mut().for_each(|host| host.load_micros = 3 * SECOND);
    fleet.hosts[3].is_draining = true;
    assert!(fleet.run_until(10, |fleet| fleet.plans == 2));
    fleet.run_for(SECOND);
    fleet.hosts[0].is_draining = true;
    assert!(fleet.run_until(30, |fleet| fleet.shape() == [[6, 6]] && fleet.status().not_ready.is_none()));
    assert_eq!(fleet.tally.get("blocks restored"), Some(&6), "{:?}", fleet.tally);
    // Nothing was sent ahead, so the stages must keep the layers' pages that they give up.
    assert!(!fleet.hosts[1].inheritance.has_moved);
}

#[test]
fn a_loss_in_the_middle_of_a_move_changes_no_token() {
    for lost in 0..4 {
        let tally = &mut Tally::new();
        let mut fleet = fleet(tally, 12, hosts(4, 16 * ROOMY), Replicas::Fixed(1), 4);
        (0..12).for_each(|topic| fleet.submit(0, vec![job(topic, 64, 60)]));
        assert!(fleet.run_until(60, |fleet| fleet.checkers.iter().all(|checker| checker.tokens > 0)));
        fleet.hosts[1].is_draining = true;
        // A move of their 48 pages takes 1.5 s.
        fleet.run_for(3 * SECOND / 4);
        assert!(fleet.plans == 1 && !fleet.is_done() && fleet.hosts.iter().any(Host::is_moving));
        fleet.stop_stage(lost);
        assert!(fleet.run_until(120, Fleet::is_done));
        assert!(fleet.tally["answers"] == 12 && fleet.tally["blocks restored"] > 0, "{lost}: {:?}", fleet.tally);
    }
}

#[test]
fn when_contexts_are_computed_again_a_short_stream_goes_on_before_older_long_ones() {
    let tally = &mut Tally::new();
    let mut hosts = hosts(2, 16 * ROOMY);
    hosts.iter_mut().for_each(|host| host.layer_micros = 30_000);
    let options = Options { kv_mirror: false, min_stages: Some(2), max_step_tokens: Some(16), ..Options::default() };
    let mut fleet = fleet_with(tally, 12, hosts, 1, options);
    for (topic, length) in (0..).zip([80, 80, 80, 4]) {
        fleet.submit(0, vec![job(topic, length, if length > 4 { 45 } else { 120 })]);
    }
    assert!(fleet.run_until(60, |fleet| fleet.checkers.iter().all(|checker| checker.tokens > 0)));
    fleet.stop_stage(1);
    fleet.run_for(SECOND);
    let counts = |fleet: &Fleet| Vec::from_iter(fleet.checkers.iter().map(|checker| checker.tokens));
    let before = counts(&fleet);
    assert!(fleet.checkers.iter().all(|checker| !checker.has_ended));
    assert!(fleet.run_until(60, |fleet| counts(fleet) != before));
    assert_eq!(counts(&fleet)[..3], before[..3]);
}

#[test]
fn a_successor_that_must_wait_for_a_stage_still_inherits_the_streams_pages() {
    let tally = &mut Tally::new();
    let options = Options { min_stages: Some(2), ..Options::default() };
    let mut fleet = fleet_with(tally, 12, hosts(2, 1400 << 10), 2, options);
    fleet.run_for(SECOND);
    fleet.submit(1, vec![job(1, 48, 60)]);
    assert!(fleet.run_until(60, |fleet| fleet.checkers[0].tokens > 0));
    fleet.stop_coordinator(0, true);
    fleet.hosts[1].is_isolated = true;
    fleet.hosts[1].release();
    assert!(!fleet.run_until(12, |fleet| fleet.is_done() || fleet.plans > 1));
    fleet.hosts[1].is_isolated = false;
    assert!(fleet.run_until(60, Fleet::is_done));
    assert!(fleet.tally.get("blocks restored") >= Some(&3), "{:?}", fleet.tally);
}

#[test]
fn stages_on_one_machine_plan_within_its_memory() {
    let planned = |is_shared| {
        let tally = &mut Tally::new();
        let mut hosts = hosts(2, 2 << 20);
        let machine = Machine { id: "one".into(), free_bytes: 2 << 20, is_fixed: false };
        hosts.iter_mut().for_each(|host| host.machine = Some(machine.clone()).filter(|_| is_shared));
        let stages = fleet(tally, 12, hosts, Replicas::Fixed(1), 2).status().stages;
        stages.iter().map(|stage| stage.planned_bytes).sum::<u64>()
    };
    assert!(planned(true) <= 2 << 20 && planned(false) > 2 << 20);
}

#[test]
fn a_stage_that_joins_is_used_once_it_has_stayed_and_only_for_a_clear_gain() {
    let used_after = |stages: usize| {
        let tally = &mut Tally::new();
        let mut hosts = hosts(stages + 1, ROOMY);
        hosts[stages].is_up = false;
        let mut fleet = fleet(tally, 60, hosts, Replicas::Fixed(1), stages);
        fleet.start_stage(stages);
        [8, 8].map(|seconds| {
            fleet.keep_busy(seconds);
            fleet.layers_of(stages) > 0
        })
    };
    assert_eq!([used_after(2), used_after(15)], [[false, true], [false, false]]);
}

#[test]
fn a_stage_that_keeps_failing_is_tried_ever_more_seldom() {
    let tally = &mut Tally::new();
    let mut fleet = fleet(tally, 12, hosts(2, ROOMY), Replicas::Fixed(1), 2);
    for _ in 0..30 {
        fleet.stop_stage(1);
        fleet.keep_busy(5);
        fleet.start_stage(1);
        fleet.keep_busy(25);
    }
    assert!(fleet.plans <= 6, "{} plans", fleet.plans);
    assert!(fleet.run_until(700, |fleet| fleet.layers_of(1) > 0));
}

#[test]
fn a_stage_that_stays_slow_gets_fewer_layers_until_it_recovers_and_a_slow_spell_changes_nothing() {
    let tally = &mut Tally::new();
    let mut fleet = fleet(tally, 24, hosts(2, ROOMY), Replicas::Fixed(1), 2);
    let usual = fleet.hosts[0].layer_micros;
    let mut after = |factor: u64, seconds| {
        fleet.hosts[0].layer_micros = factor * usual;
        fleet.keep_busy(seconds);
        (fleet.layers_of(0), fleet.plans)
    };
    assert_eq!([after(3, 6), after(1, 30)], [(12, 1); 2]);
    assert_eq!([after(3, 30), after(3, 300), after(1, 60), after(1, 300)], [(6, 2), (6, 2), (12, 3), (12, 3)]);
}

#[test]
fn two_slow_stages_that_become_neighbours_are_not_taken_to_have_recovered() {
    let tally = &mut Tally::new();
    let mut hosts = hosts(4, ROOMY);
    hosts[1].layer_micros *= 6;
    hosts[3].layer_micros *= 6;
    let mut fleet = fleet(tally, 24, hosts, Replicas::Fixed(2), 2);
    let mut plans_after = |seconds| {
        for _ in 0..seconds / 10 {
            let jobs = (0..if fleet.is_done() { 16 } else { 0 }).map(|topic| job(fleet.now + topic, 4, 100)).collect();
            fleet.submit(0, jobs);
            fleet.run_for(10 * SECOND);
        }
        fleet.plans
    };
    let settled = plans_after(400);
    assert!(settled > 2 && plans_after(800) == settled);
}

/// With `--release` and `--nocapture`, it shows what a step costs the coordinator.
#[test]
fn sixty_four_stages_serve_a_thousand_clients_through_a_loss() {
    let tally = &mut Tally::new();
    let mut fleet = fleet(tally, 64, hosts(64, ROOMY), Replicas::Fixed(8), 8);
    println!("planning and probing took {:?}", std::mem::take(&mut fleet.work));
    let steps_before = fleet.steps;
    (0..1000).for_each(|client| fleet.submit(0, vec![job(client, 40, 60)]));
    let submitting = std::mem::take(&mut fleet.work);
    fleet.run_for(SECOND);
    fleet.stop_stage(20);
    assert!(fleet.run_until(600, Fleet::is_done));
    let steps = fleet.steps - steps_before;
    println!("{:?} to route a request; {:?} for each of {steps} steps", submitting / 1000, fleet.work / steps as u32);
    assert_eq!((fleet.tally["answers"], fleet.tally["failovers"]), (1000, 1));
    assert!(fleet.routed().iter().all(|&count| count >= 100), "{:?}", fleet.routed());
}
