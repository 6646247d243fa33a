use std::fs;

use tar::{Builder, EntryType, Header};
use vgg_download::extract_archive;

use crate::{compress_gzip, list_file_names};

fn build_archive(name: &str, kind: EntryType, byte_count: usize) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(byte_count as u64);
    header.set_cksum();
    let mut builder = Builder::new(Vec::new());
    builder.append(&header, &vec![7; byte_count][..]).unwrap();
    compress_gzip(&builder.into_inner().unwrap())
}

#[test]
fn extracts_once_and_discards_stale_staging_directory() {
    let directory = tempfile::tempdir().unwrap();
    let [path, target] = ["a.tgz", "out"].map(|name| directory.path().join(name));
    fs::write(&path, build_archive("./set/x", EntryType::Regular, 3)).unwrap();
    fs::create_dir_all(directory.path().join("out.part/stale")).unwrap();
    let mut event_count = 0;
    (0..2).for_each(|_| extract_archive(&path, &target, 4096, &mut |_| event_count += 1).unwrap());
    assert_eq!((event_count, fs::read(target.join("set/x")).unwrap()), (1, vec![7; 3]));
    assert_eq!(list_file_names(&target), ["set"]);
}

#[test]
fn invalid_archive_leaves_no_output() {
    let directory = tempfile::tempdir().unwrap();
    let [path, target, outside] = ["a.tgz", "out", "x"].map(|name| directory.path().join(name));
    let valid = build_archive("x", EntryType::Regular, 900);
    for (bytes, expected_message) in [
        (build_archive("../x", EntryType::Regular, 1), "outside the target"),
        (build_archive(outside.to_str().unwrap(), EntryType::Regular, 1), "outside the target"),
        (build_archive("x", EntryType::Symlink, 0), "neither a regular file"),
        (build_archive("x", EntryType::Link, 0), "neither a regular file"),
        (build_archive("x", EntryType::Regular, 5000), "more than 4096 bytes"),
        (compress_gzip(&[0; 5000]), "more than 4096 bytes"),
        (valid[..valid.len() - 5].to_vec(), "cannot extract"),
    ] {
        fs::write(&path, bytes).unwrap();
        let message = extract_archive(&path, &target, 4096, &mut |_| {}).unwrap_err().to_string();
        assert!(message.contains(expected_message), "{message}");
        assert_eq!(list_file_names(directory.path()), ["a.tgz"]);
    }
}
