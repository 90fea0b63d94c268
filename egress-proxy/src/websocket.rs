//! Carries a granted WebSocket.

use std::io;

use bytes::Bytes;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::mask::Masker;

/// A longer frame from the server is passed on as several fragments.
const MAX_FRAGMENT_BYTES: u64 = 256 << 10;
const FINAL: u8 = 0x80;
const EXTENSIONS: u8 = 0x70;
const CONTROL: u8 = 0x08;
const OPCODE: u8 = 0x0f;

pub async fn carry(sandbox: OnUpgrade, server: OnUpgrade, masker: Masker) {
    let Ok((sandbox, server)) = tokio::try_join!(sandbox, server) else {
        return;
    };
    let (mut sandbox, mut server) = (TokioIo::new(sandbox), TokioIo::new(server));
    if masker.is_empty() {
        let _ = tokio::io::copy_bidirectional(&mut sandbox, &mut server).await;
        return;
    }
    let (mut from_sandbox, mut to_sandbox) = tokio::io::split(sandbox);
    let (from_server, mut to_server) = tokio::io::split(server);
    tokio::select! {
        _ = tokio::io::copy(&mut from_sandbox, &mut to_server) => {}
        _ = mask_frames(BufReader::new(from_server), &mut to_sandbox, masker) => {}
    }
    let _ = to_sandbox.shutdown().await;
}

/// Masks each message, across its fragments. Ends only with an error, such as the stream's end.
async fn mask_frames(
    mut server: impl AsyncRead + Unpin,
    sandbox: &mut (impl AsyncWrite + Unpin),
    mut masker: Masker,
) -> io::Result<()> {
    loop {
        let flags = server.read_u8().await?;
        let is_control = flags & CONTROL != 0;
        let mut left = match server.read_u8().await? {
            // Compressed or scrambled frames could hide a secret, and no server may send them here.
            _ if flags & EXTENSIONS != 0 => return Err(io::ErrorKind::InvalidData.into()),
            short @ ..126 => short.into(),
            126 if !is_control => server.read_u16().await?.into(),
            127 if !is_control => server.read_u64().await?,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        let mut opcode = flags & OPCODE;
        loop {
            let mut piece = vec![0; left.min(MAX_FRAGMENT_BYTES) as usize];
            server.read_exact(&mut piece).await?;
            left -= piece.len() as u64;
            let last = if left == 0 { flags & FINAL } else { 0 };
            let payload = match (is_control, last) {
                (true, _) => masker.mask(piece.into()),
                (false, FINAL) => [masker.feed(piece.into()), masker.finish()].concat().into(),
                (false, _) => masker.feed(piece.into()),
            };
            sandbox.write_all(&frame(last | opcode, &payload)).await?;
            sandbox.flush().await?;
            if left == 0 {
                break;
            }
            opcode = 0;
        }
    }
}

fn frame(flags: u8, payload: &Bytes) -> Vec<u8> {
    let length = (payload.len() as u64).to_be_bytes();
    match payload.len() {
        ..126 => [&[flags], &length[7..], payload].concat(),
        126..0x1_0000 => [&[flags, 126], &length[6..], payload].concat(),
        _ => [&[flags, 127], &length[..], payload].concat(),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::mask::Spellings;

    async fn masked(frames: &[u8]) -> Vec<u8> {
        let (mut masker, mut out) = (Masker::default(), Vec::new());
        masker.add(Arc::new(Spellings::of("secret", None)));
        mask_frames(frames, &mut out, masker).await.unwrap_err();
        out
    }

    #[tokio::test]
    async fn a_secret_is_masked_across_fragments_and_in_pings() {
        let out = masked(b"\x01\x03sec\x89\x06secret\x80\x04ret!").await;
        assert_eq!(out, b"\x01\x00\x89\x06******\x80\x07******!");
        assert_eq!(masked(b"\xc1\x06secret").await, b"");
    }

    #[tokio::test]
    async fn a_long_frame_becomes_fragments_of_one_message() {
        let zeros = |bytes: u64| Bytes::from(vec![0; bytes as usize]);
        let out = masked(&frame(0x82, &zeros(MAX_FRAGMENT_BYTES + 200))).await;
        let expected = [
            frame(0x02, &zeros(MAX_FRAGMENT_BYTES)),
            frame(0x80, &zeros(200)),
        ];
        assert!(out == expected.concat());
    }
}
