//! API keys, what each may see of the prefix cache, and CORS.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn keys_guard_all_but_the_probes_and_each_has_its_own_cache() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}# The team's\r\n\r\n third \r\n").unwrap();
    let mut command = Server::command(&fixture("tiny/llama"), "--stages 2");
    command.env("BATON_API_KEY", "first,second").arg("--api-key-file").arg(file.path());
    let server = Server::listening(&mut command).ready();
    let status = |path: &str, header: (&str, &str)| server.call(path, &[header], None).status().as_u16();
    for path in ["/v1/models", "/cluster", "/cluster/status", "/metrics", "/openapi.json"] {
        let right = [("authorization", "Bearer first"), ("authorization", "bearer third"), ("x-api-key", "second")];
        let wrong = [
            ("authorization", "Bearer firs"),
            ("authorization", "first"),
            ("x-api-key", "# The team's"),
            ("x-api-key", ""),
        ];
        assert_eq!(
            (right.map(|it| status(path, it)), wrong.map(|it| status(path, it))),
            ([200; 3], [401; 4]),
            "{path}"
        );
    }
    assert_eq!(["/health", "/live", "/nothing"].map(|path| server.get(path).0), [200, 200, 401]);
    for path in [TEXT, "/tokenize", "/cluster/replan"] {
        assert_eq!(server.send(path, r#"{"prompt": "Hi"}"#).0, 401);
    }
    assert_eq!(server.call("/v1/messages", &[], Some(&json!({}))).body()["error"]["type"], "authentication_error");

    let cached = |(key, salt): (&str, Option<&str>)| {
        let ask = json!({"prompt": "x".repeat(40), "max_tokens": 1, "cache_salt": salt});
        server.call(TEXT, &[("x-api-key", key)], Some(&ask)).body()["usage"]["prompt_tokens_details"]["cached_tokens"]
            .clone()
    };
    let callers = [("first", None), ("second", None), ("first", Some("a")), ("second", Some("a"))];
    assert_eq!((callers.map(cached), callers.map(cached)), ([0; 4].map(Value::from), [32; 4].map(Value::from)));
}

#[test]
fn a_server_whose_key_is_blank_does_not_start() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (flag, value) in [("--api-key", "a,,b"), ("--api-key-file", file.path().to_str().unwrap())] {
        let output = Server::command(&fixture("tiny/llama"), "").args([flag, value]).output().unwrap();
        assert!(!output.status.success() && stderr(&output).contains(flag), "{}", stderr(&output));
    }
}

#[test]
fn only_the_origins_that_were_named_may_read_replies() {
    let allowed = |server: &Server, origin: &str| {
        let preflight = server.agent.options(format!("{}{CHAT}", server.url)).header("origin", origin);
        let preflight = preflight.header("access-control-request-method", "POST").call().unwrap();
        let refusal = server.call("/v1/models", &[("origin", origin)], None);
        [preflight.headers(), refusal.headers()].map(|headers| headers.contains_key("access-control-allow-origin"))
    };
    let server = Server::start(&fixture("tiny/llama"), "--api-key k --allowed-origins https://a.example");
    assert_eq!((allowed(&server, "https://a.example"), allowed(&server, "https://b.example")), ([true; 2], [false; 2]));
    assert_eq!(allowed(&Server::start(&fixture("tiny/llama"), ""), "https://a.example"), [false; 2]);
}
