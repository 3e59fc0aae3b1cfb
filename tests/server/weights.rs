//! Stages whose hosts lack the model, or have another under its name.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::harness::*;

fn cached_bytes(host: &Path) -> u64 {
    let files = fs::read_dir(host.join("cache/weights-1")).into_iter().flatten().flatten();
    files.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
}

#[test]
fn bare_hosts_get_only_their_own_tensors_from_the_coordinator_and_a_spare_gets_them_all() {
    let (model, hosts) = (fixture("tiny/qwen2"), [0; 2].map(|_| tempfile::tempdir().unwrap()));
    let [(_first, first), (second, address)] = hosts.each_ref().map(|host| Process::stage_in(host.path(), ""));
    let flags = format!("--stage-timeout 3 --stage {first} --stage {address}");
    let server = Server::listening(Server::command(OWN_FOLDER, &flags).current_dir(&model)).ready();
    let ask = json!({"prompt": "Hi", "max_tokens": 20, "logprobs": 1});
    assert_eq!(server.post(TEXT, ask.clone())["choices"], Server::start(&model, "").post(TEXT, ask)["choices"]);
    let whole = fs::metadata(format!("{model}/model.safetensors")).unwrap().len();
    let shares = hosts.each_ref().map(|host| cached_bytes(host.path()));
    assert!(shares.iter().all(|&bytes| whole / 4 < bytes && bytes < whole * 4 / 5), "{shares:?} of {whole}");

    drop(second);
    server.await_stages(&[&first]);
    let _back = Process::start(&mut Process::stage_command(hosts[1].path(), &address, ""));
    eventually("the prefetch", || (cached_bytes(hosts[1].path()) == cached_bytes(hosts[0].path())).then_some(()));
}

#[test]
fn a_stage_with_other_weights_or_too_small_a_cache_is_refused() {
    let (other, bare) = (altered("tiny/qwen2", json!({})), tempfile::tempdir().unwrap());
    let mut bytes = fs::read(other.path().join("model.safetensors")).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(other.path().join("model.safetensors"), bytes).unwrap();
    for (host, flags, words) in
        [(&other, "", "is not the same as the coordinator's"), (&bare, "--cache-size 1KB", "--cache-size")]
    {
        let (_stage, address) = Process::stage_in(host.path(), flags);
        let output = Server::command(OWN_FOLDER, &format!("--stage {address}"))
            .current_dir(fixture("tiny/qwen2"))
            .output()
            .unwrap();
        assert!(!output.status.success() && stderr(&output).contains(words), "{}", stderr(&output));
    }
}

#[test]
fn a_damaged_cache_gives_the_same_answer() {
    let (model, host) = (fixture("tiny/qwen2"), tempfile::tempdir().unwrap());
    let answer = || {
        let (_stage, address) = Process::stage_in(host.path(), "");
        let mut command = Server::command(OWN_FOLDER, &format!("--stage {address}"));
        let server = Server::listening(command.current_dir(&model)).ready();
        server.post(TEXT, json!({"prompt": "Hi", "max_tokens": 8, "logprobs": 1}))["choices"].take()
    };
    let before = answer();
    for file in fs::read_dir(host.path().join("cache/weights-1")).unwrap().flatten() {
        fs::write(file.path(), vec![1; file.metadata().unwrap().len() as usize]).unwrap();
    }
    assert_eq!(answer(), before);
}

/// Against the real hub, with empty caches.
#[test]
fn stages_fetch_their_ranges_from_the_hub_and_survive_a_kill_in_mid_write() {
    let hosts = [0; 3].map(|_| tempfile::tempdir().unwrap());
    let stage = |host: usize, address: &str| {
        let mut stage = Process::start(
            Process::stage_command(hosts[host].path(), address, "").env("HF_HUB_CACHE", hosts[host].path().join("hub")),
        );
        (stage.logged("listening on "), stage)
    };
    let [(first, _first), (second, mut victim)] = [0, 1].map(|host| stage(host, "127.0.0.1:0"));
    let serve = || {
        let mut command = Server::command(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            &format!("--stage {first} --stage {second} --split 15,15"),
        );
        Server::listening(
            command.env("HF_HUB_CACHE", hosts[2].path().join("hub")).env("BATON_CACHE", hosts[2].path().join("cache")),
        )
    };
    let server = serve();
    eventually("some weights", || (cached_bytes(hosts[1].path()) > 1 << 20).then_some(()));
    victim.child.kill().and_then(|()| victim.child.wait()).unwrap();
    signal("INT", &server.process.child.id().into());

    let (_back, server) = (stage(1, &second), serve().ready());
    assert!(server.text(json!({"prompt": "The capital of France is", "max_tokens": 2})).contains("Paris"));
    // Fifteen layers and the tied embedding each, with the final norm on the second.
    assert_eq!([0, 1, 2].map(|host| cached_bytes(hosts[host].path())), [162_825_984, 162_827_136, 0]);
}
