//! The password file, as libpq reads it.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tracing::warn;

/// Empty if there is none, or if others may read it.
pub fn read(path: &str) -> String {
    if fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o077 != 0) {
        warn!(path, "the password file is ignored, because others have access to it; run chmod 600 on it");
        return String::new();
    }
    fs::read_to_string(path).unwrap_or_default()
}

/// That of the first line which matches the host, port, database and user.
pub fn password(file: &str, wanted: [&str; 4]) -> Option<String> {
    let lines = file.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
    lines.map(fields).find_map(|fields| {
        let matches = |((text, is_any), wanted): (&(String, bool), &str)| *is_any || text == wanted;
        Some(fields.get(4)?.0.clone()).filter(|_| fields.iter().zip(wanted).all(matches))
    })
}

/// Each field without its escapes, and whether it is a bare `*`.
fn fields(line: &str) -> Vec<(String, bool)> {
    let (mut fields, mut characters) = (vec![(String::new(), false)], line.chars());
    while let Some(character) = characters.next() {
        let (text, is_any) = fields.last_mut().expect("there is always one");
        match character {
            ':' => fields.push(Default::default()),
            _ => {
                *is_any = character == '*' && text.is_empty();
                text.push(if character == '\\' { characters.next().unwrap_or('\\') } else { character });
            }
        }
    }
    fields
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_matching_line_counts() {
        let file = "# h:1:d:u:comment\r\n\r\nh:1:d:other:no\r\n\\*:1:d:u:star\r\n\\:\\:1:*:*:u:a\\:b\\\\\r\n*:*:*:*:any\r\n";
        let found = |host| super::password(file, [host, "1", "d", "u"]).unwrap();
        assert_eq!(["::1", "*", "h"].map(found), ["a:b\\", "star", "any"]);
    }
}
