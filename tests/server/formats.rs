//! Models as people have them: GGUF files, and folders that other programs and editors have written.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::*;
use crate::startup::refused;

/// The tokens of a text and of a chat, and the answer to the chat.
fn behaviour(model: &str, flags: &str, expected: &Value) -> [Value; 3] {
    let server = Server::start(model, flags);
    let chat = json!({"messages": expected["messages"], "max_tokens": 6, "temperature": 0, "ignore_eos": true});
    [
        server.post("/tokenize", json!({"prompt": expected["text"]}))["tokens"].take(),
        server.post("/tokenize", json!({"messages": expected["messages"]}))["tokens"].take(),
        server.post(CHAT, chat)["choices"][0]["message"]["content"].take(),
    ]
}

#[test]
fn a_gguf_model_serves_as_its_checkpoint_does() {
    let expected = read_json(fixture("tiny/glm4_moe/expected.json"));
    let want = behaviour(&fixture("tiny/glm4_moe"), "--stages 1 --speculate off", &expected);
    assert_eq!([&want[0], &want[1]], [&expected["text_tokens"], &expected["chat_tokens"]]);
    // Any part stands for them all, and this flag is refused unless the head is found.
    assert_eq!(behaviour(&fixture("gguf/glm4_moe-00002-of-00003.gguf"), "--stages 2 --speculate mtp", &expected), want);
}

#[test]
fn a_quantised_gguf_model_has_its_sentencepiece_tokenizer_and_one_answer() {
    let (model, expected) = (fixture("gguf/quantised.gguf"), read_json(fixture("gguf/quantised/expected.json")));
    let want = behaviour(&model, "--stages 1", &expected);
    assert_eq!([&want[0], &want[1]], [&expected["text_tokens"], &expected["chat_tokens"]]);
    assert_eq!(behaviour(&model, "--stages 2", &expected), want);
}

#[test]
fn stages_without_the_file_fetch_their_tensors_and_a_head_file_still_fits() {
    let request = || json!({"prompt": "the the", "max_tokens": 8, "temperature": 0, "ignore_eos": true, "logprobs": 1});
    let want = Server::start(&fixture("gguf/llama.gguf"), "--speculate off").post(TEXT, request());
    let hosts = [(); 3].map(|()| tempfile::tempdir().unwrap());
    fs::copy(fixture("gguf/llama.gguf"), hosts[0].path().join("blob")).unwrap();
    let stages = [1, 2].map(|host| Process::stage_in(hosts[host].path(), ""));
    let flags = format!(
        "--stage {} --stage {} --speculate mtp --mtp-head {}",
        stages[0].1,
        stages[1].1,
        fixture("tiny/llama/mtp.safetensors")
    );
    let server =
        Server::listening(Server::command(&format!("{OWN_FOLDER}/blob"), &flags).current_dir(&hosts[0])).ready();
    assert_eq!(server.post(TEXT, request())["choices"], want["choices"]);
}

#[test]
fn damaged_gguf_models_are_refused_by_file_and_cause() {
    let (folder, names) =
        (tempfile::tempdir().unwrap(), [1, 2, 3].map(|part| format!("glm4_moe-0000{part}-of-00003.gguf")));
    let (path, bytes) =
        (|name: &str| folder.path().join(name), |name: &str| fs::read(fixture(&format!("gguf/{name}"))).unwrap());
    names.iter().for_each(|name| fs::write(path(name), bytes(name)).unwrap());
    let (serve, whole) = (|path: &Path| Server::command(path.to_str().unwrap(), ""), bytes(&names[1]));
    // The dimensions follow the name and their count.
    let (mut reshaped, name) = (whole.clone(), b"ffn_down_exps.weight");
    let dimensions = whole.windows(name.len()).position(|window| window == name).unwrap() + name.len() + 4;
    reshaped[dimensions..dimensions + 16].rotate_left(8);
    for (content, words) in [
        (&whole[..whole.len() - 100], "-00002-of-00003.gguf cannot be read (it is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "-00002-of-00003.gguf is not supported; run `git lfs pull`"),
        (&bytes(&names[2]), "-00002-of-00003.gguf is part 3 of 3"),
        (&reshaped, "ffn_down_exps.weight in glm4_moe-00002-of-00003.gguf has shape [8, 24, 40], not [8, 40, 24]"),
    ] {
        fs::write(path(&names[1]), content).unwrap();
        refused(&mut serve(folder.path()), words);
    }
    fs::remove_file(path(&names[1])).unwrap();
    refused(&mut serve(&path(&names[0])), &format!("has no {}", names[1]));
    fs::rename(path(&names[0]), path("renamed.gguf")).unwrap();
    refused(&mut serve(&path("renamed.gguf")), "part 1 of 3");
    refused(&mut serve(folder.path()), "several models");
    refused(&mut serve(fixture("types.gguf").as_ref()), "architecture \"none\"");
}

#[test]
fn damaged_checkpoints_are_refused_by_file_and_cause() {
    let serve = |folder: &tempfile::TempDir| Server::command(folder.path().to_str().unwrap(), "");
    let blocks = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}});
    refused(&mut serve(&altered("tiny/deepseek_v3-fp8", blocks)), "weight_scale_inv in model.safetensors has shape");
    refused(&mut serve(&altered("tiny/qwen3", json!({"quantization_config": {"quant_method": "gptq"}}))), "gptq");
    for file in ["model.safetensors", "tokenizer.json"] {
        let folder = altered("tiny/qwen3", json!({}));
        fs::write(folder.path().join(file), "version https://git-lfs.github.com/spec/v1\noid sha256:0\n").unwrap();
        refused(&mut serve(&folder), &format!("{file} is not supported; run `git lfs pull`"));
    }
}

#[test]
fn files_load_the_same_however_they_were_saved() {
    let expected = read_json(fixture("tiny/qwen3_moe/expected.json"));
    let want = behaviour(&fixture("tiny/qwen3_moe"), "", &expected);
    let old_keys = json!({
        "rope_parameters": null, "rope_theta": 100, "dtype": null, "torch_dtype": "bfloat16",
        "rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 128},
        "num_local_experts": null, "num_experts": 8,
    });
    let folder = altered("tiny/qwen3_moe", old_keys);
    let path = |name: &str| folder.path().join(name);
    let template = fs::read_to_string(path("chat_template.jinja")).unwrap();
    for name in
        ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"]
    {
        fs::write(path(name), format!("\u{feff}{}", fs::read_to_string(path(name)).unwrap().replace('\n', "\r\n")))
            .unwrap();
    }
    assert_eq!(behaviour(folder.path().to_str().unwrap(), "", &expected), want);

    // With the template among the tokenizer's settings, as Windows PowerShell would write them.
    fs::remove_file(path("chat_template.jinja")).unwrap();
    let settings =
        merged(read_json(fixture("tiny/qwen3_moe/tokenizer_config.json")), json!({"chat_template": template}));
    let wide: Vec<_> = format!("\u{feff}{settings}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(path("tokenizer_config.json"), wide).unwrap();
    assert_eq!(behaviour(folder.path().to_str().unwrap(), "", &expected), want);
}
