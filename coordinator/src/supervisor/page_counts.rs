//! Dividing the stages' free memory between KV pages for full attention and those for sliding windows.

/// So many of each kind of page.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PageCounts {
    pub full: usize,
    pub window: usize,
}

/// One stage's memory for pages, and what one of each kind takes of it, in bytes.
pub struct PageBudget {
    pub free: f64,
    pub full: f64,
    pub window: f64,
}

/// As many of the `wanted` pages as fit on every stage. It grants `first.window`, then `first.full`, and then equally
/// many more of both, since most sequences are shorter than a window and need as many of each.
pub fn divide(stages: &[PageBudget], first: PageCounts, wanted: PageCounts) -> PageCounts {
    // A kind of page that a stage doesn't have is not limited by it.
    let most = |room: &dyn Fn(&PageBudget) -> [f64; 2]| {
        let limits = stages.iter().map(room).filter(|[_, page]| *page > 0.0);
        limits.map(|[free, page]| (free / page) as usize).min().unwrap_or(usize::MAX)
    };
    let full_beside = |window: usize| wanted.full.min(most(&|it| [it.free - it.window * window as f64, it.full]));
    let window_beside = |full: usize| wanted.window.min(most(&|it| [it.free - it.full * full as f64, it.window]));

    let window = first.window.min(wanted.window);
    let full = first.full.min(full_beside(window));
    let more = most(&|it| {
        let free = it.free - it.full * full as f64 - it.window * window as f64;
        [free, if it.window > 0.0 { it.full + it.window } else { 0.0 }]
    });
    let full = full_beside(wanted.window.min(window.saturating_add(more)));
    PageCounts { full, window: window_beside(full) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_come_first_then_the_context_and_more_memory_takes_nothing_away() {
        let first = PageCounts { full: 100, window: 10 };
        let wanted = PageCounts { full: 200, window: 200 };
        let with = |free: u32| divide(&[PageBudget { free: free.into(), full: 1.0, window: 5.0 }], first, wanted);
        let counts = [90, 150, 210, 900, 5000].map(with).map(|counts| [counts.full, counts.window]);
        assert_eq!(counts, [[40, 10], [100, 10], [110, 20], [200, 140], [200, 200]]);
        for free in 50..1300 {
            let counts = with(free);
            assert!(counts.full + 5 * counts.window <= free as usize && counts.window <= with(free + 1).window);
        }
    }

    #[test]
    fn each_kind_is_limited_only_by_the_stages_that_have_it() {
        let stages =
            [PageBudget { free: 60.0, full: 2.0, window: 0.0 }, PageBudget { free: 90.0, full: 0.0, window: 1.0 }];
        let counts = divide(&stages, PageCounts { full: 8, window: 4 }, PageCounts { full: 99, window: 99 });
        assert_eq!(counts, PageCounts { full: 30, window: 90 });
    }
}
