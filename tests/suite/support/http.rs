use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;
use ureq::Agent;
use ureq::http::{HeaderMap, Request};

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub bytes: Vec<u8>,
}

impl Reply {
    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn cache(&self) -> &str {
        self.header("x-cache")
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.bytes).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes)
            .unwrap_or_else(|_| panic!("{} is not JSON: {}", self.status, self.text()))
    }

    /// The body of a 2xx.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!((200..300).contains(&self.status), "{}: {}", self.status, self.text());
        self.json()
    }

    /// The detail of a problem with this status and code.
    #[track_caller]
    pub fn problem(&self, status: u16, code: &str) -> String {
        let problem = self.json();
        assert_eq!((self.status, problem["code"].as_str()), (status, Some(code)), "{problem}");
        assert_eq!(self.header("content-type"), "application/problem+json");
        assert_eq!(self.header("cache-control"), "no-store");
        problem["detail"].as_str().unwrap().to_owned()
    }
}

pub fn try_send(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Result<Reply, ureq::Error> {
    thread_local! {
            static AGENT: Agent = Agent::config_builder()
                .http_status_as_error(false)
                .proxy(None)
    .max_redirects(0)
                .timeout_connect(Some(Duration::from_secs(10)))
                .timeout_recv_response(Some(Duration::from_secs(60)))
                .timeout_recv_body(Some(Duration::from_secs(60)))
                .build()
                .into();
        }
    let request =
        headers.iter().fold(Request::builder().method(method).uri(url), |request, (name, value)| {
            request.header(*name, *value)
        });
    let response = AGENT.with(|agent| match body {
        "" if ["GET", "HEAD", "OPTIONS", "DELETE"].contains(&method) => agent.run(request.body(()).unwrap()),
        _ => agent.run(request.body(body).unwrap()),
    });
    let (head, mut body) = response?.into_parts();
    Ok(Reply {
        status: head.status.as_u16(),
        headers: head.headers,
        bytes: body.with_config().limit(1 << 26).read_to_vec()?,
    })
}

pub fn try_get(url: &str) -> Result<Reply, ureq::Error> {
    try_send("GET", url, &[], "")
}

/// Opens a connection and writes these bytes, for what an HTTP client would not do.
pub fn raw(port: u16, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(40))).unwrap();
    stream.write_all(bytes.as_bytes()).unwrap();
    stream
}

pub fn raw_get(port: u16, path: &str) -> TcpStream {
    raw(port, &format!("GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n"))
}

pub fn read_all(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into_owned()
}
