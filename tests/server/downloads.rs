//! The commands against an imitation of the hub: revisions, proxies, and what is planned from a model's other files.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::harness::*;
use crate::startup::refused;

/// Answers one request for a config. The branch `main` has the tiny Llama's, and `refs/pr/1` the tiny Qwen2's.
fn answer(mut stream: TcpStream) {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let model = match head[0].split(' ').nth(1).unwrap().strip_prefix("/o/m/resolve/").unwrap() {
        "main/config.json" | "llama/config.json" => "llama",
        "refs%2Fpr%2F1/config.json" | "qwen2/config.json" => "qwen2",
        _ => return stream.write_all(b"HTTP/1.1 404 No\r\nconnection: close\r\n\r\n").unwrap(),
    };
    let body = fs::read_to_string(fixture(&format!("tiny/{model}/config.json"))).unwrap();
    let about = format!("x-repo-commit: {model}\r\netag: {model}\r\ncontent-length: {}", body.len());
    let body = if head[0].starts_with("GET") { &body[..] } else { "" };
    write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n{about}\r\n\r\n{body}").unwrap();
}

/// Returns its address.
fn listen(serve: fn(TcpStream)) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || listener.incoming().flatten().for_each(serve));
    address
}

/// A SOCKS 5 proxy that takes only the name `hub.invalid`, and then plays that host itself.
fn socks(mut stream: TcpStream) {
    let read = |stream: &mut TcpStream, count: usize| {
        let mut bytes = Vec::new();
        _ = stream.take(count as u64).read_to_end(&mut bytes);
        bytes
    };
    let methods = read(&mut stream, 2)[1];
    read(&mut stream, methods.into());
    stream.write_all(&[5, 0]).unwrap();
    assert_eq!(read(&mut stream, 18), b"\x05\x01\x00\x03\x0bhub.invalid\x00\x50");
    stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
    answer(stream);
}

fn plan(home: &Path, endpoint: &str, flags: &str) -> Command {
    let mut command = baton(&format!("plan o/m --host 1GiB {flags}"), &[]);
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.to_lowercase().ends_with("_proxy") || name.starts_with("HF_"))
    {
        command.env_remove(name);
    }
    command.env("HF_ENDPOINT", format!("http://{endpoint}")).env("HF_HOME", home).env("BATON_CACHE", home);
    command
}

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    String::from_utf8(output.stdout).unwrap()
}

fn plan_of(model: &str) -> String {
    printed(&mut baton("plan --host 1GiB", &[model]))
}

#[test]
fn a_revision_is_fetched_and_remembered() {
    let (home, hub) = (tempfile::tempdir().unwrap(), listen(answer));
    for offline in ["0", "1"] {
        for (flags, model) in [("", "tiny/llama"), ("--revision refs/pr/1", "tiny/qwen2")] {
            assert_eq!(
                printed(plan(home.path(), &hub, flags).env("HF_HUB_OFFLINE", offline)),
                plan_of(&fixture(model))
            );
        }
    }
    refused(&mut plan(home.path(), &hub, "--revision v9"), "config.json at v9");
    refused(&mut plan(home.path(), &hub, "--revision ../../x"), "a branch, a tag or a commit");
    refused(&mut Server::command(&fixture("tiny/llama"), "--revision main"), "on disk");
}

#[test]
fn a_socks_proxy_is_used_for_all_but_loopback() {
    let (home, proxy) = (tempfile::tempdir().unwrap(), format!("socks5h://{}", listen(socks)));
    for endpoint in ["hub.invalid".into(), listen(answer)] {
        let got = printed(plan(&home.path().join(&endpoint), &endpoint, "").env("ALL_PROXY", &proxy));
        assert_eq!(got, plan_of(&fixture("tiny/llama")));
    }
}

#[test]
fn a_plan_counts_the_quantisation_that_modelopt_declares() {
    let large = json!({"hidden_size": 2048, "intermediate_size": 8192});
    let fp8 = altered("tiny/llama", merged(large.clone(), json!({"quantization_config": {"quant_method": "fp8"}})));
    let declared = altered("tiny/llama", large);
    let (path, config) = (declared.path().to_str().unwrap(), declared.path().join("config.json"));
    let plain = plan_of(path);
    let declare = |algorithm| {
        let file = json!({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}});
        fs::write(declared.path().join("hf_quant_config.json"), file.to_string()).unwrap();
    };
    declare(json!("FP8"));
    assert_ne!(plan_of(path), plain);
    assert_eq!([path, config.to_str().unwrap()].map(plan_of), [(); 2].map(|()| plan_of(fp8.path().to_str().unwrap())));
    declare(json!(null));
    assert_eq!(plan_of(path), plain);
    declare(json!("W4A16_AWQ"));
    refused(&mut baton("plan --host 1GiB", &[path]), "W4A16_AWQ");
}
