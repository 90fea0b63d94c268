//! What a script can count on, from every command.

use std::collections::{BTreeSet, HashMap};

use bulkhead_tests::{BUSYBOX, Deployment};
use serde_json::Value;

use self::Prints::{Array, Nothing, Object};

enum Prints {
    /// With this key. `key=NAME` keeps its value for later rows, and `NAME~` is that value's start.
    Object(&'static str),
    /// Of objects with this key, at least one.
    Array(&'static str),
    /// It streams or prompts, so it refuses `--json` with this status.
    Nothing(i32),
}

/// Every command, in an order in which each has something to act on.
#[rustfmt::skip]
const THROUGH_THE_GATEWAY: &[(&str, Prints)] = &[
    ("status",                                             Object("deployment_id")),
    ("change submit -g walk --kind image --value IMAGE",   Object("id=CHANGE")),
    ("change pending -g walk",                             Array("id")),
    ("change show CHANGE~",                                Object("summary")),
    ("change approve CHANGE",                              Object("state")),
    ("change history --last 1",                            Array("id")),
    ("change watch",                                       Nothing(2)),
    ("group list",                                         Array("id")),
    ("grant list -g walk",                                 Array("rule")),
    ("secret set walk --host example.test",                Object("id")),
    ("secret list",                                        Array("id")),
    ("secret rm walk",                                     Object("id")),
    ("run -g walk -C project --detach -- sh script",       Object("id=SESSION")),
    ("exec SESSION~ -- true",                              Nothing(125)),
    ("attach SESSION~",                                    Nothing(125)),
    ("logs SESSION~",                                      Object("stdout")),
    ("cp project/script SESSION~:copy",                    Object("id")),
    ("diff SESSION~",                                      Object("files")),
    ("apply SESSION~ --yes",                               Object("applied")),
    ("change submit -g walk --preset go --session SESSION~", Object("id=UNWANTED")),
    ("change reject UNWANTED~",                            Object("state")),
    ("session list -g walk",                               Array("id")),
    ("session show SESSION~",                              Object("limits")),
    ("session stop SESSION~",                              Object("stop_reason")),
    ("session resume SESSION~",                            Object("state")),
    ("audit list --session SESSION~",                      Array("sequence")),
    ("session rm SESSION~",                                Object("id")),
    ("grant revoke CHANGE~.0",                             Object("state")),
    ("chat -g dev-agent hello",                            Object("id=CHAT")),
    ("usage --session CHAT~",                              Array("requests")),
    ("audit verify",                                       Object("intact")),
];

#[rustfmt::skip]
const ON_THE_HOST: &[(&str, Prints)] = &[
    ("completions zsh",               Object("script")),
    ("preset list",                   Array("id")),
    ("operator add bob",              Object("id")),
    ("operator list",                 Array("id")),
    ("operator token bob --rotate",   Object("token")),
    ("operator quorum 1 --yes",       Object("quorum")),
    ("operator rm bob --yes",         Object("id")),
    ("master-key rotate",             Object("sealed")),
    ("master-key seal",               Object("sealed")),
    ("unseal",                        Object("sealed")),
    ("master-key remove-passphrase",  Object("sealed")),
    ("backup saved.age",              Object("file")),
    ("restore saved.age --force",     Object("id")),
    ("down",                          Object("purged")),
];

/// These build an image, take minutes or never end, and have tests of their own.
const ELSEWHERE: &[&str] = &["dashboard", "doctor", "preset use", "redteam"];

#[test]
fn every_command_prints_one_json_value_or_else_only_an_error() {
    let mut walk = Walk {
        mesh: Deployment::unstarted(),
        ids: HashMap::from([("IMAGE", BUSYBOX.to_owned())]),
    };
    std::fs::create_dir(walk.mesh.dir.join("project")).unwrap();
    std::fs::write(walk.mesh.dir.join("project/script"), "echo hi; sleep 600").unwrap();

    walk.step("up --demo", &Object("address"));
    for (line, prints) in THROUGH_THE_GATEWAY.iter().chain(ON_THE_HOST) {
        walk.step(line, prints);
    }
    for (line, prints) in THROUGH_THE_GATEWAY {
        let status = match prints {
            Nothing(status) => *status,
            _ if line.starts_with("run ") => 125,
            _ => 3,
        };
        walk.step(line, &Nothing(status));
    }
}

#[test]
fn no_command_is_left_out() {
    let mesh = Deployment::unstarted();
    let rows = THROUGH_THE_GATEWAY.iter().chain(ON_THE_HOST);
    let lines = rows.map(|(line, _)| line).chain(ELSEWHERE).chain(&["up"]);
    let lines: BTreeSet<_> = lines.map(|line| format!("{line} ")).collect();

    let (mut unseen, mut leaves) = (vec![String::new()], 0);
    while let Some(path) = unseen.pop() {
        let words: Vec<_> = path.split_whitespace().collect();
        let help = mesh.bulkhead(&words).args(&["--help"]).ok();
        let Some((_, rest)) = help.split_once("\nCommands:\n") else {
            assert!(lines.iter().any(|line| line.starts_with(&path)), "{path}");
            leaves += 1;
            continue;
        };
        let listed = rest.lines().take_while(|line| !line.is_empty());
        let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        let names = names.filter(|name| !["", "help"].contains(name));
        unseen.extend(names.map(|name| format!("{path}{name} ")));
    }
    assert!(leaves > 40, "{leaves}");
}

struct Walk {
    mesh: Deployment,
    ids: HashMap<&'static str, String>,
}

impl Walk {
    fn step(&mut self, line: &str, prints: &Prints) {
        let mut line = line.to_owned();
        for (name, id) in &self.ids {
            line = line
                .replace(&format!("{name}~"), &id[..8])
                .replace(name, id);
        }
        let words: Vec<_> = line.split(' ').collect();
        let run = self.mesh.bulkhead(&["--json"]).args(&words);
        let mut run = run.dir(&self.mesh.dir).stdin("a-secret-or-a-passphrase");
        match *prints {
            Object(wanted) => {
                let (key, name) = wanted.split_once('=').unwrap_or((wanted, ""));
                let value = run.json();
                check(&line, &value, key);
                if !name.is_empty() {
                    self.ids
                        .insert(name, value[key].as_str().unwrap().to_owned());
                }
            }
            Array(key) => {
                let value = run.json();
                assert!(value[0].is_object(), "{line}: {value}");
                value
                    .as_array()
                    .unwrap()
                    .iter()
                    .for_each(|item| check(&line, item, key));
            }
            Nothing(status) => {
                let ran = run.run();
                let is_one_error =
                    ran.stderr.starts_with("error: ") && ran.stderr.lines().count() == 1;
                assert!(
                    ran.code == status && ran.stdout.is_empty() && is_one_error,
                    "{line}: {ran:?}"
                );
            }
        }
    }
}

/// Keys are in snake case, and times in RFC 3339 and UTC.
fn check(line: &str, value: &Value, wanted: &str) {
    assert!(!value[wanted].is_null(), "{line}: no {wanted} in {value}");
    for (key, value) in value.as_object().unwrap() {
        let is_snake = key
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        let is_time = |text: &str| text.get(10..11) == Some("T") && text.ends_with('Z');
        let needs_time = (key == "time" || key.ends_with("_time")) && !value.is_null();
        assert!(
            is_snake && (!needs_time || value.as_str().is_some_and(is_time)),
            "{line}: {key}"
        );
    }
}
