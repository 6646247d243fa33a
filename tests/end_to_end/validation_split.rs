//! Training images of the initial weights never become validation images.

use std::collections::BTreeSet;
use std::fs;

use crate::sandbox::{Sandbox, TINY_MODEL};

/// Creates a sandbox with a run in `base` on 40 images, 8 of them for validation.
fn create_pretrained_sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["ant", "bee"], 20);
    sandbox
        .run(&format!("train --data photos {TINY_MODEL} --val-fraction 0.2 --epochs 1 --out base"));
    sandbox
}

/// The contents of the validation files of `run`.
fn read_validation_images(sandbox: &Sandbox, run: &str) -> BTreeSet<Vec<u8>> {
    let paths = sandbox.read_column(&format!("{run}/validation.csv"), "path");
    paths.iter().map(|path| fs::read(path).unwrap()).collect()
}

#[test]
fn inherits_data_and_split_from_run() {
    let sandbox = create_pretrained_sandbox();
    sandbox.write_image_classes("other", &["cat", "dog"], 5);
    sandbox.run("train --weights base --data other --epochs 1 --out intermediate");
    let expected = read_validation_images(&sandbox, "base");
    assert_eq!(expected.len(), 8);
    for (index, flags) in [
        "--weights base",
        "--weights base --data photos --seed 9",
        "--weights base/last.safetensors --seed 3",
        "--weights 1 --seed 4",
        "--weights intermediate --data photos --val-fraction 0.2 --seed 5",
    ]
    .into_iter()
    .enumerate()
    {
        let summary = sandbox.run_training(&format!("{flags} --epochs 1 --out {index}"));
        assert_eq!(read_validation_images(&sandbox, &index.to_string()), expected, "{flags}");
        assert_eq!(summary["train_count"], 32, "{flags}");
    }
    fs::remove_dir_all(sandbox.path("base")).unwrap();
    assert_eq!(sandbox.run_training("--resume 1")["val_count"], 8);
}

#[test]
fn extended_dataset_adds_only_new_images_to_validation() {
    let sandbox = create_pretrained_sandbox();
    let old_validation = read_validation_images(&sandbox, "base");
    sandbox.write_image_classes("photos", &["ant", "bee"], 30);
    sandbox.write_image_classes("photos", &["ant", "bee", "cat"], 10);
    let summary = sandbox.run_training("--weights base --seed 1 --epochs 1 --out grown");
    assert!(summary["val_count"] == 14 && summary["train_count"] == 56, "{summary}");
    assert!(read_validation_images(&sandbox, "grown").is_superset(&old_validation));
    let old_paths = sandbox.read_column("base/samples.csv", "path");
    let paths = sandbox.read_column("grown/validation.csv", "path");
    assert_eq!(paths.iter().filter(|path| old_paths.contains(path)).count(), 8);
}

#[test]
fn explicit_val_fraction_is_applied_or_rejected() {
    let sandbox = create_pretrained_sandbox();
    let train = "--weights base --epochs 1 --val-fraction";
    assert_eq!(sandbox.run_training(&format!("{train} 0"))["train_count"], 40);
    assert_eq!(sandbox.run_training(&format!("{train} 0.1 --out half"))["val_count"], 4);
    assert!(
        read_validation_images(&sandbox, "half")
            .is_subset(&read_validation_images(&sandbox, "base"))
    );
    sandbox.assert_rejected(&format!("train {train} 0.5"), 2, "trained on all except 8");
    sandbox.rename("photos", "moved");
    sandbox.assert_rejected("train --weights base", 1, "give its new location with --data");
    assert_eq!(sandbox.run_training(&format!("{train} 0.2 --data moved"))["val_count"], 8);
}

#[test]
fn explicit_validation_directory_excludes_trained_images() {
    let sandbox = create_pretrained_sandbox();
    sandbox.write_image_classes("resplit/train", &["ant", "bee"], 5);
    sandbox.rename("photos", "resplit/val");
    let [_, stderr] = sandbox.run("train --weights base --data resplit --epochs 1 --out run");
    assert!(stderr.contains("excluded 32 of 40 validation images"), "{stderr}");
    assert_eq!(sandbox.run_json("eval --weights run")[0]["count"], 8);
}

#[test]
fn random_split_keeps_duplicates_in_same_split() {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["ant", "bee"], 20);
    for name in (0..20).flat_map(|index| ["ant", "bee"].map(|class| format!("{class}/{index}"))) {
        sandbox
            .write(&format!("photos/{name}-copy.png"), sandbox.read(&format!("photos/{name}.png")));
    }
    let summary = sandbox.run_training(&format!("--data photos {TINY_MODEL} --epochs 1 --out run"));
    assert_eq!(summary["val_count"], 8);
    assert_eq!(read_validation_images(&sandbox, "run").len(), 4);

    // A recipe of release 0.1.0 has no best-metric, and its split ignores duplicates.
    sandbox.write("stored/recipe.toml", sandbox.read("run/recipe.toml"));
    sandbox.replace_text("stored/recipe.toml", "best-metric = \"auto\"", "");
    sandbox.run("train --resume stored");
    assert!(sandbox.run_json("eval --weights run")[0]["trained_count"].is_null());
    assert!(sandbox.run_json("eval --weights stored")[0]["trained_count"].as_u64() > Some(0));
}

#[test]
fn duplicates_across_explicit_splits_are_counted() {
    let sandbox = Sandbox::new();
    for split in ["train", "val", "test"] {
        sandbox.write_image_classes(&format!("photos/{split}"), &["ant", "bee"], 4);
    }
    for copy in ["val/ant/0", "test/ant/0", "test/ant/1"] {
        sandbox.write(&format!("photos/{copy}.png"), sandbox.read("photos/train/ant/2.png"));
    }
    let [_, stderr] = sandbox.run(&format!("train --data photos {TINY_MODEL} --epochs 1"));
    for count in ["1 of 8 validation", "2 of 8 test"] {
        let message = format!("{count} images are byte-identical duplicates of training images");
        assert!(stderr.contains(&message), "{stderr}");
    }
}

#[test]
fn single_class_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox.write_split("single/train", 20, 1);
    sandbox.assert_rejected(
        &format!("train --data single {TINY_MODEL}"),
        2,
        "at least two classes",
    );
}
