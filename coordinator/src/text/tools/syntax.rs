//! How the beginning of a call is recognised in each format. It takes more than a grammar would write.

use std::sync::LazyLock;

use regex::Regex;

use super::pairs::{self, Tags};
use super::{DEEPSEEK_CALL, DEEPSEEK_CALLS, DEEPSEEK_SEPARATOR, ToolFormat};

/// How a call's arguments are written.
#[derive(Clone, Copy)]
pub enum CallBody {
    Json,
    /// JSON, within an object that also has the name.
    Enveloped,
    Pairs(&'static Tags),
}

pub struct Syntax {
    pub openers: &'static [&'static str],
    /// From an opener to the arguments, which begin at the group `body` if there is one.
    pub heads: Vec<(Regex, CallBody)>,
    /// What may stand between an opener and an envelope, if the format has envelopes.
    pub before_envelope: Option<Regex>,
    /// Where a call is likely, an envelope needs no opener.
    pub takes_bare: bool,
    /// Dropped after a call.
    pub fillers: &'static [&'static str],
    /// How a model says that it makes no call.
    pub empty_list: Option<Regex>,
}

pub fn syntax(format: ToolFormat) -> &'static Syntax {
    const NAME: &str = r"(?<name>[\w.:-]{1,128})";
    static ALL: LazyLock<[Syntax; 4]> = LazyLock::new(|| {
        let regex = |pattern: String| Regex::new(&format!("^{pattern}")).expect("a fixed pattern");
        let syntax = |openers, lead: Option<&str>, others: Vec<(String, CallBody)>, takes_bare, fillers| {
            let named = format!(r#"\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"{NAME}"\s*,\s*"#);
            let envelope = |lead| format!(r#"{lead}{named}"(?:arguments|parameters)"\s*:\s*(?<body>\{{)"#);
            let heads = lead.map(|lead| (envelope(lead), CallBody::Enveloped)).into_iter().chain(others);
            let heads = heads.map(|(pattern, body)| (regex(pattern), body)).collect();
            let before_envelope = lead.map(|lead| regex(format!(r"{lead}\{{")));
            Syntax { openers, heads, before_envelope, takes_bare, fillers, empty_list: None }
        };
        let tagged = vec![
            (format!(r"<tool_call>\s*<function={NAME}>"), CallBody::Pairs(&pairs::QWEN)),
            (format!(r"<tool_call>\s*{NAME}\s*(?<body><arg_key>|</tool_call>)"), CallBody::Pairs(&pairs::GLM)),
        ];
        let mistral = format!(r"\[TOOL_CALLS\]\s*{NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?<body>\{{)");
        let deepseek =
            [format!(r"function{DEEPSEEK_SEPARATOR}{NAME}\s*```json"), format!("{NAME}{DEEPSEEK_SEPARATOR}")].map(
                |head| {
                    (format!(r"(?:{}\s*)?{}{head}\s*(?<body>\{{)", DEEPSEEK_CALLS[0], DEEPSEEK_CALL[0]), CallBody::Json)
                },
            );
        [
            Syntax {
                empty_list: Some(regex(r"<tool_call>\s*\[\s*\]\s*</tool_call>".into())),
                ..syntax(
                    &["<tool_call>"],
                    Some(r"(?:<tool_call>\s*\[?\s*)?"),
                    tagged,
                    true,
                    &["</tool_call>", ",", "]"],
                )
            },
            syntax(&["<|python_tag|>"], Some(r"(?:<\|python_tag\|>\s*)?"), Vec::new(), true, &[";", ","]),
            syntax(
                &["[TOOL_CALLS]"],
                Some(r"(?:\[TOOL_CALLS\]\s*\[?\s*)?"),
                vec![(mistral, CallBody::Json)],
                true,
                &[",", "]"],
            ),
            syntax(
                &[DEEPSEEK_CALLS[0], DEEPSEEK_CALL[0]],
                None,
                deepseek.into(),
                false,
                &["```", DEEPSEEK_CALL[1], DEEPSEEK_CALLS[1]],
            ),
        ]
    });
    &ALL[match format {
        ToolFormat::Hermes | ToolFormat::SmolLm2 => 0,
        ToolFormat::Llama => 1,
        ToolFormat::Mistral | ToolFormat::MistralArgs => 2,
        ToolFormat::DeepSeek | ToolFormat::DeepSeek31 => 3,
    }]
}
