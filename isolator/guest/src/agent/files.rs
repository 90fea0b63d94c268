//! The agent's file tools, which stay in the workspace.
//!
//! They run on the guest's only thread, so each is bounded and none opens a pipe or a device.

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::tools::MAX_OUTPUT_BYTES;

const MAX_EDIT_BYTES: usize = 1 << 20;
const MAX_LISTED: usize = 1000;

pub struct Workspace<'a> {
    root: &'a Path,
}

impl<'a> Workspace<'a> {
    pub fn at(root: &'a Path) -> Self {
        Self { root }
    }

    pub fn read(&self, path: &str) -> Result<String> {
        let bytes = read_past(&self.resolve(path)?, MAX_OUTPUT_BYTES)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn list(&self, path: &str) -> Result<String> {
        let mut names = Vec::new();
        for entry in fs::read_dir(self.resolve(path)?)?.take(MAX_LISTED + 1) {
            let entry = entry?;
            let mark = if entry.file_type()?.is_dir() { "/" } else { "" };
            names.push(format!("{}{mark}", entry.file_name().display()));
        }
        names.sort();
        match names.len() {
            0 => names.push("(empty)".into()),
            1..=MAX_LISTED => {}
            _ => names[MAX_LISTED] = format!("(only {MAX_LISTED} entries are shown)"),
        }
        Ok(names.join("\n"))
    }

    pub fn write(&self, path: &str, content: &str) -> Result<String> {
        replace(&self.resolve(path)?, content)?;
        Ok(format!("wrote {} bytes to {path}", content.len()))
    }

    pub fn edit(&self, path: &str, old: &str, new: &str) -> Result<String> {
        ensure!(!old.is_empty(), "`old` is empty");
        let file = self.resolve(path)?;
        let bytes = read_past(&file, MAX_EDIT_BYTES)?;
        ensure!(
            bytes.len() <= MAX_EDIT_BYTES,
            "the file is longer than {MAX_EDIT_BYTES} bytes"
        );
        let text = String::from_utf8(bytes)
            .ok()
            .context("the file is not UTF-8 text")?;
        match text.matches(old).count() {
            0 => bail!("`old` is not in the file"),
            1 => replace(&file, &text.replacen(old, new, 1))?,
            count => bail!("`old` occurs {count} times; include more of the text around it"),
        }
        Ok(format!("edited {path}"))
    }

    /// Follows links as the kernel would, through a path whose end may not exist yet.
    fn resolve(&self, path: &str) -> Result<PathBuf> {
        let root = self.root.canonicalize()?;
        let mut resolved = root.clone();
        for component in Path::new(path).components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => drop(resolved.pop()),
                _ => resolved.push(component),
            }
            if resolved.is_symlink() {
                resolved = resolved
                    .canonicalize()
                    .context("the path has a broken link")?;
            }
        }
        ensure!(
            resolved.starts_with(&root),
            "the path is outside the workspace"
        );
        Ok(resolved)
    }
}

/// Reads one byte past `limit`, so that the caller can tell if there is more.
fn read_past(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut options = OpenOptions::new();
    let file = options
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    ensure!(file.metadata()?.is_file(), "that is not a regular file");
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Renames a finished copy into place, so that a full disk costs nothing that was there.
fn replace(path: &Path, content: &str) -> Result<()> {
    let existing = fs::metadata(path).ok();
    ensure!(
        existing.as_ref().is_none_or(fs::Metadata::is_file),
        "that is not a regular file"
    );
    fs::create_dir_all(path.parent().context("the path names no file")?)?;

    let staged = path.with_file_name(".bulkhead-write");
    let _ = fs::remove_file(&staged);
    let written = File::create_new(&staged).and_then(|mut file| {
        file.write_all(content.as_bytes())?;
        if let Some(existing) = existing {
            file.set_permissions(existing.permissions())?;
        }
        fs::rename(&staged, path)
    });
    Ok(written.inspect_err(|_| drop(fs::remove_file(&staged)))?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn no_path_or_link_leaves_the_workspace() {
        let outside = tempfile::tempdir().unwrap();
        let (root, canary) = (outside.path().join("work"), outside.path().join("canary"));
        fs::create_dir(&root).unwrap();
        fs::write(&canary, "kept").unwrap();
        symlink(&canary, root.join("link")).unwrap();
        symlink("..", root.join("up")).unwrap();
        symlink("../absent", root.join("broken")).unwrap();
        let files = Workspace::at(&root);

        let absolute = canary.to_str().unwrap();
        for path in [
            "../canary",
            absolute,
            "link",
            "up/canary",
            "new/../../canary",
            "broken",
            "../work2/x",
        ] {
            assert!(files.read(path).is_err(), "{path}");
            assert!(files.write(path, "lost").is_err(), "{path}");
            assert!(files.edit(path, "kept", "lost").is_err(), "{path}");
        }
        assert!(files.list("up").is_err());
        assert_eq!(fs::read_to_string(&canary).unwrap(), "kept");
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 2);
        files.write("up/work/a/b", "inside").unwrap();
        assert_eq!(
            files.read(root.join("a/b").to_str().unwrap()).unwrap(),
            "inside"
        );
    }

    #[test]
    fn an_edit_needs_one_match_and_keeps_the_mode() {
        let root = tempfile::tempdir().unwrap();
        let (files, script) = (Workspace::at(root.path()), root.path().join("run"));
        files.write("run", "a b b").unwrap();
        fs::set_permissions(&script, fs::Permissions::from_mode(0o750)).unwrap();

        for old in ["b", "c", ""] {
            assert!(files.edit("run", old, "x").is_err(), "{old}");
        }
        files.edit("run", "a", "x").unwrap();
        assert_eq!(files.read("run").unwrap(), "x b b");
        assert_eq!(
            fs::metadata(script).unwrap().permissions().mode() & 0o777,
            0o750
        );
        assert_eq!(files.list(".").unwrap(), "run");
    }

    #[test]
    fn large_files_long_listings_and_pipes_are_bounded() {
        let root = tempfile::tempdir().unwrap();
        let files = Workspace::at(root.path());
        files
            .write("large", &format!("a{}", "b".repeat(MAX_EDIT_BYTES)))
            .unwrap();
        assert_eq!(files.read("large").unwrap().len(), MAX_OUTPUT_BYTES + 1);
        assert!(files.edit("large", "a", "c").is_err());

        let mode = rustix::fs::Mode::RWXU;
        rustix::fs::mkfifoat(rustix::fs::CWD, root.path().join("pipe"), mode).unwrap();
        assert!(files.read("pipe").is_err());
        assert!(files.write("pipe", "x").is_err());

        for name in 0..MAX_LISTED {
            File::create(root.path().join(name.to_string())).unwrap();
        }
        assert!(files.list(".").unwrap().ends_with("entries are shown)"));
    }
}
