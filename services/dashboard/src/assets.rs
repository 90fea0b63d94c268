//! The files of the page, as they stand in `assets/`.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{MethodRouter, get};

macro_rules! asset {
    ($name:literal) => {
        include_str!(concat!("../assets/", $name))
    };
}

macro_rules! routes {
    ($($kind:literal: [$($name:literal),* $(,)?],)*) => {
        Router::new()$($(.route(concat!("/", $name), file($kind, asset!($name))))*)*
    };
}

pub fn router() -> Router {
    let files = routes! {
        "image/svg+xml": ["icon.svg"],
        "text/css; charset=utf-8": ["base.css", "parts.css", "pages.css"],
        "text/javascript; charset=utf-8": [
            "api.js",
            "chart.js",
            "dialog.js",
            "dom.js",
            "events.js",
            "format.js",
            "grants.js",
            "keys.js",
            "live.js",
            "main.js",
            "parts.js",
            "pages/approvals.js",
            "pages/audit.js",
            "pages/change.js",
            "pages/overview.js",
            "pages/session.js",
            "pages/sessions.js",
            "pages/trace.js",
            "pages/traces.js",
        ],
    };
    files.route("/", file("text/html; charset=utf-8", asset!("index.html")))
}

fn file(kind: &'static str, text: &'static str) -> MethodRouter {
    get(([(CONTENT_TYPE, kind)], text))
}
