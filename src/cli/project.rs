//! The kitchens project that is built into the binary, and `larder init`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, include_dir};

static KITCHENS: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/sql/kitchens");

pub fn write_kitchens(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)
        .and_then(|()| KITCHENS.extract(folder))
        .with_context(|| format!("cannot write to {}", folder.display()))
}

pub fn init(folder: &Path) -> Result<()> {
    for entry in KITCHENS.entries() {
        let path = folder.join(entry.path());
        ensure!(!path.exists(), "{} exists already, so nothing was written", path.display());
    }
    write_kitchens(folder)?;
    println!("Wrote schema.sql and routes/. Serve them with:\n\n  larder dev {}", folder.display());
    Ok(())
}
