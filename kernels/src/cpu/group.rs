//! The exchange of rows among CPU back ends that shard one stage.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::Error;

/// One member's channels to and from every member, itself included, in rank order.
#[derive(Default)]
pub struct Group {
    to: Vec<Sender<Arc<[f32]>>>,
    from: Vec<Receiver<Arc<[f32]>>>,
    broken: bool,
}

impl Group {
    pub fn of(size: usize) -> Vec<Self> {
        let mut members: Vec<_> = (0..size).map(|_| Self::default()).collect();
        for (sender, receiver) in (0..size).flat_map(|sender| (0..size).map(move |receiver| (sender, receiver))) {
            let (to, from) = channel();
            members[sender].to.push(to);
            members[receiver].from.push(from);
        }
        members
    }

    /// Every member's values, or none if one has gone.
    pub fn gather(&mut self, values: &[f32]) -> Vec<Arc<[f32]>> {
        let values = Arc::<[f32]>::from(values);
        self.to.iter().for_each(|member| _ = member.send(values.clone()));
        let all: Result<Vec<_>, _> = self.from.iter().map(Receiver::recv).collect();
        self.broken |= all.is_err();
        all.unwrap_or_default()
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.broken { Err(Error::Failed("another shard of this stage stopped".into())) } else { Ok(()) }
    }
}
