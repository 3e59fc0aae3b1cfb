//! Which content each block of a stage's caches holds, and which blocks each feed has yet to send.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use baton_wire::{Block, BlockKind, Command, ContentId, PAGE_TOKENS, Sealed, Span, Step};
use tokio::sync::Notify;

/// Clones share it. Only the compute thread changes what is sealed, between steps.
#[derive(Clone, Default)]
pub struct Seals(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    contents: HashMap<Block, ContentId>,
    /// Those for which `contents` holds. The others have not been restored yet.
    layers: BTreeSet<u32>,
    mirrored: BTreeSet<Block>,
    queues: BTreeMap<u64, FeedQueue>,
    queues_made: u64,
}

struct FeedQueue {
    is_move: bool,
    /// Oldest first, each once.
    waiting: VecDeque<(Block, Instant)>,
    members: HashSet<Block>,
    news: Arc<Notify>,
}

impl FeedQueue {
    fn add(&mut self, block: Block) {
        if self.members.insert(block) {
            self.waiting.push_back((block, Instant::now()));
            self.news.notify_one();
        }
    }
}

/// The blocks that have changed since one feed last sent them.
pub struct Backlog {
    seals: Seals,
    number: u64,
    news: Arc<Notify>,
}

/// Those that a span may write to. The MTP head's drafts go beyond its end.
fn written(span: &Span) -> impl Iterator<Item = Block> {
    let first = span.start.index() / PAGE_TOKENS;
    let pages = span.pages.iter().skip(first).chain(span.alternatives.iter().map(|it| &it.page));
    let windows =
        span.window_pages.iter().flat_map(move |it| it.ids.iter().skip(first.saturating_sub(it.first as usize)));
    let states = span.state.iter().flat_map(|state| state.save.into_iter().chain([state.slot]));
    let windows = windows.chain(span.alternatives.iter().flat_map(|it| &it.window_page));
    let all = pages.map(|page| (BlockKind::Page, page.0)).chain(windows.map(|page| (BlockKind::WindowPage, page.0)));
    all.chain(states.map(|slot| (BlockKind::State, slot.0))).map(|(kind, index)| Block { kind, index })
}

impl Seals {
    /// Comes before the step is computed.
    pub fn enter(&self, step: &Step) {
        let Table { contents, mirrored, queues, .. } = &mut *self.table();
        for command in &step.commands {
            match *command {
                Command::Seal(Sealed { block, content }) => {
                    contents.insert(block, content);
                    let concerned = queues.values_mut().filter(|queue| queue.is_move || mirrored.contains(&block));
                    concerned.for_each(|queue| queue.add(block));
                }
                Command::Mirror { block, is_wanted } => {
                    _ = if is_wanted { mirrored.insert(block) } else { mirrored.remove(&block) };
                    queues.values_mut().filter(|queue| !queue.is_move).for_each(|queue| queue.add(block));
                }
                Command::Trim { .. } | Command::Retire { .. } | Command::Release { .. } | Command::DropAdapter(_) => {}
            }
        }
        step.spans.iter().flat_map(written).for_each(|block| _ = contents.remove(&block));
    }

    /// It begins with all that there is to send.
    pub fn backlog(&self, is_move: bool) -> Backlog {
        let news = Arc::<Notify>::default();
        let mut table = self.table();
        table.queues_made += 1;
        let number = table.queues_made;
        let queue = FeedQueue { is_move, waiting: VecDeque::new(), members: HashSet::new(), news: news.clone() };
        table.queues.insert(number, queue);
        drop(table);
        let backlog = Backlog { seals: self.clone(), number, news };
        backlog.refill();
        backlog
    }

    /// How long the oldest block that a mirror lacks has waited.
    pub fn lag(&self) -> Duration {
        let table = self.table();
        let oldest = table.queues.values().filter(|queue| !queue.is_move).filter_map(|queue| queue.waiting.front());
        oldest.map(|(_, since)| since.elapsed()).max().unwrap_or_default()
    }

    pub(super) fn to_send(&self, block: Block, is_move: bool) -> Option<ContentId> {
        let table = self.table();
        table.contents.get(&block).copied().filter(|_| is_move || table.mirrored.contains(&block))
    }

    pub(super) fn holds(&self, sealed: Sealed) -> bool {
        self.table().contents.get(&sealed.block) == Some(&sealed.content)
    }

    pub(super) fn layers(&self) -> BTreeSet<u32> {
        self.table().layers.clone()
    }

    /// Forgets all, and returns the layers and what they held.
    pub(super) fn take(&self) -> (BTreeSet<u32>, HashMap<Block, ContentId>) {
        let mut table = self.table();
        table.mirrored.clear();
        (std::mem::take(&mut table.layers), std::mem::take(&mut table.contents))
    }

    /// Each of these `layers` holds each of these `blocks`.
    pub(super) fn set(&self, layers: BTreeSet<u32>, blocks: impl Iterator<Item = Sealed>) {
        let contents = blocks.map(|sealed| (sealed.block, sealed.content)).collect();
        let mut table = self.table();
        table.layers = layers;
        table.contents = contents;
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backlog {
    /// For a receiver that may have lost anything. What the scheduler wants mirrored comes first.
    pub fn refill(&self) {
        let Table { contents, mirrored, queues, .. } = &mut *self.seals.table();
        let Some(queue) = queues.get_mut(&self.number) else { return };
        let others: BTreeSet<_> = contents.keys().filter(|_| queue.is_move).collect();
        mirrored.iter().chain(others).for_each(|block| queue.add(*block));
    }

    pub fn count(&self) -> usize {
        self.seals.table().queues.get(&self.number).map_or(0, |queue| queue.waiting.len())
    }

    /// The oldest, up to so many. A state is large, so it is the last.
    pub fn take(&self, most: usize) -> Vec<Block> {
        let mut table = self.seals.table();
        let Some(FeedQueue { waiting, members, .. }) = table.queues.get_mut(&self.number) else { return Vec::new() };
        let state = waiting.iter().take(most).position(|(block, _)| block.kind == BlockKind::State);
        let taken = waiting.drain(..state.map_or(most.min(waiting.len()), |place| place + 1)).map(|(block, _)| block);
        taken.inspect(|block| _ = members.remove(block)).collect()
    }

    pub async fn until_any(&self) {
        while self.count() == 0 {
            self.news.notified().await;
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.seals.table().queues.remove(&self.number);
    }
}
