//! The HTTP server.
//!
//! A request comes in by one of the `connections` and passes the `guard` and the `intake`. Then `routes` hands it to its
//! dialect: `completions`, `chat`, `responses` or `messages`. That reads the `body` into a [`Request`](crate::Request),
//! with the `options`, `history` and `toolbox` that all share, and `reply` sends the answer's pieces back in the dialect's
//! shapes.

mod access;
mod blocks;
mod body;
mod census;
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
mod lenient;
mod messages;
mod options;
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
use axum::middleware;
pub use connections::serve;
pub(crate) use error::ApiError;
pub(crate) use guard::labels;
pub use intake::Intake;
use tokio::net::TcpListener;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::{Engine, Refusal};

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

/// Starts serving HTTP, and gRPC if it has a listener, on the current runtime. It installs the process's metrics
/// recorder, so it can be called only once. The result, if it is awaited, stops the server once the replies in hand
/// have been sent.
pub fn start(
    listener: TcpListener,
    grpc: Option<TcpListener>,
    api: Arc<Api>,
) -> std::io::Result<impl Future<Output = ()>> {
    let mut router = routes::router()
        .merge(reports::router())
        .merge(crate::monitor::routes()?)
        .fallback(|| async { ApiError::new(StatusCode::NOT_FOUND, "there is no such route") })
        .method_not_allowed_fallback(|| async {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state(api.clone(), intake::take_in))
        .layer(middleware::from_fn_with_state(api.clone(), guard::guard));
    if !api.access.origins.is_empty() {
        // Outside the guard, since a browser sends no key when it asks what it may send.
        router = router.layer(cors(&api.access.origins)?);
    }
    let grpc = grpc.map(|listener| serve(listener, crate::grpc::router(api.clone())));
    let servers = Vec::from_iter([serve(listener, router.with_state(api))].into_iter().chain(grpc));
    Ok(async { _ = futures_util::future::join_all(servers).await })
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
