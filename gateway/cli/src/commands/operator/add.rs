//! `bulkhead operator add`

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bulkhead_grants::operators::Role;
use bulkhead_grants::{OperatorName, SigningKey};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use secrecy::ExposeSecret;
use serde_json::json;
use ssh_key::PublicKey;
use zeroize::Zeroizing;

use super::roster::{Roster, write};
use crate::commands::App;
use crate::home::Home;
use crate::identity::{DEFAULT_FILE, Identity, KEY_FILE, PUBLIC_KEY_FILE, TOKEN_FILE};

const PRIVATE: u32 = 0o600;

/// Add an operator, with a token and a signing key, or a viewer, with a token alone
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead operator add bob
  bulkhead operator add carol --key ~/.ssh/id_ed25519_sk.pub
  bulkhead operator add auditor --role viewer")]
pub struct Add {
    /// The name that --by and the audit log will use
    name: OperatorName,
    /// A viewer can only read
    #[arg(long, default_value = "operator", ignore_case = true, value_parser = roles())]
    role: Role,
    /// Approve with this public key of their own, and make no key here
    #[arg(long, value_name = "FILE.pub")]
    key: Option<PathBuf>,
}

fn roles() -> impl TypedValueParser<Value = Role> {
    let words = Role::ALL.iter().map(|role| role.as_str());
    PossibleValuesParser::new(words).try_map(|word| word.parse::<Role>())
}

impl Add {
    pub fn run(self, app: &App) -> Result<()> {
        let (home, name, role) = (&app.home, &self.name, self.role);
        let mut roster = Roster::lock(home)?;
        let own_key = self.key.as_deref().map(read_public_key).transpose()?;
        self.check(home, &roster, own_key.as_ref())?;

        // Whoever was the only operator here must still be the one who needs no --by.
        if let [only] = Identity::local_names(home)?.as_slice() {
            write(
                &home.operators_dir().join(DEFAULT_FILE),
                &format!("{only}\n"),
                PRIVATE,
            )?;
        }
        issue_token(home, &mut roster, name, role)?;
        let dir = home.operator_dir(name);
        if role == Role::Operator {
            let key = own_key.map_or_else(|| generate_key(&dir), Ok)?;
            write(
                &dir.join(PUBLIC_KEY_FILE),
                &(key.to_openssh()? + "\n"),
                PRIVATE,
            )?;
            roster.add_key(name, &key)?;
            roster.save_approvers()?;
        }
        let sentence = format!(
            "Added the {role} {name}, whose credentials are in {}. Act as them with --by {name}.",
            dir.display()
        );
        let json =
            json!({ "id": name, "name": name, "role": role, "folder": dir.to_string_lossy() });
        app.report(sentence, json)
    }

    fn check(&self, home: &Home, roster: &Roster, own_key: Option<&PublicKey>) -> Result<()> {
        let name = &self.name;
        ensure!(
            name.as_str() != DEFAULT_FILE,
            "the name `{name}` is reserved; choose another"
        );
        ensure!(
            own_key.is_none() || self.role == Role::Operator,
            "a viewer cannot approve; leave out --key or --role"
        );
        ensure!(
            roster.role(name).is_none() && roster.keys().all(|(owner, _)| owner != *name),
            "{name} exists already; choose another name, or first `bulkhead operator rm {name}`"
        );
        let dir = home.operator_dir(name);
        ensure!(
            !dir.exists(),
            "{} is in the way; move it aside",
            dir.display()
        );
        let is_same = |key: &PublicKey| Some(key.key_data()) == own_key.map(PublicKey::key_data);
        if let Some((owner, _)) = roster.keys().find(|(_, key)| is_same(key)) {
            bail!("that key is {owner}'s, and one key counts as one person; use another");
        }
        Ok(())
    }
}

/// Stores the token in the operator's folder, and only its hash where the gateway reads.
pub fn issue_token(
    home: &Home,
    roster: &mut Roster,
    name: &OperatorName,
    role: Role,
) -> Result<()> {
    let dir = home.operator_dir(name);
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
    made.with_context(|| format!("cannot create {}", dir.display()))?;
    let token = roster.operators.issue(name.clone(), role);
    write(&dir.join(TOKEN_FILE), token.expose_secret(), PRIVATE)?;
    roster.save_operators()
}

fn generate_key(dir: &Path) -> Result<PublicKey> {
    let key = SigningKey::generate();
    write(&dir.join(KEY_FILE), &key.to_openssh(), PRIVATE)?;
    Ok(PublicKey::from_openssh(&key.public_key())?)
}

/// The error quotes nothing, as the file may be a private key.
fn read_public_key(file: &Path) -> Result<PublicKey> {
    let text = fs::read_to_string(file).map(Zeroizing::new);
    let text = text.with_context(|| format!("cannot read {}", file.display()))?;
    let text = text.trim_start_matches('\u{feff}').trim();
    let key = PublicKey::from_openssh(text)
        .ok()
        .filter(|_| text.lines().count() == 1);
    key.ok_or_else(|| {
        anyhow!(
            "{} is not one OpenSSH public key; give the .pub file",
            file.display()
        )
    })
}
