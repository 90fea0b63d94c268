//! What a sandbox looks like from inside. The isolator mounts these paths, the guest uses them,
//! and the gateway and the proxy listen behind them.

/// The uid and gid of every process in a sandbox.
pub const UID: u32 = 65532;

/// The read-only directory that holds the guest.
pub const GUEST_DIR: &str = "/.bulkhead/bin";
pub const GUEST: &str = "/.bulkhead/bin/guest";

/// The read-only directory that holds [`CONTROL_SOCKET`], on which the gateway listens.
pub const CONTROL_DIR: &str = "/.bulkhead/control";
pub const CONTROL_SOCKET: &str = "control.sock";

/// The read-only directory that holds [`EGRESS_SOCKET`], on which the proxy listens.
pub const EGRESS_DIR: &str = "/.bulkhead/egress";
pub const EGRESS_SOCKET: &str = "egress.sock";

/// A small tmpfs for what the guest is told: [`SESSION_KEY`] and [`CA_BUNDLE`].
pub const RUN_DIR: &str = "/.bulkhead/run";
pub const SESSION_KEY: &str = "/.bulkhead/run/session.key";
pub const CA_BUNDLE: &str = "/.bulkhead/run/ca.pem";

/// The scratch tmpfs or the disk volume. It holds [`HOME`] and [`WORKSPACE`].
pub const DATA_DIR: &str = "/sandbox";
pub const HOME: &str = "/sandbox/home";
pub const WORKSPACE: &str = "/sandbox/workspace";

/// What the guest writes first on `control.sock`. The number is the protocol's version.
pub const GREETING: &[u8] = b"bulkhead-guest/1\n";

/// Where the gateway listens for the copier, in [`CONTROL_DIR`], while the sandbox is paused.
pub const FILES_SOCKET: &str = "files.sock";
/// What `guest files` writes first. Then each side sends `FileFrame`s.
pub const FILES_GREETING: &[u8] = b"bulkhead-files/1\n";
pub const MAX_FILE_FRAME_BYTES: usize = 3 << 20;

/// The guest forwards this port of the sandbox's own loopback to `egress.sock`, byte for byte.
///
/// That socket speaks HTTP/1.1. A request for a bare path under [`ANTHROPIC_PREFIX`] or
/// [`OPENAI_PREFIX`] is a model call. An absolute URL or a CONNECT is a proxy request.
pub const EGRESS_PORT: u16 = 17878;
pub const ANTHROPIC_PREFIX: &str = "/anthropic";
pub const OPENAI_PREFIX: &str = "/openai";

/// Stands in for a provider's key, as clients refuse to start without one.
pub const DUMMY_KEY: &str = "bulkhead-dummy-key";
