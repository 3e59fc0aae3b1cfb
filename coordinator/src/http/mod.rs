//! The HTTP server: its routes, who may use them, and the ones that only report.

mod access;
mod body;
mod chat;
mod choices;
mod completions;
mod error;
mod messages;
mod options;
mod reply;
mod responses;
mod routes;
mod tokens;
mod turns;
mod usage;
mod vectors;

use std::sync::{Arc, OnceLock};

pub use access::Keys;
pub(crate) use access::labels;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{HeaderValue, StatusCode};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router, middleware};
use body::Body;
use error::ApiError;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::{Engine, Refusal, Status};

pub(crate) const MAX_BODY_BYTES: usize = 4 << 20;

pub struct Api {
    /// Empty while the model is being fetched.
    pub engine: OnceLock<Engine>,
    /// What clients call the model.
    pub name: String,
    /// The folder or hub id that it came from.
    pub root: String,
    pub keys: Keys,
    /// The web pages that browsers let read its replies. `*` is all.
    pub origins: Vec<String>,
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

    fn card(&self, created: i64) -> Result<Value, ApiError> {
        let max_model_len = self.engine()?.status().max_model_len;
        Ok(json!({
            "id": self.name, "object": "model", "created": created, "owned_by": "baton", "root": self.root,
            "max_model_len": max_model_len,
        }))
    }
}

type Shared = State<Arc<Api>>;

/// Starts serving HTTP, and gRPC if it has a listener, on the current runtime. It installs the process's metrics recorder, so it can be called only once.
/// The result, if it is awaited, stops the server once the replies in hand have been sent.
pub fn start(
    listener: TcpListener,
    grpc: Option<TcpListener>,
    api: Arc<Api>,
) -> std::io::Result<impl Future<Output = ()>> {
    let started = chrono::Utc::now().timestamp();
    let mut router = routes::router()
        .route("/v1/models", get(move |api| async move { models(api, started) }))
        .route("/v1/models/{*name}", get(move |api, name| async move { model(api, name, started) }))
        .route("/tokenizer_info", get(tokens::tokenizer_info))
        .route("/health", get(health))
        .route("/live", get(|| async { Json(json!({"status": "alive"})) }))
        .route("/cluster", get(cluster))
        .route("/cluster/replan", post(replan))
        .merge(crate::monitor::routes()?)
        .fallback(|| async { ApiError::new(StatusCode::NOT_FOUND, "there is no such route") })
        .method_not_allowed_fallback(|| async {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(api.clone(), access::guard));
    if !api.origins.is_empty() {
        // Outside the guard, since a browser sends no key when it asks what it may send.
        router = router.layer(cors(&api.origins)?);
    }
    let grpc = grpc.map(|listener| serve(listener, crate::grpc::router(api.clone())));
    let servers = Vec::from_iter([serve(listener, router.with_state(api))].into_iter().chain(grpc));
    Ok(async { _ = futures_util::future::join_all(servers).await })
}

fn serve(listener: TcpListener, router: Router) -> impl Future<Output = ()> {
    // Each token is a small write that must not wait for the last one's acknowledgement.
    let server = axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), router);
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let serving = tokio::spawn(server.with_graceful_shutdown(async { _ = stopped.await }).into_future());
    async {
        drop(stop);
        _ = serving.await;
    }
}

fn cors(origins: &[String]) -> std::io::Result<CorsLayer> {
    let listed = origins.iter().map(|origin| HeaderValue::from_str(origin.trim_end_matches('/')));
    let listed = listed.collect::<Result<Vec<_>, _>>().map_err(std::io::Error::other)?;
    let allowed = if listed.iter().any(|origin| origin == "*") { AllowOrigin::any() } else { listed.into() };
    Ok(CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods(Any)
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any))
}

fn models(State(api): Shared, created: i64) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"object": "list", "data": [api.card(created)?]})))
}

fn model(State(api): Shared, Path(name): Path<String>, created: i64) -> Result<Json<Value>, ApiError> {
    api.check_name(&name)?;
    Ok(Json(api.card(created)?))
}

async fn health(State(api): Shared) -> Result<Json<Value>, ApiError> {
    match api.engine()?.status().not_ready {
        None => Ok(Json(json!({"status": "ready"}))),
        Some(reason) => Err(Refusal::Unavailable(reason).into()),
    }
}

async fn cluster(State(api): Shared) -> Json<Value> {
    let status = api.engine.get().map(Engine::status);
    let ready = status.as_ref().is_some_and(|status| status.not_ready.is_none());
    let Status { generation, answers_changed_in, stages, spares, .. } = status.unwrap_or_default();
    Json(json!({
        "model": api.name, "generation": generation, "ready": ready, "stages": stages, "spares": spares,
        "answers_changed_in": answers_changed_in,
    }))
}

#[derive(Deserialize)]
struct Replan {
    #[serde(default)]
    any_device: bool,
}

async fn replan(State(api): Shared, body: Body) -> Result<Json<Value>, ApiError> {
    let Replan { any_device } = body.read()?;
    Ok(Json(json!({"stages": api.engine()?.replan(!any_device).await?})))
}
