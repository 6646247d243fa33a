use clap::builder::PossibleValuesParser;
use clap_complete::Shell;
use serde_json::json;

use crate::Result;
use crate::output::{Output, write_verbatim};

const NAME: &str = env!("CARGO_PKG_NAME");

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The target shell
    shell: Shell,
}

impl CompletionsArgs {
    pub fn run(self, output: Output) -> Result<()> {
        // The real parser accepts any `--model`, so that the error message comes from `vgg_model`.
        let add_model_names = |flag: clap::Arg| match flag.get_long() {
            Some("model") => flag.value_parser(PossibleValuesParser::new(vgg_model::MODEL_NAMES)),
            _ => flag,
        };
        let mut parser =
            crate::build_parser().mut_subcommands(|command| command.mut_args(add_model_names));
        // clap_complete's bash script finds no subcommand if the program's name has a hyphen.
        let script_name = if self.shell == Shell::Bash { "vgg_cli" } else { NAME };
        // It also panics on a write error such as a broken pipe, so generate into a buffer.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut parser, script_name, &mut script);
        let script = String::from_utf8_lossy(&script).replace(script_name, NAME);
        if output.json {
            return output.write_result(&json!({ "script": script }), &[]);
        }
        write_verbatim(script.as_bytes())
    }
}
