//! Checking the audit records that the gateway serves against the head that the keyvault keeps.

use bulkhead_audit::{Hash, Record, digest, fewest_kept, link};
use bulkhead_proto::gateway::v1::AuditRecord;

/// What the log must agree with. None of it comes from the gateway.
#[derive(Clone, Copy)]
pub struct Anchor {
    pub sequence: u64,
    pub hash: Hash,
    /// The deployment's retention setting.
    pub max_records: u64,
}

/// The first record that is wrong or missing, and how.
#[derive(Debug)]
pub struct Fault {
    pub sequence: u64,
    pub problem: String,
    /// Pruning during the check looks the same.
    pub is_absence: bool,
}

/// Takes the records in order, and keeps none.
pub struct Rehash {
    anchor: Anchor,
    sequence: u64,
    hash: Hash,
    /// How many records come before the oldest one served.
    dropped: u64,
    /// That record's digest and hash. A later pruning record has the hash that joins the two.
    oldest: Option<(Hash, Hash)>,
    /// The last record that the latest pruning deleted, and its hash.
    pruned: (u64, Hash),
}

impl Rehash {
    pub fn new(anchor: Anchor) -> Self {
        Self {
            anchor,
            sequence: 0,
            hash: Hash::default(),
            dropped: 0,
            oldest: None,
            pruned: Default::default(),
        }
    }

    pub fn is_at_anchor(&self) -> bool {
        self.sequence >= self.anchor.sequence
    }

    pub fn take(&mut self, shown: AuditRecord) -> Result<(), Fault> {
        let sequence = shown.sequence;
        let follows_dropped = self.sequence == 0 && sequence > 1;
        if sequence <= self.sequence {
            let problem = format!("record {sequence} is served out of order");
            return Err(wrong(self.sequence + 1, problem));
        }
        if sequence > self.sequence + 1 && !follows_dropped {
            return Err(missing("there is a gap", self.sequence + 1, sequence - 1));
        }
        let claimed = bulkhead_audit::parse_hash(&shown.hash).ok_or_else(|| edited(sequence))?;
        let record = Record::from_view(shown).ok_or_else(|| edited(sequence))?;
        let digest = digest(record.encode());
        if follows_dropped {
            (self.dropped, self.oldest) = (sequence - 1, Some((digest, claimed)));
        } else if link(&self.hash, &digest) != claimed {
            return Err(edited(sequence));
        }
        (self.sequence, self.hash) = (sequence, claimed);
        self.pruned = record.pruned_through().unwrap_or(self.pruned);
        Ok(())
    }

    /// Returns how many records retention dropped.
    pub fn finish(self) -> Result<u64, Fault> {
        let (head, dropped, (pruned, before)) = (self.anchor.sequence, self.dropped, self.pruned);
        if self.sequence < head {
            return Err(missing("the tail was cut", self.sequence + 1, head));
        }
        if pruned < dropped {
            return Err(missing("the start was cut", pruned + 1, dropped));
        }
        if let Some((digest, hash)) = self.oldest
            && link(&before, &digest) != hash
        {
            return Err(edited(dropped + 1));
        }
        if (self.sequence, self.hash) != (head, self.anchor.hash) {
            let problem = format!(
                "the chain was forked: it was rewritten at or before record {head}, and does not \
                 lead to the keyvault's head"
            );
            return Err(wrong(head, problem));
        }
        let fewest = fewest_kept(self.anchor.max_records);
        let droppable = head.saturating_sub(fewest);
        if dropped > droppable {
            let how = format!(
                "retention keeps at least {fewest} records, and only {} are left; unless \
                 BULKHEAD_AUDIT_MAX_RECORDS has been raised since, the log was pruned early",
                head - dropped
            );
            return Err(missing(&how, droppable + 1, dropped));
        }
        Ok(dropped)
    }
}

fn wrong(sequence: u64, problem: String) -> Fault {
    Fault {
        sequence,
        problem,
        is_absence: false,
    }
}

fn edited(sequence: u64) -> Fault {
    let problem = format!("record {sequence} was edited: it does not match its hash");
    wrong(sequence, problem)
}

fn missing(how: &str, first: u64, last: u64) -> Fault {
    Fault {
        sequence: first,
        problem: format!("{how}: records {first} to {last} are missing"),
        is_absence: true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Twenty records. The last says that those through `pruned` were deleted, unless that is zero.
    fn log(text: &str, pruned: usize) -> (Vec<AuditRecord>, Anchor) {
        let (mut log, mut hash) = (Vec::<AuditRecord>::new(), Hash::default());
        for sequence in 1..=20 {
            let mut record = Record::new("request.allowed").detail("path", text);
            if sequence == 20 && pruned > 0 {
                record =
                    Record::pruned(pruned as u64, &hex::decode(&log[pruned - 1].hash).unwrap());
            }
            record.sequence = sequence;
            hash = link(&hash, &digest(record.encode()));
            log.push(record.into_view(&hash));
        }
        let anchor = Anchor {
            sequence: 20,
            hash,
            max_records: 10,
        };
        (log.split_off(pruned), anchor)
    }

    fn check(served: &[AuditRecord], anchor: Anchor) -> Result<u64, Fault> {
        let mut rehash = Rehash::new(anchor);
        for record in served {
            rehash.take(record.clone())?;
        }
        rehash.finish()
    }

    #[track_caller]
    fn assert_caught(served: &[AuditRecord], anchor: Anchor, sequence: u64, words: &str) {
        let fault = check(served, anchor).unwrap_err();
        assert_eq!(fault.sequence, sequence, "{fault:?}");
        assert!(fault.problem.contains(words), "{fault:?}");
    }

    #[test]
    fn a_true_log_passes_with_what_retention_dropped() {
        for pruned in [0, 1, 11] {
            let (served, anchor) = log("/\"é\n", pruned);
            assert_eq!(check(&served, anchor).unwrap(), pruned as u64);
        }
    }

    #[test]
    fn an_edit_to_any_shown_field_is_named_even_in_the_oldest_record() {
        let edits: [fn(&mut AuditRecord); 9] = [
            |record| record.time.as_mut().unwrap().seconds += 1,
            |record| record.time = None,
            |record| record.kind.push('x'),
            |record| record.service.push('x'),
            |record| record.operator.push('x'),
            |record| record.group.push('x'),
            |record| record.session_id.push('x'),
            |record| record.trace_id.push('x'),
            |record| record.details.clear(),
        ];
        for edit in edits {
            for (pruned, index, sequence) in [(0, 0, 1), (0, 6, 7), (5, 0, 6)] {
                let (mut served, anchor) = log("/", pruned);
                edit(&mut served[index]);
                assert_caught(&served, anchor, sequence, "edited");
            }
        }
    }

    #[test]
    fn a_shortened_log_is_named() {
        let (mut served, anchor) = log("/", 0);
        assert_caught(&[], anchor, 1, "tail");
        assert_caught(&served[..17], anchor, 18, "tail");
        assert_caught(&served[2..], anchor, 1, "start");
        served.remove(2);
        assert_caught(&served, anchor, 3, "gap");
        served[2] = served[1].clone();
        assert_caught(&served, anchor, 3, "out of order");
        let (served, anchor) = log("/", 5);
        assert_caught(&served[1..], anchor, 6, "start");
    }

    #[test]
    fn a_log_rewritten_with_fresh_hashes_is_a_fork() {
        assert_caught(&log("/forged", 0).0, log("/", 0).1, 20, "forked");
    }

    #[test]
    fn pruning_more_than_retention_allows_is_caught() {
        let (served, anchor) = log("/", 12);
        assert_caught(&served, anchor, 12, "pruned early");
    }
}
