//! Train, evaluate and benchmark VGG networks.

fn main() -> std::process::ExitCode {
    vgg_cli::main()
}
