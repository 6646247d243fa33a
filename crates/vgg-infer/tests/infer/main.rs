//! Every job against PyTorch's results for a tiny model, which `fixtures/make.py` wrote.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use vgg_cpu::Cpu;
use vgg_dataset::PhotoStream;
use vgg_infer::{Engine, Explainer, Maps, NpyWriter, top_classes};
use vgg_train::{Model, ModelSettings, Weights};

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn with_engine(test: impl FnOnce(Engine<'_>, &Model)) {
    let weights = Weights::open(&get_fixture_path("tiny.safetensors")).unwrap();
    let model = Model::of_weights(&weights, &ModelSettings::default(), None).unwrap();
    test(Engine::new(&Cpu::new(Some(2)).unwrap(), &model, &weights), &model);
}

fn assert_matches_pytorch(name: &str, values: &[f32]) {
    let expected_by_name: BTreeMap<String, Vec<f32>> =
        serde_json::from_str(include_str!("../fixtures/expected.json")).unwrap();
    assert_eq!(values.len(), expected_by_name[name].len(), "{name}");
    let scale = expected_by_name[name].iter().fold(0.1, |max, value| value.abs().max(max));
    for (value, expected) in values.iter().zip(&expected_by_name[name]) {
        assert!((value - expected).abs() < 1e-4 * scale, "{name}: {value} is not {expected}");
    }
}

#[test]
fn activations_match_pytorch_at_every_layer() {
    with_engine(|engine, model| {
        let layers = model.network.summary().layers;
        let named = layers.iter().map(|layer| (Some(layer.name.as_str()), layer.name.as_str()));
        for (requested, name) in
            named.chain([(None, "classifier.1"), (Some("features"), "features.10")])
        {
            let mut outputs =
                engine.activations(vec![get_fixture_path("photo.png")], requested).unwrap();
            assert_matches_pytorch(name, outputs.next_photo().unwrap().unwrap().unwrap().1);
        }
    });
}

#[test]
fn unreadable_files_preserve_output_order() {
    with_engine(|mut engine, model| {
        engine.batch = 2;
        let names = ["photo.png", "make.py", "photo.png", "photo.png", "absent"];
        let mut outputs = engine.scores(names.map(get_fixture_path).into()).unwrap();
        for name in names {
            let result = outputs.next_photo().unwrap().unwrap();
            assert_eq!(result.is_ok(), name == "photo.png");
            if let Ok((_, scores)) = result {
                let mut top = top_classes(scores, &model.classes, 9);
                assert!(top.is_sorted_by(|a, b| a.probability >= b.probability));
                top.sort_by_key(|class| class.index);
                assert_matches_pytorch(
                    "probabilities",
                    &Vec::from_iter(top.iter().map(|c| c.probability)),
                );
            }
        }
        assert!(outputs.next_photo().unwrap().is_none());
    });
}

#[test]
fn repeated_grad_cam_matches_pytorch() {
    with_engine(|engine, model| {
        let mut stream =
            PhotoStream::new(vec![get_fixture_path("photo.png")], &model.preprocess, 1).unwrap();
        let input = &stream.next_batch().unwrap().unwrap().images;
        let mut explainer = Explainer::new(engine).unwrap();
        explainer.explain(input, None).unwrap();
        let explanation = explainer.explain(input, Some(1)).unwrap();
        assert_matches_pytorch("grad-cam", &explanation.heat.values);
        assert_matches_pytorch("classifier.3", &explanation.scores);
        assert_eq!(explanation.blocks.len(), 2);
        for (maps, name) in explanation.blocks.iter().zip(["features.2", "features.9"]) {
            assert_matches_pytorch(name, &maps.values);
        }

        let mut values = vec![0.0; 16];
        values[3] = 1.0;
        let top_right = Maps { values, ..explanation.heat };
        let overlay = explainer.overlay(&[0.0; 3 * 64], &top_right).unwrap();
        let pixel = |row: usize, column: usize| &overlay.pixels()[3 * (row * 224 + column)..][..3];
        assert_eq!([pixel(0, 223), pixel(223, 0)], [[63, 0, 0], [0, 0, 63]]);
    });
}

#[test]
fn writes_rows_as_numpy_array() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("rows.npy");
    let mut writer = NpyWriter::new(&path, &[1, 2]).unwrap();
    [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]].iter().for_each(|row| writer.push(row).unwrap());
    writer.finish().unwrap();
    let array = npyz::NpyFile::new(std::fs::File::open(path).unwrap()).unwrap();
    assert_eq!(array.shape(), [3, 1, 2]);
    assert_eq!(array.into_vec::<f32>().unwrap(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
}
