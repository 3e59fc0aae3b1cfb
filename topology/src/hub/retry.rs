//! Why a request to the hub failed, and how long to wait before it is tried again.

use std::io;
use std::time::Duration;

use crate::Sink;

/// As in Hugging Face's own client, the waits double up to eight times the first.
const RETRIES: u32 = 5;
const MOST_DOUBLINGS: u32 = 3;

/// For a failure that is probably lasting, such as a host with no way to the hub.
const QUICK_RETRIES: u32 = 2;

#[derive(Debug)]
pub enum Failure {
    /// `is_certain` if the hub itself says that the commit has no such file.
    NotFound {
        is_certain: bool,
    },
    Denied(u16),
    /// A status that passes, such as 429 or 503, and the seconds that the reply says to wait.
    Busy(u16, Option<u32>),
    /// A whole file came in reply to a request for a part.
    NoRanges,
    /// No request has had any reply yet.
    Unreachable(String),
    Transfer(String),
    /// A reply that asking again won't change.
    Invalid(String),
    Disk(io::Error),
}

/// Counts the attempts in a row that brought nothing.
pub struct Backoff {
    /// A second, except in tests.
    unit: Duration,
    fruitless: u32,
}

impl Backoff {
    pub fn new(unit: Duration) -> Self {
        Self { unit, fruitless: 0 }
    }

    /// Waits until the next attempt is due, or gives `failure` back if there is to be none.
    /// Meanwhile `sink` is given an empty piece each second, so that it can call the wait off.
    pub fn wait(&mut self, failure: Failure, made_progress: bool, sink: Sink) -> Result<(), Failure> {
        self.fruitless = if made_progress { 0 } else { self.fruitless + 1 };
        let usual = if made_progress { 0 } else { 1 << (self.fruitless - 1).min(MOST_DOUBLINGS) };
        let seconds = match failure {
            Failure::Unreachable(_) | Failure::NoRanges if self.fruitless <= QUICK_RETRIES => {
                std::thread::sleep(self.unit / 5);
                0
            }
            Failure::Busy(status, asked) if self.fruitless <= RETRIES => {
                let seconds = asked.unwrap_or(usual);
                let advice = if status == 429 { "; it allows more requests with HF_TOKEN" } else { "" };
                tracing::warn!("the hub answered {status}, so waiting {seconds} s{advice}");
                seconds
            }
            Failure::Transfer(_) if self.fruitless <= RETRIES => usual,
            _ => return Err(failure),
        };
        (0..seconds).try_for_each(|_| sink(&[]).map(|()| std::thread::sleep(self.unit))).map_err(Failure::Disk)
    }
}
