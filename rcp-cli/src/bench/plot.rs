//! Line charts in SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

const PANEL_PIXELS: (u32, u32) = (800, 300);
/// Told apart also by the colour-blind.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];

/// Panels, one above the other, with the same horizontal axis.
pub(super) struct Plot {
    pub(super) x_label: &'static str,
    pub(super) x_format: fn(&f64) -> String,
    /// Applies to both axes.
    pub(super) logarithmic: bool,
    pub(super) panels: Vec<Panel>,
}

pub(super) struct Panel {
    pub(super) y_label: &'static str,
    pub(super) lines: Vec<Line>,
}

pub(super) struct Line {
    pub(super) name: String,
    pub(super) points: Vec<(f64, f64)>,
}

impl Plot {
    pub(super) fn to_svg(&self) -> Result<String> {
        let mut svg = String::new();
        let (count, (width, height)) = (self.panels.len(), PANEL_PIXELS);
        let sheet = SVGBackend::with_string(&mut svg, (width, height * count as u32));
        let sheet = sheet.into_drawing_area();
        sheet.fill(&WHITE)?;
        for (area, panel) in sheet.split_evenly((count, 1)).into_iter().zip(&self.panels) {
            let points = || panel.lines.iter().flat_map(|line| &line.points);
            let (left, right) = bounds(points().map(|point| point.0));
            let (bottom, top) = bounds(points().map(|point| point.1));
            if self.logarithmic {
                let x = (left..right.max(2.0 * left)).log_scale().base(2.0);
                self.draw(&area, panel, x, (bottom / 1.5..top * 1.5).log_scale())?;
            } else {
                self.draw(&area, panel, 0.0..right.max(1e-3), 0.0..top.max(1.0) * 1.05)?;
            }
        }
        sheet.present()?;
        drop(sheet);
        Ok(svg)
    }

    fn draw<X, Y>(
        &self,
        area: &DrawingArea<SVGBackend<'_>, Shift>,
        panel: &Panel,
        x: X,
        y: Y,
    ) -> Result<()>
    where
        X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
        Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let mut builder = ChartBuilder::on(area);
        builder.margin(12).margin_right(30).x_label_area_size(40).y_label_area_size(70);
        let mut chart = builder.build_cartesian_2d(x, y)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 15))
            .x_desc(self.x_label)
            .y_desc(panel.y_label)
            .x_label_formatter(&self.x_format)
            .y_label_formatter(&|value| (*value as f32).to_string())
            .draw()?;
        for (line, colour) in panel.lines.iter().zip(COLOURS.into_iter().cycle()) {
            let pen = colour.stroke_width(2);
            let drawn = chart.draw_series(LineSeries::new(line.points.iter().copied(), pen))?;
            drawn
                .label(&line.name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], pen));
        }
        if panel.lines.len() > 1 {
            let mut legend = chart.configure_series_labels();
            legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15));
            legend.background_style(WHITE).draw()?;
        }
        Ok(())
    }
}

/// The least and the greatest, or ones if there are no values.
fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let pairs = values.map(|value| (value, value));
    pairs.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((1.0, 1.0))
}
