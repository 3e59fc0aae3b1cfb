//! One sequence's logits processors as the compute thread sees them: it asks for masks, and takes them once they are ready.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use baton_kernels::LogitsEdit;
use baton_wire::{LogitsParams, SequenceStart, Token};
use llguidance::CancellationHandle;

use super::grammar::Grammar;
use super::workers::{Lane, Task, Workers};
use super::{ProcessorState, Stuck};

/// A grammar whose last mask took longer than this is slow. No step waits for it, and its drafts are not tried.
const SLOW: Duration = Duration::from_millis(100);

/// A request fails if one mask takes longer than this. llguidance's own limits allow minutes for an ambiguous grammar.
const MASK_TIMEOUT: Duration = Duration::from_secs(10);

/// A rough time to set up for each byte of a grammar and each token of an answer. Only the order of tasks depends on it.
const SETUP_PER_ITEM: Duration = Duration::from_micros(2);

pub type Masks = Result<Vec<LogitsEdit>, Stuck>;

pub struct Processor {
    grammar: Option<Arc<Grammar>>,
    /// Present if its work is done there.
    workers: Option<Arc<Workers>>,
    /// Absent while a worker has it.
    state: Option<Box<ProcessorState>>,
    pending: Option<PendingWork>,
    /// Tokens that have been sampled, and that the state has not yet seen.
    sampled: Vec<Token>,
}

/// Work that has been handed to the workers. Dropping it cancels that.
struct PendingWork {
    result: Receiver<(Box<ProcessorState>, Option<Masks>)>,
    drafts: Vec<Token>,
    progress: Arc<Progress>,
    cancellation: Option<CancellationHandle>,
    /// A step has already waited for it in vain.
    is_late: bool,
}

#[derive(Default)]
struct Progress {
    mask_started: OnceLock<Instant>,
    is_abandoned: AtomicBool,
}

impl Drop for PendingWork {
    fn drop(&mut self) {
        self.progress.is_abandoned.store(true, Relaxed);
        self.cancellation.iter().for_each(CancellationHandle::cancel);
    }
}

enum MaskWork {
    Setup { logits_params: Box<LogitsParams>, sequence_start: Box<SequenceStart>, vocab: usize },
    Masks { state: Box<ProcessorState>, sampled: Vec<Token>, drafts: Vec<Token> },
}

struct MaskTask {
    work: MaskWork,
    grammar: Option<Arc<Grammar>>,
    progress: Arc<Progress>,
    result: SyncSender<(Box<ProcessorState>, Option<Masks>)>,
}

fn last_cost(grammar: &Option<Arc<Grammar>>) -> Duration {
    grammar.as_deref().map_or(Duration::ZERO, Grammar::last_cost)
}

impl Task for MaskTask {
    fn lane(&self) -> Lane {
        match self.work {
            _ if last_cost(&self.grammar) > SLOW => Lane::Slow,
            MaskWork::Setup { .. } if self.grammar.is_some() => Lane::Setup,
            _ => Lane::Quick,
        }
    }

    fn expected(&self) -> Duration {
        let MaskWork::Setup { logits_params, sequence_start, .. } = &self.work else { return last_cost(&self.grammar) };
        let items = logits_params.grammar.as_ref().map_or(0, String::len) + sequence_start.tokens.len()
            - sequence_start.prompt_tokens as usize;
        last_cost(&self.grammar) + SETUP_PER_ITEM * items as u32
    }

    fn run(self: Box<Self>) {
        let Self { work, grammar, progress, result } = *self;
        if progress.is_abandoned.load(Relaxed) {
            return;
        }
        let fresh = grammar.as_deref().map(Grammar::compiled);
        let start = Instant::now();
        let done = match work {
            MaskWork::Setup { logits_params, sequence_start, vocab } => {
                (ProcessorState::new(*logits_params, &sequence_start, fresh, vocab).into(), None)
            }
            MaskWork::Masks { mut state, sampled, drafts } => {
                progress.mask_started.get_or_init(|| start);
                sampled.into_iter().for_each(|token| state.advance(token));
                let masks = state.edits(&drafts);
                (state, Some(masks))
            }
        };
        grammar.inspect(|grammar| grammar.record_cost(start.elapsed()));
        _ = result.send(done);
    }
}

impl Processor {
    /// With `workers`, it begins to set itself up there, while the prompt is computed.
    pub fn new(
        logits_params: LogitsParams,
        sequence_start: &SequenceStart,
        grammar: Option<Arc<Grammar>>,
        workers: Option<Arc<Workers>>,
        vocab: usize,
    ) -> Self {
        let mut processor = Self { grammar, workers, state: None, pending: None, sampled: Vec::new() };
        if processor.workers.is_some() {
            let sequence_start = SequenceStart {
                tokens: sequence_start.tokens.clone(),
                prompt_tokens: sequence_start.prompt_tokens,
                ..Default::default()
            };
            processor.send(
                MaskWork::Setup { logits_params: logits_params.into(), sequence_start: sequence_start.into(), vocab },
                &[],
                None,
            );
        } else {
            processor.state = Some(ProcessorState::new(logits_params, sequence_start, None, vocab).into());
        }
        processor
    }

    pub fn advance(&mut self, token: Token) {
        self.sampled.push(token);
    }

    /// Sets the workers going on the masks for the next token and for those after `drafts`, unless they are at work.
    pub fn request(&mut self, drafts: &[Token]) {
        let Some(state) = self.state.take_if(|_| self.workers.is_some()) else { return };
        let drafts = if last_cost(&self.grammar) > SLOW { &[] } else { drafts };
        let cancellation = state.cancellation();
        let sampled = std::mem::take(&mut self.sampled);
        self.send(MaskWork::Masks { state, sampled, drafts: drafts.to_vec() }, drafts, cancellation);
    }

    /// Whether its masks are likely to take longer than a step would wait.
    pub fn is_lagging(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.is_late || last_cost(&self.grammar) > SLOW)
    }

    /// The masks that were [requested](Self::request), as far as they suit `drafts`. `None` if `deadline` comes first.
    pub fn collect(&mut self, drafts: &[Token], deadline: Instant) -> Option<Masks> {
        if let Some(state) = &mut self.state {
            self.sampled.drain(..).for_each(|token| state.advance(token));
            return Some(state.edits(drafts));
        }
        let Some(mut pending) = self.pending.take() else { return Some(Err("it has already failed".into())) };
        let is_overdue = pending.progress.mask_started.get().is_some_and(|start| start.elapsed() > MASK_TIMEOUT);
        let (state, masks) = match pending.result.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(done) => done,
            Err(RecvTimeoutError::Disconnected) => return Some(Err("its matcher failed".into())),
            Err(RecvTimeoutError::Timeout) if is_overdue => {
                return Some(Err(format!("one token took over {MASK_TIMEOUT:?}; make the grammar less ambiguous")));
            }
            Err(RecvTimeoutError::Timeout) => {
                pending.is_late = true;
                self.pending = Some(pending);
                return None;
            }
        };
        self.state = Some(state);
        pending.cancellation = None;
        let Some(masks) = masks else {
            self.request(drafts);
            return self.collect(drafts, deadline);
        };
        // A sample that was deferred may be asked for again with other drafts.
        let common = pending.drafts.iter().zip(drafts).take_while(|(old, new)| old == new).count();
        Some(masks.map(|masks| masks.into_iter().take(1 + common).collect()))
    }

    fn send(&mut self, work: MaskWork, drafts: &[Token], cancellation: Option<CancellationHandle>) {
        let (sender, result) = sync_channel(1);
        let progress = Arc::<Progress>::default();
        let task = MaskTask { work, grammar: self.grammar.clone(), progress: progress.clone(), result: sender };
        self.pending = Some(PendingWork { result, drafts: drafts.to_vec(), progress, cancellation, is_late: false });
        if let Some(workers) = &self.workers {
            workers.add(Box::new(task));
        }
    }
}
