//! Stands between the isolator and the engine, to make the engine misbehave.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

pub const ENGINE: &str = "/var/run/docker.sock";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Closes every connection.
    Down,
    /// Replaces text in requests with as many other bytes.
    Rewrite(&'static str, &'static str),
    /// Keeps requests with this text waiting.
    Hold(&'static str),
}

#[derive(Clone)]
pub struct Relay {
    pub socket: PathBuf,
    fault: watch::Sender<Fault>,
    requests: Arc<Mutex<String>>,
}

impl Relay {
    pub fn listen(directory: &Path) -> Self {
        let relay = Self {
            socket: directory.join("engine.sock"),
            fault: watch::Sender::default(),
            requests: Arc::default(),
        };
        let (listener, serving) = (UnixListener::bind(&relay.socket).unwrap(), relay.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serving.clone().carry(client));
            }
        });
        relay
    }

    /// Also forgets the requests so far.
    pub fn set(&self, fault: Fault) {
        self.requests.lock().unwrap().clear();
        self.fault.send_replace(fault);
    }

    pub fn saw(&self, text: &str) -> bool {
        self.requests.lock().unwrap().contains(text)
    }

    async fn carry(self, mut client: UnixStream) -> io::Result<()> {
        let mut engine = UnixStream::connect(ENGINE).await?;
        let (mut from_client, mut to_client) = client.split();
        let (mut from_engine, mut to_engine) = engine.split();
        let requests = async {
            let mut buffer = vec![0; 1 << 16];
            while let length @ 1.. = from_client.read(&mut buffer).await? {
                let bytes = self.tamper(&buffer[..length]).await;
                to_engine.write_all(&bytes).await?;
            }
            Ok(())
        };
        let mut fault = self.fault.subscribe();
        tokio::select! {
            biased;
            _ = fault.wait_for(|fault| *fault == Fault::Down) => Ok(()),
            sent = requests => sent,
            answered = tokio::io::copy(&mut from_engine, &mut to_client) => answered.map(drop),
        }
    }

    async fn tamper(&self, bytes: &[u8]) -> Vec<u8> {
        let text = String::from_utf8_lossy(bytes);
        self.requests.lock().unwrap().push_str(&text);
        let is_free = |fault: &Fault| !matches!(fault, Fault::Hold(held) if text.contains(held));
        let fault = *self.fault.subscribe().wait_for(is_free).await.unwrap();
        match fault {
            Fault::Rewrite(from, to) if text.contains(from) => {
                let padded = format!("{to:0$}", from.len());
                text.replace(from, &padded).into_bytes()
            }
            _ => bytes.to_vec(),
        }
    }
}
