//! The real scheduler and real stages in one process, on tiny checkpoints, with a seeded order of events.

mod families;
mod forced_drafts;
mod harness;
mod same_answer;
