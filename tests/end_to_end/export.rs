//! `export`, and the kinds of `--weights`. vgg-export's `check.py` runs the files in ONNX Runtime.

use std::fs;

use crate::sandbox::Sandbox;

fn copy_fixture(sandbox: &Sandbox, fixture: &str, name: &str) {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/vgg-weights/tests/fixtures");
    sandbox.write(name, fs::read(format!("{directory}/{fixture}")).unwrap());
}

fn contains_bytes(bytes: &[u8], needle: &[u8]) -> bool {
    bytes.windows(needle.len()).any(|window| window == needle)
}

#[test]
fn each_format_preserves_weights() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 1 --normalize none --out run");
    for out in ["a.safetensors", "a.pth", "new/a.ONNX"] {
        let line = &sandbox.run_json(&format!("export --weights run --out {out}"))[0];
        assert_eq!(line["bytes"], sandbox.read(out).len());
    }
    let checkpoint = sandbox.read("run/best.safetensors");
    assert!(sandbox.read("a.safetensors") == checkpoint);
    let run_eval = |weights| sandbox.run_json(&format!("eval --data data --weights {weights}"));
    assert_eq!(run_eval("a.pth"), run_eval("run"));

    let onnx = sandbox.read("new/a.ONNX");
    for (name, tensor) in safetensors::SafeTensors::deserialize(&checkpoint).unwrap().iter() {
        let is_stored =
            contains_bytes(&onnx, name.as_bytes()) && contains_bytes(&onnx, tensor.data());
        assert!(is_stored || name.ends_with("tracked"), "{name}");
    }
    assert!(
        contains_bytes(&onnx, b"vgg.classes") && contains_bytes(&onnx, br#""deviation":[1.0]"#)
    );
}

#[test]
fn rejected_export_modifies_no_file() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 1 --out run");
    for out in ["run/best.safetensors", "data/../run/best.safetensors"] {
        sandbox.assert_rejected(
            &format!("export --weights run --out {out}"),
            2,
            "input file of --weights",
        );
    }
    sandbox.assert_rejected("export --weights run --out new/a.h5", 2, "must end in .onnx");
    sandbox.assert_rejected("export --out a.onnx", 2, "export needs --weights");
    sandbox.write("a.onnx", "old");
    sandbox.assert_rejected(
        "export --weights run --hidden 9 --out a.onnx",
        1,
        "classifier.0.weight",
    );
    copy_fixture(&sandbox, "whole-model.pth", "whole.pth");
    sandbox.assert_rejected("export --weights whole.pth --out a.onnx", 1, "model.state_dict()");
}

#[test]
fn custom_layer_mapping_is_printed_and_overridable() {
    let sandbox = Sandbox::new();
    copy_fixture(&sandbox, "blocks.pth", "mine.pth");
    let [_, stderr] = sandbox.run("export --weights mine.pth --out a.onnx --normalize imagenet");
    for expected in
        ["block2.0 -> features.7", "4,4,M,4,4,M are inferred", "8 with no crop", "0.485"]
    {
        assert!(stderr.contains(expected), "{stderr}");
    }
    let [_, stderr] = sandbox.run("summary --weights mine.pth --layers 4,M,4,4,4,M");
    assert!(
        stderr.contains("block1.3 -> features.4") && !stderr.contains("are inferred"),
        "{stderr}"
    );
}

#[test]
fn pretrained_name_resolves_in_hugging_face_cache() {
    let sandbox = Sandbox::new();
    let run_summary = |variable, directory| {
        let mut command = sandbox.build_command("summary --weights vgg13");
        command.env_remove("HF_HUB_CACHE").env_remove("HUGGINGFACE_HUB_CACHE");
        command.env("HF_HUB_OFFLINE", "1").env(variable, sandbox.path(directory)).output().unwrap()
    };
    let cache_miss = run_summary("HF_HOME", "hf");
    assert_eq!(cache_miss.status.code(), Some(1));
    assert!(contains_bytes(&cache_miss.stderr, b"timm/vgg13.tv_in1k: cannot download"));

    let directory = "hf/hub/models--timm--vgg13.tv_in1k";
    sandbox.write(&format!("{directory}/refs/main"), "c0");
    copy_fixture(
        &sandbox,
        "timm.safetensors",
        &format!("{directory}/snapshots/c0/model.safetensors"),
    );
    for (variable, directory) in [("HF_HOME", "hf"), ("HF_HUB_CACHE", "hf/hub")] {
        assert!(
            contains_bytes(&run_summary(variable, directory).stdout, b"classifier.6"),
            "{variable}"
        );
    }
}
