//! What a test does when the machine lacks something that it needs.

use std::io::Write;

/// Says so, where the test runner can't hide it. With `BATON_TEST_NO_SKIPS` set, as in CI, the test fails instead.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("BATON_TEST_NO_SKIPS").is_none(), "it would be skipped: {reason}");
    _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", std::thread::current().name().unwrap_or_default());
}
