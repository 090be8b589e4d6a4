//! `ratel connect`: a local proxy to an enclave's TLS server. No byte of a client's goes to a key
//! that has not been attested.

use super::verify::{Checks, as_text};
use crate::attestation::peer::{self, Peer};
use crate::util::failure::{Failure, say};
use clap::Args;
use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;

/// After this, a key is judged again, by the collateral of that time.
const TRUSTED_FOR: Duration = Duration::from_secs(3600);
/// For a client that has all it wants, and so closes by itself.
const LINGER: Duration = Duration::from_secs(2);
const AFTER_A_FAILED_ACCEPT: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// Where clients connect, without TLS. A port alone is on 127.0.0.1, and 0 takes a free one
    #[arg(long, value_name = "[HOST:]PORT")]
    listen: String,
    /// The enclave's server. For PostgreSQL, write postgresql://HOST:PORT
    #[arg(value_name = "HOST:PORT")]
    server: Peer,
    #[command(flatten)]
    checks: Checks,
}

struct Proxy {
    options: Options,
    /// When each certificate was accepted.
    accepted: Mutex<HashMap<Vec<u8>, Instant>>,
}

pub fn run(options: Options) -> Result<u8, Failure> {
    if !options.checks.expectation.names_an_enclave() {
        return Err(Failure::new(
            "any enclave can make a genuine quote, so say which you expect",
            "add --mrenclave, or --mrsigner and --product-id",
        ));
    } else if options.checks.expected_run.are_given() {
        return Err(Failure::new("--nonce and --policy are for receipts", "leave them out"));
    }
    let address = options
        .listen
        .parse()
        .map_or(options.listen.clone(), |port: u16| format!("127.0.0.1:{port}"));
    let proxy: &Proxy = Box::leak(Box::new(Proxy { options, accepted: Mutex::default() }));
    peer::runtime()?.block_on(async {
        let bound = TcpListener::bind(&address).await.and_then(|it| Ok((it.local_addr()?, it)));
        let (address, listener) = bound.map_err(|error| {
            Failure::new(format_args!("cannot listen on {address:?}: {error}"), "give --listen a port that is free, or HOST:PORT")
        })?;
        say(format_args!("listening on {address}"));
        if !address.ip().is_loopback() {
            say("warning: that is no loopback address, and the way from a client to here has no TLS");
        }
        loop {
            match listener.accept().await {
                Ok((client, _)) => _ = tokio::spawn(proxy.serve(client)),
                Err(_) => tokio::time::sleep(AFTER_A_FAILED_ACCEPT).await,
            }
        }
    })
}

impl Proxy {
    async fn attest(&'static self, certificate: Vec<u8>) -> Result<(), Failure> {
        let (Options { server, checks, .. }, mut accepted) =
            (&self.options, self.accepted.lock().await);
        accepted.retain(|_, since| since.elapsed() < TRUSTED_FOR);
        if accepted.contains_key(&certificate) {
            return Ok(());
        }
        let (quote, data) = server.quote_in(&certificate)?;
        let mrenclave = hex::encode(quote.enclave.mr_enclave);
        let judged =
            tokio::task::spawn_blocking(move || checks.verify_with_key(&quote, Some(data)));
        let (_, reasons) = judged.await.expect("a panic ends the process")?;
        if !reasons.is_empty() {
            return Err(Failure::plain(format_args!(
                "{server}: {}",
                as_text(&Vec::new(), &reasons)
            )));
        }
        say(format_args!("{server}: accepted a key of MRENCLAVE {mrenclave}"));
        accepted.insert(certificate, Instant::now());
        Ok(())
    }

    /// A failure resets the client's connection, so that it never seems to have ended well.
    async fn serve(&'static self, mut client: TcpStream) {
        let pass_on = async {
            let server = &self.options.server;
            let (stream, certificate) = server.connect().await.map_err(|it| server.failure(it))?;
            self.attest(certificate).await?;
            Ok::<_, Failure>(relay(&mut client, stream).await.is_ok())
        };
        if !pass_on.await.map_err(Failure::report).unwrap_or(false) {
            let _ = rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO));
        }
    }
}

async fn relay(
    client: &mut TcpStream,
    server: tokio_rustls::client::TlsStream<TcpStream>,
) -> io::Result<()> {
    client.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), tokio::io::split(server));
    let mut up = std::pin::pin!(async {
        tokio::io::copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    });
    let mut down = std::pin::pin!(async {
        tokio::io::copy(&mut from_server, &mut to_client).await?;
        to_client.shutdown().await
    });
    tokio::select! {
        _ = &mut up => down.await,
        outcome = &mut down => match outcome {
            Ok(()) => up.await,
            // The host may have cut the stream short, or the server may only have sent no last record.
            Err(error) => {
                let _ = tokio::time::timeout(LINGER, up).await;
                Err(error)
            }
        },
    }
}
