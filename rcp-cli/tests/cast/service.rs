//! `recv --keep-running` outlasts its network.

use std::thread;
use std::time::Duration;

use rcp_sys::lab::{Ip, Lab};

use crate::rack::{self, MIB, Rack, Running};

const OUTAGE: &str = "waiting for the network";

fn assert_serves(rack: &Rack, host: usize, flags: &str, name: &str) {
    rack.write_noise(name, 1000);
    rack.start(host, &format!("send --to h1 {flags} {name}")).ends_with(0);
    rack.assert_has(1, name);
}

fn service(rack: &Rack, flags: &str) -> Running {
    rack.recv(1, &format!("--keep-running {flags}"))
}

#[test]
fn it_waits_for_an_interface_that_is_down_at_its_start_or_later() {
    rack::test_on(Lab::switch(2).ip(Ip::V4), |rack| {
        for flags in ["", "-i eth0", "--link udp", "--link udp -i 198.18.0.0/24"] {
            rack.host(1).set_link_up(false).unwrap();
            let service = service(rack, flags);
            service.await_saying("waiting");
            rack.host(1).set_link_up(true).unwrap();
            assert_serves(rack, 0, flags, "first");

            rack.host(1).set_link_up(false).unwrap();
            thread::sleep(Duration::from_millis(1500));
            rack.host(1).set_link_up(true).unwrap();
            assert_serves(rack, 0, flags, "second");
        }
    });
}

#[test]
fn it_waits_for_an_interface_that_does_not_exist_yet() {
    rack::test(1, |rack| {
        let service = service(rack, "-i late");
        service.await_saying("no interface matches");
        rack.host(1).add_spare_cable(["late", "far"]).unwrap();
        assert_serves(rack, 1, "-i far", "file");
        assert_eq!(service.errors().matches(OUTAGE).count(), 1);
    });
}

#[test]
fn it_survives_the_removal_of_its_interface_in_a_transfer() {
    rack::test(1, |rack| {
        rack.write_noise("image", 16 * MIB);
        let service = service(rack, "-i eth0 --peer-timeout 3s");
        let _sender = rack.send("--to h1 --max-rate 20mbit image");
        rack.await_staged(1, MIB);
        rack.host(1).remove_interface().unwrap();
        service.await_saying("no interface matches");
        rack.host(1).add_spare_cable(["eth0", "far"]).unwrap();
        assert_serves(rack, 1, "-i far", "file");
    });
}

#[test]
fn it_still_ends_at_what_will_not_pass_and_at_max_wait() {
    rack::test(1, |rack| {
        service(rack, "--key missing").ends_with(1).said("missing");
        service(rack, "-i late --max-wait 1s").ends_with(1).said("no interface matches");
        assert!(!rack.recv(1, "-i late").ends_with(1).errors.contains(OUTAGE));
    });
}
