//! What the kernels of paged attention take.

use bytemuck::{Pod, Zeroable};

use super::{CType, Operand, Ptr, RowKeys, Vector};

shared! {
    constants {
        /// Each warp takes 16 queries.
        ATTEND_THREADS = 128,
        NARROW_SEGMENT_KEYS = 128,
        WIDE_SEGMENT_KEYS = 256,
    }

    RowPlace {
        position: i32,
        page: u32,
        /// For wide heads its slot for partial results; or if `split`, the first of a run with one for each segment.
        first_partial: i32,
        split: i32,
        last_key: i32,
        /// What it turns by, on each axis.
        time: i32,
        height: i32,
        width: i32,
    }

    /// One page gets so many first tokens from another. Padding has none.
    PageFork {
        from: u32,
        to: u32,
        tokens: i32,
    }

    /// One block's task: some of the queries that read any one KV head in a span. They are numbered by row, then by
    /// query head.
    QueryTile {
        /// The span's first row, its first position, and where its pages begin in the list.
        first_row: i32,
        start: i32,
        first_page: i32,
        /// Padding has no queries.
        first_query: i32,
        end_query: i32,
        /// Blocks share out its segments.
        split: i32,
        /// If not 0, every query sees so many keys.
        keys: i32,
        padding: i32,
    }

    Attend {
        operand: Operand,
        out: Ptr<f32>,
        qkv: Ptr<f32>,
        cache: Ptr<Vector>,
        rows: Ptr<RowPlace>,
        tasks: Ptr<QueryTile>,
        pages: Ptr<u32>,
        forks: Ptr<PageFork>,
        frequencies: Ptr<f32>,
        /// The axis of each pair, as a float. Null for the first.
        axes: Ptr<f32>,
        /// A `RelativeBias`, with `reach`.
        bias: Ptr<f32>,
        query_norm: Ptr<f32>,
        key_norm: Ptr<f32>,
        sinks: Ptr<f32>,
        /// For sparse attention, two lists of keys, in place of `cache` and `pages`.
        sources: Ptr<RowKeys>,
        partials: Ptr<f32>,
        /// Of a row of `qkv`.
        width: i32,
        heads: i32,
        kv_heads: i32,
        dim: i32,
        /// The pairs of columns that rotate.
        pairs: i32,
        window: i32,
        first_key: i32,
        gated: i32,
        query_epsilon: f32,
        key_epsilon: f32,
        /// Takes a product of query and key to a power of two.
        scale: f32,
        amplitude: f32,
        value_dim: i32,
        reach: i32,
        /// How many of a row's heads are queries or keys.
        entering: i32,
        padding: i32,
    }
}
