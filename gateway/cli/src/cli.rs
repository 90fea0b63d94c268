//! The commands, and what happens before and after any of them.

use std::process::ExitCode;

use anyhow::Result;
use bulkhead_grants::OperatorName;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use serde_json::json;

use crate::commands::{
    App, audit, change, chat, dashboard, files, grant, group, logs, operator, preset, run, secret,
    session, status, usage,
};
use crate::home::Home;
use crate::signals::interruptible;
use crate::{deploy, exit, output};

const AFTER_HELP: &str = "\
Examples:
  bulkhead up --demo
  bulkhead chat --group dev-agent 'What can you do?'
  bulkhead change pending

BULKHEAD_HOME selects a deployment; the default is ~/.bulkhead.

Exit status: 0 done, 1 failed or declined, 2 bad usage, 3 gateway unreachable, 128+N signal N.
run, exec and attach exit with the command's status, or with 125 if Bulkhead failed.";

/// Runs AI agents in sandboxes that have no network and no keys
#[derive(Parser)]
#[command(name = "bulkhead", version, max_term_width = 100, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Act as this local operator
    #[arg(long, global = true, value_name = "NAME", env = "BULKHEAD_OPERATOR")]
    #[arg(help_heading = "Global options")]
    by: Option<OperatorName>,
    /// Print one JSON object or array
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Deploy(deploy::Command),
    Status(status::Status),
    #[command(subcommand)]
    Preset(preset::Command),
    Run(run::Run),
    Exec(run::Exec),
    Attach(run::Attach),
    Logs(logs::Logs),
    Diff(files::Diff),
    Apply(files::Apply),
    Cp(files::Cp),
    Chat(chat::Chat),
    #[command(subcommand)]
    Session(session::Command),
    #[command(subcommand)]
    Change(change::Command),
    #[command(subcommand)]
    Grant(grant::Command),
    #[command(subcommand)]
    Group(group::Command),
    #[command(subcommand)]
    Secret(secret::Command),
    #[command(subcommand)]
    Operator(operator::Command),
    #[command(subcommand)]
    Audit(audit::Command),
    Usage(usage::Usage),
    Dashboard(dashboard::Dashboard),
    Redteam(deploy::redteam::Redteam),
    /// Print a shell's completion script
    #[command(after_help = "\
Examples:
  bulkhead completions bash > ~/.local/share/bash-completion/completions/bulkhead
  bulkhead completions zsh > ~/.zfunc/_bulkhead
  bulkhead completions fish > ~/.config/fish/completions/bulkhead.fish")]
    Completions {
        /// The shell to complete in
        shell: Shell,
    },
}

pub fn main() -> ExitCode {
    let parsed = Cli::command().try_get_matches();
    let parsed = parsed.and_then(|given| Ok((Cli::from_arg_matches(&given)?, given)));
    let (cli, given) = match parsed {
        Ok(parsed) => parsed,
        Err(error) => return ExitCode::from(explain_usage(&error)),
    };
    let relays = matches!(
        cli.command,
        Command::Run(_) | Command::Exec(_) | Command::Attach(_)
    );
    let outcome = match why_not_json(&given) {
        Some(why) if cli.json => Err(exit::BadUsage(why).into()),
        _ => block_on(cli),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| exit::report(&error, relays)))
}

/// What streams or prompts has no one value to print, and must not ignore `--json`.
fn why_not_json(given: &ArgMatches) -> Option<&'static str> {
    let (name, given) = given.subcommand()?;
    let (verb, flags) = given.subcommand().unwrap_or(("", given));
    Some(match (name, verb) {
        ("run", _) if !flags.get_flag("detach") => {
            "run prints its command's own output; leave out --json, or add --detach"
        }
        ("exec" | "attach", _) => "this prints a command's own output; leave out --json",
        ("logs", _) if flags.get_flag("follow") => "--follow is a stream; leave out it or --json",
        ("audit", "list") if flags.get_flag("follow") || flags.get_flag("jsonl") => {
            "a stream is not one JSON value; use --jsonl without --json"
        }
        ("change", "watch") => {
            "watch is a prompt; in a script use `bulkhead change pending --json`"
        }
        _ => return None,
    })
}

fn block_on(cli: Cli) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(dispatch(cli));
    // A thread may still be waiting for input that will never come.
    runtime.shutdown_background();
    outcome
}

async fn dispatch(Cli { command, by, json }: Cli) -> Result<u8> {
    let app = || Home::from_env().map(|home| App { home, by, json });
    match command {
        Command::Run(command) => return command.run(&app()?).await,
        Command::Exec(command) => return command.run(&app()?).await,
        Command::Attach(command) => return command.run(&app()?).await,
        Command::Redteam(command) => return Ok(command.run(json).await),
        Command::Deploy(command) => command.run(&app()?.home, json).await,
        Command::Status(command) => command.run(&app()?).await,
        Command::Preset(command) => command.run(&app()?).await,
        Command::Logs(command) => command.run(&app()?).await,
        Command::Diff(command) => command.run(&app()?).await,
        Command::Apply(command) => interruptible(command.run(&app()?)).await,
        Command::Cp(command) => interruptible(command.run(&app()?)).await,
        Command::Chat(command) => command.run(&app()?).await,
        Command::Session(command) => command.run(&app()?).await,
        Command::Change(command) => interruptible(command.run(&app()?)).await,
        Command::Grant(command) => command.run(&app()?).await,
        Command::Group(command) => command.run(&app()?).await,
        Command::Secret(command) => interruptible(command.run(&app()?)).await,
        Command::Operator(command) => command.run(&app()?).await,
        Command::Audit(command) => command.run(&app()?).await,
        Command::Usage(command) => command.run(&app()?).await,
        Command::Dashboard(command) => command.run(&app()?).await,
        Command::Completions { shell } => print_completions(shell, json),
    }?;
    Ok(0)
}

fn print_completions(shell: Shell, json: bool) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "bulkhead", &mut script);
    let script = String::from_utf8(script)?;
    if json {
        return output::json(&json!({ "shell": shell.to_string(), "script": script }));
    }
    output::prose(script.trim_end())
}

/// A mistake in the flags of `run` must not look like an exit status of its command.
fn explain_usage(error: &clap::Error) -> u8 {
    let _ = error.print();
    if !error.use_stderr() {
        return 0;
    }
    let partial = Cli::command().ignore_errors(true).try_get_matches().ok();
    match partial.as_ref().and_then(|given| given.subcommand_name()) {
        Some("run" | "exec" | "attach") => exit::NOT_THE_COMMAND,
        _ => exit::USAGE,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn examples(command: &clap::Command, found: &mut Vec<String>) {
        let help = command.get_after_help().map(ToString::to_string);
        let lines = help.iter().flat_map(|help| help.lines());
        found.extend(lines.filter_map(|line| line.strip_prefix("  bulkhead ").map(str::to_owned)));
        for subcommand in command.get_subcommands() {
            examples(subcommand, found);
        }
    }

    fn faults(command: &clap::Command, path: &str, found: &mut Vec<String>) {
        let help = command.get_after_help().map(ToString::to_string);
        if !command.has_subcommands()
            && !help.is_some_and(|help| help.contains(&format!("  {path}")))
        {
            found.push(format!("{path} has no example"));
        }
        let unexplained = command.get_arguments().filter(|it| it.get_help().is_none());
        found.extend(unexplained.map(|it| format!("{path} does not explain {}", it.get_id())));
        for subcommand in command.get_subcommands() {
            faults(
                subcommand,
                &format!("{path} {}", subcommand.get_name()),
                found,
            );
        }
    }

    #[test]
    fn every_command_has_an_example_and_every_argument_a_meaning() {
        let mut found = Vec::new();
        faults(&Cli::command(), "bulkhead", &mut found);
        assert_eq!(found, [""; 0]);
    }

    #[test]
    fn every_example_in_the_help_parses() {
        Cli::command().debug_assert();
        let mut found = Vec::new();
        examples(&Cli::command(), &mut found);
        assert!(found.len() > 30);
        for example in found {
            let command = example.split(['<', '>', '|', '#']).next().unwrap();
            let mut words = vec!["bulkhead"];
            for (index, part) in command.split('\'').enumerate() {
                match index % 2 {
                    0 => words.extend(part.split_whitespace()),
                    _ => words.push(part),
                }
            }
            if let Err(error) = Cli::try_parse_from(words) {
                panic!("{example}: {error}");
            }
        }
    }
}
