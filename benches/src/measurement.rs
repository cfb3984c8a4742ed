//! One table row: the samples of each column.

use serde::{Deserialize, Serialize};

use crate::implementation::Implementation::{Advisory, LockCore, LockCoreBackground, Unlocked};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum Direction {
    HigherIsBetter,
    LowerIsBetter,
}

/// The result of one run. A stalled run may still have a value, from the calls that completed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub(crate) value: Option<f64>,
    pub(crate) stalled: bool,
}

impl Sample {
    pub(crate) const STALL: Self = Self { value: None, stalled: true };
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self { value: Some(value), stalled: false }
    }
}

impl From<Option<f64>> for Sample {
    fn from(value: Option<f64>) -> Self {
        Self { value, stalled: false }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Cell {
    pub(crate) column: String,
    pub(crate) values: Vec<f64>,
    pub(crate) stall_count: usize,
}

impl Cell {
    pub(crate) fn new(column: impl ToString, samples: impl IntoIterator<Item = Sample>) -> Self {
        let mut cell = Self { column: column.to_string(), ..Self::default() };
        samples.into_iter().for_each(|sample| cell.push(sample));
        cell
    }

    pub(crate) fn push(&mut self, sample: Sample) {
        self.values.extend(sample.value);
        self.stall_count += usize::from(sample.stalled);
    }

    pub(crate) fn compute_median(&self) -> Option<f64> {
        compute_quantile(self.values.clone(), 0.5)
    }

    /// Advisory locks write nothing, so they do not run at the peers' durability.
    fn is_peer(&self) -> bool {
        let others = [LockCore, LockCoreBackground, Unlocked, Advisory];
        others.iter().all(|other| other.to_string() != self.column)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Measurement {
    /// The name of the table's marker in `docs/performance.md`.
    pub(crate) table: String,
    /// The product and its version.
    pub(crate) server: String,
    pub(crate) label: String,
    pub(crate) direction: Direction,
    pub(crate) cells: Vec<Cell>,
    /// The hardware, round-trip time and options of each invocation that contributed a cell.
    pub(crate) environments: Vec<String>,
}

/// This library's result relative to a peer's.
#[derive(Debug, PartialEq)]
pub(crate) struct Comparison<'a> {
    pub(crate) peer: &'a str,
    /// Above 1 if this library is better, in either direction.
    pub(crate) speedup: f64,
}

impl Measurement {
    pub(crate) fn new(
        table: &str,
        label: impl ToString,
        direction: Direction,
        cells: Vec<Cell>,
    ) -> Self {
        let (table, label) = (table.to_owned(), label.to_string());
        Self { table, server: String::new(), label, direction, cells, environments: Vec::new() }
    }

    pub(crate) fn find_cell(&self, column: impl ToString) -> Option<&Cell> {
        let column = column.to_string();
        self.cells.iter().find(|cell| cell.column == column)
    }

    /// Compares the medians of `subject` and of the best peer.
    pub(crate) fn compare_with_best_peer(&self, subject: &Cell) -> Option<Comparison<'_>> {
        let value = subject.compute_median()?;
        let comparisons = self.cells.iter().filter(|cell| cell.is_peer()).filter_map(|cell| {
            let speedup = match self.direction {
                Direction::HigherIsBetter => value / cell.compute_median()?,
                Direction::LowerIsBetter => cell.compute_median()? / value,
            };
            Some(Comparison { peer: &cell.column, speedup })
        });
        let best = comparisons.min_by(|a, b| a.speedup.total_cmp(&b.speedup));
        // A ratio with zero is not meaningful.
        best.filter(|comparison| comparison.speedup.is_normal())
    }

    /// Replaces the cells that `newer` repeats, and keeps the others.
    pub(crate) fn merge(&mut self, newer: &Self) {
        if self.cells.iter().all(|cell| newer.find_cell(&cell.column).is_some()) {
            return self.clone_from(newer);
        }
        for cell in &newer.cells {
            match self.cells.iter_mut().find(|older| older.column == cell.column) {
                Some(older) => older.clone_from(cell),
                None => self.cells.push(cell.clone()),
            }
        }
        self.environments.extend_from_slice(&newer.environments);
    }
}

/// Computes the `quantile` (0 to 1) of `values` with linear interpolation.
pub(crate) fn compute_quantile(mut values: Vec<f64>, quantile: f64) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let rank = values.len().checked_sub(1)? as f64 * quantile;
    let (below, above) = (values[rank as usize], values[rank.ceil() as usize]);
    Some(below + (above - below) * rank.fract())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn median_is_compared_with_the_best_peer_in_both_directions() {
        let cells = vec![
            Cell::new(LockCore, [90.0.into(), 4.0.into(), 1.0.into()]),
            Cell::new(LockCoreBackground, [0.1.into()]),
            Cell::new(Unlocked, [100.0.into()]),
            Cell::new("small", [1.0.into()]),
            Cell::new("large", [2.0.into()]),
            Cell::new("stalled", [Sample::STALL]),
        ];
        for (direction, peer, speedup) in
            [(Direction::HigherIsBetter, "large", 2.0), (Direction::LowerIsBetter, "small", 0.25)]
        {
            let measurement = Measurement::new("table", "workload", direction, cells.clone());
            let expected = Comparison { peer, speedup };
            assert_eq!(measurement.compare_with_best_peer(&cells[0]), Some(expected));
        }
    }
}
