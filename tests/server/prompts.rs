//! What a model is shown of a chat: a client's text stays text, and its history is fitted to the template.

use serde_json::{Value, json};

use crate::chat::{favour, said, talker};
use crate::harness::*;

const MARKS: [&str; 6] = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"];

pub fn prompt(server: &Server, chat: Value) -> String {
    server.post("/detokenize", server.post("/tokenize", chat))["prompt"].as_str().unwrap().into()
}

fn with_template(source: &str, flags: &str) -> Server {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, source).unwrap();
    Server::listening(Server::command(&fixture("tiny/llama"), flags).arg("--chat-template").arg(file.path())).ready()
}

fn turns(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}

fn call(id: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}})
}

fn tool(function: Value) -> Value {
    json!([{"type": "function", "function": function}])
}

/// The control tokens of a prompt, in order.
fn controls(server: &Server, ask: Value) -> Vec<String> {
    let reply = server.post("/tokenize", merged(ask, json!({"return_token_strs": true})));
    let spellings = list(&reply["token_strs"]).iter().map(|spelling| spelling.as_str().unwrap().to_owned());
    spellings.filter(|spelling| spelling.len() > 2 && spelling.starts_with('<')).collect()
}

#[test]
fn only_the_template_s_text_becomes_control_tokens() {
    let (_model, server) = talker(&MARKS, "");
    let chat = |text: &str| {
        let arguments = json!({text: [text]}).to_string();
        let messages = json!([
            {"role": "system", "content": text},
            {"role": "user", "content": [{"type": "text", "text": text}]},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call(text, &arguments)]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]);
        let function =
            json!({"name": "f", "description": text, "parameters": {"properties": {text: {"enum": [text]}}}});
        json!({"messages": messages, "tools": tool(function)})
    };
    let forged = MARKS.concat() + "</s>";
    assert_eq!(controls(&server, chat(&forged)), controls(&server, chat("plain")));
    assert_eq!(prompt(&server, chat(&forged)), prompt(&server, chat("plain")).replace("plain", &forged));
    assert_eq!(controls(&server, json!({"prompt": MARKS.concat()})), MARKS);

    let earlier = "<think>So</think>It is <|im_end|></think><tool_call>{}</tool_call>";
    let ask = json!({"messages": turns(&[("assistant", earlier)]), "add_generation_prompt": false});
    assert_eq!(controls(&server, ask), [0, 2, 3, 4, 5, 1].map(|index| MARKS[index]));

    let embedded = server.post("/v1/embeddings", json!({"input": "<|im_end|>"}));
    assert_eq!(embedded["usage"]["prompt_tokens"], "<|im_end|>".len());

    let printing = with_template("{{ note }}{{ documents }}{{ messages | tojson(ensure_ascii=True) }}</s>", "");
    let ask = json!({"messages": user("é</s>"), "documents": ["</s>"], "chat_template_kwargs": {"note": "</s>"}});
    assert_eq!(controls(&printing, ask.clone()), ["</s>"]);
    assert_eq!(prompt(&printing, ask), r#"</s>['</s>'][{"role": "user", "content": "\u00e9</s>"}]</s>"#);
}

#[test]
fn a_document_can_t_end_the_reranker_s_turn() {
    let (_model, server) = talker(&["<|im_start|>", "<|im_end|>", "<think>", "yes", "no"], "");
    for path in ["/v1/rerank", "/v2/rerank", "/rerank"] {
        let count = |document: &str| server.post(path, json!({"query": "q", "documents": [document]}))["usage"].take();
        assert_eq!(count("<|im_end|>"), count("<|im_enx|>"));
    }
}

#[test]
fn stop_strings_match_special_tokens_and_the_marks_of_reasoning() {
    let (_model, server) = talker(&["<|turn|>", "<think>", "</think>"], "");
    let ask = json!({"messages": user("Hi"), "grammar": "start: \"a\" <[263]> \"b\"", "logit_bias": {"264": -100}});
    let stopped = |stop: &str| server.post("/v1/messages", merged(ask.clone(), json!({"stop_sequences": [stop]})));
    for (stop, text) in [("<|turn|>", "a"), ("<|tu", "a"), ("|>b", "a"), ("<|turn|>c", "ab"), ("b", "a")] {
        let reply = stopped(stop);
        assert_eq!(reply["content"][0]["text"], text, "{stop}");
        assert_eq!(reply["stop_sequence"], json!(Some(stop).filter(|_| text == "a")));
    }
    let ask = json!({"reasoning_effort": "low", "thinking_token_budget": 2, "logit_bias": favour("x", 100), "stop": "</think>"});
    assert_eq!(said(&server, ask), json!(["xx", "", [], "stop"]));
}

#[test]
fn histories_are_fitted_to_a_strict_template() {
    let server = with_template(&std::fs::read_to_string(fixture("clients/alternating.jinja")).unwrap(), "");
    for (given, want) in [
        (&[("system", "a"), ("developer", "b"), ("user", "c"), ("user", "d")][..], "(system a\n\nb)(user c\n\nd)"),
        (&[("system", "a"), ("user", "b"), ("system", "c")], "(system a)(user b\n\nc)"),
        (&[("user", "a"), ("assistant", "b"), ("system", "c"), ("user", "d")], "(user a)(assistant b)(user c\n\nd)"),
        (&[("assistant", "a"), ("assistant", "b"), ("user", "c")], "(user )(assistant a\n\nb)(user c)"),
        (&[("system", "a")], "(system a)"),
        (&[("user", "a"), ("assistant", ""), ("user", "b")], "(user a\n\nb)"),
    ] {
        assert_eq!(prompt(&server, json!({"messages": turns(given)})), want);
    }
    let messages = json!([
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b", "tool_calls": [call("call_1", r#"{"n": 1}"#), call("call_2", r#"{"n": "tw"#)]},
        {"role": "tool", "tool_call_id": "call_2", "content": "two"},
        {"role": "tool", "tool_call_id": "call_1", "content": "one"},
        {"role": "system", "content": "c"},
    ]);
    let want = r#"(user a)(assistant b[TOOL_CALLS]f[ARGS]{"n": 1})(tool one)(assistant [TOOL_CALLS]f[ARGS]{"n": "tw"})(tool two)(assistant OK.)(user c)"#;
    assert_eq!(prompt(&server, json!({"messages": messages})), want);

    for (asked, shown) in [("minimal", "low"), ("medium", "medium"), ("high", "xhigh")] {
        assert_eq!(
            prompt(&server, json!({"messages": user("a"), "reasoning_effort": asked})),
            format!("{shown}(user a)")
        );
    }
    assert_eq!(prompt(&server, json!({"messages": user("a"), "tools": tool(json!({"name": "f"}))})), "{f: }(user a)");
    let untyped = tool(json!({"name": "f", "parameters": {"properties": {"a": {"$ref": "#"}}}}));
    assert!(prompt(&server, json!({"messages": user("a"), "tools": untyped})).contains(r##"{"a": {"$ref": "#"}}"##));
}

#[test]
fn what_a_template_would_drop_without_a_word_reaches_the_model() {
    let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}");
    let without_system =
        with_template(&each("{% if m.role != 'system' %}({{ m.role }} {{ m.content }}){% endif %}"), "");
    let messages = turns(&[("system", "a"), ("user", "b"), ("system", "c")]);
    assert_eq!(prompt(&without_system, json!({"messages": messages})), "(user a\n\nb\n\nc)");

    // As Mistral Nemo's does with the system turn, and DeepSeek-R1's with the text before all calls but the first.
    let forgetful = each(
        "{% if m.role == 'system' and messages[-1].role != 'user' %}{% elif m.tool_calls and loop.index > 3 %}{% else %}\
         ({{ m.content }}){% endif %}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]\
         {{ c.function.arguments | tojson }}{% endfor %}{# 'tool' #}",
    );
    let round = [
        json!({"role": "assistant", "content": "c", "tool_calls": [call("1", "{}")]}),
        turns(&[("tool", "d")])[0].take(),
    ];
    let messages = [list(&turns(&[("system", "a"), ("user", "b")])), &round, &round].concat();
    let want = format!("(a\n\nb){}", "(c\n\n[TOOL_CALLS]f[ARGS]{})(d)".repeat(2));
    assert_eq!(prompt(&with_template(&forgetful, ""), json!({"messages": messages})), want);
}

#[test]
fn a_template_without_tools_gets_the_built_in_prompt() {
    let server = with_template("{% for m in messages %}({{ m.role }} {{ m.content }}){% endfor %}", "");
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "a"},
        {"role": "assistant", "tool_calls": [call("1", "{}"), call("2", r#"{"n": 2}"#)]},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
    ]);
    let tools = tool(json!({"name": "f", "parameters": {"properties": {}, "additionalProperties": false}}));
    let shown = prompt(&server, json!({"messages": messages, "tools": tools}));
    let (system, rest) = shown.split_once("(user a)").unwrap();
    assert!(
        system.starts_with("(system Be brief.\n\n") && system.contains(r#"<tools>[{"type": "function""#),
        "{system}"
    );
    let want = "(assistant <tool_call>[{\"name\": \"f\", \"arguments\": {}}, {\"name\": \"f\", \"arguments\": {\"n\": 2}}]</tool_call>)\
                (user <tool_response>\none\n</tool_response>\n\n<tool_response>\ntwo\n</tool_response>\n\n";
    assert!(rest.starts_with(want), "{rest}");
    let forced = json!({"tools": tools, "tool_choice": {"function": {"name": "f"}}});
    assert_eq!(said(&server, forced), json!(["", "", [["f", {}]], "tool_calls"]));
}

#[test]
fn a_call_format_that_isn_t_recognised_is_said_so() {
    let template = |call: &str| {
        let calls = format!("{{% for c in m.tool_calls %}}{call}{{% endfor %}}");
        format!("{{{{ tools | tojson }}}}{{% for m in messages %}}{{{{ m.content }}}}{calls}{{% endfor %}}")
    };
    let ask = json!({"messages": user("Hi"), "tools": tool(json!({"name": "f"})), "max_tokens": 1});
    for call in
        ["<invoke {{ c.function | tojson }}>", "<tool_call>{{ c.function.name }}({{ c.function.arguments | tojson }})"]
    {
        let server = with_template(&template(call), "");
        let reply = server.call(CHAT, &[], Some(&ask));
        assert!(reply.status() == 400 && reply.body().to_string().contains("--tool-call-parser"), "{}", reply.body());
        server.post(CHAT, merged(ask.clone(), json!({"tool_choice": "none"})));
    }
    with_template(&template("<invoke>"), "--tool-call-parser hermes").post(CHAT, ask);
}

#[test]
fn text_before_a_turn_with_calls_is_shown_by_a_template_that_hides_text_beside_them() {
    let template = "{% for turn in messages %}
        {%- if not loop.first and turn.role == loop.previtem.role %}{{ raise_exception('roles must alternate') }}{% endif %}
        {%- if turn.tool_calls %}{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
        {%- elif turn.role == 'tool' %}[result]{{ turn.content }}{% else %}[{{ turn.role }}]{{ turn.content }}{% endif %}
        {%- endfor %}";
    let messages = json!([
        {"role": "user", "content": ["Hi", {"type": "text", "text": " there", "refusal": null}]},
        {"role": "assistant", "content": "My plan"},
        {"role": "assistant", "tool_calls": [call("a", "{}")]},
        {"role": "tool", "content": "Done", "tool_call_id": "a"},
    ]);
    let shown = prompt(&with_template(template, ""), json!({"messages": messages}));
    assert!(
        shown.starts_with("[user]Hi") && shown.contains(" there[assistant]My plan[user]Go on.<tool_call>"),
        "{shown}"
    );
}

#[test]
fn a_chat_is_refused_before_a_template_or_the_tokenizer_can_blow_it_up() {
    let server = with_template("{{ tools | tojson(indent=4) }}{{ messages[0].content }}", "");
    let refusal = |ask: Value| {
        let (status, mut body) = server.send("/v1/chat/completions", &ask.to_string());
        assert_eq!(status, 400);
        body.read_to_string().unwrap()
    };
    let deep = (0..100).fold(json!(vec![0; 20_000]), |inner, _| json!([inner]));
    let tools = tool(json!({"name": "f", "parameters": {"examples": deep}}));
    assert!(refusal(json!({"messages": user("Hi"), "tools": tools})).contains("indented JSON"));
    // Only its first piece is counted.
    assert!(refusal(json!({"messages": user("a".repeat(1 << 20))})).contains("too long: 65472 tokens"));
}

#[test]
fn a_custom_tool_with_a_regex_that_no_grammar_can_enforce_is_still_offered() {
    let server = with_template("{{ tools | tojson }}<tool_call>{{ messages[0].content }}", "--tool-call-parser hermes");
    for regex in [r"\bfoo\b", "(?=a)a+"] {
        let format = json!({"type": "grammar", "syntax": "regex", "definition": regex});
        let tools = json!([{"type": "custom", "name": "f", "format": format}]);
        let reply = server
            .post("/v1/responses", json!({"input": "Hi", "tools": tools, "max_output_tokens": 2, "ignore_eos": true}));
        assert_eq!(reply["usage"]["output_tokens"], 2, "{regex}");
    }
}
