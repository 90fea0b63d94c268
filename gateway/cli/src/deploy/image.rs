//! The services' image: their static binaries on an empty base. It holds what `compose/Dockerfile`
//! would, and is made without a builder.

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::{Binaries, docker};

const DIGEST_LABEL: &str = "dev.bulkhead.binaries";

/// Returns this project's tag for the image of today's binaries. Deployments of one build share
/// the image, and the engine keeps it until the last of their tags is removed.
pub fn ensure(project: &str) -> Result<String> {
    let binaries = Binaries::find()?;
    let digest = digest(binaries.dir())?;
    let tag = format!("{}:{digest}", repository(project));
    if built(&digest)?
        .first()
        .is_none_or(|image| docker::run(&["tag", image, &tag]).is_err())
    {
        import(binaries.dir(), &digest, &tag).context("cannot make the services' image")?;
    }
    Ok(tag)
}

/// The images that deployments have made of these binaries. Any image can carry the label, but the
/// name of one that was pulled has a slash, which `*` does not match.
fn built(digest: &str) -> Result<Vec<String>> {
    let label = format!("label={DIGEST_LABEL}={digest}");
    let name = format!("reference={}:{digest}", repository("*"));
    let found = docker::run(&["images", "--quiet", "--filter", &label, "--filter", &name])?;
    Ok(found.lines().map(str::to_owned).collect())
}

/// Removes the project's tags, but for `keep`.
pub fn remove_tags(project: &str, keep: Option<&str>) -> Result<()> {
    let tags = docker::run(&[
        "image",
        "ls",
        "--format",
        "{{.Repository}}:{{.Tag}}",
        &repository(project),
    ])?;
    for tag in tags.lines().filter(|tag| Some(*tag) != keep) {
        // The engine refuses while another deployment's containers need the image.
        let _ = docker::run(&["image", "rm", tag]);
    }
    Ok(())
}

/// Removes the images that all deployments share, once none is left: the presets', the stage in
/// which bare Compose compiled, and any of the services' that lost its last tag while in use.
pub fn remove_shared() -> Result<()> {
    if !docker::list("volume", "label=com.docker.compose.volume=master-key")?.is_empty() {
        return Ok(());
    }
    let format = "{{.Repository}}:{{.Tag}}";
    let presets = docker::run(&["image", "ls", "--format", format, "bulkhead-preset-*"])?;
    let builders = docker::list("image", "label=dev.bulkhead.builder")?;
    let label = format!("--filter=label={DIGEST_LABEL}");
    let untagged = docker::run(&["images", "--quiet", "--filter=dangling=true", &label])?;
    let builders = builders.iter().map(String::as_str);
    for image in presets.lines().chain(builders).chain(untagged.lines()) {
        // The engine refuses while someone else's container needs it.
        let _ = docker::run(&["image", "rm", image]);
    }
    Ok(())
}

fn repository(project: &str) -> String {
    format!("{project}-services")
}

fn digest(dir: &Path) -> Result<String> {
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    for name in Binaries::names() {
        let mut file = File::open(dir.join(name)).with_context(|| format!("cannot read {name}"))?;
        while let length @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..length]);
        }
    }
    Ok(hex::encode(&hash.finalize()[..12]))
}

fn import(dir: &Path, digest: &str, tag: &str) -> Result<()> {
    let mut import = Command::new("docker")
        .args([
            "import",
            "--change",
            &format!("LABEL {DIGEST_LABEL}={digest}"),
            "-",
            tag,
        ])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let written = write_layer(dir, import.stdin.take().context("stdin was piped")?);
    docker::finish(import.wait_with_output()?)?;
    written
}

fn write_layer(dir: &Path, output: impl Write) -> Result<()> {
    let mut layer = tar::Builder::new(BufWriter::new(output));
    let header = |kind, size| {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(0o755);
        header
    };
    layer.append_data(
        &mut header(tar::EntryType::Directory, 0),
        "bin",
        std::io::empty(),
    )?;
    for name in Binaries::names() {
        let path = dir.join(name);
        let mut header = header(tar::EntryType::Regular, fs::metadata(&path)?.len());
        layer.append_data(&mut header, Path::new("bin").join(name), File::open(path)?)?;
    }
    Ok(layer.into_inner()?.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_strangers_image_with_our_label_is_never_run_as_the_services() {
        let digest = hex::encode(bulkhead_grants::random::<12>());
        let count_with = |project: &str| {
            let name = format!("{}:{digest}", repository(project));
            docker::tests::import(&name, &format!("{DIGEST_LABEL}={digest}"));
            let found = built(&digest);
            docker::run(&["image", "rm", &name]).unwrap();
            found.unwrap().len()
        };
        assert_eq!(count_with("registry.test/agent"), 0);
        assert_eq!(count_with("stranger/agent"), 0);
        assert_eq!(count_with("bulkhead-test"), 1);
    }
}
