//! Consistency of the help texts and the docs with the argument parser, and of the docs' links.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd, TextMergeStream};

fn get_workspace_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Returns the path and contents of every Markdown page.
fn read_pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(get_workspace_path("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.chain(["README.md", "CHANGELOG.md"].map(get_workspace_path));
    let pages = paths.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn parse_markdown(text: &str) -> impl Iterator<Item = Event<'_>> {
    TextMergeStream::new(Parser::new_ext(text, Options::ENABLE_TABLES))
}

/// Parses each `vgg-cli` invocation in `script`, and returns their count.
fn parse_invocations(script: &str) -> usize {
    let (script, mut invocation_count) = (script.replace("\\\n", " "), 0);
    for line in script.lines() {
        let words = shlex::split(line).unwrap_or_default();
        let Some(start) = words.iter().position(|word| word == "vgg-cli") else { continue };
        let invocation =
            words[start..].iter().take_while(|word| !["|", ">"].contains(&word.as_str()));
        if let Err(error) = vgg_cli::build_parser().try_get_matches_from(invocation) {
            assert!(!error.use_stderr(), "{line}: {error}");
        }
        invocation_count += 1;
    }
    invocation_count
}

/// Lists the anchors that GitHub generates for the headings in `text`.
fn list_anchors(text: &str) -> Vec<String> {
    let (mut anchors, mut heading) = (Vec::new(), String::new());
    for event in parse_markdown(text) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(words) | Event::Code(words) => heading += &words,
            Event::End(TagEnd::Heading(_)) => {
                heading.retain(|c| c.is_alphanumeric() || " -_".contains(c));
                anchors.push(heading.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

#[test]
fn every_help_has_examples_that_parse() {
    let program = vgg_cli::build_parser();
    program.clone().debug_assert();
    for command in program.get_subcommands().chain([&program]) {
        let examples = command.get_after_help().unwrap().to_string();
        assert!(parse_invocations(&examples) > 0, "{command} has no example");
    }
}

#[test]
fn documented_commands_parse() {
    let mut invocation_count = 0;
    for (_, text) in read_pages() {
        let mut events = parse_markdown(&text);
        while events.any(|event| matches!(event, Event::Start(Tag::CodeBlock(_)))) {
            if let Some(Event::Text(script)) = events.next() {
                invocation_count += parse_invocations(&script);
            }
        }
    }
    assert!(invocation_count > 10, "only {invocation_count} commands were found");
}

#[test]
fn docs_cover_every_command_and_flag() {
    let manual: String = read_pages().into_iter().map(|(_, text)| text).collect();
    let words: Vec<_> = manual.split(|c: char| !c.is_alphanumeric() && c != '-').collect();
    for command in vgg_cli::build_parser().get_subcommands() {
        assert!(manual.contains(&format!("`vgg-cli {command}")), "{command} is missing");
        let visible_flags = command.get_arguments().filter(|flag| !flag.is_hide_set());
        for flag in visible_flags.filter_map(|flag| flag.get_long()) {
            assert!(words.contains(&format!("--{flag}").as_str()), "--{flag} is missing");
        }
    }
}

#[test]
fn links_resolve_to_files_and_headings() {
    let mut broken_links = Vec::new();
    for (page, text) in read_pages() {
        for event in parse_markdown(&text) {
            let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event
            else {
                continue;
            };
            let (file, anchor) = dest_url.split_once('#').unwrap_or((&dest_url, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = || {
                let text = fs::read_to_string(&target).unwrap();
                list_anchors(&text).iter().any(|heading| heading == anchor)
            };
            if !(file.contains("://") || target.exists() && (anchor.is_empty() || has_anchor())) {
                broken_links.push(format!("{}: {dest_url}", page.display()));
            }
        }
    }
    assert!(broken_links.is_empty(), "{broken_links:#?}");
}
