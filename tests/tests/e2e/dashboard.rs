//! The dashboard, in a real browser.

#[path = "../../browser/mod.rs"]
mod browser;

use std::io::{BufRead, BufReader};
use std::process::Child;

use axum::Router;
use browser::Browser;
use bulkhead_tests::{BUSYBOX, DEBIAN, Deployment, Run, demo, hardened, serve};
use serde_json::Value;

/// `bulkhead dashboard`, until it is dropped.
struct Served {
    process: Child,
    link: String,
}

impl Served {
    fn by(mesh: &Deployment) -> Self {
        let mut process = mesh.bulkhead(&["dashboard"]).spawn();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let link = lines.next().unwrap().unwrap();
        Self { process, link }
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        Run::new("sh", &["-c", &format!("kill {}", self.process.id())]).run();
        let _ = self.process.wait();
    }
}

/// A page of the dashboard that this link logs in to.
fn page(link: &str, path: &str) -> String {
    format!("{}#/{path}", link.split_once('#').unwrap().0)
}

fn log_in(link: &str) -> Browser {
    let mut tab = Browser::open(link);
    tab.find(".presence", "Live");
    tab
}

fn submit(mesh: &Deployment, group: &str, host: &str) -> String {
    let flags = ["--group", group, "--kind", "egress", "--value", host];
    mesh.id_from(&[&["change", "submit"], &flags[..]].concat())
}

#[test]
fn a_blocked_request_is_approved_in_the_page_then_passes_and_is_traced() {
    // In this posture only the operator's own key can approve.
    let mesh = hardened();
    let site = serve(Router::new().fallback(async || "let through"));
    let group = mesh.group(&format!(
        "image = '{DEBIAN}'\n[[egress]]\nhost = '{site}'\npaths = ['/elsewhere']"
    ));
    let session = mesh.session(&group, "runsc");
    let url = format!("http://{site}/report");
    let curl = ["curl", "--fail", "--silent", "--noproxy", "", &url];
    let fetch = || mesh.bulkhead(&["exec", &session, "--"]).args(&curl);
    let served = Served::by(mesh);
    let mut tab = log_in(&served.link);
    assert_eq!(tab.eval("location.hash + document.cookie"), "#/overview");
    tab.find(".chips", "hardened posture");
    tab.go(&page(&served.link, &format!("sessions/{session}")));
    tab.find(".timeline", "Session started");

    fetch().fails(&[]);
    tab.find(".timeline li:has(.bad)", &url);
    tab.click("nav a", "Approvals");
    tab.click(".row-link", &site.to_string());
    tab.find(".timeline", &url);
    tab.click("button", "Approve");
    tab.click_as(2, "dialog button", "Sign and approve");
    tab.click("dialog button", "Sign and approve");
    tab.find(".facts", "approved");
    assert_eq!(fetch().ok(), "let through");

    tab.click(".timeline li > a", "Trace");
    for service in ["gateway", "egress-proxy", "keyvault"] {
        tab.find(".waterfall .service", service);
    }
    tab.go(&page(&served.link, &format!("sessions/{session}")));
    tab.find(".timeline", "Request allowed");
    tab.click(".grants li:last-child button", "Revoke");
    tab.find("dialog .diff", &site.to_string());
    tab.click("dialog button", "Revoke");
    tab.find(".timeline", "Grant revoked");
    fetch().fails(&[]);
    tab.click("button", "Stop session");
    tab.click("dialog button", "Stop session");
    tab.find(".facts", "stopped");
    assert_eq!(
        mesh.json(&["session", "show", &session])["state"],
        "stopped"
    );
    assert_eq!(tab.faults, [Value::Null; 0]);
}

#[test]
fn updates_move_nothing_under_the_pointer_and_the_keyboard_alone_can_narrow() {
    let (mesh, group) = (demo(), demo().group(""));
    let served = Served::by(mesh);
    let mut tab = log_in(&served.link);
    tab.press("2");
    let first = submit(mesh, &group, "first.test");
    let second = submit(mesh, &group, "second.test");
    tab.find(".row-link", "first.test");
    let place = tab.hover(".row-link", "second.test");
    mesh.bulkhead(&["change", "reject", &first]).ok();
    submit(mesh, &group, "third.test");
    tab.find("tr:has(.bad)", "first.test");
    tab.find(".row-link", "third.test");
    assert_eq!(tab.find("tr:hover .row-link", "second.test"), place);

    tab.click(".row-link", "second.test");
    let place = tab.hover("button", "Approve");
    submit(mesh, &group, "second.test");
    tab.find(".facts", "2 times");
    assert_eq!(tab.find("button:hover", "Approve"), place);

    // Uses: "Once". Then past Time and Reject; in the dialog, past Cancel.
    for key in ["Tab", "Tab", "O", "Tab", "Tab", "Tab", "Enter"] {
        tab.press(key);
    }
    tab.find("dialog .diff", "good for 1 use");
    for key in ["Enter", "Tab", "Tab", "Enter"] {
        tab.press(key);
    }
    tab.find(".grants", "1 use left");
    let original = mesh.json(&["change", "show", &second]);
    assert_eq!(original["state"], "superseded");
    assert_eq!(tab.faults, [Value::Null; 0]);
}

#[test]
fn the_dashboard_that_up_starts_shows_markup_as_text_and_only_reads() {
    let (mesh, group) = (demo(), demo().group(&format!("image = '{BUSYBOX}'")));
    let session = mesh.session(&group, "runc");
    let markup = "<img src=x onerror=alert(1)><b>urgent</b>";
    let ask = ["/.bulkhead/bin/guest", "ask", "egress", "markup.test"];
    mesh.bulkhead(&["exec", &session, "--"])
        .args(&ask)
        .args(&["--reason", &format!("{markup}\u{202e}")])
        .ok();
    let link = mesh.read("dashboard");

    let mut tab = Browser::open(&page(&link, "approvals"));
    tab.find("h1", "not logged in");
    tab.go(&link);
    tab.find(".presence", "Read-only");
    tab.find(".services", "keyvault");
    tab.find(".chart", "now");
    let id = mesh.pending(&group)[0]["id"].as_str().unwrap().to_owned();
    tab.go(&page(&link, &format!("approvals/{id}")));
    tab.find("blockquote", &format!(r"{markup}\u{{202e}}"));
    let unwanted = "document.querySelectorAll('blockquote *, main button').length";
    assert_eq!(tab.eval(unwanted), 0);
    tab.find(".decision", "read-only");
    for (key, selector, text) in [
        ("3", "td", group.as_str()),
        ("4", "td .service", "gateway"),
        ("5", ".verdict", "The chain verifies"),
    ] {
        tab.press(key);
        tab.find(selector, text);
    }
    assert_eq!(tab.faults, [Value::Null; 0]);

    let injection = "try { document.body.innerHTML = '<b>'; 'parsed' } catch { 'refused' }";
    assert_eq!(tab.eval(injection), "refused");
    mesh.bulkhead(&["session", "rm", &session]).ok();
}
