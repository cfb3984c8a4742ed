//! The results file, and the tables and chart generated from it.

mod chart;
mod table;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::get_repository_root;
use crate::measurement::Measurement;

const SECTION_START: &str = "<!-- generated: ";
const SECTION_END: &str = "<!-- end of generated -->";
/// The one generated section that is not a table.
const ENVIRONMENT_SECTION: &str = "environment";

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub(crate) struct Results {
    pub(crate) measurements: Vec<Measurement>,
}

impl Results {
    pub(crate) fn load(file: &Path) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(file)?)?);
        read().with_context(|| format!("cannot read results from {}", file.display()))
    }

    /// Writes one measurement per line, for readable diffs.
    pub(crate) fn save(&self, file: &Path) -> Result<()> {
        let lines = self.measurements.iter().map(serde_json::to_string);
        let lines = lines.collect::<Result<Vec<_>, _>>()?;
        Ok(fs::write(file, format!("[\n{}\n]\n", lines.join(",\n")))?)
    }

    fn filter_by_table(&self, name: &str) -> Vec<&Measurement> {
        self.measurements.iter().filter(|measurement| measurement.table == name).collect()
    }

    /// Updates the measurements that `newer` repeats on the same server, and appends the others.
    pub(crate) fn merge(&mut self, newer: &[Measurement]) {
        for measurement in newer {
            let is_same_row = |older: &&mut Measurement| {
                (&older.table, &older.server, &older.label)
                    == (&measurement.table, &measurement.server, &measurement.label)
            };
            match self.measurements.iter_mut().find(is_same_row) {
                Some(older) => older.merge(measurement),
                None => self.measurements.push(measurement.clone()),
            }
        }
    }

    /// Replaces the content between each pair of markers in `page`.
    fn update_page(&self, page: &str) -> Result<String> {
        let mut parts = page.split(SECTION_START);
        let mut updated = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (name, rest) = part.split_once(" -->").context("a marker has no closing `-->`")?;
            let (_, text) = (rest.split_once(SECTION_END))
                .with_context(|| format!("the section {name} has no {SECTION_END}"))?;
            let content = match name {
                ENVIRONMENT_SECTION => self.render_environments(),
                _ => self.render_tables(name),
            };
            let content = if content.is_empty() { "Not measured." } else { &content };
            updated += &format!("{SECTION_START}{name} -->\n\n{content}\n\n{SECTION_END}{text}");
        }
        Ok(updated)
    }

    fn render_environments(&self) -> String {
        let all = self.measurements.iter().flat_map(|measurement| &measurement.environments);
        let items = deduplicate(all.map(String::as_str));
        items.iter().map(|item| format!("- {item}")).collect::<Vec<_>>().join("\n")
    }

    /// Renders one table for each server.
    fn render_tables(&self, name: &str) -> String {
        let measurements = self.filter_by_table(name);
        let servers = deduplicate(measurements.iter().map(|measurement| &*measurement.server));
        let render_table = |server| {
            let mut on_server = measurements.clone();
            on_server.retain(|measurement| measurement.server == server);
            format!("{server}:\n\n{}", table::render_markdown(&on_server))
        };
        servers.into_iter().map(render_table).collect::<Vec<_>>().join("\n\n")
    }
}

pub(crate) fn render_summary(measurements: &[Measurement]) -> String {
    measurements.iter().map(table::render_list).collect()
}

/// Merges `measurements` into the published results, and regenerates the page and its chart.
pub(crate) fn publish(measurements: &[Measurement]) -> Result<()> {
    let [file, page, chart] =
        ["benches/results.json", "docs/performance.md", "docs/performance.svg"]
            .map(|path| get_repository_root().join(path));
    let mut results = match file.exists() {
        true => Results::load(&file)?,
        false => Results::default(),
    };
    results.merge(measurements);
    results.save(&file)?;
    fs::write(&page, results.update_page(&fs::read_to_string(&page)?)?)?;
    Ok(fs::write(chart, chart::render(&results))?)
}

/// Preserves the order of first occurrence.
fn deduplicate<'a>(items: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    items.filter(|item| seen.insert(*item)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measurement::{Cell, Direction, Sample};

    fn build_measurement(server: &str, cells: &[(&str, &[f64])]) -> Measurement {
        let build_cell = |&(column, values): &(&str, &[f64])| {
            Cell::new(column, values.iter().copied().map(Sample::from))
        };
        let cells = cells.iter().map(build_cell).collect();
        let measurement = Measurement::new("speed", "1×1, rate", Direction::HigherIsBetter, cells);
        Measurement { server: server.to_owned(), ..measurement }
    }

    fn render_page(results: &Results) -> String {
        let page = format!("before\n{SECTION_START}speed -->\nstale\n{SECTION_END}\nafter\n");
        results.update_page(&page).unwrap()
    }

    #[test]
    fn merge_replaces_only_the_cells_repeated_on_the_same_server() {
        let mut results = Results::default();
        results.merge(&[
            build_measurement("A", &[("lock-core", &[4000.0]), ("peer", &[2000.0])]),
            build_measurement("B", &[("lock-core", &[6000.0]), ("peer", &[2000.0])]),
        ]);
        results.merge(&[build_measurement("A", &[("lock-core", &[900.0, 1000.0, 1500.0])])]);
        let page = render_page(&results);

        assert!(page.starts_with("before\n") && page.ends_with("\nafter\n"));
        assert!(!page.contains("4.00k") && !page.contains("stale"));
        for expected in ["1.00k (900–1.50k)", "**2.00× worse than peer**", "3.00× better than peer"]
        {
            assert!(page.contains(expected), "no {expected} in {page}");
        }
    }

    #[test]
    fn background_release_has_its_own_line_and_is_not_a_peer() {
        let cells: [(_, &[f64]); 3] =
            [("lock-core", &[3.0]), ("lock-core-background", &[8.0]), ("peer", &[2.0])];
        let page = render_page(&Results { measurements: vec![build_measurement("A", &cells)] });
        let find_line = |label| page.lines().find(|line| line.contains(label)).unwrap();
        assert!(find_line("1×1, rate").contains("1.50× better than peer"));
        assert!(find_line("1×1, background release, rate").contains("4.00× better than peer"));
    }
}
