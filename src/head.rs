//! The status and headers that belong to one answer, as opposed to all answers of its route.

use actix_web::http::StatusCode;
use actix_web::http::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use bytes::BufMut;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Head {
    /// Instead of the route's.
    pub status: Option<StatusCode>,
    pub headers: Vec<(HeaderName, HeaderValue)>,
}

impl Head {
    /// Whether compressing its body again would gain nothing.
    pub fn is_compressed(&self) -> bool {
        let is_compressed = |kind: &str| {
            [
                "image/",
                "audio/",
                "video/",
                "font/woff",
                "application/zip",
                "application/gzip",
                "application/pdf",
            ]
            .iter()
            .any(|start| kind.starts_with(start) && !kind.contains("xml"))
        };
        self.headers
            .iter()
            .any(|(name, value)| name == CONTENT_TYPE && value.to_str().is_ok_and(is_compressed))
    }

    pub fn size(&self) -> usize {
        self.headers.iter().map(|header| size_of_val(header) + header.0.as_str().len() + header.1.len()).sum()
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u16(self.status.map_or(0, u16::from));
        for (name, value) in &self.headers {
            out.extend([&b"\n"[..], name.as_ref(), b":", value.as_bytes()].concat());
        }
        out
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (status, lines) = bytes.split_first_chunk()?;
        let header = |line: &[u8]| {
            let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':')?);
            Some((name.try_into().ok()?, value[1..].try_into().ok()?))
        };
        let headers = lines.split(|&byte| byte == b'\n').skip(1).map(header).collect::<Option<_>>()?;
        Some(Self { status: u16::from_be_bytes(*status).try_into().ok(), headers })
    }
}
