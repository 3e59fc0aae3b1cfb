//! The way in for requests: it checks and tokenizes them, and queues a job for each choice.

use std::sync::{Arc, PoisonError};
use std::time::Instant;

use baton_wire::{Labels, Sampling, Token};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use crate::answer::Answer;
use crate::monitor::Record;
use crate::pipeline::{Command, Model, Reply, StageStatus, Status, Supervisor};
use crate::prepare::{self, prepare};
use crate::scheduler::Job;
use crate::{Cluster, Prompt, Refusal, Request};

/// Choices that may wait beyond those that can run.
const MAX_WAITING: usize = 2048;

/// Log-probabilities that a request with several choices may ask for, since its reply is held in memory.
const MAX_SCORES: usize = 1_000_000;

/// Tokenizing takes about a hundred times the text's size in memory, so only a few prompts do it at once.
const TOKENIZERS: usize = 2;

/// Grammars that are tried at once. They take turns of their own, so that a slow one holds up no plain request.
const TRIALS: usize = 2;

#[derive(Clone)]
pub struct Engine {
    pub(crate) model: Arc<Model>,
    status: watch::Receiver<Status>,
    pub(crate) record: Record,
    commands: mpsc::Sender<Command>,
    places: Arc<Semaphore>,
    tokenizers: Arc<Semaphore>,
    trials: Arc<Semaphore>,
}

impl Engine {
    /// Nothing happens until the supervisor is run.
    pub fn new(model: Model, cluster: Cluster) -> (Self, Supervisor) {
        let (places, model) = (model.options.max_sequences + MAX_WAITING, Arc::new(model));
        let (commands, queue) = mpsc::channel(places);
        let supervisor = Supervisor::new(model.clone(), cluster, queue);
        let (places, tokenizers) = (Arc::new(Semaphore::new(places)), Arc::new(Semaphore::new(TOKENIZERS)));
        let trials = Arc::new(Semaphore::new(TRIALS));
        (
            Self {
                model,
                status: supervisor.status(),
                record: supervisor.record(),
                commands,
                places,
                tokenizers,
                trials,
            },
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

    /// Running or waiting.
    pub(crate) fn choices_in_hand(&self) -> usize {
        self.model.options.max_sequences + MAX_WAITING - self.places.available_permits()
    }

    /// For work on text, which may take too long for a thread that serves clients.
    pub(crate) async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Model) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.in_turn(&self.tokenizers, work).await
    }

    async fn in_turn<T: Send + 'static>(
        &self,
        turns: &Arc<Semaphore>,
        work: impl FnOnce(&Model) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (model, turn) = (self.model.clone(), turns.clone().acquire_owned().await);
        let work = move || {
            let _turn = turn;
            work(&model)
        };
        tokio::task::spawn_blocking(work).await.map_err(|_| Refusal::Internal("the tokenizer failed".into()))?
    }

    /// The tokens that a prompt would be run as, even if they don't fit the context.
    pub(crate) async fn tokenize(&self, prompt: Prompt) -> Result<Vec<Token>, Refusal> {
        self.off_thread(move |model| Ok(prepare::tokenize(model, &prompt, usize::MAX)?.0)).await
    }

    /// One answer for each choice, prompt by prompt. Dropping an answer ends its work on every stage.
    pub async fn submit(&self, mut request: Request) -> Result<Vec<Answer>, Refusal> {
        let arrival = Instant::now();
        request.sampler = request.sampler.or(&self.model.text.defaults);
        request.check(self.model.config.vocab)?;
        if let Status { is_refusing: true, not_ready, .. } = &*self.status.borrow() {
            return Err(Refusal::Unavailable(not_ready.clone().unwrap_or_default()));
        }
        let timeout = request.timeout.into_iter().chain(self.model.options.request_timeout).min();
        let deadline = timeout.and_then(|timeout| arrival.checked_add(timeout));
        let (n, choices) = (request.choices(), request.prompts.len() * request.choices());
        let mut places = self.places.clone().try_acquire_many_owned(choices as u32).map_err(|_| Refusal::Overloaded)?;
        let (context, prompts) = (self.status.borrow().max_model_len, std::mem::take(&mut request.prompts));
        let (mut prompts, request) =
            self.off_thread(move |model| Ok((prepare(model, &request, prompts, context)?, request))).await?;
        if prompts.iter().any(|prepared| prepared.untried.is_some()) {
            prompts = self.in_turn(&self.trials, move |model| prepare::try_grammars(model, prompts)).await?;
        }

        let Request { caller, sampler, logprobs, signals, .. } = &request;
        let (stop_tokens, mut scores): (Arc<[Token]>, _) = (sampler.stop_tokens(&self.model.text).into(), 0);
        let is_timed = caller
            .trace
            .as_ref()
            .is_some_and(|trace| trace.lock().unwrap_or_else(PoisonError::into_inner).needs_laps());
        let (mut jobs, mut answers) = (Vec::new(), Vec::new());
        for prepared in prompts {
            let length = prepared.tokens.len();
            let max_tokens = answer_length(length, request.max_tokens, context)?;
            let scored_tokens = n * (max_tokens + if request.echo { length } else { 0 });
            scores += logprobs.map_or(0, |alternatives| scored_tokens * (alternatives as usize + 1));
            if choices > 1 && scores > MAX_SCORES {
                let problem =
                    format!("choices times tokens times alternatives may be {MAX_SCORES} at most; split the request");
                return Err(Refusal::invalid("logprobs", problem));
            }
            // A margin needs the two likeliest tokens.
            let alternatives = (*logprobs).max(signals.map(|_| 2));
            // Prompts that shared a drawn seed would share their noise, and equal ones their answer.
            let sampling = Sampling { logprobs: alternatives, entropy: signals.is_some(), ..sampler.sampling() };
            let job = Job {
                prompt: prepared.tokens.clone(),
                max_tokens,
                sampling,
                stop_tokens: stop_tokens.clone(),
                score_prompt: request.echo && logprobs.is_some(),
                brief: prepared.brief.clone(),
                lexicon: prepared.lexicon.clone(),
                // With the cache off, no later request may find what the choices shared.
                namespace: if self.model.options.prefix_cache { caller.namespace } else { rand::random() },
                has_siblings: n > 1,
                is_timed,
            };
            for choice in 0..n as u64 {
                // Room for every token, the events on either side, and a failure.
                let (reply, events) = mpsc::channel(max_tokens + 3);
                let place = places.split(1);
                answers.push(Answer::new(
                    self.model.clone(),
                    &request,
                    &prepared,
                    stop_tokens.clone(),
                    events,
                    place,
                    arrival,
                ));
                let sampling = Sampling { seed: sampling.seed.wrapping_add(choice), ..sampling };
                jobs.push((
                    Job { sampling, ..job.clone() },
                    Reply { events: reply, deadline, trace: caller.trace.clone() },
                ));
            }
        }
        self.commands.try_send(Command::Submit(jobs)).map_err(|_| Refusal::Overloaded)?;
        if caller.labels != Labels::default() {
            let (request_id, traceparent) = (caller.labels.request_id.as_deref(), caller.labels.traceparent.as_deref());
            tracing::info!(request_id, traceparent, choices, "a request is queued");
        }
        Ok(answers)
    }
}

fn answer_length(prompt: usize, wanted: Option<usize>, context: usize) -> Result<usize, Refusal> {
    let length = wanted.unwrap_or(context.saturating_sub(prompt).max(1));
    if prompt == 0 {
        return Err(Refusal::invalid("prompt", "must have at least one token"));
    } else if prompt.saturating_add(length) > context {
        return Err(Refusal::TooLong(format!(
            "this model's maximum context length is {context} tokens, but the prompt has {prompt} and the answer may \
             have {length}; shorten the prompt or lower max_tokens"
        )));
    }
    Ok(length)
}
