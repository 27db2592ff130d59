//! Reads every route file under a folder.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use walkdir::{DirEntry, WalkDir};

use super::diagnostic::{Complaint, Diagnostics, SourceFile};
use super::file::RouteFile;

const LARGEST_FILE: u64 = 1 << 20;

/// The files that could be read, in the order of their names, and what is wrong with the others.
pub fn read_folder(folder: &Path) -> (Vec<RouteFile>, Diagnostics) {
    let (mut files, mut diagnostics) = (Vec::<RouteFile>::new(), Diagnostics::default());
    let mut claimed = HashMap::new();
    for entry in sql_files(folder) {
        let source = match entry.map(DirEntry::into_path) {
            Ok(path) => read_source(&path).map_err(|reason| (path, reason)),
            Err(error) => {
                let reason = error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
                Err((error.path().unwrap_or(folder).to_owned(), reason))
            }
        };
        match source.map(RouteFile::parse) {
            Err((path, reason)) => diagnostics.add_plain(path, reason),
            Ok(Err((source, complaints))) => {
                complaints.into_iter().for_each(|complaint| diagnostics.add(&source, complaint))
            }
            Ok(Ok(file)) => {
                let first = *claimed.entry((file.method.clone(), file.shape.clone())).or_insert(files.len());
                if let Some(other) = files.get(first) {
                    let message = format!("{} claims this route too", other.source.path.display());
                    let complaint = Complaint::new(file.first_line.clone(), message)
                        .help("change the path or method of one of them");
                    diagnostics.add(&file.source, complaint);
                }
                files.push(file);
            }
        }
    }
    if files.is_empty() && diagnostics.is_empty() {
        diagnostics.add_plain(folder.to_owned(), "it holds no .sql file");
    }
    (files, diagnostics)
}

/// Changes when a route file is saved, added or removed.
pub fn fingerprint(folder: &Path) -> Vec<(PathBuf, Option<(SystemTime, u64)>)> {
    let state =
        |entry: &DirEntry| entry.metadata().ok().and_then(|file| Some((file.modified().ok()?, file.len())));
    sql_files(folder).flatten().map(|entry| (entry.path().to_owned(), state(&entry))).collect()
}

/// Hidden names are editors' lock files, and the copies that a Kubernetes volume keeps.
fn sql_files(folder: &Path) -> impl Iterator<Item = Result<DirEntry, walkdir::Error>> {
    let is_hidden =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let is_sql = |entry: &DirEntry| {
        entry.file_type().is_file()
            && entry.path().extension().is_some_and(|end| end.eq_ignore_ascii_case("sql"))
    };
    WalkDir::new(folder)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(move |entry| entry.depth() == 0 || !is_hidden(entry.path()))
        .filter(move |entry| {
            entry
                .as_ref()
                .map_or_else(|error| error.depth() == 0 || !error.path().is_some_and(is_hidden), is_sql)
        })
}

fn read_source(path: &Path) -> Result<SourceFile, String> {
    if fs::metadata(path).is_ok_and(|file| file.len() > LARGEST_FILE) {
        return Err("a route file may have at most 1 MiB".into());
    }
    let text = fs::read_to_string(path).map_err(|error| format!("cannot read it as UTF-8 text: {error}"))?;
    // Line ends are changed inside strings too, so that a file means the same however it was checked out.
    Ok(SourceFile { path: path.to_owned(), text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n") })
}
