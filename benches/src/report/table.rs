//! Renders measurements as Markdown tables for the manual, and as lists for the terminal.

use comfy_table::{CellAlignment, Table, presets::ASCII_MARKDOWN};

use super::deduplicate;
use crate::implementation::Implementation::{LockCore, LockCoreBackground};
use crate::measurement::{Cell, Comparison, Measurement, compute_quantile};
use crate::rows::SIZE_COLUMNS;

/// One line of a table or of the chart.
pub(super) struct Line<'a> {
    pub(super) label: String,
    /// Each with the name of its column.
    cells: Vec<(String, &'a Cell)>,
    pub(super) comparison: Option<Comparison<'a>>,
}

/// The background release runs beside the same peers as the default, but has its own line.
pub(super) fn split_into_lines(measurement: &Measurement) -> Vec<Line<'_>> {
    let compare = |subject| measurement.compare_with_best_peer(subject);
    let cells = (measurement.cells.iter().map(|cell| (cell.column.clone(), cell)))
        .filter(|(column, _)| *column != LockCoreBackground.to_string());
    let mut lines = vec![Line {
        label: measurement.label.clone(),
        cells: cells.collect(),
        comparison: measurement.find_cell(LockCore).and_then(compare),
    }];
    lines.extend(measurement.find_cell(LockCoreBackground).map(|cell| Line {
        label: measurement.label.replacen(", ", ", background release, ", 1),
        cells: vec![(LockCore.to_string(), cell)],
        comparison: compare(cell),
    }));
    lines
}

impl Line<'_> {
    fn find_cell(&self, column: &str) -> Option<&Cell> {
        self.cells.iter().find(|(name, _)| name == column).map(|&(_, cell)| cell)
    }

    fn format_ratio(&self) -> Option<String> {
        if let Some(Comparison { peer, speedup }) = self.comparison {
            return Some(match speedup >= 1.0 {
                true => format!("{}× better than {peer}", format_number(speedup)),
                false => format!("**{}× worse than {peer}**", format_number(speedup.recip())),
            });
        }
        let [base, larger] = SIZE_COLUMNS.map(|column| self.find_cell(column)?.compute_median());
        let ratio = Some(larger? / base?).filter(|ratio| ratio.is_normal())?;
        Some(format!("{}×", format_number(ratio)))
    }
}

pub(super) fn render_markdown(measurements: &[&Measurement]) -> String {
    let lines: Vec<_> = measurements.iter().copied().flat_map(split_into_lines).collect();
    let mut widest_first: Vec<_> = lines.iter().collect();
    widest_first.sort_by_key(|line| std::cmp::Reverse(line.cells.len()));
    let cells = widest_first.iter().flat_map(|line| &line.cells);
    let columns = deduplicate(cells.map(|(column, _)| column.as_str()));
    let has_ratio = lines.iter().any(|line| line.format_ratio().is_some());

    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN);
    let header = [&["Workload"], &columns[..]].concat();
    table.set_header(header.into_iter().chain(has_ratio.then_some("Ratio")));
    for line in &lines {
        let mut row = vec![line.label.clone()];
        let cells = columns.iter().map(|column| line.find_cell(column));
        row.extend(cells.map(|cell| cell.map(format_cell).unwrap_or_default()));
        row.extend(has_ratio.then(|| line.format_ratio().unwrap_or_default()));
        table.add_row(row);
    }
    for column in table.column_iter_mut().skip(1).take(columns.len()) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.to_string()
}

/// Lists each cell with the quotient of this library's median and its own.
pub(super) fn render_list(measurement: &Measurement) -> String {
    let own_median = measurement.find_cell(LockCore).and_then(Cell::compute_median);
    let ratios = split_into_lines(measurement).into_iter().filter_map(|line| line.format_ratio());
    let ratios = ratios.collect::<Vec<_>>().join("; background release: ").replace("**", "");
    let mut text = format!("  {}  {ratios}\n", measurement.label);
    for cell in &measurement.cells {
        let quotient = (own_median.zip(cell.compute_median()))
            .map(|(own, other)| own / other)
            .filter(|quotient| quotient.is_normal() && cell.column != LockCore.to_string())
            .map(|quotient| format!("{LockCore} / this = {}", format_number(quotient)));
        let (value, quotient) = (format_cell(cell), quotient.unwrap_or_default());
        text += format!("    {:22}{value:30}{quotient}", cell.column).trim_end();
        text += "\n";
    }
    text
}

/// The median, then the range if the values differ.
fn format_cell(cell: &Cell) -> String {
    let format_quantile = |q| compute_quantile(cell.values.clone(), q).map(format_number);
    let mut parts = Vec::from_iter(format_quantile(0.5));
    if let Some((min, max)) = format_quantile(0.0).zip(format_quantile(1.0))
        && min != max
    {
        parts.push(format!("({min}–{max})"));
    }
    if cell.stall_count > 0 {
        parts.push(format!("[{} stalled]", cell.stall_count));
    }
    parts.join(" ")
}

/// Formats `value` with three significant digits, and from 1,000 in thousands.
pub(super) fn format_number(value: f64) -> String {
    if !value.is_normal() {
        return value.abs().to_string();
    }
    // Rounding first can add a digit, as from 999.7 to 1,000.
    let value: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    let (value, suffix) = if value >= 1e3 { (value / 1e3, "k") } else { (value, "") };
    let decimals = 2 - value.abs().log10().floor() as i32;
    format!("{value:.*}{suffix}", decimals.clamp(0, 4) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_have_three_significant_digits() {
        let actual = [0.0, 0.012_34, 9.996, 999.7, 123_456.0].map(format_number);
        assert_eq!(actual, ["0", "0.0123", "10.0", "1.00k", "123k"]);
    }
}
