//! An app whose answers a test writes byte by byte.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use parking_lot::Mutex;

use super::*;

pub const UPSTREAM_KEY: &str = "a-key-for-the-middleware-of-32-bytes";

pub struct Origin {
    pub port: u16,
    /// The head of each request, in lower case, after the number of its connection.
    pub seen: Arc<Mutex<Vec<String>>>,
}

impl Origin {
    /// `answer` gets a request's target and its connection. It returns what to send, or nothing to hang up.
    pub fn new(answer: impl Fn(&str, &mut BufReader<TcpStream>) -> String + Send + Sync + 'static) -> Self {
        let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
        let origin = Self { port: listener.local_addr().unwrap().port(), seen: Arc::default() };
        let seen = origin.seen.clone();
        thread::spawn(move || {
            for (number, stream) in listener.incoming().enumerate() {
                let (mut stream, seen, answer) =
                    (BufReader::new(stream.unwrap()), seen.clone(), answer.clone());
                thread::spawn(move || {
                    while let head = read_head(&mut stream)
                        && let Some(target) = head.split(' ').nth(1)
                    {
                        seen.lock().push(format!("{number} {}", head.to_lowercase()));
                        let reply = answer(target, &mut stream);
                        if reply.is_empty() || stream.get_mut().write_all(reply.as_bytes()).is_err() {
                            break;
                        }
                    }
                });
            }
        });
        origin
    }

    pub fn count(&self) -> usize {
        self.seen.lock().len()
    }

    pub fn last(&self) -> String {
        self.seen.lock().last().unwrap().clone()
    }
}

pub fn read_head(stream: &mut impl BufRead) -> String {
    stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).map(|line| line + "\n").collect()
}

/// `headers` are whole lines.
pub fn response(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len())
}

/// The header that reports these statements, which have no parameters.
pub fn reads(statements: &[&str]) -> String {
    let statements: Vec<Value> = statements.iter().map(|sql| json!({"sql": sql, "values": [[]]})).collect();
    report(json!({"database": "postgres", "role": "postgres", "statements": statements}))
}

pub fn report(report: Value) -> String {
    let mut bytes = Vec::new();
    flate2::read::ZlibEncoder::new(report.to_string().as_bytes(), Default::default())
        .read_to_end(&mut bytes)
        .unwrap();
    format!("Larder-Reads: {}\r\n", STANDARD.encode(bytes))
}

impl World {
    /// With triggers on all of the schema `public`.
    pub fn for_an_app(schema: &str, routes: &[&str]) -> Self {
        let world = Self::uninstalled(schema, routes);
        succeeds(&mut world.command(&["install", "--schema", "public"], &[]));
        world
    }

    /// In front of the app at `port`.
    pub fn serve_app(&self, port: u16, settings: &[(&str, &str)]) -> App {
        let url = format!("http://127.0.0.1:{port}");
        let own = [
            ("LARDER_UPSTREAM", &*url),
            ("LARDER_UPSTREAM_KEY", UPSTREAM_KEY),
            ("LARDER_AUDIT_INTERVAL_MS", "0"),
        ];
        self.serve(&[&own, settings].concat())
    }
}
