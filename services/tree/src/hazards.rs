//! Files that the host's tools act on unasked, and links that lead out of a folder.
//!
//! The lists cover what runs on opening, entering, committing or pushing a folder. A build script
//! or a test runs only when asked to, and is for the reader of the diff to judge.

use std::collections::HashSet;

use crate::{Node, Target, TreePath};

const LEAVES: &str = "it is a link that leads out of the folder";
const CHAINED: &str = "it is a link that passes through another new link";
/// As many links as Linux follows in one path.
pub(crate) const MAX_HOPS: usize = 40;

/// A reason, and the names that it holds for at any depth. A folder's name covers all it holds.
#[rustfmt::skip]
const RUN_LATER: [(&str, &[&str]); 7] = [
    ("Bulkhead acts on it", &[".bulkhead"]),
    ("git acts on it", &[
        ".git", ".gitattributes", ".gitconfig", ".githooks", ".gitmodules", ".hg", ".husky", ".jj",
        ".lefthook", ".lefthook.yml", ".lfsconfig", ".pre-commit-config.yaml", "lefthook.yml",
        "lefthook.yaml", "lefthook-local.yml",
    ]),
    ("editors act on it", &[
        ".devcontainer", ".devcontainer.json", ".dir-locals.el", ".exrc", ".fleet", ".helix",
        ".idea", ".lazy.lua", ".nvim.lua", ".nvimrc", ".vim", ".vimrc", ".vscode", ".zed",
        "*.code-workspace", "*.sublime-project",
    ]),
    ("coding agents act on it", &[
        ".agents", ".aider.conf.yml", ".claude", ".claude.json", ".clinerules", ".codex",
        ".continue", ".cursor", ".cursorrules", ".gemini", ".kiro", ".mcp.json", ".opencode",
        ".roo", ".windsurf", ".windsurfrules", "agents.md", "claude.md", "claude.local.md",
        "gemini.md", "opencode.json",
    ]),
    ("shells act on it", &[
        ".bash_login", ".bash_profile", ".bashrc", ".config", ".direnv", ".env", ".envrc",
        ".gdbinit", ".lldbinit", ".mise", ".mise.toml", ".profile", ".ssh", ".zprofile", ".zshenv",
        ".zshrc", "mise.toml", "mise.local.toml",
    ]),
    ("package managers act on it", &[
        ".cargo", ".npmrc", ".pnpmfile.cjs", ".venv", ".yarn", ".yarnrc", ".yarnrc.yml",
        "node_modules", "rust-toolchain", "rust-toolchain.toml", "site-packages",
        "sitecustomize.py", "usercustomize.py",
    ]),
    ("CI runs it", &[
        ".buildkite", ".circleci", ".drone.yml", ".forgejo", ".gitea", ".github", ".gitlab",
        ".gitlab-ci.yml", ".travis.yml", ".woodpecker", ".woodpecker.yml", "azure-pipelines.yml",
        "bitbucket-pipelines.yml", "jenkinsfile",
    ]),
];

/// Why this file could run on the host later, if it could.
pub fn runs_later(path: &TreePath) -> Option<&'static str> {
    let folded = path.folded();
    if folded.rsplit('/').next() == Some("head") {
        return Some("git would take its folder for a repository");
    }
    let is_named = |pattern: &&str| match pattern.strip_prefix('*') {
        Some(ending) => folded.ends_with(ending),
        None => folded.split('/').any(|name| name == *pattern),
    };
    let found = RUN_LATER
        .iter()
        .find(|(_, names)| names.iter().any(is_named));
    found.map(|(why, _)| *why)
}

/// Whether git would refuse a patch that names this path.
pub fn is_gits_own(path: &TreePath) -> bool {
    path.folded().split('/').any(|name| name == ".git")
}

/// Why a link at `path`, within the target, could lead out of it, if it could.
///
/// `..` may only come first, where it climbs real folders: after a name it could climb out of
/// another link. Links that the target already has are traced. Those that come with it, whose folded
/// paths are `new_links`, may only be its end, where their own check covers it.
pub(crate) fn leaves(
    target: &Target,
    path: &TreePath,
    to: &[u8],
    new_links: &HashSet<String>,
) -> Option<&'static str> {
    let (mut link, mut to) = (path.clone(), to.to_vec());
    for _ in 0..MAX_HOPS {
        let Some(reached) = resolve(&link, &to) else {
            return Some(LEAVES);
        };
        if reached
            .ancestors()
            .any(|step| new_links.contains(&step.folded()))
        {
            return Some(CHAINED);
        }
        let mut way: Vec<_> = reached.ancestors().collect();
        way.insert(0, reached.clone());
        let next = way.into_iter().rev().find_map(|step| {
            let whole = target.path.join(step.as_bytes()).ok()?;
            match target
                .root
                .descend(&whole.parent())
                .ok()?
                .look(whole.name())
            {
                Ok(Node::Link(onward)) if step != *path => Some((step, onward)),
                _ => None,
            }
        });
        let (step, onward) = next?;
        to = [&onward, &reached.as_bytes()[step.as_bytes().len()..]].concat();
        link = step;
    }
    Some(LEAVES)
}

fn resolve(link: &TreePath, to: &[u8]) -> Option<TreePath> {
    if link.is_root() || to.starts_with(b"/") {
        return None;
    }
    let names = to.split(|&byte| byte == b'/');
    let mut names = names.filter(|name| !matches!(*name, b"" | b".")).peekable();
    let mut reached = link.parent();
    while names.next_if(|name| *name == b"..").is_some() {
        reached = (!reached.is_root()).then(|| reached.parent())?;
    }
    names.try_fold(reached, |reached, name| reached.join(name).ok())
}
