//! Starting `baton`, and talking to it.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

pub const TEXT: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
pub const KEY: &str = "the cluster key that these tests share";

/// Each process finds its working folder here, so one path can lead to different files as it would on different hosts.
pub const OWN_FOLDER: &str = "/proc/self/cwd";

pub fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// One part of what transformers gives for the tests of the client APIs.
pub fn expected(part: &str) -> Value {
    read_json(fixture("clients/expected.json"))[part].take()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

pub fn numbers(value: &Value) -> Vec<f64> {
    list(value).iter().map(|number| number.as_f64().unwrap()).collect()
}

#[track_caller]
pub fn assert_close(got: &[f64], want: &[f64], limit: f64) {
    let is_close = got.len() == want.len() && got.iter().zip(want).all(|(got, want)| (got - want).abs() <= limit);
    assert!(is_close, "{got:?} is not within {limit} of {want:?}");
}

/// A copy of a tiny checkpoint with changes to its config.
pub fn altered(name: &str, changes: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(fixture(name)).unwrap().flatten().filter(|entry| entry.path().is_file()) {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let config = folder.path().join("config.json");
    std::fs::write(&config, merged(read_json(&config), changes).to_string()).unwrap();
    folder
}

pub fn merged(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

pub fn user(content: impl Into<Value>) -> Value {
    json!([{"role": "user", "content": content.into()}])
}

/// `baton` with the words of `flags`, then `paths`, which may have spaces in them.
pub fn baton(flags: &str, paths: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_baton"));
    command.args(flags.split_whitespace()).args(paths).stdin(Stdio::null()).env("BATON_CLUSTER_KEY", KEY);
    command.env_remove("RUST_LOG").env_remove("BATON_API_KEY").env_remove("BATON_ADMIN_KEY").env("BATON_DEVICE", "cpu");
    command.env("XDG_CONFIG_HOME", env!("CARGO_TARGET_TMPDIR")).env("XDG_STATE_HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

/// The deadline only turns a hang into a failure.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(300);
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn signal(name: &str, pid: &Value) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status().unwrap().success());
}

/// The flag that names these stages.
pub fn listed(addresses: &[String]) -> String {
    format!("--stage {}", addresses.join(","))
}

/// Killed when dropped.
pub struct Process {
    pub child: Child,
    log: Arc<Mutex<String>>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (log, lines) = (Arc::new(Mutex::new(String::new())), BufReader::new(child.stderr.take().unwrap()).lines());
        let writer = log.clone();
        std::thread::spawn(move || {
            lines.map_while(Result::ok).for_each(|line| *writer.lock().unwrap() += &(line + "\n"))
        });
        Self { child, log }
    }

    /// A stage on a host whose working folder and cache are in `host`.
    pub fn stage_command(host: &Path, address: &str, flags: &str) -> Command {
        let mut command = baton(&format!("stage --threads 1 --unmeasured --listen {address} {flags}"), &[]);
        command.current_dir(host).env("BATON_CACHE", host.join("cache"));
        command
    }

    /// A stage on `address`, and the address that it got.
    pub fn stage(address: &str, flags: &str) -> (Self, String) {
        // A stage that was killed just now may not have let go of it yet.
        eventually("a free port", || std::net::UdpSocket::bind(address).ok());
        Self::listening(Self::stage_command(Path::new(env!("CARGO_TARGET_TMPDIR")), address, flags))
    }

    /// Stages with these flags, and their addresses.
    pub fn stages(flags: &[&str]) -> (Vec<Self>, Vec<String>) {
        flags.iter().map(|flags| Self::stage("127.0.0.1:0", flags)).unzip()
    }

    pub fn pid(&self) -> Value {
        self.child.id().into()
    }

    pub fn stage_in(host: &Path, flags: &str) -> (Self, String) {
        Self::listening(Self::stage_command(host, "127.0.0.1:0", flags))
    }

    pub fn listening(mut command: Command) -> (Self, String) {
        let mut stage = Self::start(&mut command);
        let address = stage.logged("listening on ");
        (stage, address)
    }

    /// All of it so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Waits for `text` in the log, and returns the word after it.
    pub fn logged(&mut self, text: &str) -> String {
        eventually(text, || {
            let log = self.log.lock().unwrap().clone();
            assert!(self.child.try_wait().unwrap().is_none(), "it ended: {log}");
            Some(log.split_once(text)?.1.split_whitespace().next().unwrap_or_default().to_owned())
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "--- the log of process {}:\n{}",
                self.child.id(),
                self.log.lock().map_or(String::new(), |log| log.clone())
            );
        }
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub struct Server {
    pub process: Process,
    pub url: String,
    pub agent: ureq::Agent,
}

impl Server {
    /// Tests share few cores, so unless `flags` say otherwise a stage may be silent for long, or slow.
    pub fn command(model: &str, flags: &str) -> Command {
        let timeout = if flags.contains("--stage-timeout") { "" } else { "--stage-timeout 60" };
        let rebalance = if flags.contains("-rebalance") { "" } else { "--no-rebalance" };
        baton(&format!("serve --port 0 {timeout} {rebalance} {flags}"), &[model])
    }

    pub fn listening(command: &mut Command) -> Self {
        let mut process = Process::start(command);
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .timeout_global(Some(Duration::from_secs(300)));
        Self { url: process.logged("listening on "), process, agent: config.build().into() }
    }

    pub fn ready(mut self) -> Self {
        self.process.logged("ready: ");
        self
    }

    pub fn start(model: &str, flags: &str) -> Self {
        Self::listening(&mut Self::command(model, flags)).ready()
    }

    pub fn get(&self, path: &str) -> (u16, Value) {
        let mut reply = self.agent.get(format!("{}{path}", self.url)).call().unwrap();
        (reply.status().as_u16(), reply.body_mut().read_json().unwrap())
    }

    pub fn await_health(&self, status: u16) {
        eventually("its health", || (self.get("/health").0 == status).then_some(()));
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = self.agent.get(format!("{}/metrics", self.url)).call().unwrap().body_mut().read_to_string().unwrap();
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
            .unwrap_or_else(|| panic!("no {name} in {text}"))
    }

    /// One field of every stage.
    pub fn stages(&self, field: &str) -> Vec<Value> {
        self.get("/cluster").1["stages"].as_array().unwrap().iter().map(|stage| stage[field].clone()).collect()
    }

    pub fn send(&self, path: &str, body: &str) -> (u16, ureq::Body) {
        let reply = self.agent.post(format!("{}{path}", self.url)).content_type("application/json").send(body).unwrap();
        (reply.status().as_u16(), reply.into_body())
    }

    /// A POST if there is a body, and otherwise a GET. A reply that isn't JSON is null.
    pub fn call(&self, path: &str, headers: &[(&str, &str)], body: Option<&Value>) -> ureq::http::Response<Value> {
        let request = ureq::http::Request::builder().method(if body.is_some() { "POST" } else { "GET" });
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let request = request.uri(format!("{}{path}", self.url)).body(body.map_or(String::new(), Value::to_string));
        self.agent.run(request.unwrap()).unwrap().map(|mut body| body.read_json().unwrap_or_default())
    }

    /// Greedy unless `body` says otherwise.
    pub fn post(&self, path: &str, body: Value) -> Value {
        let (status, mut reply) = self.send(path, &merged(json!({"temperature": 0}), body).to_string());
        let reply = reply.read_json().unwrap();
        assert_eq!(status, 200, "{reply}");
        reply
    }

    /// The field that a request's 400 names.
    pub fn refusal(&self, path: &str, body: Value) -> Value {
        let reply = self.call(path, &[], Some(&body));
        assert_eq!(reply.status(), 400, "{}", reply.body());
        reply.into_body()["error"]["param"].take()
    }

    pub fn text(&self, body: Value) -> String {
        self.post(TEXT, body)["choices"][0]["text"].as_str().unwrap().into()
    }

    /// The data of each event, as it arrives.
    pub fn events(&self, path: &str, body: Value) -> impl Iterator<Item = String> + use<> {
        let (status, reply) = self.send(path, &merged(json!({"temperature": 0, "stream": true}), body).to_string());
        assert_eq!(status, 200);
        BufReader::new(reply.into_reader())
            .lines()
            .filter_map(|line| Some(line.unwrap().strip_prefix("data: ")?.to_owned()))
    }

    pub fn chunks(&self, path: &str, body: Value) -> Vec<Value> {
        let mut events: Vec<_> = self.events(path, body).collect();
        assert_eq!(events.pop().unwrap(), "[DONE]");
        events.iter().map(|event| serde_json::from_str(event).unwrap()).collect()
    }

    pub fn streamed_text(&self, body: Value) -> String {
        self.chunks(TEXT, body).iter().map(|chunk| chunk["choices"][0]["text"].as_str().unwrap()).collect()
    }
}
