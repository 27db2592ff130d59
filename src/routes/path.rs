//! One spelling for all the paths that RFC 3986 calls equivalent.

use std::borrow::Cow;

use percent_encoding::{percent_decode_str, percent_encode_byte};

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_' | b'~')
}

/// Whether it may stand in a segment as it is. Unless it is unreserved, its escape means something else.
fn is_allowed(byte: u8) -> bool {
    is_unreserved(byte) || b"!$&'()*+,;=:@".contains(&byte)
}

/// With each segment in its normal form, and without `.` and `..`.
pub fn normalize(path: &str) -> Cow<'_, str> {
    let is_plain = path.bytes().all(|byte| byte == b'/' || is_allowed(byte)) && !path.contains("/.");
    let Some(rest) = path.strip_prefix('/').filter(|_| !is_plain) else { return path.into() };
    let (mut kept, mut ends_in_dots) = (Vec::new(), false);
    for segment in rest.split('/').map(normalize_segment) {
        ends_in_dots = segment == "." || segment == "..";
        if segment == ".." {
            kept.pop();
        } else if !ends_in_dots {
            kept.push(segment);
        }
    }
    kept.extend(ends_in_dots.then(String::new));
    format!("/{}", kept.join("/")).into()
}

/// Escapes, in upper case, exactly what needs it.
pub fn normalize_segment(segment: &str) -> String {
    let (mut normal, mut at) = (String::with_capacity(segment.len()), 0);
    while let Some(&written) = segment.as_bytes().get(at) {
        let escape = segment.get(at..at + 3).map(percent_decode_str);
        let escaped = escape.and_then(|mut bytes| bytes.next().filter(|_| bytes.next().is_none()));
        let byte = escaped.unwrap_or(written);
        if is_unreserved(byte) || escaped.is_none() && is_allowed(byte) {
            normal.push(byte.into());
        } else {
            normal.push_str(percent_encode_byte(byte));
        }
        at += if escaped.is_some() { 3 } else { 1 };
    }
    normal
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn equivalent_paths_get_one_spelling() {
        for (written, normal) in [
            ("/café", "/caf%C3%A9"),
            ("/%63af%c3%a9", "/caf%C3%A9"),
            ("/a%2fb,%2c%7E", "/a%2Fb,%2C~"),
            ("/a/./b/../c", "/a/c"),
            ("/a/b/%2e%2E", "/a/"),
            ("/../.a//", "/.a//"),
            ("/%%34%31", "/%2541"),
            ("*", "*"),
        ] {
            assert_eq!(normalize(written), normal);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_segment_keeps_its_value_and_is_normal_after_one_pass(segment in "[%2eFc3aé,{]{0,9}") {
            let normal = normalize_segment(&segment);
            prop_assert!(percent_decode_str(&normal).eq(percent_decode_str(&segment)));
            prop_assert_eq!(normalize_segment(&normal), normal);
        }
    }
}
