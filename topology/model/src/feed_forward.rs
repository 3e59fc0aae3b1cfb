//! The half of a layer that takes each token alone: one gated MLP, or a mixture of experts.

use crate::limits::{MAX_DIMENSION, MAX_EXPERTS, require, within};
use crate::{Error, Forms, Linear, Rank, Scope, Weight};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedForward {
    Dense(Mlp),
    Experts(Experts),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// GELU's approximation by tanh.
    GeluTanh,
}

/// `down(activation(gate(x)) * up(x))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mlp {
    /// Its module, within a layer.
    pub name: &'static str,
    pub width: usize,
    pub activation: Activation,
    pub bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    pub count: usize,
    /// All of them, unless this is one rank's share.
    pub held: usize,
    pub width: usize,
    pub activation: Activation,
    pub routing: Routing,
    /// The expert that every token uses. It may have a gate.
    pub shared: Option<Mlp>,
    pub shared_gate: bool,
}

/// How a token's experts are chosen and weighed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    pub chosen: usize,
    /// Scores are sigmoids, with a bias for the choice, instead of a softmax.
    pub sigmoid: bool,
    pub groups: usize,
    pub chosen_groups: usize,
    /// The chosen scores are divided by their sum, before they are scaled.
    pub normalize: bool,
    pub scale: f32,
}

pub struct MlpWeights {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

/// One of the three matrices of every expert.
pub struct ExpertMatrix {
    pub stacked: Weight,
    /// If they are stored one by one instead. Its name has [`Weight::EACH`].
    pub each: Weight,
}

pub struct ExpertWeights {
    pub router: Weight,
    pub router_bias: Option<Weight>,
    pub shared_gate: Option<Weight>,
    /// A stack that may be stored in place of `gate` and `up`.
    pub gate_up: Weight,
    pub gate: ExpertMatrix,
    pub up: ExpertMatrix,
    pub down: ExpertMatrix,
}

impl From<Mlp> for FeedForward {
    fn from(mlp: Mlp) -> Self {
        Self::Dense(mlp)
    }
}

impl From<Experts> for FeedForward {
    fn from(experts: Experts) -> Self {
        Self::Experts(experts)
    }
}

impl FeedForward {
    /// One of the size of that rank's share, if each rank gets some.
    pub(crate) fn share(&self, rank: Rank) -> Option<Self> {
        match self {
            Self::Dense(mlp) => mlp.share(rank).map(Self::Dense),
            Self::Experts(experts) => experts.share(rank).map(Self::Experts),
        }
    }

    pub(crate) fn tensors(&self, scope: &Scope) -> Vec<Forms> {
        match self {
            Self::Dense(mlp) => mlp.tensors(scope),
            Self::Experts(experts) => experts.tensors(scope),
        }
    }

    /// About how many F32 values of working space a GPU needs for each row of a step.
    pub(crate) fn working_values(&self, hidden: usize) -> usize {
        match self {
            Self::Dense(mlp) => 3 * mlp.width / 2,
            Self::Experts(experts) => (experts.routing.chosen + 1) * 3 * (hidden + experts.width) / 2 + experts.count,
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match self {
            Self::Dense(mlp) => within("intermediate_size", mlp.width, 1..=MAX_DIMENSION),
            Self::Experts(experts) => experts.check(),
        }
    }
}

impl Mlp {
    pub fn weights(&self, scope: &Scope) -> MlpWeights {
        let scope = scope.within(self.name);
        MlpWeights {
            gate: scope.linear("gate_proj", [self.width, scope.hidden], self.bias),
            up: scope.linear("up_proj", [self.width, scope.hidden], self.bias),
            down: scope.linear("down_proj", [scope.hidden, self.width], self.bias),
        }
    }

    fn tensors(&self, scope: &Scope) -> Vec<Forms> {
        let MlpWeights { gate, up, down } = self.weights(scope);
        [gate, up, down].into_iter().flat_map(Linear::required).collect()
    }

    fn share(&self, rank: Rank) -> Option<Self> {
        (self.width >= rank.count).then(|| Self { width: rank.columns(self.width).len(), ..*self })
    }
}

impl Experts {
    /// With a shared expert of that width, unless it is 0.
    pub(crate) fn with_shared(self, width: usize) -> Self {
        let shared = Mlp { name: "mlp.shared_expert", width, activation: self.activation, bias: false };
        Self { shared: (width > 0).then_some(shared), ..self }
    }

    pub fn weights(&self, scope: &Scope) -> ExpertWeights {
        let scope = scope.within("mlp");
        let stack = |kind: &str, [rows, columns]: [usize; 2]| {
            scope.tensor(&format!("experts.{kind}_proj"), &[self.held, rows, columns])
        };
        let matrix = |kind: &str, shape: [usize; 2]| ExpertMatrix {
            stacked: stack(kind, shape),
            each: scope.weight(&format!("experts.{}.{kind}_proj", Weight::EACH), &shape),
        };
        ExpertWeights {
            router: scope.weight("gate", &[self.count, scope.hidden]),
            router_bias: self.routing.sigmoid.then(|| scope.tensor("gate.e_score_correction_bias", &[self.count])),
            shared_gate: self.shared_gate.then(|| scope.weight("shared_expert_gate", &[1, scope.hidden])),
            gate_up: stack("gate_up", [2 * self.width, scope.hidden]),
            gate: matrix("gate", [self.width, scope.hidden]),
            up: matrix("up", [self.width, scope.hidden]),
            down: matrix("down", [scope.hidden, self.width]),
        }
    }

    fn tensors(&self, scope: &Scope) -> Vec<Forms> {
        let ExpertWeights { router, router_bias, shared_gate, gate_up, gate, up, down } = self.weights(scope);
        let small = [router].into_iter().chain(router_bias).chain(shared_gate).map(Weight::required);
        let routed = [
            vec![vec![gate_up], vec![gate.stacked, up.stacked], vec![gate.each, up.each]],
            vec![vec![down.stacked], vec![down.each]],
        ];
        small.chain(routed).chain(self.shared.iter().flat_map(|shared| shared.tensors(scope))).collect()
    }

    fn share(&self, rank: Rank) -> Option<Self> {
        let shared = self.shared.map_or(Some(None), |shared| shared.share(rank).map(Some))?;
        (self.count >= rank.count).then(|| Self { held: rank.experts(self.count).len(), shared, ..*self })
    }

    fn check(&self) -> Result<(), Error> {
        let Routing { chosen, groups, chosen_groups, .. } = self.routing;
        within("the number of experts", self.count, 1..=MAX_EXPERTS)?;
        within("the width of an expert", self.width, 1..=MAX_DIMENSION)?;
        within("the width of the shared experts", self.shared.map_or(0, |shared| shared.width), 0..=MAX_DIMENSION)?;
        within("n_group", groups, 1..=(self.count / 2).max(1))?;
        within("topk_group", chosen_groups, 1..=groups)?;
        within("num_experts_per_tok", chosen, 1..=self.count / groups * chosen_groups)?;
        require(self.count.is_multiple_of(groups), "n_group must divide the number of experts")
    }
}
