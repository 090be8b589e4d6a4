//! A database that several servers share.

use super::{Connection, Value};
use postgres::config::{Host, SslMode, TargetSessionAttrs};
use postgres::types::ToSql;
use postgres::{Client, Config, Statement};
use rustls_platform_verifier::BuilderVerifierExt;
use std::collections::HashMap;
use std::error::Error;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio_postgres_rustls::MakeRustlsConnect;

const TIMEOUT: Duration = Duration::from_secs(5);
/// A root that has been acknowledged must be durable, and a server that hangs must hold no row.
const SETTINGS: &str = "
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    SET statement_timeout = '10s';
    SET idle_in_transaction_session_timeout = '5s';
    SET default_transaction_isolation = 'read committed'";

struct Postgresql {
    client: Client,
    prepared: HashMap<String, Statement>,
}

fn explain(error: impl Error) -> String {
    error.source().map_or(error.to_string(), |cause| format!("{error}: {cause}"))
}

/// Whoever could pose as the database could roll every volume back. So TLS is required unless the
/// URL turns it off or the database is on this machine, and its certificate is always checked.
pub fn settings(url: &str) -> Result<Config, String> {
    let checked = ["verify-full", "verify-ca"].iter().fold(url.to_owned(), |url, mode| {
        url.replace(&format!("sslmode={mode}"), "sslmode=require")
    });
    let mut config: Config = checked.parse().map_err(explain)?;
    let is_local = |host: &Host| match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|it: IpAddr| it.is_loopback())
        }
        Host::Unix(_) => true,
    };
    if config.get_ssl_mode() == SslMode::Prefer {
        let is_local = config.get_hosts().iter().all(is_local)
            && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
        config.ssl_mode(if is_local { SslMode::Disable } else { SslMode::Require });
    }
    if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
        config.password(password);
    }
    // A standby may lack the latest roots.
    config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    config
        .connect_timeout(TIMEOUT)
        .tcp_user_timeout(TIMEOUT)
        .keepalives_idle(TIMEOUT)
        .keepalives_interval(TIMEOUT);
    Ok(config)
}

pub fn open(url: &str) -> Result<Box<dyn Connection>, String> {
    let config = settings(url)?;
    let client = if config.get_ssl_mode() == SslMode::Disable {
        config.connect(postgres::NoTls)
    } else {
        let provider = Arc::new(crate::util::tls::provider());
        let versions = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions();
        let tls = versions.and_then(BuilderVerifierExt::with_platform_verifier).map_err(explain)?;
        config.connect(MakeRustlsConnect::new(tls.with_no_client_auth()))
    };
    let mut this = Postgresql { client: client.map_err(explain)?, prepared: HashMap::new() };
    this.execute(SETTINGS)?;
    Ok(Box::new(this))
}

impl Connection for Postgresql {
    fn query(&mut self, statement: &str, values: &[Value]) -> Result<Vec<Vec<Value>>, String> {
        if !self.prepared.contains_key(statement) {
            self.prepared
                .insert(statement.into(), self.client.prepare(statement).map_err(explain)?);
        }
        let values = Vec::from_iter(values.iter().map(|value| match value {
            Value::Text(text) => text as &(dyn ToSql + Sync),
            Value::Number(number) => number,
        }));
        let field = |row: &postgres::Row, at| {
            row.try_get(at)
                .map(Value::Number)
                .or_else(|_| row.try_get(at).map(Value::Text))
                .map_err(explain)
        };
        let rows = self.client.query(&self.prepared[statement], &values).map_err(explain)?;
        rows.iter().map(|row| (0..row.len()).map(|at| field(row, at)).collect()).collect()
    }

    fn execute(&mut self, statements: &str) -> Result<(), String> {
        self.client.batch_execute(statements).map_err(explain)
    }

    fn begin(&mut self) -> Result<(), String> {
        self.execute("BEGIN")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_elsewhere_needs_tls_unless_the_url_says_otherwise() {
        for (rest, mode) in [
            ("db.example/ratel", SslMode::Require),
            ("127.0.0.1,db.example/ratel?sslmode=prefer", SslMode::Require),
            ("localhost/ratel?hostaddr=192.0.2.1", SslMode::Require),
            ("localhost/ratel?sslmode=verify-full", SslMode::Require),
            ("db.example/ratel?sslmode=disable", SslMode::Disable),
            ("127.0.0.1:5432/ratel", SslMode::Disable),
            ("/ratel?host=/run/postgresql", SslMode::Disable),
        ] {
            assert_eq!(
                settings(&format!("postgresql://{rest}")).unwrap().get_ssl_mode(),
                mode,
                "{rest}"
            );
        }
    }
}
