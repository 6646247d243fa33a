use std::fs;

use vgg_dataset::{Dataset, Split, find_photos};

use crate::{assert_error_contains, create_photo_directory, get_fixture_path, write_file};

fn open_photos(photos: &[&str]) -> vgg_dataset::Result<Dataset> {
    Dataset::open(create_photo_directory(photos))
}

fn collect_labels(split: Option<&Split>) -> Vec<u32> {
    split.unwrap().labels().collect()
}

#[track_caller]
fn assert_warnings(data: &Dataset, fragments: &[&str]) {
    let has_all_warnings =
        fragments.iter().all(|fragment| data.warnings.iter().any(|note| note.contains(fragment)));
    assert!(has_all_warnings && data.warnings.len() == fragments.len(), "{:#?}", data.warnings);
}

#[test]
fn accepts_any_file_name_and_ignores_system_files() {
    let photos = ["red rose/a b.JPG", "red rose/2019/plain", "red rose/c.dat", "向日葵/цветок.gif"];
    let hidden = [".ipynb_checkpoints/a.png", "red rose/.ipynb_checkpoints/a.png", "run/loss.png"];
    let directory =
        create_photo_directory(&[&photos[..], &hidden, &["__MACOSX/red rose/a.png"]].concat());
    for name in [".DS_Store", "LICENSE.txt", "get.py", "run/recipe.toml", "run/history.csv"] {
        write_file(&directory, name, "text");
    }
    for name in ["._a b.JPG", "Thumbs.db", ".DS_Store", "cars.txt"] {
        write_file(&directory, &format!("red rose/{name}"), "BMW, and other words of a note");
    }
    let data = Dataset::open(&directory).unwrap();
    assert_eq!(data.class_names, ["red rose", "向日葵"]);
    assert_eq!(collect_labels(Some(&data.train)), [0, 0, 0, 1]);
    assert_eq!(
        (data.channels, data.default_input_size, data.skipped.len(), data.warnings.len()),
        (3, 40, 0, 0)
    );
    assert_eq!(find_photos([&directory]), [1, 0, 2, 3].map(|i| directory.path().join(photos[i])));
}

#[test]
fn splits_match_classes_by_name() {
    let directory = create_photo_directory(&[
        "Train/ant/1.png",
        "Train/bee/1.png",
        "Train/caf\u{e9}/1.png",
        "valid/Bee/1.png",
        "valid/cafe\u{301}/1.png",
        "valid/aphid/1.png",
        "test/unlabelled.png",
        "samples/dog/1.png",
    ]);
    write_file(&directory, "Train/bat/notes.txt", "none yet");
    let data = Dataset::open(&directory).unwrap();
    assert_eq!(data.class_names, ["ant", "bee", "caf\u{e9}"]);
    assert_eq!(collect_labels(data.validation.as_ref()), [1, 2]);
    assert!(data.test.is_none());
    let warnings =
        ["\"aphid\" has no training", "\"ant\" has no validation", "bat\" has no readable images"];
    assert_warnings(
        &data,
        &[&warnings[..], &["which has no class directories", "samples\", which"]].concat(),
    );
}

#[test]
fn detects_layout_from_contents() {
    assert_eq!(open_photos(&["car/1.png", "train/1.png"]).unwrap().class_names, ["car", "train"]);
    assert_eq!(
        open_photos(&["unzipped/a/1.png", "unzipped/b/1.png"]).unwrap().class_names,
        ["a", "b"]
    );
    let nested =
        open_photos(&["set/train/a/1.png", "set/train/b/1.png", "set/test/b/1.png"]).unwrap();
    assert_eq!(collect_labels(nested.test.as_ref()), [1]);
    let only_test = open_photos(&["test/a/1.png", "test/b/1.png"]).unwrap();
    assert_eq!((only_test.train.len(), collect_labels(only_test.test.as_ref())), (0, vec![0, 1]));
    assert_warnings(&open_photos(&["a/1.png", "b/1.png", "cover.png"]).unwrap(), &["cover.png"]);

    assert_error_contains(open_photos(&["1.png"]), "no class directories");
    assert_error_contains(open_photos(&["train/cat.1.png", "test/1.png"]), "no class directories");
    assert_error_contains(open_photos(&["a/1.png", "val/a/1.png"]), "no \"train\"");
    assert_error_contains(
        open_photos(&["train/a/1.png", "val/a/1.png", "valid/a/1.png"]),
        "keep one",
    );
    assert_error_contains(open_photos(&["a/1.nef"]), "no readable image");
}

#[test]
fn dataset_is_grey_only_if_all_files_are() {
    let directory = create_photo_directory(&[]);
    write_file(&directory, "a/1.png", fs::read(get_fixture_path("grey.png")).unwrap());
    assert_eq!(Dataset::open(&directory).unwrap().channels, 1);
    write_file(&directory, "b/1.png", fs::read(get_fixture_path("clean.png")).unwrap());
    assert_eq!(Dataset::open(&directory).unwrap().channels, 3);
}

#[test]
#[cfg(unix)]
fn follows_symlinks_except_cycles() {
    let (directory, external_directory) =
        (create_photo_directory(&["a/1.png"]), create_photo_directory(&["1.png"]));
    let create_symlink = |target: &std::path::Path, name| {
        std::os::unix::fs::symlink(target, directory.path().join(name)).unwrap();
    };
    create_symlink(&get_fixture_path("clean.png"), "a/2.png");
    create_symlink(external_directory.path(), "b");
    create_symlink("..".as_ref(), "a/up");
    create_symlink(directory.path(), "b/back");
    create_symlink("gone".as_ref(), "a/3.png");
    let data = Dataset::open(&directory).unwrap();
    assert_eq!(collect_labels(Some(&data.train)), [0, 0, 1]);
    assert_eq!(Vec::from_iter(data.skipped.iter().map(|s| s.path.ends_with("a/3.png"))), [true]);
    assert_eq!(find_photos([&directory]).len(), 4);
}
