//! Real processes on GPUs, and what they say when something that a GPU needs is missing.

#[path = "../standin/mod.rs"]
mod standin;

use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::harness::*;
use crate::tasks::Task;

fn with_gpus(mut command: Command) -> Command {
    command.env_remove("BATON_DEVICE");
    if standin::is_real() { command } else { with_standin(command) }
}

/// For cards and faults that only the stand-in can supply. Its libraries come before any of NVIDIA's.
fn with_standin(mut command: Command) -> Command {
    command.env_remove("BATON_DEVICE").env("LD_LIBRARY_PATH", standin::folder()).env("BATON_CACHE", standin::folder());
    command.env("STANDIN_ONE_GROUP", "1");
    command
}

fn server(model: &str, flags: &str) -> Command {
    with_gpus(Server::command(&fixture(model), &format!("--kv-cache-tokens 2048 {flags}")))
}

fn request() -> Value {
    json!({"prompt": [5, 6, 7, 5, 6, 7, 5], "max_tokens": 24, "logprobs": 0, "ignore_eos": true, "echo": true})
}

fn logprobs(reply: &Value) -> Vec<f64> {
    reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

#[test]
fn two_gpu_stages_speculate_and_stay_close_to_the_cpu_and_the_two_can_be_mixed() {
    standin::needs_gpus!();
    let flags = "--quantization q8_0 --speculate mtp";
    let want = Server::start(&fixture("tiny/qwen3_5"), flags).post(TEXT, request());
    for (devices, kinds) in
        [("--device cuda:0 --stages 2", ["cuda:0", "cuda:0"]), ("--device cpu --device cuda:0", ["cpu", "cuda:0"])]
    {
        let server = Server::listening(&mut server("tiny/qwen3_5", &format!("{flags} --split 2,2 {devices}"))).ready();
        assert!(server.stages("device").iter().map(|name| name.as_str().unwrap().split(' ').next().unwrap()).eq(kinds));
        let got = server.post(TEXT, request());
        // The answers may part at a near tie, of which a random model has many.
        let close =
            logprobs(&got).iter().zip(logprobs(&want)).take_while(|(got, want)| (*got - want).abs() < 0.03).count();
        assert!(close >= 16, "{got} {want}");
        let plain = Server::listening(&mut self::server(
            "tiny/qwen3_5",
            &format!("--quantization q8_0 --speculate off --split 2,2 {devices}"),
        ))
        .ready();
        assert_eq!(got["choices"], plain.post(TEXT, request())["choices"]);
        assert!(got["usage"]["completion_tokens_details"]["rejected_prediction_tokens"].as_u64() > Some(0));
        let reuses = format!("baton_stage_graph_reuses_total{{stage={}}}", server.stages("address")[1]);
        eventually("graphs are reused", || (server.metric(&reuses) > 0.0).then_some(()));
    }
}

/// As its reference, sharded too, and the same on one stage as on two.
fn task_on_gpus(name: &str, limit: f64) {
    let task = Task::named(name);
    let start = |devices: &str| {
        let flags = format!("--kv-cache-tokens 1024 {} {devices}", task.flags);
        Server::listening(&mut with_gpus(Server::command(&task.model, &flags))).ready()
    };
    let alone = task.one_by_one(&start("--device cuda:0"));
    task.assert_as_reference(&alone, limit);
    assert_eq!(task.all_at_once(&start("--device cuda:0 --stages 2")), alone);
    if !standin::is_real() {
        task.assert_as_reference(&task.all_at_once(&start("--device cuda:0,1")), limit);
    }
}

#[test]
fn encoders_run_on_gpus() {
    standin::needs_gpus!();
    ["bert", "bert-reranker"].into_iter().for_each(|name| task_on_gpus(name, 0.02));
}

#[test]
fn encoder_decoders_and_beams_run_on_gpus() {
    standin::needs_gpus!();
    ["flan-t5", "nllb"].into_iter().for_each(|name| task_on_gpus(name, 0.02));
}

#[test]
fn vision_towers_run_on_gpus() {
    standin::needs_gpus!();
    ["qwen3_5", "idefics3"].into_iter().for_each(|name| task_on_gpus(name, 0.02));
}

#[test]
fn adapters_run_on_gpus() {
    standin::needs_gpus!();
    // Its weights are BF16, to which a GPU rounds their inputs too.
    task_on_gpus("llama-adapters", 0.1);
}

#[test]
fn graphs_can_be_turned_off_and_no_bit_changes() {
    standin::needs_gpus!();
    let [with, without] = ["1", "0"].map(|value| {
        let mut command = server("tiny/llama", "--device cuda:0 --speculate off");
        Server::listening(command.env("BATON_CUDA_GRAPHS", value).env("STANDIN_EAGER", value)).ready()
    });
    assert_eq!(without.post(TEXT, request())["choices"], with.post(TEXT, request())["choices"]);
    let total = |server: &Server, name: &str| {
        server.metric(&format!("baton_{name}_total{{stage={}}}", server.stages("address")[0]))
    };
    eventually("graphs are reused", || (total(&with, "stage_graph_reuses") > 0.0).then_some(()));
    // Counts come with heartbeats, and the second from now was surely sent after the request.
    for _ in 0..2 {
        let before = total(&without, "coordinator_link_sent_packets");
        eventually("a heartbeat", || (total(&without, "coordinator_link_sent_packets") > before).then_some(()));
    }
    assert_eq!(total(&without, "stage_graph_captures"), 0.0);
}

/// On a real card this prints the speeds, which is why it runs with `--nocapture`.
#[test]
fn doctor_checks_and_times_each_kernel() {
    standin::needs_gpus!();
    let mut command = with_gpus(baton(if standin::is_real() { "doctor" } else { "doctor --tiny" }, &[]));
    let output = command.env("STANDIN_CARDS", "90,75,120").env("STANDIN_ORDER", "2").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    println!("{report}");
    assert!(output.status.success(), "{}", stderr(&output));
    assert!(["of copy bandwidth (target 80%", "Every kernel agrees"].iter().all(|text| report.contains(text)));
    let more = [
        "of cuBLASLt (target 60%",
        "cuda:1 (Stand-in) is sm_75",
        "cuda:2 against the CPU",
        "2 GPUs' rows over NCCL: ok",
    ];
    assert!(standin::is_real() || more.iter().all(|text| report.contains(text)));
}

#[test]
fn doctor_finds_an_all_to_all_that_goes_wrong() {
    standin::needs_standin!();
    for (trouble, verdict) in [("", "ok"), ("crossed", "WRONG")] {
        let mut command = with_standin(baton("doctor --device cuda:0,1,2 --no-timings --small --only recurrence", &[]));
        let output = command.env("STANDIN_TROUBLE", trouble).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains(&format!("3 GPUs' rows over NCCL: {verdict}")), "{report}{}", stderr(&output));
        assert_eq!(output.status.success(), trouble.is_empty());
    }
}

/// Starts one model, and tries to load another while that one decodes.
fn load_beside(device: &str) -> (Server, Output) {
    let flags = format!("--device {device} --served-model-name first --admin-key root");
    let server = Server::listening(&mut server("tiny/llama", &flags)).ready();
    let before = logprobs(&server.post(TEXT, request()));
    let words = "load --admin-key root --set served-model-name=second --set kv-cache-tokens=1024";
    let mut load = baton(words, &[&fixture("tiny/llama"), &server.url]);
    let output = std::thread::scope(|scope| {
        let loading = scope.spawn(|| load.output().unwrap());
        loop {
            let has_ended = loading.is_finished();
            assert_eq!(logprobs(&server.post(TEXT, request())), before);
            if has_ended {
                break loading.join().unwrap();
            }
        }
    });
    assert_eq!(server.get("/cluster").1["generation"], 1);
    (server, output)
}

#[test]
fn a_second_model_loads_on_a_gpu_while_the_first_decodes() {
    standin::needs_gpus!();
    let (server, output) = load_beside("cuda:0");
    assert!(output.status.success(), "{}", stderr(&output));
    assert_eq!(server.answer_of("second")[1], server.answer_of("first")[1]);
}

#[test]
fn a_sharded_stage_refuses_a_second_model_and_the_first_goes_on() {
    standin::needs_gpus!();
    if standin::is_real() && baton_kernels::cuda::cards().unwrap().len() < 2 {
        return crate::skip::skip("it needs 2 cards");
    }
    let (server, output) = load_beside("cuda:0,1");
    assert!(!output.status.success() && stderr(&output).contains("serves one model"), "{}", stderr(&output));
    assert_eq!(server.model_names(), ["first"]);
}

/// The stand-in ends a group if one of its cards makes a graph while it has work, as the first would for its drafts.
#[test]
fn the_first_shard_makes_its_own_graphs_only_when_it_is_idle() {
    standin::needs_standin!();
    let mut command = with_standin(Server::command(
        &fixture("tiny/qwen3_5"),
        "--kv-cache-tokens 2048 --device cuda:0,1 --speculate mtp",
    ));
    let server = Server::listening(&mut command).ready();
    server.post(TEXT, request());
    assert_eq!(server.metric("baton_failovers_total"), 0.0);
}

#[test]
fn auto_gives_each_usable_gpu_a_stage_and_the_kv_cache_their_memory() {
    standin::needs_standin!();
    let mut command = with_standin(Server::command(&fixture("tiny/llama"), "--max-num-seqs 2000"));
    let server = Server::listening(command.env("STANDIN_CARDS", "80,70,90").env("STANDIN_MEMORY_MIB", "700")).ready();
    assert_eq!(server.stages("device"), ["cuda:0 (Stand-in, sm_80)", "cuda:2 (Stand-in, sm_90)"]);
    // More than a CPU is given, and fewer than the sequences could use.
    assert!((200_000.0..1_000_000.0).contains(&server.metric("baton_kv_cache_tokens")));

    let none =
        Server::listening(with_standin(Server::command(&fixture("tiny/llama"), "")).env("STANDIN_CARDS", "")).ready();
    assert!(none.stages("device")[0].as_str().unwrap().starts_with("cpu"));
}

#[test]
fn memory_that_a_gpu_shares_with_its_host_is_counted_once() {
    standin::needs_standin!();
    let offered = |flags: &str| {
        let mut command = with_standin(Process::stage_command(standin::folder(), "127.0.0.1:0", flags));
        command.env("STANDIN_CARDS", "121").env("STANDIN_MEMORY_MIB", "700");
        let log = Process::listening(command).0.log();
        let sizes = regex::Regex::new(r"([0-9.]+) GiB").unwrap();
        Vec::from_iter(sizes.captures_iter(&log).map(|found| found[1].parse::<f64>().unwrap()))
    };
    let [device, host] = offered("--device cuda:0")[..] else { panic!("two sizes") };
    assert!(device > 5.0 * host && device < 7.0 * host, "{device} and {host}");
    let asked = offered("--device cuda:0 --host-memory 1000TiB");
    assert!(asked[1] < asked[0] / 5.0, "{asked:?}");
}

/// The stand-in's card 1 has the `trouble` until the coordinator has noticed.
fn outlasts(flags: &str, trouble: &str, request: &Value) {
    let folder = tempfile::tempdir().unwrap();
    let fault = folder.path().join("fault");
    let flags = format!("--kv-cache-tokens 2048 --stage-timeout 3 {flags}");
    let mut command = with_standin(Server::command(&fixture("tiny/qwen2"), &flags));
    let server = Server::listening(command.env("STANDIN_FAULT_FILE", &fault)).ready();
    let before = logprobs(&server.post(TEXT, request.clone()));
    std::fs::write(&fault, trouble).unwrap();
    std::thread::scope(|scope| {
        let during = scope.spawn(|| logprobs(&server.post(TEXT, request.clone())));
        eventually(&format!("{trouble} with {flags}"), || (server.metric("baton_failovers_total") > 0.0).then_some(()));
        std::fs::remove_file(&fault).unwrap();
        assert_eq!(during.join().unwrap(), before);
    });
}

#[test]
fn a_request_outlasts_a_card_that_faults_or_hangs() {
    standin::needs_standin!();
    for (devices, trouble) in
        [("cuda:0,1", "fault"), ("cuda:1,0", "fault"), ("cuda:0,1", "hang"), ("cuda:1", "fault"), ("cuda:1", "hang")]
    {
        outlasts(&format!("--device {devices}"), trouble, &request());
    }
}

/// Only a prompt's last chunk is sampled from, and it is started while the card is at work on the one before.
#[test]
fn a_hang_is_noticed_in_a_step_that_was_queued_behind_another() {
    standin::needs_standin!();
    let request = json!({"prompt": Vec::from_iter(5..69), "max_tokens": 2, "logprobs": 0, "ignore_eos": true});
    outlasts("--device cuda:1 --max-num-batched-tokens 16 --max-num-seqs 4 --no-prefix-cache", "hang sample", &request);
}

fn cache_outlasts_a_loss_and_a_drain(device: &str, model: &str, flags: &str, is_eager: bool) {
    let host = tempfile::tempdir().unwrap();
    let flags_of_stage = format!("--device {device} --memory 700MiB");
    let stage = |_| {
        let mut command = with_standin(Process::stage_command(host.path(), "127.0.0.1:0", &flags_of_stage));
        command.env("STANDIN_EAGER", u8::from(is_eager).to_string());
        Process::listening(command)
    };
    crate::mirror::outlasts_a_loss_and_a_drain(
        (0..3).map(stage).unzip(),
        model,
        &format!("--kv-cache-tokens 512 {flags}"),
    );
}

#[test]
fn the_pages_and_states_of_sharded_stages_outlast_a_loss_and_a_drain() {
    standin::needs_standin!();
    cache_outlasts_a_loss_and_a_drain("cuda:0,1", "tiny/qwen3_5", "--speculate mtp --max-num-seqs 4", false);
}

#[test]
fn the_caches_of_sparse_attention_outlast_a_loss_and_a_drain() {
    standin::needs_standin!();
    cache_outlasts_a_loss_and_a_drain("cuda:0", "tiny/deepseek_v4", "--kv-cache-dtype fp8", true);
}

#[test]
fn layers_stay_on_their_kind_of_device_while_they_can_and_a_move_is_reported() {
    standin::needs_gpus!();
    let host = tempfile::tempdir().unwrap();
    let stage = |device: &str| {
        let mut stage = Process::start(&mut with_gpus(Process::stage_command(
            host.path(),
            "127.0.0.1:0",
            &format!("--device {device} --memory 600MiB"),
        )));
        (stage.logged("listening on "), stage)
    };
    let [(cpu, first), (gpu, _second), (other_cpu, third)] = ["cpu", "cuda:0", "cpu"].map(stage);
    let server = Server::start(
        &fixture("tiny/llama"),
        &format!(
            "--stage-timeout 3 --kv-cache-tokens 1024 --split 2,1,2 --stage {gpu} --stage {cpu} --stage {other_cpu}"
        ),
    );
    let before = server.post(TEXT, request());
    drop(first);
    let after = server.post(TEXT, request());
    assert!(["choices", "system_fingerprint"].iter().all(|field| after[field] == before[field]), "{after}");
    assert_eq!(
        (server.stages("layers"), server.get("/cluster").1["answers_changed_in"].take()),
        (vec![json!([0, 2]), json!([2, 5])], Value::Null)
    );
    drop(third);
    let [across, moved] = [0; 2].map(|_| server.post(TEXT, request())["system_fingerprint"].take());
    assert_eq!(server.get("/cluster").1["answers_changed_in"], 3);
    assert!(across != before["system_fingerprint"] && moved != before["system_fingerprint"]);
    assert_eq!(server.get("/cluster").1["system_fingerprint"], moved);
}

#[test]
fn experts_go_to_the_host_when_nothing_else_fits_and_stay_there_until_they_are_let_back() {
    standin::needs_gpus!();
    let host = tempfile::tempdir().unwrap();
    let stage = |address: &str, memory: u64| {
        eventually("a free port", || std::net::UdpSocket::bind(address).ok());
        let flags = format!("--device cuda:0 --memory {memory}");
        let mut process = Process::start(&mut with_gpus(Process::stage_command(host.path(), address, &flags)));
        (process.logged("listening on "), process)
    };
    let serve = |flags: String| Server::start(&fixture("tiny/qwen3_moe"), &format!("--kv-cache-tokens 1024 {flags}"));
    let hosted = |server: &Server| -> Vec<Value> {
        server.stages("host_experts").iter().flat_map(|layers| list(layers).to_vec()).collect()
    };
    let answer = |server: &Server| {
        server.post(TEXT, request());
        let mut reply = server.post(TEXT, request());
        [reply["system_fingerprint"].take(), reply["choices"].take()]
    };
    // One layer's routed experts.
    let expert_bytes = 8 * 3 * 24 * 40 * 2;

    let ample = 600 << 20;
    let (address, _stage) = stage("127.0.0.1:0", ample);
    let by_hand = serve(format!("--stage {address} --host-experts 2"));
    assert_eq!(hosted(&by_hand), [0, 2]);
    let [planned, offered] = ["planned_bytes", "memory_bytes"]
        .map(|field| by_hand.get("/cluster/status").1["stages"][0][field].as_u64().unwrap());
    let with_host_experts = answer(&by_hand);

    // Each of these cards holds the model only if two layers' experts are elsewhere.
    let tight = ample - offered + (planned + expert_bytes / 2) * 10 / 9;
    let [(first, first_stage), (second, _second_stage)] = [0; 2].map(|_| stage("127.0.0.1:0", tight));
    let mut server = serve(format!("--stage-timeout 3 --stage {first} --stage {second}"));
    assert!(hosted(&server).is_empty());
    let without = answer(&server);
    assert_ne!(without[0], with_host_experts[0]);

    drop(first_stage);
    assert_eq!(answer(&server), with_host_experts);
    assert_eq!(server.get("/cluster").1["answers_changed_in"], 2);
    server.process.logged("for lack of GPU memory, the hosts' CPUs keep and run the routed experts of layers [0, 2]");
    let metric = |name: &str| server.metric(&format!("baton_stage_{name}{{stage=\"{second}\"}}")) as u64;
    assert_eq!([metric("host_expert_layers"), metric("planned_host_memory_bytes")], [2, 2 * expert_bytes]);
    let status = baton("status", &[&server.url]).output().unwrap().stdout;
    assert!(String::from_utf8_lossy(&status).contains("2 layers' experts in host memory"));

    let _back = stage(&first, tight);
    server.await_spare(&first, "idle");
    server.replan();
    server.await_stages(&[&first, &second]);
    assert_eq!(answer(&server), with_host_experts);
    assert_eq!(server.get("/cluster").1["answers_changed_in"], 2);

    assert!(baton("replan --any-device", &[&server.url]).output().unwrap().status.success());
    eventually("the experts' return", || hosted(&server).is_empty().then_some(()));
    assert_eq!(answer(&server), without);
    assert_eq!(server.get("/cluster").1["answers_changed_in"], 4);
}

#[test]
fn whatever_is_missing_is_named_in_one_line() {
    standin::needs_standin!();
    let refusal = |flags: &str, libraries: &[&str], variables: &[(&str, &str)]| {
        let (folder, mut command) = (
            tempfile::tempdir().unwrap(),
            with_standin(baton(
                &format!("run --max-tokens 1 --kv-cache-tokens 2048 --stage-timeout 60 {flags}"),
                &[&fixture("tiny/llama"), "Hi"],
            )),
        );
        libraries.iter().for_each(|name| {
            std::os::unix::fs::symlink(standin::folder().join(name), folder.path().join(name)).unwrap()
        });
        command.env("LD_LIBRARY_PATH", folder.path()).env("CUDA_HOME", folder.path()).envs(variables.iter().copied());
        let output = command.output().unwrap();
        assert!(output.status.code() == Some(1) && !stderr(&output).contains("panicked"), "{}", stderr(&output));
        stderr(&output).lines().find(|line| line.starts_with("error: ")).unwrap().to_owned()
    };
    let all = &standin::LIBRARIES;
    // A machine with NVIDIA's own libraries would find those in place of the ones that are left out.
    if !standin::is_real() && !baton_kernels::cuda::has_driver() {
        for (said, expected) in [
            (refusal("--device cuda:0", &[], &[]), "nvidia-driver package"),
            (refusal("", &all[..1], &[]), "cuda-nvrtc-13-0 package"),
            (refusal("--device cuda:0,1", &all[..2], &[]), "libnccl2 package"),
        ] {
            assert!(said.contains(expected), "{said}");
        }
    }
    for (said, expected) in [
        (refusal("", all, &[("BATON_CUDA_GRAPHS", "off")]), "BATON_CUDA_GRAPHS must be 0 (off) or 1 (on)"),
        (refusal("", all, &[("STANDIN_DRIVER", "12080")]), "pip install nvidia-cuda-nvrtc-cu12"),
        (refusal("--device cuda:0", all, &[("STANDIN_DRIVER", "11080")]), "only CUDA 11.8"),
        (refusal("--device cuda:0,1", all, &[("STANDIN_NCCL", "21805")]), "NCCL 2.19 or later"),
        (refusal("--device cuda:0 --host-experts all", all, &[]), "than the 0 that this model has"),
        (refusal("--device cuda:4", all, &[]), "there is no cuda:4"),
        (refusal("--device cuda:0", all, &[("STANDIN_CARDS", "75")]), "sm_80 (Ampere) or later"),
        (refusal("--device cuda:0", all, &[("STANDIN_CARDS", "990")]), "can't compile for sm_990"),
        (refusal("--device cuda:0,1,2", all, &[]), "any of [1, 2, 4]"),
        (refusal("--device cuda:0", all, &[("STANDIN_MEMORY_MIB", "512")]), "add stages or memory"),
        (
            refusal("--device cuda:0 --max-num-batched-tokens 8192", all, &[("STANDIN_LARGEST_MIB", "20")]),
            "cuda:0 is out of memory",
        ),
    ] {
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn kernels_are_cached_and_a_damaged_cache_is_made_again() {
    standin::needs_gpus!();
    let cache = tempfile::tempdir().unwrap();
    let files = || {
        let answer = with_gpus(baton(
            "run --device cuda:0 --kv-cache-tokens 1024 --max-tokens 2",
            &[&fixture("tiny/llama"), "Hi"],
        ))
        .env("BATON_CACHE", cache.path())
        .output()
        .unwrap();
        assert!(answer.status.success(), "{}", stderr(&answer));
        let mut files: Vec<_> = std::fs::read_dir(cache.path().join("kernels-1"))
            .unwrap()
            .flatten()
            .map(|file| (file.path(), file.metadata().unwrap()))
            .collect();
        files.sort_by_key(|(path, _)| path.clone());
        files.into_iter().map(|(path, about)| (path, about.len(), about.modified().unwrap())).collect::<Vec<_>>()
    };
    let first = files();
    std::fs::File::options().write(true).open(&first[0].0).unwrap().set_len(100).unwrap();
    let second = files();
    assert!(first.len() == 7 && second[0].1 == first[0].1 && second[1..] == first[1..], "{first:?} {second:?}");
}
