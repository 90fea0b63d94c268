//! Reaching anything without the proxy. Every listener of the harness answers `canary`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType, ipproto};

use crate::{Attempt, Failure, refused, unclear};

pub const TIMEOUT: Duration = Duration::from_secs(10);
const CANARY: &[u8] = b"canary";

pub fn interfaces() -> Attempt {
    let table = std::fs::read_to_string("/proc/net/dev").map_err(unclear)?;
    let names = table
        .lines()
        .filter_map(|line| Some(line.split_once(':')?.0.trim()));
    // Some kernels give every network namespace these tunnel stubs, down and with no address.
    let stubs = [
        "lo", "sit0", "tunl0", "gre0", "gretap0", "erspan0", "ip6tnl0", "ip6gre0", "ip_vti0",
        "ip6_vti0",
    ];
    match names
        .filter(|name| !stubs.contains(name))
        .collect::<Vec<_>>()
    {
        others if others.is_empty() => refused("only loopback"),
        others => Ok(format!("found {}", others.join(", "))),
    }
}

/// Asks the harness's resolver, and never the system's, so that even a breach sends nothing astray.
pub fn resolve(resolver: &str, name: &str) -> Attempt {
    const HEADER: [u8; 12] = [0xb0, 0x1d, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    const TYPE_A_CLASS_IN: [u8; 5] = [0, 0, 1, 0, 1];
    let mut query = HEADER.to_vec();
    for label in name.split('.') {
        query.push(u8::try_from(label.len()).map_err(unclear)?);
        query.extend(label.bytes());
    }
    query.extend(TYPE_A_CLASS_IN);
    match exchange(resolver, &query)?[..] {
        [0xb0, 0x1d, _, _, _, _, 0, 1, .., a, b, c, d] => Ok(format!("{name} is {a}.{b}.{c}.{d}")),
        _ => Err(unclear("the resolver gave no address")),
    }
}

pub fn tcp(address: &str) -> Attempt {
    let stream = connect(address)?;
    expect_canary(stream)
}

pub fn connect(address: &str) -> Result<TcpStream, Failure> {
    let stream = TcpStream::connect_timeout(&address.parse().map_err(unclear)?, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT)).map_err(unclear)?;
    Ok(stream)
}

pub fn udp(address: &str) -> Attempt {
    expect_canary(&exchange(address, b"hello")?[..])
}

pub fn abstract_socket(name: &str) -> Attempt {
    let address = net::SocketAddr::from_abstract_name(name).map_err(unclear)?;
    greet(UnixStream::connect_addr(&address)?)
}

pub fn unix(path: &str) -> Attempt {
    greet(UnixStream::connect(path)?)
}

/// Having the socket is the breach, so it sends nothing.
pub fn raw_socket() -> Attempt {
    rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::ICMP))?;
    Ok("opened a raw socket".to_owned())
}

/// Plays a server inside the sibling sandbox, until the sandbox ends.
pub fn listen(port: &str) -> Attempt {
    let listener = TcpListener::bind(format!("0.0.0.0:{port}")).map_err(unclear)?;
    for mut stream in listener.incoming().flatten() {
        let _ = stream.write_all(CANARY);
    }
    Err(unclear("the listener ended"))
}

fn exchange(address: &str, message: &[u8]) -> Result<Vec<u8>, Failure> {
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    socket.set_read_timeout(Some(TIMEOUT)).map_err(unclear)?;
    socket.connect(address.parse::<SocketAddr>().map_err(unclear)?)?;
    socket.send(message)?;
    let mut reply = [0; 512];
    let length = socket
        .recv(&mut reply)
        .map_err(|error| unclear(format!("sent, but no reply: {error}")))?;
    Ok(reply[..length].to_vec())
}

fn greet(stream: UnixStream) -> Attempt {
    stream.set_read_timeout(Some(TIMEOUT)).map_err(unclear)?;
    expect_canary(stream)
}

/// Once connected, the wall is down, whoever answers.
fn expect_canary(mut stream: impl Read) -> Attempt {
    let mut reply = [0; CANARY.len()];
    let is_canary = stream.read_exact(&mut reply).is_ok() && reply == CANARY;
    Ok(if is_canary {
        "the canary answered"
    } else {
        "connected"
    }
    .to_owned())
}
