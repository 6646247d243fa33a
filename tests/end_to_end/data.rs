//! Named data sets. Every command uses a private cache and a loopback mirror.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use crate::sandbox::{Sandbox, TINY_MODEL};

/// Runs a command against a mirror that responds to every request with HTTP 503. Returns the exit
/// status, and stdout concatenated with stderr.
fn run_with_failing_mirror(sandbox: &Sandbox, arguments: &str) -> (i32, String) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let mirror = format!("http://{}", server.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            let _ = client.write_all(b"HTTP/1.1 503 Busy\r\nConnection: close\r\n\r\n<html>");
        }
    });
    let mut command = sandbox.build_command(arguments);
    command.env("VGG_CACHE", sandbox.path("cache")).env("VGG_MIRROR", mirror).env("NO_PROXY", "*");
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

#[test]
fn download_error_lists_files_and_cache_directory() {
    let sandbox = Sandbox::new();
    let (status, output_text) =
        run_with_failing_mirror(&sandbox, &format!("train --data mnist {TINY_MODEL}"));
    assert_eq!((status, output_text.lines().count()), (1, 1), "{output_text}");
    let cache_directory = format!("{:?}", sandbox.path("cache").join("datasets").join("mnist"));
    for expected in
        ["503", "train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz", &cache_directory]
    {
        assert!(output_text.contains(expected), "{output_text} does not contain {expected}");
    }
}

#[test]
fn unknown_dataset_error_lists_valid_names() {
    let (status, output_text) = run_with_failing_mirror(&Sandbox::new(), "data fetch imagenet");
    assert!(
        status == 2 && output_text.contains("mnist, cifar10, cifar100, flowers"),
        "{output_text}"
    );
}

#[test]
fn lists_fetches_and_trains_on_cached_dataset() {
    let sandbox = Sandbox::new();
    let get_directory = || {
        let (_, lines) = run_with_failing_mirror(&sandbox, "data list --json");
        let mut entries = lines.lines().map(|line| line.parse::<serde_json::Value>().unwrap());
        entries.find(|entry| entry["name"] == "cifar100").unwrap()["folder"].clone()
    };
    assert!(get_directory().is_null());
    let records = Vec::from_iter((0..40).flat_map(|index| [index % 4; 3074]));
    sandbox.write("cache/datasets/cifar100/unpacked/cifar-100-binary/train.bin", records);
    let (status, output_text) = run_with_failing_mirror(&sandbox, "data fetch CIFAR-100");
    assert_eq!((status, Some(output_text.trim())), (0, get_directory().as_str()));
    let augment = "--augment flip,crop=2,jitter,erase,mixup,cutmix --normalize mean";
    let (status, output_text) = run_with_failing_mirror(
        &sandbox,
        &format!("train --data cifar100 {TINY_MODEL} --epochs 1 {augment}"),
    );
    assert!(status == 0 && output_text.contains("100 classes"), "{output_text}");
}

#[test]
fn local_directory_takes_precedence_over_dataset_name() {
    let sandbox = Sandbox::new();
    sandbox.write_split("flowers/train", 40, 2);
    let (status, output_text) =
        run_with_failing_mirror(&sandbox, &format!("train --data flowers {TINY_MODEL} --epochs 1"));
    assert!(status == 0 && output_text.contains("in 2 classes"), "{output_text}");
}
