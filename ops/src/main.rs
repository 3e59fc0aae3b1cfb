//! The `baton` command line.

mod bench;
mod device;
mod doctor;
mod etcd;
mod host;
mod local;
mod pipeline;
mod plan;
mod replan;
mod run;
mod serve;
mod stage;
mod supervise;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

/// Serves one large language model from several hosts.
#[derive(Parser)]
#[command(version, max_term_width = 120)]
enum Command {
    /// Stream one answer, or chat, through a local pipeline
    Run(run::Args),
    /// Serve a model over an OpenAI-compatible HTTP API
    Serve(serve::Args),
    /// Run one stage, which learns its model and layers from a coordinator
    Stage(stage::Args),
    /// Show how a model would be split over some hosts, without downloading it
    Plan(plan::Args),
    /// Have a running coordinator plan again, with its spares
    Replan(replan::Args),
    /// Measure any OpenAI-compatible server
    Bench(bench::Args),
    /// Check that this machine's GPUs are found, right and fast
    Doctor(doctor::Args),
}

fn main() -> ExitCode {
    let command = Command::parse();
    let level = match &command {
        Command::Stage(args) if args.supervised => "warn",
        Command::Run(_) => "warn,baton_topology=info",
        _ => "warn,baton=info",
    };
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| level.into()))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
    let outcome = match command {
        Command::Run(args) => run::main(args),
        Command::Serve(args) => serve::main(args),
        Command::Stage(args) => stage::main(args),
        Command::Plan(args) => plan::main(args),
        Command::Replan(args) => replan::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Doctor(args) => doctor::main(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Parts of a message come from files and peers, and must not break the line or steer the terminal.
            eprintln!("error: {}", format!("{error:#}").replace(char::is_control, " "));
            ExitCode::FAILURE
        }
    }
}
