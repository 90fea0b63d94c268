//! One tab of a real, headless Chromium, driven over its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use bulkhead_tests::eventually;
use serde_json::{Value, json};
use tempfile::TempDir;

/// Chromium reads commands on descriptor 3 and answers on 4. The time limit ends a hang.
const LAUNCH: &str = r#"exec timeout 240 chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#;

const FLAGS: [&str; 11] = [
    "--headless",
    "--remote-debugging-pipe",
    "--window-size=1400,1000",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    // Its own sandbox does not start as root, which CI is.
    "--no-sandbox",
    // It reaches nothing but loopback.
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

const NETWORK_CHANGED: &str = "net::ERR_NETWORK_CHANGED";

pub struct Browser {
    process: Child,
    commands: ChildStdin,
    replies: BufReader<ChildStdout>,
    tab: Option<Value>,
    calls: u64,
    /// Chromium abandons a load whenever an interface comes or goes, as with each container.
    must_reload: bool,
    /// Uncaught exceptions, and what the content security policy refused.
    pub faults: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let profile = TempDir::new().unwrap();
        let mut process = Command::new("sh")
            .args(["-c", LAUNCH, "sh"])
            .args(FLAGS)
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut browser = Self {
            commands: process.stdin.take().unwrap(),
            replies: BufReader::new(process.stdout.take().unwrap()),
            process,
            tab: None,
            calls: 0,
            must_reload: false,
            faults: Vec::new(),
            _profile: profile,
        };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.tab = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        browser.go(url);
        browser
    }

    pub fn go(&mut self, url: &str) {
        let outcome = self.call("Page.navigate", json!({ "url": url }));
        self.must_reload |= outcome["errorText"] == NETWORK_CHANGED;
    }

    /// The value of an expression, or null if it throws.
    pub fn eval(&mut self, expression: &str) -> Value {
        if std::mem::take(&mut self.must_reload) {
            self.call("Page.reload", json!({}));
        }
        let call = json!({ "expression": expression, "returnByValue": true });
        self.call("Runtime.evaluate", call)["result"]["value"].take()
    }

    /// Waits for an element that holds this text, and gives the place of its middle.
    pub fn find(&mut self, selector: &str, text: &str) -> (Value, Value) {
        self.locate(selector, text, "")
    }

    fn locate(&mut self, selector: &str, text: &str, then: &str) -> (Value, Value) {
        let script = format!(
            "{{ const all = [...document.querySelectorAll({selector:?})];
                const found = all.find((element) => element.textContent.includes({}));
                {then}
                const {{ x, y, width, height }} = found.getBoundingClientRect();
                [x + width / 2, y + height / 2] }}",
            json!(text)
        );
        eventually(&format!("{selector} shows {text:?}"), || {
            serde_json::from_value(self.eval(&script)).ok()
        })
    }

    pub fn hover(&mut self, selector: &str, text: &str) -> (Value, Value) {
        let (x, y) = self.locate(
            selector,
            text,
            "found.scrollIntoView({ block: 'nearest' });",
        );
        let event = json!({ "type": "mouseMoved", "x": x, "y": y });
        self.call("Input.dispatchMouseEvent", event);
        (x, y)
    }

    pub fn click(&mut self, selector: &str, text: &str) {
        self.click_as(1, selector, text);
    }

    /// `count` is 2 for the second half of a double click.
    pub fn click_as(&mut self, count: u32, selector: &str, text: &str) {
        let (x, y) = self.hover(selector, text);
        for kind in ["mousePressed", "mouseReleased"] {
            let event =
                json!({ "type": kind, "x": x, "y": y, "button": "left", "clickCount": count });
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    /// A character, `Enter` or `Tab`.
    pub fn press(&mut self, key: &str) {
        let (text, code) = match key {
            "Enter" => ("\r", 13),
            "Tab" => ("", 9),
            _ => (key, 0),
        };
        for kind in ["keyDown", "keyUp"] {
            let event =
                json!({ "type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code });
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut command = json!({ "id": self.calls, "method": method, "params": params });
        if let Some(tab) = &self.tab {
            command["sessionId"] = tab.clone();
        }
        let _ = self.commands.write_all(format!("{command}\0").as_bytes());
        loop {
            let mut bytes = Vec::new();
            self.replies.read_until(0, &mut bytes).unwrap();
            assert_eq!(
                bytes.pop(),
                Some(0),
                "Chromium is gone; `make tools` installs it"
            );
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.calls {
                return message["result"].take();
            }
            let entry = &message["params"]["entry"];
            let field = |name| entry[name].as_str().unwrap_or_default();
            let is_needed = !field("url").contains("/api/") && !field("url").ends_with(".svg");
            self.must_reload |= is_needed && field("text").contains(NETWORK_CHANGED);
            let is_refusal = field("source") == "security";
            if is_refusal || message["method"] == "Runtime.exceptionThrown" {
                self.faults.push(message);
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let close = json!({ "id": 0, "method": "Browser.close" });
        let _ = self.commands.write_all(format!("{close}\0").as_bytes());
        let _ = std::io::copy(&mut self.replies, &mut std::io::sink());
        let _ = self.process.wait();
    }
}
