//! Which releases may serve side by side: those with one protocol version.

use std::path::Path;

use baton_wire::{ClusterKey, Listener, PROTOCOL_VERSION};
use regex::Regex;

use crate::harness::*;
use crate::streams::*;

/// Coordinators send one another the types of these files as JSON.
const JSON_FILES: [&str; 5] = ["status.rs", "placement.rs", "standby.rs", "rebalance.rs", "view.rs"];

/// The definitions of the types that cross links, without comments and spaces.
fn definitions(folder: &Path, found: &mut Vec<String>) {
    let item = Regex::new(r"(?ms)^#\[derive\(([^\n]*)\)\]\n((?:#[^\n]*\n)*pub [^\n]*(?:;$|\{$.*?^\}))").unwrap();
    let ignored = Regex::new(r"//[^\n]*|#\[error\(.*\)\]|\s").unwrap();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            definitions(&path, found);
        } else if let Ok(text) = std::fs::read_to_string(&path) {
            let is_json = JSON_FILES.iter().any(|name| path.ends_with(name));
            let crosses = |derives: &str| derives.contains("Archive") || (is_json && derives.contains("Deserialize"));
            let items = item.captures_iter(&text).filter(|item| crosses(&item[1]));
            found.extend(items.map(|item| ignored.replace_all(&item[2], "").into_owned()));
        }
    }
}

#[test]
fn no_message_changes_without_the_protocol_s_version() {
    let mut found = Vec::new();
    for folder in ["wire/src", "coordinator/src"] {
        definitions(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), &mut found);
    }
    found.sort();
    let digest = found.concat().bytes().fold(0u64, |digest, byte| digest.wrapping_mul(1_000_003) ^ u64::from(byte));
    assert_eq!(
        (PROTOCOL_VERSION, found.len(), digest),
        (5, 119, 9247494200703497328),
        "raise the version if a release has it, and note the new figures"
    );
}

#[test]
fn a_stage_that_is_upgraded_to_another_protocol_is_left_out_by_name_and_fails_nothing() {
    let model = roomy("tiny/llama");
    let expected = undisturbed(path(&model));
    let (mut stages, addresses) = Process::stages(&[""; 2]);
    let server = Server::start(path(&model), &listed(&addresses));
    let streams = Streams::start(&server);
    signal("TERM", &stages[1].pid());
    stages[1].child.wait().unwrap();

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let address = addresses[1].parse().unwrap();
    runtime.spawn(async move {
        let listener = Listener::bind(address, &ClusterKey::new(KEY).unwrap()).unwrap();
        while let Some(arrival) = listener.accept().await {
            tokio::spawn(arrival.establish_as(PROTOCOL_VERSION + 1));
        }
    });
    let words = format!("protocol version {} and this process version {PROTOCOL_VERSION}", PROTOCOL_VERSION + 1);
    eventually("its problem", || {
        server.await_spare(&addresses[1], "absent")["problem"].as_str()?.contains(&words).then_some(())
    });
    streams.assert_finish_as(&expected);
}
