//! axum and tonic take the asynchronous types as they are. The example `grpc` shows calls.

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::get;
use rcp_sys::RcpAddr;
use rcp_sys::tokio::{Connector, RcpStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::service::Routes;
use tonic::transport::{Endpoint, Server};

use super::{listener, on_each_runtime};
use crate::bed::{Bed, Setup};
use crate::support::*;

#[test]
fn axum_serves_and_tells_a_handler_its_client() {
    async fn case(bed: Bed) {
        let (listener, to) = listener(&bed.far);
        let greet = async |ConnectInfo(client): ConnectInfo<RcpAddr>| format!("hello {client}");
        let app = Router::new().route("/", get(greet));
        let service = app.into_make_service_with_connect_info::<RcpAddr>();
        tokio::spawn(axum::serve(listener, service).into_future());

        let mut stream = RcpStream::connect_with(to, &bed.near.settings.config()).await.unwrap();
        stream
            .write_all(b"GET / HTTP/1.1\r\nHost: far\r\nConnection: close\r\n\r\n")
            .await
            .unwrap();
        let mut page = String::new();
        stream.read_to_string(&mut page).await.unwrap();
        assert_mentions(&page, &["200 OK", &format!("hello [{}]:", bed.near.host.mac())]);
    }
    Setup::PACKET.test(|bed| on_each_runtime(bed, case));
}

#[test]
fn tonic_stops_serving_a_closed_listener() {
    async fn case(bed: Bed) {
        let (listener, _) = listener(&bed.far);
        listener.close().unwrap();
        Server::builder().serve_with_incoming(Routes::default(), listener).await.unwrap();
    }
    Setup::PACKET.test(|bed| on_each_runtime(bed, case));
}

#[test]
fn tonic_s_connector_has_its_settings_and_passes_on_the_cause() {
    async fn case(bed: Bed) {
        let connector = Connector::with(&bed.near.settings.config().interface("eth9"));
        let endpoint = Endpoint::from_static("http://h1:50051");
        let error =
            anyhow::Error::from(endpoint.connect_with_connector(connector).await.unwrap_err());
        assert_mentions(&format!("{error:#}"), &["\"eth9\"", "RCP_INTERFACE"]);
    }
    Setup::PACKET.test(|bed| on_each_runtime(bed, case));
}
