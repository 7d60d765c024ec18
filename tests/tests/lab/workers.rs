//! A process may have several workers on one interface.

use std::io::ErrorKind;
use std::{fs, thread};

use rcp_sys::Error;

use crate::bed::{Bed, PORT, Setup};
use crate::peers;
use crate::support::*;

mod workers_share_the_ports_and_nothing_else {
    link_test!(packet, PACKET, workers_share_the_ports_and_nothing_else);
    link_test!(udp, UDP, workers_share_the_ports_and_nothing_else);
    link_test!(localhost, LOCALHOST, workers_share_the_ports_and_nothing_else);
}

fn background_threads() -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
    let names = threads.flat_map(|thread| fs::read_to_string(thread.path().join("comm")));
    names.filter(|name| name == "rcp\n").count()
}

fn workers_share_the_ports_and_nothing_else(bed: &Bed) {
    let (_echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let sockets = [0, 1, 1, 7].map(|worker| bed.near.socket_with(0, |it| it.worker(worker)));
    eventually(|| background_threads() == 3);
    thread::scope(|scope| {
        for socket in &sockets {
            scope.spawn(move || (0..100).for_each(|_| assert_echoes(socket, to)));
        }
    });
    transfer(&sockets[0], &sockets[3], &mixed_lengths(MIB));

    let taken = sockets[0].local_addr().unwrap().port();
    let again = bed.near.try_socket(taken, &bed.near.settings.config().worker(1));
    assert_eq!(failure::<Error>(again), Error::PortInUse(taken));
}

#[test]
#[ignore = "needs root"]
fn the_xdp_link_refuses_a_second_worker() {
    Setup::XDP.test(|bed| {
        let _first = bed.near.socket(0);
        let error = bed.near.try_socket(0, &bed.near.settings.config().worker(1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ResourceBusy, "{error}");
        assert_mentions(&error, &["worker"]);
    });
}
