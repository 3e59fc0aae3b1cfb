//! `baton replan`: has a running coordinator bring its spares into the plan.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Args {
    /// The coordinator
    #[arg(default_value = "http://127.0.0.1:8000")]
    url: String,
    /// Let layers move to another kind of device, which changes the answers' rounding
    #[arg(long)]
    any_device: bool,
    /// The coordinator's bearer token
    #[arg(long, value_name = "KEY", env = "BATON_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

pub fn main(args: Args) -> Result<()> {
    let config = ureq::Agent::config_builder().tls_config(baton_topology::https()).http_status_as_error(false);
    let agent = ureq::Agent::from(config.timeout_global(Some(Duration::from_secs(60))).build());
    let request = agent.post(format!("{}/cluster/replan", args.url.trim_end_matches('/')));
    let request =
        args.api_key.iter().fold(request, |request, key| request.header("authorization", format!("Bearer {key}")));
    let mut reply = request
        .send_json(json!({"any_device": args.any_device}))
        .with_context(|| format!("cannot reach {}", args.url))?;
    let reply: Value =
        reply.body_mut().read_json().with_context(|| format!("{} is not a Baton coordinator", args.url))?;
    let Some(stages) = reply["stages"].as_array() else {
        bail!("{}", reply["error"]["message"].as_str().unwrap_or("no plan was given"))
    };
    for stage in stages {
        let [first, end] = [0, 1].map(|index| stage["layers"][index].as_u64().unwrap_or(1));
        println!(
            "{}  layers {first}-{}",
            stage["address"].as_str().unwrap_or_default().escape_debug(),
            end.saturating_sub(1)
        );
    }
    let is_new = stages.iter().any(|stage| stage["state"] == "loading");
    println!(
        "{}",
        if is_new {
            "The pipeline changes to this once the stages have the weights."
        } else {
            "This is the plan already."
        }
    );
    Ok(())
}
