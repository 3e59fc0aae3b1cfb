//! `baton stage`.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result};
use baton_kernels::Backend;
use baton_stage::Device;
use baton_wire::{ClusterKey, Listener};

use crate::device::{self, Choice};
use crate::host::{self, Memory};

#[derive(clap::Args)]
pub struct Args {
    /// The UDP address to serve on
    #[arg(long, value_name = "HOST:PORT")]
    listen: String,
    /// auto (the first GPU, or else the CPU), cpu, cuda:N, or cuda:N,M,... to shard the stage over several GPUs
    #[arg(long, default_value = "auto", env = "BATON_DEVICE")]
    device: Choice,
    /// Compute threads [default: the physical cores]
    #[arg(long, value_parser = host::parse_count::<1024>)]
    threads: Option<usize>,
    /// Memory that the stage may use on each of its devices, such as 24GiB, or 50% of what is free
    #[arg(long, value_name = "SIZE", default_value = "100%", value_parser = Memory::parse)]
    memory: Memory,
    /// Print the address on standard output, and exit when standard input ends
    #[arg(long, hide = true)]
    pub supervised: bool,
}

pub fn main(args: Args) -> Result<()> {
    let key = host::cluster_key()?;
    let address = args.listen.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    let address =
        address.with_context(|| format!("cannot listen on {:?}; give an address such as 0.0.0.0:7000", args.listen))?;
    let cards = args.device.clone().resolve()?[0].cards()?;
    if cards.is_empty() {
        serve(&args, address, key, device::cpu(args.threads.unwrap_or_else(host::cores), args.memory)?)
    } else {
        serve(&args, address, key, device::gpus(cards, args.memory)?)
    }
}

fn serve<B: Backend>(args: &Args, address: SocketAddr, key: ClusterKey, device: Device<B>) -> Result<()> {
    // One thread does all the networking, so a step changes threads only to be computed.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = Listener::bind(address, &key)?;
        tracing::info!("stage listening on {} with {}", listener.address(), device.info.name);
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
