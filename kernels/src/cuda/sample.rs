//! Picks on their way to the device, and their results on the way back.

use super::Rows;
use super::arguments::{self, COLUMN_BITS, Ptr, RESULT_WORDS, RowPick, SAMPLE_SHARED_BYTES, SAMPLE_THREADS, int};
use super::driver::{Kernel, Memory, Module};
use super::queue::{Lane, Queue};
use crate::{Error, MAX_TOP_TOKENS, Pick, Sample};

pub struct Sampler {
    kernel: Kernel,
    results: Memory<u32>,
    lane: Lane,
    /// For each pick not yet collected, where its result begins and how many top tokens it has, if it is scored.
    pending: Vec<(usize, Option<usize>)>,
    words: usize,
}

impl Sampler {
    pub fn new(queue: &Queue, module: &Module, picks: usize) -> Result<Self, Error> {
        Ok(Self {
            kernel: module.kernel("sample", SAMPLE_THREADS, SAMPLE_SHARED_BYTES)?,
            results: Memory::unset(&queue.stream.context, picks * RESULT_WORDS)?,
            lane: Lane::new(&queue.stream.context, 4 * picks * RESULT_WORDS)?,
            pending: Vec::new(),
            words: 0,
        })
    }

    pub fn sample(&mut self, queue: &mut Queue, logits: &Rows, tokens: Option<&[u32]>, picks: &[Pick]) {
        let width = logits.width;
        assert!(
            picks.len() <= logits.length && width <= 1 << COLUMN_BITS && tokens.is_none_or(|all| all.len() == width)
        );
        let describe = |pick: &Pick| {
            assert!(pick.forced < Some(width as u32) && pick.logprobs <= Some(MAX_TOP_TOKENS));
            let (result, top) = (self.words, pick.logprobs.map(|count| count.min(width)));
            self.pending.push((result, top));
            self.words += RESULT_WORDS + 2 * top.unwrap_or(0);
            RowPick {
                seed: pick.seed,
                position: pick.position,
                forced: pick.forced.map_or(-1, |column| column as i32),
                top: top.map_or(-1, int),
                top_k: int(pick.top_k.min(width)),
                top_p: pick.top_p,
                temperature: pick.temperature,
                result: int(result),
                spare: 0,
            }
        };
        let picks: Vec<_> = picks.iter().map(describe).collect();
        assert!(self.words <= self.results.length, "picks exceed the reserved limits");
        queue.make_room(size_of_val(&picks[..]) + tokens.map_or(0, size_of_val));
        let arguments = arguments::Sample {
            logits: logits.ptr(),
            tokens: tokens.map(|tokens| queue.table(tokens)).unwrap_or_default(),
            picks: queue.table(&picks),
            results: self.results.ptr(),
            width: int(width),
            spare: 0,
        };
        queue.launch(self.kernel, [picks.len(), 1, 1], arguments);
    }

    pub fn has_picks(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The results, and where in them the token of each of `samples` will be.
    pub fn tokens(&self, samples: &[usize]) -> (Ptr<u32>, Vec<u32>) {
        (self.results.ptr(), samples.iter().map(|&index| self.pending[index].0 as u32).collect())
    }

    pub fn collect(&mut self, queue: &Queue) -> Result<Vec<Option<Sample>>, Error> {
        let (pending, words) = (std::mem::take(&mut self.pending), std::mem::take(&mut self.words));
        queue.check()?;
        if words > 0 {
            queue.stream.to_host(self.results.ptr().0, &mut self.lane.host, 4 * words)?;
        }
        // Also with nothing to collect, or a step's time would be charged to the next.
        queue.stream.record(&self.lane.copied)?;
        queue.wait(&self.lane.copied)?;
        let results = &*self.lane.host.values::<u32>();
        let read = |(start, top): (usize, Option<usize>)| {
            let (head, tail) = results[start..].split_at(RESULT_WORDS);
            let pairs = &tail.as_chunks().0[..top.unwrap_or(0)];
            (head[1] == 1).then(|| Sample {
                token: head[0],
                logprob: top.map(|_| f32::from_bits(head[2])),
                top: pairs.iter().map(|&[token, logprob]| (token, f32::from_bits(logprob))).collect(),
            })
        };
        Ok(pending.into_iter().map(read).collect())
    }
}
