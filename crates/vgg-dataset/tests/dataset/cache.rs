use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;

use sha2::{Digest, Sha256};
use vgg_dataset::download::{Checksum, Downloader};
use vgg_dataset::{DatasetCache, DatasetManifest};

use crate::assert_error_contains;
use crate::idx::compress_gzip;

/// A cache whose loopback mirror serves `files`, and an HTML page for any other path.
fn make_cache(root: &Path, files: Vec<(&'static str, Vec<u8>)>) -> DatasetCache {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let mirror = Some(format!("http://{}/", server.local_addr().unwrap()));
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map(Result::unwrap);
            let request = String::from_iter(lines.take_while(|line| !line.is_empty()));
            let file =
                files.iter().find(|file| request.starts_with(&format!("GET /set/{} ", file.0)));
            let body = file.map_or(&b"<html>"[..], |file| &file.1);
            client.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", body].concat()).unwrap();
        }
    });
    let downloader = Downloader { max_attempts: 1, ..Downloader::default() };
    DatasetCache {
        cache_directory: root.join("cache"),
        system_directory: root.join("system"),
        mirror,
        downloader,
    }
}

fn compute_sha256(bytes: &[u8]) -> &'static str {
    hex::encode(Sha256::digest(bytes)).leak()
}

fn make_manifest(
    files: Vec<(&'static str, Checksum<'static>)>,
    directory: Option<&'static str>,
) -> DatasetManifest {
    DatasetManifest {
        name: "set",
        description: "",
        mirrors: &[],
        files: files.leak(),
        archive_directory: directory,
    }
}

#[test]
fn system_idx_files_are_used_only_if_checksums_match() {
    let uncompressed = [
        ("train-images-idx3-ubyte.gz", &[0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1, 9][..]),
        ("train-labels-idx1-ubyte.gz", &[0, 0, 8, 1, 0, 0, 0, 1, 2]),
    ];
    let manifest = make_manifest(
        uncompressed.map(|(name, bytes)| (name, Checksum::Gunzipped(compute_sha256(bytes)))).into(),
        None,
    );
    let root = tempfile::tempdir().unwrap();
    let offline = make_cache(root.path(), Vec::new());
    let online = make_cache(
        root.path(),
        uncompressed.map(|(name, bytes)| (name, compress_gzip(bytes))).into(),
    );
    let installed = offline.system_directory.join("set");
    fs::create_dir_all(&installed).unwrap();
    uncompressed
        .iter()
        .for_each(|(name, bytes)| fs::write(installed.join(name), compress_gzip(bytes)).unwrap());
    assert_eq!(offline.fetch(&manifest, &mut |_| {}).unwrap(), installed);

    fs::write(
        installed.join(uncompressed[0].0),
        compress_gzip(&[&uncompressed[0].1[..16], &[8]].concat()),
    )
    .unwrap();
    assert_error_contains(
        offline.open(&manifest, &mut |_| {}),
        "ubyte.gz, train-labels-idx1-ubyte.gz from",
    );
    assert_eq!(online.open(&manifest, &mut |_| {}).unwrap().class_names.len(), 3);
    assert_eq!(offline.fetch(&manifest, &mut |_| {}).unwrap(), offline.cache_directory.join("set"));
}

#[test]
fn archive_is_downloaded_or_read_from_cache() {
    let (mut builder, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(3074);
    builder.append_data(&mut header, "inner/train.bin", &[5; 3074][..]).unwrap();
    let archive = compress_gzip(&builder.into_inner().unwrap());
    let manifest =
        make_manifest(vec![("a.tgz", Checksum::Sha256(compute_sha256(&archive)))], Some("inner"));
    let roots = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let online = make_cache(roots[0].path(), vec![("a.tgz", archive.clone())]);
    let offline = make_cache(roots[1].path(), Vec::new());
    assert_error_contains(offline.open(&manifest, &mut |_| {}), "Get a.tgz");
    fs::write(offline.cache_directory.join("set/a.tgz"), archive).unwrap();
    for cache in [online, offline] {
        assert_eq!(cache.find_directory(&manifest), None);
        assert_eq!(Vec::from_iter(cache.open(&manifest, &mut |_| {}).unwrap().train.labels()), [5]);
        assert!(cache.find_directory(&manifest).is_some());
    }
}

#[test]
#[ignore = "needs Debian's dataset-fashion-mnist"]
fn debian_package_matches_manifest_checksums() {
    let root = tempfile::tempdir().unwrap();
    let cache = DatasetCache {
        system_directory: "/usr/share/datasets".into(),
        ..make_cache(root.path(), Vec::new())
    };
    let data =
        cache.open(&DatasetManifest::from_name("fashion-mnist").unwrap(), &mut |_| {}).unwrap();
    assert_eq!((data.train.len(), data.class_names[9].as_str()), (60_000, "Ankle boot"));
}
