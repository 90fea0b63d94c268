//! The checks of the host's engines. They need no deployment.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use bulkhead_grants::Posture;
use serde_json::Value;

use super::finding::Finding;
use super::services::Containers;
use crate::deploy::docker;
use crate::deploy::sandbox_engine::{SandboxEngine, data_root};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// Docker Engine 20.10's.
const OLDEST_API: (u32, u32) = (1, 41);
const GVISOR_FIX: &str = "run `make gvisor`, or see docs/install.md#gvisor";
const FLOOR_VARIABLE: &str = "BULKHEAD_MIN_FREE_MIB";
const DEFAULT_FLOOR_MIB: u64 = 1024;

/// What an engine says of itself.
pub(super) struct Answer {
    version: String,
    api: String,
    info: Value,
    is_separate: bool,
}

type Asked = Result<Answer, Finding>;

impl Answer {
    /// An engine that hangs is found here, before any call that would wait for it.
    pub(super) async fn of(engine: &SandboxEngine) -> Asked {
        let mut command = tokio::process::Command::from(engine.docker());
        command.args(["version", "--format", "{{.Server.APIVersion}}"]);
        let asked = command.stdin(Stdio::null()).kill_on_drop(true).output();
        let Ok(output) = tokio::time::timeout(ANSWER_TIMEOUT, asked).await else {
            let silent = format!("it gave no answer in {} seconds", ANSWER_TIMEOUT.as_secs());
            return Err(Finding::failed(silent, "restart it, and see its log"));
        };
        let info = engine.info()?;
        let api = docker::finish(output.map_err(anyhow::Error::from)?)?;
        Ok(Self {
            version: info["ServerVersion"].as_str().unwrap_or_default().into(),
            api: api.trim().into(),
            info,
            is_separate: engine.socket().is_some(),
        })
    }
}

pub(super) fn version(engine: &Asked) -> Finding {
    let Answer { version, api, .. } = match engine {
        Ok(answer) => answer,
        Err(silence) => return silence.clone(),
    };
    let numbers = api.split_once('.');
    let numbers = numbers.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    let found = format!("Docker {version}, API {api}");
    if numbers.is_none_or(|numbers| numbers < OLDEST_API) {
        return Finding::failed(found, "upgrade to Docker Engine 20.10 or later");
    }
    Finding::ok(found)
}

pub(super) fn apart(engine: &SandboxEngine, answer: &Asked, host: &Asked) -> Finding {
    if answer.is_ok()
        && host.is_ok()
        && let Err(error) = engine.check_apart()
    {
        return error.into();
    }
    version(answer)
}

/// The demo falls back to runc, so for it these failures are warnings.
pub(super) fn gvisor(engine: &Asked, posture: Posture) -> Finding {
    let Ok(engine) = engine else {
        return no_engine();
    };
    let lacking = |what: &str| Finding::failed(what, GVISOR_FIX);
    let unusable = |what: &str| lacking(what).tolerated_if(posture == Posture::Demo);
    let Some(runsc) = engine.info["Runtimes"].get("runsc") else {
        return unusable("the engine has no `runsc` runtime");
    };
    let path = runsc["path"].as_str().unwrap_or_default();
    if !Path::new(path).ends_with("runsc") {
        let what = "runsc is behind a shim or a wrapper, which hides its flags";
        return Finding::warning(what, "check that it is gVisor with `bulkhead redteam`");
    }
    let words = runsc["runtimeArgs"].as_array().into_iter().flatten();
    let words: Vec<_> = words.filter_map(Value::as_str).collect();
    if !matches!(flag(&words, "host-uds"), Some("open" | "all")) {
        return unusable("runsc lacks --host-uds=open, so no sandbox could reach its sockets");
    }
    // A separate engine may be a compromised isolator's, so nothing that it names is run here.
    let banner = if engine.is_separate {
        Ok("runsc".to_owned())
    } else {
        docker::capture(Command::new(path).arg("--version"), b"")
    };
    let Ok(banner) = banner else {
        return lacking(&format!("{path} is registered, but does not run"));
    };
    if flag(&words, "network") != Some("none") {
        let what = "runsc lacks --network=none, without which some versions do not start";
        return Finding::warning(what, GVISOR_FIX);
    }
    let version = banner.lines().next().unwrap_or_default();
    Finding::ok(format!("{version}, with {}", words.join(" ")))
}

pub(super) fn user_namespace(engine: &Asked) -> Finding {
    let Ok(Answer { info, .. }) = engine else {
        return no_engine();
    };
    let options = info["SecurityOptions"].as_array();
    let has = |name: &str| options.is_some_and(|all| all.contains(&name.into()));
    if has("name=rootless") {
        return Finding::ok("the sandboxes' engine is rootless");
    }
    if has("name=userns") {
        return Finding::ok(
            "sandboxes are remapped; the engine's socket is still root on the host",
        );
    }
    Finding::warning(
        "none, so a sandbox's processes have uids of the host",
        "give sandboxes an engine with userns-remap, and run `bulkhead up --sandbox-engine SOCKET`",
    )
}

/// Judges the fullest of the engines' disks by the isolator's floor.
pub(super) fn free_disk<'a>(
    engines: impl Iterator<Item = &'a Answer>,
    containers: Option<&Containers>,
) -> Finding {
    let measure = |engine: &'a Answer| {
        let root = data_root(&engine.info);
        // Only root can look inside the data root.
        let disk = (root.ancestors()).find_map(|dir| rustix::fs::statvfs(dir).ok())?;
        Some((disk.f_bavail.saturating_mul(disk.f_frsize) >> 20, root))
    };
    let Some((free, root)) = engines.filter_map(measure).min() else {
        return no_engine();
    };
    let floor = containers.and_then(|all| all.setting("isolator", FLOOR_VARIABLE));
    let floor = floor.or_else(|| std::env::var(FLOOR_VARIABLE).ok());
    let floor = (floor.and_then(|text| text.parse().ok())).unwrap_or(DEFAULT_FLOOR_MIB);
    let found = format!("{free} MiB under {}", root.display());
    if free / 2 >= floor {
        return Finding::ok(found);
    }
    Finding::failed(
        format!("{found}, and disk sessions stop below {floor}"),
        "free some space: `bulkhead session rm` removes a workspace",
    )
    .tolerated_if(free >= floor)
}

fn no_engine() -> Finding {
    Finding::skipped("it needs the engine")
}

/// runsc takes one dash or two, and `=` or a space. The last value counts.
fn flag<'a>(arguments: &[&'a str], name: &str) -> Option<&'a str> {
    let words: Vec<_> = arguments.iter().flat_map(|word| word.split('=')).collect();
    let is_it = |word: &str| word.starts_with('-') && word.trim_start_matches('-') == name;
    let pair = words.windows(2).rfind(|pair| is_it(pair[0]));
    pair.map(|pair| pair[1])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::finding::Outcome;
    use super::*;

    fn answer(api: &str, info: Value) -> Asked {
        let (version, api) = (String::new(), api.into());
        Ok(Answer {
            version,
            api,
            info,
            is_separate: false,
        })
    }

    #[test]
    fn an_api_is_judged_by_its_numbers() {
        let judged = |api| version(&answer(api, Value::Null)).outcome;
        assert_eq!(["1.9", "1.40", ""].map(judged), [Outcome::Failed; 3]);
        assert_eq!(["1.41", "1.100", "2.0"].map(judged), [Outcome::Ok; 3]);
    }

    #[test]
    fn gvisor_is_judged_as_the_isolator_would() {
        let judged = |path: &str, flags: &str, posture| {
            let flags: Vec<_> = flags.split(' ').collect();
            let info = json!({ "Runtimes": { "runsc": { "path": path, "runtimeArgs": flags } } });
            gvisor(&answer("1.41", info), posture).outcome
        };
        let hardened = |flags| judged("runsc", flags, Posture::Hardened);
        assert_eq!(hardened("-host-uds all --network none"), Outcome::Ok);
        assert_eq!(hardened("--host-uds=open"), Outcome::Warning);
        assert_eq!(hardened("--host-uds=open --host-uds=none"), Outcome::Failed);
        assert_eq!(judged("runsc", "", Posture::Demo), Outcome::Warning);
        let wrapped = judged("/opt/wrapper", "", Posture::Hardened);
        assert_eq!(wrapped, Outcome::Warning);
        let absent = judged("/absent/runsc", "--host-uds=open", Posture::Demo);
        assert_eq!(absent, Outcome::Failed);
    }

    #[test]
    fn a_program_that_a_separate_engine_names_is_never_run() {
        let flags = ["--host-uds=open", "--network=none"];
        let runsc = json!({ "path": "/absent/runsc", "runtimeArgs": flags });
        let mut engine = answer("1.41", json!({ "Runtimes": { "runsc": runsc } }));
        engine.as_mut().unwrap().is_separate = true;
        assert_eq!(gvisor(&engine, Posture::Hardened).outcome, Outcome::Ok);
    }
}
