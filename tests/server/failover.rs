//! Stages that die, freeze or leave in mid-answer.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::harness::*;
use crate::streams::*;

/// Stages with these flags, their addresses, and a coordinator over them.
fn cluster(model: &str, stage_flags: &[&str], flags: &str) -> (Vec<Process>, Vec<String>, Server) {
    let (stages, addresses) = Process::stages(stage_flags);
    let listed = listed(&addresses);
    let server = Server::listening(&mut Server::command(model, &format!("--stage-timeout 3 {flags} {listed}")));
    (stages, addresses, server)
}

fn but(addresses: &[String], left_out: usize) -> Vec<&String> {
    addresses.iter().filter(|address| **address != addresses[left_out]).collect()
}

#[test]
fn streams_survive_the_death_of_each_stage_in_turn() {
    let model = roomy("tiny/llama");
    let flags = format!("--speculate mtp --mtp-head {}", fixture("eagle3/speculators"));
    let (expected, (mut stages, addresses, server)) =
        (undisturbed(path(&model)), cluster(path(&model), &[""; 3], &flags));
    for victim in 0..3 {
        server.await_stages(&addresses.iter().collect::<Vec<_>>());
        let streams = Streams::start(&server);
        signal("KILL", &stages[victim].pid());
        streams.assert_unfinished();
        streams.assert_finish_as(&expected);
        server.await_stages(&but(&addresses, victim));

        stages[victim] = Process::stage(&addresses[victim], "").0;
        server.await_spare(&addresses[victim], "idle");
        server.replan();
    }
    assert_eq!(server.metric("baton_failovers_total"), 3.0);
}

#[test]
fn a_shared_cache_stays_with_its_readers_and_its_assistant_through_a_loss() {
    let model = roomy("tiny/gemma4-shared");
    let flags = format!("--speculate mtp --mtp-head {}", fixture("tiny/gemma4-shared/assistant"));
    let expected = undisturbed(path(&model));
    let (stages, addresses, server) = cluster(path(&model), &[""; 3], &flags);
    server.await_stages(&addresses.iter().collect::<Vec<_>>());
    let streams = Streams::start(&server);
    signal("KILL", &stages[2].pid());
    streams.assert_unfinished();
    streams.assert_finish_as(&expected);
    assert_eq!(server.metric("baton_failovers_total"), 1.0);
}

#[test]
fn a_hybrid_survives_a_frozen_stage_and_a_second_loss_during_the_recovery() {
    let model = fixture("tiny/qwen3_5");
    let (expected, (mut stages, addresses, server)) = (undisturbed(&model), cluster(&model, &[""; 3], "--split 1,1,2"));
    let server = server.ready();
    let streams = Streams::start(&server);
    signal("STOP", &stages[1].pid());
    streams.assert_unfinished();
    eventually("the next plan", || (server.get("/cluster").1["generation"] == 2).then_some(()));
    signal("KILL", &stages[0].pid());
    streams.assert_unfinished();
    streams.assert_finish_as(&expected);
    server.await_stages(&[&addresses[2]]);
    assert_ne!(stages[2].logged("serving layers 0..4, after loading "), "4");

    signal("CONT", &stages[1].pid());
    server.await_spare(&addresses[1], "idle");
}

#[test]
fn stages_that_go_and_come_back_together_keep_their_plan() {
    let model = roomy("tiny/llama");
    let (expected, (stages, addresses, server)) = (undisturbed(path(&model)), cluster(path(&model), &[""; 3], ""));
    let (server, pids) =
        (server.ready(), stages.iter().map(|stage| stage.child.id().to_string()).collect::<Vec<_>>().join(" "));
    let all = |name: &str| {
        assert!(
            std::process::Command::new("sh").args(["-c", &format!("kill -{name} {pids}")]).status().unwrap().success()
        )
    };
    let streams = Streams::start(&server);
    all("STOP");
    eventually("their loss", || (server.stages("state") == ["absent"; 3]).then_some(()));
    all("CONT");
    streams.assert_finish_as(&expected);
    server.await_stages(&addresses.iter().collect::<Vec<_>>());
}

#[test]
fn a_stage_does_not_leave_a_request_with_too_short_a_context() {
    let model = roomy("tiny/llama");
    let (mut stages, addresses, server) = cluster(path(&model), &["--memory 1500KB"; 2], "");
    let server = server.ready();
    let context = || server.get("/v1/models").1["data"][0]["max_model_len"].as_u64().unwrap();
    let before = context();
    let events = server.events(TEXT, json!({"prompt": [5], "max_tokens": before - 1, "ignore_eos": true}));
    signal("TERM", &stages[1].pid());
    assert_eq!(events.last().unwrap(), "[DONE]");
    assert!(stages[1].child.wait().unwrap().success());
    server.await_stages(&[&addresses[0]]);
    assert!(context() < before);
}

#[test]
fn a_stage_that_is_lost_while_loading_is_done_without() {
    // Reading a pipe that nobody writes to holds the stage up as it looks for its weights.
    let (model, elsewhere) = (altered("tiny/llama", json!({})), tempfile::tempdir().unwrap());
    assert!(
        std::process::Command::new("mkfifo")
            .arg(elsewhere.path().join("model.safetensors"))
            .status()
            .unwrap()
            .success()
    );
    let (_first, first) = Process::stage_in(model.path(), "");
    let (second, address) = Process::stage_in(elsewhere.path(), "");
    let flags = format!("--stage-timeout 3 --stage {first} --stage {address}");
    let server = Server::listening(Server::command(OWN_FOLDER, &flags).current_dir(model.path()));
    eventually("loading", || server.stages("state").contains(&"loading".into()).then_some(()));
    drop(second);
    server.await_stages(&[&first]);
}

#[test]
fn a_local_pipeline_restarts_a_child_that_dies_or_freezes() {
    let model = roomy("tiny/llama");
    let (expected, server) = (undisturbed(path(&model)), Server::start(path(&model), "--stages 2 --stage-timeout 3"));
    for (index, name) in ["KILL", "STOP"].into_iter().enumerate() {
        let (streams, pid) = (Streams::start(&server), server.stages("pid").remove(index));
        signal(name, &pid);
        streams.assert_unfinished();
        streams.assert_finish_as(&expected);
        assert!(server.stages("pid").len() == 2 && !server.stages("pid").contains(&pid));
    }
}

#[test]
fn with_too_little_left_requests_wait_for_a_stage_and_then_give_up() {
    let model = roomy("tiny/llama");
    let small = "--memory 800KB";
    let flags = "--kv-cache-tokens 2048 --recovery-timeout 12";
    let (expected, (mut stages, addresses, server)) =
        (undisturbed(path(&model)), cluster(path(&model), &[small; 2], flags));
    let server = server.ready();
    let streams = Streams::start(&server);
    signal("KILL", &stages[1].pid());
    let reason = || server.get("/health").1["error"]["message"].as_str().unwrap_or_default().to_owned();
    eventually("the shortage", || reason().contains("MiB more").then_some(()));
    stages[1] = Process::stage(&addresses[1], small).0;
    streams.assert_finish_as(&expected);

    let (_, body) = server.send(
        TEXT,
        &json!({"prompt": "Hi", "max_tokens": 2000, "n": 8, "ignore_eos": true, "stream": true}).to_string(),
    );
    signal("KILL", &stages[0].pid());
    let lines: Vec<_> =
        BufReader::new(body.into_reader()).lines().map(Result::unwrap).filter(|line| !line.is_empty()).collect();
    let last = lines.last().unwrap();
    assert!(lines.iter().any(|line| line.starts_with(':')), "no keep-alive");
    assert!(last.contains("error") && last.contains(&addresses[0]), "{last}");
    assert_eq!(
        [server.send(TEXT, r#"{"prompt": "Hi"}"#).0, server.get("/health").0, server.get("/live").0],
        [503, 503, 200]
    );
}

#[test]
fn a_rolling_restart_fails_nothing() {
    let model = roomy("tiny/llama");
    let (expected, (mut stages, addresses, server)) = (undisturbed(path(&model)), cluster(path(&model), &[""; 2], ""));
    let server = server.ready();
    for index in 0..2 {
        let streams = Streams::start(&server);
        signal("TERM", &stages[index].pid());
        streams.assert_unfinished();
        assert!(stages[index].child.wait().unwrap().success());
        streams.assert_finish_as(&expected);
        stages[index] = Process::stage(&addresses[index], "").0;
        server.await_spare(&addresses[index], "idle");
    }
    assert_eq!(server.metric("baton_failovers_total"), 0.0);
}

#[test]
fn the_last_stage_and_the_coordinator_finish_their_requests_before_they_end() {
    let model = roomy("tiny/llama");
    let (expected, (mut stages, addresses, server)) = (undisturbed(path(&model)), cluster(path(&model), &[""], ""));
    let mut server = server.ready();
    let streams = Streams::start(&server);
    signal("TERM", &stages[0].pid());
    streams.assert_unfinished();
    streams.assert_finish_as(&expected);
    assert!(stages[0].child.wait().unwrap().success());

    stages[0] = Process::stage(&addresses[0], "").0;
    let streams = Streams::start(&server);
    let endless = server.events(TEXT, json!({"prompt": "Hi", "max_tokens": 1000000, "ignore_eos": true}));
    signal("TERM", &server.process.pid());
    eventually("refusals", || (server.send(TEXT, r#"{"prompt": "Hi", "max_tokens": 1}"#).0 == 503).then_some(()));
    // It only kept the coordinator there to refuse, and its growing context would slow the others.
    drop(endless);
    streams.assert_finish_as(&expected);
    assert!(server.process.child.wait().unwrap().success());
}

#[test]
fn a_deadline_ends_a_request_and_a_client_that_never_reads_holds_up_nobody() {
    let model = roomy("tiny/llama");
    let server = Server::start(path(&model), "--max-num-seqs 2 --request-timeout 3000");
    let _unread =
        server.events(TEXT, json!({"prompt": "Hi", "max_tokens": 1000000, "ignore_eos": true, "logprobs": 20}));
    let (status, mut reply) = server
        .send(TEXT, &json!({"prompt": "Hi", "max_tokens": 1000000, "ignore_eos": true, "timeout": 0.2}).to_string());
    assert_eq!((status, reply.read_json::<Value>().unwrap()["error"]["code"].take()), (504, "timeout".into()));
    eventually("more tokens than the socket has taken", || {
        let held = server.metric("baton_kv_cache_usage_perc") * server.metric("baton_kv_cache_tokens");
        (held > server.metric("baton_generation_tokens_total") + 500.0).then_some(())
    });
    assert_eq!(
        server.post(TEXT, json!({"prompt": "Hi", "max_tokens": 9, "ignore_eos": true}))["usage"]["completion_tokens"],
        9
    );
    assert_eq!(server.send(TEXT, r#"{"prompt": "Hi", "timeout": -1}"#).0, 400);

    let strict = Server::start(path(&model), "--request-timeout 0.5");
    assert_eq!(
        strict.send(TEXT, r#"{"prompt": "Hi", "max_tokens": 1000000, "ignore_eos": true, "timeout": 1e9}"#).0,
        504
    );
}

#[test]
fn a_model_with_sliding_windows_survives_a_lost_stage_with_its_small_cache() {
    let model = roomy("tiny/mistral");
    let expected = undisturbed(path(&model));
    // Each stream is longer than the whole cache.
    let (stages, _, server) = cluster(path(&model), &[""; 2], "--kv-cache-tokens 544");
    let server = server.ready();
    let streams = Streams::start(&server);
    signal("KILL", &stages[1].pid());
    streams.assert_unfinished();
    streams.assert_finish_as(&expected);
    assert_eq!(["baton_kv_cache_tokens", "baton_kv_cache_window_tokens"].map(|it| server.metric(it)), [544.0; 2]);
}
