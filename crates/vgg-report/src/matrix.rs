//! Renders the confusion matrix as SVG: a labelled table for few classes, a heatmap for many.

use std::collections::BTreeMap;

use maud::{Markup, html};
use unicode_width::UnicodeWidthStr;

use crate::confusion::divide_or_zero;
use crate::picture::encode_data_url;
use crate::text::{sanitize_xml_text, truncate_to_width};
use crate::{Confusion, Picture, Result};

/// With more classes, the names and counts would be too small to read.
pub(crate) const MAX_LABELLED_CLASSES: usize = 24;
/// The maximum number of cells per heatmap side. With more classes, adjacent classes are binned
/// into one cell.
const MAX_HEATMAP_CELLS: usize = 200;
const HEATMAP_SIDE: usize = 600;
const MAX_LABEL_COLUMNS: usize = 20;
/// The width reserved per character, in pixels.
const CHARACTER_WIDTH: usize = 8;
/// The space reserved for an axis title, in pixels.
const AXIS_TITLE_SIZE: usize = 28;
const CORRECT_COLOUR: [u8; 3] = [23, 78, 160];
const INCORRECT_COLOUR: [u8; 3] = [184, 66, 6];
const EMPTY_COLOUR: [u8; 3] = [246, 248, 250];
const TEXT_COLOUR: &str = "#1c2430";

pub(crate) fn render_svg(confusion: &Confusion, class_names: &[String]) -> Result<Markup> {
    if class_names.len() <= MAX_LABELLED_CLASSES {
        Ok(render_table(confusion, class_names))
    } else {
        render_heatmap(confusion)
    }
}

/// The number of classes binned into one row or column of the heatmap.
pub(crate) fn get_classes_per_cell(class_count: usize) -> usize {
    class_count.div_ceil(MAX_HEATMAP_CELLS).max(1)
}

/// The colour of a cell that contains `fraction` of its row's total. The square root keeps small
/// fractions visible.
fn get_cell_colour(fraction: f64, is_correct: bool) -> [u8; 3] {
    let full_colour = if is_correct { CORRECT_COLOUR } else { INCORRECT_COLOUR };
    let interpolate =
        |from: u8, to: u8| f64::from(from) + (f64::from(to) - f64::from(from)) * fraction.sqrt();
    [0, 1, 2].map(|channel| interpolate(EMPTY_COLOUR[channel], full_colour[channel]).round() as u8)
}

fn render_table(confusion: &Confusion, class_names: &[String]) -> Markup {
    let class_names: Vec<String> = class_names.iter().map(|name| sanitize_xml_text(name)).collect();
    let labels: Vec<String> =
        class_names.iter().map(|name| truncate_to_width(name, MAX_LABEL_COLUMNS)).collect();
    let label_width = CHARACTER_WIDTH * labels.iter().map(|label| label.width()).max().unwrap_or(0);
    let digit_count =
        confusion.cells().map(|cell| cell.count.ilog10() + 1).max().unwrap_or(1) as usize;
    let cell_size =
        (460 / class_names.len().max(1)).min(110).max(CHARACTER_WIDTH * digit_count + 8).max(26);
    let is_rotated = label_width > cell_size;
    let rotated_label_extent = if is_rotated { label_width * 3 / 4 } else { 0 };
    let (left, top, side) = (
        AXIS_TITLE_SIZE + label_width + 8,
        AXIS_TITLE_SIZE + rotated_label_extent + 22,
        cell_size * class_names.len(),
    );
    let get_cell_centre = |index: usize| index * cell_size + cell_size / 2;
    let metrics = confusion.class_metrics();
    let body = html! {
        @for (true_class, label) in labels.iter().enumerate() {
            text x="-8" y=(get_cell_centre(true_class) + 4) text-anchor="end" {
                (label) title { (class_names[true_class]) }
            }
            @if is_rotated {
                text transform={ "translate(" (get_cell_centre(true_class)) " -8) rotate(-45)" } {
                    (label)
                }
            } @else {
                text x=(get_cell_centre(true_class)) y="-9" text-anchor="middle" { (label) }
            }
            @for predicted in 0..class_names.len() {
                @let count = confusion.count(true_class, predicted);
                @let fraction = divide_or_zero(count, metrics[true_class].support);
                @let [red, green, blue] = get_cell_colour(fraction, true_class == predicted);
                rect x=(predicted * cell_size) y=(true_class * cell_size)
                    width=(cell_size - 1) height=(cell_size - 1)
                    fill=(format_args!("#{red:02x}{green:02x}{blue:02x}")) {}
                @if count > 0 {
                    text x=(get_cell_centre(predicted)) y=(get_cell_centre(true_class) + 4)
                        text-anchor="middle" fill=[(fraction > 0.5).then_some("#fff")] { (count) }
                }
            }
        }
    };
    render_axes([left, top], side, rotated_label_extent.saturating_sub(cell_size / 2), &body)
}

fn render_heatmap(confusion: &Confusion) -> Result<Markup> {
    let class_count = confusion.class_count();
    let classes_per_cell = get_classes_per_cell(class_count);
    let cells_per_side = class_count.div_ceil(classes_per_cell);
    let (mut counts, mut row_totals) = (BTreeMap::new(), vec![0; cells_per_side]);
    for cell in confusion.cells() {
        let position =
            (cell.true_class / classes_per_cell, cell.predicted_class / classes_per_cell);
        let [incorrect, correct]: &mut [u64; 2] = counts.entry(position).or_default();
        *(if cell.true_class == cell.predicted_class { correct } else { incorrect }) += cell.count;
        row_totals[position.0] += cell.count;
    }
    let mut pixels = vec![EMPTY_COLOUR; cells_per_side * cells_per_side];
    for ((row, column), [incorrect, correct]) in counts {
        // A binned diagonal cell may also count misclassifications between its classes, so the
        // majority determines its colour.
        pixels[row * cells_per_side + column] = get_cell_colour(
            divide_or_zero(incorrect.max(correct), row_totals[row]),
            correct >= incorrect,
        );
    }
    let png = Picture::from_pixels(pixels.into_flattened(), [3, cells_per_side, cells_per_side])?
        .encode_png()?;

    let decade = 10usize.pow((class_count / 10).ilog10());
    let step = [1, 2, 5].map(|n| n * decade).into_iter().find(|step| class_count / step <= 10);
    let body = html! {
        image href=(encode_data_url(&png)) width=(HEATMAP_SIDE) height=(HEATMAP_SIDE)
            style="image-rendering:pixelated" {}
        @for class in (0..class_count).step_by(step.unwrap_or(10 * decade)) {
            @let offset = (2 * class + 1) * HEATMAP_SIDE / (2 * cells_per_side * classes_per_cell);
            text x="-8" y=(offset + 4) text-anchor="end" { (class) }
            text x=(offset) y="-9" text-anchor="middle" { (class) }
        }
    };
    Ok(render_axes(
        [AXIS_TITLE_SIZE + 5 * CHARACTER_WIDTH, AXIS_TITLE_SIZE + 22],
        HEATMAP_SIDE,
        2 * CHARACTER_WIDTH,
        &body,
    ))
}

/// Adds the axis titles around `body`, whose origin is the matrix's top left corner.
fn render_axes([left, top]: [usize; 2], side: usize, overhang: usize, body: &Markup) -> Markup {
    let (width, height) = (left + side + overhang + 4, top + side + 4);
    html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height)
            viewBox={ "0 0 " (width) " " (height) } font-family="system-ui, sans-serif"
            font-size="13" fill=(TEXT_COLOUR) {
            rect width=(width) height=(height) fill="#fff" {}
            g font-weight="600" text-anchor="middle" {
                text x=(left + side / 2) y="16" { "Predicted class" }
                text transform={ "translate(16 " (top + side / 2) ") rotate(-90)" } { "True class" }
            }
            g transform={ "translate(" (left) " " (top) ")" } { (body) }
        }
    }
}
