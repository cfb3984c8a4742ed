//! Client selection, configuration, errors and telemetry.

mod errors;
mod events;
mod metrics;
mod paused_time;
mod selection;
mod settings;
