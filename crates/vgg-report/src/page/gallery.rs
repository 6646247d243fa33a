use std::path::{Path, PathBuf};

use maud::{Markup, html};

use super::render_user_text;
use crate::picture::encode_data_url;
use crate::text::{format_percent, sanitize_xml_text};
use crate::{Misclassification, Picture, Result};

pub(crate) fn render_mistakes(
    mistakes: &[(Misclassification, &str)],
    class_names: &[String],
) -> Result<Markup> {
    Ok(html! {
        @if !mistakes.is_empty() {
            section {
                h2 { "Most confident mistakes" }
                p.note {
                    "The true class, then the prediction and its probability, then the file "
                    "or index. Images with a wrong label often turn up here."
                }
                div.card.gallery { @for (mistake, path) in mistakes { figure {
                    (render_image(&mistake.image, "A misclassified image")?)
                    figcaption {
                        b { (render_user_text(&class_names[mistake.true_class])) }
                        span.wrong {
                            "→ " (render_user_text(&class_names[mistake.predicted_class]))
                        }
                        small { (format_percent(mistake.probability.into())) }
                        @if !path.is_empty() {
                            small title=(sanitize_xml_text(path)) {
                                (render_user_text(&abbreviate_path(path)))
                            }
                        }
                    }
                } } }
            }
        }
    })
}

pub(crate) fn render_augmented(pictures: &[Picture]) -> Result<Markup> {
    Ok(html! {
        @if !pictures.is_empty() {
            section {
                h2 { "A training batch" }
                p.note { "As the network sees it, after augmentation." }
                div.card.gallery.dense {
                    @for picture in pictures { (render_image(picture, "A training image")?) }
                }
            }
        }
    })
}

/// The last two components of `path`: the parent directory and the file name.
fn abbreviate_path(path: &str) -> String {
    let components = Path::new(path).components();
    let skipped_count = components.clone().count().saturating_sub(2);
    components.skip(skipped_count).collect::<PathBuf>().display().to_string()
}

fn render_image(picture: &Picture, description: &str) -> Result<Markup> {
    Ok(html! { img src=(encode_data_url(&picture.encode_png()?)) alt=(description); })
}
