//! The messages of `mlx.grpc.engine.MlxEngine`, with the names and numbers that the SMG gateway uses.

use std::collections::BTreeMap;

use prost::{Message, Oneof};

/// Stands for every message that has no fields.
#[derive(Message)]
pub struct Empty {}

#[derive(Message)]
pub struct GenerateRequest {
    #[prost(string, tag = "1")]
    pub request_id: String,
    #[prost(oneof = "Input", tags = "2, 3")]
    pub input: Option<Input>,
    #[prost(message, optional, tag = "4")]
    pub sampling_params: Option<SamplingParams>,
    #[prost(bool, tag = "5")]
    pub stream: bool,
}

#[derive(Oneof)]
pub enum Input {
    #[prost(message, tag = "2")]
    Tokenized(TokenizedInput),
    #[prost(string, tag = "3")]
    Text(String),
}

#[derive(Message)]
pub struct TokenizedInput {
    #[prost(uint32, repeated, tag = "2")]
    pub input_ids: Vec<u32>,
}

#[derive(Message)]
pub struct SamplingParams {
    #[prost(float, optional, tag = "1")]
    pub temperature: Option<f32>,
    #[prost(float, tag = "2")]
    pub top_p: f32,
    #[prost(uint32, tag = "3")]
    pub top_k: u32,
    #[prost(float, tag = "4")]
    pub min_p: f32,
    #[prost(float, tag = "5")]
    pub repetition_penalty: f32,
    #[prost(float, tag = "6")]
    pub frequency_penalty: f32,
    #[prost(float, tag = "7")]
    pub presence_penalty: f32,
    #[prost(btree_map = "int32, float", tag = "8")]
    pub logit_bias: BTreeMap<i32, f32>,
    #[prost(uint32, optional, tag = "9")]
    pub max_tokens: Option<u32>,
    #[prost(uint32, repeated, tag = "10")]
    pub stop_token_ids: Vec<u32>,
    #[prost(bool, tag = "11")]
    pub ignore_eos: bool,
    #[prost(int32, optional, tag = "12")]
    pub logprobs: Option<i32>,
    #[prost(int32, optional, tag = "13")]
    pub seed: Option<i32>,
}

/// It has one of the two.
#[derive(Message)]
pub struct GenerateResponse {
    #[prost(message, optional, tag = "1")]
    pub chunk: Option<GenerateStreamChunk>,
    #[prost(message, optional, tag = "2")]
    pub complete: Option<GenerateComplete>,
}

#[derive(Message)]
pub struct GenerateStreamChunk {
    #[prost(uint32, repeated, tag = "1")]
    pub token_ids: Vec<u32>,
    #[prost(uint32, tag = "2")]
    pub prompt_tokens: u32,
    #[prost(uint32, tag = "3")]
    pub completion_tokens: u32,
    #[prost(uint32, tag = "4")]
    pub cached_tokens: u32,
    #[prost(message, optional, tag = "5")]
    pub output_logprobs: Option<OutputLogProbs>,
}

#[derive(Message)]
pub struct GenerateComplete {
    #[prost(uint32, repeated, tag = "1")]
    pub output_ids: Vec<u32>,
    #[prost(string, tag = "2")]
    pub finish_reason: String,
    #[prost(uint32, tag = "3")]
    pub prompt_tokens: u32,
    #[prost(uint32, tag = "4")]
    pub completion_tokens: u32,
    #[prost(uint32, tag = "5")]
    pub cached_tokens: u32,
    #[prost(message, optional, tag = "6")]
    pub output_logprobs: Option<OutputLogProbs>,
    #[prost(uint32, optional, tag = "8")]
    pub matched_stop_token_id: Option<u32>,
}

#[derive(Message)]
pub struct OutputLogProbs {
    #[prost(float, repeated, tag = "1")]
    pub token_logprobs: Vec<f32>,
    #[prost(uint32, repeated, tag = "2")]
    pub token_ids: Vec<u32>,
    #[prost(message, repeated, tag = "3")]
    pub top_logprobs: Vec<TopLogProbs>,
}

#[derive(Message)]
pub struct TopLogProbs {
    #[prost(float, repeated, tag = "1")]
    pub values: Vec<f32>,
    #[prost(uint32, repeated, tag = "2")]
    pub token_ids: Vec<u32>,
}

#[derive(Message)]
pub struct HealthCheckResponse {
    #[prost(bool, tag = "1")]
    pub healthy: bool,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Message)]
pub struct AbortRequest {
    #[prost(string, repeated, tag = "1")]
    pub request_ids: Vec<String>,
}

#[derive(Message)]
pub struct GetModelInfoResponse {
    #[prost(string, tag = "1")]
    pub model_path: String,
    #[prost(bool, tag = "2")]
    pub is_generation: bool,
    #[prost(uint32, tag = "3")]
    pub max_context_length: u32,
    #[prost(uint32, tag = "4")]
    pub vocab_size: u32,
    #[prost(string, tag = "5")]
    pub served_model_name: String,
    #[prost(string, tag = "6")]
    pub model_type: String,
    #[prost(string, repeated, tag = "7")]
    pub architectures: Vec<String>,
    #[prost(uint32, repeated, tag = "8")]
    pub eos_token_ids: Vec<u32>,
    #[prost(uint32, tag = "9")]
    pub pad_token_id: u32,
    #[prost(uint32, tag = "10")]
    pub bos_token_id: u32,
    #[prost(uint32, tag = "11")]
    pub max_req_input_len: u32,
}

#[derive(Message)]
pub struct GetServerInfoResponse {
    #[prost(string, tag = "1")]
    pub server_type: String,
    #[prost(uint32, tag = "2")]
    pub active_requests: u32,
    #[prost(double, tag = "3")]
    pub uptime_seconds: f64,
}

#[derive(Message)]
pub struct GetTokenizerChunk {
    #[prost(bytes = "vec", tag = "1")]
    pub data: Vec<u8>,
    #[prost(string, tag = "2")]
    pub sha256: String,
}
