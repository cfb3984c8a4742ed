//! `std::path::Path` is not the extractor of the same name.
#![deny(warnings)]

use std::path::Path;

#[lock_core::redis_lock(key = source.display())]
async fn copy(source: &Path, _target: Box<Path>) {}

fn main() {
    drop(copy(Path::new("a"), Path::new("b").into()));
}
