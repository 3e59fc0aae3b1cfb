//! The half of a layer that takes each token alone: one gated FFN, or a mixture of them.

use std::ops::Range;

use baton_kernels::{Backend, Router, Write};
use baton_topology::{ExpertConfig, ModelConfig};

use crate::Error;
use crate::model::stopwatch::Stopwatch;
use crate::model::weights::{Loader, Part, nth};

pub enum Ffn<B: Backend> {
    Dense(Dense<B>),
    Experts(Experts<B>),
}

pub struct Dense<B: Backend> {
    gate_up: B::Matrix,
    down: B::Matrix,
}

pub struct Experts<B: Backend> {
    /// Gives the experts' logits, and then the shared expert's gate if it has one.
    logits: B::Matrix,
    router: Router<B>,
    gate_up: B::GroupedMatrix,
    down: B::GroupedMatrix,
    shared: Option<Dense<B>>,
}

pub struct FfnRows<B: Backend> {
    gated: B::Rows,
    experts: Option<ExpertRows<B>>,
}

struct ExpertRows<B: Backend> {
    logits: B::Rows,
    routes: B::Routes,
    /// After each of the two matrices: of a row's routed experts, and of the shared one.
    routed: [B::Rows; 2],
    shared: [B::Rows; 2],
}

impl<B: Backend> FfnRows<B> {
    pub fn new(backend: &mut B, config: &ModelConfig, capacity: usize) -> Result<Self, Error> {
        let gated = backend.transient_rows(capacity, config.intermediate)?;
        let Some(experts) = &config.experts else { return Ok(Self { gated, experts: None }) };
        let routes = backend.routes(capacity, experts.chosen)?;
        let routed_gated = backend.transient_rows(capacity, experts.chosen * experts.width)?;
        let shared_gated = backend.transient_rows(capacity, experts.shared_width)?;
        let mut rows = |width| backend.rows(capacity, width);
        let experts = ExpertRows {
            logits: rows(experts.count + usize::from(experts.shared_gate))?,
            routes,
            routed: [routed_gated, rows(experts.chosen * config.hidden)?],
            shared: [shared_gated, rows(config.hidden)?],
        };
        Ok(Self { gated, experts: Some(experts) })
    }
}

impl<B: Backend> Ffn<B> {
    /// Of layer number `index`, whose tensors are under `prefix`.
    pub fn load(loader: &mut Loader<B>, prefix: &str, index: usize) -> Result<Self, Error> {
        let (config, prefix) = (loader.config, format!("{prefix}.mlp"));
        Ok(match config.experts_of(index) {
            Some(experts) => Self::Experts(Experts::load(loader, &prefix, experts)?),
            None => Self::Dense(Dense::load(loader, &prefix, config.intermediate, loader.share.ffn.clone())?),
        })
    }

    pub fn forward(
        &self,
        backend: &mut B,
        input: &B::Rows,
        rows: &mut FfnRows<B>,
        (write, out): (Write, &mut B::Rows),
        stopwatch: &mut Stopwatch,
    ) {
        let experts = match self {
            Self::Dense(dense) => return dense.forward(backend, input, &mut rows.gated, (write, out), stopwatch),
            Self::Experts(experts) => experts,
        };
        let ExpertRows { logits, routes, routed: [gated, parts], shared: [shared_gated, shared_part] } =
            rows.experts.as_mut().expect("a model with experts has rows for them");
        backend.project(input, &experts.logits, Write::Replace, logits);
        backend.route(logits, &experts.router, routes);
        stopwatch.record(backend, "router");
        backend.project_each(input, &experts.gate_up, Some(routes), gated);
        stopwatch.record(backend, "experts_gate_up");
        backend.project_each(gated, &experts.down, Some(routes), parts);
        stopwatch.record(backend, "experts_down");
        if let Some(shared) = &experts.shared {
            shared.forward(backend, input, shared_gated, (Write::Replace, shared_part), stopwatch);
        }
        backend.mix_experts(parts, routes, experts.shared.as_ref().map(|_| &*shared_part), write, out);
        stopwatch.record(backend, "experts_mix");
    }
}

impl<B: Backend> Dense<B> {
    /// That `part` of its `width`.
    fn load(loader: &mut Loader<B>, prefix: &str, width: usize, part: Range<usize>) -> Result<Self, Error> {
        let (&ModelConfig { hidden, mlp_bias: bias, .. }, name) =
            (loader.config, |kind: &str| format!("{prefix}.{kind}_proj"));
        let gate_up = ["gate", "up"].map(|kind| Part::new(name(kind), width, part.clone()));
        Ok(Self {
            gate_up: loader.linear(&gate_up, hidden, bias, true)?,
            down: loader.output(&name("down"), width, [part], bias)?,
        })
    }

    fn forward(
        &self,
        backend: &mut B,
        input: &B::Rows,
        gated: &mut B::Rows,
        (write, out): (Write, &mut B::Rows),
        stopwatch: &mut Stopwatch,
    ) {
        backend.project(input, &self.gate_up, Write::Replace, gated);
        stopwatch.record(backend, "mlp_gate_up");
        backend.project(gated, &self.down, write, out);
        stopwatch.record(backend, "mlp_down");
    }
}

impl<B: Backend> Experts<B> {
    fn load(loader: &mut Loader<B>, prefix: &str, config: &ExpertConfig) -> Result<Self, Error> {
        let &ExpertConfig { count, chosen, width, sigmoid, groups, chosen_groups, normalize, scale, .. } = config;
        let (hidden, held, quantize) = (loader.config.hidden, loader.share.experts.clone(), loader.quantizes());
        // A router is never quantised, since a small error there changes which experts run.
        let mut logits = vec![loader.source(&format!("{prefix}.gate.weight"), &[count, hidden])?];
        if config.shared_gate {
            logits.push(loader.source(&format!("{prefix}.shared_expert_gate.weight"), &[1, hidden])?);
        }
        let bias = sigmoid.then(|| loader.floats(&format!("{prefix}.gate.e_score_correction_bias"), &[count]));
        let bias = bias.transpose()?.map(|bias| loader.backend.vector(bias)).transpose()?;

        // Experts are stored in stacks, where gates and values may be fused, or each on its own.
        let mut stack = |kind: &str, rows: usize, columns: usize| {
            let name = format!("{prefix}.experts.{kind}_proj");
            loader.has(&name)?.then(|| loader.source(&name, &[count, rows, columns])).transpose()
        };
        let fused = stack("gate_up", 2 * width, hidden)?;
        let stacks = [stack("gate", width, hidden)?, stack("up", width, hidden)?, stack("down", hidden, width)?];
        let (mut gate_up, mut down) =
            (loader.backend.grouped_matrix(held.len(), chosen), loader.backend.grouped_matrix(held.len(), chosen));
        let matrix = |loader: &mut Loader<B>, expert: usize, kind: usize| {
            let (name, shape) = [("gate", [width, hidden]), ("up", [width, hidden]), ("down", [hidden, width])][kind];
            match (&fused, &stacks[kind]) {
                (Some(fused), _) if kind < 2 => Ok(fused.rows(nth(2 * expert + kind, shape[0]))),
                (_, Some(stack)) => Ok(stack.rows(nth(expert, shape[0]))),
                _ => loader.source(&format!("{prefix}.experts.{expert}.{name}_proj.weight"), &shape),
            }
        };
        for expert in held.clone() {
            let [gates, values] = [0, 1].map(|kind| matrix(loader, expert, kind));
            loader.member(&mut gate_up, &[&gates?, &values?], quantize)?;
        }
        for expert in held.clone() {
            let weights = matrix(loader, expert, 2)?;
            loader.member(&mut down, &[&weights], quantize)?;
        }

        let (shared_prefix, part) = (format!("{prefix}.shared_expert"), loader.share.shared_ffn.clone());
        Ok(Self {
            logits: loader.matrix(&logits, None, false, false)?,
            router: Router { experts: count, chosen, sigmoid, bias, groups, chosen_groups, normalize, scale, held },
            gate_up,
            down,
            shared: (!part.is_empty())
                .then(|| Dense::load(loader, &shared_prefix, config.shared_width, part))
                .transpose()?,
        })
    }
}
