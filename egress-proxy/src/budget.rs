//! Token budgets and rate limits.
//!
//! Spending is counted for a session and for a group's day, whichever grants it was under. A call
//! reserves the most that it may cost, on disk, before it is sent, and is corrected when it ends.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_enforcer::Event;
use bulkhead_grants::{GrantId, GroupName, ModelRule, Rule, SessionId, text};
use bulkhead_mesh::Database;
use bulkhead_model::{Call, Spent};
use jiff::Timestamp;
use tokio::sync::Notify;

use crate::lock;
use crate::refusal::Refusal;
use crate::sessions::Session;
use crate::trace::Trace;
use crate::usage::{self, MAX_CALL_TOKENS, Row, Window};

/// Reserved for a call that sets no limit on its output.
const ASSUMED_MAX_OUTPUT: u64 = 128_000;
/// How long a call waits for others to release what they reserved.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(300);
const RATE_WINDOW_SECONDS: i64 = 60;
const MAX_MODEL_CHARS: usize = 128;
/// A sandbox can make up names that fit a wildcard, so those past this many share one row.
const MAX_MODELS: usize = 32;
const OTHER_MODELS: &str = "(others)";

#[derive(Clone, Copy, Default)]
struct Account {
    spent: u64,
    /// By calls in progress.
    reserved: u64,
}

pub struct SessionAccount {
    tokens: Account,
    window: Window,
    models: HashSet<String>,
}

pub struct Budgets {
    /// By group and day. Locked after a session's account, never before.
    groups: Mutex<HashMap<(GroupName, i64), Account>>,
    settled: Notify,
}

impl SessionAccount {
    pub async fn load(database: &Database, session: &SessionId) -> sqlx::Result<Self> {
        let (spent, window) = usage::of_session(database, session).await?;
        let tokens = Account { spent, reserved: 0 };
        Ok(Self {
            tokens,
            window,
            models: HashSet::new(),
        })
    }

    /// The name under which a model's use is stored.
    fn row_name(&mut self, model: &str) -> String {
        if self.models.len() < MAX_MODELS {
            self.models.insert(model.to_owned());
        }
        let known = self.models.get(model);
        known.map_or(OTHER_MODELS, String::as_str).to_owned()
    }

    /// The window that a call made now falls in.
    fn window_at(&self, now: i64) -> Window {
        if (0..RATE_WINDOW_SECONDS).contains(&(now - self.window.start)) {
            return self.window;
        }
        Window {
            start: now,
            calls: 0,
        }
    }
}

impl Budgets {
    pub async fn load(database: &Database) -> anyhow::Result<Self> {
        let today = usage::day(Timestamp::now().as_second());
        let mut groups = HashMap::new();
        for (group, spent) in usage::of_groups(database, today).await? {
            groups.insert((group.parse()?, today), Account { spent, reserved: 0 });
        }
        Ok(Self {
            groups: Mutex::new(groups),
            settled: Notify::new(),
        })
    }
}

impl Session {
    /// Whether the rule has room for this call, once those in progress have ended.
    pub fn affords(&self, rule: &ModelRule, call: &Call) -> Result<(), Refusal> {
        let now = Timestamp::now().as_second();
        let own = lock(&self.account);
        let key = (self.group.clone(), usage::day(now));
        let group = lock(&self.proxy.budgets.groups).get(&key).copied();
        check(
            rule,
            call,
            own.window_at(now),
            own.tokens,
            group.unwrap_or_default(),
        )
    }

    /// Counts the call against the rate, and reserves its tokens if it spends any. It waits while
    /// other calls have reserved what it needs, as they seldom use it all.
    pub async fn reserve(
        self: &Arc<Self>,
        grant: &GrantId,
        rule: &ModelRule,
        call: &Call,
    ) -> Result<Option<Charge>, Refusal> {
        let waiting = async {
            loop {
                let settled = self.proxy.budgets.settled.notified();
                if let Some(charge) = self.try_reserve(grant, rule, call)? {
                    return Ok(call.is_metered().then_some(charge));
                }
                settled.await;
            }
        };
        let reserved = tokio::time::timeout(RESERVE_TIMEOUT, waiting).await;
        reserved.unwrap_or_else(|_| {
            let message = "calls in progress have reserved the rest of the token budget; retry";
            Err(Refusal::unavailable("budget_reserved", message))
        })
    }

    fn try_reserve(
        self: &Arc<Self>,
        grant: &GrantId,
        rule: &ModelRule,
        call: &Call,
    ) -> Result<Option<Charge>, Refusal> {
        let now = Timestamp::now().as_second();
        let day = usage::day(now);
        let mut own = lock(&self.account);
        let mut groups = lock(&self.proxy.budgets.groups);
        groups.retain(|(_, its_day), account| *its_day >= day - 1 || account.reserved > 0);
        let group = groups.entry((self.group.clone(), day)).or_default();
        let mut window = own.window_at(now);
        check(rule, call, window, own.tokens, *group)?;

        let budgets = [
            (rule.token_budget, own.tokens),
            (rule.daily_token_budget, *group),
        ];
        let [own_left, group_left] =
            budgets.map(|(budget, account)| budget.saturating_sub(account.spent));
        let ceiling = own_left.min(group_left).min(MAX_CALL_TOKENS);
        let mut reserved = Spent::default();
        if call.is_metered() {
            let input = call.input_estimate();
            let unreserved = own_left.saturating_sub(own.tokens.reserved);
            if input >= unreserved.min(group_left.saturating_sub(group.reserved)) {
                return Ok(None);
            }
            let output = call.max_output().unwrap_or(ASSUMED_MAX_OUTPUT);
            reserved = Spent {
                input_tokens: input,
                output_tokens: output.min(ceiling - input),
                estimated: true,
            };
        }
        window.calls += 1;
        own.window = window;
        own.tokens.reserved += total(reserved);
        group.reserved += total(reserved);
        let model = text::excerpt(call.model().unwrap_or_default(), MAX_MODEL_CHARS);
        Ok(Some(Charge {
            session: self.clone(),
            bill: Arc::new(Bill {
                grant: grant.clone(),
                row: Row {
                    session: self.id.clone(),
                    group: self.group.clone(),
                    day,
                    model: own.row_name(&model),
                    window,
                },
                model,
            }),
            trace: None,
            reserved,
            ceiling,
            due: None,
        }))
    }
}

fn check(
    rule: &ModelRule,
    call: &Call,
    window: Window,
    session: Account,
    group: Account,
) -> Result<(), Refusal> {
    if window.calls >= rule.requests_per_minute {
        let limit = rule.requests_per_minute;
        let message = format!(
            "the limit is {limit} model calls a minute; wait, or raise `requests_per_minute`"
        );
        return Err(Refusal::blocked("rate_limit", message));
    }
    let needed = |account: Account| account.spent.saturating_add(call.input_estimate());
    let (code, whose, budget, account) = if !call.is_metered() {
        return Ok(());
    } else if needed(session) >= rule.token_budget {
        ("token_budget", "this session", rule.token_budget, session)
    } else if needed(group) >= rule.daily_token_budget {
        (
            "daily_token_budget",
            "today, this group",
            rule.daily_token_budget,
            group,
        )
    } else {
        return Ok(());
    };
    let message = format!(
        "{whose} has spent {} of its {budget} tokens, and this call's input is about {}; raise `{code}`",
        account.spent,
        call.input_estimate()
    );
    // Doubling keeps the proposal the same from one retry to the next.
    let doubled = |mut budget: u64, account| {
        while budget <= needed(account) && budget < u64::MAX {
            budget = budget.saturating_mul(2).max(1);
        }
        budget
    };
    let wider = ModelRule {
        token_budget: doubled(rule.token_budget, session),
        daily_token_budget: doubled(rule.daily_token_budget, group),
        ..rule.clone()
    };
    Err(Refusal::blocked(code, message).proposing(Some(Rule::Model(wider))))
}

/// One call's reservation. However the call ends, dropping this charges what is `due`.
pub struct Charge {
    session: Arc<Session>,
    bill: Arc<Bill>,
    /// Set once the reservation is stored.
    trace: Option<Trace>,
    pub reserved: Spent,
    /// What was left of the budgets when the call began.
    pub ceiling: u64,
    /// `None` while the server cannot have seen the call.
    pub due: Option<Spent>,
}

/// What the record of a call's usage needs.
struct Bill {
    grant: GrantId,
    row: Row,
    model: String,
}

impl Charge {
    /// Records the reservation with the event that allows the call. From here on, a crash leaves
    /// the whole of it charged.
    pub fn store(&mut self, allowed: Event, trace: &Trace) -> Result<(), Refusal> {
        let reservation = self.bill.row.recharge(None, Some(self.reserved));
        (self.session.proxy.journal).append(Some(allowed), Some(reservation))?;
        self.trace = Some(trace.clone());
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let (session, reserved, due) = (self.session.clone(), self.reserved, self.due);
        let settle = |account: &mut Account| {
            account.reserved -= total(reserved);
            account.spent = account.spent.saturating_add(due.map_or(0, total));
        };
        let budgets = &session.proxy.budgets;
        settle(&mut lock(&session.account).tokens);
        let key = (session.group.clone(), self.bill.row.day);
        settle(lock(&budgets.groups).entry(key).or_default());
        budgets.settled.notify_waiters();
        if let Some(trace) = self.trace.take() {
            let bill = self.bill.clone();
            // The reply's last bytes may have yet to be written, and need not wait for this.
            let recording = async move { bill.record(&session, &trace, reserved, due) };
            self.session.tasks.spawn(recording);
        }
    }
}

impl Bill {
    fn record(&self, session: &Session, trace: &Trace, reserved: Spent, due: Option<Spent>) {
        let event = due.map(|spent| {
            trace.charged(&self.row.model, spent);
            trace
                .link(session.event("model.usage"))
                .detail("grant", &self.grant)
                .detail("model", &self.model)
                .detail("input_tokens", spent.input_tokens)
                .detail("output_tokens", spent.output_tokens)
                .detail("estimated", spent.estimated)
        });
        let correction = self.row.recharge(Some(reserved), due);
        if let Err(error) = session.proxy.journal.append(event, Some(correction)) {
            tracing::error!(session = %session.id, "a call stays charged its reservation, as {error}");
        }
    }
}

fn total(spent: Spent) -> u64 {
    spent.input_tokens.min(MAX_CALL_TOKENS) + spent.output_tokens.min(MAX_CALL_TOKENS)
}
