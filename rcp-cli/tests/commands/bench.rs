use std::fs;

use rcp_sys::lab::{self, Direction, Host, Ip, Lab};
use serde_json::Value;

use crate::support::{
    BENCH, Running, assert_fails, assert_succeeds, command, eventually, measure, number, serve,
    succeeded,
};

const TRANSPORTS: [&str; 6] = ["rcp", "rcp-stream", "rcp-async", "tcp", "udp", "raw"];

/// Returns once `host` is well into a run.
fn await_traffic(host: &Host) {
    let before = host.traffic().unwrap().frames_sent;
    eventually(|| host.traffic().unwrap().frames_sent > before + 100);
}

#[test]
fn every_transport_gives_all_three_figures() {
    lab::test(|| {
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        let _server = serve(&lab[1], "");
        for transport in TRANSPORTS {
            let run = |action| {
                measure(&lab[0], &format!("{action} h1:7000 -t 50ms --transport {transport}"))
            };

            let lat = run("lat");
            let times = ["p50", "p99", "p999", "max"]
                .map(|name| number(&lat["rtt_us"], &format!("/{name}")));
            assert!(times[0] > 0.0 && times.is_sorted() && number(&lat, "/samples") > 0.0, "{lat}");
            assert_eq!(lat["transport"], transport);

            let before = lab[1].traffic().unwrap().bytes_received;
            let bw = run("bw");
            let on_the_wire = (lab[1].traffic().unwrap().bytes_received - before) as f64;
            let bytes = number(&bw, "/bytes");
            assert!(bytes > 0.0 && bytes <= on_the_wire, "{bw}");
            assert!(
                (number(&bw, "/gbps") * number(&bw, "/seconds") * 1e9 / 8.0 - bytes).abs() < 1.0
            );

            let rate = run("rate");
            assert_eq!(number(&rate, "/messages"), (number(&rate, "/bytes") / 64.0).floor());
            assert!(
                number(&rate, "/cpu_cores/client") > 0.0
                    && number(&rate, "/cpu_cores/server") > 0.0
            );
        }
    });
}

#[test]
fn spinning_ends_are_reported() {
    lab::test(|| {
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        let _server = serve(&lab[1], "--spin");
        for transport in TRANSPORTS {
            let lat =
                measure(&lab[0], &format!("lat h1:7000 -t 200ms --spin --transport {transport}"));
            assert_eq!(lat["spin"], serde_json::json!({ "client": true, "server": true }));
        }
    });
}

#[test]
fn hosts_without_ip_addresses_measure_all_but_tcp_and_udp() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let _server = serve(&lab[1], "");
        let refused = command(&lab[0], BENCH, "lat h1:7000 --transport tcp").output().unwrap();
        assert_fails(&refused, 1, &["eth0 has no IP address"]);
        for options in ["--size 0", "--size 100001", "--transport rcp-stream", "--transport raw"] {
            measure(&lab[0], &format!("lat h1:7000 -t 20ms {options}"));
            measure(&lab[0], &format!("rate h1:7000 -t 20ms {options}"));
        }
    });
}

#[test]
fn only_what_arrives_is_counted() {
    lab::test(|| {
        let lab = Lab::switch(2).build().unwrap();
        let _server = serve(&lab[1], "");
        lab[1].set_loss(Direction::ToHost, 0.1).unwrap();

        let raw = measure(&lab[0], "bw h1:7000 -t 100ms --transport raw");
        assert!(number(&raw, "/bytes") < number(&raw, "/sent_bytes"), "{raw}");
        let rcp = measure(&lab[0], "bw h1:7000 -t 10ms");
        assert_eq!(rcp["bytes"], rcp["sent_bytes"]);
        assert!(number(&rcp, "/retransmitted_frames") > 0.0, "{rcp}");
    });
}

#[test]
fn a_server_serves_many_clients_at_once_and_outlives_those_that_vanish() {
    lab::test(|| {
        let lab = Lab::switch(3).ip(Ip::V4).build().unwrap();
        let _server = serve(&lab[2], "");
        let start = |host, words: String| command(host, BENCH, &words).spawn().unwrap();
        for transport in ["rcp", "rcp-stream", "rcp-async", "tcp"] {
            let words = format!("lat h2:7000 -t 60s --transport {transport}");
            let _doomed = Running(start(&lab[1], words));
            await_traffic(&lab[1]);
        }
        let clients = ["rcp", "rcp", "rcp-stream", "tcp"].map(|transport| {
            start(&lab[0], format!("bw h2:7000 -t 200ms --json --transport {transport}"))
        });
        for client in clients {
            succeeded(&client.wait_with_output().unwrap());
        }
    });
}

#[test]
fn a_server_forgets_a_vanished_client() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let mut server = serve(&lab[1], "--peer-timeout 1s --idle-exit 2s");
        let client = Running(command(&lab[0], BENCH, "lat h1:7000 -t 60s").spawn().unwrap());
        await_traffic(&lab[0]);
        drop(client);
        // It counts as idle only when it has no run left.
        assert!(server.0.wait().unwrap().success());
    });
}

#[test]
fn a_client_fails_when_its_server_dies() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        for action in ["lat", "bw"] {
            let server = serve(&lab[1], "");
            let words = format!("{action} h1:7000 -t 60s --peer-timeout 1s --json");
            let client = command(&lab[0], BENCH, &words).spawn().unwrap();
            await_traffic(&lab[0]);
            drop(server);
            let output = client.wait_with_output().unwrap();
            assert_fails(&output, 1, &[":7000"]);
            assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["ok"], false);
        }
    });
}

#[test]
fn a_ping_pong_in_one_thread_crosses_the_cable() {
    lab::test(|| {
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        let resident = serve(&lab[1], "");
        for link in ["packet", "udp"] {
            let before = lab[1].traffic().unwrap().frames_sent;
            let words = format!("ping-pong /proc/{}/ns/net --link {link}", resident.0.id());
            assert_succeeds(&command(&lab[0], BENCH, &words).output().unwrap());
            assert!(lab[1].traffic().unwrap().frames_sent - before >= 1000, "{link}");
        }
    });
}

#[test]
fn peers_threads_pauses_and_a_busy_channel_are_measured() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let _server = serve(&lab[1], "");
        let many = measure(&lab[0], "rate h1:7000 -t 50ms --peers 7 --threads 3");
        assert_eq!(number(&many, "/messages") % 7.0, 0.0);

        let paced = measure(&lab[0], "lat h1:7000 -t 100ms --pace 10ms");
        assert!(number(&paced, "/samples") <= 11.0, "{paced}");

        // Back to back, the warm-up alone would make hundreds of round trips.
        let before = lab[0].traffic().unwrap().frames_sent;
        measure(&lab[0], "lat h1:7000 -t 1s --pace 100ms");
        assert!(lab[0].traffic().unwrap().frames_sent - before < 100);

        measure(&lab[0], "rate h1:7000 -t 50ms --threads 128");
        let calls = measure(&lab[0], "contention h1:7000 -t 50ms");
        for figure in ["/receive_us/p99", "/send_us/p99", "/samples", "/bulk/bytes"] {
            assert!(number(&calls, figure) > 0.0, "{calls}");
        }

        let before = lab[0].traffic().unwrap().bytes_sent;
        measure(&lab[0], "lat h1:7000 -t 1ms --beside 20MB");
        assert!(lab[0].traffic().unwrap().bytes_sent - before > 20_000_000);

        let idle = measure(&lab[0], "idle h1:7000 -t 10ms --peers 50");
        assert!(number(&idle, "/server_resident_bytes") > 0.0);
    });
}

#[test]
fn a_sweep_and_a_window_are_saved_as_csv_and_svg() {
    lab::test(|| {
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        let _server = serve(&lab[1], "");
        let folder = tempfile::tempdir().unwrap();
        let run = |words: &str| {
            let words = format!("{words} --json --csv points.csv --svg plot.svg");
            let output = command(&lab[0], BENCH, &words).current_dir(&folder).output().unwrap();
            let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
            (succeeded(&output), read("points.csv"), read("plot.svg"))
        };

        let (sweep, csv, svg) = run("sweep h1:7000 -t 5ms --max-size 100");
        let points = sweep["curves"][1]["points"].as_array().unwrap();
        let sizes: Vec<_> = points.iter().map(|point| number(point, "/size")).collect();
        assert_eq!(sizes, [1.0, 4.0, 16.0, 64.0, 100.0]);
        assert!(csv.starts_with("transport,size,") && csv.contains("\ntcp,100,"), "{csv}");
        assert!(svg.starts_with("<svg") && svg.contains("RCP") && svg.contains("TCP"));

        let (window, csv, svg) = run("window h1:7000 -t 50ms");
        assert!(number(&window, "/samples/0/window_frames") > 0.0);
        assert_eq!(csv.lines().count(), 1 + window["samples"].as_array().unwrap().len());
        assert!(svg.contains("window, frames"));
    });
}

#[test]
fn a_group_is_sent_its_data_once_and_tcp_once_for_each() {
    lab::test(|| {
        let lab = Lab::switch(4).ip(Ip::V4).build().unwrap();
        let _servers: Vec<_> = lab.hosts()[1..].iter().map(|host| serve(host, "")).collect();
        let run = |transport| {
            let before = lab[0].traffic().unwrap().bytes_sent;
            let words =
                format!("mcast h[1-2]:7000 h3:7000 -t 20ms -s 4MiB --transport {transport}");
            let result = measure(&lab[0], &words)["results"][0].take();
            let sent = (lab[0].traffic().unwrap().bytes_sent - before) as f64;
            (sent / number(&result, "/bytes"), result)
        };
        let ((group_cost, group), (tcp_cost, tcp)) = (run("rcp"), run("tcp"));
        assert!(group_cost < 0.7 && tcp_cost > 1.0, "{group_cost} and {tcp_cost}");
        for round_trips in [&group["round_trips"], &tcp["round_trips"]] {
            let each = [0, 1, 2].map(|it| number(round_trips, &format!("/receivers/{it}/samples")));
            assert!(each.iter().all(|&samples| samples > 0.0));
            assert_eq!(each.iter().sum::<f64>(), number(round_trips, "/last/samples"));
        }
        assert!(run("raw").1["round_trips"].is_null());
    });
}

#[test]
fn a_pattern_runs_between_the_servers() {
    lab::test(|| {
        let lab = Lab::switch(3).build().unwrap();
        let _servers: Vec<_> = lab.hosts().iter().map(|host| serve(host, "")).collect();
        for (pattern, senders) in [("incast", 2), ("all-to-all", 3)] {
            let result = measure(&lab[0], &format!("pattern {pattern} h[0-2]:7000 -t 50ms"));
            assert_eq!(result["senders"].as_array().unwrap().len(), senders);
            let last = &result["senders"][senders - 1];
            assert!(
                lab[2].traffic().unwrap().bytes_sent as f64 > number(last, "/bytes"),
                "{result}"
            );
        }
    });
}

#[test]
fn a_pattern_across_hosts_refuses_localhost_which_each_would_take_for_itself() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let _servers: Vec<_> = lab.hosts().iter().map(|host| serve(host, "")).collect();
        let mixed = command(&lab[0], BENCH, "pattern shift localhost:7000 h1:7000 -t 1ms").output();
        assert_fails(&mixed.unwrap(), 2, &["localhost", "name"]);

        let _second = serve(&lab[0], "--port 7001");
        measure(&lab[0], "pattern shift localhost:7000 localhost:7001 -t 1ms");
    });
}

#[test]
fn tables_say_what_was_measured_and_what_could_not_be() {
    lab::test(|| {
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        let _servers: Vec<_> = lab.hosts().iter().map(|host| serve(host, "")).collect();
        let rcp = "RCP over the packet and udp links of eth0";
        for (words, phrases) in [
            ("pattern shift h0:7000 h1:7000", [rcp, "messages of 64 KiB", "Jain index"]),
            ("sweep h1:7000 --max-size 1", [rcp, "TCP with ", "no line fits"]),
        ] {
            let output = command(&lab[0], BENCH, &format!("{words} -t 1ms")).output().unwrap();
            let table = String::from_utf8(output.stdout).unwrap();
            assert!(phrases.iter().all(|phrase| table.contains(phrase)), "{table}");
        }
    });
}
