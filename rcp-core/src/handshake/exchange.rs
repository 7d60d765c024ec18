//! The two messages of the handshake, and the secrets that come of them.

use snow::{Builder, HandshakeState};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::crypto::Secret;
use crate::wire::{
    Address, AddressList, Addresses, Flags, Frame, Header, Hello, Kind, MIN_FRAME, Parameters,
    Refusal, SessionId, VERSION, Welcome, plain_frame,
};
use crate::{ClusterKey, Port};

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// More than either message needs.
const MESSAGE_ROOM: usize = MIN_FRAME;

/// Everything that a session starts from.
#[derive(Clone, Debug)]
pub(crate) struct Agreement {
    /// If the peer has opened the session, the address of this end that it named.
    pub called: Option<Address>,
    pub local: SessionId,
    pub peer: Parameters,
    pub peer_addresses: Addresses,
    pub sending: Option<Secret>,
    pub receiving: Option<Secret>,
}

/// One end's side of one handshake.
#[derive(Debug)]
pub(crate) struct Exchange {
    noise: Option<Box<HandshakeState>>,
    /// The initiator's id, which both messages carry in their headers.
    id: SessionId,
    own_port: Port,
    peer_port: Port,
}

impl Exchange {
    pub fn as_initiator(
        key: Option<&ClusterKey>,
        id: SessionId,
        own_port: Port,
        peer_port: Port,
    ) -> Self {
        let noise = key
            .map(|key| noise(key, id, [own_port, peer_port], |builder| builder.build_initiator()));
        Self { noise, id, own_port, peer_port }
    }

    pub fn write(&mut self, kind: Kind, message: &(impl IntoBytes + Immutable)) -> Vec<u8> {
        let flags = Flags::KEYED.when(self.noise.is_some());
        let header = Header::new(kind, flags, self.own_port, self.peer_port, self.id);
        let Some(noise) = &mut self.noise else { return plain_frame(header, message.as_bytes()) };
        let mut body = [0; MESSAGE_ROOM];
        let len = noise
            .write_message(message.as_bytes(), &mut body)
            .expect("it is this end's turn, and there is room");
        plain_frame(header, &body[..len])
    }

    /// The peer's message, if it is genuine. A false one leaves the exchange as it was.
    pub fn read<T: TryFromBytes>(&mut self, body: &[u8]) -> Option<T> {
        let mut plain = [0; MESSAGE_ROOM];
        let message = match &mut self.noise {
            None => body,
            Some(noise) => {
                let len = noise.read_message(body, &mut plain).ok()?;
                &plain[..len]
            }
        };
        T::try_read_from_bytes(message).ok()
    }

    pub fn agree(
        &mut self,
        called: Option<Address>,
        local: SessionId,
        (peer, addresses): (Parameters, &AddressList),
    ) -> Agreement {
        let secrets = self.noise.as_mut().map(|noise| {
            let (from_initiator, from_responder) = noise.dangerously_get_raw_split();
            let secrets = (Secret::new(from_initiator), Secret::new(from_responder));
            if noise.is_initiator() { secrets } else { (secrets.1, secrets.0) }
        });
        let (sending, receiving) = secrets.unzip();
        Agreement { called, local, peer, peer_addresses: addresses.into(), sending, receiving }
    }
}

/// Starts Noise with a prologue that binds the version, the initiator's id and both ports.
fn noise(
    key: &ClusterKey,
    id: SessionId,
    [initiator, responder]: [Port; 2],
    build: impl FnOnce(Builder<'_>) -> Result<HandshakeState, snow::Error>,
) -> Box<HandshakeState> {
    let prologue = [
        &b"RCP"[..],
        &[VERSION],
        &id.0.to_be_bytes(),
        &initiator.0.to_be_bytes(),
        &responder.0.to_be_bytes(),
    ]
    .concat();
    let start = || build(Builder::new(PATTERN.parse()?).psk(0, key.expose())?.prologue(&prologue)?);
    Box::new(start().expect("the pattern is valid and compiled in"))
}

/// A genuine hello, which may be a replay, waiting for its answer.
#[derive(Debug)]
pub(crate) struct IncomingHello {
    hello: Hello,
    exchange: Exchange,
}

impl IncomingHello {
    /// Reads a hello. This costs a few hashes; the key agreement comes only with the answer.
    pub fn read(frame: &Frame<'_>, key: Option<&ClusterKey>) -> Result<Self, Refusal> {
        frame.check_version().map_err(|_| Refusal::OtherVersion)?;
        match (key, frame.is_keyed()) {
            (Some(_), false) => return Err(Refusal::NeedsKey),
            (None, true) => return Err(Refusal::HasNoKey),
            _ => {}
        }
        let (id, own_port, peer_port) = (frame.session(), frame.destination(), frame.source());
        let noise = key
            .map(|key| noise(key, id, [peer_port, own_port], |builder| builder.build_responder()));
        let mut exchange = Exchange { noise, id, own_port, peer_port };
        let hello =
            exchange.read::<Hello>(frame.body).filter(|hello| hello.parameters.session == id.0);
        Ok(Self { hello: hello.ok_or(Refusal::OtherKey)?, exchange })
    }

    pub fn hello(&self) -> Hello {
        self.hello
    }

    /// The frame that answers, and the session that it offers. With a key, this is slow.
    pub fn answer(mut self, welcome: &Welcome) -> (Vec<u8>, Agreement) {
        let frame = self.exchange.write(Kind::Welcome, welcome);
        (
            frame,
            self.exchange.agree(
                Some(self.hello.destination),
                SessionId(welcome.parameters.session.get()),
                (self.hello.parameters, &self.hello.addresses),
            ),
        )
    }
}

/// The frame that declines `frame`. It is one byte longer than the shortest frame there is.
pub(crate) fn refusal(frame: &Frame<'_>, reason: Refusal) -> Vec<u8> {
    let header = Header::new(
        Kind::Refusal,
        Flags::NONE,
        frame.destination(),
        frame.source(),
        frame.session(),
    );
    plain_frame(header, reason.as_bytes())
}
