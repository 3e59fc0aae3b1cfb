//! The HTTP server.
//!
//! A request comes in by one of the `connections` and passes the `guard` and the `intake`. Then `routes` hands it to its
//! dialect: `completions`, `chat`, `responses` or `messages`. That reads the `body` into a [`Request`](crate::Request),
//! with the `options`, `history` and `toolbox` that all share, and `reply` sends the answer's pieces back in the dialect's
//! shapes.

mod access;
mod blocks;
mod body;
mod chat;
mod choices;
mod completions;
mod connections;
mod content;
mod error;
mod exchange;
mod guard;
mod history;
mod intake;
mod json_size;
mod lenient;
mod messages;
mod monitoring;
mod options;
mod receive;
mod reply;
mod reports;
mod responses;
mod routes;
mod scores;
mod tokens;
mod toolbox;
mod turns;
mod usage;
mod vectors;

use std::sync::{Arc, OnceLock};

pub use access::{Access, Keys};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderValue, StatusCode};
use axum::{Router, middleware};
pub use connections::serve;
pub(crate) use error::ApiError;
pub(crate) use guard::labels;
pub use intake::Intake;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::engine::Engine;
use crate::refusal::Refusal;

pub(crate) const MAX_BODY_BYTES: usize = 4 << 20;

pub struct Api {
    /// Empty while the model is being fetched.
    pub engine: OnceLock<Engine>,
    /// What clients call the model.
    pub name: String,
    /// The folder or hub id that it came from.
    pub root: String,
    pub access: Access,
    pub intake: Intake,
}

impl Api {
    pub(crate) fn engine(&self) -> Result<&Engine, Refusal> {
        self.engine.get().ok_or_else(|| Refusal::Unavailable("the model is being fetched".into()))
    }

    fn check_name(&self, model: &str) -> Result<(), ApiError> {
        let message = || format!("the model {model:?} doesn't exist; this server has {:?}", self.name);
        if model == self.name {
            Ok(())
        } else {
            Err(ApiError::new(StatusCode::NOT_FOUND, message()).code("model_not_found"))
        }
    }
}

type Shared = State<Arc<Api>>;

/// It installs the process's metrics recorder, so it can be called only once.
pub(crate) fn router(api: Arc<Api>) -> std::io::Result<Router> {
    let mut router = routes::router()
        .merge(reports::router())
        .merge(monitoring::router()?)
        .fallback(|| async { ApiError::new(StatusCode::NOT_FOUND, "there is no such route") })
        .method_not_allowed_fallback(|| async {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state(api.clone(), receive::take_in))
        .layer(middleware::from_fn_with_state(api.clone(), guard::guard));
    if !api.access.origins.is_empty() {
        // Outside the guard, since a browser sends no key when it asks what it may send.
        router = router.layer(cors(&api.access.origins)?);
    }
    Ok(router.with_state(api))
}

fn cors(origins: &[String]) -> std::io::Result<CorsLayer> {
    let listed = origins.iter().map(|origin| HeaderValue::from_str(origin));
    let listed = listed.collect::<Result<Vec<_>, _>>().map_err(std::io::Error::other)?;
    let allowed = if listed.iter().any(|origin| origin == "*") { AllowOrigin::any() } else { listed.into() };
    Ok(CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods(Any)
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any))
}
