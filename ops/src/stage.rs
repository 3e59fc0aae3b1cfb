//! `baton stage`.

use std::net::ToSocketAddrs;

use anyhow::{Context, Result};
use baton_kernels::cpu::{Cpu, Isa};
use baton_stage::Device;
use baton_wire::Listener;

use crate::host;

const ISA_VARIABLE: &str = "BATON_CPU_ISA";

#[derive(clap::Args)]
pub struct Args {
    /// The UDP address to serve on
    #[arg(long, value_name = "HOST:PORT")]
    listen: String,
    /// What to compute on
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu"])]
    device: String,
    /// Compute threads [default: the physical cores]
    #[arg(long, value_parser = host::parse_count::<1024>)]
    threads: Option<usize>,
    /// Memory that the stage may use, such as 24GiB [default: what is available]
    #[arg(long, value_name = "SIZE", value_parser = host::parse_bytes)]
    memory: Option<u64>,
    /// Print the address on standard output, and exit when standard input ends
    #[arg(long, hide = true)]
    pub supervised: bool,
}

pub fn main(args: Args) -> Result<()> {
    let (key, isa) = (host::cluster_key()?, isa()?);
    let address = args.listen.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    let address =
        address.with_context(|| format!("cannot listen on {:?}; give an address such as 0.0.0.0:7000", args.listen))?;
    let threads = args.threads.unwrap_or_else(host::cores);
    let device = Device {
        name: format!("cpu ({}, {threads} thread{})", isa.name(), if threads == 1 { "" } else { "s" }),
        memory_bytes: args.memory.unwrap_or_else(host::available_memory),
        open: Box::new(move || Cpu::new(threads, isa)),
    };
    // One thread does all the networking, so a step changes threads only to be computed.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = Listener::bind(address, &key)?;
        tracing::info!("stage listening on {} with {}", listener.address(), device.name);
        if args.supervised {
            println!("{}", listener.address());
            // The pipe closes however the coordinator ends, even by SIGKILL.
            std::thread::spawn(|| {
                _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
                std::process::exit(0);
            });
        }
        baton_stage::serve(listener, key, device).await;
        Ok(())
    })
}

/// The fastest instruction set, unless the environment names another.
fn isa() -> Result<Isa> {
    let (wanted, available) = (std::env::var(ISA_VARIABLE).ok(), Isa::available());
    let isa = available.iter().rfind(|isa| wanted.as_deref().is_none_or(|name| name == isa.name()));
    let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
    isa.copied().with_context(|| format!("{ISA_VARIABLE} must be one of {} on this processor", names.join(", ")))
}
