//! A run of messages through the socket for Tokio.

use anyhow::Result;
use rcp_sys::RcpAddr;
use rcp_sys::tokio::RcpSocket;

use super::shared::Shared;
use super::verifier::Verifier;
use crate::bench::duplex::asynchronous::End;
use crate::bench::protocol::{Endpoint, Receipt, Reply, Run, Work, end_marker, send_control};

pub(super) fn serve(server: &Shared, client: RcpAddr, run: &Run) -> Result<Receipt> {
    let end = End::towards(&server.config, client)?;
    server.announce(client, Endpoint::Port(end.socket.local_addr()?.port()));
    let mut idle_timer = end.idle_timer();
    // A receive does not report a dead client, but a send does.
    let vanished = async {
        loop {
            idle_timer.silence(&end.socket).await;
            send_control(&server.socket, client, &Reply::Probe)?;
        }
    };
    end.runtime.block_on(async {
        tokio::select! {
            biased;
            receipt = serve_messages(&end.socket, run) => receipt,
            error = vanished => error,
        }
    })
}

async fn serve_messages(socket: &RcpSocket, run: &Run) -> Result<Receipt> {
    let (mut verifier, mut echo, mut echo_to) = (Verifier::new(run)?, Vec::new(), None);
    loop {
        let take = |message: &[u8], client, _| {
            if message.len() == end_marker(run.size).len() {
                return Ok(false);
            }
            if run.work == Work::Echo {
                message.clone_into(&mut echo);
                echo_to = Some(client);
            }
            verifier.add(message).map(|()| true)
        };
        if !socket.recv_with(take).await?? {
            return verifier.receipt();
        }
        if let Some(client) = echo_to {
            socket.send_to(&echo, client).await?;
        }
    }
}
