use maud::{Markup, PreEscaped, html};

use crate::Report;
use crate::text::{format_compact, format_loss, format_percent, format_thousands};

/// Renders the plots and the history table. Each entry of `plots` is a title and an SVG document.
pub(crate) fn render_history(report: &Report, plots: &[(&str, String)]) -> Markup {
    let history = &report.history;
    if history.is_empty() {
        return html! { p.note { "No epoch has finished yet." } };
    }
    let best_epoch = report.find_best_epoch().map(|row| row.epoch);
    let has_validation = history.iter().any(|row| row.val_loss.or(row.val_accuracy).is_some());
    let render_cell = |value: Option<f64>, format_value: fn(f64) -> String| {
        let class = value.is_some_and(|value| !value.is_finite()).then_some("wrong");
        html! { td class=[class] { (value.map(format_value).unwrap_or_default()) } }
    };
    let format_throughput = |value: f64| {
        if (100.0..1e12).contains(&value) {
            format_thousands(value.round() as u64)
        } else {
            format_compact(value)
        }
    };
    html! {
        div.plots {
            @for (title, svg) in plots {
                div.card role="img" aria-label={ (title) " by epoch" } { (PreEscaped(svg)) }
            }
        }
        section {
            h2 { "History" }
            p.note {
                "Newest first. Training figures are measured with dropout and augmentation on."
                @if !has_validation { " This run has no validation split." }
            }
            div.card.scroll tabindex="0" { table {
                thead { tr {
                    th { "Epoch" } th { "Training loss" } th { "Training accuracy" }
                    @if has_validation { th { "Validation loss" } th { "Validation accuracy" } }
                    th { "Learning rate" } th { "Images/s" }
                } }
                tbody { @for row in history.iter().rev() {
                    @let is_best = best_epoch == Some(row.epoch);
                    tr class=[is_best.then_some("best")] {
                        td { (row.epoch) @if is_best { " " span.tag { "best" } } }
                        (render_cell(Some(row.train_loss), format_loss))
                        (render_cell(Some(row.train_accuracy), format_percent))
                        @if has_validation {
                            (render_cell(row.val_loss, format_loss))
                            (render_cell(row.val_accuracy, format_percent))
                        }
                        (render_cell(Some(row.lr), format_compact))
                        (render_cell(Some(row.images_per_second), format_throughput))
                    }
                } }
            } }
        }
    }
}
