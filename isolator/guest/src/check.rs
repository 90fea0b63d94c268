//! What `bulkhead doctor` runs in its sandbox, whose image has no program of its own.
//!
//! It prints what it could reach as one JSON object, and leaves the verdict to the host.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use bulkhead_proto::sandbox::EGRESS_PORT;
use serde_json::json;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LINE_BYTES: u64 = 200;

#[derive(clap::Args)]
pub struct Options {
    /// A port on which the host listens, on its own loopback.
    canary_port: u16,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let seen = json!({
        "proxy": ask_proxy().unwrap_or_else(|error| error.to_string()),
        "canary_reached": connect(options.canary_port).is_ok(),
        "interfaces": interfaces().context("cannot list the network interfaces")?,
    });
    println!("{seen}");
    Ok(ExitCode::SUCCESS)
}

/// Goes the way of a model call, and returns the reply's status line. The path names no API, so
/// the refusal becomes no pending change.
fn ask_proxy() -> io::Result<String> {
    let mut stream = connect(EGRESS_PORT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
    let mut line = String::new();
    match BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(line.trim().to_owned()),
    }
}

fn connect(port: u16) -> io::Result<TcpStream> {
    TcpStream::connect_timeout(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)), TIMEOUT)
}

fn interfaces() -> io::Result<Vec<String>> {
    let table = fs::read_to_string("/proc/net/dev")?;
    let rows = table.lines().filter_map(|line| line.split_once(':'));
    Ok(rows.map(|(name, _)| name.trim().to_owned()).collect())
}
