//! Runs each Rust example in the README and `docs/` as a doctest.

macro_rules! include_pages {
    ($($name:ident)*) => {$(
        #[doc = include_str!(concat!("../../../docs/", stringify!($name), ".md"))]
        mod $name {}
    )*};
}

#[doc = include_str!("../../../README.md")]
mod readme {}

include_pages!(comparison deployment observability recipes testing);
