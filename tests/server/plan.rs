//! `baton plan`.

use crate::harness::*;

fn plan(flags: &str) -> (bool, String) {
    let output = baton(&format!("plan {flags}"), &[&fixture("configs/Qwen3.5-27B.json")]).output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned() + &stderr(&output))
}

#[test]
fn it_shows_the_split_and_whether_a_host_can_be_lost() {
    for (flags, fits, words) in [
        ("--host 24GiB --host 80GiB", true, "no longer fits after losing a host of 80.00 GiB."),
        ("--host 4x24GiB", true, "still fits after losing any one host"),
        ("--host 2x80GiB --split 10,54", true, "10-63"),
        ("--host 80GiB@2TB/s --host 80GiB@20GB/s@1TFLOPS --min-stages 1", true, "80.00 GiB     spare"),
        // 50.9 GiB of weights and a second embedding of 2.4 for the MTP head, in nine tenths of the memory.
        ("--host 2x24GiB --kv-cache-tokens 16 --streams 1", false, "each host needs 5."),
        ("--host 2x24GiB --quantization q8_0", true, "tokens/s"),
        ("--host 65x24GiB", false, "give --min-stages"),
        ("--host 2x80GiB --split 10,10", false, "add up to 64"),
        ("--host 24GiB@fast", false, "such as 24GiB@900GB/s"),
    ] {
        let (succeeded, said) = plan(flags);
        assert!(succeeded == fits && said.contains(words), "{flags}: {said}");
    }
}

#[test]
fn one_stream_is_predicted_from_the_bytes_that_it_reads_and_the_links() {
    let rate = |flags: &str| {
        plan(flags).1.split_once("speculation: ").unwrap().1.split(' ').next().unwrap().parse::<f64>().unwrap()
    };
    // All but the embedding: 51.2 GB, without the MTP head.
    assert_eq!(rate("--host 80GiB@512GB/s"), 10.0);
    assert_eq!(rate("--host 2x80GiB@512GB/s --link-ms 50"), 5.0);
}

#[test]
fn every_published_config_and_a_gguf_file_can_be_planned() {
    let configs = std::fs::read_dir(fixture("configs")).unwrap().map(|entry| entry.unwrap().path());
    let planned = |path: std::path::PathBuf| {
        let output = baton("plan --host 32x141GiB --min-stages 1", &[path.to_str().unwrap()]).output().unwrap();
        assert!(output.status.success(), "{path:?}: {}", stderr(&output));
        String::from_utf8(output.stdout).unwrap()
    };
    let plans: String = configs.chain([fixture("gguf/deepseek_v3.gguf").into()]).map(planned).collect();
    assert_eq!(plans.matches("Predicted").count(), 8);
    assert!(plans.contains("Parameters: 671026419200, 653908770816 in routed experts, 37552297472 used"), "{plans}");
}
