//! Randomized tests of layer list parsing and size limits.

use vgg_backend::Shape;
use vgg_model::{Architecture, Head, LayerConfig, List};
use vgg_random::Key;

use crate::load_architecture;

fn generate_text(tokens: &[&str], separator: &str, key: Key) -> String {
    let sample_token = |index| tokens[key.uniform_below(1 + index as u64, tokens.len())];
    (0..key.uniform_below(0, 9)).map(sample_token).collect::<Vec<_>>().join(separator)
}

#[test]
fn parsed_lists_round_trip() {
    let tokens = ["1", "64", "0", "M", "l", "k1", ",", ",", ", ", "[", "]", "'", "none", "é", "-"];
    let texts = (0..5000).map(|case| generate_text(&tokens, "", Key::new(case)));
    let lists: Vec<List<LayerConfig>> = texts.filter_map(|text| text.parse().ok()).collect();
    for list in &lists {
        assert_eq!(&list.to_string().parse::<List<LayerConfig>>().unwrap(), list);
    }
    assert!(lists.iter().filter(|list| list.0.len() > 1).count() > 20);
}

#[test]
fn accepted_sizes_count_parameters_without_overflow() {
    let widths = ["1", "3", "7", "65536", "4294967296", "18446744073709551615"];
    let stages = [&widths[..], &["2", "5k1", "M", "M", "L"]].concat();
    let sizes = [1, 2, 9, 64, 64, 1 << 18, 1 << 32, usize::MAX];
    let mut accepted_count = 0;
    for key in (0..5000).map(Key::new) {
        let sample_size = |index| sizes[key.uniform_below(index, sizes.len())];
        let architecture = Architecture {
            input: Shape::new(sample_size(0), sample_size(1), sample_size(1)),
            layers: generate_text(&stages, ",", key.named("layers")).parse().unwrap(),
            hidden_widths: generate_text(&widths, ",", key.named("hidden")).parse().unwrap(),
            head: [Head::Dense, Head::Gap, Head::Conv][key.uniform_below(2, 3)],
            class_count: sample_size(3),
            ..load_architecture("small")
        };
        let Ok(network) = architecture.network() else { continue };
        let tensors = network.tensors().iter().filter(|tensor| tensor.slot.role.is_parameter());
        let values = tensors.map(|tensor| tensor.dims.iter().map(|&n| n as u128).product::<u128>());
        assert_eq!(u128::from(network.summary().parameters), values.sum(), "{architecture:?}");
        accepted_count += 1;
    }
    assert!(accepted_count > 20, "{accepted_count}");
}

#[test]
fn error_reports_exceeded_limit() {
    let layers = |count| Architecture {
        layers: "1,".repeat(count).parse().unwrap(),
        ..load_architecture("small")
    };
    assert!(layers(256).network().is_ok());
    for (architecture, message) in [
        (layers(257), "257 layers exceed the limit of 256"),
        (
            Architecture { hidden_widths: List(vec![1; 257]), ..load_architecture("small") },
            "257 hidden layers",
        ),
        (Architecture { class_count: 1_000_001, ..load_architecture("small") }, "limit of 1000000"),
    ] {
        assert!(architecture.network().unwrap_err().to_string().contains(message));
    }
}
