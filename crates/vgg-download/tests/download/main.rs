//! Integration tests with loopback servers and generated archives.

mod archive;
mod fetch;

use std::io::Write;
use std::path::Path;

use flate2::{Compression, write::GzEncoder};

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The file names in `directory`, except lock files.
fn list_file_names(directory: &Path) -> Vec<String> {
    let names =
        directory.read_dir().unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    names.filter(|name| !name.ends_with(".lock")).collect()
}
