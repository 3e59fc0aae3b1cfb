//! The way in for requests: it checks and tokenizes them, and queues a job for each choice.

use std::sync::Arc;
use std::time::Instant;

use baton_wire::{Sampling, Token};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use crate::answer::Answer;
use crate::monitor::Record;
use crate::pipeline::{Command, Model, Reply, StageStatus, Status, Supervisor};
use crate::scheduler::Job;
use crate::{Cluster, Prompt, Refusal, Request};

/// Choices that may wait beyond those that can run.
const MAX_WAITING: usize = 2048;

/// Log-probabilities that a request with several choices may ask for, since its reply is held in memory.
const MAX_SCORES: usize = 1_000_000;

/// Tokenizing takes about a hundred times the text's size in memory, so only a few prompts do it at once.
const TOKENIZERS: usize = 2;

#[derive(Clone)]
pub struct Engine {
    model: Arc<Model>,
    status: watch::Receiver<Status>,
    pub(crate) record: Record,
    commands: mpsc::Sender<Command>,
    places: Arc<Semaphore>,
    tokenizers: Arc<Semaphore>,
}

impl Engine {
    /// Nothing happens until the supervisor is run.
    pub fn new(model: Model, cluster: Cluster) -> (Self, Supervisor) {
        let (places, model) = (model.options.max_sequences + MAX_WAITING, Arc::new(model));
        let (commands, queue) = mpsc::channel(places);
        let supervisor = Supervisor::new(model.clone(), cluster, queue);
        let (places, tokenizers) = (Arc::new(Semaphore::new(places)), Arc::new(Semaphore::new(TOKENIZERS)));
        (
            Self { model, status: supervisor.status(), record: supervisor.record(), commands, places, tokenizers },
            supervisor,
        )
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// Whether the model has a chat template, working or not.
    pub fn can_chat(&self) -> bool {
        self.model.text.has_template()
    }

    /// Waits until the pipeline is ready, or until it isn't.
    pub async fn readiness(&self, ready: bool) {
        self.until(|status| status.not_ready.is_none() == ready).await;
    }

    pub async fn until(&self, holds: impl FnMut(&Status) -> bool) {
        if self.status.clone().wait_for(holds).await.is_err() {
            std::future::pending().await
        }
    }

    /// Begins to change to the best plan over all the stages there are, and returns it.
    pub async fn replan(&self, keep_answers: bool) -> Result<Vec<StageStatus>, Refusal> {
        let (answer, answered) = oneshot::channel();
        self.commands.try_send(Command::Replan { keep_answers, answer }).map_err(|_| Refusal::Overloaded)?;
        answered.await.unwrap_or(Err("the server is shutting down".into())).map_err(Refusal::Unavailable)
    }

    /// Turns new requests away, and returns once the others have ended.
    pub async fn drain(&self) {
        _ = self.commands.send(Command::Drain).await;
        self.until(|status| status.is_refusing).await;
        _ = self.places.acquire_many((self.model.options.max_sequences + MAX_WAITING) as u32).await;
    }

    /// One answer for each choice, prompt by prompt. Dropping an answer ends its work on every stage.
    pub async fn submit(&self, mut request: Request) -> Result<Vec<Answer>, Refusal> {
        let arrival = Instant::now();
        request.check()?;
        if let Status { is_refusing: true, not_ready, .. } = &*self.status.borrow() {
            return Err(Refusal::Unavailable(not_ready.clone().unwrap_or_default()));
        }
        let timeout = request.timeout.into_iter().chain(self.model.options.request_timeout).min();
        let deadline = timeout.and_then(|timeout| arrival.checked_add(timeout));
        let choices = (request.prompts.len() * request.n) as u32;
        let mut places = self.places.clone().try_acquire_many_owned(choices).map_err(|_| Refusal::Overloaded)?;
        let context = self.status.borrow().max_model_len;
        let (model, prompts) = (self.model.clone(), std::mem::take(&mut request.prompts));
        let turn = self.tokenizers.clone().acquire_owned().await;
        let tokenize = move || {
            let _turn = turn;
            let tokenize = |prompt| Ok((tokenize(&model, &prompt, context)?, prompt));
            prompts.into_iter().map(tokenize).collect::<Result<Vec<_>, Refusal>>()
        };
        let prompts = tokio::task::spawn_blocking(tokenize)
            .await
            .map_err(|_| Refusal::Internal("the tokenizer failed".into()))??;

        let Request { temperature, top_k, top_p, logprobs, .. } = request;
        let (top_p, mut scores) = (top_p.max(f32::MIN_POSITIVE), 0);
        let stop_tokens: Arc<[Token]> =
            if request.ignore_eos { [].into() } else { self.model.text.end_tokens().into() };
        let (mut jobs, mut answers) = (Vec::new(), Vec::new());
        for (tokens, prompt) in prompts {
            let max_tokens = answer_length(tokens.len(), request.max_tokens, context)?;
            let scored_tokens = request.n * (max_tokens + if request.echo { tokens.len() } else { 0 });
            scores += logprobs.map_or(0, |alternatives| scored_tokens * (alternatives as usize + 1));
            if choices > 1 && scores > MAX_SCORES {
                let problem =
                    format!("choices times tokens times alternatives may be {MAX_SCORES} at most; split the request");
                return Err(Refusal::invalid("logprobs", problem));
            }
            // Prompts that shared a drawn seed would share their noise, and equal ones their answer.
            let seed = request.seed.unwrap_or_else(rand::random);
            for choice in 0..request.n {
                let sampling = Sampling { temperature, top_k, top_p, seed: seed.wrapping_add(choice as u64), logprobs };
                let score_prompt = request.echo && logprobs.is_some();
                // Room for every token, the events on either side, and a failure.
                let (reply, events) = mpsc::channel(max_tokens + 3);
                answers.push(Answer::new(
                    self.model.clone(),
                    &request,
                    &prompt,
                    tokens.clone(),
                    events,
                    places.split(1),
                    arrival,
                ));
                jobs.push((
                    Job {
                        prompt: tokens.clone(),
                        max_tokens,
                        sampling,
                        stop_tokens: stop_tokens.clone(),
                        score_prompt,
                    },
                    Reply { events: reply, deadline, steps: None },
                ));
            }
        }
        self.commands.try_send(Command::Submit(jobs)).map_err(|_| Refusal::Overloaded)?;
        Ok(answers)
    }
}

fn tokenize(model: &Model, prompt: &Prompt, context: usize) -> Result<Arc<[Token]>, Refusal> {
    let tokens = match prompt {
        Prompt::Tokens(tokens) => tokens.clone(),
        Prompt::Text(text) => model.text.encode(text, true, context)?,
        // A template writes the special tokens itself.
        Prompt::Chat { messages, variables } => {
            model.text.encode(&model.text.render(messages, variables)?, false, context)?
        }
    };
    let vocab = model.config.vocab;
    match tokens.iter().find(|token| token.0 as usize >= vocab) {
        Some(token) => {
            Err(Refusal::invalid("prompt", format!("token {} is outside the vocabulary of {vocab}", token.0)))
        }
        None if tokens.is_empty() => Err(Refusal::invalid("prompt", "must have at least one token")),
        None => Ok(tokens.into()),
    }
}

fn answer_length(prompt: usize, wanted: Option<usize>, context: usize) -> Result<usize, Refusal> {
    let length = wanted.unwrap_or(context.saturating_sub(prompt).max(1));
    if prompt.saturating_add(length) > context {
        return Err(Refusal::TooLong(format!(
            "this model's maximum context length is {context} tokens, but the prompt has {prompt} and the answer may \
             have {length}; shorten the prompt or lower max_tokens"
        )));
    }
    Ok(length)
}
