//! The planner against brute force, and on cases whose answer is plain.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

/// SmolLM2-135M's shape, with `changes`.
fn config(changes: serde_json::Value) -> Result<ModelSpec, baton_model::Error> {
    let mut json = json!({
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true,
    });
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelSpec::parse(&json.to_string())
}

const GIB: u64 = 1 << 30;
const GIVEN: Terms = Terms::new(Order::Given, Room { kv_tokens: 1024, states: 1 });
const FREE: Terms = Terms { order: Order::Free { min_stages: 1 }, ..GIVEN };

fn host(memory_bytes: u64, gigabytes_per_second: f64) -> Host {
    let speed = Speed { bytes_per_second: gigabytes_per_second * 1e9, flops: [gigabytes_per_second * 1e10; 2] };
    Host { kind: "cpu".into(), ..Host::new(memory_bytes, speed) }
}

fn planner(config: &ModelSpec, hosts: Vec<Host>, seconds: f64) -> Planner {
    let links = Links::uniform(hosts.len(), seconds);
    Planner::new(config, LoadOptions::default(), hosts, links).unwrap()
}

fn small(hosts: Vec<Host>) -> Planner {
    planner(&config(json!({})).unwrap(), hosts, 0.0)
}

fn used(plan: Option<PipelinePlan>) -> Vec<usize> {
    plan.unwrap().stages.into_iter().map(|(host, _)| host).collect()
}

#[test]
fn the_lm_head_counts_as_eight_layers_of_the_small_model_and_speed_and_memory_move_the_cut() {
    let cut = |hosts| small(hosts).plan(GIVEN).map(|plan| plan.stages[0].1.end);
    assert_eq!(cut(vec![host(GIB, 20.0); 2]), Some(19));
    assert_eq!(cut(vec![host(GIB, 10.0), host(GIB, 30.0)]), Some(9));
    // The embedding takes 54 MiB, and a layer with its KV cache 7.5.
    assert_eq!(cut(vec![host(105 << 20, 20.0), host(GIB, 20.0)]), Some(5));
    assert_eq!(cut(vec![host(GIB, 20.0); 31]), None);
}

#[test]
fn a_host_that_would_only_slow_things_down_is_left_out_unless_it_is_demanded() {
    let mut planner = small(vec![host(GIB, 20.0), host(GIB, 0.1), host(GIB, 20.0), host(GIB, 20.0)]);
    (0..4).for_each(|other| (planner.links.between[3][other], planner.links.between[other][3]) = (0.2, 0.2));
    assert_eq!(used(planner.plan(FREE)), [0, 2]);
    assert_eq!(used(planner.plan(Terms { order: Order::Free { min_stages: 4 }, ..FREE })).len(), 4);
}

#[test]
fn a_spare_takes_the_lost_place_and_a_broken_link_is_avoided() {
    let holding = |held| Host { held, ..host(170 << 20, 20.0) };
    let mut planner = small(vec![holding(0..13), holding(26..30), holding(0..0)]);
    assert_eq!(used(planner.plan(FREE)), [0, 2, 1]);
    planner.links.between[0][2] = f64::INFINITY;
    assert!(!used(planner.plan(FREE)).windows(2).any(|pair| pair == [0, 2]));
}

#[test]
fn layers_stay_on_their_kind_of_host_when_asked() {
    let planner = small(vec![Host { kind: "gpu".into(), ..host(GIB, 900.0) }, host(GIB, 20.0)]);
    assert_eq!(used(planner.plan(FREE)), [0]);
    assert_eq!(used(planner.plan(Terms { kinds: Some(&vec!["cpu".into(); 30]), ..FREE })), [1]);
}

/// Its layers from the 16th on read the caches of the two before them.
fn gemma4_e2b() -> ModelSpec {
    let types: Vec<_> = (1..=35).map(|nth| if nth % 5 == 0 { "full_attention" } else { "sliding_attention" }).collect();
    let shape = json!({
        "model_type": "gemma4_text", "vocab_size": 262_144, "hidden_size": 1536, "intermediate_size": 6144,
        "num_hidden_layers": 35, "num_attention_heads": 8, "num_key_value_heads": 1, "layer_types": types,
        "sliding_window": 512, "num_kv_shared_layers": 20, "use_double_wide_mlp": true,
    });
    config(shape).unwrap()
}

#[test]
fn per_layer_embeddings_are_counted_and_go_with_their_layers() {
    let spec = gemma4_e2b();
    // transformers' count, in which each layer's scalar is no parameter.
    assert_eq!(spec.parameters().trunk, 4_628_569_344 + 35);
    let footprint = &planner(&spec, vec![host(GIB, 20.0)], 0.0).footprints[0];
    let parts = footprint.weight_bytes(&(0..9)) + footprint.weight_bytes(&(9..35));
    // Both stages hold the tied embedding.
    let expected = 2.0 * (4_628_569_344.0 + 262_144.0 * 1536.0);
    assert!((parts as f64 / expected - 1.0).abs() < 1e-3, "{parts}");
}

#[test]
fn no_cut_parts_a_shared_cache_from_its_readers() {
    let spec = gemma4_e2b();
    let last_start = |hosts| planner(&spec, hosts, 0.0).plan(GIVEN).map(|plan| plan.stages.last().unwrap().1.start);
    assert_eq!(last_start(vec![host(16 * GIB, 900.0), host(16 * GIB, 1.0)]), Some(13));
    assert_eq!(last_start(vec![host(16 * GIB, 20.0); 14]), Some(13));
    assert_eq!(last_start(vec![host(16 * GIB, 20.0); 15]), None);
    assert_eq!(last_start(vec![host(16 * GIB, 20.0), host(4 * GIB, 20.0)]), None);
    assert_eq!(split(&[13, 22], &spec, None).unwrap(), [0..13, 13..35]);
    assert!(matches!(split(&[14, 21], &spec, None), Err(Error::SharedCache { layers: 22 })));
}

#[test]
fn what_is_missing_is_just_enough() {
    let hosts = |extra: u64| vec![host((100 << 20) + extra, 20.0), host((60 << 20) + extra, 20.0)];
    let missing = small(hosts(0)).missing_bytes(GIVEN).unwrap();
    assert!(small(hosts(missing)).plan(GIVEN).is_some() && small(hosts(missing - (1 << 20))).plan(GIVEN).is_none());
}

#[test]
fn sixty_four_hosts_in_two_sites_cross_between_them_once_at_most() {
    let config = ModelSpec::parse(include_str!("../../../tests/fixtures/configs/Qwen3.5-27B.json")).unwrap();
    let mut planner = planner(&config, vec![host(4 * GIB, 50.0); 64], 0.0);
    for (from, to) in (0..64).flat_map(|from| (0..64).map(move |to| (from, to))) {
        planner.links.between[from][to] = if from % 2 == to % 2 { 1e-4 } else { 0.03 };
    }
    let order = used(planner.plan(FREE));
    assert!(order.len() >= 16 && order.windows(2).filter(|pair| pair[0] % 2 != pair[1] % 2).count() <= 1, "{order:?}");
}

/// Twelve layers, each with 81 MiB of routed experts and 2.4 MiB of other weights and cache.
fn mixture() -> ModelSpec {
    config(json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 12, "vocab_size": 1024, "head_dim": 64,
        "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 1536,
    }))
    .unwrap()
}

fn gpu(mebibytes: u64, host_mebibytes: u64) -> Host {
    let cpu = HostCpu { memory_bytes: host_mebibytes << 20, speed: host(0, 20.0).speed };
    Host { cpu: Some(cpu), ..host(mebibytes << 20, 900.0) }
}

const AUTO: Terms = Terms { host_experts: HostExperts::Fewest, ..GIVEN };

fn hosted(planner: &Planner, terms: Terms) -> Option<Vec<usize>> {
    let plan = planner.plan(terms)?;
    let stages = plan.stages.iter().zip(planner.footprints(&plan));
    Some(stages.flat_map(|((_, layers), footprint)| footprint.host_experts(layers).to_vec()).collect())
}

#[test]
fn experts_move_to_host_memory_only_as_far_as_they_must_and_can() {
    let hosted = |hosts, terms| hosted(&planner(&mixture(), hosts, 0.0), terms);
    assert_eq!(hosted(vec![gpu(1200, 4096)], AUTO), Some(vec![]));
    // 810 MiB of the card are usable, which is enough for nine layers' experts.
    assert_eq!(hosted(vec![gpu(900, 4096)], AUTO), Some(vec![0, 4, 8]));
    assert_eq!(hosted(vec![gpu(900, 4096)], GIVEN), None);
    assert_eq!(hosted(vec![gpu(900, 260)], AUTO), None);
    // A CPU stage has nowhere else to put them.
    assert_eq!(hosted(vec![host(900 << 20, 20.0)], AUTO), None);
    assert_eq!(
        hosted(vec![host(2 * GIB, 20.0)], Terms { host_experts: HostExperts::Layers(3), ..GIVEN }),
        Some(vec![])
    );
}

#[test]
fn the_same_layers_have_host_experts_whatever_the_split() {
    let terms = Terms { host_experts: HostExperts::Layers(6), ..GIVEN };
    for hosts in [vec![gpu(2000, 2000)], vec![gpu(200, 2000), gpu(2000, 2000)], vec![gpu(2000, 200); 3]] {
        assert_eq!(hosted(&planner(&mixture(), hosts, 0.0), terms), Some(vec![0, 2, 4, 6, 8, 10]));
    }
}

#[test]
fn attention_the_links_and_host_experts_each_take_the_time_of_the_bytes_that_they_move() {
    let near = |got: f64, want: f64| assert!((got / want - 1.0).abs() < 0.02, "{got} is not {want}");
    let mut dense = small(vec![host(GIB, 1.0); 2]);
    let plan = dense.plan(GIVEN).unwrap();
    // A token caches 23,040 bytes.
    let short = dense.token_seconds(&plan, 1, 1000);
    near(dense.token_seconds(&plan, 1, 3000) - short, 2000.0 * 23_040.0 / 1e9);
    // It crosses the link as 2,304 bytes.
    dense.links.bandwidth = 2304.0;
    near(dense.token_seconds(&plan, 1, 1000) - short, 1.0);
    near(dense.prompt_seconds(&plan, 500), 500.0);

    let mixture = planner(&mixture(), vec![gpu(2000, 2000)], 0.0);
    let seconds = |count| {
        let plan = mixture.plan(Terms { host_experts: HostExperts::Layers(count), ..GIVEN }).unwrap();
        mixture.token_seconds(&plan, 1, 1)
    };
    // Two experts of each layer, at 20 GB/s instead of 900, and the way there and back.
    near(seconds(12) - seconds(0), 12.0 * (2.0 * 3.0 * 576.0 * 1536.0 * 2.0 * (1.0 / 20e9 - 1.0 / 900e9) + 20e-6));
}

/// Every way to give each of `stages` at least one of the layers from `start`.
fn splits(start: usize, layers: usize, stages: usize) -> Vec<Vec<Range<usize>>> {
    let ends = if stages == 1 { layers..=layers } else { start + 1..=layers - 1 };
    let rests = |end| if stages == 1 { vec![Vec::new()] } else { splits(end, layers, stages - 1) };
    ends.flat_map(|end| rests(end).into_iter().map(move |rest| std::iter::once(start..end).chain(rest).collect()))
        .collect()
}

fn random(layers: usize, vocab: usize, hosts: &[(u64, f64)], delays: &[f64]) -> Planner {
    let config = config(json!({"num_hidden_layers": layers, "vocab_size": vocab})).unwrap();
    let mut planner =
        planner(&config, hosts.iter().map(|&(mebibytes, speed)| host(mebibytes << 20, speed)).collect(), 0.0);
    for (from, to) in (0..hosts.len()).flat_map(|from| (0..hosts.len()).map(move |to| (from, to))) {
        planner.links.between[from][to] = (delays[from] - delays[to]).abs();
    }
    planner
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_other_cut_has_a_faster_slowest_stage(
        layers in 4..12usize, vocab in 1..40_000usize, hosts in prop::collection::vec((20..120u64, 1.0..30.0), 1..5),
    ) {
        let planner = random(layers, vocab, &hosts, &[0.0; 4]);
        let slowest = |split: &[Range<usize>]| {
            split.iter().enumerate().try_fold(0f64, |most, (host, layers)| Some(most.max(planner.stage_cost(host, layers, GIVEN)?)))
        };
        let best = splits(0, layers, hosts.len()).iter().filter_map(|split| slowest(split)).min_by(f64::total_cmp);
        let split: Option<Vec<_>> = planner.plan(GIVEN).map(|plan| plan.stages.into_iter().map(|(_, layers)| layers).collect());
        prop_assert!(split.as_ref().is_none_or(|split| splits(0, layers, hosts.len()).contains(split)));
        prop_assert_eq!(split.and_then(|split| slowest(&split)), best);
    }

    #[test]
    fn no_fewer_host_experts_would_fit(hosts in prop::collection::vec((20..500u64, 1..700u64), 1..4)) {
        let planner = planner(&mixture(), hosts.iter().map(|&(card, host)| gpu(card, host)).collect(), 0.0);
        let fits = |&count: &usize| {
            let footprint = planner.footprints[0].with_host_experts(&planner.expert_layers[..count]);
            let holds = |(layers, &(card, host)): (&Range<usize>, &(u64, u64))| {
                10 * footprint.least_bytes(layers, GIVEN.room) <= 9 * (card << 20)
                    && 10 * footprint.host_bytes(layers) <= 9 * (host << 20)
            };
            splits(0, 12, hosts.len()).iter().any(|split| split.iter().zip(&hosts).all(holds))
        };
        prop_assert_eq!(planner.plan(AUTO).map(|plan| plan.host_experts), (0..=12).find(fits));
    }

    #[test]
    fn the_search_for_many_hosts_comes_close_to_trying_every_order(
        layers in 6..14usize, hosts in prop::collection::vec((40..120u64, 1.0..30.0), 5), delays in prop::collection::vec(0.0..0.004, 5),
    ) {
        let planner = random(layers, 8000, &hosts, &delays);
        let mut searched = None;
        planner.search(FREE, &mut searched);
        let [best, searched] = [planner.plan(FREE), searched.map(|(_, plan)| plan)].map(|plan| planner.reference_seconds(&plan.unwrap()));
        prop_assert!(best <= searched * (1.0 + 1e-6) && searched < 1.2 * best, "{searched} against {best}");
    }
}
