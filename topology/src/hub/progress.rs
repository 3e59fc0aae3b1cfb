//! How far a download has come, for the terminal and for the live page.

use std::sync::{Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressStyle, WeakProgressBar};

/// Where there is no terminal, it logs one line instead.
pub fn progress_bar(name: &str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left");
    let bar = ProgressBar::new(bytes).with_message(name.to_owned()).with_finish(indicatif::ProgressFinish::AndClear);
    if bar.is_hidden() {
        tracing::info!("fetching {name}");
    }
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// That of this process's newest download, for as long as it lasts.
static DOWNLOAD: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// One that [`downloading`] reports.
pub fn download_bar(name: &str, bytes: u64) -> ProgressBar {
    let bar = progress_bar(name, bytes);
    *DOWNLOAD.lock().unwrap_or_else(PoisonError::into_inner) = Some(bar.downgrade());
    bar
}

/// The file that this process is downloading, the bytes of it that have arrived, and its size or else 0.
pub fn downloading() -> Option<(String, u64, u64)> {
    let bar = DOWNLOAD.lock().unwrap_or_else(PoisonError::into_inner).as_ref()?.upgrade()?;
    Some((bar.message(), bar.position(), bar.length().unwrap_or(0)))
}
