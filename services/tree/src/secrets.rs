//! Guesses which files hold secrets, and takes credentials out of git's own files.

use crate::TreePath;

/// How much of a file is looked at for a private key.
pub(crate) const SNIFF_BYTES: u64 = 16 << 10;

const NAMES: [&str; 15] = [
    ".env",
    ".envrc.local",
    ".git-credentials",
    ".htpasswd",
    ".netrc",
    ".pgpass",
    ".pypirc",
    ".vault-token",
    ".credentials.json",
    "credentials.json",
    "credentials.toml",
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
];
const FOLDERS: [&str; 6] = [".aws", ".azure", ".bulkhead", ".gnupg", ".kube", ".ssh"];
const ENDINGS: [&str; 10] = [
    ".docker/config.json",
    ".env",
    ".jks",
    ".kdbx",
    ".keystore",
    ".p12",
    ".pfx",
    ".ppk",
    ".tfstate",
    ".tfstate.backup",
];
const TEMPLATES: [&str; 5] = [".example", ".sample", ".template", ".dist", ".defaults"];
const SECRET_SETTINGS: [&str; 6] = ["extraheader", "helper", "pass", "secret", "token", "cookie"];

pub(crate) fn has_secret_name(path: &TreePath, is_folder: bool) -> bool {
    let path = path.to_string().to_lowercase();
    let name = path.rsplit('/').next().unwrap_or_default();
    if is_folder {
        return FOLDERS.contains(&name);
    }
    let is_template = TEMPLATES.iter().any(|ending| name.ends_with(ending));
    NAMES.contains(&name)
        || ENDINGS.iter().any(|ending| path.ends_with(ending))
        || (name.starts_with(".env.") && !is_template)
}

/// Whether a file, of which this is the start, is a key. Code that only mentions one is not.
pub(crate) fn has_secret_content(path: &TreePath, start: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(start) else {
        return false;
    };
    let begins_key = |line: &str| line.starts_with("-----BEGIN ") && line.contains("PRIVATE KEY");
    let is_npm_config = matches!(path.name(), b".npmrc" | b".yarnrc.yml");
    let is_npm_login = |line: &str| {
        let line = line.to_lowercase();
        (line.contains("auth") || line.contains("_password")) && !line.contains("${")
    };
    let is_key_file = text.lines().take(8).any(begins_key) && text.trim_end().ends_with("-----");
    is_key_file
        || text
            .lines()
            .take(4)
            .any(|line| line.starts_with("AGE-SECRET-KEY-"))
        || (text.starts_with('{') && text.contains("\"private_key\": \"-----BEGIN "))
        || (is_npm_config && text.lines().any(is_npm_login))
}

/// Whether git may have written a remote's URL, or a credential, in this file of `.git`.
pub(crate) fn may_name_remotes(path: &TreePath) -> bool {
    is_git_config(path) || path.name() == b"FETCH_HEAD" || path.names().any(|name| name == b"logs")
}

pub(crate) fn is_git_config(path: &TreePath) -> bool {
    matches!(path.name(), b"config" | b"config.worktree")
}

/// The text without the logins in its URLs and, for a config, without settings that hold one.
pub(crate) fn scrub(text: &[u8], is_config: bool) -> Vec<u8> {
    let is_secret = |line: &[u8]| {
        setting(line).is_some_and(|key| SECRET_SETTINGS.iter().any(|word| key.contains(word)))
    };
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let kept = lines.filter(|line| !(is_config && is_secret(line)));
    kept.flat_map(without_logins).collect()
}

/// The name that a line of a git config sets.
pub(crate) fn setting(line: &[u8]) -> Option<String> {
    let (key, _) = str::from_utf8(line).ok()?.split_once('=')?;
    let key = key.trim().to_lowercase();
    (!key.starts_with('[')).then_some(key)
}

fn without_logins(mut line: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    while let Some(at) = line.windows(3).position(|three| three == b"://") {
        let (before, rest) = line.split_at(at + 3);
        let mut authorities = rest.split(|byte| b"/\" \t\n".contains(byte));
        let authority = authorities.next().unwrap_or_default();
        let login = authority.iter().rposition(|&byte| byte == b'@');
        // Over SSH a bare user name is no secret. Over HTTP it is often a token.
        let login =
            login.filter(|&end| !before.ends_with(b"ssh://") || rest[..end].contains(&b':'));
        kept.extend(before);
        line = &rest[login.map_or(0, |end| end + 1)..];
    }
    kept.extend(line);
    kept
}
