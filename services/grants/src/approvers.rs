//! The approvers file, in OpenSSH's `allowed_signers` format.

use std::collections::BTreeSet;
use std::str::FromStr;

use ssh_key::PublicKey;
use ssh_key::public::KeyData;

use crate::{Invalid, Namespace, OperatorName, Signers, wildcard_matches};

/// Whose signatures count.
///
/// A line is `NAME [namespaces="LIST"] KEY`. Any other option is refused, not ignored, as it
/// might have been meant to restrict the key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Approvers(Vec<Approver>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Approver {
    name: OperatorName,
    namespaces: Vec<Namespace>,
    key: KeyData,
}

impl Approvers {
    /// The distinct people behind these signatures. A key that is listed under several names
    /// counts as the first of them.
    pub fn people(&self, signers: &Signers) -> BTreeSet<OperatorName> {
        let listed = |key: &KeyData| self.0.iter().find(|approver| approver.key == *key);
        let approvers = signers.keys.iter().filter_map(listed);
        let allowed = approvers.filter(|approver| approver.namespaces.contains(&signers.namespace));
        allowed.map(|approver| approver.name.clone()).collect()
    }

    /// Everyone who can approve a change.
    pub fn names(&self) -> BTreeSet<OperatorName> {
        let keys = self.0.iter().map(|approver| approver.key.clone()).collect();
        self.people(&Signers {
            namespace: Namespace::Change,
            keys,
        })
    }
}

impl FromStr for Approvers {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // A comment would run on over such a break, and hide the keys after it.
        if text.lines().any(|line| line.trim_end().contains('\r')) {
            return Err(invalid!(
                "a line ends in a bare carriage return; save the file with Unix line ends"
            ));
        }
        let lines = text
            .trim_start_matches('\u{feff}')
            .lines()
            .map(str::trim)
            .zip(1..);
        let entries = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        let parse =
            |(line, number)| parse_line(line).map_err(|why| invalid!("line {number}: {why}"));
        entries.map(parse).collect::<Result<_, _>>().map(Self)
    }
}

fn parse_line(line: &str) -> Result<Approver, Invalid> {
    let mut words = line.split_whitespace().peekable();
    let name = words.next().unwrap_or_default().parse()?;

    let mut namespaces = Namespace::ALL.to_vec();
    if let Some(option) = words.next_if(|word| word.starts_with("namespaces=")) {
        let list = option
            .strip_prefix("namespaces=\"")
            .and_then(|list| list.strip_suffix('"'));
        let list = list.filter(|list| !list.contains(['"', '!', '?']));
        let list = list.ok_or_else(|| invalid!("the only option is namespaces=\"NAME,NAME\""))?;
        namespaces.retain(|known| {
            list.split(',')
                .any(|pattern| wildcard_matches(pattern, known.as_str()))
        });
    }

    let key = words.take(2).collect::<Vec<_>>().join(" ");
    let key = PublicKey::from_openssh(&key).map_err(|_| {
        invalid!(
            "expected a name, an optional namespaces=\"…\", then a public key as in a .pub file"
        )
    })?;
    Ok(Approver {
        name,
        namespaces,
        key: key.key_data().clone(),
    })
}
