//! Asking for a passphrase: at a hidden prompt, or as the first line of stdin.

use std::io::{BufRead, IsTerminal, Read};

use anyhow::{Result, ensure};
use secrecy::{ExposeSecret, SecretString};
use zeroize::Zeroizing;

const MAX_BYTES: u64 = 1024;

pub fn ask() -> Result<SecretString> {
    read("Passphrase: ")
}

/// Asks twice at a prompt, as a slip would lock the user out.
pub fn ask_new() -> Result<SecretString> {
    let passphrase = read("New passphrase: ")?;
    if std::io::stdin().is_terminal() {
        let again = read("The same again: ")?;
        ensure!(
            again.expose_secret() == passphrase.expose_secret(),
            "the two differ; nothing was changed"
        );
    }
    Ok(passphrase)
}

fn read(prompt: &str) -> Result<SecretString> {
    let mut line = Zeroizing::new(String::new());
    if std::io::stdin().is_terminal() {
        *line = rpassword::prompt_password(prompt)?;
    } else {
        std::io::stdin()
            .lock()
            .take(MAX_BYTES + 2)
            .read_line(&mut line)?;
    }
    let passphrase = line.trim_end_matches(['\r', '\n']);
    ensure!(
        (1..=MAX_BYTES).contains(&(passphrase.len() as u64)),
        "a passphrase has 1 to {MAX_BYTES} bytes; type one, or pipe it in"
    );
    Ok(passphrase.into())
}
