//! Asking the planner for a pipeline over the stages that are there now, on the best terms that can be met.

use baton_model::Room;
use baton_topology::planner::{self, Links, Order, Planner, Terms};
use baton_wire::{Generation, PAGE_TOKENS, Speed};

use super::model::{Model, UNMEASURED};
use super::placement::{Capacity, Placement};
use crate::cluster::Source;
use crate::cluster::hosts::{Host, Hosts, LinkState};
use crate::cluster::identity::Fingerprint;

/// Devices of one name whose measured speeds are within this factor are taken to be equal, since the rest is noise.
const SAME_SPEED: f64 = 1.5;

/// After a loss, it is better to wait for a stage than to go on with less.
const LEAST_KV_TOKENS_AFTER_LOSS: usize = 2048;

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// Nothing is known to be wrong.
    #[error("connecting to the stages")]
    Connecting,
    /// Time alone may remove it.
    #[error("{0}")]
    Waiting(String),
    #[error("{0}")]
    TooSmall(String),
}

pub struct PlanRequest<'a> {
    pub model: &'a Model,
    pub source: Source,
    pub generation: Generation,
    pub previous: Option<&'a Placement>,
    /// Whether to keep each layer on its kind of device, if that can be done.
    pub keep_answers: bool,
}

pub fn place(hosts: &Hosts, request: PlanRequest) -> Result<Placement, PlanError> {
    let PlanRequest { model, source, generation, previous, keep_answers } = request;
    let usable = candidates(hosts, source, previous)?;
    let links = Links {
        to_coordinator: usable
            .iter()
            .flat_map(|host| &host.connection)
            .map(|connection| connection.round_trip.as_secs_f64() / 2.0)
            .collect(),
        between: usable.iter().map(|from| usable.iter().map(|to| hosts.delay(from, to)).collect()).collect(),
    };
    let mut planner =
        model.planner(described(&usable), links).map_err(|error| PlanError::TooSmall(error.to_string()))?;

    let orders = match (source, previous) {
        (Source::Discovered { min_stages }, _) => vec![Order::Free { min_stages }],
        (Source::Listed, Some(_)) => vec![Order::Given, Order::Free { min_stages: usable.len() }],
        _ => vec![Order::Given],
    };
    let kinds = [previous.filter(|_| keep_answers).map(|previous| &previous.kinds[..]), None];
    let splits = [model.split.as_deref(), model.split.as_deref().filter(|_| previous.is_none())];
    let targets = rooms(model, previous);
    let least =
        Terms { order: orders[orders.len() - 1], room: targets[targets.len() - 1], kinds: None, split: splits[1] };
    let Some(last_resort) = planner.plan(least) else {
        return Err(plan_error(hosts, &mut planner, least, usable.len()));
    };
    let targets = &targets;
    let orders = &orders;
    let mut terms =
        kinds.into_iter().flat_map(|kinds| splits.map(|split| (kinds, split))).flat_map(|(kinds, split)| {
            targets.iter().flat_map(move |&room| orders.iter().map(move |&order| Terms { order, room, kinds, split }))
        });
    let (plan, room) =
        terms.find_map(|terms| Some((planner.plan(terms)?, terms.room))).unwrap_or((last_resort, least.room));

    let devices: Vec<_> = usable.iter().flat_map(|host| &host.info).map(|info| &info.device).collect();
    let shares: Vec<_> =
        plan.stages.iter().map(|(host, layers)| (devices[*host], planner.footprint(*host), layers)).collect();
    let capacity = model.capacity(&shares, room);
    let bytes = shares.iter().map(|(_, footprint, layers)| {
        footprint.weight_bytes(layers)
            + capacity.kv_pages as u64 * footprint.page_bytes(layers)
            + capacity.window_pages as u64 * footprint.window_page_bytes(layers)
            + capacity.state_slots as u64 * footprint.state_bytes(layers)
    });
    let kinds: Vec<_> = shares.iter().flat_map(|(device, _, layers)| vec![device.kind.clone(); layers.len()]).collect();
    Ok(Placement {
        generation,
        capacity,
        bytes: bytes.collect(),
        fingerprint: Fingerprint::new(model.id, model.options.quantization, &kinds),
        kinds,
        stages: plan.stages.iter().map(|(host, layers)| (usable[*host].address().to_owned(), layers.clone())).collect(),
    })
}

/// The stages to plan over, in the order to prefer, or what is still awaited.
fn candidates<'a>(hosts: &'a Hosts, source: Source, previous: Option<&Placement>) -> Result<Vec<&'a Host>, PlanError> {
    let (mut usable, others): (Vec<_>, Vec<_>) = hosts.all.iter().partition(|host| host.is_usable());
    let awaited = |host: &Host| {
        let problem = if host.heartbeat.draining { Some("it is draining") } else { host.problem.as_deref() };
        problem.map_or(PlanError::Connecting, |problem| {
            PlanError::Waiting(format!("waiting for stage {}: {problem}", host.address()))
        })
    };
    let Source::Discovered { min_stages } = source else {
        let needs_all = source == Source::Local || previous.is_none() || usable.is_empty();
        let missing = others.iter().find(|host| host.problem.is_some()).or(others.first());
        return missing.filter(|_| needs_all).map_or(Ok(usable), |host| Err(awaited(host)));
    };
    let is_early =
        others.iter().any(|host| host.connection.is_none() && host.problem.is_none()) || hosts.is_measuring();
    let wanted = if previous.is_none() { min_stages } else { 1 };
    if previous.is_none() && is_early {
        return Err(PlanError::Connecting);
    } else if usable.len() < wanted {
        let others: String = others.iter().take(3).map(|host| format!("; {}", awaited(host))).collect();
        return Err(PlanError::Waiting(format!(
            "waiting for stages to register in etcd: {} of {wanted} can be used{others}",
            usable.len()
        )));
    }
    // The others go where the first lost stage was, so that those that remain can keep their layers.
    let stages = previous.map_or(&[][..], |previous| &previous.stages);
    let gap = stages
        .iter()
        .position(|(address, _)| usable.iter().all(|host| host.address() != address))
        .unwrap_or(stages.len());
    usable.sort_by_key(|host| stages.iter().position(|(address, _)| address == host.address()).unwrap_or(gap));
    Ok(usable)
}

fn described(hosts: &[&Host]) -> Vec<planner::Host> {
    let devices: Vec<_> = hosts.iter().flat_map(|host| &host.info).map(|info| &info.device).collect();
    let describe = |(host, device): (&&Host, &&baton_wire::DeviceInfo)| {
        let evened = |figure: &dyn Fn(Speed) -> f64| {
            let alike = devices
                .iter()
                .filter(|other| other.name == device.name)
                .map(|other| figure(other.speed.unwrap_or(UNMEASURED)));
            let own = figure(device.speed.unwrap_or(UNMEASURED));
            alike.filter(|other| *other <= own * SAME_SPEED).fold(own, f64::max).max(1.0)
        };
        let speed = Speed {
            bytes_per_second: evened(&|speed| speed.bytes_per_second),
            flops: [0, 1].map(|kind| evened(&|speed| speed.flops[kind])),
        };
        planner::Host {
            memory_bytes: device.memory_bytes,
            speed,
            shards: device.shards as usize,
            kind: device.kind.clone(),
            held: host.held.clone(),
        }
    };
    hosts.iter().zip(&devices).map(describe).collect()
}

/// What to try to leave room for, most first. Each is half the one before.
fn rooms(model: &Model, previous: Option<&Placement>) -> Vec<Room> {
    let usual = model.context().min(Room::USUAL.kv_tokens);
    let (most, least) = match (model.options.kv_cache_tokens.or(model.options.max_model_len), previous) {
        (Some(tokens), _) => (tokens, tokens),
        (None, Some(Placement { capacity: Capacity { max_model_len: context, .. }, .. })) => {
            (usual.max(*context), LEAST_KV_TOKENS_AFTER_LOSS.min(*context))
        }
        (None, None) => (usual, PAGE_TOKENS.min(usual)),
    };
    let states = if model.spec.is_recurrent() { Room::USUAL.states.min(model.options.max_sequences) } else { 1 };
    let halved = |room: &Room| {
        Some(Room { kv_tokens: (room.kv_tokens / 2).max(least), states: room.states.div_ceil(2) })
            .filter(|less| less != room)
    };
    std::iter::successors(Some(Room { kv_tokens: most, states }), halved).collect()
}

fn plan_error(hosts: &Hosts, planner: &mut Planner, terms: Terms, stages: usize) -> PlanError {
    let broken = hosts
        .links
        .values()
        .filter_map(|link| if let LinkState::Broken(reason, _) = link { Some(reason) } else { None })
        .min();
    let lost = hosts
        .all
        .iter()
        .filter(|host| !host.is_usable())
        .find_map(|host| Some(format!("; stage {}: {}", host.address(), host.problem.as_ref()?)));
    match (planner.missing_bytes(terms), broken) {
        (_, Some(reason)) => PlanError::Waiting(reason.clone()),
        (Some(bytes), None) => PlanError::TooSmall(format!(
            "the model needs {} MiB more on each of {stages} stages; add stages or memory, use --quantization q8_0, or \
             lower --kv-cache-tokens or --max-model-len{}",
            bytes >> 20,
            lost.unwrap_or_default()
        )),
        (None, None) => PlanError::Waiting(format!("--split needs more than the {stages} stages that can be used")),
    }
}
