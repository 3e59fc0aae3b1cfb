//! Several pipelines of one model, and plans that follow the stages there are.

use serde_json::{Value, json};

use crate::harness::*;
use crate::streams::*;

impl Server {
    /// Waits until so many replicas serve, each with so many stages.
    #[track_caller]
    pub fn await_replicas(&self, lengths: &[usize]) {
        eventually(&format!("replicas of {lengths:?} stages"), || {
            let cluster = self.get("/cluster").1;
            let length = |replica: &Value| {
                list(&cluster["stages"]).iter().filter(|it| it["replica"] == replica["index"]).count()
            };
            let mut found: Vec<_> =
                list(&cluster["replicas"]).iter().filter(|it| it["ready"] == true).map(length).collect();
            found.sort_unstable();
            (found == lengths).then_some(())
        });
    }

    fn routed(&self) -> Vec<u64> {
        list(&self.get("/cluster").1["replicas"]).iter().map(|replica| replica["routed"].as_u64().unwrap()).collect()
    }
}

#[test]
fn a_lost_replica_s_streams_go_on_in_the_other_and_its_stage_is_used_again_when_it_returns() {
    let model = roomy("tiny/llama");
    let expected = undisturbed(path(&model));
    // One stage can't hold the model.
    let small = "--memory 800KB";
    let (mut stages, addresses) = Process::stages(&[small; 4]);
    // A rebalancing would give the survivor to the other replica, which is not healthy while it changes.
    let flags = "--replicas 2 --kv-cache-tokens 2048 --stage-timeout 3 --no-rebalance";
    let flags = format!("{flags} {}", listed(&addresses));
    let server = Server::start(path(&model), &flags);
    server.await_replicas(&[2, 2]);
    let streams = Streams::start(&server);
    // How the streams are spread depends on timing, so the replica that has the most is lost.
    let routed = server.routed();
    let terminal = server.stages("address").swap_remove(if routed[0] > routed[1] { 1 } else { 3 });
    let victim = addresses.iter().position(|address| terminal == **address).unwrap();
    signal("KILL", &stages[victim].pid());
    streams.assert_unfinished();
    server.await_spare(&addresses[victim], "absent");
    assert_eq!(server.get("/health").0, 200);
    streams.assert_finish_as(&expected);

    stages[victim] = Process::stage(&addresses[victim], small).0;
    server.await_replicas(&[2, 2]);
    assert_eq!(server.metric("baton_failovers_total"), 1.0);
    assert_eq!(server.metric("baton_kv_cache_tokens"), 4096.0);
}

#[test]
fn a_conversation_goes_to_the_replica_that_has_it_cached_and_each_replica_has_the_draft_model() {
    let model = fixture("tiny/llama");
    let server = Server::start(&model, &format!("--replicas 2 --speculate draft_model --draft-model {model}"));
    server.await_replicas(&[1, 1]);
    let prompt = |topic: u32, length: u32| Vec::from_iter((0..length).map(|index| 3 + (index * index + topic) % 50));
    // The draft model takes no prompt that seems dear beside its answer, so the answers are far longer.
    let ask = |topic| {
        server.post(TEXT, json!({"prompt": prompt(topic, 24), "max_tokens": 300, "ignore_eos": true}))["usage"].take()
    };
    // So many that begin together are spread, even if one replica's link was timed in a bad moment.
    server.post(TEXT, json!({"prompt": Vec::from_iter((0..50).map(|topic| prompt(topic, 20))), "max_tokens": 1}));
    eventually("conversations in each", || (!server.routed().contains(&0)).then_some(()));
    for topic in (0..50).step_by(9) {
        eventually("drafts", || {
            let usage = ask(topic);
            assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 16);
            usage["completion_tokens_details"]["accepted_prediction_tokens"].as_u64().filter(|&count| count > 50)
        });
    }
}

#[test]
fn a_stage_that_comes_back_is_used_again_without_a_command_and_a_dry_run_changes_nothing() {
    let model = roomy("tiny/llama");
    let expected = undisturbed(path(&model));
    let (mut stages, addresses) = Process::stages(&[""; 2]);
    let mut lose_and_regain = |server: &Server| {
        signal("TERM", &stages[1].pid());
        stages[1].child.wait().unwrap();
        server.await_stages(&[&addresses[0]]);
        stages[1] = Process::stage(&addresses[1], "").0;
    };
    let mut server = Server::start(path(&model), &format!("--no-rebalance {}", listed(&addresses)));
    lose_and_regain(&server);
    server.await_spare(&addresses[1], "idle");
    let output = baton("replan --dry-run", &[&server.url]).output().unwrap();
    let shown = String::from_utf8_lossy(&output.stdout);
    let (now, after) = shown.split_once("After a replan").unwrap_or_else(|| panic!("{shown}{}", stderr(&output)));
    assert!(
        !now.contains(&addresses[1]) && after.contains(&addresses[1]) && after.contains("times the present"),
        "{shown}"
    );
    assert_eq!(server.get("/cluster").1["generation"], 2);
    signal("TERM", &server.process.pid());
    server.process.child.wait().unwrap();

    let server = Server::start(path(&model), &format!("--rebalance-delay 0.5 {}", listed(&addresses)));
    lose_and_regain(&server);
    let streams = Streams::start(&server);
    server.await_stages(&[&addresses[0], &addresses[1]]);
    streams.assert_finish_as(&expected);
}

#[test]
fn auto_gives_each_roomy_stage_a_replica() {
    Server::start(&fixture("tiny/llama"), "--stages 3 --replicas auto").await_replicas(&[1, 1, 1]);
}
