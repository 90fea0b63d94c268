//! Builds the library that `src/preload.rs` embeds. It links to no libc, so it fits any image.

use std::env::{self, VarError};
use std::process::Command;

const SOURCE: &str = "preload/statx.rs";

fn main() -> Result<(), VarError> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let built = Command::new(env::var("RUSTC")?)
        .args([SOURCE, "--edition=2024", "--crate-type=cdylib"])
        .args(["--target", &env::var("TARGET")?])
        .args(["--out-dir", &env::var("OUT_DIR")?])
        .args(["-Cpanic=abort", "-Copt-level=s", "-Cstrip=symbols"])
        .arg("-Clink-arg=-nostdlib")
        .status();
    assert!(built.is_ok_and(|it| it.success()), "cannot build {SOURCE}");
    Ok(())
}
