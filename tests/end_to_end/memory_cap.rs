//! Under a memory limit, oversized jobs are rejected up front, because a failed allocation aborts.

use crate::sandbox::{Sandbox, TINY_MODEL};

/// Runs the binary with a 1 GB address space limit, and returns its exit status and stderr.
fn run_with_memory_limit(sandbox: &Sandbox, arguments: &str) -> (Option<i32>, String) {
    sandbox.run_in_shell("ulimit -v 1000000", &format!("{arguments} --device cpu --threads 2"))
}

#[test]
fn suggested_batch_size_fits() {
    let sandbox = Sandbox::new();
    let run_bench = |batch_size: &str| {
        let model = "--layers 1,M,M,M,M --hidden none --channels 1 --size 256 --classes 2";
        run_with_memory_limit(
            &sandbox,
            &format!("bench {model} --mode infer --seconds 0 --batch {batch_size}"),
        )
    };
    let (status, stderr) = run_bench("5000");
    assert_eq!(status, Some(1), "{stderr}");
    let advice = stderr.split_once("--batch ").and_then(|(_, rest)| rest.split_once(" would fit"));
    let (status, stderr) = run_bench(advice.expect(&stderr).0);
    assert_eq!(status, Some(0), "{stderr}");
}

#[test]
fn rejects_oversized_idx_header() {
    let sandbox = Sandbox::new();
    let header = [0x803, 120, 5000, 5000].map(u32::to_be_bytes);
    sandbox.write("data/train-images-idx3-ubyte", header.concat());
    let (status, stderr) =
        run_with_memory_limit(&sandbox, &format!("train --data data {TINY_MODEL}"));
    assert!(status == Some(1) && stderr.contains("train-images-idx3-ubyte"), "{stderr}");
}

#[test]
fn rejects_millions_of_tiny_images() {
    let (sandbox, image_count) = (Sandbox::new(), 20_000_000);
    for (name, header) in
        [("images-idx3", &[0x803, image_count, 1, 1][..]), ("labels-idx1", &[0x801, image_count])]
    {
        let header = header.iter().flat_map(|&field: &u32| field.to_be_bytes()).collect();
        sandbox.write(
            &format!("data/train-{name}-ubyte"),
            [header, vec![0; image_count as usize]].concat(),
        );
    }
    let (status, stderr) = run_with_memory_limit(&sandbox, "train --data data");
    assert!(status == Some(1) && stderr.contains("out of memory"), "{stderr}");
}

#[test]
fn skips_image_with_oversized_header() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 1 --out run");
    for (image_size, message) in [(15_000, "MB of memory"), (60_000, "250 million")] {
        // The two headers of a BMP file with 24 bits per pixel.
        let fields: [u32; 13] =
            [0, 0, 54, 40, image_size, image_size, 24 << 16 | 1, 0, 0, 0, 0, 0, 0];
        sandbox.write("huge.bmp", [&b"BM"[..], &fields.map(u32::to_le_bytes).concat()].concat());
        let (status, stderr) = run_with_memory_limit(&sandbox, "predict --weights run huge.bmp");
        assert!(status == Some(1) && stderr.contains(message), "{stderr}");
    }
}

/// A network whose memory use is small compared with that of its inputs.
const NARROW_MODEL: &str = "--layers 1k1,M,M,M,M --head gap --channels 3 --epochs 1";

#[test]
fn report_and_final_test_fit_if_training_batch_fits() {
    let sandbox = Sandbox::new();
    sandbox.write_split("data/train", 26, 2);
    sandbox.write_split("data/t10k", 4, 2);
    let train = format!("train --data data {NARROW_MODEL} --size 1400 --batch 1 --val-fraction 0");
    let (status, stderr) = run_with_memory_limit(&sandbox, &format!("{train} --out run"));
    assert!(status == Some(0) && !stderr.contains("not written"), "{stderr}");
    assert!(sandbox.path("run/augmented.png").is_file());
}

#[test]
fn memory_estimate_includes_accumulate_and_short_side() {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["ant", "bee"], 4);
    for flags in
        ["--data data --size 1024 --accumulate 100", "--data photos --short-side 16000 --size 16"]
    {
        let (status, stderr) =
            run_with_memory_limit(&sandbox, &format!("train {NARROW_MODEL} --batch 1 {flags}"));
        assert!(status == Some(1) && stderr.contains("MB are available"), "{flags}: {stderr}");
        assert!(!sandbox.path("runs").exists());
    }
}
