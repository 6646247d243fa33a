use vgg_backend::Reference;
use vgg_layers::{Field, Init, Kernel, Layer, Role};

#[test]
fn weights_have_expected_std_and_range() {
    let mut conv = Layer::conv(&Reference, 40, 100, Kernel::Three, 1).unwrap();
    let mut linear = Layer::linear(&Reference, 360, 100, 1).unwrap();
    for (layer, fan_out, kaiming_std) in
        [(&mut conv, 900.0, (2f32 / 900.0).sqrt()), (&mut linear, 100.0, 0.01)]
    {
        // A uniform's bound is √3 standard deviations. The maximum of 36,000 normal values is near
        // 4.
        for (init, std, max_abs_range) in [
            (Init::Torch, (1f32 / 3.0 / 360.0).sqrt(), 1.72..1.733),
            (Init::Xavier, (2f32 / (360.0 + fan_out)).sqrt(), 1.72..1.733),
            (Init::Kaiming, kaiming_std, 3.5..6.0),
        ] {
            layer.initialise(init).unwrap();
            let weights = layer.read(Role::Weight, Field::Value).unwrap() / std;
            assert!(weights.mean().unwrap().abs() < 0.02, "{init:?}");
            assert!((weights.std(0.0) - 1.0).abs() < 0.02, "{init:?}");
            assert!(
                max_abs_range.contains(&weights.fold(0.0, |max, w| w.abs().max(max))),
                "{init:?}"
            );
            let bias = layer.read(Role::Bias, Field::Value).unwrap() * 360f32.sqrt();
            let max_abs_bias = bias.fold(0.0, |max, b| b.abs().max(max));
            assert!(if init == Init::Torch {
                max_abs_bias > 0.9 && max_abs_bias <= 1.0
            } else {
                max_abs_bias == 0.0
            });
        }
    }
}

#[test]
fn seed_determines_weights() {
    let weights = |seed| {
        Layer::linear(&Reference, 5, 3, seed).unwrap().read(Role::Weight, Field::Value).unwrap()
    };
    assert_eq!(weights(1), weights(1));
    assert_ne!(weights(1), weights(2));
}
