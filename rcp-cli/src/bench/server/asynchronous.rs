//! A run of messages through the socket for Tokio.

use anyhow::Result;
use rcp_sys::RcpAddr;
use rcp_sys::tokio::RcpSocket;

use super::Shared;
use super::tally::Tally;
use crate::bench::protocol::{Endpoint, Receipt, Reply, Run, Work, end_marker, tell};
use crate::bench::transport::asynchronous::End;

pub(super) fn serve(server: &Shared, client: RcpAddr, run: &Run) -> Result<Receipt> {
    let end = End::towards(&server.config, client)?;
    server.announce(client, Endpoint::Port(end.socket.local_addr()?.port()));
    let mut watch = end.watch();
    // A receive does not report a dead client, but a send does.
    let vanished = async {
        loop {
            watch.silence(&end.socket).await;
            tell(&server.socket, client, &Reply::Probe)?;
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
    let (mut tally, mut echo) = (Tally::new(run)?, Vec::new());
    loop {
        let take = |message: &[u8], client, _| {
            if message.len() == end_marker(run.size).len() {
                return Ok(None);
            }
            if run.work == Work::Echo {
                message.clone_into(&mut echo);
            }
            tally.add(message).map(|()| Some(client))
        };
        let Some(client) = socket.recv_with(take).await?? else { return tally.receipt() };
        if run.work == Work::Echo {
            socket.send_to(&echo, client).await?;
        }
    }
}
