//! What can't be served is refused with one line that says what to do.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use serde_json::json;

use crate::harness::*;

#[track_caller]
pub fn refused(command: &mut Command, words: &str) {
    let output = command.output().unwrap();
    let log = stderr(&output);
    let lines: Vec<_> = log.lines().filter(|line| !line.contains(" INFO ")).collect();
    assert!(
        output.status.code() == Some(1)
            && matches!(lines[..], [line] if line.starts_with("error: ") && line.contains(words)),
        "{log}"
    );
}

#[test]
fn a_bad_checkpoint() {
    let serve = |folder: &tempfile::TempDir| Server::command(folder.path().to_str().unwrap(), "--stages 2");
    for (changes, words) in [
        (json!({"model_type": "mamba"}), "mamba"),
        (json!({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}), "dynamic"),
        (json!({"intermediate_size": 64}), "gate_proj"),
        (json!({"num_hidden_layers": 6}), "model.layers.5"),
        (json!({"tie_word_embeddings": false}), "lm_head"),
    ] {
        refused(&mut serve(&altered("tiny/llama", changes)), words);
    }
    for file in ["config.json", "tokenizer.json", "model-00002-of-00003.safetensors"] {
        let folder = altered("tiny/mistral", json!({}));
        let (path, bytes) = (folder.path().join(file), fs::read(folder.path().join(file)).unwrap());
        for length in [bytes.len() - 9, 20, 0] {
            fs::write(&path, &bytes[..length]).unwrap();
            refused(&mut serve(&folder), file);
        }
        fs::remove_file(path).unwrap();
        refused(&mut serve(&folder), &format!("has no {file}"));
    }
    refused(&mut Server::command("./no/such/folder", ""), "not a folder, a GGUF file or");
    let cache = tempfile::tempdir().unwrap();
    refused(
        Server::command("no/model", "").env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", cache.path()),
        "HF_HUB_OFFLINE",
    );
}

#[test]
fn options_that_cannot_work() {
    let model = fixture("tiny/llama");
    for (flags, words) in [
        ("--stages 6", "use 1 to 5 stages"),
        ("--stages 2 --split 1,1,3", "one count of layers for each stage"),
        ("--speculate mtp", "--mtp-head"),
        ("--speculate draft_model", "--draft-model"),
        (&format!("--draft-model {}", fixture("tiny/mistral")), "mistral has another vocabulary: token"),
        (&format!("--draft-model {}", fixture("eagle3/original")), "give it to --mtp-head"),
        (&format!("--mtp-head {model}"), "give it to --draft-model"),
        (&format!("--mtp-head {}", fixture("tiny/gemma4-shared/assistant")), "use its own assistant"),
        (&format!("--mtp-head {}", fixture("gguf/mtp-deepseek_v4.gguf")), "found beside its model"),
        ("--draft-model ./nowhere", "the draft model: "),
        ("--max-model-len 1025", "at most 1024"),
        ("--max-model-len 100 --kv-cache-tokens 50", "--kv-cache-tokens"),
        ("--stage 127.0.0.1:9 --stage 127.0.0.1:9", "twice"),
    ] {
        refused(&mut Server::command(&model, flags), words);
    }
    let other_head = concat!(env!("CARGO_MANIFEST_DIR"), "/ops/heads/smollm2-135m-instruct.safetensors");
    refused(Server::command(&model, "").args(["--mtp-head", other_head]), "SmolLM2-135M-Instruct");
    refused(Server::command(&model, "").args(["--mtp-head", &format!("{model}/model.safetensors")]), "not an MTP head");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    refused(&mut baton(&format!("serve --port {}", taken.local_addr().unwrap().port()), &[&model]), "another --port");
}

#[test]
fn flags_that_have_no_effect_get_a_warning() {
    let (_stage, address) = Process::stage("127.0.0.1:0", "");
    let flags = format!("--stage {address} --device cuda:1 --speculate ngram --draft-model ./a --mtp-head ./b");
    let log = Server::start(&fixture("tiny/llama"), &flags).process.log();
    for flag in ["--device", "--draft-model", "--mtp-head"] {
        assert!(log.contains(&format!("{flag} has no effect")), "{log}");
    }
}

#[test]
#[cfg(not(feature = "etcd"))]
fn a_build_without_etcd_says_how_to_get_it() {
    refused(&mut Server::command(&fixture("tiny/llama"), "--etcd http://127.0.0.1:9"), "--features etcd");
}

#[test]
fn a_stage_that_cannot_serve() {
    refused(baton("stage --listen 127.0.0.1:0", &[]).env_remove("BATON_CLUSTER_KEY"), "baton keygen");
    refused(baton("stage --listen 127.0.0.1:0", &[]).env("BATON_CLUSTER_KEY", "short"), "32 or more");
    let mut stage = Process::start(&mut baton("stage --listen 127.0.0.1:0 --memory 100KB", &[]));
    let address = stage.logged("listening on ");
    refused(&mut baton("stage --listen", &[&address]), "another address or port");

    let serve = || Server::command(&fixture("tiny/llama"), &format!("--stage {address}"));
    refused(serve().env("BATON_CLUSTER_KEY", KEY.to_uppercase()), "different cluster key");
    stage.logged("different cluster key");
    refused(&mut serve(), "add stages or memory");
}

#[test]
fn run_does_not_pass_over_a_broken_template() {
    let folder = altered("tiny/llama", json!({}));
    fs::write(folder.path().join("chat_template.jinja"), "{% if").unwrap();
    let run =
        || baton("run --max-tokens 3 --stage-timeout 60", &[folder.path().to_str().unwrap(), "Hi"]).output().unwrap();
    assert!(!run().status.success() && stderr(&run()).contains("template can't be read"));
    fs::remove_file(folder.path().join("chat_template.jinja")).unwrap();
    assert!(run().status.success());
}
