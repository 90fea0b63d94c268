//! Compiles the protos with protox, so that building needs no `protoc`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use prost::Message;

/// Messages that carry a key. They get a `Debug` that hides it, in `lib.rs`.
const KEY_BEARING: [&str; 4] = [
    ".bulkhead.guest.v1.ConfigureRequest",
    ".bulkhead.keyvault.v1.CreateSessionKeyResponse",
    ".bulkhead.keyvault.v1.GetSessionKeyResponse",
    ".bulkhead.keyvault.v1.LeaseSecretResponse",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=bulkhead");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let public = protox::compile(protos_in("bulkhead/gateway".as_ref())?, ["."])?;
    fs::write(out.join("public.bin"), public.encode_to_vec())?;

    let all = protox::compile(protos_in("bulkhead".as_ref())?, ["."])?;
    fs::write(out.join("all.bin"), all.encode_to_vec())?;

    tonic_prost_build::configure()
        .btree_map(".")
        .bytes(".bulkhead.gateway.v1.FilePart.data")
        .bytes(".bulkhead.gateway.v1.ProcessInput")
        .bytes(".bulkhead.gateway.v1.ProcessOutput")
        .skip_debug(KEY_BEARING)
        .compile_fds(all)?;
    Ok(())
}

fn protos_in(dir: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(protos_in(&path)?);
        } else if path
            .extension()
            .is_some_and(|extension| extension == "proto")
        {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}
