//! Renders the peer tables as an SVG chart. A bar extends to the right if this library is better.

use super::table::{Line, format_number, split_into_lines};
use super::{Results, deduplicate};
use crate::measurement::Comparison;
use crate::rows::{CONTENDED_TABLE, POSTGRES_TABLE, UNCONTENDED_TABLE, ZOOKEEPER_TABLE};

const TABLES: [&str; 4] = [UNCONTENDED_TABLE, CONTENDED_TABLE, POSTGRES_TABLE, ZOOKEEPER_TABLE];
const WIDTH: f64 = 860.0;
const LINE_HEIGHT: f64 = 20.0;
/// The x coordinate of ratio 1.
const AXIS_X: f64 = 490.0;
const PIXELS_PER_DOUBLING: f64 = 50.0;
/// Longer bars are clipped; their captions still show the exact ratio.
const MAX_DOUBLINGS: f64 = 3.0;

pub(super) fn render(results: &Results) -> String {
    let mut y = LINE_HEIGHT;
    let title = "This library compared with the best peer in each row (logarithmic scale)";
    let mut elements = vec![render_text(10.0, y, r#"font-size="15""#, title)];
    let measurements: Vec<_> =
        TABLES.iter().flat_map(|table| results.filter_by_table(table)).collect();
    for server in deduplicate(measurements.iter().map(|measurement| measurement.server.as_str())) {
        y += LINE_HEIGHT * 1.5;
        elements.push(render_text(10.0, y, r#"font-weight="bold""#, server));
        let top = y + 4.0;
        let on_server = measurements.iter().filter(|measurement| measurement.server == server);
        for Line { label, comparison, .. } in on_server.copied().flat_map(split_into_lines) {
            let Some(comparison) = comparison else { continue };
            y += LINE_HEIGHT;
            elements.extend([render_text(10.0, y, "", &label), render_bar(&comparison, y)]);
        }
        let bottom = y + 8.0;
        elements.push(format!(r##"<path d="M{AXIS_X} {top}V{bottom}" stroke="#222"/>"##));
    }
    let (height, elements) = (y + LINE_HEIGHT, elements.join("\n"));
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="13" fill="#222">
<title>{title}</title>
<rect width="100%" height="100%" fill="#fff"/>
{elements}
</svg>
"##
    )
}

fn render_bar(&Comparison { peer, speedup }: &Comparison<'_>, y: f64) -> String {
    let width = (speedup.log2().abs().min(MAX_DOUBLINGS) * PIXELS_PER_DOUBLING).round();
    let (left, colour, factor, relation) = match speedup >= 1.0 {
        true => (AXIS_X, "#2b7bba", speedup, "better than"),
        false => (AXIS_X - width, "#d9622b", speedup.recip(), "worse than"),
    };
    let top = y - 12.0;
    let caption = format!("{}× {relation} {peer}", format_number(factor));
    format!(
        r#"<rect x="{left}" y="{top}" width="{width}" height="15" fill="{colour}"/>{}"#,
        render_text(left + width + 6.0, y, "", &caption)
    )
}

fn render_text(x: f64, y: f64, style: &str, content: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" {style}>{content}</text>"#)
}
