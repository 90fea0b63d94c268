//! Puts the services inside the command, for `cargo install --git`.
//!
//! That installs one program, and ignores the `.cargo/config.toml` that makes binaries static. So
//! this builds the others from the same checkout, for `src/deploy/binaries.rs` to embed. In a clone,
//! that same file turns this off.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const EMBED: &str = "BULKHEAD_EMBED_SERVICES";
const SERVICES: &str = include_str!("../../compose/binaries.txt");

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    println!("cargo::rerun-if-env-changed={EMBED}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let archive = out.join("services.tar.gz");
    if env::var(EMBED).is_ok_and(|chosen| chosen == "0") {
        return Ok(fs::write(archive, "")?);
    }

    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..");
    let built = build_services(&workspace, &out.join("target"))?;
    watch_sources(&built, &out)?;
    let mut tar = Command::new("tar");
    tar.arg("-czf").arg(archive).arg("-C").arg(built);
    run(tar.args(SERVICES.lines()))
}

/// Returns the folder that holds them.
fn build_services(workspace: &Path, target_dir: &Path) -> Result<PathBuf> {
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    if !target.ends_with("-linux-gnu") {
        return Err(format!("Bulkhead runs on Linux with glibc, and not on {target}").into());
    }
    run(Command::new(env::var("CARGO")?)
        .current_dir(workspace)
        .args(["build", "--locked", "--target", &target])
        .args(["--workspace", "--exclude", "bulkhead-fuzz"])
        .args((profile == "release").then_some("--release"))
        .args(SERVICES.lines().flat_map(|name| ["--bin", name]))
        // The red team links this crate, which must not start all over again.
        .env(EMBED, "0")
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            "-C\x1ftarget-feature=+crt-static",
        )
        // The outer build holds the locks of its own folders.
        .env("CARGO_TARGET_DIR", target_dir)
        .env("CARGO_BUILD_BUILD_DIR", target_dir))?;
    Ok(target_dir.join(target).join(profile))
}

/// Runs this script again when a service's source changes. Cargo lists those beside each binary.
fn watch_sources(built: &Path, generated: &Path) -> Result {
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    for name in SERVICES.lines() {
        let rule = fs::read_to_string(built.join(name).with_extension("d"))?;
        let sources = rule.split_whitespace().skip(1);
        for source in sources.filter(|source| !Path::new(source).starts_with(generated)) {
            println!("cargo::rerun-if-changed={source}");
        }
    }
    Ok(())
}

fn run(command: &mut Command) -> Result {
    let program = command.get_program().display().to_string();
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{program} ended with {status}").into()),
        Err(error) => Err(format!("cannot run {program}: {error}").into()),
    }
}
