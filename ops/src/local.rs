//! Stage processes on this machine, which live no longer than the coordinator that started them.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};

use crate::device::Choice;
use crate::host::KEY_VARIABLE;

const RESTART_DELAY: Duration = Duration::from_millis(500);

pub struct Recipe {
    pub secret: String,
    pub threads: usize,
    pub device: Choice,
    /// Its share of the memory that is free on that device.
    pub memory_percent: f64,
}

pub struct LocalStage {
    pub address: String,
    recipe: Recipe,
    child: Child,
    /// The stage exits when this closes.
    _lifeline: Option<ChildStdin>,
}

impl LocalStage {
    pub async fn start(recipe: Recipe) -> Result<Self> {
        Self::start_at("127.0.0.1:0", recipe).await
    }

    async fn start_at(address: &str, recipe: Recipe) -> Result<Self> {
        // After an upgrade the path is gone or leads to another release, but Linux still has this process's own file.
        let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
        let mut child = Command::new(program)
            .args(["stage", "--supervised", "--listen", address])
            .args(["--threads", &recipe.threads.to_string(), "--memory", &format!("{}%", recipe.memory_percent)])
            .args(["--device", &recipe.device.to_string()])
            .env(KEY_VARIABLE, &recipe.secret)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Ctrl-C is for the coordinator alone, which would otherwise take it for the loss of a stage.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .context("cannot start a stage process")?;
        let mut lines = BufReader::new(child.stdout.take().context("a stage process has no output")?).lines();
        let address = lines.next_line().await?.context("a stage process ended as it started")?;
        Ok(Self { address, recipe, _lifeline: child.stdin.take(), child })
    }

    /// Starts the process again whenever it ends, unless `has_served` says that the pipeline never got going.
    pub async fn keep_running(mut self, has_served: impl Fn() -> bool) -> Result<()> {
        loop {
            let status = self.child.wait().await?;
            let ended = format!("the stage process at {} ended ({status})", self.address);
            anyhow::ensure!(
                has_served(),
                "{ended} before it was ready; if it ran out of memory, try --quantization q8_0"
            );
            tracing::warn!("{ended}; starting it again");
            tokio::time::sleep(RESTART_DELAY).await;
            self = Self::start_at(&self.address, self.recipe).await?;
        }
    }
}
