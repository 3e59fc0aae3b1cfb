//! Requests of the shapes that agents send. `tests/clients` runs the open-source ones themselves.

use serde_json::{Value, json};

use crate::chat::{favour, said, talker};
use crate::harness::*;
use crate::prompts::prompt;

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

/// Has the tiny model call `name` with `arguments`, as if of its own accord.
fn calling(name: &str, arguments: Value) -> Value {
    let text = format!("So <tool_call>{}</tool_call>", json!({"name": name, "arguments": arguments}));
    json!({"guided_choice": [text], "logit_bias": favour("S", 100)})
}

/// Asserts that `ask` gives the prompt of the chat completion `like`: the score of what follows depends on all of it.
#[track_caller]
fn assert_prompt(server: &Server, path: &str, ask: Value, like: Value) {
    let sure = json!({"confidence": true, "max_tokens": 1, "tool_choice": if path == MESSAGES { json!({"type": "auto"}) } else { json!("auto") }});
    let want =
        server.post(CHAT, merged(like, json!({"confidence": true, "max_tokens": 1})))["choices"][0]["confidence"]
            .take();
    assert!(want["tokens"][0]["entropy"].is_number());
    assert_eq!(server.post(path, merged(sure, ask))["confidence"], want);
}

fn function(name: &str, schema: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "description": "", "parameters": schema}})
}

fn call(id: &str, name: &str, arguments: Value) -> Value {
    json!({"id": id, "function": {"name": name, "arguments": arguments}})
}

#[test]
fn limits_are_ceilings_and_hints_are_taken() {
    let server = Server::start(&fixture("tiny/llama"), "--max-model-len 48");
    let hints = json!({"ignore_eos": true, "stop": "", "verbosity": "low", "n": 1.0, "top_k": 5.0, "prediction": {"content": "a"}});
    for (path, field, limit) in [(CHAT, "messages", "max_tokens"), (RESPONSES, "input", "max_output_tokens")] {
        for most in [json!(32000), json!(-1), json!(u64::MAX), json!(1e30)] {
            let reply = server.post(path, merged(hints.clone(), json!({field: user("Hi"), limit: most})));
            assert_eq!(reply["usage"]["total_tokens"], 48);
        }
    }
    let reply = server.post(TEXT, merged(hints, json!({"prompt": [5.0, 6.0], "max_tokens": 8.0, "seed": 1.0})));
    assert_eq!(reply["usage"]["completion_tokens"], 8);
    assert_eq!(server.refusal(TEXT, json!({"prompt": "Hi", "max_tokens": 8.5})), "max_tokens");

    let full = server.call(MESSAGES, &[], Some(&json!({"messages": user("x".repeat(48)), "max_tokens": 32000})));
    assert!(full.body()["error"]["message"].as_str().unwrap().starts_with("prompt is too long: "), "{}", full.body());
    let (_, mut cut) = server.send("/tokenize", r#"{"prompt": "a\ud83e"}"#);
    assert_eq!(cut.read_json::<Value>().unwrap(), server.post("/tokenize", json!({"prompt": "a\u{fffd}"})));
}

#[test]
fn claude_code_s_requests_are_taken_and_share_their_prefix() {
    let (_model, server) = talker(&[], "");
    let (text, cached) = (|text: &str| json!({"type": "text", "text": text}), json!({"type": "ephemeral"}));
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}});
    let schema = json!({"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "propertyNames": {"type": "string"}});
    let result = |id: &str, content: Value| json!({"type": "tool_result", "tool_use_id": id, "content": content});
    let ask = |nonce: &str| {
        json!({
            "system": [text(&format!("x-anthropic-billing-header: cc_version=2.1.300; cch={nonce};")), merged(text("Be brief."), json!({"cache_control": cached}))],
            "tools": [{"name": "Read", "input_schema": schema, "defer_loading": true}, {"type": "web_search_20250305", "name": "web_search"}],
            "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "metadata": {"user_id": "u"}, "stop_sequences": [""],
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "messages": [
                {"role": "user", "content": [image, {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}]},
                {"role": "system", "content": "Agents: none"},
                {"role": "assistant", "content": [
                    {"type": "redacted_thinking", "data": "A"}, {"type": "thinking", "thinking": "Hm", "signature": ""},
                    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
                    {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"type": "web_search_result", "title": "W", "encrypted_content": "A"}]},
                    {"type": "tool_use", "id": "t", "name": "Read", "input": {}},
                ]},
                {"role": "user", "content": [text("Go on"), result("t", json!([image, {"type": "tool_reference", "tool_name": "Read"}]))]},
            ],
        })
    };
    let note = "[image left out: this model reads only text]";
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": format!("{note}\nT\nD")},
        {"role": "system", "content": "Agents: none"},
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [call("s", "web_search", json!({"query": "q"}))]},
        {"role": "tool", "content": r#"{"type":"web_search_result","title":"W"}"#},
        {"role": "assistant", "tool_calls": [call("t", "Read", json!({}))]},
        {"role": "tool", "content": format!("{note}\nThe tool Read can now be called.")},
        {"role": "user", "content": "Go on"},
    ]);
    let like = json!({"messages": messages, "tools": [function("Read", schema.clone())], "reasoning_effort": "high", "cache_salt": "a"});
    assert_prompt(&server, MESSAGES, ask("1a2b3"), like);
    let usage = server.post("/v1/messages?beta=true", merged(ask("4c5d6"), json!({"max_tokens": 1})))["usage"].take();
    assert!(
        usage["input_tokens"].as_u64() <= Some(16) && usage["cache_read_input_tokens"].as_u64() > Some(500),
        "{usage}"
    );
    assert_eq!(server.metric("baton_request_adjustments_total{kind=\"tool_left_out\"}"), 2.0);
}

#[test]
fn every_item_of_a_response_s_history_is_taken() {
    let (_model, server) = talker(&[], "");
    let tool = |name: &str| json!({"type": "function", "name": name, "parameters": {}});
    let group = json!({"type": "namespace", "name": "files", "description": "", "tools": [tool("read")]});
    let input = json!([
        {"type": "additional_tools", "role": "developer", "tools": [tool("first"), tool("gone")]},
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"type": "message", "role": "user", "content": "Hi"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "content": null, "encrypted_content": "A"},
        {"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "q"}},
        {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "q"}},
        {"type": "tool_search_output", "call_id": "s", "tools": [group]},
        {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": "gone"}]}},
        {"type": "function_call", "call_id": "a", "namespace": "files", "name": "read", "arguments": "{\"path\": \"a"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+a"},
        {"type": "local_shell_call", "call_id": "c", "action": {"command": ["ls"]}},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
        {"type": "shell_call_output", "call_id": "c", "output": [{"type": "log", "stdout": "a"}]},
        {"type": "mcp_list_tools", "id": "m", "server_label": "l", "tools": []},
    ]);
    let calls = [
        ("files.read", json!({"path": "a"})),
        ("patch", json!({"input": "+a"})),
        ("local_shell", json!({"command": ["ls"]})),
    ];
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [call("w", "web_search", json!({"query": "q"}))]},
        {"role": "tool", "content": "completed"},
        {"role": "assistant", "tool_calls": [call("s", "tool_search", json!({"query": "q"}))]},
        {"role": "tool", "content": r#"These tools can now be called: ["files"]"#},
        {"role": "assistant", "tool_calls": calls.map(|(name, arguments)| call("a", name, arguments))},
        {"role": "tool", "content": "[image left out: this model reads only text]"},
        {"role": "tool", "content": "Done"},
        {"role": "tool", "content": r#"{"type":"log","stdout":"a"}"#},
    ]);
    let ask = json!({
        "input": input, "tools": [{"type": "web_search"}, {"type": "tool_search"}], "store": true, "truncation": "auto",
        "text": {"verbosity": "low"}, "include": ["web_search_call.action.sources"],
    });
    let like =
        json!({"messages": messages, "tools": [function("first", json!({})), function("files.read", json!({}))]});
    assert_prompt(&server, RESPONSES, ask, like);
    assert_eq!(server.refusal(RESPONSES, json!({"input": [{"type": "item_reference", "id": "a"}]})), "input[0]");
    let misspelt = json!([{"type": "mesage", "role": "user", "content": "Hi"}]);
    assert_eq!(server.refusal(RESPONSES, json!({"input": misspelt})), "input[0]");
    let hosted = json!({"input": "Hi", "tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}});
    assert_eq!(server.refusal(RESPONSES, hosted), "tool_choice");
}

#[test]
fn calls_come_back_as_the_kind_of_tool_that_was_offered() {
    let (_model, server) = talker(&[], "");
    let patch = json!({"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}});
    let group = json!({"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}, patch]});
    let tools = json!([group, {"type": "shell"}, {"type": "tool_search", "execution": "client"}]);
    for (name, arguments, want) in [
        (
            "files.read",
            json!({}),
            json!({"type": "function_call", "namespace": "files", "name": "read", "arguments": "{}"}),
        ),
        (
            "patch",
            json!({"input": "a\n\"b"}),
            json!({"type": "custom_tool_call", "namespace": "files", "name": "patch", "input": "a\n\"b"}),
        ),
        ("shell", json!({"commands": ["ls"]}), json!({"type": "shell_call", "action": {"commands": ["ls"]}})),
        (
            "tool_search",
            json!({"query": "q"}),
            json!({"type": "tool_search_call", "execution": "client", "arguments": {"query": "q"}}),
        ),
    ] {
        let ask = merged(calling(name, arguments), json!({"input": "Hi", "tools": tools}));
        let events: Vec<Value> = server.events(RESPONSES, ask.clone()).map(|event| event.parse().unwrap()).collect();
        let done = events.iter().rfind(|event| event["type"] == "response.output_item.done").unwrap();
        for item in [&done["item"], &server.post(RESPONSES, ask)["output"][1]] {
            assert!(*item == merged(item.clone(), want.clone()) && item["call_id"].is_string(), "{item}");
        }
    }
    let format = json!({"type": "grammar", "grammar": {"syntax": "regex", "definition": "yes|yep"}});
    let custom = json!({"type": "custom", "custom": {"name": "vote", "format": format}});
    let ask = json!({"messages": user("Hi"), "tools": [custom], "tool_choice": custom, "logit_bias": favour("p", 100)});
    let message = server.post(CHAT, ask.clone())["choices"][0]["message"].take();
    assert_eq!(message["tool_calls"][0]["custom"], json!({"name": "vote", "input": "yep"}));
    let streamed = server.chunks(CHAT, ask).pop().unwrap()["choices"][0]["delta"]["tool_calls"][0].take();
    assert_eq!(streamed["custom"], message["tool_calls"][0]["custom"]);
    assert!(
        prompt(&server, json!({"messages": [message]})).contains(r#"{"name": "vote", "arguments": {"input": "yep"}}"#)
    );
    assert_eq!(server.metric("baton_tool_calls_total"), 10.0);
}

#[test]
fn only_allowed_tools_are_called() {
    let (_model, server) = talker(&[], "");
    let tools = ["a", "b", "c"].map(|name| function(name, json!({"additionalProperties": false})));
    let allowing = |mode: &str, name: &str| {
        let allowed = json!({"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]});
        json!({"messages": user("Hi"), "tools": tools, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}})
    };
    let forced =
        merged(allowing("required", "b"), json!({"logit_bias": favour("ac", 100), "parallel_tool_calls": false}));
    assert_eq!(said(&server, forced)[2], json!([["b", {}]]));
    let tried = |name| said(&server, merged(allowing("auto", "b"), calling(name, json!({}))))[2].take();
    assert_eq!([tried("a"), tried("b")], [json!([]), json!([["b", {}]])]);
    assert_eq!(server.refusal(CHAT, allowing("auto", "d")), "tool_choice");

    let flat = ["a", "b"].map(|name| json!({"type": "function", "name": name}));
    let choice = json!({"type": "allowed_tools", "mode": "required", "tools": [flat[1], {"type": "web_search"}]});
    let ask = json!({"input": "Hi", "tools": flat, "tool_choice": choice, "logit_bias": favour("a", 100), "parallel_tool_calls": false});
    assert_eq!(server.post(RESPONSES, ask)["output"][0]["name"], "b");
}

#[test]
fn a_schema_keyword_fails_only_a_strict_tool() {
    let (_model, server) = talker(&[], "");
    let ask = |odd: &Value, strict: bool| {
        let schema =
            json!({"properties": {"a": {"const": 1}, "b": odd}, "required": ["a"], "additionalProperties": false});
        let tool = json!({"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}});
        json!({"messages": user("Hi"), "tools": [tool], "tool_choice": {"name": "f"}, "logit_bias": favour("}", 100)})
    };
    for odd in [
        json!({"type": "string", "pattern": "^(?!-)[a-z-]+$"}),
        json!({"type": "array", "uniqueItems": true}),
        json!({"$ref": "other.json"}),
        json!({"type": "int", "required": true}),
        json!({"type": "string", "format": "path", "description": "x".repeat(20), "not": {"const": "a"}}),
    ] {
        assert_eq!(said(&server, ask(&odd, false))[2], json!([["f", {"a": 1}]]), "{odd}");
        assert_eq!(server.refusal(CHAT, ask(&odd, true)), "tools");
    }
}

#[test]
fn a_cut_off_call_can_be_sent_back_in_every_dialect() {
    let (_model, server) = talker(&[], "");
    let schema = json!({"properties": {"a": {"type": "string", "minLength": 300}}, "required": ["a"]});
    let ask = json!({"tools": [function("save", schema)], "tool_choice": "required", "max_tokens": 70, "logit_bias": merged(favour("x", 100), favour("\":", 50))});
    let mut message =
        server.post(CHAT, merged(ask.clone(), json!({"messages": user("Hi")})))["choices"][0]["message"].take();
    let cut = message["tool_calls"][0]["function"]["arguments"].clone();
    assert!(cut.as_str().unwrap().ends_with("xxx"), "{cut}");
    assert!(prompt(&server, json!({"messages": [message]})).contains("xxx\"}}"));
    message["tool_calls"][0]["function"]["arguments"] = "{\"a\": b}".into();
    assert!(prompt(&server, json!({"messages": [message]})).contains(r#"{\"a\": b}"#));

    let output = server.post(RESPONSES, merged(ask.clone(), json!({"input": "Hi"})))["output"].take();
    assert_eq!([&output[0]["status"], &output[0]["arguments"]], [&json!("incomplete"), &cut]);
    server.post(RESPONSES, json!({"input": output, "max_tokens": 1}));
    let content =
        server.post(MESSAGES, merged(ask, json!({"messages": user("Hi"), "tool_choice": {"type": "any"}})))["content"]
            .take();
    server.post(MESSAGES, json!({"messages": [{"role": "assistant", "content": content}], "max_tokens": 1}));
}

#[test]
fn a_stream_opens_at_once_and_has_events_while_the_pipeline_is_paused() {
    let (stage, address) = Process::stage("127.0.0.1:0", "");
    let server = Server::start(&fixture("tiny/llama"), &format!("--stage {address} --recovery-timeout 300"));
    drop(stage);
    let ask = json!({"messages": user("Hi"), "input": "Hi", "regex": "ok"});
    let mut chats = [json!({}), json!({"stream_options": {"include_usage": true}})].map(|more| {
        server.events(CHAT, merged(ask.clone(), more)).map(|event| event.parse::<Value>().unwrap_or_default())
    });
    let kind = |event: String| event.parse::<Value>().unwrap()["type"].take();
    let mut streams = [MESSAGES, RESPONSES].map(|path| server.events(path, ask.clone()).map(kind));
    let openings = streams.each_mut().map(|events| Value::from_iter(events.take(3)));
    let chunks = chats.each_mut().map(|chunks| chunks.next().unwrap()["choices"].take());
    let _stage = Process::stage(&address, "");
    assert_eq!(openings[0], json!(["message_start", "ping", "ping"]));
    assert_eq!(openings[1], json!(["response.created", "response.in_progress", "response.in_progress"]));
    assert_eq!([&chunks[0][0]["delta"]["content"], &chunks[1]], [&json!(""), &json!([])]);
    assert_eq!(streams.map(|events| events.last().unwrap()), ["message_stop", "response.completed"]);
    let text = server.send(MESSAGES, &merged(ask, json!({"stream": true})).to_string()).1.read_to_string().unwrap();
    assert!(text.starts_with("event: message_start\ndata: "), "{text}");
}

#[test]
fn another_tokenizer_s_ids_get_an_error_that_says_what_to_set() {
    let server = Server::start(&fixture("tiny/llama"), "");
    let embed = |ids: Value, more: Value| {
        server.call("/v1/embeddings", &[], Some(&merged(json!({"input": [ids], "encoding_format": "base64"}), more)))
    };
    let tokens = |text: &str| server.post("/tokenize", json!({"prompt": text}))["tokens"].take();
    let letters = Value::from_iter(["t", "h", "e"].map(|letter| tokens(letter)[0].take()));
    for ids in [json!([9906, 1917]), letters.clone()] {
        let reply = embed(ids, json!({}));
        assert!(reply.status() == 400 && reply.body().to_string().contains("check_embedding_ctx_length=False"));
    }
    assert_eq!(embed(tokens("the café</s> is open"), json!({})).status(), 200);
    assert_eq!(embed(letters, json!({"add_special_tokens": false})).status(), 200);
}
