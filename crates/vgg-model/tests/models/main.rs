//! Compares the models with their published sizes and torchvision's tensor names.

mod lists;

use vgg_backend::{Block, Precision, Shape};
use vgg_model::{Architecture, Head, List, MODEL_NAMES};

fn load_architecture(name: &str) -> Architecture {
    Architecture::named(name).unwrap()
}

fn build_blocks(architecture: &Architecture) -> Vec<Block> {
    architecture.network().unwrap().spec(1, Precision::F32, None).blocks
}

fn list_weight_layer_indices(name: &str) -> String {
    let network = load_architecture(name).network().unwrap();
    let weights = network.tensors().iter().filter(|tensor| tensor.dims.len() > 1);
    let indices = weights.map(|tensor| tensor.name.split('.').nth(1).unwrap());
    indices.collect::<Vec<_>>().join(" ")
}

#[test]
fn parameter_counts_match_published_values() {
    for (name, parameters) in [
        ("vgg11", 132_863_336),
        ("vgg11_lrn", 132_863_336),
        ("vgg13", 133_047_848),
        ("vgg16c", 133_638_952),
        ("vgg16", 138_357_544),
        ("vgg19", 143_667_240),
        ("vgg11_bn", 132_868_840),
        ("vgg13_bn", 133_053_736),
        ("vgg16_bn", 138_365_992),
        ("vgg19_bn", 143_678_248),
        ("slim", 43_104_890),
    ] {
        assert_eq!(
            load_architecture(name).network().unwrap().summary().parameters,
            parameters,
            "{name}"
        );
    }
}

#[test]
fn mult_adds_and_receptive_fields_match_published_values() {
    assert_eq!(
        (load_architecture("slim").network().unwrap().summary().mult_adds + 5000) / 10_000,
        74_644
    );
    let layers = load_architecture("vgg16").network().unwrap().summary().layers;
    assert_eq!((&*layers[28].name, layers[28].receptive_field), ("features.28", 196));
    assert_eq!((&*layers[30].output_shape, layers[30].receptive_field), (&[512, 7, 7][..], 212));
}

#[test]
fn layer_indices_match_torchvision() {
    assert_eq!(list_weight_layer_indices("vgg16"), "0 2 5 7 10 12 14 17 19 21 24 26 28 0 3 6");
    assert_eq!(list_weight_layer_indices("vgg11_bn"), "0 4 8 11 15 18 22 25 0 3 6");
    assert_eq!(list_weight_layer_indices("slim"), "0 2 5 7 10 12 15 17 20 22 1 4 6");
}

#[test]
fn named_tensors_match_fused_slots() {
    for name in MODEL_NAMES {
        let network = load_architecture(name).network().unwrap();
        let tensors = network.tensors().iter().map(|tensor| (tensor.slot, tensor.dims.clone()));
        let slots = network.spec(1, Precision::F32, None).slots().unwrap();
        assert_eq!(tensors.collect::<Vec<_>>(), slots, "{name}");
    }
    assert_eq!(build_blocks(&load_architecture("vgg16_bn")).len(), 13 + 3 + 2);
    assert_eq!(
        build_blocks(&Architecture { dropout: 0.0, ..load_architecture("vgg16") }).len(),
        13 + 3
    );
}

#[test]
fn fixed_head_preserves_parameter_count_across_input_sizes() {
    let trained = load_architecture("vgg16").with_fixed_head().unwrap();
    let pool = |size| Block::AveragePool { height: size, width: size };
    assert!(!build_blocks(&trained).contains(&pool(7)));
    for (head, size, pool_size) in
        [(Head::Dense, 320, 7), (Head::Conv, 320, 1), (Head::Conv, 64, 7)]
    {
        let resized = Architecture { input: Shape::new(3, size, size), head, ..trained.clone() };
        assert!(build_blocks(&resized).contains(&pool(pool_size)));
        let summary = resized.network().unwrap().summary();
        assert_eq!(summary.parameters, 138_357_544);
        assert_eq!(summary.layers.last().unwrap().output_shape, [1000]);
    }
}

#[test]
fn gap_head_has_one_linear_layer() {
    let gap =
        Architecture { head: Head::Gap, hidden_widths: List(vec![]), ..load_architecture("vgg16") };
    assert_eq!(gap.network().unwrap().summary().parameters, 14_714_688 + 513 * 1000);
}

#[test]
fn error_reports_minimum_image_size() {
    let error =
        Architecture { input: Shape::new(1, 28, 28), ..load_architecture("vgg16") }.network();
    assert!(error.unwrap_err().to_string().contains("5 pools, which need at least 32 pixels"));
}
