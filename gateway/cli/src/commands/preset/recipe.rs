//! The presets' files, and the building of their images.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write, stderr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::deploy::{SandboxEngine, docker};
use crate::home::Home;
use crate::output;

/// What a recipe has pip download, if anything.
const REQUIREMENTS: &str = "requirements.txt";

/// One folder of `compose/presets`.
pub struct Recipe {
    pub name: &'static str,
    /// What to run in its sandbox.
    pub program: &'static str,
    pub policy: &'static str,
    /// The build context, by file name.
    pub files: &'static [(&'static str, &'static str)],
}

macro_rules! recipe {
    ($name:literal, $program:literal, [$($file:literal),*]) => {
        Recipe {
            name: $name,
            program: $program,
            policy: recipe!(@read $name, "policy.toml"),
            files: &[$(($file, recipe!(@read $name, $file))),*],
        }
    };
    (@read $name:literal, $file:literal) => {
        include_str!(concat!("../../../../../compose/presets/", $name, "/", $file))
    };
}

pub static RECIPES: [Recipe; 3] = [
    recipe!(
        "claude",
        "claude",
        ["Dockerfile", "requirements.txt", "claude.sh"]
    ),
    recipe!(
        "codex",
        "codex",
        ["Dockerfile", "requirements.txt", "codex.sh", "config.toml"]
    ),
    recipe!("python", "bash", ["Dockerfile"]),
];

/// How an image is built.
#[derive(clap::Args)]
pub struct Build {
    /// Build on this image, which needs Python 3 with venv, git and bash [default: the recipe's]
    #[arg(long, value_name = "IMAGE")]
    base_image: Option<String>,
    /// Build with no network, from the wheels in this folder
    #[arg(long, value_name = "DIR")]
    wheels: Option<PathBuf>,
}

impl Recipe {
    /// What the policy's first comment says.
    pub fn summary(&self) -> &'static str {
        let first = self.policy.lines().next().unwrap_or_default();
        first.trim_start_matches("# ")
    }

    fn default_base(&self) -> &'static str {
        let mut lines = self.files.iter().flat_map(|(_, text)| text.lines());
        let base = lines.find_map(|line| line.strip_prefix("ARG BASE="));
        base.expect("every recipe names its base")
    }

    /// The image's name. Another recipe or base gives another name.
    pub fn tag(&self, build: &Build) -> String {
        let mut hash = Sha256::new();
        for (name, text) in self.files {
            hash.update([name, "\0", text, "\0"].concat());
        }
        hash.update(self.base(build));
        let digest = hex::encode(&hash.finalize()[..6]);
        format!("bulkhead-preset-{}:{digest}", self.name)
    }

    /// Returns the image's id, having built it if it is missing or its base has moved on.
    pub fn ensure_image(&self, build: &Build, home: &Home) -> Result<String> {
        docker::engine()?;
        let sandboxes = SandboxEngine::of(home)?;
        sandboxes.info()?;
        let (tag, base) = (self.tag(build), self.base(build));
        let layers = |image| inspect(image, "{{range .RootFS.Layers}}{{.}} {{end}}");
        let is_current =
            layers(&tag).is_ok_and(|ours| ours.starts_with(&layers(base).unwrap_or_default()));
        if !is_current {
            output::note(format!("Building {tag} on {base}."));
            self.build(&tag, base, build.wheels.as_deref())?;
        }
        // A separate engine has no network to build with.
        sandboxes.receive_image(&tag)
    }

    fn base<'a>(&self, build: &'a Build) -> &'a str {
        build.base_image.as_deref().unwrap_or(self.default_base())
    }

    fn build(&self, tag: &str, base: &str, wheels: Option<&Path>) -> Result<()> {
        let wheels = wheels.map(find_wheels).transpose()?;
        let mut command = Command::new("docker");
        command.args(["build", "--force-rm", "--tag", tag]);
        command.args(["--build-arg", &format!("BASE={base}")]);
        let downloads = self.files.iter().any(|(name, _)| *name == REQUIREMENTS);
        if wheels.is_some() || !downloads {
            command.args(["--network", "none"]);
        }
        let piped = command.arg("-").stdin(Stdio::piped()).stdout(stderr());
        let mut child = piped.spawn().context("cannot run `docker build`")?;
        let input = child.stdin.take().context("stdin was piped")?;
        let written = self.write_context(&wheels.unwrap_or_default(), input);
        ensure!(
            child.wait()?.success(),
            "cannot build {tag}, for the reason above; with no registry in reach, give \
             --base-image and --wheels"
        );
        written.context("cannot send the recipe to Docker")
    }

    fn write_context(&self, wheels: &[PathBuf], output: impl Write) -> io::Result<()> {
        let mut context = tar::Builder::new(BufWriter::new(output));
        let header = |size| {
            let mut header = tar::Header::new_gnu();
            header.set_size(size);
            header.set_mode(0o644);
            header
        };
        for &(name, text) in self.files {
            let text = match name {
                REQUIREMENTS if !wheels.is_empty() => &format!("--no-index\n{text}"),
                _ => text,
            };
            context.append_data(&mut header(text.len() as u64), name, text.as_bytes())?;
        }
        for path in wheels {
            let (file, name) = (File::open(path)?, path.file_name().unwrap_or_default());
            context.append_data(&mut header(file.metadata()?.len()), name, file)?;
        }
        context.into_inner()?.flush()
    }
}

fn inspect(image: &str, format: &str) -> Result<String> {
    let found = docker::run(&["image", "inspect", "--format", format, "--", image])?;
    Ok(found.trim().to_owned())
}

fn find_wheels(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.with_context(|| format!("cannot read {}", dir.display()))?;
    let mut wheels: Vec<_> = entries.iter().map(fs::DirEntry::path).collect();
    wheels.retain(|path| path.extension().is_some_and(|end| end == "whl"));
    ensure!(
        !wheels.is_empty(),
        "{} holds no .whl file; fill it with `pip download`",
        dir.display()
    );
    Ok(wheels)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_file_of_every_recipe_is_built_in() {
        let presets = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../compose/presets");
        let paths = |dir| fs::read_dir(dir).unwrap().map(|it| it.unwrap().path());
        let folders = paths(presets.clone()).filter(|path| path.is_dir());
        let mut built_in = BTreeSet::new();
        for recipe in &RECIPES {
            let names = recipe.files.iter().map(|(name, _)| *name);
            let dir = presets.join(recipe.name);
            built_in.extend(names.chain(["policy.toml"]).map(|name| dir.join(name)));
            assert!(recipe.default_base().starts_with("python:"));
        }
        assert_eq!(built_in, folders.flat_map(paths).collect());
    }
}
