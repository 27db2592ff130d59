//! Errors in route files, shown as a compiler shows them.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

/// A file's text, with any byte-order mark removed.
pub struct SourceFile {
    pub path: PathBuf,
    pub text: String,
}

/// What is wrong, and which bytes of the file it is about.
#[derive(Debug, PartialEq)]
pub struct Complaint {
    pub span: Range<usize>,
    pub message: String,
    pub help: Option<String>,
}

impl Complaint {
    pub fn new(span: Range<usize>, message: impl Into<String>) -> Self {
        Self { span, message: message.into(), help: None }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }
}

/// The candidate that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored =
        candidates.into_iter().map(|candidate| (strsim::damerau_levenshtein(word, candidate), candidate));
    scored.min().filter(|&(distance, _)| distance <= word.len().div_ceil(3)).map(|(_, candidate)| candidate)
}

/// Rendered errors, in the order of their files and lines.
#[derive(Debug, Default)]
pub struct Diagnostics(Vec<(PathBuf, usize, String)>);

impl Diagnostics {
    pub fn add(&mut self, file: &SourceFile, Complaint { span, message, help }: Complaint) {
        let SourceFile { path, text } = file;
        let line_start = text[..span.start].rfind('\n').map_or(0, |newline| newline + 1);
        let line = text[line_start..].lines().next().unwrap_or_default();
        let number = text[..span.start].matches('\n').count() + 1;
        let before = &text[line_start..span.start];
        let indent: String =
            before.chars().map(|character| if character == '\t' { '\t' } else { ' ' }).collect();
        let marks = "^".repeat(text[span].lines().next().unwrap_or_default().chars().count().max(1));
        let margin = " ".repeat(number.to_string().len());
        let help = help.map(|help| format!("{margin} = help: {help}\n")).unwrap_or_default();
        let rendered = format!(
            "error: {message}\n{margin}--> {}:{number}:{}\n{margin} |\n{number} | {line}\n{margin} | {indent}{marks}\n{help}",
            path.display(),
            before.chars().count() + 1,
        );
        self.insert(path.clone(), number, rendered);
    }

    /// An error about a file or folder as a whole.
    pub fn add_plain(&mut self, path: PathBuf, message: impl fmt::Display) {
        let rendered = format!("error: {}: {message}\n", path.display());
        self.insert(path, 0, rendered);
    }

    fn insert(&mut self, path: PathBuf, line: usize, rendered: String) {
        let place = self.0.partition_point(|(other, other_line, _)| (other, *other_line) <= (&path, line));
        // A route with an optional token is checked twice.
        if self.0[..place].iter().all(|(.., known)| *known != rendered) {
            self.0.insert(place, (path, line, rendered));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(_, _, rendered)| writeln!(formatter, "{rendered}"))?;
        write!(
            formatter,
            "{} {} in the route files",
            self.0.len(),
            if self.0.len() == 1 { "error" } else { "errors" }
        )
    }
}

impl std::error::Error for Diagnostics {}
