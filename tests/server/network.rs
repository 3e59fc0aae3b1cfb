//! Hosts in network namespaces of their own, with packet loss and a partition.

use std::process::Command;

use crate::harness::*;
use crate::streams::*;

const INSIDE: &str = "BATON_TEST_NAMESPACE";
const HOSTS: usize = 3;

fn shell(script: &str) -> bool {
    Command::new("sh").args(["-ec", script]).status().unwrap().success()
}

/// The coordinator's is number 0, and has the bridge.
struct Namespaces(String);

impl Drop for Namespaces {
    fn drop(&mut self) {
        (0..=HOSTS).for_each(|host| _ = shell(&format!("ip netns del {}{host} 2>/dev/null", self.0)));
    }
}

#[test]
fn streams_survive_packet_loss_and_a_stage_cut_off_from_its_neighbour() {
    if let Ok(prefix) = std::env::var(INSIDE) {
        return inside(&prefix);
    }
    let made = Namespaces(format!("baton-{}-", std::process::id()));
    let name = &made.0;
    if !shell(&format!("ip netns add {name}0 2>/dev/null; ip netns exec {name}0 nft add table ip probe")) {
        return crate::skip::skip("it needs root, iproute2 and nftables");
    }
    assert!(shell(&format!(
        "ip -n {name}0 link add name hub type bridge; ip -n {name}0 addr add 10.77.0.254/24 dev hub
         ip -n {name}0 link set dev hub up; ip -n {name}0 link set dev lo up
         for host in $(seq {HOSTS}); do
           ip netns add {name}$host
           ip -n {name}0 link add name port$host type veth peer name eth0 netns {name}$host
           ip -n {name}0 link set dev port$host master hub up
           ip -n {name}$host addr add 10.77.0.$host/24 dev eth0; ip -n {name}$host link set dev eth0 up
           ip netns exec {name}$host nft 'add table ip faults; add chain ip faults input {{ type filter hook input priority 0; }}'
           ip netns exec {name}$host nft 'add rule ip faults input numgen random mod 100 < 2 counter drop'
         done"
    )));
    let mut again = Command::new("ip");
    again
        .args(["netns", "exec", &format!("{name}0")])
        .arg(std::env::current_exe().unwrap())
        .args(["--nocapture", "network::"]);
    let output = again.env(INSIDE, name).output().unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"),
        "{}",
        stderr(&output)
    );
    assert!(!shell(&format!("ip netns exec {name}2 nft list ruleset | grep -q 'packets 0 '")), "a fault never struck");
}

fn inside(prefix: &str) {
    let stage = |host: usize| {
        let mut command = Command::new("ip");
        command.args([
            "netns",
            "exec",
            &format!("{prefix}{host}"),
            env!("CARGO_BIN_EXE_baton"),
            "stage",
            "--device",
            "cpu",
        ]);
        Process::start(
            command.args(["--threads", "1", "--unmeasured", "--listen", "0.0.0.0:7000"]).env("BATON_CLUSTER_KEY", KEY),
        )
    };
    let (model, _stages) = (roomy("tiny/llama"), (1..=HOSTS).map(stage).collect::<Vec<_>>());
    let listed: String = (1..=HOSTS).map(|host| format!(" --stage 10.77.0.{host}:7000")).collect();
    let (expected, server) =
        (undisturbed(path(&model)), Server::start(path(&model), &format!("--stage-timeout 3 {listed}")));
    let streams = Streams::start(&server);
    assert!(shell(&format!("ip netns exec {prefix}2 nft add rule ip faults input ip saddr 10.77.0.1 counter drop")));
    streams.assert_unfinished();
    streams.assert_finish_as(&expected);
    // All three can still serve, with the third between the other two.
    assert_eq!(server.stages("address")[1], "10.77.0.3:7000");

    let doctor = baton(&format!("doctor {listed} --stage 127.0.0.1:7000"), &[]).output().unwrap();
    let report = String::from_utf8_lossy(&doctor.stdout);
    let findings = ["Let UDP pass from the host of 10.77.0.1:7000", "this is a loopback address"];
    assert!(!doctor.status.success() && findings.iter().all(|finding| report.contains(finding)), "{report}");
}
