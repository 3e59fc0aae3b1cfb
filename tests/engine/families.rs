//! Each family against what transformers computed for the same checkpoint.

use baton_coordinator::scheduler::{Event, Job};
use baton_topology::TensorFile;
use baton_wire::{Quantization, Sampling, Token};

use crate::harness::{Device, Seen, Setup, fixture, run};

pub const FAMILIES: [&str; 31] = [
    "llama",
    "llama-biased",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen3_5-text",
    "qwen3_moe",
    "qwen3_5_moe",
    "glm4_moe",
    "deepseek_v3",
    "qwen3_moe-fp8",
    "glm4_moe-fp8",
    "deepseek_v3-fp8",
    "granitemoe",
    "smollm3",
    "gemma3",
    "mixtral",
    "phi3",
    "qwen3_next",
    "minimax_m2",
    "glm4_moe_lite",
    "kimi_k25",
    "deepseek_v32",
    "glm_moe_dsa",
    "gpt_oss",
    "gpt_oss-mxfp4",
    "gemma4",
    "gemma4-text",
    "deepseek_v4",
    "gemma4-shared",
];
/// What llama.cpp's tools made of such checkpoints.
pub const CONVERTED: [&str; 19] = [
    "quantised.gguf",
    "llama.gguf",
    "qwen3.gguf",
    "qwen3_moe.gguf",
    "qwen3_5.gguf",
    "qwen3_5_moe.gguf",
    "glm4_moe-00001-of-00003.gguf",
    "deepseek_v3.gguf",
    "mixtral.gguf",
    "phi3.gguf",
    "qwen3_next.gguf",
    "minimax_m2.gguf",
    "glm4_moe_lite.gguf",
    "deepseek_v32.gguf",
    "glm_moe_dsa.gguf",
    "gpt_oss-mxfp4.gguf",
    "gemma4.gguf",
    "deepseek_v4.gguf",
    "gemma4-shared.gguf",
];
pub const VOCAB: usize = 270;

/// The mean and the largest error over every token's log-probability at every position.
pub fn errors(setup: &Setup) -> (f64, f64) {
    let name = setup.model.file_name().unwrap().to_str().unwrap();
    // A GGUF file without references of its own has those of its checkpoint.
    let own = Some(setup.model.with_extension("")).filter(|folder| folder.is_dir());
    let folder = own.unwrap_or_else(|| fixture(name.trim_end_matches(".gguf").trim_end_matches("-00001-of-00003")));
    let expected: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let prompt: Vec<_> =
        expected["tokens"].as_array().unwrap().iter().map(|id| Token(id.as_u64().unwrap() as u32)).collect();
    let reference = TensorFile::open(&folder.join("logits.safetensors")).unwrap();
    let name = if setup.quantization == Quantization::None { "logits" } else { "quantised" };
    let reference = reference.tensor(name, &[prompt.len(), VOCAB]).unwrap();

    let sampling = Sampling { logprobs: Some(VOCAB as u32), ..Sampling::GREEDY };
    let job = Job { prompt: prompt.into(), max_tokens: 1, sampling, score_prompt: true, ..Job::default() };
    let events = run(setup, &[job], &[], 0, &mut Seen::default());
    let [Event::Started { prompt_scores, .. }, Event::Token { scored, .. }, _] = &events[0][..] else {
        panic!("{events:?}")
    };

    let mut errors = Vec::new();
    for (position, scored) in prompt_scores.iter().chain([scored]).enumerate() {
        let mut bytes = [0; 4 * VOCAB];
        reference.read_rows(position, &mut bytes).unwrap();
        let logits: Vec<_> = bytes.as_chunks().0.iter().map(|bytes| f64::from(f32::from_le_bytes(*bytes))).collect();
        let total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        errors
            .extend(scored.top.iter().map(|(token, got)| (f64::from(*got) - (logits[token.0 as usize] - total)).abs()));
    }
    assert_eq!(errors.len(), reference.rows * VOCAB);
    (errors.iter().sum::<f64>() / errors.len() as f64, errors.into_iter().fold(0.0, f64::max))
}

/// What is left is the rounding of keys and values to F16. For Q8_0, transformers was given the rounded weights.
#[test]
fn logits_match_transformers() {
    for family in FAMILIES {
        for (stages, quantization) in [(1, Quantization::None), (2, Quantization::None), (2, Quantization::Q8_0)] {
            let (mean, largest) = errors(&Setup { stages, quantization, ..Setup::plain(fixture(family)) });
            assert!(mean < 0.002 && largest < 0.03, "{family}, {quantization:?}: mean {mean}, largest {largest}");
        }
    }
}

#[test]
fn gguf_files_match_transformers_whole_split_and_sharded() {
    for model in CONVERTED {
        for (stages, shards) in [(1, 1), (2, 2)] {
            let (mean, largest) =
                errors(&Setup { stages, shards, device: Device::ReferenceCpu, ..Setup::plain(fixture(model)) });
            assert!(mean < 0.002 && largest < 0.03, "{model}, {stages} stages: mean {mean}, largest {largest}");
        }
    }
}

#[test]
fn k_quants_lose_little_by_rounding_their_inputs_to_eight_bits() {
    let (mean, largest) = errors(&Setup { stages: 2, ..Setup::plain(fixture("quantised.gguf")) });
    assert!(mean < 0.025 && largest < 0.2, "mean {mean}, largest {largest}");
}
