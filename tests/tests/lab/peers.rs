//! Peers that run as processes of their own, for [`Node::start`](crate::bed::Node::start).

use std::{io, thread};

use rcp_sys::Channel;
use rcp_sys::lab::Pipe;

use crate::bed::Settings;

/// Sends every message on this port back. Its loop ends, in a panic, only if a receive fails.
pub fn echo((settings, port): (Settings, u16), mut parent: Pipe) {
    let socket = settings.socket(port);
    parent.send(&()).unwrap();
    loop {
        let (message, from) = socket.recv_bytes().unwrap();
        // An error is about earlier messages to that client, and reporting it clears the way.
        if socket.send(message.clone(), from, Channel::DEFAULT).is_err() {
            _ = socket.send(message, from, Channel::DEFAULT);
        }
    }
}

/// Binds this port and never reads.
pub fn deaf((settings, port): (Settings, u16), mut parent: Pipe) {
    let _socket = settings.socket(port);
    parent.send(&()).unwrap();
    _ = parent.recv::<()>();
}

/// Sends every stream back, and reports for each that fails the text of its error.
pub fn stream_echo((settings, ()): (Settings, ()), mut parent: Pipe) {
    let listener = settings.listener();
    parent.send(&()).unwrap();
    let parent = &std::sync::Mutex::new(parent);
    thread::scope(|scope| {
        for stream in listener.incoming().map(Result::unwrap) {
            scope.spawn(move || {
                if let Err(error) = io::copy(&mut &stream, &mut &stream) {
                    parent.lock().unwrap().send(&error.to_string()).unwrap();
                }
            });
        }
    });
}
