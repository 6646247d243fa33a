//! Renders the training history as SVG plots.

use plotters::prelude::*;

use crate::text::format_compact;
use crate::{Epoch, Result};

/// Plotters rounds coordinates to integers, so a plot is drawn at about twice its display size.
const PLOT_SIZE: (u32, u32) = (720, 560);
const LOSS_FILE_NAME: &str = "loss.svg";
const CAPTION_LINE_HEIGHT: i32 = 28;
const FONT: &str = "system-ui, sans-serif";
const TEXT_COLOUR: RGBColor = RGBColor(28, 36, 48);
const MUTED_TEXT_COLOUR: RGBColor = RGBColor(91, 102, 118);
const GRID_COLOUR: RGBColor = RGBColor(226, 230, 236);
const TRAINING_COLOUR: RGBColor = RGBColor(37, 99, 190);
const VALIDATION_COLOUR: RGBColor = RGBColor(217, 98, 24);
/// Longer curves are drawn without per-epoch markers.
const MAX_EPOCHS_WITH_MARKERS: usize = 30;
/// A curve whose maximum exceeds its median by this factor gets a log scale. On a linear scale it
/// would appear as a spike and a flat line.
const LOG_SCALE_MAX_TO_MEDIAN_RATIO: f64 = 50.0;

/// A series' legend label, its colour, and the function that extracts its value from an epoch.
type Curve = (&'static str, RGBColor, fn(&Epoch) -> Option<f64>);

pub(crate) struct Plot {
    pub file_name: &'static str,
    pub title: &'static str,
    curves: &'static [Curve],
}

pub(crate) const PLOTS: [Plot; 3] = [
    Plot {
        file_name: LOSS_FILE_NAME,
        title: "Loss",
        curves: &[
            ("training", TRAINING_COLOUR, |e| Some(e.train_loss)),
            ("validation", VALIDATION_COLOUR, |e| e.val_loss),
        ],
    },
    Plot {
        file_name: "accuracy.svg",
        title: "Accuracy, %",
        curves: &[
            ("training", TRAINING_COLOUR, |e| Some(100.0 * e.train_accuracy)),
            ("validation", VALIDATION_COLOUR, |e| e.val_accuracy.map(|fraction| 100.0 * fraction)),
        ],
    },
    Plot {
        file_name: "learning-rate.svg",
        title: "Learning rate",
        curves: &[("", TRAINING_COLOUR, |e| Some(e.lr))],
    },
];

/// Maps values to y coordinates of magnitude near 1, because Plotters' tick search does not
/// terminate on extreme ranges.
#[derive(Clone, Copy)]
enum Scale {
    Linear { unit: f64 },
    Logarithmic,
}

impl Scale {
    fn from_sorted_values(sorted: &[f64]) -> Self {
        let (Some(&min), Some(&max)) = (sorted.first(), sorted.last()) else {
            return Self::Linear { unit: 1.0 };
        };
        if min > 0.0 && max > LOG_SCALE_MAX_TO_MEDIAN_RATIO * sorted[(sorted.len() - 1) / 2] {
            return Self::Logarithmic;
        }
        let unit = 10f64.powf(max.abs().max(min.abs()).log10().floor());
        Self::Linear { unit: if unit.is_normal() { unit } else { 1.0 } }
    }

    fn to_coordinate(self, value: f64) -> f64 {
        match self {
            Self::Linear { unit } => value / unit,
            Self::Logarithmic => value.log10(),
        }
    }

    fn format_tick(self, coordinate: f64) -> String {
        match self {
            // Rounding removes the floating-point error that accumulates in the tick at zero.
            Self::Linear { unit } => format_compact((coordinate * 1e6).round() / 1e6 * unit),
            Self::Logarithmic if (coordinate - coordinate.round()).abs() > 1e-6 => String::new(),
            Self::Logarithmic => format_compact(10f64.powf(coordinate.round())),
        }
    }

    fn get_axis_range(self, sorted: &[f64]) -> std::ops::Range<f64> {
        let (Some(&min), Some(&max)) = (sorted.first(), sorted.last()) else { return 0.0..1.0 };
        let (low, high) = (self.to_coordinate(min), self.to_coordinate(max));
        let margin = if high - low < 0.02 { 0.1 } else { 0.06 * (high - low) };
        match self {
            Self::Linear { .. } if low >= 0.0 => (low - margin).max(0.0)..high + margin,
            _ => low - margin..high + margin,
        }
    }
}

impl Plot {
    /// The loss plot gets a caption that lists `training_loss_terms`.
    pub fn render_svg(&self, history: &[Epoch], training_loss_terms: &[String]) -> Result<String> {
        let mut caption = Vec::new();
        if self.file_name == LOSS_FILE_NAME && !training_loss_terms.is_empty() {
            caption.push(format!("Training: with {}.", training_loss_terms.join(", ")));
            if history.iter().any(|epoch| epoch.val_loss.is_some()) {
                caption.push("Validation: plain cross-entropy, so the levels differ.".to_owned());
            }
        }
        let mut svg = String::new();
        self.draw(
            &SVGBackend::with_string(&mut svg, PLOT_SIZE).into_drawing_area(),
            history,
            &caption,
        )?;
        Ok(svg)
    }

    fn draw(
        &self,
        area: &DrawingArea<SVGBackend<'_>, plotters::coord::Shift>,
        history: &[Epoch],
        caption: &[String],
    ) -> Result<()> {
        let has_values = |curve: &&Curve| history.iter().any(|epoch| curve.2(epoch).is_some());
        let curves: Vec<&Curve> = self.curves.iter().filter(has_values).collect();
        let values = curves.iter().flat_map(|curve| history.iter().filter_map(curve.2));
        let mut sorted: Vec<f64> = values.filter(|value| value.is_finite()).collect();
        sorted.sort_by(f64::total_cmp);
        let scale = Scale::from_sorted_values(&sorted);

        area.fill(&WHITE)?;
        let title_suffix = if matches!(scale, Scale::Logarithmic) { ", log scale" } else { "" };
        let title_style = (FONT, 36, FontStyle::Bold).into_font().color(&TEXT_COLOUR);
        area.draw_text(&format!("{}{title_suffix}", self.title), &title_style, (24, 26))?;
        let label_style = (FONT, 29).into_font().color(&MUTED_TEXT_COLOUR);
        for (&&(name, colour, _), left) in curves.iter().zip([390, 545]) {
            if !name.is_empty() {
                area.draw(&Circle::new((left, 39), 8, colour.filled()))?;
                area.draw_text(name, &label_style, (left + 16, 30))?;
            }
        }

        let caption_style = (FONT, 26).into_font().color(&MUTED_TEXT_COLOUR);
        for (line, row) in caption.iter().zip(0..) {
            area.draw_text(line, &caption_style, (24, 72 + row * CAPTION_LINE_HEIGHT))?;
        }

        let epochs = || history.iter().map(|epoch| epoch.epoch as f64);
        let first = epochs().reduce(f64::min).unwrap_or(1.0);
        let last = epochs().fold(first, f64::max);
        let margin = if last == first { 0.9 } else { 0.03 * (last - first) };
        let mut chart = ChartBuilder::on(area)
            .margin_top(84 + caption.len() as i32 * CAPTION_LINE_HEIGHT)
            .margin_right(28)
            .margin_bottom(12)
            .x_label_area_size(76)
            .y_label_area_size(116)
            .build_cartesian_2d(first - margin..last + margin, scale.get_axis_range(&sorted))?;
        let is_epoch_tick = |x: &f64| (x - x.round()).abs() < 1e-6 && x.round() >= first;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID_COLOUR.stroke_width(2))
            .axis_style(TRANSPARENT)
            .label_style(label_style)
            .x_desc("epoch")
            .x_labels(8)
            .y_labels(8)
            .x_label_formatter(&|x| {
                if is_epoch_tick(x) { format!("{x:.0}") } else { String::new() }
            })
            .y_label_formatter(&|&y| scale.format_tick(y))
            .draw()?;

        for &(_, colour, get_value) in curves {
            let point =
                |e: &Epoch| (e.epoch as f64, scale.to_coordinate(get_value(e).unwrap_or(f64::NAN)));
            let points: Vec<(f64, f64)> = history.iter().map(point).collect();
            // A value that is missing or not finite leaves a gap.
            for segment in
                points.split(|(_, y)| !y.is_finite()).filter(|segment| !segment.is_empty())
            {
                let marker_size = if segment.len() == 1 || history.len() <= MAX_EPOCHS_WITH_MARKERS
                {
                    6
                } else {
                    0
                };
                let style = colour.filled().stroke_width(4);
                chart.draw_series(
                    LineSeries::new(segment.iter().copied(), style).point_size(marker_size),
                )?;
            }
        }
        Ok(area.present()?)
    }
}
