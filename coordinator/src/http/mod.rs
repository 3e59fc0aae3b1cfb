//! The HTTP server: its routes, who may use them, and the ones that only report.

mod chat;
mod completions;
mod error;
mod fields;
mod reply;

use std::sync::{Arc, OnceLock};

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use error::ApiError;
use fields::Fields;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::{Engine, Refusal, Status};

const MAX_BODY_BYTES: usize = 4 << 20;

pub struct Api {
    /// Empty while the model is being fetched.
    pub engine: OnceLock<Engine>,
    /// What clients call the model.
    pub name: String,
    /// The folder or hub id that it came from.
    pub root: String,
    /// If set, routes under `/v1` and those that change anything need it as a bearer token.
    pub key: Option<String>,
}

impl Api {
    fn engine(&self) -> Result<&Engine, Refusal> {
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

/// Starts serving on the current runtime. It installs the process's metrics recorder, so it can be called only once.
/// The result, if it is awaited, stops the server once the replies in hand have been sent.
pub fn start(listener: TcpListener, api: Arc<Api>) -> std::io::Result<impl Future<Output = ()>> {
    let started = chrono::Utc::now().timestamp();
    let router = Router::new()
        .route("/v1/completions", post(completions::create))
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/models", get(move |api| async move { models(api, started) }))
        .route("/v1/models/{*name}", get(move |api, name| async move { model(api, name, started) }))
        .route("/cluster/replan", post(replan))
        .route_layer(middleware::from_fn_with_state(api.clone(), authorise))
        .route("/health", get(health))
        .route("/live", get(|| async { Json(json!({"status": "alive"})) }))
        .route("/cluster", get(cluster))
        .merge(crate::monitor::routes()?)
        .fallback(|| async { ApiError::new(StatusCode::NOT_FOUND, "there is no such route") })
        .method_not_allowed_fallback(|| async {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(api);
    // Each token is a small write that must not wait for the last one's acknowledgement.
    let server = axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), router);
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let serving = tokio::spawn(server.with_graceful_shutdown(async { _ = stopped.await }).into_future());
    Ok(async {
        drop(stop);
        _ = serving.await;
    })
}

async fn authorise(State(api): Shared, request: Request, next: Next) -> Result<Response, ApiError> {
    if let Some(key) = &api.key {
        let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        // Comparing digests keeps the time taken from telling how much of a guess was right.
        if given.is_none_or(|(_, given)| digest(&SHA256, given).as_ref() != digest(&SHA256, key.as_bytes()).as_ref()) {
            let message = "send this server's API key as `Authorization: Bearer KEY`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"));
        }
    }
    Ok(next.run(request).await)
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

async fn replan(State(api): Shared, body: Result<Bytes, BytesRejection>) -> Result<Json<Value>, ApiError> {
    let body = body.map(|body| if body.is_empty() { Bytes::from("{}") } else { body });
    let mut fields = Fields::parse(body)?;
    let any_device = fields.take("any_device")?.unwrap_or(false);
    Ok(Json(json!({"stages": api.engine()?.replan(!any_device).await?})))
}
