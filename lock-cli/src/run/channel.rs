//! The socket between `lockctl` and its supervisor, which carries newline-delimited JSON.
//!
//! The supervisor's endpoint is its stdin, because safe Rust cannot take ownership of any other
//! inherited descriptor. The original stdin, which the command needs, is sent first with
//! `SCM_RIGHTS`.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::time::ClockId;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};

#[derive(Serialize, Deserialize)]
pub(super) enum SupervisorCommand {
    /// The job must not start after `deadline`, a [`read_clock`] value. If `cancel_on_loss` is set,
    /// it is also terminated at `deadline`.
    SetDeadline { deadline: Duration, cancel_on_loss: bool },
    /// Send this signal number to the job.
    ForwardSignal(i32),
}

#[derive(Serialize, Deserialize)]
pub(super) enum SupervisorEvent {
    Started {
        pid: i32,
    },
    /// The job exited without being terminated by the supervisor.
    Exited {
        code: u8,
    },
    /// The deadline expired or the channel closed, and no process of the job remains.
    Terminated,
}

/// Reads a system-wide clock that, like a lease, keeps advancing during system suspend.
pub(super) fn read_clock() -> Duration {
    let clock = cfg_select! {
        target_os = "linux" => ClockId::CLOCK_BOOTTIME,
        _ => ClockId::CLOCK_MONOTONIC,
    };
    clock.now().expect("the monotonic clock is always available").into()
}

const CONTROL_BUFFER_SIZE: usize = rustix::cmsg_space!(ScmRights(1));

pub(super) struct SupervisorChannel(Lines<BufReader<tokio::net::UnixStream>>);

impl SupervisorChannel {
    /// Returns `lockctl`'s endpoint, and the descriptor to use as the supervisor's stdin.
    pub(super) fn create_pair() -> io::Result<(Self, OwnedFd)> {
        let (local, remote) = UnixStream::pair()?;
        let stdin = io::stdin();
        let descriptors = [stdin.as_fd()];
        let mut buffer = [MaybeUninit::uninit(); CONTROL_BUFFER_SIZE];
        let mut control = SendAncillaryBuffer::new(&mut buffer);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(&local, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
        Ok((Self::new(local)?, remote.into()))
    }

    /// Returns the supervisor's endpoint, and the stdin for the command.
    pub(super) fn from_stdin() -> io::Result<(Self, OwnedFd)> {
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        let mut buffer = [MaybeUninit::uninit(); CONTROL_BUFFER_SIZE];
        let mut control = RecvAncillaryBuffer::new(&mut buffer);
        recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
        let stdin = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        let stdin = stdin.ok_or_else(|| io::Error::other("not started by `lockctl run`"))?;
        // Unlike the received descriptor, the duplicate has `FD_CLOEXEC` set.
        Ok((Self::new(socket.into())?, stdin.try_clone()?))
    }

    fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self(BufReader::new(tokio::net::UnixStream::from_std(socket)?).lines()))
    }

    /// Ignores write errors: [`Self::receive`] reports a closed channel.
    pub(super) async fn send(&mut self, message: &impl Serialize) {
        let line = format!("{}\n", serde_json::json!(message));
        let _ = self.0.get_mut().write_all(line.as_bytes()).await;
    }

    /// Returns `None` once the peer has closed the channel. Cancel safe.
    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }
}
