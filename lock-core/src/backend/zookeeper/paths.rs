//! Maps keys to paths and back.
//!
//! A lock is the node `<chroot>/<prefix><key>`. Text that ZooKeeper forbids in a path, or that would
//! be mistaken for another kind of node, is percent-encoded.

use std::fmt::Write;

use percent_encoding::percent_decode_str;
use uuid::Uuid;

use super::format::is_contender;
use crate::model::{BackendError, BackendErrorKind};

/// A key with more segments than this becomes a single node.
pub(super) const MAX_DEPTH: usize = 16;

pub(super) struct Layout {
    /// The chroot and the prefix up to its last slash. Empty for the root.
    pub(super) base: String,
    /// The rest of the prefix.
    name_prefix: String,
    has_prefix: bool,
    /// The parent of the run records. No encoded key starts with `~`.
    pub(super) runs_directory: String,
    /// Its `mtime` is when a client last began to search for expired persistent nodes.
    pub(super) scan_marker: String,
}

impl Layout {
    pub(super) fn new(chroot: &str, prefix: &str) -> Layout {
        let (directories, name_prefix) = prefix.rsplit_once('/').unwrap_or(("", prefix));
        let mut base = String::new();
        let segments = chroot.split('/').chain(directories.split('/'));
        segments.filter(|it| !it.is_empty()).for_each(|segment| push_segment(&mut base, segment));
        let [runs_directory, scan_marker] = ["runs", "scan"].map(|name| {
            let mut path = format!("{base}/~{name}-");
            push_escaped(&mut path, name_prefix, |_| false);
            path
        });
        let has_prefix = !prefix.is_empty();
        Layout { base, name_prefix: name_prefix.into(), has_prefix, runs_directory, scan_marker }
    }

    /// Without a prefix, a key such as `/a` is probably meant to exclude Curator at the path that the
    /// key `a` has. Encoded like other keys, it would silently not do so.
    pub(super) fn validate_key(&self, key: &str) -> Result<(), BackendError> {
        if self.has_prefix || !key.strip_prefix('/').is_some_and(is_relative_path) {
            return Ok(());
        }
        let message = "with an empty prefix, a ZooKeeper key is a path relative to the chroot: \
                       omit its leading slash";
        Err(BackendError::new(BackendErrorKind::Invalid, message))
    }

    pub(super) fn build_lock_path(&self, key: &str) -> String {
        let name = format!("{}{key}", self.name_prefix);
        let mut path = self.base.clone();
        match is_relative_path(&name) {
            true => name.split('/').for_each(|segment| push_segment(&mut path, segment)),
            false => push_segment(&mut path, &name),
        }
        path
    }

    /// Returns the key of `key_length` bytes whose lock is at `path`, if there is one. The length
    /// tells it from the key that a client with a longer prefix has for the same path.
    pub(super) fn parse_lock_path(&self, path: &str, key_length: usize) -> Option<String> {
        let key = self.decode_name(path)?.strip_prefix(&self.name_prefix)?.to_owned();
        (key.len() == key_length && self.build_lock_path(&key) == path).then_some(key)
    }

    /// Whether a key that starts with `key_prefix` can have its lock at or below `path`.
    pub(super) fn can_contain(&self, path: &str, key_prefix: &str) -> bool {
        let expected = format!("{}{key_prefix}", self.name_prefix);
        !path[self.base.len()..].starts_with("/~")
            && self.decode_name(path).is_some_and(|name| {
                name.starts_with(&expected)
                    || expected.strip_prefix(&name).is_some_and(|rest| rest.starts_with('/'))
            })
    }

    /// The parent of a lock or of one of its ancestors, unless that is the base.
    pub(super) fn get_parent<'a>(&self, path: &'a str) -> Option<&'a str> {
        Some(path.rsplit_once('/')?.0).filter(|parent| parent.len() > self.base.len())
    }

    pub(super) fn build_run_path(&self, key: &str) -> String {
        let mut path = self.runs_directory.clone();
        push_segment(&mut path, key);
        path
    }

    /// A node that exists only inside the transaction that reads the server's clock.
    pub(super) fn build_clock_path(&self, client_id: Uuid) -> String {
        format!("{}/~clock-{client_id}", self.base)
    }

    fn decode_name(&self, path: &str) -> Option<String> {
        decode_segment(path.get(self.base.len() + 1..)?)
    }
}

fn is_relative_path(name: &str) -> bool {
    name.split('/').enumerate().all(|(index, segment)| index < MAX_DEPTH && !segment.is_empty())
}

pub(super) fn decode_segment(segment: &str) -> Option<String> {
    Some(percent_decode_str(segment).decode_utf8().ok()?.into_owned())
}

fn push_segment(path: &mut String, segment: &str) {
    let is_reserved = matches!(segment, "." | "..")
        || segment.starts_with('~')
        || (path.is_empty() && segment == "zookeeper");
    let is_contender = is_contender(segment);
    path.push('/');
    push_escaped(path, segment, |index| {
        (is_reserved && index == 0) || (is_contender && index == segment.len() - 1)
    });
}

fn push_escaped(path: &mut String, text: &str, is_forced: impl Fn(usize) -> bool) {
    for (index, character) in text.char_indices() {
        // The server checks UTF-16 code units, so it rejects every character above U+FFFF.
        let is_forbidden = character.is_control()
            || matches!(character, '%' | '/' | '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
        if is_forbidden || is_forced(index) {
            for byte in character.encode_utf8(&mut [0; 4]).bytes() {
                write!(path, "%{byte:02X}").expect("writing to a String cannot fail");
            }
        } else {
            path.push(character);
        }
    }
}
