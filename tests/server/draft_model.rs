//! `--draft-model`, with its process.

use std::net::UdpSocket;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;
use crate::streams::*;

fn await_draft_model(server: &Server, unlike: &Value) -> Value {
    eventually("the draft model", || {
        let stage = server.get("/cluster").1["draft_model"].take();
        (stage["state"] == "serving" && stage["pid"] != *unlike).then(|| stage["pid"].clone())
    })
}

#[test]
fn streams_go_on_when_the_draft_model_dies_or_freezes_and_use_it_through_a_failover() {
    let model = roomy("tiny/llama");
    let expected = undisturbed(path(&model));
    let flags = format!("--stages 2 --stage-timeout 3 --speculate draft_model --draft-model {}", path(&model));
    let server = Server::listening(&mut Server::command(path(&model), &flags)).ready();
    let mut pid = Value::Null;
    for name in ["KILL", "STOP"] {
        pid = await_draft_model(&server, &pid);
        let streams = Streams::start(&server);
        signal(name, &pid);
        streams.assert_unfinished();
        streams.assert_finish_as(&expected);
    }
    assert_eq!(server.metric("baton_failovers_total"), 0.0);

    let pid = await_draft_model(&server, &pid);
    let streams = Streams::start(&server);
    signal("KILL", &server.get("/cluster").1["stages"][1]["pid"]);
    streams.assert_unfinished();
    streams.assert_finish_as(&expected);
    assert_eq!(await_draft_model(&server, &Value::Null), pid);
    assert_eq!(server.metric("baton_draft_model_ready"), 1.0);
    assert!(server.get("/cluster/status").1["acceptance_by_source"]["draft_model"].as_f64() > Some(0.5));
}

#[test]
fn over_a_slow_link_alternatives_hold_and_change_no_answer_through_a_failover() {
    let model = roomy("tiny/llama");
    let request = json!({"prompt": "one two", "max_tokens": 150, "ignore_eos": true, "temperature": 0, "logprobs": 0});
    let scores = |server: &Server, request| server.post(TEXT, request)["choices"][0]["logprobs"].take();
    let expected = scores(&Server::start(path(&model), "--speculate off"), request.clone());
    // It often has the right token second.
    let draft = altered("tiny/llama", json!({"rms_norm_eps": 0.01}));
    let (mut stages, mut addresses) = Process::stages(&[""; 2]);
    let port = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut relay = Command::new("python3");
    relay.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/ops/benchmark/delay_relay.py"));
    let _relay = Process::start(relay.args(["udp", &port.to_string(), addresses[1].rsplit(':').next().unwrap(), "20"]));
    addresses[1] = format!("127.0.0.1:{port}");
    let flags = format!("--stage-timeout 3 {} --draft-model {}", listed(&addresses), path(&draft));
    let server = Server::start(path(&model), &flags);
    await_draft_model(&server, &Value::Null);
    assert_eq!(scores(&server, request.clone()), expected);
    let [sent, held] = ["", "accepted_"].map(|kind| {
        server.metric(&format!("baton_spec_decode_num_{kind}alternatives_total{{source=\"draft_model\"}}"))
    });
    assert!(held > 0.0 && held < sent, "{held} of {sent}");

    let before = server.metric("baton_generation_tokens_total");
    std::thread::scope(|scope| {
        let answer = scope.spawn(|| scores(&server, request));
        eventually("tokens", || (server.metric("baton_generation_tokens_total") > before + 10.0).then_some(()));
        stages[0].child.kill().unwrap();
        assert_eq!(answer.join().unwrap(), expected);
    });
}

#[test]
fn a_server_outlives_a_draft_model_that_cannot_be_started_again() {
    let model = fixture("tiny/llama");
    let flags = format!("--max-model-len 64 --speculate draft_model --draft-model {model}");
    let mut server = Server::listening(&mut Server::command(&model, &flags)).ready();
    let pid = await_draft_model(&server, &Value::Null);
    let address = server.get("/cluster").1["draft_model"]["address"].as_str().unwrap().to_owned();
    let request = json!({"prompt": "a", "max_tokens": 20, "temperature": 0});
    let expected = server.text(request.clone());
    // With the coordinator paused, something else takes the draft model's port.
    let coordinator = server.process.child.id().into();
    signal("STOP", &coordinator);
    signal("KILL", &pid);
    let _taken = eventually("the port", || UdpSocket::bind(&address).ok());
    signal("CONT", &coordinator);
    server.process.logged("trying again in");
    assert_eq!(server.text(request), expected);
}

#[test]
fn a_prediction_is_a_source_of_drafts_and_changes_no_answer() {
    let server = Server::listening(&mut Server::command(&fixture("tiny/llama"), "--speculate ngram")).ready();
    let letters: serde_json::Map<_, _> = (70..90).map(|id| (id.to_string(), json!(100))).collect();
    let ask = |prediction: Value| {
        let messages = json!([{"role": "user", "content": "a"}]);
        let body = json!({"messages": messages, "max_tokens": 40, "seed": 1, "temperature": 2, "logit_bias": letters, "prediction": prediction});
        let mut reply = server.post("/v1/chat/completions", body);
        (
            reply["choices"][0]["message"]["content"].take(),
            reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"].as_u64(),
        )
    };
    let (text, unaided) = ask(Value::Null);
    for content in [text.clone(), json!([{"type": "text", "text": text}])] {
        let (again, accepted) = ask(json!({"type": "content", "content": content}));
        assert!(again == text && accepted > Some(25) && unaided < Some(10), "{again}: {accepted:?}, {unaided:?}");
    }
    assert_eq!(ask(json!({"type": "content", "content": "<|im_end|> something else".repeat(20_000)})).0, text);
}
